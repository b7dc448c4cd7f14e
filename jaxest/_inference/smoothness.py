"""Whether finite changes bear out a derivative."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxest._arrays import Array

Path = Callable[[float], tuple[Array, Array]]
"""Values and their slopes at t, where a step of 1 moves them by about `typical`."""

_AGREEMENT = 2e-3
_LINEARITY = 0.25
_HALVINGS = 12


class _Point(NamedTuple):
    t: float
    values: Array
    slopes: Array


def _visit(path: Path, t: float) -> _Point:
    """Comes nearer if the values fail so far out."""
    point = _Point(t, *path(t))
    return _visit(path, t / 4) if np.isnan(point.values + point.slopes).all() and abs(t) > 1e-3 else point


def _gap(low: _Point, high: _Point, typical: Array) -> Array:
    """What the trapezoid rule misses of the change between two points, as a share of a typical one."""
    width = high.t - low.t
    missed = abs(high.values - low.values - width * (low.slopes + high.slopes) / 2) - 1e-12 * abs(low.values)
    return np.where(missed > 0, missed / (width * typical), 0.0)


def _breaks(path: Path, low: _Point, high: _Point, typical: Array) -> Array:
    """Under halving, curvature's gap shrinks, a jump's grows, and a hidden slope's stays in both halves."""
    for _ in range(_HALVINGS):
        if (_gap(low, high, typical) < _AGREEMENT).all():
            return np.zeros(len(typical), bool)
        t = (low.t + high.t) / 2
        middle = _Point(t, *path(t))
        gaps = np.array([_gap(low, middle, typical), _gap(middle, high, typical)])
        low, high = (low, middle) if gaps[0].max() > gaps[1].max() else (middle, high)
    return (gaps.max(0) > 3) | (gaps.min(0) > _AGREEMENT)


def contradicted_nearby(path: Path, values: Array, slopes: Array, typical: Array) -> Array:
    """A quick look in one direction, for a function in which no step is known."""
    return _breaks(path, _Point(0.0, values, slopes), _visit(path, 0.3), typical)


def contradicted(paths: Sequence[Path], slopes: Array, typical: Array) -> Array:
    """Which values jump on one of the paths, or change otherwise than their `slopes` at 0 on them say."""
    ends = [(_visit(path, -0.9), _visit(path, 0.9)) for path in paths]
    changes = np.array([(high.values - low.values) / (high.t - low.t) for low, high in ends])
    missed = ((changes - slopes) ** 2).mean(0) ** 0.5 - 1e-12 * abs(ends[0][0].values)
    found = missed > _LINEARITY * typical
    for path, (low, high) in zip(paths, ends):
        found |= _breaks(path, low, high, np.where(found, np.inf, typical))
    return found
