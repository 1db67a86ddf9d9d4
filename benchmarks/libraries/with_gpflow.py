"""GPflow under `tf.function`. The variant "xla" adds `jit_compile=True`."""

from importlib.metadata import version
from typing import Any

import check_shapes
import gpflow
import numpy as np
import tensorflow as tf
from cases import ADAM_RATE, ORDINAL_CLASSES, Arrays, Case, compose_kernel
from gpflow.keras import tf_keras

from libraries import Marginals, Predictor, in_chunks, kernel_names

check_shapes.set_enable_check_shapes(False)  # The checks slow every un-jitted call.

VERSIONS = {name: version(name) for name in ("gpflow", "tensorflow")}
LIKELIHOODS = {
    "gaussian": lambda case: gpflow.likelihoods.Gaussian(),
    "outputs": lambda case: gpflow.likelihoods.Gaussian(),
    "heteroscedastic": lambda case: gpflow.likelihoods.HeteroskedasticTFPConditional(),
    "student_t": lambda case: gpflow.likelihoods.StudentT(df=4.0),
    "probit": lambda case: gpflow.likelihoods.Bernoulli(),
    "logit": lambda case: gpflow.likelihoods.Bernoulli(invlink=tf.sigmoid),
    "poisson": lambda case: gpflow.likelihoods.Poisson(),
    "gamma": lambda case: gpflow.likelihoods.Gamma(),
    "beta": lambda case: gpflow.likelihoods.Beta(),
    "ordinal": lambda case: gpflow.likelihoods.Ordinal(np.linspace(-2, 2, ORDINAL_CLASSES - 1)),
    "softmax": lambda case: gpflow.likelihoods.Softmax(case.latents),
}


def supports(case: Case, variant: str) -> bool:
    missing = case.family == "dual" or case.task == "sample" or "Deep" in kernel_names(case)
    return case.likelihood in LIKELIHOODS and not missing


def make_kernel(name: str, lengthscale: np.ndarray) -> Any:
    if name == "Periodic":
        return gpflow.kernels.Periodic(make_kernel("RBF", lengthscale))
    if name == "Polynomial":
        return gpflow.kernels.Polynomial(degree=2)
    if name in ("Linear", "Constant", "White"):
        return getattr(gpflow.kernels, name)()
    return getattr(gpflow.kernels, name)(lengthscales=lengthscale)


class Model:
    def __init__(self, case: Case, arrays: Arrays, variant: str) -> None:
        tf.random.set_seed(0)
        y = arrays["y"].astype(int) if case.likelihood == "softmax" else arrays["y"]
        self.case, self.data = case, (tf.constant(arrays["X"]), tf.constant(y))
        self.model = gpflow.models.SVGP(
            compose_kernel(case.kernel, lambda name: make_kernel(name, arrays["lengthscale"])),
            LIKELIHOODS[case.likelihood](case),
            arrays["Z"].copy(),
            num_latent_gps=case.latents,
            whiten=case.family != "moment",
            num_data=case.rows,
        )
        self.variational = (self.model.q_mu, self.model.q_sqrt)
        gpflow.set_trainable(self.variational, case.trainer == "adam")
        self.natural = gpflow.optimizers.NaturalGradient(case.natural_rate)
        self.adam = tf_keras.optimizers.Adam(ADAM_RATE, jit_compile=False)
        self.adam.build(self.model.trainable_variables)
        self.compile = tf.function(autograph=False, jit_compile=variant == "xla")
        self.compiled_step = self.compile(self.step)

    def step(self, X: tf.Tensor, y: tf.Tensor) -> None:
        rows = tf.random.uniform([self.case.batch], maxval=self.case.rows, dtype=tf.int32)
        batch = (tf.gather(X, rows), tf.gather(y, rows))
        loss = self.model.training_loss_closure(batch, compile=False)
        if self.case.trainer != "adam":
            self.natural.minimize(loss, [self.variational])
        self.adam.minimize(loss, self.model.trainable_variables)

    def fit(self, iterations: int) -> None:
        for _ in range(iterations):
            self.compiled_step(*self.data)

    def elbo(self) -> float:
        return float(self.model.elbo(self.data))

    def marginals(self, X: np.ndarray) -> Marginals:
        return in_chunks(self.model.predict_f)(X)

    def predictor(self) -> Predictor:
        return in_chunks(self.compile(self.model.posterior().predict_f))
