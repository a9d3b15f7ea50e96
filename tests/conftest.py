import gc
import importlib.metadata
import os
import pathlib
import shutil
import tempfile
import time

# Nothing may look for a cloud: not libtpu, TensorFlow or TFDS, here or in a child process.
os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1", NO_GCE_CHECK="true")
# The tests' programs are tiny, so their time goes into optimising machine code.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
if importlib.metadata.version("jaxlib").startswith("0.10."):  # its older emitters take half as long
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
# One cache of compiled programs for this run, which its workers and child processes inherit.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", f"{tempfile.gettempdir()}/zoo-{os.getpid()}")
# Where `zoo train` notes the recipes that it has copied.
os.environ["XDG_STATE_HOME"] = os.path.join(os.environ["JAX_COMPILATION_CACHE_DIR"], "state")
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
# For child processes, what pyproject.toml says for this one about entries that are half written.
os.environ["PYTHONWARNINGS"] = "ignore:Error reading persistent compilation cache entry"

import hypothesis
import jax
import pytest

import zoo

pytest_plugins = ["tests.split_coverage"]

zoo.use_cpu_devices(8)
jax.config.update("jax_numpy_rank_promotion", "raise")
gc.set_threshold(50_000)  # tracing makes many small objects, and few cycles

_common = {"deadline": None, "suppress_health_check": list(hypothesis.HealthCheck)}
_seeded = {"max_examples": 8, "derandomize": True, "database": None, **_common}
hypothesis.settings.register_profile("quick", **_seeded)
_no_shrinking = [hypothesis.Phase.explicit, hypothesis.Phase.generate]
hypothesis.settings.register_profile("mutants", **_seeded, phases=_no_shrinking)
_kept = hypothesis.database.DirectoryBasedExampleDatabase(".hypothesis/examples")
hypothesis.settings.register_profile("deep", derandomize=False, database=_kept, **_common)
hypothesis.settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


def pytest_unconfigure():
    shutil.rmtree(f"{tempfile.gettempdir()}/zoo-{os.getpid()}", ignore_errors=True)


@pytest.fixture(autouse=True)
def _within_limits():
    if time.time() > float(os.environ.get("ZOO_DEADLINE", "inf")):
        pytest.skip("the time is up")
    yield
    # Each compiled program takes several of the 65,530 memory mappings that Linux allows.
    maps = pathlib.Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 25_000:
        jax.clear_caches()
        gc.collect()
