"""The words of the reports: what was fitted, how the errors were made, and what to beware of."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from jaxest._arrays import Array
from jaxest._inference.covariances import trusts_the_model
from jaxest._inference.linearisation import Linearisation
from jaxest._inference.wald import Ranges
from jaxest._inputs.sampling import Sampling
from jaxest._inputs.wording import listing
from jaxest._report import report
from jaxest._report.report import Report
from jaxest._results.result import in_error_units
from jaxest._results.state import State
from jaxest._solving.verdict import CONVERGED, STATUSES
from jaxest._sources.optimum import Optimum
from jaxest._sources.origin import Origin
from jaxest._sources.statistic import Statistic

_FAR_APART = 1.5
_LEAST_TO_COMPARE = 20


def estimate_report(state: State, table: dict[str, Array], most: int | None = None) -> Report:
    """Of the first `most` entries."""
    linear, origin, names = state.linear, state.origin, state.layout.names
    table = {name: values[:most] for name, values in table.items()}
    errors = table["std_error"]
    columns: dict[str, Sequence[str]] = {
        "estimate": in_error_units(table["estimate"], errors),
        "std. error": in_error_units(errors, errors),
        **({"df": [f"{df:.1f}" for df in linear.df[:most]]} if linear.meat.leverages else {}),
        "z" if np.isinf(linear.df).all() else "t": [report.statistic(value) for value in table["statistic"]],
        "p-value": [report.p_value(value) for value in table["p_value"]],
        "2.5%": in_error_units(table["conf_low"], errors),
        "97.5%": in_error_units(table["conf_high"], errors),
    }
    null = f"{np.max(state.null):g}" if np.ptp(state.null) == 0 else "what each scale maps to 0"
    inference = ("Tests", f"Wald, of {null}, against the {reference(linear)}")
    title, facts, notes = state.title or "", [], _scale_notes(names, state.ranges, linear.barred)
    if len(errors) < len(names):
        notes.append(f"These are the first {len(errors)} of {len(names):,}; .summary() has them all.")
    if origin is None:
        return Report(title, [("Errors", state.errors), inference], names[:most], columns, notes)

    facts.append(("Observations", observations(origin.sampling)))
    if state.title is None and isinstance(origin.source, Optimum):
        title = origin.source.title
        facts += origin.source.facts(origin.sampling)
        notes = [
            *_edge_notes(names, origin.source),
            *_gap_notes(names, origin.source, origin, linear),
            *notes,
        ]
    elif linear.barred.any():
        notes.append(
            f"No Wald error: {marked(names, linear.barred)}, through a step or a parameter that has none. "
            "For a step, use .bootstrap()."
        )
    if isinstance(origin.source, Statistic) and origin.source.on_bound:
        notes.append("A fit inside is on a bound. The errors treat the parameters there as known.")
    if (status := int(state.code)) != CONVERGED:
        title += f": FAILED ({STATUSES[status]})"
        notes.insert(0, "These values are where the solver stopped. Only those with an error are estimates.")
    if isinstance(origin.source, Optimum) and origin.source.selects and not np.isfinite(errors).any():
        return Report(title, facts, names[:most], {"estimate": columns["estimate"]}, notes)
    return Report(
        title, [*facts, ("Errors", errors_made(origin, linear)), inference], names[:most], columns, notes
    )


def reference(linear: Linearisation) -> str:
    if linear.meat.leverages:
        return "t with Satterthwaite's degrees of freedom"
    return "normal" if np.isinf(linear.df) else f"t with {linear.df:g} degrees of freedom"


def errors_made(origin: Origin, linear: Linearisation) -> str:
    own = origin.source.errors_made(origin.covariance) if isinstance(origin.source, Optimum) else None
    return own or origin.covariance.describe(origin.sampling, linear.meat)


def marked(names: Sequence[str], mask: Array) -> str:
    return listing([name for name, chosen in zip(names, np.asarray(mask)) if chosen], most=8)


def observations(sampling: Sampling) -> str:
    if sampling.inner is not None:
        own = observations(
            dataclasses.replace(sampling.inner, weighting="freq" if sampling.inner.repeats_rows else None)
        )
        return own + ", with sampling weights" * (sampling.weighting == "prob")
    text, units = report.count(float(sampling.nobs)), len(sampling.weights)
    rows = units if sampling.groups is None else len(sampling.groups.rows)
    if sampling.groups is not None:
        text += f" groups of {rows:,} rows in all"
    if sampling.strata is not None:
        text += f" in {sampling.strata.size} parts"
    if sampling.weighting == "freq":
        text += f", from {units:,} {'rows' if sampling.groups is None else 'groups'} with frequency weights"
    elif sampling.weighting == "prob":
        text += ", with sampling weights"
    if dropped := sampling.supplied - rows:
        text += f" ({dropped:,} {'row' if dropped == 1 else 'rows'} with missing values dropped)"
    return text


def _edge_notes(names: Sequence[str], source: Optimum) -> list[str]:
    notes = source.cautions
    if source.selects:
        return notes
    if source.on_bound.any():
        notes.append(
            f"On a bound, where a Wald error is not valid: {marked(names, source.on_bound)}. Use .profile()."
        )
    if source.at_kink.any():
        notes.append(
            "At a kink or an edge of the objective, where a Wald error is not valid: "
            f"{marked(names, source.at_kink)}. At a kink, as of a median, use .bootstrap(). At an "
            "edge of the support, as of a uniform, the bootstrap fails too."
        )
    if (edge := source.on_bound | source.at_kink).any() and not edge.all():
        notes.append("The other errors treat those as known.")
    return notes


def _gap_notes(names: Sequence[str], source: Optimum, origin: Origin, linear: Linearisation) -> list[str]:
    """Says so if the model's own errors and the sandwich are far apart."""
    sampling, is_trusted = origin.sampling, trusts_the_model(origin.covariance)
    if source.added_term or sampling.no_units:  # the two are then apart anyway
        return []
    if "scale" not in source.offers or sampling.weighting == "prob" or sampling.nobs < _LEAST_TO_COMPARE:
        return []
    if is_trusted:
        outer = source.curvature_at(source.solution.near, source.root)[2]
        ratios = (((linear.factor @ outer) * linear.factor).sum(1) / linear.variance) ** 0.5
    else:
        ratios = (linear.variance / (linear.factor**2).sum(1) / origin.evidence().dispersion) ** 0.5
    gaps = np.nan_to_num(abs(np.log(ratios)), posinf=1e3)
    if gaps[worst := gaps.argmax()] < np.log(_FAR_APART):
        return []
    advice = 'Check the model, or use cov="HC0".' if is_trusted else "Do not rely on AIC or BIC."
    return [
        f"The sandwich and model-based errors are far apart ({ratios[worst]:.2f} to 1 for {names[worst]}), "
        f"so the model may be misspecified or the rows dependent. {advice}"
    ]


def _scale_notes(names: Sequence[str], ranges: Ranges, barred: Array) -> list[str]:
    ends = np.isfinite(ranges.low).astype(int) + np.isfinite(ranges.high)
    atanh = (ranges.low == -1) & (ranges.high == 1)
    scales = {"log": ends == 1, "logit": (ends == 2) & ~atanh, "atanh": atanh}
    return [
        f"Interval made on the {scale} scale and mapped back: {marked(names, mask & ~barred)}."
        for scale, mask in scales.items()
        if (mask & ~barred).any()
    ]


def progress_made(done: int, wanted: int) -> str:
    return f"{done:,}" if done >= wanted else f"{done:,} of {wanted:,} (interrupted)"
