"""The neighbour model at its two limits, between them, and on simulated fields."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
import pytest
from dense import gap
from local.problems import (
    NOISE,
    OTHERS,
    RNG,
    TEST,
    N,
    X,
    Y,
    assert_close,
    dense,
    given,
    matern,
    model,
)
from scipy.spatial.distance import cdist

import dualgp as gp
from dualgp._data.row_sums import Rows
from dualgp._inference.row_models import Neighbourhoods
from dualgp._local import conditional
from dualgp._local.layout import Layout, sample_ranks
from dualgp._local.search import GroupedSpace, Space
from dualgp._sparse.basis import SparseModel
from dualgp.objectives import log_marginal_likelihood

DATA = gp.Dataset(X, Y, weights=np.arange(N) % 4, offset=X[:, 0], noise_stddev=RNG.uniform(0, 1, N))


class Cauchy(gp.kernels.AbstractKernel):
    def __call__(self, x1, x2):
        return 1 / (1 + jnp.sum(((x1 - x2) * jnp.array([3.0, 0.1])) ** 2))


MIXED = Cauchy() + gp.kernels.Periodic(active_dims=[1]) * gp.kernels.RBF() + gp.kernels.White(0.1)


def everything(q, data):
    left_out = gp.leave_one_out(q, data)
    return *q.marginals(TEST), q(TEST).covariance(), left_out.latent_mean, left_out.latent_variance


@pytest.mark.parametrize(("kernel", "num_inducing"), [(None, 0), (MIXED, 5)], ids=["matern", "sum"])
def test_with_every_row_a_neighbour_it_is_exact(kernel, num_inducing):
    joint, options = model(kernel=kernel), {"num_neighbours": N, "num_inducing": num_inducing}
    q = given(gp.fit_neighbours, DATA, joint, **options)
    assert_close(everything(q, DATA), everything(given(gp.fit_exact, DATA, joint), DATA))
    _, history = gp.fit_neighbours(
        model=paramax.non_trainable(joint), train_data=DATA, verbose=False, **options
    )
    assert -history[-1] == pytest.approx(float(log_marginal_likelihood(joint, DATA)), abs=1e-8)


@pytest.mark.parametrize("name", ["poisson", "softmax"])
def test_so_it_is_for_other_likelihoods(name):
    """Both stop within 1e-17 nats a row of the fixed point, which is about 1e-7 in a mean."""
    make, y = OTHERS[name]
    data, joint = gp.Dataset(X, y), model(make())
    q = given(gp.fit_neighbours, data, joint, num_neighbours=N, num_inducing=5)
    assert_close(everything(q, data), everything(given(gp.fit_exact, data, joint), data), 1e-6)


def test_with_no_neighbours_it_is_fitc():
    q = given(gp.fit_neighbours, num_neighbours=0, num_inducing=5)
    Z = np.asarray(paramax.unwrap(q.inducing_inputs))

    def fitc(A, B):
        low_rank = matern(A, Z) @ np.linalg.solve(matern(Z, Z) + 1.3e-6 * np.eye(5), matern(Z, B))
        return low_rank + (np.diag(np.diag(matern(A, A) - low_rank)) if A is B else 0)

    mean, covariance = dense(TEST, kernel=fitc)
    assert_close(q.marginals(TEST), (mean, np.diag(covariance)))


def test_its_error_falls_as_neighbours_are_added():
    rng = np.random.default_rng(1)
    x, test = rng.uniform(-4, 4, (2, 400, 2))
    y = rng.multivariate_normal(np.zeros(400), matern(x, x) + NOISE**2 * np.eye(400))
    exact, errors = dense(test, x, y)[0], []
    for count in (0, 2, 8):
        q = given(gp.fit_neighbours, gp.Dataset(x, y), num_neighbours=count, num_inducing=5)
        errors.append(np.std(q.marginals(test)[0] - exact))
    assert errors[0] > 2 * errors[1] > 4 * errors[2]


@pytest.mark.parametrize("step", [2, 4], ids=["shared features", "each block's own"])
def test_the_closed_form_gradient_is_autodiffs(step):
    y = np.c_[Y, np.where(X[:, 0] > 1, np.nan, -Y)]
    joint = model(
        gp.likelihoods.Gaussian([0.3, 0.5], 2),
        gp.kernels.Matern52([0.7, 1.2]) + gp.kernels.Linear(),
    )
    ranks = np.arange(0, N, step)
    index = jnp.column_stack([Space(X).earlier(ranks, 7), ranks])
    arguments = (
        Rows.of(gp.Dataset(X, y, weights=DATA.weights)),
        index,
        jnp.linspace(1, 3, N // step),
    )
    sparse = SparseModel(paramax.unwrap(joint), jnp.asarray(TEST))
    found = eqx.filter_jit(conditional.evidence_and_gradient)(sparse, *arguments)
    expected = eqx.filter_jit(eqx.filter_value_and_grad(conditional.evidence))(sparse, *arguments)
    assert gap(found[:2], expected) < 1e-9


def test_the_order_of_the_rows_changes_nothing():
    order, options = RNG.permutation(N), {"num_neighbours": 2, "num_inducing": 5}
    models = (
        given(gp.fit_neighbours, gp.Dataset(X[o], Y[o]), **options) for o in (order, order[::-1])
    )
    assert_close(*(q.marginals(TEST) for q in models))


@pytest.mark.parametrize(
    "scales", [np.ones(2), np.r_[np.full(40, 0.05), np.ones(4)]], ids=["2", "44"]
)
def test_the_search_finds_near_rows_of_the_right_kind(scales):
    """The tree may return a row up to 1.5 times as far as the best, and seldom does."""
    points, rows = RNG.normal(size=(1500, len(scales))) * scales, np.arange(1500)
    distance, space = cdist(points, points), Space(points)
    for found, allowed in (
        (space.earlier(rows, 8), rows[:, None] > rows),
        (space.others(8), rows[:, None] != rows),
    ):
        assert np.all(np.take_along_axis(allowed, found, 1) | (found < 0))
        best = np.sort(np.where(allowed, distance, np.inf))[20:, :8]
        ours = np.where(found < 0, np.inf, np.take_along_axis(distance, found, 1))[20:]
        assert np.mean(ours <= 1.1 * best) > 0.95


def test_sampled_rows_stand_for_all_of_them():
    ranks, weights = sample_ranks(100_000, 2048, np.array([-1, 77_777]))
    assert weights[ranks == 77_777] == pytest.approx(1, rel=0.01)
    assert len(set(ranks)) == 2048 and weights.sum() == pytest.approx(100_000)
    assert weights @ ranks / 100_000 == pytest.approx(50_000, rel=0.01)


def rough_field(seed, num_rows):
    """Exponential covariance of range 0.03 on the unit square, which holds a thousand ranges."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(size=(num_rows, 2))
    return rng, x, np.linalg.cholesky(np.exp(-cdist(x, x) / 0.03)) @ rng.normal(size=num_rows)


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.parametrize("name", ["gaussian", "poisson"])
def test_a_rough_field_is_recovered_and_its_intervals_cover(name):
    """Coverage of 2,000 rows has a standard error of 0.5%."""
    rng, x, f = rough_field(0, 7000)
    is_count = name == "poisson"
    y = rng.poisson(np.exp(2 + f)) if is_count else f + 0.5 * rng.normal(size=7000)
    likelihood = gp.likelihoods.Poisson() if is_count else gp.likelihoods.Gaussian()
    joint = gp.gps.Prior(gp.kernels.Matern12(), gp.mean_functions.Constant()) * likelihood
    q, _ = gp.fit_neighbours(model=joint, train_data=gp.Dataset(x[:5000], y[:5000]), verbose=False)
    found = paramax.unwrap(q.model)
    assert found.prior.kernel.lengthscale == pytest.approx(0.03, rel=0.2)
    assert is_count or found.likelihood.obs_stddev == pytest.approx(0.5, rel=0.2)
    mean, variance = q.marginals(x[5000:])
    assert 0.92 < np.mean(np.abs(2 * is_count + f[5000:] - mean) < 1.96 * variance**0.5) < 0.98


