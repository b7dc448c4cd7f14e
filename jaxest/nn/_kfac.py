"""K-FAC: running Kronecker factors, whose damped inverses precondition the gradient."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxest._arrays import Array, PyTree
from jaxest._inputs.wording import check_count
from jaxest.nn._blocks import Block
from jaxest.nn._descent import Point, optimiser
from jaxest.nn._factors import Factors, factors_of, from_squares, signs, summing
from jaxest.nn._likelihoods import Likelihood
from jaxest.nn._network import Network
from jaxest.nn._quadratic import typical_of
from jaxest.nn._stacks import diagonal, each_matrix, scaled, times, trace

_WARM_UP = 10
"""The first steps, at each of which the factors and their inverses are refreshed."""
_KEPT = 0.95
"""The share of the running factors that lasts one step."""


def kfac(
    apply: Callable,
    example_inputs: PyTree,
    *,
    likelihood: Likelihood,
    l2: float = 0.0,
    damping: float | None = None,
    context: Any = None,
    refresh_every: int = 5,
    seed: Any = 0,
) -> optax.GradientTransformationExtraArgs:
    """K-FAC (Martens and Grosse, 2015), as an Optax optimiser that needs no learning rate.

    Step it with `opt.update(grads, state, params, batch=(inputs, targets))`, where `grads` are those of the
    batch's mean negative log-likelihood. A third item of `batch` masks targets, and `context=` replaces the
    one given here. A batch that is not finite gives no step, and adds one to `state.skipped`.

    Args:
        example_inputs: A batch of any size, from which the layers are found.
        likelihood: As for `fisher`.
        l2: Adds l2 |params|² / 2 to the loss. Leave it out of `grads`.
        damping: A fixed damping of the Fisher information per example. By default it adapts.
        context: A third argument for `apply`, such as a dropout key.
        refresh_every: The steps between updates of the factors and their inverses.

    >>> import jax, jax.numpy as jnp, jaxest as jx, optax
    >>> x, y = jnp.array([[1.0, 0.0], [1.0, 1.0], [1.0, 2.0]]), jnp.array([1.0, 3.0, 5.0])
    >>> opt, w = jx.nn.kfac(lambda w, x: x @ w, x, likelihood="gaussian"), jnp.zeros(2)
    >>> state = opt.init(w)
    >>> for _ in range(15):
    ...     grads = jax.grad(lambda w: optax.l2_loss(x @ w, y).mean())(w)
    ...     step, state = opt.update(grads, state, w, batch=(x, y))
    ...     w = optax.apply_updates(w, step)
    >>> print(w.round(2))
    [1. 2.]
    """
    check_count("refresh_every", refresh_every)
    return optimiser(_Kronecker(refresh_every), apply, example_inputs, likelihood, l2, damping, context, seed)


class Memory(NamedTuple):
    factors: list[Factors]
    inverses: list[Factors]


@dataclasses.dataclass(frozen=True)
class _Kronecker:
    refresh_every: int

    def init(self, network: Network) -> Memory:
        def blank(block: Block) -> Factors:
            count, *sides = block.shape
            shapes = ((count, n, n) if is_full else (count, n) for n, is_full in zip(sides, block.is_full))
            return Factors(*(jnp.zeros(shape, network.parameters.precision) for shape in shapes))

        return Memory(*(list(map(blank, network.layout.blocks)) for _ in Memory._fields))

    def _is_due(self, point: Point) -> Array:
        return (point.count % self.refresh_every == 0) | (point.count < _WARM_UP)

    def observe(self, memory: Memory, point: Point) -> tuple[Memory, Array]:
        network, layout = point.network, point.network.layout
        if jax.tree.map(jnp.shape, memory) != jax.tree.map(jnp.shape, self.init(network)):
            raise ValueError(
                "This batch gives the network other layers than example_inputs did. Give both the same "
                "kind of inputs and context; jx.nn.layers shows what each finds."
            )

        def updated() -> list[Factors]:
            sums, gradient = summing(network, point.leaves)(signs(point.key, network.shapes.whitened))
            # The examples' signs are independent, so their sum's square is right on average.
            sums = [own or from_squares(block.take(gradient) ** 2) for own, block in zip(sums, layout.blocks)]
            weight = jnp.where(point.count < _WARM_UP, 1 / (point.count + 1), 1 - _KEPT**self.refresh_every)
            fresh = [factors_of(own, point.examples) for own in sums]
            return optax.incremental_update(fresh, memory.factors, weight.astype(point.examples.dtype))

        factors = lax.cond(self._is_due(point), updated, lambda: memory.factors)
        typical = typical_of(((diagonal(a), diagonal(g)) for a, g in factors), layout.parameters.size)
        return memory._replace(factors=factors), typical

    def solve(
        self, memory: Memory, point: Point, gradient: list[Array], damping: Array
    ) -> tuple[Memory, list[Array]]:
        def refreshed() -> list[Factors]:
            return [_inverses(factors, damping) for factors in memory.factors]

        inverses = lax.cond(self._is_due(point), refreshed, lambda: memory.inverses)
        layout = point.network.layout
        solved = [times(a, matrices, g) for (a, g), matrices in zip(inverses, layout.take(gradient))]
        return memory._replace(inverses=inverses), layout.put(solved)


def _inverses(factors: Factors, damping: Array) -> Factors:
    """The damping is split between the factors in proportion to their mean eigenvalues."""
    a, g = factors
    if a.shape[1] == 1:
        return Factors(jnp.ones_like(a), _damped_inverse(scaled(g, trace(a)), damping))
    means = [trace(factor) / factor.shape[1] for factor in factors]
    size = jnp.sqrt(means[0]) * jnp.sqrt(means[1])
    levelled = (scaled(factor, jnp.where(size > 0, size / mean, 0)) for factor, mean in zip(factors, means))
    return Factors(*(_damped_inverse(factor, jnp.sqrt(damping)) for factor in levelled))


def _damped_inverse(factor: Array, damping: Array) -> Array:
    own, size, eps = diagonal(factor), factor.shape[1], jnp.finfo(factor.dtype).eps
    # At least the rounding error, which could otherwise leave a factor indefinite.
    added = jnp.maximum(damping, eps * (8 * size * own + own.mean(1, keepdims=True)))
    added = jnp.where(added > 0, added, 1)
    if factor.ndim == 2:
        return 1 / (factor + added)
    identity = jnp.eye(size, dtype=factor.dtype)
    return each_matrix(
        lambda matrix: jax.scipy.linalg.cho_solve(
            (lax.linalg.cholesky(matrix, symmetrize_input=False), True), identity
        ),
        factor + added[..., None] * identity,
    )
