"""The grouping factors of random effects, and the stand-ins through which a model reads the effects."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, cast

import jax
import numpy as np

from jaxest._arrays import Array
from jaxest._inputs.columns import Column, Derived
from jaxest._inputs.table import Table, option_column
from jaxest._inputs.wording import suggestion

_MOST_IN_A_GROUP = 200


class Effect(Derived):
    """Stands for the effect of each row's group. It is zero."""

    def __init__(self, factor: Any, shape: tuple[int, ...]) -> None:
        super().__init__(("z", factor), shape, functools.partial(np.zeros, shape))
        self.factor = factor

    @property
    def title(self) -> str:
        return f"z[{self.factor!r}]"


@dataclasses.dataclass(frozen=True, eq=False)
class ByFactor(Mapping):
    """What a function receives as `z`. An effect is taken when it is asked for."""

    names: tuple[Any, ...]
    take: Any

    def __getitem__(self, name: Any) -> Array:
        if name not in self.names:
            raise KeyError(
                f"The function reads z[{name!r}], which random= lacks. {suggestion(name, self.names)}"
            )
        return self.take(name)

    def __iter__(self) -> Any:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


jax.tree_util.register_pytree_node(
    ByFactor,
    lambda z: (list(z.values()), z.names),
    lambda names, values: cast(ByFactor, dict(zip(names, values))),
)


def read_random(random: Any) -> tuple[tuple[Any, tuple[int, ...]], ...]:
    if not isinstance(random, Mapping) or not random:
        raise TypeError('random= takes a dict from columns to shapes, such as {"herd": (), "subject": (2,)}.')
    shapes = {name: (shape,) if isinstance(shape, int) else shape for name, shape in random.items()}
    for name, shape in shapes.items():
        if not isinstance(shape, tuple | list) or not all(
            isinstance(n, int | np.integer) and n > 0 for n in shape
        ):
            raise TypeError(
                f"random= gives {name!r} the shape {shape!r}. Write () for one effect, or (2,) for two."
            )
        if math.prod(shape) > _MOST_IN_A_GROUP:
            raise ValueError(
                f"random= gives each group of {name!r} {math.prod(shape):,} effects, and the limit is "
                f"{_MOST_IN_A_GROUP}. Make them the levels of a nested factor."
            )
    return tuple((name, tuple(map(int, shape))) for name, shape in shapes.items())


def factor_title(name: Any) -> str:
    return ":".join(map(str, name)) if isinstance(name, tuple) else str(name)


def factor_labels(table: Table, name: Any) -> Column:
    """A tuple of columns labels their combinations."""
    if not isinstance(name, tuple):
        table.position(name, "random=")
        return option_column(table, table.raw[name], "random=", None)
    import pandas as pd

    columns = [factor_labels(table, own) for own in name]
    if any(column.traced for column in columns):
        raise TypeError("The combinations of several columns need concrete labels. Close over them.")
    codes = np.stack([column.codes(column.levels()) for column in columns], 1)
    is_known = ~np.isnan(codes).any(1)
    found, inverse = np.unique(codes[is_known].astype(int), axis=0, return_inverse=True)
    levels, joined = [column.levels() for column in columns], np.full(len(codes), -1)
    joined[is_known] = inverse
    labels = [":".join(str(own[i]) for own, i in zip(levels, combination)) for combination in found]
    return Column(factor_title(name), pd.Series(pd.Categorical.from_codes(joined, labels)))
