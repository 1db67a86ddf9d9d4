"""How good the models are, and what the calls that no peer has cost. See README.md here."""

import argparse
import tempfile
import time
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jax
import numpy as np
from cases import TABLES, Arrays, Case, class_nlpd, read_rows, split, standardise, synthetic
from dualgp.estimators.starts import default_kernel
from report import markdown, setting
from scipy import optimize, stats
from sklearn.linear_model import LogisticRegression, PoissonRegressor
from sklearn.preprocessing import OneHotEncoder
from worker import memory_mb, reset_peak_memory, seconds, warm_ms

import dualgp as gp
from dualgp import likelihoods
from dualgp._data.row_sums import Rows
from dualgp._inference import power_ep as ep
from dualgp._numerics.jit import compiled
from dualgp._sparse.basis import Design
from dualgp._sparse.sites import RowSites
from dualgp.estimators import GPClassifier, GPRegressor

jax.config.update("jax_enable_x64", True)

Table = Iterator[dict[str, str]]


def untrained(X: np.ndarray, likelihood: Any, num_inducing: int) -> Any:
    prior = gp.gps.Prior(default_kernel(gp.kernels.RBF, X.shape[1]), gp.mean_functions.Constant())
    Z = gp.inducing.kmeans(X, num_inducing)
    return gp.variational_families.DualVariationalGaussian(prior * likelihood, Z)


def nlpd(q: Any, arrays: Arrays) -> float:
    return -float(np.mean(q.predict_y(arrays["X_test"]).log_prob(arrays["y_test"])))


def floor(data: Path) -> Table:
    """What the default `beta_floor` costs where β can be negative, or close to zero."""
    rng = np.random.default_rng(0)
    for name, rows in (("student_t", 100), ("student_t", 2000), ("heteroscedastic", 2000)):
        X = rng.uniform(-3, 3, (rows + 20_000, 1))
        noise, likelihood = {
            "student_t": (0.1 * rng.standard_t(3, X.shape), likelihoods.StudentT()),
            "heteroscedastic": (
                0.2 * np.exp(np.cos(X)) * rng.normal(size=X.shape),
                likelihoods.HeteroscedasticGaussian(),
            ),
        }[name]
        y = np.sin(2 * X) + noise
        train, row = gp.Dataset(X[:rows], y[:rows]), {"likelihood": name, "rows": str(rows)}
        for label, beta_floor in (("floored", 1e-8), ("unfloored", -np.inf)):
            start = untrained(X[:rows], likelihood, 30)
            q, _ = gp.fit_natgrads(
                model=start, train_data=train, beta_floor=beta_floor, verbose=False
            )
            lower, upper = q.predict_y(X[rows:]).interval(0.95)
            row[f"{label} ELBO a row"] = f"{gp.objectives.elbo(q, train) / rows:.4f}"
            row[f"{label} covers"] = f"{np.mean((lower < y[rows:, 0]) & (y[rows:, 0] < upper)):.1%}"
        yield row


def gp_regression(likelihood: str, num_inducing: int = 128) -> Callable:
    def score(arrays: Arrays) -> float:
        model = GPRegressor(num_inducing, method="inducing", likelihood=likelihood, random_state=0)
        model.fit(arrays["X"], arrays["y"][:, 0])
        return -model.log_density(arrays["X_test"], arrays["y_test"][:, 0]).mean()

    return score


def classification(model: Any) -> Callable:
    def score(arrays: Arrays) -> float:
        model.fit(arrays["X"], arrays["y"][:, 0])
        codes = np.searchsorted(model.classes_, arrays["y_test"])
        return class_nlpd(model.predict_proba(arrays["X_test"]), codes)

    return score


