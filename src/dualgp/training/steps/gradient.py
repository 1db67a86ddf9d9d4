"""An optimiser's step on every parameter."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from dualgp._data.dataset import Dataset
from dualgp._data.row_sums import Rows
from dualgp._numerics.jit import compiled
from dualgp._sparse.basis import Design
from dualgp._sparse.one_pass import one_pass
from dualgp._sparse.transport import Linearisation
from dualgp.natural_gradients.step import StepInfo
from dualgp.objectives.bounds import check_model_and_data, conjugate_sites
from dualgp.objectives.losses import Loss, check_sign, recognise
from dualgp.parameters import log_prior, rewrap, trainable_mask
from dualgp.training.steps.base import AbstractStep, plain_info
from dualgp.training.steps.optimisers import Optimiser
from dualgp.variational_families.base import AbstractVariationalFamily
from dualgp.variational_families.moments import WhitenedVariationalGaussian


class GradientState(eqx.Module):
    iteration: Array
    params: Any
    optimiser: Any


class GradientStep(AbstractStep):
    """The step of `fit`, which documents the arguments, for use in your own loop."""

    optimiser: Optimiser
    loss: Loss
    original: AbstractVariationalFamily | None
    collapsed_on: Dataset | None

    def __init__(self, model: Any, train_data: Any, *, objective: Any = None, optim: Any = None):
        check_model_and_data(model, train_data, "train_data")
        model = rewrap(model)
        self.loss = recognise(objective, model, train_data)
        is_free = jax.tree.leaves(trainable_mask(model.stored_nodes()))
        moves_q = any(is_free) and not self.loss.is_collapsed
        if moves_q and model.stores_sites:
            raise TypeError(
                "fit takes plain gradient steps, which do not keep the sites of a "
                "DualVariationalGaussian valid. Use fit_natgrads or fit_lbfgs."
            )
        if not self.loss.is_collapsed:
            check_sign(self.loss, model, train_data)
        # Steps of one size cannot suit the moments of u, whose scales span those of Kzz.
        optimiser = Optimiser(optim, model, moves_q)
        is_unit_free = optimiser.coordinates.units is not None
        whitens = is_unit_free and moves_q and all(is_free) and self.loss.custom is None
        self.original = model if whitens else None
        self.collapsed_on = train_data if self.loss.is_collapsed and all(is_free) else None
        if whitens:
            model = _convert(model, WhitenedVariationalGaussian(model.model, model.inducing_inputs))
            optimiser = Optimiser(optim, model, moves_q)
        self.optimiser = optimiser

    def start(self) -> AbstractVariationalFamily:
        return self.original or self.optimiser.coordinates.start

    def learned(self, state: Any) -> Any:
        return state.params

    def initial_state(self) -> GradientState:
        params = self.optimiser.coordinates.initial()
        return GradientState(jnp.zeros((), int), params, self.optimiser.init(params))

    def advance(self, state: Any, batch: Dataset) -> tuple[GradientState, StepInfo]:
        is_plain = self.loss.term is not None and not self.loss.is_collapsed
        has_closed_form = is_plain and not self.start().stores_sites
        differentiate = self._in_one_pass if has_closed_form else self._by_autodiff
        loss, gradient = differentiate(state.params, batch)
        moved = self.optimiser.step(state.params, state.optimiser, gradient)
        return GradientState(state.iteration + 1, *moved), plain_info(loss)

    def _by_autodiff(self, params: Any, batch: Dataset) -> tuple[Array, Any]:
        def total(params: Any) -> Array:
            q = self.optimiser.coordinates.model(params)
            return self.loss(q, batch) - self.loss.scale * log_prior(q)

        return jax.value_and_grad(total)(params)

    def _in_one_pass(self, params: Any, batch: Dataset) -> tuple[Array, Any]:
        assert self.loss.term is not None
        coordinates, scale = self.optimiser.coordinates, self.loss.scale
        q, basis = coordinates.model(params), coordinates.hyperparameters(params).factorise()
        point = Linearisation.at(basis, q.posterior(basis))
        result = one_pass(Design(basis, Rows.of(batch)), point, self.loss.term, q.transport)

        def tangent_loss(params: Any) -> Array:
            """Has the loss's gradient in `q(u)`: the target sites stand in for the rows."""
            posterior = coordinates.model(params).posterior(basis)
            return scale * (posterior.kl() - result.target.expected_log(posterior))

        loss, gradient = coordinates.loss(params, result.bound, result.gradient, scale)
        return loss, jax.tree.map(jnp.add, gradient, jax.grad(tangent_loss)(params))

    def model_of(self, state: Any) -> AbstractVariationalFamily:
        q = self.optimiser.coordinates.model(state.params)
        if self.original is not None:
            return _convert(q, self.original)
        if self.collapsed_on is None:
            return q
        # The collapsed bound never looks at q(u), so the one that it stands for is put in here.
        basis = q.hyperparameters().factorise()
        return q.with_sites(basis, conjugate_sites(Design(basis, Rows.of(self.collapsed_on)))[1])


@compiled
def _convert(q: AbstractVariationalFamily, like: AbstractVariationalFamily) -> Any:
    """`q` in the family of `like`."""
    basis = q.hyperparameters().factorise()
    like = eqx.tree_at(lambda q: (q.model, q.inducing_inputs), like, (q.model, q.inducing_inputs))
    return like.with_sites(basis, q.sites(basis))
