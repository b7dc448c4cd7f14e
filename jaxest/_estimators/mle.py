"""Maximum likelihood."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxest._arrays import PyTree
from jaxest._estimators.fitting import fit_parts
from jaxest._inputs.table import Table
from jaxest._modelling import terms
from jaxest._modelling.numpyro_models import read_numpyro
from jaxest._modelling.parts import read_parts
from jaxest._results.fit import Fit
from jaxest._solving.newton import MAX_STEPS, TOL
from jaxest._tracing.scope import float64


@float64
def mle(
    loglik: Callable[..., Any] | Sequence[tuple],
    init: PyTree,
    data: Any = None,
    *,
    response: Any = None,
    support: Any = None,
    per_row: bool = True,
    group: Any = None,
    extra: Callable[[PyTree], Any] | None = None,
    cov: Any = None,
    freq_weights: Any = None,
    prob_weights: Any = None,
    missing: str | Mapping[Any, str] = "raise",
    throw: bool = True,
    tol: float = TOL,
    max_steps: int = MAX_STEPS,
    starts: int | Sequence[PyTree] = 1,
) -> Fit:
    """Maximises the sum of `loglik(params, row)` over the rows of `data`.

    Args:
        loglik: One row's log-likelihood, or a NumPyro distribution for the column `response`. Written
            `loglik(params, data, w)`, it gets whole columns and returns the total at the weights `w`. A list
            of `(loglik, data)` or `(loglik, data, options)` is a fit in parts, which share the parameters.
            A NumPyro model function serves too, with its priors left out; `init` may then be None.
        init: The start: a pytree of numbers, arrays and declarations such as `jx.positive`.
        data: A pandas or Polars frame, a pytree of arrays, or one array. The first axis is the rows.
        response: The column that a returned distribution, or `support`, describes.
        support: The response's values, which expected information and simulation need from a bare
            log-likelihood: "real", "positive", "count", a tuple (low, high), or a list.
        per_row: If False, `loglik(params, data)` gets whole columns and returns all n terms.
        group: Makes `row` a group's rows, padded to one length, with `row["mask"]` marking the real ones.
        extra: A function of the parameters that is added to the log-likelihood once.
        cov: "observed" (the default), "expected", "opg", "HC0" (the default under `prob_weights`) to "HC3",
            `jx.Cluster` or `jx.HAC`.
        freq_weights: How many identical rows each row stands for: a column's name or an array.
        prob_weights: Inverse sampling probabilities, likewise. Their scale has no effect.
        missing: "raise", "drop" or "keep" (NaN reaches the model), or a dict of these by column.
        throw: If False, a failed fit returns with `.ok` false and NaN errors, in place of `jx.FitError`.
        tol: How near the optimum to stop, in standard errors.
        max_steps: The most Newton steps to try.
        starts: How many starts to try around `init`, or a list of further ones. The best optimum wins.

    >>> import jaxest as jx
    >>> from jax.scipy.stats import norm
    >>> init = {"mean": 0.0, "sd": jx.positive(1.0)}
    >>> fit = jx.mle(lambda p, y: norm.logpdf(y, p["mean"], p["sd"]), init, [1, 2, 3, 6])
    >>> fit.flat.round(6)
    array([3.      , 1.870829])
    """
    weights = {"freq_weights": freq_weights, "prob_weights": prob_weights}
    shape = {"response": response, "support": support, "per_row": per_row, "group": group, "missing": missing}
    data = None if data is None else Table(data)
    if (model := read_numpyro(loglik, init, data, shape, with_prior=False)) is not None:
        if extra is not None:
            raise ValueError("A NumPyro model takes further terms with numpyro.factor. Drop extra=.")
        loglik, init, data, shape, extra = model
    parts, sets = read_parts(loglik, data, terms.likelihood, **shape, **weights)
    return fit_parts(
        parts, init, sets, extra=extra, cov=cov, throw=throw, tol=tol, max_steps=max_steps, starts=starts
    )
