"""Runs the bootstrap of a fit: chooses the units, refits, and maps the replicates."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxest._arrays import Array, norm, to_host
from jaxest._inference.covariances import Cluster, Observed, row_meat
from jaxest._inputs.sampling import Sampling
from jaxest._inputs.wording import check_choice, check_count, listing
from jaxest._resampling.fast_refits import FastRefits
from jaxest._resampling.refits import Refits, fast_refits, full_refits
from jaxest._resampling.schemes import Pairs
from jaxest._results.origin import Origin
from jaxest._solving.verdict import CONVERGED, STATUSES

_ACCURACY = 1e-4
_MOST_VALUES = 2**29


def resample(
    origin: Origin, replicates: int, scheme: str, cluster: Any, seed: Any, progress: bool
) -> tuple[Refits, Pairs, Sampling]:
    from tqdm.auto import tqdm

    check_count("replicates", replicates, least=2)
    check_choice("scheme", scheme, ["pairs"])
    origin = dataclasses.replace(origin, solution=to_host(origin.solution), sampling=to_host(origin.sampling))
    solution = origin.solution
    if solution.status != CONVERGED:
        raise ValueError(
            f"This fit failed ({STATUSES[solution.status]}), so it has no bootstrap. Mend the fit first."
        )
    if replicates * len(solution.flat) > _MOST_VALUES:
        raise ValueError(
            f"{replicates:,} replicates of {len(solution.flat):,} parameters would take over 4 GiB. "
            f"Ask for at most {_MOST_VALUES // len(solution.flat):,}."
        )
    sampling = _units(origin, cluster)
    pairs = Pairs.of(sampling, seed)

    with tqdm(total=replicates, desc="Bootstrap", delay=2, leave=False, disable=not progress) as bar:
        flat, done = _regular_refits(origin, pairs, replicates, bar.update)
        status = np.full(replicates, CONVERGED)
        if (rest := np.flatnonzero(~done)).size:
            limits = origin.limits._replace(
                tol=np.float64(_ACCURACY / 100), max_steps=np.maximum(origin.limits.max_steps, 1000)
            )
            flat[rest], status[rest] = full_refits(
                origin.problem, solution.near, limits, pairs, rest, bar.update
            )
    return Refits(flat, status), pairs, sampling


def _units(origin: Origin, cluster: Any) -> Sampling:
    sampling = origin.sampling
    if cluster is not None:
        sampling = sampling.clustered_by(
            origin.inputs.table, cluster.columns if isinstance(cluster, Cluster) else [cluster]
        )
    if len(sampling.clusters) > 1:
        raise ValueError(
            f"The fit is clustered by {listing([c.name for c in sampling.clusters])}, but the pairs bootstrap "
            "resamples one grouping. Choose it with cluster=."
        )
    if sampling.clusters and sampling.clusters[0].count(sampling.weights) < 2:
        raise ValueError(
            "There is only one cluster, so every replicate would be the same. Cluster by a finer column."
        )
    return sampling


def _regular_refits(
    origin: Origin, pairs: Pairs, count: int, advance: Callable[[int], object]
) -> tuple[Array, Array]:
    """The replicates that a few plain Newton steps settle, and which those are."""
    problem, solution, parameters = origin.problem, origin.solution, origin.inputs.parameters
    factor = solution.jacobian @ solution.root
    # Accuracy is judged by the smallest error that anyone would quote: model-based, sandwich or clustered.
    scores = None if isinstance(origin.covariance, Observed) else origin.scores()
    meats = [np.eye(factor.shape[1])] if problem.is_likelihood else []
    if scores is not None:
        meats += [
            row_meat(scores, origin.sampling),
            origin.covariance.meat(lambda: scores, origin.sampling, factor.shape[1]),
        ]
    ratios = np.array([((factor @ meat) * factor).sum(1) / norm(factor, axis=1) ** 2 for meat in meats])
    unit = 1.0 if problem.is_likelihood else np.nanmean(ratios[0])
    if solution.at_bound.any() or solution.at_kink.any() or parameters is None or not unit > 0:
        return np.zeros((count, len(solution.flat))), np.zeros(count, bool)
    tolerance = _ACCURACY * np.clip(np.nanmin(ratios) / unit, 1e-6, 1) ** 0.5
    refit = FastRefits(problem, solution.flat, factor, unit, tolerance)
    flat, done = fast_refits(refit, pairs, count, len(problem.weights), advance)
    return flat, done & parameters.contains(flat)
