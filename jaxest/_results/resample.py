"""Runs the bootstrap of a fit: chooses the units, refits, and maps the replicates."""

import dataclasses
import functools
from typing import Any

import numpy as np

from jaxest._arrays import Array, to_host
from jaxest._inference.covariances import Cluster, Sandwich
from jaxest._inputs.sampling import Sampling
from jaxest._inputs.wording import check_choice, check_count, listing
from jaxest._resampling.fast_refits import FastRefits
from jaxest._resampling.refits import Progress, Refits, fast_refits, full_refits
from jaxest._resampling.schemes import Pairs
from jaxest._results.origin import Origin
from jaxest._solving.newton import MAX_STEPS, Limits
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
        return _refits(origin, pairs, replicates, bar.update), pairs, sampling


def _units(origin: Origin, cluster: Any) -> Sampling:
    sampling = origin.sampling
    if cluster is not None:
        sampling = sampling.clustered_by(
            origin.inputs.table, cluster.columns if isinstance(cluster, Cluster) else [cluster]
        )
    if len(sampling.clusters) > 1:
        raise ValueError(
            f"The fit is clustered by {listing([c.name for c in sampling.clusters])}, but the pairs "
            "bootstrap resamples one grouping. Choose it with cluster=."
        )
    if sampling.clusters and sampling.clusters[0].count(sampling.weights) < 2:
        raise ValueError(
            "There is only one cluster, so every replicate would be the same. Cluster by a finer column."
        )
    return sampling


def _refits(origin: Origin, pairs: Pairs, count: int, advance: Progress) -> Refits:
    """Plain Newton steps settle most replicates of a regular optimum. The full solver takes the rest."""
    problem, solution, parameters = origin.problem, origin.solution, origin.inputs.parameters
    factor = solution.jacobian @ solution.root
    unit, finest = _error_scales(origin, factor)
    flat, status = np.zeros((count, len(factor))), np.full(count, CONVERGED)
    start: Array = solution.near
    if parameters is not None:  # a hair from a bound, a library's derivatives can be all rounding
        start = np.where(solution.at_bound, parameters.coordinates(parameters.flat), start)
    rest: Array = np.arange(count)
    starts: Array = np.broadcast_to(start, (count, len(start)))
    if parameters is not None and unit > 0 and not (solution.at_bound | solution.at_kink).any():
        refit = FastRefits.of(problem, solution.flat, factor, unit, _ACCURACY / 2 * finest, pairs.dtype)
        flat, done = fast_refits(refit, pairs, count, advance)
        inside = parameters.contains(flat)
        advance(-int((done & ~inside).sum()))
        rest = np.flatnonzero(~(done & inside))
        starts = np.where(inside[rest, None], parameters.coordinates(flat[rest]), start)
    if rest.size:
        limits = Limits(np.float64(1e-2 * _ACCURACY * finest), np.maximum(origin.limits.max_steps, MAX_STEPS))
        flat[rest], status[rest] = full_refits(problem, limits, pairs, rest, starts, advance)
    return Refits(flat, status)


def _error_scales(origin: Origin, factor: Array) -> tuple[float, float]:
    """The solver's unit of variance, and the smallest reported standard error on that scale, up to 1."""
    covariances = (
        [origin.covariance] if origin.problem.is_likelihood else [origin.covariance, Sandwich("HC0")]
    )
    scores, k = functools.cache(origin.scores), factor.shape[1]
    meats = [covariance.meat(scores, origin.sampling, k) for covariance in covariances]
    ratios = np.array([((factor @ meat) * factor).sum(1) / (factor**2).sum(1) for meat in meats])
    unit = 1.0 if origin.problem.is_likelihood else np.nan_to_num(ratios[-1]).mean()
    return unit, np.clip(np.nan_to_num(ratios / unit, nan=1.0).min(), 1e-4, 1) ** 0.5
