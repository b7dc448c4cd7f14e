"""The estimate of a function of the weights, from its derivatives in them."""

import numpy as np

from jaxest._arrays import Array, namespace
from jaxest._inference.covariances import Meat
from jaxest._inference.linearisation import Linearisation
from jaxest._inference.wald import Ranges
from jaxest._inputs.layout import Layout
from jaxest._inputs.sampling import Sampling
from jaxest._resampling.refits import Refits
from jaxest._results.state import State
from jaxest._solving.verdict import CONVERGED
from jaxest._sources.statistic import Statistic
from jaxest._tracing.capture import Captured


def linearised(
    fn: Captured, found: tuple[Array, Refits, Array], layout: Layout, sampling: Sampling, title: str
) -> tuple[State, Statistic]:
    """From the output of `derivatives`. The state has no origin yet."""
    slopes, (flat, status, _), on_bound = found
    xp = namespace(slopes)
    influence = sampling.less(slopes.T, slopes @ sampling.weights / sampling.nobs)
    # Orthonormal scores keep the digits of a contrast between values that are nearly collinear.
    scores, triangle = xp.linalg.qr(xp.nan_to_num(influence))
    factor = xp.where(status == CONVERGED, triangle.T + 0 * slopes.sum(1)[:, None], np.nan)
    linear = Linearisation(flat, factor, Meat(None), None, np.zeros((len(flat), 0)), (slopes == 0).all(1))
    state = State(layout, linear, Ranges.same(layout.size), title=title)
    return state, Statistic(fn, status, on_bound, scores, factor)
