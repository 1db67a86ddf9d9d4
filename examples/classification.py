# %% [markdown]
# # Two classes, and more

# %%
import jax
import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_wine, make_moons
from sklearn.model_selection import cross_val_score

import dualgp as gp

jax.config.update("jax_enable_x64", True)
Dual = gp.variational_families.DualVariationalGaussian
rng = np.random.default_rng(0)

# %% [markdown]
# ## Two classes
#
# `Bernoulli` passes one latent function through the probit link. The probabilities average over
# that function's uncertainty, so they soften away from the data.

# %%
X, y = make_moons(2400, noise=0.3, random_state=0)
train, test = gp.Dataset(X[:400], y[:400]), gp.Dataset(X[400:], y[400:])
model = gp.gps.Prior(gp.kernels.RBF()) * gp.likelihoods.Bernoulli()
q, _ = gp.fit_lbfgs(model=Dual(model, gp.inducing.kmeans(train.X, 16)), train_data=train)

_, axes = plt.subplots(1, 2, figsize=(11, 4.5), layout="constrained")
gp.plots.surface(q, train, ax=axes[0])
gp.plots.calibration(q, test, ax=axes[1])

# %% [markdown]
# ## Several classes
#
# `Softmax` has a latent function for each class. They share the kernel and the inducing inputs.
# This fit uses mini-batches, as a large table would.

# %%
labels = np.arange(900) % 3
radius = rng.uniform(0.3, 3, 900)
angle = 2 * np.pi * labels / 3 + radius + 0.35 * rng.normal(size=900)
spiral = gp.Dataset(radius[:, None] * np.c_[np.cos(angle), np.sin(angle)], labels)

model = gp.gps.Prior(gp.kernels.RBF()) * gp.likelihoods.Softmax(3)
q = Dual(model, gp.inducing.kmeans(spiral.X, 30))
q, _ = gp.fit_natgrads(model=q, train_data=spiral, batch_size=128, num_iters=500)
gp.plots.surface(q, spiral)

# %% [markdown]
# ## A raw table
#
# `GPClassifier` scales the columns, encodes the labels and picks the likelihood. These are the
# wines of Forina and others, as scikit-learn ships them.

# %%
wine = load_wine(as_frame=True)
classifier = gp.estimators.GPClassifier(num_inducing=32, random_state=0)
scores = cross_val_score(classifier, wine.data, wine.target_names[wine.target])
print(f"Accuracy: {scores.mean():.1%}")
plt.show()
