"""Rows that are too many to copy to one device. They stay where the user has them, and go over in pieces."""

import zlib
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from jaxest._arrays import Array, transformed
from jaxest._tracing import devices
from jaxest._tracing.blocks import on_cpu


def must_stream(size: int) -> bool:
    """For columns of that many bytes. On a CPU a copy would double the memory in use."""
    return (
        size > 2**16
        and not transformed()
        and size > min(devices.memory() // 4, 2**29 if on_cpu() else np.inf)
    )


@jax.tree_util.register_pytree_node_class
class Stream:
    """It does not enter compiled code, which gets whole columns."""

    def __init__(self, columns: Sequence[Array]) -> None:
        n, memory, count = len(columns[0]), devices.memory(), jax.local_device_count()
        self._columns, self.size = columns, sum(column.nbytes for column in columns)
        self._length = -(-n // max(-(-self.size // min(memory // 32, 2**24 if on_cpu() else 2**30)), 1))
        self._checksums = [_checksum(column) for column in columns]
        self._kept: dict[int, tuple] | None = {} if not on_cpu() and self.size < count * memory // 2 else None
        """If the devices can hold the rows between them, each keeps its pieces."""

    def pieces(self, weights: Array) -> Iterator[tuple[tuple, Array, int]]:
        """Columns and weights for each device in turn, and how many rows are repeats, at weight zero."""
        n, length, places = len(weights), self._length, jax.local_devices()
        for i, first in enumerate(range(0, n, length)):
            start, device = min(first, n - length), places[i % len(places)]
            if self._kept is None or (columns := self._kept.get(i)) is None:
                columns = jax.device_put(
                    tuple(column[start : start + length] for column in self._columns), device
                )
                if self._kept is not None:
                    self._kept[i] = columns
            own = np.where(np.arange(start, start + length) < first, 0.0, weights[start : start + length])
            yield columns, own, first - start

    def require_unchanged(self) -> None:
        if [_checksum(column) for column in self._columns] != self._checksums:
            raise ValueError(
                "The data have been changed in place since the fit, which keeps no copy of columns this "
                "large. Fit again, and change a copy next time."
            )

    def tree_flatten(self) -> tuple[tuple[()], None]:
        return (), None

    @classmethod
    def tree_unflatten(cls, *_: object) -> None:
        return None


def _checksum(column: Array) -> tuple[int, int]:
    """The sum of the bits shows an edit, and a sample of the rows a new order."""
    total = column.view(f"u{column.itemsize}").sum(dtype=np.uint64)
    return int(total), zlib.crc32(column[:: max(1, len(column) // 4096)].tobytes())
