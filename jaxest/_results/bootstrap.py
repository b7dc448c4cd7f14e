"""Bootstrap replicates and what follows from them."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxest._arrays import Array, PyTree
from jaxest._inputs.sampling import Clusters, Sampling
from jaxest._inputs.wording import check_choice, check_count, check_level, listing
from jaxest._modelling.functions import on_each
from jaxest._report import plots
from jaxest._report.report import Report
from jaxest._resampling import intervals
from jaxest._resampling.refits import Refits
from jaxest._resampling.schemes import Pairs, draw_weights
from jaxest._results.descriptions import marked
from jaxest._results.result import Result, in_error_units, summary_frame
from jaxest._solving.verdict import CONVERGED, STATUSES
from jaxest._tracing.scope import float64

if TYPE_CHECKING:
    import pandas as pd

    from jaxest._results.estimate import Estimate


class Bootstrap(Result):
    """The replicates of an estimate, from `.bootstrap()`. Each is within 1e-4 standard errors of its refit.

    A replicate that diverges is infinite in the parameters that run off. Other failures are NaN in the
    parameters concerned. Intervals count NaN against each end in turn; moments use the finite replicates.

    >>> import jaxest as jx
    >>> boot = jx.m_estimate(lambda m, y: (y - m) ** 2, 0.0, [1, 2, 3, 6]).bootstrap(2000)
    >>> boot.replicates.shape, boot.failures, round(float(boot.se), 1)
    ((2000, 1), {}, 0.9)
    """

    def __init__(self, estimate: "Estimate", refits: Refits, scheme: Pairs, sampling: Sampling) -> None:
        self._estimate, self._refits, self._scheme, self._sampling = estimate, refits, scheme, sampling
        refits.flat.flags.writeable = False

    @property
    def replicates(self) -> Array:
        """B by k, in the order of `names`. It is read-only."""
        return self._refits.flat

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
        """The replicates' standard deviations, shaped like `params`."""
        return self._estimate._state.layout.spread(self._moments[1].copy())

    @property
    def bias(self) -> PyTree:
        """The replicates' mean less the estimate, shaped like `params`."""
        return self._estimate._state.layout.spread(self._moments[0] - self.flat)

    @property
    @float64
    def cov(self) -> Array:
        return intervals.covariance(self.replicates)

    @property
    def failures(self) -> dict[str, int]:
        """How many refits failed, by cause."""
        counts = np.bincount(self._refits.status, minlength=len(STATUSES))
        return {STATUSES[code]: int(n) for code, n in enumerate(counts) if n and code != CONVERGED}

    @float64
    def weights(self, i: int) -> Array:
        """The weights of the fit's rows in replicate i, the fit's own weights included."""
        check_count("i", i, least=0)
        if i >= len(self.replicates):
            raise ValueError(f"There is no replicate {i}: they run from 0 to {len(self.replicates) - 1}.")
        weights, groups = np.array(draw_weights(self._scheme, np.array([i])), float)[0], self._sampling.groups
        return weights if groups is None else weights[groups.by_row()[0]]

    @float64
    def conf_int(self, level: float = 0.95, method: str = "bca") -> Array:
        """Intervals, k by 2: "bca" (Efron, 1987) or "percentile".

        BCa's acceleration comes from the units' influences. A value with none, such as one on a bound or at a
        kink, gets its percentile interval, and the report says so.
        """
        return self._limits(level, method)[0]

    @float64
    def delta(self, fn: Callable[[PyTree], PyTree]) -> "Bootstrap":
        """The bootstrap of `fn(params)`, applied to each replicate. It need not be smooth."""
        from jaxest._results.estimate import Estimate

        state = self._estimate._mapped(fn, None, smooth=False)
        mapped = np.asarray(on_each(state.maps[-1], self.replicates))
        return Bootstrap(
            Estimate._of(state), self._refits._replace(flat=mapped), self._scheme, self._sampling
        )

    @float64
    def summary(self, level: float = 0.95, *, method: str = "bca") -> "pd.DataFrame":
        """A frame of estimates with bootstrap errors and intervals. Its test columns are NaN."""
        low, high = self.conf_int(level, method).T
        table = {"estimate": self.flat, "std_error": self._moments[1], "conf_low": low, "conf_high": high}
        return summary_frame(self.names, table)

    def plot(self, level: float = 0.95, *, method: str = "bca", ax: Any = None) -> Any:
        """Draws each estimate with its interval, and returns Matplotlib's axes."""
        limits, caption = self.conf_int(level, method), f"estimate and {100 * level:g}% bootstrap interval"
        return plots.coefficients(ax, self.names, self.flat, limits, self._estimate._nulls(None), caption)

    @functools.cached_property
    @float64
    def _moments(self) -> tuple[Array, Array]:
        return intervals.moments(self.replicates)

    @functools.cached_property
    def _accelerations(self) -> Array:
        linear, sampling = self._estimate._linear, self._sampling
        scores, copies = (
            sampling.centred(self._estimate._require_origin("BCa").evidence().scores),
            sampling.copies,
        )
        groupings = sampling.clusters
        if self._scheme.run > 1:
            groupings = (Clusters.of(np.arange(len(copies)) // self._scheme.run, ""),)
        if groupings:
            scores = groupings[0].sums(scores * sampling.weights[:, None])
            copies = (groupings[0].sums(copies[:, None])[:, 0] > 0).astype(float)
        elif sampling.weighting == "prob":
            scores = scores * sampling.weights[:, None]
        pieces = np.array_split(linear.factor, -(-len(linear.factor) * len(scores) // 2**24))
        found = [intervals.acceleration(scores @ piece.T, copies) for piece in pieces if len(piece)]
        return np.where(linear.barred, np.nan, np.concatenate(found))

    def _limits(self, level: float, method: str) -> tuple[Array, Array]:
        check_level(level)
        check_choice("method", method, ["bca", "percentile"])
        accelerations = self._accelerations if method == "bca" else np.full(len(self.flat), np.nan)
        return intervals.limits(self.replicates, self.flat, level, accelerations)

    def _marker(self) -> Any:
        return 0

    @float64
    def _report(self) -> Report:
        names, (mean, se), (limits, plain) = self.names, self._moments, self._limits(0.95, "bca")
        figures = {"estimate": self.flat, "bias": mean - self.flat, "std. error": se}
        figures |= {"2.5%": limits[:, 0], "97.5%": limits[:, 1]}
        clusters = self._sampling.clusters
        units = (
            f"clusters of {clusters[0].name}"
            if clusters
            else "groups"
            if self._sampling.groups
            else "observations"
        )
        manner = "with replacement" if self._scheme.run == 1 else f"in circular blocks of {self._scheme.run}"
        manner += ", part by part" * (self._sampling.strata is not None and not clusters)
        failures = listing([f"{count:,} {cause}" for cause, count in self.failures.items()])
        facts = [
            (
                "Replicates",
                f"{len(self.replicates):,}, each drawing {self._scheme.units:,} {units} {manner}",
            ),
            ("Failed", failures or "none"),
            ("Intervals", "bias-corrected and accelerated (BCa)"),
        ]
        columns = {heading: in_error_units(values, se) for heading, values in figures.items()}
        return Report(
            f"{'Pairs' if self._scheme.run == 1 else 'Block'} bootstrap",
            facts,
            names,
            dict(columns),
            self._notes(plain),
        )

    def _notes(self, plain: Array) -> list[str]:
        notes, finite = [], np.isfinite(self.replicates).sum(0)
        if short := [f"{n:,} for {name}" for name, n in zip(self.names, finite) if n < len(self.replicates)]:
            notes.append(
                f"Bias and errors use the finite replicates only: {listing(short, most=8)}. Intervals use "
                "all of them, and count an undetermined one against each end."
            )
        if plain.any():
            notes.append(f"Percentile interval, since BCa is not defined: {marked(self.names, plain)}.")
        if np.any(self._estimate._require_origin("A bootstrap").source.on_bound):
            notes.append("The estimate is on a bound, where the bootstrap is unreliable.")
        if len(self.replicates) < 39:
            notes.append("There are too few replicates for 95% limits, which are the extreme replicates.")
        return notes
