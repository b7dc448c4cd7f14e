"""Forms of sorting and of random draws that give XLA's values, in a fraction of its time on a CPU."""

import math
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import JaxprEqn

from jaxest._arrays import Array
from jaxest._tracing.jaxprs import CALLS, aval, bind, body_of, evaluate


def faster_on_cpu(eqn: JaxprEqn, inputs: list[Array]) -> list[Array]:
    name = eqn.primitive.name
    if name in CALLS:
        return evaluate(body_of(eqn), inputs, faster_on_cpu)
    if name == "sort" and len(inputs) == 1 and inputs[0].dtype == np.float64:
        return [_sorted_by_numpy(inputs[0], eqn.params["dimension"] - inputs[0].ndim)]
    if name == "random_bits" and len(shape := eqn.params["shape"]) > 1:
        # Threefry counts through the flat array. With a short last axis it compiles and runs far slower.
        return [bind(eqn, inputs, shape=(math.prod(shape),))[0].reshape(aval(eqn.outvars[0]).shape)]
    if name == "erf_inv":
        # Fused into whatever joins the normal draws, it loses its vectors and is repeated for each use.
        flat = bind(eqn, [inputs[0].ravel()])[0]
        return [jax.lax.optimization_barrier(flat).reshape(inputs[0].shape)]
    return bind(eqn, inputs)


def _sorted_by_numpy(values: Array, axis: int) -> Array:
    """The callback gets the buffers themselves, which a thread outside the float64 scope does not round."""

    def sort(_: Any, result: Any, given: Any) -> None:
        np.copyto(np.asarray(result), np.asarray(given))
        np.asarray(result).sort(axis)

    return buffer_callback(
        sort, jax.ShapeDtypeStruct(values.shape, values.dtype), vmap_method="broadcast_all"
    )(values)
