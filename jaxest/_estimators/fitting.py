"""What every estimator does once it has a model: solve, attach a covariance, and raise on failure."""

import dataclasses
import functools
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxest._arrays import Array, PyTree, is_traced, namespace
from jaxest._estimators import inner_fits
from jaxest._inference.covariances import Covariance, Meat, read_covariance
from jaxest._inference.wald import Ranges
from jaxest._inputs.limits import MOST_STARTS
from jaxest._inputs.parameters import Parameters
from jaxest._inputs.sampling import Sampling
from jaxest._inputs.table import Table, option_column
from jaxest._inputs.wording import check_count, check_flag
from jaxest._modelling.parts import Part, check_support
from jaxest._modelling.setup import Finish, Setup, set_up
from jaxest._results.fit import Fit, FitError
from jaxest._results.state import State
from jaxest._solving.diagnosis import check_indices, diagnose
from jaxest._solving.newton import Limits
from jaxest._solving.passes import evaluate
from jaxest._solving.problem import Problem
from jaxest._solving.starts import best_solution, scattered_starts
from jaxest._solving.verdict import CONVERGED, NONFINITE, STATUSES, through_chart
from jaxest._sources.optimum import Optimum
from jaxest._sources.origin import Inputs, Origin, Recipe
from jaxest._tracing.replicate import enclosing


@dataclasses.dataclass(frozen=True)
class Job:
    """What an estimator's own step is given."""

    setup: Setup
    sampling: Sampling
    covariance: Covariance
    limits: Limits
    starts: Any

    def best(self, problem: Problem) -> Any:
        return best_solution(problem, read_starts(problem, self.setup.parameters, self.starts), self.limits)


def plain_optimum(job: Job) -> Optimum:
    setup = job.setup
    return Optimum.of(setup.problem, job.best(setup.problem), job.limits, setup.law, setup.parameters)


def fit_parts(
    parts: Sequence[Part],
    init: PyTree,
    data: Sequence[Any],
    *,
    cov: Any,
    throw: bool,
    tol: float,
    max_steps: int,
    starts: Any,
    extra: Callable | None = None,
    finish: Finish | None = None,
    solve: Callable[..., Optimum] = plain_optimum,
    result: type[Fit] = Fit,
) -> Any:
    """The default `cov` is a likelihood's."""
    check_flag("throw", throw)
    if cov is None:
        cov = "observed" if all(part.prob_weights is None for part in parts) else "HC0"
    estimator, (covariance, cluster) = (
        _Estimator(solve, _limits(tol, max_steps), throw, result),
        read_covariance(cov),
    )
    tables = [own if isinstance(own, Table) else Table(own) for own in data]
    setup = set_up(parts, tables, init, as_start=True, extra=extra, cluster=cluster, finish=finish)
    return estimator.fit(setup, covariance, cluster, starts)


