"""Reference distributions: SciPy's when eager, and JAX's special functions under a transformation."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxest._arrays import Array, is_traced


def wald_tail(statistic: Array, df: Array, denominator_df: Array) -> Array:
    """The p-value of a Wald statistic: chi-square, or F on statistic / df if `denominator_df` is finite."""
    if is_traced(statistic, df, denominator_df):
        from jax.scipy.special import betainc, gammaincc

        finite = jnp.where(jnp.isinf(denominator_df), 1.0, denominator_df)
        f_tail = betainc(finite / 2, df / 2, finite / (finite + statistic))
        return jnp.where(jnp.isinf(denominator_df), gammaincc(df / 2, statistic / 2), f_tail)
    from scipy.special import chdtrc, erfc, fdtrc

    is_normal = np.isinf(denominator_df)
    if np.all(is_normal & (df == 1)):  # a hundredth of the time, for a table of many rows
        return erfc(np.sqrt(statistic / 2 * is_normal * df))
    return np.where(is_normal, chdtrc(df, statistic), fdtrc(df, denominator_df, statistic / df))[()]


def critical_value(level: float, df: Array) -> Array:
    """The two-sided quantile of Student's t, which is the normal's for infinite `df`."""
    from scipy.special import ndtri, stdtrit

    normal = -ndtri((1 - level) / 2)
    if not is_traced(df):
        return np.where(np.isinf(df), normal, -stdtrit(df, (1 - level) / 2))

    def halve(_: int, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = jnp.sqrt(bracket[0] * bracket[1])
        below = wald_tail(middle**2, 1.0, df) > 1 - level
        return jnp.where(below, middle, bracket[0]), jnp.where(below, bracket[1], middle)

    # JAX has no inverse of the incomplete beta function. The quantile lies between the normal's and Cauchy's.
    df = jax.lax.stop_gradient(df)
    bracket = (jnp.full(df.shape, normal), jnp.full(df.shape, -stdtrit(1, (1 - level) / 2)))
    return jnp.where(jnp.isinf(df), normal, jax.lax.fori_loop(0, 56, halve, bracket)[1])
