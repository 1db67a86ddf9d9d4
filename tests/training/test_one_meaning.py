"""A fit depends on the values that it is given, and never on how they are spelled."""

import functools
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import paramax
import pytest
from dense import Dual, Moment, Whitened, gap, step
from fitting_helpers import no_compiles
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats

import dualgp as gp
from dualgp.objectives import collapsed_elbo, elbo, row_sum, tight_elbo
from dualgp.objectives.losses import read_loss
from dualgp.variational_families import AbstractMomentFamily, HoldWhitened, Posterior

RNG = np.random.default_rng(0)
X, Z = RNG.uniform(-3, 3, 60), np.linspace(-3, 3, 6)
Y = np.sin(X) + 0.3 * RNG.normal(size=60)
DATA = gp.Dataset(X, Y)
# Rounding of 1e-16, times a condition number under 1e4, over at most 15 steps that may amplify it.
ROUNDING = 1e-8


def start(family=Dual, likelihood=None):
    lengthscale = gp.parameters.PositiveReal(1.1, prior=gp.priors.LogNormal(1.0, 0.2))
    return family(
        gp.gps.Prior(gp.kernels.RBF(lengthscale)) * (likelihood or gp.likelihoods.Gaussian(0.5)), Z
    )


@functools.cache
def moved(family):
    return step(start(family), DATA, 0.3)[0]


def train(fit, family, objective=None, **options):
    # At the prior some gradients are pure rounding, which Adam would scale up to a full step.
    options = {"model": moved(family), "train_data": DATA, "num_iters": 15} | options
    q, history = fit(objective=objective, verbose=False, **options)
    return (q.model, q.inducing_inputs, q.moments()), history


def by_hand(q, data):
    """The textbook mini-batch ELBO, negated."""
    terms = q.likelihood.expected_log_likelihood(data.y, *q.marginals(data.X))
    return q.prior_kl() - data.n_total / data.n * terms.sum()


def lengthscale(q):
    return paramax.unwrap(q.prior.kernel.lengthscale)


FITS = {
    "fit_natgrads": functools.partial(train, gp.fit_natgrads, Dual, batch_size=25),
    "fit": functools.partial(train, gp.fit, Moment, batch_size=25),
    "sgd": functools.partial(train, gp.fit, Whitened, optim=optax.sgd(1e-3)),
    "fit_lbfgs": functools.partial(train, gp.fit_lbfgs, Dual, num_iters=8),
}


@functools.cache
def default(name):
    return FITS[name]()


@pytest.mark.parametrize("name", FITS)
@settings(max_examples=6, deadline=None, derandomize=True, database=None)
@given(st.floats(-9, 9), st.floats(-100, 100))
def test_every_multiple_of_a_loss_trains_alike(name, exponent, constant):
    scale = 10.0**exponent
    model, history = FITS[name](lambda q, data: scale * (constant - elbo(q, data) / data.n_total))
    assert gap(model, default(name)[0]) < ROUNDING
    np.testing.assert_allclose((history / scale - constant) * 60, default(name)[1], rtol=ROUNDING)


@pytest.mark.parametrize("name", ["fit_natgrads", "fit"])
def test_a_loss_that_is_not_recognised_trains_alike_on_real_rows(name):
    """Batches of 25 do not divide the 60 rows, and this loss knows nothing of weights."""
    model, history = FITS[name](lambda q, data: by_hand(q, data) / 700)
    assert gap(model, default(name)[0]) < ROUNDING
    np.testing.assert_allclose(700 * history, default(name)[1], rtol=ROUNDING)


def test_lbfgs_takes_a_loss_that_is_not_recognised():
    options = {"num_iters": None, "tolerance": 1e-9}
    found = FITS["fit_lbfgs"](lambda q, data: by_hand(q, data) / 700, **options)[1][-1]
    assert 700 * found == pytest.approx(float(FITS["fit_lbfgs"](**options)[1][-1]), abs=1e-4)


