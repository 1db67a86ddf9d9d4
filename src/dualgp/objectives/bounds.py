"""The bounds, and the checks of what they are called on."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import paramax
from jaxtyping import Array, Float

from dualgp._data.dataset import Dataset
from dualgp._data.row_sums import Rows
from dualgp._local import dense
from dualgp._numerics.blas import with_one_blas_thread
from dualgp._numerics.jit import compiled
from dualgp._numerics.programs import Program
from dualgp._sparse.basis import Design
from dualgp._sparse.terms import AbstractRowTerm, Collapsed, OwnTerm, Tap, Tight, Variational
from dualgp.gps import JointModel
from dualgp.likelihoods import AbstractLikelihood
from dualgp.parameters import freeze_inside
from dualgp.row_posteriors import ExactPosterior
from dualgp.variational_families import AbstractVariationalFamily, DualVariationalGaussian


def elbo(q: AbstractVariationalFamily, data: Dataset) -> Float[Array, ""]:
    """The evidence lower bound, in nats. Its gradient holds fixed whatever the family stores.

    Args:
        q: Any variational family.
        data: The rows. A mini-batch with its `n_total` gives an unbiased estimate.

    Example:
        >>> import jax, numpy as np, dualgp as gp
        >>> jax.config.update("jax_enable_x64", True)
        >>> model = gp.gps.Prior(gp.kernels.RBF()) * gp.likelihoods.Gaussian(1.0)
        >>> q = gp.variational_families.DualVariationalGaussian(model, [0.0, 1.0])
        >>> print(f"{gp.objectives.elbo(q, gp.Dataset([0.5], [0.0])):.3f}")  # -(log 2π + 1) / 2
        -1.419
    """
    check_model_and_data(q, data)
    return _evaluate(q, data, Variational())


def dual_elbo(q: DualVariationalGaussian, data: Dataset) -> Float[Array, ""]:
    """The ELBO with the sites held fixed, so that `q(u)` follows the prior (Adam et al., 2021).

    Args:
        q: The dual family.
        data: As for `elbo`.
    """
    require_sites("dual_elbo", q, "Use elbo.")
    return elbo(q, data)


def tight_elbo(q: AbstractVariationalFamily, data: Dataset) -> Float[Array, ""]:
    """Titsias's (2025) bound: never below the ELBO, and with the same best `q(u)`.

    Args:
        q: Any variational family, with a `Gaussian` likelihood.
        data: As for `elbo`.
    """
    _require_gaussian("tight_elbo", q, data)
    return _evaluate(q, data, Tight())


def collapsed_elbo(q: AbstractVariationalFamily, data: Dataset) -> Float[Array, ""]:
    """Titsias's (2009) bound: the ELBO at the best `q(u)`, whichever one `q` holds.

    Args:
        q: Any variational family, with a `Gaussian` likelihood.
        data: All of the rows.
    """
    _require_gaussian("collapsed_elbo", q, data)
    require_full_data("collapsed_elbo", data)
    if isinstance(tap := q.stored_nodes()[0], Tap):
        return tap.answer(q, data, Collapsed())
    return _computed(q.split()[1], data, Collapsed(), True)


def log_marginal_likelihood(model: JointModel, data: Dataset) -> Float[Array, ""]:
    """The exact log evidence for Gaussian noise, without parameter priors. It is differentiable.

    Args:
        model: `prior * likelihood`, with a `Gaussian` likelihood.
        data: All of the rows, up to 10,000.

    Example:
        >>> import jax, dualgp as gp
        >>> jax.config.update("jax_enable_x64", True)
        >>> model = gp.gps.Prior(gp.kernels.RBF()) * gp.likelihoods.Gaussian(1.0)
        >>> data = gp.Dataset([0.5], [0.0])
        >>> print(f"{gp.objectives.log_marginal_likelihood(model, data):.3f}")  # -log(4π) / 2
        -1.266
    """
    likelihood = check_joint_model("log_marginal_likelihood", model, data).likelihood
    if not likelihood.is_gaussian:
        raise TypeError(
            "log_marginal_likelihood has a closed form for the Gaussian likelihood only, but the "
            f"model has {type(likelihood).__name__}. The losses of fit_exact bound it."
        )
    dense.require_size("log_marginal_likelihood", data.n, likelihood.num_latents)
    return with_one_blas_thread(_evidence, data.n, model, data)


_evidence = compiled(lambda model, data: dense.evidence(paramax.unwrap(model), Rows.of(data)))


def check_joint_model(caller: str, model: JointModel, data: Dataset) -> ExactPosterior:
    """Raise unless `model` can be conditioned on all of `data`, and give it before it has been."""
    if not isinstance(freeze_inside(model), JointModel):
        raise TypeError(f"{caller} takes prior * likelihood, but got {type(model).__name__}.")
    if not isinstance(data, Dataset):
        raise TypeError(f"{caller} takes a dualgp.Dataset(X, y), but got {type(data).__name__}.")
    require_full_data(caller, data)
    q = ExactPosterior.before(model, data)
    q._open_model().check_columns(q.num_columns)
    q.check_data(data)
    return q


def row_sum(
    q: AbstractVariationalFamily, data: Dataset, term: Callable[..., Array] | None = None
) -> Float[Array, ""]:
    """A term summed over the rows, with their weights, and scaled up to `data.n_total`.

    `elbo` is `row_sum(q, data) - q.prior_kl()`. Any loss that is linear in one such sum and the KL
    trains as fast as it does.

    Args:
        q: Any variational family.
        data: As for `elbo`.
        term: `term(likelihood, y, mean, variance)` gives a value for each row, from `data.y` and
            the latent marginals with the offset added. Rows cannot see one another. The default is
            the expected log likelihood.

    Example:
        The log predictive density, and half of the KL (Jankowiak, Pleiss and Gardner, 2020):

        >>> import jax, numpy as np, dualgp as gp
        >>> jax.config.update("jax_enable_x64", True)
        >>> def predictive(likelihood, y, mean, variance):
        ...     return likelihood.log_tilted(y, mean, variance)
        >>> def loss(q, data):
        ...     return 0.5 * q.prior_kl() - gp.objectives.row_sum(q, data, predictive)
        >>> model = gp.gps.Prior(gp.kernels.RBF()) * gp.likelihoods.Gaussian(1.0)
        >>> q = gp.variational_families.DualVariationalGaussian(model, [0.0, 1.0])
        >>> print(f"{loss(q, gp.Dataset([0.5], [0.0])):.3f}")  # log(4π) / 2
        1.266
    """
    check_model_and_data(q, data)
    own = Variational() if term is None else _trace(term, q.likelihood, data)
    return _evaluate(q, data, own, with_kl=False)


def _trace(term: Callable[..., Array], likelihood: AbstractLikelihood, data: Dataset) -> OwnTerm:
    def at_row(likelihood: AbstractLikelihood, y: Array, *moments: Array) -> Array:
        value = term(likelihood, y[None], *(m if len(m) == 1 else m[None] for m in moments))
        if jnp.size(value) != 1:
            raise ValueError(f"term must give one value a row, but gave {jnp.size(value)}.")
        return jnp.asarray(value, float).reshape(())

    sizes = data.y.shape[1], likelihood.num_latents, likelihood.num_latents
    row = (jax.ShapeDtypeStruct((size,), float) for size in sizes)
    return OwnTerm(
        Program(
            at_row, eqx.filter_eval_shape(paramax.unwrap, likelihood), *row, differentiated=True
        )
    )


def _evaluate(
    q: AbstractVariationalFamily, data: Dataset, term: AbstractRowTerm, with_kl: bool = True
) -> Array:
    if not isinstance(tap := q.stored_nodes()[0], Tap):
        return _computed(q, data, term, with_kl)
    return tap.answer(q, data, term) - q.prior_kl() if with_kl else tap.answer(q, data, term)


@compiled
def _computed(
    q: AbstractVariationalFamily, data: Dataset, term: AbstractRowTerm, with_kl: bool
) -> Array:
    design = Design(q.sparse_model().factorise(), Rows.of(data))
    if isinstance(term, Collapsed):
        return term.bound(design, None)
    return (term.bound if with_kl else term.total)(design, q.posterior(design.basis))


def _require_gaussian(bound: str, q: AbstractVariationalFamily, data: Dataset) -> None:
    check_model_and_data(q, data)
    if not q.likelihood.is_gaussian:
        raise TypeError(
            f"{bound} is defined for the Gaussian likelihood only, but the model has "
            f"{type(q.likelihood).__name__}. Use elbo."
        )


def require_family(q: object) -> None:
    if not isinstance(q, AbstractVariationalFamily):
        raise TypeError(
            f"The model must be a variational family, but got {type(q).__name__}. Wrap it: "
            "dualgp.variational_families.DualVariationalGaussian(prior * likelihood, Z)."
        )


def check_model_and_data(q: AbstractVariationalFamily, data: Dataset, name: str = "data") -> None:
    require_family(q)
    q.check_data(data, name)


def require_sites(caller: str, q: AbstractVariationalFamily, remedy: str) -> None:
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
