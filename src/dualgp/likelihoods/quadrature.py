"""Integrals against a Gaussian, one row at a time; map them over rows with `jax.vmap`.

Gauss-Hermite nodes fail whenever the integrand has a feature narrower than the Gaussian, so the
rules here put their nodes where the feature is. Placing nodes is never differentiated: each rule
is accurate wherever its nodes lie, and so are its derivatives with the nodes held still.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from jaxtyping import Array, Float
from numpy.polynomial import hermite_e, legendre
from scipy.special import ndtri

type Scalar = Float[Array, ""]
type Number = Scalar | float
type Function = Callable[[Array], Array]
type Rule = tuple[Float[Array, " Q"], Float[Array, " Q"]]

_REACH = 7.0  # Standard deviations. The Gaussian has 3e-12 of its mass beyond.
_DEPTH = 36.0  # Nats below its peak at which a density is lost in rounding.
_FIRST_PANELS, _MAX_PANELS = 12, 44
_MOST_LATENTS_FOR_LINES = 4


class Bend(NamedTuple):
    """The one place where an integrand changes quickly, and how many nodes it needs.

    `width` is about the distance from `location` to the nearest singularity in the complex plane.
    Without one, `location` is only a guess, and the nodes are placed by adaptive subdivision.
    """

    location: Number
    width: Number | None = None
    num_nodes: int = 36


def expectation(function: Function, mean: Scalar, variance: Scalar, bend: Bend) -> Scalar:
    """E[function(f)] for f ~ N(mean, variance), where `function` is continuous."""
    if bend.width is None:
        stddev = _stddev(variance, 1e-12 / (1 + _sharpness(function, mean)[1]))
        at_mean = function(mean)

        def integrand(z: Scalar) -> Scalar:
            return (function(mean + stddev * z) - at_mean) * jnp.exp(-0.5 * z**2)

        low, high = _reach(integrand)
        z, weights = _adaptive(integrand, _edges(low, high, (bend.location - mean) / stddev))
    else:
        stddev = _stddev(variance, 1e-13 * bend.width**2)
        z, weights = _clustered(-_REACH, _REACH, _standardise(bend, mean, stddev))
    weights *= jnp.exp(-0.5 * z**2)
    return jnp.sum(weights * jax.vmap(function)(mean + stddev * z)) / jnp.sum(weights)


def log_expectation(log_function: Function, mean: Scalar, variance: Scalar, bend: Bend) -> Scalar:
    """log E[exp(log_function(f))] for f ~ N(mean, variance), however far out the mass lies.

    Derivatives in `mean` and `variance` act on the Gaussian alone, so they are moments of the
    product, and `log_function` need not be smooth.
    """
    slope, curvature = _sharpness(log_function, mean)
    stddev = _stddev(variance, 1e-9 / (1 + slope**2 + curvature))
    centre, scale = stop_gradient((mean, stddev))
    bend = _standardise(bend, centre, scale)

    def log_product(z: Scalar) -> Scalar:
        return log_function(centre + scale * z) - 0.5 * z**2

    low, high, peak = _bulk(log_product, bend.location)
    if bend.width is None:
        edges = _edges(low, high, bend.location)
        z, weights = _adaptive(lambda z: jnp.exp(log_product(z) - peak), edges)
    else:
        # The interval is longer than an expectation's, and EP divides errors by its power.
        z, weights = _clustered(low, high, bend._replace(num_nodes=2 * bend.num_nodes))
    moved = (centre - mean + scale * z) / stddev
    terms = jax.vmap(log_function)(centre + scale * z) - 0.5 * moved**2
    shift = stop_gradient(jnp.max(terms))
    total = jnp.sum(weights * jnp.exp(terms - shift))
    return shift + jnp.log(total * scale / (stddev * np.sqrt(2 * np.pi)))


def average(function: Function, log_density: Function, step: Number) -> Scalar:
    """The mean of `function`, which lies in [0, 1] and may jump near `step`, under a density.

    The density need not be normalised, but should have its mode near 0 and a scale near 1.
    """
    low, high, peak = _bulk(log_density, 0.0)
    z, weights = _adaptive(
        lambda z: jnp.exp(log_density(z) - peak) * (1 + function(z)), _edges(low, high, step)
    )
    weights *= jnp.exp(jax.vmap(log_density)(z) - peak)
    return jnp.sum(weights * jax.vmap(function)(z)) / jnp.sum(weights)


def cubature(mean: Float[Array, " L"], variance: Float[Array, " L"]) -> tuple[Array, np.ndarray]:
    """Fixed nodes `(Q, L)` and weights `(Q,)` for independent Gaussians."""
    z, weights = _standard_cubature(len(mean), 4096)
    return mean[None] + _stddev(variance, 1e-20)[None] * z, weights


def log_cubature(log_function: Function, mean: Array, variance: Array, suspect: Number) -> Scalar:
    """`log_expectation` for independent Gaussians, where f[0] may have a spike at `suspect`.

    A fixed grid serves if a turned copy of it agrees. If not, the density is sharp: it confines f
    to a thin ridge, which may curve or branch. An adaptive rule then runs along slanted lines,
    which cross such ridges, and leaves a far smoother function to integrate across the lines.
    That costs hundreds of grids, so map this over rows with `lax.map`, which can skip it.
    """
    size, stddev = len(mean), _stddev(variance, 1e-20)
    # An orthonormal basis whose first vector lies in no ridge of one latent, a sum or a difference.
    basis = np.linalg.qr(np.column_stack([0.7 ** np.arange(size), np.eye(size)[:, 1:]]))[0]
    nodes, weights = _standard_cubature(size, 4096)

    def at(z: Array | np.ndarray) -> Scalar:
        return log_function(mean + stddev * z)

    @jax.jit  # Traced once, though the rule across the lines calls it from several places.
    def along_line(across: Array) -> Scalar:
        origin = basis[:, 1:] @ jnp.atleast_1d(across)
        cut = ((suspect - mean[0]) / stddev[0] - origin[0]) / basis[0, 0]
        return _log_line(lambda t: at(origin + t * basis[:, 0]), cut)

    def sharp() -> Scalar:
        if size > _MOST_LATENTS_FOR_LINES:
            return _log_recentred(at, size, 4096)
        return (
            _log_line(along_line, 0.0) if size == 2 else _log_recentred(along_line, size - 1, 256)
        )

    plain, turned = (jax.nn.logsumexp(jax.vmap(at)(z), b=weights) for z in (nodes, nodes @ basis))
    return jax.lax.cond(jnp.abs(plain - turned) > 1e-5, sharp, lambda: plain)


def _log_line(log_function: Function, suspect: Number) -> Scalar:
    """log E[exp(log_function(z))] for z ~ N(0, 1), where the product may have several peaks."""

    def log_product(z: Scalar) -> Scalar:
        return log_function(z) - 0.5 * (z**2 + np.log(2 * np.pi))

    suspect = stop_gradient(suspect)
    low, high, peak = _bulk(log_product, suspect)
    # The zoom may pass over a second peak, so the whole Gaussian has panels too.
    whole = jnp.linspace(jnp.minimum(low, -_REACH), jnp.maximum(high, _REACH), 7)
    edges = jnp.hstack([whole, jnp.linspace(low, high, 5), jnp.clip(suspect, whole[0], whole[-1])])
    z, weights = _adaptive(lambda z: log_product(z) - peak, jnp.sort(edges), in_logs=True)
    return jax.nn.logsumexp(jax.vmap(log_product)(z), b=weights)


def _log_recentred(log_function: Function, size: int, num_nodes: int) -> Scalar:
    """log E[exp(log_function(z))] for z ~ N(0, I), by a cubature moved to the product's moments."""

    def log_ratios(centre: Array, root: Array, nodes: np.ndarray) -> Array:
        z = centre[None] + nodes @ root.T
        log_volume = jnp.sum(jnp.log(jnp.diag(root)))
        return jax.vmap(log_function)(z) + jnp.sum(nodes**2 - z**2, axis=1) / 2 + log_volume

    def move(state: tuple) -> tuple:
        centre, root, _, count = state
        nodes, weights = _standard_cubature(size, num_nodes // 4)
        ratios = jnp.maximum(stop_gradient(log_ratios(centre, root, nodes)), -1e300)
        # Tempered, so that many nodes keep some weight however far off or narrow the product is.
        power = 6 / jnp.maximum(6, jnp.max(ratios) - jnp.median(ratios))
        mass = jax.nn.softmax(power * ratios + np.log(weights))
        shift = mass @ nodes
        spread = (nodes.T * mass[None]) @ nodes - jnp.outer(shift, shift) + 0.01 * jnp.eye(size)
        going = (shift @ shift + jnp.sum((spread - jnp.eye(size)) ** 2) > 0.1) & (
            count < 8 * size**2
        )
        return centre + root @ shift, root @ jnp.linalg.cholesky(spread), going, count + 1

    start = (jnp.zeros(size), jnp.eye(size), jnp.array(True), 0)
    centre, root, _, _ = jax.lax.while_loop(lambda state: state[2], move, start)
    nodes, weights = _standard_cubature(size, num_nodes)
    return jax.nn.logsumexp(log_ratios(centre, root, nodes) + np.log(weights))


@functools.cache
def _standard_cubature(dimension: int, num_nodes: int) -> tuple[np.ndarray, np.ndarray]:
    """A product of Gauss-Hermite rules while that is affordable, and Sobol points beyond."""
    order = min(32, int((num_nodes + 0.5) ** (1 / dimension)))
    if order >= 4:
        z, weights = hermite_e.hermegauss(order)
        index = np.indices((order,) * dimension).reshape(dimension, -1).T
        return z[index], np.prod(weights[index] / weights.sum(), axis=1)
    from scipy.stats import qmc  # Takes half a second to import, and is seldom needed.

    z = ndtri(qmc.Sobol(dimension, seed=0).random(num_nodes))
    z = np.concatenate([z, -z])
    # With exactly unit covariance, the rule is exact for cubics.
    z = np.linalg.solve(np.linalg.cholesky(z.T @ z / len(z)), z.T).T
    return z, np.full(len(z), 1 / len(z))


def _stddev(variance: Float[Array, "*L"], floor: Number) -> Float[Array, "*L"]:
    """The root of a variance raised to `floor`, whose derivative stays that of the variance."""
    raised = stop_gradient(jnp.maximum(variance, floor))
    return jnp.sqrt(raised + (variance - stop_gradient(variance)))


def _sharpness(function: Function, at: Scalar) -> tuple[Scalar, Scalar]:
    """Rough sizes of the first two derivatives, by differences so that a kink counts."""
    step = 1e-3
    left, middle, right = _probe(function, at + np.array([-step, 0.0, step]))
    sizes = jnp.array([(right - left) / (2 * step), (left - 2 * middle + right) / step**2])
    slope, curvature = jnp.where(jnp.abs(sizes) < 1e100, jnp.abs(sizes), 0.0)
    return slope, curvature


def _standardise(bend: Bend, mean: Scalar, stddev: Scalar) -> Bend:
    width = None if bend.width is None else stop_gradient(bend.width / stddev)
    return Bend(stop_gradient((bend.location - mean) / stddev), width, bend.num_nodes)


def _probe(function: Function, points: Array | np.ndarray) -> Array:
    return stop_gradient(jax.vmap(function)(stop_gradient(jnp.asarray(points))))


def _clustered(low: Number, high: Number, bend: Bend) -> Rule:
    """The midpoint rule in t, where z = location + far * asinh(ratio * sinh(t)).

    The spacing grows geometrically away from the bend and then levels off, so the number of nodes
    needed grows only with the logarithm of the interval's length over the bend's width. The error
    falls exponentially with that number (Trefethen and Weideman 2014).
    """
    assert bend.width is not None
    far = (high - low) / 5
    ratio = jnp.sqrt(1 / (1 + (far / bend.width) ** 2))
    location = jnp.clip(bend.location, low - 4 * far, high + 4 * far)
    start, stop = _asinh(_sinh_cosh((jnp.array([low, high]) - location) / far)[0] / ratio)
    spacing = (stop - start) / bend.num_nodes
    sinh, cosh = _sinh_cosh(start + spacing * (np.arange(bend.num_nodes) + 0.5))
    # XLA would turn a division by the root into rsqrt, which is several times slower on a CPU.
    weights = spacing * far * jnp.sqrt((ratio * cosh) ** 2 / (1 + (ratio * sinh) ** 2))
    return location + far * _asinh(ratio * sinh), weights


# Only absolute accuracy matters for these two, and XLA's own cost four times as much.
def _sinh_cosh(x: Array) -> tuple[Array, Array]:
    half = 0.5 * jnp.exp(x)
    return half - 0.25 / half, half + 0.25 / half


def _asinh(x: Array) -> Array:
    return jnp.sign(x) * jnp.log(jnp.abs(x) + jnp.sqrt(1 + x**2))


def _reach(integrand: Function) -> tuple[Scalar, Scalar]:
    """Limits that hold the Gaussian, and the integrand too if it grows exponentially."""
    z = np.arange(-36.0, 37.0, 3.0)
    size = jnp.nan_to_num(jnp.abs(_probe(integrand, z)), posinf=0.0)
    matters = jnp.where(size > 1e-7 * jnp.max(size), z, 0.0)
    return jnp.minimum(matters.min() - 4, -_REACH), jnp.maximum(matters.max() + 4, _REACH)


def _bulk(log_density: Function, suspect: Number) -> tuple[Scalar, Scalar, Scalar]:
    """An interval just wider than where a density is not negligible, and its largest log value.

    Zooms a grid in on that region. A second mode narrower than the grid is seen if it lies at
    `suspect`.
    """
    outward = np.array([3, 6, 10, 20, 1e2, 1e3, 1e5, 1e9])
    first_grid = np.concatenate([-outward[::-1], [0.0], outward])
    fractions = np.linspace(0.0, 1.0, len(first_grid))

    def zoom(state: tuple) -> tuple:
        grid, _, _, count = state
        z = jnp.append(grid, jnp.clip(suspect, grid[0], grid[-1]))
        values = _probe(log_density, z)
        values = jnp.where(values < jnp.inf, values, -jnp.inf)
        peak = jnp.max(values)
        inside = values >= peak - _DEPTH
        first, last = (
            jnp.min(jnp.where(inside, z, jnp.inf)),
            jnp.max(jnp.where(inside, z, -jnp.inf)),
        )
        low = jnp.max(jnp.where(z < first, z, grid[0]))
        high = jnp.min(jnp.where(z > last, z, grid[-1]))
        shrinking = high - low < 0.6 * (grid[-1] - grid[0])
        return low + (high - low) * fractions, peak, shrinking & (count < 40), count + 1

    start = (jnp.asarray(first_grid), jnp.zeros(()), jnp.array(True), 0)
    grid, peak, _, _ = jax.lax.while_loop(lambda state: state[2], zoom, start)
    return grid[0], grid[-1], peak


@functools.cache
def _panel_rules() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """On [0, 1]: 8 Gauss then 9 Lobatto nodes, Gauss's weights, and Gauss's less Lobatto's."""
    gauss, gauss_weights = legendre.leggauss(8)
    polynomial = legendre.Legendre.basis(8)
    lobatto = np.concatenate([[-1.0], polynomial.deriv().roots().real, [1.0]])
    lobatto_weights = 2 / (72 * polynomial(lobatto) ** 2)
    difference = np.concatenate([gauss_weights, -lobatto_weights])
    return (np.concatenate([gauss, lobatto]) + 1) / 2, gauss_weights / 2, difference / 2


def _edges(low: Scalar, high: Scalar, cut: Number) -> Array:
    """Evenly spaced edges for the first panels, with `cut` in place of the nearest inner one."""
    index, cut = np.arange(_FIRST_PANELS + 1), stop_gradient(cut)
    nearest = jnp.clip(jnp.round((cut - low) / (high - low) * _FIRST_PANELS), 1, _FIRST_PANELS - 1)
    is_cut = (index == nearest) & (low < cut) & (cut < high)
    return jnp.where(is_cut, cut, low + (high - low) * (index / _FIRST_PANELS))


def _adaptive(integrand: Function, edges: Array, in_logs: bool = False) -> Rule:
    """Gauss-Legendre panels, first between `edges` and then halving the worst until all are good.

    A panel's error is its gap to a Lobatto rule, which also sees a kink next to either end. An
    integrand given `in_logs` also betrays a peak that is too narrow to touch any node.
    """
    nodes, gauss, difference = _panel_rules()
    slots = np.arange(_MAX_PANELS)

    def assess(left: Array, right: Array) -> tuple[Array, Array]:
        width = right - left
        z = left[:, None] + width[:, None] * nodes[None]
        values, hidden = _probe(integrand, z.ravel()).reshape(z.shape), jnp.zeros(())
        if in_logs:
            # A peak rises above the best node by less than that node does above the third best.
            best, _, third = jax.lax.top_k(values, 3)[0].T
            hidden = jnp.where(best - third > 2, jnp.exp(jnp.minimum(2 * best - third, 600)), 0.0)
            values = jnp.exp(jnp.minimum(values, 600))
        errors = width * (jnp.abs(jnp.sum(values * difference[None], axis=1)) + hidden)
        return errors, jnp.sum(width[:, None] * jnp.abs(values)) / len(nodes)

    def split(state: tuple) -> tuple:
        left, right, errors, size, count = state
        worst = jnp.argmax(errors)
        start, middle, stop = left[worst], (left[worst] + right[worst]) / 2, right[worst]
        halves, new_size = assess(jnp.array([start, middle]), jnp.array([middle, stop]))

        def put(array: Array, first: Scalar, second: Scalar) -> Array:
            return jnp.where(slots == worst, first, jnp.where(slots == count, second, array))

        panels = put(left, start, middle), put(right, middle, stop), put(errors, *halves)
        return *panels, jnp.maximum(size, new_size), count + 1

    def unfinished(state: tuple) -> Array:
        _, _, errors, size, count = state
        return (jnp.max(errors) > (1e-7 if in_logs else 1e-10) * size) & (count < _MAX_PANELS)

    errors, size = assess(edges[:-1], edges[1:])
    # Spare panels have no width, and sit where the integrand is known to be tame.
    spare = (0, _MAX_PANELS - _FIRST_PANELS)
    left, right = (
        jnp.pad(side, spare, constant_values=(edges[0] + edges[-1]) / 2)
        for side in (edges[:-1], edges[1:])
    )
    start = (left, right, jnp.pad(errors, spare), size, _FIRST_PANELS)
    left, right, *_ = jax.lax.while_loop(unfinished, split, start)
    width = (right - left)[:, None]
    return (left[:, None] + width * nodes[None, : len(gauss)]).ravel(), (
        width * gauss[None]
    ).ravel()
