"""Settings for the tests and for the examples in docstrings."""

import os
import signal

import equinox as eqx
import hypothesis
import jax
import jax.numpy as jnp
import optax
import pytest

import funcnets as fn

# Tests start other processes, which share a GPU with this one.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax.config.update("jax_numpy_rank_promotion", "raise")
# Accelerators multiply float32 at lower precision by default, which would hide small faults.
jax.config.update("jax_default_matmul_precision", "highest")

hypothesis.settings.register_profile(
    "seeded",
    max_examples=int(os.environ.get("FUNCNETS_EXAMPLES", "16")),
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _docstring_names(doctest_namespace):
    doctest_namespace.update(eqx=eqx, fn=fn, jax=jax, jnp=jnp, optax=optax)


@pytest.fixture(autouse=True, scope="session")
def _hears_ctrl_c():
    """A shell starts a background job with SIGINT ignored."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_code():
    """Each compiled program maps memory, and a process may hold only so many maps."""
    yield
    jax.clear_caches()


@pytest.fixture(params=["file", "folder"])
def path(request, tmp_path):
    """For a checkpoint. `save` writes Orbax into a folder that is there."""
    return tmp_path / "a checkpoint é" if request.param == "file" else tmp_path
