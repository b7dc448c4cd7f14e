"""K-FAC: running Kronecker factors, whose damped inverses precondition the gradient."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxest._arrays import Array, PyTree
from jaxest._inputs.wording import check_count, check_size
from jaxest.nn._blocks import Block, Layout
from jaxest.nn._descent import Point, optimiser
from jaxest.nn._factors import Factors, each_matrix, factors_of, from_squares, diagonal, scaled, signs, summing, times, trace
from jaxest.nn._likelihoods import Likelihood
from jaxest.nn._network import Network
from jaxest.nn._quadratic import typical_of
import os
E=lambda n,d: float(os.environ.get(n,d))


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
    check_count("refresh_every", refresh_every)
    return optimiser(_Kronecker(refresh_every), apply, example_inputs, likelihood, l2, damping, context, seed)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Memory:
    factors: list[Factors]
    inverses: list[Factors]
    layout: Layout = dataclasses.field(metadata={"static": True})


@dataclasses.dataclass(frozen=True)
class _Kronecker:
    refresh_every: int

    def init(self, network: Network) -> Memory:
        def blank(block: Block) -> Factors:
            count, *sides = block.shape
            return Factors(*(jnp.zeros((count, n, n)[: 2 + is_full], network.parameters.precision) for n, is_full in zip(sides, block.is_full)))

        layout = network.layout
        return Memory(list(map(blank, layout.blocks)), list(map(blank, layout.blocks)), layout)

    def _is_due(self, point: Point) -> Array:
        return (point.count % self.refresh_every == 0) | (point.count < 2 * self.refresh_every)

    def observe(self, memory: Memory, point: Point) -> tuple[Memory, Array]:
        layout = memory.layout
        layout.require_like(point.network.layout)

        def updated() -> list[Factors]:
            sums, gradient = summing(point.network, point.leaves)(signs(point.key, point.network.shapes.whitened))
            sums = [own or from_squares(block.take(gradient) ** 2) for own, block in zip(sums, layout.blocks)]
            weight = jnp.maximum(1 / (point.count + 1), E("W", 0.05)).astype(point.examples.dtype)
            return optax.incremental_update([factors_of(own, point.examples) for own in sums], memory.factors, weight)

        factors = lax.cond(self._is_due(point), updated, lambda: memory.factors) if E("LAZY", 0) else updated()
        return dataclasses.replace(memory, factors=factors), typical_of(((diagonal(a), diagonal(g)) for a, g in factors), layout.parameters.size)

    def solve(self, memory: Memory, point: Point, gradient: list[Array], damping: Array) -> tuple[Memory, list[Array]]:
        inverses = lax.cond(self._is_due(point), lambda: [_inverses(f, damping) for f in memory.factors], lambda: memory.inverses)
        pairs = zip(inverses, memory.layout.take(gradient))
        return dataclasses.replace(memory, inverses=inverses), memory.layout.put([times(a, matrices, g) for (a, g), matrices in pairs])


def _inverses(factors: Factors, damping: Array) -> Factors:
    """The damping is split between the factors in proportion to their mean eigenvalues."""
    a, g = factors
    if a.shape[1] == 1:
        return Factors(jnp.ones_like(a), _damped_inverse(scaled(g, trace(a)), damping))
    means = [trace(factor) / factor.shape[1] for factor in factors]
    size = jnp.sqrt(means[0]) * jnp.sqrt(means[1])
    return Factors(*(_damped_inverse(scaled(factor, jnp.where(size > 0, size / mean, 0)), jnp.sqrt(damping)) for factor, mean in zip(factors, means)))


def _damped_inverse(factor: Array, damping: Array) -> Array:
    def inverse(matrix: Array) -> Array:
        diagonal = matrix if matrix.ndim == 1 else matrix.diagonal()
        floor = jnp.finfo(matrix.dtype).eps * (8 * len(matrix) * diagonal + diagonal.mean())
        added = jnp.maximum(damping, floor)
        added = jnp.where(added > 0, added, 1)
        if matrix.ndim == 1:
            return 1 / (matrix + added)
        return jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(matrix + jnp.diag(added)), jnp.eye(len(matrix), dtype=matrix.dtype))

    return jax.vmap(inverse)(factor) if factor.ndim == 2 else each_matrix(inverse, factor)
