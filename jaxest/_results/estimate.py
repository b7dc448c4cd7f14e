"""Numbers with their uncertainty."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Self

import jax
import numpy as np

from jaxest._arrays import Array, PyTree, is_traced, namespace, to_host
from jaxest._inference import wald
from jaxest._inference.covariances import read_covariance
from jaxest._inference.linearisation import Linearisation
from jaxest._inference.wald import Ranges
from jaxest._inputs.layout import Layout
from jaxest._inputs.parameters import read_parameters
from jaxest._inputs.wording import check_choice, check_level, quoted, suggestion
from jaxest._report.report import Report
from jaxest._results import descriptions
from jaxest._results.bootstrap import Bootstrap
from jaxest._results.functions import capture_function, on_each, value_and_jacobian
from jaxest._results.origin import Origin
from jaxest._results.resample import resample
from jaxest._results.result import Result, plain, summary_frame
from jaxest._results.test import Test
from jaxest._solving.verdict import CONVERGED, STATUSES
from jaxest._tracing.capture import Captured
from jaxest._tracing.scope import float64

if TYPE_CHECKING:
    import pandas as pd

# For each scale of `delta`: the range that it maps to the real line, and the value that it maps to zero.
_SCALES = {
    None: (-np.inf, np.inf, 0.0),
    "log": (0.0, np.inf, 1.0),
    "logit": (0.0, 1.0, 0.5),
    "atanh": (-1.0, 1.0, 0.0),
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class State:
    layout: Layout
    linear: Linearisation
    ranges: Ranges
    origin: Origin | None = None
    maps: tuple[Captured, ...] = ()
    """The functions that lead from the origin's parameters to these values."""
    null: float = dataclasses.field(default=0.0, metadata={"static": True})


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
        self._state = State(given.layout, linear, Ranges(given.low, given.high))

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
        """The degrees of freedom of the reference t: G - 1 if clustered, else infinite."""
        return plain(self._linear.df)

    @property
    def ok(self) -> Array:
        """Whether the fit converged and its covariance exists."""
        meat = self._linear.meat
        return plain((self._code == CONVERGED) & namespace(meat).isfinite(meat).all((-2, -1)))

    @property
    def status(self) -> Any:
        """ "converged", or the cause of failure. Under a transformation, its position in `jx.STATUSES`."""
        return self._code if is_traced(self._code) else plain(np.array(STATUSES)[self._code])

    @float64
    def conf_int(self, level: float = 0.95) -> Array:
        """Wald intervals, k by 2. A bounded value's is made on its log or logit scale and mapped back."""
        check_level(level)
        return wald.intervals(self._linear, to_host(self._state.ranges), level)

    @float64
    def summary(self, level: float = 0.95, *, null: Any = None) -> "pd.DataFrame":
        """A frame of estimates, errors, tests and intervals, indexed by label.

        `null` is the value to test: one number, one for each label, or a dict for some labels. By default
        it is 0, with no test for a value whose range does not contain it.
        """
        self._require_single(".summary()")
        return summary_frame(self.names, self._table(level, null))

    @float64
    def with_cov(self, kind: Any) -> Self:
        """The same estimate under another covariance, with no refit."""
        self._require_unbatched(".with_cov()")
        state, origin = self._state, self._require_origin(".with_cov()")
        covariance, columns = read_covariance(kind, is_likelihood=origin.problem.is_likelihood)
        sampling = origin.sampling.clustered_by(origin.inputs.table, columns)
        origin = dataclasses.replace(origin, covariance=covariance, sampling=sampling)
        return self._of(
            dataclasses.replace(state, origin=origin, linear=origin.cover(self._linear, self.names))
        )

    @float64
    def delta(self, fn: Callable[[PyTree], PyTree], scale: str | None = None) -> "Estimate":
        """The estimate of `fn(params)`, with covariance J cov J' for the Jacobian J of `fn`.

        With `scale` "log", "logit" or "atanh", intervals and tests are made on that scale and mapped back.
        The default test is then of 1, 0.5 or 0, which that scale maps to zero.
        """
        self._require_unbatched(".delta()")
        if scale is not None:
            check_choice("scale", scale, [name for name in _SCALES if name])
        mapped = self._mapped(fn, scale, smooth=True)
        state, linear = mapped._state, mapped._linear
        if not is_traced(linear, self._code) and self.ok:
            _check_function(linear, mapped.names, scale)
        if state.origin is not None:
            state = dataclasses.replace(state, linear=state.origin.checked(linear, mapped.names))
        return Estimate._of(state)

    @float64
    def test(self, fn: Callable[[PyTree], PyTree], method: str = "wald") -> Test:
        """The Wald test of `fn(params) = 0`: r' inv(J cov J') r, for r = fn(params) with Jacobian J.

        Restrictions that follow from the others do not count towards the degrees of freedom.
        """
        check_choice("method", method, ["wald"])
        restrictions = self.delta(fn)
        linear = restrictions._linear
        statistic, df, p_value = wald.joint_test(linear)
        if not is_traced(statistic, self._code) and self.ok and np.isnan(statistic):
            raise ValueError(_why_no_test(linear, restrictions.names, df))
        return Test(statistic, df, p_value, linear.df)

    @float64
    def bootstrap(
        self,
        replicates: int = 2000,
        *,
        scheme: str = "pairs",
        cluster: Any = None,
        seed: Any = 0,
        progress: bool = True,
    ) -> Bootstrap:
        """Refits the model to resamples of the rows, or of the clusters if the fit has them.

        `cluster` names other clusters, as a column or an array. Replicate i depends only on `seed` and i.
        With `progress`, a run that lasts over two seconds shows a bar on standard error.
        """
        self._require_single(".bootstrap()")
        origin = self._require_origin(".bootstrap()")
        refits, pairs, sampling = resample(origin, replicates, scheme, cluster, seed, progress)
        for fn in self._state.maps:
            refits = refits._replace(flat=np.asarray(on_each(fn, refits.flat)))
        return Bootstrap(self, refits, pairs, sampling)

    @property
    def _linear(self) -> Linearisation:
        return to_host(self._state.linear)

    @property
    def _code(self) -> Array:
        origin = self._state.origin
        return (
            np.full(np.shape(self._marker()), CONVERGED)
            if origin is None
            else to_host(origin.solution.status)
        )

    def _marker(self) -> Any:
        flat = self._state.linear.flat
        return flat[..., 0] if np.ndim(flat) else None

    def _mapped(self, fn: Callable[[PyTree], PyTree], scale: str | None, *, smooth: bool) -> "Estimate":
        low, high, null = _SCALES[scale]
        captured, layout = capture_function(fn, self._state.layout, smooth=smooth)
        linear = self._linear.mapped(*to_host(value_and_jacobian(captured, self._linear.flat)))
        ranges, maps = Ranges.same(layout.size, low, high), (*self._state.maps, captured)
        return Estimate._of(State(layout, linear, ranges, self._state.origin, maps, null))

    def _require_origin(self, action: str) -> Origin:
        if self._state.origin is None:
            raise ValueError(
                f"{action} needs the model and the data, but this estimate wraps outside numbers."
            )
        return self._state.origin

    def _table(self, level: float, null: Any) -> dict[str, Array]:
        linear, limits = self._linear, self.conf_int(level)
        statistic, p_value = wald.t_tests(linear, to_host(self._state.ranges), self._nulls(null))
        return {
            "estimate": linear.flat,
            "std_error": linear.se,
            "statistic": statistic,
            "p_value": p_value,
            "conf_low": limits[:, 0],
            "conf_high": limits[:, 1],
        }

    def _nulls(self, null: Any) -> Array:
        names = self.names
        null = null.to_dict() if hasattr(null, "to_dict") else null
        if null is None or isinstance(null, Mapping):
            for name in (null or {}).keys() - set(names):
                raise ValueError(f"null= names {name!r}, which is not a label. {suggestion(name, names)}")
            return np.array([(null or {}).get(name, self._state.null) for name in names], float)
        if np.shape(null) not in ((), (len(names),)):
            raise ValueError(f"null= needs one number or {len(names)}, but has shape {np.shape(null)}.")
        return np.broadcast_to(np.asarray(null, float), len(names))

    @float64
    def _report(self) -> Report:
        state = self._state
        return descriptions.estimate_report(
            self.names,
            self._table(0.95, None),
            self._linear,
            to_host(state.ranges),
            state.null,
            state.origin,
            is_fit=not state.maps,
        )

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
        scale = np.sqrt(np.where(cov.diagonal() == 0, 1.0, cov.diagonal()))
        correlation = cov / scale / scale[:, None]
        if (
            not np.allclose(correlation, correlation.T, atol=1e-6)
            or np.linalg.eigvalsh(correlation)[0] < -1e-6
        ):
            raise ValueError(
                "cov must be finite, symmetric and positive semi-definite. Check how it was made."
            )
    return cov


