import os

# Nothing may look for a cloud: not libtpu, TensorFlow or TFDS, here or in a child process.
os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1", NO_GCE_CHECK="true")
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "0"  # the command would write to the home folder
# The tests' programs are tiny, so their time goes into optimising machine code.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

import hypothesis
import jax
import pytest

import zoo

zoo.use_cpu_devices(8)
jax.config.update("jax_numpy_rank_promotion", "raise")

_common = {
    "deadline": None,
    "database": None,
    "suppress_health_check": list(hypothesis.HealthCheck),
}
hypothesis.settings.register_profile("quick", max_examples=8, derandomize=True, **_common)
hypothesis.settings.register_profile("thorough", max_examples=100, **_common)
hypothesis.settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.fixture(autouse=True, scope="module")
def _forget_compiled_programs():
    """Thousands of them exhaust the process's memory mappings."""
    yield
    jax.clear_caches()
