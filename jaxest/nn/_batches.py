"""A data set as the networks of its batches."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxest._arrays import Array, PyTree, is_traced
from jaxest._inputs.wording import check_count
from jaxest.nn._examples import Examples
from jaxest.nn._network import Batch, Model, keys_for, lengths_of


def batches_of(inputs: PyTree, targets: Any, mask: Any, batch_size: int | None) -> Iterator[Batch]:
    if batch_size is not None:
        check_count("batch_size", batch_size)
    for batch in _given(inputs, targets, mask):
        if batch.mask is not None and not is_traced(batch.mask) and not np.isin(batch.mask, [0, 1]).all():
            raise ValueError(
                "mask= holds values other than 0 and 1. It is 1 or True for the targets that count."
            )
        if batch_size is None:
            yield batch
            continue
        sizes = lengths_of(batch)
        if len(sizes) > 1:
            raise ValueError(
                f"batch_size= cuts every array along its first axis, but their lengths are {sorted(sizes)}. "
                "Pass an iterator of batches, or move what the examples share to context=."
            )
        for start in range(0, sizes.pop(), batch_size):
            rows = slice(start, start + batch_size)
            yield jax.tree.map(lambda leaf, rows=rows: leaf[rows] if np.ndim(leaf) else leaf, batch)


def _given(inputs: PyTree, targets: Any, mask: Any) -> Iterator[Batch]:
    if not _is_stream(inputs):
        yield Batch.of(inputs, targets, mask)
        return
    streams = {"targets": targets, "mask": mask}
    streams = {name: stream for name, stream in streams.items() if stream is not None}
    ended, count = object(), 0
    for one, *rest in itertools.zip_longest(inputs, *streams.values(), fillvalue=ended):
        if any(item is ended for item in (one, *rest)):
            raise ValueError(
                f"The inputs and the {' and '.join(streams)} must have the same number of batches."
            )
        yield Batch.of(one, **dict(zip(streams, rest)))
        count += 1
    if not count:
        raise ValueError("The inputs gave no batch. An iterator can be read only once, so make a new one.")


def _is_stream(inputs: PyTree) -> bool:
    return (
        jax.tree_util.all_leaves([inputs])
        and isinstance(inputs, Iterable)
        and not hasattr(inputs, "__array__")
        and not isinstance(inputs, str | Mapping)
    )


def networks(
    model: Model, params: PyTree, batches: Iterable[Batch], key: Array, *, singly: bool
) -> Iterator[Examples]:
    """Batches of one shape share a trace. `singly` adds that of one example, if the network needs it."""
    traced: dict[Any, Examples] = {}
    for number, given in enumerate(batches):
        # A batch may be kept, and a loader may fill one buffer again and again.
        batch = jax.tree.map(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, given)
        leaves, structure = jax.tree.flatten(batch)
        shapes = (structure, *((leaf.shape, leaf.dtype) for leaf in leaves))
        own_key = jax.random.fold_in(key, number)
        if shapes not in traced:
            whole = model.on(params, batch, own_key)
            is_needed = singly or not all(whole.sites.values())
            traced[shapes] = Examples.of(model, params, whole) if is_needed else Examples(whole, None)
        first = traced[shapes]
        yield Examples(
            dataclasses.replace(first.whole, batch=batch, keys=keys_for(batch, own_key)), first.single
        )
