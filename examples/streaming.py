# %% [markdown]
# # Streams and Bayesian optimisation
#
# What a model knows about its data is a sum with one term for each row. `gp.update` adds terms to
# that sum, so it needs none of the earlier rows.

# %%
import tempfile
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import dualgp as gp

jax.config.update("jax_enable_x64", True)
Dual = gp.variational_families.DualVariationalGaussian
rng = np.random.default_rng(0)


def truth(x):
    return np.sin(3 * x) + 0.6 * x - 0.2 * x**2


# %% [markdown]
# ## Train from a Parquet file
#
# Any iterable of batches will do as `train_data`. Only a block of rows is in memory at a time.

# %%
x = rng.uniform(-3, 0, 100_000)
model = gp.gps.Prior(gp.kernels.RBF()) * gp.likelihoods.Gaussian()
q = Dual(model, np.linspace(-3, 0, 24))
with tempfile.TemporaryDirectory() as folder:
    path = Path(folder) / "rows.parquet"
    pq.write_table(pa.table({"x": x, "y": truth(x) + 0.2 * rng.normal(size=len(x))}), path)
    with pq.ParquetFile(path) as file:
        batches = ((b["x"].to_numpy(), b["y"].to_numpy()) for b in file.iter_batches(256))
        q, _ = gp.fit_natgrads(model=q, train_data=batches, n_total=file.metadata.num_rows)

# %% [markdown]
# ## Follow a drift
#
# New rows now arrive further and further to the right. The inducing inputs are spread over the
# wider range before each update, and the fit on the left survives without its data.

# %%
_, axes = plt.subplots(1, 3, figsize=(15, 4.5), sharey=True, layout="constrained")
for edge, ax in enumerate(axes, start=1):
    x = rng.uniform(edge - 1, edge, 50)
    batch = gp.Dataset(x, truth(x) + 0.2 * rng.normal(size=50))
    q = gp.update(q, batch, inducing_inputs=np.linspace(-3, edge, 24))
    gp.plots.fit(q, batch, X=np.linspace(-3, 3, 200), ax=ax)

# %% [markdown]
# ## Thompson sampling
#
# Draw one function from the posterior, measure where it peaks, and update. After the first round
# nothing compiles.

# %%
grid = np.linspace(-3, 3, 256)
q = Dual(gp.gps.Prior(gp.kernels.RBF(0.5, 4.0)) * gp.likelihoods.Gaussian(0.1), grid[::8])
tried, measured = [], []
for key in jax.random.split(jax.random.key(0), 30):
    tried.append(grid[np.argmax(q.sample_functions(key, 1)(grid))])
    measured.append(truth(tried[-1]) + 0.1 * rng.normal())
    q = gp.update(q, gp.Dataset(tried[-1:], measured[-1:]))

best = grid[np.argmax(q.marginals(grid)[0])]
print(f"Found {truth(best):.3f} at {best:.2f}; the maximum is {truth(grid).max():.3f}")
gp.plots.fit(q, gp.Dataset(tried, measured), X=grid).plot(grid, truth(grid), "k:")
plt.show()
