"""The next point to try: a damped Newton step that stays inside the box.

Bounds act through Coleman and Li's (1996) scaling: a coordinate that is pushed towards a bound gains the
curvature |gradient| / distance. Iterates stay strictly inside, and reach an active bound quadratically.
"""

from typing import NamedTuple

import numpy as np

from jaxest._arrays import EPS, Array, namespace, norm
from jaxest._solving.problem import Problem
from jaxest._solving.quadratic import Frame, Quadratic, diagonalise

_DAMPINGS = np.append(0.0, np.logspace(-14, 0, 57))


class Point(NamedTuple):
    frame: Frame
    model: Quadratic
    unit: Array
    """Twice the rise in the objective over one standard error."""
    span: Array
    """A length of about one standard error that does not vanish with the scores, as at a saddle of a loss."""

    @property
    def reach(self) -> Array:
        """How far each coordinate moves in a step of length one."""
        return norm(self.frame.basis, axis=1)

    def is_within(self, errors: Array) -> Array:
        """Whether Newton's step is shorter than so many standard errors, or is lost in rounding."""
        return self.model.decrement <= errors * self.unit**0.5 + self.model.rounding


class Step(NamedTuple):
    trial: Array
    predicted: Array
    length: Array
    whole: Array
    """Whether this is Newton's own step, undamped."""


def generic_vector(k: int) -> Array:
    """Entries between 0.5 and 1.5 in size that no model treats specially."""
    order = np.arange(k)
    return (0.5 + (order + 1) * 0.6180339887498949 % 1) * (-1.0) ** order


def nudged(problem: Problem, start: Array) -> Array:
    """Just off the start, since some library derivatives are wrong at one exact point."""
    x = start + generic_vector(len(start)) * (1e-13 * abs(start) + 1e-30)
    return namespace(x).where((x > problem.lower) & (x < problem.upper), x, start)


def distance_downhill(problem: Problem, frame: Frame) -> Array:
    """How far each coordinate is from the bound that its gradient pushes it towards."""
    return namespace(frame.x).where(frame.gradient > 0, frame.x - problem.lower, problem.upper - frame.x)


def clearance(problem: Problem, point: Point) -> Array:
    """How far each coordinate is from its nearer bound."""
    return namespace(point.frame.x).minimum(point.frame.x - problem.lower, problem.upper - point.frame.x)


def closing_on_bound(problem: Problem, here: Point) -> Array:
    """The coordinates for which a short Newton step would still cover much of the way to a bound."""
    towards = -(here.model.axes @ here.model.newton) * namespace(here.frame.x).sign(here.frame.gradient)
    return (towards > 0.2 * distance_downhill(problem, here.frame)) & here.is_within(0.3)


def locate(problem: Problem, frame: Frame) -> Point:
    xp = namespace(frame.x)
    # A gradient of rounding noise must not stand in for curvature that the data lack.
    push = abs(frame.gradient) * (frame.gradient**2 > 1e-20 * frame.typical_term * frame.diagonal)
    model = diagonalise(frame, push / xp.maximum(distance_downhill(problem, frame), 1e-150))
    if problem.is_likelihood:
        return Point(frame, model, xp.ones(()), xp.ones(()))
    return Point(frame, model, xp.maximum(model.dispersion, 1e-200), frame.typical_term**0.5)


def propose(
    problem: Problem, here: Point, radius: Array, stretch: Array, count: Array, marching: Array
) -> Step:
    xp, frame, model = namespace(radius), here.frame, here.model

    trapped = (model.decrement < 1e-3 * here.span) & (abs(model.instability).max() < 0.1)
    leave = trapped & (model.curvature < 0) & ~model.flat
    slope = xp.where(leave, xp.copysign(here.span * model.firmness**0.5, model.slope), model.slope)

    # The least damping on a grid that keeps the step inside the radius. The last one always does.
    candidates = -slope / (model.firmness + _DAMPINGS[:, None] * (norm(slope) / radius))
    first = ((norm(candidates, axis=1) <= radius) | (_DAMPINGS == 1)).argmax()
    z, whole = candidates[first], (first == 0) & ~leave.any()

    # Some library derivatives are wrong at one exact point, such as a logit of 0, so no step lands on one.
    # The nudge changes sign each time, which exposes curvature that is only an echo of the residual gradient.
    nudge = generic_vector(len(z)) * (1 - 2 * (count % 2)) * ~marching
    size = xp.minimum(1e-10 * xp.minimum(here.unit**0.5, here.span), 1e-3 * radius)
    move = model.axes @ (z * xp.where(whole, stretch, 1.0) + size * nudge * ~model.flat)
    target = frame.x * (1 + whole * 2 * EPS * nudge) + move
    trial = keep_inside(problem, here, target)

    taken = xp.where((trial == target).all() | (stretch > 1), z, model.coaxes @ (trial - frame.x))
    return Step(trial, -taken @ (model.slope + model.curvature * taken / 2), norm(z), whole)


def keep_inside(problem: Problem, here: Point, target: Array) -> Array:
    """Lets a step close most of the distance to a bound: more, the less there is left to gain there."""
    xp, x = namespace(target), here.frame.x
    bounds = xp.stack([problem.lower, problem.upper])
    gain = here.frame.gradient * (x - bounds) / here.unit
    kept = xp.where(gain > 1e-22, xp.minimum(xp.maximum(gain, 1e-6), 0.1), xp.where(gain > 0, 1.0, 0.1))
    nearest = bounds + kept * (x - bounds)
    nearest = xp.where(nearest == bounds, x + (bounds - x) * 0.49, nearest)
    lowest, highest = xp.where(xp.isinf(bounds), bounds, nearest)
    return xp.minimum(xp.maximum(target, lowest), highest)
