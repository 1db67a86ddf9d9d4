"""What every library is asked to do, and the arrays that it gets. Needs only NumPy."""

import gzip
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]

ADAM_RATE = 0.01
TEST_ROWS = 1000
FUNCTION_SAMPLES = 16
ORDINAL_CLASSES = 5
NETWORK_WIDTH = 32
TABLES = {
    **dict.fromkeys(["concrete", "power", "kin8nm", "elevators", "kin40k", "flights"], "gaussian"),
    **dict.fromkeys(["magic", "ionosphere", "banana_full"], "probit"),
    "letter": "softmax",
}


@dataclass(frozen=True)
class Case:
    name: str
    rows: int = 10_000
    columns: int = 8
    inducing: int = 128
    batch: int = 512
    likelihood: str = "probit"
    latents: int = 1
    kernel: str = "RBF"  # one name, or names joined by + or by *
    family: str = "any"  # dual, moment or whitened; "any" lets each library use its fastest
    trainer: str = "natgrads"  # adam; or objective, which is natgrads with a user's loss
    task: str = "iteration"  # a function in worker.py
    iterations: int = 5
    # dualgp's public call checks and converts its arguments, which a real fit pays for once.
    # The peers are timed on their bare loops, so dualgp's timed fits are this much longer.
    stretch: int = 10
    repeats: int = 3
    test_rows: int = TEST_ROWS

    @property
    def natural_rate(self) -> float:
        # Sampled or non-concave expectations break the peers' natural steps at 0.1.
        return 0.1 if self.likelihood in ("gaussian", "probit", "logit", "outputs") else 0.01


def compose_kernel(expression: str, make: Callable[[str], Any]) -> Any:
    symbol, combine = ("+", operator.add) if "+" in expression else ("*", operator.mul)
    return reduce(combine, map(make, expression.split(symbol)))


def with_initial_values(case: Case, arrays: Arrays, lengthscale: float) -> Arrays:
    """Add Z, drawn from the distinct rows among the first thousands, and the lengthscales."""
    candidates = np.unique(arrays["X"][:4000], axis=0)
    Z = np.random.default_rng(0).permutation(candidates)[: case.inducing]
    return {**arrays, "Z": Z, "lengthscale": np.full(Z.shape[1], lengthscale)}


def synthetic(case: Case) -> Arrays:
    rng = np.random.default_rng(0)
    X, X_test = (rng.normal(size=(n, case.columns)) for n in (case.rows, case.test_rows))
    F = np.sin(2 * X @ rng.normal(size=(case.columns, case.latents)) / case.columns**0.5)
    f, noise = F[:, 0], rng.normal(size=case.rows)
    chance = 1 / (1 + np.exp(-f))
    y = {
        "gaussian": lambda: f + 0.1 * noise,
        "outputs": lambda: F + 0.1 * rng.normal(size=F.shape),
        "heteroscedastic": lambda: f + 0.3 * np.exp(F[:, -1]) * noise,
        "student_t": lambda: f + 0.1 * rng.standard_t(4, case.rows),
        "probit": lambda: 2 * f + noise > 0,
        "logit": lambda: rng.binomial(1, chance),
        "binomial": lambda: np.c_[rng.binomial(10, chance), np.full(case.rows, 10)],
        "poisson": lambda: rng.poisson(np.exp(f)),
        "negative_binomial": lambda: rng.negative_binomial(5, 5 / (5 + np.exp(f))),
        "gamma": lambda: rng.gamma(3, np.exp(f) / 3),
        "beta": lambda: rng.beta(10 * chance, 10 - 10 * chance),
        "ordinal": lambda: np.digitize(2 * f + noise, np.linspace(-2, 2, ORDINAL_CLASSES - 1)),
        "softmax": lambda: np.argmax(3 * F + rng.gumbel(size=F.shape), axis=1),
    }[case.likelihood]()
    arrays = {"X": X, "y": y.astype(float).reshape(case.rows, -1), "X_test": X_test}
    return with_initial_values(case, arrays, case.columns**0.5)


def read_rows(directory: Path, name: str) -> np.ndarray:
    return np.loadtxt(directory / f"{name}.csv.gz", delimiter=",", skiprows=1)


def read_table(directory: Path, name: str) -> Arrays:
    return split(read_rows(directory, name))


def split(rows: np.ndarray, seed: int = 0) -> Arrays:
    """A table in its own units, split nine to one."""
    train, test = np.split(
        rows[np.random.default_rng(seed).permutation(len(rows))], [int(0.9 * len(rows))]
    )
    return {"X": train[:, :-1], "y": train[:, -1:], "X_test": test[:, :-1], "y_test": test[:, -1:]}


def standardise(case: Case, arrays: Arrays) -> Arrays:
    scaled = dict(arrays)
    for name in ("X", "y") if case.likelihood == "gaussian" else ("X",):
        centre, spread = arrays[name].mean(axis=0), arrays[name].std(axis=0)
        for key in (name, f"{name}_test"):
            scaled[key] = (arrays[key] - centre) / np.where(spread > 0, spread, 1.0)
    return scaled


def read_fashion(directory: Path) -> Arrays:
    def read(name: str, header_bytes: int, width: int) -> np.ndarray:
        content = gzip.decompress((directory / f"{name}-ubyte.gz").read_bytes())
        return np.frombuffer(content, np.uint8, offset=header_bytes).reshape(-1, width)

    return {
        "X": read("train-images-idx3", 16, 784) / 255,
        "y": read("train-labels-idx1", 8, 1).astype(float),
        "X_test": read("t10k-images-idx3", 16, 784) / 255,
        "y_test": read("t10k-labels-idx1", 8, 1).astype(float),
    }


def softmax_probabilities(mean: np.ndarray, variance: np.ndarray, draws: int = 200) -> np.ndarray:
    """Class probabilities by antithetic Monte Carlo, with the same draws for every library."""
    rng, total = np.random.default_rng(0), np.zeros(mean.shape)
    for _ in range(draws):
        deviation = np.sqrt(variance) * rng.normal(size=mean.shape)
        for f in (mean + deviation, mean - deviation):
            odds = np.exp(f - f.max(axis=1, keepdims=True))
            total += odds / odds.sum(axis=1, keepdims=True)
    return total / (2 * draws)


def class_nlpd(probabilities: np.ndarray, labels: np.ndarray) -> float:
    return float(-np.log(np.take_along_axis(probabilities, labels.astype(int), axis=1)).mean())
