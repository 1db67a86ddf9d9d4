# %% [markdown]
# # Your own loop, with a deep kernel
#
# The step that `fit_natgrads` runs is public and pure. Here it trains a small network and a GP
# together, inside our own `jit`, on batches that are simulated as they are needed.

# %%
import equinox as eqx
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

import dualgp as gp

jax.config.update("jax_enable_x64", True)
Dual = gp.variational_families.DualVariationalGaussian


def simulate(key):
    """A batch that stands for 5,000 rows of a function with a jump."""
    at, noise = jax.random.split(key)
    x = jax.random.uniform(at, (128,), minval=-2.0, maxval=2.0)
    y = jnp.sign(x) + 0.3 * jnp.sin(3 * x) + 0.1 * jax.random.normal(noise, (128,))
    return gp.Dataset(x, y, n_total=5000)


# %% [markdown]
# The state is a pytree of arrays, so it can be the carry of a `scan`. `step.model(state)` turns it
# back into a model.


# %%
@eqx.filter_jit
def train(step, keys):
    def advance(state, key):
        state, info = step(state, simulate(key))
        return state, info.loss

    state, losses = jax.lax.scan(advance, step.init(), keys)
    return step.model(state), losses


# %% [markdown]
# A stationary kernel has to shorten its lengthscale everywhere to make the jump. The network can
# stretch the inputs around the jump alone.

# %%
network = eqx.nn.MLP(1, 2, 16, depth=2, activation=jax.nn.tanh, key=jax.random.key(0))
kernels = {"RBF": gp.kernels.RBF(), "Deep": gp.kernels.Deep(gp.kernels.RBF(), network)}
keys, example = jax.random.split(jax.random.key(1), 2000), simulate(jax.random.key(2))

_, axes = plt.subplots(1, 3, figsize=(15, 4.5), layout="constrained")
histories = {}
for ax, (name, kernel) in zip(axes, kernels.items(), strict=False):
    start = Dual(gp.gps.Prior(kernel) * gp.likelihoods.Gaussian(), np.linspace(-2, 2, 16))
    optim = optax.adam(optax.cosine_decay_schedule(0.02, len(keys)))
    q, histories[name] = train(gp.training.NaturalGradientStep(start, example, optim=optim), keys)
    gp.plots.fit(q, example, ax=ax).set_title(name)
gp.plots.history(histories, ax=axes[2])
plt.show()
