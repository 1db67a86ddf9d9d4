"""L-BFGS on the hyperparameters, with the sites converged at every trial point."""

from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree

from dualgp._advice import warn
from dualgp._data.dataset import Dataset
from dualgp._data.row_sums import Rows
from dualgp._inference.solvers import AbstractSolver
from dualgp._numerics.arrays import AnyArray
from dualgp._sparse.sites import Sites
from dualgp.natural_gradients.ascent import Ascent
from dualgp.natural_gradients.step import StepInfo
from dualgp.prediction.fitted import AbstractFittedModel
from dualgp.training.steps.base import AbstractState, AbstractStep, plain_info
from dualgp.training.steps.coordinates import Coordinates
from dualgp.variational_families.base import AbstractVariationalFamily

_MEMORY = 30
_LBFGS = optax.scale_by_lbfgs(memory_size=_MEMORY)
_WINDOW = 10  # Progress is judged over this many trials.
_LARGEST_MOVE = 1.0  # In unit-free coordinates: a factor of e, or an inducing input's spacing.
_SEARCHING, _POLISHING, _DONE = range(3)


class Point(eqx.Module):
    """An evaluated point. `loss` and `gradient` include the parameter priors."""

    params: Array
    loss: Array
    gradient: Array
    sites: Sites
    warm_start: PyTree
    remaining: Array


class LBFGSState(AbstractState):
    """The best point so far, and the trial to make from it: `step_size` along `direction`."""

    best: Point
    direction: Array
    step_size: Array
    memory: PyTree
    recent_losses: Array
    phase: Array


