"""What every family shares. Each only says how its numbers map to and from the whitened form."""

import abc
import dataclasses
from typing import Any, ClassVar, TypeVar

import equinox as eqx
import jax
import numpy as np
import paramax
from jaxtyping import Array, Float, PyTree

from dualgp._data.dataset import Dataset
from dualgp._numerics.arrays import ArrayLike, as_float, as_inputs, check_inputs
from dualgp._numerics.jit import compiled
from dualgp._numerics.linalg import symmetrise, vecmat
from dualgp._sparse.basis import Basis, Hyperparameters
from dualgp._sparse.posterior import Posterior
from dualgp._sparse.sites import Sites
from dualgp._sparse.terms import Tap
from dualgp._sparse.transport import AbstractTransport
from dualgp.gps import JointModel, Prior
from dualgp.likelihoods import AbstractLikelihood
from dualgp.parameters import Learnable, Real, is_wrapper, learnable
from dualgp.prediction.conditioned import ConditionedPosterior
from dualgp.prediction.joint import LatentGaussian
from dualgp.prediction.samples import DEFAULT_NUM_FEATURES, FunctionSamples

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
    #: Unless this is set, training keeps to what `store` can hold, such as a diagonal covariance.
    holds_any_gaussian: ClassVar[bool] = False

    def condition(self) -> ConditionedPosterior:
        """Factorise once, for predicting many times."""
        return dataclasses.replace(_condition(self), is_reused=True)

    def marginals(self, X: ArrayLike) -> tuple[Float[Array, "N *L"], Float[Array, "N *L"]]:
        """The latent mean and variance at each row: `(N,)`, or `(N, L)` for several latents."""
        return _condition(self).marginals(X)

    def __call__(self, X: "ArrayLike | AbstractVariationalFamily") -> LatentGaussian | PyTree:
        """The joint Gaussian over the latent function at `X`."""
        if isinstance(X, AbstractVariationalFamily):
            return _labels_for(X, self)
        return _condition(self)(X)

    def predict(self, X: ArrayLike) -> LatentGaussian:
        """`q(X)`, by GPJax's name for it."""
        return self(X)

    def predict_y(self, X: ArrayLike, *, offset: ArrayLike | None = None, **options: Any) -> Any:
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
        if isinstance(tap := self.stored_nodes()[0], Tap):
            return tap.answer(self, None, None)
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
    def likelihood(self) -> AbstractLikelihood:
        """The model's likelihood. Any frozen parameters in it stay frozen."""
        return _opened(_opened(self.model).likelihood)

    @property
    def prior(self) -> Prior:
        """The model's prior. Any frozen parameters in it stay frozen."""
        return _opened(_opened(self.model).prior)

    @property
    def num_inducing(self) -> int:
        return len(jax.tree.leaves(self.inducing_inputs)[0])

    def hyperparameters(self) -> Hyperparameters:
        return Hyperparameters(*paramax.unwrap((self.model, self.inducing_inputs)))

    def with_hyperparameters(
        self, model: JointModel, inducing_inputs: PyTree
    ) -> "AbstractVariationalFamily":
        return eqx.tree_at(lambda q: (q.model, q.inducing_inputs), self, (model, inducing_inputs))

    def split(self) -> tuple["AbstractVariationalFamily"]:
        """A copy with only `q(u)`, and one with only the rest."""
        mask = jax.tree.map(lambda _: False, self)
        return eqx.partition(self, eqx.tree_at(lambda q: q.stored_nodes(), mask, [True, True]))

    def nearest(self, basis: Basis, sites: Sites) -> Sites:
        """The sites of the `q(u)` that this family would store for `sites`."""
        return sites if self.holds_any_gaussian else self.with_sites(basis, sites).sites(basis)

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


Family = TypeVar("Family", bound=AbstractVariationalFamily)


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


def _labels_for(params: PyTree, labels: PyTree) -> PyTree:
    """`optax.partition` takes a model of labels for a function, and calls it on the parameters."""
    by_path = dict(jax.tree.leaves_with_path(labels))
    return jax.tree.map_with_path(
        lambda path, _: next(label for own, label in by_path.items() if path[: len(own)] == own),
        params,
    )


def _opened(part: Any) -> Any:
    """A module that was frozen whole, as one whose parameters are frozen one by one."""
    while isinstance(part, paramax.NonTrainable):
        part = paramax.non_trainable(part.tree)
    return paramax.unwrap(part) if is_wrapper(part) else part


def _for_users(matrices: Any) -> Any:
    return matrices[0] if len(matrices) == 1 else matrices


def _with_shape(name: str, value: Any, shape: tuple[int, ...]) -> Any:
    array = as_float(name, paramax.unwrap(value) if is_wrapper(value) else value)
    if not is_wrapper(value) and (*array.shape, 1) == shape:
        return array.reshape(shape)
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, but has shape {array.shape}.")
    return value
