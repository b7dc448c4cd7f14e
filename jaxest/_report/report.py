"""What a result has to say, before it is laid out."""

import dataclasses
import math
from collections.abc import Mapping, Sequence


@dataclasses.dataclass(frozen=True)
class Report:
    title: str
    facts: Sequence[tuple[str, str]]
    labels: Sequence[str]
    columns: Mapping[str, Sequence[str]]
    notes: Sequence[str] = ()


def in_error_units(value: float, error: float) -> str:
    """A number with as many decimals as show its error to three digits."""
    if math.isnan(value):
        return ""
    if not (math.isfinite(value) and math.isfinite(error) and error > 0):
        return f"{value:.6g}"
    decimals = 2 - math.floor(math.log10(error))
    digits = decimals + math.floor(math.log10(abs(value))) if value else 0
    if -6 <= decimals <= 8 and digits < 12:
        return f"{value:z.{max(decimals, 0)}f}"
    return f"{value:.{min(max(digits, 2), 11)}e}"


def statistic(value: float) -> str:
    return "" if math.isnan(value) else f"{value:z.2f}" if abs(value) < 1e6 else f"{value:.2e}"


def p_value(value: float) -> str:
    return "" if math.isnan(value) else "<0.0001" if value < 1e-4 else f"{value:.4f}"


def count(value: float) -> str:
    return f"{value:,.0f}" if value == round(value) else f"{value:,.2f}"
