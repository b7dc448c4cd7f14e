"""The solver from start to verdict."""

from typing import NamedTuple

import numpy as np

from jaxest._arrays import Array, choose, cond, namespace, while_loop
from jaxest._solving.newton import Limits, Search, Stop, newton
from jaxest._solving.nonsmooth import finish_at_kinks, search_along_walls
from jaxest._solving.problem import Evaluation, Problem, evaluate
from jaxest._solving.steps import generic_vector, keep_inside, locate
from jaxest._solving.verdict import Solution, judge


def solve(problem: Problem, start: Array, limits: Limits) -> Solution:
    """Minimises the problem: with NumPy around one compiled pass, or wholly in JAX if `start` is traced."""
    xp = namespace(start)
    search = newton(problem, *_usable_start(problem, start), limits, xp.zeros((), int))
    at_kink = xp.zeros(len(start), bool)
    if problem.model.program.may_have_kinks:
        problem, search, at_kink = search_along_walls(problem, search, limits)
        search, at_kink = finish_at_kinks(problem, search, at_kink)
    search = cond(_may_be_plateau(search) & ~at_kink.any(), lambda: _probed(problem, search), lambda: search)
    return judge(problem, search, at_kink, limits)


class _Opening(NamedTuple):
    trial: Array
    best: Array
    found: Evaluation
    tries: Array
    proceed: Array


def _usable_start(problem: Problem, start: Array) -> tuple[Array, Evaluation]:
    """Mends a naive start, and evaluates it.

    Coefficients of 1 on raw columns give predictors in the thousands, so the unbounded coordinates of an
    absurd start shrink for as long as that helps. A 0 that the model divides by, as Box-Cox does, moves off.
    """
    xp, eye = namespace(start), np.eye(len(start))
    free = xp.isinf(problem.lower) & xp.isinf(problem.upper)
    absurd = 20 * problem.total_weight if problem.is_likelihood else 1e300

    def badness(found: Evaluation) -> Array:
        return xp.where(found.is_finite, found.value, np.inf)

    def attempt(state: _Opening) -> _Opening:
        trial, new = state.trial, evaluate(problem, state.trial, eye)
        bends = abs(new.hessian.diagonal()) + new.outer.diagonal()
        singular = (start == 0) & (bends > 1e36 * new.magnitude) & (state.tries == 0)
        better = (badness(new) < 0.75 * badness(state.found)) & ~singular.any()
        best, found = choose(better, (trial, new), (state.best, state.found))
        shrinks = (badness(found) > absurd) & (better | ~found.is_finite) & (start * free != 0).any()
        step_off = xp.minimum(0.01, (problem.upper - trial) / 2)
        trial = xp.where(singular.any(), trial + singular * step_off, xp.where(free, trial / 4, trial))
        return _Opening(trial, best, found, state.tries + 1, singular.any() | (shrinks & (state.tries < 25)))

    nudged = start + generic_vector(len(start)) * (1e-13 * abs(start) + 1e-30)
    x = xp.where((nudged > problem.lower) & (nudged < problem.upper), nudged, start)
    nothing = Evaluation(xp.asarray(np.inf, float), xp.zeros(()), 0 * x, 0 * eye, 0 * eye)
    last = while_loop(
        lambda state: state.proceed, attempt, _Opening(x, x, nothing, xp.zeros((), int), xp.asarray(True))
    )
    return last.best, last.found


def _may_be_plateau(search: Search) -> Array:
    """Where probabilities saturate, rounding can make the gradient zero and the curvature constant."""
    model = search.here.model
    return (search.stop == Stop.SETTLED) & (search.nears_limit | (model.muted & ~model.flat).any())


def _probed(problem: Problem, search: Search) -> Search:
    """Checks that the curvature survives a move of a small fraction of a standard error."""
    xp, here = namespace(search.radius), search.here
    frame, model = here.frame, here.model
    move = 1e-5 * here.span * generic_vector(len(frame.x)) * ~model.flat
    found = evaluate(problem, keep_inside(problem, here, frame.x + model.axes @ move), frame.basis)
    change = xp.nan_to_num(found.hessian - frame.hessian, nan=1e30, posinf=1e30, neginf=-1e30)
    probed = locate(problem, frame._replace(change=change))
    shaken = abs(probed.model.instability).max() > 0.3
    return choose(shaken, search._replace(here=probed, stop=0 * search.stop + Stop.UNSTEADY), search)