def count_glm(arrays: Arrays) -> float:
    """A log-linear mean, with columns of few values one-hot, and a fitted dispersion."""
    X, y = np.vstack([arrays["X"], arrays["X_test"]]), arrays["y"][:, 0]
    few = np.array([len(np.unique(column)) <= 24 for column in X.T])
    if few.any():
        X = np.c_[X[:, ~few], OneHotEncoder(sparse_output=False).fit_transform(X[:, few])]
    mean = PoissonRegressor(alpha=1e-4, max_iter=1000).fit(X[: len(y)], y).predict(X)

    def loss(log_size: float, y: np.ndarray, mean: np.ndarray) -> float:
        return -stats.nbinom.logpmf(y, np.exp(log_size), 1 / (1 + mean / np.exp(log_size))).mean()

    best = optimize.minimize_scalar(loss, bounds=(-5, 12), args=(y, mean[: len(y)])).x
    return loss(best, arrays["y_test"][:, 0], mean[len(y) :])


def real(data: Path) -> Table:
    """The estimators with each likelihood, against a simpler model."""
    logistic = "Multinomial logistic regression", classification(LogisticRegression(max_iter=2000))
    glm = "Negative binomial GLM", count_glm
    for name, splits, likelihood, (simpler, baseline) in (
        ("mcycle", 20, "heteroscedastic", ("Gaussian GP", gp_regression("gaussian", 32))),
        ("coal", 20, "poisson", glm),
        ("bike_counts", 1, "negative_binomial", glm),
        ("wine_red", 5, "ordinal", logistic),
        ("letter", 1, "softmax", logistic),
    ):
        rows = read_rows(data, name)
        ours = gp_regression(likelihood, 32 if len(rows) < 200 else 128)
        if likelihood in ("ordinal", "softmax"):
            ours = classification(
                GPClassifier(method="inducing", likelihood=likelihood, random_state=0)
            )
        case = Case(name, likelihood="gaussian" if name == "mcycle" else likelihood)
        tables = [standardise(case, split(rows, seed)) for seed in range(splits)]
        scores = np.array([[ours(arrays), baseline(arrays)] for arrays in tables])
        yield {
            "table": name,
            "splits": str(splits),
            "likelihood": likelihood,
            "NLPD": f"{scores[:, 0].mean():.3f}",
            "simpler model": simpler,
            "its NLPD": f"{scores[:, 1].mean():.3f}",
        }


def trainers(**options: Any) -> dict[str, Callable]:
    def tight(q: Any, data: Any) -> Any:
        return -gp.objectives.tight_elbo(q, data)

    def trainer(fit: Callable, **own: Any) -> Callable:
        return lambda q, data: fit(model=q, train_data=data, verbose=False, **options, **own)[0]

    return {
        "VI": trainer(gp.fit_lbfgs),
        "VI, tight": trainer(gp.fit_lbfgs, objective=tight),
        "EP 0.5": trainer(gp.fit_ep, power=0.5),
        "EP 1": trainer(gp.fit_ep, power=1.0),
    }


def inference(data: Path) -> Table:
    """Variational inference against power EP: M = 50, five splits, compiling left out."""
    methods = {k: v for k, v in trainers(tolerance=1e-3).items() if "tight" not in k}
    for name in ("pima", "ionosphere", "magic", "kin8nm"):
        case, rows = Case(name, likelihood=TABLES.get(name, "probit")), read_rows(data, name)
        likelihood = likelihoods.Gaussian() if name == "kin8nm" else likelihoods.Bernoulli()
        row = {"table": name}
        for method, train in methods.items():
            scores, times = [], []
            for arrays in (standardise(case, split(rows, seed)) for seed in range(5)):
                start, began = untrained(arrays["X"], likelihood, 50), time.perf_counter()
                q = train(start, gp.Dataset(arrays["X"], arrays["y"]))
                times.append(time.perf_counter() - began)
                scores.append(nlpd(q, arrays))
            row |= {f"{method} NLPD": f"{np.mean(scores):.3f}"}
            row |= {f"{method} s": f"{np.median(times[1:]):.2f}"}
        yield row


