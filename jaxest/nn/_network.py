"""A network and its likelihood on one batch, captured as a program."""

import dataclasses
import functools
import math
from collections import UserDict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxest._arrays import Array, PyTree
from jaxest._tracing.capture import Captured, capture_as_it_is
from jaxest._tracing.jaxprs import aval, evaluate
from jaxest.nn._blocks import Block, Layout, lay_out
from jaxest.nn._discovery import Site
from jaxest.nn._likelihoods import Distribution, Law, Likelihood, check_likelihood, law_of
from jaxest.nn._parameters import Parameters
from jaxest.nn._sharding import gathered


class Batch(NamedTuple):
    inputs: PyTree
    targets: Array | None = None
    mask: Array | None = None

    @classmethod
    def of(cls, inputs: PyTree, targets: Any = None, mask: Any = None) -> "Batch":
        """With arrays in place of frames, and of lists of numbers."""
        inputs = dict(inputs) if isinstance(inputs, UserDict) else inputs
        inputs = jax.tree.map(_as_array, inputs, is_leaf=_is_list_of_numbers)
        if not (lengths := lengths_of(inputs)):
            raise TypeError("The inputs hold no array. Pass a batch, with the examples on the first axis.")
        if 0 in lengths:
            raise ValueError("A batch has no examples. Leave it out.")
        return cls(inputs, *(None if given is None else _as_array(given) for given in (targets, mask)))


def _is_list_of_numbers(node: Any) -> bool:
    return isinstance(node, list) and all(np.isscalar(leaf) for leaf in jax.tree.leaves(node))


def _as_array(given: Any) -> Array:
    array = gathered(given) if isinstance(given, jax.Array) else np.asarray(given)
    if isinstance(array, np.ndarray) and array.dtype.kind in "OUSMm":
        raise TypeError(
            f"A batch holds values of type {array.dtype}. Convert them to numbers or integer codes."
        )
    return array


class Heads(NamedTuple):
    whitened: Array
    """Shaped (examples, directions).

    The Fisher information summed over the batch is J'J, for its Jacobian.
    """
    losses: Array
    """Each target's negative log-likelihood."""
    weights: Array
    """Each target's, from the mask."""
    outputs: PyTree

    @property
    def examples(self) -> Array:
        """The number that are not wholly masked."""
        return (self.weights != 0).reshape(len(self.weights), -1).any(1).sum().astype(self.whitened.dtype)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Network:
    """A function from the leaves of the parameters to `Heads`."""

    captured: Captured
    batch: Batch
    keys: Array
    """At least one for each example, for a likelihood whose information is estimated by draws."""
    parameters: Parameters = dataclasses.field(metadata={"static": True})
    structure: Any = dataclasses.field(metadata={"static": True})
    is_estimated: bool = dataclasses.field(metadata={"static": True})
    is_empirical: bool = dataclasses.field(metadata={"static": True})

    @property
    def shapes(self) -> Heads:
        return self.structure.unflatten(self.captured.program.closed.out_avals)

    @property
    def layout(self) -> Layout:
        return lay_out(self.captured.program, self.parameters)[0]

    @property
    def sites(self) -> dict[Block, list[Site]]:
        """Where the trace uses each block. A fallback has none."""
        return dict(zip(self.layout.blocks, lay_out(self.captured.program, self.parameters)[1]))

    @property
    def footprint(self) -> int:
        """About how many numbers a pass holds."""
        return sum(aval(var).size for eqn in self.captured.program.closed.eqns for var in eqn.outvars)

    def arguments(self, leaves: Sequence[Array]) -> list[Array]:
        own = [leaf.astype(dtype) for leaf, dtype in zip(leaves, self.parameters.dtypes, strict=True)]
        return [*self.captured.closure, *own, *jax.tree.leaves(self.batch), self.keys[0]]

    def __call__(self, leaves: Sequence[Array]) -> Heads:
        return self.structure.unflatten(evaluate(self.captured.program.closed, self.arguments(leaves)))

    def linearised(self, leaves: Sequence[Array]) -> tuple[Heads, Callable, Callable]:
        """The heads, a product with their Jacobian, and one with its transpose.

        Both are for the whitened outputs and the summed loss.
        """

        def moving(leaves: list[Array]) -> tuple[tuple[Array, Array], Heads]:
            heads = self(leaves)
            return (heads.whitened, heads.losses.sum()), heads

        value, transpose, heads = jax.vjp(moving, list(leaves), has_aux=True)
        # Transposing twice also serves a network with a `custom_vjp`, which has no forward mode.
        push = jax.vjp(lambda cotangents: transpose(cotangents)[0], value)[1]

        def pull(whitened: Array | None, loss: Any = 0) -> list[Array]:
            whitened = jnp.zeros_like(value[0]) if whitened is None else whitened
            return transpose((whitened, jnp.asarray(loss, value[1].dtype)))[0]

        return heads, lambda v: push(list(v))[0], pull


