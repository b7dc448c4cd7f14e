"""How a replicate's row weights are drawn. The draws are made on the device, from the seed and i alone."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxest._arrays import Array
from jaxest._inputs.sampling import Sampling
from jaxest._inputs.wording import rows_phrase
from jaxest._tracing.blocks import WIDE_VECTORS, on_cpu

# Past this many observations a row, splitting the total by binomials is cheaper than drawing each one.
_MOST_COPIES = 64


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pairs:
    """Draws as many units as there are, with replacement. A unit is an observation or a cluster."""

    key: Array
    slots: Array | None
    """The group that each unit counts towards, unless unit i is group i."""
    groups: Array | None
    """Each row's group, unless row i is group i."""
    scale: Array | None
    """What one draw of a row's group adds to the row's weight, unless that is 1."""
    counts: Array | None
    """Each row's number of observations, if they are too many to draw one by one."""
    size: int = dataclasses.field(metadata={"static": True})
    """The number of groups."""

    @classmethod
    def of(cls, sampling: Sampling, seed: Any) -> "Pairs":
        weights, key = np.asarray(sampling.weights), _key_data(seed)
        if sampling.clusters:
            (grouping,) = sampling.clusters
            present = np.flatnonzero(grouping.sums(weights[:, None]))
            return cls(
                key,
                present,
                np.asarray(grouping.codes),
                weights if sampling.weighting else None,
                None,
                grouping.size,
            )
        copies = np.asarray(sampling.copies)
        if (partial := np.flatnonzero(copies % 1)).size:
            raise ValueError(
                "The bootstrap resamples the observations that freq_weights count, so they must be whole "
                f"numbers; see {rows_phrase(sampling.positions(partial))}. Or use prob_weights=."
            )
        if copies.mean() > _MOST_COPIES:
            return cls(key, None, None, None, copies, len(copies))
        slots = None if (copies == 1).all() else np.repeat(np.arange(len(copies)), copies.astype(int))
        return cls(key, slots, None, weights if sampling.weighting == "prob" else None, None, len(copies))

    @property
    def units(self) -> int:
        if self.counts is not None:
            return int(np.sum(self.counts))
        return self.size if self.slots is None else len(self.slots)

    @property
    def dtype(self) -> type:
        """Bytes keep the weights in the cache. A unit is drawn 256 times with a chance below 1e-500."""
        one_unit_a_row = self.groups is not None or (self.slots is None and self.counts is None)
        return np.uint8 if one_unit_a_row and self.scale is None else np.float64

    def _draw(self, seed: Array) -> Array:
        drawn = _uniform_indices(seed, self.units)
        drawn = drawn if self.slots is None else self.slots[drawn]
        # Without these two promises the scatter is many times slower on a CPU.
        tally = (
            jnp.zeros(self.size, jnp.int32)
            .at[drawn]
            .add(1, mode="promise_in_bounds", wrap_negative_indices=False)
        )
        weights = tally if self.groups is None else tally[self.groups]
        return (weights if self.scale is None else weights * self.scale).astype(self.dtype)


@functools.partial(jax.jit, compiler_options=WIDE_VECTORS)
def draw_weights(scheme: Pairs, replicates: Array) -> Array:
    """One row of weights for each of the replicates, given by number."""
    key = jax.random.wrap_key_data(scheme.key, impl="threefry2x32")
    keys = jax.vmap(lambda i: jax.random.fold_in(key, i))(replicates)
    if (counts := scheme.counts) is not None:
        return jax.vmap(lambda key: jax.random.multinomial(key, counts.sum(), counts / counts.sum()))(keys)
    seeds = jax.vmap(lambda key: jax.random.bits(key, dtype=jnp.uint64))(keys)
    return lax.map(scheme._draw, seeds) if on_cpu() else jax.vmap(scheme._draw)(seeds)


def _uniform_indices(seed: Array, n: int) -> Array:
    """n integers below n, by SplitMix64 (Steele, Lea and Flood, 2014), which costs a tenth of Threefry."""
    z = seed + jnp.arange(n, dtype=jnp.uint64) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> 27)) * np.uint64(0x94D049BB133111EB)
    z = z ^ (z >> 31)
    # The top 64 bits of z * n, in two halves.
    return (((z >> 32) * n + (((z & 0xFFFFFFFF) * n) >> 32)) >> 32).astype(jnp.int32)


def _key_data(seed: Any) -> Array:
    if isinstance(seed, int | np.integer) and not isinstance(seed, bool):
        if not 0 <= seed < 2**64:
            raise ValueError(f"seed= must be from 0 to 2**64 - 1, not {seed}.")
        return np.array(divmod(int(seed), 2**32), np.uint32)  # as jax.random.key(seed) holds it
    if (
        isinstance(seed, jax.Array)
        and jax.dtypes.issubdtype(seed.dtype, jax.dtypes.prng_key)
        and not seed.shape
    ):
        words = jax.random.key_data(seed)
        return np.asarray(words if words.shape == (2,) else jax.random.bits(seed, (2,), jnp.uint32))
    if getattr(seed, "dtype", None) == np.uint32 and np.shape(seed) == (2,):
        return np.asarray(seed)
    raise TypeError(f"seed= takes an int or one JAX key, not {seed!r}.")
