"""Judging how a run ended. Losses are in nats a row, unless a function says otherwise."""

import collections
import itertools

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from dualgp import _advice as advice
from dualgp._data.dataset import Dataset
from dualgp._numerics.arrays import AnyArray
from dualgp.prediction.fitted import AbstractFittedModel
from dualgp.training.checkpoints import Run
from dualgp.training.resolution import warn_if_too_few
from dualgp.training.sources.batches import AbstractBatches, AbstractSource
from dualgp.training.steps.base import AbstractStep
from dualgp.variational_families.base import AbstractVariationalFamily

#: Iterations whose losses are averaged to give a level.
BLOCK = 32
#: A run this short was asked for, to look at or to time, and is not expected to converge.
SHORT_RUN = 200
_FAR = 1.0  # Each row is then e times less likely.
_SPREADS = 2.0  # Of one batch's loss, within which an optimiser is expected to wander.
_MATERIAL_GAIN = 0.01  # From one tenth of a run to the next.
_STANDARD_ERRORS = 3.0


class Lookout:
    """Follows the losses, in any units, to know where the run was at its best.

    That is the lowest loss in the block with the lowest mean, so one lucky batch is not enough.
    The first blocks are short, since a run may be ruined in its first few steps.

    Attributes:
        best: That iteration, and the stretch that `see` was given with it.
        recent: The last iterations, each with batches that hold its own.
    """

    def __init__(self, start: int):
        self.best: tuple[int, PyTree] = (start, None)
        self.recent: collections.deque[tuple[int, AbstractBatches]] = collections.deque(
            maxlen=BLOCK
        )
        self._level, self._next = np.inf, start
        self._block: list[float] = []
        self._lowest = self.best

    def see(self, losses: Float[AnyArray, " steps"], stretch: PyTree = None) -> None:
        """`stretch` is the state and the batches from which `losses` came, if they are known."""
        first, lowest = self._next, min(self._block, default=np.inf)
        for iteration, loss in enumerate(losses.tolist(), first):
            self._block.append(loss)
            if loss < lowest:
                lowest, self._lowest = loss, (iteration, stretch)
            if _ends_a_block(iteration + 1):
                if (level := sum(self._block) / len(self._block)) < self._level:
                    self._level, self.best = level, self._lowest
                self._block, lowest = [], np.inf
        self._next += len(losses)
        if stretch is not None:
            self.recent.extend((i, stretch[1]) for i in range(first, self._next)[-BLOCK:])

    def has_climbed(self, losses: Float[AnyArray, " steps"], nat: float) -> bool:
        """Whether `losses`, in which `nat` is a nat a row, end far above their best level."""
        return bool(np.mean(losses[-_tail(len(losses)) :]) > self._level + _FAR * nat)


def _ends_a_block(count: int) -> bool:
    return count % BLOCK == 0 or BLOCK % count == 0


def _tail(count: int) -> int:
    return min(max(count // 4, 1), BLOCK)


def is_far_worse(last: Float[np.ndarray, " batches"], best: Float[np.ndarray, " batches"]) -> bool:
    """From two models' losses on the same batches, so that neither luck nor drift can decide."""
    return not np.mean(last - best) <= _FAR + _SPREADS * np.std(best)


def ends_far_above_its_best(losses: Float[Array, " steps"], is_exact: bool) -> Bool[Array, ""]:
    """For a traced run, which has no earlier model to compare, and so needs plainer evidence."""
    count = len(losses)
    size = min(count // 2, BLOCK)
    if size == 0 or (size < BLOCK and not is_exact):
        return jnp.array(False)
    blocks = losses[: count - count % size].reshape(-1, size)
    if is_exact:
        edges = [0, *filter(_ends_a_block, range(1, size + 1))]
        early = [losses[start:end].mean() for start, end in itertools.pairwise(edges)]
        level = jnp.minimum(blocks.mean(1).min(), jnp.array(early).min())
    else:
        level = jnp.min(blocks.mean(1) + _SPREADS * blocks.std(1))
    return jnp.mean(losses[-_tail(count) :] > level + _FAR) > 0.5


def recent_gain(losses: Float[AnyArray, " steps"]) -> float:
    """The fall from the ninth tenth of `losses` to the last, or 0 if small or within noise."""
    size = len(losses) // 10
    both = losses[-2 * size :]
    gain = both[:size].mean() - both[size:].mean()
    # Successive differences measure the noise without the trend.
    error = np.sqrt(np.mean(np.diff(both) ** 2) / size)
    return float(gain) if gain > max(_MATERIAL_GAIN, _STANDARD_ERRORS * error) else 0.0


def nat_a_row(step: AbstractStep, batch: Dataset, data: Dataset) -> PyTree:
    """A nat for each row that `data` stands for, in the units of the loss on `batch`."""
    data = data.on_host()
    weight = 1.0 if data.weights is None else data.weights.mean()
    return step.loss.weights_on(batch)[0] * batch.on_host().n_total * weight


def advise(
    step: AbstractStep,
    source: AbstractSource,
    run: Run,
    model: AbstractFittedModel,
    limit: int | None,
    was_asked_to_stop: bool,
) -> None:
    """Warn if the run was still improving, or has settled with too few inducing inputs."""
    if was_asked_to_stop:
        has_settled = False
    elif step.only_descends:
        has_settled = step.has_converged(run.state)
    elif has_settled := run.iteration >= SHORT_RUN:
        nat = float(nat_a_row(step, source.example, source.known_rows))
        gain = recent_gain(run.info.loss / nat)
        has_settled = not gain
        if gain and run.iteration == limit and run.checks_since_best == 0:
            advice.warn(
                f"Training was still improving after {run.iteration} iterations: the last tenth of "
                f"them gained {gain:.2g} nats a row. Pass a larger num_iters, or use fit_lbfgs, "
                "which stops by itself.",
                advice.StillImprovingWarning,
            )
    if isinstance(model, AbstractVariationalFamily):
        warn_if_too_few(model, source.known_rows, has_settled)
