"""Sandwiches that allow for each unit's leverage, and the degrees of freedom of CR2.

Where the total information is the identity, a unit's own information is its leverage L, and its score is
multiplied by (1 - L) to a negative power.
"""

import dataclasses

import jax
import numpy as np

from jaxest._arrays import Array, is_traced, namespace, norm
from jaxest._inference.evidence import Evidence
from jaxest._inputs.sampling import Sampling

_MOST_NUMBERS = 2**27


def _roots(evidence: Evidence) -> tuple[Array, Array]:
    """R and inv(R), with R R' the total information."""
    total = evidence.total_information
    xp = namespace(total)
    values, vectors = xp.linalg.eigh(xp.where(xp.isfinite(total).all(), total, np.eye(len(total))))
    return vectors * values**0.5, (vectors / values**0.5).T


def _inflations(leverages: Array, power: float) -> tuple[Array, Array, Array]:
    """The leverages' eigenvalues and vectors, and the powers of 1 less those values."""
    xp = namespace(leverages)
    values, vectors = xp.linalg.eigh(xp.nan_to_num(leverages))
    return values, vectors, _powers(values, power)


def _powers(values: Array, power: float) -> Array:
    xp = namespace(values)
    if not is_traced(values) and power % 1 and (values > 1 + 1e-8).any():
        raise ValueError(
            "HC2 and CR2 cannot apply: without one of the units, the observed information is not positive "
            "definite. Give the response's distribution, so that the expected one is used, or use HC3 or CR3."
        )
    # A direction that one unit alone determines has a score of zero, which stays so.
    alone = abs(1 - values) <= 1e-8
    return xp.where(alone, 0.0, xp.where(alone, 1.0, 1 - values) ** -power)


def _exactly_inflated(leverages: Array, scores: Array, power: float) -> Array:
    xp, (_, vectors, factors) = namespace(leverages, scores), _inflations(leverages, power)
    return xp.einsum("gij,gj->gi", vectors, xp.einsum("gij,gi->gj", vectors, scores) * factors)


def _inflated(leverages: Array, scores: Array, power: float) -> Array:
    if is_traced(leverages, scores):
        return _exactly_inflated(leverages, scores, power)
    # Leverages sum to the number of parameters, so the binomial series serves all but a few.
    total = term = scores
    for j in range(6):
        term = np.einsum("gij,gj->gi", leverages, term) * ((power + j) / (j + 1))
        total = total + term
    large = np.einsum("gij,gij->g", leverages, leverages) > 1e-4
    total[large] = _exactly_inflated(leverages[large], scores[large], power)
    return total


