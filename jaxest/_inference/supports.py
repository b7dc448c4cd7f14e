"""The values that a response can take, and where to put quadrature nodes on them for one row.

A rule gives its nodes in chunks. Its `log_density` is that of one row, as a function of the response.
"""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxest._arrays import Array
from jaxest._inputs.wording import check_choice

LogDensity = Callable[[Array], Array]

_OFFSETS = 4.0 ** np.arange(-20, 26)
_NEGLIGIBLE = 45.0
"""A fall in the log density beyond which a tail adds nothing."""
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(24)
_RUN = 32
_LONGEST_RUN = 2**24


class Rule(NamedTuple):
    chunk: Callable[[Array], tuple[Array, Array]]
    """The nodes of chunk i, and the logs of their weights."""
    least: Array
    """How many chunks to sum."""
    most: Array
    """How many to go on to, while probability is still missing."""
    quantile: Callable[[Array, Array], Array]
    """The value in chunk i below which that chunk holds a given probability."""


class Support(Protocol):
    @property
    def refinements(self) -> int:
        """How many times a rule can be made finer."""

    def contains(self, values: Array) -> Array: ...

    def rule(self, log_density: LogDensity, hint: Array, fineness: Array) -> Rule:
        """`hint` is a value that may be near the mode."""


def read_support(support: Any) -> Support:
    if isinstance(support, str):
        named: dict[str, Support] = {"real": Interval(), "positive": Interval(0.0), "count": Counts()}
        check_choice("support", support, named)
        return named[support]
    values = list(support) if isinstance(support, list | tuple | range | np.ndarray) else []
    if isinstance(support, tuple) and len(values) == 2:
        low, high = (end if value is None else value for value, end in zip(values, (-np.inf, np.inf)))
        if isinstance(low, numbers.Real) and isinstance(high, numbers.Real) and low < high:
            return Interval(float(low), float(high))
    elif (
        values
        and not isinstance(support, tuple)
        and all(isinstance(v, numbers.Real | np.bool_) for v in values)
    ):
        return Listed(tuple(sorted(set(map(float, values)))))
    raise ValueError(
        f'support={support!r} is not available. Pass "real", "positive", "count", a tuple (low, high) for '
        "an interval, or a list of the possible values."
    )


def probabilities(log_density: LogDensity, nodes: Array, log_weights: Array) -> Array:
    logs = jax.vmap(log_density)(nodes) + log_weights
    return jnp.exp(jnp.where(logs < jnp.inf, logs, -jnp.inf))  # NaN is outside the support


def _discrete_rule(log_density: LogDensity, chunk: Callable, least: Any, most: Any) -> Rule:
    def quantile(i: Array, mass: Array) -> Array:
        nodes, log_weights = chunk(i)
        below = probabilities(log_density, nodes, log_weights).cumsum()
        return nodes[(below >= jnp.minimum(mass, below[-1])).argmax()]

    return Rule(chunk, least, most, quantile)


@dataclasses.dataclass(frozen=True)
class Listed:
    values: tuple[float, ...]
    refinements = 0

    def contains(self, values: Array) -> Array:
        return np.isin(values, self.values)

    def rule(self, log_density: LogDensity, hint: Array, fineness: Array) -> Rule:
        return _discrete_rule(
            log_density, lambda _: (jnp.array(self.values), jnp.zeros(len(self.values))), 1, 1
        )


