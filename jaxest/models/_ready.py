"""What the ready models' fits share."""

import abc
from collections.abc import Mapping
from typing import Any, Self

from jaxest._arrays import PyTree
from jaxest._results.estimate import Estimate
from jaxest._results.fit import Fit
from jaxest._results.prediction import Prediction
from jaxest._results.state import State
from jaxest._tracing.scope import float64


class ReadyFit[Spec](Fit):
    """It knows its model. Where a `Fit` takes a function of a row, the default here is `.mean`."""

    @float64
    def __init__(self, fit: Fit, spec: Spec) -> None:
        self._spec = spec
        self._state = self._adopted(fit)

    @abc.abstractmethod
    def _adopted(self, fit: Fit) -> State: ...

    @abc.abstractmethod
    def mean(self, params: PyTree, row: Any) -> PyTree: ...

    @property
    def _natural_scale(self) -> str | None:
        return None

    @classmethod
    def _of(cls, state: State) -> Any:
        return Fit._of(state)

    def with_cov(self, kind: Any) -> Self:
        return type(self)(super().with_cov(kind), self._spec)

    def refit(self, data: Any = None, fix: Mapping[str, Any] | None = None) -> Self:
        return type(self)(super().refit(data, fix), self._spec)

    def predict(self, fn: Any = None, data: Any = None, scale: str | None = None) -> Prediction:
        """As for a `Fit`. `predict(data)` gives the mean, with intervals on the link's scale if it can."""
        if not callable(fn):
            if fn is not None and data is not None:
                raise TypeError("predict takes one frame, or a function of (params, row) and a frame.")
            fn, data, scale = self.mean, data if fn is None else fn, scale or self._natural_scale
        return super().predict(fn, data, scale)

    def average(self, fn: Any = None, **options: Any) -> Estimate:
        return super().average(fn or self.mean, **options)

    def marginal_effects(self, fn: Any = None, column: Any = None, **options: Any) -> Estimate:
        """As for a `Fit`. `marginal_effects(column)` gives the effect on the mean."""
        if not callable(fn):
            if fn is not None and column is not None:
                raise TypeError("marginal_effects takes several columns as one list. Put them in brackets.")
            fn, column = self.mean, column if fn is None else fn
        return super().marginal_effects(fn, column, **options)

    def tree_flatten(self) -> tuple[tuple[State], Any]:
        return (self._state,), self._spec

    @classmethod
    def tree_unflatten(cls, spec: Any, children: tuple[State]) -> Self:
        fit = object.__new__(cls)
        (fit._state,), fit._spec = children, spec
        return fit
