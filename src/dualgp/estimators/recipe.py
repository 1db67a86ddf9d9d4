"""The estimators' choice of training method, by size and likelihood."""

from typing import Any

import equinox as eqx
import numpy as np
import optax

from dualgp.arrays import bucket_size
from dualgp.dataset import Dataset
from dualgp.natural_gradients import natural_gradient_step, partition_variational
from dualgp.objectives import elbo, tight_elbo
from dualgp.training import fit_lbfgs, fit_natgrads, unit_free
from dualgp.variational_families import DualVariationalGaussian

_MOST_FOR_LBFGS = 2048  # Rows times latent functions. Beyond it, mini-batches get there sooner.
_MOST_AVERAGED = 65_536  # About how many rows the sites remember once their rate has decayed.


def train(
    q: DualVariationalGaussian, data: Dataset, num_iters: Any, seed: int, callback: Any
) -> tuple[Any, Any]:
    likelihood = q.model.likelihood
    bound = tight_elbo if likelihood.conjugate else elbo
    padded = data.padded(_shared_size(data.n))
    options: dict[str, Any] = {
        "model": q,
        "train_data": padded,
        "objective": lambda q, data: -bound(q, data),
        "callback": callback,
        "verbose": False,
    }
    batch_size = max(512, 2 * q.num_inducing)
    if padded.n * likelihood.num_latents <= _MOST_FOR_LBFGS or padded.n <= batch_size:
        return fit_lbfgs(**options, tolerance=3e-4, num_iters=num_iters)

    num_iters = num_iters or int(np.clip(padded.n // batch_size, 600, 5000))
    half = num_iters // 2
    # The hyperparameters come to rest just before the end, while the sites average ever more rows.
    step_size = optax.linear_schedule(0.05, 0.0, 1 + num_iters * 9 // 20, transition_begin=half)
    return fit_natgrads(
        **options,
        optim=unit_free(optax.adam(step_size, b2=0.99)),
        natgrad_lr=optax.exponential_decay(0.3, num_iters - half, 1 / 30, transition_begin=half),
        num_iters=num_iters,
        batch_size=batch_size,
        key=np.array([0, seed], np.uint32),
        check_every=max(1, num_iters // 12),
    )


def settle(q: DualVariationalGaussian, data: Dataset) -> Any:
    """Give sites that have only averaged recent batches one full step on all of a long table."""
    if data.n <= _MOST_AVERAGED:
        return q
    variational, hyper = partition_variational(q)
    padded = data.padded(_shared_size(data.n))
    return eqx.combine(natural_gradient_step(variational, hyper, padded, None, 1.0)[0], hyper)


def _shared_size(num_rows: int) -> int:
    """A size with room for `num_rows` that the other folds of a table are likely to share."""
    step = max(256, bucket_size(num_rows) // 16)
    return min(bucket_size(num_rows), -(-num_rows // step) * step)
