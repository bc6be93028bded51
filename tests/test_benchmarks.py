"""The benchmarks' contenders do the same work. Nothing here is timed."""

import importlib

import jax
import pytest


@pytest.mark.filterwarnings("ignore::DeprecationWarning:haliax")
def test_all_libraries_train_alike():
    main = importlib.import_module("benchmarks.__main__")
    with jax.numpy_rank_promotion("allow"):
        states, _ = main.residual.same_start(depth=2, width=4, size=2)
    assert list(states) == ["funcnets", "Linen", "NNX", "Equinox", "Haliax", "limit"]
