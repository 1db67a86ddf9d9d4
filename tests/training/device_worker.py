"""Fits on a mesh and on one device, and prints how they differ. Run by test_devices.py.

Usage: device_worker.py FOLDER DEVICES [PORT PROCESS]
"""

import functools
import json
import math
import os
import re
import sys
from pathlib import Path

import jax
import numpy as np
import optax
from jaxlib import _jax

import dualgp as gp
from dualgp._data import row_sums as rows
from dualgp.training import checkpoints
from dualgp.training.sources.batches import all_rows
from dualgp.training.sources.devices import MeshDevices

NUM_ROWS, NUM_INDUCING, BATCH = 1003, 6, 202
FAMILIES = gp.variational_families


def problem(family, likelihood):
    rng = np.random.default_rng(0)
    X = rng.uniform(-3, 3, (NUM_ROWS, 2))
    y = np.sin(X[:, 0]) + 0.3 * rng.normal(size=NUM_ROWS)
    data = gp.Dataset(
        X, y if likelihood.is_gaussian else y > 0, weights=rng.uniform(1, 2, NUM_ROWS)
    )
    q = family(gp.gps.Prior(gp.kernels.RBF()) * likelihood, X[:NUM_INDUCING])
    return {"model": q, "train_data": data, "verbose": False}


def difference(ours, expected):
    pairs = zip(jax.tree.leaves(ours), jax.tree.leaves(expected), strict=True)
    return max(np.abs(np.subtract(a, b)).max() / max(np.abs(b).max(), 1) for a, b in pairs)


def compare(train, mesh, folder, **options):
    """The difference from one device, and each exchange in the loop with its largest array."""
    expected = train(**options)
    found = difference(train(mesh=mesh, **options), expected)
    text = max(folder.glob("*_stretch*after_optimizations.txt")).read_text()
    pattern = r"= (.*?) (all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter)[-(]"
    exchanges = [
        (kind, max(math.prod(json.loads(shape)) for shape in re.findall(r"\[[\d,]*\]", result)))
        for result, kind in re.findall(pattern, text)
    ]
    return {"difference": found, "exchanges": exchanges}


def one_process(mesh, folder):
    rows._CHUNK_ENTRIES = 210 * NUM_INDUCING  # A batch is one chunk, and a device's share is two.
    dual, gaussian = FAMILIES.DualVariationalGaussian, gp.likelihoods.Gaussian()
    probit = problem(dual, gp.likelihoods.Bernoulli())
    whitened = problem(FAMILIES.WhitenedVariationalGaussian, gaussian)
    share = all_rows(probit["train_data"], MeshDevices(mesh)).batches.data.X.addressable_shards
    run = functools.partial(compare, mesh=mesh, folder=folder, num_iters=6)
    return {
        "rows_per_device": [len(shard.data) for shard in share],
        "fit_natgrads": run(gp.fit_natgrads, batch_size=BATCH, **probit),
        # At the prior some gradients are only rounding error, which Adam would scale up.
        "fit": run(gp.fit, optim=optax.sgd(1e-5), **whitened),
        "fit_lbfgs": run(gp.fit_lbfgs, **problem(dual, gaussian)),
        "fit_ep": run(gp.fit_ep, **problem(dual, gaussian)),
    }


def two_processes(mesh, folder):
    setup = problem(FAMILIES.DualVariationalGaussian, gp.likelihoods.Gaussian())
    options = {**setup, "batch_size": BATCH - 1, "check_every": 4}
    expected = gp.fit_natgrads(num_iters=12, **options)
    written, write = [], checkpoints.Checkpoint.write
    checkpoints.Checkpoint.write = lambda *arguments: written.append(write(*arguments))
    options |= {"mesh": mesh, "checkpoint": folder / "run.npz", "verbose": True}
    # Only the second process asks to stop.
    _, stopped = gp.fit_natgrads(callback=lambda _: jax.process_index() == 1, **options)
    resumed = gp.fit_natgrads(num_iters=12, **options)
    try:
        refusal = gp.fit_natgrads(key=jax.random.key(jax.process_index()), **options)
    except ValueError as error:
        refusal = str(error)
    return {
        "difference": difference(resumed, expected),
        "stopped_at": len(stopped),
        "wrote": bool(written),
        "refusal": refusal,
    }


if __name__ == "__main__":
    folder, devices, *cluster = sys.argv[1:]
    os.environ["XLA_FLAGS"] = (
        f"--xla_dump_to={folder} --xla_dump_hlo_as_text --xla_dump_hlo_module_re=_stretch"
    )
    jax.config.update("jax_disable_most_optimizations", True)  # Compiling is all of the time.
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", int(devices))
    if cluster:
        # Gloo would listen on whichever address this machine's name has.
        _jax.make_gloo_tcp_collectives = functools.partial(
            _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
        )
        address = f"127.0.0.1:{cluster[0]}"
        jax.distributed.initialize(
            address,
            num_processes=2,
            process_id=int(cluster[1]),
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
    mesh = jax.make_mesh((jax.device_count(),), ("rows",))
    print(json.dumps((two_processes if cluster else one_process)(mesh, Path(folder))))
