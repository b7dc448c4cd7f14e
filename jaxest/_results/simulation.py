"""Data whose response is drawn from a fit."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxest._arrays import Array, is_traced, namespace
from jaxest._inference.covariances import NO_LAW
from jaxest._inference.evidence import simulated_row
from jaxest._inputs.columns import Column
from jaxest._inputs.table import Table
from jaxest._resampling.seeds import read_seed
from jaxest._sources.optimum import Optimum
from jaxest._sources.origin import Origin, Source

TRUSTS_THE_MODEL = "The draws trust the model and are independent, which the fit's own errors do not assume."


def simulate(origin: Origin, source: Optimum, seed: Any) -> Any:
    table = origin.inputs.columns(".simulate()")
    return table.as_data(origin.inputs.response, responses(origin, source, ".simulate()")(read_seed(seed)))


def responses(origin: Origin, source: Source, action: str) -> Callable[[Array], Array]:
    """From a key's words to a response for each row supplied, of the kind that the user's column holds."""
    sampling, table = origin.sampling.rowwise, origin.inputs.columns(action)
    if not isinstance(source, Optimum) or source.rowwise[1] is None or not source.rowwise[0].per_row:
        raise ValueError(f"{action} {NO_LAW}")
    if sampling.repeats_rows:
        raise ValueError(
            f"{action} draws one response a row, but under freq_weights= a row stands for several. "
            "Repeat the rows, and fit without the weights."
        )
    column = table.raw[origin.inputs.response]

    def draw(key: Array) -> Array:
        blocks = [values for _, values in source.drawing(sampling, key).on_all_rows(simulated_row, 1, key)]
        xp = namespace(blocks, sampling)
        drawn = xp.where((sampling.weights > 0), xp.concatenate(blocks).T, np.nan).T
        if sampling.kept is not None:  # a dropped row has no draw
            drawn = xp.concatenate([drawn, np.nan * drawn[:1]])[_places(sampling.kept, sampling.supplied)]
        return drawn if is_traced(drawn) else _like(column, drawn, table.coding.levels.get(column.name))

    return draw


def with_responses(origin: Origin, drawn: Array) -> list[Table]:
    name, (table,) = origin.inputs.response, origin.recipe("The parametric bootstrap").tables
    return [table.with_columns({name: Column(name, drawn)})]


def _places(kept: Array, n: int) -> Array:
    places = np.full(n, len(kept))
    places[kept] = np.arange(len(kept))
    return places


def _like(column: Column, drawn: Array, levels: list[Any] | None) -> Array:
    if levels is not None:
        return np.array([*levels, None], object)[np.nan_to_num(drawn, nan=-1).astype(int)]
    kind = column.raw.dtype.kind
    if kind not in "biu" or (drawn % 1 != 0).any():
        return drawn
    return drawn.astype(bool if kind == "b" and np.isin(drawn, [0, 1]).all() else np.int64)
