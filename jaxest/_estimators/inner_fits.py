"""How the fits inside a statistic tell their caller whether they converged, and which columns they read."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

from jaxest._arrays import Array, is_traced
from jaxest._inference.linearisation import Linearisation
from jaxest._inputs.table import option_column
from jaxest._modelling.setup import Setup
from jaxest._solving.verdict import CONVERGED
from jaxest._sources.optimum import Optimum
from jaxest._tracing.replicate import enclosing, listening


@dataclasses.dataclass
class Record:
    trace: Any = dataclasses.field(default_factory=get_opaque_trace_state)
    statuses: list[Array] = dataclasses.field(default_factory=list)
    on_bound: list[Array] = dataclasses.field(default_factory=list)
    read: set[Any] = dataclasses.field(default_factory=set)
    groups: list[Array] = dataclasses.field(default_factory=list)
    """The rows' labels, for each weighted fit with `group=` or random effects."""


_record: contextvars.ContextVar[Record | None] = contextvars.ContextVar("record", default=None)


@contextlib.contextmanager
def recorded() -> Iterator[Record]:
    token = _record.set(record := Record())
    try:
        yield record
    finally:
        _record.reset(token)


def report(setup: Setup, source: Optimum, linear: Linearisation, *, must_converge: bool) -> Linearisation:
    """A status cannot leave a `vmap` or a loop in the statistic, so there a failure makes the values NaN."""
    if (
        must_converge and enclosing()
    ):  # so that a plain number from a failed fit does not pass for an estimate
        linear = dataclasses.replace(linear, flat=source.solution.replicate)
        if replicate := listening():
            replicate.statuses.append(source.status)
    if (record := _record.get()) is None or not is_traced(status := source.status):
        return linear
    record.read.update(column.name for piece in setup.pieces for column in piece.model.used)
    grouped = (p for p in setup.pieces if p.part.group is not None and is_traced(p.sampling.weights))
    if (units := setup.sampling).inner is None:
        record.groups += [option_column(p.table, p.part.group, "group=", None).labels for p in grouped]
    elif is_traced(units.weights) and units.groups is not None:
        record.groups.append(units.owners if is_traced(units.groups) else units.groups.by_row()[0])
    if get_opaque_trace_state() == record.trace:
        record.statuses += [status] * must_converge
        record.on_bound += [source.on_bound.any()] * any(
            np.isfinite(ends).any() for ends in setup.parameters.box()
        )
        return linear
    if not must_converge:
        return linear
    return dataclasses.replace(linear, flat=linear.flat * jnp.where(status == CONVERGED, 1.0, jnp.nan))
