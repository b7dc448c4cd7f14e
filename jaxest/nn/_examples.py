"""Each example's own gradients, for exact diagonals, corrected eigenvalues and predictive covariances."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxest._arrays import Array, PyTree, cond
from jaxest.nn._blocks import Block, Layout
from jaxest.nn._compiling import compiled
from jaxest.nn._discovery import Site
from jaxest.nn._factors import with_bias
from jaxest.nn._network import Batch, Model, Network
from jaxest.nn._probes import probed
from jaxest.nn._stacks import einsum, times
from jaxest.nn._trees import stacked, summed

_CHUNK_NUMBERS = 2**23

Bases = Sequence[tuple[Array | None, Array | None] | None]
"""For each block, the axes to use for its inputs and its outputs. None leaves the block out."""
Gradient = Array | tuple[Array, Array]
"""A stack of matrices, or the two vectors whose outer product each is."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Examples:
    """A batch, and the same network traced on one example where that can be done.

    One example at a time is right only if the others do not affect it, as they do under batch norm in
    training, and if no dropout mask depends on its place. Otherwise each needs a backward pass through the
    whole batch.
    """

    whole: Network
    single: Network | None

    @classmethod
    def of(cls, model: Model, params: PyTree, whole: Network) -> "Examples":
        count, directions = whole.shapes.whitened.shape
        try:
            single = model.on(params, _row(whole.batch, count, 0), whole.keys[0])
        except Exception:  # the whole batch traces, so the network is written for that size
            return cls(whole, None)
        return cls(whole, single if single.shapes.whitened.shape == (1, directions) else None)

    def run(self, fn: Callable[["Examples"], PyTree], leaves: Sequence[Array]) -> PyTree:
        """`fn` of these examples, without the single one's network if that gives other answers."""
        if self.single is None:
            return fn(self)
        return cond(_are_separate(self, leaves), lambda: fn(self), lambda: fn(Examples(self.whole, None)))

    def one(self, i: Array) -> Network:
        assert self.single is not None
        batch = _row(self.whole.batch, self.whole.shapes.whitened.shape[0], i)
        return dataclasses.replace(self.single, batch=batch, keys=self.whole.keys[i][None])

    def outer_products(self, layout: Layout) -> dict[Block, Site]:
        """The blocks whose gradient for one example is a g'."""
        if self.single is None:
            return {}
        return {
            block: sites[0]
            for block, sites in self.single.sites.items()
            if block in layout.blocks and len(sites) == 1 and _has_one_position(sites[0])
        }

    def gradients(self, layout: Layout, leaves: Sequence[Array], bases: Bases) -> Callable[[Array], Callable]:
        """Takes an example's number and then its cotangent, and gives the blocks' gradients in the bases."""
        outer = self.outer_products(layout)
        summaries = {site: functools.partial(_vectors, block, site) for block, site in outer.items()}
        whole = probed(self.whole, leaves, {}) if self.single is None else None
        shape = self.whole.shapes.whitened

        def of_example(i: Array) -> Callable[[Array], list[Gradient | None]]:
            backward = whole or probed(self.one(i), leaves, summaries)

            def of_cotangent(cotangent: Array) -> list[Gradient | None]:
                found, gradient = backward(
                    jnp.zeros(shape.shape, shape.dtype).at[i].set(cotangent) if whole else cotangent[None]
                )
                return [
                    basis
                    and _rotated(found[outer[block]] if block in outer else block.take(gradient), *basis)
                    for block, basis in zip(layout.blocks, bases)
                ]

            return of_cotangent

        return of_example

    def chunk(self, layout: Layout, bases: Bases, cotangents: int = 1) -> int:
        """How many examples to take at once."""
        outer = self.outer_products(layout)
        held = sum(
            block.weights.size for block, basis in zip(layout.blocks, bases) if basis and block not in outer
        )
        numbers = cotangents * (held + (self.single or self.whole).footprint)
        count = self.whole.shapes.whitened.shape[0]
        return -(-count // -(-count // max(1, _CHUNK_NUMBERS // numbers)))


def _row(batch: Batch, count: int, i: Any) -> Batch:
    """An array of another length is shared by the examples."""
    return jax.tree.map(lambda leaf: leaf[i][None] if leaf.shape[:1] == (count,) else leaf, batch)


def _has_one_position(site: Site) -> bool:
    return (
        site.use.kind in ("dense", "convolution") and site.use.outputs.sizes[1] == 1 and not site.is_recurrent
    )


def _vectors(block: Block, site: Site, a: Array, g: Array) -> tuple[Array, Array]:
    return with_bias(block, site, a)[:, 0], g[:, 0]


def _rotated(gradient: Gradient, left: Array | None, right: Array | None) -> Gradient:
    if not isinstance(gradient, tuple):
        return times(left, gradient, right)
    return times(left, gradient[0][..., None], None)[..., 0], times(None, gradient[1][:, None], right)[:, 0]


@jax.jit
def _are_separate(examples: Examples, leaves: Sequence[Array]) -> Array:
    """Whether the outputs agree.

    The parameters are moved a little, since a layer that starts at zero hides all.
    """
    wobble = [jnp.sin(jnp.arange(leaf.size, dtype=leaf.dtype) * 2.4).reshape(leaf.shape) for leaf in leaves]
    leaves = [jnp.where(leaf.any(), leaf, 0.1 * shift) for leaf, shift in zip(leaves, wobble)]
    count = examples.whole.shapes.whitened.shape[0]
    apart = jax.vmap(lambda i: examples.one(i)(leaves).outputs)(jnp.arange(count))
    eps = examples.whole.parameters.eps
    agree = jnp.array(True)
    for each, together in zip(jax.tree.leaves(apart), jax.tree.leaves(examples.whole(leaves).outputs)):
        if each.size not in (together.size, count * together.size):
            return jnp.array(False)
        each, together = (
            jnp.nan_to_num(x.reshape(-1, together.size) * 1.0, posinf=0, neginf=0) for x in (each, together)
        )
        agree &= abs(each - together).max() <= eps**0.5 * together.std() + eps * abs(together).max()
    return agree


def diagonals_in(
    examples: Examples, layout: Layout, leaves: Sequence[Array], bases: Bases, samples: int | None
) -> list[Array]:
    """The diagonal of the batch's summed information in the bases: exact, or the mean of random passes."""
    return examples.run(
        lambda examples: _summed_squares(examples, leaves, bases, layout=layout, samples=samples), leaves
    )


def quadratic_forms(
    examples: Examples, layout: Layout, leaves: Sequence[Array], bases: Bases, weights: Sequence[Array]
) -> Array:
    """J W J' for each example, where W is diagonal in the bases."""
    return examples.run(
        lambda examples: _quadratic_forms(examples, leaves, bases, weights, layout=layout), leaves
    )


@compiled
def _summed_squares(
    examples: Examples, leaves: Sequence[Array], bases: Bases, *, layout: Layout, samples: int | None
) -> list[Array | None]:
    shape, key = examples.whole.shapes.whitened, jax.random.fold_in(examples.whole.keys[0], 2)
    (count, directions), size = shape.shape, examples.chunk(layout, bases)
    gradients, passes = examples.gradients(layout, leaves, bases), samples or directions

    def of_example(i: Array) -> PyTree:
        backward = gradients(jnp.minimum(i, count - 1))

        def squares(j: Array) -> PyTree:
            if samples is None:
                cotangent = jax.nn.one_hot(j, directions, dtype=shape.dtype)
            else:
                own_key = jax.random.fold_in(key, i * samples + j)
                cotangent = jax.random.rademacher(own_key, (directions,), shape.dtype) / samples**0.5
            return jax.tree.map(jnp.square, backward(cotangent * (i < count)))

        return summed(squares, jnp.arange(passes))

    def over_examples(squares: Gradient | None) -> Array | None:
        if isinstance(squares, tuple):
            return einsum("nsi,nso->sio", *squares) / passes
        return None if squares is None else squares.sum(0)

    def of_chunk(numbers: Array) -> list[Array | None]:
        return list(map(over_examples, jax.vmap(of_example)(numbers)))

    return summed(of_chunk, jnp.arange(-(-count // size) * size).reshape(-1, size))


@compiled
def _quadratic_forms(
    examples: Examples, leaves: Sequence[Array], bases: Bases, weights: Sequence[Array], *, layout: Layout
) -> Array:
    shape = examples.whole.shapes.whitened
    (count, directions), gradients = shape.shape, examples.gradients(layout, leaves, bases)

    def form(rows: Gradient, weight: Array) -> Array:
        if not isinstance(rows, tuple):
            return einsum("csio,dsio->cd", rows * weight, rows)
        a, g = rows
        return einsum("cso,dso->cd", g * einsum("si,sio->so", a[0] ** 2, weight), g)

    def of_example(i: Array) -> Array:
        return sum(map(form, jax.vmap(gradients(i))(jnp.eye(directions, dtype=shape.dtype)), weights))

    return stacked(of_example, count, examples.chunk(layout, bases, directions))
