"""What a study keeps of each replicate: four numbers for each value of each method."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxest._arrays import Array, PyTree, namespace
from jaxest._inference import wald
from jaxest._inputs.layout import Layout, Leaf
from jaxest._inputs.trees import Structure
from jaxest._resampling.refits import Refits
from jaxest._resampling.simulations import Outcome, status_of
from jaxest._results.bootstrap import Bootstrap
from jaxest._results.estimate import Estimate
from jaxest._results.exact import Exact
from jaxest._results.plain_statistics import read_values
from jaxest._results.profile import Profile
from jaxest._results.result import Result
from jaxest._results.test import Test
from jaxest._solving.verdict import CONVERGED, NONFINITE


@dataclasses.dataclass(frozen=True)
class Method:
    name: Any
    """None if the study has only one."""
    kind: str
    """ "wald", "interval", "test" or "plain"."""
    leaves: tuple[Leaf, ...]
    ends: tuple[tuple[float, ...], ...] = ()
    """Of the ranges, for Wald intervals."""

    @property
    def labels(self) -> list[str]:
        return Layout(Structure(), self.leaves).names


class Record(NamedTuple):
    """Replicates by values, with NaN for what a method does not give."""

    estimate: Array
    std_error: Array
    conf_low: Array
    conf_high: Array
    p_value: Array
    status: Array


def recorded(result: Any, level: float, truth: Any) -> Outcome:
    """A dict holds methods, unless it has only numbers and `truth` is a dict with one of its keys."""
    is_several = isinstance(result, Mapping) and (
        any(isinstance(own, Result) for own in result.values())
        or not (isinstance(truth, Mapping) and result.keys() & truth.keys())
    )
    if is_several and not result:
        raise ValueError(
            "estimate returns an empty dict. Return a result, or a dict with one for each method."
        )
    methods, blocks, statuses = zip(
        *(_one(name, own, level) for name, own in (result.items() if is_several else [(None, result)]))
    )
    xp = namespace(blocks, statuses)
    return Outcome(xp.concatenate([row for block in blocks for row in block]), xp.stack(statuses), methods)


def _one(name: Any, result: PyTree, level: float) -> tuple[Method, list[Array], Array]:
    if isinstance(result, Test):
        p = namespace(result.p_value, result.statistic).asarray(
            [result.statistic, np.nan, result.p_value, np.nan], float
        )
        return Method(name, "test", (Leaf("statistic", ()),)), list(p[:, None]), status_of(p[2])
    if isinstance(result, Bootstrap | Profile | Exact):
        state = result._estimate._state if isinstance(result, Bootstrap) else result._state
        se = result._moments[1] if isinstance(result, Bootstrap) else state.linear.se
        status = state.code if state.origin is not None else status_of(state.linear.flat)
        numbers = [state.replicate, se, *result.conf_int(level).T]
        return Method(name, "interval", state.layout.leaves), numbers, status
    layout, (flat, status, _) = read_values(result)
    blank = np.full(layout.size, np.nan)
    if not isinstance(result, Estimate):
        return Method(name, "plain", layout.leaves), [flat, blank, blank, blank], status
    state, linear, xp = result._state, result._linear, namespace(result._linear, status)
    if state.origin is None:
        status = status_of(flat + linear.se)
    status = xp.where((status == CONVERGED) & ~xp.asarray(result.ok), NONFINITE, status)
    ends = tuple(tuple(np.asarray(end).tolist()) for end in (state.ranges.low, state.ranges.high))
    df = linear.entry_df + np.zeros(layout.size)
    return Method(name, "wald", layout.leaves, ends), [flat, linear.se, df, blank], status


def unpacked(found: Refits, methods: tuple[Method, ...], level: float) -> list[Record]:
    """Limits that were recorded, as a bootstrap's are, must be for this level."""
    records, ends = [], np.cumsum([4 * len(method.labels) for method in methods])
    for method, block, status in zip(methods, np.split(found.flat, ends[:-1], axis=1), found.status.T):
        flat, se, first, second = np.split(block, 4, axis=1)
        blank = np.full(flat.shape, np.nan)
        if method.kind == "wald":
            limits = wald.intervals(flat, se, first, wald.Ranges(*np.array(method.ends)), level)
            first, second = limits[..., 0], limits[..., 1]
        low, high, p_value = (blank, blank, first) if method.kind == "test" else (first, second, blank)
        records.append(Record(flat, se, low, high, p_value, status))
    return records
