"""Finds every place in a trace where a parameter meets the inputs."""

import collections
import dataclasses
import math
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Var, jaxprs_in_params

from jaxest._tracing.jaxprs import CALLS, aval, needed_for, run, variables
from jaxest._tracing.linearity import linear_ends
from jaxest.nn._uses import Use, entrywise_use, matrix_use
from jaxest.nn._windows import Axis, Joined, Window, rearranged

_OPENED = CALLS | {"scan", "cond"}
_BIASES = frozenset({"add", "add_any", "sub", "select_n", "concatenate"})
_ENTRYWISE = _BIASES | {
    *("mul", "div", "max", "min", "pow", "integer_pow", "square", "sqrt", "rsqrt"),
    *("neg", "abs", "exp", "expm1", "log", "log1p", "tanh", "logistic", "sin", "cos"),
}


class Step(NamedTuple):
    """One level down, into a body of an equation."""

    eqn: JaxprEqn
    branch: int = 0
    stride: int | None = None
    """Between the weights of a scan's steps, where each has its own."""


@dataclasses.dataclass(frozen=True)
class View:
    """A variable that is `gain` times some entries of the parameters, plus a constant."""

    window: Window
    gain: float = 1.0
    path: tuple[Step, ...] = ()

    @property
    def layers(self) -> Axis:
        """The length and the stride of each scan around it whose steps have their own weights."""
        return tuple(
            (step.eqn.params["length"], step.stride) for step in self.path if step.stride is not None
        )

    def stacked(self, matrices: Window) -> Window:
        """With the steps of the scans around it as the first part of the first axis."""
        return matrices.with_axes([(*self.layers, *matrices.axes[0]), *matrices.axes[1:]])


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    use: Use
    view: View
    by_row: bool = True
    lead_in: tuple[tuple[JaxprEqn, int], ...] = ()
    """Entrywise equations between the view and the use, each with the operand that carries it."""
    bias: tuple[Window, float] | None = None
    """A bias that is added to the outputs, and the constant input that it amounts to."""

    @property
    def matrices(self) -> Window:
        return self.view.stacked(self.use.matrices)

    @property
    def is_recurrent(self) -> bool:
        return any(step.eqn.primitive.name == "scan" and step.stride is None for step in self.view.path)


@dataclasses.dataclass
class Findings:
    sites: list[Site] = dataclasses.field(default_factory=list)
    reasons: dict[int, str] = dataclasses.field(default_factory=dict)
    """Why a leaf is no part of a layer."""

    def give_up(self, window: Window, reason: str) -> None:
        for leaf in window.leaves:
            self.reasons.setdefault(leaf, reason)


def discover(jaxpr: Any, leaves: Sequence[Var], data: Sequence[Var], output: Any) -> Findings:
    findings = Findings()
    views = {var: View(Window.whole(i, aval(var).shape)) for i, var in enumerate(leaves)}
    for view in _Level(jaxpr, [output], views, set(data), findings).search():
        if view is not None:
            findings.give_up(view.window, "is an output")
    return findings


def bodies(eqn: JaxprEqn) -> list[tuple[Any, Sequence[Any]]]:
    """Each jaxpr inside a call, a scan or a conditional, with the operands that it is given."""
    return [(body, eqn.invars[len(eqn.invars) - len(body.invars) :]) for body in jaxprs_in_params(eqn.params)]


