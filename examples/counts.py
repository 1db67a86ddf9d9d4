# %% [markdown]
# # Counts with exposure
#
# Each row counts the claims of a group of drivers of one age, over some number of insured years.
# The rate per year is what we want, so the logarithm of the exposure enters as an offset.

# %%
import jax
import matplotlib.pyplot as plt
import numpy as np

import dualgp as gp

jax.config.update("jax_enable_x64", True)
Dual = gp.variational_families.DualVariationalGaussian
rng = np.random.default_rng(0)

age = rng.uniform(18, 85, 1200)
years = rng.uniform(50, 2000, 1200)
rate = 0.05 + 0.2 * np.exp(-(age - 18) / 7) + 0.06 * np.exp((age - 85) / 6)
claims = rng.poisson(years * rate * rng.gamma(12, 1 / 12, 1200))  # Groups differ at random too.

train = gp.Dataset(age[:400], claims[:400], offset=np.log(years[:400]))
test = gp.Dataset(age[400:], claims[400:], offset=np.log(years[400:]))

# %% [markdown]
# The Poisson likelihood allows for no variation between groups, so its intervals are too narrow.
# The negative binomial learns how much there is.

# %%
prior = gp.gps.Prior(gp.kernels.Matern52(lengthscale=20.0), gp.mean_functions.Constant(-2.5))
_, axes = plt.subplots(1, 2, figsize=(11, 4.5), layout="constrained")
for likelihood in (gp.likelihoods.Poisson(), gp.likelihoods.NegativeBinomial()):
    q, _ = gp.fit_lbfgs(model=Dual(prior * likelihood, np.linspace(18, 85, 12)), train_data=train)
    name, predictive = type(likelihood).__name__, q.predict_y(test.X, offset=test.offset)
    print(f"{name}: held-out log density {predictive.log_prob(test.y).mean():.2f}")
    gp.plots.calibration(q, test, label=name, ax=axes[1])
gp.plots.fit(q, train, ax=axes[0]).set(xlabel="Age")

# %% [markdown]
# A prediction needs its own exposure. The ends of the interval are whole numbers.

# %%
lower, upper = q.predict_y([20.0], offset=np.log(500)).interval(0.9)
print(f"500 years at age 20: {lower[0]:.0f} to {upper[0]:.0f} claims")
plt.show()
