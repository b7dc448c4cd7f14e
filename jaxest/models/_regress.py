"""Regression from a formula and a family."""

import dataclasses
import inspect
import itertools
import re
from collections.abc import Mapping
from typing import Any

from jaxest._estimators.mle import mle
from jaxest._estimators.nls import nls
from jaxest._inference.covariances import read_covariance
from jaxest._inputs.coding import Design
from jaxest._inputs.columns import Column
from jaxest._inputs.design import designed, mentioned_in
from jaxest._inputs.limits import check_parameter_count
from jaxest._inputs.sampling import read_sampling, without_dropped_levels
from jaxest._inputs.table import Table, option_column
from jaxest._inputs.wording import check_choice, quoted, suggestion
from jaxest._tracing.scope import float64
from jaxest.models import families
from jaxest.models._family import Family, column_name
from jaxest.models._formula import MEAN, OFFSET, Predictor, Response, Specification
from jaxest.models._regression import Regression
from jaxest.models._starts import start

_OPTIONS = ("cov", "freq_weights", "prob_weights", "missing", "throw", "tol", "max_steps", "starts")


def regress(
    formula: str,
    data: Any,
    family: str | Family = "gaussian",
    link: str | None = None,
    *,
    offset: Any = None,
    scale: str | None = None,
    inflation: str | None = None,
    **options: Any,
) -> Regression:
    """Fits a formula such as "visits ~ age + C(region)". The coefficients come first, labelled by term.

    A Gaussian family with one variance is least squares, with its t tests. Any other is maximum likelihood.

    Args:
        family: The name of a function in `jx.models.families`, or a `Family`.
        link: By default the family's first.
        offset: Is added to the predictor: a column, an expression such as "np.log(years)", or an array.
        scale: A right-hand side for the log of the family's scale parameter.
        inflation: Likewise for the log odds of an extra zero, in a zero-inflated family.
        options: The family's own, such as `trials=`, `event=` or `q=`, and those of `jx.mle`.

    >>> import jaxest as jx
    >>> fit = jx.models.regress("y ~ x", {"y": [1, 2, 3, 6], "x": [0, 0, 1, 1]}, "poisson")
    >>> fit.names, fit.flat.round(4)
    (['Intercept', 'x'], array([0.4055, 1.0986]))
    """
    from formulaic.utils.context import capture_context

    return _regress(formula, data, family, link, offset, scale, inflation, options, capture_context(1) or {})


@float64
def _regress(
    formula: str,
    data: Any,
    given: Any,
    link: Any,
    offset: Any,
    scale: Any,
    inflation: Any,
    options: dict,
    context: Any,
) -> Regression:
    if not isinstance(formula, str) or formula.count("~") != 1 or not formula.partition("~")[0].strip():
        raise ValueError(
            f'The formula needs a response, a "~" and the terms, as in "y ~ x + C(group)", not {formula!r}.'
        )
    left, right = (side.strip() for side in formula.split("~"))
    if re.search(r"\boffset\(|^[^(]*\|", right):
        raise ValueError(
            f"{formula!r} has an offset or a second part. Pass those as offset=, scale= or inflation=."
        )
    table, family = Table(data), _family(given, options)
    check_choice("link", link := link or family.links[0], family.links)
    sides = _other_sides(family, scale, inflation)

    formulas = {MEAN: right} | {f"{name} terms": side for name, side in sides.items()}
    columns, offset_name = dict(family.columns), None
    if isinstance(offset, str):
        offset_name = OFFSET
        formulas[OFFSET] = f"0 + `{offset}`" if offset in table.raw else f"0 + I({offset})"
    elif offset is not None:
        offset_name, columns["offset"] = column_name("offset", offset), offset
    table, beside = _with_arrays(table, columns)
    response, y, frame = _read(table, left, formulas, beside, family.classes, context, options)
    own = frame.matrices[OFFSET] if offset_name == OFFSET else None
    if own and (any(map(own.is_categorical, own.sources)) or len(own.terms) != 1):
        raise ValueError(f"The offset {offset!r} holds text or categories. Convert it to numbers.")
    family.check(y, table)
    if y.name not in table.raw:
        frame[y.name] = y.floats
    if isinstance(missing := options.get("missing"), Mapping):  # a made column lacks what its sources do
        dropping = [
            name for name, own in _sources(frame, response).items() if "drop" in map(missing.get, own)
        ]
        options["missing"] = {**missing, **dict.fromkeys(dropping, "drop")}

    if family.classes in ("many", "ordered") and response.levels:
        family = dataclasses.replace(family, support=list(range(len(response.levels))))
    if is_least_squares := given == "gaussian" and scale is None:
        family = dataclasses.replace(family, scale=None, variance=None)
    means = _means(frame, family, response)
    labels = {name: _label(name, means) for name in family.parameters}
    others = {name: Predictor.of(frame, f"{name} terms", f"{labels[name]}:") for name in sides}
    title = given if isinstance(given, str) else "custom"
    spec = Specification(title, family, link, response, means, others, labels, offset_name, is_least_squares)
    init = start(spec, frame, y.floats)
    if is_least_squares:
        fit = nls(spec.mean, init, frame, response=response.name, **options)
    else:
        law = {} if family.support is None else {"response": response.name, "support": family.support}
        fit = mle(spec.loglik, init, frame, **law, **options)
    return Regression(fit, spec)


