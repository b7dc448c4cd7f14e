"""All that an estimate holds."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np

from jaxest._arrays import Array, is_traced, namespace, to_host
from jaxest._inference.linearisation import Linearisation
from jaxest._inference.wald import Ranges
from jaxest._inputs.layout import Layout
from jaxest._inputs.table import Table
from jaxest._inputs.wording import check_choice
from jaxest._modelling.functions import Map, along_columns
from jaxest._solving.verdict import CONVERGED
from jaxest._sources.origin import Origin

# For each scale: the range that it maps to the real line, and the value that it maps to zero.
_SCALES = {"log": (0.0, np.inf, 1.0), "logit": (0.0, 1.0, 0.5), "atanh": (-1.0, 1.0, 0.0)}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class State:
    layout: Layout
    linear: Linearisation
    ranges: Ranges
    origin: Origin | None = None
    maps: tuple[Map, ...] = ()
    """The functions that lead from the origin's values to these."""
    null: Array = 0.0
    """The value to test by default, for all entries or for each."""
    title: str | None = dataclasses.field(default=None, metadata={"static": True})
    """None for the fit itself."""
    errors: str = dataclasses.field(default="from the covariance given", metadata={"static": True})
    """How they were made, if there is no origin."""

    def on_host(self) -> "State":
        """A result that has come out of a transformation holds JAX's arrays."""
        return (
            to_host(self)
            if isinstance(self.linear.flat, jax.Array) and not is_traced(self.linear.flat)
            else self
        )

    @property
    def code(self) -> Array:
        if self.origin is None:
            return np.full(np.shape(self.linear.flat)[:-1], CONVERGED)
        return to_host(self.origin.source.status)

    def mapped(self, fn: Map, layout: Layout, scale: str | None, title: str) -> "State":
        if scale is not None:
            check_choice("scale", scale, _SCALES)
        low, high, null = _SCALES[scale] if scale else (-np.inf, np.inf, 0.0)
        linear = to_host(self.linear).mapped(lambda flat, directions: along_columns(fn, flat, directions))
        ranges = Ranges.same(layout.size, low, high)
        return State(
            layout, linear, ranges, self.origin, (*self.maps, fn), np.float64(null), title, self.errors
        )

    def checked(self, exempt: Array = False) -> "State":
        """Raises if a function of sound values is not smooth or is out of its range, or has no variance."""
        linear, (low, high) = self.linear, (self.ranges.low[0], self.ranges.high[0])
        if not is_traced(linear, self.code) and self.code == CONVERGED:
            smooth = np.isfinite(linear.factor).all(1) & np.isfinite(linear.flat)
            for i in np.flatnonzero(
                ~(linear.barred | exempt | (smooth & (linear.flat > low) & (linear.flat < high)))
            ):
                value = f"`{self.layout.names[i]}` is {linear.flat[i]:g}"
                raise ValueError(
                    f"This scale= needs values inside ({low:g}, {high:g}), but {value}. Return the value on "
                    "its natural scale, or leave scale= out."
                    if smooth[i]
                    else f"{value} at the estimate, and it or its derivative is not finite. "
                    "Check the function's domain and its indices."
                )
        return (
            self
            if self.origin is None
            else dataclasses.replace(self, linear=self.origin.checked(linear, self.layout))
        )

    @property
    def replicate(self) -> Array:
        """The values, of which some are not finite if the estimate failed."""
        flat = self.linear.flat
        xp = namespace(flat, self.code)
        return xp.where((self.code != CONVERGED) & xp.isfinite(flat).all(), np.nan, flat)

    def remade(self, tables: Sequence[Table], action: str) -> "State":
        """The same estimate from other data."""
        assert self.origin is not None
        base = self.origin.recipe(action).remake(self.origin, tables)
        for fn in self.maps:
            base = base.mapped(fn, self.layout, None, "")
        return dataclasses.replace(self, linear=base.linear, origin=base.origin, maps=base.maps)

    def under(self, origin: Origin) -> "State":
        return dataclasses.replace(
            self, origin=origin, linear=origin.cover(to_host(self.linear), self.layout)
        )
