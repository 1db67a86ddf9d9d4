"""A user's `objective`, as data that compiled code can run, with the scale that gives it meaning.

The scale is the weight of the KL divergence in the loss. Training divides by it and weighs priors
by it, so every multiple of a loss trains alike. A loss that is linear in one sum over the rows and
the KL is also trained in one pass, whatever else it adds; any other is differentiated as it is.
"""

import contextlib
import functools
import math
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
from jax.tree_util import Partial
from jaxtyping import Array, Float, PyTree

from dualgp._data.dataset import Dataset
from dualgp._data.row_sums import Rows
from dualgp._numerics.arrays import AnyArray, as_float, is_traced
from dualgp._numerics.jit import compiled
from dualgp._numerics.programs import Program
from dualgp._sparse.basis import Design
from dualgp._sparse.sites import Sites
from dualgp._sparse.terms import AbstractRowTerm, Collapsed, Tap, Variational
from dualgp.variational_families.base import AbstractVariationalFamily

#: A loss to minimise, `(q, data) -> scalar`. It is called on the unwrapped model.
type Objective = Callable[..., Array]

_ZEROS = np.zeros(()), np.zeros(())
_slopes: dict[object, Program] = {}  # By a loss's code: slower to differentiate than to trace.
_LOG2_STEP = 66  # A power of two scales the stored numbers with no new rounding.


class Loss(eqx.Module):
    """`scale * (KL - row_weight * Σ term) + rest`, or `rest` alone if there is no `term`.

    Attributes:
        weights: `(scale, row_weight)`, or what gives a batch's slopes in the row sum and the KL.
        rest: A program of `(row sum, KL)`, `q`, its stored nodes and the data; or a constant.
        ignores_sites: Whether the loss is the same for every `q(u)`, as `collapsed_elbo` is.
    """

    term: AbstractRowTerm | None
    weights: tuple | Callable
    rest: Program | np.float64
    ignores_sites: bool = eqx.field(static=True, default=False)

    def weights_on(self, data: Dataset) -> tuple:
        if isinstance(self.weights, tuple):
            return self.weights
        with jax.ensure_compile_time_eval():  # So that constants are known under a user's jit too.
            by_rows, by_kl = self.weights(data)
        if is_traced((by_rows, by_kl)):
            return by_kl, -by_rows / by_kl
        return np.float64(by_kl), -np.float64(by_rows) / (float(by_kl) or 1.0)

    def scale(self, data: Dataset) -> Float[Array, ""]:
        """NaN for a loss of the wrong sign, which cannot be refused while it is traced."""
        scale, row_weight = self.weights_on(data)
        return jnp.where((scale > 0) & (row_weight >= 0), scale, jnp.nan)

    def rows(self, data: Dataset) -> Rows:
        rows = Rows.of(data)
        return eqx.tree_at(lambda rows: rows.weight, rows, rows.weight * self.weights_on(data)[1])

    def rest_at(self, q: AbstractVariationalFamily, data: Dataset) -> Array:
        if not isinstance(self.rest, Program):
            return jnp.asarray(self.rest)
        q = paramax.unwrap(q)
        return self.rest(_ZEROS, q, q.stored_nodes(), data.unpadded())

    def penalty(self, q: AbstractVariationalFamily, data: Dataset) -> Array:
        """The part of the loss that `q(u)` is known not to affect."""
        return jnp.zeros(()) if self.term is None else self.rest_at(q, data)

    def __call__(self, q: AbstractVariationalFamily, data: Dataset) -> Array:
        if self.term is None:
            return self.rest_at(q, data)
        design = Design(q.sparse_model().factorise(), self.rows(data))
        bound = self.term.bound(design, q.posterior(design.basis))
        return self.rest_at(q, data) - self.scale(data) * bound

    def in_numbers(self, data: Dataset, is_total_fixed: bool = True) -> "Loss":
        """The one form of all the ways to spell a multiple of a bound, on data of this size."""
        if self.term is None or not isinstance(self.rest, Program) or self.rest.reads(1):
            return self
        is_fixed = [is_total_fixed and leaf is data.n_total for leaf in jax.tree.leaves(data)]
        if np.greater(self.rest.code.reads[3], is_fixed).any() or is_traced(self):
            return self
        with jax.ensure_compile_time_eval():
            rest = np.float64(self.rest(_ZEROS, None, None, data))
        return Loss(self.term, self.weights_on(data), rest, self.ignores_sites)


