"""Curvature for neural networks: Fisher operators, second-order optimisers for Optax, and tools built on them.

Layers are found in the network's trace, so nothing is registered. Everything keeps the network's own precision.
"""

from jaxest.nn._fisher import fisher
from jaxest.nn._table import layers
from jaxest.nn._kfac import kfac
