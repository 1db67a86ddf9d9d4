"""A fit ends well, or says how it did not."""

import threading
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import dualgp as gp
from dualgp import _advice as advice
from dualgp.estimators import GPRegressor, recipe
from dualgp.training import StillImprovingWarning, TooFewInducingWarning, endings
from dualgp.variational_families import DualVariationalGaussian, WhitenedVariationalGaussian

pytestmark = pytest.mark.filterwarnings(
    "error::dualgp.training.StillImprovingWarning", "error::dualgp.training.TooFewInducingWarning"
)

RNG = np.random.default_rng(0)
X, NOISE = RNG.uniform(-3, 3, 600), RNG.normal(size=600)
SMOOTH = gp.Dataset(X, np.sin(2 * X) + 0.1 * NOISE)
DETAILED = gp.Dataset(X, np.sin(X) + 0.3 * np.sin(40 * X) + 0.1 * NOISE)


def family(kernel=None, likelihood=None, kind=DualVariationalGaussian):
    prior = gp.gps.Prior(kernel or gp.kernels.RBF(0.8, 1.0))
    return kind(prior * (likelihood or gp.likelihoods.Gaussian(0.5)), np.linspace(-3, 3, 16))


def adam(rate, later=None):
    """`later` takes over at iteration 300. Every such optimiser shares one compiled loop."""
    rates = np.array([rate, rate if later is None else later])
    schedule = lambda count: jnp.where(count < 300, rates[0], rates[1])  # noqa: E731
    return gp.training.unit_free(optax.adam(schedule, b2=0.99))


def natgrads(optim, model=None, data=SMOOTH, **options):
    options = {"batch_size": 50, "num_iters": 600, "verbose": False, **options}
    return gp.fit_natgrads(model=model or family(), train_data=data, optim=optim, **options)


def lbfgs(data, model=None, **options):
    return gp.fit_lbfgs(model=model or family(), train_data=data, verbose=False, **options)


def loss_a_row(q, data=SMOOTH):
    return -float(gp.objectives.elbo(q, data)) / data.n


RUINOUS = 0.02, -0.01  # Learns, and then climbs.


def steep_counts(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(2000, 2))
    data = gp.Dataset(X, rng.poisson(3 * np.exp(4 * np.sin(1.5 * X[:, 0]) + 2 * X[:, 1])))
    model = gp.gps.Prior(gp.kernels.Matern12(np.array([2.0, 6.0]), 10.0)) * gp.likelihoods.Poisson()
    return DualVariationalGaussian(model, gp.inducing.kmeans(X, 30)), data


def test_shaking_the_inducing_inputs_does_not_inflate_the_mean():
    q = family(gp.kernels.Matern12(1.0, 1.0), gp.likelihoods.Gaussian(0.01))
    q = gp.update(q, SMOOTH)
    sparse = q.sparse_model()

    @jax.jit
    def sizes(moves):
        def shake(carry, move):
            old, sites = carry
            new = type(sparse)(sparse.model, sparse.Z + move).factorise()
            sites = q.transport.carry_about(sites, sites.posterior().mean, old, new)
            return (new, sites), jnp.linalg.norm(sites.posterior().mean)

        basis = sparse.factorise()
        return jax.lax.scan(shake, (basis, q.sites(basis)), moves)[1]

    size = sizes(0.01 * np.random.default_rng(1).normal(size=(100, 16, 1)))
    # The mean is projected at each move, which cannot lengthen it.
    assert size.max() <= 1.01 * size[0]


@pytest.mark.slow
@pytest.mark.optimised
@pytest.mark.filterwarnings("ignore::dualgp.training.StillImprovingWarning")
@pytest.mark.filterwarnings("ignore::dualgp.training.TooFewInducingWarning")
@pytest.mark.parametrize("seed", range(3))
def test_mini_batches_of_steep_counts_end_near_lbfgs(seed):
    start, data = steep_counts(seed)
    q, _ = gp.fit_natgrads(model=start, train_data=data, batch_size=256, verbose=False)
    # A nat a row is what the library itself calls far worse.
    assert loss_a_row(q, data) < loss_a_row(lbfgs(data, start)[0], data) + 1


