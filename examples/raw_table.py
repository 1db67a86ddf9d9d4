# %% [markdown]
# # Regression on a raw table
#
# `GPRegressor` takes a data frame as it comes. Here that is the diabetes table of Efron, Hastie,
# Johnstone and Tibshirani (2004), in its original units.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from sklearn.datasets import load_diabetes
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import cross_val_score, train_test_split

from dualgp.estimators import GPRegressor

X, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
X_train, X_test, y_train, y_test = train_test_split(X, y, random_state=0)
regressor = GPRegressor().fit(X_train, y_train)

# %% [markdown]
# Predictions come back in the target's units. An interval is for a new observation, noise
# included, so about 90% of the held-out targets should fall inside these.

# %%
mean = regressor.predict(X_test)
lower, upper = regressor.predict_interval(X_test, 0.9)
print(f"90% intervals cover {np.mean((lower < y_test) & (y_test < upper)):.0%}")

order = np.argsort(mean)
_, ax = plt.subplots()
ax.fill_between(mean[order], lower[order], upper[order], alpha=0.2, label="90% interval")
ax.plot(mean, y_test, ".", label="Held-out patients")
ax.set(xlabel="Predicted progression", ylabel="Observed progression")
ax.legend()

# %% [markdown]
# It is an ordinary scikit-learn estimator. Folds of a similar size share compiled code.

# %%
for estimator in (regressor, LinearRegression()):
    print(f"{type(estimator).__name__}: R² = {cross_val_score(estimator, X, y).mean():.3f}")

# %% [markdown]
# The estimator says what it chose. A column matters if a lengthscale is short beside its spread.

# %%
print(regressor.method_, regressor.error_bars_)
lengthscales = pd.DataFrame(regressor.lengthscales_).loc[X.columns]
print(lengthscales.div(X.std(), axis=0).round(1))
plt.show()
