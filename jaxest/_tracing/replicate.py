"""What the code that runs inside one replicate of a simulation knows of it.

Compiled replicates take short cuts. One that cannot vouch for its answer says so, and is run again without
them.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Any

from jax.extend.core import get_opaque_trace_state

from jaxest._arrays import Array


@dataclasses.dataclass
class Replicate:
    key: Array
    number: Array
    is_hurried: bool = False
    """Whether fits may use plain Newton steps."""
    trace: Any = dataclasses.field(default_factory=get_opaque_trace_state)
    statuses: list[Array] = dataclasses.field(default_factory=list)
    """Of the fits that had to converge."""
    needs_solver: Array = False
    needs_python: Array = False
    is_long: bool = False
    """Whether it has replicates of its own."""


_current: contextvars.ContextVar[Replicate | None] = contextvars.ContextVar("replicate", default=None)


@contextlib.contextmanager
def inside(replicate: Replicate | None) -> Iterator[None]:
    token = _current.set(replicate)
    try:
        yield
    finally:
        _current.reset(token)


_in_statistic = contextvars.ContextVar("in_statistic", default=False)


@contextlib.contextmanager
def given_weights() -> Iterator[None]:
    """Around a `statistic(data, w)`."""
    token = _in_statistic.set(True)
    try:
        yield
    finally:
        _in_statistic.reset(token)


def weights_resample() -> bool:
    """Whether a fit's frequency weights stand for resampling."""
    return _in_statistic.get()


def enclosing() -> Replicate | None:
    return _current.get()


def listening() -> Replicate | None:
    """The replicate, unless a loop or a transformation lies in between, which no value can leave."""
    replicate = _current.get()
    return replicate if replicate is not None and replicate.trace == get_opaque_trace_state() else None
