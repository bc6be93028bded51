import functools
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import funcnets as fn
from funcnets.testing import assert_close, compilations, unrolled
from funcnets.testing._layers import WIDTH, Attention, Gated, Noisy, mlp

from ..reference import KEY, code_size, normal

X = normal(0, WIDTH)
KEYS = jax.random.split(KEY, 5)


def linear(key):
    return fn.nn.Linear(WIDTH, WIDTH, key=key)


def in_order(layers, x):
    return unrolled.fold(lambda x, layer: layer(x), x, list(layers))


class Scale(eqx.Module):
    w: jax.Array
    factor: float = 1.0

    def __call__(self, x):
        return self.w * self.factor * x


class Counting(eqx.Module):
    scale: Scale
    seen: jax.Array

    def __call__(self, x, step=1):
        return self.scale(x), Counting(self.scale, self.seen + step * x)


def scales(*ws):
    return fn.Stack.of(Scale(jnp.float32(w)) for w in ws)


def test_scalar_layers():
    value, gradient = jax.value_and_grad(lambda stack: stack(1.0))(scales(2, 3, 4))
    assert value == 24 and [layer.w for layer in gradient] == [12, 8, 6]


@pytest.mark.parametrize("key", [KEY, jax.random.PRNGKey(3), jax.random.key(0, impl="rbg")])
def test_random_bits_are_jaxs_own(key):
    def draws(key):
        a, b, c = jax.random.split(key, 3)
        bits = jax.random.bits
        return (
            bits(a, (3, 5)),
            bits(b, (), jnp.uint8),
            bits(jax.random.split(c, (2, 2))[1, 0], (0, 2)),
            b,
        )

    expected = unrolled.stacked([draws(own) for own in jax.random.split(key, 4)])
    assert_close(fn.Stack(draws, 4, key=key).map(lambda layer: layer), expected)


def test_initialisers_see_one_layer():
    stack = fn.Stack(lambda key: fn.nn.Linear(100, 100, key=key), 16, key=KEY)
    assert abs(stack[3].kernel.std() - 0.1) < 0.005


def test_a_stack_is_never_called_as_one_wide_layer():
    stack = fn.Stack(lambda key: eqx.nn.Linear(WIDTH, WIDTH, key=key), WIDTH, key=KEY)
    assert_close(stack(X), in_order(stack, X))


def test_indexing():
    layers = [Gated(key) for key in KEYS]
    stack = fn.Stack.of(layers)
    for index in 0, 4, -1, -5, jnp.int32(2), slice(1, 4), slice(None, None, -2), slice(3, 1):
        assert_close(stack[index], layers[index])
    for i in 0, 4, -1:
        assert_close(eqx.filter_jit(lambda i: stack[i])(jnp.int8(i)), layers[i])
    assert len(stack[3:1]) == 0 and stack[3:1](X) is X


@pytest.mark.parametrize("i", [3, -4, 2**31 - 1, -(2**31)])
def test_a_traced_index_out_of_range_gives_nan(i):
    assert jnp.isnan(jax.jit(lambda i: scales(2, 3, 4)[i](1.0))(i))


def test_a_traced_index_out_of_range_raises_where_nan_cannot_show():
    with pytest.raises(Exception, match="out of range for a stack of 5"):
        jax.block_until_ready(
            eqx.filter_jit(lambda i: fn.Stack(Gated, 5, key=KEY)[i])(jnp.int32(5))
        )
    with pytest.raises(Exception, match="out of range for a stack of 2"):
        set_layer = eqx.filter_jit(lambda i: scales(1, 2).at[i].set(Scale(jnp.float32(0))))
        jax.block_until_ready(set_layer(jnp.int32(2)))


def test_editing():
    layers, new = [Gated(key) for key in KEYS], Gated(KEY)
    stack = fn.Stack.of(layers, remat=True)
    assert_close(stack.at[-1].set(new), [*layers[:-1], new])
    assert_close(stack.at[1:4].set([new]), [layers[0], new, layers[4]])
    assert_close(jax.jit(lambda i: stack.at[i].set(new))(0), [new, *layers[1:]])
    assert_close(stack, layers)
    assert stack.at[0].set(new).remat and stack[1:].remat and stack.map(lambda layer: layer).remat


def test_stacks_nest():
    inner = lambda key: fn.Stack(Noisy, 2, key=key)
    expected = [[Noisy(k) for k in jax.random.split(key, 2)] for key in KEYS]
    run = lambda x, layers, key: unrolled.fold(lambda x, f, key: f(x, key=key), x, layers, key=key)
    for stack in fn.Stack(inner, 5, key=KEY), fn.Stack.of(map(inner, KEYS)):
        assert_close(stack, expected)
        assert_close(
            jax.jit(lambda s: s(X, key=KEY))(stack), unrolled.fold(run, X, expected, key=KEY)
        )
        assert jax.tree.structure(stack[1]) == jax.tree.structure(inner(KEY))
        edited = stack.at[1].set(stack[1].at[0].set(expected[4][1]))
        assert_close(edited[1], [expected[4][1], expected[1][1]])


