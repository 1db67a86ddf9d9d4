"""dualgp through its public calls. The variant "jit" puts the same fit under `jax.jit`."""

from functools import partial
from importlib.metadata import version
from typing import Any

import equinox as eqx
import jax
import numpy as np
import optax
from cases import (
    ADAM_RATE,
    FUNCTION_SAMPLES,
    NETWORK_WIDTH,
    ORDINAL_CLASSES,
    Arrays,
    Case,
    class_nlpd,
    compose_kernel,
)

import dualgp as gp
from libraries import Checkpoint, Marginals, Predictor

jax.config.update("jax_enable_x64", True)

VERSIONS = {name: version(name) for name in ("dualgp", "jax")}
FAMILIES = {
    "any": gp.variational_families.DualVariationalGaussian,
    "dual": gp.variational_families.DualVariationalGaussian,
    "moment": gp.variational_families.VariationalGaussian,
    "whitened": gp.variational_families.WhitenedVariationalGaussian,
}


def supports(case: Case, variant: str) -> bool:
    return True


def make_kernel(name: str, lengthscale: np.ndarray) -> Any:
    if name == "Deep":
        width = len(lengthscale)
        network = eqx.nn.MLP(width, width, NETWORK_WIDTH, depth=1, key=jax.random.key(0))
        return gp.kernels.Deep(make_kernel("RBF", lengthscale), network)
    if name in ("Linear", "Polynomial", "Constant", "White"):
        return getattr(gp.kernels, name)()
    return getattr(gp.kernels, name)(lengthscale=lengthscale)


def make_likelihood(case: Case) -> Any:
    likelihoods = gp.likelihoods
    # GPJax clips the probit. Bounds are comparable only under the same likelihood.
    label_noise = 1e-3 if case.task == "final_elbo" else 0.0
    return {
        "gaussian": lambda: likelihoods.Gaussian(obs_stddev=1.0),
        "outputs": lambda: likelihoods.Gaussian(obs_stddev=1.0, num_outputs=case.latents),
        "heteroscedastic": lambda: likelihoods.HeteroscedasticGaussian(),
        "student_t": lambda: likelihoods.StudentT(degrees_of_freedom=4.0, scale=1.0),
        "probit": lambda: likelihoods.Bernoulli(label_noise=label_noise),
        "logit": lambda: likelihoods.Bernoulli(link="logit"),
        "binomial": lambda: likelihoods.Binomial(),
        "poisson": lambda: likelihoods.Poisson(),
        "negative_binomial": lambda: likelihoods.NegativeBinomial(),
        "gamma": lambda: likelihoods.Gamma(),
        "beta": lambda: likelihoods.Beta(),
        "ordinal": lambda: likelihoods.Ordinal(ORDINAL_CLASSES),
        "softmax": lambda: likelihoods.Softmax(case.latents),
    }[case.likelihood]()


def make_trainer(case: Case) -> Any:
    shared = {"optim": optax.adam(ADAM_RATE), "batch_size": case.batch, "verbose": False}
    natural = partial(gp.fit_natgrads, natgrad_lr=case.natural_rate, **shared)
    return {
        "adam": partial(gp.fit, **shared),
        "natgrads": natural,
        "objective": partial(natural, objective=lambda q, d: -gp.objectives.dual_elbo(q, d)),
    }[case.trainer]


def as_numpy(marginals: Any) -> Marginals:
    mean, variance = marginals
    return np.asarray(mean), np.asarray(variance)


class Model:
    def __init__(self, case: Case, arrays: Arrays, variant: str) -> None:
        kernel = compose_kernel(case.kernel, lambda name: make_kernel(name, arrays["lengthscale"]))
        joint = gp.gps.Prior(kernel) * make_likelihood(case)
        self.initial = self.q = FAMILIES[case.family](joint, arrays["Z"])
        self.data, self.key = gp.Dataset(arrays["X"], arrays["y"]), jax.random.key(0)
        train = make_trainer(case)
        self.train = jax.jit(train, static_argnames="num_iters") if variant == "jit" else train

    def fit(self, iterations: int) -> None:
        self.q, _ = jax.block_until_ready(
            self.train(model=self.initial, train_data=self.data, key=self.key, num_iters=iterations)
        )

    def elbo(self) -> float:
        return float(gp.objectives.elbo(self.q, self.data))

    def marginals(self, X: np.ndarray) -> Marginals:
        return as_numpy(self.q.marginals(X))

    def predictor(self) -> Predictor:
        posterior = self.q.condition()
        return lambda X: as_numpy(posterior.marginals(X))

    def sample(self, X: np.ndarray) -> np.ndarray:
        return np.asarray(self.q.sample_functions(self.key, FUNCTION_SAMPLES)(X))


def fit_table(case: Case, arrays: Arrays, checkpoint: Checkpoint) -> None:
    X_test, y_test = arrays["X_test"], arrays["y_test"][:, 0]

    def score_regressor(fitted: Any) -> dict[str, float]:
        lower, upper = fitted.predict_interval(X_test, 0.95)
        nlpd = -np.mean(fitted.log_density(X_test, y_test)) - np.log(arrays["y"].std())
        return {"nlpd": float(nlpd), "coverage": np.mean((lower <= y_test) & (y_test <= upper))}

    def score_classifier(fitted: Any) -> dict[str, float]:
        return {"nlpd": class_nlpd(fitted.predict_proba(X_test), arrays["y_test"])}

    def record(fitted: Any) -> None:
        checkpoint(lambda: score(fitted))

    # scikit-learn's import is on this clock, as it is on GPyTorch's for k-means.
    from dualgp.estimators import GPClassifier, GPRegressor

    regression = case.likelihood == "gaussian"
    make, score = (GPRegressor, score_regressor) if regression else (GPClassifier, score_classifier)
    estimator = make(case.inducing, method="inducing", random_state=0, callback=record)
    record(estimator.fit(arrays["X"], arrays["y"][:, 0]))
