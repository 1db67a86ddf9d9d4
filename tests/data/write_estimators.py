"""Write fitted estimators that every later release must open, with what they predict.

Run it with a new name when the format grows: `python tests/data/write_estimators.py NAME`.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

import dualgp as gp
from dualgp.estimators import GPClassifier, GPRegressor

STEPS = np.arange(120.0)
FRAME = pd.DataFrame({"size": np.exp(2 * np.sin(STEPS) ** 3), "kind": ["a", "b", None] * 40})
FRAME["day"] = pd.date_range("2024-01-01", periods=120, tz="Europe/Paris")


def predictions(regressor, outputs, classifier):
    rows = FRAME[::20].assign(kind=["a", "b", None, "new", "a", "b"])
    intervals = *regressor.predict_interval(rows), *outputs.predict_interval(rows)
    return np.column_stack([*intervals, classifier.predict_proba(rows)])


if __name__ == "__main__":
    y = np.sin(STEPS) + (FRAME["kind"] == "a") + np.where(STEPS < 60, 0.02, 1) * np.cos(STEPS**2)
    both = pd.DataFrame({"y": y, "other": (3 * y + np.sin(STEPS**2)).mask(STEPS % 3 > 0)})
    regressors = (GPRegressor().fit(FRAME, own) for own in (y, both))
    models = *regressors, GPClassifier(8, method="inducing").fit(FRAME, y > 0.5)
    path = Path(__file__).with_name("estimators") / f"{sys.argv[1]}.dualgp"
    path.open("x").close()
    gp.save(path, {"models": models, "predictions": predictions(*models)})
    print(models[0].error_bars_)
