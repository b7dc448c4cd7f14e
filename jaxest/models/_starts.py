"""Where a regression's fit starts."""

import collections
import itertools
from typing import Any

import numpy as np

from jaxest._arrays import Array
from jaxest._inputs.coding import Design
from jaxest._inputs.declarations import named, ordered, positive
from jaxest._inputs.wording import quoted
from jaxest.models._family import LINKS
from jaxest.models._formula import MEAN, Specification


def _rough_fit(spec: Specification, frame: Design, y: Array) -> tuple[Array, float] | None:
    """Least squares of a few rows on the link's scale, and the family's scale from its residuals."""
    if spec.family.first_scale is None:
        return None
    rows = slice(None, None, 1 + len(y) // max(2000, 20 * len(spec.means[0].labels)))
    x, z = frame[MEAN][rows], LINKS[spec.link].forward(y[rows] + (spec.family.support == "count") / 2)
    z = z - np.ravel(frame[spec.offset][rows]) if spec.offset else z
    if (known := np.isfinite(z + x.sum(1))).sum() <= 2 * x.shape[1]:
        return None
    sizes = abs(x[known]).max(0).clip(1e-300)
    slopes = np.linalg.lstsq(x[known] / sizes, z[known], 1e-7)[0] / sizes
    # A positive mean that is linear in the terms could start below 0.
    is_safe = spec.link == spec.family.links[0] and (sd := float((z - x @ slopes)[known].std())) > 0
    return (slopes, spec.family.first_scale(sd)) if is_safe else None


def start(spec: Specification, frame: Design, y: Array) -> dict[str, Any]:
    """From a rough fit, or with slopes of 0 and the response's own level and spread."""
    family, rough = spec.family, _rough_fit(spec, frame, y)
    if not (is_finite := np.isfinite(y)).all():
        y = y[is_finite] if is_finite.any() else np.zeros(1)
    if rough is None:
        level = LINKS[spec.link].forward(y.mean()) - (np.nanmean(frame[spec.offset]) if spec.offset else 0)
        starts = {"Intercept": level if np.isfinite(level) else 0.0}
        spread = y.std() if family.links[0] == "identity" and y.std() else 1.0
    else:
        starts, spread = dict(zip(spec.means[0].labels, rough[0])), rough[1]
    extras = ({family.scale: positive(spread)} if family.scale else {}) | dict(family.extras)
    for name in spec.others:
        starts[f"{spec.labels[name]}:Intercept"] = np.log(spread) if name == family.scale else extras[name]
    if family.classes == "ordered" and (levels := spec.response.levels):
        cuts: Array = LINKS[spec.link].forward(np.bincount(y.astype(int)).cumsum()[:-1] / len(y))
        extras["cuts"] = named(ordered(cuts), [f"{low}|{high}" for low, high in itertools.pairwise(levels)])
    terms = [label for predictor in (*spec.means, *spec.others.values()) for label in predictor.labels]
    if twice := [term for term, count in collections.Counter(terms).items() if count > 1]:
        raise ValueError(f"{quoted(twice)} would label two coefficients. Rename that column.")
    return {term: starts.get(term, 0.0) for term in terms} | {
        spec.labels[name]: value for name, value in extras.items() if name not in spec.others
    }
