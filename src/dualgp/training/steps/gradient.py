"""An optimiser's step on every parameter."""

from typing import final

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from dualgp._data.dataset import Dataset
from dualgp._initialise.start import has_unset
from dualgp._sparse.terms import elbo_sites
from dualgp.natural_gradients.ascent import Ascent
from dualgp.natural_gradients.step import StepInfo
from dualgp.objectives.bounds import check_model_and_data
from dualgp.objectives.losses import Objective, read_loss
from dualgp.parameters import log_prior, rewrap, trainable_mask
from dualgp.training.steps.base import AbstractState, AbstractStep, Reader, plain_info
from dualgp.training.steps.optimisers import Optax, Optimiser
from dualgp.variational_families.base import AbstractVariationalFamily


class GradientState(AbstractState):
    params: PyTree
    optimiser: PyTree


@final
class GradientStep(AbstractStep[GradientState]):
    """The step of `fit`, for use in your own loop as `NaturalGradientStep` is.

    Args:
        model: A moment family, to start from.
        train_data: The data or any one batch of it.
        objective: As for `fit`.
        optim: As for `fit`.
        keep_given: As for `fit_natgrads`.
        start_from: The rows by which the start is chosen, if not those of `train_data`.
    """

    optimiser: Optimiser
    collapsed_on: Dataset | None

    def __init__(
        self,
        model: AbstractVariationalFamily,
        train_data: Dataset,
        *,
        objective: Objective | None = None,
        optim: Optax | None = None,
        keep_given: bool = False,
        start_from: Dataset | None = None,
    ):
        check_model_and_data(model, train_data, "train_data")
        model = rewrap(model)
        self.loss = read_loss(objective, model.for_data(train_data), train_data)
        self.reader = None if objective is None else Reader(objective, train_data)
        is_free = jax.tree.leaves(trainable_mask(model.stored_nodes()))
        moves_q = any(is_free) and not self.loss.ignores_sites
        if moves_q and model.stores_sites:
            raise TypeError(
                "fit takes plain gradient steps, which do not keep the sites of a "
                "DualVariationalGaussian valid. Use fit_natgrads or fit_lbfgs."
            )
        has_best = all(is_free) and model.likelihood.is_gaussian and not train_data.is_batch
        self.collapsed_on = train_data if self.loss.ignores_sites and has_best else None
        self.optimiser = Optimiser(optim, model, start_from or train_data, moves_q, keep_given)
        if has_unset(model):  # Its shapes may have changed.
            self.loss = read_loss(objective, self.start(), train_data)

    def start(self) -> AbstractVariationalFamily:
        return self.optimiser.coordinates.start

    def learned(self, state: GradientState) -> PyTree:
        return state.params

    def initial_state(self) -> GradientState:
        params = self.optimiser.coordinates.initial()
        return GradientState(jnp.zeros((), int), params, self.optimiser.init(params))

    def advance(self, state: GradientState, batch: Dataset) -> tuple[GradientState, StepInfo]:
        is_plain = self.loss.term is not None and not self.loss.ignores_sites
        has_closed_form = is_plain and not self.start().stores_sites
        differentiate = self._in_one_pass if has_closed_form else self._by_autodiff
        (loss, gradient), scale = differentiate(state.params, batch), self.loss.scale(batch)
        moved = self.optimiser.step(state.params, state.optimiser, gradient, loss)
        return GradientState(state.iteration + 1, *moved), plain_info(scale * loss, scale)

    def _by_autodiff(self, params: PyTree, batch: Dataset) -> tuple[Array, PyTree]:
        def total(params: PyTree) -> Array:
            q = self.optimiser.coordinates.model(params)
            return self.loss(q, batch) / self.loss.scale(batch) - log_prior(q)

        return jax.value_and_grad(total)(params)

    def _in_one_pass(self, params: PyTree, batch: Dataset) -> tuple[Array, PyTree]:
        coordinates = self.optimiser.coordinates
        q, basis = coordinates.held(params), coordinates.sparse_model(params).factorise()
        ascent = Ascent(self.loss, q, basis, batch)
        result = ascent.at(None, q.posterior(basis), q.transport)

        def tangent_loss(params: PyTree) -> Array:
            """Has the loss's gradient in `q(u)`: the target sites stand in for the rows."""
            posterior = coordinates.held(params).posterior(basis)
            return posterior.kl() - result.target.expected_log(posterior)

        loss, gradient = coordinates.loss(params, ascent, result.bound, result.gradient)
        return loss, jax.tree.map(jnp.add, gradient, jax.grad(tangent_loss)(params))

    def model_of(self, state: GradientState) -> AbstractVariationalFamily:
        q = self.optimiser.coordinates.model(self.optimiser.result(state.params, state.optimiser))
        if self.collapsed_on is None:
            return q
        # The collapsed bound never looks at q(u), so the one that it stands for is put in here.
        ascent = Ascent(self.loss, q, q.sparse_model().factorise(), self.collapsed_on)
        return q.with_sites(ascent.basis, elbo_sites(ascent.design)[1])
