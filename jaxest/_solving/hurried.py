"""Plain Newton steps, which small fits try first. They accept only a clearly regular optimum."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jaxest._arrays import (
    EPS,
    Array,
    cholesky_and_inverse,
    choose,
    equilibrated,
    namespace,
    norm,
    transformed,
    while_loop,
)
from jaxest._solving import passes
from jaxest._solving.newton import Limits
from jaxest._solving.problem import Axes, Evaluation, Problem
from jaxest._solving.steps import generic_vector, nudged
from jaxest._solving.verdict import CONVERGED, STALLED, Solution, through_chart
from jaxest._tracing.fast_math import with_fast_math

_MOST_STEPS = 25


class _Walk(NamedTuple):
    trial: Array
    best: Array
    value: Array
    gradient: Array
    pivots: Array
    """Of the Hessian's Cholesky factor."""
    root: Array
    steps: Array
    proceed: Array
    settled: Array


def solve_hurried(problem: Problem, start: Array, limits: Limits) -> Solution:
    """The status is "stalled" wherever the full solver is needed. The result has no derivative."""
    if transformed():
        return _compiled_walk(problem, start, limits)
    # On few rows, it saves more to share one compiled pass with the full solver.
    axes = Axes() if problem.is_long else np.eye(len(start))
    return _walk(lambda x: passes.evaluate(problem, x, axes), problem, start, limits)


@jax.jit
def _compiled_walk(problem: Problem, start: Array, limits: Limits) -> Solution:
    return _walk(with_fast_math(lambda x: problem.evaluated(x, Axes())), problem, start, limits)


def _walk(
    evaluate: Callable[[Array], Evaluation], problem: Problem, start: Array, limits: Limits
) -> Solution:
    xp, k = namespace(start), len(start)
    # Digits are lost as the square of this. Eagerly the full solver is cheap, so less is risked.
    most_inflation = 1e3 if xp is np else 1e4
    spares_passes = problem.is_long and not problem.may_have_kinks

    def advance(last: _Walk) -> _Walk:
        x, found = last.trial, evaluate(last.trial)
        scaled, scale = equilibrated(found.hessian)
        triangle, inverse = cholesky_and_inverse(scaled)
        root = inverse.T / scale[:, None]
        slope, spread = found.gradient @ root, found.outer.diagonal() / scale**2
        error = 1.0 if problem.is_likelihood else spread.mean() ** 0.5

        inside = ((x > problem.lower) & (x < problem.upper)).all()
        is_firm, is_first = found.is_finite & (abs(inverse).max() < most_inflation), last.steps == 0
        fall, blur = last.value - found.value, 1e-12 * found.magnitude
        most, least = last.gradient @ (last.best - x), found.gradient @ (last.best - x)
        # Where the objective is not convex there may be several optima, and the full solver's is the answer.
        is_convex = is_firm & (is_first | ((fall >= least - blur) & (fall <= most + blur)))
        descended = inside & is_convex & (is_first | (fall >= most / 8 - blur))
        change = abs(triangle.diagonal() * scale / last.pivots - 1).max()
        before = norm(last.gradient @ last.root)
        # The last step is not evaluated. It may be longer if the curvature will change by under `tol`.
        slack = xp.clip(before / error / (change + EPS), 1, 1e4) if spares_passes else 1
        is_near = norm(slope) < xp.minimum(slack * limits.tol, xp.maximum(limits.tol, 1e-4)) * error
        # Where probabilities saturate, rounding can make the gradient zero and the curvature constant.
        is_live = (spread > 1e-6 * found.magnitude / problem.total_weight).all()
        has_ended = descended & is_near & (change < limits.steadiness / 2)
        settled = has_ended & is_live

        # Near a regular optimum the steps shrink fast. Where they do not, the full solver may march past it.
        creeps = descended & ~is_first & (before < 0.3 * error) & (norm(slope) > 0.3 * before + 1e-4 * error)

        # Some library derivatives are wrong at one exact point, so no step lands on one.
        target = x - root @ (slope + 1e-10 * error * generic_vector(k) * ~settled)
        ahead = last._replace(
            trial=target,
            best=x,
            value=found.value,
            gradient=found.gradient,
            pivots=triangle.diagonal() * scale,
            root=root,
        )
        back = last._replace(trial=(x + last.best) / 2)
        # A shortened step for a sum of squares could cross a pole, which the full solver guards against.
        may_shorten = ~is_first & (is_convex | ~inside | ~found.is_finite) & (not problem.is_sum_of_squares)
        proceed = (
            (descended | may_shorten)
            & ~(has_ended | creeps)
            & (last.steps + 1 < xp.minimum(limits.max_steps, _MOST_STEPS))
        )
        return choose(descended, ahead, back)._replace(steps=last.steps + 1, proceed=proceed, settled=settled)

    x, yes = nudged(problem, start), xp.array(True)
    first = _Walk(
        x,
        x,
        xp.full((), xp.inf, float),
        xp.zeros(k),
        xp.zeros(k),
        xp.zeros((k, k)),
        xp.zeros((), int),
        yes,
        ~yes,
    )
    last = while_loop(lambda walk: walk.proceed, advance, first)
    (flat, jacobian), nowhere = through_chart(problem, last.trial), xp.zeros(k, bool)
    return Solution(
        x=last.trial,
        near=last.best,
        root=last.root,
        at_bound=nowhere,
        at_kink=nowhere,
        flat=flat,
        jacobian=jacobian,
        void=xp.zeros((len(flat), k)),
        undetermined=xp.full(len(flat), ~last.settled),
        signs=xp.zeros(len(flat)),
        value=last.value,
        status=xp.where(last.settled, CONVERGED, STALLED).astype(int),
        steps=last.steps,
    )
