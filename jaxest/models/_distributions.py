"""A distribution fitted to a sample."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxest._arrays import Array, PyTree, is_traced, namespace
from jaxest._estimators.gmm import gmm
from jaxest._estimators.mle import mle
from jaxest._inputs.columns import Column
from jaxest._inputs.declarations import bounded, positive
from jaxest._inputs.vectors import require_rows
from jaxest._inputs.wording import check_choice
from jaxest._modelling.terms import log_density
from jaxest._results.fit import Fit
from jaxest._tracing.scope import float64

# For each name: NumPyro's class, and its arguments' starts from the sample's mean and sd.
_NAMED: dict[str, tuple[str, Callable[[Array, Array], dict[str, Any]]]] = {
    "normal": ("Normal", lambda m, sd: {"mean": m, "sd": positive(sd)}),
    "laplace": ("Laplace", lambda m, sd: {"location": m, "scale": positive(sd)}),
    "logistic": ("Logistic", lambda m, sd: {"location": m, "scale": positive(sd)}),
    "gumbel": ("Gumbel", lambda m, sd: {"location": m, "scale": positive(sd)}),
    "student_t": ("StudentT", lambda m, sd: {"df": positive(5.0), "location": m, "scale": positive(sd)}),
    "exponential": ("Exponential", lambda m, sd: {"rate": positive(1 / abs(m))}),
    "gamma": ("Gamma", lambda m, sd: {"shape": positive((m / sd) ** 2), "rate": positive(abs(m) / sd**2)}),
    "weibull": ("Weibull", lambda m, sd: {"scale": positive(abs(m)), "shape": positive(abs(m) / sd)}),
    "lognormal": ("LogNormal", lambda m, sd: {"meanlog": namespace(m).log(abs(m)), "sdlog": positive(1.0)}),
    "beta": ("Beta", lambda m, sd: {"a": positive(1.0), "b": positive(1.1)}),
    "bernoulli": ("BernoulliProbs", lambda m, sd: {"p": bounded(0.5, 0, 1)}),
    "poisson": ("Poisson", lambda m, sd: {"mean": positive(abs(m))}),
    "negbin": ("NegativeBinomial2", lambda m, sd: {"mean": positive(abs(m)), "theta": positive(1.0)}),
}


@float64
def distribution(name: str, x: Any, *, method: str = "mle", **options: Any) -> Fit:
    """Fits a named distribution by maximum likelihood, or with "moments" to the mean and the variance.

    `options` are those of `jx.mle` or `jx.gmm`.

    >>> import jaxest as jx
    >>> fit = jx.models.distribution("exponential", [1, 2, 3, 6])
    >>> print(f"{fit.params['rate']:.4f} {fit.se['rate']:.4f}")
    0.3333 0.1667
    """
    from numpyro import distributions

    check_choice("name", name, _NAMED)
    check_choice("method", method, ["mle", "moments"])
    column, (kind, start) = Column("x", x), _NAMED[name]
    xp, values = namespace(column.floats), column.floats
    if values.ndim != 1:
        raise ValueError(f"x is one column of numbers, but has shape {values.shape}.")
    mean, sd = (
        jax.lax.stop_gradient(v) if is_traced(v) else v
        for v in (xp.nansum(values) / max(len(values), 1), xp.nanstd(values))
    )
    init = start(xp.where(mean == 0, 0.5, mean), xp.where(sd > 0, sd, 1.0))

    def law(params: dict[str, Array]) -> Any:
        return getattr(distributions, kind)(*(params[key] for key in init), validate_args=False)

    if not is_traced(values):
        is_valid = np.asarray(getattr(distributions, kind).support(values)) | column.missing
        if not is_valid.all():
            # A likelihood may allow an end of the support, unless a shape below 1 puts a pole there.
            traced = jax.jit(log_density)  # eagerly, NumPyro would warn of these values
            is_valid |= np.isfinite(traced(law(dict.fromkeys(init, 0.5)), values))
        require_rows(column, is_valid, f"a value that {name!r} cannot take", "Choose another distribution.")
    if method == "mle":
        return mle(lambda params, row: law(params), init, x, **options)
    if len(init) > 2:
        raise ValueError(
            f'A mean and a variance cannot determine the three parameters of {name!r}. Use method="mle".'
        )

    def moments(params: dict[str, Array], row: Any) -> Array:
        own = law(params)
        return jnp.stack([row - own.mean, (row - own.mean) ** 2 - own.variance][: len(init)])

    return gmm(moments, init, x, **options)


def exponential_family(
    statistic: Callable[[Any], PyTree],
    log_partition: Callable[[PyTree], Array],
    init: PyTree,
    data: Any,
    *,
    log_base: Callable[[Any], Array] | None = None,
    **options: Any,
) -> Fit:
    """Fits the natural parameters of the density exp(params · statistic(row) - log_partition(params)).

    `statistic(row)` is shaped like the parameters. `log_base(row)` is the log of the base measure,
    which changes only the log-likelihood. `.delta(jax.grad(log_partition))` gives the mean parameters.

    >>> import jax.numpy as jnp, jaxest as jx
    >>> fit = jx.models.exponential_family(lambda y: y, jnp.exp, 0.0, [1, 2, 3, 6])
    >>> print(f"{fit.delta(jnp.exp).params:.4f}")
    3.0000
    """

    def loglik(params: PyTree, row: Any) -> Array:
        def product(natural: Array, sufficient: Array) -> Array:
            if jnp.shape(natural) != jnp.shape(sufficient := jnp.asarray(sufficient)):
                raise ValueError(
                    f"The statistic has shape {sufficient.shape} and the parameter {jnp.shape(natural)}."
                )
            return jnp.sum(natural * sufficient)

        base = 0.0 if log_base is None else log_base(row)
        return (
            base + sum(jax.tree.leaves(jax.tree.map(product, params, statistic(row)))) - log_partition(params)
        )

    return mle(loglik, init, data, **options)
