"""The covariance for rows in time order, whose scores are correlated over short lags."""

import dataclasses

import numpy as np

from jaxest._arrays import Array, is_traced, namespace
from jaxest._inference.covariances import Meat, residual_df
from jaxest._inference.evidence import Evidence
from jaxest._inputs.sampling import Sampling
from jaxest._inputs.wording import check_choice, check_count, check_flag


@dataclasses.dataclass(frozen=True)
class HAC:
    """The sandwich with the meat C_0 + sum_j w_j (C_j + C_j'), where C_j = sum_t s_t s_{t-j}'.

    The weights are Bartlett's, w_j = 1 - j/(lags + 1), as in Newey and West (1987). With `lags=None` the
    number comes from Newey and West (1994). `kernel="quadratic-spectral"` weights every lag, with the
    bandwidth lags + 1, or that of Andrews (1991). Nothing is prewhitened. `adjust` multiplies by n/(n-k).

    >>> import jaxest as jx
    >>> print(f"{jx.m_estimate(lambda m, y: (y - m) ** 2, 0.0, [1, 2, 3, 6], cov=jx.HAC(1)).se:.3f}")
    1.000
    """

    lags: int | None = None
    _: dataclasses.KW_ONLY
    kernel: str = "bartlett"
    adjust: bool = False
    needs = None

    def __post_init__(self) -> None:
        if self.lags is not None:
            check_count("lags", self.lags, least=0)
        check_choice("kernel", self.kernel, ["bartlett", "quadratic-spectral"])
        check_flag("adjust", self.adjust)

    def meat(self, evidence: Evidence, sampling: Sampling, bandwidth: Array = None) -> Meat:
        series = _series(evidence.scores, sampling)
        if self.lags is not None and self.lags >= len(series):
            raise ValueError(f"jx.HAC({self.lags}) needs more than the {len(series)} rows. Use fewer lags.")
        if bandwidth is None:
            bandwidth = self.bandwidth(evidence, sampling)
        matrix = (_bartlett if self.kernel == "bartlett" else _quadratic_spectral)(series, bandwidth)
        factor = sampling.nobs / residual_df(sampling, evidence.free, "adjust=True") if self.adjust else 1.0
        return Meat(factor * matrix, bandwidth=bandwidth)

    def bandwidth(self, evidence: Evidence, sampling: Sampling) -> Array:
        if self.lags is not None:
            return np.float64(self.lags + 1)
        pilot = _series(evidence.pilot(), sampling)
        xp = namespace(pilot)
        found = xp.floor(_newey_west(pilot.sum(1))) + 1 if self.kernel == "bartlett" else _andrews(pilot)
        return xp.minimum(xp.nan_to_num(found, nan=1.0), len(pilot))

    def describe(self, sampling: Sampling, meat: Meat) -> str:
        bartlett = f"Bartlett weights over {meat.bandwidth - 1:.0f} lags"
        weights = (
            bartlett if self.kernel == "bartlett" else f"quadratic spectral, bandwidth {meat.bandwidth:.6g}"
        )
        chosen = " (chosen from the scores)" if self.lags is None else ""
        return f"HAC sandwich, {weights}{chosen}{', times n/(n-k)' if self.adjust else ''}"


def _series(scores: Array, sampling: Sampling) -> Array:
    """The weighted scores. A row of weight zero is skipped, as a dropped one is."""
    weights = sampling.weights
    if sampling.strata is not None:
        raise ValueError("jx.HAC needs one series, but this fit has several parts. Use jx.Cluster or HC0.")
    if is_traced(weights):
        return (scores * weights[:, None])[namespace(weights).argsort(weights == 0, stable=True)]
    if sampling.repeats_rows:
        raise ValueError(
            "jx.HAC needs one row for each time, so freq_weights= cannot apply. Use prob_weights=."
        )
    return scores if sampling.weighting is None else (scores * weights[:, None])[weights > 0]


def _bartlett(series: Array, bandwidth: Array) -> Array:
    """The outer products of moving sums, whose cost does not grow with the lags."""
    xp, n = namespace(series, bandwidth), len(series)
    totals = xp.concatenate([0 * series[:1], series.cumsum(0)])
    if is_traced(bandwidth):
        ends = np.arange(1, 2 * n)
        windows = totals[np.minimum(ends, n)] - totals[xp.clip(ends - bandwidth.astype(int), 0, n)]
        return windows.T @ windows / bandwidth
    width = int(bandwidth)
    parts = totals[1:width], totals[width:] - totals[:-width], totals[-1] - totals[n - width + 1 : n]
    return sum(windows.T @ windows for windows in parts) / width


def _quadratic_spectral(series: Array, bandwidth: Array) -> Array:
    xp, n = namespace(series, bandwidth), len(series)
    size = 1 << (2 * n).bit_length()
    z = 6 * np.pi * np.arange(1, n) / (5 * bandwidth)
    weights = xp.concatenate([np.array([0.5]), 3 / z**2 * (xp.sin(z) / z - xp.cos(z))])
    spectrum = xp.fft.rfft(series, size, axis=0) * 2 * xp.fft.rfft(weights, size).real[:, None]
    return series.T @ xp.fft.irfft(spectrum, size, axis=0)[:n]


def _newey_west(u: Array) -> Array:
    n = len(u)
    lags = np.arange(1, min(int(4 * (n / 100) ** (2 / 9)), n - 1) + 1)
    products = namespace(u).asarray([u[j:] @ u[:-j] for j in lags])
    return 1.1447 * (n * (2 * lags @ products / (u @ u + 2 * products.sum())) ** 2) ** (1 / 3)


def _andrews(pilot: Array) -> Array:
    """From a first-order autoregression of each column."""
    xp, (now, before) = namespace(pilot), (part - part.mean(0) for part in (pilot[1:], pilot[:-1]))
    rho = xp.nan_to_num((now * before).sum(0) / (before**2).sum(0))
    weights = ((now - rho * before) ** 2).mean(0) ** 2 / (1 - rho) ** 4
    return 1.3221 * (len(pilot) * weights @ (4 * rho**2 / (1 - rho) ** 4) / weights.sum()) ** 0.2
