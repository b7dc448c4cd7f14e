"""One combination of a study's design values, and its replicates."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxest._arrays import Array
from jaxest._resampling.refits import Refits
from jaxest._resampling.runs import count_of, run, run_or_part
from jaxest._resampling.seeds import key_of
from jaxest._resampling.simulations import Simulation
from jaxest._results.records import Method, Record, recorded, unpacked
from jaxest._tracing.devices import joined

LEVEL = 0.95
"""Of the limits that are recorded at first."""


@dataclasses.dataclass(frozen=True, eq=False)
class Cell:
    values: dict[str, Any]
    generate: Callable[[Array], Any]
    estimate: Callable[[Any], Any]
    truth: Any
    key: Array
    found: Refits | None = None
    _simulations: dict[float, Simulation] = dataclasses.field(default_factory=dict)

    @property
    def count(self) -> int:
        return 0 if self.found is None else count_of(self.found)

    @property
    def methods(self) -> tuple[Method, ...]:
        return self.simulation().form

    @property
    def label(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self.values.items())

    def simulation(self, level: float = LEVEL) -> Simulation:
        generate, estimate, key = self.generate, self.estimate, self.key
        if level not in self._simulations:
            try:
                self._simulations[level] = Simulation(
                    lambda number: generate(key_of(key, number)),
                    lambda data: recorded(estimate(data), level, self.truth),
                    key,
                )
            except Exception as error:
                error.add_note(f"In the study's cell {self.label}." if self.values else "In the study.")
                raise
        return self._simulations[level]

    def up_to(self, total: int, title: str) -> "Cell":
        """It has fewer replicates than that only after an interrupt."""
        if self.count >= total:
            return self
        more = run_or_part(
            self.simulation().replicator(total - self.count), range(self.count, total), title, self.key
        )
        return dataclasses.replace(self, found=more if self.found is None else joined([self.found, more]))

    @functools.cached_property
    def _by_level(self) -> dict[float, Any]:
        return {LEVEL: self.found}

    def records(self, level: float) -> list[Record]:
        """A bootstrap's or a profile's limits at another level need the replicates to be run again."""
        needs_run = any(method.kind == "interval" for method in self.methods)
        if needs_run and level not in self._by_level:
            again = run(self.simulation(level).replicator(self.count), range(self.count), "Study")
            pairs = zip(self.records(LEVEL), unpacked(again, self.methods, level))
            if not all(np.allclose(a.estimate, b.estimate, rtol=1e-5, equal_nan=True) for a, b in pairs):
                raise ValueError(
                    "Limits at another level need the study to run again, but it now gives other "
                    "estimates: its functions have changed, or do not draw from the key. Run a new study."
                )
            self._by_level[level] = again
        return unpacked(self._by_level[level if needs_run else LEVEL], self.methods, level)
