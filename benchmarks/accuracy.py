"""The exact and neighbour models beside GPBoost, LightGBM and scikit-learn: see README.md."""

import argparse
import json
import math
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from cases import class_nlpd, read_rows, split
from harness import interpreter
from report import markdown

CLASSES = "phoneme", "magic"
TABLES = "concrete airfoil kin8nm pumadyn32nm power elevators kin40k protein satellite flights"
NEIGHBOURS = 20  # GPBoost's; it predicts from twice as many.


def table(directory, name):
    """Standardised, but for satellite's degrees, whose columns share a unit."""
    rows = read_rows(directory, name)
    if name == "satellite":
        train, test = (rows[rows[:, 2] == held_out] for held_out in (0, 1))
        level = train[:, 3].mean()
        return train[:, :2], train[:, 3] - level, test[:, :2], test[:, 3] - level
    X, y, X_test, y_test = split(rows).values()
    centre, spread = (0.0, 1.0) if name in CLASSES else (y.mean(), y.std())
    X, X_test = ((part - X.mean(0)) / np.where(X.std(0) > 0, X.std(0), 1) for part in (X, X_test))
    return X, (y[:, 0] - centre) / spread, X_test, (y_test[:, 0] - centre) / spread


def load_dualgp():
    import jax

    import dualgp

    jax.config.update("jax_enable_x64", True)
    return dualgp


def with_dualgp(X, y, name, kernel):
    gp = load_dualgp()
    lengthscale = np.full(X.shape[1], 0.7 * X.shape[1] ** 0.5)
    prior = gp.gps.Prior(getattr(gp.kernels, kernel)(lengthscale), gp.mean_functions.Constant())
    model = prior * (gp.likelihoods.Bernoulli() if name in CLASSES else gp.likelihoods.Gaussian())
    fit = gp.fit_exact if len(X) <= 2000 else gp.fit_neighbours
    q, history = fit(model=model, train_data=gp.Dataset(X, y), verbose=False)

    def predict(X):
        predictive = q.predict_y(X)
        return np.asarray(predictive.mean), np.asarray(predictive.variance)

    return predict, {"loss": float(history[-1]) / len(X), "trials": len(history)}


def with_gpboost(X, y, name, _):
    import gpboost

    kernel = {"cov_function": "exponential"}
    kernel = kernel if name == "satellite" else {"cov_function": "matern_ard", "cov_fct_shape": 1.5}
    model = gpboost.GPModel(
        gp_coords=X,
        gp_approx="vecchia",
        num_neighbors=NEIGHBOURS,
        likelihood="bernoulli_probit" if name in CLASSES else "gaussian",
        **kernel,
    )
    model.fit(y=y)

    def predict(X):
        result = model.predict(gp_coords_pred=X, predict_var=True, predict_response=True)
        return result["mu"], result["var"]

    return predict, {}


