"""Default training finds the signal. Errors are against the true function.

An estimate of `p` numbers from `n` rows errs by about `noise * sqrt(p / n)`, and a fit that has
missed the signal errs by its size. Each bound is about twice the first, and far below the second.
"""

import numpy as np
import optax
import paramax
import pytest
from dense import Dual, Moment
from scipy.stats import poisson

import dualgp as gp
from dualgp import kernels, likelihoods, mean_functions
from dualgp.estimators import GPRegressor
from dualgp.kernels import RBF, Periodic
from dualgp.likelihoods import Gaussian
from dualgp.mean_functions import Constant

pytestmark = [
    pytest.mark.optimised,
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::dualgp.training.StartReplacedWarning"),
]


def fitted(x, y, kernel, mean=None, likelihood=None, size=30, fit=gp.fit_lbfgs, **options):
    model = gp.gps.Prior(kernel, mean) * (likelihood or Gaussian())
    if fit not in (gp.fit_exact, gp.fit_neighbours):
        model = (Moment if fit is gp.fit else Dual)(model, gp.inducing.kmeans(x, size))
    return fit(model=model, train_data=gp.Dataset(x, y), verbose=False, **options)[0]


def error(q, x, truth):
    return np.sqrt(np.mean((q.marginals(x)[0] - truth) ** 2))


@pytest.fixture
def rng():
    return np.random.default_rng(7)


@pytest.mark.parametrize(
    "fit",
    [gp.fit_lbfgs, gp.fit_natgrads, gp.fit, gp.fit_ep, gp.fit_exact, gp.fit_neighbours],
)
def test_a_quick_sine_is_found_from_any_start_and_in_any_units(rng, fit):
    x = np.linspace(0, 1, 300)
    f = np.sin(12 * np.pi * x)
    y = f + 0.2 * rng.normal(size=300)
    for kernel, unit, origin in [(RBF(), 1, 0), (RBF(1.0), 1, 0), (RBF(), 1e5, 1.7e9)]:
        q = fitted(origin + unit * x, origin + unit * y, kernel, Constant(), fit=fit)
        assert error(q, origin + unit * x, origin + unit * f) < 0.1 * unit


def test_a_quick_column_among_idle_ones_is_found(rng):
    X = rng.uniform(size=(4000, 3))
    f = np.sin(24 * np.pi * X[:, 1])
    model = GPRegressor(random_state=0).fit(X[:3000], f[:3000] + 0.2 * rng.normal(size=3000))
    assert np.std(model.predict(X[3000:]) - f[3000:]) < 0.07


def test_two_columns_that_matter_only_together_are_found_among_thirty(rng):
    X = rng.uniform(-1, 1, (3000, 30))
    f = 2 * X[:, 4] * np.sin(4 * X[:, 15])
    q = fitted(X[:2000], f[:2000] + 0.2 * rng.normal(size=2000), RBF(), size=64)
    assert error(q, X[2000:], f[2000:]) < 0.07


def test_lengthscales_of_one_do_not_hide_a_wide_signal(rng):
    X = rng.normal(size=(900, 81))
    f = X @ rng.normal(size=81) / 9
    q = fitted(X[:400], f[:400] + 0.1 * rng.normal(size=400), RBF(np.ones(81)), size=128)
    assert error(q, X[400:], f[400:]) < 0.1


@pytest.mark.parametrize(
    ("units", "level", "options"),
    [
        ([1, 1000], 0, {}),
        ([1, 1], 1e4, {}),
        ([1e3, 1e3], 0, {"fit": gp.fit_natgrads, "optim": gp.training.unit_free(optax.adam(0.02))}),
    ],
    ids=["mixed units", "far from a zero mean", "own optimiser"],
)
def test_raw_columns_and_levels_do_as_well_as_clean_ones(rng, units, level, options):
    X = rng.uniform(-3, 3, (400, 2))
    f = level + np.sin(X[:, 0]) + np.cos(X[:, 1])
    q = fitted(X * units, f + 0.1 * rng.normal(size=400), RBF(), size=50, **options)
    assert error(q, X * units, f) < 0.06


@pytest.mark.parametrize("fit", [gp.fit_lbfgs, gp.fit_natgrads])
def test_a_line_does_not_depend_on_the_origin_of_its_dates(rng, fit):
    t = np.arange(80.0)
    y = 100 + 0.8 * t + 4 * np.sin(t / 3) + rng.normal(size=80)
    lines = [
        fitted(t + origin, y, RBF(), mean_functions.Linear(), fit=fit) for origin in (0, 738000)
    ]
    near, far = (float(paramax.unwrap(q.prior.mean_function).weights) for q in lines)
    # The sine's 4 over a span of 80 leaves the slope uncertain by 0.05.
    assert near == pytest.approx(0.8, abs=0.1)
    assert far == pytest.approx(near, abs=0.005)


@pytest.mark.parametrize("fit", [gp.fit_lbfgs, gp.fit_natgrads])
def test_a_known_period_is_not_trained_away(rng, fit):
    t = np.arange(24 * 50.0)
    f = 3 * np.sin(2 * np.pi * t / 24) + 2 * np.sin(2 * np.pi * t / 700)
    q = fitted(t, f + 0.3 * rng.normal(size=len(t)), RBF() + Periodic(period=24.0), fit=fit)
    assert error(q, t, f) < 0.07


