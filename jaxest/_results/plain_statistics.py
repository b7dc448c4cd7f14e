"""The bootstrap of a function of the data, of which nothing is known but its values."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import narwhals as nw
import numpy as np

from jaxest._arrays import Array, PyTree, namespace, transformed
from jaxest._inference.linearisation import Linearisation
from jaxest._inputs.layout import Layout
from jaxest._modelling.functions import Map, read_output
from jaxest._resampling.intervals import acceleration
from jaxest._resampling.refits import Refits
from jaxest._resampling.runs import Replicator
from jaxest._resampling.samples import Samples, require_large_strata
from jaxest._resampling.schemes import Pairs, Poisson, Scheme
from jaxest._resampling.simulations import Outcome, Simulation, status_of
from jaxest._results.estimate import Estimate
from jaxest._results.left_out import LeftOut
from jaxest._results.plans import scheme_words
from jaxest._results.result import holds_results
from jaxest._tracing.replicate import enclosing

_MOST_GROUPS, _FEWER_GROUPS, _MOST_INNER_GROUPS = 1000, 100, 50


def read_values(result: PyTree) -> tuple[Layout, Outcome]:
    """Of an estimate, or of a pytree of numbers."""
    if isinstance(result, Estimate):
        layout, values, status = result._state.layout, result._state.replicate, result._code
    else:
        result = result.rename(str).to_dict() if nw.dependencies.is_pandas_series(result) else result
        if holds_results(result):
            raise TypeError(
                "Results cannot be nested here. Return numbers or one result; or to jx.study, a flat dict "
                "of results."
            )
        layout, arrays = read_output(result, smooth=False)
        values = namespace(arrays).concatenate([array.ravel() for array in arrays])
        status = status_of(values)
    return layout, Outcome(values, status, layout.leaves)


@dataclasses.dataclass(frozen=True)
class Plain:
    evaluate: Callable[[Any], PyTree]
    generate: Callable[[Array], Any]
    """From a replicate's number to what `evaluate` takes."""
    samples: Samples | None
    key: Array
    layout: Layout
    obstacle: str | None
    """Why it must not be compiled."""

    @property
    def scheme(self) -> Scheme | None:
        return None if self.samples is None else self.samples.scheme

    def words(self) -> tuple[str, str, list[str]]:
        if self.scheme is None:
            return "Custom", "each on data from the scheme given", self._simulation.notes()
        name, sentence, notes = scheme_words(self.scheme)
        return name, sentence, notes + self._simulation.notes()

    def replicator(self, total: int) -> Replicator:
        return self._simulation.replicator(total)

    def check(self, refits: Refits) -> None:
        self._simulation.explain_total_failure(refits)
        if self._simulation.ignores_data:
            raise ValueError(
                "The statistic ignores w, so every replicate is the same. Weight every sum and mean by w."
                if self.samples is not None and self.samples.as_weights
                else "The statistic ignores the data that it is given. Compute it from its argument."
            )
        # By the time of an interval, a loop may have changed what the statistic refers to.
        if not enclosing() and not transformed() and self._left_out and self._simulation.obstacle:
            self._left_out.deviations(())

    def accelerations(self, linear: Linearisation, maps: Sequence[Map]) -> Array:
        if self._left_out is None:
            return np.full(len(linear.flat), np.nan if self._is_skewed else 0.0)
        deviations = self._left_out.deviations(maps)[0]
        return acceleration(-deviations, np.ones(len(deviations)))

    def errors(self, linear: Linearisation, maps: Sequence[Map], refits: Refits) -> tuple[Array, Array]:
        samples = self.samples
        if (
            samples is None
            or not isinstance(samples.scheme, Pairs)
            or samples.scheme.units.copies is not None
        ):
            raise ValueError(
                "A plain statistic is studentized by a jackknife inside each replicate, which needs single "
                'units drawn by scheme="pairs" or jx.Blocks. For other schemes, bootstrap the result of '
                "jx.estimate."
            )
        if not samples.as_weights:
            require_large_strata(samples.scheme.units)
        self._simulation.require_unchanged()
        errors = LeftOut(samples, _MOST_INNER_GROUPS, len(refits.flat), self._simulated).errors(maps)
        return errors[0], errors[1:]

    @property
    def _is_skewed(self) -> bool:
        """Whether BCa has an acceleration under the scheme."""
        return isinstance(self.scheme, Pairs | Poisson) and self.scheme.units.copies is None

    @functools.cached_property
    def _left_out(self) -> LeftOut | None:
        if self.samples is None or not self._is_skewed:
            return None
        try:
            return LeftOut(
                self.samples, _FEWER_GROUPS if self._simulation.obstacle else _MOST_GROUPS, 0, self._simulated
            )
        except (ValueError, TypeError, IndexError):  # it needs all n rows, as one that reshapes them does
            return None

    @functools.cached_property
    def _simulation(self) -> Simulation:
        return self._simulated(self.generate)

    def _simulated(self, generate: Callable[[Array], Any]) -> Simulation:
        def analyse(data: Any) -> Outcome:
            return read_values(self.evaluate(data))[1]

        return Simulation(
            generate,
            analyse,
            self.key,
            obstacle=self.obstacle,
            threads=True,
            is_ours=self.samples is not None,
            form=self.layout.leaves,
        )
