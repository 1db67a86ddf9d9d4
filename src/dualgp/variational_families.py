"""Three ways to store `q(u)`. Each only says how its numbers map to and from the whitened form."""

import abc
import dataclasses
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
from jaxtyping import Array, Float

from dualgp.arrays import ArrayLike, as_float, as_inputs, check_inputs
from dualgp.compilation import compiled
from dualgp.dataset import Dataset
from dualgp.gps import JointModel
from dualgp.linalg import cholesky, matvec, symmetrise, vecmat
from dualgp.parameters import Learnable, LowerTriangular, Real, is_wrapper, learnable
from dualgp.posterior import Basis, Hyperparameters, Posterior
from dualgp.prediction import ConditionedPosterior, LatentGaussian
from dualgp.sampling import DEFAULT_NUM_FEATURES, FunctionSamples
from dualgp.sites import Sites
from dualgp.transports import AbstractTransport, HoldMoments, HoldSites, HoldWhitened

__all__ = [
    "AbstractVariationalFamily",
    "DualVariationalGaussian",
    "VariationalGaussian",
    "WhitenedVariationalGaussian",
]

Stored = tuple[Float[Array, "L M"], Float[Array, "L M M"]]


class AbstractVariationalFamily(eqx.Module):
    """A model, inducing inputs, and a Gaussian `q(u)` stored as one vector and one matrix.

    The vector has shape `(M, L)` for `L` latent functions. The matrix has shape `(M, M)` for one
    latent and `(L, M, M)` for several. Every method works on wrapped and on unwrapped models.
    """

    model: JointModel
    inducing_inputs: Learnable = learnable(Real, "inducing_inputs")

    stored_fields: eqx.AbstractClassVar[tuple[str, str]]
    transport: eqx.AbstractClassVar[AbstractTransport]
    stores_sites: ClassVar[bool] = False

    def condition(self) -> ConditionedPosterior:
        """Factorise once, for predicting many times."""
        return dataclasses.replace(_condition(self), is_reused=True)

    def marginals(self, X: ArrayLike) -> tuple[Float[Array, "N *L"], Float[Array, "N *L"]]:
        """The latent mean and variance at each row: `(N,)`, or `(N, L)` for several latents."""
        return _condition(self).marginals(X)

    def __call__(self, X: ArrayLike) -> LatentGaussian:
        """The joint Gaussian over the latent function at `X`."""
        return _condition(self)(X)

    def predict(self, X: ArrayLike) -> LatentGaussian:
        """`q(X)`, by GPJax's name for it."""
        return self(X)

    def predict_y(self, X: ArrayLike, *, offset: ArrayLike = None, **options: Any) -> Any:
        """The distribution of new observations. `options`, like `trials`, go to the likelihood."""
        return _condition(self).predict_y(X, offset=offset, **options)

    def sample_functions(
        self, key: Any, num_samples: Any, *, num_features: Any = DEFAULT_NUM_FEATURES
    ) -> FunctionSamples:
        """Draws of the latent function, as one callable from `X` to `(num_samples, N)`."""
        return _condition(self).sample_functions(key, num_samples, num_features=num_features)

    def moments(self) -> tuple[Float[Array, "M L"], Float[Array, "*latents M M"]]:
        """The mean and covariance of the inducing values `u`."""
        return _moments(_condition(self))

    def prior_kl(self) -> Float[Array, ""]:
        """`KL[q(u) || p(u)]`."""
        return _kl(_condition(self).posterior)

    def check_data(self, data: Any, name: str = "data") -> None:
        """Raise unless `data` is a `Dataset` that this model can read."""
        if not isinstance(data, Dataset):
            raise TypeError(
                f"{name} must be a dualgp.Dataset(X, y), but got {type(data).__name__}."
            )
        expected = jax.tree.leaves(self.inducing_inputs)[0].shape[-1]
        if data.X.shape[1] != expected:
            raise ValueError(
                f"{name}.X has {data.X.shape[1]} columns, but inducing_inputs has {expected}. "
                "Give both the same columns."
            )
        self.model.check_observations(data)

    @property
    def num_inducing(self) -> int:
        return len(jax.tree.leaves(self.inducing_inputs)[0])

    def hyperparameters(self) -> Hyperparameters:
        return Hyperparameters(*paramax.unwrap((self.model, self.inducing_inputs)))

    def stored_nodes(self) -> list:
        """The vector and the matrix as they are held, wrappers included."""
        return [getattr(self, name) for name in self.stored_fields]

    def stored(self) -> Stored:
        vector, matrix = paramax.unwrap(self.stored_nodes())
        return vector.T, matrix.reshape(-1, *matrix.shape[-2:])

    def with_sites(self, basis: Basis, sites: Sites) -> "AbstractVariationalFamily":
        """This family holding the `q(u)` of whitened `sites`."""
        return self.with_stored(*self.store(basis, sites))

    def with_stored(self, vector: Any, matrix: Any) -> "AbstractVariationalFamily":
        """The inverse of `stored`, which leaves the wrappers as they were."""
        values = vector.T, _for_users(matrix)
        fields = self.stored_nodes()
        filled = [jax.tree.map(lambda _, v=v: v, f) for f, v in zip(fields, values, strict=True)]
        return eqx.tree_at(lambda q: q.stored_nodes(), self, filled)

    @abc.abstractmethod
    def posterior(self, basis: Basis) -> Posterior:
        """`q(v)`, in a basis built from this family's own hyperparameters."""

    def sites(self, basis: Basis) -> Sites:
        return Sites.of(self.posterior(basis))

    @abc.abstractmethod
    def store(self, basis: Basis, sites: Sites) -> Stored:
        """The inverse of `sites`."""

    @abc.abstractmethod
    def stored_prior(self) -> tuple[Any, Any]:
        """What `stored` gives when `q(u)` is the prior."""

    def _initialise(self, model: Any, inducing_inputs: Any, vector: Any, matrix: Any) -> None:
        if not isinstance(model, JointModel):
            raise TypeError(f"model must be prior * likelihood, but got {type(model).__name__}.")
        if is_wrapper(inducing_inputs):
            Z = paramax.unwrap(inducing_inputs)
            if check_inputs("inducing_inputs", Z).shape != Z.shape:
                raise ValueError(f"Wrapped inducing_inputs must have shape (M, D), not {Z.shape}.")
        else:
            Z = inducing_inputs = as_inputs("inducing_inputs", inducing_inputs)
        if len(Z) == 0:
            raise ValueError("inducing_inputs has no rows. A model needs at least one.")
        model.check_columns(Z.shape[1])
        self.model, self.inducing_inputs = model, inducing_inputs
        size, count = len(Z), model.likelihood.num_latents
        shapes = (size, count), (size, size) if count == 1 else (count, size, size)
        given = [vector, matrix]
        if vector is None or matrix is None:
            prior_vector, prior_matrix = self.stored_prior()
            given[0] = prior_vector.T if vector is None else vector
            given[1] = _for_users(prior_matrix) if matrix is None else matrix
        for name, value, shape in zip(self.stored_fields, given, shapes, strict=True):
            setattr(self, name, _with_shape(name, value, shape))

    def _zeros(self) -> tuple[np.ndarray, np.ndarray]:
        size, count = self.num_inducing, self.model.likelihood.num_latents
        return np.zeros((count, size)), np.zeros((count, size, size))


