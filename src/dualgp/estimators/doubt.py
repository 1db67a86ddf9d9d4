"""On a tiny table, models whose hyperparameters are drawn from their posterior."""

import jax
import jax.numpy as jnp
import numpy as np
import paramax
from jaxtyping import Array, Float

from dualgp._data.dataset import Dataset
from dualgp._data.row_sums import Rows
from dualgp._inference.row_models import exact_posterior
from dualgp._initialise.slots import Slots
from dualgp._local import dense
from dualgp._numerics.blas import one_blas_thread
from dualgp._numerics.jit import hastily_compiled
from dualgp.gps import JointModel
from dualgp.parameters import log_prior
from dualgp.row_posteriors import ExactPosterior

#: Up to here the draws take less time than the fit. Beyond, their spread adds little.
MOST_ROWS = 64
_DRAWS, _THINNING = 32, 100
_TETHER = 4.0  # The deviation of a wide prior about the fit, for parameters that have no other.


def draws(q: ExactPosterior, data: Dataset) -> tuple[ExactPosterior, ...]:
    """By Metropolis steps from `q`, each on a few parameters and of a random size."""
    slots, rng, count = Slots(q.model), np.random.default_rng(0), _DRAWS * _THINNING
    if not (size := len(slots.point)) or not np.ptp(np.nan_to_num(data.y)):  # No scale to go by.
        return ()
    is_moved = rng.random((count, size)) < np.exp(rng.uniform(-np.log(size), 0, (count, 1)))
    is_moved[np.arange(count), rng.integers(size, size=count)] = True
    lengths = np.exp(rng.uniform(-2, 1, (count, 1))) / np.sqrt(is_moved.sum(1, keepdims=True))
    moves = lengths * is_moved * rng.normal(size=(count, size))
    with one_blas_thread():
        chain = np.asarray(_chain(q.model, data, moves, rng.exponential(size=count)))
    return tuple(exact_posterior(slots.at(p), data, None) for p in chain[::-_THINNING])


@hastily_compiled
def _chain(
    model: JointModel, data: Dataset, moves: Float[Array, "S P"], slacks: Float[Array, " S"]
) -> Float[Array, "S P"]:
    slots, rows = Slots(model), Rows.of(data)

    def step(state: tuple, draw: tuple) -> tuple:
        (point, value), (move, slack) = state, draw
        trial = point + jnp.where(jnp.isinf(value), 0.0, move)
        model = slots.at(trial)
        tether = jnp.sum((trial - slots.point) ** 2) / (2 * _TETHER**2)
        found = dense.evidence(paramax.unwrap(model), rows) + log_prior(model) - tether
        is_taken = found > value - slack
        state = jnp.where(is_taken, trial, point), jnp.where(is_taken, found, value)
        return state, state[0]

    return jax.lax.scan(step, (slots.point, -jnp.inf), (moves, slacks))[1]
