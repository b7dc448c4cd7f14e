"""The bias and the variance of a predictor."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from jaxest._estimators.study import study
from jaxest._inputs.wording import check_size

if TYPE_CHECKING:
    import pandas as pd


def bias_variance(
    generate: Callable,
    predict: Callable,
    truth: Any,
    replicates: int = 1000,
    *,
    noise: float = 0.0,
    **options: Any,
) -> "pd.DataFrame":
    """The expected squared error of `predict(data)` at fixed points, split into its parts.

    This is `jx.study`, and takes its options. `predict` returns an array of predictions, or a dict of them to
    compare methods, and `truth` is the true mean at those points. Each row has the means over the points of
    `bias2` and `variance`, the `noise` variance of a new response, their sum `error`, and `failed`.

    >>> import jax, numpy as np, jaxest as jx
    >>> found = jx.models.bias_variance(lambda key: jax.random.normal(key, (4,)), lambda y: y.mean() + 1, 0.0)
    >>> print(f"{found.bias2.item():.1f} {found.variance.item():.2f}")
    1.0 0.25
    """
    check_size("noise", noise)
    table = study(generate, predict, truth, replicates, **options).summary()
    # The square of an estimated bias is too large by its own variance.
    parts = table.assign(bias2=table.bias**2 - table.bias_mcse**2, variance=table.sd**2, noise=noise)
    parts = parts[["bias2", "variance", "noise", "failed"]]
    cells = (
        parts.groupby(level=list(range(parts.index.nlevels - 1)), sort=False).mean()
        if parts.index.nlevels > 1
        else parts.mean().to_frame().T
    )
    cells.insert(3, "error", cells.bias2 + cells.variance + cells.noise)
    return cells
