"""Run on rows that are already split over four virtual devices, and on one device to compare."""

import contextlib
import re

import jax
import numpy as np
import optax
from jax.sharding import AxisType

import dualgp as gp
from dualgp._data import row_sums

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 4)
row_sums._CHUNK_ENTRIES = 1  # So that each device loops over several chunks.

x = np.linspace(-3, 3, 302)  # Two devices can share these rows, and four cannot.
y = np.sin(x)
model = gp.gps.Prior(gp.kernels.RBF(1.0)) * gp.likelihoods.Gaussian(0.5)
start = gp.variational_families.DualVariationalGaussian(model, x[::50])
options = {"num_iters": 3, "verbose": False}


@jax.jit
def own_step(step, state, x, y):
    state, info = step(state, gp.Dataset(x, y))
    return info.loss, step.model(state).predict_y(x).mean


def by_hand(q, data):
    return q.prior_kl() - q.likelihood.expected_log_likelihood(data.y, *q.marginals(data.X)).sum()


def results(x, y, **mesh):
    data = gp.Dataset(x, y)
    own = {"optim": optax.adam(0.01), "objective": by_hand}  # These are traced under the mesh.
    q, history = gp.fit_natgrads(model=start, train_data=data, **options, **own)
    step = gp.training.NaturalGradientStep(start, data)
    arguments = step, step.init(), x, y
    program = own_step.lower(*arguments).compile()
    per_row = data.X, q.marginals(x)[0], program(*arguments)[1]
    on_mesh = gp.fit_natgrads(model=start, train_data=data, **options, **mesh)[1]
    return per_row, (history, on_mesh, gp.objectives.elbo(q, data)), program.as_text()


expected = results(x, y)
for kind, is_set in ((AxisType.Explicit, True), (AxisType.Explicit, False), (AxisType.Auto, True)):
    mesh = jax.make_mesh((2, 2), ("data", "other"), (kind, kind))
    split = jax.device_put((x, y), jax.NamedSharding(mesh, jax.P("data")))
    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        per_row, sums, text = results(*split, mesh=mesh)
    for found, wanted in zip((*per_row, *sums), (*expected[0], *expected[1]), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-9, atol=1e-9)
    assert [array.sharding.shard_shape(array.shape)[0] for array in per_row] == [151] * 3
    assert set(re.findall(r" (all-\w+|collective-permute)", text)) == {"all-reduce"}
