"""Newton's method in a trust region, inside a box.

Bounds act through Coleman and Li's (1996) scaling: a coordinate that is pushed towards a bound gains the
curvature |gradient| / distance. Iterates stay strictly inside, and reach an active bound quadratically.
"""

import enum
from typing import NamedTuple

import numpy as np

from jaxest._arrays import EPS, Array, choose, cond, namespace, norm, while_loop
from jaxest._solving.problem import Evaluation, Problem, evaluate
from jaxest._solving.quadratic import Frame, Quadratic, diagonalise, first_frame, next_frame

_DAMPINGS = np.append(0.0, np.logspace(-14, 0, 57))


class Stop(enum.IntEnum):
    """Why the iteration ended. `solve` turns this into a status."""

    RUNNING = 0
    SETTLED = 1
    """The step is negligible and the curvature is stable."""
    UNSTEADY = 2
    """The step is negligible but the curvature keeps changing."""
    STUCK = 3
    RUNAWAY = 4
    OUT_OF_STEPS = 5
    NONFINITE = 6


class Limits(NamedTuple):
    tol: Array
    max_steps: Array


class Point(NamedTuple):
    frame: Frame
    model: Quadratic


class Search(NamedTuple):
    here: Point
    radius: Array
    stretch: Array
    """How many Newton steps to take at once."""
    heading: Array
    """The last step that was accepted."""
    marched: Array
    """How many Newton steps in a row have been alike, as they are on the way to infinity."""
    furthest: Point
    """The last point of the last long march."""
    has_marched: Array
    quiet: Array
    steps: Array
    stop: Array


def generic_vector(k: int) -> Array:
    """Entries between 0.5 and 1.5 in size that no model treats specially."""
    order = np.arange(1, k + 1)
    return (0.5 + order * 0.6180339887498949 % 1) * (-1.0) ** order


def is_finite(found: Evaluation) -> Array:
    return (
        abs(found.value) + abs(found.gradient).sum() + (abs(found.hessian) + abs(found.outer)).sum() < 1e300
    )


def unit(problem: Problem, model: Quadratic) -> Array:
    """Twice the rise in the objective over one standard error."""
    return 1.0 if problem.is_likelihood else model.dispersion


def distance_downhill(problem: Problem, frame: Frame) -> Array:
    """How far each coordinate is from the bound that its gradient pushes it towards."""
    return namespace(frame).where(frame.gradient > 0, frame.x - problem.lower, problem.upper - frame.x)


def locate(problem: Problem, frame: Frame) -> Point:
    distance = namespace(frame).maximum(distance_downhill(problem, frame), 1e-150)
    return Point(frame, diagonalise(frame, abs(frame.gradient) / distance))


def newton(problem: Problem, x: Array, found: Evaluation, limits: Limits, steps: Array) -> Search:
    """Iterates from `x`, where `found` was evaluated along the coordinates."""
    xp = namespace(problem, x)
    total_weight = problem.total_weight
    usable = is_finite(found)
    found = Evaluation(*(xp.where(usable, part, 0.0) for part in found))
    start = locate(problem, first_frame(x, found, total_weight))
    typical_term = found.magnitude / total_weight
    start_reach = norm(start.frame.basis, axis=1)

    def moved(search: Search, trial: Array, found: Evaluation, ratio: Array, whole: Array) -> Search:
        last = search.here
        here = locate(problem, next_frame(last.frame, trial, found, total_weight))
        model, step, scale = here.model, trial - last.frame.x, unit(problem, here.model)
        decrement, instability = model.decrement, abs(model.instability).max()

        before = model.coaxes @ (last.model.axes @ last.model.newton)
        growth = norm(model.newton) / norm(before)
        aligned = model.newton @ before > 0.9 * norm(model.newton) * norm(before)
        marching = whole & aligned & (growth > 0.85) & (growth < 8) & (instability > 0.2)
        marched = xp.where(marching, search.marched + 1, 0)
        fading = marching & (decrement < last.model.decrement)

        # Once rounding dominates, the decrement stops falling before it reaches the tolerance.
        at_floor = whole & (decrement > 0.8 * last.model.decrement) & (decrement < 1e-4 * scale**0.5)
        small = (decrement <= limits.tol * scale**0.5 + model.rounding) | at_floor
        convex = ((model.curvature > 0) | model.flat).all()
        steady = instability < steadiness(limits)
        # A loss whose scores all vanish, as under complete separation, has no standard error to judge by.
        negligible = (
            decrement <= 1e-6 * xp.maximum(scale, xp.minimum(typical_term, 1.0)) ** 0.5 + model.rounding
        )
        quiet = xp.where(negligible & ~steady & (fading | ~marching), search.quiet + 1, 0)
        runaway = (found.value < start.frame.value - 1e25 * (start.frame.magnitude + 1e-100)) | (
            norm(here.frame.basis, axis=1) < 1e-25 * start_reach
        ).any()
        stop = xp.select(
            [small & convex & steady, (quiet >= 3) & (~marching | (marched >= 5)), runaway],
            [Stop.SETTLED, Stop.UNSTEADY, Stop.RUNAWAY],
            Stop.RUNNING,
        )

        length = norm(model.coaxes @ step)
        generous = xp.maximum(
            4 * length, xp.maximum(norm(model.slope), whole * _escape_length(problem, here))
        )
        longest = xp.where(decrement**2 > 100 * scale, 16.0, 4.0)
        return Search(
            here=here,
            radius=xp.where(ratio > 0.6, generous, xp.where(ratio > 0.2, length, length / 2)),
            stretch=xp.where(marched >= 2, xp.minimum(2 * search.stretch, longest), 1.0),
            heading=step,
            marched=marched,
            furthest=choose(fading & (marched >= 3), here, search.furthest),
            has_marched=search.has_marched | (fading & (marched >= 3)),
            quiet=quiet,
            steps=search.steps,
            stop=stop,
        )

    def refused(search: Search, length: Array, predicted: Array, finite: Array, whole: Array) -> Search:
        frame, model = search.here
        radius = xp.where(search.stretch > 1, search.radius, length * xp.where(finite, 0.25, 0.125))
        exhausted = (radius <= model.rounding / 8) | (abs(predicted) <= EPS * frame.magnitude / 8)
        regular = (model.curvature > 0).all() & (abs(model.instability).max() < steadiness(limits))
        at_floor = finite & whole & regular & (model.decrement < 1e-4 * unit(problem, model) ** 0.5)
        stop = xp.select(
            [at_floor, exhausted & (search.stretch == 1)], [Stop.SETTLED, Stop.STUCK], Stop.RUNNING
        )
        return search._replace(radius=radius, stretch=xp.ones(()), stop=stop)

    def advance(search: Search) -> Search:
        frame, model = search.here
        trial, predicted, length, whole = _propose(problem, search)
        found = evaluate(problem, trial, frame.basis)
        finite = is_finite(found)
        reduction = frame.value - found.value
        # Near the optimum the fall in the objective drowns in rounding, while the gradients still tell it.
        blur = 1e-5 * unit(problem, model) + 1e3 * EPS * frame.magnitude
        faint = whole & (abs(reduction) < blur) & (predicted < blur)
        reduction = xp.where(faint, (frame.gradient + found.gradient) @ (frame.x - trial) / 2, reduction)
        ratio = reduction / predicted
        arrived = faint & (model.decrement <= 1e-6 * unit(problem, model) ** 0.5 + model.rounding)
        accepted = finite & (arrived | ((predicted > 0) & (ratio > xp.where(search.stretch > 1, 1.0, 1e-3))))
        search = search._replace(steps=search.steps + 1)
        search = cond(
            accepted,
            lambda: moved(search, trial, found, xp.where(arrived, 1.0, ratio), whole),
            lambda: refused(search, length, predicted, finite, whole),
        )
        spent = (search.stop == Stop.RUNNING) & (search.steps >= limits.max_steps)
        return search._replace(stop=xp.where(spent, Stop.OUT_OF_STEPS, search.stop))

    radius = xp.maximum(4 * norm(start.model.slope), _escape_length(problem, start))
    zero, stop = xp.zeros((), int), xp.where(usable, Stop.RUNNING, Stop.NONFINITE)
    first = Search(start, radius, xp.ones(()), 0 * x, zero, start, zero > 0, zero, steps, stop)
    return while_loop(lambda search: search.stop == Stop.RUNNING, advance, first)


