"""What choosing a start adds to a first fit and to a second: see README.md."""

import json
import subprocess
import sys
import time
import warnings

import numpy as np
from report import markdown

CASES = [
    ("fit_lbfgs", "Gaussian", 300, 1, 30),
    ("fit_natgrads", "Bernoulli", 2000, 2, 50),
    ("fit_lbfgs", "Gaussian", 5000, 8, 128),
    ("fit_natgrads", "Poisson", 5000, 20, 64),
    ("fit_neighbours", "Gaussian", 10_000, 3, 0),
]
REPEATS = 3


def measure(is_chosen, function, likelihood, rows, columns, inducing):
    """Seconds for two fits: with every parameter unset, or from the defaults' values as given."""
    import jax

    import dualgp as gp

    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore")
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, columns))
    f = np.sin(2 * X[:, 0]) + 0.5 * X[:, -1]
    noisy = f + 0.3 * rng.normal(size=rows)
    y = {"Gaussian": noisy, "Bernoulli": noisy > 0, "Poisson": rng.poisson(np.exp(f))}[likelihood]
    given = () if is_chosen else (np.full(columns, 0.7 * columns**0.5), 1.0)
    noise = (1.0,) if given and likelihood == "Gaussian" else ()
    model = gp.gps.Prior(gp.kernels.RBF(*given)) * getattr(gp.likelihoods, likelihood)(*noise)
    if inducing:
        Z = gp.inducing.kmeans(X, inducing)
        model = gp.variational_families.DualVariationalGaussian(model, Z)
    options, seconds = {"train_data": gp.Dataset(X, y), "keep_given": True, "verbose": False}, []
    for _ in range(2):
        began = time.perf_counter()
        getattr(gp, function)(model=model, **options)
        seconds.append(time.perf_counter() - began)
    return seconds


def in_process(*job):
    done = subprocess.run([sys.executable, __file__, json.dumps(job)], stdout=subprocess.PIPE)
    done.check_returncode()
    return json.loads(done.stdout)


if __name__ == "__main__":
    if sys.argv[1:]:
        sys.exit(print(json.dumps(measure(*json.loads(sys.argv[1])))))
    table = []
    for case in CASES:
        runs = [[in_process(flag, *case) for flag in (False, True)] for _ in range(REPEATS)]
        (first, second), (first_chosen, second_chosen) = np.min(runs, axis=0)
        row = dict(zip(("function", "likelihood", "N", "D", "M"), map(str, case), strict=True))
        row |= {"first, given": f"{first:.2f}", "chosen": f"{first_chosen:.2f}"}
        row |= {"adds": f"{first_chosen / first - 1:.0%}"}
        table.append(row | {"second, given": f"{second:.2f}", "chosen ": f"{second_chosen:.2f}"})
    print(markdown(table))
