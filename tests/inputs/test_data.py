"""Data as people hold it, missing values and weights."""

import datetime
from decimal import Decimal

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import jaxest as jx
from tests.models import D1, D2, simple_logit, unit_normal

ZEROS = {"a": 0.0, "b": 0.0}
FRAME = pd.DataFrame(D2)


def mean_of_y(m, row):
    return unit_normal(m, row["y"])


HOLDERS = {
    "pandas": FRAME,
    "polars": pl.DataFrame(D2),
    "lazy polars": pl.LazyFrame(D2),
    "arrow": pa.table(D2),
    "lists": {name: values.tolist() for name, values in D2.items()},
    "series": dict(FRAME.items()),
    "jax arrays": {name: jnp.asarray(values) for name, values in D2.items()},
    "records": FRAME.to_records(index=False),
    "small types": FRAME.astype({"x": "float32", "y": "uint8"}),
    "booleans": FRAME.astype({"x": "int8", "y": bool}),
    "nullable": FRAME.astype({"x": "Int64", "y": "boolean"}),
    "arrow types": FRAME.astype({"x": "double[pyarrow]", "y": "int16[pyarrow]"}),
    "objects": FRAME.assign(x=[Decimal(i) for i in range(8)], y=FRAME.y.astype(object)),
    "categorical": FRAME.astype("category"),
    "odd index": FRAME.set_axis(list("aabbzzcc")),
    "unused columns": FRAME.assign(
        name="x", gaps=np.nan, day=datetime.date(2020, 1, 1), lists=[[1], [1, 2]] * 4
    ),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_every_holder_gives_the_same_fit(holder):
    fit = jx.mle(simple_logit, ZEROS, HOLDERS[holder])
    assert_allclose([fit.params["b"], fit.se["b"]], [0.594084, 0.432242], rtol=2e-6)


@pytest.mark.parametrize("data", [D1, tuple(D1), np.array(D1), pd.Series(D1), pl.Series(D1)], ids=type)
def test_one_array_is_the_response(data):
    assert jx.mle(lambda m, y: dist.Normal(m, 1), 0.0, data).params == pytest.approx(3)


def test_matrix_columns_and_nested_data():
    x = np.column_stack([np.ones(8), D2["x"]])

    def slope(pick, data):
        def loglik(b, row):
            x, y = pick(row)
            return simple_logit({"a": x @ b, "b": 0}, {"x": 0, "y": y})

        return jx.mle(loglik, np.zeros(2), data).flat[1]

    slopes = [
        slope(lambda row: row, (x, D2["y"])),
        slope(lambda row: (row["in"]["x"], row["y"]), {"in": {"x": x}, "y": D2["y"]}),
        slope(lambda row: (row["x"], row["y"]), pd.DataFrame({"x": list(x), "y": D2["y"]})),
        slope(lambda row: (row["x"], row["y"]), pl.DataFrame({"x": x, "y": D2["y"]})),
        slope(lambda row: (row["x"], row["y"]), {"x": pd.DataFrame(x), "y": D2["y"]}),
    ]
    assert_allclose(slopes, 0.594084, rtol=1e-6)


def test_integers_do_not_overflow():
    data = {"g": [0, 0], "y": np.array([100_000, 300_000])}
    assert jx.m_estimate(
        lambda m, row: (row["y"] ** 4 - m[row["g"]]) ** 2, np.zeros(1), data
    ).flat == pytest.approx(41e20)


def test_flags_can_be_combined():
    data = pd.DataFrame({"y": D1, "old": [True, True, False, False], "ill": [False, True, False, True]})
    fit = jx.mle(lambda m, row: unit_normal(m, row["y"] * (row["ill"] & ~row["old"])), 0.0, data)
    assert fit.params == pytest.approx(1.5)
    with pytest.raises(TypeError, match="applies ~"):
        jx.mle(lambda m, row: unit_normal(m, ~row["old"]), 0.0, data.astype(float))


def test_a_fit_does_not_follow_later_changes_to_the_frame():
    frame = pd.DataFrame({"y": D1, "g": list("aabb")})
    fit = jx.mle(mean_of_y, 0.0, frame)
    assert frame.equals(pd.DataFrame({"y": D1, "g": list("aabb")}))
    frame.loc[0, "y"] = 100
    frame["g"] = list("abab")
    assert fit.with_cov(jx.Cluster("g")).se == pytest.approx(1.5)


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        ({"y": [1, np.nan, 3, None]}, ValueError, r"missing .* column 'y', rows 1 and 3"),
        (pd.DataFrame({"y": pd.array([1, None], "Int64")}), ValueError, r"missing .* column 'y', row 1"),
        (pl.DataFrame({"y": [True, None]}), ValueError, r"missing .* column 'y', row 1"),
        ({"y": np.ma.array([1, 2], mask=[0, 1])}, ValueError, r"missing .* column 'y', row 1"),
        (pd.DataFrame({"y": [1, "n/a"]}), TypeError, r"text in column 'y' \('n/a' in row 1\)"),
        (pl.DataFrame({"y": ["a", "b"]}), TypeError, "text in column 'y'"),
        (pd.DataFrame({"y": pd.to_datetime(["2020-01-01"])}), TypeError, "dates .* column 'y'"),
        ({"y": [1j]}, TypeError, "complex numbers in column 'y'"),
        ({"y": []}, ValueError, "no rows"),
        (pd.DataFrame({"y": D1}).iloc[:0], ValueError, "no rows"),
        ({}, ValueError, "no rows"),
        (list(np.ones((7, 2))), ValueError, "could be rows or columns"),
        ({"Y": D1}, KeyError, "reads 'y', which is not a column. Did you mean 'Y'"),
        ({"y": 3.0}, ValueError, "column 'y' is the single value"),
        ({"y": [[1], [1, 2]]}, ValueError, "rows of column 'y' differ in length"),
        ({"y": np.ones((4, 1))}, ValueError, r"returns shape \(1,\).*column 'y' has shape \(4, 1\)"),
        ({"y": np.ones((4, 3))}, ValueError, r"returns shape \(3,\), but must return one number"),
    ],
)
def test_bad_data(data, error, message):
    with pytest.raises(error, match=message):
        jx.mle(mean_of_y, 0.0, data)


