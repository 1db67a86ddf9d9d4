"""The natural unit of each parameter, in which one size of step suits any data."""

from collections.abc import Callable
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
from jaxtyping import Array, Bool, Float, PyTree

from dualgp._initialise.groups import like
from dualgp._initialise.sample import Sample
from dualgp._initialise.slots import (
    by_name,
    check_names,
    fitted_to,
    is_movable,
    map_named,
    unwrapped,
)
from dualgp._initialise.start import on_the_host_if_known
from dualgp._numerics.arrays import AnyArray, as_float, current_numpy, spread_over, to_device
from dualgp._numerics.jit import hastily_compiled
from dualgp.clues import Clues, inside
from dualgp.inducing import grid_spacing
from dualgp.kernels.columns import active_columns
from dualgp.likelihoods.base import LOG_LINK_RADIUS, row_weights
from dualgp.mean_functions import Linear
from dualgp.parameters import PositiveReal, Real, inverse_softplus
from dualgp.variational_families import AbstractVariationalFamily


class Units(eqx.Module):
    """`sizes` has the shape of the trainable arrays. A line's bias is its value at `centre`.

    Constant targets say nothing of the kernel, and their evidence grows without limit as its
    variance vanishes. For them the kernel `is_held` at its start.
    """

    sizes: PyTree
    centre: Float[AnyArray, " D"]
    is_held: Bool[AnyArray, " K"]

    @staticmethod
    def of(q: AbstractVariationalFamily, params: PyTree, sample: Sample) -> "Units":
        """For the `params` of `q` that are trained."""
        with on_the_host_if_known(q, sample.rows):
            xp, rows = current_numpy(), sample.rows
            clues = Clues(rows.X, xp.nan_to_num(rows.y), row_weights(rows) * ~xp.isnan(rows.y))
            Z = as_float("inducing_inputs", paramax.unwrap(q.inducing_inputs))
            model, moves_inputs = unwrapped(q.model), isinstance(params.inducing_inputs, Real)
            moves_inputs = moves_inputs and is_movable(params.inducing_inputs)
            scales = _scales(model.prior.kernels, to_device(Z), moves_inputs)
            variance, reach = map(xp.asarray, scales)
            given = inside("model", _of_parts(q.model, model, xp.sqrt(variance), clues))
            given["inducing_inputs"] = xp.minimum(stride(Z), reach)[None]
            shapes = {name: n.raw.shape for name, n in by_name(params).items() if is_movable(n)}

            def sized(name: str, node: PyTree) -> PyTree:
                # Only a `Real` holds inducing inputs in the data's units.
                if name not in given or (name == "inducing_inputs" and not moves_inputs):
                    return node
                return node._replace(raw=xp.array(fitted_to(name, given[name], shapes[name])))

            sizes = map_named(sized, jax.tree.map(lambda _: np.ones(()), params))
            count, is_noise = len(model.prior.kernels), q.likelihood.noise_field is not None
            own = [sample.is_constant[min(k, rows.y.shape[1] - 1) :: count] for k in range(count)]
            return Units(sizes, clues.centre, xp.stack([part.all() & is_noise for part in own]))

    def removed(self, raw: PyTree) -> PyTree:
        logged = _map_nodes(PositiveReal, lambda raw: jnp.log(jax.nn.softplus(raw)), raw)
        return jax.tree.map(jnp.divide, _about(logged, self.centre), self.sizes)

    def restored(self, params: PyTree, first: PyTree) -> PyTree:
        """The inverse of `removed`. `first` has the stored arrays at the start."""
        scaled = _about(jax.tree.map(jnp.multiply, params, self.sizes), -self.centre)
        raw = _map_nodes(PositiveReal, lambda logged: inverse_softplus(jnp.exp(logged)), scaled)
        pairs = zip(self.is_held, first.model.prior.kernels, raw.model.prior.kernels, strict=True)
        kernels = [jax.tree.map(partial(jnp.where, held), old, new) for held, old, new in pairs]
        prior = raw.model.prior._replace(kernel=like(raw.model.prior.kernel, kernels))
        return raw._replace(model=raw.model._replace(prior=prior))


