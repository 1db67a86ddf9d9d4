"""Gather the parts' proposals, and choose among them one kernel at a time."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, PyTree

from dualgp._data.dataset import Dataset
from dualgp._initialise.groups import Group, like
from dualgp._initialise.latents import Latents
from dualgp._initialise.sample import Sample
from dualgp._initialise.search import Regression, Scored, search
from dualgp._initialise.slots import Mask, Slots, Vector, unwrapped, widened
from dualgp._numerics.arrays import AnyArray, current_numpy, is_traced, spread_over
from dualgp.clues import Clues, Values, inside, joined
from dualgp.gps import JointModel, Prior
from dualgp.likelihoods import AbstractLikelihood, Gaussian
from dualgp.likelihoods.base import row_weights, total_log_density

_SWEEPS, _POLISHING_STEPS = 2, 24
_INDUCING_PRECISION = 1e3  # Relative to a row's, so that they have about the default jitter.
# A sample cannot show that no row has noise, and noise that is lost in rounding has no gradient.
_LEAST_NOISE = 1e-4


@dataclasses.dataclass(frozen=True)
class Freedom:
    """What a choice may change: nothing, unless it `may_move`, which is traced under `jit`."""

    may_move: PyTree
    keeps_given: bool

    def is_beaten(self, gain: PyTree, weights: AnyArray) -> PyTree:
        """Whether a start that has `gain` more nats than the given one is clearly better."""
        return self.may_move & (gain > 3 + 0.05 * weights.sum())


def chosen(
    model: JointModel, Z: AnyArray | None, sample: Sample, freedom: Freedom
) -> tuple[JointModel, JointModel]:
    """`model` with its unset parameters in their final shapes, and then with their values too."""
    likelihood = unwrapped(model.likelihood)
    scored = sample.scored(0 if Z is None else len(Z), is_local=Z is None)
    many, few = Latents.of(likelihood, sample, scored)
    y = many.rows.y
    of_likelihood = likelihood.propose(Clues(many.rows.X, y, row_weights(many.rows) + 0 * y))
    prior, of_means = _with_means_widened(model.prior, many)
    before = after = model._replace(prior=prior)
    left_out = []
    for group in (Group(model, index) for index in range(len(prior.kernels))):
        choice = _Choice(group.of(before), [of_means[i] for i in group.means], many, group)
        part, fitted = choice.made(few.regression(group.latents, sample.share), Z, freedom)
        before, after = group.into(before, choice.slots.tree), group.into(after, part)
        left_out.append(fitted)
    if likelihood.is_gaussian or not of_likelihood:
        return before, after
    f = current_numpy().hstack(left_out) + (0.0 if scored.offset is None else scored.offset)
    old, new = (widened(each.likelihood, of_likelihood[0]) for each in (before, after))
    new = _likeliest(new, of_likelihood, scored, f, freedom)
    return before._replace(likelihood=old), after._replace(likelihood=new)


def _with_means_widened(prior: Prior, seen: Latents) -> tuple[Prior, list[Sequence[Values]]]:
    means, proposals, latents = [], [], np.arange(seen.targets.shape[1])
    for index, mean in enumerate(prior.mean_functions):
        # A mean in a list is one function, however many latent functions share it.
        clues = seen.clues(latents[[index]] if isinstance(prior.mean_function, tuple) else latents)
        proposals.append(unwrapped(mean).propose(clues))
        means.append(widened(mean, proposals[-1][0]) if proposals[-1] else mean)
    return prior._replace(mean_function=like(prior.mean_function, means)), proposals


class _Choice:
    """The start of the `part` of a model that is one `group`."""

    def __init__(self, part: JointModel, of_means: list, seen: Latents, group: Group):
        self.seen, self.group = seen, group
        self.of_means = {f"prior.mean_function.{i}": each for i, each in enumerate(of_means)}
        self.clues, self.proposals = self._proposals(part, replaces_means=False)
        self.slots = Slots(widened(part, self.proposals[0]))
        self.num_moves = 1 + _SWEEPS * (len(self.slots.nodes) + len(self.proposals) - 1)
        self.raising = self._raising(part)
        self.can_tell = ~seen.is_flat(group.latents)

    def made(
        self, rows: Regression, Z: AnyArray | None, freedom: Freedom
    ) -> tuple[JointModel, Float[AnyArray, "n L"]]:
        """The part at its start, and each row's latent mean there, given the other rows."""
        xp, slots = current_numpy(), self.slots
        free, every = slots.is_unset & freedom.may_move, np.ones(len(slots.point), bool)
        best = self._searched(rows, self.proposals, slots.point, free)
        point, left_out = xp.asarray(best.point), best.left_out
        if not freedom.keeps_given and slots.has_given:
            # A given start is judged by where it leads, and not by how good it is already.
            reached = self._searched(rows, [{}], point, every)
            rival = self._searched(rows, self._proposals(slots.tree, True)[1], point, every)
            gain = xp.asarray(rival.value) - xp.asarray(reached.value)
            if Z is not None:  # But the inducing inputs must be able to follow it from the first.
                own, other = (self._unexplained(Z, rows, at) for at in (point, rival.point))
                gain += len(self.group.latents) * rows.weights.sum() * (own[1] - other[1])
            is_beaten = freedom.is_beaten(gain, rows.weights) & self.can_tell
            point, free = xp.where(is_beaten, rival.point, point), free | is_beaten
            left_out = xp.where(is_beaten, rival.left_out, left_out)
        if self.group.noise_field and (is_traced(free) or free.any()):
            noise = xp.asarray(unwrapped(slots.at(point).likelihood).obs_stddev)
            if Z is None:
                least = _LEAST_NOISE * (rows.share < 1) * xp.sqrt(self.clues.variances[1])
                noise = xp.where(noise < least, least, np.nan)
            else:
                noise = noise * xp.exp(_rounded(xp.log(self._unexplained(Z, rows, point)[0]) / 2))
            point = slots.changed(point, {"likelihood.obs_stddev": noise}, free)
        return slots.at(point, free & (point != slots.point)), left_out

    def _proposals(self, part: JointModel, replaces_means: bool) -> tuple[Clues, list[Values]]:
        """The kernel's are for what the means leave, at their own best guess."""
        xp, slots = current_numpy(), Slots(part)
        first = slots.proposed(joined(self.of_means)[0])
        moved = (slots.is_unset | replaces_means) & ~xp.isnan(first)
        prior = unwrapped(slots.at(first, moved).prior)
        count, latents = len(prior.mean_functions), self.group.latents
        means = [xp.asarray(mean(self.seen.rows.X)) for mean in prior.mean_functions]
        mean = xp.stack([means[i % count][:, i % means[i % count].shape[1]] for i in latents], 1)
        clues = self.seen.clues_for_kernel(latents, mean)
        of_noise = Gaussian().propose(clues.replace(variances=clues.variances[1:]))
        of_kernel = prior.kernel.propose(own := prior.kernel._own(clues))
        return own, joined({**self.of_means, "prior.kernel": of_kernel, "likelihood": of_noise})

    def _raising(self, part: JointModel) -> Vector:
        """The change that adds 1 to the means, as their proposals for constant targets show it."""
        xp, clues = current_numpy(), self.seen.clues(self.group.latents[:1])
        ones, means = clues.replace(targets=xp.ones_like(clues.targets)), part.prior.mean_functions
        firsts: list = [
            mean.propose(ones)[:1] if mean._is_linear else [] for mean in unwrapped(means)
        ]
        return xp.nan_to_num(
            self.slots.proposed(joined(dict(zip(self.of_means, firsts, strict=True)))[0])
        )

    def _searched(
        self, rows: Regression, proposals: list[Values], point: Vector, free: Mask
    ) -> Scored:
        """Over the `free` parameters. A given one's value at `point` is among its candidates."""
        xp, slots, (guess, *others) = current_numpy(), self.slots, proposals
        first = slots.changed(point, guess, free)
        is_given = free & ~slots.is_unset & (first != point)
        given = [xp.where(own & is_given, point, np.nan) for own in slots.masks()]
        raising = self.raising * (free if others else free & slots.is_unset)
        rows = dataclasses.replace(rows, has_free_level=xp.asarray(raising.any() & self.can_tell))
        # A sample can favour a proposal by chance, which all of the rows cannot.
        margin = xp.asarray(2 - 1.5 * rows.share)

        def polished(origin: Vector, moves: list[Vector]) -> Scored:
            kernel = unwrapped(slots.at(origin).prior.kernel)
            units = free * slots.units(inside("prior.kernel", kernel.step_units(self.clues)))
            table = self._table([origin, *moves * _SWEEPS])
            is_idle = xp.isnan(table).all(1) & (np.arange(len(table)) > 0)
            counts = xp.stack([(~is_idle).sum(), _POLISHING_STEPS * units.any()])
            counts = xp.where(self.can_tell, counts, np.array([1, 0]))
            table = table[xp.argsort(is_idle, stable=True)]
            return Scored(*map(xp.asarray, search(slots.tree, rows, table, units, counts, margin)))

        # A rough first guess can lose to a rival that it would beat once both were polished.
        best, rivals = polished(first, []), []
        if others:
            rivals.append(polished(first, given + [slots.changed(np.nan, v, free) for v in others]))
        if second := _second_guess(others):
            rivals.append(polished(slots.changed(first, second, free), []))
        for rival in rivals:
            is_better = rival.value > best.value + margin * (rows.share < 1)
            best = Scored(*(xp.where(is_better, *pair) for pair in zip(rival, best, strict=True)))
        unit = xp.nan_to_num(xp.sqrt(self.clues.variances[1]))
        return best._replace(point=best.point + unit * _rounded(best.shift / unit) * raising)

    def _table(self, moves: list[Vector]) -> Float[AnyArray, "K P"]:
        """Of one size for every search, so that they are compiled once."""
        return current_numpy().stack(moves + [np.nan * moves[0]] * (self.num_moves - len(moves)))

    def _unexplained(self, Z: AnyArray, rows: Regression, point: Vector) -> tuple:
        """What `Z` leaves, which a variational family takes for noise: its factor on the noise
        variance, and its cost in nats a row.

        With `Z` as the first rows, the rest of the Cholesky factor is that of what it leaves.
        """
        xp, size = current_numpy(), len(rows.X)
        count = min(len(Z), 3 * size // 4)
        X = xp.vstack([Z[spread_over(len(Z), count)], rows.X[: size - count]])
        weights = np.where(np.arange(size) < count, _INDUCING_PRECISION, 1.0)
        known = xp.concatenate([np.zeros(count), rows.known[: size - count]])
        probe = dataclasses.replace(rows, X=X, weights=weights, known=known)
        only_once = self._table([point]), 0 * point, np.array([1, 0]), np.zeros(())
        upper = xp.asarray(search(self.slots.tree, probe, *only_once).upper)
        factors, counts = (upper[count:, count:] ** 2).sum(0), rows.weights[: size - count] + 1e-300
        # The evidence has already paid for what the earlier rows would leave too.
        costs = xp.log(factors / xp.diagonal(upper)[count:] ** 2) / 2
        return counts @ factors / counts.sum(), counts @ costs / counts.sum()


def _second_guess(proposals: list[Values]) -> Values | None:
    """Of every part of a sum at once: one part can take what another explains better, for good."""
    by_part: dict[str, Values] = {}
    for values in proposals:
        by_part.setdefault(min(values, default="").rpartition(".")[0], values)
    parts = [values for part, values in by_part.items() if part.startswith("prior.kernel")]
    return {k: v for values in parts for k, v in values.items()} if len(parts) > 1 else None


def _rounded(value: PyTree) -> PyTree:
    """So that a start does not depend on a factorisation's last bits, which vary with threads."""
    return current_numpy().round(1024 * current_numpy().nan_to_num(value)) / 1024


def _likeliest(
    likelihood: AbstractLikelihood,
    proposals: Sequence[Values],
    rows: Dataset,
    f: Float[AnyArray, "n L"],
    freedom: Freedom,
) -> AbstractLikelihood:
    """Its own proposals are scored by its density at the latent values `f` of the `rows`.

    Those are too rough to overrule a value that was given.
    """
    xp, slots = current_numpy(), Slots(likelihood)
    free = slots.is_unset & freedom.may_move
    if not is_traced(free) and not free.any():
        return likelihood
    first = slots.changed(slots.point, proposals[0], free)
    points = xp.stack([slots.changed(first, values, free) for values in proposals])
    scores = xp.stack([total_log_density(unwrapped(slots.at(p)), rows, f) for p in points])
    point = points[xp.argmax(scores)]
    return slots.at(point, free & (point != slots.point))
