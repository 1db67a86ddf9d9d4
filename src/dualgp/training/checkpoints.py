"""A training run on disk, with the model so far and what it takes to tell the run from another.

A run is identified by what it computes: the traced step, its numbers and its data. Traces change
with the software, so a file from other software is checked by taking its first steps again.
"""

import dataclasses
import hashlib
import os
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import jax
import numpy as np
from jaxtyping import PyTree

from dualgp._data.dataset import Dataset
from dualgp._data.tables import blocks
from dualgp._numerics.arrays import without_key_type
from dualgp._numerics.programs import Program
from dualgp.io.archive import CHECKPOINT, FilePath, blaming, read_archive, write_archive
from dualgp.io.models import encode
from dualgp.natural_gradients.step import StepInfo
from dualgp.training.migration import runs as migration
from dualgp.training.sources.batches import AbstractSource
from dualgp.training.steps.base import AbstractStep

_GLIMPSE = 64


@dataclasses.dataclass
class Run:
    """Everything that a checkpoint must hold for training to carry on exactly."""

    state: PyTree
    infos: list[StepInfo]
    best_state: PyTree
    best_score: float = np.inf
    checks_since_best: int = 0
    checked_at: int = 0

    @property
    def iteration(self) -> int:
        return int(self.state.iteration)

    @property
    def info(self) -> StepInfo:
        self.infos = [jax.tree.map(lambda *parts: np.concatenate(parts), *self.infos)]
        return jax.tree.map(lambda part: part[: self.iteration].copy(), self.infos[0])

    @property
    def result(self) -> PyTree:
        """The state whose model training would return now."""
        return self.best_state if np.isfinite(self.best_score) else self.state


class Checkpoint:
    """The file at `path`, for the run of `step` on `source` that begins with `state`."""

    def __init__(
        self,
        path: FilePath,
        step: AbstractStep,
        source: AbstractSource,
        state: PyTree,
        validation_data: Dataset | None,
    ):
        self.path, self.step, self.source = path, step, source
        self.began_in_0_1 = False
        plain = step.fixed(step.loss.in_numbers(source.example))
        batch = jax.eval_shape(Dataset.unpadded, source.example)
        advance = Program(type(step).advance, plain, state, batch)
        code = b"".join(map(Path.read_bytes, sorted(Path(__file__).parents[1].rglob("*.py"))))
        self.identity = {
            "software": [
                hashlib.sha256(code).hexdigest(),
                *map(version, ("jax", "equinox", "optax")),
            ],
            "data": _digest((source.identity, validation_data)),
            "operations": advance.code.digest,
        }
        self.numbers = _fingerprint((advance, plain))

    def write(self, run: Run) -> None:
        model: dict | str
        try:
            model, arrays = encode(self.step.model(run.result))
        except (TypeError, ValueError) as error:  # The run can be resumed all the same.
            model, arrays = str(error), {}
        leaves = jax.tree.leaves({**vars(run), "infos": [run.info]})
        arrays |= {f"run.{i}": np.asarray(without_key_type(leaf)) for i, leaf in enumerate(leaves)}
        header = {**self.identity, "model": model, "began_in_0_1": self.began_in_0_1}
        write_archive(self.path, *CHECKPOINT, header, {**arrays, "numbers": self.numbers})

    def read(self, like: Run, score: Callable) -> Run:
        """`score(state)` is the validation loss, or infinite if there is no validation data."""
        header, arrays = read_archive(self.path, *CHECKPOINT)
        with blaming(self.path, CHECKPOINT[0]):
            run = self._ours(header, arrays, vars(like), score)
        if run is None:
            raise ValueError(
                f"The checkpoint {self.path} is from a run with another starting model, data, key "
                "or settings. To resume, repeat the original call, with the original untrained "
                "model; num_iters, the total, may grow. To start afresh, give another path."
            )
        return Run(**run)

    def _ours(self, header: dict, arrays: dict, like: dict, score: Callable) -> dict | None:
        self.began_in_0_1 = _began_in_0_1(header)
        if header["version"] == 1:
            run = _restore(arrays, "", migration.as_in_format_1(like))
            return run and migration.from_format_1(run, self.step, self.source, score)
        run = _restore(arrays, "run.", like)
        if run is None or header["data"] != self.identity["data"]:
            return None
        if header["software"] != self.identity["software"]:
            is_same = migration.replay(self.step, self.source, run["infos"][0].loss).all()
            return run if is_same else None
        ours, theirs = self.numbers, arrays["numbers"]
        if header["operations"] != self.identity["operations"] or ours.shape != theirs.shape:
            return None
        # Another processor rounds the numbers that were derived from the user's in another way.
        return run if np.all(np.abs(ours - theirs) <= 1e-9 * ours[:, :1]) else None


def holds_a_run(path: FilePath) -> bool:
    """An empty file is one that was only reserved, as `tempfile` does."""
    return os.path.isfile(path) and os.path.getsize(path) > 0


def began_in_0_1(path: FilePath) -> bool:
    """Whether there is a run at `path` that must go on from the start that release 0.1 gave it."""
    return holds_a_run(path) and _began_in_0_1(read_archive(path, *CHECKPOINT)[0])


def _began_in_0_1(header: dict) -> bool:
    return bool(header.get("began_in_0_1", header["version"] == 1))


def _digest(tree: PyTree) -> str:
    """Of the values in `tree`, wherever and in whichever float type they are held."""
    digest = hashlib.sha256()
    for leaf in map(np.asarray, jax.tree.leaves(tree)):
        digest.update(repr(leaf.shape).encode())
        for block in blocks(leaf):
            digest.update(np.ascontiguousarray(block, float if leaf.ndim else None).data)
    return digest.hexdigest()


def _fingerprint(tree: PyTree) -> np.ndarray:
    """For each array, its size and a sum that any change to an entry would change."""
    arrays = [np.ravel(without_key_type(leaf)) for leaf in jax.tree.leaves(tree)]
    arrays = [
        np.nan_to_num((a * 1.0).clip(-1e200, 1e200)) for a in arrays if a.dtype.kind in "biuf"
    ]
    return np.array([[np.abs(a).sum(), a @ np.cos(np.arange(a.size))] for a in arrays])


def glimpse(tree: PyTree) -> np.ndarray:
    """A number that is quick to compute, and differs if the ends of the arrays in `tree` do."""
    entries = [np.asarray(leaf) for leaf in jax.tree.leaves(tree)]
    ends = [(a.shape, a.flat[:_GLIMPSE], a.flat[-_GLIMPSE:]) for a in entries]
    return np.asarray(int(_digest(ends)[:12], 16))


def _restore(arrays: dict, prefix: str, like: dict) -> dict | None:
    """The tree `like` with the saved values, or `None` if they do not fit it."""
    leaves, structure = jax.tree.flatten(like)
    saved = [array for name, array in arrays.items() if name.startswith(prefix)]
    if len(saved) != len(leaves):
        return None
    for index, (array, leaf) in enumerate(zip(saved, leaves, strict=True)):
        if not isinstance(leaf, jax.Array):
            saved[index] = array if isinstance(leaf, np.ndarray) else array.item()
        elif array.shape != without_key_type(leaf).shape:
            return None
        elif without_key_type(leaf) is not leaf:
            saved[index] = jax.random.wrap_key_data(array, impl=jax.random.key_impl(leaf))
        else:
            saved[index] = jax.device_put(array.astype(leaf.dtype))
    return jax.tree.unflatten(structure, saved)
