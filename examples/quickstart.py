# %% [markdown]
# # Quick start
#
# Train a sparse GP classifier on the Wisconsin breast-cancer table that scikit-learn ships
# (Wolberg, Street and Mangasarian, 1995), and score it on held-out rows.

# %%
import jax
import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split

import dualgp as gp

jax.config.update("jax_enable_x64", True)

X, X_test, y, y_test = train_test_split(*load_breast_cancer(return_X_y=True), random_state=0)

# %% [markdown]
# The columns differ in size by five orders of magnitude, so each lengthscale starts at a multiple
# of its column's spread.

# %%
kernel = gp.kernels.RBF(lengthscale=X.std(axis=0) * np.sqrt(X.shape[1]))
model = gp.gps.Prior(kernel) * gp.likelihoods.Bernoulli()
q = gp.variational_families.DualVariationalGaussian(model, gp.inducing.kmeans(X, 32))
q, history = gp.fit_natgrads(model=q, train_data=gp.Dataset(X, y), num_iters=200)

predictive = q.predict_y(X_test)
print(f"Test accuracy: {np.mean(predictive.probs.argmax(axis=1) == y_test):.1%}")
print(f"Test log density: {predictive.log_prob(y_test).mean():.3f}")
