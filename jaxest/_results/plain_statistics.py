"""The bootstrap of a function of the data, of which nothing is known but its values."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import narwhals as nw
import numpy as np

from jaxest._arrays import Array, PyTree, is_traced, namespace
from jaxest._inference.linearisation import Linearisation
from jaxest._inputs.layout import Layout
from jaxest._modelling.functions import Map, read_output, through
from jaxest._resampling.intervals import acceleration
from jaxest._resampling.refits import Refits
from jaxest._resampling.runs import Replicator, run
from jaxest._resampling.samples import Samples, require_large_strata
from jaxest._resampling.schemes import Bayesian, Pairs, Runs, Scheme
from jaxest._resampling.simulations import Outcome, Simulation, status_of
from jaxest._results.estimate import Estimate
from jaxest._results.plans import scheme_words
from jaxest._results.result import Result
from jaxest._tracing.replicate import enclosing

_MOST_GROUPS, _FEWER_GROUPS, _MOST_INNER_GROUPS = 1000, 100, 50


def read_values(result: PyTree) -> tuple[Layout, Outcome]:
    """Of an estimate, or of a pytree of numbers."""
    if isinstance(result, Estimate):
        layout, values, status = result._state.layout, result._state.replicate, result._code
    else:
        result = result.rename(str).to_dict() if nw.dependencies.is_pandas_series(result) else result
        if any(
            isinstance(leaf, Result)
            for leaf in jax.tree.leaves(result, lambda node: isinstance(node, Result))
        ):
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
        if self.samples is not None and self.samples.as_weights and self._ignores_weights(refits):
            raise ValueError(
                "The statistic ignores w, so every replicate is the same. Weight every sum and mean by w."
            )

    def _ignores_weights(self, refits: Refits) -> bool:
        """Ties can keep a median in place too, but not when one row outweighs the others."""
        if is_traced(refits) or (refits.flat != refits.flat[0]).any() or enclosing():
            return False
        n = len(self.generate(np.int64(0)))
        for row in np.unique(np.linspace(0, n - 1, 50).astype(int)):
            with contextlib.suppress(ValueError, RuntimeError):
                if not np.allclose(
                    read_values(self.evaluate(1.0 + 2 * n * (np.arange(n) == row)))[1].values,
                    refits.flat[0],
                    rtol=1e-12,
                    atol=0,
                ):
                    return False
        return True

    def accelerations(self, linear: Linearisation, maps: Sequence[Map]) -> Array:
        if self.scheme is None or isinstance(self.scheme, Bayesian) or self.scheme.units.copies is not None:
            return np.zeros(len(linear.flat))
        most = _FEWER_GROUPS if self._simulation.obstacle else _MOST_GROUPS
        (deviations,), _ = self._jackknife(0, most, maps)
        return acceleration(-deviations, np.ones(len(deviations)))

    def errors(self, linear: Linearisation, maps: Sequence[Map], refits: Refits) -> tuple[Array, Array]:
        if not isinstance(self.scheme, Pairs) or self.scheme.units.copies is not None:
            raise ValueError(
                "A plain statistic is studentized by a jackknife inside each replicate, which needs single "
                'units drawn by scheme="pairs" or jx.Blocks. For other schemes, bootstrap the result of '
                "jx.estimate."
            )
        if not (self.samples is None or self.samples.as_weights):
            require_large_strata(self.scheme.units)
        deviations, inflation = self._jackknife(len(refits.flat), _MOST_INNER_GROUPS, maps)
        errors = (inflation * (deviations**2).mean(1)) ** 0.5
        return errors[0], errors[1:]

    def _jackknife(self, replicates: int, most: int, maps: Sequence[Map]) -> tuple[Array, float]:
        """For the data and the replicates: centred values without each group, and the variance's factor."""
        samples = self.samples
        assert samples is not None
        groups, units = samples.groups(most), samples.scheme.units
        count, size = groups.shape

        generate, total = functools.partial(samples.without, groups, replicates > 0), (1 + replicates) * count
        values = through(maps, run(self._simulated(generate).replicator(total), range(total)).flat)
        values = values.reshape(1 + replicates, count, -1).swapaxes(0, 1)
        if (
            size == 1
            and units.strata is not None
            and not (samples.as_weights or isinstance(samples.scheme, Runs))
        ):
            values = units.centred(values[groups[:, 0].argsort()].reshape(count, -1), units.own).reshape(
                values.shape
            )
        return (values - values.mean(0)).swapaxes(0, 1), units.count / size - 1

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
