"""The results of a simulation study."""

import dataclasses
import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxest._arrays import Array
from jaxest._inputs.wording import check_choice, check_level, counted
from jaxest._report import plots
from jaxest._report.report import Report, in_error_units
from jaxest._resampling import performance
from jaxest._resampling.refits import CAUSES, failures
from jaxest._results.bootstrap import extended
from jaxest._results.cells import LEVEL, Cell
from jaxest._results.descriptions import progress_made
from jaxest._results.records import Method, Record
from jaxest._results.result import Result
from jaxest._results.truths import matched
from jaxest._solving.verdict import CONVERGED
from jaxest._tracing.scope import float64

if TYPE_CHECKING:
    import pandas as pd

_FIGURES = ("bias", "sd", "rmse", "mean_se", "coverage", "width", "rejection")


class _Block(NamedTuple):
    cell: Cell
    method: Method
    record: Record
    truth: Array
    null: Array

    @property
    def place(self) -> dict[str, Any]:
        """Its levels in a table's index."""
        return (
            self.cell.values if self.method.name is None else self.cell.values | {"method": self.method.name}
        )


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Study(Result):
    """What `jx.study` returns.

    Its tables are indexed by the design's values and the method, if it has those.
    """

    _cells: tuple[Cell, ...]
    _wanted: int

    @classmethod
    def _run(cls, cells: Sequence[Cell], total: int, progress: bool) -> "Study":
        cells = list(cells)
        for i, cell in enumerate(cells):
            try:
                cells[i] = cell.up_to(total, f"Study {cell.label}".strip() * progress)
            except KeyboardInterrupt:
                if not cells[0].count:
                    raise
                warnings.warn(
                    f"Interrupted in cell {i + 1} of {len(cells)}. The result holds what had finished.",
                    stacklevel=2,
                )
            if cells[i].count < total:
                break
        if all((cell.found.status != CONVERGED).all() for cell in cells if cell.found is not None):
            cells[0].simulation().explain_total_failure(cells[0].found)  # type: ignore[arg-type]
        return cls(tuple(cells), total)

    @property
    @float64
    def estimates(self) -> "pd.DataFrame":
        """A row for each replicate and a column for each label. A failed estimate is not finite."""
        import pandas as pd

        frames = [
            pd.DataFrame(block.record.estimate, columns=block.method.labels).set_index(
                _index(block, "replicate", range(block.cell.count))
            )
            for block in self._blocks(LEVEL, None)
        ]
        return pd.concat(frames)

    @property
    def failures(self) -> dict[str, int]:
        """How many results failed, by cause, over all cells and methods."""
        return failures(
            np.concatenate([cell.found.status.ravel() for cell in self._cells if cell.found is not None])
        )

    @float64
    def records(self, level: float = 0.95) -> "pd.DataFrame":
        """Every replicate's estimate, error, limits, p-value and status, with a row for each label."""
        import pandas as pd

        frames = []
        for block in self._blocks(level, None):
            labels, count = block.method.labels, block.cell.count
            columns = {name: values.ravel() for name, values in block.record._asdict().items()}
            columns |= {
                "status": np.array(CAUSES)[block.record.status].repeat(len(labels)),
                "truth": np.tile(block.truth, count),
            }
            frame = pd.DataFrame(
                {"parameter": labels * count} | columns,
                _index(block, "replicate", np.arange(count).repeat(len(labels))),
            )
            frames.append(frame.set_index("parameter", append=True))
        return pd.concat(frames)

    @float64
    def summary(self, level: float = 0.95, null: Any = 0) -> "pd.DataFrame":
        """A frame of each method's performance, with a row for each label.

        The columns are `bias`, `sd`, `rmse`, `mean_se`, `coverage`, `width` and `rejection`, each with its
        `_mcse`, and the count `failed`. Means use the finite replicates. Coverage and rejection are shares of
        all of them, so one with no interval does neither. A `Test` rejects at a p-value up to 1 - `level`,
        and an interval if it leaves out `null`, which is one number or is given as the truth is.
        """
        import pandas as pd

        frames = []
        for block in self._blocks(level, null):
            figures = _figures(block, level)
            columns = {
                name + suffix: pair[i]
                for name, pair in figures.items()
                for i, suffix in enumerate(("", "_mcse"))
            }
            columns["failed"] = (block.record.status != CONVERGED).sum()
            frames.append(pd.DataFrame(columns, _index(block, "parameter", block.method.labels)))
        return pd.concat(frames)

    @float64
    def extend(self, replicates: int | None = None, *, progress: bool = True) -> "Study":
        """With that many more replicates a cell, or those that an interrupt left undone.

        It equals one longer run.
        """
        counts = [cell.count for cell in self._cells]
        done = min(counts) if replicates is None else max(counts)
        return self._run(self._cells, extended(done, self._wanted, replicates), progress)

    @float64
    def plot(
        self,
        figure: str | None = None,
        level: float = 0.95,
        null: Any = 0,
        *,
        x: str | None = None,
        ax: Any = None,
    ) -> Any:
        """Draws a figure of the summary with two Monte Carlo errors either side. Returns the axes.

        By default it is "coverage", or what the methods have. "rejection" gives power curves. `x` is the
        design value on the horizontal axis, by default the first that varies.
        """
        blocks = list(self._blocks(level, null))
        figures = [_figures(block, level) for block in blocks]
        offered = [name for name in _FIGURES if any(np.isfinite(own[name][0]).any() for own in figures)]
        figure = figure or next((name for name in ("coverage", "rejection", "bias") if name in offered), "sd")
        check_choice("figure", figure, offered)
        design = self._cells[0].values
        x = x or next((name for name in design if len({block.place[name] for block in blocks}) > 1), None)
        if x is not None:
            check_choice("x", x, design)
        points: dict[str, list[tuple]] = {}
        for block, own in zip(blocks, figures):
            for label, value, error in zip(block.method.labels, *own[figure]):
                if np.isfinite(value):
                    name = _title({key: v for key, v in block.place.items() if key != x}, label)
                    curve, position = ("", name) if x is None else (name, block.place[x])
                    points.setdefault(curve, []).append((position, value, error))
        curves: Any = {name: tuple(map(np.array, zip(*own))) for name, own in points.items()}
        return plots.series(
            ax, curves, x or "", figure, {"coverage": level, "rejection": 1 - level, "bias": 0}.get(figure)
        )

    @float64
    def plot_standardised(self, parameter: str | None = None, *, ax: Any = None) -> Any:
        """Draws (estimate - truth) / error against the normal density, for one label or all.

        Returns the axes, or a list.

        A method with no errors is scaled by its standard deviation.
        """
        from scipy.stats import norm

        drawn = {}
        for block in self._blocks(LEVEL, None):
            record = block.record
            errors = (
                performance.spread(record.estimate)[0] if block.method.kind == "plain" else record.std_error
            )
            for label, values in zip(block.method.labels, ((record.estimate - block.truth) / errors).T):
                if parameter in (None, label) and np.isfinite(values).any():
                    drawn[_title(block.place, label)] = values
        if not drawn:
            raise ValueError(
                f"No estimate{f' of {parameter!r}' * bool(parameter)} has a truth to be standardised by. "
                "Check the label."
            )
        axes = plots.panels(ax, len(drawn))
        for (title, values), panel in zip(drawn.items(), axes):
            plots.histogram(panel, values, f"{title}\n(estimate - truth) / error", density=norm.pdf)
        return axes[0] if len(axes) == 1 else axes

    def _blocks(self, level: float, null: Any) -> Iterator[_Block]:
        check_level(level)
        for cell in self._cells:
            if cell.count:
                given = (
                    matched(cell.truth, cell.methods, "truth"),
                    matched(null, cell.methods, "null=", broadcast=True),
                )
                yield from (_Block(cell, *own) for own in zip(cell.methods, cell.records(level), *given))

    def _marker(self) -> Any:
        return 0

    @float64
    def _report(self) -> Report:
        labels, columns, failed, gaps = [], {name: list[str]() for name in _FIGURES}, [], 0
        for block in self._blocks(LEVEL, 0):
            labels += [_title(block.place, label) for label in block.method.labels]
            for name, (values, errors) in _figures(block, LEVEL).items():
                columns[name] += map(functools.partial(_shown, name), values, errors)
            if causes := failures(block.record.status):
                failed.append(counted(causes) + f" ({_title(block.place)})" * bool(block.place))
            if block.method.kind in ("wald", "interval"):
                gaps += (np.isnan(block.record.conf_low).any(1) & (block.record.status == CONVERGED)).sum()
        counts = [cell.count for cell in self._cells]
        made = progress_made(sum(counts), self._wanted * len(counts))
        facts = [
            ("Replicates", made + f" in {len(counts)} cells" * (len(counts) > 1)),
            ("Failed", "; ".join(failed) or "none"),
            ("Figures", "for 95% intervals and 5% tests of 0, with Monte Carlo errors in brackets"),
        ]
        said = (note for cell in self._cells if cell.count for note in cell.simulation().notes())
        notes = list({note[:16]: note for note in said}.values())  # one of each kind
        if gaps:
            notes.append(f"{gaps:,} sound results lack an interval for some value, as on a bound.")
        if failed or gaps:
            notes.append("Means use the finite replicates. One with no interval neither covers nor rejects.")
        return Report(
            "Simulation study",
            facts,
            labels,
            {name.replace("_", " "): own for name, own in columns.items() if any(own)},
            notes,
        )


