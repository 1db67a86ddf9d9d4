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

from dualgp import _advice as advice
from dualgp._numerics.arrays import AnyArray, is_traced
from dualgp._numerics.blas import one_blas_thread, with_one_blas_thread
from dualgp._numerics.jit import compiled
from dualgp.natural_gradients.step import StepInfo, require_rates
from dualgp.prediction.fitted import AbstractFittedModel
from dualgp.training import endings
from dualgp.training.checkpoints import Run
from dualgp.training.monitor import Monitor
from dualgp.training.sources.batches import (
    AbstractBatches,
    AbstractSource,
    FullBatch,
    Resident,
    Shuffled,
)
from dualgp.training.sources.devices import Devices
from dualgp.training.sources.streams import Stream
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
_SMALLER_STEPS = "Lower the optimiser's learning rate or natgrad_lr, or use larger batches."
_BAD_START = (
    "The starting model cannot be evaluated. Check that the kernel is a valid covariance, that its "
    "variance and the mean suit the scale of y, and that jitter is not too small."
)


class _Unfinished(BaseException):
    def __init__(self, message: str, model: AbstractFittedModel | None = None, history: Sized = ()):
        super().__init__(message)
        self.model, self.history, self.iteration = model, history, len(history)


class TrainingDiverged(_Unfinished, FloatingPointError):
    """The loss stopped being finite, or ended far above its best.

    Args:
        message: What went wrong.
        model: The last model with a finite loss, or the best if the loss stayed finite. It is kept
            as an attribute, as is the next.
        history: The losses up to that of `model`, which `iteration` counts.

    Attributes:
        stayed_finite: Whether it did, so that `model` is the best.
    """

    stayed_finite = False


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
        model = step.model(run.result)
        if advice.is_wanted():
            endings.advise(step, source, run, model, num_iters, monitor.was_asked_to_stop)
        return model, jax.device_put(run.info.loss)


def _train_and_save(
    step: AbstractStep, source: AbstractSource, num_iters: int | None, monitor: Monitor, run: Run
) -> Run:
    # A stream cannot go back to the batches from before a checkpoint.
    lookout = endings.Lookout(run.iteration if isinstance(source, Stream) else 0)
    if not isinstance(source, Stream):
        lookout.see(run.info.loss)
    try:
        _train_on_host(step, source, num_iters, monitor, run, lookout)
    except KeyboardInterrupt:
        monitor.save(run)
        raise
    if run.iteration > run.checked_at:
        monitor.save(run)
        # On a copy, so that a resumed run sees the same checks as one that never stopped.
        monitor.check(step, run := dataclasses.replace(run))
    if not step.only_descends and run.iteration and not np.isfinite(run.best_score):
        _require_no_climb(step, source, run, lookout, monitor.devices)
    return run


def _train_on_host(
    step: AbstractStep,
    source: AbstractSource,
    num_iters: int | None,
    monitor: Monitor,
    run: Run,
    lookout: endings.Lookout,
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
            if not np.isfinite(float(info.loss[-1])):
                raise _diverged(step, run, info.loss, stretch if count > 1 else previous, devices)
            if not _is_finite(np, step.learned(state)):
                raise _diverged(step, run, np.append(info.loss, np.nan), stretch, devices)
            previous = stretch
            if not step.only_descends:
                lookout.see(info.loss, stretch)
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


def _require_no_climb(
    step: AbstractStep, source: AbstractSource, run: Run, lookout: endings.Lookout, devices: Devices
) -> None:
    """A history can only raise a suspicion. The two models are then scored on the same batches."""
    losses, nat = run.info.loss, float(endings.nat_a_row(step, source.example, source.known_rows))
    if not lookout.has_climbed(losses, nat):
        return
    iteration, stretch = lookout.best
    best, window = stretch or (step.init(), None)
    while (left := iteration - int(best.iteration)) > 0:
        count = min(left, _LONGEST_STRETCH)
        batches, count = (window, count) if stretch else source.window(iteration - left, count)
        assert batches is not None
        best, _ = _run(step, best, batches, count, devices)

    def scores(state: PyTree) -> np.ndarray:
        at = (eqx.tree_at(lambda s: s.iteration, state, jax.device_put(np.int64(i))) for i in last)
        runs = (_run(step, *each, 1, devices) for each in zip(at, last.values(), strict=True))
        return np.concatenate([info.loss for _, info in runs]) / nat

    wanted = range(run.iteration)[-endings.BLOCK if source.example.is_batch else -1 :]
    last: dict = {i: batches for i, batches in lookout.recent if i in wanted}
    if not isinstance(source, Stream):
        last |= {i: source.window(i, 1)[0] for i in wanted if i not in last}
    if not endings.is_far_worse(ours := scores(run.state), theirs := scores(best)):
        return
    error = TrainingDiverged(
        f"The loss ended {np.mean(ours - theirs):.3g} nats a row above its best, at iteration "
        f"{iteration}. {_SMALLER_STEPS} The best model is this exception's .model.",
        step.model(best) if iteration else step.start(),
        jax.device_put(losses[: iteration + 1]),
    )
    error.stayed_finite = True
    raise error


def _train_traced(
    step: AbstractStep, state: PyTree, batches: FullBatch | Shuffled, num_iters: int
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
    if step.only_descends:
        return model, history
    nat = endings.nat_a_row(step, batches.at(state.iteration), batches.data)
    has_climbed = endings.ends_far_above_its_best(history / nat, isinstance(batches, FullBatch))
    message = f"The loss ended far above its best. {_SMALLER_STEPS}"
    return eqx.error_if((model, history), has_climbed, message)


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
