"""Correlated outputs and coefficients, beside GPyTorch and GPBoost: see README.md."""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from accuracy import load_dualgp, timed
from harness import interpreter
from report import markdown

COVARIATES = "housing_median_age total_rooms population households median_income longitude latitude"
NUM_OUTPUTS, NUM_ROWS, NUM_TEST = 5, 20_000, 2000


def jura(library, directory):
    """Cadmium is hidden in the last 100 rows, where nickel and zinc are known."""
    import pandas as pd

    from dualgp.estimators import GPRegressor

    frame = pd.read_csv(Path(directory) / "jura.csv.gz")
    X, y = frame.iloc[:, :2], frame.iloc[:, 2:]
    name = next(column for column in y if column.lower() == "cd")
    seen, result = y.assign(**{name: y[name][:-100]}), {}
    for scale, forward, back in ("raw", np.positive, np.positive), ("log", np.log, np.exp):
        model, seconds = timed(GPRegressor().fit, X, forward(seen))
        together = model.predict(X[-100:])[:, list(y).index(name)]
        alone = GPRegressor().fit(X[:-100], forward(y[name][:-100])).predict(X[-100:])
        for label, guess in ("together", together), ("alone", alone):
            result[f"MAE, {scale}, {label}"] = np.abs(back(guess) - y[name][-100:]).mean()
        result[f"fit s, {scale}"] = seconds
    return result


def simulated(seed):
    """Three random functions of three columns are mixed into the outputs. A fifth is missing."""
    rng = np.random.default_rng(int(seed))
    X = rng.uniform(-1, 1, (NUM_ROWS + NUM_TEST, 3))
    waves = (rng.normal(size=(3, 200)) / lengthscale for lengthscale in (1.0, 0.6, 0.35))
    shared = np.column_stack([np.cos(X @ w + rng.uniform(0, 7, 200)).sum(1) / 10 for w in waves])
    y = shared @ rng.normal(size=(3, NUM_OUTPUTS))
    y = y / y.std(0) + np.linspace(0.1, 0.5, NUM_OUTPUTS) * rng.normal(size=y.shape)
    y[:NUM_ROWS][rng.random((NUM_ROWS, NUM_OUTPUTS)) < 0.2] = np.nan
    return X[:NUM_ROWS], y[:NUM_ROWS], X[NUM_ROWS:], y[NUM_ROWS:]


def outputs(library, seed, target="inf", seconds="0"):
    X, y, X_test, y_test = simulated(seed)
    if library == "gpytorch":
        return outputs_in_gpytorch(X, y, X_test, y_test, float(target), float(seconds))
    from dualgp.estimators import GPRegressor

    model, fitting = timed(GPRegressor(random_state=0).fit, X, y)
    return {"fit s": fitting, "NLPD": -model.log_density(X_test, y_test).mean()}


def outputs_in_gpytorch(X, y, X_test, y_test, target, seconds):
    """The linear model of coregionalisation, with natural gradients. Scoring is not timed."""
    import gpytorch
    import torch
    from gpytorch import variational

    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    X, y, X_test, y_test = map(torch.tensor, (X, y, X_test, y_test))
    shape, size = torch.Size([3]), 128

    class Model(gpytorch.models.ApproximateGP):
        def __init__(self):
            q = variational.NaturalVariationalDistribution(size, batch_shape=shape)
            each = variational.VariationalStrategy(self, X[: 3 * size].reshape(3, size, -1), q)
            super().__init__(variational.LMCVariationalStrategy(each, NUM_OUTPUTS, 3))
            self.mean = gpytorch.means.ConstantMean(batch_shape=shape)
            self.kernel = gpytorch.kernels.RBFKernel(ard_num_dims=3, batch_shape=shape)

        def forward(self, X):
            return gpytorch.distributions.MultivariateNormal(self.mean(X), self.kernel(X))

    def moments(X):
        latent = model(X)
        return latent.mean, latent.variance

    model, log_noise = Model(), torch.full([NUM_OUTPUTS], -1.0, requires_grad=True)
    natural = gpytorch.optim.NGD(model.variational_parameters(), num_data=len(X), lr=0.1)
    adam = torch.optim.Adam([*model.hyperparameters(), log_noise], lr=0.03)
    spent, best, steps = 0.0, np.inf, 0
    while best > target and spent < seconds:
        start = time.perf_counter()
        model.train()
        for rows in torch.randint(len(X), (25, 512)):
            (mean, variance), is_seen = moments(X[rows]), ~y[rows].isnan()
            misfit = ((y[rows].nan_to_num() - mean) ** 2 + variance) / log_noise.exp() + log_noise
            kl = model.variational_strategy.kl_divergence().sum() / len(X)
            for optimiser in natural, adam:
                optimiser.zero_grad()
            ((misfit * is_seen).sum(1).mean() / 2 + kl).backward()
            for optimiser in natural, adam:
                optimiser.step()
        spent, steps = spent + time.perf_counter() - start, steps + 25
        model.eval()
        with torch.no_grad():
            mean, variance = moments(X_test)
            normal = torch.distributions.Normal(mean, (variance + log_noise.exp()).sqrt())
            best = min(best, -normal.log_prob(y_test).mean().item())
    return {"fit s": spent, "NLPD": best, "steps": steps}


