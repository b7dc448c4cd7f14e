"""Which weights matter least, and removing them."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxest._arrays import Array, PyTree
from jaxest._inputs.wording import check_choice, check_size
from jaxest.nn._operators import Fisher, check_fisher
from jaxest.nn._parameters import Parameters
from jaxest.nn._trees import conjugate_gradients, plus

_DAMPING = 0.1
"""By default, as a share of the mean eigenvalue."""


def saliency(
    fisher: Fisher, params: PyTree, *, method: str = "damage", damping: float | None = None
) -> PyTree:
    """For each weight w, about how much the mean loss would rise if it were zero.

    Args:
        method: "damage" is w² F[i, i] / 2, with the other weights held (LeCun, Denker and Solla, 1989).
            "surgeon" is w² / (2 inv(F + damping I)[i, i]), with the others free to make up for it (Hassibi
            and Stork, 1992). With `structure="kfac"` that inverse comes from the two factors of each layer.
        damping: For "surgeon". By default a tenth of F's mean eigenvalue.

    >>> import jax.numpy as jnp, jaxest as jx
    >>> x, w = jnp.array([[4.0, 0.5]]), jnp.array([1.0, 2.0])
    >>> fisher = jx.nn.fisher(lambda w, x: x @ w, w, x, likelihood="gaussian", structure="diagonal")
    >>> jx.nn.saliency(fisher, w).tolist()
    [8.0, 0.5]
    """
    check_fisher(fisher)
    check_choice("method", method, ["damage", "surgeon"])
    parameters = fisher._layout.parameters
    if method == "surgeon":
        curvature = [1 / leaf for leaf in fisher._in_blocks()._inverse_diagonal(_damping(fisher, damping))]
    elif damping is None:
        curvature = fisher._diagonal()
    else:
        raise ValueError('damping= applies only to method="surgeon".')
    return parameters.build(
        [w**2 * c / 2 for w, c in zip(parameters.read(params, "params"), curvature)], cast=False
    )


def prune(
    params: PyTree,
    scores: PyTree,
    fraction: float,
    *,
    fisher: Fisher | None = None,
    damping: float | None = None,
) -> PyTree:
    """Sets to zero the fraction of all the weights with the lowest scores. A score of inf spares one.

    With `fisher`, the other weights then move so that the quadratic model of the loss rises least. `damping`
    is as for `saliency`.

    >>> import jax.numpy as jnp, jaxest as jx
    >>> jx.nn.prune(jnp.array([1.0, 2.0]), jnp.array([8.0, 0.5]), 0.5).tolist()
    [1.0, 0.0]
    """
    check_size("fraction", fraction)
    parameters = Parameters.of(params)[0]
    leaves = parameters.read(params, "params")
    flat = np.concatenate([np.ravel(leaf) for leaf in parameters.read(scores, "scores")])
    if np.isnan(flat).any():
        raise ValueError("The scores hold NaN, so they cannot be ranked. Use inf to spare a weight.")
    if (count := round(fraction * len(flat))) > (most := int((flat < np.inf).sum())):
        raise ValueError(
            f"fraction={fraction} is too much: it is at most {most / len(flat):.4g}, the share with a "
            "finite score."
        )
    is_kept = np.ones(len(flat), bool)
    is_kept[np.argpartition(flat, max(count - 1, 0))[:count]] = False
    ends = np.cumsum([leaf.size for leaf in leaves])
    kept = [part.reshape(leaf.shape) for part, leaf in zip(np.split(is_kept, ends), leaves)]
    if fisher is not None:
        check_fisher(fisher)
        leaves = _made_up(
            fisher, fisher._layout.parameters.read(params, "params"), kept, _damping(fisher, damping)
        )
    elif damping is not None:
        raise ValueError("damping= applies only with fisher=.")
    return parameters.build([jnp.where(keep, leaf, 0) for keep, leaf in zip(kept, leaves)], params)


def _damping(fisher: Fisher, given: float | None) -> Array:
    parameters = fisher._layout.parameters
    if given is None:
        return _DAMPING * sum(leaf.sum() for leaf in fisher._diagonal()) / parameters.size
    check_size("damping", given, may_be_zero=False)
    return jnp.asarray(given, parameters.precision)


@jax.jit
def _made_up(fisher: Fisher, leaves: list[Array], kept: list[Array], damping: Array) -> list[Array]:
    def among_kept(v: list[Array]) -> list[Array]:
        return [keep * leaf for keep, leaf in zip(kept, v)]

    removed = plus(leaves, among_kept(leaves), -1)
    moves = conjugate_gradients(
        lambda v: among_kept(fisher._times(among_kept(v))),
        among_kept(fisher._times(removed)),
        damping,
        accuracy=0.6,
        most=1000,
    )
    return plus(leaves, moves)
