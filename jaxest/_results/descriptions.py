"""The words of the reports: what was fitted, how the errors were made, and what to beware of."""

from collections.abc import Sequence

import numpy as np

from jaxest._arrays import Array, to_host
from jaxest._inference.linearisation import Linearisation
from jaxest._inference.wald import Ranges
from jaxest._inputs.sampling import Sampling
from jaxest._inputs.wording import listing
from jaxest._report import report
from jaxest._report.report import Report
from jaxest._results.origin import Origin
from jaxest._results.result import in_error_units
from jaxest._solving.verdict import CONVERGED, STATUSES


def estimate_report(
    names: Sequence[str],
    table: dict[str, Array],
    linear: Linearisation,
    ranges: Ranges,
    null: float,
    origin: Origin | None,
    *,
    is_fit: bool,
) -> Report:
    errors = table["std_error"]
    columns: dict[str, Sequence[str]] = {
        "estimate": in_error_units(table["estimate"], errors),
        "std. error": in_error_units(errors, errors),
        "z" if np.isinf(linear.df) else "t": [report.statistic(value) for value in table["statistic"]],
        "p-value": [report.p_value(value) for value in table["p_value"]],
        "2.5%": in_error_units(table["conf_low"], errors),
        "97.5%": in_error_units(table["conf_high"], errors),
    }
    reference = "normal" if np.isinf(linear.df) else f"t with {linear.df:g} degrees of freedom"
    inference = ("Tests", f"Wald, of {null:g}, against the {reference}")
    notes = _scale_notes(names, ranges, linear.barred)
    if origin is None:
        return Report("Estimate", [("Errors", "from the covariance given"), inference], names, columns, notes)

    facts = [("Observations", observations(to_host(origin.sampling)))]
    if is_fit:
        title = "Maximum likelihood fit" if origin.problem.is_likelihood else "M-estimate"
        facts += _objective(origin)
        notes = [*_edge_notes(names, origin), *notes]
    else:
        title = "Function of the estimates, by the delta method"
        if linear.barred.any():
            notes.append(f"No Wald error: {marked(names, linear.barred)}, through a parameter that has none.")
    if (status := int(origin.solution.status)) != CONVERGED:
        title += f": FAILED ({STATUSES[status]})"
        notes.insert(0, "These values are where the solver stopped. Only those with an error are estimates.")
    facts += [("Errors", origin.covariance.describe(to_host(origin.sampling))), inference]
    return Report(title, facts, names, columns, notes)


def marked(names: Sequence[str], mask: Array) -> str:
    return listing([name for name, chosen in zip(names, np.asarray(mask)) if chosen], most=8)


def observations(sampling: Sampling) -> str:
    text, rows = report.count(float(sampling.nobs)), len(sampling.weights)
    if sampling.weighting == "freq":
        text += f", from {rows:,} rows with frequency weights"
    elif sampling.weighting == "prob":
        text += ", with sampling weights"
    if dropped := sampling.supplied - rows:
        text += f" ({dropped:,} {'row' if dropped == 1 else 'rows'} with missing values dropped)"
    return text


def _objective(origin: Origin) -> list[tuple[str, str]]:
    if not origin.problem.is_likelihood:
        return [("Total loss", f"{float(origin.solution.value):.7g}")]
    if origin.sampling.weighting == "prob":
        return [("Log-likelihood", f"{origin.loglik:.3f} (pseudo, with the weights scaled to a mean of 1)")]
    return [("Log-likelihood", f"{origin.loglik:.3f} (AIC {origin.aic:.2f}, BIC {origin.bic:.2f})")]


def _edge_notes(names: Sequence[str], origin: Origin) -> list[str]:
    notes = []
    if np.any(to_host(origin.on_bound)):
        notes.append(f"On a bound, where a Wald error is not valid: {marked(names, origin.on_bound)}.")
    if np.any(to_host(origin.at_kink)):
        notes.append(
            "At a kink or an edge of the objective, where a Wald error is not valid: "
            f"{marked(names, origin.at_kink)}. For a kink, use .bootstrap()."
        )
    if notes and not np.all(to_host(origin.on_bound) | to_host(origin.at_kink)):
        notes.append("The other errors treat those as known.")
    return notes


def _scale_notes(names: Sequence[str], ranges: Ranges, barred: Array) -> list[str]:
    ends = np.isfinite(ranges.low).astype(int) + np.isfinite(ranges.high)
    atanh = (ranges.low == -1) & (ranges.high == 1)
    scales = {"log": ends == 1, "logit": (ends == 2) & ~atanh, "atanh": atanh}
    return [
        f"Interval made on the {scale} scale and mapped back: {marked(names, mask & ~barred)}."
        for scale, mask in scales.items()
        if (mask & ~barred).any()
    ]
