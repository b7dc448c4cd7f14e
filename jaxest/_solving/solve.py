"""Runs the solver from a start, and judges where it ended."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from jaxest._arrays import Array, choose, cond, namespace, norm, to_host, while_loop
from jaxest._solving.newton import (
    Limits,
    Point,
    Search,
    Stop,
    distance_downhill,
    generic_vector,
    is_finite,
    locate,
    newton,
    steadiness,
    unit,
)
from jaxest._solving.nonsmooth import descend_kinks, find_kinks, find_wall
from jaxest._solving.problem import Evaluation, Problem, evaluate
from jaxest._solving.quadratic import diagonalise, next_frame

STATUSES = ("converged", "diverged", "unidentified", "nonfinite", "stalled")
CONVERGED, DIVERGED, UNIDENTIFIED, NONFINITE, STALLED = range(len(STATUSES))


class Solution(NamedTuple):
    """`x`, `near`, `root` and the two masks are in the solver's coordinates; the rest is flat."""

    x: Array
    near: Array
    """Where the derivatives were taken: within the tolerance of `x`, off any bound or special point."""
    root: Array
    """root @ root.T is the inverse Hessian over the directions that the data determine. Other columns are 0."""
    at_bound: Array
    at_kink: Array
    flat: Array
    jacobian: Array
    """Of the flat parameters in the coordinates."""
    void: Array
    """Directions, as columns, along which a Wald error is not valid."""
    undetermined: Array
    """The parameters that a failure concerns."""
    signs: Array
    """+1 or -1 for a parameter that runs off in that direction, else 0."""
    value: Array
    status: Array
    steps: Array


def solve(problem: Problem, start: Array, limits: Limits) -> Solution:
    """Minimises the problem: with NumPy around one compiled pass, or wholly in JAX if it is traced."""
    xp = namespace(problem, start)
    search = newton(problem, *_usable_start(problem, start), limits, xp.zeros((), int))
    at_kink = xp.zeros(len(start), bool)
    if problem.model.program.may_have_kinks:
        problem, search, at_kink = _follow_walls(problem, search, limits)
        search, at_kink = cond(
            _is_rough(search), lambda: _finish_at_kinks(problem, search, at_kink), lambda: (search, at_kink)
        )
    return _judge(problem, search, at_kink, limits)


def _usable_start(problem: Problem, start: Array) -> tuple[Array, Evaluation]:
    """Shrinks the unbounded coordinates of a start that overflows or is absurd, for as long as that helps.

    Coefficients of 1 on raw columns give predictors in the thousands.
    """
    xp, eye = namespace(problem, start), np.eye(len(start))
    free = xp.isinf(problem.lower) & xp.isinf(problem.upper)
    offsets = generic_vector(len(start)) * (1e-13 * abs(start) + 1e-30)
    x = xp.where(
        (start + offsets > problem.lower) & (start + offsets < problem.upper), start + offsets, start
    )

    def badness(found: Evaluation) -> Array:
        return xp.where(is_finite(found), found.value, np.inf)

    def proceed(state: tuple) -> Array:
        _, found, factor, helped = state
        absurd = badness(found) > (20 * problem.total_weight if problem.is_likelihood else 1e300)
        return absurd & helped & (factor > 1e-15) & (start * free != 0).any()

    def shrink(state: tuple) -> tuple:
        best, found, factor, _ = state
        trial = xp.where(free, x * factor, x)
        new = evaluate(problem, trial, eye)
        better = badness(new) < badness(found)
        return *choose(better, (trial, new), (best, found)), factor / 4, better | ~is_finite(found)

    first = (x, evaluate(problem, x, eye), xp.asarray(0.25), xp.asarray(True))
    return while_loop(proceed, shrink, first)[:2]


def _follow_walls(problem: Problem, search: Search, limits: Limits) -> tuple[Problem, Search, Array]:
    """Turns each edge of the support that stops a coordinate into a bound, and carries on."""
    xp, k = namespace(search), len(problem.lower)

    def follow(state: tuple) -> tuple:
        _, _, search, walled, _ = state
        current = dataclasses.replace(problem, lower=state[0], upper=state[1])
        blocked, lower, upper = find_wall(current, search.here.frame)

        def resume() -> Search:
            bounded, frame = dataclasses.replace(problem, lower=lower, upper=upper), search.here.frame
            x = frame.x + blocked * xp.sign(frame.gradient) * (
                1e-12 * norm(frame.basis, 1) + 1e-14 * abs(frame.x)
            )
            return newton(bounded, x, evaluate(bounded, x, np.eye(k)), limits, search.steps)

        return lower, upper, cond(blocked.any(), resume, lambda: search), walled | blocked, blocked.any()

    first = (problem.lower, problem.upper, search, xp.zeros(k, bool), xp.asarray(True))
    lower, upper, search, walled, _ = while_loop(lambda s: s[4] & (s[2].stop == Stop.STUCK), follow, first)
    return dataclasses.replace(problem, lower=lower, upper=upper), search, walled


def _is_rough(search: Search) -> Array:
    level = (search.here.model.flat & ~search.here.model.idle).any()
    return (search.stop == Stop.STUCK) | (
        level & ((search.stop == Stop.SETTLED) | (search.stop == Stop.UNSTEADY))
    )


