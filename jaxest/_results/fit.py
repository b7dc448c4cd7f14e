"""An estimate that knows its model and data, and the error raised when there is none."""

from typing import Any

import jax
import numpy as np

from jaxest._arrays import Array, is_traced, to_host
from jaxest._results.estimate import Estimate
from jaxest._results.origin import Origin
from jaxest._results.result import plain


@jax.tree_util.register_pytree_node_class
class Fit(Estimate):
    """What an estimator returns. It keeps the model and the used columns as they were when fitted."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError(
            "A Fit comes from an estimator such as jx.mle. To wrap outside numbers, use jx.Estimate."
        )

    @property
    def nobs(self) -> Array:
        """The number of rows used, or the sum of the frequency weights."""
        nobs = to_host(self._origin.sampling).nobs
        return plain(nobs if is_traced(nobs) or np.any(nobs % 1) else nobs.astype(int))

    @property
    def loglik(self) -> Array:
        """The maximised log-likelihood. Sampling weights enter it scaled to a mean of one."""
        return plain(self._likelihood("loglik").loglik)

    @property
    def aic(self) -> Array:
        """2 k - 2 loglik, for k free parameters."""
        return plain(self._likelihood("aic").aic)

    @property
    def bic(self) -> Array:
        """k log(nobs) - 2 loglik, for k free parameters."""
        return plain(self._likelihood("bic").bic)

    @property
    def on_bound(self) -> Array:
        """For each of `names`, whether the estimate is on a declared bound."""
        return to_host(self._origin.on_bound).copy()

    @property
    def at_kink(self) -> Array:
        """For each of `names`, whether the estimate is at a kink, or at an edge of the support."""
        return to_host(self._origin.at_kink).copy()

    @property
    def steps(self) -> Array:
        """How many Newton steps were tried."""
        return plain(self._origin.solution.steps)

    @property
    def _origin(self) -> Origin:
        return self._require_origin("A fit")

    def _likelihood(self, figure: str) -> Origin:
        origin = self._origin
        if not origin.problem.is_likelihood:
            raise ValueError(f".{figure} needs a log-likelihood, but this fit minimised a loss. Use jx.mle.")
        if figure != "loglik" and origin.sampling.weighting == "prob":
            raise ValueError(
                f".{figure} is not defined under prob_weights=, which give a pseudo-likelihood. "
                "Compare models with a Wald test."
            )
        return origin


class FitError(RuntimeError):
    """A fit with no valid answer.

    `cause` is "diverged", "unidentified", "nonfinite" or "stalled", and `parameters` are the labels
    concerned. `fit` is where the solver stopped; it has errors for whatever is still estimable.
    """

    def __init__(self, message: str, cause: str, parameters: list[str], fit: Fit | None) -> None:
        super().__init__(message)
        self.cause, self.parameters, self.fit = cause, parameters, fit

    def __reduce__(self) -> tuple:
        """Lets the error cross from a worker process. The fit holds compiled code, and stays behind."""
        return FitError, (str(self), self.cause, self.parameters, None)
