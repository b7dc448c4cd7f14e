"""Captures a Python function as a program and the values that it closed over.

Every call traces afresh, so nothing goes stale. Traces with the same structure share one `Program`, and
`jax.jit` keys its compiled code on that object.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

from jaxest._arrays import Array, is_traced
from jaxest._inputs.rounding import check_rounding
from jaxest._tracing.fingerprint import fingerprint, is_setting
from jaxest._tracing.jaxprs import (
    CONTROL_FLOW,
    CUSTOM_DERIVATIVES,
    aval,
    bind,
    body_of,
    evaluate,
    is_jaxs_own,
    moved_by,
    run,
    variables,
    walk,
    widened,
)
from jaxest._tracing.modes import available_mode, in_both_modes
from jaxest._tracing.repairs import is_narrow, repair, without_index_wraps
from jaxest._tracing.saturation import Unsaturated

_SWITCHES = frozenset(
    {"abs", "max", "min", "clamp", "sign", "lt", "le", "gt", "ge", "reduce_max", "reduce_min", "sort"}
    | {"floor", "ceil", "round", "argmax", "argmin", "top_k", "lt_to", "le_to"}
)


@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """A trace with calls inlined and repairs made. Its inputs are the closure, then the arguments."""

    closed: ClosedJaxpr
    closure_size: int
    origin: Hashable
    """Is equal for the programs of like traces, even if one has left the cache or has been pickled."""

    @functools.cached_property
    def primitives(self) -> frozenset[str]:
        return frozenset(eqn.primitive.name for eqn in walk(self.closed.jaxpr))

    @functools.cached_property
    def may_have_kinks(self) -> bool:
        """Whether the first argument reaches a comparison on its way to the output."""
        jaxpr = self.closed.jaxpr
        moving = moved_by(jaxpr, jaxpr.invars[self.closure_size])
        # What feeds only a `stop_gradient`, such as the shift inside `logsumexp`, bends nothing.
        live = set(variables(jaxpr.outvars))
        for eqn in reversed(jaxpr.eqns):
            if eqn.primitive.name == "stop_gradient" or not (live & moving).intersection(eqn.outvars):
                continue
            if _switches(eqn):
                return True
            live.update(variables(eqn.invars))
        return False


def _switches(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name in CONTROL_FLOW:
        bodies = jaxprs_in_params(eqn.params)
        return any(_switches(inner) for body in bodies for inner in body.eqns)
    if eqn.primitive.name in CUSTOM_DERIVATIVES:
        # JAX's own are smooth, whatever they compare inside, but for relu.
        body = body_of(eqn).jaxpr
        rough = not is_jaxs_own(body) or str(body.debug_info.func_src_info).startswith("relu")
        return rough and any(map(_switches, walk(body)))
    return eqn.primitive.name in _SWITCHES and jnp.issubdtype(aval(eqn.invars[0]).dtype, jnp.floating)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Captured:
    """A function of arrays with one output, as it was when captured."""

    program: Program = dataclasses.field(metadata={"static": True})
    closure: tuple[Array, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return aval(self.program.closed.jaxpr.outvars[0]).shape

    @property
    def arguments(self) -> list[jax.ShapeDtypeStruct]:
        given = self.program.closed.jaxpr.invars[self.program.closure_size :]
        return [jax.ShapeDtypeStruct(aval(var).shape, aval(var).dtype) for var in given]

    @property
    def is_forward_only(self) -> bool:
        return available_mode(self.program.primitives) is jax.jacfwd

    def __call__(self, *args: Array) -> Array:
        mode = available_mode(self.program.primitives)
        return (
            self.in_own_modes(*args)
            if mode is None
            else in_both_modes(Captured.in_own_modes, mode)(self, *args)
        )

    def in_own_modes(self, *args: Array) -> Array:
        """With only the modes of differentiation that its primitives have."""
        return evaluate(self.program.closed, [*self.closure, *args])[0]


def programs_in(*trees: Any) -> list[Program]:
    parts = jax.tree.leaves(trees, lambda node: isinstance(node, Captured))
    return [part.program for part in parts if isinstance(part, Captured)]


def used_inputs(closed: ClosedJaxpr) -> list[bool]:
    """For each argument, whether an output depends on it."""
    used = dce_jaxpr(closed.jaxpr, [True] * len(closed.out_avals))[1]
    return list(used[len(used) - len(closed.in_avals) :])


def capture(closed: ClosedJaxpr, keep: Sequence[bool] | None = None) -> Captured:
    """Separates a trace into program and closure. Arguments that are not kept must be unused."""
    return capture_each(closed, keep)[0]


def capture_each(closed: ClosedJaxpr, keep: Sequence[bool] | None = None) -> list[Captured]:
    """`capture`, for each output of the trace."""
    jaxpr = closed.jaxpr
    keep = [True] * len(jaxpr.invars) if keep is None else keep
    closure = (_settings(jaxpr, is_setting), *map(_snapshot, closed.consts))
    key = _Key((fingerprint(jaxpr, settings=is_setting), tuple(keep)), (jaxpr, closure, keep, is_setting))
    return [Captured(program, closure) for program in _programs(key)]


def capture_as_it_is(closed: ClosedJaxpr, *, with_literals: bool = False) -> Captured:
    """With all its outputs and no repairs, so that it computes what the function does when called.

    With its literals left in, a program shows their values, and a changed one compiles again.
    """
    jaxpr, is_taken_out = closed.jaxpr, _is_no_setting if with_literals else _is_any_setting
    consts = (const if isinstance(const, jax.Array) else np.array(const) for const in closed.consts)
    closure = (_settings(jaxpr, is_taken_out), *consts)
    key = _Key((fingerprint(jaxpr, settings=is_taken_out), None), (jaxpr, closure, None, is_taken_out))
    return Captured(_programs(key)[0], closure)


_is_any_setting = functools.partial(is_setting, structural=frozenset())


def _is_no_setting(eqn: JaxprEqn, atom: Any) -> bool:
    return False


def _settings(jaxpr: Any, is_taken_out: Callable[[JaxprEqn, Any], bool]) -> Array:
    values = [atom.val for eqn in jaxpr.eqns for atom in eqn.invars if is_taken_out(eqn, atom)]
    return np.array(values, jnp.result_type(float))


def _snapshot(const: Any) -> Array:
    if isinstance(const, jax.Array) or is_traced(const):
        check_rounding(const, f"an array of shape {const.shape} that the function refers to")
        return const.astype(np.float64) if is_narrow(const) else const
    return np.array(const, widened(const.dtype))


@dataclasses.dataclass(unsafe_hash=True)
class _Key:
    structure: Hashable
    source: Any = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=256)
def _programs(key: _Key) -> list[Program]:
    # The cache must not keep the first trace: it would pin the user's arrays in their float64 form.
    (jaxpr, closure, keep, is_taken_out), key.source = key.source, None
    is_raw = keep is None
    keep = [True] * len(jaxpr.invars) if is_raw else keep
    arguments = [var for var, kept in zip(jaxpr.invars, keep) if kept]
    unused = [var for var, kept in zip(jaxpr.invars, keep) if not kept]

    def rewritten(outputs: list[Any], settings: Array, *inputs: Array) -> list[Array]:
        positions, finish = iter(range(len(settings))), bind if is_raw else Unsaturated(repair)

        def rule(eqn: JaxprEqn, values: list[Array]) -> list[Array]:
            pairs = zip(eqn.invars, values)
            return finish(eqn, [settings[next(positions)] if is_taken_out(eqn, a) else v for a, v in pairs])

        known = dict(zip([*jaxpr.constvars, *arguments], inputs, strict=True))
        known.update((var, jnp.zeros(var.aval.shape, var.aval.dtype)) for var in unused)
        return run(jaxpr.eqns, known, outputs, rule)

    inputs = [*closure, *(var.aval for var in arguments)]
    shapes = [jax.ShapeDtypeStruct(value.shape, value.dtype) for value in inputs]
    if is_raw:
        return [
            Program(
                jax.make_jaxpr(functools.partial(rewritten, jaxpr.outvars))(*shapes),
                len(closure),
                key.structure,
            )
        ]
    traces = [jax.make_jaxpr(functools.partial(rewritten, [output]))(*shapes) for output in jaxpr.outvars]
    return [
        Program(without_index_wraps(trace, len(closure)), len(closure), key.structure) for trace in traces
    ]
