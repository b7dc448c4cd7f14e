"""A function of the rows' weights, linearised by its derivative in them: the infinitesimal jackknife."""

import dataclasses
from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np

from jaxest._arrays import Array, norm, to_host
from jaxest._inference.evidence import Evidence
from jaxest._inputs.sampling import Sampling
from jaxest._resampling.refits import Refits, mapped_refits
from jaxest._solving.verdict import CONVERGED, NONFINITE
from jaxest._sources.origin import Origin, Run
from jaxest._tracing.capture import Captured
from jaxest._tracing.jaxprs import evaluate

_AGREEMENT = 2e-3
"""How far a finite change may be from the derivative's account of it, as a share of a typical change."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Statistic:
    fn: Captured
    """From the weights to the values, followed by the status of the fits inside."""
    status: Array
    scores: Array
    factor: Array
    offers: Collection[str] = dataclasses.field(default=(), metadata={"static": True})
    on_bound = False

    def evidence(self, sampling: Sampling) -> Evidence:
        evidence = Evidence(lambda: self.scores, self.scores.shape[1], len(self.factor))
        evidence.pilot = lambda: self.scores @ self.factor.T  # type: ignore[method-assign]
        return evidence

    def replicates(self, origin: Origin, run: Run) -> Refits:
        return mapped_refits(_values, self.fn, None, *run)


def _values(fn: Captured, weights: Array, _: None = None) -> Refits:
    # Calling `fn` itself could differentiate in forward mode, once for each row.
    (packed,) = evaluate(fn.program.closed, [*fn.closure, weights])
    flat, status = packed[:-1], packed[-1].astype(int)
    flat = jnp.where(status == CONVERGED, flat, jnp.nan)
    return Refits(flat, jnp.where((status == CONVERGED) & ~jnp.isfinite(flat).all(), NONFINITE, status))


@jax.jit
def _derivatives(fn: Captured, weights: Array) -> tuple[Array, Refits]:
    return jax.jacrev(lambda w: ((found := _values(fn, w)).flat, found), has_aux=True)(weights)


def derivatives(fn: Captured, weights: Array) -> tuple[Array, Refits]:
    """The k by n derivatives in the weights, and the values."""
    return to_host(_derivatives(fn, weights))


def contradicted(fn: Captured, weights: Array, flat: Array, slopes: Array) -> Array:
    """Which values move, under a finite change of the weights, otherwise than their derivatives say.

    Halving the change shrinks the gap that curvature leaves, but not that of a jump or a hidden dependence.
    """
    direction = weights * np.random.default_rng(0).uniform(-1, 1, len(weights))
    typical = norm(slopes * weights, axis=1) / 2

    def visit(t: float) -> tuple[float, Array, Array]:
        slopes, found = derivatives(fn, weights + t * direction)
        return t, found.flat, np.where(weights > 0, slopes, 0.0) @ direction

    def gap(low: tuple, high: tuple) -> Array:
        width = high[0] - low[0]
        missed = abs(high[1] - low[1] - width * (low[2] + high[2]) / 2) - 1e-12 * abs(flat)
        return np.where(missed <= 0, 0.0, missed / (width * typical))

    low, high = (0.0, flat, slopes @ direction), visit(0.5)
    while np.isnan(high[1] + high[2]).any() and high[0] > 1e-3:  # a fit inside may not survive so much
        high = visit(high[0] / 4)
    for _ in range(8):
        if (gap(low, high) < _AGREEMENT).all():
            break
        middle = visit((low[0] + high[0]) / 2)
        low, high = max((low, middle), (middle, high), key=lambda ends: gap(*ends).max())
    return ~(gap(low, high) < _AGREEMENT)
