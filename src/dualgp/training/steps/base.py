"""What every step is: `step(state, batch) -> (state, info)`, where a state is only arrays."""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from dualgp._data.dataset import Dataset
from dualgp._numerics.blas import with_one_blas_thread
from dualgp._numerics.jit import compiled
from dualgp.natural_gradients.step import StepInfo
from dualgp.variational_families.base import AbstractVariationalFamily


class AbstractStep(eqx.Module):
    """What the loop runs. Every state has an `iteration`, which counts the steps taken."""

    def init(self) -> Any:
        """The state before the first step."""
        return _init(self)

    def __call__(self, state: Any, batch: Dataset) -> tuple[Any, StepInfo]:
        """One step on a `Dataset`. Give a mini-batch its `n_total`."""
        return with_one_blas_thread(_advance, self.start().num_inducing, self, state, batch)

    def model(self, state: Any) -> AbstractVariationalFamily:
        """The model that `state` stands for."""
        return _model(self, state)

    def is_done(self, state: Any) -> Any:
        return False

    def warn_if_unfinished(self, state: Any) -> None:
        """Called on the last state of a run that was not interrupted."""

    @abc.abstractmethod
    def start(self) -> AbstractVariationalFamily:
        """The model before training."""

    @abc.abstractmethod
    def learned(self, state: Any) -> Any:
        """The arrays in `state` that must be finite for the model to be."""

    @abc.abstractmethod
    def initial_state(self) -> Any: ...

    @abc.abstractmethod
    def advance(self, state: Any, batch: Dataset) -> tuple[Any, StepInfo]: ...

    @abc.abstractmethod
    def model_of(self, state: Any) -> AbstractVariationalFamily: ...


@compiled
def _init(step: AbstractStep) -> Any:
    # A weakly typed leaf would make the second call of the loop compile again.
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), step.initial_state())


_advance = compiled(lambda step, state, batch: step.advance(state, batch))
_model = compiled(lambda step, state: step.model_of(state))


def plain_info(loss: Array) -> StepInfo:
    """The info of a step that has no rate, guard or floor to report."""
    return StepInfo(loss, jnp.zeros(()), jnp.array(False), jnp.zeros((), int))
