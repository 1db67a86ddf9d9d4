"""Score candidate starts by the evidence of a dense GP on a few rows, and polish the best."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import paramax
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PyTree

from dualgp._initialise.slots import Slots, Vector
from dualgp._local.observations import noisy
from dualgp._numerics.arrays import AnyArray
from dualgp._numerics.jit import hastily_compiled
from dualgp._numerics.linalg import cholesky
from dualgp.parameters import log_prior

# How far polishing is expected to move a parameter, in its own unit. A few rows cannot show that a
# column is idle, or that there is no signal, so they must not be allowed to say so for good.
_REACH = 1.5
_FIRST_STEP, _LONGEST_STEP, _GROWTH = 0.3, 1.0, 1.3
_ENOUGH = 0.3  # Nats that the next step could gain. Training does the rest.


class Regression(eqx.Module):
    """Rows on which some latent functions that share a kernel are seen through Gaussian noise.

    Attributes:
        latents: Which of the means' values are those of these latent functions.
        is_seen: 0 for a missing target, and otherwise 1.
        known: Noise variance that is added to that of the parts.
        share: The part of the data that these rows are, and so the weight of the priors.
        has_free_level: Whether each point is scored with the best shift of its mean.
    """

    X: Float[AnyArray, "n D"]
    targets: Float[AnyArray, "n L"]
    latents: Int[AnyArray, " L"]
    is_seen: Float[AnyArray, "n L"]
    weights: Float[AnyArray, " n"]
    known: Float[AnyArray, " n"]
    share: Float[AnyArray, ""]
    has_free_level: Bool[AnyArray, ""]


class Scored(NamedTuple):
    """A point, with the factor `upper` of the rows' covariance there, in units of their noise."""

    point: Array
    value: Array
    rescaled: Array  # The value if the kernel and the noise were both scaled to suit.
    shift: Array
    upper: Array
    left_out: Array  # Each target's mean, given the other rows.


class _Search(NamedTuple):
    done: Array
    best: Scored
    anchor: Array
    trial: Array
    steps: Array
    signs: Array


@hastily_compiled
def search(
    parts: PyTree,
    rows: Regression,
    moves: Float[AnyArray, "K P"],
    units: Vector,
    counts: Int[AnyArray, " 2"],
    margin: Float[AnyArray, ""],
) -> Scored:
    """From the first of `moves`, try some of the others, and then take some steps of Rprop.

    `parts` is a model with one kernel and Gaussian noise. `counts` is of the moves and the steps.
    A move has NaN for what it leaves alone, and is taken if it gains `margin` nats. The steps are
    sized by `units`, and follow the gradient's signs alone, so rounding cannot change them.
    """
    parts, rows, moves, units = _constant((parts, rows, moves, units))
    slots, num_moves = Slots(parts), counts[0]

    def advance(state: _Search) -> _Search:
        is_move, move = state.done < num_moves, moves[jnp.minimum(state.done, len(moves) - 1)]
        trial = jnp.where(is_move & ~jnp.isnan(move), move, state.best.point)
        anchor = jnp.where(state.done <= num_moves, trial, state.anchor)
        trial = jnp.where(state.done <= num_moves, trial, state.trial)
        scored, slope = _score(slots, rows, trial, ~is_move)
        distance = (trial - anchor) / (_REACH * jnp.where(units > 0, units, 1.0))
        scored = scored._replace(value=scored.value - jnp.sum(distance**2) / 2)
        # Or a lengthscale could win by standing in for noise that has yet to be tried.
        moves_up = scored.rescaled > state.best.rescaled + margin
        is_better = jnp.where(is_move, moves_up, scored.value > state.best.value) | (
            state.done == 0
        )
        best = jax.tree.map(lambda new, old: jnp.where(is_better, new, old), scored, state.best)

        slope = slope * units - distance / _REACH
        signs = jnp.where(jnp.abs(slope) > 1e-3, jnp.sign(slope), 0.0)
        turn = signs * state.signs
        steps = state.steps * jnp.where(turn > 0, _GROWTH, jnp.where(turn < 0, 0.5, 1.0))
        steps, signs = jnp.minimum(steps, _LONGEST_STEP), jnp.where(turn < 0, 0.0, signs)
        is_level = ~is_move & (jnp.abs(slope) @ steps < _ENOUGH)
        done = jnp.where(is_level, counts.sum(), state.done + 1)
        return _Search(done, best, anchor, trial + units * steps * signs, steps, signs)

    size, zeros = len(rows.X), jnp.zeros_like(units)
    worst, blank = jnp.array(-jnp.inf), jnp.zeros((size, size))
    best = Scored(moves[0], worst, worst, jnp.zeros(()), blank, jnp.zeros_like(rows.targets))
    first = _Search(jnp.zeros((), int), best, zeros, zeros, zeros + _FIRST_STEP, zeros)
    return lax.while_loop(lambda state: state.done < counts.sum(), advance, first).best


def _constant(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: lax.stop_gradient(leaf) if eqx.is_array(leaf) else leaf, tree)


def _score(slots: Slots, rows: Regression, point: Array, wants_slope: Array) -> tuple:
    """The log evidence, but for a constant, and its gradient if that is wanted."""
    width = rows.targets.shape[1]

    def system(point: Array) -> tuple:
        wrapped = slots.at(point)
        parts = paramax.unwrap(wrapped)
        noise = jnp.mean(parts.likelihood.obs_stddev**2) + rows.known
        root, mean = jnp.sqrt(rows.weights) / jnp.sqrt(noise), parts.prior.mean(rows.X).T
        errors = rows.is_seen * (rows.targets - mean[:, rows.latents % mean.shape[1]])
        matrix = noisy(parts.prior.gram(rows.X)[0], root, len(root))
        rest = rows.share * log_prior(wrapped) - width * rows.weights @ jnp.log(noise) / 2
        return (matrix, root[:, None] * errors, rest), root

    linearised: tuple = jax.vjp(system, point, has_aux=True)
    (matrix, errors, rest), pullback, root = linearised
    factor = cholesky(matrix[None])
    upper, inverse = factor.upper[0], factor.inverse_upper[0]
    whitened, ones = errors.T @ inverse, (root[:, None] * rows.is_seen).T @ inverse
    shift = rows.has_free_level * jnp.vdot(ones, whitened) / (jnp.vdot(ones, ones) + 1e-300)
    whitened -= shift * ones
    solved = inverse @ whitened.T
    value = rest - width * jnp.log(jnp.diagonal(upper)).sum() - jnp.sum(whitened**2) / 2

    def slope() -> Array:
        by_matrix = (solved @ solved.T - width * factor.inverse_of_product()[0]) / 2
        return pullback((by_matrix, -solved, jnp.ones(())))[0]

    kept = jnp.sum(inverse**2, axis=1) * jnp.where(root > 0, root, 1.0)
    count = width * rows.weights.sum()
    scale = jnp.sum(whitened**2) / count
    rescaled = value + count * (scale - 1 - jnp.log(scale)) / 2 - jnp.log(scale) ** 2
    value, rescaled = (jnp.where(jnp.isnan(v), -jnp.inf, v) for v in (value, rescaled))
    scored = Scored(point, value, rescaled, shift, upper, rows.targets - solved / kept[:, None])
    return scored, lax.cond(wants_slope, slope, lambda: jnp.zeros_like(point))
