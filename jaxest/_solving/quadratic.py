"""The solver's picture of the objective near a point.

Lengths are measured in the metric |H| + J / mean|term|, with H the Hessian and J the outer product of the
scores. Both follow any linear change of the parameters, so units and centring do not matter. J keeps steps
sensible where H vanishes, as it does for a saturated logit.
"""

from typing import NamedTuple

import numpy as np

from jaxest._arrays import EPS, Array, cond, namespace, norm
from jaxest._solving.problem import Evaluation

# Whitening must not blow rounding up into curvature, so the metric keeps this share of its diagonal.
_RIDGE = 1e-22


class Frame(NamedTuple):
    """A basis that whitens the metric, and the derivatives at `x` in it."""

    x: Array
    value: Array
    magnitude: Array
    gradient: Array
    basis: Array
    inverse: Array
    diagonal: Array
    """Of the metric, in the solver's coordinates."""
    hessian: Array
    outer: Array
    ridge: Array
    change: Array
    """Of the Hessian, since the last point."""


class Quadratic(NamedTuple):
    """The objective along axes in which the metric is the identity and the curvature is diagonal."""

    axes: Array
    coaxes: Array
    slope: Array
    curvature: Array
    firmness: Array
    """The size of the curvature, or the least that rounding can tell from zero if that is more."""
    flat: Array
    idle: Array
    """Flat, and no term moves either: the data say nothing along this axis."""
    instability: Array
    """The change in the curvature since the last point, relative to the curvature."""
    dispersion: Array
    """The scores' variance per unit of curvature: 1 for a well-specified likelihood."""
    rounding: Array
    """The length of a step of a few units in the last place."""

    @property
    def newton(self) -> Array:
        """Newton's step, turned downhill where the curvature is negative."""
        return -self.slope / self.firmness

    @property
    def decrement(self) -> Array:
        return norm(self.slope / self.firmness**0.5)


def first_frame(x: Array, found: Evaluation, total_weight: Array) -> Frame:
    """From an evaluation along the coordinates themselves."""
    eye = np.eye(len(x))
    blank = Frame(x, 0.0, 0.0, x, eye, eye, np.zeros(len(x)), 0 * eye, eye, eye, eye)
    return next_frame(blank, x, found, total_weight)


def next_frame(last: Frame, x: Array, found: Evaluation, total_weight: Array) -> Frame:
    """Whitens afresh from an evaluation at `x` that was made in the last frame's basis."""
    xp = namespace(x, found)
    spread = found.outer * xp.where(found.magnitude > 0, total_weight / found.magnitude, 0.0)
    scale = _balance(found.hessian, spread)
    values, vectors = xp.linalg.eigh(found.hessian / scale / scale[:, None])
    vectors = vectors * scale[:, None]
    metric = (vectors * abs(values)) @ vectors.T + spread

    diagonal = abs(((metric @ last.inverse) * last.inverse).sum(0))
    # A parameter that has no effect keeps the scale that it last had.
    inert = (found.gradient == 0) & (diagonal <= 1e-12 * last.diagonal)
    diagonal = xp.where(inert, xp.where(last.diagonal > 0, last.diagonal, 1.0), diagonal)
    ridge = (last.basis.T * (diagonal * xp.where(inert, 1.0, _RIDGE))) @ last.basis

    metric = metric + ridge
    scale = _positive(metric.diagonal()) ** 0.5
    values, vectors = xp.linalg.eigh(metric / scale / scale[:, None])
    roots = xp.maximum(values, 1e-14) ** 0.5
    turn, back = vectors / scale[:, None] / roots, (vectors * scale[:, None] * roots).T
    matrices = turn.T @ xp.stack([found.hessian, found.outer, ridge, found.hessian - last.hessian]) @ turn
    return Frame(x, *found[:3], last.basis @ turn, back @ last.inverse, diagonal, *matrices)


def _balance(hessian: Array, spread: Array) -> Array:
    """Scales that bring the entries to about one, also where only the off-diagonal ones are not zero."""
    xp = namespace(hessian)
    own = abs(hessian.diagonal()) + spread.diagonal()
    borrowed = abs(hessian) * xp.minimum(abs(hessian) / _positive(own), 1.0)
    return _positive(xp.maximum(own, borrowed.max(1))) ** 0.5


def _positive(values: Array) -> Array:
    return namespace(values).where(values > 1e-300, values, 1.0)


def diagonalise(frame: Frame, stiffness: Array) -> Quadratic:
    """`stiffness` adds curvature to single coordinates, to hold them near a bound."""
    xp, k = namespace(frame, stiffness), len(frame.x)

    def shrink() -> tuple[Array, Array]:
        # The stiffness can dwarf the Hessian, so the two meet only after it has been scaled to below one.
        _, sizes, directions = xp.linalg.svd(stiffness[:, None] ** 0.5 * frame.basis)
        return directions.T, 1 / (1 + sizes**2)

    directions, share = cond((stiffness > 0).any(), shrink, lambda: (np.eye(k), np.ones(k)))
    turn = directions * share**0.5
    curvature, vectors = xp.linalg.eigh(turn.T @ frame.hessian @ turn + xp.diag(1 - share))
    turn, back = turn @ vectors, (directions / share**0.5 @ vectors).T

    ridge, outer = ((xp.stack([frame.ridge, frame.outer]) @ turn) * turn).sum(1)
    noise = 1e-12 + 1e-2 * ridge
    firmness, flat = xp.maximum(abs(curvature), noise), abs(curvature) <= noise
    idle = flat & (ridge > 0.5)
    axes, weighted = frame.basis @ turn, turn * xp.where(flat, 0.0, firmness**-0.5)
    return Quadratic(
        axes=axes,
        coaxes=back @ frame.inverse,
        slope=xp.where(idle, 0.0, frame.gradient @ axes),
        curvature=curvature,
        firmness=firmness,
        flat=flat,
        idle=idle,
        instability=weighted.T @ frame.change @ weighted,
        dispersion=(outer * ~idle).sum() / _positive((firmness * ~idle).sum()),
        rounding=4 * EPS * abs(frame.x) @ (frame.diagonal + stiffness) ** 0.5,
    )
