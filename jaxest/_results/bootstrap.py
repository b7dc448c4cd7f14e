"""Bootstrap replicates and what follows from them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxest._arrays import Array, PyTree, is_traced, namespace
from jaxest._inputs.limits import MOST_VALUES, check_room
from jaxest._inputs.wording import check_choice, check_count, check_level, counted, listing, quoted
from jaxest._modelling.functions import Map, through
from jaxest._report import plots
from jaxest._report.report import Report
from jaxest._resampling import intervals
from jaxest._resampling.intervals import Limits
from jaxest._resampling.refits import Refits, failures
from jaxest._resampling.runs import run, run_or_part
from jaxest._resampling.schemes import Jackknife
from jaxest._results.descriptions import marked, progress_made
from jaxest._results.plans import Plan
from jaxest._results.result import Result, in_error_units, summary_frame
from jaxest._solving.verdict import CONVERGED, STATUSES
from jaxest._sources.optimum import Optimum
from jaxest._tracing.devices import joined
from jaxest._tracing.replicate import enclosing
from jaxest._tracing.scope import float64

if TYPE_CHECKING:
    import pandas as pd

    from jaxest._results.estimate import Estimate

_METHODS = {
    "bca": "bias-corrected and accelerated (BCa)",
    "percentile": "percentile",
    "basic": "basic",
    "normal": "normal, around the estimate less its bias",
    "studentized": "studentized",
}
_MOST_PRINTED = 100


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Bootstrap(Result):
    """The replicates of an estimate, from `.bootstrap()` or `jx.bootstrap`.

    A replicate that diverges is infinite in the parameters that run off. Other failures are NaN in the
    parameters concerned. Intervals count NaN against each end in turn; moments use the finite replicates.

    >>> import jaxest as jx
    >>> boot = jx.m_estimate(lambda m, y: (y - m) ** 2, 0.0, [1, 2, 3, 6]).bootstrap(2000)
    >>> boot.replicates.shape, boot.failures, round(float(boot.se), 1)
    ((2000, 1), {}, 0.9)
    """

    _estimate: "Estimate"
    _plan: Plan
    _maps: tuple[Map, ...]
    _refits: Refits
    _wanted: int
    _method: str | None = None

    @classmethod
    def _run(
        cls, estimate: "Estimate", plan: Plan, maps: tuple[Map, ...], count: int, progress: bool
    ) -> "Bootstrap":
        code = estimate._code
        if is_traced(code) or code == CONVERGED:
            return cls(estimate, plan, maps, _replicates(estimate, plan, range(count), progress), count)
        if not enclosing():
            raise ValueError(
                f"This fit failed ({STATUSES[code]}), so it has no bootstrap. Mend the fit first."
            )
        return cls(
            estimate,
            plan,
            (),
            Refits(np.full((count, len(estimate.flat)), np.nan), np.full(count, code)),
            count,
        )

    @functools.cached_property
    @float64
    def replicates(self) -> Array:
        """B by k, in the order of `names`. It is read-only."""
        replicates = through(self._maps, self._refits.flat)
        if not is_traced(replicates):
            replicates.flags.writeable = False
        return replicates

    @property
    def names(self) -> list[str]:
        return self._estimate.names

    @property
    def params(self) -> PyTree:
        """The estimate on the full data."""
        return self._estimate.params

    @property
    def flat(self) -> Array:
        return self._estimate.flat

    @property
    def se(self) -> PyTree:
        """The replicates' standard deviations, or the jackknife's errors, shaped like `params`."""
        return self._estimate._state.layout.spread(self._moments[1].copy())

    @property
    def bias(self) -> PyTree:
        """The replicates' mean less the estimate, or the jackknife's bias, shaped like `params`."""
        return self._estimate._state.layout.spread(self._moments[0].copy())

    @property
    @float64
    def cov(self) -> Array:
        if self._jackknife is None:
            return intervals.covariance(self.replicates)
        deviations = self._jackknife.spread(self.replicates, self.flat)[1]
        return deviations.T @ deviations

    @property
    def failures(self) -> dict[str, int]:
        """How many replicates failed, by cause."""
        self._require_single(".failures")
        return failures(self._refits.status)

    @float64
    def weights(self, i: int) -> Array:
        """The weights of the rows in replicate i, their own weights included."""
        check_count("i", i, least=0)
        if i >= len(self._refits.flat):
            raise ValueError(f"There is no replicate {i}: they run from 0 to {len(self._refits.flat) - 1}.")
        if self._plan.scheme is None:
            raise ValueError("This scheme draws new data, so its replicates have no weights.")
        weights, origin = self._plan.scheme.weights_of(i), self._estimate._state.origin
        groups = None if origin is None else origin.sampling.groups
        return weights if groups is None else weights[groups.by_row()[0]]

    @float64
    def conf_int(self, level: float = 0.95, method: str | None = None) -> Array:
        """Intervals, k by 2: "bca" (the default), "percentile", "basic", "normal" or "studentized".

        The formulas are Davison and Hinkley's (1997). A value with no acceleration, such as one on a bound or
        at a kink, gets its percentile interval in place of BCa's, and the report says so. A jackknife has
        only "normal" intervals.
        """
        return self._limits(level, method).ends

    @float64
    def conf_int_mcse(self, level: float = 0.95, method: str | None = None) -> Array:
        """The Monte Carlo standard error of each limit, k by 2: how much it would vary with the seed."""
        return self._limits(level, method).errors

    @float64
    def band(self, level: float = 0.95) -> Array:
        """Limits, k by 2, that cover all the values at once. Each is the same number of errors wide."""
        check_level(level)
        if self._jackknife is not None:
            raise ValueError(
                'A jackknife has no distribution to make a band from. Use scheme="pairs" or "wild".'
            )
        return intervals.band(self.replicates, self.flat, level).ends

    def using(self, method: str) -> "Bootstrap":
        """The same replicates with another default interval, for the report or for `jx.study`."""
        return dataclasses.replace(self, _method=self._checked(method))

    @float64
    def delta(self, fn: Callable[[PyTree], PyTree]) -> "Bootstrap":
        """The bootstrap of `fn(params)`, applied to each replicate. It need not be smooth."""
        from jaxest._results.estimate import Estimate

        state = self._estimate._mapped(fn, None, smooth=False)
        return dataclasses.replace(self, _estimate=Estimate._of(state), _maps=(*self._maps, state.maps[-1]))

    @float64
    def extend(self, replicates: int | None = None, *, progress: bool = True) -> "Bootstrap":
        """With that many more replicates, or those that an interrupt left undone.

        It equals one longer run.
        """
        self._require_single(".extend()")
        if self._jackknife is not None:
            raise ValueError(
                "A jackknife is complete once each part has been left out, so it cannot be extended."
            )
        done = len(self._refits.flat)
        total = extended(done, self._wanted, replicates)
        more = _replicates(self._estimate, self._plan, range(done, total), progress)
        return dataclasses.replace(self, _refits=joined([self._refits, more]), _wanted=total)

    @float64
    def summary(self, level: float = 0.95, *, method: str | None = None) -> "pd.DataFrame":
        """A frame of estimates with bootstrap errors and intervals. Its test columns are NaN."""
        self._require_single(".summary()")
        low, high = self.conf_int(level, method).T
        table = {"estimate": self.flat, "std_error": self._moments[1], "conf_low": low, "conf_high": high}
        return summary_frame(self.names, table)

    def plot(self, level: float = 0.95, *, method: str | None = None, **options: Any) -> Any:
        """Draws as the estimate's own `.plot()` does, with these intervals.

        `method="band"` draws the band.
        """
        if method == "band":
            return self._estimate._plot(self.band(level), f"{100 * level:g}% simultaneous band", **options)
        return self._estimate._plot(
            self.conf_int(level, method), f"{100 * level:g}% bootstrap interval", **options
        )

    def plot_replicates(self, level: float = 0.95, *, method: str | None = None, ax: Any = None) -> Any:
        """Draws each value's histogram, with the estimate and the interval. Returns the axes, or a list."""
        limits, axes = self.conf_int(level, method), plots.panels(ax, len(self.flat))
        for name, values, estimate, ends, panel in zip(
            self.names, self.replicates.T, self.flat, limits, axes
        ):
            plots.histogram(panel, values, name, mark=estimate, limits=ends)
        return axes[0] if len(axes) == 1 else axes

    @property
    def _jackknife(self) -> Jackknife | None:
        return self._plan.scheme if isinstance(self._plan.scheme, Jackknife) else None

    @functools.cached_property
    @float64
    def _moments(self) -> tuple[Array, Array]:
        """The bias and the standard error."""
        if self._jackknife is None:
            mean, se = intervals.moments(self.replicates)
            return mean - self.flat, se
        bias, deviations = self._jackknife.spread(self.replicates, self.flat)
        return bias, (deviations**2).sum(0) ** 0.5

    @functools.cached_property
    def _accelerations(self) -> Array:
        return self._plan.accelerations(self._estimate._linear, self._maps)

    @functools.cached_property
    def _errors(self) -> tuple[Array, Array]:
        linear = self._estimate._linear
        if not is_traced(linear) and linear.barred.any():
            raise ValueError(
                f"A studentized interval needs a standard error, and {quoted(self.names, linear.barred)} "
                'has none. Use method="percentile".'
            )
        own, each = self._plan.errors(linear, self._maps, self._refits)
        return namespace(own, linear).where(linear.barred, np.nan, own), each

    def _checked(self, method: str | None) -> str:
        if method is None:
            return self._method or ("normal" if self._jackknife else "bca")
        check_choice("method", method, _METHODS)
        if self._jackknife is not None and method != "normal":
            raise ValueError(
                f"A jackknife's replicates are no distribution, so they give no {method} interval. Use "
                'method="normal", or scheme="pairs".'
            )
        return method

    def _limits(self, level: float, method: str | None) -> Limits:
        check_level(level)
        method, code = self._checked(method), self._estimate._code
        if not is_traced(code) and code != CONVERGED:
            return Limits(*np.full((2, len(self.flat), 2), np.nan))
        if self._jackknife is not None:
            found = intervals.from_jackknife(self.flat, self._moments[1], level, self._jackknife.df)
        elif method == "bca":
            found = intervals.bca(self.replicates, self.flat, level, self._accelerations)
        elif method == "studentized":
            found = intervals.studentized(self.replicates, self.flat, level, *self._errors)
        elif method == "percentile":
            found = intervals.percentile(self.replicates, level)
        else:
            found = (intervals.basic if method == "basic" else intervals.normal)(
                self.replicates, self.flat, level
            )
        return found._replace(ends=namespace(found, code).where(code == CONVERGED, found.ends, np.nan))

    def _marker(self) -> Any:
        return self._refits.status[0]

    @float64
    def _report(self) -> Report:
        (bias, se), limits, (name, sentence, notes) = (
            self._moments,
            self._limits(0.95, None),
            self._plan.words(),
        )
        figures = {
            "estimate": self.flat,
            "bias": bias,
            "std. error": se,
            "2.5%": limits.ends[:, 0],
            "97.5%": limits.ends[:, 1],
        }
        count, method = len(self.replicates), _METHODS[self._checked(None)]
        if self._jackknife is None:
            figures["MC error"] = limits.errors.max(1)
            method += "; MC error is the larger Monte Carlo error of the two limits"
        else:
            method = f"t with {self._jackknife.df} degrees of freedom"
        facts = [
            (
                "Replicates",
                f"{progress_made(count, self._wanted)}, {sentence}",
            ),
            ("Failed", counted(self.failures) or "none"),
            ("Intervals", method),
        ]
        if len(se) > _MOST_PRINTED:
            notes = [*notes, f"These are the first {_MOST_PRINTED} of {len(se):,}; .summary() has them all."]
        columns = {heading: in_error_units(values[:_MOST_PRINTED], se) for heading, values in figures.items()}
        title = name if self._jackknife else f"{name} bootstrap"
        return Report(
            title, facts, self.names[:_MOST_PRINTED], dict(columns), [*self._notes(limits.is_plain), *notes]
        )

    def _notes(self, is_plain: Array) -> list[str]:
        notes, finite, origin = [], np.isfinite(self.replicates).sum(0), self._estimate._state.origin
        if short := [f"{n:,} for {name}" for name, n in zip(self.names, finite) if n < len(self.replicates)]:
            notes.append(f"Finite replicates: {listing(short, most=8)}.")
            if not self._jackknife:
                notes.append(
                    "Bias and errors use the finite replicates only. Quantile intervals use all of them, "
                    "and count an undetermined one against each end."
                )
        if (still := (self.replicates == self.replicates[0]).all(0)).any():
            notes.append(
                f"The same in every replicate, so the interval means nothing: {marked(self.names, still)}."
            )
        if np.any(is_plain):
            notes.append(f"Percentile interval, since BCa is not defined: {marked(self.names, is_plain)}.")
        is_extreme = (self.replicates > self.flat).any(0) ^ (self.replicates < self.flat).any(0)
        if origin is not None and isinstance(origin.source, Optimum) and origin.source.selects:
            notes.append(
                "After selection by l1 these limits show stability, and are not confidence intervals."
            )
        elif origin is not None and np.any(origin.source.on_bound):
            notes.append("The estimate is on a bound, where the bootstrap is unreliable.")
        elif (is_extreme := is_extreme & (self.replicates == self.flat).any(0)).any():
            notes.append(
                "No replicate passes the estimate, as for a maximum, so the bootstrap is unreliable: "
                f"{marked(self.names, is_extreme)}."
            )
        if len(self.replicates) < 39 and not self._jackknife:
            notes.append("There are too few replicates for 95% limits, which are the extreme replicates.")
        return notes


def _replicates(estimate: "Estimate", plan: Plan, numbers: range, progress: bool) -> Refits:
    size = max(estimate._linear.factor.shape)
    check_room(
        numbers.stop * size,
        f"{numbers.stop:,} replicates of {size:,} values",
        f"Ask for at most {MOST_VALUES // size:,}.",
    )
    shared = () if is_traced(plan.key, estimate.flat) else [*plan.key, *estimate.flat[:32]]
    runner = run if isinstance(plan.scheme, Jackknife) else run_or_part  # part of a jackknife is of no use
    refits = runner(plan.replicator(len(numbers)), numbers, "Bootstrap" * progress, shared)
    plan.check(refits)
    return refits


def extended(done: int, wanted: int, more: int | None) -> int:
    """How many replicates there are to be after `.extend(more)`."""
    if more is not None:
        check_count("replicates", more)
        return done + more
    if done >= wanted:
        raise ValueError("This run is complete. Say how many replicates to add, as in .extend(1000).")
    return wanted
