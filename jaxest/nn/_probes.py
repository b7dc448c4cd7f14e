"""Reads each layer's inputs and output gradients out of an ordinary backward pass.

A probe is an extra argument that changes nothing, and whose cotangent is any summary of those two. JAX then
sums the summaries over a loop's steps, stacks them over a scan's layers, and keeps rematerialising.
"""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jaxest._arrays import Array, PyTree
from jaxest._tracing.jaxprs import aval, bind, run
from jaxest.nn._discovery import Site, bodies, scan_layout
from jaxest.nn._network import Network

Summary = Callable[[Array | None, Array], PyTree]
"""Of a and g, shaped (matrices, positions, features). A scale or a bias has no a."""


def probed(
    network: Network, leaves: Sequence[Array], summaries: Mapping[Site, Summary]
) -> Callable[[Array], tuple[dict[Site, PyTree], list[Array]]]:
    """From a cotangent of the whitened outputs to each site's summary, and the gradient."""
    closed, precision = network.captured.program.closed, network.parameters.precision
    readers = {
        site: functools.partial(_read, site, summary, precision) for site, summary in summaries.items()
    }

    def whitened(probes: list[PyTree], leaves: list[Array]) -> Array:
        inputs = [*closed.consts, *network.arguments(leaves)]
        return _Pass(readers).run(closed.jaxpr, inputs, dict(zip(readers, probes)), 0)[0]

    blanks = [_blank(site, read, precision) for site, read in readers.items()]
    _, pull = jax.vjp(whitened, blanks, list(leaves))

    def backward(cotangent: Array) -> tuple[dict[Site, PyTree], list[Array]]:
        found, gradient = pull(cotangent)
        return {
            site: jax.tree.map(functools.partial(_unstacked, site), one) for site, one in zip(readers, found)
        }, gradient

    return backward


def _read(site: Site, summary: Summary, precision: Any, x: Array, g: Array) -> PyTree:
    """An entrywise site's x is its operand's slope in the parameter."""
    use, g = site.use, g.astype(precision)
    if use.inputs is None:
        return summary(None, use.outputs.arrange(site.view.gain * x.astype(precision) * g))
    a = use.activations(x)
    return summary(
        a if use.kind == "embedding" else a.astype(precision), use.outputs.arrange(site.view.gain * g)
    )


def _blank(site: Site, read: Callable, precision: Any) -> PyTree:
    eqn, operand = site.use.eqn, site.use.operand
    g = aval(eqn.invars[operand] if eqn.primitive.name == "concatenate" else eqn.outvars[0])
    shapes = jax.eval_shape(read, g if site.use.inputs is None else aval(eqn.invars[1 - operand]), g)
    lengths = [length for length, _ in site.view.layers]
    return jax.tree.map(lambda leaf: jnp.zeros((*lengths, *leaf.shape), precision), shapes)


def _unstacked(site: Site, array: Array) -> Array:
    """A scan's layers join the axis of matrices."""
    return array.reshape(-1, *array.shape[len(site.view.layers) + 1 :])


@functools.partial(jax.custom_vjp, nondiff_argnums=[0])
def _tap(read: Callable, value: Array, x: Array, probe: PyTree) -> Array:
    return value


_tap.defvjp(lambda read, value, x, probe: (value, x), lambda read, x, g: (g, None, read(x, g)))


class _Pass:
    def __init__(self, readers: Mapping[Site, Callable]) -> None:
        self.readers = readers

    def run(self, jaxpr: Any, inputs: Sequence[Array], probes: dict[Site, PyTree], depth: int) -> list[Array]:
        here: dict[JaxprEqn, dict[Site, PyTree]] = collections.defaultdict(dict)
        for site, probe in probes.items():
            path = site.view.path
            here[path[depth].eqn if depth < len(path) else site.use.eqn][site] = probe
        operands: dict[JaxprEqn, list[Array]] = {}

        def rule(eqn: JaxprEqn, values: list[Array]) -> list[Array]:
            operands[eqn] = values
            if eqn not in here:
                return bind(eqn, values)
            if any(site.use.eqn is not eqn for site in here[eqn]):
                return self._enter(eqn, values, here[eqn], depth)
            return self._tapped(eqn, here[eqn], operands)

        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))
        return run(jaxpr.eqns, known, jaxpr.outvars, rule)

    def _tapped(
        self, eqn: JaxprEqn, probes: dict[Site, PyTree], operands: dict[JaxprEqn, list[Array]]
    ) -> list[Array]:
        values = list(operands[eqn])
        for site in (site for site in probes if site.use.inputs is None):
            # Broadcast first, so that the gradient is not yet summed over the positions.
            value = values[site.use.operand]
            shape = value.shape if eqn.primitive.name == "concatenate" else aval(eqn.outvars[0]).shape
            value, slope = (jnp.broadcast_to(array, shape) for array in (value, _slope(site, operands)))
            values[site.use.operand] = _tap(self.readers[site], value, slope, probes[site])
        (output,) = bind(eqn, values)
        for site in (site for site in probes if site.use.inputs is not None):
            output = _tap(self.readers[site], output, values[1 - site.use.operand], probes[site])
        return [output]

    def _enter(
        self, eqn: JaxprEqn, values: list[Array], probes: dict[Site, PyTree], depth: int
    ) -> list[Array]:
        def body(branch: int, inputs: Sequence[Array], probes: dict[Site, PyTree] = probes) -> list[Array]:
            own = {site: probe for site, probe in probes.items() if site.view.path[depth].branch == branch}
            closed = bodies(eqn)[branch][0]
            return self.run(closed, [*closed.consts, *inputs], own, depth + 1)

        match eqn.primitive.name:
            case "remat2":
                return jax.checkpoint(functools.partial(body, 0), policy=eqn.params["policy"])(values)
            case "cond":
                return lax.switch(
                    values[0], [functools.partial(body, i) for i in range(len(bodies(eqn)))], values[1:]
                )
            case "scan":
                carried, scanned = scan_layout(eqn)
                stacked = [site for site in probes if site.view.path[depth].stride is not None]

                def step(
                    carry: list[Array], sliced: tuple[list[Array], list[PyTree]]
                ) -> tuple[list[Array], list[Array]]:
                    outputs = body(
                        0,
                        [*values[: carried.start], *carry, *sliced[0]],
                        probes | dict(zip(stacked, sliced[1])),
                    )
                    return outputs[: len(carry)], outputs[len(carry) :]

                options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
                carry, rest = lax.scan(
                    step, values[carried], (values[scanned], [probes[s] for s in stacked]), **options
                )
                return [*carry, *rest]
        return body(0, values)


def _slope(site: Site, operands: dict[JaxprEqn, list[Array]]) -> Array:
    """Of the site's operand in the view that it came from, entry by entry."""
    eqn, operand = (*site.lead_in, (site.use.eqn, site.use.operand))[0]

    def lead_in(value: Array) -> Array:
        for eqn, operand in site.lead_in:
            (value,) = bind(eqn, [value if i == operand else other for i, other in enumerate(operands[eqn])])
        return value

    start = lax.stop_gradient(operands[eqn][operand])
    return lax.stop_gradient(jax.jvp(lead_in, (start,), (jnp.ones_like(start),))[1])
