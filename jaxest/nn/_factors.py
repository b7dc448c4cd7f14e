"""Kronecker factors: A, the inputs' mean square, and G, the output gradients' for each example.

Positions count as independent, which is exact for one position (Eschenhagen et al., 2023, call it "expand").
A factor is a stack of matrices, or of their diagonals.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxest._arrays import Array
from jaxest.nn._blocks import Block
from jaxest.nn._discovery import Site
from jaxest.nn._network import Network
from jaxest.nn._probes import probed
from jaxest.nn._stacks import einsum, scaled, trace
from jaxest.nn._trees import plus, reciprocal


class Factors(NamedTuple):
    """A layer's Fisher information is about `inputs` ⊗ `outputs`. A bias is the last input."""

    inputs: Array
    outputs: Array


class Sums(NamedTuple):
    """Over positions. They add up over the uses of a matrix, and over batches."""

    inputs: Array
    positions: Array
    outputs: Array


BlockSums = dict[bool, Sums]
"""Keyed by whether the matrix is used transposed."""


def summing(
    network: Network, leaves: Sequence[Array]
) -> Callable[[Array], tuple[list[BlockSums], list[Array]]]:
    """From a cotangent to the sums of each block, which are empty for a fallback, and the gradient."""
    pairs, is_masked = network.sites.items(), network.batch.mask is not None
    backward = probed(
        network,
        leaves,
        {site: functools.partial(_sums, block, site, is_masked) for block, sites in pairs for site in sites},
    )

    def sums(cotangent: Array) -> tuple[list[BlockSums], list[Array]]:
        found, gradient = backward(cotangent)
        totals: list[BlockSums] = [{} for _ in pairs]
        for total, (block, sites) in zip(totals, pairs):
            for site in sites:
                key = site.matrices != block.weights
                total[key] = plus(total[key], found[site]) if key in total else found[site]
        return totals, gradient

    return sums


def from_squares(squares: Array) -> BlockSums:
    """For a diagonal block, given the sum of its squared gradients."""
    one = jnp.ones((len(squares), 1), squares.dtype)
    return {False: Sums(one, one[:, 0], squares[:, 0])}


def with_bias(block: Block, site: Site, a: Array) -> Array:
    if block.bias is None or site.bias is None:
        return a
    return jnp.concatenate([a, jnp.full((*a.shape[:2], 1), site.bias[1] / site.view.gain, a.dtype)], 2)


def _sums(block: Block, site: Site, is_masked: bool, a: Array | None, g: Array) -> Sums:
    full_inputs, full_outputs = block.is_full if site.matrices == block.weights else block.is_full[::-1]
    # Padding, which no counted target depends on, says nothing about the inputs.
    counted = ((g != 0).any(2) if is_masked else jnp.ones(g.shape[:2], bool)).astype(g.dtype)
    if a is None:
        inputs = _square(counted[..., None], full_inputs)
    elif site.use.kind == "embedding":
        inputs = jnp.bincount(a.ravel(), counted.ravel(), length=site.matrices.shape[1])
        inputs = (jnp.diag(inputs) if full_inputs else inputs)[None]
    else:
        a = with_bias(block, site, a)
        inputs = _square(a * counted[..., None] if is_masked else a, full_inputs)
    return Sums(inputs, counted.sum(1), _square(g, full_outputs))


def _square(rows: Array, is_full: bool) -> Array:
    if not is_full:
        return (rows * rows).sum(1)
    return (
        einsum("pi,pj->ij", rows[0], rows[0])[None] if len(rows) == 1 else einsum("spi,spj->sij", rows, rows)
    )


def factors_of(sums: BlockSums, examples: Array) -> Factors:
    """A matrix that is also used transposed has two products, and their partial traces make one."""
    products = []
    for is_flipped, own in sums.items():
        a, g = scaled(own.inputs, reciprocal(own.positions)), own.outputs * reciprocal(examples)
        products.append(Factors(g, a) if is_flipped else Factors(a, g))
    if len(products) == 1:
        return products[0]
    inputs = sum(scaled(a, trace(g)) for a, g in products)
    outputs = sum(scaled(g, trace(a)) for a, g in products)
    return Factors(scaled(inputs, reciprocal(trace(inputs))), outputs)


def signs(key: Array, like: Array) -> Array:
    """A random cotangent whose mean square is the identity.

    It is less noisy than targets drawn from the model.
    """
    return jax.random.rademacher(key, like.shape, like.dtype)
