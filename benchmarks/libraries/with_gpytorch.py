"""GPyTorch with `NGD`: one backward pass serves the natural step and Adam."""

from importlib.metadata import version
from typing import Any

import gpytorch
import numpy as np
import torch
from cases import (
    ADAM_RATE,
    NETWORK_WIDTH,
    Arrays,
    Case,
    class_nlpd,
    compose_kernel,
    softmax_probabilities,
    standardise,
)
from gpytorch import kernels, likelihoods, variational

from libraries import Checkpoint, Marginals, Predictor, in_chunks, kernel_names

torch.set_default_dtype(torch.float64)

VERSIONS = {name: version(name) for name in ("gpytorch", "torch")}
CHECKPOINTS = 20
LIKELIHOODS = {
    "gaussian": lambda case: likelihoods.GaussianLikelihood(),
    "outputs": lambda case: likelihoods.MultitaskGaussianLikelihood(case.latents),
    "student_t": lambda case: likelihoods.StudentTLikelihood(),
    "probit": lambda case: likelihoods.BernoulliLikelihood(),
    "poisson": lambda case: likelihoods.PoissonLikelihood(),
    "negative_binomial": lambda case: likelihoods.NegativeBinomialLikelihood(),
    "beta": lambda case: likelihoods.BetaLikelihood(),
    "softmax": lambda case: likelihoods.SoftmaxLikelihood(
        num_classes=case.latents, mixing_weights=False
    ),
}


def supports(case: Case, variant: str) -> bool:
    missing = case.family in ("dual", "moment") or case.task == "sample"
    return case.likelihood in LIKELIHOODS and not missing and "White" not in kernel_names(case)


def make_kernel(name: str, arrays: Arrays) -> Any:
    """Without a lengthscale among the arrays, the kernel keeps GPyTorch's initial values."""
    ard = {"ard_num_dims": arrays["X"].shape[1]}
    kernel = {
        "RBF": lambda: kernels.RBFKernel(**ard),
        "Deep": lambda: kernels.RBFKernel(**ard),
        "Matern12": lambda: kernels.MaternKernel(0.5, **ard),
        "Matern32": lambda: kernels.MaternKernel(1.5, **ard),
        "Matern52": lambda: kernels.MaternKernel(2.5, **ard),
        "RationalQuadratic": lambda: kernels.RQKernel(**ard),
        "Periodic": lambda: kernels.PeriodicKernel(**ard),
        "Linear": kernels.LinearKernel,
        "Polynomial": lambda: kernels.PolynomialKernel(power=2),
        "Constant": kernels.ConstantKernel,
    }[name]()
    if not kernel.has_lengthscale:
        return kernel
    scaled = kernels.ScaleKernel(kernel)
    if "lengthscale" in arrays:
        kernel.lengthscale, scaled.outputscale = torch.tensor(arrays["lengthscale"]), 1.0
    return scaled


class SparseGP(gpytorch.models.ApproximateGP):
    """Several latent functions share the kernel and the inducing inputs."""

    def __init__(self, case: Case, arrays: Arrays) -> None:
        latents = torch.Size([case.latents] if case.latents > 1 else [])
        distribution = (
            variational.CholeskyVariationalDistribution
            if case.trainer == "adam"
            else variational.NaturalVariationalDistribution
        )(len(arrays["Z"]), batch_shape=latents, mean_init_std=0.0)
        strategy = variational.VariationalStrategy(self, torch.tensor(arrays["Z"]), distribution)
        if latents:
            strategy = variational.IndependentMultitaskVariationalStrategy(strategy, case.latents)
        super().__init__(strategy)
        recipe = case.task == "raw_table"
        self.mean = gpytorch.means.ConstantMean() if recipe else gpytorch.means.ZeroMean()
        self.kernel = compose_kernel(case.kernel, lambda name: make_kernel(name, arrays))
        self.network = torch.nn.Sequential()
        if case.kernel == "Deep":
            self.network.append(torch.nn.Linear(case.columns, NETWORK_WIDTH))
            self.network.append(torch.nn.ReLU())
            self.network.append(torch.nn.Linear(NETWORK_WIDTH, case.columns))

    def forward(self, X: torch.Tensor) -> Any:
        features = self.network(X)
        return gpytorch.distributions.MultivariateNormal(self.mean(X), self.kernel(features))


