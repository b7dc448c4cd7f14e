"""Rows gathered into groups of one width, for models with one term a group."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxest._arrays import Array, is_traced, namespace
from jaxest._inputs.columns import Column, Derived
from jaxest._inputs.table import Table
from jaxest._inputs.wording import rows_phrase

_LIMIT = "which is over the limit of ten times the data, or 2^24 rows"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Groups:
    rows: Array
    """Each group's rows in turn."""
    sizes: Array
    width: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, codes: Array, width: int, count: int = 0) -> "Groups":
        """Traced codes give as many groups as there are rows, of which the last are empty."""
        sizes = (
            jnp.bincount(codes, length=len(codes))
            if is_traced(codes)
            else np.bincount(codes, minlength=count)
        )
        return cls(namespace(codes).argsort(codes, stable=True), sizes, width)

    @property
    def starts(self) -> Array:
        return self.sizes.cumsum() - self.sizes

    @property
    def mask(self) -> Array:
        """Marks the real rows, once the groups are padded to one width."""
        if _is_too_padded(len(self.sizes), self.width, len(self.rows)):
            raise ValueError(
                f"A function of every part's groups would pad {len(self.sizes):,} of them to {self.width:,} "
                f"rows, {_LIMIT}. Call .predict() on one part's data at a time."
            )
        return np.arange(self.width) < self.sizes[:, None]

    @property
    def members(self) -> Array:
        """Each group's rows in their order, padded with copies of its last."""
        xp = namespace(self)
        places = xp.where(self.mask, np.arange(self.width), self.sizes[:, None] - 1)
        return xp.asarray(self.rows)[self.starts[:, None] + places]

    def require_constant(self, values: Array, title: str, positions: Callable = np.asarray) -> None:
        differing = self.rows[values[self.rows] != values[self.rows[self.starts]].repeat(self.sizes)]
        if differing.size:
            raise ValueError(
                f"{title} differ within a group, in {rows_phrase(positions(np.unique(differing)))}. The "
                "group is the unit, so give all of its rows the same value."
            )

    def by_row(self) -> tuple[Array, Array]:
        """The group and the place of each row, in the order of the data."""
        order = np.argsort(self.rows)
        groups = np.arange(len(self.sizes)).repeat(self.sizes)[order]
        return groups, order - self.starts[groups]


class PaddedWithFirst(Groups):
    @property
    def members(self) -> Array:
        return np.where(self.mask, super().members, self.rows[self.starts, None])


class Mask(Derived):
    """Stands in the row for the marks of a group's real rows."""


def with_mask(table: Table, n: int) -> Table:
    if "mask" in table.raw:
        raise ValueError('With group=, row["mask"] marks the real rows. Rename the column of that name.')
    return table.with_columns({"mask": Mask("mask", (n,), lambda: np.ones(n, bool))})


def group_width(column: Column) -> int:
    """The size of the largest group, to which all are padded."""
    import pandas as pd

    n = count = width = column.shape[0]
    if not column.traced:
        sizes = np.bincount(pd.factorize(column.labels)[0] + 1, minlength=2)[1:]
        count, width = len(sizes), max(int(sizes.max()), 1)
    if _is_too_padded(count, width, n):
        remedy = (
            "Traced labels allow up to 4,096 rows: close over them instead"
            if column.traced
            else "Fit the large groups and the small ones as two parts"
        )
        raise ValueError(
            f"The {count:,} groups of {column.title} would be padded to {width:,} rows each, {_LIMIT}. "
            f"{remedy}."
        )
    return width


def _is_too_padded(count: int, width: int, n: int) -> bool:
    return count * width > max(2**24, 10 * n)
