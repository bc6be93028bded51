import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import funcnets as fn
from funcnets.testing import assert_close
from funcnets.testing._check import total
from funcnets.testing._layers import WIDTH, Gated, Noisy, mlp

from .. import strategies as some
from ..reference import KEY, code_size, normal
from .test_stack import Counting, Scale

X = normal(0, WIDTH)
KINDS = {
    "g": Gated,
    "n": Noisy,
    "m": mlp,
    "t": lambda key: jnp.tanh,
    "d": lambda key: eqx.nn.Dropout(0.25),
    "e": lambda key: eqx.nn.Dropout(0.5),
}


def build(pattern):
    return [KINDS[kind](jax.random.fold_in(KEY, 100 + i)) for i, kind in enumerate(pattern)]


def in_order(layers, x, key=KEY):
    for i, layer in enumerate(layers):
        keyless = isinstance(layer, Gated) or not isinstance(layer, eqx.Module)
        x = layer(x) if keyless else layer(x, key=jax.random.fold_in(key, i))
    return x


def patterns(letters, **limits):
    repeated = lambda inner: st.builds(
        lambda p, n: "".join(p) * n, st.lists(inner, max_size=3), st.integers(1, 3)
    )
    return st.lists(repeated(repeated(st.sampled_from(letters))), **limits).map("".join)


@pytest.mark.slow
@given(
    patterns("".join(KINDS), min_size=1, max_size=3).map(lambda p: p[:24]),
    some.speed_options,
    some.nestings,
)
def test_a_rolled_list_equals_the_list(pattern, options, nesting):
    # In float64, since two dozen layers amplify float32's rounding enough to hide a small fault.
    with jax.enable_x64():
        widen = lambda x: x.astype(jnp.float64) if eqx.is_inexact_array(x) else x
        layers, x = jax.tree.map(widen, (build(pattern), X))
        rolled = fn.roll(layers, **options)
        assert_close(list(rolled), layers, 1e-15)
        runs = (lambda x: rolled(x, key=KEY)), (lambda x: in_order(layers, x))
        assert_close(*(some.transformed(run, nesting[:1])(x) for run in runs), 1e-10)
        gradient = eqx.filter_grad(lambda rolled: total(rolled(x, key=KEY)))(rolled)
        expected = eqx.filter_grad(lambda layers: total(in_order(layers, x)))(layers)
        assert_close(eqx.filter(list(gradient), eqx.is_inexact_array), expected, 1e-10)


@given(patterns("abc", max_size=5))
def test_any_pattern_indexes_like_its_list(pattern):
    functions = {"a": jnp.sin, "b": jnp.cos, "c": jnp.tanh}
    layers = [functions[letter] for letter in pattern]
    rolled = fn.roll(layers)
    assert list(rolled) == [rolled[i] for i in range(-len(layers), 0)] == layers
    assert list(rolled[1::2]) == layers[1::2]


@pytest.mark.parametrize(
    ("pattern", "lines"),
    [
        ("ggn" * 32, ["96 layers rolled into 2:", "0-95  32 x [2 x Gated, Noisy]"]),
        (
            "mggggtnnnm",
            [
                "10 layers rolled into 5:",
                "0    MLP",
                "1-4  4 x Gated",
                "5    tanh",
                "6-8  3 x Noisy",
                "9    MLP",
            ],
        ),
        ("dedede", ["6 layers rolled into 2:", "0-5  3 x [Dropout, Dropout]"]),
        ("", ["0 layers rolled into 0:"]),
    ],
)
def test_it_prints_what_it_rolled(pattern, lines):
    assert [line.strip() for line in str(fn.roll(build(pattern))).splitlines()] == lines


def test_layers_whose_configuration_differs_stay_apart():
    times = lambda k: lambda x: x * k
    for layers in (
        [Scale(jnp.float32(1), 2.0), Scale(jnp.float32(1), 3.0)],
        [Scale(jnp.float32(1), 1), Scale(jnp.float32(1), True)],
        [Scale(jnp.float32(1)), Scale(jnp.bfloat16(1))],
        [fn.nn.LayerNorm(2), fn.nn.LayerNorm(2, epsilon=0.1)],
        [times(2), times(3)],
    ):
        assert str(fn.roll(layers)).startswith("2 layers rolled into 2")
    assert str(fn.roll([times(2), times(2)])).startswith("2 layers rolled into 1")