class Model:
    def __init__(self, case: Case, arrays: Arrays, variant: str) -> None:
        torch.manual_seed(0)
        self.X, self.y = torch.from_numpy(arrays["X"]), torch.from_numpy(arrays["y"]).squeeze(1)
        self.gp, self.likelihood = SparseGP(case, arrays), LIKELIHOODS[case.likelihood](case)
        if case.likelihood == "gaussian" and case.task != "raw_table":
            self.likelihood.noise = 1.0
        self.bound = gpytorch.mlls.VariationalELBO(self.likelihood, self.gp, case.rows)
        if case.trainer == "adam":
            self.optimisers = [torch.optim.Adam(self.bound.parameters(), ADAM_RATE)]
        else:
            hyperparameters = [*self.gp.hyperparameters(), *self.likelihood.parameters()]
            self.optimisers = [
                gpytorch.optim.NGD(self.gp.variational_parameters(), case.rows, case.natural_rate),
                torch.optim.Adam(hyperparameters, ADAM_RATE),
            ]
        self.batch, self.rng = min(case.batch, case.rows), np.random.default_rng(0)

    def fit(self, iterations: int) -> None:
        self.bound.train()
        for _ in range(iterations):
            rows = torch.from_numpy(self.rng.choice(len(self.X), self.batch, replace=False))
            self.bound.zero_grad()
            (-self.bound(self.gp(self.X[rows]), self.y[rows])).backward()
            for optimiser in self.optimisers:
                optimiser.step()

    @torch.no_grad()
    def elbo(self) -> float:
        return len(self.X) * float(self.bound(self.gp(self.X), self.y))

    @torch.no_grad()
    def moments(self, X: np.ndarray) -> Marginals:
        latent = self.gp(torch.from_numpy(X))
        return latent.mean.numpy(), latent.variance.numpy()

    def marginals(self, X: np.ndarray) -> Marginals:
        return self.predictor()(X)

    def predictor(self) -> Predictor:
        self.gp.eval()  # In this mode GPyTorch keeps the factor of Kzz between calls.
        return in_chunks(self.moments)


def score(model: Model, case: Case, arrays: Arrays) -> dict[str, float]:
    mean, variance = model.marginals(arrays["X_test"])
    if case.likelihood == "gaussian":
        variance = variance + model.likelihood.noise.item()
        squared = (arrays["y_test"][:, 0] - mean) ** 2 / variance
        nlpd = np.mean(squared + np.log(2 * np.pi * variance)) / 2
        return {"nlpd": nlpd, "coverage": np.mean(squared <= 1.959964**2)}
    if case.likelihood == "softmax":
        return {"nlpd": class_nlpd(softmax_probabilities(mean, variance), arrays["y_test"])}
    margins = torch.from_numpy(np.outer(mean / np.sqrt(1 + variance), [-1, 1]))
    return {"nlpd": class_nlpd(torch.special.ndtr(margins).numpy(), arrays["y_test"])}


def fit_table(case: Case, arrays: Arrays, checkpoint: Checkpoint) -> None:
    # scikit-learn's import is on this clock, as it is on that of dualgp's estimators.
    from sklearn.cluster import KMeans

    arrays = standardise(case, {key: arrays[key] for key in ("X", "y", "X_test", "y_test")})
    Z = KMeans(case.inducing, n_init=1, random_state=0).fit(arrays["X"]).cluster_centers_
    model = Model(case, {**arrays, "Z": Z}, "ngd")
    for stage in np.array_split(range(case.iterations), min(CHECKPOINTS, case.iterations)):
        model.fit(len(stage))
        checkpoint(lambda: score(model, case, arrays))
