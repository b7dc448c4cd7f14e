"""A start that is all but the optimum, for problems whose Hessian is costly.

A subsample gives a first optimum and its curvature. Passes that take only the gradient then close the gap,
and leave the solver about two Hessians to confirm it.
"""

import dataclasses
import functools

import jax
import numpy as np

from jaxest._arrays import Array, norm
from jaxest._solving.newton import Limits
from jaxest._solving.nonsmooth import bfgs_update
from jaxest._solving.problem import Problem, summed
from jaxest._solving.solve import solve
from jaxest._solving.verdict import CONVERGED
from jaxest._tracing.blocks import WIDE_VECTORS

_LEAST_WORK = 2e8
"""In rows times parameters squared. Below it, compiling two more passes costs more than it saves."""
_MOST_PASSES = 25


def head_start(problem: Problem, start: Array, limits: Limits) -> Array:
    """Returns `start` itself if the problem is small, or if the subsample has no regular optimum."""
    n, k = len(problem.weights), len(start)
    size = max(2**15, 100 * k)
    if not problem.per_row or problem.extra is not None or n * k**2 < _LEAST_WORK or n < 4 * size:
        return start
    rows = np.sort(np.random.default_rng(0).choice(n, size, replace=False))
    columns, weights = jax.tree.map(lambda a: np.asarray(a)[rows], (problem.columns, problem.weights))
    sample = dataclasses.replace(problem, columns=columns, weights=weights, total_weight=weights.sum())
    found = (
        solve(jax.device_put(sample), start, limits._replace(tol=np.float64(1e-2))) if weights.any() else None
    )
    if found is None or found.status != CONVERGED or (found.at_bound | found.at_kink).any():
        return start
    return _quasi_newton(
        problem, found.x, found.root * (sample.total_weight / problem.total_weight) ** 0.5, limits
    )


def _quasi_newton(problem: Problem, x: Array, root: Array, limits: Limits) -> Array:
    """BFGS from the inverse Hessian root @ root.T, for as long as whole steps behave."""
    inverse = np.eye(len(x))
    value, gradient = summed(_gradient_pass, problem, x)
    slope = gradient @ root
    # The first step is many standard errors long, whatever the scale of the objective.
    goal = 1e-2 * limits.tol * norm(slope)
    for _ in range(_MOST_PASSES):
        step = -inverse @ slope
        trial = x + root @ step
        if norm(step) < goal or not ((trial > problem.lower) & (trial < problem.upper)).all():
            break
        new_value, gradient = summed(_gradient_pass, problem, trial)
        change = gradient @ root - slope
        if not (new_value <= value + 1e-12 * abs(value) and step @ change > 0):
            break
        x, value, slope, inverse = trial, new_value, slope + change, bfgs_update(inverse, step, change)
    return x


@functools.partial(jax.jit, compiler_options=WIDE_VECTORS)
def _gradient_pass(problem: Problem, x: Array) -> tuple[Array, Array]:
    values, gradients = problem.slopes(x[None])
    return values[0], gradients[0]
