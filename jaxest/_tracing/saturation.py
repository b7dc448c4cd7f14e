"""Takes logs of probabilities and rates from their predictors, since the values themselves saturate.

1 - sigmoid(z) is 0 past z = 37, and 1 - ndtr(z) past 8.3, so one far row would spoil or leave the likelihood.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn
from jax.scipy.special import log_ndtr, ndtr

from jaxest._arrays import EPS, Array, is_traced
from jaxest._tracing import incomplete
from jaxest._tracing.jaxprs import (
    CALLS,
    CONTROL_FLOW,
    Rule,
    aval,
    body_of,
    descend,
    evaluate,
    is_sealed,
    own_name,
)
from jaxest._tracing.log_beta import is_betaln
from jaxest._tracing.repairs import widen

CLIPS = (float(np.finfo(np.float64).tiny), 1 - EPS)
"""Within which NumPyro holds a probability."""
_LOGS = {"logistic": jax.nn.log_sigmoid, "_ndtr": log_ndtr, "exp": jnp.positive, "1 + exp": jax.nn.softplus}
_SYMMETRIC = {"logistic": jax.nn.sigmoid, "_ndtr": ndtr}


class _Form(NamedTuple):
    """A value that is the named function of z, or minus that."""

    name: str
    z: Array
    is_negated: bool = False


class Unsaturated:
    """A rule that remembers how each value came about. What it leaves alone goes to `rule`."""

    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self._forms: dict[int, tuple[_Form, Array]] = {}
        self._choices: dict[int, tuple[list[Array], Array]] = {}
        """Values that are one of two, of which one has a form."""

    def __call__(self, eqn: JaxprEqn, inputs: list[Array]) -> list[Array]:
        name = eqn.primitive.name
        if name in CALLS and not is_sealed(eqn) and not is_betaln(eqn):
            return evaluate(body_of(eqn), inputs, self)
        if name in CONTROL_FLOW:
            return descend(eqn, [widen(value) for value in inputs], self)
        if len(eqn.outvars) != 1 or aval(eqn.outvars[0]).dtype != np.float64:
            return self._rule(eqn, inputs)
        name = own_name(eqn) if name == "custom_jvp_call" else name
        given, inputs = inputs, inputs[eqn.params.get("num_consts", 0) :]
        if (value := self._rewritten(name, inputs)) is not None and np.shape(value) == aval(
            eqn.outvars[0]
        ).shape:
            return [value]
        if name in ("xlogy", "xlog1py"):
            return [self._inlined(functools.partial(_safe_at_the_corner, name), *inputs)]
        if name in incomplete.LOGS:
            log = incomplete.LOGS[name](*inputs)
            return [self._noted(jax.lax.exp(log), _Form("exp", log))]
        (value,) = self._rule(eqn, given)
        if name == "select_n" and len(inputs) == 3 and any(self._form(case).name for case in inputs[1:]):
            self._choices[id(value)] = inputs, value
        return [self._noted(value, self._form_of_output(name, inputs))]

    def _form(self, value: Array) -> _Form:
        return self._forms.get(id(value), (_Form("", None),))[0]

    def _noted(self, value: Array, form: _Form | None) -> Array:
        if form is not None and form.name and np.shape(form.z) == np.shape(value):
            self._forms[id(value)] = form, value  # held, so that no other value takes its id
        return value

    def _inlined(self, fn: Callable[..., Array], *inputs: Array) -> Array:
        return evaluate(jax.make_jaxpr(fn)(*inputs), inputs, self._rule)[0]

    def _share(self, name: str, z: Array) -> Array:
        return self._noted(self._inlined(_SYMMETRIC[name], z), _Form(name, z))

    def _form_of_output(self, name: str, inputs: list[Array]) -> _Form | None:
        if name in _LOGS:
            return _Form(name, inputs[0])
        if name in ("copy", "convert_element_type", "neg"):
            form = self._form(inputs[0])
            return form._replace(is_negated=form.is_negated != (name == "neg"))
        if name == "add" and (form := self._beside(1.0, inputs)).name == "exp" and not form.is_negated:
            return _Form("1 + exp", form.z)
        return None

    def _beside(self, number: float, inputs: list[Array]) -> _Form:
        """The form of one input, if the other is this number."""
        first, second = inputs
        return self._form(second if _is(first, number) else first if _is(second, number) else None)

    def _log(self, value: Array, *, of_one_plus: bool) -> Array | None:
        name, z, is_negated = self._form(value)
        if id(value) in self._choices and not of_one_plus:
            return self._log_of_choice(*self._choices[id(value)][0])
        if of_one_plus and (name, is_negated) == ("exp", False):
            return self._inlined(jax.nn.softplus, z)
        if of_one_plus:
            return self._inlined(_LOGS[name], -z) if name in _SYMMETRIC and is_negated else None
        return self._inlined(_LOGS[name], z) if name and not is_negated else None

    def _log_of_choice(self, which: Array, *cases: Array) -> Array:
        logs: list[Array] = [self._log(case, of_one_plus=False) for case in cases]
        for i, case in enumerate(cases):
            if logs[i] is None:  # where it is not chosen, its log must not spoil the gradient
                logs[i] = self._inlined(
                    lambda which, case, i=i: jnp.log(jnp.where(which == i, case, 1.0)), which, case
                )
        return jax.lax.select_n(which, *logs)

    def _rewritten(self, name: str, inputs: list[Array]) -> Array | None:
        if name in ("log", "log1p"):
            return self._log(inputs[0], of_one_plus=name == "log1p")
        if name in ("xlogy", "xlog1py"):
            log = self._log(inputs[1], of_one_plus=name == "xlog1py")
            return None if log is None else self._inlined(_times, inputs[0], log)
        if name in ("max", "min"):
            form = self._beside(CLIPS[name == "min"], inputs)
            return self._share(form.name, form.z) if form.name in _SYMMETRIC and not form.is_negated else None
        if name not in ("sub", "div"):
            return None
        above, (kind, z, is_negated) = self._form(inputs[0]), self._form(inputs[1])
        if name == "sub":
            return (
                self._share(kind, -z)
                if _is(inputs[0], 1.0) and kind in _SYMMETRIC and not is_negated
                else None
            )
        if kind != "1 + exp" or is_negated:
            return None
        if above.name == "exp" and above.z is z and not above.is_negated:
            return self._share("logistic", z)
        return self._share("logistic", -z) if _is(inputs[0], 1.0) else None


def _safe_at_the_corner(name: str, count: Array, value: Array) -> Array:
    """JAX's xlogy and xlog1py have a NaN slope at 0 log 0, and no second derivative for an integer."""
    is_corner = (count == 0) & (value == (0 if name == "xlogy" else -1))
    return getattr(jax.scipy.special, name)(jnp.asarray(count, float), jnp.where(is_corner, 1.0, value))


def _times(count: Array, log: Array) -> Array:
    return count * jnp.where((count == 0) & (log == -jnp.inf), 0.0, log)


def _is(value: Any, number: float) -> bool:
    return not is_traced(value) and np.shape(value) == () and float(value) == number
