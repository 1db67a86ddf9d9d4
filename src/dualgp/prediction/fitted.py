"""The one interface of every fitted model."""

import abc
from typing import ClassVar, final

import equinox as eqx
import jax
from jaxtyping import Array, Float, PyTree

from dualgp._data.dataset import Dataset
from dualgp._numerics.arrays import (
    AnyArray,
    ArrayLike,
    Integer,
    Key,
    as_columns,
    to_device,
)
from dualgp._numerics.frames import Names, require_names
from dualgp._numerics.jit import compiled
from dualgp._numerics.modules import Module
from dualgp._sparse.basis import Basis
from dualgp._sparse.posterior import Posterior
from dualgp.distributions import Marginals
from dualgp.gps import JointModel, Prior
from dualgp.likelihoods import AbstractLikelihood, Binomial
from dualgp.likelihoods.predictive import Predictive
from dualgp.parameters import freeze_inside
from dualgp.prediction.conditioned import ConditionedPosterior
from dualgp.prediction.joint import LatentGaussian
from dualgp.prediction.samples import DEFAULT_NUM_FEATURES, FunctionSamples


class AbstractFittedModel(Module):
    """What every training function returns: a variational family, or an exact or neighbour model.

    Attributes:
        model: `prior * likelihood`, with its hyperparameters.
        input_names: The names of the input columns, if it was given a frame, or `None`.
    """

    model: JointModel
    input_names: Names = eqx.field(static=True, default=None, init=False)

    _keeps_rows: ClassVar[bool] = False

    @final
    def condition(self) -> ConditionedPosterior:
        """Factorise once, for predicting many times."""
        return conditioned(self)._replace(is_reused=True)

    @final
    def marginals(self, X: ArrayLike) -> tuple[Float[Array, "N *L"], Float[Array, "N *L"]]:
        """The latent mean and variance at each row: `(N,)`, or `(N, L)` for several latents.

        Args:
            X: `(N, D)` inputs, or `(N,)` for one column. A frame is matched by name.
        """
        return conditioned(self).marginals(X)

    @final
    def __call__(self, X: "ArrayLike | AbstractFittedModel") -> LatentGaussian | PyTree:
        """The joint Gaussian over the latent function.

        Args:
            X: `(N, D)` inputs, or `(N,)` for one column. A frame is matched by name.
        """
        if isinstance(X, AbstractFittedModel):
            return _labels_for(X, self)
        return conditioned(self)(X)

    @final
    def predict(self, X: ArrayLike) -> LatentGaussian:
        """`q(X)`, by GPJax's name for it.

        Args:
            X: As for `marginals`.
        """
        return self(X)

    @final
    def predict_y(
        self, X: ArrayLike, *, offset: ArrayLike | None = None, **options: ArrayLike
    ) -> Predictive:
        """The distribution of new observations.

        Args:
            X: `(N, D)` inputs, or `(N,)` for one column. A frame is matched by name.
            offset: Added to the latent function: one number, or one for each row and latent.
            **options: For the likelihood, such as the binomial's `trials`.
        """
        return conditioned(self).predict_y(X, offset=offset, **options)

    @final
    def components(self, X: ArrayLike) -> tuple[tuple[Array, Array], ...]:
        """For each summand of the kernel, in order: its `(mean, variance)`, shaped as `marginals`.

        The means and the prior's mean function add up to the latent mean. The variances do not add
        up, because the data can fix a sum more closely than its parts.

        Args:
            X: `(N, D)` inputs, or `(N,)` for one column. A frame is matched by name.

        Example:
            >>> import jax, dualgp as gp
            >>> jax.config.update("jax_enable_x64", True)
            >>> kernel = gp.kernels.Constant(2.0) + gp.kernels.RBF(1.0, 1.0)
            >>> model = gp.gps.Prior(kernel) * gp.likelihoods.Gaussian(1.0)
            >>> q, _ = gp.fit_exact(model=model, train_data=gp.Dataset([0], [4]), num_iters=0)
            >>> [float(mean[0].round(3)) for mean, variance in q.components([0.0])]
            [2.0, 1.0]
        """
        return conditioned(self).components(X)

    @final
    def gradients(self, X: ArrayLike) -> tuple[Float[Array, "N D *L"], Float[Array, "N D *L"]]:
        """The mean and variance of the latent function's slope: `(N, D)`, or `(N, D, L)`.

        The prior mean's slope is included. A column of levels has a slope of 0.

        Args:
            X: `(N, D)` inputs, or `(N,)` for one column. A frame is matched by name.

        Raises:
            ValueError: The kernel's functions have no derivative, as with `Matern12`.
        """
        return conditioned(self).gradients(X)

    @final
    def sample_functions(
        self, key: Key, num_samples: Integer, *, num_features: Integer = DEFAULT_NUM_FEATURES
    ) -> FunctionSamples:
        """Draws of the latent function, as one callable from `X` to `(num_samples, N)`.

        Args:
            key: A JAX random key.
            num_samples: The number of functions.
            num_features: Random features for the part of the prior that the inducing values leave
                unexplained. Means and variances are exact with any number.
        """
        return conditioned(self).sample_functions(key, num_samples, num_features=num_features)

    @final
    def check_data(self, data: Dataset, name: str = "data") -> None:
        """Raise unless this model can read `data`.

        Args:
            data: A `Dataset`. If it and the model both name their inputs, the names must agree.
            name: What errors call it.
        """
        if not isinstance(data, Dataset):
            raise TypeError(
                f"{name} must be a dualgp.Dataset(X, y), but got {type(data).__name__}."
            )
        require_names(f"{name}.X", data.input_names, self.input_names)
        source = "the training data" if self._keeps_rows else "inducing_inputs"
        if data.X.shape[1] != (expected := self.num_columns):
            raise ValueError(
                f"{name}.X has {data.X.shape[1]} columns, but {source} has {expected}. "
                "Give both the same columns."
            )
        if data.noise_stddev is not None and not (self._keeps_rows and self.likelihood.is_gaussian):
            raise ValueError(
                f"{name} has a noise_stddev, which only fit_exact and fit_neighbours take, with a "
                "Gaussian likelihood. Elsewhere, give noisier rows smaller weights."
            )
        self._open_model().check_observations(data)

    @final
    def for_data[Own: "AbstractFittedModel"](self: Own, data: Dataset) -> Own:
        """This model, ready to learn from `data`, whose `input_names` it takes if it has none.

        A part that was frozen whole comes back with its parameters frozen one by one.

        Args:
            data: A `Dataset` that has passed `check_data`.
        """
        names = self.input_names or data.input_names
        return self._replace(model=self._open_model(), input_names=names)

    @property
    def likelihood(self) -> AbstractLikelihood:
        """The model's likelihood. Any frozen parameters in it stay frozen."""
        return freeze_inside(freeze_inside(self.model).likelihood)

    @property
    def prior(self) -> Prior:
        """The model's prior. Any frozen parameters in it stay frozen."""
        return freeze_inside(freeze_inside(self.model).prior)

    @property
    @abc.abstractmethod
    def num_columns(self) -> int:
        """The number of input columns, `D`."""

    @abc.abstractmethod
    def _factorised(self) -> tuple[Basis, Posterior]:
        """What every prediction is made from."""

    def _open_model(self) -> JointModel:
        return freeze_inside(self.model)._replace(prior=self.prior, likelihood=self.likelihood)


