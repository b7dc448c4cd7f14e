"""A matrix built from raw columns by a formula."""

import dataclasses
import functools
import re
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from jaxest._arrays import Array
from jaxest._inputs.columns import Column
from jaxest._inputs.limits import MOST_VALUES, check_room
from jaxest._inputs.products import Products, products_in
from jaxest._inputs.wording import listing, rows_phrase, suggestion


@dataclasses.dataclass(frozen=True, eq=False)
class Matrix:
    """A formula with the state that it learnt: levels, centres, knots."""

    formula: str
    spec: Any
    """Formulaic's, or `Products`."""
    context: Mapping[str, Any]
    sources: tuple[str, ...]
    worded: frozenset[str] = frozenset()
    """The sources that held categories or text. Formulaic would judge that anew from each frame's types."""
    witnesses: tuple[Mapping[str, Any], Array] = ({}, ())
    """A few of the first data's rows, and their values: those at which a term is at its extreme."""

    @classmethod
    def learn(
        cls, formula: str, columns: Mapping[Any, Column], context: Mapping[str, Any]
    ) -> tuple["Matrix", Array]:
        """Also gives its values on these columns."""
        if re.search(r"(^|[\s(+])\.($|[\s)+-])", formula):
            raise ValueError(
                f'The formula {formula!r} has a ".", which would take in the response too. Name the columns.'
            )
        named = [name for name in columns if _mentions(formula, name) and len(columns[name].shape) == 1]
        _length(columns, named)
        spec = products_in(formula)
        if spec and spec.variables == set(named) and all(columns[name].is_plain for name in named):
            matrix = cls(formula, spec, {}, tuple(named))
            return matrix, matrix.build(columns)

        # Integers become floats, since their powers can overflow, unless they are levels.
        coded = [name for name in named if re.search(rf"\bC\(\s*`?{re.escape(name)}\b", formula)]
        matrix, values = cls._fitted(formula, columns, context, named, coded)
        found = [name for name in matrix.sources if matrix.is_categorical(name)]
        is_misjudged = any(columns[name].raw.dtype.kind in "iu" for name in set(found) ^ set(coded))
        if is_misjudged or list(matrix.sources) != named:  # a quoted word may also be a column's name
            matrix, values = cls._fitted(formula, columns, context, list(matrix.sources), found)
        rows = np.unique([extreme(values[:, :20], 0) for extreme in (np.nanargmin, np.nanargmax)])
        rows = rows if matrix.sources else np.arange(0)
        witnesses = {name: columns[name].as_series().iloc[rows] for name in matrix.sources}, values[rows]
        return dataclasses.replace(matrix, witnesses=witnesses), values

    @classmethod
    def _fitted(
        cls, formula: str, columns: Mapping[Any, Column], context: Any, names: list[str], coded: list[str]
    ) -> tuple["Matrix", Array]:
        import formulaic

        rows, complete = _complete_rows(formula, columns, names, coded)
        if not complete.any():
            raise ValueError(f"No row has all of {listing(names)}, which the formula {formula!r} names.")
        for name, dtype in rows.dtypes.items():
            if dtype == "category":
                rows[name] = rows[name].cat.remove_unused_categories()
            if (name in coded or dtype.kind in "OU") and len(rows) ** 2 > MOST_VALUES:
                levels = rows[name].nunique()
                remedy = "If it holds numbers, convert it. For groups, use jx.per or jx.mixed."
                check_room(
                    len(rows) * levels, f"A term for each of the {levels:,} levels of {name!r}", remedy
                )
        try:
            with np.errstate(all="ignore"):
                built = formulaic.model_matrix(
                    formula, rows, context=context, na_action="ignore", output="numpy"
                )
        except (formulaic.errors.FormulaicError, SyntaxError, TypeError) as error:
            unknown = re.search(r"name '(\w+)' is not defined|`(\w+)` is not present", str(error))
            hint = suggestion(unknown[1] or unknown[2], columns) if unknown else ""
            if isinstance(error, formulaic.errors.FormulaParsingError):
                hint = "Put a name that has spaces or signs between backticks."
            cause = str(error).partition("\n")[0]  # the rest points at the place with terminal codes
            raise ValueError(f"The formula {formula!r} cannot be built. {cause} {hint}") from error
        if not isinstance(spec := built.model_spec, formulaic.ModelSpec):
            raise ValueError(f"{formula!r} has several parts. Give jx.design a right-hand side alone.")
        sources = tuple(name for name in names if _is_among(name, spec.variables))
        worded = frozenset(name for name in sources if rows[name].dtype.kind in "OU")
        matrix = cls(formula, spec, context, sources, worded)
        return matrix, matrix._in_place(built, complete)

    def codes_as(self, other: "Matrix") -> bool:
        """Whether it gives the other's values on that one's rows, taken one at a time."""
        held, expected = other.witnesses
        rows = ({name: Column(name, held[name].iloc[[i]]) for name in held} for i in range(len(expected)))
        try:
            return self.terms == other.terms and all(
                np.allclose(*pair, rtol=1e-9, atol=1e-12) for pair in zip(map(self.build, rows), expected)
            )
        except ValueError:
            return False

    @functools.cached_property
    def _is_by_row(self) -> bool:
        return self.codes_as(self) and (bool(self.sources) or self.terms == ["Intercept"])

    def rebuild(self, columns: Mapping[Any, Column]) -> Array:
        if not self._is_by_row:
            raise ValueError(
                f"The formula {self.formula!r} cannot be built again on other values: a term depends on "
                "other rows, as x - x.mean() does, or on an array outside the data. Use center(x) or "
                "scale(x), which remember what they learnt, or add the term as a column."
            )
        return self.build(columns)

    @property
    def terms(self) -> list[str]:
        return list(self.spec.column_names)

    def is_categorical(self, source: str) -> bool:
        if isinstance(self.spec, Products):
            return False
        factors = [f for f, variables in self.spec.factor_variables.items() if _is_among(source, variables)]
        kinds = [self.spec.encoder_state.get(factor.expr, [None])[0] for factor in factors]
        return any(getattr(kind, "value", None) == "categorical" for kind in kinds)

    def reference(self, source: str, levels: list[Any]) -> Any:
        """The level that treatment coding leaves without a term, or else the first."""
        parts = {
            part
            for term in self.terms
            for part in term.split(":")
            if _mentions(part.partition("[T.")[0], source)
        }
        left = [
            level
            for level in levels
            if not any(part.endswith((f"[T.{level}]", f"[T.{level}.0]")) for part in parts)
        ]
        return left[0] if len(left) == 1 else levels[0]

    def build(self, columns: Mapping[Any, Column]) -> Array:
        """A row with a missing source is NaN. Formulaic would code a missing level as the reference."""
        from formulaic.errors import DataMismatchWarning, FormulaicError

        for name in self.sources:
            if name not in columns:
                raise ValueError(f"The data lack {name!r}, which the formula {self.formula!r} needs. Add it.")
        n = _length(columns, self.sources)
        for name in (name for name in self.sources if name not in self.worded):
            if not columns[name].is_numeric and columns[name].as_series().dtype.kind in "OU":
                raise ValueError(
                    f"Column {name!r} holds text, where the formula {self.formula!r} had numbers. Convert it."
                )
        if isinstance(self.spec, Products):
            values = self.spec.values({name: columns[name].floats for name in self.sources}, n)
            if np.isfinite(values.sum()):
                return values
            complete = ~np.any([columns[name].missing for name in self.sources], 0)
            return self._in_place(values[complete], complete)

        coded = [*filter(self.is_categorical, self.sources)]
        rows, complete = _complete_rows(self.formula, columns, self.sources, coded)
        for name in self.sources:
            if name in self.worded:
                rows[name] = rows[name].astype(object)
            elif rows[name].dtype.kind in "OU":
                rows[name] = columns[name].floats[complete]
        for name, (_, state) in self.spec.encoder_state.items():
            if (source := re.sub(r"^C\((\w+)[,)].*", r"\1", name)) in rows and "categories" in state:
                columns[source].codes(list(state["categories"]))  # raises for a level that is new
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("error", DataMismatchWarning)
            try:
                built = self.spec.get_model_matrix(rows, context=self.context)
            except (DataMismatchWarning, FormulaicError, TypeError) as error:
                raise ValueError(f"The formula {self.formula!r} does not fit these data. {error}") from error
        return self._in_place(built, complete)

    def _in_place(self, built: Any, complete: Array) -> Array:
        """The values of the complete rows, which must be finite, among all the rows."""
        values = built = np.ascontiguousarray(built, float)
        if not complete.all():
            values = np.full((len(complete), len(self.terms)), np.nan)
            values[complete] = built
        if not np.isfinite(built).all():
            spoilt = np.argwhere(~np.isfinite(values) & complete[:, None])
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


