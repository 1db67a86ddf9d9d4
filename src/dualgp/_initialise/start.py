"""Set what a user left out from the data, and challenge what they gave."""

import contextlib
from typing import cast

import jax
import numpy as np
import paramax
from jaxtyping import PyTree

from dualgp._advice import StartReplacedWarning, warn
from dualgp._data.dataset import Dataset
from dualgp._initialise.choice import Freedom, chosen
from dualgp._initialise.sample import Sample
from dualgp._initialise.slots import Slots, by_name, is_movable, unwrapped
from dualgp._numerics.arrays import (
    as_float,
    current_numpy,
    is_traced,
    numpy_for,
    require,
    to_device,
)
from dualgp._numerics.blas import one_blas_thread
from dualgp.gps import JointModel
from dualgp.kernels.columns import discrete_columns
from dualgp.objectives.bounds import check_joint_model, check_model_and_data
from dualgp.parameters import Real, as_given, rewrap, trainable_mask
from dualgp.variational_families import AbstractVariationalFamily


def initialise[Same: JointModel | AbstractVariationalFamily](
    model: Same, data: Dataset, *, keep_given: bool = False
) -> Same:
    """The start that a fit would choose.

    Parameters that were left out are set from the data. Those that were given are kept, unless
    another start has clearly more evidence: then a `StartReplacedWarning` names them. Nothing
    moves that is frozen, or in a family whose `q(u)` is no longer the prior.

    Args:
        model: A variational family, or `prior * likelihood` for `fit_exact` and `fit_neighbours`.
        data: The training data.
        keep_given: Set only what was left out.

    Example:
        >>> import jax, numpy as np, dualgp as gp
        >>> jax.config.update("jax_enable_x64", True)
        >>> hours = np.arange(500.0)
        >>> data = gp.Dataset(hours, np.sin(2 * np.pi * hours / 24) + 0.3 * np.cos(hours**2))
        >>> model = gp.gps.Prior(gp.kernels.Periodic()) * gp.likelihoods.Gaussian()
        >>> print(f"{gp.initialise(model, data).prior.kernel.period.unwrap():.0f}")
        24
    """
    if isinstance(model, AbstractVariationalFamily):
        check_model_and_data(model, data)
        model = model.for_data(data)
    else:
        check_joint_model("initialise", model, data)
    return started(rewrap(model), sample_of(data), keep_given)


def sample_of(data: Dataset) -> Sample:
    with on_the_host_if_known(data):
        return Sample(data)


@contextlib.contextmanager
def on_the_host_if_known(*inputs: PyTree) -> PyTree:
    """Under a user's `jit`, work that depends on no tracer is done at once, and not compiled."""
    now = contextlib.nullcontext() if is_traced(inputs) else jax.core.eval_context()
    with now, one_blas_thread(), np.errstate(all="ignore"), jax.numpy_rank_promotion("allow"):
        yield


def started[Same: JointModel | AbstractVariationalFamily](
    model: Same, sample: Sample, keep_given: bool
) -> Same:
    """`initialise`, for a model that has been checked."""
    with on_the_host_if_known(model, sample.rows):
        if isinstance(model, JointModel):
            return cast(Same, _started(model, None, sample, keep_given, True))
        assert isinstance(model, AbstractVariationalFamily)
        is_untrained = is_at_prior(model)
        placed = _on_levels(model, sample, is_untrained)
        Z = as_float("inducing_inputs", paramax.unwrap(placed.inducing_inputs))
        q = placed._replace(model=_started(model.model, Z, sample, keep_given, is_untrained))
        has_moved = placed is not model or q.model is not model.model
        if has_moved and (is_traced(is_untrained) or is_untrained):
            xp, pairs = current_numpy(), zip(q.stored_prior(), _stored(q), strict=True)
            q = q.with_stored(*(to_device(xp.where(is_untrained, *pair)) for pair in pairs))
        return cast(Same, as_given(q))


def _on_levels(
    q: AbstractVariationalFamily, sample: Sample, may_move: PyTree
) -> AbstractVariationalFamily:
    """An inducing input between levels would explain no row, so it takes the nearest level."""
    levels = discrete_columns(q.prior.kernels, q.num_columns)
    if not levels:
        return q
    xp, Z = current_numpy(), as_float("inducing_inputs", paramax.unwrap(q.inducing_inputs))
    columns = list(xp.asarray(Z).T)
    for i in levels:
        own, seen = columns[i], sample.rows.X[:, i]
        nearest = seen[xp.abs(own[:, None] - seen).argmin(1)]
        # The sample may lack a level, but a whole number is likely to be one.
        columns[i] = xp.where(may_move & (own != xp.round(own)), nearest, own)
    moved = xp.stack(columns, axis=1)
    if isinstance(q.inducing_inputs, Real) and is_movable(q.inducing_inputs):
        return q._replace(inducing_inputs=q.inducing_inputs._replace(raw=to_device(moved)))
    remedy = "Choose them by inducing.kmeans(X, M, kernel=kernel), or leave them free to move."
    require("Frozen inducing_inputs", Z, moved == Z, f"levels in the columns {levels}", remedy)
    return q


def has_unset(model: PyTree) -> bool:
    return any(is_movable(node) and node.unset is not None for node in by_name(model).values())


def _started(
    model: JointModel, Z: PyTree, sample: Sample, keep_given: bool, may_move: PyTree
) -> JointModel:
    is_fixed = not is_traced(may_move) and not may_move
    if not has_unset(model) and (keep_given or is_fixed):
        return model if Z is not None else as_given(model)
    before, after = chosen(model, Z, sample, Freedom(may_move, keep_given or is_fixed))
    if not is_traced(after):
        _report(before, after)
    return as_given(after)


def _report(before: JointModel, after: JointModel) -> None:
    changes = []
    for name, node in Slots(before).nodes.items():
        old, new = (np.asarray(unwrapped(n)) for n in (node, by_name(after)[name]))
        if not (Slots(node).is_unset.all() or np.allclose(old, new, rtol=1e-3, atol=0)):
            texts = (np.array2string(value, precision=3, threshold=6) for value in (old, new))
            changes.append(f"{name} from {' to '.join(texts)}")
    if changes:
        message = (
            f"Another start has clearly more evidence, so this one moved {'; '.join(changes)}. "
            "Pass keep_given=True to start from your own values, or leave them out."
        )
        warn(message, StartReplacedWarning)


def _stored(q: AbstractVariationalFamily) -> tuple:
    """`q.stored()`, with nothing to compile."""
    vector, matrix = (as_float("q", jax.tree.leaves(node)[0]) for node in q.stored_nodes())
    return vector.T, matrix.reshape(-1, *matrix.shape[-2:])


def is_at_prior(q: AbstractVariationalFamily) -> PyTree:
    if not all(jax.tree.leaves(trainable_mask(q.stored_nodes()))):
        return False
    found, prior = _stored(q), [as_float("q", part) for part in q.stored_prior()]
    numpy, is_same = numpy_for((found, prior)), True
    for have, expected in zip(found, prior, strict=True):
        is_same &= numpy.abs(have - expected).max() <= 1e-6 * numpy.abs(expected).max()
    return is_same
