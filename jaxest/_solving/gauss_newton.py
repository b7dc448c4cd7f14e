"""Levenberg and Marquardt's approach to the optimum of a sum of squares.

Far from the optimum the residuals' own curvature misleads Newton's method, so this runs first.
"""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from jaxest._arrays import EPS, Array, choose, cond, namespace, norm, while_loop
from jaxest._solving.passes import summed
from jaxest._solving.problem import Problem
from jaxest._solving.steps import nudged

_DAMPINGS = np.append(0.0, np.logspace(-16, 0, 129))
_MOST_STEPS = 2000
_MOST_UPHILL = 30


class _Approach(NamedTuple):
    x: Array
    products: Array
    """The normal equations at `x`."""
    scale: Array
    radius: Array
    steps: Array
    proceed: Array
    arrived: Array
    is_linear: Array
    """Whether the Jacobian has not changed so far."""


def normal_equations(problem: Problem, x: Array, basis: Array) -> Array:
    return summed(_normal_pass, problem, x, basis)


_normal_pass = jax.jit(lambda problem, x, basis: problem.normal_equations(x, basis))


def approach(problem: Problem, start: Array) -> Array:
    """A point within about a hundredth of a standard error of an optimum, if the steps get so far.

    A long step can jump a pole, as of a x / (b + x). If a sign has changed, a path that keeps them competes.
    Other problems than nonlinear sums of squares keep their start.
    """
    if not problem.is_sum_of_squares or problem.is_linear:
        return start
    xp, bold = namespace(start), descend(problem, start)

    def compete() -> _Approach:
        lower = xp.where(start > 0, xp.maximum(problem.lower, 0), problem.lower)
        upper = xp.where(start < 0, xp.minimum(problem.upper, 0), problem.upper)
        wary = descend(dataclasses.replace(problem, lower=lower, upper=upper), start, most_steps=30)
        is_better = wary.products[0, 0] < 0.999 * bold.products[0, 0]
        return cond(is_better, lambda: descend(problem, wary.x), lambda: bold)

    if problem.residual is None:
        return bold.x
    return cond((bold.x * start < 0).any() & ~bold.is_linear, compete, lambda: bold).x


def descend(problem: Problem, start: Array, goal: Array = None, most_steps: int = _MOST_STEPS) -> _Approach:
    """It has arrived once a whole Gauss-Newton step would move the residuals by less than `goal`."""
    xp, eye = namespace(start), np.eye(len(start))

    def advance(state: _Approach) -> _Approach:
        x, products = state.x, state.products
        scale = xp.maximum(state.scale, products.diagonal()[1:] ** 0.5)
        divisor = xp.where(scale > 0, scale, 1.0)
        curvature, axes = xp.linalg.eigh(products[1:, 1:] / divisor / divisor[:, None])
        slope, firmness = (products[0, 1:] / divisor) @ axes, xp.maximum(curvature, 1e-15)
        candidates = -slope / (firmness + _DAMPINGS[:, None] * (norm(slope) / state.radius))
        first = ((norm(candidates, axis=1) <= state.radius) | (_DAMPINGS == 1)).argmax()
        target = x + axes @ candidates[first] / divisor
        trial = xp.clip(target, x - 0.9 * (x - problem.lower), x + 0.9 * (problem.upper - x))

        step, found = trial - x, normal_equations(problem, trial, eye)
        predicted = -step @ (2 * products[0, 1:] + products[1:, 1:] @ step)
        fall, blur = products[0, 0] - found[0, 0], 100 * EPS * products[0, 0]
        ratio = xp.where(xp.isfinite(found).all() & (predicted > 0), (fall + blur) / predicted, -1.0)
        length = norm(candidates[first])
        if problem.residual is None:
            # Weights that ignore the moments' units make a narrow valley. The length of the step that is left
            # does not depend on them (Deuflhard's natural monotonicity).
            whole = norm(candidates[0])
            is_nearer = _whole_step(found, divisor) < whole - length / 2
            ratio = xp.where(is_nearer & (state.steps < _MOST_UPHILL), 1.0, ratio)
        is_linear = state.is_linear & (abs(found - products)[1:, 1:] <= 1e-12 * scale * scale[:, None]).all()
        radius = xp.where(
            ratio > 0.75, xp.where(is_linear, 1e6, 2) * length, length / xp.where(ratio > 0.25, 1, 4)
        )

        enough = 1e-2 * (products[0, 0] / problem.total_weight) ** 0.5 if goal is None else goal
        x, products = choose(ratio > 1e-4, (trial, found), (x, products))
        left = norm((products[0, 1:] / divisor) @ axes / firmness**0.5)
        arrived = (left <= enough) & (curvature[0] > 1e-14) & (trial == target).all()
        useless = (predicted <= blur) | (radius < 1e-13 * norm(scale * x)) | (length == 0)
        proceed = ~arrived & ~useless & (state.steps < most_steps)
        return _Approach(x, products, scale, radius, state.steps + 1, proceed, arrived, is_linear)

    products = normal_equations(problem, nudged(problem, start), eye)
    usable = xp.isfinite(products).all()
    products = xp.where(usable, products, 0.0)
    size = norm(products.diagonal()[1:] ** 0.5 * start)
    radius, yes = xp.where(size > 0, size, 100 * products[0, 0] ** 0.5), xp.asarray(True)
    first = _Approach(start, products, 0 * start, radius, xp.zeros((), int), usable, ~yes, yes)
    return while_loop(lambda state: state.proceed, advance, first)


def _whole_step(products: Array, divisor: Array) -> Array:
    """The scaled length of a Gauss-Newton step. It is infinite on a plateau."""
    xp, scaled = namespace(products), products[1:, 1:] / divisor / divisor[:, None]
    curvature, axes = xp.linalg.eigh(xp.where(xp.isfinite(products).all(), scaled, 0.0))
    return xp.where(curvature[0] > 1e-15, norm((products[0, 1:] / divisor) @ axes / curvature), np.inf)
