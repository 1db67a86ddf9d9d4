"""The bounds, and the checks of what they are called on."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from dualgp._data.dataset import Dataset
from dualgp._data.row_sums import Rows
from dualgp._numerics.jit import compiled
from dualgp._sparse.basis import Design, Projection
from dualgp._sparse.posterior import Moments
from dualgp._sparse.sites import Sites
from dualgp._sparse.terms import AbstractRowTerm, Tight, Variational, require_gaussian
from dualgp.variational_families.base import AbstractVariationalFamily


def elbo(q: Any, data: Any) -> Float[Array, ""]:
    """The evidence lower bound. Its gradient holds fixed whatever the family stores."""
    check_model_and_data(q, data)
    return uncollapsed_bound(q, data, Variational())


def dual_elbo(q: Any, data: Any) -> Float[Array, ""]:
    """The ELBO with the sites held fixed, so that `q(u)` follows the prior (Adam et al., 2021)."""
    require_sites("dual_elbo", q, "Use elbo.")
    return elbo(q, data)


def tight_elbo(q: Any, data: Any) -> Float[Array, ""]:
    """Titsias's (2025) bound for Gaussian noise: never below the ELBO, with the same best `q`."""
    check_model_and_data(q, data)
    Tight().check(q.model.likelihood)
    return uncollapsed_bound(q, data, Tight())


def collapsed_elbo(q: Any, data: Any) -> Float[Array, ""]:
    """Titsias's (2009) bound for Gaussian noise: the ELBO at the best `q(u)`, not at `q`'s."""
    check_model_and_data(q, data)
    require_gaussian("collapsed_elbo", q.model.likelihood)
    require_full_data("collapsed_elbo", data)
    return collapsed_bound(q, data)


@compiled
def uncollapsed_bound(q: AbstractVariationalFamily, data: Dataset, term: AbstractRowTerm) -> Array:
    basis = q.hyperparameters().factorise()
    return term.bound(Design(basis, Rows.of(data)), q.posterior(basis))


@compiled
def collapsed_bound(q: AbstractVariationalFamily, data: Dataset) -> Array:
    value, sites = conjugate_sites(Design(q.hyperparameters().factorise(), Rows.of(data)))
    return value + sites.log_normaliser()


def conjugate_sites(design: Design) -> tuple[Float[Array, ""], Sites]:
    """A Gaussian likelihood's expected log density given `v`: its value at zero, and the rest."""

    def visit(rows: Rows, projection: Projection) -> tuple:
        residual = projection.residual
        given_v = Moments(
            projection.mean, jnp.broadcast_to(residual, projection.mean.shape), residual
        )
        likelihood = design.basis.hyper.model.likelihood
        values, alpha, beta = Variational().derivatives(likelihood, rows, given_v)
        sites = Sites.tie(projection, rows.weight * alpha, rows.weight * beta)
        return (jnp.sum(rows.weight * values), sites), None

    return design.sum(visit)[0]


def require_family(q: Any) -> None:
    if not isinstance(q, AbstractVariationalFamily):
        raise TypeError(
            f"The model must be a variational family, but got {type(q).__name__}. Wrap it: "
            "dualgp.variational_families.DualVariationalGaussian(prior * likelihood, Z)."
        )


def check_model_and_data(q: Any, data: Any, name: str = "data") -> None:
    require_family(q)
    q.check_data(data, name)


def require_sites(caller: str, q: Any, remedy: str) -> None:
    require_family(q)
    if not q.stores_sites:
        raise TypeError(
            f"{caller} needs the sites of a DualVariationalGaussian, but got "
            f"{type(q).__name__}, which stores moments. {remedy}"
        )


def require_full_data(caller: str, data: Dataset) -> None:
    if data.is_batch:
        raise ValueError(
            f"{caller} needs all of the data at once, but got a mini-batch. Leave out n_total "
            "and pass batch_size=-1, or use elbo with fit_natgrads."
        )
