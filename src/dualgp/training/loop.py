"""The one training loop: compiled stretches of steps, with the host in between."""

import dataclasses
import time
from collections.abc import Sized
from types import ModuleType

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, PyTree

from dualgp._numerics.arrays import AnyArray, is_traced
from dualgp._numerics.blas import one_blas_thread, with_one_blas_thread
from dualgp._numerics.jit import compiled
from dualgp.natural_gradients.step import StepInfo, require_rates
from dualgp.prediction.fitted import AbstractFittedModel
from dualgp.training.checkpoints import Run
from dualgp.training.monitor import Monitor
from dualgp.training.sources.batches import AbstractBatches, AbstractSource, Resident
from dualgp.training.sources.devices import Devices
from dualgp.training.steps.base import AbstractStep

NEEDS_THE_HOST = (
    "Callbacks, validation, checkpoints, a mesh and data from disk or a stream need the host, so "
    "they cannot run under jit or vmap. Leave them out, or call the training function directly."
)
_SHORTEST_STRETCH, _LONGEST_STRETCH = 32, 1024  # Each stretch faults its working memory in afresh.
_STRETCH_SECONDS = 0.25, 2.0  # How often the progress bar moves, and how soon Ctrl-C is heard.
_LIKELY_CAUSES = (
    "The likely cause is too large a step for the hyperparameters: lower the optimiser's learning "
    "rate, and check that a custom kernel, likelihood or objective is finite, differentiable "
    "and of the right sign."
)
_BAD_START = (
    "The starting model cannot be evaluated. Check that the kernel is a valid covariance, that its "
    "variance and the mean suit the scale of y, and that jitter is not too small."
)


class _Unfinished(BaseException):
    def __init__(self, message: str, model: AbstractFittedModel | None = None, history: Sized = ()):
        super().__init__(message)
        self.model, self.history, self.iteration = model, history, len(history)


class TrainingDiverged(_Unfinished, FloatingPointError):
    """The loss stopped being finite.

    Args:
        message: What went wrong.
        model: The last model with a finite loss. It is kept as an attribute, as is the next.
        history: The finite losses. The last is that of `model`, and `iteration` counts them.
    """


class TrainingInterrupted(_Unfinished, KeyboardInterrupt):
    """Ctrl-C ended training. If nothing caught it, the model is `sys.last_value.model`.

    Args:
        message: Where it ended.
        model: The model so far. It is kept as an attribute, as is the next.
        history: The losses so far, which `iteration` counts.
    """


def train(
    step: AbstractStep, source: AbstractSource, num_iters: int | None, monitor: Monitor
) -> tuple[PyTree, Array]:
    """Run `step` until `num_iters` are done in all, or it, `source` or `monitor` says stop."""
    with one_blas_thread():
        state = step.init()
        if is_traced((state, step, source.identity)):
            if monitor.is_active or not isinstance(source, Resident) or num_iters is None:
                raise ValueError(NEEDS_THE_HOST)
            return _train_traced(step.fixed(), state, source.batches, num_iters)
        run = monitor.start(step, source, Run(state, [_empty_info(np, 0)], best_state=state))
        if num_iters is not None and run.iteration > num_iters:
            raise ValueError(
                f"The checkpoint is at iteration {run.iteration}, past num_iters={num_iters}. "
                "num_iters is the total, counting those that the checkpoint holds."
            )
        try:
            run = _train_and_save(step, source, num_iters, monitor, run)
        except KeyboardInterrupt:
            message = (
                f"Stopped at iteration {run.iteration}. The model so far is this error's .model."
            )
            raise TrainingInterrupted(message, step.model(run.result), run.info.loss) from None
        except OSError as error:  # Such as a full disk: the work so far need not be lost with it.
            vars(error).update(model=step.model(run.result), history=run.info.loss)
            error.add_note(f"The model at iteration {run.iteration} is this error's .model.")
            raise
        step.warn_if_unfinished(run.state)
        return step.model(run.result), jax.device_put(run.info.loss)


def _train_and_save(
    step: AbstractStep, source: AbstractSource, num_iters: int | None, monitor: Monitor, run: Run
) -> Run:
    try:
        _train_on_host(step, source, num_iters, monitor, run)
    except KeyboardInterrupt:
        monitor.save(run)
        raise
    if run.iteration > run.checked_at:
        monitor.save(run)
        # On a copy, so that a resumed run sees the same checks as one that never stopped.
        monitor.check(step, run := dataclasses.replace(run))
    return run


