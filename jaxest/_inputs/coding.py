"""How raw columns become what the model reads: matrices from formulas, and codes from levels."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any, Self

import jax

from jaxest._inputs.columns import Column, Derived
from jaxest._inputs.formulas import Matrix


@dataclasses.dataclass(frozen=True)
class Coding:
    matrices: dict[str, Matrix] = dataclasses.field(default_factory=dict)
    levels: dict[Any, list[Any]] = dataclasses.field(default_factory=dict)

    @property
    def is_active(self) -> bool:
        return bool(self.matrices or self.levels)

    def codes(self, raw: Mapping[Any, Column]) -> dict[Any, Column]:
        return {
            name: Derived(name, raw[name].shape, functools.partial(raw[name].codes, levels))
            for name, levels in self.levels.items()
            if name in raw
        }

    def rebuilt(self, raw: Mapping[Any, Column], names: Iterable[str]) -> dict[Any, Column]:
        """Of the named matrices. One that the data bring is kept only if they lack its sources."""
        n = next((column.shape[0] for column in raw.values() if column.shape), 0)
        return {
            name: Derived(name, (n, len(matrix.terms)), functools.partial(matrix.rebuild, raw))
            for name in names
            if raw.keys() >= set((matrix := self.matrices[name]).sources) or name not in raw
        }


@jax.tree_util.register_pytree_node_class
class Design(dict):
    """A dict of columns, which remembers the formulas of its matrices and keeps them up to date."""

    def __init__(self, columns: Mapping[Any, Any], matrices: Mapping[str, Matrix]) -> None:
        super().__init__(columns)
        self.matrices = {name: matrix for name, matrix in matrices.items() if name in self}

    def update(self, *others: Any, **named: Any) -> None:
        changed = dict(*others, **named)
        columns = {name: Column(name, values) for name, values in [*dict.items(self), *changed.items()]}
        matrices = {
            name: matrix for name, matrix in self.matrices.items() if name in self and name not in changed
        }
        stale = {name: m.rebuild(columns) for name, m in matrices.items() if changed.keys() & set(m.sources)}
        super().update(changed | stale)
        self.matrices = matrices

    def __setitem__(self, name: Any, values: Any) -> None:
        self.update({name: values})

    def __ior__(self, other: Any) -> Self:
        self.update(other)
        return self

    def __or__(self, other: Any) -> "Design":
        return self.copy().__ior__(other)

    def copy(self) -> "Design":
        return Design(self, self.matrices)

    def __reduce__(self) -> tuple:
        return Design, (dict(self), self.matrices)

    def tree_flatten(self) -> tuple[list[Any], tuple]:
        """Only the numbers pass through a transformation."""
        numbers = {}
        for name, values in dict.items(self):
            column = Column(name, values)
            if isinstance(values, jax.Array) or not hasattr(values, "__len__"):
                numbers[name] = values
            elif column.is_numeric:
                numbers[name] = column.floats if column.raw.dtype == object else column.raw
        return list(numbers.values()), (tuple(numbers), tuple(self.matrices.items()))

    @classmethod
    def tree_unflatten(cls, held: tuple, values: Any) -> "Design":
        return cls(dict(zip(held[0], values)), dict(held[1]))
