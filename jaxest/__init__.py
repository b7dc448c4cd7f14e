"""Estimates, standard errors and fast bootstraps from one log-likelihood, on JAX."""

from jaxest._estimators.information import fisher, score
from jaxest._estimators.m_estimate import m_estimate
from jaxest._estimators.mle import mle
from jaxest._inference.covariances import Cluster
from jaxest._inputs.declarations import bounded, fixed, named, ordered, positive, positive_definite, simplex
from jaxest._results.bootstrap import Bootstrap
from jaxest._results.estimate import Estimate
from jaxest._results.fit import Fit, FitError
from jaxest._results.test import Test
from jaxest._solving.verdict import STATUSES

__version__ = "0.1.0"

__all__ = [
    "STATUSES",
    "Bootstrap",
    "Cluster",
    "Estimate",
    "Fit",
    "FitError",
    "Test",
    "bounded",
    "fisher",
    "fixed",
    "m_estimate",
    "mle",
    "named",
    "ordered",
    "positive",
    "positive_definite",
    "score",
    "simplex",
]