def published(data: Path) -> Table:
    """5,000 rows of kin40k with M = 512, as in Bui and Titsias (2025), Table 1."""
    arrays = split(read_rows(data, "kin40k"))
    arrays |= {"X": arrays["X"][:5000], "y": arrays["y"][:5000]}
    arrays = standardise(Case("kin40k", likelihood="gaussian"), arrays)
    start = untrained(arrays["X"], likelihoods.Gaussian(0.5), 512)
    for method, train in list(trainers(tolerance=1e-3).items())[:3]:
        began = time.perf_counter()
        q = train(start, gp.Dataset(arrays["X"], arrays["y"]))
        error = q.marginals(arrays["X_test"])[0] - arrays["y_test"][:, 0]
        yield {
            "method": method,
            "RMSE": f"{np.sqrt(np.mean(error**2)):.3f}",
            "log density": f"{-nlpd(q, arrays):.3f}",
            "s": f"{time.perf_counter() - began:.0f}",
        }


@compiled
def one_sweep(q: Any, data: Any, sites: Any) -> Any:
    basis = q.hyperparameters().factorise()
    return ep.sweep(Design(basis, Rows.of(data)), q.posterior(basis), sites, 0.5, False)


def calls_on(case: Case, file: Path) -> dict[str, Callable]:
    arrays = synthetic(case)
    X, y = arrays["X"], arrays["y"]
    q = untrained(X, likelihoods.Bernoulli(), case.inducing)
    data, new = gp.Dataset(X, y), gp.Dataset(X[:100], y[:100])
    variational, hyper = gp.natural_gradients.partition_variational(q)
    five = {"model": q, "train_data": data, "num_iters": 5, "verbose": False}
    return {
        "natural step on every row": lambda: gp.natural_gradients.natural_gradient_step(
            variational, hyper, data, None, 0.5
        ),
        "EP sweep": lambda: one_sweep(q, data, RowSites.flat(case.rows, 1)),
        "fit_lbfgs, 5 trials": lambda: gp.fit_lbfgs(**five),
        "fit_ep, 5 trials": lambda: gp.fit_ep(**five),
        "update, 100 rows": lambda: gp.update(q, new),
        "predict_y, every row": lambda: q.predict_y(X).probs,
        "kmeans": lambda: gp.inducing.kmeans(X, case.inducing),
        "greedy_variance": lambda: gp.inducing.greedy_variance(
            X, case.inducing, q.model.prior.kernel
        ),
        "save": lambda: gp.save(file, q),
        "load": lambda: gp.load(file),
    }


def calls(data: Path) -> Table:
    """Un-jitted calls with a probit likelihood: the first, later ones, and the memory added."""
    rows: dict[str, dict[str, str]] = {}
    for case in (Case("small", 100, 1, 16), Case("large", 50_000, 12, 200)):
        with tempfile.TemporaryDirectory() as folder:
            for name, call in calls_on(case, Path(folder) / "model").items():
                reset_peak_memory()
                resident, first = memory_mb("VmRSS"), seconds(call)
                later = 1e3 * seconds(call) if first > 4 else warm_ms(call, 3)
                rows.setdefault(name, {"call": name}).update(
                    {
                        f"{case.name}: first s": f"{first:.2f}",
                        f"{case.name}: later ms": f"{later:.1f}",
                        f"{case.name}: MB": f"{memory_mb('VmHWM') - resident:.0f}",
                    }
                )
    yield from rows.values()


STUDIES = {study.__name__: study for study in (floor, real, inference, published, calls)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--data", type=Path, help="folder of gzip CSV tables")
    options = parser.parse_args()
    if options.study not in ("floor", "calls") and not (options.data and options.data.is_dir()):
        parser.error(f"--data must be the folder of tables (see README.md), got {options.data}")
    print(markdown(list(STUDIES[options.study](options.data))), end="\n\n")
    print(setting([{"versions": {name: version(name) for name in ("dualgp", "jax")}}]))


if __name__ == "__main__":
    main()
