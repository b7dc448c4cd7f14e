"""Follows parameters through a trace for as long as it is linear in them.

Where that ends are a likelihood's linear predictors, and a network's layers.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from jaxest._tracing.jaxprs import variables

IDENTITIES = frozenset({"copy", "name", "sharding_constraint", "reshard"})
_LINEAR_IN_ALL = IDENTITIES | {
    *("add", "add_any", "sub", "neg", "reduce_sum", "cumsum", "select_n"),
    *("reshape", "squeeze", "expand_dims", "broadcast_in_dim", "transpose", "rev", "pad", "tile"),
    *("slice", "split", "unstack", "concatenate", "stack"),
    *("gather", "dynamic_slice", "dynamic_update_slice", "scatter", "scatter-add"),
}


def linear_ends[Form](
    eqns: Iterable[JaxprEqn],
    forms: dict[Var, Form],
    by_row: set[Var],
    carry: Callable[[JaxprEqn], Sequence[Form] | None],
) -> Iterator[JaxprEqn]:
    """The equations that read a variable which is affine in the parameters, and do not give one.

    `forms` describes each affine variable, and `by_row` holds those that depend on the data. Both grow as the
    walk goes on. `carry` describes the outputs of a linear equation, or gives None to end there.
    """
    for eqn in eqns:
        inputs = variables(eqn.invars)
        if by_row.intersection(inputs):
            by_row.update(eqn.outvars)
        if moving := [var for var in inputs if var in forms]:
            if _is_linear(eqn, moving) and (carried := carry(eqn)):
                forms.update(zip(eqn.outvars, carried, strict=True))
            else:
                yield eqn


def _is_linear(eqn: JaxprEqn, moving: list[Var]) -> bool:
    name = eqn.primitive.name
    if name in ("mul", "dot_general"):
        return len(moving) == 1
    if name == "div":
        return len(moving) == 1 and moving[0] is eqn.invars[0]
    if name == "convert_element_type":
        return jnp.issubdtype(eqn.params["new_dtype"], jnp.floating)
    return name in _LINEAR_IN_ALL
