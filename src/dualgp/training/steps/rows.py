"""L-BFGS for the models that keep a site on each row."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, PyTree

from dualgp._data.dataset import Dataset
from dualgp._inference.row_models import Neighbourhoods, exact_posterior
from dualgp._numerics.jit import compiled
from dualgp.gps import JointModel
from dualgp.prediction.fitted import AbstractFittedModel
from dualgp.row_posteriors import ExactPosterior
from dualgp.training.steps.lbfgs import LBFGSState, LBFGSStep, restarted

_TRIALS_A_ROUND = 8
_MOMENTUM = 0.7


class ExactStep(LBFGSStep):
    """`coordinates` are those of a sparse family, of which only the hyperparameters are used."""

    data: Dataset

    def start(self) -> AbstractFittedModel:
        return ExactPosterior.before(self.coordinates.start.model, self.data)

    def factor_size(self) -> int:
        return self.data.n

    def model(self, state: LBFGSState) -> AbstractFittedModel:
        return exact_posterior(_joint_model(self.fixed(), state), self.data, state.best.warm_start)


class NeighbourStep(ExactStep):
    """Rounds of a few trials, between which the host finds neighbours and sweeps the sites."""

    host: Neighbourhoods | None = eqx.field(static=True)

    def fixed(self, loss: PyTree = None) -> "NeighbourStep":
        return self._replace(host=None)

    def is_done(self, state: LBFGSState) -> Array:
        return super().is_done(state) | (jnp.isfinite(state.recent_losses).sum() >= _TRIALS_A_ROUND)

    def renewed(self, state: LBFGSState) -> LBFGSState | None:
        assert self.host is not None
        losses, weights = np.asarray(state.recent_losses), self.data.on_host().weights
        count = self.data.n if weights is None else weights.sum()
        model, enough = _joint_model(self.fixed(), state), float(self.tolerance * count)
        last = state.best.warm_start
        onward = _carried_on(state)
        ahead = _joint_model(self.fixed(), onward)
        own = losses[np.isfinite(losses)]
        if fresh := self.host.next_round(ahead, onward.best.warm_start, own, enough):
            return restarted(eqx.tree_at(lambda state: state.best.warm_start, onward, fresh))
        if (audit := self.host.audit(model, last)) is None:
            return None
        # Noise that has vanished has no gradient to bring it back, so it starts again.
        start = self.coordinates.start
        model = model._replace(likelihood=start.likelihood)
        params = ravel_pytree(self.coordinates.of(start._replace(model=model)))[0]
        start_over = state.iteration, params, self.host.first_round(model, audit)
        return eqx.tree_at(
            lambda s: (s.iteration, s.best.params, s.best.warm_start), self.init(), start_over
        )

    def model(self, state: LBFGSState) -> AbstractFittedModel:
        assert self.host is not None
        model = _joint_model(self.fixed(), state)
        return self.host.posterior(model, state.best.warm_start)


def _carried_on(state: LBFGSState) -> LBFGSState:
    """Sites that are held fixed hold the hyperparameters back, so rounds are given momentum."""
    best = state.best
    if best.warm_start.previous is None:
        return state
    move = np.nan_to_num(np.asarray(best.params) - np.asarray(best.warm_start.previous))
    params = jax.device_put(np.asarray(best.params) + _MOMENTUM * move.clip(-1.0, 1.0))
    where = lambda s: (s.best.params, s.best.warm_start.previous)  # noqa: E731
    return eqx.tree_at(where, state, (params, best.params))


@compiled
def _joint_model(step: ExactStep, state: LBFGSState) -> JointModel:
    return step.coordinates.model(step._unravel(state.best.params)).model
