"""Fits of the same data, ranked."""

import itertools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxest._arrays import Array
from jaxest._results.combination import combine
from jaxest._results.fit import Fit
from jaxest._results.nesting import check_same_data
from jaxest._results.posterior_fit import PosteriorFit
from jaxest._sources.least_squares import LeastSquares
from jaxest._tracing.scope import float64

if TYPE_CHECKING:
    import pandas as pd


@float64
def compare(
    fits: Mapping[str, Fit],
    *,
    prior: Mapping[str, float] | None = None,
    folds: int | str | None = None,
    seed: Any = 0,
) -> "pd.DataFrame":
    """A frame with a row for each fit of the same data: its `loglik`, and `aic` and `bic` or `log_evidence`.

    Posteriors also get `log_bayes_factor`, against the best, and each model's posterior `probability`.
    `prior` gives the models' prior odds by name, which are by default even.

    `description_length` is in bits: half the BIC, or minus the log evidence. With `folds`, `cv` is the mean
    held-out loss on folds that all share, and `cv_se` is the error of its gap to the best.

    The likelihoods must keep their constants, and treat the same rows as censored. Neither is checked.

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
    for name, fit in fits.items():
        if not fit.ok:
            raise ValueError(
                f"The fit {name!r} failed ({fit.status}), so it cannot be compared. Mend it first."
            )
    # Two fits may share a column that the first does not read.
    for one, other in itertools.combinations(origins, 2):
        check_same_data(one, other)
    table = pd.DataFrame.from_dict({name: _figures(fit) for name, fit in fits.items()}, orient="index")
    if folds is not None:
        table = table.assign(**_held_out(fits, folds, seed))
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


def _figures(fit: Fit) -> dict[str, Array]:
    if isinstance(fit, PosteriorFit):
        evidence = fit.log_evidence
        return {"loglik": fit.loglik, "log_evidence": evidence, "description_length": -evidence / np.log(2)}
    return {"loglik": fit.loglik, "aic": fit.aic, "bic": fit.bic, "description_length": fit.bic / np.log(4)}


def _held_out(fits: Mapping[str, Fit], folds: int | str, seed: Any) -> dict[str, Array]:
    if len({isinstance(fit._source, LeastSquares) for fit in fits.values()}) > 1:
        raise ValueError(
            "Least squares is cross-validated by its squared error, and a likelihood by its log, so folds= "
            "cannot compare the two. Call .cross_validate(loss=) on each, with one loss."
        )
    losses = combine({str(i): fit.cross_validate(folds, seed=seed) for i, fit in enumerate(fits.values())})
    cov, best = losses.cov, losses.flat.argmin()
    return {"cv": losses.flat, "cv_se": np.sqrt((cov.diagonal() + cov[best, best] - 2 * cov[best]).clip(0))}
