"""The empirical distribution function and kernel densities, each with its band."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import stats

from jaxest._arrays import Array
from jaxest._inputs.vectors import sample
from jaxest._inputs.wording import check_choice, check_level, check_size
from jaxest._report import plots
from jaxest._report.report import Report
from jaxest._results.result import Result, in_error_units, summary_frame

if TYPE_CHECKING:
    import pandas as pd

_MOST_PRINTED = 9
_GRID = 512


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Curve(Result):
    """A function with a band. Call it at any points; `.points` are those of its table and its plot."""

    points: Array
    _evaluate: Callable[[Array], tuple[Array, Array]]
    """The values and their errors."""
    _band: Callable[[Array, Array, float], Array]
    _title: str
    _facts: list[tuple[str, str]]
    _is_stepped: bool = False

    def __call__(self, at: Any) -> Array:
        return self._evaluate(np.ravel(at).astype(float))[0].reshape(np.shape(at))[()]

    def _table(self, level: float, at: Any) -> dict[str, Array]:
        check_level(level)
        values, errors = self._evaluate(self.points if at is None else np.ravel(at).astype(float))
        low, high = self._band(values, errors, level)
        return {"estimate": values, "std_error": errors, "conf_low": low, "conf_high": high}

    def conf_int(self, level: float = 0.95, *, at: Any = None) -> Array:
        """A row for each point, with the two limits of the band."""
        table = self._table(level, at)
        return np.column_stack([table["conf_low"], table["conf_high"]])

    def summary(self, level: float = 0.95, *, at: Any = None) -> "pd.DataFrame":
        return summary_frame(list(self.points if at is None else np.ravel(at)), self._table(level, at))

    def plot(self, level: float = 0.95, *, ax: Any = None) -> Any:
        """Draws the curve in its band, and returns Matplotlib's axes."""
        x = self.points
        if self._is_stepped:  # each jump is drawn from just before it
            x = np.column_stack([np.nextafter(x, -np.inf), x]).ravel()
        table = self._table(level, x)
        curve = x, table["estimate"], np.column_stack([table["conf_low"], table["conf_high"]])
        return plots.bands(ax, {"": curve}, "x", f"{self._title.lower()} and {100 * level:g}% band")

    def _marker(self) -> int:
        return 0

    def _report(self) -> Report:
        shown = np.unique(np.quantile(self.points, np.linspace(0.1, 0.9, _MOST_PRINTED), method="nearest"))
        table = self._table(0.95, shown)
        headings = ("estimate", "std. error", "2.5%", "97.5%")
        columns = {
            name: in_error_units(values, table["std_error"]) for name, values in zip(headings, table.values())
        }
        note = f"These are {len(shown)} of {len(self.points):,} points; .summary() has them all."
        return Report(self._title, self._facts, [f"{x:.4g}" for x in shown], columns, [note])


def ecdf(x: Any) -> Curve:
    """The share of the sample at or below each point, with the band of Dvoretzky, Kiefer and Wolfowitz.

    The band is ± sqrt(log(2 / (1 - level)) / 2n), and holds the whole true function at once.

    >>> import jaxest as jx
    >>> float(jx.classical.ecdf([1, 2, 3, 6])(2.5))
    0.5
    """
    x = sample("x", x)
    own, n = stats.ecdf(x).cdf, len(x)

    def evaluate(at: Array) -> tuple[Array, Array]:
        values = np.where(np.isnan(at), np.nan, own.evaluate(at))
        return values, np.sqrt(values * (1 - values) / n)

    def band(values: Array, _: Array, level: float) -> Array:
        return np.add.outer(np.array([-1, 1]) * np.sqrt(np.log(2 / (1 - level)) / (2 * n)), values).clip(0, 1)

    facts = [("Observations", f"{n:,}"), ("Band", "for all points at once (Dvoretzky, Kiefer and Wolfowitz)")]
    return Curve(own.quantiles, evaluate, band, "Distribution function", facts, _is_stepped=True)


def kde(x: Any, *, bandwidth: float | str = "silverman") -> Curve:
    """A density, as the mean of a normal kernel about each value.

    The band is pointwise, and is for the density as the kernel smooths it.

    Args:
        bandwidth: The kernel's standard deviation, in the units of x. "silverman" is 0.9 min(sd, IQR / 1.34)
            n^(-1/5), as in R; "scott" is sd n^(-1/5), as in SciPy.

    >>> import jaxest as jx
    >>> print(f"{jx.classical.kde([-1, 1], bandwidth=1)(0):.4f}")
    0.2420
    """
    x = sample("x", x, 2)
    n, sd = len(x), x.std(ddof=1)
    if not np.ptp(x):
        raise ValueError("All the values of x are equal, so they have no density.")
    if isinstance(bandwidth, str):
        check_choice("bandwidth", bandwidth, ["silverman", "scott"])
        width = (sd if bandwidth == "scott" else 0.9 * min(sd, stats.iqr(x) / 1.34 or sd)) * n**-0.2
    else:
        check_size("bandwidth", bandwidth, may_be_zero=False)
        width = bandwidth

    def evaluate(at: Array) -> tuple[Array, Array]:
        sums, squares = np.zeros((2, len(at)))
        for part in np.array_split(x, min(1 + n * len(at) // 2**15, n)):  # each within the cache
            kernels = np.exp((at[:, None] - part) ** 2 * (-0.5 / width**2))
            sums += kernels.sum(1)
            squares += np.vecdot(kernels, kernels)
        height = 1 / (width * np.sqrt(2 * np.pi))
        return height * sums / n, height * np.sqrt((squares / n - (sums / n) ** 2).clip(0) / (n - 1))

    def band(values: Array, errors: Array, level: float) -> Array:
        return (values + np.multiply.outer(stats.norm.interval(level), errors)).clip(0)

    facts = [("Observations", f"{n:,}"), ("Kernel", f"normal, with sd {width:.4g}"), ("Band", "pointwise")]
    return Curve(
        np.linspace(x.min() - 3 * width, x.max() + 3 * width, _GRID), evaluate, band, "Density", facts
    )
