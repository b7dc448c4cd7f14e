"""The optimum of a problem whose Hessian is costly, with one of them.

A subsample gives a first optimum and its curvature. Passes that take only the gradient then close the gap,
and one Hessian confirms the end.
"""

import dataclasses

import jax
import numpy as np

from jaxest._arrays import Array, norm
from jaxest._solving.from_afar import solve_from_afar
from jaxest._solving.newton import TOL, Limits, Stop, search_from
from jaxest._solving.nonsmooth import bfgs_update
from jaxest._solving.passes import evaluate, gradient_pass
from jaxest._solving.problem import Axes, Evaluation, Problem
from jaxest._solving.quadratic import first_frame
from jaxest._solving.solve import solve_with_retries
from jaxest._solving.steps import locate
from jaxest._solving.verdict import CONVERGED, Solution, judge
from jaxest._tracing.blocks import on_cpu

_LEAST_WORK = 3e7
"""In rows times parameters squared. Below it, compiling one more pass costs more than it saves, but
not for a mixture, whose term is several models."""
_MOST_PASSES = 25
_MOST_NEWTON = 20
"""With one tap and up to this many parameters, a Hessian costs two gradients and spares compiling them."""


def subsample(problem: Problem, size: int) -> Problem:
    """On that many of its rows, which are always the same."""
    rows = np.sort(np.random.default_rng(0).choice(len(problem.weights), size, replace=False))
    columns, weights = jax.tree.map(lambda a: np.asarray(a)[rows], (problem.columns, problem.weights))
    sample = dataclasses.replace(
        problem, columns=columns, weights=weights, total_weight=weights.sum(), stream=None
    )
    return sample if on_cpu() else jax.device_put(sample)


def solve_with_head_start(problem: Problem, start: Array, limits: Limits) -> Solution:
    """The usual search takes over if the problem is small, or if anything on the way is irregular."""
    n, k, size = len(problem.weights), len(start), problem.piece_length
    is_narrow = k <= _MOST_NEWTON and problem.has_one_tap
    is_costly = n * k**2 >= _LEAST_WORK or problem.joint is not None
    if size is None or problem.extra is not None or not (is_narrow or is_costly):
        return solve_from_afar(problem, start, limits)
    # A subsample that is large enough to have its own spares Newton's method a pass over all the rows.
    sample = subsample(problem, 4 * size if is_narrow and n >= 32 * size else size)
    total, rough = float(sample.total_weight), limits._replace(tol=np.float64(1e-2))
    found = solve_with_head_start(sample, start, rough) if total else None
    if found is None or found.status != CONVERGED or found.at_bound.any():
        return solve_from_afar(problem, start, limits)
    if found.at_kink.any():
        return solve_with_retries(problem, start, found.near, limits)
    if is_narrow:
        return solve_from_afar(problem, start, limits, found.x)
    root = found.root * (total / float(problem.total_weight)) ** 0.5
    x, has_arrived = _quasi_newton(problem, found.x, root, limits)
    is_plain = has_arrived and not problem.may_have_kinks
    confirmed = _confirmed(problem, x, root, limits) if is_plain else None
    return solve_from_afar(problem, start, limits, x) if confirmed is None else confirmed


def _confirmed(problem: Problem, x: Array, root: Array, limits: Limits) -> Solution | None:
    """The curvature is stable if it is much like the subsample's, which lies many standard errors away."""
    found = _evaluated(problem, x, root)
    if not found.is_finite or abs(np.linalg.eigvalsh(found.hessian) - 1).max() > 0.5:
        return None
    here = locate(problem, first_frame(problem, x, found, root)._replace(change=0 * root))
    # The verdict takes one more step, which squares the distance.
    if not here.is_within(100 * min(limits.tol, TOL)):
        return None
    search = search_from(here, np.int64(1), np.int64(Stop.SETTLED))
    solution = judge(problem, search, np.zeros(len(x), bool), limits)
    return solution if solution.status == CONVERGED and not solution.at_bound.any() else None


def _evaluated(problem: Problem, x: Array, root: Array) -> Evaluation:
    """Along the root. If no digits are at stake the pass is along the axes, as the subsample's were."""
    if np.linalg.cond(root / norm(root, axis=1)[:, None]) > 1e3:
        return evaluate(problem, x, root)
    found = evaluate(problem, x, Axes())
    hessian, dispersion = root.T @ found.hessian @ root, found.outer.diagonal() / found.hessian.diagonal()
    return found._replace(hessian=hessian, outer=dispersion.mean() * hessian)


def _quasi_newton(problem: Problem, x: Array, root: Array, limits: Limits) -> tuple[Array, bool]:
    """BFGS from the inverse Hessian root @ root.T while whole steps behave, and whether it arrived."""
    inverse = np.eye(len(x))
    value, gradient = gradient_pass(problem, x)
    slope = gradient @ root
    # The first step is many standard errors long, whatever the scale of the objective.
    goal = min(limits.tol, TOL) * norm(slope)
    for _ in range(_MOST_PASSES):
        step = -inverse @ slope
        trial = x + root @ step
        if not ((trial > problem.lower) & (trial < problem.upper)).all():
            break
        if norm(step) < goal:
            return trial, True
        new_value, gradient = gradient_pass(problem, trial)
        change = gradient @ root - slope
        if not (new_value <= value + 1e-12 * abs(value) and step @ change > 0):
            break
        x, value, slope, inverse = trial, new_value, slope + change, bfgs_update(inverse, step, change)
    return x, False
