"""What gets printed."""

import functools

import matplotlib.pyplot as plt
import matplotlib.text
import numpy as np
import pytest
import tqdm
from jax.scipy.stats import norm
from numpy.testing import assert_allclose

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
    bar = tqdm.tqdm
    for delay, progress, shown in [(1e3, True, False), (0, True, True), (0, False, False)]:
        monkeypatch.setattr(tqdm, "tqdm", functools.partial(lambda d, **o: bar(**{**o, "delay": d}), delay))
        fit.bootstrap(10, progress=progress)
        assert ("Bootstrap" in capsys.readouterr().err) == shown


HOSTILE = r"$a_1 & 50% <b>\input{x}$"


@pytest.fixture(scope="module")
def hostile():
    init = {HOSTILE: 0.0, "_sd": jx.positive(1.0)}
    return jx.mle(
        lambda p, row: norm.logpdf(row["y"], p[HOSTILE], p["_sd"]),
        init,
        {"y": D1, HOSTILE: [HOSTILE, "b"] * 2},
    )


def test_table_sets_results_side_by_side():
    fit = fitted("logit_birthwt")
    results = {
        "full": fit,
        "small": fit.refit(fix={"age": 0.0}),
        "profile": fit.profile(),
        "boot": fit.bootstrap(50),
    }
    lines = [line.split() for line in jx.table(results, digits=3).splitlines()]
    assert lines[0] == list(results) and lines[4] == ["age", "-0.018", "-0.018", "-0.018"]
    assert lines[5][:3] == ["(0.035)", "[-0.089,", "0.050]"]
    assert ["Observations", "189", "189"] in lines


def test_table_gives_a_statistic_its_digits():
    test = jx.Estimate(2.0, 0.3).test(lambda value: value)
    assert jx.table({"zero": test}, digits=4).splitlines()[2].split() == ["Wald", "13.3333"]


def test_table_escapes_labels(hostile):
    latex, html = (jx.table({"<i>#1": hostile}, format) for format in ("latex", "html"))
    assert r"\$a\_1 \& 50\% \textless{}b\textgreater{}\textbackslash{}input\{x\}\$ & 3.000" in latex
    assert r"\textless{}i\textgreater{}\#1" in latex and "<i>" not in latex
    assert "&lt;b&gt;" in html and "<b>" not in html and "<i>" not in html


def test_every_result_plots_and_labels_stay_text(hostile):
    predicted = hostile.predict(lambda p, row: {HOSTILE: p[HOSTILE] * row["y"], "_sd": p["_sd"]})
    profile = hostile.profile()
    drawn = [
        hostile.plot(),
        hostile.bootstrap(20).plot(),
        profile.plot()[0],
        profile.plot_contours(levels=[0.5]),
    ]
    for ax in [*drawn, predicted.plot(), predicted.plot(HOSTILE)]:
        ax.figure.canvas.draw()
        texts = [text for text in ax.figure.findobj(matplotlib.text.Text) if HOSTILE in text.get_text()]
        assert texts and not any(text.get_parse_math() for text in texts)
    assert_allclose(drawn[0].collections[0].get_segments()[0][:, 0], hostile.conf_int()[0])
    assert_allclose(predicted.plot().lines[0].get_xydata(), np.c_[D1, 3 * np.array(D1)])
    assert "p-value" in hostile.test(lambda p: p[HOSTILE]).plot().get_xlabel()
    plt.close("all")