def _family(given: Any, options: dict[str, Any]) -> Family:
    """Takes the family's own options out of `options`."""
    owners = {name: inspect.signature(make).parameters for name, make in families.BY_NAME.items()}
    if not isinstance(family := given, Family):
        check_choice("family", given, owners)
        family = families.BY_NAME[given](
            **{name: options.pop(name) for name in owners[given] if name in options}
        )
    for name in options.keys() - set(_OPTIONS):
        if takers := [owner for owner, names in owners.items() if name in names]:
            raise ValueError(f"{name}= applies only to the families {quoted(takers)}, given by name.")
        raise TypeError(f"regress has no option {name}=. {suggestion(name, _OPTIONS)}")
    return family


def _with_arrays(table: Table, options: Mapping[str, Any]) -> tuple[Table, list[str]]:
    """Adds as columns the options that hold arrays. Also gives the name of every option's column."""
    names = [column_name(option, given) for option, given in options.items()]
    for name, (option, given) in zip(names, options.items()):
        column = option_column(table, given, f"{option}=", None)
        if not isinstance(given, str):
            table = table.with_columns({name: Column(name, column.floats)})
    return table, names


def _read(
    table: Table,
    left: str,
    formulas: dict[str, str],
    beside: list[str],
    classes: str | None,
    context: Any,
    options: dict[str, Any],
) -> tuple[Response, Column, Design]:
    """Drops the rows that the estimator will, since the parameters depend on the levels that are left.

    The gaps are judged in the user's own columns, so that an error names those.
    """
    response, y = Response.learn(left, table, classes, mentioned_in(left, context, table))
    frame = designed(table, formulas, context)
    used = dict.fromkeys(itertools.chain(*_sources(frame, response).values(), beside))
    weights = {name: options.get(name) for name in ("freq_weights", "prob_weights")}
    gaps, missing = [table.raw[name].gaps for name in used], options.get("missing", "raise")
    cluster = () if options.get("cov") is None else read_covariance(options["cov"])[1]
    sampling = read_sampling(table, gaps, cluster=cluster, missing=missing, **weights)
    coded = [name for name in used if any(matrix.is_categorical(name) for matrix in frame.matrices.values())]
    trimmed = without_dropped_levels(table, sampling, [*coded, *([response.text] if response.levels else [])])
    return (
        (response, y, frame)
        if trimmed is table
        else _read(trimmed, left, formulas, beside, classes, context, options)
    )


def _sources(frame: Design, response: Response) -> dict[str, tuple[str, ...]]:
    return {name: matrix.sources for name, matrix in frame.matrices.items()} | {
        response.name: response.sources
    }


def _other_sides(family: Family, scale: str | None, inflation: str | None) -> dict[str, str]:
    if scale is not None and family.scale is None:
        raise ValueError("This family has no scale parameter, so scale= does not apply.")
    if inflation is not None and "inflation" not in family.extras:
        raise ValueError(
            'inflation= applies only to family="zero_inflated_poisson" or "zero_inflated_negbin".'
        )
    sides = {"inflation": inflation or "1"} if "inflation" in family.extras else {}
    sides |= {family.scale: scale} if family.scale and scale is not None else {}
    return {name: side.strip().removeprefix("~") for name, side in sides.items()}


def _means(frame: Design, family: Family, response: Response) -> list[Predictor]:
    if family.classes == "many" and response.levels:
        count = (len(response.levels) - 1) * len(frame.matrices[MEAN].terms)
        check_parameter_count(count, f"The response's {len(response.levels):,} classes make")
        return [Predictor.of(frame, MEAN, f"{level}:") for level in response.levels[1:]]
    return [Predictor.of(frame, MEAN, without="Intercept" if family.classes == "ordered" else None)]


def _label(name: str, means: list[Predictor]) -> str:
    """A parameter of the family goes in brackets if a term has its name, alone or before a colon."""
    taken = {label.partition(":")[0] for predictor in means for label in predictor.labels}
    while name in taken:
        name = f"({name})"
    return name
