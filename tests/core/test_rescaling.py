"""A default start learns from data in any units, and a deliberate one is left as it is."""

import jax
import numpy as np
import optax
import paramax
import pytest
from dense import Dual, Moment, Whitened, gap, step
from sine_problem import X, Y, build

import dualgp as gp
from dualgp.kernels import RBF, Linear, Matern52
from dualgp.likelihoods import Bernoulli, Gaussian, HeteroscedasticGaussian
from dualgp.mean_functions import Constant
from dualgp.objectives import elbo
from dualgp.parameters import PositiveReal

Z = np.linspace(-3, 3, 20)
TRUTH = np.sin(2 * X)


def start_of(q, x, y, **options):
    """The model that training starts from."""
    data = gp.Dataset(x, y)
    return gp.fit_natgrads(model=q, train_data=data, num_iters=0, verbose=False, **options)[0]


def error(found, truth=TRUTH):
    """A fit that learned nothing scores 0.7, and the noise is 0.1."""
    return np.sqrt(np.mean((found - truth) ** 2))


@pytest.mark.parametrize(("fit", "family"), [(gp.fit_lbfgs, Dual), (gp.fit_natgrads, Moment)])
def test_a_start_in_the_wrong_units_trains_as_if_it_were_in_the_right_ones(fit, family):
    kernel = gp.kernels.RBF() * gp.kernels.Matern52(5.0) * 1.0
    start = build(gp.likelihoods.Gaussian(), family, kernel, Z=np.linspace(-3, 3, 20))

    def losses(units, q=start):
        q, history = fit(model=q, train_data=gp.Dataset(X, units * Y), verbose=False)
        return q, history - 500 * np.log(units)

    (q, large), (_, small), (_, plain) = losses(1e5), losses(1e-5), losses(1.0)
    assert large[0] == pytest.approx(float(small[0]), abs=1e-6)
    # At a constant step Adam never settles, so its last loss is a draw: compare the best reached.
    # Half a nat is what one parameter loses by being one standard error out.
    assert max(large.min(), small.min()) < plain.min() + 0.5
    untouched = -elbo(q, gp.Dataset(X, 1e5 * Y)) - 500 * np.log(1e5)
    assert losses(1e5, q)[1][0] == pytest.approx(float(untouched), abs=1e-5)


def from_a_stream(*, model, train_data, verbose):
    order = np.random.default_rng(0).permutation(500).reshape(5, 100)
    pieces = [(train_data.X[rows], train_data.y[rows]) for rows in order]
    return gp.fit_natgrads(
        model=model, train_data=pieces, n_total=500, num_iters=999, verbose=False
    )


@pytest.mark.parametrize(
    ("fit", "family"),
    [(gp.fit_natgrads, Dual), (gp.fit_ep, Dual), (gp.fit, Moment), (from_a_stream, Dual)],
)
@pytest.mark.parametrize(("units", "origin"), [(1e4, 1.7e9), (1e-4, 1.0)])
def test_a_default_model_learns_from_raw_inputs_and_targets(fit, family, units, origin):
    x, y, z = (origin + units * values for values in (X, Y, Z))
    q = build(Gaussian(), family, RBF(), z, mean_function=Constant())
    q, _ = fit(model=q, train_data=gp.Dataset(x, y), verbose=False)
    assert error((q.marginals(x)[0] - origin) / units) < 0.04


def test_a_zero_mean_leaves_a_distant_level_to_the_kernel():
    q = build(Gaussian(), kernel=RBF(), Z=Z)
    q, _ = gp.fit_natgrads(model=q, train_data=gp.Dataset(X, Y + 300), verbose=False)
    assert error(q.marginals(X)[0] - 300) < 0.04


def test_a_classifier_learns_from_columns_in_different_units():
    rng = np.random.default_rng(0)
    clean = rng.uniform(-3, 3, (400, 3))
    labels = np.sin(clean[:, 0]) + 0.5 * np.cos(clean[:, 1]) + 0.3 * rng.normal(size=400) > 0

    def loss(table):
        table = np.c_[table, np.full(400, 0.1)]
        kernel = Matern52(np.ones(4))
        q = build(Bernoulli(), kernel=kernel, Z=table[:20])
        return gp.fit_lbfgs(model=q, train_data=gp.Dataset(table, labels), verbose=False)[1][-1]

    assert loss(clean * [1e3, 1e-3, 50]) < loss(clean) + 2 < 400 * np.log(2) / 2


def test_each_output_has_its_own_units():
    units, origin = np.array([1e-4, 1e4]), np.array([1.0, 0.0])
    y = origin + units * Y[:, None]
    y[::3, 0] = np.nan
    q = build(Gaussian(num_outputs=2), kernel=RBF(), Z=Z, mean_function=Constant())
    q, _ = gp.fit_lbfgs(model=q, train_data=gp.Dataset(X, y), verbose=False)
    assert error((q.marginals(X)[0] - origin) / units, TRUTH[:, None]) < 0.04


def test_the_log_noise_function_has_no_units():
    q = build(HeteroscedasticGaussian(), kernel=RBF(), Z=Z, mean_function=Constant())
    y = 1e7 + 1e4 * Y
    start = paramax.unwrap(start_of(q, X, y))
    signal, log_noise = start.model.prior.kernels
    total = signal.variance + start.model.likelihood.obs_stddev**2
    assert np.sqrt(total) == pytest.approx(y.std(), rel=0.2)
    levels = [float(mean.constant) for mean in start.model.prior.mean_functions]
    assert levels == pytest.approx([y.mean(), 0], abs=0.1 * y.std())
    assert (log_noise.variance, levels[1]) == pytest.approx((1, 0))


