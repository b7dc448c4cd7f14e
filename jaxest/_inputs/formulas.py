"""A matrix built from raw columns by a formula."""

import dataclasses
import functools
import re
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxest._arrays import Array
from jaxest._inputs.columns import Column
from jaxest._inputs.wording import listing, rows_phrase, suggestion


@dataclasses.dataclass(frozen=True, eq=False)
class Matrix:
    """A formula with the state that it learnt: levels, centres, knots."""

    formula: str
    spec: Any
    context: Mapping[str, Any]
    sources: tuple[str, ...]
    worded: frozenset[str]
    """The sources that held categories or text. Formulaic would judge that anew from each frame's types."""
    witnesses: tuple[Any, Array] = (None, ())
    """A few of the first data's rows, and their values: those at which a term is at its extreme."""

    @classmethod
    def learn(
        cls, formula: str, columns: Mapping[Any, Column], context: Mapping[str, Any]
    ) -> tuple["Matrix", Array]:
        """Also gives its values on these columns."""
        import formulaic

        if re.search(r"(^|[\s(+])\.($|[\s)+-])", formula):
            raise ValueError(
                f'The formula {formula!r} has a ".", which would take in the response too. Name the columns.'
            )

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
            except (formulaic.errors.FormulaicError, SyntaxError, TypeError) as error:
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
        worded = frozenset(name for name in sources if frame[name].dtype.kind in "OU")
        matrix = cls(formula, spec, context, tuple(sources), worded)
        values = matrix.build(columns)
        rows = np.unique([np.nanargmin(values[:, :20], 0), np.nanargmax(values[:, :20], 0)])
        witnesses = frame.iloc[rows][sources], values[rows if sources else []]
        return dataclasses.replace(matrix, witnesses=witnesses), values

    def codes_as(self, other: "Matrix") -> bool:
        """Whether it gives the other's values on that one's rows, taken one at a time."""
        try:
            frame, expected = other.witnesses
            rows = (
                {name: Column(name, frame[name].iloc[[i]]) for name in frame} for i in range(len(expected))
            )
            pairs = zip(map(self.build, rows), expected)
            return self.terms == other.terms and all(
                np.allclose(*pair, rtol=1e-9, atol=1e-12) for pair in pairs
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
        rows = frame[complete].astype(dict.fromkeys(self.worded, object))
        for name in (name for name in rows if name not in self.worded and rows[name].dtype.kind in "OU"):
            rows[name] = rows[name].astype(object).infer_objects() if len(rows) else 0.0
            if rows[name].dtype.kind in "OU":
                raise ValueError(
                    f"Column {name!r} holds text, where the formula {self.formula!r} had numbers. Convert it."
                )
        whole = [name for name in rows.select_dtypes("integer") if not self.is_categorical(name)]
        rows = rows.astype(dict.fromkeys(whole, float))  # a power of an integer can overflow
        for name, (_, state) in self.spec.encoder_state.items():
            if (source := re.sub(r"^C\((\w+)[,)].*", r"\1", name)) in frame and "categories" in state:
                columns[source].codes(list(state["categories"]))  # raises for a level that is new
        values = np.full((len(frame), len(self.terms)), np.nan)
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("error", DataMismatchWarning)
            try:
                values[complete] = np.asarray(self.spec.get_model_matrix(rows, context=self.context), float)
            except (DataMismatchWarning, FormulaicError, TypeError) as error:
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

    for name in (name for name in names if columns[name].traced):
        raise TypeError(
            f"A formula is built with NumPy, so column {name!r} cannot be traced. Close over it, or stack "
            "the matrix yourself."
        )
    lengths = {columns[name].shape[0] for name in names} or {next(iter(columns.values())).shape[0]}
    if len(lengths) > 1:
        raise ValueError(f"The columns {listing(list(names))} differ in length. Give each one value a row.")
    frame = pd.DataFrame({name: columns[name].as_series() for name in names}, pd.RangeIndex(*lengths))
    wide = {"i": np.int64, "u": np.int64, "f": np.float64}
    return frame.astype(
        {name: wide[dtype.kind] for name, dtype in frame.dtypes.items() if dtype.kind in wide}
    )
