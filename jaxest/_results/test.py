"""The outcome of a hypothesis test."""

from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxest._arrays import Array
from jaxest._report import report
from jaxest._report.report import Report
from jaxest._results.result import Result, plain, summary_frame

if TYPE_CHECKING:
    import pandas as pd


@jax.tree_util.register_pytree_node_class
class Test(Result):
    """A Wald statistic W with `df` restrictions.

    The p-value is the chi-square tail of W. If `denominator_df` is finite, as it is for clustered errors,
    it is the tail of W / df in F(df, denominator_df), so that one restriction agrees with its t test.
    """

    __test__ = False  # not a test case, whatever pytest makes of the name

    def __init__(self, statistic: Array, df: Array, p_value: Array, denominator_df: Array) -> None:
        self._values = (statistic, df, p_value, denominator_df)

    @property
    def statistic(self) -> Array:
        return plain(self._values[0])

    @property
    def df(self) -> Array:
        return plain(self._values[1])

    @property
    def p_value(self) -> Array:
        return plain(self._values[2])

    @property
    def denominator_df(self) -> Array:
        return plain(self._values[3])

    def summary(self) -> "pd.DataFrame":
        """One row in the shape of every result's table, with the statistic and the p-value filled."""
        self._require_single(".summary()")
        return summary_frame(["Wald"], {"statistic": [self.statistic], "p_value": [self.p_value]})

    def _marker(self) -> Any:
        return self._values[0]

    def _report(self) -> Report:
        if np.isinf(self.denominator_df):
            reference = f"chi-square({self.df})"
        else:
            reference = f"F({self.df}, {self.denominator_df:g}), for the statistic divided by {self.df}"
        columns = {
            "statistic": [report.statistic(self.statistic)],
            "df": [str(self.df)],
            "p-value": [report.p_value(self.p_value)],
        }
        return Report(
            "Wald test that the function is zero", [("Reference", reference)], ["Wald"], dict(columns)
        )

    def tree_flatten(self) -> tuple[tuple[Array, ...], None]:
        return self._values, None

    @classmethod
    def tree_unflatten(cls, _: None, values: tuple[Array, ...]) -> "Test":
        return cls(*values)
