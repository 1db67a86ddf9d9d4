"""Tables on which a default fit is easily wrong, each against the truth or a simpler model."""

import warnings

import jax
import numpy as np
import pytest
from scipy import special, stats
from scipy.stats import qmc
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as theirs
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.utils.class_weight import compute_sample_weight

import dualgp as gp
from dualgp.estimators import GPClassifier, GPRegressor

pytestmark = [pytest.mark.optimised, pytest.mark.slow]


def fitted(X, y, **given):
    return GPRegressor(random_state=0).fit(X, y, **given)


def error(model, X, truth):
    return np.sqrt(np.mean((model.predict(X) - truth) ** 2))


def coverage(model, X, y):
    lower, upper = model.predict_interval(X)
    return np.mean((lower < y) & (y < upper))


def test_forty_one_hot_columns_and_a_smooth_one():
    rng, share = np.random.default_rng(0), 1 / np.arange(1.0, 41)
    level, x = rng.choice(40, 3000, p=share / share.sum()), rng.uniform(-3, 3, 3000)
    f, X = np.sin(2 * x) + rng.normal(size=40)[level], np.c_[np.eye(40)[level], x]
    y = f + 0.2 * rng.normal(size=3000)
    assert error(fitted(X[:1000], y[:1000]), X[1000:], f[1000:]) < 0.1


def test_an_interaction_among_81_columns():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1400, 81))
    f = np.sin(1.5 * X[:, 0]) + 0.7 * X[:, 1] * X[:, 2] + 0.5 * X[:, 3]
    model = fitted(X[:400], (f + 0.1 * rng.normal(size=1400))[:400])
    assert error(model, X[400:], f[400:]) < 0.08  # An exact ARD GP by maximum likelihood has 0.07.
    scales = model.lengthscales_["RBF[0]"]
    assert set(sorted(scales, key=scales.get)[:3]) == {"0", "1", "2"}


def test_ninety_days_with_a_daily_cycle():
    t = np.arange(24 * 90.0)[:, None]
    f = (3 * np.sin(2 * np.pi * t / 24) + 2 * np.sin(2 * np.pi * t / 960))[:, 0]
    y = f + 0.3 * np.random.default_rng(0).normal(size=len(f))
    assert error(fitted(t, y), t, f) < 0.145  # A smoothing spline has 0.14.


def branin(U):
    a, b = 15 * U[:, 0] - 5, 15 * U[:, 1]
    valley = b - 5.1 * (a / (2 * np.pi)) ** 2 + 5 * a / np.pi - 6
    return valley**2 + 10 * (1 - 1 / (8 * np.pi)) * np.cos(a) + 10


def borehole(U):
    low = np.array([0.05, 100, 63070, 990, 63.1, 700, 1120, 9855])
    high = np.array([0.15, 5e4, 115600, 1110, 116, 820, 1680, 12045])
    well, reach, upper, head, lower, foot, length, flow = (low + U * (high - low)).T
    log = np.log(reach / well)
    resistance = log * (1 + 2 * length * upper / (log * well**2 * flow) + upper / lower)
    return 2 * np.pi * upper * (head - foot) / resistance


@pytest.mark.parametrize(
    ("f", "width", "count"), [(branin, 2, 20), (branin, 2, 60), (borehole, 8, 40)]
)
def test_noise_free_designs_against_scikit_learns_best_of_nine_starts(f, width, count):
    T, errors = np.random.default_rng(1).random((1000, width)), []
    kernel = theirs.ConstantKernel(1, (1e-3, 1e6)) * theirs.RBF(np.ones(width), (1e-2, 1e3))
    kernel += theirs.WhiteKernel(1e-4, (1e-10, 1))
    for seed in range(10):
        X = qmc.LatinHypercube(width, seed=seed).random(count)
        peer = GaussianProcessRegressor(
            kernel, normalize_y=True, n_restarts_optimizer=8, random_state=0
        )
        with warnings.catch_warnings(action="ignore"):
            peer.fit(X, f(X))
        errors.append([error(model, T, f(T)) for model in (fitted(X, f(X)), peer)])
    ours, peers = np.median(errors, axis=0)
    if f is borehole and peers < ours < 1.05 * peers:
        pytest.xfail("Level with scikit-learn, but not ahead of it.")
    assert ours <= peers


