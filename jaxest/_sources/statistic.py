"""A function of the rows' weights, linearised by its derivative in them: the infinitesimal jackknife."""

import dataclasses
import functools
from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxest._arrays import Array, namespace, norm, to_host
from jaxest._inference.evidence import Evidence
from jaxest._inference.smoothness import contradicted, contradicted_nearby
from jaxest._inputs.sampling import Sampling
from jaxest._resampling.refits import Refits, mapped
from jaxest._resampling.runs import Replicator
from jaxest._resampling.schemes import Scheme
from jaxest._solving.verdict import CONVERGED, NONFINITE
from jaxest._sources.origin import Linearised, Origin
from jaxest._tracing.capture import Captured
from jaxest._tracing.jaxprs import evaluate


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Statistic:
    fn: Captured
    """From the weights to the values, then how many fits inside are on a bound, and their status."""
    status: Array
    on_bound: Array
    scores: Array
    factor: Array
    offers: Collection[str] = dataclasses.field(default=(), metadata={"static": True})

    def evidence(self, sampling: Sampling) -> Evidence:
        return Evidence(lambda: self.scores, self.scores.shape[1], len(self.factor), self.factor.T)

    def replicator(self, origin: Origin, scheme: Scheme) -> Replicator:
        return mapped(Partial(_values, self.fn), scheme, 64)

    def lineariser(self, origin: Origin) -> Partial:
        return Partial(_linearised, self.fn)


def _evaluated(fn: Captured, weights: Array) -> tuple[Array, tuple[Refits, Array]]:
    # Calling `fn` itself could differentiate in forward mode, once for each row.
    (packed,) = evaluate(fn.program.closed, [*fn.closure, weights])
    flat, status = packed[:-2], packed[-1].astype(int)
    flat = jnp.where(status == CONVERGED, flat, jnp.nan)
    status = jnp.where((status == CONVERGED) & ~jnp.isfinite(flat).all(), NONFINITE, status)
    return flat, (Refits(flat, status), packed[-2] > 0)


def _values(fn: Captured, weights: Array) -> Refits:
    return _evaluated(fn, weights)[1][0]


_derivatives = jax.jit(jax.jacrev(_evaluated, argnums=1, has_aux=True))


def _linearised(fn: Captured, weights: Array, refit: Refits) -> Linearised:
    return derivatives(fn, weights)[0].T, jnp.eye(len(refit.flat))


def derivatives(fn: Captured, weights: Array) -> tuple[Array, Refits, Array]:
    """The k by n derivatives in the weights, the values, and whether a fit inside is on a bound."""
    slopes, (found, on_bound) = to_host(_derivatives(fn, weights))
    return namespace(slopes).where(weights > 0, slopes, 0.0), found, on_bound


def is_rough(fn: Captured, sampling: Sampling, flat: Array, slopes: Array) -> Array:
    """Which values move, under finite changes of the weights, otherwise than their derivatives say."""
    weights, may_jump = sampling.weights, fn.program.may_have_kinks
    size = weights / np.maximum(sampling.copies, 1) ** 0.5
    directions = size * np.random.default_rng(0).choice([-1.0, 1.0], (6 if may_jump else 1, len(weights)))

    def along(direction: Array, t: float) -> tuple[Array, Array]:
        slopes, found, _ = derivatives(fn, weights + t * direction)
        return found.flat, slopes @ direction

    paths, typical = (
        [functools.partial(along, direction) for direction in directions],
        norm(slopes * size, axis=1),
    )
    if may_jump:
        return contradicted(paths, directions @ slopes.T, typical)
    return contradicted_nearby(paths[0], flat, slopes @ directions[0], typical)
