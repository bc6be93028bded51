"""Layers differ wherever they would in the Python loop: in their weights, keys and settings."""

import collections
import dataclasses
import functools
import itertools
import logging
import os
import queue
import random
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcnets as fn
from funcnets.testing import assert_close, unrolled

from ..reference import KEY

RBG = jax.random.key(0, impl="rbg")
NAMES = list("dbeac")


def from_numpy():
    generator = np.random.default_rng(0)
    return lambda _: jnp.asarray(generator.standard_normal(2))


def from_a_global_generator(module):
    module.seed(0)
    return lambda _: jnp.float32(module.random() < 0.9)  # the first draws give the same


def from_an_iterator():
    keys = iter(jax.random.split(KEY, 5))
    return lambda _: fn.nn.Linear(2, 2, key=next(keys))


def from_a_key_that_is_split():
    key = KEY

    def make(_):
        nonlocal key
        key, own = jax.random.split(key)
        return fn.nn.Linear(2, 2, key=own)

    return make


def from_a_class_that_counts():
    class Counted(eqx.Module):
        w: jax.Array

        def __init__(self, _):
            made.append(None)
            self.w = jnp.float32(len(made) > 3)

    made = []
    return Counted


def from_a_list():
    pop = collections.deque([1.0, 1.0, 1.0, 2.0, 3.0]).popleft
    return lambda _: fn.nn.Dropout(pop() / 10)


def from_a_numpy_counter():
    count = np.zeros(1)
    return lambda _: jnp.float32(np.add(count, 1, out=count)[0] > 3)


def from_a_queue():
    waiting = queue.SimpleQueue()
    for x in 1.0, 1.0, 1.0, 2.0, 3.0:
        waiting.put(x)
    return lambda _: jnp.float32(waiting.get())


def from_a_seed_in_the_key():
    return lambda key: jnp.float32(np.random.default_rng(int(jax.random.bits(key))).random())


def from_a_helper_module():
    helper = types.ModuleType("helper")
    helper.key = KEY
    exec("def next_key():\n global key\n key, own = split(key)\n return own", vars(helper))
    helper.split = jax.random.split
    return lambda _: jax.random.normal(helper.next_key())


def from_a_cache():
    table = functools.cache(lambda n: jnp.arange(n) / n)
    return lambda key: table(3) + jax.random.normal(key)


def from_a_library():
    """Out of sight of `make`, so only a second trace can tell."""
    os.funcnets_counter = itertools.count()
    return lambda key: jax.random.normal(key) + next(os.funcnets_counter)


MAKERS = [
    from_numpy,
    lambda: from_a_global_generator(random),
    lambda: from_a_global_generator(np.random),
    from_an_iterator,
    from_a_key_that_is_split,
    from_a_class_that_counts,
    from_a_list,
    from_a_numpy_counter,
    from_a_queue,
    from_a_seed_in_the_key,
    from_a_helper_module,
    from_a_cache,
    from_a_library,
]


@pytest.mark.parametrize("maker", MAKERS)
def test_a_make_with_side_effects_runs_as_in_the_python_loop(maker, monkeypatch):
    monkeypatch.setattr(os, "funcnets_counter", None, raising=False)
    numbers = lambda layer: [*jax.tree.leaves(layer), float(getattr(layer, "rate", 0))]
    expected = list(map(maker(), jax.random.split(KEY, 5)))
    assert_close(list(map(numbers, fn.Stack(maker(), 5, key=KEY))), list(map(numbers, expected)))
    keys = fn.Bank(lambda key: key, NAMES, key=KEY).values()
    expected = list(map(maker(), list(keys)))
    bank = fn.Bank(maker(), NAMES, key=KEY)
    assert_close(list(map(numbers, bank.values())), list(map(numbers, expected)))


def test_a_make_without_side_effects_is_traced_as_often_at_any_depth(caplog):
    config = types.SimpleNamespace(width=2, unused=np.random.default_rng(0))
    log = logging.getLogger("layers")

    def make(key):
        log.warning("a layer")
        return fn.nn.Linear(config.width, config.width, key=key)

    assert len(fn.Stack(make, 20, key=KEY)) == 20 and len(caplog.records) == 2


def test_a_make_with_side_effects_builds_equinoxs_stateful_layers():
    made = []
    make = lambda _: made.append(None) or eqx.nn.BatchNorm(2, "batch", mode="batch")
    stack, state = eqx.nn.make_with_state(fn.Stack)(make, 3, key=KEY)
    assert len(made) == len(stack) == 3 and {len(x) for x in jax.tree.leaves(state)} == {3}


