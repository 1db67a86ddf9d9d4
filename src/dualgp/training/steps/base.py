"""What every step is: `step(state, batch) -> (state, info)`, where a state is only arrays."""

import abc
from typing import ClassVar, cast

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from dualgp._data.dataset import Dataset
from dualgp._numerics.arrays import is_tracing
from dualgp._numerics.blas import with_one_blas_thread
from dualgp._numerics.frames import require_names
from dualgp._numerics.jit import compiled
from dualgp._numerics.modules import Module
from dualgp.natural_gradients.step import StepInfo
from dualgp.objectives.losses import Loss, Objective, read_loss
from dualgp.prediction.fitted import AbstractFittedModel
from dualgp.variational_families.base import AbstractVariationalFamily


class AbstractState(eqx.Module):
    """A step's arrays. `iteration` counts the steps taken."""

    iteration: Array


class Reader:
    """Reads an objective again for each new shape of batch, since it may use `data.n`."""

    def __init__(self, objective: Objective, example: Dataset):
        self.objective, self.first = objective, _shape_of(example)
        self.losses: dict[tuple, Loss] = {}

    def read(self, q: PyTree, batch: Dataset) -> Loss:
        loss = self.losses.get(_shape_of(batch)) or read_loss(self.objective, q, batch)
        return loss if is_tracing() else self.losses.setdefault(_shape_of(batch), loss)


def _shape_of(batch: Dataset) -> tuple:
    arrays = batch.X, batch.y, batch.weights, batch.offset
    return batch.is_batch, *(None if array is None else array.shape for array in arrays)


class AbstractStep[State: AbstractState](Module):
    """A training step, for your own loop. It is pure, and its state holds only arrays."""

    loss: Loss
    reader: Reader | None = eqx.field(static=True)

    #: Whether the loss never rises, and the step finds out for itself when to stop.
    only_descends: ClassVar[bool] = False

    def init(self) -> State:
        """The state before the first step."""
        return _init(self.fixed())

    def __call__(self, state: State, batch: Dataset) -> tuple[State, StepInfo]:
        """Take one step, and return the new state with what the step did.

        Args:
            state: From `init`, or from the last step.
            batch: The rows to step on. Give a mini-batch its `n_total`.
        """
        require_names("batch.X", batch.input_names, self.start().input_names)
        if batch.noise_stddev is not None:
            self.start().check_data(batch, "batch")
        step = self
        if self.reader is not None:
            is_new = _shape_of(batch) != self.reader.first
            step = self.fixed(self.reader.read(self.start(), batch) if is_new else None)
        return with_one_blas_thread(_advance, self.factor_size(), step, state, batch)

    def model(self, state: State) -> AbstractFittedModel:
        """The model so far.

        Args:
            state: From `init`, or from any step.
        """
        return _model(self.fixed(), state)

    def fixed(self, loss: Loss | None = None) -> "AbstractStep":
        """This step with one `loss` for one shape of batch, so that alike steps compile once."""
        return self._replace(loss=loss or self.loss, reader=None)

    def is_done(self, state: State) -> Array | bool:
        """Whether further steps from `state` would gain nothing."""
        return False

    def has_converged(self, state: State) -> bool:
        """Whether a step that `only_descends` has stopped at `state`. It compiles nothing."""
        return False

    def renewed(self, state: State) -> State | None:
        """Called on the host once `state` is done: one to go on from, if there is more to gain."""

    def factor_size(self) -> int:
        """The size of the matrices that a step factorises."""
        return cast(AbstractVariationalFamily, self.start()).num_inducing

    def warn_if_unfinished(self, state: State) -> None:
        """Called on the last state of a run that was not interrupted."""

    @abc.abstractmethod
    def start(self) -> AbstractFittedModel:
        """The model before training."""

    @abc.abstractmethod
    def learned(self, state: State) -> PyTree:
        """The arrays in `state` that must be finite for the model to be."""

    @abc.abstractmethod
    def initial_state(self) -> State:
        """`init`, before it is compiled."""

    @abc.abstractmethod
    def advance(self, state: State, batch: Dataset) -> tuple[State, StepInfo]:
        """One step from `state` on `batch`, before it is compiled."""

    @abc.abstractmethod
    def model_of(self, state: State) -> AbstractVariationalFamily:
        """The model at `state`, before it is compiled."""


@compiled
def _init(step: AbstractStep) -> AbstractState:
    # A weakly typed leaf would make the second call of the loop compile again.
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), step.initial_state())


_advance = compiled(lambda step, state, batch: step.advance(state, batch))
_model = compiled(lambda step, state: step.model_of(state))


def plain_info(loss: Array, scale: Array) -> StepInfo:
    """The info of a step that has no rate, guard or floor to report."""
    return StepInfo(loss, jnp.zeros(()), jnp.array(False), jnp.zeros((), int), 1 / scale)
