"""What gets printed."""

import functools

import numpy as np
import pytest
import tqdm.auto

import jaxest as jx
from jaxest._report.report import in_error_units
from tests.models import D1, fitted, unit_normal


def test_fit_says_how_its_errors_were_made():
    text = " ".join(str(fitted("poisson_cluster_epil").with_cov(jx.Cluster("subject"))).split())
    assert "Observations 236 Log-likelihood -817.488 (AIC 1646.98, BIC 1667.76)" in text
    assert "clustered by subject (59 clusters), CR1" in text and "t with 58 degrees of freedom" in text
    assert "trt -0.346 0.180 -1.92 0.0592 -0.706 0.014" in text


def test_weights_and_scales_are_stated():
    assert "1,681, from 72 rows with frequency weights" in str(fitted("ordered_logit_housing"))
    assert "log scale and mapped back: theta" in str(fitted("negbin_quine"))
    assert "chi-square(1)" in str(fitted("negbin_quine").test(lambda p: p["SexM"]))


def test_labels_stay_text_in_html():
    label, column = "<script>a</script>", "<b>&"
    data = {"y": D1, column: [0, 0, 1, 1]}
    fit = jx.mle(
        lambda p, row: unit_normal(p[label], row["y"]),
        {label: jx.positive(1.0)},
        data,
        cov=jx.Cluster(column),
    )
    for result in (fit, fit.delta(lambda p: p), fit.bootstrap(5)):
        html = result._repr_html_()
        assert (
            "&lt;script&gt;a" in html
            and "&lt;b&gt;&amp;" in html
            and label not in html
            and column not in html
        )


@pytest.mark.parametrize(
    ("value", "error", "text"),
    [
        (1.23456, 0.0456, "1.2346"),
        (-1e-9, 0.5, "0.000"),
        (15599.28, 5559.0, "15599"),
        (-1.00982e-8, 1.4e-9, "-1.010e-08"),
        (1e8 + 3, 0.9, "100000003.000"),
        (2.5, np.nan, "2.5"),
        (np.inf, 1.0, "inf"),
    ],
)
def test_numbers_follow_their_errors(value, error, text):
    assert in_error_units(value, error) == text


def test_progress_bar_shows_on_long_runs_only(capsys, monkeypatch):
    fit = jx.mle(unit_normal, 0.0, D1)
    fit.bootstrap(10, progress=False)
    bar = tqdm.auto.tqdm
    for delay, progress, shown in [(1e3, True, False), (0, True, True), (0, False, False)]:
        monkeypatch.setattr(
            tqdm.auto, "tqdm", functools.partial(lambda d, **o: bar(**{**o, "delay": d}), delay)
        )
        fit.bootstrap(10, progress=progress)
        assert ("Bootstrap" in capsys.readouterr().err) == shown
