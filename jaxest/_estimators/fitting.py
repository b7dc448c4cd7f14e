"""What every estimator does once it has a model: solve, attach a covariance, and raise on failure."""

import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxest._arrays import Array, PyTree, cond, is_traced, namespace, to_host
from jaxest._estimators.setup import set_up
from jaxest._inference.covariances import read_covariance
from jaxest._inference.wald import Ranges
from jaxest._inputs.parameters import Parameters, read_parameters
from jaxest._inputs.wording import check_count
from jaxest._results.estimate import State
from jaxest._results.fit import Fit, FitError
from jaxest._results.origin import Inputs, Origin
from jaxest._solving.diagnosis import check_indices, diagnose
from jaxest._solving.newton import Limits
from jaxest._solving.problem import Problem
from jaxest._solving.starts import best_solution, scattered_starts
from jaxest._solving.verdict import CONVERGED, NONFINITE, STATUSES

_MOST_PARAMETERS = 5000


def fit_model(
    fn: Callable,
    init: PyTree,
    data: Any,
    *,
    is_likelihood: bool,
    cov: Any,
    throw: bool,
    tol: float,
    max_steps: int,
    starts: Any,
    **options: Any,
) -> Fit:
    """`options` are those of `set_up`."""
    limits = _limits(tol, max_steps)
    if not isinstance(throw, bool):
        raise TypeError(f"throw= is True or False, not {throw!r}.")
    if cov is None:
        cov = "observed" if is_likelihood and options["prob_weights"] is None else "HC0"
    covariance, cluster = read_covariance(cov, is_likelihood=is_likelihood)
    parameters = read_parameters(init, as_start=True)
    if not len(parameters.box()[0]):
        raise ValueError("There are no free parameters: the fixed entries of the simplex settle the rest.")
    if parameters.layout.size > _MOST_PARAMETERS:
        raise ValueError(
            f"init has {parameters.layout.size:,} free parameters, and the limit is {_MOST_PARAMETERS:,}: "
            "the solver works with dense matrices. Hold some with jx.fixed, or absorb fixed effects first."
        )
    setup = set_up(fn, parameters, data, is_likelihood=is_likelihood, cluster=cluster, **options)
    problem, labels = setup.problem, setup.labels

    solution = best_solution(problem, _starts(problem, parameters, starts), limits)
    eager = not is_traced(solution)
    if eager and solution.status == NONFINITE:
        check_indices(problem, solution.near, labels)
    on_bound = cond(
        solution.at_bound.any(),
        lambda: to_host(parameters.on_edge(solution.at_bound, solution.flat)),
        lambda: np.zeros(len(solution.flat), bool),
    )
    at_kink = ((solution.jacobian != 0) & solution.at_kink).any(1)
    inputs = Inputs(setup.table, parameters)
    origin = Origin(problem, setup.sampling, solution, limits, on_bound, at_kink, inputs, covariance)

    converged, raises = solution.status == CONVERGED, throw and eager
    linear = origin.linearise(parameters.layout.names, trusted=converged | raises)
    fit = Fit._of(State(parameters.layout, linear, Ranges(parameters.low, parameters.high), origin))
    if raises and not converged:
        message, concerned = diagnose(problem, solution, labels, max_steps)
        raise FitError(message, STATUSES[solution.status], concerned, fit)
    return fit


def _limits(tol: float, max_steps: int) -> Limits:
    check_count("max_steps", max_steps)
    if not isinstance(tol, numbers.Real) or not 0 < tol < 1:
        raise ValueError(f"tol= is a fraction of a standard error, between 0 and 1, not {tol!r}.")
    return Limits(np.float64(tol), np.int64(max_steps))


def _starts(problem: Problem, parameters: Parameters, starts: Any) -> Array:
    first = parameters.coordinates(parameters.flat)
    if not isinstance(starts, list | tuple):
        check_count("starts", starts)
        return first[None] if starts == 1 else scattered_starts(problem, first, starts)
    others = [parameters.flat_of(start, f"starts[{i}]") for i, start in enumerate(starts)]
    for i, flat in enumerate(others):
        if not is_traced(flat) and not parameters.contains(flat):
            raise ValueError(f"starts[{i}] is not inside the bounds that init declares. Move it inside them.")
    return namespace(first, others).stack([first, *map(parameters.coordinates, others)])