def test_a_fit_does_not_follow_later_changes_to_arrays():
    data = {"y": np.array(D1), "g": np.array([0, 0, 1, 1])}
    fit = jx.mle(mean_of_y, 0.0, data)
    data["y"][:], data["g"][:] = 0, [0, 1, 0, 1]
    assert fit.with_cov(jx.Cluster("g")).se == pytest.approx(1.5)


@pytest.mark.parametrize(
    "labels",
    [
        pd.Series([10**17, 10**17, 10**17 + 1, 10**17 + 1, None], dtype="Int64"),
        pl.Series([10**17, 10**17, 10**17 + 1, 10**17 + 1, None]),
        ["a", "a", "b", "b", np.nan],
    ],
    ids=type,
)
def test_cluster_labels_with_gaps(labels):
    assert jx.mle(unit_normal, 0.0, [*D1, 99], cov=jx.Cluster(labels), missing="drop").se == pytest.approx(
        1.5
    )


def test_a_flag_cannot_keep_its_gaps():
    data = pd.DataFrame({"old": pd.array([True, False, None], "boolean")})
    with pytest.raises(ValueError, match="column 'old' as an index or a flag"):
        jx.mle(lambda m, row: unit_normal(m, ~row["old"]), 0.0, data, missing="keep")


def test_comparing_with_text_is_not_silently_false():
    with pytest.raises(TypeError, match="text in column 'sex'"):
        jx.mle(lambda m, row: unit_normal(m, row["sex"] == "F"), 0.0, {"sex": ["F", "M"]})


def test_columns_of_different_lengths():
    with pytest.raises(ValueError, match="'x' has 8 rows and 'y' has 7"):
        jx.mle(simple_logit, ZEROS, {"x": D2["x"], "y": D2["y"][1:]})


