# %% [markdown]
# # Outliers and uneven noise
#
# Gaussian noise of one size is wrong in two common ways. Each has a likelihood of its own, and the
# training call stays the same.

# %%
import jax
import matplotlib.pyplot as plt
import numpy as np

import dualgp as gp

jax.config.update("jax_enable_x64", True)
Dual = gp.variational_families.DualVariationalGaussian
rng = np.random.default_rng(0)
x = rng.uniform(-3, 3, 600)


def compare(y, likelihood):
    _, axes = plt.subplots(1, 2, figsize=(11, 4.5), sharey=True, layout="constrained")
    train = gp.Dataset(x[:300], y[:300])
    for ax, candidate in zip(axes, (gp.likelihoods.Gaussian(), likelihood), strict=True):
        q = Dual(gp.gps.Prior(gp.kernels.RBF()) * candidate, np.linspace(-3, 3, 16))
        q, _ = gp.fit_lbfgs(model=q, train_data=train, verbose=False)
        score = q.predict_y(x[300:]).log_prob(y[300:]).mean()
        title = f"{type(candidate).__name__}: held-out log density {score:.2f}"
        gp.plots.fit(q, train, ax=ax).set_title(title)
    return q


# %% [markdown]
# ## Outliers
#
# One reading in thirty is far too high. Those drag a Gaussian fit upwards and widen it everywhere.
# Student-t noise expects a few wild values, and all but ignores them.

# %%
spikes = (rng.random(600) < 1 / 30) * rng.uniform(2, 5, 600)
q = compare(np.sin(2 * x) + 0.1 * rng.normal(size=600) + spikes, gp.likelihoods.StudentT())
print(gp.summary(q.model.likelihood))

# %% [markdown]
# ## Uneven noise
#
# `HeteroscedasticGaussian` models the logarithm of the noise variance as a second latent function,
# with its own kernel.

# %%
noise = 0.05 + 0.6 * np.exp(-((x - 1) ** 2))
q = compare(np.sin(2 * x) + noise * rng.normal(size=600), gp.likelihoods.HeteroscedasticGaussian())
gp.plots.fit(q, latent=True, names=["Mean", "Log of relative noise variance"])
plt.show()
