"""The natural-gradient step on `q(u)`, which is a convex combination of sites in every family."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from dualgp._data.dataset import Dataset
from dualgp._numerics.arrays import AnyArray, ArrayLike, as_float, is_traced, require
from dualgp._numerics.blas import with_one_blas_thread
from dualgp._numerics.jit import compiled
from dualgp._sparse.sites import LEAST_PRECISION, Sites, towards
from dualgp.natural_gradients.ascent import Ascent
from dualgp.natural_gradients.guard import Trial, guarded_step, is_gentle
from dualgp.objectives.bounds import check_model_and_data, require_family
from dualgp.objectives.losses import Loss, Objective, read_loss
from dualgp.parameters import trainable_mask
from dualgp.variational_families.base import AbstractVariationalFamily


class StepInfo(eqx.Module):
    """What a step did.

    Attributes:
        loss: The loss before the step.
        rate: The natural-gradient rate that was taken.
        shortened: Whether the guard took less than the rate asked for.
        num_floored: How many of the batch's `β` were raised to `beta_floor`.
        gradient_scale: What the loss's gradient was multiplied by, on its way to the optimiser: one
            over the loss's scale, and in `fit_natgrads` less while the sites lag behind the data.
    """

    loss: AnyArray
    rate: AnyArray
    shortened: AnyArray
    num_floored: AnyArray
    gradient_scale: AnyArray


class SiteUpdate(eqx.Module):
    """New sites, and the mean, the bound and its hyperparameter gradient at the old ones.

    `lag` is the mean relative growth of `q`'s precision that a full step would bring: about zero
    once the sites have caught up with the data, and infinite if the trust region cut the step.
    """

    sites: Sites
    bound: Float[Array, ""]
    gradient: PyTree
    rate: Float[Array, ""]
    num_floored: Array
    lag: Float[Array, ""]
    mean: Float[Array, "L M"]


def partition_variational(
    q: AbstractVariationalFamily,
) -> tuple[AbstractVariationalFamily, AbstractVariationalFamily]:
    """Split a model into `(variational, hyper)`, which `eqx.combine` joins again.

    Args:
        q: Any variational family. `variational` has its `q(u)`, and `hyper` has the rest.
    """
    require_family(q)
    return q.split()


def natural_gradient_step(
    variational: AbstractVariationalFamily,
    hyper: AbstractVariationalFamily,
    data: Dataset,
    objective: Objective | None,
    natgrad_lr: ArrayLike,
    *,
    beta_floor: ArrayLike | None = None,
    return_info: bool = False,
) -> tuple[AbstractVariationalFamily, AnyArray | StepInfo]:
    """One natural-gradient step on `q(u)`, shortened if it would not lower the loss.

    Args:
        variational: The first half of `partition_variational(q)`.
        hyper: The second half, which is held fixed.
        data: A `Dataset`; give a mini-batch its `n_total`.
        objective: The loss `(q, data) -> scalar`, or `None` for the negative ELBO.
        natgrad_lr: The rate, from 0 to 1.
        beta_floor: The least precision that a row may add to the dual family's sites, relative
            to the prior precision. The default is 1e-8 for the ELBO, and `-inf` turns it off.
        return_info: Return a `StepInfo` in place of the loss.

    Returns:
        The new `variational`, and the loss before the step.

    Example:
        For Gaussian noise, one full step reaches the best `q(u)`.

        >>> import equinox as eqx, jax, dualgp as gp
        >>> from dualgp.natural_gradients import natural_gradient_step, partition_variational
        >>> jax.config.update("jax_enable_x64", True)
        >>> model = gp.gps.Prior(gp.kernels.RBF()) * gp.likelihoods.Gaussian(1.0)
        >>> q = gp.variational_families.DualVariationalGaussian(model, [0.0])
        >>> variational, hyper = partition_variational(q)
        >>> data = gp.Dataset([0.0], [3.0])
        >>> variational, loss = natural_gradient_step(variational, hyper, data, None, 1.0)
        >>> print(eqx.combine(variational, hyper).marginals([0.0])[0].round(3))
        [1.5]
    """
    q = eqx.combine(variational, hyper)
    check_model_and_data(q, data)
    loss = natural_loss(objective, q, data)
    arguments = q, data, loss, as_rate(natgrad_lr), as_floor(beta_floor, q, loss)
    q, info = with_one_blas_thread(_step, q.num_inducing, *arguments)
    return q.split()[0], info if return_info else info.loss


def natural_loss(objective: Objective | None, q: AbstractVariationalFamily, data: Dataset) -> Loss:
    """`read_loss`, refusing what a natural step cannot descend."""
    require_unfrozen(q)
    loss = read_loss(objective, q, data)
    if loss.ignores_sites:
        raise ValueError(
            "objective does not depend on q(u), so it has no natural gradient. In place of "
            "collapsed_elbo use elbo here, or train with fit_lbfgs."
        )
    return loss


def require_unfrozen(q: AbstractVariationalFamily) -> None:
    for name in q.stored_fields:
        if not all(jax.tree.leaves(trainable_mask(getattr(q, name)))):
            raise ValueError(f"{name} is frozen, but this function exists to move it. Unfreeze it.")


def as_rate(natgrad_lr: ArrayLike) -> AnyArray:
    rate = as_float("natgrad_lr", natgrad_lr)
    if rate.ndim:
        raise ValueError(f"natgrad_lr must be one number, but has shape {rate.shape}.")
    require_rates(rate)
    return rate


def require_rates(rates: AnyArray, name: str = "natgrad_lr") -> None:
    reason = "A natural step mixes the old sites with new ones, and this is the new ones' share."
    require(name, rates, (rates >= 0) & (rates <= 1), "between 0 and 1", reason)


def as_floor(
    beta_floor: ArrayLike | None, q: AbstractVariationalFamily, loss: Loss
) -> AnyArray | None:
    """`None` where there is no floor."""
    can_apply = q.stores_sites and loss.term is not None
    if beta_floor is None:  # A Gaussian's β is exact, and a user's term may need a negative one.
        is_wanted = loss.term is not None and loss.term.is_elbo and not q.likelihood.is_gaussian
        return np.array(LEAST_PRECISION) if can_apply and is_wanted else None
    floor = as_float("beta_floor", beta_floor).reshape(())
    require("beta_floor", floor, floor < np.inf, "a finite number or -inf")
    if not can_apply and (is_traced(floor) or floor > -np.inf):
        raise ValueError(
            "beta_floor cannot apply here, so leave it out. It needs a DualVariationalGaussian, "
            "and an objective that is linear in one of the bounds or row_sum, and in q.prior_kl()."
        )
    return floor if can_apply else None


@compiled
def _step(
    q: AbstractVariationalFamily, data: Dataset, loss: Loss, rate: Array, floor: Array | None
) -> tuple[AbstractVariationalFamily, StepInfo]:
    basis, scale = q.sparse_model().factorise(), loss.scale(data)
    update = update_sites(Ascent(loss, q, basis, data), q.sites(basis), rate, floor)
    value = loss.penalty(q, data) - scale * update.bound
    info = StepInfo(value, update.rate, update.rate < rate, update.num_floored, 1 / scale)
    return q.with_sites(basis, update.sites), info


def update_sites(ascent: Ascent, sites: Sites, rate: Array, floor: AnyArray | None) -> SiteUpdate:
    """The step in whitened coordinates."""
    basis, family, posterior = ascent.basis, ascent.family, sites.posterior()
    result = ascent.at(sites, posterior, family.transport, floor)
    target, taken, is_far = result.target, rate, jnp.array(False)
    if not (ascent.is_elbo and family.likelihood.is_gaussian and floor is None):
        start = Trial(sites, posterior, result.bound)
        is_safe = ascent.is_elbo and is_gentle(basis, start, target, rate)
        step = guarded_step(
            basis, start, target, rate, lambda *at: (ascent.value(*at), None), result.lift, is_safe
        )
        taken, is_far = step.rate, step.is_far
    growth = jnp.vdot(posterior.covariance, target.matrix - sites.matrix)
    moved = family.nearest(basis, towards(sites, target, taken))
    lag = jnp.where(is_far, jnp.inf, growth / sites.vector.size)
    return SiteUpdate(
        moved, result.bound, result.gradient, taken, result.num_floored, lag, posterior.mean
    )
