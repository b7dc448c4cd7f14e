"""Replicates that each draw data and analyse them with any function.

All start compiled, with fits by plain Newton steps. Those that need more are run again: compiled with the
full solver if they are many, and otherwise as plain Python, as everything is if JAX cannot trace it.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxest._arrays import Array, PyTree, map_rows, namespace, transformed
from jaxest._resampling.refits import RAISED, Refits
from jaxest._resampling.runs import Replicator, check_interrupt
from jaxest._solving.verdict import CONVERGED, NONFINITE, first_failure
from jaxest._tracing.blocks import on_cpu
from jaxest._tracing.capture import Captured, capture_as_it_is
from jaxest._tracing.devices import Kernel, in_chunks, power_of_two, replicated, room
from jaxest._tracing.fresh import trace
from jaxest._tracing.replicate import Replicate, enclosing, inside, listening
from jaxest._tracing.staging import NUMBER, Draws, is_light, largest_array, on_batch

_DATA_ERRORS = (ValueError, ArithmeticError, RuntimeError)
"""What one unlucky data set may raise. Anything else is a mistake in the function."""
_MOST_IN_PYTHON = 400
"""Beyond this many replicates, compiling the full solver is quicker."""
_MOST_PROBES = 20


class Outcome(NamedTuple):
    values: Array
    status: Array
    """One, or one for each part of the values."""
    form: Any
    """What the values mean. It is the same in every replicate."""


class Simulation:
    """`generate(number)` gives a replicate's data, and `analyse(data)` its `Outcome`."""

    def __init__(
        self,
        generate: Callable[[Array], PyTree],
        analyse: Callable[[PyTree], Outcome],
        key: Array,
        *,
        obstacle: str | None = None,
        hurry: bool = True,
        threads: bool = False,
        is_ours: bool = False,
        form: Any = None,
    ) -> None:
        """With an `obstacle`, nothing is compiled.

        `threads` are for plain Python, and `form` is the one expected. Unless
        `generate` `is_ours`, it is checked for draws from outside JAX.
        """
        self._generate, self._analyse, self._key, self._threads = generate, analyse, key, threads
        self.obstacle, self.form, self.first_error = obstacle, form, ""
        self._lock, self._hurry = (
            threading.Lock(),
            hurry and (not transformed() or bool((outer := listening()) and outer.is_hurried)),
        )
        if obstacle is None:
            try:
                self._draws = Draws.of(generate, is_ours=is_ours)
                self._first = self._compiled(self._hurry)
            except Exception as error:  # a real mistake is raised again in plain Python
                if transformed():
                    raise
                self.obstacle = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:120]}"
        if self.obstacle is not None:
            self._probe()
        elif not self._draws.shapes:
            raise ValueError(
                "The data do not depend on the key, so every replicate would be the same. Draw from it."
            )

    def replicator(self, total: int) -> Replicator:
        if self.obstacle is not None:
            return Replicator(
                lambda numbers: self._unpacked(map_rows(self._in_python, numbers)),
                4,
                None if self._threads else 1,
            )

        def make(numbers: Array) -> Refits:
            packed = self._first.make(numbers)
            if outer := transformed() and listening():
                outer.needs_solver |= packed[:, -2].any()
                outer.needs_python |= packed[:, -1].any()
            if not transformed() and packed[:, -2:].any():
                if (again := packed[:, -2] > 0).mean() * total > _MOST_IN_PYTHON:
                    with self._lock:
                        thorough = self._thorough
                    packed[again] = thorough.make(numbers[again])
                for i in np.flatnonzero(packed[:, -2:].any(1)):
                    with self._lock:
                        packed[i] = self._in_python(numbers[i])
            return self._unpacked(packed)

        return Replicator(make, self._first.size)

    def explain_total_failure(self, found: Refits) -> None:
        """Compiled replicates cannot say what is wrong. If none is sound, the first runs where it can."""
        if not transformed() and not enclosing() and (found.status != CONVERGED).all():
            self._analyse(self._generate(np.int64(0)))

    def notes(self) -> list[str]:
        manner = "as plain Python, on threads" if self._threads else "one by one, as plain Python"
        slow = [f"The replicates ran {manner}, since JAX cannot compile them. {self.obstacle}"] * bool(
            self.obstacle
        )
        return slow + [f"A replicate raised {self.first_error}"] * bool(self.first_error)

    @functools.cached_property
    def _thorough(self) -> Replicator:
        return self._compiled(hurry=False)

    def _compiled(self, hurry: bool) -> Replicator:
        replicates = []

        def analyse(number: Array, *arrays: Array) -> Array:
            replicates.append(Replicate(self._key, number, hurry))
            return self._packed(replicates[-1], self._draws.rebuild(*arrays))

        programs = self._draws.fn, capture_as_it_is(trace(analyse, NUMBER, *self._draws.shapes))
        most = (
            2**16 if not on_cpu() else 4 if replicates[-1].is_long else 8192 if is_light(*programs) else 256
        )
        held = max(largest_array(fn.program) for fn in programs) * (2 if most == 8192 else 16)
        size = power_of_two(min(most, room() // held))
        return Replicator(
            functools.partial(in_chunks, functools.partial(_simulated, replicated(programs)), size), size
        )

    def _packed(self, replicate: Replicate, data: PyTree) -> Array:
        with inside(replicate):
            values, status, form = self._analyse(data)
        if self.form is not None and form != self.form:
            raise ValueError(
                "The result has other labels or another shape than before. Make them the same for all data."
            )
        self.form, self._size, self._status_shape = form, len(values), np.shape(status)
        parts = values, status, replicate.needs_solver, replicate.needs_python
        return (_joined if transformed() else np.hstack)(parts)

    def _unpacked(self, packed: Array) -> Refits:
        status = packed[:, self._size : -2].reshape(len(packed), *self._status_shape)
        return Refits(packed[:, : self._size], status.astype(int))

    def _in_python(self, number: Array) -> Array:
        check_interrupt()
        try:
            return self._packed(Replicate(self._key, number), self._generate(number))
        except _DATA_ERRORS as error:
            self.first_error = self.first_error or f"{type(error).__name__}: {error}"
            return np.concatenate(
                [np.full(self._size, np.nan), np.full(self._status_shape, RAISED).ravel(), [0, 0]]
            )

    def _probe(self) -> None:
        """Learns the form of the results from the first replicate that has one."""
        errors = []
        for number in np.arange(_MOST_PROBES):
            try:
                self._packed(Replicate(self._key, number), self._generate(number))
                return
            except _DATA_ERRORS as error:
                errors.append(error)
        raise errors[0]


_joined = jax.jit(lambda parts: jnp.hstack(parts, dtype=float))


@Kernel
def _simulated(programs: tuple[Captured, Captured], wanted: Array, numbers: Array) -> Array:
    return on_batch(*programs, wanted, numbers)


def status_of(values: Array) -> Array:
    """Of plain numbers. A failed fit gives ones that are not finite, and is then the cause."""
    statuses = replicate.statuses if (replicate := enclosing()) else []
    return (_traced_status if transformed() else _status)(values, statuses)


def _status(values: Array, statuses: list[Array]) -> Array:
    xp = namespace(values, statuses)
    return xp.where(xp.isfinite(values).all(), CONVERGED, first_failure([*statuses, np.int64(NONFINITE)]))


_traced_status = jax.jit(_status)