class LBFGSStep(AbstractStep[LBFGSState]):
    """One trial of a backtracking line search, so that the loop can stop or save after any."""

    coordinates: Coordinates
    solver: AbstractSolver
    tolerance: AnyArray
    num_rows: int = eqx.field(static=True)

    only_descends: ClassVar[bool] = True

    def initial_state(self) -> LBFGSState:
        params = _flatten(self.coordinates.initial())
        sparse = self.coordinates.start.sparse_model()
        zeros, infinite = jnp.zeros_like(params), jnp.array(jnp.inf)
        warm_start = self.solver.cold_start(self.num_rows, sparse)
        best = Point(params, infinite, zeros, Sites.flat(sparse), warm_start, infinite)
        zero, recent = jnp.zeros((), int), jnp.full(_WINDOW, jnp.inf)
        return LBFGSState(zero, best, zeros, jnp.ones(()), _LBFGS.init(params), recent, zero)

    def advance(self, state: LBFGSState, batch: Dataset) -> tuple[LBFGSState, StepInfo]:
        count, scale, best = Rows.of(batch).weight.sum(), self.loss.scale(batch), state.best
        is_first, is_polish = jnp.isinf(best.loss), state.phase == _POLISHING
        move = jnp.where(is_polish, 0.0, state.step_size) * state.direction
        enough = self.tolerance * scale * count
        # The sites need only be converged well within the progress that a trial can make.
        expected = jnp.minimum(-jnp.vdot(best.gradient, move), 100 * enough)
        loose = 1e-3 * jnp.maximum(expected, enough / _WINDOW) / scale
        accuracy = jnp.where(is_polish, 1e-15 * count, loose)
        max_steps = jnp.where(is_first | is_polish, 200, 30)
        trial = self._evaluate(best.params + move, best.warm_start, batch, accuracy, max_steps)

        descends = trial.loss <= best.loss + 1e-4 * jnp.vdot(best.gradient, move)
        is_finite = jnp.isfinite(trial.loss) & jnp.isfinite(trial.gradient).all()
        is_accepted = is_finite & (descends | is_polish)
        accepted = (trial, *self._turn(state, trial, scale))
        rejected = (best, state.direction, _backtrack(state, trial), state.memory)
        best, direction, step_size, memory = _select(is_accepted, accepted, rejected)

        is_level = state.recent_losses[0] - best.loss <= enough
        is_stationary = ~jnp.any(direction != 0)
        phase = jnp.where(is_level | is_stationary, _POLISHING, _SEARCHING)
        recent = jnp.append(state.recent_losses[1:], best.loss)
        phase = jnp.where(is_polish, _DONE, phase).astype(int)
        state = LBFGSState(state.iteration + 1, best, direction, step_size, memory, recent, phase)
        return state, plain_info(best.loss, scale)

    def is_done(self, state: LBFGSState) -> Array:
        return state.phase == _DONE

    def has_converged(self, state: LBFGSState) -> bool:
        return int(state.phase) == _DONE

    def warn_if_unfinished(self, state: LBFGSState) -> None:
        if state.best.remaining > (0.1 if self.has_converged(state) else 1.0):
            warn(
                "The sites did not converge: a further step would still move q by "
                f"{state.best.remaining:.2g} nats. For EP, a smaller power is more stable.",
                RuntimeWarning,
            )

    def start(self) -> AbstractFittedModel:
        return self.coordinates.start

    def learned(self, state: LBFGSState) -> PyTree:
        return state.best.params, state.best.sites

    def model_of(self, state: LBFGSState) -> AbstractVariationalFamily:
        q = self.coordinates.model(self._unravel(state.best.params))
        return q.with_sites(q.sparse_model().factorise(), state.best.sites)

    def _unravel(self, params: Array) -> PyTree:
        return ravel_pytree(self.coordinates.initial())[1](params)

    def _evaluate(
        self, params: Array, warm_start: PyTree, batch: Dataset, accuracy: Array, max_steps: Array
    ) -> Point:
        tree = self._unravel(params)
        basis = self.coordinates.sparse_model(tree).factorise()
        ascent = Ascent(self.loss, self.coordinates.start, basis, batch)
        solution = self.solver.solve(ascent, warm_start, accuracy, max_steps)
        loss, gradient = self.coordinates.loss(tree, ascent, solution.bound, solution.gradient)
        loss, flat = (self.loss.scale(batch) * part for part in (loss, _flatten(gradient)))
        return Point(params, loss, flat, solution.sites, solution.warm_start, solution.remaining)

    def _turn(self, state: LBFGSState, new: Point, scale: Array) -> tuple[Array, Array, PyTree]:
        """The direction, step size and memory after moving to `new`."""
        if new.params.size == 0:
            return state.direction, state.step_size, state.memory
        old, is_first, memory = state.best, state.memory.count == 0, state.memory
        # After a restart there is no new secant, so the last one is given again.
        last, is_restart = memory.count - 2, jnp.isinf(old.loss)
        secant = (
            memory.diff_params_memory[last % _MEMORY],
            memory.diff_updates_memory[last % _MEMORY],
        )
        again = memory._replace(params=new.params - secant[0], updates=new.gradient - secant[1])
        is_convex = jnp.vdot(new.params - old.params, new.gradient - old.gradient) > 0
        ascent, memory = _LBFGS.update(new.gradient, _select(is_restart, again, memory), new.params)
        # With no memory yet, the length of the step is the one thing that the scale could change.
        first = new.gradient / jnp.maximum(scale, jnp.linalg.norm(new.gradient))
        ascent = jnp.where(is_first, first, ascent)
        # Without positive curvature L-BFGS has nothing to learn: keep going, twice as far.
        onward = 2 * state.step_size * state.direction
        direction, memory = _select(
            is_convex | is_restart, (-ascent, memory), (onward, state.memory)
        )
        steepest = -new.gradient * jnp.linalg.norm(direction) / jnp.linalg.norm(new.gradient)
        is_downhill = jnp.vdot(direction, new.gradient) < 0
        direction = jnp.nan_to_num(jnp.where(is_downhill, direction, steepest))
        memory = memory._replace(params=new.params, updates=new.gradient)
        return direction, jnp.minimum(1.0, _LARGEST_MOVE / jnp.abs(direction).max()), memory


def restarted(state: LBFGSState) -> LBFGSState:
    """For a loss that has changed a little: the best point is evaluated again."""
    unknown = np.full(_WINDOW, np.inf)
    where = lambda s: (s.best.loss, s.direction, s.recent_losses, s.phase)  # noqa: E731
    fresh = unknown[0], np.zeros(state.direction.shape), unknown, np.int64(_SEARCHING)
    return eqx.tree_at(where, state, jax.device_put(fresh))


def _flatten(tree: PyTree) -> Array:
    return ravel_pytree(tree)[0].astype(float)  # An empty tree would give float32.


def _backtrack(state: LBFGSState, trial: Point) -> Array:
    """The minimum of the parabola through the best point, its slope and the failed trial."""
    slope = state.step_size * jnp.vdot(state.best.gradient, state.direction)
    share = -slope / (2 * (trial.loss - state.best.loss - slope))
    return state.step_size * jnp.clip(jnp.nan_to_num(share), 0.1, 0.5)


def _select(condition: Array, if_true: PyTree, if_false: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)
