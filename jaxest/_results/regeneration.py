"""Bootstraps that draw new data: from the fitted model, or by the user's own scheme."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxest._arrays import Array, PyTree, is_traced
from jaxest._inference.covariances import trusts_the_model
from jaxest._inference.linearisation import Linearisation
from jaxest._inputs.columns import Column
from jaxest._inputs.sampling import Sampling
from jaxest._inputs.table import Table
from jaxest._modelling.functions import Map, along_columns
from jaxest._modelling.whole_data import whole_data
from jaxest._resampling.refits import Refits
from jaxest._resampling.runs import Replicator, run
from jaxest._resampling.seeds import key_of
from jaxest._resampling.simulations import Outcome, Simulation
from jaxest._results.plans import skews
from jaxest._results.simulation import TRUSTS_THE_MODEL, responses, with_responses
from jaxest._results.state import State
from jaxest._sources.averaged import Averaged
from jaxest._sources.origin import Origin, Recipe


@dataclasses.dataclass(frozen=True)
class Regenerating:
    origin: Origin
    recipe: Recipe
    key: Array
    draw: Callable[[Array], PyTree]
    """From a replicate's key."""
    read: Callable[[PyTree], Sequence[Table]]
    is_parametric: bool

    scheme = None

    @classmethod
    def parametric(cls, origin: Origin, key: Array) -> "Regenerating":
        recipe = origin.recipe('scheme="parametric"')
        model = recipe.model or origin
        draw = responses(model, model.source, 'scheme="parametric"')
        return cls(
            origin,
            recipe,
            key,
            lambda key: draw(jax.random.key_data(key)),
            functools.partial(with_responses, model),
            True,
        )

    @classmethod
    def custom(cls, origin: Origin, key: Array, scheme: Callable) -> "Regenerating":
        recipe = origin.recipe("A scheme that draws data")
        require_columns(*recipe.options)
        return cls(
            origin, recipe, key, bound_scheme(scheme, recipe.params(), recipe.tables), recipe.read, False
        )

    def words(self) -> tuple[str, str, list[str]]:
        notes = self._simulation.notes()
        if not self.is_parametric:
            return "Custom", "each on data from the scheme given", notes
        if not trusts_the_model((self.recipe.model or self.origin).covariance):
            notes.append(TRUSTS_THE_MODEL)
        if isinstance(self.origin.source, Averaged):
            notes.append("Only the responses are drawn, so the rows' own variation is left out.")
        return "Parametric", "each on responses drawn from the fitted model", notes

    def replicator(self, total: int) -> Replicator:
        return self._simulation.replicator(total)

    def check(self, refits: Refits) -> None:
        self._simulation.explain_total_failure(refits)

    def accelerations(self, linear: Linearisation, maps: Sequence[Map]) -> Array:
        if not self.is_parametric or self.origin.sampling.is_crossed:  # nothing is known of the skewness
            return 0 * linear.se
        return skews(self.origin.evidence().scores, self.origin.sampling.weights, linear)

    def errors(self, linear: Linearisation, maps: Sequence[Map], refits: Refits) -> tuple[Array, Array]:
        def errors(tables: Sequence[Table]) -> Array:
            found = self._remade(tables).linear
            for fn in maps:
                found = found.mapped(functools.partial(along_columns, fn))
            return found.se

        self._simulation.require_unchanged()
        simulation = Simulation(self._data, lambda data: Outcome(errors(self.read(data)), 0, ()), self.key)
        count = len(refits.flat)
        return errors(self.recipe.tables), run(simulation.replicator(count), range(count)).flat

    def _data(self, number: Array) -> PyTree:
        return self.draw(key_of(self.key, number))

    def _remade(self, tables: Sequence[Table]) -> State:
        return self.recipe.remake(self.origin, tables)

    @functools.cached_property
    def _simulation(self) -> Simulation:
        def analyse(data: PyTree) -> Outcome:
            state = self._remade(self.read(data))
            return Outcome(state.replicate, state.code, len(state.linear.flat))

        return Simulation(self._data, analyse, self.key)


def require_columns(*options: Any) -> None:
    if any(np.ndim(given) or isinstance(given, Column) for given in options):
        raise ValueError(
            "Weights, clusters, groups or sigma were given as arrays, which would not follow the rows that "
            "a scheme draws. Put them in columns, and pass their names."
        )


def bound_scheme(
    scheme: Callable, params: PyTree, tables: Sequence[Table], *, native: bool = False
) -> Callable[[Array], Any]:
    """As a function of the key.

    It gets the columns as arrays, unless it works only on the user's own frames.
    """
    counts = [table.count_rows([]) for table in tables]

    def call(key: Array, sets: list[Any]) -> Any:
        return scheme(key, params, sets if len(sets) > 1 else sets[0])

    def on_frames(key: Array) -> Any:
        return call(key, [table.native_rows(np.arange(n)) for table, n in zip(tables, counts)])

    def on_arrays(key: Array) -> Any:
        rows = (Sampling.plain(n) for n in counts)
        try:
            return call(key, [whole_data(table, own, jnp) for table, own in zip(tables, rows)])
        except (AttributeError, TypeError):
            if is_traced(key):
                raise
            return on_frames(key)

    return on_frames if native else on_arrays