def test_series_in_another_order():
    with pytest.raises(ValueError, match="another order"):
        jx.mle(simple_logit, ZEROS, FRAME, freq_weights=FRAME.x[::-1])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"cov": "HCO"}, ValueError, "Did you mean 'HC"),
        ({"cov": "cluster"}, ValueError, "jx.Cluster"),
        ({"cov": jx.Cluster("firm")}, ValueError, "'firm', which is not a column"),
        ({"missing": "omit"}, ValueError, "'raise', 'drop' and 'keep'"),
        ({"missing": {"z": "drop"}}, ValueError, "'z', which is not a column"),
        ({"weights": "x"}, TypeError, "weights"),
        ({"response": "z"}, ValueError, "response= names 'z'"),
        ({"freq_weights": "x", "prob_weights": "x"}, ValueError, "not both"),
        ({"freq_weights": [1, 2]}, ValueError, "each of the 8 rows"),
        ({"freq_weights": D2["x"] - 1}, ValueError, "not negative.*row 0"),
        ({"freq_weights": np.zeros(8)}, ValueError, "every weight is zero"),
        ({"freq_weights": [np.nan] + [1] * 7, "missing": "keep"}, ValueError, "missing .*row 0"),
        ({"per_row": False, "missing": "drop"}, ValueError, "cannot apply with per_row=False"),
        ({"per_row": False, "freq_weights": "x"}, ValueError, "cannot apply with per_row=False"),
        ({"tol": 0}, ValueError, "tol="),
        ({"max_steps": 2.5}, TypeError, "max_steps="),
        ({"starts": 0}, ValueError, "starts="),
        ({"starts": [{"a": 1.0}]}, ValueError, r"starts\[0\].*`b`"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        jx.mle(simple_logit, ZEROS, D2, **options)


@pytest.mark.parametrize(
    ("model", "options", "error", "message"),
    [
        (
            lambda m, y: unit_normal(m, y).sum(),
            {"per_row": False},
            ValueError,
            "one term for each of the 4 rows",
        ),
        (lambda m, y: np.exp(m), {}, TypeError, "Use jax.numpy"),
        (lambda m, y: m if y > 0 else -m, {}, TypeError, "jnp.where"),
        (lambda m, y: None, {}, TypeError, "must return a number"),
    ],
)
def test_bad_models(model, options, error, message):
    with pytest.raises(error, match=message):
        jx.mle(model, 0.0, D1, **options)


def test_a_distribution_needs_its_column():
    with pytest.raises(ValueError, match="response="):
        jx.mle(lambda m, row: dist.Normal(m), 0.0, {"y": D1})


class TestMissing:
    def test_weights_and_clusters_are_dropped_with_their_rows(self):
        frame = pd.DataFrame(
            {
                "y": [1, np.nan, 2, 3, 6, 8, 9],
                "g": ["a", "b", "a", "b", "b", None, "c"],
                "w": [1, 9, 2, 1, 3, 1, np.nan],
            }
        )
        dropped, clean = (
            jx.mle(mean_of_y, 0.0, data, missing="drop", prob_weights="w", cov=jx.Cluster("g"))
            for data in (frame, frame.dropna())
        )
        assert_allclose([dropped.params, dropped.se, dropped.nobs], [26 / 7, clean.se, 4])
        assert dropped.with_cov(jx.Cluster(frame.g.to_numpy())).se == pytest.approx(clean.se)
        assert "3 rows with missing values dropped" in str(dropped)

    def test_policy_by_column(self):
        data = {"x": [np.nan, 1, 1, 1, 1], "y": [1, 2, 3, 6, np.nan]}

        def loglik(m, row):
            return unit_normal(m, row["y"] + jnp.isnan(row["x"]))

        assert jx.mle(loglik, 0.0, data, missing={"x": "keep", "y": "drop"}).params == pytest.approx(3.25)
        with pytest.raises(ValueError, match="column 'y', row 4"):
            jx.mle(loglik, 0.0, data, missing={"x": "keep"})

    def test_missing_cluster_label(self):
        with pytest.raises(ValueError, match="labels are missing in column 'g', row 2"):
            jx.mle(mean_of_y, 0.0, {"y": D1, "g": ["a", "b", None, "b"]}, cov=jx.Cluster("g"))

    def test_nothing_left(self):
        with pytest.raises(ValueError, match="every row has a missing value"):
            jx.mle(unit_normal, 0.0, [np.nan], missing="drop")


class TestWeights:
    def test_counts_against_sampling_weights(self):
        assert jx.mle(unit_normal, 0.0, D1, freq_weights=[100] * 4).se == pytest.approx(0.05)
        fit = jx.mle(unit_normal, 0.0, D1, prob_weights=[100] * 4)
        assert (fit.se, fit.nobs) == pytest.approx((0.935414, 4))
        for figure in ("aic", "bic"):
            with pytest.raises(ValueError, match="prob_weights"):
                getattr(fit, figure)

    def test_sampling_weights_give_the_survey_variance(self):
        w, y = np.array([1.0, 5, 2, 3]), np.array(D1)
        mean = np.average(y, weights=w)
        fit = jx.mle(unit_normal, 0.0, y, prob_weights=1e6 * w)
        assert_allclose([fit.params, fit.se], [mean, np.linalg.norm(w * (y - mean)) / w.sum()])

    @pytest.mark.parametrize("kind", ["freq_weights", "prob_weights"])
    def test_a_row_of_weight_zero_does_not_poison_the_sum(self, kind):
        fit = jx.mle(
            lambda m, y: unit_normal(m, y) + 0 * jnp.log(m + y), 1.0, [*D1, -99], **{kind: [1, 1, 1, 1, 0]}
        )
        assert_allclose([fit.params, fit.with_cov("observed").se, fit.nobs], [3, 0.5, 4])


def test_a_design_names_the_source_of_a_gap_and_forgets_a_level_that_was_dropped():
    def fit(frame, **options):
        data = jx.design(frame, x="arm + dose")
        return jx.nls(lambda beta, row: row["x"] @ beta, jx.per("x"), data, response="y", **options)

    frame = pd.DataFrame(
        {"arm": list("abbbccc"), "dose": [1, 2, 3, 5, 1, 4, 2], "y": [None, 1, 2, 4, 3, 9, 4]}
    )
    pd.testing.assert_frame_equal(fit(frame, missing="drop").summary(), fit(frame.dropna()).summary())
    with pytest.raises(ValueError, match="column 'dose', row 2"):
        fit(frame.assign(y=1.0, dose=frame.dose.replace(3, np.nan)))


def test_a_formula_that_converts_integers_to_text_sees_integers():
    data = jx.design(
        {"g": np.array([1, 2, 1])}, x='0 + I(1 * (g.astype(str) == "1")) + I(g.map(str).str.len())'
    )
    assert_allclose(data["x"], [[1, 1], [0, 1], [1, 1]])