def test_a_yearly_cycle_on_a_steep_trend_is_kept_or_found(rng):
    years = 1958 + np.arange(430) / 12
    f = 315 + 0.03 * (years - 1958) ** 2 + 3 * np.sin(2 * np.pi * years) + np.cos(4 * np.pi * years)
    y = f + 0.4 * rng.normal(size=430)
    for cycle in (Periodic(period=1.0), Periodic()):
        assert error(fitted(years, y, RBF() + cycle, Constant(), size=64), years, f) < 0.17


def test_an_unknown_period_is_found(rng):
    x = np.linspace(0, 20, 150)
    q = fitted(x, np.sin(x) + 0.3 * rng.normal(size=150), Periodic())
    assert paramax.unwrap(q.prior.kernel).period == pytest.approx(2 * np.pi, rel=0.02)


def test_gamma_noise_does_not_depend_on_the_currency(rng):
    X = rng.normal(size=(2000, 2))
    y = 1e5 * np.exp(np.sin(1.5 * X[:, 0]) + 0.5 * X[:, 1]) * rng.gamma(5, 1 / 5, 2000)
    q = fitted(X, y, RBF(), Constant(), likelihoods.Gamma(), fit=gp.fit_natgrads, batch_size=256)
    # Its standard error is 3%.
    assert paramax.unwrap(q.likelihood).concentration == pytest.approx(5, rel=0.12)


@pytest.mark.parametrize("fit", [gp.fit_lbfgs, gp.fit_natgrads])
@pytest.mark.parametrize("kernel", [kernels.Linear, kernels.Polynomial])
def test_a_dot_product_kernel_suits_a_log_link(rng, kernel, fit):
    X = rng.normal(size=(1000, 10))
    f = 1 + 0.5 * X[:, 0]
    q = fitted(40 * X, rng.poisson(np.exp(f)), kernel(), Constant(), likelihoods.Poisson(), 70, fit)
    assert error(q, 40 * X, f) < 0.15


def test_the_estimator_follows_steep_counts_in_batches(rng):
    X = rng.normal(size=(4000, 2))
    rate = 3 * np.exp(4 * np.sin(1.5 * X[:, 0]) + 2 * X[:, 1])
    y = rng.poisson(rate)
    model = GPRegressor(
        method="inducing", kernel="matern12", likelihood="poisson", random_state=0
    ).fit(X[:3000], y[:3000])
    # A rough kernel on 128 inducing inputs leaves about 20% of doubt in each rate.
    assert model.log_density(X[3000:], y[3000:]).mean() > poisson(rate).logpmf(y)[3000:].mean() - 1


def test_steep_counts_are_solved_for_under_a_wide_prior(rng):
    X = rng.normal(size=(2000, 2))
    f = 1 + 4 * np.sin(1.5 * X[:, 0]) + 2 * X[:, 1]
    kernel, y = kernels.Matern12([30.0, 80.0], 30.0), rng.poisson(np.exp(f))
    q = fitted(X, y, kernel, likelihood=likelihoods.Poisson(), keep_given=True)
    # Where there are counts to see. The function's own standard deviation there is about 2.
    assert error(q, X[f > 2], f[f > 2]) < 0.5


def test_tiny_noise_gives_honest_intervals():
    def truth(x):
        return 1 - 0.5 * x + 0.1 * np.sin(12 * x)

    x, between = np.linspace(0, 1, 6), np.linspace(0.1, 0.9, 5)
    noise = paramax.non_trainable(Gaussian(1e-6))
    mean, variance = fitted(x, truth(x), RBF(), likelihood=noise).marginals(between)
    assert np.abs((mean - truth(between)) / np.sqrt(variance)).max() < 3
    assert np.sqrt(variance).max() < 0.1


@pytest.mark.parametrize("fit", [gp.fit_lbfgs, gp.fit_natgrads, gp.fit_exact])
@pytest.mark.parametrize("x", [np.zeros(1), np.linspace(0, 1, 20)], ids=["one row", "constant"])
def test_targets_that_never_vary_leave_doubt_away_from_the_data(x, fit):
    q = fitted(x, np.full(len(x), 7.0), RBF(), Constant(), size=5, fit=fit)
    predictive = q.predict_y([0.0, 100.0])
    np.testing.assert_allclose(predictive.mean, 7.0, rtol=0.01)
    assert predictive.variance[1] > 1


def test_only_the_output_that_never_varies_has_its_kernel_held(rng):
    x = np.linspace(0, 10, 60)
    y = np.c_[np.sin(x) + 0.1 * rng.normal(size=60), np.full(60, 3.0)]
    model = gp.gps.Prior(RBF(), Constant()) * Gaussian(num_outputs=2)
    data = gp.Dataset(x, y, offset=np.zeros((60, 2)))
    start = gp.initialise(Dual(model, x[::4]), data)
    q, _ = gp.fit_lbfgs(model=start, train_data=data, verbose=False)
    old, new = ([k.variance.raw for k in each.prior.kernels] for each in (start, q))
    assert new[0] != old[0] and new[1] == old[1]


def test_no_jitter_with_repeated_inducing_inputs_is_refused():
    model = gp.gps.Prior(RBF(), jitter=0.0) * Gaussian()
    with pytest.raises(ValueError, match=r"jitter=0.*repeat"):
        Dual(model, [0.0, 1.0, 1.0]).marginals([0.5])
