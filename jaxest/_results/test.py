"""The outcome of a hypothesis test."""

from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxest._arrays import Array
from jaxest._inference.wald import Outcome
from jaxest._report import plots, report
from jaxest._report.report import Report
from jaxest._results.result import Result, plain, summary_frame

if TYPE_CHECKING:
    import pandas as pd


@jax.tree_util.register_pytree_node_class
class Test(Result):
    """A statistic with `df` degrees of freedom, and its p-value.

    The p-value is the statistic's chi-square tail. If `denominator_df` is finite, as it is for clustered
    errors and least squares, it is the tail of statistic / df in F(df, denominator_df), so that one
    restriction agrees with its t test. The report notes any departure from that.
    """

    __test__ = False  # not a test case, whatever pytest makes of the name

    def __init__(
        self,
        values: Outcome,
        name: str,
        hypothesis: str,
        notes: tuple[str, ...] = (),
        drawn: str = "",
        replicates: Array = None,
    ) -> None:
        """A bootstrap test has `replicates`, which `drawn` describes."""
        self._values, self._words, self._replicates = values, (name, hypothesis, notes, drawn), replicates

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

    @property
    def p_value_mcse(self) -> Array:
        """The Monte Carlo standard error of a bootstrap test's p-value. It is 0 for other tests."""
        count = np.inf if self._replicates is None else self._replicates.shape[-1]
        return (self.p_value * (1 - self.p_value) / count) ** 0.5

    def summary(self) -> "pd.DataFrame":
        """One row in the shape of every result's table, with the statistic and the p-value filled."""
        self._require_single(".summary()")
        return summary_frame(self._words[:1], {"statistic": [self.statistic], "p_value": [self.p_value]})

    def plot(self, *, ax: Any = None) -> Any:
        """Draws the statistic on its reference distribution, and returns Matplotlib's axes."""
        from scipy import stats

        self._require_single(".plot()")
        caption = f"{self._words[0]} statistic (p-value {report.p_value(self.p_value)})"
        if self._replicates is not None:
            return plots.histogram(ax, np.asarray(self._replicates), caption, mark=self.statistic)
        is_f = np.isfinite(self.denominator_df)
        law = stats.f(self.df, self.denominator_df, scale=self.df) if is_f else stats.chi2(self.df)
        x = np.linspace(0, 1.1 * max(law.isf(0.01), self.statistic), 400)[1:]
        return plots.curve(ax, x, law.pdf(x), caption, "density", mark=self.statistic)

    def _marker(self) -> Any:
        return self._values[0]

    def _report(self) -> Report:
        name, hypothesis, notes, drawn = self._words
        if drawn:
            reference = f"{drawn}; the p-value's Monte Carlo error is {self.p_value_mcse:.2g}"
        elif np.isinf(self.denominator_df):
            reference = f"chi-square({self.df})"
        else:
            divided = f", for the statistic divided by {self.df}" * (self.df != 1)
            reference = f"F({self.df}, {self.denominator_df:g}){divided}"
        columns = {
            "statistic": [report.statistic(self.statistic)],
            "df": [str(self.df)],
            "p-value": [report.p_value(self.p_value)],
        }
        return Report(
            f"{name} test that {hypothesis}", [("Reference", reference)], [name], dict(columns), notes
        )

    def tree_flatten(self) -> tuple[tuple, tuple]:
        return (self._values, self._replicates), self._words

    @classmethod
    def tree_unflatten(cls, words: tuple[str, str, tuple, str], children: tuple) -> "Test":
        return cls(children[0], *words, children[1])
