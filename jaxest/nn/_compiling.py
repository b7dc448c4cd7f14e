"""`jax.jit`, with convolutions that stay fast inside loops on a CPU.

XLA has a fast routine for one order of axes, and puts convolutions in that order only outside loops and
conditionals. A backward pass inside one takes nine times as long.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, jaxprs_in_params

from jaxest._arrays import Array
from jaxest._tracing.blocks import on_cpu
from jaxest._tracing.jaxprs import CALLS, bind, body_of, descend, evaluate, every_equation

_CONVOLUTION = "conv_general_dilated"


def compiled(fn: Callable) -> Callable:
    """Positional arguments are pytrees of arrays. Keyword arguments are static."""

    @functools.partial(jax.jit, static_argnums=0)
    def program(options: tuple, *args: Any) -> Any:
        closed, shapes = jax.make_jaxpr(functools.partial(fn, **dict(options)), return_shape=True)(*args)
        outputs = evaluate(closed, jax.tree.leaves(args), _in_order if on_cpu() else bind)
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    @functools.wraps(fn)
    def call(*args: Any, **options: Any) -> Any:
        return program(tuple(options.items()), *args)

    return call


def _in_order(eqn: JaxprEqn, inputs: list[Array]) -> list[Array]:
    if eqn.primitive.name == _CONVOLUTION:
        (batch, channel, *space), (out, into, *taps), (out_batch, out_channel, *places) = eqn.params[
            "dimension_numbers"
        ]
        rank = len(space)
        image, kernel = (0, rank + 1, *range(1, rank + 1)), (rank + 1, rank, *range(rank))
        turned = [inputs[0].transpose([batch, *space, channel]), inputs[1].transpose([*taps, into, out])]
        (output,) = bind(
            eqn, turned, dimension_numbers=lax.ConvDimensionNumbers(image, kernel, image), out_sharding=None
        )
        return [output.transpose(np.argsort([out_batch, *places, out_channel]))]
    bodies = list(jaxprs_in_params(eqn.params))
    if not any(inner.primitive.name == _CONVOLUTION for body in bodies for inner in every_equation(body)):
        return bind(eqn, inputs)
    if eqn.primitive.name in CALLS:
        return evaluate(body_of(eqn), inputs, _in_order)
    return descend(eqn, inputs, _in_order, lambda dtype: dtype)