def test_it_is_refused_under_jit():
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(lambda: given(gp.fit_neighbours))()


@pytest.mark.optimised
@pytest.mark.parametrize("finder", ["roughness", "audit"])
def test_a_few_repeats_that_disagree_keep_the_noise_from_vanishing(finder, monkeypatch):
    """Only 3 of 20,003 rows show any noise, and a sample of a tenth of them is likely to miss all.

    Each has the squared error 1 / (2σ²), which alone is 100 nats a row at σ = 0.001.
    """
    if finder == "audit":
        monkeypatch.setattr(Layout, "roughest", lambda self, y, count: np.full(count, -1))
    else:
        monkeypatch.setattr(Neighbourhoods, "audit", lambda *_: None)
    x = np.random.default_rng(0).uniform(0, 50, 20_000)
    data = gp.Dataset(np.r_[x, x[:3]], np.r_[np.sin(x), np.sin(x[:3]) + 1])
    joint = gp.gps.Prior(gp.kernels.RBF()) * gp.likelihoods.Gaussian()
    q, _ = gp.fit_neighbours(
        model=joint, train_data=data, num_neighbours=8, num_inducing=0, verbose=False
    )
    assert q.likelihood.obs_stddev.unwrap() == pytest.approx((3 / 20_003) ** 0.5, rel=0.2)


def test_a_rows_own_level_gives_up_to_half_of_its_neighbours():
    rng = np.random.default_rng(0)
    x, level = rng.random(400), rng.integers(80, size=400)
    space, rows = GroupedSpace(np.c_[x, level], 1), np.arange(400)
    for found, allowed in (
        (space.others(8), rows != rows[:, None]),
        (space.earlier(rows, 8), rows < rows[:, None]),
        (space.nearest(np.c_[x, level], 8), np.ones((400, 400), bool)),
    ):
        for row in rows:
            near = [i for i in np.argsort(np.abs(x - x[row])) if allowed[row, i]]
            own = [i for i in near if level[i] == level[row]][:4]
            expected = [*own, *(i for i in near if i not in own)][:8]
            assert sorted(found[row][found[row] >= 0]) == sorted(expected)