class _Level:
    """The search of one jaxpr."""

    def __init__(
        self, jaxpr: Any, outputs: Sequence[Any], views: dict[Var, View], by_row: set[Var], findings: Findings
    ) -> None:
        self.eqns, self.outputs = needed_for(jaxpr.eqns, outputs), outputs
        self.views, self.by_row, self.findings = views, by_row, findings
        self.readers: dict[Var, list[tuple[JaxprEqn, int] | None]] = collections.defaultdict(list)
        for var in variables(outputs):
            self.readers[var].append(None)
        for eqn in self.eqns:
            for operand, atom in enumerate(eqn.invars):
                if isinstance(atom, Var):
                    self.readers[atom].append((eqn, operand))

    def search(self) -> list[View | None]:
        """Records the sites, and gives the views among the outputs."""
        ends = []
        for eqn in linear_ends(self.eqns, self.views, self.by_row, self._carry):
            if eqn.primitive.name in _OPENED:
                self._open(eqn)
            elif eqn.primitive.name != "stop_gradient":
                ends.append(eqn)
        # A site is read last, because it looks ahead to its bias.
        for eqn in ends:
            for operand, view in enumerate(map(self._view, eqn.invars)):
                if view is None:
                    continue
                if site := self._matrix_site(eqn, operand, view) or self._entrywise_site(eqn, operand, view):
                    self.findings.sites.append(site)
                else:
                    self.findings.give_up(view.window, f"passes through {eqn.primitive.name}")
        return [self._view(atom) for atom in self.outputs]

    def _view(self, atom: Any) -> View | None:
        return self.views.get(atom) if isinstance(atom, Var) else None

    def _is_by_row(self, atom: Any) -> bool:
        return isinstance(atom, Var) and atom in self.by_row

    def _carry(self, eqn: JaxprEqn) -> list[View] | None:
        if eqn.outvars[0] in self.by_row:
            return None
        views, name, shape = list(map(self._view, eqn.invars)), eqn.primitive.name, aval(eqn.outvars[0]).shape
        (operand, view), *others = ((i, view) for i, view in enumerate(views) if view)
        if name == "concatenate":
            pieces = [other.window for other in views if other and other.gain == view.gain]
            is_stacked = any(step.stride is not None for _, v in [(0, view), *others] for step in v.path)
            if len(pieces) < len(views) or is_stacked or any(piece.repeats for piece in pieces):
                return None
            windows = [Window.whole(Joined(tuple(pieces), eqn.params["dimension"]), shape)]
        elif not others and (gain := self._gain(eqn, operand)):
            return [View(view.window.broadcast(shape), view.gain * gain, view.path)]
        else:
            windows = rearranged(eqn, view.window) or []
        return [dataclasses.replace(view, window=window) for window in windows]

    def _gain(self, eqn: JaxprEqn, operand: int) -> float | None:
        """The slope of an equation in an operand, if that is one known number."""
        name = eqn.primitive.name
        if name in ("add", "sub", "neg"):
            return -1.0 if name == "neg" or (name, operand) == ("sub", 1) else 1.0
        if name != "mul" and (name, operand) != ("div", 0):
            return None
        other = eqn.invars[1 - operand]
        if math.prod(aval(other).shape) != 1:
            return None
        eqns = needed_for(self.eqns, [other])
        read = {var for step in eqns for var in variables(step.invars)}.union(variables([other]))
        if not read <= {var for step in eqns for var in step.outvars}:
            return None
        with jax.ensure_compile_time_eval():
            value = float(np.asarray(run(eqns, {}, [other])[0]).item())
        return value and (value if name == "mul" else 1 / value)

    def _open(self, eqn: JaxprEqn) -> None:
        name, is_by_row = eqn.primitive.name, eqn.outvars[0] in self.by_row
        is_read = [var in self.readers or name == "scan" for var in eqn.outvars]
        for branch, (body, operands) in enumerate(bodies(eqn)):
            views, by_row = {}, set()
            carried = body.invars[scan_layout(eqn)[0]] if name == "scan" else []
            for var, atom in zip(body.invars, operands):
                view = self._view(atom)
                if is_by_row and (var in carried or self._is_by_row(atom)):
                    by_row.add(var)
                if view is None:
                    continue
                window, stride = view.window, None
                if len(window.axes) > len(aval(var).shape):
                    steps, window = window.axes[0], window.with_axes(window.axes[1:])
                    stride = (steps[0][1] if steps else 1) or None
                if var in carried or (stride and len(steps) > 1):
                    self.findings.give_up(window, "is carried by a scan")
                else:
                    views[var] = View(window, view.gain, (*view.path, Step(eqn, branch, stride)))
            results = _Level(
                body, list(compress(body.outvars, is_read)), views, by_row, self.findings
            ).search()
            for var, view in zip(compress(eqn.outvars, is_read), results):
                if view and name in ("scan", "cond"):
                    self.findings.give_up(view.window, f"passes through {name}")
                elif view:
                    self.views[var] = dataclasses.replace(view, path=view.path[:-1])

    def _onward(self, var: Var) -> Iterator[tuple[JaxprEqn, int]]:
        """The equations that follow from a variable, for as long as each result is read once."""
        while len(self.readers.get(var, ())) == 1 and (reader := self.readers[var][0]):
            yield reader
            var = reader[0].outvars[0]

    def _matrix_site(self, eqn: JaxprEqn, operand: int, view: View) -> Site | None:
        if (use := matrix_use(eqn, operand, view.window)) is None:
            return None
        return Site(use, view, eqn.outvars[0] in self.by_row, bias=self._bias_after(use))

    def _bias_after(self, use: Use) -> tuple[Window, float] | None:
        # A window on the layer's outputs says where each of them has gone.
        outputs = Window.whole(0, use.outputs.shape).reshaped(aval(use.eqn.outvars[0]).shape)
        gain = 1.0
        for eqn, operand in self._onward(use.eqn.outvars[0]):
            if outputs is None or [math.prod(aval(var).shape) for var in eqn.outvars] != [outputs.size]:
                return None
            shape = aval(eqn.outvars[0]).shape
            if eqn.primitive.name == "add" and (bias := self._view(eqn.invars[1 - operand])):
                window = _unshuffled(bias.window.broadcast(shape), outputs, use.outputs.shape)
                if window is None or any(stride for _, stride in window.grouped(use.outputs.positions).parts):
                    return None
                return bias.stacked(
                    window.grouped(use.outputs.stack, [], use.outputs.features)
                ), bias.gain / gain
            if slope := self._gain(eqn, operand):
                gain *= slope
            else:
                outputs = next(iter(rearranged(eqn, outputs) or []), None)
        return None

    def _entrywise_site(self, eqn: JaxprEqn, operand: int, view: View) -> Site | None:
        """The first entrywise use that tells the examples apart.

        A batch norm's scale has one step before it.
        """
        window, first = view.window, None
        chain = [(eqn, operand), *self._onward(eqn.outvars[0])]
        for i, (eqn, operand) in enumerate(chain):
            name = eqn.primitive.name
            if name not in _ENTRYWISE:
                if len(moved := rearranged(eqn, window) or []) != 1:
                    break
                window = moved[0]
                continue
            if first and (name != "mul" or not self._is_by_row(eqn.invars[1 - operand])):
                break
            if name != "concatenate":
                window = window.broadcast(aval(eqn.outvars[0]).shape)
            if eqn.outvars[0] in self.by_row:
                use = entrywise_use("bias" if name in _BIASES else "scale", eqn, operand, window)
                site = Site(use, view, lead_in=tuple(chain[:i]))
                if window.repeats:
                    return site
                first = first or site
            if name == "concatenate":
                break
        return first


def _unshuffled(window: Window, moved: Window, shape: Sequence[int]) -> Window | None:
    """Undoes on `window` the reshapes and transposes that turned an array of this shape into `moved`."""
    parts = window.reshaped([size for size, _ in moved.parts])
    order = np.argsort([-stride for _, stride in moved.parts])
    return parts and parts.transposed(order).reshaped(shape)


def scan_layout(eqn: JaxprEqn) -> tuple[slice, slice]:
    """Where the carry and the scanned arrays are among the operands.

    JAX's versions name these differently.
    """
    ((body, _),) = bodies(eqn)

    def unscanned(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(aval(a).shape == aval(b).shape for a, b in zip(outer, inner, strict=True))

    end = unscanned(eqn.invars, body.invars)
    return slice(end - unscanned(eqn.outvars, body.outvars), end), slice(end, None)
