"""The closed-form gradients, against autodiff through a dense implementation."""

import dense
import equinox as eqx
import jax
import numpy as np
import optax
import paramax
import pytest
from dense import Dual, Moment, Whitened, gap, step, steps

import dualgp as gp
from dualgp.objectives import collapsed_elbo, dual_elbo, elbo, tight_elbo

RNG = np.random.default_rng(0)
X, Z, F = RNG.normal(size=(40, 2)), RNG.normal(size=(7, 2)), RNG.normal(size=(40, 3))
WEIGHTS = RNG.uniform(0.0, 2.0, 40)
PROBLEMS = {
    "gaussian": (gp.likelihoods.Gaussian(0.6), F[:, 0]),
    "poisson": (gp.likelihoods.Poisson(), RNG.poisson(2.0, 40)),
    "student": (gp.likelihoods.StudentT(4.0, 0.3), F[:, 0] ** 3),
    "softmax": (gp.likelihoods.Softmax(3), F.argmax(1)),
    "uneven": (gp.likelihoods.HeteroscedasticGaussian(), F[:, 0]),
}


def problem(family, name, **extras):
    likelihood, y = PROBLEMS[name]
    kernel = gp.kernels.Matern52([0.8, 1.3], 1.4)
    prior = gp.gps.Prior(kernel, gp.mean_functions.Constant(0.3), jitter=1e-3)
    return family(prior * likelihood, Z), gp.Dataset(X, y, weights=WEIGHTS, **extras)


def hyper(q):
    return q.model, q.inducing_inputs


def advance(q, data, natgrad_lr, step_size, objective=None):
    natural = gp.training.NaturalGradientStep(
        q, data, objective=objective, optim=optax.sgd(step_size), natgrad_lr=natgrad_lr
    )
    state, info = natural(natural.init(), data)
    return natural.model(state), info


def training_gradient(q, data, objective=None):
    """What a step of `fit_natgrads` descends, once other steps have made `q(u)` general."""
    q, _ = advance(q, data, 0.1, 0.0, objective)
    moved, info = advance(q, data, 0.0, 1.0, objective)
    return q, info, jax.tree.map(np.subtract, hyper(moved), hyper(q))


@eqx.filter_jit
def dense_gradient(q, data, tight=False):
    at = paramax.unwrap(q.inducing_inputs)
    value, gradient = eqx.filter_value_and_grad(dense.bound)(q, data, tight, at)
    return value, hyper(gradient)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        *[(Dual, name) for name in ("student", "softmax", "uneven")],
        *[(Moment, "softmax"), (Moment, "gaussian"), (Whitened, "uneven")],
    ],
)
def test_training_descends_the_true_gradient(family, name):
    q, data = problem(family, name)
    q, info, gradient = training_gradient(q, data)
    value, expected = dense_gradient(q, data)
    assert -info.loss == pytest.approx(float(value), abs=1e-10)
    assert gap(gradient, expected) < 1e-10
    assert (info.num_floored > 0) == (name == "student")


@pytest.mark.parametrize(("family", "name"), [(Moment, "softmax"), (Whitened, "poisson")])
def test_plain_fit_descends_the_true_gradient_in_everything(family, name):
    q, data = problem(family, name)
    options = {"train_data": data, "num_iters": 1, "verbose": False}
    q, _ = gp.fit(model=q, optim=optax.sgd(0.003), **options)
    moved, history = gp.fit(model=q, optim=optax.sgd(0.001), **options)
    value, gradient = eqx.filter_jit(eqx.filter_value_and_grad(dense.bound))(q, data)
    assert -history[0] == pytest.approx(float(value), abs=1e-10)
    assert gap(jax.tree.map(lambda new, old: (new - old) * 1000, moved, q), gradient) < 1e-10


@pytest.mark.parametrize(
    ("family", "name"), [(Dual, "gaussian"), (Moment, "student"), (Whitened, "uneven")]
)
def test_a_family_keeps_what_it_holds_while_the_hyperparameters_move(family, name):
    q, data = problem(family, name)
    q = advance(q, data, 0.1, 0.0)[0]
    moved = advance(q, data, 0.0, 0.003)[0]
    assert gap(moved.model.prior.mean_functions, q.model.prior.mean_functions) > 1e-3
    q, moved = paramax.unwrap((q, moved))
    held = eqx.tree_at(hyper, q, hyper(moved))
    found = eqx.filter_jit(dense.centred_moments)(moved, 0)
    assert gap(found, eqx.filter_jit(dense.centred_moments)(held, 0, q.inducing_inputs)) < 1e-10


def test_the_tight_bound_in_chunks_and_panels():
    """400 inducing inputs make two panels, and 1,701 rows make two chunks that overlap."""
    rng, model = np.random.default_rng(1), problem(Dual, "gaussian")[0].model
    x, (y, offset, weights) = 3 * rng.normal(size=(1701, 2)), rng.random((3, 1701))
    q = Dual(model, 3 * rng.normal(size=(400, 2)))
    data = gp.Dataset(x, y, weights=weights, offset=offset, n_total=2000)
    assert q.sparse_model().chunk < data.n
    q, info, gradient = training_gradient(q, data, lambda q, data: -tight_elbo(q, data))
    value, expected = dense_gradient(q, data, tight=True)
    # Rounding, times Kzz's condition number of at most M / jitter, in sums of size n_total.
    tolerance = np.finfo(float).eps * 400 / 1e-3 * 2000
    assert -info.loss == pytest.approx(float(value), abs=tolerance)
    assert gap(gradient, expected) < tolerance


def test_an_unrecognised_objective_gets_the_same_gradient():
    q, data = problem(Dual, "poisson")
    q, info, gradient = training_gradient(
        q, data, lambda q, data: 1 - dual_elbo(q, data) + 0 * q.moments()[0][0, 0]
    )
    value, expected = dense_gradient(q, data)
    assert 1 - info.loss == pytest.approx(float(value), abs=1e-10)
    assert gap(gradient, expected) < 1e-9


@pytest.mark.parametrize("family", [Dual, Moment])
def test_the_objectives_have_first_and_second_derivatives(family):
    q, data = problem(family, "poisson")
    q = steps(q, data, 0.3, 1)

    def derivatives(bound):
        def at(raw):
            return bound(eqx.tree_at(lambda q: q.model.prior.kernel.lengthscale.raw, q, raw), data)

        gradient = eqx.filter_grad(bound)(q, data)
        return hyper(gradient), jax.hessian(at)(q.model.prior.kernel.lengthscale.raw)

    assert gap(*(jax.jit(derivatives, static_argnums=0)(f) for f in (elbo, dense.bound))) < 1e-9


def test_the_collapsed_gradient_is_the_elbos_at_the_optimum():
    q, data = problem(Dual, "gaussian")
    _, expected = dense_gradient(step(q, data, 1.0)[0], data)
    assert gap(hyper(eqx.filter_jit(eqx.filter_grad(collapsed_elbo))(q, data)), expected) < 1e-10


def test_a_weighted_kl_gets_its_own_optimum():
    """A quarter of the KL has the optimum of data that counts four times."""
    q, data = problem(Dual, "gaussian")
    tempered = steps(q, data, 1.0, 100, objective=quarter_kl)
    expected, _ = step(q, gp.Dataset(X, data.y, weights=4 * WEIGHTS), 1.0)
    assert gap(tempered.moments(), expected.moments()) < 1e-8


def quarter_kl(q, data):
    return -elbo(q, data) - 0.75 * q.prior_kl()
