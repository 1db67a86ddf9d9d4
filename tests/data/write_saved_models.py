"""Write the saved models that every later release must open, with what they predict.

Run it with a new name when the format grows: `python tests/data/write_saved_models.py NAME`.
The files already here stand for users' files, so they are never rewritten.
"""

import functools
import json
import sys
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import paramax

import dualgp as gp
from dualgp import kernels, likelihoods, mean_functions, parameters, priors
from dualgp import variational_families as families

X = [[0.3, -1.2], [1.5, 0.4], [-0.7, 0.9]]


def build():
    """Between them, these hold every class of dualgp's own that a file can name."""
    rng = np.random.default_rng(0)
    Z, root = rng.normal(size=(4, 2)), np.tril(rng.uniform(0.2, 1.0, (4, 4)))
    lengthscale = parameters.PositiveReal([0.7, 1.9], prior=priors.LogNormal(0.1, 0.5))
    variance = parameters.SigmoidBounded(1.3, 0.5, 4.0, prior=priors.Gamma(2.0, 3.0))
    network = eqx.nn.MLP(2, 2, 3, 1, activation=jax.nn.tanh, key=jax.random.key(0))
    everything = (
        kernels.Matern12(2.0, 0.3, active_dims=slice(1, None))
        + kernels.RationalQuadratic(alpha=0.6) * kernels.Periodic(period=3.0, active_dims=[0])
        + 0.4 * kernels.Polynomial(degree=3, shift=0.5, variance=0.1)
        + kernels.Linear(paramax.Parameterize(jnp.exp, jnp.array(-1.0)))
        + kernels.White(0.01)
        + kernels.Categorical(1.5, 0.2, [[0.3], [-0.4]], active_dims=[1])
        + kernels.Deep(kernels.Matern52(0.8), network)
    )
    level = mean_functions.Constant(parameters.Real(0.4, prior=priors.Normal(0.0, 2.0)))
    noise = parameters.PositiveReal(0.3, prior=priors.HalfNormal(1.5))
    dual = families.DualVariationalGaussian(
        gp.gps.Prior(kernels.RBF(lengthscale, variance), level) * likelihoods.Gaussian(noise),
        pd.DataFrame(Z, columns=["a", "b"]),
        rng.normal(size=4),
        root @ root.T,
    )
    moments = families.VariationalGaussian(
        gp.gps.Prior(everything, mean_functions.Linear([0.2, -0.1], 0.3), jitter=1e-4)
        * likelihoods.Bernoulli(label_noise=0.01),
        Z,
        rng.normal(size=4),
        root,
    )
    pooled = parameters.PositiveReal([1.1, 0.6], prior=priors.Pooled(0.2, 1.5, 0.4))
    whitened = families.WhitenedVariationalGaussian(
        gp.gps.Prior([kernels.Matern32(pooled), kernels.RBF(2.0, 0.2)])
        * likelihoods.HeteroscedasticGaussian(0.5),
        Z,
        rng.normal(size=(4, 2)),
        np.stack([root, root / 2]),
    )
    models = [gp.freeze(dual, lambda q: q.inducing_inputs), moments, whitened]
    rows = gp.Dataset(rng.normal(size=(12, 2)), rng.normal(size=12))
    options = {"model": dual.model, "train_data": rows, "num_iters": 0}
    models.append(gp.fit_exact(**options)[0])
    models.append(gp.fit_neighbours(**options, num_neighbours=1, num_inducing=3)[0])
    places = kernels.OnSphere(kernels.Matern32(300.0, 0.8), radius=3000.0)
    outputs = gp.Dataset(rows.X, np.c_[rows.y, np.where(rows.y > 0, np.nan, 5 * rows.y + 1)])
    fit = functools.partial(gp.fit_exact, num_iters=0)
    models.append(gp.fit_outputs(kernel=places, train_data=outputs, fit=fit)[0])
    observed = [
        (likelihoods.Binomial("probit"), [2.0, 5.0], 0.3),
        (likelihoods.Poisson(), 2.0, 0.3),
        (likelihoods.NegativeBinomial(2.5), 2.0, 0.3),
        (likelihoods.StudentT(3.0, 0.4), 2.0, 0.3),
        (likelihoods.Gamma(2.5), 2.0, 0.3),
        (likelihoods.Beta(7.0), 0.2, 0.3),
        (likelihoods.Ordinal(4, -0.5, [0.4, 1.1]), 2.0, 0.3),
        (likelihoods.Softmax(3), 2.0, [0.3, -0.2, 1.0]),
    ]
    return {"X": np.array(X), "models": models, "likelihoods": observed}


def predictions(saved):
    """Everything in a file that decides what its models say, as one list of numbers."""
    values = []
    for q in saved["models"]:
        predictive = q.predict_y(saved["X"])
        values += [predictive.latent_mean, predictive.latent_variance]
        values += [predictive.mean, predictive.variance, parameters.log_prior(q)]
    for likelihood, y, f in saved["likelihoods"]:
        values.append(paramax.unwrap(likelihood).log_density(jnp.array(y), jnp.array(f)))
    return jnp.concatenate([jnp.ravel(value) for value in values])


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    path, saved = Path(__file__).with_name(f"{sys.argv[1]}.dualgp"), build()
    expected = json.dumps(eqx.filter_jit(predictions)(saved).tolist(), indent=0)
    with path.with_suffix(".json").open("x") as file:
        print(expected, file=file)
    gp.save(path, saved)
