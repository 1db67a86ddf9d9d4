# %% [markdown]
# # The dual parameterisation
#
# The moment family stores the mean and covariance of the inducing values. The dual family of Adam,
# Chang, Khan and Solin (2021) stores only the data's share of them: a Gaussian factor, the sites,
# that multiplies the prior. Both can describe the same posterior. They differ in what stays put
# when the kernel changes. The experiments here are modelled on GPJax's notebook on the subject.

# %%
import equinox as eqx
import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
import paramax

import dualgp as gp
from dualgp.natural_gradients import natural_gradient_step, partition_variational
from dualgp.objectives import collapsed_elbo, dual_elbo, elbo
from dualgp.variational_families import DualVariationalGaussian, VariationalGaussian

jax.config.update("jax_enable_x64", True)
rng = np.random.default_rng(0)
x, Z = rng.uniform(-3, 3, 400), np.linspace(-3, 3, 20)


def both_families(likelihood, lengthscale=0.5):
    model = gp.gps.Prior(gp.kernels.RBF(lengthscale)) * likelihood
    return DualVariationalGaussian(model, Z), VariationalGaussian(model, Z)


def step(q, data, rate, **options):
    variational, hyper = partition_variational(q)
    variational, info = natural_gradient_step(
        variational, hyper, data, None, rate, return_info=True, **options
    )
    return eqx.combine(variational, hyper), info


def distance(a, b):
    return max(np.abs(u - v).max() for u, v in zip(a.moments(), b.moments(), strict=True))


# %% [markdown]
# ## With Gaussian noise, one step is exact
#
# A natural step mixes the current sites with the ones that the data asks for. Under Gaussian noise
# that request does not depend on `q`, so a step of rate 1 lands on Titsias's optimum.

# %%
readings = gp.Dataset(x, np.sin(2 * x) + 0.3 * rng.normal(size=400))
dual, moment = (step(q, readings, 1.0)[0] for q in both_families(gp.likelihoods.Gaussian(0.3)))
print(f"After one step:  {dual_elbo(dual, readings):.8f}")
print(f"Collapsed bound: {collapsed_elbo(dual, readings):.8f}")

# %% [markdown]
# ## `dual_elbo` against `elbo`
#
# Now change the lengthscale and leave the stored numbers alone. Fixed moments soon clash with the
# new prior. Fixed sites multiply whichever prior they are given, so their bound stays near the best
# one, and a long hyperparameter step is safe.

# %%
lengthscales = np.geomspace(0.25, 1.2, 40)
_, ax = plt.subplots()
for q, bound in ((dual, collapsed_elbo), (dual, dual_elbo), (moment, elbo)):
    models = [
        eqx.tree_at(lambda q: q.model.prior.kernel, q, gp.kernels.RBF(value))
        for value in lengthscales
    ]
    style = "k:" if bound is collapsed_elbo else "-"
    ax.plot(lengthscales, [bound(model, readings) for model in models], style, label=bound.__name__)
ax.set(xlabel="Lengthscale", ylabel="Bound", ylim=(-250, -100))
ax.legend()

# %% [markdown]
# ## The two natural steps agree, until `beta_floor` engages
#
# A natural gradient does not depend on the parameterisation, so the families take the same path.
# Each row adds a precision β to the sites. With label noise, a confidently misclassified row has a
# negative β. The dual family raises that to `beta_floor`, and from then on the paths differ a
# little. With the floor at minus infinity they never do.

# %%
labels = gp.Dataset(x, (np.sin(2 * x) > 0) ^ (rng.random(400) < 0.01))
floored, moment = both_families(gp.likelihoods.Bernoulli(label_noise=0.01))
unfloored = floored
print("step  rows floored  gap with floor  gap without")
for count in range(1, 9):
    moment, _ = step(moment, labels, 0.8)
    floored, info = step(floored, labels, 0.8)
    unfloored, _ = step(unfloored, labels, 0.8, beta_floor=-np.inf)
    gaps = distance(floored, moment), distance(unfloored, moment)
    print(f"{count:4}  {info.num_floored:12}  {gaps[0]:14.0e}  {gaps[1]:11.0e}")

# %% [markdown]
# ## Variational EM
#
# Alternate between solving for `q` and taking twenty Adam steps on the hyperparameters with `q`
# held. Holding moments ties the lengthscale to where it was; holding sites lets it travel.

# %%
adam = optax.adam(0.05)


@eqx.filter_jit
def em_round(q):
    variational, hyper = partition_variational(step(q, readings, 1.0)[0])

    def climb(_, carry):
        hyper, state = carry
        gradient = jax.grad(lambda hyper: -elbo(eqx.combine(variational, hyper), readings))(hyper)
        updates, state = adam.update(gradient, state)
        return optax.apply_updates(hyper, updates), state

    hyper, _ = jax.lax.fori_loop(0, 20, climb, (hyper, adam.init(hyper)))
    return eqx.combine(variational, hyper)


_, ax = plt.subplots()
for q in both_families(gp.likelihoods.Gaussian(0.3), lengthscale=0.2):
    q, path = gp.freeze(q, lambda q: q.inducing_inputs), []
    for _ in range(25):
        path.append(paramax.unwrap(q.model.prior.kernel.lengthscale))
        q = em_round(q)
    ax.plot(path, ".-", label=type(q).__name__)
ax.set(xlabel="Round", ylabel="Lengthscale")
ax.legend()
plt.show()