def _check_function(linear: Linearisation, names: list[str], scale: str | None) -> None:
    low, high, _ = _SCALES[scale]
    smooth = np.isfinite(linear.factor).all(1) & np.isfinite(linear.flat)
    for i in np.flatnonzero(~linear.barred & ~(smooth & (linear.flat > low) & (linear.flat < high))):
        if smooth[i]:
            raise ValueError(
                f"scale={scale!r} needs values inside ({low:g}, {high:g}), but `{names[i]}` is "
                f"{linear.flat[i]:g}. Return the value on its natural scale, or leave scale= out."
            )
        raise ValueError(
            f"`{names[i]}` is {linear.flat[i]:g} at the estimate, and it or its derivative is not finite. "
            "Check the function's domain and its indices."
        )


def _why_no_test(linear: Linearisation, names: list[str], df: int) -> str:
    if linear.barred.any():
        return (
            f"There is no Wald test of {quoted(np.array(names, object)[linear.barred])}, which depends on a "
            "parameter on a bound or at a kink. Use the bootstrap."
        )
    if df == 0:
        return "The function does not change with the free parameters here, so there is nothing to test."
    return (
        f"The {df} restrictions cannot be tested together: they contradict each other, or their covariance "
        "is singular, as it is when there are no more clusters than restrictions. Test fewer at once."
    )
