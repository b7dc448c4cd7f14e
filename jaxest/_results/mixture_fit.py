"""What `jx.mixture` returns."""

from typing import TYPE_CHECKING, cast

import jax
import numpy as np

from jaxest._arrays import Array, namespace, to_host
from jaxest._results.fit import Fit
from jaxest._solving.em import expectation
from jaxest._solving.verdict import through_chart
from jaxest._sources.mixture import Mixture
from jaxest._tracing.scope import float64

if TYPE_CHECKING:
    import pandas as pd


@jax.tree_util.register_pytree_node_class
class MixtureFit(Fit):
    """A `Fit` that knows each row's state, and the path that EM took."""

    @property
    @float64
    def latent(self) -> Array:
        """n by K: the probabilities of the states, given each row or group. A row of weight zero has NaN."""
        source = cast(Mixture, self._require_origin(".latent").source)
        shares = expectation(source.problem, source.solution.near)[0]
        return namespace(shares).where(to_host(source.problem.weights)[:, None] != 0, shares, np.nan)

    @property
    @float64
    def history(self) -> "pd.DataFrame":
        """The parameters and `loglik` at the start, after each round of EM, and last at the estimate."""
        import pandas as pd

        self._require_single(".history")
        source = cast(Mixture, self._require_origin(".history").source)
        problem, path = source.problem, source.path[np.isfinite(source.path).all(1)]
        rows = [[*through_chart(problem, x)[0], expectation(problem, x)[1]] for x in path]
        rows.append([*self.flat, expectation(problem, source.solution.near)[1]])
        return pd.DataFrame(rows, columns=[*self.names, "loglik"]).rename_axis("round")