class DualVariationalGaussian(AbstractVariationalFamily):
    """t-SVGP (Adam et al., 2021): `q(u) ∝ p(u) exp(λ1'ũ - ũ'Λ2 ũ / 2)`, with `ũ = u - μ(Z)`.

    `dual_vector` is `λ1` and `dual_matrix` is `Λ2`. Both start at zero, which is the prior.
    """

    dual_vector: Learnable = learnable(Real, "dual_vector")
    dual_matrix: Learnable = learnable(Real, "dual_matrix")

    stored_fields: ClassVar[tuple[str, str]] = ("dual_vector", "dual_matrix")
    transport: ClassVar[AbstractTransport] = HoldSites()
    stores_sites: ClassVar[bool] = True

    def __init__(
        self, model: Any, inducing_inputs: Any, dual_vector: Any = None, dual_matrix: Any = None
    ):
        self._initialise(model, inducing_inputs, dual_vector, dual_matrix)

    def sites(self, basis: Basis) -> Sites:
        return Sites(*self.stored()).transformed(basis.factor.upper)

    def posterior(self, basis: Basis) -> Posterior:
        return self.sites(basis).posterior()

    def store(self, basis: Basis, sites: Sites) -> Stored:
        solve = basis.factor.solve_upper
        return solve(sites.vector[..., None])[..., 0], symmetrise(solve(solve(sites.matrix).mT))

    def stored_prior(self) -> tuple[Any, Any]:
        return self._zeros()


