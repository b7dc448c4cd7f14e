"""Meshes whose axes are explicit, on which JAX wants every product's sharding to be spelt out."""

from collections.abc import Callable

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxest._arrays import Array, PyTree


def with_automatic_axes(fn: Callable[..., PyTree], *trees: PyTree) -> PyTree:
    """`fn` of the trees, with the sharding left to the compiler. Each device gets all of the result."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.manual_axes:
        raise TypeError(
            "Inside shard_map or pmap, each device would step by its own part of the batch. Call the "
            "step under jax.jit, with a batch that jax.device_put has sharded."
        )
    if not mesh.explicit_axes:
        return fn(*trees)
    leaves, structure = jax.tree.flatten(trees)

    def of_arrays(arrays: dict[int, Array]) -> PyTree:
        return fn(*jax.tree.unflatten(structure, [arrays.get(i, leaf) for i, leaf in enumerate(leaves)]))

    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}
    return jax.sharding.auto_axes(of_arrays, out_sharding=PartitionSpec())(arrays)


def gathered(array: Array) -> Array:
    """Whole on each device, if it is split over an explicit axis."""
    sharding = jax.typeof(array).sharding
    return jax.reshard(array, NamedSharding(sharding.mesh, PartitionSpec())) if any(sharding.spec) else array