def test_layers_that_change_the_shape():
    halve = lambda x: x[::2] + x[1::2]
    linear = lambda i, *sizes: fn.nn.Linear(*sizes, key=jax.random.key(i))
    stages = [layer for i in range(3) for layer in (linear(i, 3, 3), linear(-i, 3, 3), halve)]
    layers = [linear(7, 2, 3), *stages, halve, halve, jnp.ravel, linear(8, 3, 1)]
    x = normal(0, 32, 2)
    expected = x
    for layer in layers:
        expected = layer(expected)
    assert_close(jax.jit(lambda rolled: rolled(x))(fn.roll(layers)), expected)


def test_code_does_not_grow_with_the_list():
    size = lambda n: code_size(
        eqx.filter_grad(lambda r: r(X, key=KEY).sum()), fn.roll(build("ggn" * n))
    )
    assert size(32) <= 1.05 * size(3)


def test_a_long_list():
    rolled = fn.roll([jnp.sin, jnp.cos, jnp.cos] * 1500 + [jnp.tanh] * 5500)
    assert str(rolled).startswith("10000 layers rolled into 3")


def test_update():
    factors = [1.0, 2.0] * 2 + [3.0]
    layers = [Counting(Scale(jnp.float32(1), factor), jnp.float32(0)) for factor in factors]
    rolled = fn.roll(layers)
    y, new = jax.jit(lambda rolled: rolled.update(1.0, step=2))(rolled)
    assert y == 12 and [layer.seen for layer in new] == [2, 2, 4, 4, 8]
    assert jax.tree.structure(new) == jax.tree.structure(rolled)


@pytest.mark.parametrize("form", ["list", "map", "ragged"])
def test_thread(form):
    add, times = (lambda x, s: (x + s.sum(), s + x)), (lambda x, s: (x * s.sum(), s - x))
    layers = [add, add, times] * 2 + [add]
    rolled = fn.roll(layers)
    states = [jnp.ones(1 + i * (form == "ragged")) for i in range(7)]
    y, new = rolled.thread(1.0, rolled.map(lambda _: jnp.ones(1)) if form == "map" else states)
    x = 1.0
    for i, layer in enumerate(layers):
        x, states[i] = layer(x, states[i])
    assert_close((y, list(new)), (x, states))
    assert isinstance(new, fn.Rolled if form == "map" else list)


def test_training_and_inference_mode():
    layers = build("nndnndm")
    trainer = fn.Trainer(fn.roll(layers), optax.sgd(0.1), lambda m: m(X, key=KEY).sum())
    gradient = eqx.filter_grad(lambda layers: in_order(layers, X).sum())(layers)
    expected = eqx.apply_updates(layers, jax.tree.map(lambda g: -0.1 * g, gradient))
    model = trainer.step()[0].model
    assert_close(list(model), expected)
    run = jax.jit(lambda model: model(X, key=KEY))
    assert_close(run(eqx.nn.inference_mode(model)), in_order(eqx.nn.inference_mode(expected), X))


def test_rolled_lists_stack():
    make = lambda key: fn.roll([mlp(key), jnp.tanh, jnp.tanh])
    expected = X
    for key in jax.random.split(KEY, 2):
        expected = jnp.tanh(jnp.tanh(mlp(key)(expected)))
    assert_close(fn.Stack(make, 2, key=KEY)(X), expected)


@pytest.mark.parametrize("index", [0, 2, -1, slice(1, 3)])
def test_at_edits_as_in_a_list(index):
    layers = [fn.nn.Linear(2, 2, key=key) for key in jax.random.split(KEY, 5)]
    new = [jnp.tanh] if isinstance(index, slice) else jnp.tanh
    edited = fn.roll(layers, remat=True).at[index].set(new)
    layers[index] = new
    assert eqx.tree_equal(list(edited), layers) and edited.remat
    with pytest.raises(IndexError, match="out of range"):
        edited.at[9].set(jnp.tanh)
