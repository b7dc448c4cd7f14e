"""Walks and re-evaluates jaxprs."""

import copy
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from jaxest._arrays import Array

Rule = Callable[[JaxprEqn, list[Array]], list[Array]]
"""Gives the outputs of an equation from the values of its inputs."""

_PACKAGE = str(Path(__file__).parent.parent) + os.sep

CALLS = frozenset({"jit", "closed_call", "remat2"})
CUSTOM_DERIVATIVES = frozenset({"custom_jvp_call", "custom_vjp_call"})
CONTROL_FLOW = frozenset({"scan", "while", "cond"})


def bind(eqn: JaxprEqn, inputs: list[Array], **changed: Any) -> list[Array]:
    """The rule that changes nothing but the parameters given."""
    params = eqn.primitive.get_bind_params({**eqn.params, **changed})
    outputs = eqn.primitive.bind(*inputs, **params)
    return outputs if eqn.primitive.multiple_results else [outputs]


def run(
    eqns: Iterable[JaxprEqn], known: Mapping[Var, Array], wanted: Sequence[Any], rule: Rule = bind
) -> list[Array]:
    """Evaluates equations in order. A variable in `known` keeps that value even if one computes it."""
    values = dict(known)

    def read(atom: Any) -> Array:
        if not isinstance(atom, Literal):
            return values[atom]
        # A literal can be the user's own array of no dimensions, which they may change in place later.
        return copy.deepcopy(atom.val) if isinstance(atom.val, np.ndarray) else atom.val

    for eqn in eqns:
        for var, value in zip(eqn.outvars, rule(eqn, [read(atom) for atom in eqn.invars])):
            values.setdefault(var, value)
    return [read(atom) for atom in wanted]


def evaluate(closed: ClosedJaxpr, inputs: Sequence[Array], rule: Rule = bind) -> list[Array]:
    jaxpr = closed.jaxpr
    # A trace that held the user's own arrays would pin them in their float64 form.
    consts = [const if isinstance(const, jax.Array) else np.array(const) for const in closed.consts]
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *inputs], strict=True))
    return run(jaxpr.eqns, known, jaxpr.outvars, rule)


def body_of(eqn: JaxprEqn) -> ClosedJaxpr:
    return eqn.params["jaxpr" if "jaxpr" in eqn.params else "call_jaxpr"]


def widened(dtype: Any) -> Any:
    return np.dtype(np.float64) if jax.dtypes.issubdtype(dtype, np.floating) else dtype


def descend(eqn: JaxprEqn, inputs: list[Array], rule: Rule, retyped: Callable = widened) -> list[Array]:
    """Evaluates an equation with `rule` applied inside it. Calls are inlined; custom derivatives stay."""
    if eqn.primitive.name in CALLS and not is_sealed(eqn):
        return evaluate(body_of(eqn), inputs, rule)
    if eqn.primitive.name not in CONTROL_FLOW:
        return bind(eqn, inputs)

    def retrace(body: Any) -> Any:
        if isinstance(body, tuple):
            return tuple(map(retrace, body))
        shapes = [jax.ShapeDtypeStruct(arg.shape, retyped(arg.dtype)) for arg in body.in_avals]
        return jax.make_jaxpr(lambda *args: evaluate(body, args, rule))(*shapes)

    bodies = {"jaxpr", "body_jaxpr", "cond_jaxpr", "branches"} & eqn.params.keys()
    return bind(eqn, inputs, **{name: retrace(eqn.params[name]) for name in bodies})


def is_jaxs_own(traced: Any) -> bool:
    """Whether a jaxpr or a lazy rule comes from a function inside JAX."""
    return jax.__path__[0] + os.sep in str(traced.debug_info.func_src_info)


def own_name(eqn: JaxprEqn) -> str:
    """Of the elementwise function that is called, if it is JAX's.

    `vmap` keeps the name of a call inside which it moves the axes, and which is then another function.
    """
    body, rank = body_of(eqn).jaxpr, aval(eqn.outvars[0]).ndim
    if not is_jaxs_own(body) or any(aval(atom).ndim not in (0, rank) for atom in eqn.invars):
        return ""
    return (
        "" if any(inner.primitive.name == "transpose" for inner in walk(body)) else body.debug_info.func_name
    )


def is_sealed(eqn: JaxprEqn) -> bool:
    """Whether this is a call of jaxest's own, such as a fit inside a statistic, which needs no repair."""
    return eqn.primitive.name == "jit" and _PACKAGE in str(body_of(eqn).jaxpr.debug_info.func_src_info)


def walk(jaxpr: Any) -> Iterator[JaxprEqn]:
    """Every equation of the user's, nested ones included."""
    for eqn in jaxpr.eqns:
        if is_sealed(eqn):
            continue
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from walk(inner)


def every_equation(jaxpr: Any) -> Iterator[JaxprEqn]:
    """`walk`, into jaxest's own calls too."""
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from every_equation(inner)


def moved_by(jaxpr: Any, source: Var) -> set[Var]:
    """The variables that are computed from `source`."""
    moving = {source}
    for eqn in jaxpr.eqns:
        if moving.intersection(variables(eqn.invars)):
            moving.update(eqn.outvars)
    return moving


def aval(atom: Any) -> Any:
    """An atom's shape and dtype, which JAX's annotations do not promise."""
    return atom.aval


def variables(atoms: Iterable[Any]) -> list[Var]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def needed_for(eqns: Sequence[JaxprEqn], wanted: Iterable[Any], given: Iterable[Var] = ()) -> list[JaxprEqn]:
    """The equations that compute `wanted` when the values of `given` are known."""
    known = set(given)
    live = set(variables(wanted)) - known
    kept = []
    for eqn in reversed(eqns):
        if live.intersection(eqn.outvars):
            kept.append(eqn)
            live.update(var for var in variables(eqn.invars) if var not in known)
    return kept[::-1]
