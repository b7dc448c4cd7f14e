"""JAX in 32-bit mode silently rounds what it is given, which can erase the spread of large values."""

from typing import Any

import jax
import numpy as np

from jaxest._arrays import is_traced


def check_rounding(values: Any, title: str) -> None:
    """Small values are let pass, since sums of shares may differ by rounding alone."""
    if (
        not isinstance(values, jax.Array)
        or is_traced(values)
        or values.dtype != np.float32
        or values.size < 2
    ):
        return
    held = np.asarray(values)
    gap, spread = np.spacing(abs(held).max(0)), held.std(0, dtype=float)
    is_exact = (gap < 1) & (held % 1 == 0).all(0)
    if (is_lost := (gap > 1e-4) & (spread > 0) & (gap > spread / 10) & ~is_exact).any():
        raise ValueError(
            f"JAX holds {title} in 32 bits, rounded to steps of {gap[is_lost].max():.2g}, while its spread "
            f"is {spread[is_lost].min():.2g}. Make it with NumPy in place of jnp, which keeps 64 bits."
        )
