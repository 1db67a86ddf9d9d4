"""Write the checkpoints that every later release must resume.

Run it when the format grows: `python tests/data/write_checkpoints.py NAME`. Beside them go the
losses of the same runs left to finish. The files already here are never rewritten.
"""

import json
import sys
from pathlib import Path

import jax
import numpy as np
import optax

import dualgp as gp
from dualgp import variational_families as families
from dualgp.objectives import elbo

SAVED_AT, TOTAL = 6, 12
RAW = "raw_natgrads", "raw_lbfgs", "counts"


def run(name, **changes):
    rng = np.random.default_rng(0)
    x = rng.uniform(-3, 3, 60)
    data = gp.Dataset(x, np.sin(2 * x) + 0.3 * rng.normal(size=60))
    lengthscale = gp.parameters.PositiveReal(0.8, prior=gp.priors.LogNormal(0.0, 1.0))
    model = gp.gps.Prior(gp.kernels.RBF(lengthscale)) * gp.likelihoods.Gaussian(0.5)
    dual, moments = families.DualVariationalGaussian, families.VariationalGaussian

    def mean_loss(q, data):
        return -elbo(q, data) / data.n

    def penalised(q, data):
        return -elbo(q, data) + q.model.prior.kernel.variance**2

    if name.startswith("raw"):  # Defaults, on data whose units are far from theirs.
        x, y = 2000 + 50 * np.c_[x, rng.normal(size=60)], 1e4 + 300 * data.y
        kernel = gp.kernels.RBF() + gp.kernels.Periodic(period=150.0, active_dims=[0])
        line = gp.mean_functions.Linear(np.zeros(2))
        model, data = gp.gps.Prior(kernel, line) * gp.likelihoods.Gaussian(), gp.Dataset(x, y)
    if name == "counts":
        model = (
            gp.gps.Prior(gp.kernels.Matern12(), gp.mean_functions.Constant())
            * gp.likelihoods.Poisson()
        )
        data = gp.Dataset(x, rng.poisson(20 * np.exp(np.sin(2 * x))))
    Z = data.X[:6] if name.startswith("raw") else np.linspace(-3, 3, 6)
    fit, family, options = {
        "raw_natgrads": (gp.fit_natgrads, dual, {"batch_size": 10, "validation_data": data}),
        "counts": (gp.fit_natgrads, dual, {}),
        "raw_lbfgs": (gp.fit_lbfgs, moments, {}),
        "natgrads": (gp.fit_natgrads, dual, {"batch_size": 10, "validation_data": data}),
        "ragged": (gp.fit_natgrads, dual, {"batch_size": 25, "key": jax.random.key(1)}),
        "scaled": (gp.fit_natgrads, dual, {"objective": mean_loss, "optim": optax.adam(0.01)}),
        "fit": (gp.fit, moments, {}),
        "penalised": (gp.fit, moments, {"objective": penalised}),
        "lbfgs": (gp.fit_lbfgs, dual, {}),
        "ep": (gp.fit_ep, dual, {}),
    }[name]
    shared = {"train_data": data, "num_iters": TOTAL, "check_every": 3, "verbose": False}
    return fit(model=family(model, Z), **shared | options | changes)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    folder, losses = Path(__file__).with_name(sys.argv[1]), {}
    folder.mkdir()
    for name in ("natgrads", "ragged", "scaled", "fit", "penalised", "lbfgs", "ep", *RAW):
        run(name, num_iters=SAVED_AT, checkpoint=folder / f"{name}.npz")
        losses[name] = run(name)[1].tolist()
    (folder / "losses.json").write_text(json.dumps(losses) + "\n")
