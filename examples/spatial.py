# %% [markdown]
# # A map, with its uncertainty
#
# Simulated stations in the Pacific, on both sides of the date line, measure a temperature that
# falls with latitude and with height. We want the effect of height, and a map at sea level.

# %%
import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import dualgp as gp
from dualgp import kernels

jax.config.update("jax_enable_x64", True)

rng = np.random.default_rng(0)
islands = rng.uniform([150, -35], [215, 5], (25, 2))
places = islands[rng.integers(25, size=700)] + 2.5 * rng.normal(size=(700, 2))
stations = pd.DataFrame(places, columns=["longitude", "latitude"])
stations["height, km"] = rng.exponential(0.4, 700)

weather = kernels.OnSphere(kernels.Matern32(900.0, 4.0)).gram(places).as_matrix()
field = np.linalg.cholesky(weather + 1e-9 * np.eye(700)) @ rng.normal(size=700)
trend = 28 + 0.25 * stations["latitude"] - 6.5 * stations["height, km"]
data = gp.Dataset(stations, trend + field + 0.5 * rng.normal(size=700))

# %% [markdown]
# `OnSphere` measures distance in kilometres, so 185° east and 175° west are one place. A line in
# longitude would know of the date line, which is why these longitudes run on past 180. Beyond a few
# thousand stations, call `fit_neighbours` in the same way.

# %%
kernel = kernels.OnSphere(kernels.Matern32(), active_dims=[0, 1])
model = gp.gps.Prior(kernel, gp.mean_functions.Linear()) * gp.likelihoods.Gaussian()
q, _ = gp.fit_exact(model=model, train_data=data, verbose=False)
print(f"Lengthscale: {q.prior.kernel.base.lengthscale.unwrap():.0f} km, against a true 900")

# %% [markdown]
# The standard errors allow for the weather that near stations share. Height varies from one station
# to the next, so its true -6.5 is found closely. Latitude's 0.25 is easily confused with weather.

# %%
print(gp.coefficients(q, data))

# %% [markdown]
# The map is sure near the stations, and falls back on the line in the open sea.

# %%
gp.plots.maps(q, data, ("longitude", "latitude"), at={"height, km": 0.0})
plt.show()
