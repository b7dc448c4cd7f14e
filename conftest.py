import gc
import time
from pathlib import Path

import jax
import matplotlib
import pytest

matplotlib.use("Agg")


_START = time.monotonic()


def pytest_addoption(parser):
    parser.addoption("--minutes", type=float, help="skip the slow tests that would start after this long")


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.get_closest_marker("slow") is not None)


def pytest_runtest_setup(item):
    minutes = item.config.getoption("minutes")
    if minutes is not None and item.get_closest_marker("slow") and time.monotonic() - _START > 60 * minutes:
        pytest.skip(f"slow, and {minutes:g} minutes have passed")


@pytest.fixture(autouse=True, scope="session")
def _quick_compiles(tmp_path_factory, worker_id):
    """Nearly all of the tests' time is compilation, so processes share it and skip its polish."""
    folder = tmp_path_factory.getbasetemp()
    settings = {
        "jax_disable_most_optimizations": True,
        "jax_compilation_cache_dir": str((folder if worker_id == "master" else folder.parent) / "compiled"),
        "jax_persistent_cache_min_compile_time_secs": 0.0,
    }
    with pytest.MonkeyPatch.context() as patch:
        for name, value in settings.items():
            jax.config.update(name, value)
            patch.setenv(name.upper(), str(value))
        yield


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def compilations():
    """A list that gains an entry whenever XLA compiles, in any thread."""
    seen = []

    def listen(event, duration, **_):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(duration)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture(autouse=True, scope="module")
def _room_for_compiled_code():
    """Compiled programs take memory maps, and Linux aborts a process that has 65,530."""
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_text().count("\n") > 35_000:
        jax.clear_caches()
        gc.collect()
