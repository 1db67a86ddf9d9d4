"""One adapter per library. Each runs in its own environment."""

from collections.abc import Callable
from typing import Any

import numpy as np
from cases import Case

Marginals = tuple[np.ndarray, np.ndarray]
Predictor = Callable[[np.ndarray], Marginals]
Checkpoint = Callable[[Callable[[], dict[str, float]]], None]

CHUNK_ROWS = 5000


def in_chunks(predict: Callable[[np.ndarray], Any]) -> Predictor:
    """Give a peer its test rows a few thousand at a time, so that its products stay in cache."""

    def predict_all(X: np.ndarray) -> Marginals:
        parts = [predict(X[row : row + CHUNK_ROWS]) for row in range(0, len(X), CHUNK_ROWS)]
        mean, variance = (np.concatenate(part) for part in zip(*parts, strict=True))
        return mean, variance

    return predict_all


def kernel_names(case: Case) -> set[str]:
    return set(case.kernel.replace("*", "+").split("+"))
