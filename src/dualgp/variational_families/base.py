"""What every family shares. Each only says how its numbers map to and from the whitened form."""

import abc
from typing import ClassVar, final

import equinox as eqx
import jax
import numpy as np
import paramax
from jaxtyping import Array, Float, PyTree
from paramax import AbstractUnwrappable

from dualgp._data.tables import in_order
from dualgp._numerics.arrays import (
    AnyArray,
    ArrayLike,
    as_float,
    as_inputs,
    check_inputs,
    is_traced,
)
from dualgp._numerics.frames import names_of
from dualgp._numerics.jit import compiled
from dualgp._numerics.linalg import symmetrise, vecmat
from dualgp._sparse.basis import Basis, SparseModel
from dualgp._sparse.posterior import Posterior
from dualgp._sparse.sites import Sites
from dualgp._sparse.terms import Tap
from dualgp._sparse.transport import AbstractTransport
from dualgp.gps import JointModel
from dualgp.parameters import Learnable, Real, freeze_inside, is_wrapper, learnable
from dualgp.prediction.conditioned import ConditionedPosterior
from dualgp.prediction.fitted import AbstractFittedModel, conditioned

type Stored = tuple[Float[Array, "L M"], Float[Array, "L M M"]]
#: A value, or a paramax wrapper that gives one.
type Value = ArrayLike | AbstractUnwrappable

_MOST_ENTRIES = 2**28  # In one of the (L, M, M) arrays, of which training holds a dozen or more.
_MOST_INDUCING_VALUES = 2**18


class AbstractVariationalFamily(AbstractFittedModel):
    """A model, inducing inputs, and a Gaussian `q(u)` stored as one vector and one matrix.

    Every method works on wrapped and on unwrapped models.

    A family of your own declares two fields and names them in `stored_fields`, or inherits them
    from `AbstractMomentFamily`. It defines `posterior`, `store`, `stored_prior` and `transport`.
    Training works from those alone, so the other methods are final. To temper the KL divergence,
    weight it in the objective: `beta * q.prior_kl() - gp.objectives.row_sum(q, data)`.

    Args:
        model: `prior * likelihood`.
        inducing_inputs: `(M, D)`, or `(M,)` for one column. A frame's names become `input_names`.
        vector: `(M, L)` for `L` latent functions. The default is the prior's.
        matrix: `(M, M)` for one latent and `(L, M, M)` for several. The default is the prior's.

    Attributes:
        input_names: The names of the input columns, from the first frame that the model was given
            as inducing inputs or training data, or `None`.
    """

    inducing_inputs: Learnable = learnable(Real, "inducing_inputs")

    stored_fields: eqx.AbstractClassVar[tuple[str, str]]
    transport: eqx.AbstractClassVar[AbstractTransport]
    stores_sites: ClassVar[bool] = False
    #: Unless this is set, training keeps to what `store` can hold, such as a diagonal covariance.
    holds_any_gaussian: ClassVar[bool] = False

    def __init__(
        self,
        model: JointModel,
        inducing_inputs: Value,
        vector: Value | None = None,
        matrix: Value | None = None,
    ):
        if not isinstance(freeze_inside(model), JointModel):
            raise TypeError(f"model must be prior * likelihood, but got {type(model).__name__}.")
        self.model, self.input_names = model, names_of(inducing_inputs)
        self.inducing_inputs = self.checked_inducing_inputs(inducing_inputs)
        self._open_model().check_columns(self.num_columns)
        size, count = self.num_inducing, self.likelihood.num_latents
        shapes = (size, count), (size, size) if count == 1 else (count, size, size)
        if vector is None or matrix is None:
            prior_vector, prior_matrix = self.stored_prior()
            vector = prior_vector.T if vector is None else vector
            matrix = _for_users(prior_matrix) if matrix is None else matrix
        for name, value, shape in zip(self.stored_fields, (vector, matrix), shapes, strict=True):
            setattr(self, name, _with_shape(name, value, shape))

    @final
    def moments(self) -> tuple[Float[Array, "M L"], Float[Array, "*latents M M"]]:
        """The mean and covariance of the inducing values `u`."""
        return _moments(conditioned(self))

    @final
    def prior_kl(self) -> Float[Array, ""]:
        """`KL[q(u) || p(u)]`."""
        if isinstance(tap := self.stored_nodes()[0], Tap):
            return tap.answer(self, None, None)
        return _kl(conditioned(self).posterior)

    @final
    def checked_inducing_inputs(self, value: Value) -> Array | AbstractUnwrappable:
        """Valid inducing inputs for this model: a wrapper as it is, or else an `(M, D)` array.

        Args:
            value: The candidates. A frame is matched by name.
        """
        if isinstance(value, AbstractUnwrappable):
            Z = paramax.unwrap(value)
            if check_inputs("inducing_inputs", Z).shape != Z.shape:
                raise ValueError(f"Wrapped inducing_inputs must have shape (M, D), not {Z.shape}.")
        else:
            Z = as_inputs("inducing_inputs", in_order("inducing_inputs", value, self.input_names))
        _check_size(len(Z), self.likelihood.num_latents)
        if (
            self.prior.jitter == 0
            and not is_traced(Z)
            and len(np.unique(np.asarray(Z), axis=0)) < len(Z)
        ):
            raise ValueError(
                "With jitter=0, inducing_inputs that repeat make Kzz singular. Drop the repeats, "
                "or leave jitter out."
            )
        return value if isinstance(value, AbstractUnwrappable) else Z

    @property
    def num_inducing(self) -> int:
        """The number of inducing inputs, `M`."""
        return len(paramax.unwrap(self.inducing_inputs))

    @property
    def num_columns(self) -> int:
        """The number of input columns, `D`."""
        return paramax.unwrap(self.inducing_inputs).shape[1]

    @final
    def sparse_model(self) -> SparseModel:
        """The model and the inducing inputs, unwrapped."""
        return SparseModel(*paramax.unwrap((self.model, self.inducing_inputs)))

    @final
    def split[Own: "AbstractVariationalFamily"](self: Own) -> tuple[Own, Own]:
        """A copy with only `q(u)`, and one with only the rest."""
        mask = jax.tree.map(lambda _: False, self)
        return eqx.partition(self, eqx.tree_at(lambda q: q.stored_nodes(), mask, [True, True]))

    @final
    def nearest(self, basis: Basis, sites: Sites) -> Sites:
        """The sites of the `q(u)` that this family would store in place of some others.

        Args:
            basis: `self.sparse_model().factorise()`.
            sites: Whitened in that basis.
        """
        return sites if self.holds_any_gaussian else self.with_sites(basis, sites).sites(basis)

    @final
    def stored_nodes(self) -> list[PyTree]:
        """The vector and the matrix as they are held, wrappers included."""
        return [getattr(self, name) for name in self.stored_fields]

    @final
    def stored(self) -> Stored:
        """The vector and the matrix, unwrapped, each with a leading axis for the latents."""
        vector, matrix = paramax.unwrap(self.stored_nodes())
        return vector.T, matrix.reshape(-1, *matrix.shape[-2:])

    @final
    def with_sites[Own: "AbstractVariationalFamily"](self: Own, basis: Basis, sites: Sites) -> Own:
        """This family holding the `q(u)` of some sites.

        Args:
            basis: `self.sparse_model().factorise()`.
            sites: Whitened in that basis.
        """
        return self.with_stored(*self.store(basis, sites))

    @final
    def with_stored[Own: "AbstractVariationalFamily"](
        self: Own, vector: AnyArray, matrix: AnyArray
    ) -> Own:
        """The inverse of `stored`, which leaves the wrappers as they were.

        Args:
            vector: `(L, M)`.
            matrix: `(L, M, M)`.
        """
        values = vector.T, _for_users(matrix)
        fields = self.stored_nodes()
        filled = [jax.tree.map(lambda _, v=v: v, f) for f, v in zip(fields, values, strict=True)]
        return eqx.tree_at(lambda q: q.stored_nodes(), self, filled)

    @abc.abstractmethod
    def posterior(self, basis: Basis) -> Posterior:
        """`q(v)`, where `u = μ(Z) + chol(Kzz) v`.

        Args:
            basis: `self.sparse_model().factorise()`.
        """

    def sites(self, basis: Basis) -> Sites:
        """The Gaussian factor that turns the prior on `v` into `posterior(basis)`.

        Args:
            basis: As for `posterior`.
        """
        return Sites.of(self.posterior(basis))

    @abc.abstractmethod
    def store(self, basis: Basis, sites: Sites) -> Stored:
        """The inverse of `sites`: what `stored` should give to hold their `q(v)`.

        Args:
            basis: As for `posterior`.
            sites: Whitened in that basis.
        """

    @abc.abstractmethod
    def stored_prior(self) -> tuple[AnyArray, AnyArray]:
        """What `stored` gives when `q(u)` is the prior."""

    def _factorised(self) -> tuple[Basis, Posterior]:
        self.stored()  # A loss that is being read trips over its tap here, before any work is done.
        basis = self.sparse_model().factorise()
        return basis, self.posterior(basis)

    def _zeros(self) -> tuple[np.ndarray, np.ndarray]:
        size, count = self.num_inducing, self.likelihood.num_latents
        return np.zeros((count, size)), np.zeros((count, size, size))