def with_lightgbm(X, y, name, _):
    import lightgbm

    order = np.random.default_rng(0).permutation(len(X))
    held, kept = np.split(order, [len(X) // 10])
    objective = "binary" if name in CLASSES else "l2"
    model = lightgbm.train(
        {"objective": objective, "num_leaves": 63, "learning_rate": 0.05, "verbose": -1},
        lightgbm.Dataset(X[kept], y[kept]),
        3000,
        valid_sets=[lightgbm.Dataset(X[held], y[held])],
        callbacks=[lightgbm.early_stopping(50, verbose=False)],
    )
    variance = np.mean((model.predict(X[held]) - y[held]) ** 2)
    return lambda X: (model.predict(X), np.full(len(X), variance)), {}


def with_sklearn(X, y, name, _):
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    start = np.full(X.shape[1], 0.7 * X.shape[1] ** 0.5)
    kernel = kernels.ConstantKernel() * kernels.Matern(start) + kernels.WhiteKernel()
    model = GaussianProcessRegressor(kernel).fit(X, y)

    def predict(X):
        mean, stddev = model.predict(X, return_std=True)
        return mean, stddev**2

    return predict, {}


def timed(function, *arguments):
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


def score_table(library, name, kernel, directory, seconds="0"):
    """A fit that lasts longer than any `seconds` ends the process."""
    X, y, X_test, y_test = table(Path(directory), name)
    signal.alarm(int(seconds))
    (predict, more), fitting = timed(globals()[f"with_{library}"], X, y, name, kernel)
    signal.alarm(0)
    (mean, variance), predicting = timed(predict, X_test)
    result = {"fit s": fitting, "predict s": predicting, **more}
    if name in CLASSES:
        return result | {"NLPD": class_nlpd(np.c_[1 - mean, mean], y_test[:, None])}
    squared = (mean - y_test) ** 2
    return result | {
        "RMSE": squared.mean() ** 0.5,
        "NLPD": np.mean(np.log(2 * np.pi * variance) + squared / variance) / 2,
        "coverage": np.mean(squared < 1.96**2 * variance),
    }


def score_scale(library, num_rows, num_columns):
    rng = np.random.default_rng(0)
    X = rng.uniform(size=(int(num_rows), int(num_columns)))
    y = np.sin(40 * X[:, 0]) * np.cos(30 * X[:, 1]) + 0.2 * rng.normal(size=len(X))
    gp = load_dualgp()
    model = gp.gps.Prior(gp.kernels.Matern32(np.full(X.shape[1], 0.3))) * gp.likelihoods.Gaussian()
    (_, history), seconds = timed(
        lambda: gp.fit_neighbours(model=model, train_data=gp.Dataset(X, y), verbose=False)
    )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return {"fit s": seconds, "trials": len(history), "peak GB": peak}


def score_prediction(library, num_rows, num_columns):
    """Means and variances from equally many neighbours, at given hyperparameters."""
    rng = np.random.default_rng(0)
    X, X_test = (rng.uniform(size=(n, int(num_columns))) for n in (50_000, int(num_rows)))
    y, lengthscale = rng.normal(size=len(X)), np.full(X.shape[1], 0.3)
    if library == "gpboost":
        import gpboost

        kernel = {"cov_function": "matern_ard", "cov_fct_shape": 1.5}
        model = gpboost.GPModel(
            gp_coords=X, gp_approx="vecchia", num_neighbors=NEIGHBOURS, **kernel
        )
        given = {"y": y, "cov_pars": np.r_[1.0, 1.0, lengthscale], "predict_var": True}
        run = lambda: model.predict(gp_coords_pred=X_test, **given)  # noqa: E731
    else:
        gp = load_dualgp()
        model = gp.gps.Prior(gp.kernels.Matern32(lengthscale)) * gp.likelihoods.Gaussian()
        given = {"num_neighbours": NEIGHBOURS // 2, "num_iters": 0}
        q, _ = gp.fit_neighbours(model=model, train_data=gp.Dataset(X, y), **given)
        run = lambda: np.asarray(q.predict_y(X_test).variance)  # noqa: E731
    return {"first s": timed(run)[1], "second s": timed(run)[1]}


def score_evidence(library, num_rows):
    """Milliseconds for the log evidence of an ARD RBF kernel on 8 columns, with its gradient."""
    rng = np.random.default_rng(0)
    X, y, lengthscale = (
        rng.normal(size=(int(num_rows), 8)),
        rng.normal(size=int(num_rows)),
        np.full(8, 2.0),
    )
    if library == "sklearn":
        from sklearn.gaussian_process import GaussianProcessRegressor, kernels

        kernel = kernels.ConstantKernel() * kernels.RBF(lengthscale) + kernels.WhiteKernel()
        model = GaussianProcessRegressor(kernel, optimizer=None).fit(X, y)
        run = lambda: model.log_marginal_likelihood(kernel.theta, eval_gradient=True)  # noqa: E731
    elif library == "gpytorch":
        run = evidence_in_gpytorch(X, y)
    else:
        run = evidence_in_jax(library, X, y, lengthscale)
    return {"ms": 1e3 * min(timed(run)[1] for _ in range(6 if len(X) > 1000 else 30))}


def evidence_in_jax(library, X, y, lengthscale):
    import equinox as eqx
    import jax
    import paramax

    jax.config.update("jax_enable_x64", True)
    if library == "gpjax":
        import gpjax as gp

        prior = gp.gps.Prior(
            kernel=gp.kernels.RBF(lengthscale=jax.numpy.asarray(lengthscale)),
            mean_function=gp.mean_functions.Zero(),
        )
        data, evidence = gp.Dataset(*jax.device_put((X, y[:, None]))), gp.objectives.conjugate_mll
    else:
        gp = load_dualgp()
        prior, data = gp.gps.Prior(gp.kernels.RBF(lengthscale)), gp.Dataset(X, y)
        evidence = gp.objectives.log_marginal_likelihood
    model = prior * gp.likelihoods.Gaussian()
    run = eqx.filter_jit(
        eqx.filter_value_and_grad(lambda m, data: evidence(paramax.unwrap(m), data))
    )
    return lambda: jax.block_until_ready(run(model, data))


def evidence_in_gpytorch(X, y):
    import gpytorch
    import torch

    X, y = torch.tensor(X), torch.tensor(y)
    kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel(ard_num_dims=8)).double()
    kernel.base_kernel.lengthscale = 2.0
    likelihood = gpytorch.likelihoods.GaussianLikelihood().double()

    def run():
        with gpytorch.settings.max_cholesky_size(len(X)):
            latent = gpytorch.distributions.MultivariateNormal(torch.zeros_like(y), kernel(X))
            likelihood(latent).log_prob(y).backward()

    return run


def in_process(task, library, *arguments):
    """One measurement in a new process, so that its time includes compiling."""
    python = interpreter(library if library in ("dualgp", "gpjax", "gpytorch") else "accuracy")
    job = json.dumps([task, library, *map(str, arguments)])
    output = subprocess.run([python, __file__, "--job", job], stdout=subprocess.PIPE)
    if output.returncode == -signal.SIGALRM:
        result = {"unfinished after s": arguments[-1]}
    else:
        output.check_returncode()
        result = json.loads(output.stdout.splitlines()[-1])
    print(job, result, file=sys.stderr)
    return result


def table_rows(options):
    for name in options.cases or [*TABLES.split(), *CLASSES]:
        is_small, limit = name in ("concrete", "airfoil"), 0
        for library in options.libraries:
            kernels = options.kernels if library == "dualgp" else ["-"]
            for kernel in kernels if library != "sklearn" or is_small else []:
                labels = {"table": name, "library": library, "kernel": kernel}
                seconds = 0 if library == "dualgp" else limit
                result = in_process("table", library, name, kernel, options.data, seconds)
                if library == "dualgp":
                    limit = max(limit, math.ceil(options.patience * result["fit s"]))
                yield labels, result


def scale_rows(options):
    for case in options.cases or ["100000x2", "1000000x2", "100000x100"]:
        yield {"rows x columns": case}, in_process("scale", "dualgp", *case.split("x"))


def prediction_rows(options):
    for case in options.cases or ["1000x2", "40000x2", "10000x8"]:
        for library in ("dualgp", "gpboost"):
            labels = {"test rows x columns": case, "library": library}
            yield labels, in_process("prediction", library, *case.split("x"))


def evidence_rows(options):
    for rows in options.cases or ["500", "3000"]:
        for library in ("dualgp", "sklearn", "gpjax", "gpytorch"):
            yield {"rows": rows, "library": library}, in_process("evidence", library, rows)


if __name__ == "__main__":
    if sys.argv[1] == "--job":
        task, *arguments = json.loads(sys.argv[2])
        print(json.dumps(globals()[f"score_{task}"](*arguments)))
        sys.exit()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["table", "scale", "prediction", "evidence"])
    parser.add_argument("--data", type=Path)
    parser.add_argument("--patience", type=float, default=0, help="in multiples of dualgp's time")
    parser.add_argument("--cases", nargs="+")
    parser.add_argument("--kernels", nargs="+", default=["RBF", "Matern32", "Matern12"])
    parser.add_argument(
        "--libraries", nargs="+", default=["dualgp", "gpboost", "lightgbm", "sklearn"]
    )
    options = parser.parse_args()
    rows = list(globals()[f"{options.task}_rows"](options))
    keys = dict.fromkeys(key for _, result in rows for key in result)
    cells = lambda result: {k: f"{result[k]:.4g}" if k in result else "" for k in keys}  # noqa: E731
    print(markdown([labels | cells(result) for labels, result in rows]))