@dataclasses.dataclass(frozen=True)
class Counts:
    """The first counts, where zero inflation lies, and then a window around the mode."""

    refinements = 0

    def contains(self, values: Array) -> Array:
        return (values >= 0) & (values % 1 == 0)

    def rule(self, log_density: LogDensity, hint: Array, fineness: Array) -> Rule:
        def at(y: Array) -> Array:
            return jnp.where((y > -0.5) & (y < 1e12), log_density(jnp.round(jnp.maximum(y, 0))), -jnp.inf)

        mode, _, reaches = _locate(at, jnp.maximum(hint, 0), _OFFSETS[20:-5], searches=30)
        first = jnp.maximum(jnp.floor(mode - reaches[0]), _RUN)

        def chunk(i: Array) -> tuple[Array, Array]:
            return jnp.where(i == 0, 0, first + (i - 1) * _RUN) + jnp.arange(_RUN, dtype=float), jnp.zeros(
                _RUN
            )

        # The reach overshoots by up to four times, and a second mode may lie beyond it.
        span = jnp.clip(mode + reaches[1] / 4 - first, 0, _LONGEST_RUN)
        furthest = jnp.clip(16 * span, 2**14, _LONGEST_RUN)
        return _discrete_rule(log_density, chunk, 1 + jnp.ceil(span / _RUN), furthest // _RUN)


@dataclasses.dataclass(frozen=True)
class Interval:
    """Gauss-Legendre panels on each side of the mode, on a scale with no ends, spreading out as sinh does."""

    low: float = -np.inf
    high: float = np.inf
    refinements = 7

    def contains(self, values: Array) -> Array:
        return (values >= self.low) & (values <= self.high)

    def _value(self, u: Array) -> tuple[Array, Array]:
        """The response at u on the real line, and the log of its derivative."""
        if np.isinf(self.low) and np.isinf(self.high):
            return u, 0 * u
        if np.isinf(self.low) or np.isinf(self.high):
            y, slope = self.low + jnp.exp(u) if np.isinf(self.high) else self.high - jnp.exp(-u), u
            slope = slope if np.isinf(self.high) else -u
        else:
            y = self.low + (self.high - self.low) * jax.nn.sigmoid(u)
            slope = np.log(self.high - self.low) - jax.nn.softplus(u) - jax.nn.softplus(-u)
        return y, jnp.where((y > self.low) & (y < self.high), slope, -jnp.inf)

    def _position(self, y: Array) -> Array:
        gaps = [
            sign * jnp.log(sign * (y - end))
            for sign, end in ((1, self.low), (-1, self.high))
            if np.isfinite(end)
        ]
        return jnp.nan_to_num(sum(gaps) if gaps else y, posinf=0.0, neginf=0.0)

    def rule(self, log_density: LogDensity, hint: Array, fineness: Array) -> Rule:
        def at(u: Array) -> Array:
            y, slope = self._value(u)
            return log_density(y) + slope

        mode, scales, reaches = _locate(at, self._position(hint), _OFFSETS, searches=70)
        panels = 2 << fineness
        widths = jnp.arcsinh(reaches / scales) / panels

        def point(i: Array, share: Array) -> tuple[Array, Array]:
            """The response at a share of the way through panel i, and the log of its derivative."""
            side = (i >= panels).astype(int)
            t = (i - panels + share) * widths[side]
            y, slope = self._value(mode + scales[side] * jnp.sinh(t))
            return y, slope + jnp.log(scales[side] * widths[side] * jnp.cosh(t))

        def chunk(i: Array, share: Array = 1.0) -> tuple[Array, Array]:
            nodes, slopes = point(i, share * (_NODES + 1) / 2)
            return nodes, slopes + jnp.log(share * _WEIGHTS / 2)

        def quantile(i: Array, mass: Array) -> Array:
            def halve(j: Array, share: Array) -> Array:
                below = probabilities(log_density, *chunk(i, share)).sum()
                return share + jnp.where(below < mass, 0.25, -0.25) * 0.5**j

            return point(i, lax.fori_loop(0, 32, halve, 0.5))[0]

        return Rule(chunk, 2 * panels, 2 * panels, quantile)


def _locate(
    log_density: LogDensity, hint: Array, offsets: Array, searches: int
) -> tuple[Array, Array, Array]:
    """The mode, and on each side the distances over which the density falls a little and all the way."""

    def heights(points: Array) -> Array:
        return jnp.nan_to_num(
            jnp.vectorize(log_density)(points), nan=-jnp.inf, posinf=-jnp.inf, neginf=-jnp.inf
        )

    grid = hint + np.concatenate([-offsets[::-1], [0.0], offsets])
    # Of points that rounding makes equal, the first and the last bound the search.
    tops = heights(grid)
    first, last = tops.argmax(), len(grid) - 1 - tops[::-1].argmax()
    low, high = grid[jnp.maximum(first - 1, 0)], grid[jnp.minimum(last + 1, len(grid) - 1)]

    def narrow(_: int, state: tuple[Array, ...]) -> tuple[Array, ...]:
        low, best, high, top = state
        rightwards = high - best > best - low
        trial = best + 0.382 * (jnp.where(rightwards, high, low) - best)
        better = (height := heights(trial)) > top
        cut = jnp.where(better, best, trial)
        low, high = jnp.where(rightwards == better, cut, low), jnp.where(rightwards == better, high, cut)
        return low, jnp.where(better, trial, best), high, jnp.maximum(height, top)

    _, mode, _, top = lax.fori_loop(0, searches, narrow, (low, grid[first], high, tops[first]))
    falls = top - heights(mode + np.outer([-1, 1], offsets))
    scales = jnp.asarray(offsets)[(falls > 0.5).argmax(1)]
    counts = falls - jnp.log(jnp.maximum(offsets / scales[:, None], 1)) < _NEGLIGIBLE
    return mode, scales, 4 * jnp.where(counts, offsets, offsets[0]).max(1)
