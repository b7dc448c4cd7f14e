"""Numbers with their uncertainty."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Self

import jax
import numpy as np

from jaxest._arrays import Array, PyTree, is_traced, namespace, to_host
from jaxest._inference import wald
from jaxest._inference.covariances import require_covariance
from jaxest._inference.linearisation import Linearisation
from jaxest._inference.wald import Ranges
from jaxest._inputs.parameters import read_parameters
from jaxest._inputs.wording import check_choice, check_level, quoted, suggestion
from jaxest._modelling.functions import capture_function
from jaxest._report import plots
from jaxest._report.report import Report
from jaxest._resampling.seeds import read_seed
from jaxest._results import descriptions
from jaxest._results.bootstrap import Bootstrap
from jaxest._results.hypotheses import wald_test
from jaxest._results.resample import read_count, read_plan
from jaxest._results.result import Result, plain, summary_frame
from jaxest._results.state import State
from jaxest._results.test import Test
from jaxest._solving.verdict import CONVERGED, STATUSES
from jaxest._sources.origin import Origin
from jaxest._tracing.scope import float64

if TYPE_CHECKING:
    import pandas as pd


@jax.tree_util.register_pytree_node_class
class Estimate(Result):
    """Values with a covariance. Wrap outside ones to get intervals, tests and the delta method.

    `params` is a pytree, which may hold declarations. `cov` follows the order in which it is written.

    >>> import jaxest as jx
    >>> estimate = jx.Estimate({"b": 2.0, "a": 1.0}, [[0.09, 0.0], [0.0, 0.16]])
    >>> print(f"{estimate.delta(lambda p: p['b'] - p['a']).se:.2f}")
    0.50
    """

    @float64
    def __init__(self, params: PyTree, cov: Any) -> None:
        given = read_parameters(params, as_start=False)
        linear = Linearisation.of_covariance(given.flat, _checked_covariance(cov, given.layout.names))
        self._state = State(given.layout, linear, Ranges(given.low, given.high), title="Estimate")

    @classmethod
    def _of(cls, state: State) -> Self:
        estimate = object.__new__(cls)
        estimate._state = state
        return estimate

    @property
    def params(self) -> PyTree:
        """The values, as a pytree shaped like `init`."""
        return to_host(self._state.layout).tree(self.flat)

    @property
    def se(self) -> PyTree:
        """The standard errors, shaped like `params`. A fixed entry's is 0."""
        return self._state.layout.spread(self._linear.se)

    @property
    def names(self) -> list[str]:
        return list(self._state.layout.names)

    @property
    def flat(self) -> Array:
        """The free values, in the order of `names`."""
        return self._linear.flat.copy()

    @property
    def cov(self) -> Array:
        return self._linear.cov

    @property
    def df(self) -> Array:
        """Of the reference t: G - 1 if clustered, n - k for least squares, else infinite.

        Under CR2 it is Satterthwaite's, with one for each of `names`.
        """
        return plain(self._linear.df)

    @property
    def ok(self) -> Array:
        """Whether the fit converged and its covariance exists."""
        meat = self._linear.meat.matrix
        return plain((self._code == CONVERGED) & namespace(meat).isfinite(meat).all((-2, -1)))

    @property
    def status(self) -> Any:
        """ "converged", or the cause of failure. Under a transformation, its position in `jx.STATUSES`."""
        return self._code if is_traced(self._code) else plain(np.array(STATUSES)[self._code])

    @property
    @float64
    def influence(self) -> Array:
        """For each row or group, the derivatives of the k values in its weight.

        Leaving one observation out changes the values by about minus that. Without weights, the outer
        products sum to the HC0 covariance. Sampling weights count as scaled to a mean of one.
        """
        origin, linear = self._require_origin(".influence"), self._linear
        origin.sampling.require_units(".influence")
        return namespace(linear).where(linear.barred, np.nan, origin.evidence().scores @ linear.factor.T)

    @float64
    def conf_int(self, level: float = 0.95) -> Array:
        """Wald intervals, k by 2. A bounded value's is made on its log or logit scale and mapped back."""
        check_level(level)
        linear = self._linear
        return wald.intervals(linear.flat, linear.se, linear.entry_df, to_host(self._state.ranges), level)

    @float64
    def summary(self, level: float = 0.95, *, null: Any = None, adjust: str | None = None) -> "pd.DataFrame":
        """A frame of estimates, errors, tests and intervals, indexed by label.

        `null` is the value to test: one number, one for each label, or a dict for some labels. By default
        it is 0, with no test for a value whose range does not contain it.

        `adjust` corrects the p-values for the number of tests: "bonferroni", "holm", or "bh" for Benjamini
        and Hochberg's false discovery rate. The intervals stay as they are.
        """
        self._require_single(".summary()")
        table = self._table(level, null)
        if adjust is not None:
            check_choice("adjust", adjust, ["bonferroni", "holm", "bh"])
            table["p_value"] = wald.adjusted(table["p_value"], adjust)
        return summary_frame(self.names, table)

    @float64
    def plot(self, level: float = 0.95, *, ax: Any = None) -> Any:
        """Draws each value with its interval, and returns Matplotlib's axes."""
        return self._plot(self.conf_int(level), f"{100 * level:g}% interval", ax=ax)

    @float64
    def with_cov(self, kind: Any) -> Self:
        """The same estimate under another covariance, with no refit."""
        return self._of(self._state.under(self._require_origin(".with_cov()").under(kind)))

    @float64
    def delta(self, fn: Callable[[PyTree], PyTree], scale: str | None = None) -> "Estimate":
        """The estimate of `fn(params)`, with covariance J cov J' for the Jacobian J of `fn`.

        With `scale` "log", "logit" or "atanh", intervals and tests are made on that scale and mapped back.
        The default test is then of 1, 0.5 or 0, which that scale maps to zero.
        """
        self._require_unbatched(".delta()")
        return Estimate._of(self._mapped(fn, scale, smooth=True).checked())

    @float64
    def test(self, fn: Callable[[PyTree], PyTree], method: str = "wald") -> Test:
        """The Wald test of `fn(params) = 0`: r' inv(J cov J') r, for r = fn(params) with Jacobian J.

        Restrictions that follow from the others do not count towards the degrees of freedom.
        """
        if method in ("lr", "score"):
            raise ValueError(f"method={method!r} refits the model, so call .test() on the Fit itself.")
        check_choice("method", method, ["wald"])
        return wald_test(self.delta(fn)._state)

    @float64
    def bootstrap(
        self,
        replicates: int | None = None,
        scheme: Any = None,
        cluster: Any = None,
        strata: Any = None,
        seed: Any = 0,
        *,
        progress: bool = True,
    ) -> Bootstrap:
        """Makes the estimate again on resamples of the rows, or of its clusters or groups.

        Args:
            replicates: By default 2,000. A jackknife has one for each unit, or for each of this many groups.
            scheme: "pairs" (the default), "bayesian", "poisson", "jackknife", "wild", "parametric",
                `jx.Blocks(length)` (the default after `jx.HAC`), or a function `(key, params, data) -> data`.
            cluster: Other clusters than the estimate's own, as a column's name or an array.
            strata: Likewise, labels within which to resample.
            seed: Replicate i depends only on it and on i.
            progress: Whether a run that lasts over two seconds shows a bar on standard error.
        """
        self._require_origin(".bootstrap()")
        plan, maps = read_plan(self._state.on_host(), replicates, scheme, cluster, strata, read_seed(seed))
        return Bootstrap._run(self, plan, maps, read_count(replicates, plan.scheme), progress)

    def _plot(self, limits: Array, caption: str, *, ax: Any = None) -> Any:
        self._require_single(".plot()")
        return plots.coefficients(
            ax, self.names, self.flat, limits, self._nulls(None), f"estimate and {caption}"
        )

    @property
    def _linear(self) -> Linearisation:
        return to_host(self._state.linear)

    @property
    def _code(self) -> Array:
        return self._state.code

    def _marker(self) -> Any:
        flat = self._state.linear.flat
        return flat[..., 0] if np.ndim(flat) else None

    def _mapped(self, fn: Callable[[PyTree], PyTree], scale: str | None, *, smooth: bool) -> State:
        captured, layout = capture_function(fn, self._state.layout, smooth=smooth)
        return self._state.mapped(captured, layout, scale, "Function of the estimates, by the delta method")

    def _require_origin(self, action: str) -> Origin:
        self._require_unbatched(action)
        if (origin := self._state.on_host().origin) is None:
            raise ValueError(
                f"{action} needs the model and the data, but this estimate has only values and their "
                "covariance."
            )
        for stream in origin.inputs.streams:
            stream.require_unchanged()
        return origin

    def _table(self, level: float, null: Any) -> dict[str, Array]:
        linear, limits = self._linear, self.conf_int(level)
        statistic, p_value = self._tests(self._nulls(null))
        return {
            "estimate": linear.flat,
            "std_error": linear.se,
            "statistic": statistic,
            "p_value": p_value,
            "conf_low": limits[:, 0],
            "conf_high": limits[:, 1],
        }

    def _tests(self, null: Array) -> tuple[Array, Array]:
        return wald.t_tests(self._linear, to_host(self._state.ranges), null)

    def _nulls(self, null: Any) -> Array:
        default = np.broadcast_to(to_host(self._state.null), self._state.layout.size)
        if null is None:
            return default
        names = self.names
        null = null.to_dict() if hasattr(null, "to_dict") else null
        if isinstance(null, Mapping):
            for name in null.keys() - set(names):
                raise ValueError(f"null= names {name!r}, which is not a label. {suggestion(name, names)}")
            return np.array([null.get(name, value) for name, value in zip(names, default)], float)
        if np.shape(null) not in ((), (len(names),)):
            raise ValueError(f"null= needs one number or {len(names)}, but has shape {np.shape(null)}.")
        return np.broadcast_to(np.asarray(null, float), len(names))

    @float64
    def _report(self) -> Report:
        return descriptions.estimate_report(self._state.on_host(), self._table(0.95, None))

    def tree_flatten(self) -> tuple[tuple[State], None]:
        return (self._state,), None

    @classmethod
    def tree_unflatten(cls, _: None, children: tuple[State]) -> Self:
        return cls._of(*children)


def _checked_covariance(cov: Any, names: list[str]) -> Array:
    xp, k = namespace(cov), len(names)
    if hasattr(cov, "loc"):  # a labelled frame is matched by label, whole or as inside the brackets
        for labels in (names, [name[name.find("[") + 1 : -1] for name in names]):
            if sorted(map(str, cov.columns)) == sorted(labels) == sorted(map(str, cov.index)):
                cov = cov.rename(index=str, columns=str).loc[labels, labels]
                break
    cov = xp.atleast_2d(xp.asarray(cov, float))
    if cov.shape != (k, k):
        raise ValueError(f"cov must be {k} by {k}, for {quoted(names)}, but has shape {cov.shape}.")
    if not is_traced(cov):
        require_covariance(cov, "cov", slack=1e-6)
    return cov