def predictive(likelihood, y, mean, variance):
    return likelihood.log_tilted(y, mean, variance)


# Each loss, the weight of its KL, and whether it may take the one pass.
LOSSES = [
    (lambda q, d: -elbo(q, d) / d.n, 1 / 60, True),
    (lambda q, d: 0 - elbo(q, d), 1, True),
    (jax.jit(lambda q, d: 3 - 2 * tight_elbo(q, d)), 2, True),
    (eqx.filter_jit(lambda q, d: -collapsed_elbo(q, d) / d.n_total), 1 / 60, True),
    (lambda q, d: jnp.maximum(lengthscale(q) - 9, 0) - elbo(q, d), 1, True),
    (lambda q, d: -elbo(q, d) - 0.75 * q.prior_kl(), 0.25, True),
    (lambda q, d: 0.5 * q.prior_kl() - row_sum(q, d, predictive), 0.5, True),
    (lambda q, d: -elbo(q, d) * lengthscale(q), 1.1, False),
    (lambda q, d: jnp.maximum(-elbo(q, d), 0.0), 1, False),
    (lambda q, d: -elbo(q, gp.Dataset(d.X, 2 * d.y)), 1, False),
    (lambda q, d: -elbo(q, d) - tight_elbo(q, d), 2, False),
    (lambda q, d: -elbo(q, d) + sum(jnp.tanh(a).sum() for a in jax.tree.leaves(q)), 1, False),
    (lambda q, d: -4 * row_sum(q, d), 4, False),
]


@pytest.mark.parametrize(("objective", "scale", "is_quick"), LOSSES, ids=range(len(LOSSES)))
def test_a_loss_is_read_as_what_it_computes(objective, scale, is_quick):
    q = moved(Dual)
    loss = read_loss(objective, q, DATA)
    assert (loss.term is not None) == is_quick
    assert loss.scale(DATA) == pytest.approx(scale, rel=1e-9)
    expected = objective(paramax.unwrap(q), DATA)
    assert eqx.filter_jit(loss)(q, DATA) == pytest.approx(float(expected), rel=1e-12)


def test_a_row_term_of_ones_own_trains_as_it_does_written_out():
    def quick(q, data):
        return 0.5 * q.prior_kl() - row_sum(q, data, predictive) + lengthscale(q) ** 2

    def written_out(q, data):
        mean, variance = q.marginals(data.X)
        spread = jnp.sqrt(variance + q.likelihood.obs_stddev**2)
        fit = jax.scipy.stats.norm.logpdf(data.y[:, 0], mean, spread).sum()
        return 0.5 * q.prior_kl() - fit + lengthscale(q) ** 2

    assert gap(*(train(gp.fit_natgrads, Dual, loss) for loss in (quick, written_out))) < ROUNDING


def test_jit_and_its_absence_change_nothing():
    def run(count, **options):
        return FITS["fit_natgrads"](lambda q, data: -elbo(q, data) / count, **options)

    expected = default("fit_natgrads")[0]
    assert gap(jax.jit(run)(60.0)[0], expected) < ROUNDING
    traced = jax.jit(lambda c: FITS["fit_natgrads"](lambda q, data: c * by_hand(q, data)))
    assert gap(traced(1e-3)[0], expected) < ROUNDING
    with jax.disable_jit():
        loss = read_loss(lambda q, data: -elbo(q, data) / data.n, start(), DATA)
    assert loss.term is not None and loss.scale(DATA) == pytest.approx(1 / 60)


def test_a_closure_is_read_at_every_call_and_compiles_once():
    def penalised(q, data):
        return -elbo(q, data) + weight * (lengthscale(q) - 3) ** 2

    def run():
        optim = optax.adam(lambda _: 0.1)
        return lengthscale(
            train(gp.fit_natgrads, Dual, penalised, optim=optim, num_iters=300)[0][0]
        )

    weight = 1e-9
    free = run()
    weight = 1e6
    with no_compiles():
        pulled = run()
    assert abs(free - 3) > 0.1 and pulled == pytest.approx(3, abs=1e-3)


