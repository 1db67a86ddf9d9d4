"""The natural-gradient step on `q(u)`, which is a convex combination of sites in every family."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
from jaxtyping import Array, Float

from dualgp._data.dataset import Dataset
from dualgp._data.row_sums import Rows
from dualgp._numerics.arrays import ArrayLike, as_float, require
from dualgp._numerics.blas import with_one_blas_thread
from dualgp._numerics.jit import compiled
from dualgp._numerics.linalg import matvec, outer, symmetrise
from dualgp._sparse.basis import Basis, Design, Hyperparameters
from dualgp._sparse.one_pass import one_pass
from dualgp._sparse.posterior import Posterior
from dualgp._sparse.sites import Sites
from dualgp._sparse.transport import Linearisation
from dualgp.natural_gradients.guard import Trial, guarded_step, is_gentle
from dualgp.objectives.bounds import check_model_and_data, require_family
from dualgp.objectives.losses import Loss, check_sign, recognise
from dualgp.parameters import trainable_mask
from dualgp.variational_families.base import AbstractVariationalFamily


class StepInfo(eqx.Module):
    """What a step did.

    Attributes:
        loss: The loss before the step.
        rate: The natural-gradient rate that was taken.
        shortened: Whether the guard took less than the rate asked for.
        num_floored: How many of the batch's `β` were raised to `beta_floor`.
    """

    loss: Any
    rate: Any
    shortened: Any
    num_floored: Any


class SiteUpdate(eqx.Module):
    """New sites, and the bound and its gradient in the hyperparameters at the old ones.

    `lag` is the mean relative growth of `q`'s precision that a full step would bring: about zero
    once the sites have caught up with the data, and infinite if the trust region cut the step.
    """

    sites: Sites
    bound: Float[Array, ""]
    gradient: Any
    info: StepInfo
    lag: Float[Array, ""]


def partition_variational(q: Any) -> tuple[Any, Any]:
    """Split `q` into `(variational, hyper)`, which `eqx.combine` joins again."""
    require_family(q)
    mask = jax.tree.map(lambda _: False, q)
    where = lambda q: q.stored_nodes()  # noqa: E731
    return eqx.partition(q, eqx.tree_at(where, mask, [True, True]))


def natural_gradient_step(
    variational: Any,
    hyper: Any,
    data: Any,
    objective: Any,
    natgrad_lr: ArrayLike,
    *,
    beta_floor: ArrayLike = 1e-8,
    return_info: bool = False,
) -> tuple[Any, Any]:
    """One natural-gradient step on `q(u)`, shortened if it would not raise the bound.

    Args:
        variational: The first half of `partition_variational(q)`.
        hyper: The second half, which is held fixed.
        data: A `Dataset`; give a mini-batch its `n_total`.
        objective: The loss `(q, data) -> scalar`, or `None` for the negative ELBO.
        natgrad_lr: The rate, from 0 to 1.
        beta_floor: The least precision that a row may add to the dual family's sites, relative
            to the prior precision. `-inf` turns it off.
        return_info: Return a `StepInfo` in place of the loss.

    Returns:
        The new `variational`, and the loss before the step.
    """
    q = eqx.combine(variational, hyper)
    check_model_and_data(q, data)
    loss = natural_loss(objective, q, data)
    arguments = q, data, loss, as_rate(natgrad_lr), as_floor(beta_floor, q)
    q, info = with_one_blas_thread(_step, q.num_inducing, *arguments)
    return partition_variational(q)[0], info if return_info else info.loss


def natural_loss(objective: Any, q: AbstractVariationalFamily, data: Dataset) -> Loss:
    """`recognise`, refusing what a natural step cannot descend."""
    require_unfrozen(q)
    loss = recognise(objective, q, data)
    if loss.is_collapsed:
        raise ValueError(
            "collapsed_elbo does not depend on q(u), so it has no natural gradient. "
            "Use elbo here, or train with fit_lbfgs."
        )
    check_sign(loss, q, data)
    return loss


def require_unfrozen(q: AbstractVariationalFamily) -> None:
    for name in q.stored_fields:
        if not all(jax.tree.leaves(trainable_mask(getattr(q, name)))):
            raise ValueError(f"{name} is frozen, but this function exists to move it. Unfreeze it.")


def as_rate(natgrad_lr: ArrayLike) -> Any:
    rate = as_float("natgrad_lr", natgrad_lr)
    if rate.ndim:
        raise ValueError(f"natgrad_lr must be one number, but has shape {rate.shape}.")
    require_rates(rate)
    return rate


def require_rates(rates: Any, name: str = "natgrad_lr") -> None:
    reason = "A natural step mixes the old sites with new ones, and this is the new ones' share."
    require(name, rates, (rates >= 0) & (rates <= 1), "between 0 and 1", reason)


def as_floor(beta_floor: ArrayLike, q: AbstractVariationalFamily) -> Any:
    floor = as_float("beta_floor", beta_floor).reshape(())
    require("beta_floor", floor, floor < np.inf, "a finite number or -inf")
    return floor if q.stores_sites else None


@compiled
def _step(q: AbstractVariationalFamily, data: Dataset, loss: Loss, rate: Any, floor: Any) -> tuple:
    basis = q.hyperparameters().factorise()
    update = update_sites(q, basis, q.sites(basis), data, loss, rate, floor)
    return q.with_sites(basis, update.sites), update.info


def update_sites(
    family: AbstractVariationalFamily,
    basis: Basis,
    sites: Sites,
    data: Dataset,
    loss: Loss,
    rate: Float[Array, ""],
    beta_floor: Float[Array, ""] | None,
) -> SiteUpdate:
    """The step in whitened coordinates. `family` gives only the type and structure of `q`."""
    posterior = sites.posterior()
    if loss.term is None:
        bound, target, gradient, evaluate = _by_autodiff(
            family, basis, sites, posterior, data, loss
        )
        lift, num_floored = None, jnp.zeros((), int)
    else:
        term, design = loss.term, Design(basis, Rows.of(data))
        point = Linearisation.at(basis, posterior)
        result = one_pass(design, point, term, family.transport, beta_floor)
        bound, target, gradient = result.bound, result.target, result.gradient
        lift, num_floored = result.lift, result.num_floored

        def evaluate(sites: Sites, posterior: Posterior) -> tuple:
            return term.bound(design, posterior), None

    if loss.term is not None and basis.hyper.model.likelihood.is_gaussian:
        taken, is_far = rate, jnp.array(False)
    else:
        start = Trial(sites, posterior, bound)
        is_safe = loss.term is not None and is_gentle(basis, start, target, rate)
        step = guarded_step(basis, start, target, rate, evaluate, lift, is_safe)
        taken, is_far = step.rate, step.is_far
    growth = jnp.vdot(posterior.covariance, target.matrix - sites.matrix)
    return SiteUpdate(
        sites=sites.towards(target, taken),
        bound=bound,
        gradient=gradient,
        info=StepInfo(-loss.scale * bound, taken, taken < rate, num_floored),
        lag=jnp.where(is_far, jnp.inf, growth / sites.vector.size),
    )


def _by_autodiff(
    family: AbstractVariationalFamily,
    basis: Basis,
    sites: Sites,
    posterior: Posterior,
    data: Dataset,
    loss: Loss,
) -> tuple:
    """Minus a custom loss, the target of its true natural gradient, and its gradient."""

    def value_in(basis: Basis, sites: Sites) -> Float[Array, ""]:
        where = lambda q: (q.model, q.inducing_inputs)  # noqa: E731
        q = eqx.tree_at(where, paramax.unwrap(family), (basis.hyper.model, basis.hyper.Z))
        return -loss(q.with_sites(basis, sites), data)

    def moving(hyper_and_sites: tuple[Hyperparameters, Sites]) -> Float[Array, ""]:
        moved = hyper_and_sites[0].factorise()
        return value_in(moved, family.transport.carry(hyper_and_sites[1], basis, moved))

    value, (gradient, slope) = eqx.filter_value_and_grad(moving)((basis.hyper, sites))
    # Multiply by the inverse Fisher information, which in these coordinates is the precision.
    precision = sites.matrix + jnp.eye(sites.vector.shape[-1])
    matrix = (
        2 * precision @ symmetrise(slope.matrix + outer(slope.vector, posterior.mean)) @ precision
    )
    direction = Sites(matvec(precision, slope.vector), symmetrise(matrix)).recentred(posterior.mean)
    return value, sites + direction, gradient, lambda sites, _: (value_in(basis, sites), None)
