"""What `jx.penalized` returns."""

from collections.abc import Sequence
from typing import Any, Self, cast

import jax

from jaxest._arrays import Array
from jaxest._results.fit import Fit
from jaxest._results.path import Path
from jaxest._results.result import plain
from jaxest._sources.penalized import Penalized, check_covariance
from jaxest._tracing.scope import float64


@jax.tree_util.register_pytree_node_class
class PenalizedFit(Fit):
    """A `Fit` whose `.loglik` leaves the penalty out, and whose AIC and BIC count `.edf` parameters."""

    @property
    def edf(self) -> Array:
        """The effective degrees of freedom: tr(inv(H + P) H) over the parameters that are not held at zero.

        H is the observed information and P the l2 penalty's Hessian. For the lasso it is their number (Zou,
        Hastie and Tibshirani, 2007).
        """
        return plain(cast(Penalized, self._source).edf)

    @property
    def strength(self) -> Array:
        """The largest entry of l1, or of l2 if there is none."""
        return plain(cast(Penalized, self._source).penalty.strength)

    def with_cov(self, kind: Any) -> Self:
        """The same estimate under another covariance. After l1, only clusters or a time order."""
        check_covariance(cast(Penalized, self._source).penalty, kind)
        return super().with_cov(kind)

    @float64
    def path(self, strengths: int | Sequence[float] = 100) -> Path:
        """The estimates as `.strength` falls, with l1 and l2 in their present proportions.

        `strengths` is a list, or how many to space evenly in the logarithm from the least that leaves no
        penalised parameter. Each fit starts from the one before.
        """
        self._require_single(".path()")
        return Path.of(self, strengths)