@pytest.mark.slow
@pytest.mark.optimised
def test_counts_stay_finite_while_a_period_and_the_inducing_inputs_both_move():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 13, 500)
    f = 7 + np.sin(2 * np.pi * x) + 0.5 * np.cos(4 * np.pi * x)
    model = gp.gps.Prior(gp.kernels.Periodic(), gp.mean_functions.Constant())
    start = DualVariationalGaussian(model * gp.likelihoods.Poisson(), gp.inducing.kmeans(x, 16))
    data = gp.Dataset(x, rng.poisson(np.exp(f)))
    q, _ = gp.fit_natgrads(model=start, train_data=data, batch_size=128, verbose=False)
    # One count gives its log rate to 0.03.
    assert np.std(q.marginals(x)[0] - f) < 0.03


@pytest.mark.parametrize("multiple", [None, pytest.param(1e-6, marks=pytest.mark.slow)])
def test_a_climb_raises_with_the_best_model(multiple):
    objective = multiple and (lambda q, data: -multiple * gp.objectives.elbo(q, data))
    with pytest.raises(gp.TrainingDiverged, match="above its best") as caught:
        natgrads(adam(*RUINOUS), objective=objective)
    error = caught.value
    assert error.stayed_finite and error.iteration == len(error.history)
    assert loss_a_row(error.model) < loss_a_row(lbfgs(SMOOTH)[0]) + 0.25


def test_a_climb_is_found_again_in_a_checkpoint(tmp_path):
    errors = []
    for _ in range(2):
        with pytest.raises(gp.TrainingDiverged, match="above its best") as caught:
            natgrads(adam(*RUINOUS), checkpoint=tmp_path / "run")
        errors.append(caught.value)
    np.testing.assert_array_equal(*(error.model.dual_vector for error in errors))


def test_validation_returns_the_best_model_of_a_climb():
    q, _ = natgrads(adam(*RUINOUS), validation_data=SMOOTH)
    assert loss_a_row(q) < loss_a_row(lbfgs(SMOOTH)[0]) + 0.25


@pytest.mark.slow
def test_plain_gradient_steps_that_climb_from_the_start_give_it_back():
    start = family(kind=WhitenedVariationalGaussian)
    with pytest.raises(gp.TrainingDiverged, match="at iteration 0") as caught:
        gp.fit(model=start, train_data=SMOOTH, optim=adam(-0.01), num_iters=40, verbose=False)
    assert loss_a_row(caught.value.model) == pytest.approx(loss_a_row(start))


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [50, -1])
def test_a_climb_raises_under_jit(batch_size):
    @jax.jit
    def run(later):
        optim = optax.adam(lambda count: jnp.where(count < 300, 0.02, later), b2=0.99)
        return natgrads(gp.training.unit_free(optim), batch_size=batch_size)[1]

    assert np.isfinite(run(0.02)).all()
    with pytest.raises(Exception, match="far above its best"):
        run(RUINOUS[1]).block_until_ready()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::dualgp.training.StreamWarning")
def test_a_stream_that_grows_noisier_has_not_climbed():
    def pieces():
        rng = np.random.default_rng(2)
        for noise in 0.1, 3.0:
            x = rng.uniform(-3, 3, 1024 * 32)
            yield x, np.sin(2 * x) + noise * rng.normal(size=len(x))

    _, history = natgrads(adam(0.02), data=pieces(), n_total=2**16, batch_size=32, num_iters=None)
    assert (history[-32:].mean() - history[900:1000].mean()) / 2**16 > 2


def test_wild_batches_at_the_optimum_are_no_climb():
    data = gp.Dataset(X, np.sin(2 * X) + 0.1 * NOISE + 30 * (np.arange(600) == 0))
    best = gp.update(family(likelihood=gp.likelihoods.Gaussian(0.5)), data)
    for count in range(1, 25):  # Some of these end on the batch with the outlier.
        natgrads(adam(0.0), best, data, num_iters=count, natgrad_lr=0.0)