@compiled
def _moments(given: ConditionedPosterior) -> tuple[Array, AnyArray]:
    sparse, lower = given.basis.sparse, given.basis.factor.lower
    root = given.posterior.root @ lower.mT
    mean = sparse.mean(sparse.Z) + vecmat(given.posterior.mean, lower.mT)
    return mean.T, _for_users(symmetrise(root.mT @ root))


_kl = compiled(Posterior.kl)


def _check_size(num_inducing: int, num_latents: int) -> None:
    if num_inducing == 0:
        raise ValueError("inducing_inputs has no rows. A model needs at least one.")
    values = num_latents * num_inducing
    if values * num_inducing > _MOST_ENTRIES or values > _MOST_INDUCING_VALUES:
        raise ValueError(
            f"M = {num_inducing:,} inducing inputs for L = {num_latents:,} latent function(s) is "
            f"past the limit: L x M x M can be at most {_MOST_ENTRIES:,}, and L x M at most "
            f"{_MOST_INDUCING_VALUES:,}. Use fewer inducing inputs, or fewer classes or outputs."
        )


def _for_users(matrices: AnyArray) -> AnyArray:
    return matrices[0] if len(matrices) == 1 else matrices


def _with_shape(name: str, value: PyTree, shape: tuple[int, ...]) -> Value:
    array = as_float(name, paramax.unwrap(value) if is_wrapper(value) else value)
    if not is_wrapper(value) and (*array.shape, 1) == shape:
        return array.reshape(shape)
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, but has shape {array.shape}.")
    return value
