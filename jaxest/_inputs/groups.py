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

_MOST_PADDING = 2**24


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Groups:
    members: Array
    """Each group's rows in their order, padded with copies of its last."""
    mask: Array

    @classmethod
    def of(cls, codes: Array, width: int) -> "Groups":
        """Traced codes give as many groups as there are rows, of which the last are empty."""
        xp = namespace(codes)
        sizes = jnp.bincount(codes, length=len(codes)) if is_traced(codes) else np.bincount(codes)
        places = (sizes.cumsum() - sizes)[:, None] + xp.minimum(np.arange(width), sizes[:, None] - 1)
        return cls(xp.argsort(codes, stable=True)[places], np.arange(width) < sizes[:, None])

    def require_constant(self, values: Array, title: str, positions: Callable = np.asarray) -> None:
        differing = self.members[values[self.members] != values[self.members[:, :1]]]
        if differing.size:
            raise ValueError(
                f"{title} differ within a group, in {rows_phrase(positions(np.unique(differing)))}. The "
                "group is the unit, so give all of its rows the same value."
            )

    def by_row(self) -> tuple[Array, Array]:
        """The group and the place of each real row, in the order of the data."""
        groups, places = np.nonzero(self.mask)
        order = np.argsort(self.members[groups, places])
        return groups[order], places[order]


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
    if count * width > max(_MOST_PADDING, 10 * n):
        remedy = (
            "Traced labels allow up to 4,096 rows: close over them instead"
            if column.traced
            else "Fit the large groups and the small ones as two parts"
        )
        raise ValueError(
            f"Padding {count:,} groups of {column.title} to {width:,} rows each is over the limit of ten "
            f"times the data, or 2^24 rows. {remedy}."
        )
    return width
