"""The periods at which a series stands out from its noise and its trend."""

import numpy as np
from jaxtyping import Float

from dualgp._numerics.arrays import AnyArray, current_numpy

_MOST_CYCLES, _OVERSAMPLING, _BINS_A_CYCLE = 2**12, 16, 4
_HARMONICS, _NEIGHBOURS = 4, 8


def peaks(
    x: Float[AnyArray, " N"],
    errors: Float[AnyArray, "N L"],
    weights: Float[AnyArray, "N L"],
    spacing: AnyArray | np.floating,
    count: int,
) -> Float[AnyArray, " count"]:
    """Numbers of cycles over `x`, which is centred and spans 1. A missing peak is half a cycle.

    They are taken in turn from three rankings, since each is misled by something else.
    """
    xp, most = current_numpy(), min(_MOST_CYCLES, 4 * len(x))
    slopes = (weights * errors).T @ x / (weights.T @ x**2 + 1e-300)
    terms, bins = weights * (errors - x[:, None] * slopes), _BINS_A_CYCLE * most
    binned = [xp.histogram(x - x.min(), bins, (0.0, 1 + 1e-9), weights=t)[0] for t in terms.T[:3]]
    spectra = xp.fft.rfft(xp.stack(binned), _OVERSAMPLING * bins)[:, : _OVERSAMPLING * most]
    # In units of what independent noise would give.
    power = (xp.abs(spectra) ** 2 / ((terms**2).sum(0)[:3, None] + 1e-300)).sum(0) / len(binned)
    index = np.arange(len(power))
    cycles = index / _OVERSAMPLING
    # On a grid, cycles of under two rows are only aliases of longer ones.
    power = xp.where(2 * cycles * spacing <= 1, power, 0.0)

    # A slow trend has more power than a cycle that rides on it, but so do its neighbours.
    sums = xp.cumsum(xp.log(power + 1))
    reach = np.clip(index // 2, _OVERSAMPLING, _NEIGHBOURS * _OVERSAMPLING)
    low, high = (np.clip(index + step, 0, len(power) - 1) for step in (-reach, reach))
    clarity = power / xp.exp((sums[high] - sums[low]) / (high - low))
    padded = xp.concatenate([power, np.zeros(_HARMONICS * len(power))])
    harmonics = sum(padded[order * index] / order**0.5 for order in range(1, _HARMONICS + 1))
    ranked = []
    for score in (harmonics, clarity, power):
        is_peak = (cycles >= 1.25) & (score > xp.roll(score, 1)) & (score >= xp.roll(score, -1))
        # There are more short periods than long ones for noise to favour by chance.
        score = xp.where(is_peak, score - np.log(cycles + 1) / len(binned), -np.inf)
        best = xp.argpartition(-score, count)[:count]
        best = best[xp.argsort(-score[best])]
        ranked.append(xp.where(is_peak[best], best / _OVERSAMPLING, 0.5))
    return xp.stack(ranked, axis=1).ravel()[:count]