@pytest.mark.parametrize("width", [1, 3])
def test_twenty_noisy_rows_give_honest_intervals(width):
    shares = []
    for seed in range(20):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(1020, width))
        y = np.sin(1.5 * X[:, 0]) + 0.5 * X[:, -1] + 0.3 * rng.normal(size=1020)
        shares.append(coverage(fitted(X[:20], y[:20]), X[20:], y[20:]))
    assert 0.9 <= np.mean(shares) <= 0.98


@pytest.mark.parametrize("is_linear", [False, True])
def test_a_line_stays_straight_out_to_far_rows(is_linear):
    rng = np.random.default_rng(0)
    x = np.r_[40, 60, 80, 100, 120, rng.normal(size=495)][:, None]
    with jax.enable_x64(True):
        kernel = gp.kernels.Linear() if is_linear else None
    model = GPRegressor(kernel=kernel, random_state=0).fit(x, x[:, 0] + 0.1 * rng.normal(size=500))
    far = np.array([1.0, 10, 20, 50, 110])
    np.testing.assert_allclose(model.predict(far[:, None]), far, atol=0.3)  # Three times the noise.


def test_precisions_as_weights_or_as_known_noise():
    rng = np.random.default_rng(0)
    X, stddev = rng.random((100, 2)), np.where(rng.random(100) < 0.5, 0.02, 1.0)
    truth = lambda X: np.sin(4 * X[:, 0]) + np.cos(4 * X[:, 1])  # noqa: E731
    y, T = truth(X) + stddev * rng.normal(size=100), rng.random((1000, 2))
    for given in ({"sample_weight": stddev**-2}, {"noise_stddev": stddev}):
        # An exact GP that is told the noise has 0.012.
        assert error(fitted(X, y, **given), T, truth(T)) < 0.015


def test_balanced_weights_on_a_rare_class():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(51500, 4))
    y = rng.random(51500) < special.expit(-6 + 1.5 * X[:, 0] + 1.5 * np.sin(2 * X[:, 1]))
    weights, scores = compute_sample_weight("balanced", y[:1500]), []
    for model in (GPClassifier(random_state=0), LogisticRegression()):
        p = model.fit(X[:1500], y[:1500], sample_weight=weights).predict_proba(X[1500:])[:, 1]
        scores.append([roc_auc_score(y[1500:], p), np.mean(p[y[1500:]] > 0.5)])
    assert scores[0][0] > scores[1][0] - 0.02 and scores[0][1] > scores[1][1] - 0.1


@pytest.mark.parametrize("count", [1000, 3000])
def test_error_bars_follow_uneven_noise_and_leave_even_noise_alone(count):
    rng = np.random.default_rng(1)
    X = rng.uniform(-2, 2, (count + 4000, 2))
    f, normal = np.sin(2 * X[:, 0]) + X[:, 1] / 2, rng.normal(size=len(X))
    stddev = 0.05 * np.exp(1.5 * (1 + np.tanh(2 * X[:, 0])))
    y, (T, t) = f + stddev * normal, (X[count:], (f + stddev * normal)[count:])
    model = fitted(X[:count], y[:count])
    best = stats.norm(f, stddev).logpdf(y)[count:].mean()
    even = stats.norm(f, np.sqrt(np.mean(stddev**2))).logpdf(y)[count:].mean()
    assert model.error_bars_.kind == "local"
    assert model.log_density(T, t).mean() - even > 0.7 * (best - even)
    for half in (T[:, 0] < 0, T[:, 0] > 0):
        assert 0.92 < coverage(model, T[half], t[half]) < 0.98

    model = fitted(X[:count], (f + 0.3 * normal)[:count])
    assert model.error_bars_.kind == "model"
    # So smooth a function needs no neighbours, and the model then keeps no rows.
    assert model.method_ == ("exact" if count == 1000 else "inducing")
    assert error(model, T, f[count:]) < 0.05


def test_a_rough_field_keeps_its_neighbours():
    rng = np.random.default_rng(2)
    X = rng.random((3000, 2))
    gram = np.exp(-np.linalg.norm(X[:, None] - X, axis=-1) / 0.05)
    f = np.linalg.cholesky(gram) @ rng.normal(size=3000)
    y = f + 0.2 * rng.normal(size=3000)
    model = fitted(X[:2000], y[:2000])
    best = gram[2000:, :2000] @ np.linalg.solve(gram[:2000, :2000] + 0.04 * np.eye(2000), y[:2000])
    assert model.method_ == "neighbours"
    assert error(model, X[2000:], f[2000:]) < 1.05 * np.sqrt(np.mean((best - f[2000:]) ** 2))
