"""One column of the user's data, converted on first use."""

import datetime
import functools
import tempfile
from collections.abc import Callable
from typing import Any

import narwhals as nw
import numpy as np

from jaxest._arrays import Array, is_traced, namespace
from jaxest._inputs.rounding import check_rounding
from jaxest._inputs.wording import rows_phrase, suggestion

_MOST_COPIED = 2**24


class Column:
    """`source` is a Narwhals or native series, an array, a list or a tracer."""

    def __init__(self, name: Any, source: Any) -> None:
        self.name = name
        self.source = source

    @property
    def title(self) -> str:
        return "the data" if self.name == "" else f"column {self.name!r}"

    @property
    def traced(self) -> bool:
        return hasattr(self.source, "aval") and is_traced(self.source)

    @property
    def _native(self) -> Any:
        return self.source.to_native() if isinstance(self.source, nw.Series) else self.source

    @functools.cached_property
    def raw(self) -> Array:
        """The values as an array of their own type, with missing ones as NaN or None."""
        if self.traced:
            return self.source
        check_rounding(native := self._native, self.title)
        if (
            isinstance(getattr(native, "dtype", None), np.dtype)
            and native.dtype != object
            and not np.ma.isMaskedArray(native)
        ):
            # Asking Narwhals would cost a small fit a tenth of its time.
            return native.to_numpy() if hasattr(native, "to_numpy") else np.asarray(native)
        source = nw.from_native(self.source, eager_only=True, allow_series=True, pass_through=True)
        if isinstance(source, nw.Series | nw.DataFrame):
            source = source.to_numpy()
        if np.ma.isMaskedArray(source):
            source = np.ma.filled(source.astype(object), np.nan)
        try:
            values = np.asarray(source)
            if values.dtype == object and values.ndim == 1 and len(values) and np.ndim(values[0]):
                return np.stack(list(values))
        except ValueError as error:
            raise ValueError(f"The rows of {self.title} differ in length. Pad them to one length.") from error
        return values

    @functools.cached_property
    def is_plain(self) -> bool:
        """Whether it is a vector of numbers that are not flags or declared categories."""
        dtype = getattr(self._native, "dtype", None)
        return (
            self.raw.ndim == 1 and self.raw.dtype.kind in "iuf" and getattr(dtype, "name", "") != "category"
        )

    @property
    def labels(self) -> Array:
        """`raw`, but long ids are not rounded to floats, and a NaN among text does not become text."""
        values = self.raw
        if self.traced or not (
            values.dtype.kind == "U" or (values.dtype.kind == "f" and np.isnan(values).any())
        ):
            return values
        return np.array(self.source.to_list() if hasattr(self.source, "to_list") else self.source, object)

    @property
    def headings(self) -> list[Any]:
        """Of a matrix that was given as a frame."""
        return list(getattr(self.source, "columns", ()))

    @property
    def gaps(self) -> "Column":
        """A column of numbers that lacks the same rows, whatever this one holds."""
        return self if self.is_numeric else Column(self.name, np.where(self.as_series().isna(), np.nan, 0.0))

    def as_series(self) -> Any:
        """A pandas series, which keeps the order of declared categories."""
        import pandas as pd

        native = self._native
        if isinstance(getattr(native, "dtype", None), pd.CategoricalDtype):
            return pd.Series(pd.Categorical(native))
        series = nw.from_native(native, allow_series=True, pass_through=True)
        if isinstance(series, nw.Series) and isinstance(series.dtype, nw.Enum):
            return pd.Series(pd.Categorical(self.raw, series.dtype.categories, ordered=True))
        labels = self.labels
        return pd.Series(labels.astype(float) if labels.dtype == np.float16 else labels).infer_objects()

    def blank_unless(self, kept: Array) -> "Column":
        series = self.as_series()
        return Column(
            self.name, (series.astype("Int64") if series.dtype.kind in "iu" else series).where(kept)
        )

    def levels(self, rows: Array | None = None) -> list[Any]:
        """The distinct values in these rows: sorted, or in the order of declared categories."""
        if self.traced or len(self.shape) != 1:
            raise ValueError(f"The levels of {self.title} are needed, so it must be a concrete vector.")
        if self.is_plain and not self.missing.any():
            levels = np.unique(self.raw if rows is None else self.raw[rows]).tolist()
        else:
            series = self.as_series() if rows is None else self.as_series().iloc[rows]
            levels = series.astype("category").cat.remove_unused_categories().cat.categories.tolist()
        return [int(level) if isinstance(level, float) and level.is_integer() else level for level in levels]

    def codes(self, levels: list[Any]) -> Array:
        """Each value's position in `levels`, as floats with NaN for what is missing."""
        import pandas as pd

        if (
            self.is_plain
            and not self.missing.any()
            and (codes := pd.Index(levels).get_indexer(self.raw)).min(initial=0) >= 0
        ):
            return codes.astype(float)
        values = self.as_series().astype(object)
        codes, absent = pd.Index(levels, dtype=object).get_indexer(values), values.isna().to_numpy()
        if (unknown := np.flatnonzero((codes < 0) & ~absent)).size:
            raise ValueError(
                f"Found {values[unknown[0]]!r} in {self.title}, {rows_phrase(unknown)}, but the fit has no "
                f"such level. {suggestion(values[unknown[0]], levels)}"
            )
        return np.where(absent, np.nan, codes)

    @property
    def shape(self) -> tuple[int, ...]:
        """Known without converting a series, unless its cells may hold arrays."""
        if isinstance(self.source, nw.Series) and not _may_nest(self.source.dtype):
            return (len(self.source),)
        try:
            return self.raw.shape
        except ValueError:  # raised again if the model reads the column
            return (len(self.source),)

    @functools.cached_property
    def floats(self) -> Array:
        """As float64, with NaN for what is missing. It may share memory with the user's data."""
        values = self.raw
        if values.ndim == 0:
            raise ValueError(
                f"Expected one value a row, but {self.title} is the single value {self.source!r}. "
                "Repeat it for every row, or let the model close over it."
            )
        if values.dtype.kind in "biuf" and values.dtype != np.float64 and self._is_on_disk:
            np.copyto(converted := self._blank(len(values)), values)
            return converted
        if values.dtype.kind in "biuf":
            return values.astype(np.float64, copy=False)
        if values.dtype.kind == "c":
            raise TypeError(f"Found complex numbers in {self.title}. Split it into real and imaginary parts.")
        if values.dtype.kind in "mM":
            raise self._not_numbers(values.flat[0], 0)
        import pandas as pd

        cells = np.where(pd.isna(values), np.nan, values.astype(object))
        for position, cell in enumerate(cells.flat):
            if isinstance(cell, str | bytes) or not hasattr(cell, "__float__"):
                raise self._not_numbers(cell, position * len(cells) // cells.size)
        return cells.astype(np.float64)

    def floats_on(self, rows: Array) -> Array:
        return np.take(
            self.floats, rows, 0, self._blank(len(rows)), mode="clip"
        )  # "raise" would buffer it all

    @property
    def _is_on_disk(self) -> bool:
        return isinstance(self.source, np.memmap) and self.source.size > _MOST_COPIED

    def _blank(self, n: int) -> Array:
        """A large column from a file may not fit in memory, so its copy is a temporary file."""
        if not self._is_on_disk:
            return np.empty((n, *self.shape[1:]))
        with tempfile.TemporaryFile() as file:
            return np.asarray(np.memmap(file, np.float64, "w+", shape=(n, *self.shape[1:])))

    @property
    def is_numeric(self) -> bool:
        try:
            return self.floats is not None
        except (TypeError, ValueError):
            return False

    @property
    def missing(self) -> Array:
        """For each row, whether it lacks a value."""
        values = self.floats
        if not self.traced and not np.isnan(values.sum()):  # far quicker than looking row by row
            return np.zeros(len(values), bool)
        return namespace(values).isnan(values).any(axis=tuple(range(1, values.ndim)))

    @property
    def discrete_dtype(self) -> type | None:
        """The type in which the model can use the column as an index or a flag, if there is one."""
        if self.raw.dtype.kind in "biu":
            return np.bool_ if self.raw.dtype.kind == "b" else np.int64
        if self.traced:
            return None
        present = ~np.isnan(self.floats)
        if not (self.floats[present] % 1 == 0).all():
            return None
        flags = self.raw.dtype == object and all(isinstance(v, bool | np.bool_) for v in self.raw[present])
        return np.bool_ if flags else np.int64

    def _not_numbers(self, cell: Any, row: int) -> TypeError:
        if isinstance(cell, datetime.date | datetime.timedelta | np.datetime64 | np.timedelta64):
            found, remedy = "dates or durations", "Convert them to numbers, such as days since a start."
        elif isinstance(cell, str | bytes):
            found = "text"
            remedy = "Recode categories with jx.design or jx.per, and parse numbers with pd.to_numeric."
        else:
            found, remedy = f"{type(cell).__name__} objects", "Convert them to numbers."
        shown = repr(str(cell)) if isinstance(cell, str) else cell
        return TypeError(
            f"Found {found} in {self.title} ({shown} in row {row}), where numbers are needed. {remedy}"
        )


class Derived(Column):
    """A column of known shape that is computed only if it is read."""

    def __init__(self, name: Any, shape: tuple[int, ...], compute: Callable[[], Array]) -> None:
        self.name, self._shape, self._compute = name, shape, compute

    @functools.cached_property
    def source(self) -> Array:
        return self._compute()

    @property
    def traced(self) -> bool:
        return False

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape


def _may_nest(dtype: Any) -> bool:
    return dtype == nw.Object or dtype.is_nested()
