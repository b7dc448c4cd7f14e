"""What every optimiser does with a batch that is not finite."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxest._arrays import Array, PyTree


def unless_finite(is_finite: Array, updates: PyTree, state: Any, before: Any) -> tuple[PyTree, Any]:
    """No step, and the state as it was but for its count of skipped batches."""
    zeros = jax.tree.map(jnp.zeros_like, updates)
    return jax.lax.cond(
        is_finite, lambda: (updates, state), lambda: (zeros, before._replace(skipped=before.skipped + 1))
    )
