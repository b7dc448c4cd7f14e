"""The grouped jackknife of a plain statistic, on the data and inside replicates."""

import functools
from collections.abc import Callable, Sequence

from jaxest._arrays import Array
from jaxest._modelling.functions import Map, through
from jaxest._resampling.runs import run
from jaxest._resampling.samples import Samples
from jaxest._resampling.schemes import Runs
from jaxest._resampling.simulations import Simulation


class LeftOut:
    """The statistic is traced at once, and run when its values are first needed."""

    def __init__(
        self, samples: Samples, most_groups: int, replicates: int, simulate: Callable[..., Simulation]
    ) -> None:
        self._samples, self._groups, self._sets = samples, samples.groups(most_groups), 1 + replicates
        self._simulation = simulate(functools.partial(samples.without, self._groups, replicates > 0))

    def deviations(self, maps: Sequence[Map]) -> Array:
        """For the data and then each replicate, the centred values without each group."""
        scheme, (count, size) = self._samples.scheme, self._groups.shape
        values = through(maps, self._values).reshape(self._sets, count, -1).swapaxes(0, 1)
        keeps_strata = self._samples.as_weights or size > 1 or isinstance(scheme, Runs)
        if scheme.units.strata is not None and not keeps_strata:
            by_unit = values[self._groups[:, 0].argsort()].reshape(count, -1)
            values = scheme.units.centred(by_unit, scheme.units.own).reshape(values.shape)
        return (values - values.mean(0)).swapaxes(0, 1)

    def errors(self, maps: Sequence[Map]) -> Array:
        inflation = self._samples.scheme.units.count / self._groups.shape[1] - 1
        return (inflation * (self.deviations(maps) ** 2).mean(1)) ** 0.5

    @functools.cached_property
    def _values(self) -> Array:
        total = self._sets * len(self._groups)
        return run(self._simulation.replicator(total), range(total)).flat
