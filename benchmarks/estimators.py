"""The default estimators on raw frames, beside gradient boosting: see README.md."""

import argparse
import json
import os
import subprocess
import sys
import time
import warnings
from pathlib import Path

import frames
import numpy as np
from report import markdown
from scipy import stats

IN_OWN_UNITS = "satellite", "births", "housing", *frames.FROM_R


def with_dualgp(X, y, is_classes):
    from dualgp.estimators import GPClassifier, GPRegressor

    model = (GPClassifier if is_classes else GPRegressor)(random_state=0)
    start = time.perf_counter()
    model.fit(X, y)
    facts = {"s": time.perf_counter() - start, "trials": model.n_iter_}
    if hasattr(model, "method_"):
        facts |= {"method": model.method_, "error bars": model.error_bars_.kind}
    if is_classes:
        return model.predict_proba, facts
    return lambda X, y: (
        model.predict(X),
        model.log_density(X, y),
        model.predict_interval(X),
    ), facts


def with_lightgbm(X, y, is_classes):
    """63 leaves at a rate of 0.05, stopped on a tenth of the rows, whose errors set its spread."""
    import lightgbm

    kind = lightgbm.LGBMClassifier if is_classes else lightgbm.LGBMRegressor
    model = kind(num_leaves=63, learning_rate=0.05, n_estimators=3000, verbose=-1)
    held, kept = np.split(np.random.default_rng(0).permutation(len(X)), [len(X) // 10])
    start, stop = time.perf_counter(), lightgbm.early_stopping(50, verbose=False)
    model.fit(X.iloc[kept], y[kept], eval_set=[(X.iloc[held], y[held])], callbacks=[stop])
    return _boosted(model, is_classes, X.iloc[held], y[held]), {"s": time.perf_counter() - start}


def with_histogram(X, y, is_classes):
    """scikit-learn's, with its defaults. Its spread is that of its training errors."""
    from sklearn import ensemble

    name = "HistGradientBoosting" + ("Classifier" if is_classes else "Regressor")
    start = time.perf_counter()
    model = getattr(ensemble, name)(random_state=0).fit(X, y)
    return _boosted(model, is_classes, X, y), {"s": time.perf_counter() - start}


def _boosted(model, is_classes, X_held, y_held):
    if is_classes:
        return model.predict_proba
    stddev = np.sqrt(np.mean((model.predict(X_held) - y_held) ** 2))

    def predict(X, y):
        normal = stats.norm(model.predict(X), stddev)
        return normal.mean(), normal.logpdf(y), normal.interval(0.95)

    return predict


def score(library, name, directory):
    warnings.simplefilter("ignore")
    X, y, is_test = frames.load(name, Path(directory))
    if library != "dualgp":  # The trees take categories and numbers.
        X = X.astype({c: "category" for c in X.select_dtypes(["object", "str"])})
        X = X.astype({c: "int64" for c in X.select_dtypes("datetime")})
    if is_classes := name in frames.CLASSES:
        y = np.unique(y, return_inverse=True)[1]
    predict, facts = globals()[f"with_{library}"](X[~is_test], y[~is_test], is_classes)
    facts = {"rows": int(np.sum(~is_test)), "columns": X.shape[1]} | facts
    unit = 1.0 if is_classes or name in IN_OWN_UNITS else y[~is_test].std()
    X, y = X[is_test], y[is_test]
    if is_classes:
        return facts | {"NLPD": -np.mean(np.log(predict(X)[np.arange(len(y)), y]))}
    mean, log_density, (lower, upper) = predict(X, y)
    return facts | {
        "RMSE": np.sqrt(np.mean((mean - y) ** 2)) / unit,
        "NLPD": -np.mean(log_density) - np.log(unit),
        "coverage": np.mean((lower <= y) & (y <= upper)),
    }


def measured(library, name, options):
    """In a new process, so that the time includes compiling."""
    source = {"PYTHONPATH": str(options.source)} if options.source else {}
    command = [sys.executable, __file__, "--job", library, name, str(options.data)]
    output = subprocess.run(command, stdout=subprocess.PIPE, env=os.environ | source)
    result = json.loads(output.stdout.splitlines()[-1]) if output.returncode == 0 else {}
    cells = {k: f"{v:.4g}" if isinstance(v, float) else str(v) for k, v in result.items()}
    print(name, library, cells or "failed", file=sys.stderr, flush=True)
    return {"table": name, "library": library} | cells


if __name__ == "__main__":
    if sys.argv[1] == "--job":
        print(json.dumps(score(*sys.argv[2:])))
        sys.exit()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", help="names, or tuned, others or held-out")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--libraries", nargs="+", default=["dualgp", "lightgbm"])
    parser.add_argument("--source", type=Path, help="the src folder of another release")
    options = parser.parse_args()
    groups = {"tuned": frames.TUNED, "others": frames.OTHERS, "held-out": frames.HELD_OUT}
    names = [name for given in options.tables for name in groups.get(given, [given])]
    rows = [measured(library, name, options) for name in names for library in options.libraries]
    keys = dict.fromkeys(key for row in rows for key in row)
    print(markdown([{key: row.get(key, "") for key in keys} for row in rows]))
