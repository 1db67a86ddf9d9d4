"""Any Optax optimiser moves the parameters as it would in a plain loop."""

import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import paramax
import pytest
from dense import gap
from fitting_helpers import Whitened, arrays, assert_same, model, natgrads

import dualgp as gp
from dualgp.objectives import elbo

DATA = gp.Dataset(*arrays())
START = gp.initialise(model(Whitened), DATA)
value_and_gradient = jax.jit(jax.value_and_grad(lambda q: -elbo(q, DATA)))


def plain_loop(optim):
    (q,), state = [START], optim.init([START])
    update = jax.jit(optim.update)
    for _ in range(8):
        value, gradient = value_and_gradient(q)
        updates, state = update([gradient], state, [q], value=value)
        (q,) = optax.apply_updates([q], updates)
    return q, state


def fit(optim):
    return gp.fit(model=START, train_data=DATA, optim=optim, num_iters=8, verbose=False)[0]


@pytest.mark.parametrize(
    "optim",
    [
        optax.MultiSteps(optax.adam(0.05), 3),
        optax.chain(optax.adam(0.05), optax.contrib.reduce_on_plateau(patience=1, rtol=0.5)),
    ],
    ids=["MultiSteps", "reduce_on_plateau"],
)
def test_an_optimiser_with_its_own_needs(optim):
    assert gap(fit(optim), plain_loop(optim)[0]) < 1e-8


def test_a_schedule_free_optimiser_gives_its_average():
    optim = optax.contrib.schedule_free(optax.adam(0.05, b1=0.0), 0.05)
    last, state = plain_loop(optim)
    (expected,) = optax.contrib.schedule_free_eval_params(state, [last])
    assert gap(fit(optim), expected) < 1e-6 < gap(last, expected)  # Its weights are in float32.


def test_a_model_of_labels_partitions_the_parameters():
    labels = jax.tree.map(lambda _: "move", model())
    labels = eqx.tree_at(lambda q: q.inducing_inputs, labels, "stay")
    optim = optax.partition({"move": optax.adam(0.05), "stay": optax.set_to_zero()}, labels)
    frozen = gp.freeze(model(), lambda q: q.inducing_inputs)
    found, expected = natgrads(optim=optim), natgrads(model=frozen, optim=optax.adam(0.05))
    assert_same(found, expected, 1e-9)


def test_a_mask_shaped_like_the_model_suits_a_frame_too():
    optim = optax.adamw(0.01, mask=jax.tree.map(lambda _: True, model()))
    X, y = arrays()
    named = natgrads(optim=optim, train_data=gp.Dataset(pd.DataFrame(X, columns=["t"]), y))
    assert named[0].input_names == ("t",)
    assert_same(named, natgrads(optim=optim), 1e-12)


class Single(gp.mean_functions.AbstractMeanFunction):
    slope: jax.Array

    def at_row(self, x):
        return self.slope * x[0]


def test_a_float32_parameter_trains_as_its_float64_copy():
    def run(dtype):
        q = eqx.tree_at(lambda q: q.model.prior.mean_function, model(), Single(jnp.ones((), dtype)))
        return natgrads(
            model=q, objective=lambda q, data: q.prior.mean_function.slope**2 - elbo(q, data)
        )

    assert_same(run(jnp.float32), run(jnp.float64), 1e-12)


def test_a_part_that_is_frozen_whole_stays_as_it_is():
    def run(freeze):
        q = eqx.tree_at(lambda q: q.model.likelihood, model(), replace_fn=freeze)
        return natgrads(model=q)

    assert_same(run(paramax.NonTrainable), run(paramax.non_trainable), 1e-12)


def test_strict_settings_and_no_stderr_change_nothing(monkeypatch):
    monkeypatch.setattr(sys, "stderr", None)
    expected = natgrads(key=jax.random.key(3))
    strict = jax.numpy_rank_promotion("raise"), jax.default_prng_impl("rbg")
    with strict[0], strict[1], np.errstate(all="raise"):
        for key in (jax.random.key(3), jax.random.PRNGKey(3), np.array([0, 3], np.uint32)):
            assert_same(natgrads(key=key, verbose=True), expected, 1e-12)
