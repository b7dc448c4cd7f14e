"""Runs the bootstrap of a fit: chooses the units, refits, and maps the replicates."""

from typing import Any

import numpy as np

from jaxest._inference.covariances import Cluster
from jaxest._inputs.sampling import Sampling
from jaxest._inputs.wording import check_choice, check_count, listing
from jaxest._resampling.refits import Refits
from jaxest._resampling.schemes import Blocks, Pairs
from jaxest._results.state import State
from jaxest._solving.verdict import CONVERGED, STATUSES
from jaxest._sources.joint import through
from jaxest._sources.origin import Origin, Run

_MOST_VALUES = 2**29


def resample(
    state: State, replicates: int, scheme: Any, cluster: Any, seed: Any, progress: bool
) -> tuple[Refits, Pairs, Sampling]:
    from tqdm.auto import tqdm

    assert state.origin is not None
    check_count("replicates", replicates, least=2)
    if state.code != CONVERGED:
        raise ValueError(
            f"This fit failed ({STATUSES[state.code]}), so it has no bootstrap. Mend the fit first."
        )
    if replicates * (size := max(state.linear.factor.shape)) > _MOST_VALUES:
        raise ValueError(
            f"{replicates:,} replicates of {size:,} values would take over 4 GiB. "
            f"Ask for at most {_MOST_VALUES // size:,}."
        )
    sampling, bandwidth = _units(state.origin, cluster), state.linear.meat.bandwidth
    if scheme is None:
        scheme = "pairs" if bandwidth is None or cluster is not None else Blocks(int(np.ceil(bandwidth)))
    pairs = Pairs.of(sampling, seed, _block_length(scheme, sampling))

    shape = "{l_bar}{bar}| [{elapsed}<{remaining}]"
    with tqdm(
        total=replicates, desc="Bootstrap", delay=2, leave=False, disable=not progress, bar_format=shape
    ) as bar:
        refits = state.origin.replicates(Run(pairs, replicates, bar.update))
    return refits._replace(flat=through(state.maps, refits.flat)), pairs, sampling


def _block_length(scheme: Any, sampling: Sampling) -> int:
    if not isinstance(scheme, Blocks):
        check_choice("scheme", scheme, ["pairs"])
        return 1
    if sampling.clusters or sampling.strata is not None or sampling.repeats_rows:
        raise ValueError(
            'jx.Blocks needs one series, with no clusters, parts or freq_weights=. Use scheme="pairs".'
        )
    if 2 * scheme.length > sampling.nobs:
        raise ValueError(
            f"Blocks of {scheme.length} are over half of the {sampling.nobs:g} rows. Pass a shorter "
            "jx.Blocks."
        )
    return scheme.length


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
    sampling.require_variation()
    return sampling
