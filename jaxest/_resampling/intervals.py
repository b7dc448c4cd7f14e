"""Intervals and moments from bootstrap replicates, with the conventions of R's boot package."""

import numpy as np

from jaxest._arrays import Array


def acceleration(influence: Array, copies: Array) -> Array:
    """BCa's a = sum(L^3) / (6 sum(L^2)^1.5), for units' influences L. NaN where they give none."""
    centred = influence - copies @ influence / copies.sum()
    centred = centred / abs(centred).max(0)
    return copies @ centred**3 / (6 * (copies @ centred**2) ** 1.5)


def limits(replicates: Array, estimate: Array, level: float, accelerations: Array) -> tuple[Array, Array]:
    """BCa limits, k by 2, and which rows are percentile limits: those with no acceleration or no bias figure.

    A NaN replicate counts against each end in turn, as -inf for the lower limit and +inf for the upper.
    """
    from scipy.special import ndtr, ndtri

    result, plain = np.empty((len(estimate), 2)), np.zeros(len(estimate), bool)
    tails = ndtri((1 - level) / 2) * np.array([1, -1])
    for j, (values, a) in enumerate(zip(replicates.T, accelerations)):
        ends = [np.sort(np.where(np.isnan(values), end, values)) for end in (-np.inf, np.inf)]
        bias = ndtri([_share_below(ordered, estimate[j]) for ordered in ends])
        stretch = 1 - a * (bias + tails)
        plain[j] = not np.isfinite(stretch).all()
        scores = tails if plain[j] else np.where(stretch > 0, bias + (bias + tails) / stretch, tails * np.inf)
        result[j] = [_quantile(ordered, p) for ordered, p in zip(ends, ndtr(scores))]
    return result, plain


def _share_below(ordered: Array, value: float) -> float:
    """Ties count as half. A median's replicates tie with it, up to the solver's accuracy."""
    finite = ordered[np.isfinite(ordered)]
    blur = 1e-6 * np.subtract(*np.quantile(finite, [0.9, 0.1])) if finite.size else 0.0
    below, not_above = np.searchsorted(ordered, value - blur), np.searchsorted(ordered, value + blur, "right")
    return float(below + not_above) / (2 * len(ordered))


def _quantile(ordered: Array, p: float) -> float:
    """The (B + 1) p-th order statistic, interpolated on the normal scale (Davison and Hinkley, 1997, 5.8)."""
    from scipy.special import ndtri

    count = len(ordered)
    rank = np.clip(round((count + 1) * p, 9), 1, count)
    j = int(rank)
    if rank == j:
        return ordered[j - 1]
    low, high = ordered[j - 1], ordered[j]
    if np.isinf(low) or np.isinf(high):
        return low if p < 0.5 else high
    start, middle, end = ndtri([j / (count + 1), p, (j + 1) / (count + 1)])
    return low + (high - low) * (middle - start) / (end - start)


def moments(replicates: Array) -> tuple[Array, Array]:
    """Each column's mean and standard deviation over its finite replicates."""
    finite = np.isfinite(replicates)
    count = finite.sum(0)
    mean = np.where(finite, replicates, 0.0).sum(0) / count
    squares = (np.where(finite, replicates - mean, 0.0) ** 2).sum(0)
    return mean, np.sqrt(squares / np.where(count > 1, count - 1, np.nan))


def covariance(replicates: Array) -> Array:
    """Each entry over the replicates that are finite in both of its columns."""
    finite = np.isfinite(replicates).astype(float)
    centred = np.where(finite, replicates - moments(replicates)[0], 0.0)
    count, sums = finite.T @ finite, centred.T @ finite
    return (centred.T @ centred - sums * sums.T / count) / np.where(count > 1, count - 1, np.nan)
