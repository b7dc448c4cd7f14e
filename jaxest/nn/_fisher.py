"""Accumulates a network's Fisher information over batches."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxest._arrays import Array, PyTree, is_traced
from jaxest._inputs.wording import check_choice, check_count
from jaxest._resampling.seeds import key_from
from jaxest.nn._batches import batches_of, networks
from jaxest.nn._blocks import Layout
from jaxest.nn._compiling import compiled
from jaxest.nn._examples import Examples, diagonals_in
from jaxest.nn._factors import BlockSums, factors_of, from_squares, signs, summing
from jaxest.nn._likelihoods import DRAWS, Likelihood
from jaxest.nn._network import Batch, Model, Network
from jaxest.nn._operators import BlockFisher, Eigen, Fisher, FullFisher, eigen_of
from jaxest.nn._trees import all_finite, plus, summed

STRUCTURES = ("full", "diagonal", "kfac", "ekfac")
_MOST_EXACT_PASSES = 256


class Tally(NamedTuple):
    examples: Array
    targets: Array
    loss: Array


def fisher(
    apply: Callable,
    params: PyTree,
    inputs: PyTree,
    *,
    likelihood: Likelihood,
    structure: str = "full",
    targets: Any = None,
    mask: Any = None,
    context: Any = None,
    batch_size: int | None = None,
    samples: int | str | None = None,
    seed: Any = 0,
) -> Fisher:
    """The Fisher information per example of the network `apply(params, inputs)`, as an operator.

    It is the mean over examples of J' H J, where J is the Jacobian of the outputs and H is the likelihood's
    information about them. With `targets` it is the empirical one, the mean outer product of the scores.

    Args:
        inputs: Arrays with the examples on the first axis, or an iterator of such batches. `targets` and
            `mask` then give one batch for each.
        likelihood: "categorical" or "bernoulli" on logits, "gaussian" with unit variance, or a function from
            the outputs to a NumPyro distribution.
        structure: "full", "diagonal", "kfac" (Martens and Grosse, 2015), or "ekfac", which has K-FAC's
            eigenvectors and the exact diagonal in them (George et al., 2018).
        mask: 1 for the targets that count, and 0 for padding.
        context: A third argument for `apply`.
        batch_size: Cuts the inputs into batches, to bound the memory.
        samples: The number of random backward passes, or "exact" for one pass for each output of an example.
            By default it is exact up to 256 outputs, and takes one random pass beyond. "full" is always
            exact.

    >>> import jax.numpy as jnp, jaxest as jx
    >>> x = jnp.array([[1.0, 0.0], [1.0, 2.0]])
    >>> information = jx.nn.fisher(lambda w, x: x @ w, jnp.zeros(2), x, likelihood="gaussian")
    >>> information.to_dense().tolist()
    [[1.0, 1.0], [1.0, 2.0]]
    """
    check_options(structure, samples)
    if targets is not None and samples is not None:
        raise ValueError(
            "samples= does not apply to the empirical Fisher information. Leave out it or targets=."
        )
    whiten = None if targets is None else lambda heads: heads.losses.reshape(len(heads.losses), -1).sum(1)
    model, given = Model(apply, likelihood, context, whiten), batches_of(inputs, targets, mask, batch_size)
    return accumulated(model, params, given, structure, samples, seed)[0]


def check_options(structure: str, samples: int | str | None) -> None:
    check_choice("structure", structure, STRUCTURES)
    if isinstance(samples, str):
        check_choice("samples", samples, ["exact"])
    elif samples is not None:
        check_count("samples", samples)
        if structure == "full":
            raise ValueError('structure="full" is exact at no extra cost, so samples= does not apply.')


def accumulated(
    model: Model, params: PyTree, given: Iterable[Batch], structure: str, samples: int | str | None, seed: Any
) -> tuple[Fisher, Tally]:
    batches = networks(model, params, given, key_from(seed), singly=structure != "kfac")
    first = next(batches)
    layout, directions = first.whole.layout, first.whole.shapes.whitened.shape[1]
    leaves = layout.parameters.read(params, "params")
    is_exact = (
        samples == "exact" or structure == "full" or (samples is None and directions <= _MOST_EXACT_PASSES)
    )
    passes = None if is_exact else int(samples or 1)
    described = (layout, structure, _method(first.whole, passes))

    every: Iterable[Examples] = itertools.chain([first], batches)
    every = list(every) if structure in ("full", "ekfac") else every
    if structure == "full":
        tally = _total(every, leaves, lambda _: ())[1]
        return FullFisher(tally.examples, *described, list(every), leaves), tally

    bases: list[tuple[Array, Array]] = [(None, None)] * len(layout.blocks)
    factors = None
    if structure != "diagonal":
        sums, tally = _total(every, leaves, lambda batch: _kronecker_sums(batch, layout, leaves, passes))
        factors = _all_factors(sums, tally.examples)
        eigens = list(map(eigen_of, factors))
        bases = [eigen[:2] for eigen in eigens]
    if structure != "kfac":
        squares, tally = _total(
            every, leaves, lambda batch: diagonals_in(batch, layout, leaves, bases, passes)
        )
        eigens = [Eigen(*basis, values) for basis, values in zip(bases, _divided(squares, tally.examples))]
    return BlockFisher(tally.examples, *described, eigens, factors), tally


def _method(network: Network, passes: int | None) -> str:
    if network.is_empirical:
        return "empirical, from the scores of the targets"
    method = (
        "exact over the outputs"
        if passes is None
        else f"sampled, with {passes:,} random pass{'es' * (passes > 1)}"
    )
    return method + f", for {DRAWS} draws of each target" * network.is_estimated


def _total(
    batches: Iterable[Examples], leaves: Sequence[Array], fn: Callable[[Examples], PyTree]
) -> tuple[PyTree, Tally]:
    """The sum of `fn` over the batches, and of their tallies."""
    total = None
    for number, batch in enumerate(batches):
        tally, are_finite, are_valid = _inspected(batch.whole, leaves)
        if not is_traced(tally):
            _require(are_finite, "outputs", number, "Check the inputs and the parameters.")
            _require(
                are_valid,
                "log-likelihood",
                number,
                "A target may be NaN, or no class or value of the distribution; mask= leaves it out.",
            )
        total, is_finite = _added(total, (fn(batch), tally))
        if not is_traced(is_finite) and not is_finite:
            raise ValueError(
                f"The outputs' derivatives are not finite in batch {number} (counting from 0). Look for a "
                "square root or a norm at 0, or for a NaN in an input that is masked."
            )
    assert total is not None
    if not is_traced(total[1]) and not total[1].examples:
        raise ValueError("The mask leaves no target. It is 1 or True for those that count.")
    return total


def _require(are_finite: Array, what: str, number: int, remedy: str) -> None:
    if not are_finite.all():
        raise ValueError(
            f"Example {int(are_finite.argmin())} of batch {number} (counting from 0) has no finite {what}. "
            f"{remedy}"
        )


@jax.jit
def _inspected(network: Network, leaves: Sequence[Array]) -> tuple[Tally, Array, Array]:
    heads = network(leaves)
    is_finite = jnp.isfinite(heads.whitened).all(1) | network.is_empirical
    return (
        Tally(heads.examples, heads.weights.sum(), heads.losses.sum()),
        is_finite,
        jnp.isfinite(heads.losses).reshape(len(heads.losses), -1).all(1),
    )


@jax.jit
def _added(total: PyTree, more: PyTree) -> tuple[PyTree, Array]:
    return more if total is None else plus(total, more), all_finite(more)


@jax.jit
def _divided(tree: PyTree, count: Array) -> PyTree:
    return jax.tree.map(lambda leaf: leaf / count, tree)


@jax.jit
def _all_factors(sums: list[BlockSums], count: Array) -> list:
    return [factors_of(own, count) for own in sums]


def _kronecker_sums(
    batch: Examples, layout: Layout, leaves: Sequence[Array], passes: int | None
) -> list[BlockSums]:
    layout.require_like(batch.whole.layout)
    sums = _layer_sums(batch.whole, leaves, passes=passes)
    if all(sums):
        return sums
    squares = diagonals_in(batch, layout, leaves, [None if own else (None, None) for own in sums], passes)
    return [own or from_squares(fallback) for own, fallback in zip(sums, squares)]


@compiled
def _layer_sums(network: Network, leaves: Sequence[Array], *, passes: int | None) -> list[BlockSums]:
    backward, shape = summing(network, leaves), network.shapes.whitened
    key = jax.random.fold_in(network.keys[0], 1)

    def outputs(j: Array) -> list[dict[bool, Array]]:
        # Where examples affect each other, their own signs cancel the cross terms.
        cotangent = signs(jax.random.fold_in(key, j), shape)
        sums, _ = backward(cotangent if passes else cotangent * (jnp.arange(shape.shape[1]) == j))
        return [{flip: one.outputs / (passes or 1) for flip, one in own.items()} for own in sums]

    if passes == 1:
        return backward(signs(jax.random.fold_in(key, 0), shape))[0]
    # This pass finds the positions that count. Signs could cancel there, as for two equally likely classes.
    first, _ = backward(jax.random.normal(key, shape.shape, shape.dtype))
    totals = summed(outputs, jnp.arange(passes or shape.shape[1]))
    return [
        {flip: one._replace(outputs=total[flip]) for flip, one in own.items()}
        for own, total in zip(first, totals)
    ]
