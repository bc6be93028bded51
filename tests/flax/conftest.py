import flax.nnx
import jax
import pytest


@pytest.fixture(autouse=True, scope="module")
def _flax_promotes_ranks():
    with jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture
def nnx():
    return flax.nnx
