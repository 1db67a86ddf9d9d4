"""What the host does between compiled steps: progress, callbacks, early stopping, checkpoints."""

import contextlib
import dataclasses
import functools
import os
import sys
import warnings
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jax.sharding import Mesh

from dualgp._data.dataset import Dataset
from dualgp._numerics.arrays import Integer, require_count
from dualgp.io.archive import FilePath
from dualgp.natural_gradients.step import StepInfo
from dualgp.prediction.fitted import AbstractFittedModel, predictive_for
from dualgp.training.checkpoints import Checkpoint, Run, began_in_0_1, glimpse, holds_a_run
from dualgp.training.sources.batches import AbstractSource
from dualgp.training.sources.devices import devices_of
from dualgp.training.steps.base import AbstractStep

with warnings.catch_warnings(action="ignore"):  # A notebook without widgets gets text.
    import tqdm.auto


@dataclasses.dataclass
class Progress:
    """What a `callback` receives.

    Attributes:
        iteration: How many iterations are done.
        info: A `StepInfo` of arrays, with one entry for each of those iterations.
        validation_loss: The mean negative log predictive density, if there is validation data.
    """

    iteration: int
    info: StepInfo
    validation_loss: float | None
    _build_model: Callable = dataclasses.field(repr=False)

    @functools.cached_property
    def model(self) -> AbstractFittedModel:
        """The model so far."""
        return self._build_model()


type Callback = Callable[[Progress], object]


@dataclasses.dataclass
class Monitor:
    """The options that every training function shares; `fit_natgrads` documents them."""

    mesh: Mesh | None
    check_every: Integer
    verbose: bool | int
    callback: Callback | None
    validation_data: Dataset | None
    patience: Integer | None
    checkpoint: FilePath | None

    def __post_init__(self) -> None:
        if self.patience is not None and self.validation_data is None:
            raise ValueError("patience counts checks on validation_data, but there is none.")
        self.devices, self._every = (
            devices_of(self.mesh),
            require_count("check_every", self.check_every),
        )
        self._patience = 10 if self.patience is None else require_count("patience", self.patience)
        self.was_asked_to_stop = False
        if self.callback is not None and not callable(self.callback):
            raise TypeError(f"callback must be a function of one argument, not {self.callback!r}.")
        if not isinstance(self.checkpoint, str | os.PathLike | None):
            raise TypeError(f"checkpoint must be the path of a file, not {self.checkpoint!r}.")

    @property
    def is_active(self) -> bool:
        return any(
            part is not None for part in (self.callback, self.validation_data, self.checkpoint)
        )

    @property
    def began_in_0_1(self) -> bool:
        return self.checkpoint is not None and began_in_0_1(self.checkpoint)

    def start(self, step: AbstractStep, source: AbstractSource, run: Run) -> Run:
        """`run`, or the one in the checkpoint if there is one."""
        if self.validation_data is not None:
            step.start().check_data(self.validation_data, "validation_data")
        # This also makes every process wait until the leader has written an earlier checkpoint.
        self.devices.require_agreement(
            glimpse(source.identity),
            "each must pass the same train_data, batch_size and key, and reads its own share.",
        )
        if self.checkpoint is None:
            return run
        self._file = Checkpoint(self.checkpoint, step, source, run.state, self.validation_data)
        if holds_a_run(self.checkpoint):
            run = self._file.read(run, lambda state: self._score(step.model(state)))
        else:
            self.save(run)  # A path that cannot be written fails now, before any work is done.
        self.devices.require_agreement(run.iteration, "all must see the same checkpoint file.")
        return run

    def _score(self, q: AbstractFittedModel) -> float:
        return np.inf if self.validation_data is None else _validation_loss(q, self.validation_data)

    def until_check(self, iteration: int) -> int:
        return self._every - iteration % self._every if self.is_active else sys.maxsize

    def should_stop(self, step: AbstractStep, run: Run) -> bool:
        """Make the check that is due, if one is."""
        is_due = run.iteration > run.checked_at and run.iteration % self._every == 0
        is_asked = self.is_active and is_due and self.check(step, run)
        stops = self.devices.poll(is_asked or run.checks_since_best >= self._patience)
        self.was_asked_to_stop = bool(stops.any())
        return self.was_asked_to_stop

    def check(self, step: AbstractStep, run: Run) -> bool:
        """Score the model, save the run and call the callback. Returns whether that said stop."""
        score, build_model = None, functools.partial(step.model, run.state)
        if self.validation_data is not None:
            score = _validation_loss(build_model(), self.validation_data)
            run.checks_since_best += 1
            if score < run.best_score:
                run.best_state, run.best_score, run.checks_since_best = run.state, score, 0
        run.checked_at = run.iteration
        if run.iteration % self._every == 0:
            self.save(run)
        if self.callback is None:
            return False
        return asks_to_stop(self.callback(Progress(run.iteration, run.info, score, build_model)))

    def save(self, run: Run) -> None:
        if self.checkpoint is not None and self.devices.is_leader:
            self._file.write(run)

    @contextlib.contextmanager
    def progress_bar(self, done: int, total: int | None) -> Iterator[Callable]:
        """Yields a function that reports a stretch of steps."""
        if not (self.verbose and self.devices.is_leader and sys.stderr):
            yield lambda info: None
            return
        counts = {"shortened": 0, "floored": 0}

        def report(info: StepInfo) -> None:
            counts["shortened"] += int(info.shortened.sum())
            counts["floored"] += int(np.count_nonzero(info.num_floored))
            shown = {name: count for name, count in counts.items() if count}
            bar.set_postfix({"loss": f"{info.loss[-1]:.6g}", **shown}, refresh=False)
            bar.update(len(info.loss))

        with tqdm.auto.tqdm(total=total, initial=done, smoothing=0) as bar:
            yield report
            bar.total = bar.n  # Stopping early is not a failure, which a notebook shows in red.


def asks_to_stop(value: object) -> bool:
    """Only True stops: a callback that ends in a plotting or logging call returns other things."""
    if not isinstance(value, bool | np.generic | np.ndarray | jax.Array):
        return False
    return bool(np.result_type(value) == np.bool_ and np.size(value) == 1 and value)


def _validation_loss(q: AbstractFittedModel, data: Dataset) -> float:
    predictive = predictive_for(data, q.likelihood, *q.marginals(data.X))
    log_density = np.asarray(predictive.log_prob(data.y))
    return -float(np.average(log_density, weights=data.weights))
