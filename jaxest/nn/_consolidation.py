"""Elastic weight consolidation."""

from collections.abc import Callable

from jax.tree_util import Partial

from jaxest._arrays import Array, PyTree
from jaxest.nn._operators import Fisher, check_fisher
from jaxest.nn._trees import inner, plus


def consolidation(fisher: Fisher, anchor: PyTree) -> Callable[[PyTree], Array]:
    """The penalty (params - anchor)' F (params - anchor) / 2, as a function (Kirkpatrick et al., 2017).

    With F taken at `anchor` on an earlier task, it is about the rise in that task's mean loss. Add a multiple
    of it to the new task's loss, and one such term for each earlier task. It is a pytree, so `jit` can take
    it.

    >>> import jax.numpy as jnp, jaxest as jx
    >>> x, anchor = jnp.array([[2.0, 0.0]]), jnp.zeros(2)
    >>> fisher = jx.nn.fisher(lambda w, x: x @ w, anchor, x, likelihood="gaussian", structure="diagonal")
    >>> float(jx.nn.consolidation(fisher, anchor)(jnp.array([1.0, 5.0])))
    2.0
    """
    check_fisher(fisher)
    return Partial(_penalty, fisher, fisher._layout.parameters.read(anchor, "anchor"))


def _penalty(fisher: Fisher, anchor: list[Array], params: PyTree) -> Array:
    moved = plus(fisher._layout.parameters.read(params, "params"), anchor, -1)
    return inner(moved, fisher._times(moved)) / 2
