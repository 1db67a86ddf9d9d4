"""What a family refuses, what it lets a user define, and the settings that it runs under."""

import copy
import gc
import pickle
import tracemalloc
import weakref
from typing import ClassVar

import cloudpickle
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
import pytest
from sine_problem import FAMILIES, GRID, X, Y, Z, assert_marginals, build, titsias

import dualgp as gp

DATA = gp.Dataset(X, Y)


class Whitened(FAMILIES.AbstractMomentFamily):
    """A user's family, from public names alone."""

    transport: ClassVar = FAMILIES.HoldWhitened()

    def posterior(self, basis):
        return FAMILIES.Posterior(*self.stored(), is_upper=False)

    def store(self, basis, sites):
        covariance = jnp.linalg.inv(sites.matrix + jnp.eye(self.num_inducing))
        return (covariance @ sites.vector[..., None])[..., 0], jnp.linalg.cholesky(covariance)

    def stored_prior(self):
        return np.zeros((1, self.num_inducing)), np.eye(self.num_inducing)[None]


def test_a_family_of_your_own():
    assert_marginals(gp.update(build(family=Whitened), DATA).marginals(GRID), *titsias(GRID))


def test_an_override_that_training_would_bypass_is_refused():
    for name in ("prior_kl", "marginals"):
        with pytest.raises(TypeError, match=f"cannot override Abstract.*{name}"):
            type("Tempered", (Whitened,), {name: lambda self: 0.0})
    with pytest.raises(TypeError, match="Subclass AbstractMomentFamily"):
        type("MeanField", (FAMILIES.WhitenedVariationalGaussian,), {})


@pytest.mark.parametrize(("size", "classes"), [(30_000, 2), (128, 3000)])
def test_too_large_a_family_is_refused_before_it_is_allocated(size, classes):
    small, many = build(gp.likelihoods.Softmax(classes), Z=Z[:2]), np.arange(size)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="past the limit"):
            FAMILIES.DualVariationalGaussian(small.model, many)
        with pytest.raises(ValueError, match="past the limit"):
            gp.update(small, gp.Dataset([0.0], [1]), inducing_inputs=many)
        assert tracemalloc.get_traced_memory()[1] < 1e7
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("size", "classes"), [(8192, 2), (512, 26), (256, 100)])
def test_ordinary_sizes_pass(size, classes):
    small = build(gp.likelihoods.Softmax(classes), Z=Z[:2])
    assert small.checked_inducing_inputs(np.arange(size)).shape == (size, 1)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda q: eqx.tree_at(lambda q: q.model, q, replace_fn=paramax.NonTrainable),
        lambda q: eqx.tree_at(lambda q: q.model.likelihood, q, replace_fn=paramax.NonTrainable),
        lambda q: build(Z=paramax.NonTrainable(jnp.asarray(Z[:, None]))),
        lambda q: build(
            Z=paramax.Parameterize(lambda end: jnp.linspace(-end, end, 50)[:, None], jnp.array(3.0))
        ),
    ],
)
def test_wrapped_parts(wrap):
    q = gp.update(wrap(build()), DATA)
    assert (q.num_inducing, q.likelihood.num_latents, len(q.prior.kernels)) == (50, 1, 1)
    assert_marginals(q.marginals(GRID), *titsias(GRID))


def test_strict_settings_and_other_keys():
    key, (mean, covariance) = jax.random.key(0, impl="rbg"), titsias(GRID)
    with jax.numpy_rank_promotion("raise"), np.errstate(all="raise"):
        for family in (FAMILIES.DualVariationalGaussian, FAMILIES.VariationalGaussian):
            q = gp.update(build(family=family), DATA)
            assert_marginals(q.condition().marginals(GRID), mean, covariance)
        latent = q(GRID)
        draws = latent.sample(key, 2), q.predict_y(GRID, offset=0.0).sample(key, 2)
        draws += (q.sample_functions(key, 2, num_features=8)(GRID),)
        assert np.isfinite([latent.log_prob(draws[0][0]), q.prior_kl()]).all()
    # Eight standard deviations of the noisiest kind of draw.
    assert np.all(np.abs(np.array(draws) - mean) < 8 * np.sqrt(np.diag(covariance) + 0.01))


@pytest.mark.parametrize(
    "clone",
    [
        copy.copy,
        copy.deepcopy,
        *(lambda x, p=p: p.loads(p.dumps(x)) for p in (pickle, cloudpickle)),
    ],
)
def test_copies_are_exact_with_x64_off(clone):
    q = gp.freeze(gp.update(build(), DATA), lambda q: q.inducing_inputs)
    deep = gp.kernels.Deep(gp.kernels.RBF(), eqx.nn.Linear(1, 2, key=jax.random.key(0)))
    for original in (q, deep, DATA, q.predict_y(GRID), q.condition(), q(GRID)):
        with jax.enable_x64(False):
            cloned = clone(original)
        assert jax.tree.structure(cloned) == jax.tree.structure(original)
        for found, leaf in zip(*map(jax.tree.leaves, (cloned, original)), strict=True):
            assert type(found) is type(leaf)
            np.testing.assert_array_equal(found, leaf, strict=True)
    with jax.enable_x64(False), pytest.raises(RuntimeError, match="32-bit mode"):
        clone(q).marginals(GRID)


def test_an_unpickled_object_can_be_freed():
    reference = weakref.ref(pickle.loads(pickle.dumps(DATA)))
    gc.collect()
    assert reference() is None


def test_a_model_that_is_frozen_whole_stays_frozen_in_training():
    start = eqx.tree_at(lambda q: q.model, build(), replace_fn=paramax.NonTrainable)
    q, _ = gp.fit_natgrads(model=start, train_data=DATA, num_iters=2, verbose=False)
    assert eqx.tree_equal(*map(jax.tree.leaves, (q.model, start.model)))
    assert not eqx.tree_equal(q.inducing_inputs, start.inducing_inputs)