NEGATIVE_ELBO = Loss(Variational(), (np.float64(1), np.float64(1)), np.float64(0))


def read_loss(objective: Objective | None, q: AbstractVariationalFamily, data: Dataset) -> Loss:
    """What `objective` computes now, for a model like `q` and batches shaped like `data`."""
    if objective is None:
        return NEGATIVE_ELBO
    if not callable(objective):
        raise TypeError(f"objective must be a function (q, data) -> loss, but got {objective!r}.")
    whole, examples = _traceable(objective, q, data)
    loss = None
    # Any other use of q(u) trips over the tap. A real fault is raised again by the trace below.
    with contextlib.suppress(Exception):
        loss = _as_bound(whole, examples)
    if loss is None or _is_known(loss, data, lambda scale, row_weight: scale == 0):
        loss = as_written(objective, q, data)
        weights = _measure_scale(loss, q, data), np.float64(1)
        loss = Loss(None, weights, loss.rest, loss.ignores_sites)
    if _is_known(loss, data, lambda scale, row_weight: scale < 0 or row_weight < 0):
        raise ValueError(
            "objective is minimised, but this one falls as the model gets worse. A minus sign is "
            "probably missing: pass objective=lambda q, data: -elbo(q, data), or leave it out."
        )
    return loss.in_numbers(data, is_total_fixed=False)  # Which shares the default's compiled code.


def as_written(objective: Objective, q: AbstractVariationalFamily, data: Dataset) -> Loss:
    """`objective` with no fast path, and a scale of 1."""
    whole, examples = _traceable(objective, q, data)
    rest = Program(whole, *examples, differentiated=True)
    return Loss(None, NEGATIVE_ELBO.weights, rest, ignores_sites=not rest.reads(2))


def _traceable(objective: Objective, q: AbstractVariationalFamily, data: Dataset) -> tuple:
    """`objective` as a function of the arguments of `Loss.rest`, and examples of those."""

    def whole(sums: tuple, q: AbstractVariationalFamily, stored: list, data: Dataset) -> Array:
        value = objective(q._replace(**dict(zip(q.stored_fields, stored, strict=True))), data)
        if not eqx.is_array_like(value) or np.shape(value) != ():
            raise TypeError(f"objective must return one scalar, but returned {value}.")
        return jnp.asarray(value, float)

    shapes = jax.tree.map(_shape_of, (q, data))
    leaves, structure = jax.tree.flatten(shapes)
    q, data = _unwrapped_shapes(structure, tuple(leaves))
    return whole, (_ZEROS, q, q.stored_nodes(), data)


def _shape_of(leaf: PyTree) -> PyTree:
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if eqx.is_array(leaf) else leaf


@functools.lru_cache(maxsize=16)
def _unwrapped_shapes(structure: PyTree, leaves: tuple) -> tuple:
    given = jax.tree.unflatten(structure, leaves)
    return eqx.filter_eval_shape(lambda q, data: (paramax.unwrap(q), data.unpadded()), *given)


def _is_known(loss: Loss, data: Dataset, holds: Callable) -> bool:
    weights = loss.weights_on(data)
    return not is_traced(weights) and bool(holds(*map(float, weights)))


