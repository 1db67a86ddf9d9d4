"""The one training loop: compiled stretches of steps, with the host in between."""

import contextlib
import time
import warnings
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from dualgp.arrays import is_traced
from dualgp.compilation import compiled, one_blas_thread
from dualgp.natural_gradients import StepInfo
from dualgp.training.batches import AbstractBatches
from dualgp.training.monitor import Monitor, Run
from dualgp.training.steps import AbstractStep
from dualgp.variational_families import AbstractVariationalFamily

_LONGEST_STRETCH = 1024
_STRETCH_SECONDS = 0.25  # How often the progress bar moves, and how soon Ctrl-C is heard.
_LIKELY_CAUSES = (
    "The likely cause is too large a step for the hyperparameters: lower the optimiser's learning "
    "rate, and check that a custom kernel, likelihood or objective is finite and differentiable."
)
_BAD_START = (
    "The starting model cannot be evaluated. Check that the kernel is a valid covariance, that its "
    "variance and the mean suit the scale of y, and that jitter is not too small."
)


class TrainingDiverged(FloatingPointError):
    """The loss stopped being finite. `model` is the last with a finite loss, as in `history`."""

    def __init__(self, message: str, model: Any = None, history: Any = None):
        super().__init__(message)
        self.model, self.history = model, history


def train(
    step: AbstractStep, batches: Any, num_iters: int, monitor: Monitor
) -> tuple[AbstractVariationalFamily, Array]:
    """Run `step` until `num_iters` are done in all, or until it or `monitor` says stop."""
    with one_blas_thread():
        state = step.init()
        if is_traced((state, batches)):
            return _train_traced(step, state, batches, num_iters, monitor)
        no_steps = jax.tree.map(np.asarray, _empty_info(np, 0))
        run = monitor.start(step, batches, Run(state, [no_steps], best_state=state))
        if run.iteration > num_iters:
            raise ValueError(
                f"The checkpoint is at iteration {run.iteration}, past num_iters={num_iters}. "
                "num_iters is the total, counting those that the checkpoint holds."
            )
        try:
            _train_on_host(step, batches, num_iters, monitor, run)
        except KeyboardInterrupt:
            monitor.save(step, run)
            message = f"Interrupted at iteration {run.iteration}: returning the model so far."
            warnings.warn(message, TrainingInterrupted, stacklevel=4)
        else:
            step.warn_if_unfinished(run.state)
        model = step.model(run.best_state if np.isfinite(run.best_score) else run.state)
        return model, jax.device_put(run.info.loss[: run.iteration])


class TrainingInterrupted(UserWarning):
    """Ctrl-C ended training, and the model so far was returned."""


def _train_on_host(
    step: AbstractStep, batches: Any, num_iters: int, monitor: Monitor, run: Run
) -> None:
    count, previous, is_stopped = 1, None, monitor.is_spent(run)
    with _progress_bar(monitor.verbose, run.iteration, num_iters) as report:
        while not is_stopped and run.iteration < num_iters and not step.is_done(run.state):
            start, began = run.iteration, time.perf_counter()
            count = min(count, num_iters - start)
            if monitor.is_active:
                count = min(count, monitor.check_every - start % monitor.check_every)
            window, count = batches.window(start, count)
            if count == 0:
                break
            state, info = _stretch(step, run.state, window, np.int64(count), _LONGEST_STRETCH)
            count = int(state.iteration) - start
            info = jax.tree.map(lambda part, count=count: np.asarray(part)[:count], info)
            if not np.isfinite(info.loss[-1]):
                raise _diverged(step, run, info, (run.state, window) if count > 1 else previous)
            previous = run.state, window
            run.infos, run.state = [*run.infos, info], state
            report(info)
            pace = count / (time.perf_counter() - began)
            count = int(np.clip(pace * _STRETCH_SECONDS, 1, _LONGEST_STRETCH))
            if monitor.is_active and run.iteration % monitor.check_every == 0:
                is_stopped = monitor.check(step, run)
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(step.learned(run.state))):
        unseen = jax.tree.map(lambda part: part[:1] * np.nan, run.info)
        raise _diverged(step, run, unseen, previous)
    if monitor.is_active and run.iteration % monitor.check_every:
        # Saved first, so that a resumed run sees the same checks as one that never stopped.
        monitor.save(step, run)
        monitor.check(step, run)


def _diverged(step: AbstractStep, run: Run, info: StepInfo, stretch: Any) -> TrainingDiverged:
    """`info` ends at the first loss that is not finite, and `stretch` covers the step before."""
    history = np.concatenate([run.info.loss, info.loss[:-1]])
    state, cause = run.state, _LIKELY_CAUSES if len(history) else _BAD_START
    if stretch is not None:
        state, window = stretch
        replayed = np.int64(len(history) - 1 - int(state.iteration))
        state, _ = _stretch(step, state, window, replayed, _LONGEST_STRETCH)
    return TrainingDiverged(
        f"The loss became {info.loss[-1]} at iteration {len(history)}. {cause} "
        "The last finite model is this exception's .model.",
        step.model(state) if len(history) else step.start(),
        jax.device_put(history),
    )


def _train_traced(
    step: AbstractStep, state: Any, batches: Any, num_iters: int, monitor: Monitor
) -> tuple[AbstractVariationalFamily, Array]:
    if monitor.is_active or not isinstance(batches, AbstractBatches):
        raise ValueError(
            "Callbacks, validation, checkpoints and data from disk need the host, so they cannot "
            "run under jit or vmap. Leave them out, or call the training function directly."
        )
    state, info = _stretch(step, state, batches, np.int64(num_iters), max(num_iters, 1))
    last = info.loss[jnp.maximum(state.iteration - 1, 0)]
    is_finite = jnp.isfinite(last)
    for leaf in jax.tree.leaves(step.learned(state)):
        is_finite &= jnp.isfinite(leaf).all()
    state, last = eqx.error_if(
        (state, last), ~is_finite, f"The loss is not finite. {_LIKELY_CAUSES}"
    )
    history = jnp.where(jnp.arange(num_iters) < state.iteration, info.loss[:num_iters], last)
    return step.model(state), history


@compiled
def _stretch(
    step: AbstractStep, state: Any, batches: AbstractBatches, count: Any, capacity: int
) -> tuple[Any, StepInfo]:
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


def _empty_info(numpy: Any, length: int) -> StepInfo:
    return StepInfo(*(numpy.zeros(length, kind) for kind in (float, float, bool, int)))


@contextlib.contextmanager
def _progress_bar(verbose: Any, done: int, total: int) -> Any:
    """Yields a function that reports a stretch."""
    if not verbose:
        yield lambda info: None
        return
    with warnings.catch_warnings(action="ignore"):  # A notebook without widgets gets a text bar.
        from tqdm.auto import tqdm
    counts = {"shortened": 0, "floored": 0}

    def report(info: StepInfo) -> None:
        counts["shortened"] += int(info.shortened.sum())
        counts["floored"] += int(np.count_nonzero(info.num_floored))
        shown = {name: count for name, count in counts.items() if count}
        bar.set_postfix({"loss": f"{info.loss[-1]:.6g}", **shown}, refresh=False)
        bar.update(len(info.loss))

    with tqdm(total=total, initial=done) as bar:
        yield report