class AbstractMomentFamily(AbstractVariationalFamily):
    """Stores a mean, and the lower Cholesky factor of a covariance."""

    variational_mean: Learnable = learnable(Real, "variational_mean")
    variational_root_covariance: Learnable = learnable(
        LowerTriangular, "variational_root_covariance"
    )

    stored_fields: ClassVar[tuple[str, str]] = ("variational_mean", "variational_root_covariance")

    def __init__(
        self,
        model: Any,
        inducing_inputs: Any,
        variational_mean: Any = None,
        variational_root_covariance: Any = None,
    ):
        self._initialise(model, inducing_inputs, variational_mean, variational_root_covariance)


class WhitenedVariationalGaussian(AbstractMomentFamily):
    """The moments of `v`, where `u = μ(Z) + chol(Kzz) v`. They start at the prior."""

    transport: ClassVar[AbstractTransport] = HoldWhitened()

    def posterior(self, basis: Basis) -> Posterior:
        mean, root = self.stored()
        return Posterior(mean, root, is_upper=False)

    def store(self, basis: Basis, sites: Sites) -> Stored:
        return _whitened_moments(sites)

    def stored_prior(self) -> tuple[Any, Any]:
        vector, matrix = self._zeros()
        return vector, matrix + np.eye(matrix.shape[-1])


class VariationalGaussian(AbstractMomentFamily):
    """SVGP (Hensman et al., 2013): the moments of `u` itself. They start at the prior."""

    transport: ClassVar[AbstractTransport] = HoldMoments()

    def posterior(self, basis: Basis) -> Posterior:
        mean, root = self.stored()
        centred = mean - basis.hyper.mean(basis.hyper.Z)
        solve = basis.factor.solve
        return Posterior(solve(centred[..., None])[..., 0], solve(root), is_upper=False)

    def store(self, basis: Basis, sites: Sites) -> Stored:
        mean, root = _whitened_moments(sites)
        lower = basis.factor.lower
        return basis.hyper.mean(basis.hyper.Z) + matvec(lower, mean), lower @ root

    def stored_prior(self) -> tuple[Any, Any]:
        return _prior_moments(self.model, self.inducing_inputs)


def _whitened_moments(sites: Sites) -> Stored:
    posterior = sites.posterior()
    return posterior.mean, cholesky(posterior.covariance).lower


@compiled
def _prior_moments(model: JointModel, inducing_inputs: Any) -> Stored:
    hyper = Hyperparameters(*paramax.unwrap((model, inducing_inputs)))
    mean, lower = hyper.mean(hyper.Z), hyper.factorise().factor.lower
    return mean, jnp.broadcast_to(lower, (len(mean), *lower.shape[1:]))


@compiled
def _condition(q: AbstractVariationalFamily) -> ConditionedPosterior:
    basis = q.hyperparameters().factorise()
    return ConditionedPosterior(basis, q.posterior(basis))


@compiled
def _moments(conditioned: ConditionedPosterior) -> tuple[Array, Array]:
    hyper, lower = conditioned.basis.hyper, conditioned.basis.factor.lower
    root = conditioned.posterior.root @ lower.mT
    mean = hyper.mean(hyper.Z) + vecmat(conditioned.posterior.mean, lower.mT)
    return mean.T, _for_users(symmetrise(root.mT @ root))


_kl = compiled(Posterior.kl)


def _for_users(matrices: Any) -> Any:
    return matrices[0] if len(matrices) == 1 else matrices


def _with_shape(name: str, value: Any, shape: tuple[int, ...]) -> Any:
    array = as_float(name, paramax.unwrap(value) if is_wrapper(value) else value)
    if not is_wrapper(value) and (*array.shape, 1) == shape:
        return array.reshape(shape)
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, but has shape {array.shape}.")
    return value
