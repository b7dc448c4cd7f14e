"""Judges where the search ended: the status, and which directions the data determine."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxest._arrays import Array, choose, cond, namespace, norm, to_host
from jaxest._solving.newton import Limits, Search, Stop
from jaxest._solving.problem import Problem
from jaxest._solving.quadratic import diagonalise
from jaxest._solving.steps import Point, clearance, closing_on_bound, distance_downhill

STATUSES = ("converged", "diverged", "unidentified", "nonfinite", "stalled")
CONVERGED, DIVERGED, UNIDENTIFIED, NONFINITE, STALLED = range(len(STATUSES))


class Solution(NamedTuple):
    """The first five fields are in the solver's coordinates, and the next five in the flat parameters."""

    x: Array
    near: Array
    """Where the derivatives were taken: within the tolerance of `x`, off any bound or special point."""
    root: Array
    """root @ root.T is the inverse Hessian over the directions that are determined. Other columns are 0."""
    at_bound: Array
    at_kink: Array
    flat: Array
    jacobian: Array
    void: Array
    """Directions, as columns, that the data do not determine."""
    undetermined: Array
    """The parameters that a failure concerns."""
    signs: Array
    """+1 or -1 for a parameter that runs off in that direction, else 0."""
    value: Array
    status: Array
    steps: Array

    @property
    def replicate(self) -> Array:
        """`flat`, but infinite where a parameter runs off one way, and NaN where it is undetermined."""
        xp, failed = namespace(self), (self.status != CONVERGED) & self.undetermined
        return xp.where(failed, xp.where(self.signs != 0, self.signs * np.inf, np.nan), self.flat)


def first_failure(statuses: Sequence[Array]) -> Array:
    xp = namespace(statuses)
    return functools.reduce(
        lambda first, later: xp.where(first != CONVERGED, first, later), statuses, np.int64(CONVERGED)
    )


def judge(problem: Problem, search: Search, at_kink: Array, limits: Limits) -> Solution:
    xp, stop = namespace(search.radius), search.stop
    ran_away, at_limit = stop == Stop.RUNAWAY, _ended_at_limit(search, at_kink)
    here = choose(at_limit, search.furthest, search.here)
    marched_off = at_limit & (abs(here.model.instability).max() > 0.1)
    is_steady = ((stop == Stop.SETTLED) | at_limit) & ~marched_off

    at_bound = closing_on_bound(problem, here) & ~ran_away
    threshold = xp.where(is_steady, 1e2, limits.steadiness)
    root, loose = _split_directions(problem, here, at_bound | at_kink, threshold, marched_off)
    irregular = (loose != 0).any()
    stationary = is_steady | marched_off | (stop == Stop.UNSTEADY)
    stationary |= (stop == Stop.STUCK) & here.is_within(1e-5) & irregular
    at_bound &= stationary

    x, value = _last_step(problem, here, stationary & ~irregular & ~at_kink.any(), at_bound)
    flat, jacobian = through_chart(problem, x)
    # A loose coordinate does no harm if no parameter follows it, as with the shares of an empty remainder.
    undetermined = norm(jacobian @ loose, axis=1) > 0.1 * norm(jacobian @ root, axis=1)
    diverged = ran_away | (marched_off & undetermined.any())
    causes = [stop == Stop.NONFINITE, diverged, ~stationary, undetermined.any()]
    headings = jacobian @ _runaway_heading(problem, search), _march_heading(here, jacobian) * undetermined
    return Solution(
        x=x,
        near=here.frame.x,
        root=xp.where(stationary, root, np.nan),
        at_bound=at_bound & ~at_kink,
        at_kink=at_kink,
        flat=flat,
        jacobian=jacobian,
        void=(jacobian @ loose) * undetermined[:, None],
        undetermined=undetermined | ~stationary,
        signs=xp.where(diverged, xp.sign(xp.where(ran_away, *headings)), 0.0),
        value=xp.where(stop == Stop.NONFINITE, np.nan, value),
        status=xp.select(causes, [NONFINITE, DIVERGED, STALLED, UNIDENTIFIED], CONVERGED),
        steps=search.steps,
    )


