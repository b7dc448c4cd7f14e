"""An estimate whose intervals and tests have a method of their own."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jaxest._arrays import Array, PyTree
from jaxest._inference import wald
from jaxest._inference.linearisation import Linearisation
from jaxest._inference.proportions import score_test, wilson
from jaxest._inputs.wording import check_level
from jaxest._modelling.functions import read_output
from jaxest._report.report import Report
from jaxest._results import descriptions
from jaxest._results.estimate import Estimate
from jaxest._results.state import State
from jaxest._tracing.scope import float64

if TYPE_CHECKING:
    import pandas as pd


class Method(NamedTuple):
    intervals: str
    limits: Callable[[float], Any]
    """From a level to the lower limits and the upper ones."""
    tests: str
    test: Callable[[Array], Any]
    """From the null values to the statistics and the two-sided p-values."""
    adjust: str | None = None
    """For the number of tests, unless the user asks for another."""


def by_wilson(shares: Array, trials: Array, df: float = np.inf, remark: str = "") -> Method:
    return Method(
        f"Wilson's{remark}",
        lambda level: wilson(shares, trials, level, df),
        "by the score",
        lambda null: score_test(shares, trials, null, df),
    )


def labelled(state: State, label: str) -> State:
    """Gives a name to a value that is one bare number."""
    if state.layout.structure.node is not None:
        return state
    leaves = (dataclasses.replace(state.layout.leaves[0], path=label),)
    return dataclasses.replace(state, layout=dataclasses.replace(state.layout, leaves=leaves))


def state_of(
    values: PyTree, cov: Any, title: str, errors: str, null: float, df: float = np.inf, label: str = ""
) -> State:
    """An error that is 0 or unknown is left out. No function of a value whose error is unknown gets one."""
    layout, arrays = read_output(values, smooth=False)
    flat, cov = np.concatenate([np.ravel(array) for array in arrays]), np.atleast_2d(cov)
    linear = Linearisation.of_covariance(flat, np.nan_to_num(cov))
    linear = dataclasses.replace(
        linear, barred=~(cov.diagonal() > 0), df=np.float64(df), bars_constants=not np.isnan(cov).any()
    )
    ranges = wald.Ranges.same(len(flat))
    return labelled(State(layout, linear, ranges, null=np.float64(null), title=title, errors=errors), label)


@jax.tree_util.register_pytree_node_class
class Exact(Estimate):
    """An `Estimate` with its own intervals and tests. `.delta` and `.test` use its covariance, as usual."""

    def __init__(self, state: State, method: Method) -> None:
        self._state, self._method = state, method

    @float64
    def conf_int(self, level: float = 0.95) -> Array:
        """k by 2, by the method that the report names."""
        check_level(level)
        return np.stack([np.ravel(limit) for limit in self._method.limits(level)], -1)

    def summary(self, level: float = 0.95, *, null: Any = None, adjust: Any = ...) -> "pd.DataFrame":
        """As for an `Estimate`, but by default with the adjustment that the report names."""
        return super().summary(level, null=null, adjust=self._method.adjust if adjust is ... else adjust)

    def with_cov(self, kind: Any) -> Any:
        raise ValueError(
            "These intervals and tests go with their own errors. Pass cluster= to the call, if it takes one."
        )

    def _tests(self, null: Array) -> tuple[Array, Array]:
        statistic, p_value = (np.where(np.isnan(null), np.nan, found) for found in self._method.test(null))
        return statistic, p_value

    @float64
    def _report(self) -> Report:
        table, method, null = self._table(0.95, None), self._method, float(np.max(self._state.null))
        if method.adjust:
            table["p_value"] = wald.adjusted(table["p_value"], method.adjust)
        report = descriptions.estimate_report(self._state, table)
        facts = [*report.facts[:-1], ("Intervals", method.intervals)]
        columns = {
            "statistic" if name in ("t", "z") else name: cells for name, cells in report.columns.items()
        }
        if np.isnan(null):
            del columns["statistic"], columns["p-value"]
        else:
            facts.append(("Tests", f"of {null:g}, {method.tests}"))
        return dataclasses.replace(report, facts=facts, columns=columns, notes=[])

    def tree_flatten(self) -> tuple[tuple[State], Any]:
        return (self._state,), self._method

    @classmethod
    def tree_unflatten(cls, method: Any, children: tuple[State]) -> Any:
        return cls(*children, method)
