"""The same numbers on one device, on several, on two hosts, and from rows that are streamed."""

import functools
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import jaxest as jx
from jaxest._inputs import columns
from jaxest._tracing import devices
from tests.models import D2, logit, simple_logit, unit_normal


def outputs(folder, *commands):
    """A deadlock shows as a timeout."""
    files = [folder / f"{i}.npz" for i in range(len(commands))]
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    options = {"cwd": Path(__file__).parents[2], "env": environment | {"JAX_PLATFORMS": "cpu"}}
    script = [sys.executable, "-m", "tests.tracing.scaled_run"]
    running = [subprocess.Popen([*script, file, *own], **options) for file, own in zip(files, commands)]
    try:
        assert [process.wait(timeout=300) for process in running] == [0] * len(running)
    finally:
        for process in running:
            process.kill()
    return [dict(np.load(file)) for file in files]


@pytest.mark.slow
def test_the_same_replicates_on_one_device_on_four_and_on_two_hosts(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    (one,), (four,) = outputs(tmp_path, ["1"]), outputs(tmp_path, ["4"])
    hosts = outputs(tmp_path, ["1", address, "0"], ["1", address, "1"])
    for other in (four, *hosts):
        for name, expected in one.items():
            assert_allclose(other[name], expected, rtol=1e-9, atol=1e-11, err_msg=name)
    assert_allclose(one["extended"], one["refits"], rtol=1e-9, atol=1e-11)
    assert_allclose(one["threads"], one["median"], rtol=1e-12)

    # A gradient at a point that the devices share must not be summed over them.
    rng = np.random.default_rng(0)
    x = np.c_[np.ones(3000), rng.normal(size=(3000, 2))]
    y = rng.logistic(size=3000) < x[:, 1]
    assert_allclose(four["gradient"], four["weights"] * (y[:100] - 0.5) @ x[:100], atol=1e-10)
    assert_allclose(four["streamed"], sm.Logit(y, x).fit(disp=0).params, rtol=1e-7)


def plan_for_accelerators(monkeypatch, memory):
    for name, module in list(sys.modules.items()):
        if name.startswith("jaxest.") and hasattr(module, "on_cpu"):
            monkeypatch.setattr(module, "on_cpu", lambda: False)
    monkeypatch.setattr(devices, "memory", lambda: memory)
    jax.clear_caches()


@pytest.mark.slow
def test_the_plan_for_accelerators_lowers_for_cuda_and_keeps_its_draws_there(monkeypatch):
    calls, run = [], devices.Kernel.__call__

    def recorded(kernel, *arguments):
        calls.append((kernel, arguments))
        return run(kernel, *arguments)

    plan_for_accelerators(monkeypatch, 2**30)
    monkeypatch.setattr(devices.Kernel, "__call__", recorded)
    x, y = large_data()
    try:
        jx.mle(logit, np.zeros(3), {"x": x[:1000], "y": y[:1000]}, missing="drop").bootstrap(10_000)
        jx.mle(simple_logit, {"a": 0.0, "b": 0.0}, D2).bootstrap(20)  # some need the full solver
        jx.study(
            lambda key: jax.random.normal(key, (1000,)), lambda y: jx.mle(unit_normal, 0.0, y), 0.0, 2000
        )
        assert len(calls) < 40
        with jax.enable_x64(True):
            for kernel, (shared, *each) in dict(calls).items():
                text = jax.export.export(kernel._nested, platforms=["cuda"])(shared, *each).mlir_module()
                assert "callback" not in text and "lapack" not in text
                # The host sends each replicate's number, and never its rows.
                assert all(a.size <= 3 * len(a) for a in each if isinstance(a, np.ndarray))
    finally:
        jax.clear_caches()


@pytest.mark.slow
def test_the_plan_for_accelerators_gives_the_same_replicates(monkeypatch):
    def results():
        study = jx.study(
            lambda key: jax.random.normal(key, (9,)),
            lambda y: {"fit": jx.nls(lambda m, y: m, 0.0, y), "median": jnp.median(y)},
            0.0,
            50,
        )
        return *jx.mle(simple_logit, {"a": 0.0, "b": 0.0}, D2).bootstrap(
            60
        ).replicates.T, study.records().estimate

    on_cpu = results()
    plan_for_accelerators(monkeypatch, 2**25)
    try:
        for ours, expected in zip(results(), on_cpu):
            assert_allclose(ours, expected, atol=1e-4)
        y = np.random.default_rng(0).normal(
            size=1_200_000
        )  # too many for one pass, but the device can keep them
        sharded = jx.mle(unit_normal, 0.0, y)
        assert sharded._source.problem.stream._kept
        assert_allclose([sharded.params, sharded.se], [y.mean(), len(y) ** -0.5])
    finally:
        jax.clear_caches()


@functools.cache
def large_data():
    rng = np.random.default_rng(0)
    x = np.c_[np.ones(5003), rng.normal(size=(5003, 2))].astype(np.float32)
    y = 1.0 * (rng.logistic(size=5003) < x[:, 1])
    y[[5, 4000]] = np.nan
    return x, y


@pytest.mark.slow
def test_rows_streamed_from_a_file_give_the_same_results(tmp_path, monkeypatch):
    def results(x):
        options = {"response": "y", "support": [0, 1], "missing": "drop", "extra": lambda beta: -beta @ beta}
        fit = jx.mle(logit, np.zeros(3), {"x": x, "y": large_data()[1]}, **options)
        errors = [fit.with_cov(kind).se for kind in ("observed", "expected", "HC0")]
        held, slope = fit.refit(fix={"theta[2]": 0.0}), fit.profile(lambda beta: beta[1]).conf_int()[0]
        ridge = jx.penalized(logit, np.zeros(3), {"x": x, "y": large_data()[1]}, l2=1.0, missing="drop")
        return fit, [
            *1e3 * ridge.influence[-1],
            *fit.flat,
            fit.loglik,
            *np.ravel(errors),
            *held.flat,
            *slope,
            *fit.bootstrap(3).replicates.ravel(),
        ]

    np.save(tmp_path / "x.npy", large_data()[0])
    resident, expected = results(large_data()[0])
    monkeypatch.setattr(devices, "memory", lambda: 2**19)
    monkeypatch.setattr(columns, "_MOST_COPIED", 100)
    streamed, found = results(np.load(tmp_path / "x.npy", mmap_mode="r"))
    assert streamed._source.problem.stream and not resident._source.problem.stream
    assert_allclose(found, expected, rtol=1e-6, atol=2e-6)


def test_rows_that_were_not_copied_must_not_change(monkeypatch):
    monkeypatch.setattr(devices, "memory", lambda: 2**19)
    x, y = large_data()[0].astype(float), np.nan_to_num(large_data()[1])
    fit = jx.nls(lambda beta, row: row["x"] @ beta, np.zeros(3), {"x": x, "y": y}, response="y")
    assert_allclose(fit.with_cov("HC1").se, sm.OLS(y, x).fit(cov_type="HC1").bse, rtol=1e-8)
    x[17, 1] += 1e-9
    with pytest.raises(ValueError, match="changed in place"):
        fit.with_cov("HC0")
