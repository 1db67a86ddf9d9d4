"""A user's `objective`, as data that compiled code can run, with the scale that gives it meaning.

The scale is the weight of the KL divergence in the loss. Training divides by it and weighs priors
by it, so every multiple of a loss trains alike. A loss that is linear in one sum over the rows and
the KL is also trained in one pass, whatever else it adds; any other is differentiated as it is.
"""

import contextlib
import math
from collections.abc import Callable
from typing import TypeAlias

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
from jaxtyping import Array, Float, PyTree

from dualgp._data.dataset import Dataset
from dualgp._data.row_sums import Rows
from dualgp._numerics.arrays import is_traced
from dualgp._numerics.jit import compiled
from dualgp._numerics.programs import Program
from dualgp._sparse.basis import Design
from dualgp._sparse.sites import Sites
from dualgp._sparse.terms import AbstractRowTerm, Collapsed, Tap, Variational
from dualgp.variational_families.base import AbstractVariationalFamily

#: A loss to minimise, `(q, data) -> scalar`. It is called on the unwrapped model.
Objective: TypeAlias = Callable[..., Array]

_ZEROS = np.zeros(()), np.zeros(())
_LOG2_STEP = 66  # A power of two scales the stored numbers with no new rounding.


class Loss(eqx.Module):
    """`scale * (KL - row_weight * Σ term) + rest`, or `rest` alone if there is no `term`.

    Attributes:
        weights: `(scale, row_weight)`, or a program that gives them for a batch.
        rest: A program of `(row sum, KL)`, `q`, its stored nodes and the data; or a constant.
        ignores_sites: Whether the loss is the same for every `q(u)`, as `collapsed_elbo` is.
    """

    term: AbstractRowTerm | None
    weights: tuple | Program
    rest: Program | np.float64
    ignores_sites: bool = eqx.field(static=True, default=False)

    def weights_on(self, data: Dataset) -> tuple:
        return _weights(self.weights, data) if isinstance(self.weights, Program) else self.weights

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

    def in_numbers(self, data: Dataset) -> "Loss":
        """The one form of all the ways to spell a multiple of a bound, on data of this size."""
        if not (isinstance(self.rest, Program) and isinstance(self.weights, Program)):
            return self
        is_total = jax.tree.leaves(jax.tree.map(lambda leaf: leaf is data.n_total, data))
        reads_rows = np.any(np.greater(self.rest.code.reads[3], is_total))
        if reads_rows or self.rest.reads(1):
            return self
        numbers = *self.weights_on(data), self.rest(_ZEROS, None, None, data)
        *weights, rest = (np.float64(f"{number:.12g}") + 0.0 for number in numbers)
        return Loss(self.term, tuple(weights), rest, self.ignores_sites)


NEGATIVE_ELBO = Loss(Variational(), (np.float64(1), np.float64(1)), np.float64(0))


def read_loss(objective: Objective | None, q: AbstractVariationalFamily, data: Dataset) -> Loss:
    """What `objective` computes now, for a model like `q` and batches shaped like `data`."""
    if objective is None:
        return NEGATIVE_ELBO
    if not callable(objective):
        raise TypeError(f"objective must be a function (q, data) -> loss, but got {objective!r}.")
    shapes = eqx.filter_eval_shape(lambda q, data: (paramax.unwrap(q), data.unpadded()), q, data)
    examples = _ZEROS, shapes[0], shapes[0].stored_nodes(), shapes[1]

    def whole(sums: tuple, q: AbstractVariationalFamily, stored: list, data: Dataset) -> Array:
        value = objective(eqx.tree_at(lambda q: q.stored_nodes(), q, stored), data)
        if not eqx.is_array_like(value) or np.shape(value) != ():
            raise TypeError(f"objective must return one scalar, but returned {value}.")
        return jnp.asarray(value, float)

    loss = None
    # Any other use of q(u) trips over the tap. A real fault is raised again by the trace below.
    with contextlib.suppress(Exception):
        loss = _as_bound(whole, examples)
    if loss is None or _is_known(loss, data, lambda scale, row_weight: scale == 0):
        rest = Program(whole, *examples)
        loss = Loss(None, NEGATIVE_ELBO.weights, rest, ignores_sites=not rest.reads(2))
        loss = Loss(None, (_measure_scale(loss, q, data), np.float64(1)), rest, loss.ignores_sites)
    if _is_known(loss, data, lambda scale, row_weight: scale < 0 or row_weight < 0):
        raise ValueError(
            "objective is minimised, but this one falls as the model gets worse. A minus sign is "
            "probably missing: pass objective=lambda q, data: -elbo(q, data), or leave it out."
        )
    return loss


def _weights(slopes: Program, data: Dataset) -> tuple:
    with jax.ensure_compile_time_eval():  # So that constants are known under a user's jit too.
        by_rows, by_kl = slopes(None, None, None, data.unpadded() if slopes.reads(3) else None)
    if is_traced((by_rows, by_kl)):
        return by_kl, -by_rows / by_kl
    return np.float64(by_kl), -np.float64(by_rows) / (float(by_kl) or 1.0)


def _is_known(loss: Loss, data: Dataset, holds: Callable) -> bool:
    weights = loss.weights_on(data)
    return not is_traced(weights) and bool(holds(*map(float, weights)))


def _as_bound(whole: Callable, examples: tuple) -> Loss | None:
    """Trace the loss with inputs in place of the row sum and the KL, and see if it is linear."""
    terms: list[AbstractRowTerm | None] = []

    def tapped(sums: tuple, q: AbstractVariationalFamily, stored: list, data: Dataset) -> Array:
        def answer(own_q: PyTree, own_data: PyTree, term: AbstractRowTerm | None) -> Array:
            is_given = _is_same(own_q, tapped_q) and (term is None or _is_same(own_data, data))
            if not is_given or is_traced(term):
                raise LookupError("This is not a term of the model and data that were given.")
            terms.append(term)
            row_sum, kl = sums
            return kl if term is None else row_sum - kl if isinstance(term, Collapsed) else row_sum

        stored = [Tap(stored[0], answer), stored[1]]
        tapped_q = eqx.tree_at(lambda q: q.stored_nodes(), q, stored)
        with jax.disable_jit():  # A jitted loss would hide its calls, or answer from its cache.
            return whole(sums, q, stored, data)

    rest = Program(tapped, *examples)
    term = next((term for term in terms if term is not None), None)
    is_collapsed = isinstance(term, Collapsed)
    allowed = [term] if is_collapsed else [term, None]
    if term is None or rest.reads(2) or rest.code.jaxpr.effects:
        return None
    if not all(any(eqx.tree_equal(used, other) for other in allowed) for used in terms):
        return None
    slopes = Program(jax.grad(lambda *args: rest(*args)), *examples)
    return None if slopes.reads(0) or slopes.reads(1) else Loss(term, slopes, rest, is_collapsed)


def _is_same(left: PyTree, right: PyTree) -> bool:
    """Whether these have one structure, and the very same leaves."""
    return bool(eqx.tree_equal(jax.tree.map(id, left), jax.tree.map(id, right)))


def _measure_scale(loss: Loss, q: AbstractVariationalFamily, data: Dataset) -> Array:
    """The KL's weight: as `q(u)` collapses, the KL alone grows, like `log(precision) / 2`."""
    scale = _weight_of_kl(loss, q, data)
    return scale if not is_traced(scale) and float(scale) else _or_by_rows(scale, loss, q, data)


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
