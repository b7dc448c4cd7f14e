"""Profile-likelihood intervals, curves and contours."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxest._arrays import Array
from jaxest._inference.covariances import trusts_the_model
from jaxest._inference.profiles import NoProfile, Profiler
from jaxest._inference.reference import critical_value
from jaxest._inference.restricted_tests import design_effects
from jaxest._inputs.wording import check_count, check_level, quoted, suggestion
from jaxest._report import plots
from jaxest._report.report import Report
from jaxest._results.descriptions import errors_made, marked, reference
from jaxest._results.result import Result, in_error_units, summary_frame
from jaxest._results.state import State
from jaxest._sources.optimum import Optimum
from jaxest._sources.origin import Origin
from jaxest._tracing.replicate import enclosing
from jaxest._tracing.scope import float64

if TYPE_CHECKING:
    import pandas as pd


class Profile(Result):
    """The objective, optimised over everything else, as a function of each value. It comes from `.profile()`.

    An interval holds the values at which twice the fall in the log-likelihood is below the square of the
    Wald interval's critical value. Under a sandwich, the fall is first divided by the value's variance over
    its model-based one (Rao and Scott, 1981).

    >>> import jaxest as jx
    >>> from jax.scipy.stats import bernoulli
    >>> fit = jx.mle(lambda p, y: bernoulli.logpmf(y, p), jx.bounded(0.5, 0, 1), [0] * 20)
    >>> fit.profile().conf_int().round(6)
    array([[0.      , 0.091569]])
    """

    def __init__(self, state: State, origin: Origin, source: Optimum) -> None:
        source.require_ratios()
        self._state, self._origin, self._linear = state, origin, state.linear
        self._profiler = Profiler(
            source.problem.resident_if_possible(),
            source.solution,
            source.limits,
            state.maps[0] if state.maps else None,
        )
        self._limits: dict[float, Array] = {}
        if trusts_the_model(origin.covariance):
            self._scales = np.ones(len(self.flat)) * origin.evidence().dispersion
        else:
            self._scales = self._linear.variance / (self._linear.factor**2).sum(1)
            if not enclosing() and np.isnan(self._scales).all():
                raise ValueError(
                    f"The profile of {quoted(self.names)} cannot be rescaled by the sandwich, since there "
                    'is no Wald error. Use .with_cov("observed") for a likelihood, or the bootstrap.'
                )

    @property
    def names(self) -> list[str]:
        return list(self._state.layout.names)

    @property
    def flat(self) -> Array:
        return self._linear.flat.copy()

    @float64
    def conf_int(self, level: float = 0.95) -> Array:
        """The exact roots, k by 2. An end that is never reached is the bound, or infinite."""
        if level not in self._limits:
            self._limits[level] = self._ends(self._critical(level))
        return self._limits[level].copy()

    @float64
    def summary(self, level: float = 0.95) -> "pd.DataFrame":
        """A frame of estimates with their Wald errors and profile intervals. Its test columns are NaN."""
        low, high = self.conf_int(level).T
        table = {"estimate": self.flat, "std_error": self._linear.se, "conf_low": low, "conf_high": high}
        return summary_frame(self.names, table)

    @float64
    def plot(self, level: float = 0.95, *, ax: Any = None) -> Any:
        """Draws each profile, with the height that gives its interval. Returns the axes, or a list."""
        critical = self._critical(level)
        shares, axes = np.linspace(0, 1.25, 11)[1:] ** 2, plots.panels(ax, len(self.flat))
        ends = np.array([self._ends(critical * share) for share in shares])
        for j, (name, panel) in enumerate(zip(self.names, axes)):
            x = np.concatenate([ends[::-1, j, 0], self.flat[j : j + 1], ends[:, j, 1]])
            y = critical[j] * np.concatenate([shares[::-1], [0], shares])
            # Beyond a bound or an open end, every height has the same end, and none is on the curve.
            reached = np.isfinite(x) & (
                (x != np.append(x[1:], np.nan)) & (x != np.append(np.nan, x[:-1])) | (y == 0)
            )
            plots.curve(panel, x[reached], y[reached], name, "ratio statistic", level=critical[j])
        return axes[0] if len(axes) == 1 else axes

    @float64
    def contour(
        self, first: str | None = None, second: str | None = None, level: float = 0.95, *, points: int = 48
    ) -> Array:
        """`points` by 2 values around the joint region of two labels, found along rays from the estimate."""
        from scipy import stats

        check_level(level)
        check_count("points", points, least=3)
        entries = self._pair(first, second)
        df = self._linear.entry_df[entries if self._linear.meat.leverages else 0].min()
        critical = stats.chi2.ppf(level, 2) if np.isinf(df) else 2 * stats.f.ppf(level, 2, df)
        pair = dataclasses.replace(self._linear, flat=self.flat[entries], factor=self._linear.factor[entries])
        scale = self._scales[0] if trusts_the_model(self._origin.covariance) else design_effects(pair)[0]
        if np.isnan(self._scales[entries]).any():
            raise ValueError(
                "One of the two has no Wald error, so the sandwich cannot rescale their contour."
            )
        angles = np.linspace(0, 2 * np.pi, points, endpoint=False)
        with self._explained():
            headings = np.stack([np.cos(angles), np.sin(angles)], axis=1)
            return np.array(
                [self._profiler.along(entries, heading, scale * critical / 2) for heading in headings]
            )

    def plot_contours(
        self,
        first: str | None = None,
        second: str | None = None,
        levels: Sequence[float] = (0.68, 0.95),
        *,
        ax: Any = None,
    ) -> Any:
        """Draws the joint regions of two labels, and returns Matplotlib's axes."""
        entries = self._pair(first, second)
        outlines = {f"{100 * level:g}%": self.contour(first, second, level) for level in levels}
        return plots.rings(ax, self.flat[entries], outlines, [self.names[i] for i in entries])

    def _pair(self, first: str | None, second: str | None) -> Array:
        names = self.names
        if first is None and second is None and len(names) == 2:
            return np.arange(2)
        for name in {first, second} - set(names):
            raise ValueError(
                f"A contour needs two labels, and {name!r} is not one. {suggestion(name, names)}"
            )
        return np.array([names.index(str(first)), names.index(str(second))])

    def _critical(self, level: float) -> Array:
        check_level(level)
        return critical_value(level, self._linear.entry_df) ** 2 + 0 * self._scales

    def _ends(self, statistics: Array) -> Array:
        entries = np.repeat(np.arange(len(statistics)), 2)
        rises, sides = (statistics * self._scales / 2)[entries], np.tile([-1.0, 1.0], len(statistics))
        with self._explained():
            return self._profiler.ends(entries, sides, rises).reshape(-1, 2)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except NoProfile as error:
            reason, concerned = error.args
            raise ValueError(
                f"There is no profile of {quoted(self.names[i] for i in concerned)}: {reason}."
            ) from None

    def _marker(self) -> Any:
        return self._linear.flat[0]

    @float64
    def _report(self) -> Report:
        limits, linear = self.conf_int(), self._linear
        widths = np.where(np.isfinite(linear.se), linear.se, (limits[:, 1] - limits[:, 0]) / 4)
        figures = {
            "estimate": self.flat,
            "std. error": linear.se,
            "2.5%": limits[:, 0],
            "97.5%": limits[:, 1],
        }
        facts, notes = [("Intervals", f"roots of the ratio statistic, against the {reference(linear)}")], []
        if not trusts_the_model(self._origin.covariance):
            facts.append(("Rescaled", f"(Rao-Scott) by the {errors_made(self._origin, linear)}"))
        if np.isnan(self._scales).any():
            notes.append(
                f"No sandwich to rescale by, so no interval: {marked(self.names, np.isnan(self._scales))}."
            )
        columns = {heading: in_error_units(values, widths) for heading, values in figures.items()}
        return Report("Profile intervals", facts, self.names, dict(columns), notes)