def _last_step(problem: Problem, here: Point, polish: Array, at_bound: Array) -> tuple[Array, Array]:
    """The point and the objective after one more Newton step, unevaluated, and a snap onto the bounds."""
    xp, frame = namespace(here.frame.x), here.frame
    x = xp.where(polish, frame.x + here.model.axes @ here.model.newton, frame.x)
    x = xp.where(at_bound, xp.where(frame.gradient > 0, problem.lower, problem.upper), x)
    x = xp.clip(x, problem.lower, problem.upper)
    return x, frame.value + frame.gradient @ ((x - frame.x) * at_bound)


def _ended_at_limit(search: Search, at_kink: Array) -> Array:
    """Whether the search found no optimum, and gained next to nothing after it was last nearing a limit."""
    stop, furthest = search.stop, search.furthest
    irregular = (stop == Stop.SETTLED) & search.here.model.flat.any() & ~at_kink.any()
    irregular |= (stop == Stop.UNSTEADY) | (stop == Stop.STUCK)
    gained = furthest.frame.value - search.here.frame.value
    ended_there = gained <= 10 * furthest.model.decrement**2 + 1e-2 * furthest.unit
    # A scale also marches up from a start that is far too small, but then much is still to be gained.
    ended_there &= furthest.is_within(1.0) | (furthest.model.decrement < 1e-3 * search.start.span)
    return (search.nears_limit & irregular & ended_there) | search.lost_in_rounding


def _split_directions(
    problem: Problem, here: Point, held: Array, threshold: Array, marched_off: Array
) -> tuple[Array, Array]:
    """With the `held` coordinates fixed: directions of sound curvature, and the rest, at unit curvature.

    Curvature is unsound if it is absent, negative, or changed by more than `threshold` over the last step.
    """
    xp, frame = namespace(held), here.frame
    stiffness = 1e20 * frame.diagonal * held
    is_bounded = (held | xp.isfinite(distance_downhill(problem, frame))).any()
    model = cond(is_bounded, lambda: diagonalise(frame, stiffness), lambda: here.model)
    # One decomposition separates the three kinds, by giving each its own range of eigenvalues.
    sound = ~model.flat & (model.curvature > 0)
    # Along a curved ridge the cross terms swing too, so an axis that shakes by itself is set aside first.
    shaking = abs(model.instability.diagonal())
    sound &= (shaking < xp.maximum(threshold, 0.1)) | marched_off
    damping = sound / (1 + shaking) ** 0.5
    doubt = xp.clip(model.instability * xp.outer(damping, damping), -10, 10) + xp.diag(1e4 * ~sound)
    kinds, turn = xp.linalg.eigh(doubt + 1e7 * (model.axes.T * stiffness) @ model.axes)
    directions = (model.axes * model.firmness**-0.5) @ turn * ~held[:, None]
    return directions * (abs(kinds) <= threshold), directions * ((abs(kinds) > threshold) & (kinds < 1e6))


def _march_heading(here: Point, jacobian: Array) -> Array:
    """Newton's step in the flat parameters, for those that take a real part in it."""
    axes = jacobian @ here.model.axes
    step = axes @ here.model.newton
    return step * (abs(step) > 1e-3 * norm(axes, axis=1) * norm(here.model.newton))


def _runaway_heading(problem: Problem, search: Search) -> Array:
    """The way that the leading coordinates went. A mean that only follows a collapsing scale is not one."""
    xp, here, start = namespace(search.radius), search.here, search.start
    collapsed = here.reach < 1e-6 * start.reach
    to_bound = clearance(problem, here) < 1e-6 * clearance(problem, start)
    pace = abs(search.heading) / here.reach * xp.where(collapsed, 1e-30, 1.0)
    leads = xp.where((collapsed & to_bound).any(), collapsed & to_bound, pace > 0.3 * pace.max())
    return (here.frame.x - start.frame.x) * leads


def flat_root(problem: Problem, solution: Solution, root: Array) -> Array:
    """In the flat parameters. With no chart, a large product with the identity is spared."""
    return root if problem.chart is None else solution.jacobian @ root


def through_chart(problem: Problem, x: Array) -> tuple[Array, Array]:
    """The flat parameters, and their Jacobian."""
    return (x, np.eye(len(x))) if problem.chart is None else to_host(_through_chart(problem, x))


@jax.jit
def _through_chart(problem: Problem, x: Array) -> tuple[Array, Array]:
    return problem.flat(x), jax.jacfwd(problem.flat)(x)
