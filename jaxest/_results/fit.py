"""An estimate that knows its model and data, and the error raised when there is none."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import numpy as np

from jaxest._arrays import Array, PyTree, is_traced, to_host
from jaxest._inputs.wording import check_choice
from jaxest._resampling.seeds import read_seed
from jaxest._results.averages import average
from jaxest._results.bootstrap_tests import bootstrap_test
from jaxest._results.cross_validation import cross_validate
from jaxest._results.estimate import Estimate
from jaxest._results.hypotheses import Tester
from jaxest._results.information_test import information_test
from jaxest._results.nesting import nested_test
from jaxest._results.prediction import Prediction, predict, rows_to_predict
from jaxest._results.profile import Profile
from jaxest._results.result import plain
from jaxest._results.simulation import simulate
from jaxest._results.test import Test
from jaxest._solving.verdict import CONVERGED, NONFINITE, STALLED, STATUSES
from jaxest._sources.moments import Moments
from jaxest._sources.optimum import Criteria, Optimum
from jaxest._sources.origin import Origin
from jaxest._tracing.replicate import listening
from jaxest._tracing.scope import float64


@jax.tree_util.register_pytree_node_class
class Fit(Estimate):
    """What an estimator returns. It keeps the model and the used columns as they were when fitted."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError(
            "A Fit comes from an estimator such as jx.mle. To wrap outside numbers, use jx.Estimate."
        )

    @property
    def nobs(self) -> Array:
        """The number of rows or groups used, or the sum of the frequency weights."""
        nobs = to_host(self._origin.sampling).rowwise.nobs
        return plain(nobs if is_traced(nobs) or np.any(nobs % 1) else nobs.astype(int))

    @property
    def loglik(self) -> Array:
        """The maximised log-likelihood. Sampling weights enter it scaled to a mean of one."""
        return plain(self._criteria("loglik").loglik)

    @property
    def aic(self) -> Array:
        """2 k - 2 loglik, for k free parameters."""
        return plain(self._criteria("aic").aic)

    @property
    def bic(self) -> Array:
        """k log(nobs) - 2 loglik, for k free parameters."""
        return plain(self._criteria("bic").bic)

    @property
    def on_bound(self) -> Array:
        """For each of `names`, whether the estimate is on a declared bound."""
        return to_host(self._source.on_bound).copy()

    @property
    def at_kink(self) -> Array:
        """For each of `names`, whether the estimate is at a kink, or at an edge of the support."""
        return to_host(self._source.at_kink).copy()

    @property
    def steps(self) -> Array:
        """How many Newton steps were tried."""
        return plain(self._source.solution.steps)

    @property
    @float64
    def j_test(self) -> Test:
        """Hansen's (1982) test that all the moments can be zero: n g' W g, with the W that was minimised."""
        source = self._source
        if not isinstance(source, Moments) or not source.surplus or source.plan.steps == 1:
            raise ValueError(
                ".j_test needs jx.gmm with more moments than parameters, and more than one step."
            )
        return Test(source.j_test, "J", "all the moments are zero")

    @float64
    def test(self, fn: "Callable[[PyTree], PyTree] | Fit", method: str | None = None) -> Test:
        """Tests `fn(params) = 0`, or the restrictions that lead to a smaller `Fit` of the same rows.

        `method` is "wald" (the default for a function), "lr" (the default for a fit) or "score". The last two
        find the optimum under the restrictions. Under a sandwich the score test uses it, and the likelihood
        ratio is divided by the mean design effect (Rao and Scott, 1981). With the null on one bound, the
        reference is an even mixture of chi-squares (Self and Liang, 1987).

        >>> import jaxest as jx
        >>> fit = jx.mle(lambda m, y: -((y - m) ** 2) / 2, 0.0, [1, 2, 3, 6])
        >>> print(f"{fit.test(lambda m: m - 2, 'lr').statistic:.6f}")
        4.000000
        """
        method = ("lr" if isinstance(fn, Fit) else "wald") if method is None else method
        check_choice("method", method, ["wald", "lr", "score"])
        if method == "wald" and not isinstance(fn, Fit):
            return super().test(fn)
        tester = Tester.of(*self._optimum(".test()"))
        if isinstance(fn, Fit):
            fn._require_unbatched(".test()")
            return nested_test(tester, self._state.on_host(), fn._state.on_host(), method)
        restrictions = self._mapped(fn, None, smooth=True)
        return tester.restricted(tester.null(restrictions.maps[0]), restrictions.linear, method)

    @float64
    def bootstrap_test(
        self,
        fn: "Callable[[PyTree], PyTree] | Fit",
        replicates: int = 1999,
        *,
        scheme: str | None = None,
        cluster: Any = None,
        seed: Any = 0,
        progress: bool = True,
    ) -> Test:
        """`.test`, with a p-value from replicates that are drawn under the null.

        `scheme="wild"` is for few clusters: it multiplies their scores at the restricted fit by random signs
        (Cameron, Gelbach and Miller, 2008). `"parametric"` is for nulls on bounds and small samples: it draws
        responses from the restricted fit, and takes the likelihood ratio of each. The default is the second
        if the response's distribution is known and the covariance trusts it.
        """
        tester = Tester.of(*self._optimum(".bootstrap_test()"))
        null = fn._state.on_host() if isinstance(fn, Fit) else self._mapped(fn, None, smooth=True).maps[0]
        return bootstrap_test(
            tester, self._state.on_host(), null, replicates, scheme, cluster, read_seed(seed), progress
        )

    @float64
    def cross_validate(
        self,
        folds: int | str = 10,
        loss: Callable[[PyTree, Any], PyTree] | None = None,
        *,
        cluster: Any = None,
        seed: Any = 0,
        progress: bool = True,
    ) -> Estimate:
        """The mean of `loss(params, row)`, each row at the parameters fitted without its fold.

        `folds` is a number, or "loo" to leave out one unit at a time. Clusters and groups stay together. The
        default loss is minus the log-likelihood, the squared residual, or the M-estimate's own. The error is
        that of a mean of the held-out losses, so `jx.combine` compares two models row by row.

        >>> import jaxest as jx
        >>> fit = jx.m_estimate(lambda m, y: (y - m) ** 2, 0.0, [1, 2, 3, 6])
        >>> print(f"{fit.cross_validate('loo').params:.4f}")
        6.2222
        """
        self._require_single(".cross_validate()")
        state, (origin, source) = self._state.on_host(), self._optimum(".cross_validate()")
        if state.code != CONVERGED:
            raise ValueError(
                f"This fit failed ({self.status}), so it cannot be cross-validated. Mend it first."
            )
        return Estimate._of(
            cross_validate(state, origin, source, folds, loss, cluster, read_seed(seed), progress)
        )

    @float64
    def information_test(self) -> Test:
        """White's (1982) test of the model: whether the scores' outer product equals the information.

        With the response's distribution and up to 20 parameters, it compares every entry. Otherwise, or
        under clusters, HAC or sampling weights, it tests whether tr(inv(H) sum_i s_i s_i') is k.
        """
        self._require_single(".information_test()")
        return information_test(*self._optimum(".information_test()"))

    @float64
    def profile(self, fn: Callable[[PyTree], PyTree] | None = None) -> Profile:
        """The profile of each parameter, or of each value of `fn(params)`."""
        if not listening():  # a study can run a replicate again in plain Python
            self._require_single(".profile()")
        state = self._state.on_host() if fn is None else self.delta(fn)._state
        return Profile(state, *self._optimum(".profile()"))

    @float64
    def refit(self, data: Any = None, fix: Mapping[str, Any] | None = None) -> Self:
        """Fits the model as it was, from this estimate, with the same declarations, options and covariance.

        `data` replaces the data, or is a list with one data set for each part. `fix` holds labels at values.
        """
        if not isinstance(fix, Mapping | None):
            raise TypeError('fix= takes a dict from labels to values, such as {"beta[age]": 0.0}.')
        origin = self._require_origin(".refit()")
        recipe = origin.recipe(".refit()")
        return self._of(recipe.remake(origin, None if data is None else recipe.read(data), fix or {}))

    @float64
    def simulate(self, seed: Any = 0) -> Any:
        """The fit's data, with the response drawn from the fitted model. A row that was left out gets NaN."""
        return simulate(*self._optimum(".simulate()"), seed)

    @float64
    def predict(
        self, fn: Callable[[PyTree, Any], PyTree], data: Any = None, scale: str | None = None
    ) -> Prediction:
        """The estimate of `fn(params, row)` in each row of the fit, or of `data`. `scale` is as for `.delta`.

        >>> import jaxest as jx
        >>> fit = jx.nls(lambda b, row: b * row["x"], 0.0, {"x": [1, 2, 3], "y": [2, 4, 7]}, response="y")
        >>> fit.predict(lambda b, row: b * row["x"], {"x": [0, 7]}).params.round(6)
        array([ 0. , 15.5])
        """
        origin = self._require_origin(".predict()")
        return predict(
            self._state, origin, fn, rows_to_predict(origin.inputs, data), scale, is_new=data is not None
        )

    @float64
    def average(
        self,
        fn: Callable[[PyTree, Any], PyTree],
        *,
        by: Any = None,
        at: Mapping[Any, Any] | None = None,
        rows: str = "sampled",
        scale: str | None = None,
    ) -> Estimate:
        """The weighted mean of `fn(params, row)` over the fit's rows.

        Args:
            fn: May return any pytree.
            by: A column's name, a list of names or an array. There is a mean for each level.
            at: Columns to set to a value in every row. A list of values gives a mean for each.
            rows: With "sampled" the error includes the rows' own variation. That needs a sandwich, so HC0
                replaces a model-based covariance. With "fixed" it is the delta method's.
            scale: As for `.delta`.
        """
        return Estimate._of(
            average(self._state, self._require_origin(".average()"), fn, None, by, at, rows, scale)
        )

    @float64
    def marginal_effects(
        self,
        fn: Callable[[PyTree, Any], PyTree],
        column: Any,
        *,
        by: Any = None,
        at: Mapping[Any, Any] | None = None,
        rows: str = "sampled",
    ) -> Estimate:
        """The mean slope of `fn(params, row)` in a raw column, through any matrix that `jx.design` built.

        A two-valued or categorical column gets each level's mean contrast with the first. `column` may be a
        list, which gives a dict. The options are those of `.average`.
        """
        if column is None:
            raise TypeError("Name the column whose effect is wanted, or give a list of them.")
        origin = self._require_origin(".marginal_effects()")
        return Estimate._of(average(self._state, origin, fn, column, by, at, rows, None))

    @property
    def _origin(self) -> Origin:
        assert self._state.origin is not None
        return self._state.origin

    @property
    def _source(self) -> Optimum:
        assert isinstance(self._origin.source, Optimum)
        return self._origin.source

    def _optimum(self, action: str) -> tuple[Origin, Optimum]:
        """A fit that diverged or is not identified still has the best value of its objective."""
        origin = self._require_origin(action)
        assert isinstance(origin.source, Optimum)
        if not is_traced(code := self._code) and code in (NONFINITE, STALLED):
            raise ValueError(
                f"This fit failed ({STATUSES[code]}), so {action} has no optimum to use. Mend it first."
            )
        return origin, origin.source

    def _criteria(self, figure: str) -> Criteria:
        sampling = self._origin.sampling
        if (criteria := self._source.criteria(sampling)) is None:
            raise ValueError(
                f".{figure} needs a log-likelihood, which a loss or moments do not give. Use jx.mle."
            )
        if figure != "loglik" and sampling.weighting == "prob":
            raise ValueError(
                f".{figure} is not defined under prob_weights=, which give a pseudo-likelihood. "
                "Compare models with .test()."
            )
        return criteria


class FitError(RuntimeError):
    """A fit with no valid answer.

    `cause` is "diverged", "unidentified", "nonfinite" or "stalled", and `parameters` are the labels
    concerned. `fit` is where the solver stopped; it has errors for whatever is still estimable.
    """

    def __init__(self, message: str, cause: str, parameters: list[str], fit: Fit | None) -> None:
        super().__init__(message)
        self.cause, self.parameters, self.fit = cause, parameters, fit

    def __reduce__(self) -> tuple:
        return FitError, (str(self), self.cause, self.parameters, self.fit)
