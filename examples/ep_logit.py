# %% [markdown]
# # Expectation propagation, one update at a time
#
# EP replaces each row's likelihood with a Gaussian site. To revise one, it removes that site, puts
# the true likelihood in its place, and picks the site that gives the same mean and variance.
#
# The dose-response table is reconstructed: it was chosen to give the figures that were published
# for the R function `EP.logit`.

# %%
import matplotlib.pyplot as plt
import numpy as np
from IPython import get_ipython
from ipywidgets import interact

from dualgp import plots
from dualgp.reference import ep_logit, exact_logit, laplace_logit

table = [3, 4, 4, 6, 6, 7, 7], 10, np.column_stack([np.ones(7), np.arange(7)])
result = ep_logit(*table)
names = ["Intercept", "Slope"]
print(f"{len(result.trace)} updates in {result.sweeps} sweeps")

# %% [markdown]
# ## The first sweep does nearly all the work
#
# The ellipses are EP's Gaussian, and the grey regions are the exact posterior.

# %%
_, axes = plt.subplots(2, 3, figsize=(14, 9), layout="constrained")
for ax, updates in zip(axes.flat, (0, 1, 3, 6, 7, 35), strict=True):
    plots.ep_ellipse(result, updates, names=names, ax=ax)

# %% [markdown]
# ## Step through it
#
# In a notebook this is a slider. As a script it shows one update.


# %%
def show(update=3):
    step = result.trace[update - 1]
    print(f"Sweep {step.sweep}, row {step.row}, on the scale of that row's log odds")
    print(f"Cavity: mean {step.cavity_mean:.3f}, variance {step.cavity_variance:.3f}")
    print(f"Tilted: mean {step.tilted_mean:.3f}, variance {step.tilted_variance:.3f}")
    print(f"New site precision: {step.site_precision:.3f}")
    plots.ep_ellipse(result, update, names=names)
    plt.show()


if get_ipython():
    interact(show, update=(1, len(result.trace)))
else:
    show()

# %% [markdown]
# ## Against the yardsticks
#
# Laplace's method centres on the mode. EP matches moments, so it lands on the mean.

# %%
fits = {"Exact": exact_logit(*table), "EP": result, "Laplace": laplace_logit(*table)}
for name, fit in fits.items():
    print(f"{name:8} slope {fit.mean[1]:.4f} ± {np.sqrt(fit.covariance[1, 1]):.4f}")
