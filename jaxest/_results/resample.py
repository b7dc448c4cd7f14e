"""Reads the options of a bootstrap: the units, the scheme and the number of replicates."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxest._arrays import Array, is_traced
from jaxest._inference.covariances import Cluster
from jaxest._inference.wald import Ranges
from jaxest._inputs.sampling import Sampling
from jaxest._inputs.table import Table
from jaxest._inputs.wording import check_choice, check_count, listing, quoted
from jaxest._modelling.functions import Map
from jaxest._resampling.schemes import Bayesian, Blocks, Jackknife, Pairs, Poisson, Runs, Scheme, Wild
from jaxest._resampling.units import Units
from jaxest._results.plans import Perturbing, Plan, Reweighting
from jaxest._results.regeneration import Regenerating
from jaxest._results.state import State
from jaxest._solving.verdict import CONVERGED
from jaxest._sources.optimum import Optimum
from jaxest._tracing.replicate import enclosing

_REPLICATES = 2000
_BY_NAME: dict[str, Callable[[Units, Array], Scheme]] = {
    "pairs": Pairs,
    "bayesian": Bayesian,
    "poisson": Poisson,
    "wild": Wild,
}


def read_plan(
    state: State, replicates: int | None, scheme: Any, cluster: Any, strata: Any, key: Array
) -> tuple[Plan, tuple[Map, ...]]:
    """Also gives the maps from the plan's values to the state's."""
    origin = state.origin
    assert origin is not None
    scheme = "parametric" if scheme is None and origin.sampling.is_crossed else scheme
    if draws_data(scheme, cluster, strata):
        _require_as_made(state)
        if callable(scheme):
            return Regenerating.custom(origin, key, scheme), state.maps
        return Regenerating.parametric(origin, key), state.maps
    if scheme is None:
        bandwidth = state.linear.meat.bandwidth
        scheme = "pairs" if bandwidth is None or cluster is not None else Blocks(int(np.ceil(bandwidth)))
    units = read_units(origin.sampling, origin.inputs.table, cluster, strata)
    chosen, barred = read_scheme(scheme, units, key, replicates), state.linear.barred
    if (
        isinstance(chosen, Wild | Jackknife)
        and not is_traced(barred)
        and barred.any()
        and state.code == CONVERGED
    ):
        raise ValueError(
            f"scheme={scheme!r} needs a smooth estimate, but {quoted(state.layout.names, barred)} is on a "
            'bound or at a kink. Use scheme="pairs".'
        )
    if not isinstance(chosen, Wild):
        return Reweighting(origin, chosen), state.maps
    parameters = origin.inputs.parameters  # the entries of a simplex or a matrix must move together
    is_free = state.maps or parameters is None or parameters.is_box
    return Perturbing(
        origin, chosen, state.linear, state.ranges if is_free else Ranges.same(state.layout.size)
    ), ()


def _require_as_made(state: State) -> None:
    """A fit keeps its model as traced, but a statistic or an average is traced again on the new data."""
    origin, flat = state.origin, state.linear.flat
    if origin is None or isinstance(origin.source, Optimum) or is_traced(flat) or enclosing():
        return
    again = state.remade(
        origin.recipe("A scheme that draws data").tables, "A scheme that draws data"
    ).linear.flat
    if (abs(again - flat) > 1e-3 * state.linear.se + 1e-9 * abs(flat)).any():
        raise ValueError(
            "The function, or a value that it refers to, has changed since the estimate. Make that again."
        )


def draws_data(scheme: Any, cluster: Any, strata: Any) -> bool:
    if scheme is Blocks:
        raise TypeError("Give the blocks a length, as in scheme=jx.Blocks(10).")
    if not (callable(scheme) or (isinstance(scheme, str) and scheme == "parametric")):
        return False
    if cluster is not None or strata is not None:
        raise ValueError(
            "This scheme draws new data, so it has no units for cluster= or strata= to choose. Drop them."
        )
    return True


def read_count(replicates: int | None, scheme: Scheme | None) -> int:
    if replicates is not None:
        check_count("replicates", replicates, least=2)
    return scheme.count if isinstance(scheme, Jackknife) else replicates or _REPLICATES


def read_scheme(scheme: Any, units: Units, key: Array, replicates: int | None) -> Scheme:
    if not isinstance(scheme, Blocks):
        check_choice("scheme", scheme, [*_BY_NAME, "jackknife", "parametric"])
        if scheme != "jackknife":
            return _BY_NAME[scheme](units, key)
        return Jackknife.of(units, key, units.count if replicates is None else read_count(replicates, None))
    if units.share_bins:
        raise ValueError(
            'jx.Blocks needs one row for each time, so freq_weights= cannot apply. Use scheme="pairs".'
        )
    if 2 * scheme.length > (shortest := np.min(units.spans()[1])):
        raise ValueError(
            f"Blocks of {scheme.length} are over half of a series of {shortest} {units.noun}. Pass a "
            "shorter jx.Blocks."
        )
    return Runs(units, key, scheme.length)


def read_units(sampling: Sampling, table: Table | None, cluster: Any, strata: Any = None) -> Units:
    sampling = resampled(sampling, table, cluster)
    layers = None if strata is None else sampling.clustered_by(table, [strata], "strata=").clusters[0]
    if is_traced(layers):
        raise TypeError("Resampling needs concrete strata. Close over them.")
    return Units.of(sampling, layers)


def resampled(sampling: Sampling, table: Table | None, cluster: Any) -> Sampling:
    """With the clusters to resample, which by default are its own."""
    sampling.require_units("Resampling the rows")
    if cluster is not None:
        sampling = sampling.clustered_by(
            table, cluster.columns if isinstance(cluster, Cluster) else [cluster]
        )
    if len(sampling.clusters) > 1:
        raise ValueError(
            f"The fit is clustered by {listing([c.name for c in sampling.clusters])}, but resampling takes "
            "one grouping. Choose it with cluster=."
        )
    if is_traced(sampling.weights, sampling.clusters):
        raise TypeError("Resampling needs concrete weights and clusters. Close over them.")
    if sampling.clusters and sampling.clusters[0].count(sampling.weights) < 2:
        raise ValueError(
            "There is only one cluster, so every replicate would be the same. Cluster by a finer column."
        )
    if sampling.nobs < 2:
        raise ValueError(
            "There is only one observation, so every replicate would be the same. Resample more data."
        )
    sampling.require_variation()
    return sampling
