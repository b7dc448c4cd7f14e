"""A pass whose Hessian is X' D X, for a model with few linear taps."""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxest._arrays import Array
from jaxest._solving.moments import MomentProblem
from jaxest._solving.problem import Evaluation, Problem
from jaxest._solving.working_set import WorkingSet
from jaxest._tracing.taps import usable_taps


def tapped_evaluator(problem: Problem, start: Array, working: WorkingSet) -> Callable[[Array], Evaluation]:
    """Along the set's coordinates. With taps, only the diagonal of the scores' outer product is filled."""
    is_plain = not isinstance(problem, MomentProblem) and problem.per_row and problem.chart is None
    eye, weights, n = working.basis(len(start)), problem.weights, len(problem.weights)
    if not is_plain or (taps := usable_taps(problem.model.program)) is None:
        return lambda x: problem.evaluated(x, eye)
    columns, count = problem.counted(problem.columns, weights != 0), len(taps.shared)
    loadings = jax.vmap(lambda row: taps.slopes(problem.model, start, row), axis_size=n)(columns)
    narrow = [working.own(loading) for loading in loadings]
    turned = [loading.T for loading in narrow]

    def evaluate(x: Array) -> Evaluation:
        values = jax.vmap(lambda row: taps.values(problem.model, x, row), out_axes=taps.axes, axis_size=n)(
            columns
        )
        terms, *derivatives = problem.tap_derivatives(taps, n)(values, columns)
        bends = dict(zip(itertools.combinations_with_replacement(range(count), 2), derivatives[count:]))
        scores: Array = sum(slope * own for slope, own in zip(derivatives, turned))
        hessian = sum(
            (sum(bends[min(a, b), max(a, b)] * own for b, own in enumerate(turned)) * weights) @ loading
            for a, loading in enumerate(narrow)
        )
        if working.places is None:
            gradient = scores @ weights
        else:
            gradient = sum((slope * weights) @ loading for slope, loading in zip(derivatives, loadings))
        sums = terms @ weights, abs(terms) @ weights, gradient, hessian, jnp.diag(scores**2 @ weights)
        return problem.evaluated(x, eye, sums)

    return evaluate
