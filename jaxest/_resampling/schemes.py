"""How a replicate's row weights are drawn. The draws are made on the device, from the seed and i alone."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxest._arrays import Array, to_host
from jaxest._inputs.sampling import Sampling
from jaxest._inputs.wording import check_count, rows_phrase
from jaxest._tracing.blocks import WIDE_VECTORS, on_cpu

# Past this many observations a row, splitting the total by binomials is cheaper than drawing each one.
_MOST_COPIES = 64


@dataclasses.dataclass(frozen=True)
class Blocks:
    """The circular block bootstrap (Politis and Romano, 1992), for rows in time order.

    Runs of `length` rows start anywhere and wrap around the end. The last is cut to make n rows.
    """

    length: int

    def __post_init__(self) -> None:
        check_count("length", self.length)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pairs:
    """Draws as many units as there are, with replacement. A unit is an observation or a cluster."""

    key: Array
    size: int = dataclasses.field(metadata={"static": True})
    """The number of groups."""
    slots: Array | None = None
    """The group that each unit counts towards, unless unit i is group i."""
    groups: Array | None = None
    """Each row's group, unless row i is group i."""
    scale: Array | None = None
    """What one draw of a row's group adds to the row's weight, unless that is 1."""
    counts: Array | None = None
    """Each row's number of observations by stratum, if they are too many to draw one by one."""
    strata: tuple[Array, Array] | None = None
    """For each unit, the first unit of its stratum and the stratum's size."""
    run: int = dataclasses.field(default=1, metadata={"static": True})
    """How many units in a row one draw takes."""

    @classmethod
    def of(cls, sampling: Sampling, seed: Any, run: int = 1) -> "Pairs":
        weights, key = np.asarray(sampling.weights), key_data(seed)
        if sampling.clusters:
            (grouping,) = sampling.clusters
            present = np.flatnonzero(grouping.sums(weights[:, None]))
            scale = weights if sampling.weighting else None
            return cls(key, grouping.size, present, np.asarray(grouping.codes), scale)
        copies, strata = np.asarray(sampling.copies), sampling.strata
        if (partial := np.flatnonzero(copies % 1)).size:
            raise ValueError(
                "The bootstrap resamples the observations that freq_weights count, so they must be whole "
                f"numbers; see {rows_phrase(sampling.positions(partial))}. Or use prob_weights=."
            )
        if copies.mean() > _MOST_COPIES:
            by_stratum = True if strata is None else np.arange(strata.size)[:, None] == strata.codes
            return cls(key, len(copies), counts=np.atleast_2d(copies * by_stratum))
        slots = None if (copies == 1).all() else np.repeat(np.arange(len(copies)), copies.astype(int))
        ranges = None
        if strata is not None:  # each is one run of rows
            sizes = np.bincount(codes := strata.codes if slots is None else strata.codes[slots])
            ranges = (sizes.cumsum() - sizes)[codes], sizes[codes]
        scale = weights if sampling.weighting == "prob" else None
        return cls(key, len(copies), slots, scale=scale, strata=ranges, run=run)

    def on_rows(self, rows: Array, scale: Array) -> "Pairs":
        """The same draws for some of the rows, whose weights are multiplied by `scale`."""
        if self.counts is not None:
            raise ValueError(
                "Estimates from different rows cannot be resampled under such large freq_weights."
            )
        groups = rows if self.groups is None else self.groups[rows]
        return dataclasses.replace(
            self, groups=groups, scale=scale if self.scale is None else scale * self.scale[rows]
        )

    @property
    def units(self) -> int:
        if self.counts is not None:
            return int(np.sum(self.counts))
        return self.size if self.slots is None else len(self.slots)

    @property
    def dtype(self) -> type:
        """Bytes keep the weights in the cache. A unit is drawn 256 times with a chance below 1e-500."""
        one_unit_a_row = self.groups is not None or (self.slots is None and self.counts is None)
        return np.uint8 if one_unit_a_row and self.scale is None and self.run == 1 else np.float64

    def _draw(self, seed: Array) -> Array:
        n = self.units
        if self.strata is not None:
            drawn = self.strata[0] + _uniform_indices(seed, n, self.strata[1].astype(jnp.uint64))
        elif self.run > 1:
            drawn = (
                (_uniform_indices(seed, -(-n // self.run), n)[:, None] + np.arange(self.run)) % n
            ).ravel()[:n]
        else:
            drawn = _uniform_indices(seed, n, n)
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
        totals = counts.sum(1)
        return jax.vmap(lambda key: jax.random.multinomial(key, totals, counts / totals[:, None]).sum(0))(
            keys
        )
    seeds = jax.vmap(lambda key: jax.random.bits(key, dtype=jnp.uint64))(keys)
    return lax.map(scheme._draw, seeds) if on_cpu() else jax.vmap(scheme._draw)(seeds)


def _uniform_indices(seed: Array, count: int, n: Array) -> Array:
    """Integers below n, by SplitMix64 (Steele, Lea and Flood, 2014), which costs a tenth of Threefry."""
    z = seed + jnp.arange(count, dtype=jnp.uint64) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> 27)) * np.uint64(0x94D049BB133111EB)
    z = z ^ (z >> 31)
    # The top 64 bits of z * n, in two halves.
    return (((z >> 32) * n + (((z & 0xFFFFFFFF) * n) >> 32)) >> 32).astype(jnp.int32)


def key_data(seed: Any) -> Array:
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
        return to_host(words if words.shape == (2,) else jax.random.bits(seed, (2,), jnp.uint32))
    if getattr(seed, "dtype", None) == np.uint32 and np.shape(seed) == (2,):
        return to_host(seed)
    raise TypeError(f"seed= takes an int or one JAX key, not {seed!r}.")