def inflated_rows(evidence: Evidence, sampling: Sampling, power: float) -> Array:
    """Each row's score. With frequency weights the unit is one observation."""
    (root, inverse), scores = _roots(evidence), sampling.centred(evidence.scores)
    shares = sampling.weights if sampling.weighting == "prob" else np.ones(len(scores))
    if evidence.is_rank_one and sampling.strata is None:
        return scores * _powers(evidence.leverages(inverse.T) * shares, power)[:, None]
    parts = [
        _inflated(inverse @ matrices @ inverse.T * shares[rows, None, None], scores[rows] @ inverse.T, power)
        for rows, matrices in evidence.blocks(len(scores))
    ]
    return namespace(parts).concatenate(parts) @ root.T


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ClusterLeverages:
    """What CR2's degrees of freedom need, with the model's own covariance as the working one."""

    root: Array
    values: Array
    vectors: Array
    inflations: Array

    def hotelling_df(self, factors: Array) -> Array:
        """For each q by k factor, the degrees of freedom of the Wishart that matches its CR2 covariance.

        That is Satterthwaite's for q = 1, and the HTZ figure of Pustejovsky and Tipton (2018) otherwise.
        """
        xp, q = namespace(self, factors), factors.shape[1]
        contrasts = xp.einsum("nsi,gij->ngsj", factors @ self.root, self.vectors, optimize=True)
        kept = xp.einsum("ngsj,gj,ngtj->nst", contrasts, self.values * (self.inflations > 0), contrasts)
        sizes, axes = xp.linalg.eigh(xp.nan_to_num(kept))
        contrasts = (axes / sizes[:, None] ** 0.5).mT[:, None] @ contrasts * self.inflations[:, None]
        pulled = contrasts * self.values[:, None]
        own, shared = contrasts @ pulled.mT, pulled @ self.vectors.mT
        overlap = shared @ shared.mT
        cross = xp.einsum("ngsi,ngtj->nstij", shared, shared, optimize=True)
        traces = xp.einsum("ngss->ng", own), xp.einsum("ngss->ng", overlap)
        variance = (own * (own - 2 * overlap)).sum((1, 2, 3)) + (traces[0] * (traces[0] - 2 * traces[1])).sum(
            1
        )
        variance += xp.einsum("nstij,ntsij->n", cross, cross) + (cross**2).sum((1, 2, 3, 4))
        return q * (q + 1) / variance

    def satterthwaite_df(self, factor: Array) -> Array:
        """For each row of the factor."""
        if len(factor) > 4 * factor.shape[1] ** 2 and not is_traced(self, factor):
            return self._many_df(factor @ self.root)
        length = len(factor) if is_traced(self, factor) else max(1, 2**20 // self.values.size)
        rows = (factor / norm(factor, axis=1)[:, None])[:, None]
        parts = [self.hotelling_df(rows[first : first + length]) for first in range(0, len(factor), length)]
        return namespace(parts).concatenate(parts)

    def _many_df(self, contrasts: Array) -> Array:
        """The same as a quartic form in the contrast, so that no row costs a pass over the clusters."""
        (count, k), vectors = self.values.shape, self.vectors

        def with_values(values: Array) -> Array:
            return ((vectors * values[:, None]) @ vectors.mT).reshape(count, k * k)

        shared = with_values(self.values * self.inflations)
        own, overlap = (with_values(self.values**power * self.inflations**2) for power in (1, 2))
        crossed = (shared.T @ shared).reshape(k, k, k, k).swapaxes(1, 2).reshape(k * k, k * k)
        quartic, kept = (
            own.T @ (own - 2 * overlap) + crossed.T @ crossed,
            with_values(self.values * (self.inflations > 0)).sum(0),
        )
        parts = []
        for rows in np.array_split(contrasts, 1 + contrasts.size * k // 2**22):
            pairs = (rows[:, :, None] * rows[:, None]).reshape(len(rows), -1)
            parts.append((pairs @ kept) ** 2 / ((pairs @ quartic) * pairs).sum(1))
        return np.concatenate(parts)


def inflated_clusters(
    evidence: Evidence, sampling: Sampling, power: float
) -> tuple[Array, ClusterLeverages | None]:
    """Each cluster's summed score, and for CR2 the leverages."""
    (grouping,), weights, k = sampling.clusters, sampling.weights, evidence.size
    if grouping.size * k**2 > _MOST_NUMBERS:
        raise ValueError(
            f"CR2 and CR3 keep a {k} by {k} matrix for each of {grouping.size:,} clusters, which is over the "
            'limit of 2^27 numbers. Use kind="CR1", which differs little when the clusters are so many.'
        )
    (root, inverse), totals = _roots(evidence), np.zeros((grouping.size, k * k))
    for rows, matrices in evidence.blocks(len(weights)):
        totals = grouping.add_rows(totals, rows, matrices.reshape(len(rows), -1) * weights[rows, None])
    leverages = inverse @ totals.reshape(-1, k, k) @ inverse.T
    sums = _inflated(leverages, grouping.sums(evidence.scores * weights[:, None]) @ inverse.T, power) @ root.T
    return sums, ClusterLeverages(root, *_inflations(leverages, power)) if power < 1 else None
