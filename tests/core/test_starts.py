"""What was left out is set from the data, and what was given is replaced only for good reason."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import paramax
import pytest
from dense import Dual, Moment, Whitened, gap, step
from scipy.stats import multivariate_normal
from sine_problem import X, Y, build

import dualgp as gp
from dualgp import kernels, likelihoods, mean_functions
from dualgp.kernels import RBF
from dualgp.likelihoods import Gaussian
from dualgp.mean_functions import Constant
from dualgp.parameters import Learnable, PositiveReal, Real, learnable
from dualgp.training import StartReplacedWarning

pytestmark = pytest.mark.filterwarnings("error::dualgp.training.StartReplacedWarning")
Z, DATA = np.linspace(-3, 3, 20), gp.Dataset(X, Y)
RAW = gp.Dataset(1e4 * X, 1e3 * Y)


def values(model):
    return paramax.unwrap(getattr(model, "model", model))


def unset(family=Dual, z=Z, **prior):
    return build(Gaussian(), family, RBF(), z, **prior)


def test_an_unset_parameter_reads_as_its_default(tmp_path):
    given = build(Gaussian(1.0), kernel=RBF(1.0, 1.0), Z=Z)
    assert gp.objectives.elbo(unset(), DATA) == gp.objectives.elbo(given, DATA)
    gp.save(tmp_path / "q", unset())
    assert eqx.tree_equal(gp.initialise(gp.load(tmp_path / "q"), RAW), gp.initialise(unset(), RAW))


def test_the_start_is_near_the_best_evidence_of_a_dense_gp():
    x, y = X[::5], Y[::5]
    start = values(gp.initialise(gp.gps.Prior(RBF()) * Gaussian(), gp.Dataset(x, y)))

    def evidence(lengthscale, variance, stddev):
        gram = variance * np.exp(-0.5 * (np.subtract.outer(x, x) / lengthscale) ** 2)
        return multivariate_normal(cov=gram + stddev**2 * np.eye(100)).logpdf(y)

    grid = [(s, v, n) for s in (0.5, 0.7, 0.9, 1.1) for v in (0.3, 1, 3) for n in (0.08, 0.1, 0.12)]
    kernel = start.prior.kernel
    found = evidence(
        *map(float, (kernel.lengthscale, kernel.variance, start.likelihood.obs_stddev))
    )
    # Each of three parameters may be a standard error out, which costs half a nat.
    assert found > max(evidence(*point) for point in grid) - 1.5


@pytest.mark.parametrize(
    "start_of",
    [
        lambda q: gp.fit_natgrads(model=q, train_data=RAW, num_iters=0, batch_size=7)[0],
        lambda q: gp.fit(model=q, train_data=RAW, num_iters=0, optim=optax.sgd(0.1))[0],
        lambda q: gp.fit_lbfgs(model=q, train_data=RAW, num_iters=1)[0],
        lambda q: (s := gp.training.NaturalGradientStep(q, RAW)).model(s.init()),
        lambda q: jax.jit(gp.initialise)(q, RAW),
        lambda q: jax.jit(lambda: gp.initialise(q, RAW))(),
    ],
    ids=["natgrads", "own optimiser", "lbfgs", "step", "jit", "closure"],
)
def test_every_way_to_train_has_the_same_start(start_of):
    q = unset(Moment, 1e4 * Z, mean_function=Constant())
    assert gap(start_of(q).model, gp.initialise(q, RAW).model) < 1e-8


def test_under_vmap_each_data_set_gets_its_own_start():
    def start(units):
        q = unset(Whitened, units * Z, mean_function=Constant())
        return values(gp.initialise(q, gp.Dataset(units * X, units * (Y + 1e3))))

    units = np.array([1e-4, 1.0, 1e4])
    for leaf, power in zip(
        jax.tree.leaves(jax.jit(jax.vmap(start))(units)), (1, 2, 1, 1), strict=True
    ):
        np.testing.assert_allclose(leaf / units**power, leaf[1], rtol=1e-6)


def test_order_repeats_and_weightless_rows_do_not_change_the_start():
    counts = np.random.default_rng(0).integers(0, 3, 500)
    rows = np.random.default_rng(1).permutation(np.repeat(np.arange(500), counts))
    junk = gp.Dataset(np.where(counts, X, -9999), np.where(counts, Y, 1e9), weights=counts)
    found, expected = (
        gp.initialise(unset(), d).model for d in (junk, gp.Dataset(X[rows], Y[rows]))
    )
    assert gap(found, expected) < 1e-8


def test_only_an_omitted_lengthscale_becomes_one_for_each_column():
    table = np.c_[X, 1e3 * np.cos(np.arange(500.0) ** 2), np.full(500, 0.1)]
    kernel = RBF() + RBF(5.0, active_dims=[0, 2]) + gp.freeze(RBF(), lambda k: k.lengthscale)
    model = gp.gps.Prior(kernel, mean_functions.Linear()) * Gaussian()
    start = values(gp.initialise(model, gp.Dataset(table, Y), keep_given=True)).prior
    omitted, given, frozen = (part.lengthscale for part in start.kernel.kernels)
    assert omitted.shape == start.mean_function.weights.shape == (3,)
    assert omitted[1] > 100 * omitted[0]
    assert (given, frozen) == pytest.approx((5.0, 1.0), rel=1e-15)


def test_a_hopeless_start_is_replaced_and_named():
    q = build(Gaussian(100.0), kernel=RBF(1.0), Z=1e4 * Z)
    with pytest.warns(StartReplacedWarning, match=r"kernel.lengthscale from 1.*keep_given"):
        start = gp.fit_natgrads(model=q, train_data=RAW, num_iters=0)[0]
    # Half a cycle of the sine is 1.6e4.
    assert 0.4e4 < values(start).prior.kernel.lengthscale < 1.6e4
    spelled = gp.training.unit_free(optax.adam(0.02, b2=0.99))
    with pytest.warns(StartReplacedWarning):
        assert (
            gap(gp.fit_natgrads(model=q, train_data=RAW, num_iters=0, optim=spelled)[0], start) == 0
        )


@pytest.mark.parametrize(
    "options",
    [
        {"keep_given": True},
        {"optim": optax.adam(0.01)},
        {"optim": gp.training.unit_free(optax.sgd(1.0))},
    ],
)
def test_given_values_are_kept_on_request(options):
    q = build(Gaussian(100.0), kernel=RBF(1.0), Z=1e4 * Z)
    start = values(gp.fit_natgrads(model=q, train_data=RAW, num_iters=0, **options)[0])
    assert (start.prior.kernel.lengthscale, start.likelihood.obs_stddev) == pytest.approx((1, 100))
    assert start.prior.kernel.variance > 1e4


@pytest.mark.parametrize("lengthscale", [0.3, 1.0, 1.0001, 2.0])
def test_a_workable_start_is_kept_bit_for_bit(lengthscale):
    q = build(Gaussian(0.5), kernel=RBF(lengthscale, 2.0), Z=Z, mean_function=Constant(0.3))
    assert eqx.tree_equal(gp.initialise(q, DATA), q)


def test_a_default_that_was_changed_afterwards_counts_as_given():
    q = eqx.tree_at(lambda q: q.model.prior.kernel.lengthscale.raw, unset(), jnp.array(30.0))
    assert gp.initialise(q, DATA, keep_given=True).prior.kernel.lengthscale.raw == 30


@pytest.mark.parametrize("family", [Dual, Moment])
def test_a_model_that_has_seen_data_is_kept(family):
    q = step(unset(family, 1e4 * Z), RAW, 1.0)[0]
    for start in (gp.initialise(q, RAW), jax.jit(gp.initialise)(q, RAW)):
        assert all(map(np.array_equal, jax.tree.leaves(start), jax.tree.leaves(q), strict=True))


def test_each_output_has_its_own_units():
    units, origin = np.array([1e-4, 1e4]), np.array([1.0, 0.0])
    y = origin + units * Y[:, None]
    y[::3, 0] = np.nan
    q = build(Gaussian(num_outputs=2), kernel=RBF(), Z=Z, mean_function=Constant())
    start = values(gp.initialise(q, gp.Dataset(X, y)))
    # The noise is 0.1, and 170 rows give it to 5%.
    np.testing.assert_allclose(start.likelihood.obs_stddev / units, 0.1, rtol=0.2)


def test_the_log_noise_function_has_no_units():
    q = build(likelihoods.HeteroscedasticGaussian(), kernel=RBF(), Z=Z, mean_function=Constant())
    start = values(gp.initialise(q, gp.Dataset(X, 1e7 + 1e4 * Y)))
    assert start.likelihood.obs_stddev == pytest.approx(1e3, rel=0.2)
    assert (
        start.prior.kernels[1].variance,
        start.prior.mean_functions[1].constant,
    ) == pytest.approx((1, 0))


class Cauchy(kernels.AbstractKernel):
    lengthscale: Learnable = learnable(PositiveReal, "lengthscale", default=1.0)
    variance: Learnable = learnable(PositiveReal, "variance", default=1.0)

    def __call__(self, x1, x2):
        return self.variance / (1 + jnp.sum(((x1 - x2) / self.lengthscale) ** 2))


class Ramp(mean_functions.AbstractMeanFunction):
    knee: Learnable = learnable(Real, "knee", default=0.0)
    name: str = eqx.field(static=True, default="knee")

    def at_row(self, x):
        return 5.0 * (x[0] > self.knee)

    def propose(self, clues):
        return [{self.name: knee} for knee in (-2.0, 1.0, 2.0)]


class LogNormal(likelihoods.AbstractLikelihood):
    spread: Learnable = learnable(PositiveReal, "spread", default=1.0)

    def log_density(self, y, f):
        return jax.scipy.stats.norm.logpdf(jnp.log(y), f, self.spread) - jnp.log(y)

    def propose(self, clues):
        return [{"spread": spread} for spread in (1.0, 0.1, 0.01)]


def test_a_users_own_parts_propose_their_starts():
    data = gp.Dataset(1e4 * X, 1e6 * np.exp(Y))
    start = values(gp.initialise(gp.gps.Prior(Cauchy(), Constant()) * LogNormal(), data))
    assert start.likelihood.spread == pytest.approx(0.1)
    assert 0.4e4 < start.prior.kernel.lengthscale < 4e4
    assert start.prior.mean_function.constant == pytest.approx(np.log(1e6), abs=1)

    model, data = gp.gps.Prior(RBF(), Ramp()) * Gaussian(), gp.Dataset(X, Y + 5 * (X > 1))
    assert values(gp.initialise(model, data)).prior.mean_function.knee == 1
    with pytest.raises(ValueError, match=r"names '.*\.kene', but the parameters are"):
        gp.initialise(gp.gps.Prior(RBF(), Ramp(name="kene")) * Gaussian(), data)


class Wrapped(kernels.AbstractKernel):
    base: kernels.AbstractKernel
    width: int = eqx.field(static=True)

    def __call__(self, x1, x2):
        return self.base(x1[: self.width], x2[: self.width])


def test_a_kernel_that_is_held_starts_as_it_would_alone():
    data = gp.Dataset(np.c_[1e4 * X, np.cos(np.arange(500.0) ** 2)][::4], Y[::4])

    def start(kernel):
        return values(gp.initialise(gp.gps.Prior(kernel) * Gaussian(), data)).prior.kernel

    # The polishing stops within about a tenth of the best lengthscale, from wherever it began.
    alone = float(start(RBF()).lengthscale[0])
    assert start(Wrapped(RBF(), 2)).base.lengthscale[0] == pytest.approx(alone, rel=0.3)
    assert start(Wrapped(RBF(), 1)).base.lengthscale.shape == ()


@pytest.mark.parametrize("weights", [np.full(100, 5.0), 1.0 + np.arange(100) % 5])
def test_large_weights_are_not_taken_for_noise_free_rows(weights):
    data = gp.Dataset(X[::5], Y[::5], weights=weights)
    start = values(gp.initialise(gp.gps.Prior(RBF()) * Gaussian(), data))
    assert start.likelihood.obs_stddev == pytest.approx(0.1, rel=0.3)


def test_cutpoints_that_suit_a_strong_signal_are_kept():
    labels = gp.Dataset(X, np.digitize(Y, [-0.4, 0.4]))
    q = build(likelihoods.Ordinal(3, -7.0, [14.0]), kernel=RBF(0.9, 200.0), Z=Z)
    assert eqx.tree_equal(gp.initialise(q, labels), q)


@pytest.mark.parametrize("cycles", [2.3, 17.5, 140.0])
def test_the_periodogram_finds_a_cycle_on_a_trend(cycles):
    x = np.random.default_rng(0).uniform(0, 1, (1024, 1))
    y = 20 * x + np.sin(2 * np.pi * cycles * x) + np.random.default_rng(1).normal(size=x.shape)
    found = 1 / gp.clues.Clues(x, y, np.ones_like(y)).periods(3)
    # A periodogram resolves one cycle over the span, and the peak's centre to a part of that.
    assert np.abs(found - cycles).min() < 0.25


def test_the_default_jitter_follows_the_noise_and_has_the_right_gradient():
    def loss(raw, **jitter):
        noise = PositiveReal(1.0)._replace(raw=raw)
        q = build(Gaussian(noise), Z=X[::25], **jitter)
        return gp.objectives.collapsed_elbo(q, gp.Dataset(X[::25], np.sin(X[::25])))

    raw = PositiveReal(1e-4).raw
    covariance = np.exp(-0.5 * (np.subtract.outer(X[::25], X[::25]) / 0.7) ** 2) + 1e-8 * np.eye(20)
    exact = multivariate_normal(cov=covariance, allow_singular=True).logpdf(np.sin(X[::25]))
    # With Z = X the bound loses at most about the jitter's share of the noise, for each row.
    assert exact - 20 * 1e-3 < loss(raw) < exact + 1e-4
    assert loss(raw, jitter=1e-6) < exact - 100
    slope = float(loss(raw + 0.01) - loss(raw - 0.01)) / 0.02
    assert float(jax.grad(loss)(raw)) == pytest.approx(slope, rel=1e-3)