def test_each_part_of_a_kernel_follows_its_own_columns():
    table = np.c_[1e4 * X, 1e-4 * X, X]
    kernel = RBF(active_dims=[1]) * RBF(active_dims=[2]) + Linear(active_dims=[0])
    q = start_of(build(Bernoulli(), kernel=kernel, Z=table[::25]), table, Y > 0)
    product, linear = paramax.unwrap(q.model.prior.kernel).kernels
    assert 0.2e-4 < product.kernels[0].lengthscale < 2e-4
    assert product.kernels[1].lengthscale == pytest.approx(1)
    assert linear.diagonal(table).mean() == pytest.approx(1, rel=0.1)


@pytest.mark.parametrize(
    ("kernel", "x", "z", "options"),
    [
        (RBF(), X, Z, {}),
        (RBF(), 30 * X, np.linspace(-90, 90, 120), {}),
        (RBF(), np.full(500, 0.1), 0.1 + 1e-17 * Z, {}),
        (RBF(0.7), 1e4 * X, 1e4 * Z, {}),
        (RBF(paramax.non_trainable(PositiveReal(1.0))), 1e4 * X, 1e4 * Z, {}),
        (RBF(PositiveReal(1.0, gp.priors.LogNormal(0.0, 1.0))), 1e4 * X, 1e4 * Z, {}),
        (RBF(), 1e4 * X, 1e4 * Z, {"optim": optax.adam(0.01)}),
    ],
    ids=["clean", "long series", "constant", "given", "frozen", "prior", "own optimiser"],
)
def test_a_deliberate_or_workable_start_is_kept(kernel, x, z, options):
    q = build(Gaussian(), kernel=kernel, Z=z, mean_function=Constant())
    assert gap(start_of(q, x, Y, **options).model, q.model) < 1e-12


def test_bunched_inducing_inputs_do_not_shrink_the_lengthscale():
    q = start_of(build(Gaussian(), kernel=RBF(), Z=X[:20]), X, Y)
    assert paramax.unwrap(q.model.prior.kernel.lengthscale) >= 1


@pytest.mark.parametrize("family", [Dual, Moment])
def test_a_model_that_has_seen_data_is_kept(family):
    x, y = 1e4 * X, 1e4 * Y
    q = step(build(Gaussian(), family, RBF(), 1e4 * Z), gp.Dataset(x, y), 1.0)[0]
    assert gap(start_of(q, x, y).model, q.model) < 1e-12


def test_constant_targets_keep_a_usable_noise():
    q = start_of(build(Gaussian(), kernel=RBF(), Z=Z, mean_function=Constant()), X, 0 * X + 0.1)
    assert paramax.unwrap(q.model.likelihood.obs_stddev) == pytest.approx(1)


def test_under_jit_and_vmap_each_data_set_gets_its_own_start():
    def losses(units):
        q = build(Gaussian(), Moment, RBF(), units * Z, mean_function=Constant())
        data = gp.Dataset(units * X, units * Y + 1e3 * (units - 1))
        return gp.fit_natgrads(model=q, train_data=data, num_iters=3, verbose=False)[1]

    units = np.array([1e-4, 1.0, 1e4])
    expected = [losses(each) for each in units]
    np.testing.assert_allclose(jax.jit(jax.vmap(losses))(units), expected, rtol=1e-6)


def trained(kernel, x, y, z, **columns):
    q = build(Gaussian(), kernel=kernel, Z=z)
    return gp.fit_lbfgs(model=q, train_data=gp.Dataset(x, y, **columns), verbose=False)[0]


def test_a_signal_as_quick_as_the_inducing_inputs_allow_is_found():
    q = trained(RBF(), 1e3 * X, Y - TRUTH + np.sin(7 * X), 1e3 * Z)
    assert error(q.marginals(1e3 * X)[0], np.sin(7 * X)) < 0.1


def test_rows_of_no_weight_do_not_set_the_units():
    is_kept = X < 0
    x, y = np.where(is_kept, X, -9999), np.where(is_kept, Y, 1e9)
    q = trained(RBF(), x, y, Z / 2 - 1.5, weights=1.0 * is_kept)
    assert error(q.marginals(X[is_kept])[0], TRUTH[is_kept]) < 0.04


def test_a_rare_indicator_is_not_in_small_units():
    table = np.c_[X, np.arange(500) % 50 == 1]
    q = build(Gaussian(), kernel=RBF(np.ones(2)), Z=table[::25])
    assert gap(start_of(q, table, Y).model, q.model) < 1e-12


def test_a_shared_slope_variance_does_not_hide_a_small_column():
    table = np.c_[X, 1000 + 100 * np.random.default_rng(0).normal(size=500)]
    q = trained(Linear(), table, Y - TRUTH + 2 * X, table[::25])
    assert error(q.marginals(table)[0], 2 * X) < 0.04


def test_a_covariance_that_was_given_is_kept():
    model = gp.gps.Prior(RBF()) * Gaussian()
    q = Whitened(model, 1e4 * Z, variational_root_covariance=0.01 * np.eye(20))
    assert gap(start_of(q, 1e4 * X, Y), q) < 1e-9
