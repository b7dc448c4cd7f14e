"""A start that is all but the optimum, for problems whose Hessian is costly.

A subsample gives a first optimum and its curvature. Passes that take only the gradient then close the gap,
and leave the solver about two Hessians to confirm it.
"""

import dataclasses

import jax
import numpy as np

from jaxest._arrays import Array, norm
from jaxest._solving.newton import Limits
from jaxest._solving.nonsmooth import bfgs_update
from jaxest._solving.problem import Problem, gradient_pass
from jaxest._solving.solve import solve
from jaxest._solving.verdict import CONVERGED

_LEAST_WORK = 2e8
"""In rows times parameters squared. Below it, compiling two more passes costs more than it saves."""
_MOST_PASSES = 25


def subsample(problem: Problem, size: int) -> Problem:
    """On that many of its rows, which are always the same."""
    rows = np.sort(np.random.default_rng(0).choice(len(problem.weights), size, replace=False))
    columns, weights = jax.tree.map(lambda a: np.asarray(a)[rows], (problem.columns, problem.weights))
    sample = dataclasses.replace(problem, columns=columns, weights=weights, total_weight=weights.sum())
    return jax.device_put(sample)


def head_start(problem: Problem, start: Array, limits: Limits) -> Array:
    """Returns `start` itself if the problem is small, or if the subsample has no regular optimum."""
    n, k = len(problem.weights), len(start)
    size = max(2**15, 100 * k)
    if not problem.per_row or problem.extra is not None or n * k**2 < _LEAST_WORK or n < 4 * size:
        return start
    sample = subsample(problem, size)
    total = float(sample.total_weight)
    found = solve(sample, start, limits._replace(tol=np.float64(1e-2))) if total else None
    if found is None or found.status != CONVERGED or (found.at_bound | found.at_kink).any():
        return start
    return _quasi_newton(problem, found.x, found.root * (total / problem.total_weight) ** 0.5, limits)


def _quasi_newton(problem: Problem, x: Array, root: Array, limits: Limits) -> Array:
    """BFGS from the inverse Hessian root @ root.T, for as long as whole steps behave."""
    inverse = np.eye(len(x))
    value, gradient = gradient_pass(problem, x)
    slope = gradient @ root
    # The first step is many standard errors long, whatever the scale of the objective.
    goal = 1e-2 * limits.tol * norm(slope)
    for _ in range(_MOST_PASSES):
        step = -inverse @ slope
        trial = x + root @ step
        if norm(step) < goal or not ((trial > problem.lower) & (trial < problem.upper)).all():
            break
        new_value, gradient = gradient_pass(problem, trial)
        change = gradient @ root - slope
        if not (new_value <= value + 1e-12 * abs(value) and step @ change > 0):
            break
        x, value, slope, inverse = trial, new_value, slope + change, bfgs_update(inverse, step, change)
    return x
