"""A checkpoint resumes its own run, from any release, and no other."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from data.write_checkpoints import SAVED_AT, TOTAL, run
from fitting_helpers import arrays, assert_same, model, natgrads

import dualgp as gp
from dualgp.objectives import elbo
from dualgp.training import checkpoints

TESTS = Path(__file__).parents[1]
FORMAT_1 = TESTS / "data" / "checkpoints_1"
LOSSES = json.loads((FORMAT_1 / "losses.json").read_text())


def tempered(weight):
    weight = jnp.asarray(weight)
    return {"objective": lambda q, data: -elbo(q, data) + (weight - 1) * q.prior_kl()}


def deep(activation):
    network = eqx.nn.MLP(1, 1, 2, 1, activation=activation, key=jax.random.key(0))
    return {"model": model(kernel=gp.kernels.Deep(gp.kernels.RBF(), network))}


def fold(number):
    mask = np.arange(10) % 2 == number
    return {"objective": lambda q, data: jnp.where(mask, data.y[:, 0], 0).sum() - elbo(q, data)}


def late_drop(iteration):
    return {"optim": optax.sgd(optax.piecewise_constant_schedule(1e-4, {iteration: 0.1}))}


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (tempered(2.0), tempered(50.0)),
        (deep(jax.nn.tanh), deep(jax.nn.relu)),
        ({"optim": optax.sgd(1e-4)}, {"optim": optax.sign_sgd(1e-4)}),
        (late_drop(10), late_drop(11)),
        (fold(0), fold(1)),
    ],
    ids=["loss", "network", "optimiser", "schedule", "mask"],
)
def test_a_run_that_computes_something_else_is_refused(tmp_path, first, second):
    options = {"checkpoint": tmp_path / "run", "num_iters": 0}
    natgrads(**options, **first)
    natgrads(**options, **first)
    with pytest.raises(ValueError, match="from a run with another"):
        natgrads(**options, **second)


def test_another_spelling_of_the_run_resumes_it(tmp_path):
    natgrads(checkpoint=tmp_path / "run", num_iters=7)
    spelled = {
        "objective": jax.jit(lambda q, data: 0 - elbo(q, data) / data.n_total * 103),
        "optim": gp.training.unit_free(optax.adam(0.02, b2=0.99)),
    }
    seen = []
    watch = {"check_every": 5, "callback": lambda progress: seen.append(progress.iteration)}
    assert_same(natgrads(checkpoint=tmp_path / "run", **spelled, **watch), natgrads(), 1e-9)
    assert seen == [10, 15, 20]


def test_another_process_knows_the_run(tmp_path):
    script = """
import sys, jax
jax.config.update("jax_enable_x64", True)
from fitting_helpers import natgrads
natgrads(checkpoint=sys.argv[1], num_iters=0)
"""
    paths = os.pathsep.join([str(TESTS), *sys.path])
    environment = os.environ | {"PYTHONPATH": paths, "PYTHONHASHSEED": "1"}
    subprocess.run([sys.executable, "-c", script, tmp_path / "run"], env=environment, check=True)
    assert_same(natgrads(checkpoint=tmp_path / "run"), natgrads())


def test_a_file_from_other_software_is_known_by_its_first_steps(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "version", lambda _: "0.0")
        natgrads(checkpoint=tmp_path / "run", num_iters=7)
    for changes in ({"natgrad_lr": 0.2}, {"train_data": gp.Dataset(*arrays(seed=1))}):
        with pytest.raises(ValueError, match="from a run with another"):
            natgrads(checkpoint=tmp_path / "run", **changes)
    assert_same(natgrads(checkpoint=tmp_path / "run"), natgrads())


@pytest.mark.parametrize("name", LOSSES)
def test_a_checkpoint_of_the_first_release_resumes(tmp_path, name):
    path = shutil.copy(FORMAT_1 / f"{name}.npz", tmp_path)
    q, history = run(name, checkpoint=path)
    np.testing.assert_allclose(history[:SAVED_AT], LOSSES[name][:SAVED_AT], rtol=1e-9)
    # Short batches are now filled with real rows, and a loss of one's own moves whitened moments.
    same_until = {"ragged": SAVED_AT, "penalised": SAVED_AT + 1}.get(name, TOTAL)
    np.testing.assert_allclose(history[:same_until], LOSSES[name][:same_until], rtol=1e-6)
    assert len(history) == TOTAL
    assert_same(gp.load(path), q)


def test_a_run_that_began_in_the_first_release_resumes_again(tmp_path):
    path = shutil.copy(FORMAT_1 / "raw_natgrads.npz", tmp_path)
    run("raw_natgrads", checkpoint=path, num_iters=SAVED_AT + 3)
    history = run("raw_natgrads", checkpoint=path)[1]
    np.testing.assert_allclose(history, LOSSES["raw_natgrads"], rtol=1e-6)


def test_the_first_releases_file_of_another_run_is_refused(tmp_path):
    path = shutil.copy(FORMAT_1 / "natgrads.npz", tmp_path)
    others = {"natgrad_lr": 0.2}, {"key": jax.random.key(5)}, {"validation_data": None}
    for changes in (*others, tempered(50.0)):
        with pytest.raises(ValueError, match="from a run with another"):
            run("natgrads", checkpoint=path, **changes)
    with pytest.raises(ValueError, match="holds no model, so resume"):
        gp.load(path)


def test_load_gives_the_model_so_far(tmp_path):
    path, seen = tmp_path / "run", []
    natgrads(checkpoint=path, check_every=8, callback=lambda _: seen.append(gp.load(path)))
    assert_same(seen[0], natgrads(num_iters=8)[0])
    assert_same(gp.load(path), natgrads()[0])


def test_a_model_that_cannot_be_saved_still_resumes(tmp_path):
    for _ in range(2):
        natgrads(checkpoint=tmp_path / "run", num_iters=0, **deep(lambda x: x))
    with pytest.raises(ValueError, match=r"holds no model.*activation"):
        gp.load(tmp_path / "run")


def test_an_empty_file_is_a_fresh_start(tmp_path):
    (tmp_path / "run").touch()
    assert_same(natgrads(checkpoint=tmp_path / "run"), natgrads())


def test_a_failed_write_hands_over_the_model(tmp_path):
    (folder := tmp_path / "gone").mkdir()
    with pytest.raises(OSError) as caught:
        natgrads(checkpoint=folder / "run", check_every=4, callback=lambda _: shutil.rmtree(folder))
    assert_same((caught.value.model, caught.value.history), natgrads(num_iters=8))
