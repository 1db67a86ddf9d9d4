"""GPJax. The variant is the variational family.

Its fit functions compile on every call, so they run under our own jit, bar the task that
measures just that.
"""

from functools import partial
from importlib.metadata import version
from typing import Any

import equinox as eqx
import gpjax as gpx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import paramax
from cases import ADAM_RATE, FUNCTION_SAMPLES, Arrays, Case, compose_kernel

from libraries import Marginals, Predictor, in_chunks, kernel_names

jax.config.update("jax_enable_x64", True)

VERSIONS = {name: version(name) for name in ("gpjax", "jax")}
FREQUENCIES = 512
LIKELIHOODS = {
    "gaussian": gpx.likelihoods.Gaussian,
    "probit": gpx.likelihoods.Bernoulli,
    "poisson": gpx.likelihoods.Poisson,
    "student_t": gpx.likelihoods.StudentT,
}


def supports(case: Case, variant: str) -> bool:
    return case.likelihood in LIKELIHOODS and "Deep" not in kernel_names(case)


def make_kernel(name: str, lengthscale: np.ndarray) -> Any:
    # These two keep their plain-float defaults unwrapped, on which `fit_natgrads` fails.
    one = gpx.parameters.PositiveReal(1.0)
    if name == "RationalQuadratic":
        return gpx.kernels.RationalQuadratic(lengthscale=jnp.asarray(lengthscale), alpha=one)
    if name == "Polynomial":
        return gpx.kernels.Polynomial(shift=one, variance=one)
    if name in ("Linear", "Constant", "White"):
        return getattr(gpx.kernels, name)()
    return getattr(gpx.kernels, name)(lengthscale=jnp.asarray(lengthscale))


def make_family(family: str, joint: Any, Z: jax.Array) -> Any:
    families = gpx.variational_families
    if family == "dual":
        return families.DualVariationalGaussian(joint, Z)
    if family == "whitened":
        return families.WhitenedVariationalGaussian(joint, Z)
    # Start at the prior, like every other model here.
    prior = paramax.unwrap(joint.prior)
    root = jnp.linalg.cholesky(prior.kernel.gram(Z).as_matrix() + prior.jitter * jnp.eye(len(Z)))
    return families.VariationalGaussian(joint, Z, variational_root_covariance=root)


def moments(posterior: Any, X: jax.Array) -> tuple[jax.Array, jax.Array]:
    latent = posterior(X, covariance="diagonal")
    return latent.mean, latent.variance


@eqx.filter_jit
def draw(q: Any, data: Any, key: jax.Array, X: jax.Array) -> jax.Array:
    return paramax.unwrap(q).condition(data).sample_approx(FUNCTION_SAMPLES, key, FREQUENCIES)(X)


class Model:
    def __init__(self, case: Case, arrays: Arrays, variant: str) -> None:
        family = variant if case.family == "any" else case.family
        kernel = compose_kernel(case.kernel, lambda name: make_kernel(name, arrays["lengthscale"]))
        prior = gpx.gps.Prior(kernel=kernel, mean_function=gpx.mean_functions.Zero())
        joint = prior * LIKELIHOODS[case.likelihood]()
        self.initial = self.q = make_family(family, joint, jnp.asarray(arrays["Z"]))
        self.data = gpx.Dataset(jnp.asarray(arrays["X"]), jnp.asarray(arrays["y"]))
        self.key = jax.random.key(0)
        self.bound = gpx.objectives.dual_elbo if family == "dual" else gpx.objectives.elbo
        natural = partial(gpx.fit_natgrads, natgrad_lr=case.natural_rate)
        train = partial(
            gpx.fit if case.trainer == "adam" else natural,
            objective=lambda q, data: -self.bound(q, data),
            optim=optax.adam(ADAM_RATE),
            batch_size=case.batch if case.batch < case.rows else -1,
            verbose=False,
        )
        self.train = train if case.task == "first_fit" else eqx.filter_jit(lambda **k: train(**k))

    def fit(self, iterations: int) -> None:
        self.q, _ = jax.block_until_ready(
            self.train(model=self.initial, train_data=self.data, key=self.key, num_iters=iterations)
        )

    def elbo(self) -> float:
        return float(self.bound(paramax.unwrap(self.q), self.data))

    def marginals(self, X: np.ndarray) -> Marginals:
        posterior = paramax.unwrap(self.q).condition(self.data)
        return in_chunks(lambda rows: moments(posterior, jnp.asarray(rows)))(X)

    def predictor(self) -> Predictor:
        posterior = paramax.unwrap(self.q).condition(self.data)
        return in_chunks(jax.jit(lambda X: moments(posterior, X)))

    def sample(self, X: np.ndarray) -> np.ndarray:
        return np.asarray(draw(self.q, self.data, self.key, X))
