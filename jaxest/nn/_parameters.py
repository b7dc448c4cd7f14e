"""A network's parameters as a list of arrays, and back."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxest._arrays import Array, PyTree


@dataclasses.dataclass(frozen=True)
class Parameters:
    """The floating-point leaves of a pytree.

    Its other leaves, such as counters and functions, are not trained.
    """

    structure: Any
    places: tuple[int, ...]
    names: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[Any, ...]

    @classmethod
    def of(cls, params: PyTree) -> tuple["Parameters", list[Array]]:
        keyed, structure = jax.tree.flatten_with_path(params)
        places = tuple(_trained(params))
        if not places:
            raise TypeError(
                "The parameters hold no floating-point array. Pass the pytree that `apply` takes first."
            )
        names = (jax.tree_util.keystr(keyed[i][0], simple=True, separator=".") for i in places)
        leaves = [jnp.asarray(keyed[i][1]) for i in places]
        return cls(
            structure,
            places,
            tuple(name.removesuffix(".value") or "params" for name in names),
            tuple(leaf.shape for leaf in leaves),
            tuple(leaf.dtype for leaf in leaves),
        ), leaves

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    @property
    def precision(self) -> Any:
        """Of the curvature. Half precision cannot be factorised, so it is raised to single."""
        return jnp.result_type(jnp.float32, *self.dtypes)

    @property
    def eps(self) -> float:
        """The rounding error of the coarsest parameter."""
        return max(float(jnp.finfo(dtype).eps) for dtype in self.dtypes)

    def read(self, tree: PyTree, name: str) -> list[Array]:
        """The leaves of a pytree that is shaped like the parameters, in the curvature's precision."""
        found = jax.tree.leaves(tree)
        leaves = found if len(found) == len(self.places) else [found[i] for i in _trained(tree)]
        if len(leaves) != len(self.places):
            raise ValueError(
                f"{name} has {len(leaves)} arrays, but the parameters have {len(self.places)}. "
                "Pass a pytree that is shaped like the parameters."
            )
        for leaf, shape, label in zip(leaves, self.shapes, self.names):
            if np.shape(leaf) != shape:
                raise ValueError(
                    f"{name} has shape {np.shape(leaf)} at `{label}`, where the parameter has {shape}."
                )
        return [jnp.asarray(leaf, self.precision) for leaf in leaves]

    def build(self, leaves: Sequence[Array], rest: PyTree = None, *, cast: bool = True) -> PyTree:
        """A pytree of the leaves. What is not trained comes from `rest`, or is None."""
        every = [None] * self.structure.num_leaves if rest is None else jax.tree.leaves(rest)
        for place, leaf, dtype in zip(self.places, leaves, self.dtypes, strict=True):
            every[place] = leaf.astype(dtype) if cast else leaf
        return self.structure.unflatten(every)


def _trained(tree: PyTree) -> list[int]:
    """In a module, a Python float is a setting, such as a dropout rate."""
    marks = [
        jnp.issubdtype(leaf.dtype, jnp.floating)
        if hasattr(leaf, "dtype")
        else isinstance(leaf, float) and not callable(node)
        for node in jax.tree.leaves(tree, is_leaf=callable)
        for leaf in jax.tree.leaves(node)
    ]
    return [i for i, is_trained in enumerate(marks) if is_trained]