@pytest.mark.parametrize("make", [mlp, Attention, Noisy])
def test_plain_transforms_accept_a_stack_in_either_mode(make):
    training = fn.Stack(make, 3, key=KEY)
    inference = eqx.nn.inference_mode(training)
    run = lambda stack: stack(X, key=KEY).sum()
    for stack in training, inference:
        assert_close(jax.jit(jax.value_and_grad(run))(stack), eqx.filter_value_and_grad(run)(stack))
    layers = eqx.nn.inference_mode([make(key) for key in jax.random.split(KEY, 3)])
    assert_close(inference(X, key=KEY), unrolled.fold(lambda x, f: f(x, key=KEY), X, layers))
    back = eqx.nn.inference_mode(inference, False)
    assert jax.tree.structure(back) == jax.tree.structure(training)


def test_extra_arguments_reach_every_layer():
    stack = fn.Stack.of([lambda x, a, *, name: x * a + len(name)] * 2)
    assert stack(1.0, 2.0, name="abc", key=KEY) == 13


def test_update():
    layers = [Counting(Scale(jnp.float32(w), f), jnp.float32(0)) for w, f in [(2, 1.0), (3, 0.5)]]
    stack = fn.Stack.of(layers)
    y, new = jax.jit(lambda stack: stack.update(1.0, step=2))(stack)
    assert y == 3 and [layer.seen for layer in new] == [2, 4]
    assert jax.tree.structure(new) == jax.tree.structure(stack)
    _, twice = fn.repeat(lambda c: c[1].update(c[0]), (jnp.float32(1), stack), 2)
    assert [layer.seen for layer in twice] == [4, 8]


@pytest.mark.parametrize("form", ["dict", "stack", "module"])
def test_thread(form):
    def layer(x, state, amount):
        (old,) = jax.tree.leaves(eqx.filter(state, eqx.is_array))
        return x + old, jax.tree.map(lambda s: s + amount * x if eqx.is_array(s) else s, state)

    values = jnp.array([1.0, 2.0, 3.0])
    state = {"dict": {"a": values}, "stack": scales(1, 2, 3), "module": Scale(values)}[form]
    y, new = fn.Stack.of([layer] * 3).thread(jnp.float32(1), state, 10)
    assert y == 7 and jax.tree.leaves(new)[0].tolist() == [11, 22, 43]
    assert jax.tree.structure(new) == jax.tree.structure(state)


def test_equinox_batch_norm_keeps_statistics_per_layer():
    make = lambda key: eqx.nn.BatchNorm(WIDTH, "batch", mode="batch")
    stack, state = eqx.nn.make_with_state(fn.Stack)(make, 2, key=KEY)
    layers, own = eqx.nn.make_with_state(lambda: [make(KEY), make(KEY)])()
    batched = functools.partial(jax.vmap, in_axes=(0, None), out_axes=(0, None), axis_name="batch")
    x = 3 + normal(0, 8, WIDTH)
    y, state = batched(stack.thread)(x, state)
    for layer in layers:
        x, own = batched(layer)(x, own)
    assert_close(y, x)
    means = state.get(stack[0].batch_state_index)[0]
    assert_close(list(means), [own.get(layer.batch_state_index)[0] for layer in layers])


def test_map():
    stack = scales(2, 3, 4)
    assert stack.map(lambda layer: layer(2.0)).tolist() == [4, 6, 8]
    assert stack.map(lambda layer: Scale(layer.w + 1))(1.0) == 60
    noise = stack.map(lambda _, key: jax.random.normal(key), key=KEY)
    assert_close(noise[2], jax.random.normal(jax.random.fold_in(KEY, 2)))


def test_per_layer_data():
    stack = fn.Stack(lambda key, x: Scale(x["w"]), 3, xs={"w": jnp.arange(2.0, 5.0)}, key=KEY)
    assert stack(1.0) == 24


class Dropped(eqx.Module):
    linear: fn.nn.Linear
    dropout: eqx.Module

    def __call__(self, x, key):
        return x + self.dropout(self.linear(x), key=key)


@pytest.mark.parametrize(
    ("dropout", "rates"),
    [
        (fn.nn.Dropout, [0.0, 0.25, 0.5]),
        (fn.nn.Dropout, jnp.array([0.0, 0.25, 0.5])),
        (eqx.nn.Dropout, [0.0, 0.25, 0.5]),
    ],
)
def test_per_layer_dropout_rates_are_used_and_never_trained(dropout, rates):
    make = lambda key, rate: Dropped(linear(key), dropout(rate))
    stack = fn.Stack(make, 3, xs=rates, key=KEY)
    layers = list(map(make, jax.random.split(KEY, 3), rates))
    assert_close(stack(X, key=KEY), unrolled.fold(lambda x, f, key: f(x, key), X, layers, key=KEY))
    loss = lambda stack, key: stack(X, key=key).sum()
    trained = fn.Trainer(stack, optax.adamw(0.1, weight_decay=1.0), loss, key=KEY).step()[0].model
    assert_close([layer.dropout for layer in trained], [layer.dropout for layer in layers], 1e-9)
    assert (trained[1].linear.kernel != stack[1].linear.kernel).all()


