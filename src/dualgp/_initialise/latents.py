"""Any model, as regressions: of rough latent values on the inputs, one for each kernel."""

import dataclasses

import jax
import numpy as np
from jaxtyping import Float, PyTree

from dualgp._data.dataset import Dataset
from dualgp._initialise.sample import Sample
from dualgp._initialise.search import Regression
from dualgp._numerics.arrays import AnyArray, as_float, current_numpy
from dualgp.clues import Clues, weighted_mean
from dualgp.likelihoods import AbstractLikelihood
from dualgp.likelihoods.base import row_weights


@dataclasses.dataclass
class Latents:
    """The rough `targets` of some `rows`, without their offsets, and their `known` variance."""

    rows: Dataset
    targets: Float[AnyArray, "N L"]
    is_seen: Float[AnyArray, "N L"]
    known: Float[AnyArray, "N L"]
    has_units: bool

    @staticmethod
    def of(likelihood: AbstractLikelihood, sample: Sample, scored: Dataset) -> list["Latents"]:
        """Of the sample's rows and of the `scored` ones, both on the sample's scale."""
        xp, both = current_numpy(), (sample.rows, scored.replace(weights=np.zeros(scored.n)))
        rows = jax.tree.map(
            lambda *parts: xp.concatenate(parts) if parts[0].ndim else parts[0], *both
        )
        targets, known = (as_float("latent_targets", a) for a in likelihood.latent_targets(rows))
        # A latent function that has no rough values is taken to lie about zero.
        gap = likelihood.num_latents - targets.shape[1]
        offset = 0.0 if rows.offset is None else rows.offset[:, : targets.shape[1]]
        targets = xp.hstack([targets - offset, np.zeros((rows.n, gap))])
        known = known if rows.noise_stddev is None else known + rows.noise_stddev**2
        is_seen = xp.isfinite(targets)
        first = targets[xp.argmax(is_seen, axis=0), np.arange(targets.shape[1])]
        arrays = xp.where(is_seen, targets, xp.nan_to_num(first)), 1.0 * is_seen, known * is_seen
        cut, has_units = sample.rows.n, likelihood.noise_field is not None
        parts = (sample.rows, [a[:cut] for a in arrays]), (scored, [a[cut:] for a in arrays])
        return [Latents(own, t, seen, known, has_units) for own, (t, seen, known) in parts]

    def clues(self, latents: PyTree, mean: PyTree = 0.0) -> Clues:
        weights = row_weights(self.rows) * self.is_seen
        # Through a link, a latent function varies by about 1.
        weights = weights if self.has_units else weights / (1 + self.known)
        return Clues(self.rows.X, self.targets[:, latents] - mean, weights[:, latents])

    def is_flat(self, latents: PyTree) -> PyTree:
        return ~(self.clues(latents).scatter > 0).any()

    def clues_for_kernel(self, latents: PyTree, mean: Float[AnyArray, "N _"]) -> Clues:
        """What `mean` leaves. Its level is the kernel's to explain too, but is not noise."""
        xp, clues = current_numpy(), self.clues(latents, mean)
        scatter, level = clues.scatter.mean(), (clues.level**2).mean()
        if not self.has_units:
            known = weighted_mean(self.known[:, latents], clues.weights).mean()
            scatter = xp.minimum(scatter, xp.maximum(scatter - known, 1.0))
        whole = self.clues(latents)
        size = self.has_units * (whole.level**2).mean()
        least = xp.where(
            self.is_flat(latents), xp.where(size > 0, size, 1.0), 1e-12 * whole.scatter.mean()
        )
        scatter = xp.maximum(scatter, least)
        return clues.replace(variances=(scatter + level, scatter, scatter / 10, 10 * scatter))

    def regression(self, latents: PyTree, share: PyTree) -> Regression:
        targets, is_seen = self.targets[:, latents], self.is_seen[:, latents]
        weights = row_weights(self.rows)[:, 0] * is_seen.max(1)
        known, share = self.known[:, latents].mean(1), current_numpy().asarray(share)
        return Regression(
            self.rows.X, targets, latents, is_seen, weights, known, share, np.array(False)
        )
