"""Data parallelism. The number of devices is fixed when JAX starts, so workers do the fits."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import dualgp as gp

pytestmark = pytest.mark.slow

WORKER = Path(__file__).with_name("device_worker.py")
NUM_INDUCING = 6


def run_workers(*commands):
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "env": environment}
    workers = [subprocess.Popen([sys.executable, WORKER, *map(str, c)], **pipes) for c in commands]
    try:
        outputs = [worker.communicate(timeout=400) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert not any(worker.returncode for worker in workers), [err[-3000:] for _, err in outputs]
    return [json.loads(out.splitlines()[-1]) | {"stderr": err} for out, err in outputs]


def test_four_devices_match_one_and_exchange_only_sums(tmp_path):
    (found,) = run_workers([tmp_path, 4])
    assert found["rows_per_device"] == [251] * 4
    for name in ("fit_natgrads", "fit", "fit_lbfgs", "fit_ep"):
        assert found[name]["difference"] < 1e-9, name
        kinds, sizes = zip(*found[name]["exchanges"], strict=True)
        assert set(kinds) == {"all-reduce"}, name
        assert max(sizes) <= NUM_INDUCING**2, name


def test_two_processes_match_one_device(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    leader, other = run_workers([tmp_path, 1, port, 0], [tmp_path, 1, port, 1])
    for found in (leader, other):
        assert found["difference"] < 1e-9
        assert found["stopped_at"] == 4
        assert "the same train_data, batch_size and key" in found["refusal"]
    assert (leader["wrote"], other["wrote"]) == (True, False)
    assert "12/12" in leader["stderr"]
    assert "12/12" not in other["stderr"]


def test_rows_that_are_already_split_stay_where_they_lie():
    worker = [sys.executable, WORKER.with_name("mesh_worker.py")]
    result = subprocess.run(worker, capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stderr[-3000:]


def test_a_mesh_must_be_a_mesh():
    X = np.arange(4.0)
    model = gp.gps.Prior(gp.kernels.RBF()) * gp.likelihoods.Gaussian()
    q = gp.variational_families.DualVariationalGaussian(model, X)
    with pytest.raises(TypeError, match=r"mesh must be a jax\.sharding\.Mesh.*got 4"):
        gp.fit_lbfgs(model=q, train_data=gp.Dataset(X, X), mesh=4)
