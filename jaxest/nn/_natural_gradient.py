"""The natural gradient, by conjugate gradients on the batch's exact Fisher information."""

import dataclasses
from collections.abc import Callable
from typing import Any

import optax

from jaxest._arrays import Array, PyTree
from jaxest._inputs.wording import check_count
from jaxest.nn._descent import Point, optimiser
from jaxest.nn._factors import signs
from jaxest.nn._likelihoods import Likelihood
from jaxest.nn._network import Network
from jaxest.nn._quadratic import typical_of
from jaxest.nn._trees import conjugate_gradients


def natural_gradient(
    apply: Callable,
    example_inputs: PyTree,
    *,
    likelihood: Likelihood,
    l2: float = 0.0,
    damping: float | None = None,
    context: Any = None,
    max_iterations: int = 30,
    seed: Any = 0,
) -> optax.GradientTransformationExtraArgs:
    """Natural gradient descent, as an Optax optimiser. It is used as `kfac` is, and has the same options.

    Its direction is inv(F + damping I) grads, for the batch's Fisher information F. Each of up to
    `max_iterations` steps of conjugate gradients costs about as much as a gradient.

    >>> import jax, jax.numpy as jnp, jaxest as jx, optax
    >>> x, y = jnp.array([[1.0, 0.0], [1.0, 1.0], [1.0, 2.0]]), jnp.array([1.0, 3.0, 5.0])
    >>> opt, w = jx.nn.natural_gradient(lambda w, x: x @ w, x, likelihood="gaussian", damping=0), jnp.zeros(2)
    >>> grads = jax.grad(lambda w: optax.l2_loss(x @ w, y).mean())(w)
    >>> opt.update(grads, opt.init(w), w, batch=(x, y))[0].round(3).tolist()
    [1.0, 2.0]
    """
    check_count("max_iterations", max_iterations)
    return optimiser(
        _Conjugate(max_iterations), apply, example_inputs, likelihood, l2, damping, context, seed
    )


@dataclasses.dataclass(frozen=True)
class _Conjugate:
    max_iterations: int

    def init(self, network: Network) -> tuple:
        return ()

    def observe(self, memory: tuple, point: Point) -> tuple[tuple, Array]:
        draw = point.pull(signs(point.key, point.network.shapes.whitened))
        diagonals = ((1 / point.examples.reshape(1, 1), leaf.reshape(1, -1) ** 2) for leaf in draw)
        return memory, typical_of(diagonals, point.network.parameters.size)

    def solve(
        self, memory: tuple, point: Point, gradient: list[Array], damping: Array
    ) -> tuple[tuple, list[Array]]:
        def product(v: list[Array]) -> list[Array]:
            return point.pull(point.push(v) / point.examples)

        return memory, conjugate_gradients(product, gradient, damping, accuracy=0.7, most=self.max_iterations)