def _train_on_host(
    step: AbstractStep, source: AbstractSource, num_iters: int | None, monitor: Monitor, run: Run
) -> None:
    devices, count, previous = monitor.devices, 1, None
    with monitor.progress_bar(run.iteration, num_iters) as report:
        while not monitor.should_stop(step, run) and run.iteration != num_iters:
            start, began = run.iteration, time.perf_counter()
            count = min(count, monitor.until_check(start), (num_iters or start + count) - start)
            window, count = source.window(start, count)
            if window is None:
                return
            state, info = _run(step, run.state, window, count, devices)
            if len(info.loss) == 0:
                if (state := step.renewed(run.state)) is None:
                    return
                run.state = state
                continue
            count = len(info.loss)
            if num_iters is None:  # With no end in sight, a schedule cannot be checked ahead.
                require_rates(info.rate, "Every rate in the natgrad_lr schedule")
            stretch = run.state, window
            if not np.isfinite(info.loss[-1]):
                raise _diverged(step, run, info.loss, stretch if count > 1 else previous, devices)
            if not _is_finite(np, step.learned(state)):
                raise _diverged(step, run, np.append(info.loss, np.nan), stretch, devices)
            previous = stretch
            run.infos, run.state = [*run.infos, info], state
            report(info)
            pace = devices.poll(count / (time.perf_counter() - began)).min()
            count = np.clip(_SHORTEST_STRETCH, *(pace * seconds for seconds in _STRETCH_SECONDS))
            count = int(np.clip(count, 1, _LONGEST_STRETCH))


def _run(
    step: AbstractStep, state: PyTree, window: AbstractBatches, count: int, devices: Devices
) -> tuple[PyTree, StepInfo]:
    """`_stretch` from the host, with one entry of info for each step that was taken."""
    end, info = devices.collect(
        _stretch(step.fixed(), state, window, np.int64(count), _LONGEST_STRETCH)
    )
    taken = int(end.iteration) - int(state.iteration)
    return end, jax.tree.map(lambda part: np.asarray(part)[:taken].copy(), info)


def _is_finite(xp: ModuleType, tree: PyTree) -> PyTree:
    return xp.all(xp.array([xp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)], bool))


def _diverged(
    step: AbstractStep, run: Run, losses: AnyArray, stretch: PyTree, devices: Devices
) -> TrainingDiverged:
    """`losses` end at the first that is not finite, and `stretch` covers the step before it."""
    history, state = np.concatenate([run.info.loss, losses[:-1]]), run.state
    if stretch is not None:
        state, window = stretch
        state, _ = _run(step, state, window, len(history) - 1 - int(state.iteration), devices)
    return TrainingDiverged(
        f"The loss became {losses[-1]} at iteration {len(history)}. "
        f"{_LIKELY_CAUSES if len(history) else _BAD_START} "
        "The last finite model is this exception's .model.",
        step.model(state) if len(history) > 1 else step.start(),
        jax.device_put(history),
    )


def _train_traced(
    step: AbstractStep, state: PyTree, batches: AbstractBatches, num_iters: int
) -> tuple[PyTree, Array]:
    def run(step: AbstractStep, state: PyTree, batches: AbstractBatches) -> tuple:
        state, info = _stretch(step, state, batches, np.int64(num_iters), max(num_iters, 1))
        return state, info, step.model(state)

    state, info, model = with_one_blas_thread(run, step.factor_size(), step, state, batches)
    last = info.loss[jnp.maximum(state.iteration - 1, 0)]
    is_finite = _is_finite(jnp, (last, step.learned(state)))
    model, last = eqx.error_if(
        (model, last), ~is_finite, f"The loss is not finite. {_LIKELY_CAUSES}"
    )
    history = jnp.where(jnp.arange(num_iters) < state.iteration, info.loss[:num_iters], last)
    return model, history


@compiled
def _stretch(
    step: AbstractStep, state: PyTree, batches: AbstractBatches, count: Array, capacity: int
) -> tuple[PyTree, StepInfo]:
    """Up to `count` steps. `count` is traced, so every length shares one compiled loop."""

    def advance(carry: tuple) -> tuple:
        done, _, state, infos = carry
        state, info = step.advance(state, batches.at(state.iteration))
        infos = jax.tree.map(
            lambda all, new: lax.dynamic_update_index_in_dim(all, new, done, 0), infos, info
        )
        return done + 1, jnp.isfinite(info.loss), state, infos

    def keep_going(carry: tuple) -> Array:
        done, is_finite, state, _ = carry
        return (done < count) & is_finite & jnp.logical_not(step.is_done(state))

    return lax.while_loop(keep_going, advance, (0, True, state, _empty_info(jnp, capacity)))[2:]


def _empty_info(xp: ModuleType, length: int) -> StepInfo:
    return StepInfo(*(xp.zeros(length, kind) for kind in (float, float, bool, int, float)))
