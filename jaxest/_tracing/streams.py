"""Many rows, taken in pieces: on all of a CPU's cores, or because one device cannot hold them."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from jaxest._arrays import Array, to_host, transformed
from jaxest._tracing import devices
from jaxest._tracing.blocks import on_cpu
from jaxest._tracing.scope import float64


def must_stream(size: int) -> bool:
    """For columns of that many bytes. On a CPU a copy would double the memory in use."""
    return (
        size > 2**16
        and not transformed()
        and size > min(devices.memory() // 4, 2**29 if on_cpu() else np.inf)
    )


@jax.tree_util.register_pytree_node_class
class Pieces:
    """Rows in pieces of one length. They do not enter compiled code, which gets whole columns."""

    def __init__(self, columns: Sequence[Array], length: int) -> None:
        self._columns, self._length = columns, length

    def _piece(self, rows: slice, number: int) -> tuple:
        return tuple(column[rows] for column in self._columns)

    def map[T](
        self, fn: Callable[[tuple, Array, int], T], weights: Array, *, in_turn: bool
    ) -> Iterator[tuple[T, int]]:
        """`fn(columns, weights, number)` of each piece, and how many rows are repeats, at weight zero."""
        n, length, places = len(weights), self._length, jax.local_devices()

        @float64
        def of_piece(number: int) -> tuple[T, int]:
            start = min(number * length, n - length)
            rows, repeats = slice(start, start + length), number * length - start
            own = np.where(np.arange(length) < repeats, 0.0, weights[rows]) if repeats else weights[rows]
            return to_host(fn(self._piece(rows, number), own, number)), repeats

        pool = ThreadPoolExecutor(1 if in_turn else devices.cores() if on_cpu() else len(places) + 1)
        try:
            yield from pool.map(of_piece, range(-(-n // length)))
        finally:
            pool.shutdown(cancel_futures=True)

    def tree_flatten(self) -> tuple[tuple[()], None]:
        return (), None

    @classmethod
    def tree_unflatten(cls, *_: object) -> None:
        return None


@jax.tree_util.register_pytree_node_class
class Stream(Pieces):
    """Of the user's own columns, which are too large to copy."""

    def __init__(self, columns: Sequence[Array]) -> None:
        n, self.size = len(columns[0]), sum(column.nbytes for column in columns)
        count = -(-self.size // min(devices.memory() // 32, 2**24 if on_cpu() else 2**30))
        super().__init__(columns, -(-n // max(count, 1)))
        self._checksums = [_checksum(column) for column in columns]
        self._kept: dict[int, tuple] = {}

    def _piece(self, rows: slice, number: int) -> tuple:
        """If the accelerators can hold the rows between them, each keeps its pieces."""
        if on_cpu():
            return super()._piece(rows, number)
        if (columns := self._kept.get(number)) is None:
            places = jax.local_devices()
            columns = jax.device_put(super()._piece(rows, number), places[number % len(places)])
            if self.size < len(places) * devices.memory() // 2:
                self._kept[number] = columns
        return columns

    def require_unchanged(self) -> None:
        if [_checksum(column) for column in self._columns] != self._checksums:
            raise ValueError(
                "The data have been changed in place since the fit, which keeps no copy of columns this "
                "large. Fit again, and change a copy next time."
            )


def _checksum(column: Array) -> tuple[int, int]:
    """The sum of the bits shows an edit, and a sample of the rows a new order."""
    total = column.view(f"u{column.itemsize}").sum(dtype=np.uint64)
    return int(total), zlib.crc32(column[:: max(1, len(column) // 4096)].tobytes())
