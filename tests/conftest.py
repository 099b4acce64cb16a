import os

import jax
import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory):
    """Many tests compile the same small programs. All workers and their child processes share them."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "compiled"
    options = {"jax_compilation_cache_dir": os.environ.get("JAX_COMPILATION_CACHE_DIR", str(folder))}
    options |= {"jax_persistent_cache_min_compile_time_secs": 0.05}
    for name, value in options.items():
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)


@pytest.fixture(scope="module", autouse=True)
def released_programs():
    """Each compiled kernel takes memory maps, of which Linux allows a process 65,530."""
    yield
    jax.clear_caches()
