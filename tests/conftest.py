import gc
from pathlib import Path

import jax
import matplotlib
import pytest

matplotlib.use("Agg")

# Nearly all of the tests' time is compilation, which this cuts by a third.
jax.config.update("jax_disable_most_optimizations", True)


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
