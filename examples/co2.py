# %% [markdown]
# # Carbon dioxide: trend, season and what is left
#
# The Mauna Loa record of Keeling and Whorf (2004), as statsmodels ships it. The kernel is a sum
# with a part for each thing that we want to see, after Rasmussen and Williams (2006, 5.4.3).

# %%
import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from statsmodels.datasets import co2

import dualgp as gp
from dualgp import kernels

jax.config.update("jax_enable_x64", True)

ppm = co2.load_pandas().data["co2"].resample("MS").mean().dropna()
years = pd.DataFrame({"year": ppm.index.year + (ppm.index.month - 0.5) / 12})
data = gp.Dataset(years, ppm)

trend = kernels.RBF(50.0, 1000.0)
season = kernels.Periodic(1.0, 5.0, period=1.0) * kernels.RBF(100.0, 1.0)
residual = kernels.Matern32(1.0, 0.3)


def fitted(kernel):
    model = gp.gps.Prior(kernel, gp.mean_functions.Constant()) * gp.likelihoods.Gaussian()
    return gp.fit_exact(model=model, train_data=data, keep_given=True, verbose=False)[0]


q = fitted(trend + season + residual)

# %% [markdown]
# The parts' means and the constant mean add up to the fit. Past the data, the trend and the season
# carry on, and the residual returns to zero. The first two could trade a constant, which is most of
# the width of their bands.

# %%
grid = np.linspace(1958, 2010, 1200)
gp.plots.components(q, values=grid, names=["Trend, ppm", "Season, ppm", "Residual, ppm"])

# %% [markdown]
# The slope of the whole function swings with the season. Here it is for the last few years.

# %%
grid = np.linspace(1998, 2004, 300)
slope, variance = (part[:, 0] for part in q.gradients(grid))
_, ax = plt.subplots(layout="constrained")
ax.plot(grid, slope)
ax.fill_between(grid, slope - 2 * variance**0.5, slope + 2 * variance**0.5, alpha=0.3, lw=0)
ax.set(xlabel="year", ylabel="ppm a year")

# %% [markdown]
# Does the residual earn its place? Both scores say so, and the intervals are calibrated on months
# that are left out one at a time.

# %%
_, ax = plt.subplots(layout="constrained")
for name, model in ("With the residual", q), ("Without it", fitted(trend + season)):
    rows = gp.summary(model, data).rows
    print(name, {score: round(float(rows[score].value), 2) for score in list(rows)[:2]})
    gp.plots.calibration(model, data, left_out=True, label=name, ax=ax)
plt.show()
