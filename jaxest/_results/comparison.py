"""Results side by side, for a paper."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxest._inputs.wording import check_choice, check_count, listing
from jaxest._report import report
from jaxest._report.comparisons import Comparison
from jaxest._results.bootstrap import Bootstrap
from jaxest._results.descriptions import errors_made
from jaxest._results.draws import Draws
from jaxest._results.estimate import Estimate
from jaxest._results.fit import Fit
from jaxest._results.profile import Profile
from jaxest._results.result import Result
from jaxest._results.test import Test
from jaxest._sources.posterior import Posterior
from jaxest._tracing.scope import float64


class Table(str):
    """A string that a notebook displays as the table."""

    _html: str | None = None

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str | None:
        return self._html


@float64
def table(results: Mapping[str, Result], format: str = "text", *, digits: int | None = None) -> str:
    """A column for each result, with each estimate above its standard error or its profile interval.

    `format` is "text", "latex" or "html"; labels are escaped for it. Numbers have `digits` decimals, or as
    many as show the error to three digits. A p-value always has four.

    >>> import jaxest as jx
    >>> print(jx.table({"mine": jx.Estimate({"slope": 2.0}, 0.25)}))
              mine
    --------------
    slope    2.000
           (0.500)
    --------------
    mine: standard errors from the covariance given.
    """
    check_choice("format", format, ["text", "latex", "html"])
    if digits is not None:
        check_count("digits", digits, least=0)
    if (
        not isinstance(results, Mapping)
        or not results
        or not all(isinstance(r, Estimate | Bootstrap | Draws | Profile | Test) for r in results.values())
    ):
        raise TypeError('jx.table takes a dict of results, such as {"simple": first, "full": second}.')
    columns = [_cells(result, digits) for result in results.values()]
    figures = [_figures(result) for result in results.values()]
    sources: dict[str, list[str]] = {}
    for name, result in results.items():
        sources.setdefault(_source(result), []).append(str(name))
    body = [
        [label * (line == 0), *(column.get(label, ("", ""))[line] for column in columns)]
        for label in {label: None for column in columns for label in column}
        for line in (0, 1)
    ]
    footer = [
        [label, *(own.get(label, "") for own in figures)]
        for label in {label: None for own in figures for label in own}
    ]
    notes = [f"{listing(names, most=len(names))}: {source}." for source, names in sources.items()]
    comparison = Comparison(["", *map(str, results)], body, footer, notes)
    laid_out = Table(getattr(comparison, format)())
    laid_out._html = None if format == "latex" else comparison.html()
    return laid_out


def _cells(result: Any, digits: int | None) -> dict[str, tuple[str, str]]:
    def shown(value: float, error: float) -> str:
        return report.in_error_units(value, error) if digits is None else f"{value:z.{digits}f}"

    cells = {}
    for label, (value, error, statistic, p_value, low, high) in result.summary().iterrows():
        if isinstance(result, Test):
            is_usual = digits is None or np.isnan(statistic)
            figure = report.statistic(statistic) if is_usual else f"{statistic:z.{digits}f}"
            cells[label] = figure, f"[{report.p_value(p_value)}]"
        elif isinstance(result, Profile):
            cells[label] = shown(value, error), f"[{shown(low, error)}, {shown(high, error)}]"
        else:
            cells[label] = shown(value, error), f"({shown(error, error)})" * bool(np.isfinite(error))
    return cells


def _figures(result: Result) -> dict[str, str]:
    if not isinstance(result, Fit):
        return {}
    figures, sampling = {"Observations": report.count(result.nobs)}, result._origin.sampling
    if isinstance(source := result._source, Posterior):
        has_evidence = source.has_evidence(sampling)
        return figures | ({"Log evidence": f"{source.log_evidence:.2f}"} if has_evidence else {})
    if (criteria := result._source.criteria(sampling)) is not None and sampling.weighting != "prob":
        figures |= {name: f"{value:.2f}" for name, value in zip(["Log-likelihood", "AIC", "BIC"], criteria)}
    return figures


def _source(result: Result) -> str:
    if isinstance(result, Bootstrap):
        failed = f", of which {sum(result.failures.values()):,} failed" * bool(result.failures)
        kind = "jackknife" if result._jackknife else "bootstrap"
        return f"standard errors from {len(result.replicates):,} {kind} replicates{failed}"
    if isinstance(result, Draws):
        return "posterior means and standard deviations"
    if not isinstance(result, Estimate):
        return "95% profile intervals" if isinstance(result, Profile) else "statistic and p-value"
    state = result._state.on_host()
    if not result.ok:
        return f"FAILED ({result.status})"
    made = state.errors if state.origin is None else f"from the {errors_made(state.origin, state.linear)}"
    return "no standard errors" if state.linear.barred.all() else f"standard errors {made}"
