"""Error bars for the evaluation of models: scores, comparisons, rankings and calibration."""

from jaxest.evaluate._auc import auc
from jaxest.evaluate._calibration import calibration, cross_entropy, temperature
from jaxest.evaluate._metrics import f1, metric
from jaxest.evaluate._ratings import bradley_terry
from jaxest.evaluate._scores import accuracy, compare, mcnemar, mean
from jaxest.evaluate._sizes import size_for_power, size_for_width

__all__ = [
    "accuracy",
    "auc",
    "bradley_terry",
    "calibration",
    "compare",
    "cross_entropy",
    "f1",
    "mcnemar",
    "mean",
    "metric",
    "size_for_power",
    "size_for_width",
    "temperature",
]
