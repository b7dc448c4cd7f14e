"""From a model, parameters and data to a problem."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxest._arrays import is_traced, transformed
from jaxest._estimators.model import read_model
from jaxest._inputs.parameters import Parameters
from jaxest._inputs.sampling import Sampling, read_sampling
from jaxest._inputs.table import Table
from jaxest._solving.diagnosis import Labels
from jaxest._solving.problem import Problem
from jaxest._tracing.capture import capture
from jaxest._tracing.fresh import trace


@dataclasses.dataclass(frozen=True)
class Setup:
    problem: Problem
    sampling: Sampling
    table: Table
    labels: Labels


def set_up(
    fn: Callable,
    parameters: Parameters,
    data: Any,
    *,
    is_likelihood: bool,
    response: Any = None,
    per_row: bool = True,
    freq_weights: Any = None,
    prob_weights: Any = None,
    missing: Any = "raise",
    cluster: Sequence[Any] = (),
) -> Setup:
    if not isinstance(per_row, bool):
        raise TypeError(f"per_row= is True or False, not {per_row!r}.")
    drops = "drop" in missing.values() if isinstance(missing, dict) else missing == "drop"
    if not per_row and (drops or freq_weights is not None):
        option = 'missing="drop"' if drops else "freq_weights="
        raise ValueError(
            f"{option} cannot apply with per_row=False: removing or repeating a row would change the terms "
            "of the others. Prepare the rows yourself, or handle it inside the model."
        )
    table = Table(data)
    model = read_model(fn, parameters.layout, table, per_row=per_row, response=response)
    sampling = read_sampling(
        table,
        model.used,
        freq_weights=freq_weights,
        prob_weights=prob_weights,
        cluster=cluster,
        missing=missing,
    )
    lower, upper = parameters.box()
    chart = (
        None
        if parameters.is_box
        else capture(trace(parameters.entries, jax.ShapeDtypeStruct(lower.shape, float)))
    )
    columns, weights = model.arrays(sampling), sampling.weights
    may_skip_rows = is_traced(weights) or not np.all(weights)
    if not transformed():  # once, not for every pass
        columns, weights = jax.device_put((columns, weights))
    problem = Problem(
        model.captured,
        chart,
        columns,
        weights,
        sampling.weights.sum(),
        lower,
        upper,
        per_row,
        is_likelihood,
        may_skip_rows,
    )
    labels = Labels(parameters.layout.names, [column.title for column in model.used], sampling.positions)
    return Setup(problem, sampling, table, labels)