def _as_bound(whole: Callable, examples: tuple) -> Loss | None:
    """Trace the loss with inputs in place of the row sum and the KL, and see if it is linear."""
    terms: list[AbstractRowTerm | None] = []
    are_given: list[bool] = []

    def tapped(sums: tuple, q: AbstractVariationalFamily, stored: list, data: Dataset) -> Array:
        def answer(own_q: PyTree, own_data: PyTree, term: AbstractRowTerm | None) -> Array:
            is_given = _is_same(own_q, tapped_q) and (term is None or _is_same(own_data, data))
            are_given.append(is_given and not is_traced(term))
            terms.append(term)
            row_sum, kl = sums
            return kl if term is None else row_sum - kl if isinstance(term, Collapsed) else row_sum

        stored = [Tap(stored[0], answer), stored[1]]
        tapped_q = q._replace(**dict(zip(q.stored_fields, stored, strict=True)))
        with jax.disable_jit():  # A jitted loss would hide its calls, or answer from its cache.
            return whole(sums, q, stored, data)

    rest = Program(tapped, *examples, differentiated=True)
    term = next((term for term in terms if term is not None), None)
    is_collapsed = isinstance(term, Collapsed)
    if term is None or rest.reads(2) or not (is_collapsed or all(are_given)):
        return None
    allowed = [term] if is_collapsed else [term, None]
    if not all(any(eqx.tree_equal(used, other) for other in allowed) for used in terms):
        return None
    if (slopes := _slopes.get(rest.code)) is None:
        slopes = _slopes[rest.code] = Program(jax.grad(Program.__call__, 1), rest, *examples)
    if slopes.reads(1) or slopes.reads(2) or (rest.code.jaxpr.effects and not is_collapsed):
        return None
    weights = Partial(_slopes_on, slopes, rest)
    if all(are_given) and not rest.code.jaxpr.effects:
        return Loss(term, weights, rest, is_collapsed)
    # The collapsed bound of other rows has no KL to probe, so its slope is the only scale there is.
    return Loss(None, weights, Program(whole, *examples, differentiated=True), ignores_sites=True)


def _slopes_on(slopes: Program, rest: Program, data: Dataset) -> tuple:
    return slopes(rest, None, None, None, data.unpadded() if slopes.reads(4) else None)


def _is_same(left: PyTree, right: PyTree) -> bool:
    """Whether these have one structure, and the very same leaves."""
    return bool(eqx.tree_equal(jax.tree.map(id, left), jax.tree.map(id, right)))


def _measure_scale(loss: Loss, q: AbstractVariationalFamily, data: Dataset) -> AnyArray:
    """The KL's weight: as `q(u)` collapses, the KL alone grows, like `log(precision) / 2`."""
    scale = _weight_of_kl(loss, q, data)
    scale = scale if not is_traced(scale) and float(scale) else _or_by_rows(scale, loss, q, data)
    return as_float("scale", scale)  # On the host, so that it is not tied to where the rows lie.


def _probe(function: Callable, q: AbstractVariationalFamily, levels: list) -> Array:
    """`function(q)` with each of some `(shift, precision)` as the site of every whitened value."""
    basis = q.sparse_model().factorise()
    flat = Sites.flat(basis.sparse)

    def at(level: Array) -> Array:
        matrix = flat.matrix + level[1] * jnp.eye(flat.vector.shape[1])[None]
        return function(q.with_sites(basis, Sites(flat.vector + level[0], matrix)))

    return jax.lax.stop_gradient(jax.lax.map(at, jnp.array(levels)))


@compiled
def _weight_of_kl(loss: Loss, q: AbstractVariationalFamily, data: Dataset) -> Array:
    values = _probe(lambda q: loss(q, data), q, [(0, 2.0 ** (_LOG2_STEP * k)) for k in (1, 2, 3)])
    size = q.num_inducing * q.likelihood.num_latents
    first, second = jnp.diff(values) / (size * _LOG2_STEP * math.log(2) / 2)
    return jnp.where(jnp.abs(first - second) < 1e-3 * jnp.abs(second), second, 0.0)


@compiled
def _or_by_rows(scale: Array, loss: Loss, q: AbstractVariationalFamily, data: Dataset) -> Array:
    """A loss with no KL is measured by how it varies, against the expected log likelihood."""

    def both(q: AbstractVariationalFamily) -> Array:
        return jnp.stack([loss(q, data), NEGATIVE_ELBO(q, data) - q.prior_kl()])

    def ratio() -> Array:
        own, likelihoods = jnp.ptp(_probe(both, q, [(0.0, 0.0), (0.5, 1.0), (-1.0, 3.0)]), axis=0)
        return jnp.where(own * likelihoods > 0, own / likelihoods, 1.0)

    return jax.lax.cond(scale == 0, ratio, lambda: scale)
