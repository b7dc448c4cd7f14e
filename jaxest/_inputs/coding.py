"""How raw columns become what the model reads: matrices from formulas, and codes from levels."""

import dataclasses
import functools
import re
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxest._arrays import Array
from jaxest._inputs.columns import Column, Derived
from jaxest._inputs.wording import listing, rows_phrase, suggestion


@dataclasses.dataclass(frozen=True, eq=False)
class Matrix:
    """A formula with the state that it learnt: levels, centres, knots."""

    formula: str
    spec: Any
    context: Mapping[str, Any]
    sources: tuple[str, ...]

    @classmethod
    def learn(cls, formula: str, columns: Mapping[Any, Column], context: Mapping[str, Any]) -> "Matrix":
        import formulaic

        named = [name for name in columns if _mentions(formula, name) and len(columns[name].shape) == 1]
        frame = _frame(columns, named)

        def spec_on(rows: Any) -> Any:
            for name in rows.select_dtypes("category"):
                rows = rows.assign(**{name: rows[name].cat.remove_unused_categories()})
            try:
                with np.errstate(all="ignore"):
                    return formulaic.model_matrix(
                        formula, rows, context=context, na_action="ignore"
                    ).model_spec
            except formulaic.errors.FormulaicError as error:
                unknown = re.search(r"name '(\w+)' is not defined|`(\w+)` is not present", str(error))
                hint = suggestion(unknown[1] or unknown[2], columns) if unknown else ""
                raise ValueError(f"The formula {formula!r} cannot be built. {error} {hint}") from error

        if not len(complete := frame.dropna()):
            raise ValueError(f"No row has all of {listing(named)}, which the formula {formula!r} names.")
        spec = spec_on(complete)
        if not isinstance(spec, formulaic.ModelSpec):
            raise ValueError(f"{formula!r} has several parts. Give jx.design a right-hand side alone.")
        sources = [name for name in named if _is_among(name, spec.variables)]
        if sources != named:  # a quoted word is also a column's name
            spec = spec_on(frame[sources].dropna())
        return cls(formula, spec, context, tuple(sources))

    @property
    def terms(self) -> list[str]:
        return list(self.spec.column_names)

    def is_categorical(self, source: str) -> bool:
        factors = [f for f, variables in self.spec.factor_variables.items() if _is_among(source, variables)]
        kinds = [self.spec.encoder_state.get(factor.expr, [None])[0] for factor in factors]
        return any(getattr(kind, "value", None) == "categorical" for kind in kinds)

    def build(self, columns: Mapping[Any, Column]) -> Array:
        """A row with a missing source is NaN. Formulaic would code a missing level as the reference."""
        from formulaic.errors import DataMismatchWarning, FormulaicError

        for name in self.sources:
            if name not in columns:
                raise ValueError(f"The data lack {name!r}, which the formula {self.formula!r} needs. Add it.")
        frame = _frame(columns, self.sources)
        complete = frame.notna().all(axis=1).to_numpy()
        rows = frame[complete].astype(dict.fromkeys(frame.select_dtypes("category"), object))
        for name, (_, state) in self.spec.encoder_state.items():
            if (source := re.sub(r"^C\((\w+)[,)].*", r"\1", name)) in frame and "categories" in state:
                columns[source].codes(list(state["categories"]))  # raises for a level that is new
        values = np.full((len(frame), len(self.terms)), np.nan)
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("error", DataMismatchWarning)
            try:
                values[complete] = np.asarray(self.spec.get_model_matrix(rows, context=self.context), float)
            except (DataMismatchWarning, FormulaicError) as error:
                raise ValueError(f"The formula {self.formula!r} does not fit these data. {error}") from error
        if (spoilt := np.argwhere(~np.isfinite(values) & complete[:, None])).size:
            (row, term), where = spoilt[0], rows_phrase(np.unique(spoilt[:, 0]))
            raise ValueError(
                f"The term {self.terms[term]} is {values[row, term]} in {where}. Change it, or drop those "
                "rows."
            )
        return values


def _mentions(formula: str, name: Any) -> bool:
    return isinstance(name, str) and bool(re.search(rf"(?<![\w.]){re.escape(name)}(?![\w(])", formula))


def _is_among(name: str, variables: Any) -> bool:
    """Formulaic lists `x.abs()` as the variable "x.abs"."""
    return any(variable == name or variable.startswith(f"{name}.") for variable in variables)


def _frame(columns: Mapping[Any, Column], names: Any) -> Any:
    import pandas as pd

    lengths = {columns[name].shape[0] for name in names} or {next(iter(columns.values())).shape[0]}
    if len(lengths) > 1:
        raise ValueError(f"The columns {listing(list(names))} differ in length. Give each one value a row.")
    return pd.DataFrame({name: columns[name].as_series() for name in names}, pd.RangeIndex(*lengths))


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

    def rebuilt(self, raw: Mapping[Any, Column]) -> dict[Any, Column]:
        """A matrix that the data bring is kept only if they lack its sources."""
        n = next(iter(raw.values())).shape[:1]
        return {
            name: Derived(name, (*n, len(matrix.terms)), functools.partial(matrix.build, raw))
            for name, matrix in self.matrices.items()
            if name not in raw or raw.keys() >= set(matrix.sources)
        }


@jax.tree_util.register_pytree_node_class
class Design(dict):
    """A dict of columns, which remembers the formulas of the matrices among them."""

    def __init__(self, columns: Mapping[Any, Any], matrices: Mapping[str, Matrix]) -> None:
        super().__init__(columns)
        self._made = {name: (matrix, self[name]) for name, matrix in matrices.items() if name in self}

    @property
    def matrices(self) -> dict[str, Matrix]:
        """Those that have not been replaced since."""
        return {name: matrix for name, (matrix, values) in self._made.items() if self.get(name) is values}

    def tree_flatten(self) -> tuple[list[Any], tuple]:
        """Only the numbers pass through a transformation."""
        numbers = {}
        for name, values in self.items():
            column = Column(name, values)
            if isinstance(values, jax.Array) or not hasattr(values, "__len__"):
                numbers[name] = values
            elif column.is_numeric:
                numbers[name] = column.floats if column.raw.dtype == object else column.raw
        return list(numbers.values()), (tuple(numbers), tuple(self.matrices.items()))

    @classmethod
    def tree_unflatten(cls, held: tuple, values: Any) -> "Design":
        return cls(dict(zip(held[0], values)), dict(held[1]))
