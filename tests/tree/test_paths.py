"""Leaves are told apart by their key paths, also where those print alike."""

import jax
import jax.numpy as jnp
import optax

import funcnets as fn
from funcnets.tree import by_path, first_difference, outline, show_path


class Key:
    """Every one prints the same."""

    def __init__(self, n):
        self.n = n

    def __lt__(self, other):
        return self.n < other.n

    def __repr__(self):
        return "key"


A, B = Key(0), Key(1)


def test_paths_that_print_alike_stay_apart():
    assert list(by_path({A: 1, B: 2}).values()) == [1, 2]
    found = first_difference(*(outline({A: jnp.ones(1), B: jnp.ones(n)}) for n in (1, 2)))
    assert found.path == (jax.tree_util.DictKey(B),) and show_path("x", found.path) == "`x[key]`"


def test_a_padded_bank_masks_each_of_them_by_its_own_size():
    entry = lambda a, b: {A: jnp.ones(a), B: jnp.ones(b)}
    bank = fn.Bank.of({"x": entry(1, 3), "y": entry(3, 2)}).padded()
    loss = lambda bank, id: sum(x.sum() for x in bank[id].values())
    stepped = fn.Trainer(bank, optax.sgd(-1.0), loss).step("x")[0].model["x"]
    assert (stepped[A].tolist(), stepped[B].tolist()) == ([2, 0, 0], [2, 2, 2])