@hastily_compiled
def _scales(kernels: tuple, Z: Float[Array, "M D"], wants_reach: bool) -> tuple[Array, Array]:
    """Each kernel's variance, and for each column a distance over which they all stay alike.

    For an RBF kernel that is its lengthscale. It is less for a rough one, or within a short cycle.
    """
    reach, rows = jnp.full(Z.shape[1], jnp.inf), Z[spread_over(len(Z), 4)]
    for kernel in kernels if wants_reach else ():
        columns = np.array(active_columns(kernel, Z.shape[1]))
        reach = reach.at[columns].min(
            3 * kernel._reach(rows[:, columns], 0.05, jnp.ptp(Z, 0)[columns])
        )
    return jnp.stack([kernel.diagonal(Z).mean() for kernel in kernels]), reach


def _of_parts(model: PyTree, plain: PyTree, stddev: Float[AnyArray, " K"], clues: Clues) -> dict:
    """By the hooks of `plain`, which is `model` unwrapped."""
    xp, prior = current_numpy(), plain.prior
    stddev = xp.broadcast_to(stddev, plain.likelihood.num_latents)
    if (radius := plain.likelihood._fixed_radius) is not None:  # Such as that of a log link.
        stddev = xp.minimum(stddev, np.asarray(radius) / LOG_LINK_RADIUS)
    units = inside("likelihood", plain.likelihood.step_units(clues))
    for field in ("kernel", "mean_function"):
        parts, wrapped = (getattr(each, f"{field}s") for each in (prior, model.prior))
        for index, (part, own) in enumerate(zip(parts, wrapped, strict=True)):
            seen = clues.replace(variances=(stddev[index :: len(parts)].max() ** 2,))
            seen = part._own(seen) if field == "kernel" else seen
            seen = seen.replace(X=seen.X - seen.centre) if _is_centred(own) else seen
            name = f"{field}.{index}" if isinstance(getattr(prior, field), tuple) else field
            units |= inside(f"prior.{name}", part.step_units(seen))
    check_names(model, units)
    return units


def stride(Z: Float[AnyArray, "M D"]) -> Float[AnyArray, " D"]:
    """Between the spacing, which suits fine adjustments, and the spread, which a poor Z needs."""
    xp = current_numpy()
    spread = xp.where(Z.std(0) > 1e-14 * xp.abs(Z).max(0), Z.std(0), 1.0)
    return spread * min(1.0, grid_spacing(*Z.shape)) ** 0.5


def _is_centred(mean: object) -> bool:
    """Whether this is a line whose bias is free to make up for a change in any of its slopes."""
    parts: PyTree = (mean.weights, mean.bias) if isinstance(mean, Linear) else (None,)
    are_free = all(isinstance(part, Real) and is_movable(part) for part in parts)
    return are_free and parts[0].raw.shape[1:] == parts[1].raw.shape


def _about(params: PyTree, centre: Float[AnyArray, " D"]) -> PyTree:
    def moved(line: PyTree) -> PyTree:
        weights = line.weights.raw.reshape(len(centre), *line.bias.raw.shape)
        return line._replace(bias=line.bias._replace(raw=line.bias.raw + centre @ weights))

    prior = params.model.prior
    means = tuple(moved(mean) if _is_centred(mean) else mean for mean in prior.mean_functions)
    prior = prior._replace(
        mean_function=means if isinstance(prior.mean_function, tuple) else means[0]
    )
    return params._replace(model=params.model._replace(prior=prior))


def _map_nodes(kind: type, function: Callable, params: PyTree) -> PyTree:
    return jax.tree.map(
        lambda node: jax.tree.map(function, node) if isinstance(node, kind) else node,
        params,
        is_leaf=lambda node: isinstance(node, kind),
    )
