"""Curvature for neural networks: Fisher operators, Optax optimisers, and tools built on them.

Layers are found in the network's trace, so nothing is registered. Everything keeps the network's own
precision.
"""

from jaxest.nn._consolidation import consolidation
from jaxest.nn._fisher import fisher
from jaxest.nn._kfac import kfac
from jaxest.nn._laplace import Laplace, laplace
from jaxest.nn._natural_gradient import natural_gradient
from jaxest.nn._operators import Fisher
from jaxest.nn._predictive import Predictive
from jaxest.nn._pruning import prune, saliency
from jaxest.nn._shampoo import shampoo
from jaxest.nn._spectra import Spectra, spectra
from jaxest.nn._table import Layers, layers

__all__ = [
    "Fisher",
    "Laplace",
    "Layers",
    "Predictive",
    "Spectra",
    "consolidation",
    "fisher",
    "kfac",
    "laplace",
    "layers",
    "natural_gradient",
    "prune",
    "saliency",
    "shampoo",
    "spectra",
]