def test_python_floats_keep_their_value_and_their_weak_type():
    stack = fn.Stack.of(Scale(jnp.bfloat16(1), factor) for factor in (0.1, 2.0, 4.0))
    assert [layer.factor for layer in stack[::-1]] == [4.0, 2.0, 0.1]
    assert stack[1:](jnp.bfloat16(1)).dtype == jnp.bfloat16 and stack[1:](1.0) == 8
    assert stack.at[0].set(Scale(jnp.bfloat16(1), 3.0))(1.0) == 24
    assert jax.jit(lambda i: stack[i](1.0))(2) == 4


class Activated(eqx.Module):
    w: jax.Array
    leaf: object
    setting: object = eqx.field(static=True)

    def __call__(self, x):
        return self.setting(self.leaf(self.w * x))


def activated(slope):
    leaky = functools.partial(jax.nn.leaky_relu, negative_slope=slope)
    return Activated(jnp.float32(2), lambda x: x - slope, leaky)


def test_fresh_lambdas_and_partials_stack_when_they_mean_the_same():
    layers = [activated(0.5), activated(0.5)]
    assert fn.Stack.of(layers)(-1.0) == in_order(layers, -1.0) == -1.5
    with pytest.raises(ValueError, match="cannot stack"):
        fn.Stack.of([activated(0.5), activated(0.25)])


def test_equal_stacks_share_compiled_code():
    run = jax.jit(lambda stack: stack(X))
    run(fn.Stack(Gated, 3, key=KEY))
    key = jax.random.key(1)
    with compilations() as events:
        run(fn.Stack(Gated, 3, key=key))
    assert not events


def test_code_does_not_grow_with_depth():
    def size(n):
        return code_size(
            lambda key: jax.grad(lambda s: s(X).sum())(fn.Stack(linear, n, key=key)), KEY
        )

    assert size(1024) == size(16)


def test_an_ensemble_of_stacks():
    make = lambda key: fn.Stack(linear, 3, key=key)
    outputs = jax.vmap(lambda stack: stack(X))(jax.vmap(make)(KEYS))
    assert_close(outputs, jnp.stack([in_order(make(key), X) for key in KEYS]))


def test_a_traced_index_exports():
    exported = jax.export.export(jax.jit(lambda i: scales(2, 3, 4)[i](1.0)))(jnp.int32(0))
    assert exported.call(jnp.int32(1)) == 3


def test_floats_that_map_computes_stay_python_floats():
    stack = fn.Stack.of(Scale(jnp.float32(1), factor) for factor in (1.0, 2.0))
    doubled, values = stack.map(lambda layer: (Scale(layer.w, 2 * layer.factor), layer(3.0)))
    assert [repr(layer.factor) for layer in doubled] == ["2.0", "4.0"] and values.tolist() == [3, 6]
    with pytest.raises(TypeError, match=r"`\.factor`.*stack\.map"):
        fn.scan(lambda _, layer: (None, Scale(layer.w, 2 * layer.factor)), None, stack)


def test_a_list_as_xs_has_one_entry_per_layer():
    rows = [jnp.array([1.0, 2.0]), jnp.array([3.0, 4.0])]
    assert fn.Stack(lambda key, w: Scale(w), 2, xs=rows, key=KEY)[1].w.tolist() == [3, 4]


def test_make_may_take_its_key_by_keyword():
    make = functools.partial(fn.nn.Linear, WIDTH, WIDTH)
    assert_close(fn.Stack(make, 5, key=KEY), [linear(key) for key in KEYS])


def test_a_bad_traced_index_into_layers_without_arrays_raises():
    program = """
import jax, jax.numpy as jnp, funcnets as fn
run = jax.jit(lambda i: fn.Stack.of([jnp.sin, jnp.sin])[i](1.0))
print(run(1))
jax.block_until_ready(run(7))
"""
    # In its own process, since JAX reports a failed callback again at exit.
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode and "0.84" in done.stdout and "Index 7 is out of range" in done.stderr


def test_a_long_list_keeps_its_order():
    stack = fn.Stack.of(np.float32(i) for i in range(1100))
    assert stack.map(lambda x: x).tolist() == list(range(1100))


def test_update_and_thread_hand_out_keys():
    def noisy(x, *state, key):
        return x + jax.random.uniform(key), (*state, noisy)[0]

    expected = sum(jax.random.uniform(jax.random.fold_in(KEY, i)) for i in range(2))
    stack = fn.Stack.of([noisy] * 2)
    assert_close(
        [stack.update(0.0, key=KEY)[0], stack.thread(0.0, X[:2], key=KEY)[0]], [expected] * 2
    )
