"""Fits of the same data, ranked."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from jaxest._results.fit import Fit
from jaxest._results.nesting import check_same_data
from jaxest._results.posterior_fit import PosteriorFit
from jaxest._tracing.scope import float64

if TYPE_CHECKING:
    import pandas as pd


@float64
def compare(fits: Mapping[str, Fit], *, prior: Mapping[str, float] | None = None) -> "pd.DataFrame":
    """A frame with a row for each fit of the same data: its `loglik`, and `aic` and `bic` or `log_evidence`.

    Posteriors also get `log_bayes_factor`, against the best, and each model's posterior `probability`.
    `prior` gives the models' prior odds by name, which are by default even.

    >>> import jaxest as jx
    >>> from jax.scipy.stats import norm
    >>> def fit(sd):
    ...     prior = lambda mean: norm.logpdf(mean, 0, sd)
    ...     return jx.posterior(lambda mean, y: norm.logpdf(y, mean), 0.0, [3.0], prior=prior)
    >>> jx.compare({"narrow": fit(1.0), "wide": fit(3.0)}).probability.round(3).tolist()
    [0.27, 0.73]
    """
    import pandas as pd

    if not isinstance(fits, Mapping) or not fits or not all(isinstance(fit, Fit) for fit in fits.values()):
        raise TypeError('jx.compare takes a dict of fits, such as {"simple": first, "full": second}.')
    origins = [fit._require_origin("jx.compare") for fit in fits.values()]
    for (name, fit), origin in zip(fits.items(), origins):
        if not fit.ok:
            raise ValueError(
                f"The fit {name!r} failed ({fit.status}), so it cannot be compared. Mend it first."
            )
        check_same_data(origins[0], origin)
    rows = {
        name: {"loglik": fit.loglik}
        | (
            {"log_evidence": fit.log_evidence}
            if isinstance(fit, PosteriorFit)
            else {"aic": fit.aic, "bic": fit.bic}
        )
        for name, fit in fits.items()
    }
    table = pd.DataFrame.from_dict(rows, orient="index")
    if "log_evidence" not in table or table.log_evidence.isna().any():
        if prior is not None:
            raise ValueError(
                "prior= weighs the models' evidence, so all the fits must come from jx.posterior."
            )
        return table
    odds = np.array([1.0 if prior is None else prior.get(name, np.nan) for name in fits])
    if not (odds > 0).all() or len(prior or fits) != len(fits):
        raise ValueError(f"prior= needs a positive number for each of {list(fits)}, and no others.")
    factors = table.log_evidence - table.log_evidence.max()
    return table.assign(
        log_bayes_factor=factors, probability=odds * np.exp(factors) / (odds @ np.exp(factors))
    )
