"""How often each unit counts in a replicate. The draws are made on the device, from the seed and i alone."""

import dataclasses
import math
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxest._arrays import Array, namespace, to_host
from jaxest._inputs.sampling import Clusters
from jaxest._inputs.wording import check_count
from jaxest._resampling import seeds
from jaxest._resampling.units import Units, tallied
from jaxest._tracing.blocks import on_cpu
from jaxest._tracing.devices import Kernel
from jaxest._tracing.fast_math import log

_POISSON_CDF = np.cumsum([math.exp(-1) / math.factorial(count) for count in range(17)])
_WEBB = np.outer([-1, 1], np.sqrt([0.5, 1, 1.5])).ravel()


@dataclasses.dataclass(frozen=True)
class Blocks:
    """The circular block bootstrap (Politis and Romano, 1992), for rows or clusters in time order.

    Runs of `length` start anywhere and wrap around the end. The last is cut to size. A stratum is one series.
    """

    length: int

    def __post_init__(self) -> None:
        check_count("length", self.length)


@dataclasses.dataclass(frozen=True)
class Scheme:
    """A replicate's number gives a token, the token the units' tally, and that the rows' weights."""

    units: Units
    key: Array

    name: str = dataclasses.field(default="", kw_only=True, metadata={"static": True})
    """A field, since JAX compares dataclasses by their fields alone, and would confuse the schemes."""
    is_whole: ClassVar[bool] = True
    """Whether a unit is drawn a whole number of times."""

    def token(self, number: Array) -> Array:
        return jax.random.bits(seeds.key_of(self.key, number), dtype=jnp.uint64)

    def tally(self, token: Array) -> Array:
        raise NotImplementedError

    def manner(self) -> str:
        """What a replicate does with the units, which stand for {}."""
        raise NotImplementedError

    @property
    def accuracy(self) -> float:
        """Of a replicate, in standard errors."""
        return 1e-4

    @property
    def dtype(self) -> type:
        """Bytes keep the weights in the cache. A unit is drawn 256 times with a chance below 1e-500."""
        is_plain = self.units.scale is None and not self.units.share_bins
        return np.uint8 if is_plain and self.units.strata is None and self.is_whole else np.float64

    def weights(self, token: Array) -> Array:
        return self.units.to_rows(self.tally(token)).astype(self.dtype)

    def weights_of(self, number: int) -> Array:
        return to_host(_weights_of(self, number)).astype(float)

    def on_rows(self, rows: Array, scale: Array) -> Self:
        return dataclasses.replace(self, units=self.units.on_rows(rows, scale))

    def meat(self, scores: Array, token: Array = None) -> Array:
        """The variance, under this scheme, of the summed scores of a replicate or of the data."""
        tally = self.units.own if token is None else self.tally(token)
        sums = self.units.centred(self.units.sums(scores), tally)
        return (sums.T * tally) @ sums

    def independent(self, scores: Array) -> tuple[Array, Array]:
        """The centred scores of whatever is drawn independently, and how many copies each stands for."""
        return self.units.centred(self.units.sums(scores), self.units.own), self.units.own


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pairs(Scheme):
    name: str = dataclasses.field(default="Pairs", kw_only=True, metadata={"static": True})

    def manner(self) -> str:
        return "each drawing {} with replacement"

    def drawn(self, token: Array) -> Array:
        """The unit that takes each unit's place."""
        firsts, sizes = self.units.spans()
        return firsts + seeds.indices(token, self.units.count, sizes)

    def tally(self, token: Array) -> Array:
        if (copies := self.units.copies) is None:
            return tallied(self.drawn(token), self.units.count)
        strata = self.units.strata
        copies = (
            copies[None] if strata is None else copies * (jnp.arange(strata.size)[:, None] == strata.codes)
        )
        totals = copies.sum(1)
        return jax.random.multinomial(jax.random.key(token), totals, copies / totals[:, None]).sum(0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Runs(Pairs):
    length: int = dataclasses.field(metadata={"static": True})

    name: str = dataclasses.field(default="Block", kw_only=True, metadata={"static": True})

    @property
    def dtype(self) -> type:
        return np.float64

    def manner(self) -> str:
        return f"each drawing {{}} in circular blocks of {self.length}"

    @property
    def _heads(self) -> Array:
        """For each place, the first of its block."""
        places = np.arange(self.units.count)
        return places - (places - self.units.spans()[0]) % self.length

    def drawn(self, token: Array) -> Array:
        (firsts, sizes), n, heads = self.units.spans(), self.units.count, self._heads
        return firsts + (seeds.indices(token, n, sizes)[heads] + np.arange(n) - heads) % sizes

    def meat(self, scores: Array, token: Array = None) -> Array:
        """Of the blocks that were drawn (Götze and Künsch, 1996), or of all that could be."""
        units = self.units
        sums = units.centred(units.sums(scores), units.own if token is None else self.tally(token))
        if token is not None:
            blocks = Clusters(self._heads, units.count, "").sums(sums[self.drawn(token)])
            return blocks.T @ blocks
        firsts, sizes = units.spans()
        moving: Array = sum(
            sums[firsts + (np.arange(units.count) - firsts + lag) % sizes] for lag in range(self.length)
        )
        return moving.T @ moving / self.length

    def independent(self, scores: Array) -> tuple[Array, Array]:
        blocks = Clusters.of(self._heads, "")
        return blocks.sums(super().independent(scores)[0]), np.ones(blocks.size)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bayesian(Scheme):
    """Rubin's (1981) Dirichlet weights."""

    name: str = dataclasses.field(default="Bayesian", kw_only=True, metadata={"static": True})
    is_whole = False

    def manner(self) -> str:
        return "each giving {} Dirichlet weights"

    def tally(self, token: Array) -> Array:
        if self.units.copies is not None:
            return self.units.restratified(jax.random.gamma(jax.random.key(token), self.units.copies))
        return self.units.restratified(-log(seeds.uniforms(token, self.units.count)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Poisson(Scheme):
    name: str = dataclasses.field(default="Poisson", kw_only=True, metadata={"static": True})

    def manner(self) -> str:
        return "each giving {} Poisson counts"

    def tally(self, token: Array) -> Array:
        if (copies := self.units.copies) is None:
            uniforms = seeds.uniforms(token, self.units.count)
            counts = sum((uniforms > edge).astype(jnp.int32) for edge in _POISSON_CDF)
        else:  # jax.random.poisson works in single precision
            counts = jax.random.binomial(jax.random.key(token), 1e5 * copies, 1e-5)
        return counts if self.units.strata is None else self.units.restratified(counts)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Wild(Scheme):
    """Multipliers of the scores: Rademacher's signs, or with under 12 units Webb's (2023) six points."""

    name: str = dataclasses.field(default="Wild", kw_only=True, metadata={"static": True})
    is_whole = False

    @property
    def _has_few(self) -> bool:
        return self.units.count < 12

    def manner(self) -> str:
        kind = "normal" if self.units.copies is not None else "Webb's" if self._has_few else "Rademacher"
        return f"each multiplying the scores of {{}} by {kind} draws"

    def multipliers(self, token: Array) -> Array:
        n = self.units.count
        if self.units.copies is not None:  # the sum of that many signs
            return jax.random.normal(jax.random.key(token), (n,)) * self.units.copies**0.5
        return (
            jnp.asarray(_WEBB)[seeds.indices(token, n, 6)]
            if self._has_few
            else 1 - 2.0 * (seeds.bits(token, n) >> 63).astype(int)
        )

    def tally(self, token: Array) -> Array:
        return self.units.own + self.multipliers(token)

    def meat(self, scores: Array, token: Array = None) -> Array:
        if token is None or self.units.copies is not None:
            return super().meat(scores)
        sums = self.units.centred(
            self.independent(scores)[0] * self.multipliers(token)[:, None], self.units.own
        )
        return sums.T @ sums


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Folds(Scheme):
    """Replicate i leaves out fold i."""

    folds: Array
    """Each unit's."""
    count: int = dataclasses.field(metadata={"static": True})

    name: str = dataclasses.field(default="Folds", kw_only=True, metadata={"static": True})

    @classmethod
    def of(cls, units: Units, key: Array, count: int, *, in_order: bool = False) -> Self:
        """Folds are dealt at random within strata, or with `in_order` are consecutive units."""
        units.require_single("Leaving out a part of the data")
        if min(count, units.count) * units.rows > 2**36:
            raise ValueError(
                f"{min(count, units.count):,} refits of {units.rows:,} rows each are over the limit of "
                "2^36. Leave out groups of units: pass a number of folds, or of the jackknife's replicates."
            )
        places = np.arange(units.count)
        if in_order or count >= units.count:
            count = min(count, units.count)
            return cls(units, key, places * count // units.count, count)
        return cls(units, key, np.argsort(units.shuffled(key)) % count, count)

    @property
    def accuracy(self) -> float:
        """A bias is the replicates' mean shift, times their number."""
        return max(1e-4 / self.count, 1e-9)

    def token(self, number: Array) -> Array:
        return number

    def tally(self, token: Array) -> Array:
        return (self.folds != token).astype(jnp.int32)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Jackknife(Folds):
    name: str = dataclasses.field(default="Jackknife", kw_only=True, metadata={"static": True})

    def manner(self) -> str:
        return f"each leaving out one {'' if self.count == self.units.count else 'random group '}of the {{}}"

    def tally(self, token: Array) -> Array:
        tally = super().tally(token)
        if self.units.strata is None:
            return tally
        return (
            self.units.restratified(tally)
            if self.count == self.units.count
            else self.units.in_part(tally, self.count)
        )

    @property
    def df(self) -> int:
        strata = self.units.strata
        return self.count - (strata.size if strata is not None and self.count == self.units.count else 1)

    def spread(self, replicates: Array, estimate: Array) -> tuple[Array, Array]:
        """The bias, and D with D' D the covariance. Single units are compared within their strata."""
        units = self.units if self.count == self.units.count else Units("", self.count)
        sizes = units.stratum_sums(units.own) + 0 * units.own
        shares = 1 - 1 / sizes
        deviations = units.centred(replicates, units.own) * shares[:, None] ** 0.5
        bias = shares @ (replicates - estimate)
        return namespace(bias).where(abs(bias) < np.inf, bias, np.nan), deviations


@Kernel
def draw_weights(scheme: Scheme, numbers: Array) -> Array:
    """One row of weights for each of the replicates."""
    tokens = jax.vmap(scheme.token)(numbers)
    return lax.map(scheme.weights, tokens) if on_cpu() else jax.vmap(scheme.weights)(tokens)


@jax.jit
def _weights_of(scheme: Scheme, number: Array) -> Array:
    return scheme.weights(scheme.token(number))
