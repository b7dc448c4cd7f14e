"""What the draws of a posterior say about rows."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxest._arrays import Array, to_host
from jaxest._inference.covariances import NO_LAW
from jaxest._inference.evidence import simulated_row
from jaxest._inference.laws import MASS_TOLERANCE, Law
from jaxest._inference.linearisation import Linearisation
from jaxest._inference.wald import Ranges
from jaxest._inputs.columns import Column
from jaxest._inputs.layout import Layout
from jaxest._inputs.limits import check_room
from jaxest._inputs.sampling import Sampling
from jaxest._modelling.functions import Map
from jaxest._resampling.seeds import key_of
from jaxest._results.prediction import gaps, predict, rows_to_predict
from jaxest._results.state import State
from jaxest._solving.problem import Problem
from jaxest._sources.optimum import Optimum
from jaxest._sources.origin import Origin
from jaxest._tracing.blocks import block_length


def row_map(origin: Origin, layout: Layout, flat: Array, fn: Callable, data: Any) -> tuple[Map, Layout]:
    """From the flat parameters to `fn` in each row."""
    state = State(layout, Linearisation.regular(flat, np.zeros((len(flat), 0))), Ranges.same(len(flat)))
    table = rows_to_predict(origin.inputs, data)
    found = predict(state, origin, fn, table, None, is_new=data is not None)._state
    return found.maps[0], found.layout


def predictive(origin: Origin, draws: Array, data: Any, key: Array) -> Array:
    assert isinstance(origin.source, Optimum)
    (problem, law), setup = origin.source.uncharted.rowwise, origin.recipe(".predictive()").setup
    if law is None or setup is None:
        raise ValueError(f"The posterior predictive {NO_LAW}")
    is_known = to_host(problem.weights) != 0
    if data is not None:
        table, model = rows_to_predict(origin.inputs, data), setup.pieces[0].model
        response = model.used[law.position]
        n = table.count_rows(
            [table.raw[c.name] for c in model.used if c is not response and c.name in table.raw]
        )
        stand_in = np.broadcast_to(
            to_host(problem.columns[law.position])[is_known.argmax()], (n, *response.shape[1:])
        )
        model = model.on([*table.columns, Column(response.name, stand_in)])
        rows = Sampling.plain(n)
        is_known = ~gaps(model, rows, origin.inputs, may_drop=True)
        columns = model.arrays(dataclasses.replace(rows, weights=is_known))
        problem = dataclasses.replace(problem, columns=columns).reweighted(1.0 * is_known)
    check_room(
        len(draws) * problem.columns[law.position].size,
        "These responses",
        "Pass fewer rows as data=, or sample fewer draws.",
    )
    drawn, masses = to_host(_responses(problem, law, draws, key))
    if not (abs(masses - 1) < MASS_TOLERANCE).all():
        raise ValueError(
            "The density does not sum to one over its support at some draws. Include every constant in the "
            "log-likelihood, and check support=."
        )
    return np.where(is_known.reshape(-1, *[1] * (drawn.ndim - 2)), drawn, np.nan)


@jax.jit
def _responses(problem: Problem, law: Law, draws: Array, key: Array) -> tuple[Array, Array]:
    """And for each draw, the total probability that is furthest from one."""
    columns, n = problem.counted(problem.columns, problem.weights != 0), len(problem.weights)

    def of_draw(item: tuple[Array, Array]) -> tuple[Array, Array]:
        row = functools.partial(
            simulated_row, problem, law, item[0], key=jax.random.key_data(key_of(key, item[1]))
        )
        values, masses = jax.vmap(row)(columns, jnp.arange(n))
        return values, 1 + abs(masses - 1).max()

    return jax.lax.map(of_draw, (draws, jnp.arange(len(draws))), batch_size=block_length(8 * n))
