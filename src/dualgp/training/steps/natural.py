"""A natural step on the sites, and an optimiser's on the hyperparameters."""

from collections.abc import Callable
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from dualgp._data.dataset import Dataset
from dualgp._numerics.arrays import AnyArray, ArrayLike
from dualgp._numerics.linalg import Cholesky
from dualgp._numerics.programs import Program
from dualgp._sparse.basis import Basis
from dualgp._sparse.sites import Sites
from dualgp.natural_gradients.ascent import Ascent
from dualgp.natural_gradients.step import (
    StepInfo,
    as_floor,
    as_rate,
    natural_loss,
    require_unfrozen,
    update_sites,
)
from dualgp.objectives.bounds import check_model_and_data
from dualgp.objectives.losses import Objective
from dualgp.parameters import rewrap
from dualgp.training.steps.base import AbstractState, AbstractStep, Reader
from dualgp.training.steps.optimisers import Optax, Optimiser
from dualgp.variational_families.base import AbstractVariationalFamily

#: A number from 0 to 1, or a schedule from the iteration to one.
type Rate = ArrayLike | Callable[..., ArrayLike]


class NaturalGradientState(AbstractState):
    """`sites` are whitened by `factor`, the Cholesky factor of `Kzz` at `params`."""

    params: PyTree
    optimiser: PyTree
    factor: Cholesky
    sites: Sites


@final
class NaturalGradientStep(AbstractStep[NaturalGradientState]):
    """The step of `fit_natgrads`, for use in your own loop.

    Args:
        model: A variational family, to start from.
        train_data: The data or any one batch of it. It is checked against the model, and not kept.
        objective: As for `fit_natgrads`.
        optim: As for `fit_natgrads`.
        natgrad_lr: As for `fit_natgrads`.
        beta_floor: As for `natural_gradient_step`.
        keep_given: As for `fit_natgrads`.
        start_from: The rows by which the start is chosen, if not those of `train_data`.

    Example:
        >>> import jax, numpy as np, dualgp as gp
        >>> jax.config.update("jax_enable_x64", True)
        >>> x = np.linspace(-3, 3, 50)
        >>> data = gp.Dataset(x, np.sin(x))
        >>> model = gp.gps.Prior(gp.kernels.RBF()) * gp.likelihoods.Gaussian()
        >>> q = gp.variational_families.DualVariationalGaussian(model, x[::7])
        >>> step = gp.training.NaturalGradientStep(q, data)
        >>> state, info = jax.lax.scan(lambda state, _: step(state, data), step.init(), length=200)
        >>> print(step.model(state).marginals([np.pi / 2])[0].round(1))
        [1.]
    """

    optimiser: Optimiser
    natgrad_lr: AnyArray | Program
    decay: np.float64
    beta_floor: AnyArray | None
    carries_mean: bool = eqx.field(static=True)

    def __init__(
        self,
        model: AbstractVariationalFamily,
        train_data: Dataset,
        *,
        objective: Objective | None = None,
        optim: Optax | None = None,
        natgrad_lr: Rate | None = None,
        beta_floor: ArrayLike | None = None,
        keep_given: bool = False,
        start_from: Dataset | None = None,
    ):
        check_model_and_data(model, train_data, "train_data")
        model = rewrap(model)
        require_unfrozen(model)
        self.optimiser = Optimiser(optim, model, start_from or train_data, False, keep_given)
        self.loss = natural_loss(objective, self.start(), train_data)
        self.reader = None if objective is None else Reader(objective, train_data)
        # A constant is the default with no decay, so that the two share compiled code.
        self.decay = np.float64(1 / 400 if natgrad_lr is None else 0)
        rate = 0.1 if natgrad_lr is None else natgrad_lr
        self.natgrad_lr = Program(rate, np.int64(0)) if callable(rate) else as_rate(rate)
        self.beta_floor = as_floor(beta_floor, model, self.loss)
        # A Gaussian's steps are never shortened, so they undo a carry's error before it compounds.
        self.carries_mean = not model.likelihood.is_gaussian

    def _rate_at(self, iteration: Array, batch: Dataset) -> Array:
        if isinstance(self.natgrad_lr, Program):
            return jnp.asarray(self.natgrad_lr(iteration), jnp.float64)
        # Sites remember about 2 / rate batches, so the rate falls until that is all of the data.
        lowest = self.natgrad_lr / (1 + self.decay * iteration)
        return jnp.clip((batch.n - batch.padding) / batch.n_total, lowest, self.natgrad_lr)

    def initial_state(self) -> NaturalGradientState:
        coordinates = self.optimiser.coordinates
        params = coordinates.initial()
        basis = coordinates.sparse_model(params).factorise()
        sites = coordinates.start.sites(basis)
        optimiser = self.optimiser.init(params)
        return NaturalGradientState(jnp.zeros((), int), params, optimiser, basis.factor, sites)

    def advance(
        self, state: NaturalGradientState, batch: Dataset
    ) -> tuple[NaturalGradientState, StepInfo]:
        coordinates, scale = self.optimiser.coordinates, self.loss.scale(batch)
        ascent = Ascent(self.loss, coordinates.start, self._basis(state), batch)
        rate = self._rate_at(state.iteration, batch)
        update = update_sites(ascent, state.sites, rate, self.beta_floor)
        loss, gradient = coordinates.loss(state.params, ascent, update.bound, update.gradient)
        # While the sites lag far behind the data the gradient is huge and says little. At full
        # strength it would fill an adaptive optimiser's memory, and slow every later step.
        sites_move = rate + self._rate_at(state.iteration + 1, batch) > 0
        trust = jnp.where(sites_move, jnp.maximum(1.0, 2 * update.lag) ** -2, 1.0)
        gradient = jax.tree.map(lambda part: trust * part, gradient)
        params, optimiser = self.optimiser.step(state.params, state.optimiser, gradient, loss)
        mean = update.mean if self.carries_mean else None
        moved, sites = self._carry(update.sites, ascent.basis, params, mean)
        is_short = update.rate < rate
        info = StepInfo(scale * loss, update.rate, is_short, update.num_floored, trust / scale)
        return NaturalGradientState(
            state.iteration + 1, params, optimiser, moved.factor, sites
        ), info

    def model_of(self, state: NaturalGradientState) -> AbstractVariationalFamily:
        params = self.optimiser.result(state.params, state.optimiser)
        at = self._basis(state), state.sites
        at = at if params is state.params else self._carry(state.sites, at[0], params)
        return self.optimiser.coordinates.model(params).with_sites(*at)

    def start(self) -> AbstractVariationalFamily:
        return self.optimiser.coordinates.start

    def learned(self, state: NaturalGradientState) -> PyTree:
        return state.params, state.sites

    def _basis(self, state: NaturalGradientState) -> Basis:
        return Basis(self.optimiser.coordinates.sparse_model(state.params), state.factor)

    def _carry(
        self, sites: Sites, basis: Basis, params: PyTree, mean: Float[Array, "L M"] | None = None
    ) -> tuple[Basis, Sites]:
        moved = self.optimiser.coordinates.sparse_model(params).factorise()
        if mean is None:
            return moved, self.start().transport.carry(sites, basis, moved)
        return moved, self.start().transport.carry_about(sites, mean, basis, moved)