@dataclasses.dataclass(frozen=True)
class _Estimator:
    solve: Callable[..., Optimum]
    limits: Limits
    throw: bool
    result: type[Fit]

    def fit(self, setup: Setup, covariance: Covariance, cluster: Sequence[Any], starts: Any) -> Fit:
        parameters, table, part = setup.parameters, setup.table, setup.pieces[0].part
        columns = tuple(option_column(table, given, "cluster=", setup.sampling.supplied) for given in cluster)
        sampling = setup.sampling.clustered_by(table, columns)
        for piece in setup.pieces:
            if piece.part.support is not None:
                check_support(piece)
        source = self.solve(Job(setup, sampling, covariance, self.limits, starts))
        response = None if setup.law is None else setup.pieces[0].model.used[setup.law.position].name
        read = tuple(column.name for column in setup.pieces[0].model.used) if len(setup.pieces) == 1 else ()
        streams = tuple(piece.problem.stream for piece in setup.pieces if piece.problem.stream)
        recipe = Recipe(
            tuple(piece.table for piece in setup.pieces),
            lambda: parameters.layout.tree(source.solution.flat),
            functools.partial(self._remake, setup),
            (*cluster, *(given for piece in setup.pieces for given in piece.part.by_row)),
            setup=setup,
        )
        inputs = Inputs(
            table,
            columns,
            parameters,
            read,
            response,
            part.group,
            part.missing,
            table.coding,
            recipe,
            streams,
        )
        origin = Origin(source, sampling, inputs, covariance)

        # In a replicate of a simulation a failure is counted, and not raised.
        eager, raises = not is_traced(source.solution), self.throw and not enclosing()
        failed = eager and source.status != CONVERGED
        failure = _failure(setup, source, explain=raises) if failed else None
        linear = source.linearisation(is_trusted=raises and eager)
        linear = inner_fits.report(setup, source, linear, must_converge=self.throw)
        state = State(parameters.layout, linear, Ranges(parameters.low, parameters.high))
        fit = self.result._of(
            _as_far_as_possible(state, origin) if failed and self.throw else state.under(origin)
        )
        if failure is not None:
            raise FitError(failure[0], STATUSES[source.status], failure[1], fit)
        return fit

    def _remake(
        self,
        setup: Setup,
        origin: Origin,
        tables: Sequence[Table] | None,
        fix: Mapping[str, Any] = {},
        warm: Array = None,
        **own: Any,
    ) -> State:
        """`warm` replaces the estimate as the start, and `own` changes options of the estimator's step."""
        source, cluster = origin.source, list(origin.inputs.cluster)
        assert isinstance(source, Optimum)
        parameters, setup = setup.parameters, setup.unheld or setup
        if tables is not None:
            cluster = [c.name if setup.table.raw.get(c.name) is c else c for c in cluster]
            setup = setup.on(tables, cluster)
        if fix.keys() >= set(parameters.layout.names):
            raise ValueError(
                "fix= holds every parameter, which leaves nothing to fit. To test that point, pass .test() a "
                "function of the differences from it."
            )
        warm = through_chart(source.problem, source.inner_start(parameters))[0] if warm is None else warm
        is_usable = (source.status == CONVERGED) & parameters.contains(warm)
        start = namespace(warm, is_usable).where(is_usable, warm, parameters.flat)
        again = dataclasses.replace(self, solve=functools.partial(self.solve, **own))
        return again.fit(setup.holding(parameters.holding(start, fix)), origin.covariance, cluster, 1)._state


def _as_far_as_possible(state: State, origin: Origin) -> State:
    """Where a fit stopped its covariance may not exist, which must not hide why it stopped."""
    try:
        return state.under(origin)
    except ValueError:
        size = state.linear.factor.shape[1]
        linear = state.linear.under(Meat(np.full((size, size), np.nan)), np.float64(np.inf))
        return dataclasses.replace(state, origin=origin, linear=linear)


def _failure(setup: Setup, source: Optimum, *, explain: bool) -> tuple[str, list[str]] | None:
    """A message and the parameters concerned. An index out of range is bad input, and always raises."""
    problem, solution, piece, where = source.problem, source.solution, setup.pieces[0], ""
    if solution.status == NONFINITE and setup.finish is not None:
        problem = setup.plain
        if evaluate(problem, solution.near, np.eye(len(solution.x))).is_finite:
            opening = "The model is finite at the start, but the objective that is made of it is not."
            return (
                (opening + source.cause(setup.labels(piece)), setup.parameters.layout.names)
                if explain
                else None
            )
    if solution.status == NONFINITE and len(setup.pieces) > 1:
        for i, piece in enumerate(setup.pieces):
            problem = dataclasses.replace(piece.problem, chart=problem.chart)
            where = f"In part {i} (counting from 0): "
            if not evaluate(problem, solution.near, np.eye(len(solution.x))).is_finite:
                break
    if solution.status == NONFINITE:
        check_indices(problem, solution.near, setup.labels(piece))
    if not explain:
        return None
    message, concerned = diagnose(problem, solution, setup.labels(piece), source.limits.max_steps)
    return where + message + source.cause(setup.labels(piece)) * (problem is source.problem), concerned


def _limits(tol: float, max_steps: int) -> Limits:
    check_count("max_steps", max_steps)
    if not isinstance(tol, numbers.Real) or not 0 < tol < 1:
        raise ValueError(f"tol= is a fraction of a standard error, between 0 and 1, not {tol!r}.")
    return Limits(np.float64(tol), np.int64(max_steps))


def read_starts(problem: Problem, parameters: Parameters, starts: Any) -> Array:
    first = parameters.coordinates(parameters.flat)
    if not isinstance(starts, list | tuple):
        check_count("starts", starts, most=MOST_STARTS)
        return first[None] if starts == 1 else scattered_starts(problem, first, starts)
    others = [parameters.flat_of(start, f"starts[{i}]") for i, start in enumerate(starts)]
    for i, flat in enumerate(others):
        if not is_traced(flat) and not parameters.contains(flat):
            raise ValueError(f"starts[{i}] is not inside the bounds that init declares. Move it inside them.")
    return namespace(first, others).stack([first, *map(parameters.coordinates, others)])
