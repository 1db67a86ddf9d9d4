# %% [markdown]
# # Outputs that fill each other's gaps
#
# Three simulated sensors follow the same weather, in their own units and with their own noise. Each
# is switched off for a while.

# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

from dualgp.estimators import GPRegressor

rng = np.random.default_rng(0)
X = pd.DataFrame({"hour": np.linspace(0, 100, 200)})
waves = np.cos(X.to_numpy() * rng.normal(0, 0.25, (4, 1, 30)) + rng.uniform(0, 7, (4, 1, 30)))
weather, *own = waves.sum(-1) / 15**0.5
signal = np.outer(weather, [1.0, -1.0, 0.9]) + 0.2 * np.transpose(own)
values = [15, 60, 1010] + [4, 12, 6] * (signal + [0.05, 0.2, 0.1] * rng.normal(size=(200, 3)))
whole = pd.DataFrame(values, columns=["temperature, °C", "humidity, %", "pressure, hPa"])
is_off = np.abs(X.to_numpy() - [20, 50, 80]) < 11
y = whole.mask(is_off)

# %% [markdown]
# The table goes in as it is. For comparison, each sensor is also fitted alone.

# %%
together = GPRegressor().fit(X, y)
lower, upper = together.predict_interval(X)
mean = together.predict(X)

_, axes = plt.subplots(3, sharex=True, figsize=(8, 7), layout="constrained")
for k, (ax, name) in enumerate(zip(axes, y, strict=True)):
    off = is_off[:, k]
    alone = GPRegressor().fit(X[~off], y[name][~off]).predict(X)
    errors = [np.abs(guess - whole[name])[off].mean() for guess in (mean[:, k], alone)]
    print(f"{name}: the error in the gap is {errors[0]:.2f} together, and {errors[1]:.2f} alone")
    ax.fill_between(X.hour, lower[:, k], upper[:, k], alpha=0.25, lw=0)
    ax.plot(X.hour, mean[:, k], label="Together")
    ax.plot(X.hour, alone, "--", label="Alone")
    ax.plot(X.hour, y[name], ".", color="0.6", ms=3, label="Seen")
    ax.plot(X.hour[off], whole[name][off], "k.", ms=3, label="Missed")
    ax.set(ylabel=name)
axes[0].legend(ncols=4, loc="lower center", bbox_to_anchor=(0.5, 1), frameon=False)
axes[-1].set(xlabel="hour")

# %% [markdown]
# Long after the last reading, all three are unknown, but their errors still move together.

# %%
(covariance,) = together.output_covariance(pd.DataFrame({"hour": [150.0]}))
stddev = np.sqrt(covariance.diagonal())
print(pd.DataFrame(covariance / np.outer(stddev, stddev), y.columns, y.columns).round(2))
plt.show()
