"""The float64 scope in which every public call runs."""

import functools
from collections.abc import Callable

import jax
import numpy as np

from jaxest._arrays import transformed


def float64[**Arguments, Result](fn: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Runs `fn` in float64 and leaves JAX's settings as they were. The scope is per thread."""

    @functools.wraps(fn)
    def scoped(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        # An outer transformation lowers and transposes after this scope has closed.
        if not jax.enable_x64.value and transformed():
            raise TypeError(
                "jaxest works in float64, but was called under a 32-bit jit, vmap or grad. "
                'Add jax.config.update("jax_enable_x64", True) at the top of your program.'
            )
        # NumPy stays silent about inf and NaN, as JAX does: both are values here.
        with jax.enable_x64(True), np.errstate(all="ignore"):
            return fn(*args, **kwargs)

    return scoped