def _finish_at_kinks(problem: Problem, search: Search, walled: Array) -> tuple[Search, Array]:
    xp, last = namespace(search), search.here.frame
    x, finished = descend_kinks(problem, search.here, xp.asarray(True))
    frame = next_frame(last, x, evaluate(problem, x, last.basis), problem.total_weight)
    kinks = find_kinks(problem, frame) & finished
    # Only the coordinates without a kink must still be at a stationary point.
    here = Point(frame._replace(change=0 * frame.change), locate(problem, frame).model)
    smooth = diagonalise(frame, 1e20 * frame.diagonal * (kinks | walled))
    solved = kinks.any() & (smooth.decrement**2 < 1e-8 * frame.magnitude / problem.total_weight)
    found = search._replace(
        here=here, stop=xp.asarray(Stop.SETTLED, search.stop.dtype), has_marched=solved & ~solved
    )
    return choose(solved, (found, kinks | walled), (search, walled))


def _judge(problem: Problem, search: Search, at_kink: Array, limits: Limits) -> Solution:
    xp, stop = namespace(search), search.stop
    settled = (stop == Stop.SETTLED) & (~search.here.model.flat.any() | at_kink.any())
    # A march that ended in rounding, with next to nothing gained since, was heading for infinity.
    gained = search.furthest.frame.value - search.here.frame.value
    remaining = 10 * search.furthest.model.decrement**2 + 1e-12 * search.here.frame.magnitude
    marched_off = search.has_marched & ~settled & (stop != Stop.OUT_OF_STEPS) & (gained <= remaining)
    frame, model = choose(marched_off, search.furthest, search.here)

    step = model.axes @ model.newton
    reach = norm(frame.basis, axis=1) * xp.maximum(unit(problem, model) ** 0.5, model.rounding)
    distance = distance_downhill(problem, frame)
    closing = (-step * xp.sign(frame.gradient) > 0.2 * distance) & (distance < reach)
    at_bound = closing & (model.decrement**2 < 1e-2 * unit(problem, model) + model.rounding**2)
    held = at_bound | at_kink
    stiffness = 1e20 * frame.diagonal * held
    final = cond((held | xp.isfinite(distance)).any(), lambda: diagonalise(frame, stiffness), lambda: model)

    # Directions whose curvature is absent, negative or still changing are not determined.
    unsound = final.flat | (final.curvature < 0)
    doubt = xp.clip(final.instability, -1e2, 1e2) * xp.outer(~unsound, ~unsound) + xp.diag(1e3 * unsound)
    shakiness, turn = xp.linalg.eigh(doubt + 1e7 * (final.axes.T * stiffness) @ final.axes)
    shaky = abs(shakiness) > xp.where(stop == Stop.SETTLED, 1e2, steadiness(limits))
    irregular = shaky.sum() > held.sum()
    directions = (final.axes * final.firmness**-0.5) @ turn * ~held[:, None]

    stationary = (stop == Stop.SETTLED) | (stop == Stop.UNSTEADY)
    stationary |= (stop == Stop.STUCK) & (model.decrement**2 < 1e-10 * unit(problem, model)) & irregular
    collapsed = (stop == Stop.STUCK) & ~stationary & (norm(frame.basis, axis=1) < 1e-13 * abs(frame.x)).any()
    ran_away = (stop == Stop.RUNAWAY) | (collapsed & problem.is_likelihood)
    at_bound, held = at_bound & (stationary | marched_off), held & (stationary | marched_off)

    x = xp.where(stationary & ~marched_off & ~irregular & ~at_kink.any(), frame.x + step, frame.x)
    x = xp.where(at_bound, xp.where(frame.gradient > 0, problem.lower, problem.upper), x)
    x = xp.clip(x, problem.lower, problem.upper)
    flat, jacobian = (x, np.eye(len(x))) if problem.chart is None else to_host(_through_chart(problem, x))

    root, loose = directions * ~shaky, jacobian @ (directions * (shaky & (shakiness < 1e5)))
    undetermined = norm(loose, axis=1) > 0.1 * norm(jacobian @ root, axis=1)
    heading = xp.where(marched_off, step, search.heading)
    pace = (jacobian @ heading) / norm(jacobian @ model.axes, axis=1) / norm(model.coaxes @ heading)
    signs = xp.sign(pace) * xp.where(
        ran_away, abs(pace) > 0.3 * xp.nanmax(abs(pace)), undetermined & (abs(pace) > 1e-3)
    )
    status = xp.select(
        [
            stop == Stop.NONFINITE,
            ran_away | (marched_off & undetermined.any()),
            ~stationary,
            undetermined.any(),
        ],
        [NONFINITE, DIVERGED, STALLED, UNIDENTIFIED],
        CONVERGED,
    )
    hopeless = (status == NONFINITE) | (status == STALLED) | ran_away
    return Solution(
        x=x,
        near=frame.x,
        root=xp.where(hopeless, np.nan, root),
        at_bound=at_bound & ~at_kink,
        at_kink=at_kink,
        flat=flat,
        jacobian=jacobian,
        void=loose * undetermined[:, None],
        undetermined=undetermined | hopeless,
        signs=xp.where(status == DIVERGED, xp.nan_to_num(signs), 0.0),
        value=xp.where(status == NONFINITE, np.nan, frame.value),
        status=status,
        steps=search.steps,
    )


@jax.jit
def _through_chart(problem: Problem, x: Array) -> tuple[Array, Array]:
    return problem.flat(x), jax.jacfwd(problem.flat)(x)
