"""A pass whose Hessian is X' D X, for a model with few linear taps."""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxest._arrays import Array
from jaxest._solving.moments import MomentProblem
from jaxest._solving.problem import Evaluation, Problem
from jaxest._tracing.taps import usable_taps


def tapped_evaluator(problem: Problem, start: Array) -> Callable[[Array], Evaluation]:
    """Along the coordinates. With taps, only the diagonal of the scores' outer product is filled."""
    is_plain = not isinstance(problem, MomentProblem) and problem.per_row and problem.chart is None
    eye, weights, n = jnp.eye(len(start)), problem.weights, len(problem.weights)
    if not is_plain or (taps := usable_taps(problem.model.program)) is None:
        return lambda x: problem.evaluated(x, eye)
    columns, count = problem.counted(problem.columns, weights != 0), len(taps.shared)
    loadings = jax.vmap(lambda row: taps.slopes(problem.model, start, row), axis_size=n)(columns)
    turned = [loading.T for loading in loadings]

    def evaluate(x: Array) -> Evaluation:
        values = jax.vmap(lambda row: taps.values(problem.model, x, row), out_axes=taps.axes, axis_size=n)(
            columns
        )
        terms, *derivatives = problem.tap_derivatives(taps, n)(values, columns)
        bends = dict(zip(itertools.combinations_with_replacement(range(count), 2), derivatives[count:]))
        scores: Array = sum(slope * own for slope, own in zip(derivatives, turned))
        hessian = sum(
            (sum(bends[min(a, b), max(a, b)] * own for b, own in enumerate(turned)) * weights) @ loading
            for a, loading in enumerate(loadings)
        )
        sums = terms @ weights, abs(terms) @ weights, scores @ weights, hessian, jnp.diag(scores**2 @ weights)
        return problem.evaluated(x, eye, sums)

    return evaluate