def test_an_optimisers_closure_is_read_at_every_call():
    optim, moves = optax.sgd(lambda _: size), []
    for size in (1e-4, 2e-4):  # noqa: B007
        model = train(gp.fit, Whitened, optim=optim, num_iters=1)[0][0]
        moves.append(model.likelihood.obs_stddev.raw - start().likelihood.obs_stddev.raw)
    assert moves[1] == pytest.approx(2 * float(moves[0]), rel=1e-9)


def test_the_public_step_reads_its_loss_for_each_shape_of_batch():
    batch = gp.Dataset(X[:20], Y[:20], n_total=60)
    natural = gp.training.NaturalGradientStep(start(), DATA, objective=by_hand)
    plain = gp.training.NaturalGradientStep(start(), DATA)
    found, expected = (own(own.init(), batch) for own in (natural, plain))
    assert gap((found[0], found[1].loss), (expected[0], expected[1].loss)) < ROUNDING


def test_what_is_done_to_the_gradient_shows_in_the_info():
    q = gp.initialise(start(Whitened, gp.likelihoods.Gaussian(0.05)), DATA, keep_given=True)

    def loss(q, data):
        return -elbo(q, data) / 8

    gradient = eqx.filter_grad(loss)(q, DATA).likelihood.obs_stddev.raw
    for kind in (gp.training.GradientStep, gp.training.NaturalGradientStep):
        own = kind(q, DATA, objective=loss, optim=optax.sgd(1e-3))
        state, info = own(own.init(), DATA)
        move = own.model(state).likelihood.obs_stddev.raw - q.likelihood.obs_stddev.raw
        assert move == pytest.approx(float(-1e-3 * info.gradient_scale * gradient), rel=1e-6)
        assert (info.gradient_scale < 8) == (kind is gp.training.NaturalGradientStep)


def test_an_explicit_floor_applies_to_gaussian_noise_too():
    """A floor of 16 on a precision of 4 narrows q(u) as noise of 0.25 does."""
    floored = step(start(), DATA, 1.0, beta_floor=16.0)[0]
    precise = step(start(likelihood=gp.likelihoods.Gaussian(0.25)), DATA, 1.0)[0]
    assert gap(floored.moments()[1], precise.moments()[1]) < ROUNDING


class MeanField(AbstractMomentFamily):
    transport = HoldWhitened()

    def posterior(self, basis):
        mean, root = self.stored()
        return Posterior(mean, root * jnp.eye(root.shape[-1]), is_upper=False)

    def store(self, basis, sites):
        eye = jnp.eye(sites.matrix.shape[-1])
        return sites.posterior().mean, eye / jnp.sqrt(1 + sites.matrix * eye)

    def stored_prior(self):
        return np.zeros((1, self.num_inducing)), np.eye(self.num_inducing)[None]


@functools.cache
def best_mean_field_loss():
    """The collapsed bound, less what a diagonal covariance loses, at its best variance."""
    unit = lambda a, b: np.exp(-0.5 * np.subtract.outer(a, b) ** 2 / 1.5**2)  # noqa: E731
    features = np.linalg.solve(np.linalg.cholesky(unit(Z, Z) + 1e-6 * np.eye(6)), unit(Z, X))

    def loss(log_variance):
        W = np.exp(log_variance / 2) * features
        precision = np.eye(6) + W @ W.T / 0.09
        lost = np.log(np.diag(precision)).sum() - np.linalg.slogdet(precision)[1]
        evidence = stats.multivariate_normal(cov=W.T @ W + 0.09 * np.eye(60)).logpdf(Y)
        return lost / 2 + np.sum(np.exp(log_variance) - (W**2).sum(0)) / 0.18 - evidence

    return optimize.minimize_scalar(loss, bounds=(-5, 5)).fun


