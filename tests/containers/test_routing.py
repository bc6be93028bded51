"""`bank(ids, x)` on enough examples to be sorted into tiles."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import example, given, settings

import funcnets as fn
from funcnets.testing import assert_close
from funcnets.testing._tiles import Routing, routing, routings

from ..reference import KEY, normal, scratch_bytes

BANK = fn.Bank(lambda key: fn.nn.Linear(128, 128, key=key), list("abcd"), key=KEY)


@settings(max_examples=settings().max_examples // 2)
@given(routings())
@example(Routing([150, 0, 1, 17], 3))
def test_routing_equals_the_loop(case):
    routing(case, jnp.float32)


def test_a_bad_id_spoils_only_its_own_example():
    rows, x = np.arange(200) % 4, normal(0, 200, 128)
    y = jax.jit(fn.Bank.__call__)(BANK, np.where(np.arange(200) == 7, 9, rows), x)
    assert np.isnan(y).any(-1).nonzero()[0].tolist() == [7]
    assert_close(y[3::8], BANK["d"](x[3::8]), 1e-4)


def test_memory_follows_the_examples():
    gradient = jax.grad(lambda bank, rows, x: bank(rows, x).std())
    x = jnp.ones((4096, 128))
    assert scratch_bytes(gradient, BANK, np.zeros(4096, int), x) < 12 * x.nbytes


@pytest.mark.parametrize("sparse", [False, True])
def test_an_entry_that_no_example_names_gets_no_gradient(sparse):
    names, x = ["a", "d", "d"] * 50, normal(0, 150, 128)
    loss = lambda bank, ids: (bank(ids, x) ** 2).mean()
    end = fn.Trainer(BANK, optax.sgd(1.0), loss, sparse=sparse).step(names)[0].model
    plain = lambda d: sum((d[n](x[i::3]) ** 2).mean() for i, n in enumerate(names[:3])) / 3
    assert_close(end, jax.tree.map(jnp.subtract, dict(BANK), jax.grad(plain)(dict(BANK))), 1e-4)