@compiled
def conditioned(q: AbstractFittedModel) -> ConditionedPosterior:
    return ConditionedPosterior(*q._factorised(), input_names=q.input_names)


def _labels_for(params: PyTree, labels: PyTree) -> PyTree:
    """`optax.partition` takes a model of labels for a function, and calls it on the parameters."""
    by_path = dict(jax.tree.leaves_with_path(labels))
    return jax.tree.map_with_path(
        lambda path, _: next(label for own, label in by_path.items() if path[: len(own)] == own),
        params,
    )


def predictive_for(
    data: Dataset, likelihood: AbstractLikelihood, *marginals: AnyArray
) -> Predictive:
    """Of the rows of `data`, from their latent marginals: with offsets, trials and known noise."""
    data, (mean, variance) = data.on_host(), (as_columns("marginals", part) for part in marginals)
    mean = mean if data.offset is None else mean + data.offset
    # Gaussian noise adds up, wherever it is counted.
    variance = variance if data.noise_stddev is None else variance + data.noise_stddev**2
    options = {"trials": data.y[:, 1]} if isinstance(likelihood, Binomial) else {}
    return likelihood(Marginals(to_device(mean), to_device(variance)), **options)


def require_fitted(q: object) -> None:
    if not isinstance(q, AbstractFittedModel):
        raise TypeError(
            "The model must be a variational family, or what a training function returned first, "
            f"but got {type(q).__name__}."
        )
