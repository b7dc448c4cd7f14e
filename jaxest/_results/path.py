"""A penalised fit at many strengths, and the choice among them."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import jax
import numpy as np

from jaxest._arrays import Array, to_host
from jaxest._inputs.wording import check_choice, check_count
from jaxest._report import plots
from jaxest._report.report import Report
from jaxest._resampling.runs import Replicator, run
from jaxest._resampling.seeds import read_seed
from jaxest._results.cross_validation import read_folds
from jaxest._results.result import Result
from jaxest._solving.lasso import Local, descend
from jaxest._solving.paths import Points, follow
from jaxest._solving.problem import Problem
from jaxest._solving.working_set import WorkingSet, pulls
from jaxest._sources.optimum import Criteria
from jaxest._sources.penalized import Penalized
from jaxest._tracing.scope import float64

if TYPE_CHECKING:
    import pandas as pd

    from jaxest._results.penalized_fit import PenalizedFit

_CRITERIA = {"cv": "held-out loss", "cv1se": "held-out loss", "aic": "AIC", "bic": "BIC"}
_MOST_LABELLED = 20


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Path(Result):
    """The estimates of a penalised fit as its strength falls. It comes from `.path()`."""

    _fit: "PenalizedFit"
    _multiples: Array
    _points: Points
    _held_out: tuple[Array, Array] | None = None
    """The loss and its standard error."""

    @classmethod
    def of(cls, fit: "PenalizedFit", strengths: int | Sequence[float]) -> "Path":
        source = cast(Penalized, fit._optimum(".path()")[1])
        if not fit.strength > 0:
            raise ValueError("All the strengths are zero, so they have no proportions to keep. Give some.")
        problem, x = source.problem.resident_if_possible(), source.solution.x
        if np.ndim(strengths):
            multiples = -np.sort(-np.asarray(strengths, float).ravel()) / fit.strength
            if not multiples.size or not ((multiples >= 0) & (multiples < np.inf)).all():
                raise ValueError(f"strengths= must be finite and not negative, not {strengths!r}.")
        else:
            check_count("strengths", strengths, least=2, most=10_000)
            x, multiples = _default_multiples(source, problem, cast(int, strengths))
        return cls(fit, multiples, follow(problem, x, multiples))

    @property
    def names(self) -> list[str]:
        return self._fit.names

    @property
    def strengths(self) -> Array:
        return self._multiples * self._fit.strength

    @property
    def estimates(self) -> Array:
        """Strengths by k, in the order of `names`. A row is NaN where there is no optimum."""
        return self._points.flat.copy()

    def summary(self) -> "pd.DataFrame":
        """By strength: `nonzero`, `edf`, `loglik`, `aic` and `bic`; cross-validated, also `cv`, `cv_se`."""
        import pandas as pd

        (_, flat, loglik, edf), sampling = self._points, self._fit._origin.sampling
        columns = {"nonzero": (abs(flat) > 0).sum(1), "edf": edf, "loglik": loglik}
        if sampling.weighting != "prob":
            columns |= Criteria.of(loglik, edf, sampling)._asdict()
        columns |= zip(("cv", "cv_se"), self._held_out or ())
        return pd.DataFrame(columns, pd.Index(self.strengths, name="strength"))

    @float64
    def cross_validate(
        self, folds: int | str = 10, *, cluster: Any = None, seed: Any = 0, progress: bool = True
    ) -> "Path":
        """With the mean held-out log loss at each strength, and its standard error over the folds.

        The options are those of `Fit.cross_validate`, and give the same folds.
        """
        (origin, source), key = self._fit._optimum(".cross_validate()"), read_seed(seed)
        scheme, problem = read_folds(origin, folds, cluster, key)[1], source.problem.resident_if_possible()
        start = np.where(np.isnan(self._points.x[0]), source.solution.x, self._points.x[0])

        def of_fold(i: int) -> Array:
            training = problem.reweighted(scheme.weights_of(i))
            totals = to_host(_held_out(problem, training.weights, follow(training, start, self._multiples).x))
            return np.append(problem.total_weight - training.total_weight, totals)

        replicator = Replicator(lambda numbers: np.stack([of_fold(i) for i in numbers]), 1)
        found = run(
            replicator, range(scheme.count), "Cross-validation" * progress, [*key, *self._multiples[:32]]
        )
        shares, losses = found[:, 0] / found[:, 0].sum(), found[:, 1:] / found[:, :1]
        error = (shares @ (losses - shares @ losses) ** 2 / (len(shares) - 1)) ** 0.5
        return dataclasses.replace(self, _held_out=(shares @ losses, error))

    @float64
    def best(self, by: str = "cv") -> "PenalizedFit":
        """The fit with the least "cv", "aic" or "bic"; or "cv1se", the strongest within an error of "cv".

        Unless `.cross_validate()` came first, that runs with its defaults.
        """
        i, fit = self._for(by)._choice(by), self._fit
        origin, source = fit._optimum(".best()")
        again = {
            "multiple": self._multiples[i] * cast(Penalized, source).multiple,
            "warm": self._points.flat[i],
        }
        return fit._of(origin.recipe(".best()").remake(origin, None, **again))

    def plot(self, by: str | None = None, *, ax: Any = None) -> Any:
        """Draws the penalised parameters against the strength, or else a criterion that `.best` takes."""
        if by is None:
            penalty = cast(Penalized, self._fit._source).penalty
            shown = (penalty.l2 > 0) | (False if penalty.l1 is None else penalty.l1[penalty.places] > 0)
            labels = [name for name, own in zip(self.names, shown) if own and shown.sum() <= _MOST_LABELLED]
            ax = plots.lines(
                ax, self.strengths, self._points.flat[:, shown], "strength", "estimate", labels=labels
            )
        else:
            path = self._for(by)
            table, marks = path.summary(), ["cv", "cv1se"] if "cv" in by else [by]
            chosen = {name: self.strengths[path._choice(name)] for name in marks}
            ax = plots.lines(
                ax, self.strengths, table[marks[0]].to_numpy(), "strength", _CRITERIA[by], marks=chosen
            )
            if "cv" in by:
                ax.fill_between(
                    self.strengths, table.cv - table.cv_se, table.cv + table.cv_se, alpha=0.25, linewidth=0
                )
        ax.set_xscale("log")
        return ax

    def _for(self, by: str) -> "Path":
        check_choice("by", by, _CRITERIA)
        if "cv" not in by:
            self._fit._criteria(by)
        return self.cross_validate() if "cv" in by and self._held_out is None else self

    def _choice(self, by: str) -> int:
        values = (table := self.summary())[by.removesuffix("1se")].to_numpy()
        if not np.isfinite(values).any():
            raise ValueError(
                f"No strength has a finite {_CRITERIA[by]}. Merge rare levels, or use more folds."
            )
        least = np.nanargmin(values)
        return int((values <= values[least] + (table.cv_se.iloc[least] if by == "cv1se" else 0)).argmax())

    def _marker(self) -> Any:
        return self._multiples[0]

    def _report(self) -> Report:
        table = self.summary()
        chosen = {
            by: self._choice(by)
            for by in _CRITERIA
            if np.isfinite(table.get(by.removesuffix("1se"), np.nan)).any()
        }
        rows = (
            {"first": 0} | dict(sorted(chosen.items(), key=lambda item: item[1])) | {"last": len(table) - 1}
        )
        shown = table.reset_index().iloc[list(rows.values())]
        facts, notes = [("Strengths", f"{len(table):,}; .summary() has them all")], []
        if failed := table.loglik.isna().sum():
            notes.append(f"At {failed:,} of the strengths no optimum was found.")
        if {0, len(table) - 1} & set(chosen.values()):
            notes.append("A choice is at an end of the path, so it may lie beyond. Pass other strengths=.")
        columns = {name: [f"{value:.5g}" for value in values] for name, values in shown.items()}
        return Report("Penalised path", facts, list(rows), dict(columns), notes)


def _default_multiples(source: Penalized, problem: Problem, count: int) -> tuple[Array, Array]:
    """Also gives a start. The range is glmnet's for l1; for l2, it spans the information's."""
    penalty, total, x = source.penalty, problem.total_weight, source.solution.x
    bare, is_wide = dataclasses.replace(problem, extra=None), len(x) > (to_host(problem.weights) > 0).sum()
    if penalty.l1 is None:
        ridge = total * (source.solution.jacobian**2).T @ penalty.l2
        ratios = (abs(Local.at(bare, x, WorkingSet()).hessian.diagonal()) / ridge)[ridge > 0]
        return x, np.geomspace(1e2 * ratios.max(), 1e-4 * ratios.min(), count)
    shrunk = penalty.l1 > 0
    barrier = np.where(shrunk, 1e100, 0.0)
    null = descend(bare, barrier, Local.first(bare, barrier, np.where(shrunk, 0.0, x)))[0]
    top = (pulls(problem, null.gradient)[shrunk] / penalty.l1[shrunk]).max() / total * (1 + 1e-6)
    if not top > 0:
        raise ValueError(
            "With the penalised parameters at zero, the likelihood has no slope in them. Pass strengths=."
        )
    return null.x, top * np.geomspace(1, 1e-2 if is_wide else 1e-4, count)


@jax.jit
def _held_out(problem: Problem, training: Array, points: Array) -> Array:
    """What a fold adds to the total at each point."""

    def at(x: Array) -> Array:
        def total(weights: Array) -> Array:
            return problem.total_and_terms(x, problem.columns, weights, problem.weights != 0)[0]

        if problem.takes_weights:
            return total(problem.weights) - total(training)
        return total(problem.weights - training)

    return jax.lax.map(at, points)
