"""Ready models. Each only builds a likelihood or a loss, and hands it to an estimator."""

from jaxest.models import families
from jaxest.models._decomposition import bias_variance
from jaxest.models._discriminants import Discriminant, discriminant
from jaxest.models._distributions import distribution, exponential_family
from jaxest.models._family import Family
from jaxest.models._regress import regress
from jaxest.models._regression import Regression
from jaxest.models._scaling import ScalingLaw, scaling_law

__all__ = [
    "Discriminant",
    "Family",
    "Regression",
    "ScalingLaw",
    "bias_variance",
    "discriminant",
    "distribution",
    "exponential_family",
    "families",
    "regress",
    "scaling_law",
]