def test_an_unfinished_fit_says_so_outside_the_library():
    with pytest.warns(StillImprovingWarning, match="larger num_iters") as caught:
        natgrads(adam(0.002))
    (warning,) = caught  # The type checker's wrapper stands between this file and the library.
    assert not warning.filename.startswith(gp.__path__[0])


def test_fits_that_level_or_are_cut_short_are_quiet():
    natgrads(adam(0.02))
    natgrads(adam(0.002), num_iters=199)
    natgrads(adam(0.002), callback=lambda progress: progress.iteration == 600)


def test_noise_is_seldom_taken_for_a_gain():
    # Three standard errors are passed 0.13% of the time, or a little more when they are estimated.
    histories = np.random.default_rng(3).normal(size=(1000, 1000))
    assert sum(endings.recent_gain(history) > 0 for history in histories) <= 8


def test_detail_that_was_taken_for_noise_is_reported():
    with pytest.warns(TooFewInducingWarning, match=r"taken for noise.*fit_neighbours"):
        lbfgs(DETAILED)


@pytest.mark.slow
def test_unexplained_variance_is_reported():
    q = gp.freeze(family(gp.kernels.RBF(0.1, 1.0)), lambda q: q.model.prior.kernel)
    with pytest.warns(TooFewInducingWarning, match="leave unexplained"):
        lbfgs(DETAILED, q)


@pytest.mark.parametrize(
    "data",
    [
        SMOOTH,
        gp.Dataset(X, np.sin(2 * X)),
        gp.Dataset(X, NOISE),
        gp.Dataset(X, np.sin(X) + 0.1 * np.exp(X) * NOISE),
        SMOOTH.take(np.arange(600) // 3),
    ],
    ids=["smooth", "no noise", "no signal", "uneven noise", "repeated rows"],
)
def test_enough_inducing_inputs_are_not_reported(data):
    lbfgs(data)


@pytest.mark.slow
def test_the_wrong_kernel_is_not_blamed_on_the_inducing_inputs():
    lbfgs(SMOOTH, family(gp.kernels.Linear(1.0)))


@pytest.mark.slow
def test_classes_are_judged_too():
    q = family(likelihood=gp.likelihoods.Bernoulli())
    lbfgs(gp.Dataset(X, 1.0 * (np.sin(2 * X) > 0)), q)
    with pytest.warns(TooFewInducingWarning):
        lbfgs(gp.Dataset(X, 1.0 * (np.sin(X) + np.sin(40 * X) > 0)), q)


def test_stages_silence_only_their_own_thread():
    seen = []
    with advice.in_stages():
        lbfgs(DETAILED)
        other = threading.Thread(target=lambda: seen.append(advice.is_wanted()))
        other.start()
        other.join()
    assert seen == [True] and advice.is_wanted()


@pytest.mark.slow
@pytest.mark.optimised
def test_an_estimator_warns_once_for_all_of_its_stages():
    rng = np.random.default_rng(4)
    x = rng.uniform(-3, 3, (3000, 1))
    y = np.sin(x[:, 0]) + 0.3 * np.sin(40 * x[:, 0]) + 0.1 * rng.normal(size=3000)
    with warnings.catch_warnings(record=True, action="always") as caught:
        GPRegressor(8, method="inducing", random_state=0).fit(x, y)
    assert [warning.category for warning in caught] == [TooFewInducingWarning]


@pytest.mark.slow
@pytest.mark.optimised
def test_an_estimator_goes_on_from_the_best_of_a_stage_that_climbed(monkeypatch):
    ruinous = [adam(0.05, RUINOUS[1])]

    def first_stage_climbs(**options):
        return gp.fit_natgrads(**options | ({"optim": ruinous.pop()} if ruinous else {}))

    monkeypatch.setattr(recipe, "fit_natgrads", first_stage_climbs)
    rng = np.random.default_rng(5)
    x = rng.uniform(-3, 3, (3000, 1))
    y = np.sin(x[:, 0]) + 0.1 * rng.normal(size=3000)
    model = GPRegressor(8, method="inducing", num_iters=1200, random_state=0).fit(x, y)
    assert model.n_iter_ < 1200 and model.score(x, y) > 0.97  # The noise allows 0.98.