def test_entries_of_several_shapes_draw_in_the_order_of_their_names():
    counter = itertools.count()
    bank = fn.Bank(lambda _, n: jnp.full(n, next(counter)), {"c": 1, "a": 2, "b": 1}, key=KEY)
    assert [x.tolist() for x in bank.values()] == [[0], [1, 1], [2]]


@pytest.mark.parametrize("key", [RBG, jax.random.key(0, impl="unsafe_rbg")])
def test_keys_that_vmap_would_mix(key):
    make = lambda key: fn.nn.Linear(2, 2, key=key)
    assert_close(fn.Stack(make, 3, key=key), list(map(make, jax.random.split(key, 3))))
    assert_close(fn.Bank(make, NAMES, key=key)["e"], fn.Bank(make, ["e"], key=key)["e"])
    bank, x = fn.Bank.of({"a": fn.nn.Dropout(0.5)}), jnp.ones((3, 64))
    expected = [bank["a"](x[i], key=jax.random.fold_in(key, i)) for i in range(3)]
    assert_close(list(bank(["a"] * 3, x, key=key)), expected)


class Noisy(eqx.Module):
    w: jax.Array

    def __call__(self, x, key, scale=1.0):
        return x + scale * self.w * jax.random.normal(key, x.shape)


def test_a_key_by_position_is_the_key():
    layers, x = [Noisy(jnp.ones(()))] * 4, jnp.zeros((3, 2))
    stack = fn.Stack.of(layers)
    expected = unrolled.fold(lambda x, layer, key: layer(x, key, 2.0), x, layers, key=KEY)
    assert_close([stack(x, KEY, 2.0), fn.roll(layers)(x, KEY, 2.0)], [expected] * 2)
    raw, rolled = jax.random.PRNGKey(1), fn.roll([*layers, jnp.tanh, stack])
    partial = fn.Stack.of([eqx.Partial(layers[0])] * 2)
    assert_close(partial(x, raw), partial(x, key=raw))
    bank = lambda *args, **key: fn.Bank.of({"a": stack})(["a"] * 3, *args, **key)
    for call in (
        stack,
        stack.activations,
        fn.Stack.of([stack] * 2),
        rolled,
        rolled.activations,
        bank,
    ):
        assert_close(call(x, raw), call(x, key=raw))
    with pytest.raises(TypeError, match="given twice"):
        stack(x, KEY, key=KEY)


@pytest.mark.parametrize("form", [fn.Stack.of, fn.roll])
def test_a_key_by_position_reaches_layers_with_state(form):
    def threaded(x, state, key):
        return x, state + jax.random.uniform(key)

    def updated(x, key):
        return x + jax.random.uniform(key), updated

    state = jnp.zeros(3) if form is fn.Stack.of else [jnp.zeros(())] * 3
    for call, args in (
        (form([threaded] * 3).thread, (0.0, state)),
        (form([updated] * 3).update, [0.0]),
    ):
        assert_close(call(*args, KEY), call(*args, key=KEY))


def test_another_argument_goes_to_every_layer_as_it_is():
    held = fn.Stack.of([lambda x, seed: jax.random.uniform(seed)] * 2).activations(0.0, KEY)
    attends = fn.Stack.of([lambda x, key: x + key] * 2)(0.0, jnp.ones(()))
    assert held[0] == held[1] and attends == 2


@dataclasses.dataclass(frozen=True)
class Power:
    given: dataclasses.InitVar[int]

    def __post_init__(self, given):
        object.__setattr__(self, "exponent", given)

    def __call__(self, x):
        return x**self.exponent


def with_attribute(exponent):
    f = lambda x: x**f.exponent
    f.exponent = exponent
    return f


class Named(str):
    """Equal whatever their exponents."""

    def __new__(cls, exponent):
        (self := super().__new__(cls, "power")).exponent = exponent
        return self

    __call__ = Power.__call__


@pytest.mark.parametrize("make", [Power, with_attribute, Named])
def test_values_that_differ_only_in_an_attribute_stay_apart(make):
    layers = [make(2), make(3), make(3)]
    assert fn.roll(layers)(2.0) == fn.fold(lambda x, f: f(x), 2.0, fn.Static(layers)) == 2**18
    assert "rolled into 2" in str(fn.roll(layers))