@dataclasses.dataclass(frozen=True)
class Model:
    """What the user gave. Each `on` traces it again, so that nothing goes stale."""

    apply: Callable
    likelihood: Likelihood
    context: Any = None
    whiten: Callable[[Heads], Array] | None = None
    """Gives what stands in for the likelihood's whitened outputs."""

    def __post_init__(self) -> None:
        if not callable(self.apply):
            raise TypeError(f"`apply` is a function of (params, inputs), not a {type(self.apply).__name__}.")
        check_likelihood(self.likelihood)

    def outputs(self, params: PyTree, inputs: PyTree) -> PyTree:
        return (
            self.apply(params, inputs) if self.context is None else self.apply(params, inputs, self.context)
        )

    def on(self, params: PyTree, batch: Batch, key: Array) -> Network:
        parameters, leaves = Parameters.of(params)
        keys, laws = keys_for(batch, key), []

        def heads(leaves: list[Array], batch: Batch, key: Array) -> Heads:
            outputs = self.outputs(parameters.build(leaves, params), batch.inputs)
            outputs = jax.tree.map(functools.partial(_in_precision, parameters.precision), outputs)
            if _may_be_squeezed(outputs, batch):
                outputs = jax.tree.map(lambda leaf: leaf if leaf.shape[:1] == (1,) else leaf[None], outputs)
            laws.append(law := law_of(self.likelihood, outputs))
            heads = _heads(law, batch, key, outputs, parameters.precision)
            whitened = heads.whitened if self.whiten is None else self.whiten(heads)
            return heads._replace(whitened=whitened.reshape(law.shape[0], -1))

        closed, shapes = jax.make_jaxpr(heads, return_shape=True)(leaves, batch, keys[0])
        is_estimated = self.whiten is None and isinstance(laws[0], Distribution) and laws[0].is_estimated
        captured = capture_as_it_is(closed, with_literals=True)
        return Network(
            captured,
            batch,
            keys,
            parameters,
            jax.tree.structure(shapes),
            is_estimated,
            self.whiten is not None,
        )


def keys_for(batch: Batch, key: Array) -> Array:
    return jax.random.split(key, max(lengths_of(batch.inputs)))


def lengths_of(tree: PyTree) -> set[int]:
    """Of the arrays' first axes."""
    return {len(leaf) for leaf in jax.tree.leaves(tree) if np.ndim(leaf)}


def _may_be_squeezed(outputs: PyTree, batch: Batch) -> bool:
    """Whether there is one example, whose axis the network may have dropped.

    An input of length 1 is shared by several examples if the outputs are as long as another input.
    """
    lengths = lengths_of(batch.inputs)
    return 1 in lengths and lengths_of(outputs) & lengths <= {1}


def _in_precision(precision: Any, output: Array) -> Array:
    output = jnp.asarray(output)
    return output.astype(precision) if jnp.issubdtype(output.dtype, jnp.floating) else output


def _heads(law: Law, batch: Batch, key: Array, outputs: PyTree, precision: Any) -> Heads:
    whitened = law.whitened(key).astype(precision)
    weights, targets = jnp.ones(law.shape, precision), batch.targets
    if batch.mask is not None:
        weights = _broadcast_mask(batch.mask, law.shape).astype(precision)
        whitened = jnp.where(weights[..., None] != 0, whitened, 0) * jnp.sqrt(weights)[..., None]
    if targets is None:
        return Heads(whitened, jnp.zeros_like(weights), weights, outputs)
    if batch.mask is not None and targets.size % weights.size == 0:
        # A masked target may be NaN, or a label such as -100, and must not reach a derivative.
        counted = jnp.repeat(weights.ravel() != 0, targets.size // weights.size).reshape(targets.shape)
        targets = jnp.where(
            counted, targets, jnp.broadcast_to(law.any_target, targets.shape).astype(targets.dtype)
        )
    losses = jnp.where(weights != 0, -weights * law.log_prob(targets), 0).astype(precision)
    return Heads(whitened, losses, weights, outputs)


def _broadcast_mask(mask: Array, shape: tuple[int, ...]) -> Array:
    """A mask's axes are the targets' first ones."""
    sizes = (*mask.shape, *[1] * len(shape))
    if (
        not mask.ndim
        or math.prod(sizes[len(shape) :]) != 1
        or any(m not in (1, n) for m, n in zip(sizes, shape))
    ):
        raise ValueError(
            f"The mask has shape {mask.shape}, but must have the first axes of the targets, {shape}."
        )
    return jnp.broadcast_to(mask.reshape(sizes[: len(shape)]), shape)