def steadiness(limits: Limits) -> Array:
    """The largest relative change in the curvature over the last step that counts as stable."""
    return namespace(limits).clip(10 * limits.tol, 1e-3, 0.1)


def _escape_length(problem: Problem, point: Point) -> Array:
    """About one standard error. At a saddle of a loss the scores can all vanish, so a typical term stands in."""
    if problem.is_likelihood:
        return 1.0
    typical_term = point.frame.magnitude / len(problem.weights)
    return namespace(point).maximum(typical_term, 1e-300) ** 0.5


def _propose(problem: Problem, search: Search) -> tuple[Array, Array, Array, Array]:
    """A trial point, the fall predicted for it, the step's length, and whether it is Newton's whole step."""
    frame, model = search.here
    xp, scale = namespace(search), unit(problem, model)

    escape = _escape_length(problem, search.here)
    trapped = (model.decrement < 1e-3 * escape) & (abs(model.instability).max() < 0.1)
    leave = trapped & (model.curvature < 0) & ~model.flat
    slope = xp.where(leave, xp.copysign(escape * model.firmness**0.5, model.slope), model.slope)

    # The least damping on a grid that keeps the step inside the radius. The last one always does.
    steps = -slope / (model.firmness + _DAMPINGS[:, None] * (norm(slope) / search.radius))
    first = xp.append(norm(steps[:-1], axis=1) <= search.radius, True).argmax()
    z, whole = steps[first], (first == 0) & ~leave.any()

    # Some library derivatives are wrong at one exact point, such as a logit of 0: never evaluate there.
    nudge = generic_vector(len(z)) * (1 - 2 * (search.steps % 2))
    jitter = (
        xp.minimum(1e-10 * xp.minimum(scale, escape**2) ** 0.5, 1e-3 * search.radius) * nudge * ~model.idle
    )
    target = frame.x * (1 + whole * 2 * EPS * nudge) + model.axes @ (
        z * xp.where(whole, search.stretch, 1.0) + jitter
    )
    trial = _keep_inside(problem, frame, target, scale)

    taken = xp.where((trial == target).all() | (search.stretch > 1), z, model.coaxes @ (trial - frame.x))
    predicted = -taken @ (model.slope + model.curvature * taken / 2)
    return trial, predicted, norm(z), whole


def _keep_inside(problem: Problem, frame: Frame, target: Array, scale: Array) -> Array:
    """Lets a step close most of the distance to a bound: more, the less there is left to gain there."""
    xp = namespace(frame, target)

    def limit(bound: Array, push: Array) -> Array:
        gain = push * abs(frame.x - bound) / scale
        kept = xp.where(gain > 1e-22, xp.clip(gain, 1e-6, 0.1), xp.where(gain > 0, 1.0, 0.1))
        nearest = bound + kept * (frame.x - bound)
        return xp.where(xp.isinf(bound), bound, xp.where(nearest == bound, frame.x, nearest))

    return xp.clip(target, limit(problem.lower, frame.gradient), limit(problem.upper, -frame.gradient))
