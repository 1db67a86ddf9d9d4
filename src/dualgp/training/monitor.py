"""What the host does between stretches of compiled steps: callbacks, early stopping, checkpoints."""

import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from dualgp.arrays import require_count
from dualgp.dataset import Dataset
from dualgp.natural_gradients import StepInfo
from dualgp.training import checkpoints
from dualgp.training.steps import AbstractStep
from dualgp.variational_families import AbstractVariationalFamily


@dataclasses.dataclass
class Run:
    """Everything that a checkpoint must hold for training to carry on exactly."""

    state: Any
    infos: list[StepInfo]
    best_state: Any
    best_score: float = np.inf
    checks_since_best: int = 0

    @property
    def iteration(self) -> int:
        return int(self.state.iteration)

    @property
    def info(self) -> StepInfo:
        self.infos = [jax.tree.map(lambda *parts: np.concatenate(parts), *self.infos)]
        return self.infos[0]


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
    def model(self) -> AbstractVariationalFamily:
        """The model so far."""
        return self._build_model()


@dataclasses.dataclass(kw_only=True)
class Monitor:
    """The options that every training function shares; `fit_natgrads` documents them."""

    check_every: Any
    verbose: Any = True
    callback: Any = None
    validation_data: Any = None
    patience: Any = 10
    checkpoint: Any = None

    def __post_init__(self) -> None:
        require_count("check_every", self.check_every)
        require_count("patience", self.patience)
        if self.callback is not None and not callable(self.callback):
            raise TypeError(f"callback must be a function of one argument, not {self.callback!r}.")

    @property
    def is_active(self) -> bool:
        return any(
            part is not None for part in (self.callback, self.validation_data, self.checkpoint)
        )

    def start(self, step: AbstractStep, batches: Any, run: Run) -> Run:
        """`run`, or the one in the checkpoint if there is one."""
        if self.validation_data is not None:
            step.model(run.state).check_data(self.validation_data, "validation_data")
        if self.checkpoint is None:
            return run
        self._identity = checkpoints.identify((step, batches, self.validation_data))
        if os.path.exists(self.checkpoint):
            return Run(**checkpoints.read(self.checkpoint, self._identity, vars(run)))
        self.save(step, run)  # A path that cannot be written fails now, before any work is done.
        return run

    def check(self, step: AbstractStep, run: Run) -> bool:
        """Score the model and call the callback. Returns whether to stop."""
        score = None
        if self.validation_data is not None:
            score = _validation_loss(step.model(run.state), self.validation_data)
            run.checks_since_best += 1
            if score < run.best_score:
                run.best_state, run.best_score, run.checks_since_best = run.state, score, 0
        if run.iteration % self.check_every == 0:
            self.save(step, run)
        build_model = functools.partial(step.model, run.state)
        asked = self.callback and self.callback(
            Progress(run.iteration, run.info, score, build_model)
        )
        # Only True stops: a callback that ends in a plotting or logging call returns other things.
        return (
            isinstance(asked, bool | np.bool_ | jax.Array) and _is_true(asked)
        ) or self.is_spent(run)

    def is_spent(self, run: Run) -> bool:
        return run.checks_since_best >= self.patience

    def save(self, step: AbstractStep, run: Run) -> None:
        if self.checkpoint is not None:
            checkpoints.write(self.checkpoint, self._identity, {**vars(run), "infos": [run.info]})


def _is_true(value: Any) -> bool:
    return np.asarray(value).dtype == bool and np.size(value) == 1 and bool(value)


def _validation_loss(q: AbstractVariationalFamily, data: Dataset) -> float:
    log_density = np.asarray(q.predict_y(data.X, offset=data.offset).log_prob(data.y))
    return -float(np.average(log_density, weights=data.weights))