@pytest.mark.parametrize("fit", [gp.fit, gp.fit_natgrads, gp.fit_lbfgs])
def test_a_family_of_ones_own_is_the_one_that_is_trained(fit):
    q = MeanField(gp.gps.Prior(gp.kernels.RBF(1.5)) * gp.likelihoods.Gaussian(0.3), Z)
    held = lambda q: (q.inducing_inputs, q.model.likelihood, q.model.prior.kernel.lengthscale)  # noqa: E731
    decay = gp.training.unit_free(optax.adam(optax.cosine_decay_schedule(0.05, 5000)))
    options = {"tolerance": 1e-8} if fit is gp.fit_lbfgs else {"optim": decay, "num_iters": 5000}
    q, history = fit(model=gp.freeze(q, held), train_data=DATA, verbose=False, **options)
    assert type(q) is MeanField
    assert history[-1] == pytest.approx(-float(elbo(q, DATA)), abs=1e-3)
    assert history[-1] == pytest.approx(best_mean_field_loss(), abs=1e-2)


# Ways to say the same thing: each maps the plain call's arguments to others that mean the same.
SPELLINGS = [
    lambda o: {"train_data": gp.Dataset(X.tolist(), Y[:, None], n_total=60)},
    lambda o: {"train_data": gp.Dataset(jnp.asarray(X), pd.Series(Y), weights=np.ones(60, int))},
    lambda o: {"model": paramax.unwrap(o["model"]), "objective": with_the_prior},
    lambda o: {"optim": gp.training.unit_free(optax.adam(0.02, b2=0.99))},
    lambda o: {"beta_floor": -np.inf, "patience": None, "mesh": None},
    lambda o: {"batch_size": np.int32(25), "num_iters": np.int64(15)},
    lambda o: {"key": jax.random.PRNGKey(0)},
    lambda o: {"callback": lambda progress: None, "check_every": 4},
    lambda o: {"model": pickle.loads(pickle.dumps(o["model"]))},
]


def with_the_prior(q, data):
    """An unwrapped model has lost its prior."""
    return -elbo(q, data) - gp.priors.LogNormal(1.0, 0.2).log_prob(lengthscale(q))


@pytest.mark.parametrize("seed", range(4))
def test_equivalent_calls_agree(seed):
    options = {"model": moved(Dual)}
    for index in np.random.default_rng(seed).permutation(len(SPELLINGS))[:5]:
        options |= SPELLINGS[index](options)
    found, expected = FITS["fit_natgrads"](**options), default("fit_natgrads")
    assert gap(found[0][2], expected[0][2]) < ROUNDING
    np.testing.assert_allclose(found[1], expected[1], rtol=ROUNDING)


def test_the_collapsed_bound_of_other_rows_has_its_scale_too():
    loss = read_loss(lambda q, _: -collapsed_elbo(q, DATA) / 8, start(), DATA)
    assert loss.ignores_sites and loss.scale(DATA) == 1 / 8
    with pytest.raises(ValueError, match="minus sign"):
        read_loss(lambda q, _: collapsed_elbo(q, DATA), start(), DATA)


def test_a_closure_in_a_derivative_rule_is_current():
    def gradient(slope):
        identity = jax.custom_vjp(lambda x: x)
        identity.defvjp(lambda x: (x, None), lambda _, adjoint: (slope * adjoint,))
        loss = read_loss(lambda q, d: identity(lengthscale(q)) - elbo(q, d), start(), DATA)
        return penalty_gradient(paramax.unwrap(start()), loss).prior.kernel.lengthscale

    penalty_gradient = eqx.filter_jit(eqx.filter_grad(lambda q, loss: loss.penalty(q, DATA)))
    assert (gradient(2.0), gradient(5.0)) == (2, 5)


def test_a_fit_maps_over_the_scale_of_its_loss():
    def run(scale):
        return FITS["fit_natgrads"](lambda q, data: -scale * elbo(q, data))[1] / scale

    found = jax.vmap(run)(jnp.array([1.0, 1e-3]))
    np.testing.assert_allclose(found, np.tile(default("fit_natgrads")[1], (2, 1)), rtol=ROUNDING)
