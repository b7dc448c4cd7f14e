"""Precision, the program cache, and indices."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
import scipy.special
from jax.scipy.special import gammaln
from numpy.testing import assert_allclose

import jaxest as jx
from jaxest._tracing.capture import capture
from jaxest._tracing.fast_math import with_fast_math
from tests.models import D1, unit_normal


def test_import_is_light_and_changes_no_setting():
    code = (
        "import sys, jax; before = dict(jax.config.values); import jaxest;"
        "assert before == jax.config.values;"
        "assert not {'pandas', 'scipy', 'numpyro', 'tqdm'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_results_are_numpy_float64_and_the_scope_closes():
    fit = jx.mle(lambda p, y: unit_normal(p["m"][0], y), {"m": np.zeros(1)}, D1)
    for array in (
        fit.flat,
        fit.cov,
        fit.params["m"],
        fit.se["m"],
        fit.conf_int(),
        jx.score(fit),
        jx.fisher(fit),
    ):
        assert type(array) is np.ndarray and array.dtype == np.float64
    assert jnp.ones(1).dtype == np.float32


@pytest.mark.slow
def test_an_array_shared_with_32_bit_code_keeps_its_digits_and_still_works_there():
    offsets = np.array([1e8 + 0.5, 1.0])
    theirs = jax.jit(lambda t: t * offsets)
    theirs(1.0)
    fit = jx.mle(lambda m, y: unit_normal(m, y + jnp.asarray(offsets)[0]), 0.0, D1)
    assert fit.params == pytest.approx(1e8 + 3.5, abs=1e-6)
    assert theirs(2.0)[1] == 2 and jax.jit(lambda t: t + offsets)(1.0)[1] == 2


@pytest.mark.parametrize(
    ("transform", "exact"),
    [
        (lambda y: gammaln(y.astype(jnp.int32) + 1), np.log([1, 2, 6, 720])),
        (lambda y: jnp.exp(y > 2), np.exp([0, 0, 1, 1])),
        (lambda y: jax.nn.softplus(y.astype(jnp.float32)), np.logaddexp(0, D1)),
        (
            lambda y: jax.lax.scan(lambda c, _: (c / 3, None), y.astype(jnp.float32), length=2)[0],
            np.array(D1) / 9,
        ),
    ],
)
def test_single_precision_inside_the_model_is_widened(transform, exact):
    assert jx.mle(lambda m, y: unit_normal(m, transform(y)), 0.0, D1).params == pytest.approx(
        exact.mean(), rel=1e-13
    )


def test_changed_closures_give_new_answers_without_compiling(compilations):
    setting = {"shift": 0.3, "scales": np.ones(2)}

    def loglik(m, y):
        return unit_normal(m, y * jnp.sum(setting["scales"]) + setting["shift"])

    first = jx.mle(loglik, 0.0, D1)
    scores = jx.score(first)
    compilations.clear()
    for i in range(3, 23):
        setting["shift"] = i + 0.1
        setting["scales"][0] = i
        assert jx.mle(loglik, 0.0, np.array(D1) + i).params == pytest.approx((3 + i) * (i + 1) + i + 0.1)
    assert_allclose(jx.score(first), scores)  # it keeps the model as it was fitted
    assert not compilations


@pytest.mark.parametrize("helper", ["jit", "scan"])
def test_helpers_that_jax_caches_are_traced_afresh(helper, compilations):
    setting = {"scale": 3.0}
    scaled = jax.jit(lambda y: y * setting["scale"])

    def step(carry, y):
        return carry, y * setting["scale"]

    def loglik(m, y):
        return unit_normal(m, scaled(y) if helper == "jit" else jax.lax.scan(step, 0.0, y)[1])

    assert jx.mle(loglik, 0.0, D1, per_row=False).params == pytest.approx(9)
    compilations.clear()
    assert jx.mle(loglik, 0.0, D1, per_row=False).params == pytest.approx(9)
    assert not compilations
    setting["scale"] = 10.0
    assert jx.mle(loglik, 0.0, D1, per_row=False).params == pytest.approx(30)


def test_a_jitted_helper_still_works_in_32_bits_afterwards():
    weights = np.array([1.5, 2.5])
    helper = jax.jit(lambda y: jnp.sum(y * weights))
    assert jx.mle(lambda m, y: unit_normal(m, helper(y)), 0.0, D1).params == pytest.approx(12)
    assert helper(1.0) == 4 and (jnp.ones(2) * weights)[0] == 1.5


def test_a_value_read_only_by_a_custom_derivative_is_not_stale():
    def information(factor):
        square = jax.custom_jvp(lambda x: x**2)
        square.defjvp(lambda x, dx: (x[0] ** 2, factor * x[0] * dx[0]))
        return jx.fisher(lambda m, y: -square(y - m), 0.0, D1).item()

    assert [information(3.0), information(5.0)] == [12, 20]


def test_fits_from_several_threads():
    with ThreadPoolExecutor(4) as pool:
        means = list(pool.map(lambda i: jx.mle(unit_normal, 0.0, np.array(D1) + 1e8 + i).params, range(8)))
    assert_allclose(np.array(means) - 1e8, 3 + np.arange(8), atol=1e-6)


class TestIndices:
    data = {"firm": [1, 1, 2, 2], "y": D1}  # noqa: RUF012

    @pytest.mark.parametrize("per_row", [True, False])
    @pytest.mark.parametrize(
        "read", [lambda a, i: a[i], jnp.take, lambda a, i: a[jnp.arange(2)[i]], lambda a, i: a[i.astype(int)]]
    )
    def test_ids_from_one_raise(self, read, per_row):
        with pytest.raises(ValueError, match=r"out of range in rows 2 and 3 .* column 'firm' is 2"):
            jx.mle(
                lambda a, row: unit_normal(read(a, row["firm"]), row["y"]),
                np.zeros(2),
                self.data,
                per_row=per_row,
            )

    @pytest.mark.parametrize("read", [lambda a, i: a[i], jnp.take])
    def test_the_code_for_a_missing_category_raises(self, read):
        with pytest.raises(ValueError, match=r"out of range in row 1 .* column 'firm' is -1"):
            jx.mle(
                lambda a, row: unit_normal(read(a, row["firm"]), row["y"]),
                np.zeros(2),
                {"firm": [0, -1, 1, 1], "y": D1},
            )

    def test_a_read_in_the_unused_branch_is_no_alarm(self):
        def loglik(a, row):
            return unit_normal(jnp.where(row["firm"] < 2, a[row["firm"]], a[0]), row["y"])

        assert_allclose(jx.mle(loglik, np.zeros(2), self.data).flat, [4.5, 1.5])


@pytest.mark.usefixtures("x64")
def test_the_short_betaln_is_accurate_and_is_not_taken_for_a_kink():
    sizes = [-2.5, 1e-8, 0.3, 2, 2, 49, 99.9, 100.1, 1e3, 1e7, 1e13]
    a, b = (grid.ravel() for grid in np.meshgrid(sizes, sizes[1:]))
    short = capture(jax.make_jaxpr(lambda pair: jax.scipy.special.betaln(*pair))(np.ones(2)))
    assert not short.program.may_have_kinks
    assert len(short.program.closed.eqns) < 150
    pairs = np.column_stack([a, b])
    with mpmath.workdps(50):
        exact = [float(mpmath.log(abs(mpmath.beta(*pair)))) for pair in pairs]
    np.testing.assert_allclose(jax.jit(jax.vmap(short))(pairs), exact, rtol=1e-13, atol=1e-13)
    across = -scipy.special.polygamma(1, a + b)
    bends = [
        [scipy.special.polygamma(1, a) + across, across],
        [across, scipy.special.polygamma(1, b) + across],
    ]
    found = jax.jit(jax.vmap(jax.hessian(short), out_axes=-1))(pairs[a > 0])
    np.testing.assert_allclose(found, np.array(bends)[..., a > 0], rtol=1e-8, atol=1e-14)


@pytest.mark.parametrize(("below", "shift"), [(6, 24), (0, 24)])
def test_a_where_that_looks_like_a_negative_index_is_kept(below, shift):
    hours = np.array([-1, -2, -3, 20, 22, 23])

    def loglik(slope, row):
        hour = row["hour"].astype(int)
        return -((row["y"] - slope * jnp.where(hour < below, hour + shift, hour)) ** 2) / 2

    assert jx.mle(loglik, 0.0, {"hour": hours, "y": hours % 24}).params == pytest.approx(1)


def test_repairs_reach_inside_a_checkpoint():
    def loglik(means, row):
        return -(
            (row["y"] - jax.checkpoint(lambda means, i: means[i] + np.float32([0])[0])(means, row["i"])) ** 2
        )

    with pytest.raises(ValueError, match="'i'"):
        jx.mle(loglik, np.zeros(2), {"y": [1.0, 2, 3], "i": [0, 1, 2]})


def test_values_that_jax_has_rounded_away_are_refused():
    def spread(y):
        return jx.mle(
            lambda sd, i: -jnp.log(sd) - (y[i] - y.mean()) ** 2 / 2 / sd**2, jx.positive(1.0), np.arange(4)
        )

    with pytest.raises(ValueError, match=r"shape \(4,\).* in 32 bits, rounded to steps of 8"):
        spread(jnp.array([1.0, 2, 3, 6]) + 1e8)
    with pytest.raises(ValueError, match="column 'y' in 32 bits"):
        jx.m_estimate(lambda m, row: (row["y"] - m) ** 2, 0.0, {"y": jnp.array([1.0, 2, 3, 6]) + 1e8})
    assert_allclose(spread(jnp.array([1.0, 2, 3, 6]) + 4e6).params, 1.870829, 1e-6)


def test_a_callback_is_never_rounded():
    def cube(x):
        return jax.pure_callback(lambda x: x**3, x, x, vmap_method="broadcast_all")

    y = 1e3 + np.random.default_rng(0).normal(size=200_000)
    assert_allclose(jx.m_estimate(lambda m, y: (cube(y) - m) ** 2, 0.0, y).params, (y**3).mean(), 1e-12)


@pytest.mark.usefixtures("x64")
def test_a_function_that_vmap_has_turned_is_not_swapped():
    a, b = np.random.default_rng(0).uniform(1, 2, (2, 3, 3))
    turned = jax.vmap(jax.scipy.special.betaln, (0, 1))
    assert_allclose(
        jx.Estimate(1.0, [[1.0]]).delta(lambda s: turned(s * a, s * b)).params, scipy.special.betaln(a, b.T)
    )
    assert_allclose(with_fast_math(jax.vmap(jnp.logaddexp, (0, 1)))(a, b), np.logaddexp(a, b.T))