def housing(library, directory):
    """Log price: a line in every column, and an exponential kernel on the last two, in degrees."""
    import pandas as pd

    frame = pd.read_csv(Path(directory) / "housing.csv.gz")
    X, y = frame[COVARIATES.split()].to_numpy(), np.log(frame["median_house_value"].to_numpy())
    X = (X - X.mean(0)) / np.append(X.std(0)[:-2], [1.0, 1.0])
    train, test = np.split(np.random.default_rng(0).permutation(len(y)), [int(0.9 * len(y))])
    (weights, errors, predict), seconds = timed(
        globals()[f"housing_in_{library}"], X[train], y[train]
    )
    rmse = np.sqrt(np.mean((predict(X[test]) - y[test]) ** 2))
    result = {"fit s": seconds, "RMSE": rmse}
    for name, weight, error in zip(COVARIATES.split(), weights, errors, strict=True):
        result |= {name: weight, f"{name}, error": error}
    return result


def housing_in_dualgp(X, y):
    gp = load_dualgp()
    prior = gp.gps.Prior(gp.kernels.Matern12(0.1, active_dims=[-2, -1]), gp.mean_functions.Linear())
    model, data = prior * gp.likelihoods.Gaussian(), gp.Dataset(X, y)
    q, _ = gp.fit_neighbours(model=model, train_data=data, verbose=False)
    found = gp.coefficients(q, data)
    return found.weights, found.stddev, lambda X: np.asarray(q.marginals(X)[0])


def housing_in_gpboost(X, y):
    import gpboost

    model = gpboost.GPModel(
        gp_coords=X[:, -2:], cov_function="exponential", gp_approx="vecchia", num_neighbors=20
    )
    model.fit(y=y, X=np.c_[X, np.ones(len(X))])

    def predict(X):
        return model.predict(X_pred=np.c_[X, np.ones(len(X))], gp_coords_pred=X[:, -2:])["mu"]

    return *np.asarray(model.get_coef(std_err=True))[:, :-1], predict


def in_process(task, library, *arguments):
    python = interpreter("accuracy" if library == "gpboost" else library)
    job = json.dumps([task, library, *map(str, arguments)])
    output = subprocess.run([python, __file__, "--job", job], stdout=subprocess.PIPE, check=True)
    return json.loads(output.stdout.splitlines()[-1])


def results(options):
    if options.task == "outputs":
        ours = in_process("outputs", "dualgp", options.seed)
        limits = ours["NLPD"] + 0.005, options.patience * ours["fit s"]
        return {
            "dualgp": ours,
            "gpytorch": in_process("outputs", "gpytorch", options.seed, *limits),
        }
    libraries = ["dualgp", "gpboost"] if options.task == "housing" else ["dualgp"]
    return {library: in_process(options.task, library, options.data) for library in libraries}


if __name__ == "__main__":
    if sys.argv[1] == "--job":
        task, *arguments = json.loads(sys.argv[2])
        print(json.dumps(globals()[task](*arguments)))
        sys.exit()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["jura", "outputs", "housing"])
    parser.add_argument("--data", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--patience", type=float, default=3, help="in multiples of dualgp's time")
    found = results(parser.parse_args())
    keys = dict.fromkeys(key for own in found.values() for key in own)
    cells = lambda key: {name: f"{own.get(key, np.nan):.4g}" for name, own in found.items()}  # noqa: E731
    print(markdown([{"": key} | cells(key) for key in keys]))
