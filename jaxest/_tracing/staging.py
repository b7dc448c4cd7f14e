"""Splits a replicate into two programs: one that draws its data, and one that analyses them."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from jaxest._arrays import Array, PyTree, is_traced, to_host
from jaxest._inputs.coding import Design
from jaxest._inputs.trees import flatten
from jaxest._tracing.blocks import block_length, on_cpu
from jaxest._tracing.capture import Captured, Program, capture_as_it_is
from jaxest._tracing.devices import LAPACK, each_wanted, power_of_two, room
from jaxest._tracing.fresh import trace
from jaxest._tracing.jaxprs import (
    CONTROL_FLOW,
    aval,
    bind,
    evaluate,
    every_equation,
    moved_by,
    needed_for,
    run,
    variables,
)
from jaxest._tracing.repeatable import require_repeatable
from jaxest._tracing.swaps import faster_on_cpu

NUMBER = jax.ShapeDtypeStruct((), np.int64)
_DRAWN = object()


@dataclasses.dataclass(frozen=True)
class Draws:
    """`fn` gives the arrays that differ between replicates.

    The others stay concrete, so they can be labels.
    """

    fn: Captured
    rebuild: Callable[..., PyTree]

    @classmethod
    def of(cls, generate: Callable[[Array], PyTree], *, is_ours: bool) -> "Draws":
        seen: list[Any] = []

        def traced_leaves(number: Array) -> list[Array]:
            data = generate(number)
            structure, items = flatten(dict(data) if isinstance(data, Design) else data)
            leaves = [_DRAWN if is_traced(leaf) else leaf for _, leaf in items]
            seen.append((structure, leaves, getattr(data, "matrices", None)))
            return [leaf for _, leaf in items if is_traced(leaf)]

        closed = trace(traced_leaves, NUMBER)
        (structure, leaves, matrices), jaxpr = seen[-1], closed.jaxpr
        if not is_ours:
            again = trace(traced_leaves, NUMBER)
            require_repeatable((capture_as_it_is(closed), leaves), (capture_as_it_is(again), seen[-1][1]))
        moving = moved_by(jaxpr, jaxpr.invars[0])
        drawn = [var for var in variables(jaxpr.outvars) if var in moving]
        still = [atom for atom in jaxpr.outvars if not any(atom is var for var in drawn)]
        values = iter(
            to_host(run(needed_for(jaxpr.eqns, still), dict(zip(jaxpr.constvars, closed.consts)), still))
        )
        outputs = iter(
            [_DRAWN if any(atom is var for var in drawn) else next(values) for atom in jaxpr.outvars]
        )
        leaves = [next(outputs) if leaf is _DRAWN else leaf for leaf in leaves]

        def rebuild(*arrays: Array) -> PyTree:
            own = iter(arrays)
            data = structure.build(next(own) if leaf is _DRAWN else leaf for leaf in leaves)
            return data if matrices is None else Design(data, matrices)

        return cls(capture_as_it_is(ClosedJaxpr(jaxpr.replace(outvars=drawn), closed.consts)), rebuild)

    @property
    def shapes(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(out.shape, out.dtype) for out in self.fn.program.closed.out_avals]


@functools.lru_cache(maxsize=256)
def _primitives(program: Program) -> frozenset[str]:
    return frozenset(eqn.primitive.name for eqn in every_equation(program.closed.jaxpr))


@functools.lru_cache(maxsize=256)
def _largest_array(program: Program) -> int:
    return max(
        (aval(var).size for eqn in every_equation(program.closed.jaxpr) for var in eqn.outvars), default=1
    )


def _is_light(*programs: Captured) -> bool:
    """Whether they have no loops and no library calls, so that a replicate costs about its arrays' size."""
    return not any(_primitives(fn.program) & (CONTROL_FLOW | LAPACK) for fn in programs)


def refuse_callbacks(*programs: Captured) -> None:
    if any(_primitives(fn.program) & {"pure_callback", "io_callback"} for fn in programs):
        raise TypeError("A callback would run outside the float64 scope.")


def batch_size(draw: Captured, analyse: Captured, *, is_long: bool) -> int:
    """On a CPU it is also small enough that an interrupt need not wait."""
    largest = max(_largest_array(fn.program) for fn in (draw, analyse))
    if on_cpu() and _is_light(draw, analyse):  # it is taken in blocks that fit the cache
        return power_of_two(min(2**13, room() // (2 * largest)))
    return power_of_two(min(2**13 if not on_cpu() else 4 if is_long else 256, room() // (16 * largest)))


def on_batch(draw: Captured, analyse: Captured, wanted: Array, numbers: Array) -> Array:
    if not (on_cpu() and _is_light(draw, analyse)):
        return _side_by_side(draw, analyse, wanted, numbers)
    largest = max(_largest_array(fn.program) for fn in (draw, analyse))
    block = math.gcd(len(numbers), power_of_two(block_length(largest)))
    wanted, numbers = wanted.reshape(-1, block), numbers.reshape(-1, block)
    found = each_wanted(functools.partial(_side_by_side, draw, analyse), wanted[:, 0], wanted, numbers)
    return found.reshape(-1, found.shape[-1])


def _side_by_side(draw: Captured, analyse: Captured, wanted: Array, numbers: Array) -> Array:
    """Drawing side by side does once what all the replicates share. Loops go one replicate at a time."""

    def drawn(number: Array) -> list[Array]:
        return evaluate(draw.program.closed, [*draw.closure, number], faster_on_cpu if on_cpu() else bind)

    def analysed(rule: Callable, *inputs: Array) -> Array:
        return evaluate(analyse.program.closed, [*analyse.closure, *inputs], rule)[0]

    data = jax.vmap(drawn)(numbers)
    if not _is_light(analyse):
        return each_wanted(functools.partial(analysed, bind), wanted, numbers, *data)
    return jax.vmap(functools.partial(analysed, faster_on_cpu if on_cpu() else bind))(numbers, *data)
