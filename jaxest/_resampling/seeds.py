"""From a seed and a replicate's number to its random draws."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxest._arrays import Array, is_traced, to_host
from jaxest._tracing.replicate import enclosing


def read_seed(seed: Any) -> Array:
    """A key's two words. Inside a replicate of a simulation, they are mixed with that replicate's own."""
    words = _words(seed)
    return words if (outer := enclosing()) is None else to_host(_mixed(outer.key, outer.number, words))


def key_from(seed: Any) -> Array:
    """A JAX key. Unlike the seed of a resampling, this one may be traced."""
    if not is_traced(seed):
        return jax.random.wrap_key_data(_words(seed), impl="threefry2x32")
    if jax.dtypes.issubdtype(seed.dtype, jax.dtypes.prng_key):
        return seed
    return jax.random.wrap_key_data(seed) if seed.shape else jax.random.key(seed)


def _words(seed: Any) -> Array:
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


@jax.jit
def _mixed(outer: Array, number: Array, words: Array) -> Array:
    key = jax.random.fold_in(key_of(outer, number), 2**32 - 1)  # a branch that `generate` will not take
    return jax.random.key_data(jax.random.fold_in(jax.random.fold_in(key, words[0]), words[1]))


@jax.jit
def key_of(words: Array, number: Array) -> Array:
    return jax.random.fold_in(jax.random.wrap_key_data(words, impl="threefry2x32"), number)


def bits(seed: Array, count: int) -> Array:
    """By SplitMix64 (Steele, Lea and Flood, 2014), which costs a tenth of Threefry."""
    z = seed + jnp.arange(count, dtype=jnp.uint64) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> 27)) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> 31)


def indices(seed: Array, count: int, n: Array) -> Array:
    """Integers below n: the top 64 bits of the bits times n, in two halves."""
    z, n = bits(seed, count), jnp.asarray(n, jnp.uint64)
    return (((z >> 32) * n + (((z & 0xFFFFFFFF) * n) >> 32)) >> 32).astype(jnp.int32)


def uniforms(seed: Array, count: int) -> Array:
    """Strictly between 0 and 1."""
    return ((bits(seed, count) >> 12).astype(jnp.int64) + 0.5) * 2.0**-52