def _length(columns: Mapping[Any, Column], names: Collection[str]) -> int:
    for name in (name for name in names if columns[name].traced):
        raise TypeError(
            f"A formula is built with NumPy, so column {name!r} cannot be traced. Close over it, or stack "
            "the matrix yourself."
        )
    for name in (name for name in names if len(columns[name].shape) != 1):
        raise ValueError(
            f"A formula takes one value a row, but column {name!r} has shape {columns[name].shape}."
        )
    lengths = {columns[name].shape[0] for name in names} or {next(iter(columns.values())).shape[0]}
    if len(lengths) > 1:
        raise ValueError(f"The columns {listing(list(names))} differ in length. Give each one value a row.")
    return lengths.pop()


def _complete_rows(
    formula: str, columns: Mapping[Any, Column], names: Collection[str], coded: Collection[str]
) -> tuple[Any, Array]:
    """A frame of the rows that lack nothing, and which they are.

    Numbers are floats, unless they are `coded` or the formula converts them itself, perhaps to text.
    """
    import pandas as pd

    coded = [
        *coded,
        *(name for name in names if re.search(rf"\b{re.escape(name)}`?\.(astype|map|apply)\(", formula)),
    ]

    held, complete = {}, np.ones(_length(columns, names), bool)
    for name in names:
        values = (
            columns[name].floats
            if columns[name].is_plain and name not in coded
            else columns[name].as_series()
        )
        kind = values.dtype.kind
        held[name] = values
        if kind in "iuf" and values.dtype != np.float64:
            held[name] = values.astype(np.int64 if kind != "f" and name in coded else np.float64)
        complete &= ~np.asarray(pd.isna(values))
    frame = pd.DataFrame(held, pd.RangeIndex(len(complete)), copy=False)
    return (frame if complete.all() else frame[complete].infer_objects()), complete