def _figures(block: _Block, level: float) -> dict[str, performance.Figure]:
    _, method, record, truth, null = block
    estimate, se, low, high, p_value, _ = record
    has_limits, is_testable = method.kind in ("wald", "interval"), ~np.isnan(null)
    if method.kind == "wald":  # as in an estimate's own summary
        is_testable &= (null > method.ends[0]) & (null < method.ends[1])
    rejects = (p_value <= 1 - level + 1e-12) | (low > null) | (high < null)
    return {
        "bias": performance.mean(estimate - truth),
        "sd": performance.spread(estimate),
        "rmse": performance.root_mean_square(estimate - truth),
        "mean_se": performance.mean(se),
        "coverage": performance.share((low <= truth) & (truth <= high), has_limits & ~np.isnan(truth)),
        "width": performance.mean(high - low),
        "rejection": performance.share(rejects, (has_limits & is_testable) | (method.kind == "test")),
    }


def _index(block: _Block, name: str, labels: Any) -> "pd.Index":
    import pandas as pd

    if not block.place:
        return pd.Index(labels, name=name)
    return pd.MultiIndex.from_product(
        [*([value] for value in block.place.values()), labels], names=[*block.place, name]
    )


def _title(place: dict[str, Any], *labels: str) -> str:
    return ", ".join(
        [*(str(value) if name == "method" else f"{name}={value}" for name, value in place.items()), *labels]
    )


def _shown(figure: str, value: float, error: float) -> str:
    """To the error's first digit. The figures that are judged against a target show it too."""
    if figure in ("coverage", "rejection"):
        return "" if np.isnan(value) else f"{value:.3f} ({error:.3f})"
    unit = 100 * max(error, 1e-3 * abs(value))
    shown = in_error_units(value, unit)
    return f"{shown} ({in_error_units(error, unit)})" if figure == "bias" and np.isfinite(error) else shown
