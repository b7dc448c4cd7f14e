"""Scores and Fisher information, at a fit or at any value of the parameters."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxest._arrays import Array, PyTree, is_traced, namespace
from jaxest._estimators.setup import set_up
from jaxest._inputs.parameters import read_parameters
from jaxest._inputs.wording import check_choice, rows_phrase
from jaxest._results.fit import Fit
from jaxest._solving.diagnosis import check_indices
from jaxest._solving.problem import Problem, evaluate, row_terms, scores
from jaxest._solving.steps import generic_vector
from jaxest._tracing.scope import float64


@float64
def score(loglik: Callable | Fit, params: PyTree = None, data: Any = None, **options: Any) -> Array:
    """The n by k derivatives of each row's log-likelihood in the flat parameters.

    Pass a `Fit` alone, or a model with `params`, `data` and any of the options `response`, `per_row`,
    `missing` and the weights of `jx.mle`. Scores are not multiplied by the weights; a row of weight zero has
    a score of zero. For an M-estimate they are the derivatives of minus the loss.

    >>> import jaxest as jx
    >>> jx.score(lambda m, y: -((y - m) ** 2) / 2, 2.0, [1, 3, 6]).round(6).ravel()
    array([-1.,  1.,  4.])
    """
    problem, flat = _located(loglik, params, data, options)
    return scores(problem, flat, np.eye(len(flat)))


@float64
def fisher(
    loglik: Callable | Fit, params: PyTree = None, data: Any = None, *, kind: str = "observed", **options: Any
) -> Array:
    """The k by k information in the flat parameters, as a weighted sum over the rows.

    `kind` is "observed", minus the Hessian of the log-likelihood, or "opg", the outer product of the scores.
    The other arguments are those of `jx.score`.

    >>> import jaxest as jx
    >>> jx.fisher(lambda m, y: -((y - m) ** 2) / 2, 2.0, [1, 3, 6], kind="opg").round(6)
    array([[18.]])
    """
    check_choice("kind", kind, ["observed", "opg"])
    problem, flat = _located(loglik, params, data, options)
    found = evaluate(problem, flat, np.eye(len(flat)))
    return (found.hessian if kind == "observed" else found.outer).copy()


def _located(loglik: Callable | Fit, params: PyTree, data: Any, options: dict) -> tuple[Problem, Array]:
    """The problem in the flat parameters, and the point at which to differentiate it."""
    if isinstance(loglik, Fit):
        if params is not None or data is not None or options:
            raise TypeError("A Fit brings its own parameters, data and options. Pass it alone.")
        loglik._require_unbatched("A score or an information matrix")
        problem = dataclasses.replace(loglik._origin.problem, chart=None)
        return problem, _nudged(problem, loglik.flat, loglik._state.ranges.high)
    if params is None or data is None:
        raise TypeError("Pass a Fit alone, or the log-likelihood, the parameters and the data.")
    for name in options.keys() - {"response", "per_row", "freq_weights", "prob_weights", "missing"}:
        raise TypeError(
            f"{name}= is not an option here. The options are response, per_row, missing and the weights."
        )
    parameters = read_parameters(params, as_start=False)
    setup = set_up(loglik, parameters, data, is_likelihood=True, **options)
    problem = dataclasses.replace(setup.problem, chart=None)
    flat = _nudged(problem, parameters.flat, parameters.high)
    terms = row_terms(problem, flat)
    if not is_traced(terms) and (rows := np.flatnonzero(~np.isfinite(terms))).size:
        check_indices(problem, flat, setup.labels)
        where = rows_phrase(setup.labels.positions(rows))
        raise ValueError(
            f"The log-likelihood is not finite at these parameters, in {where}. "
            "Check that they are valid, and that the data are inside the model's support."
        )
    return problem, flat


def _nudged(problem: Problem, flat: Array, high: Array) -> Array:
    """Some library derivatives are wrong at one exact point, such as a logit of 0. Steps just off it."""
    outer = evaluate(problem, flat, np.eye(len(flat))).outer.diagonal()
    xp = namespace(flat, outer)
    reach = xp.where(outer > 1e-30, outer / problem.total_weight, 1.0) ** -0.5
    shift = abs(generic_vector(len(flat))) * (2e-15 * abs(flat) + 1e-14 * xp.minimum(reach, 1.0))
    shift = xp.where(flat + shift < high, shift, -shift)
    return flat + (jax.lax.stop_gradient(shift) if is_traced(shift) else shift)
