"""Rules that join and split arrays, on checkpoints that are laid out as PyTorch's."""

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

import funcnets as fn
from funcnets.testing import assert_close

from ..reference import KEY, normal

X = normal(0, 5, 8)
TORCH = {"kernel": ("weight", np.transpose)}


def tensors(layers, **shapes):
    rng = np.random.default_rng(0)
    draw = lambda shape: rng.standard_normal(shape, np.float32)
    named = ((f"model.h.{i}.{name}", s) for i in range(layers) for name, s in shapes.items())
    return {name.replace("__", "."): draw(shape) for name, shape in named}


def attention(key):
    return fn.nn.MultiHeadAttention(4, 8, num_kv_heads=2, key=key)


def test_a_fused_array_is_split_by_our_sizes_and_joined_again(tmp_path):
    source = tensors(2, qkv__weight=(16, 8), qkv__bias=(16,), out__weight=(8, 8), out__bias=(8,))
    safetensors.numpy.save_file(source, tmp_path / "model.safetensors")
    rules = {"": "model.h", ("query", "key", "value"): "qkv", **TORCH}
    stack = fn.port(jax.eval_shape(lambda: fn.Stack(attention, 2, key=KEY)), tmp_path, rules)
    fused = X @ source["model.h.1.qkv.weight"].T + source["model.h.1.qkv.bias"][None]
    ours = [f(X).reshape(5, -1) for f in (stack[1].query, stack[1].key, stack[1].value)]
    assert_close(jnp.concatenate(ours, -1), fused)
    back = fn.export(jax.tree.map(jnp.negative, stack), tmp_path, rules)
    assert_close(back, {name: -x for name, x in source.items()}, 1e-30)
    assert {type(x) for x in back.values()} == {np.ndarray}


def test_several_arrays_are_joined_and_split_again():
    source = tensors(3, gate__weight=(4, 8), up__weight=(2, 8))
    make = lambda key: {"both": fn.nn.Linear(8, 6, use_bias=False, key=key)}
    rules = {"": "model.h", "both": ["gate", "up"], **TORCH}
    stack = fn.port(fn.Stack(make, 3, key=KEY), source, rules)
    parts = [X @ source[f"model.h.2.{name}.weight"].T for name in ("gate", "up")]
    assert_close(stack[2]["both"](X), jnp.concatenate(parts, -1))
    assert_close(fn.export(stack, jax.tree.map(np.zeros_like, source), rules), source, 1e-30)


def test_a_function_of_several_arrays():
    source, rules = {"a": np.ones(2), "b": np.arange(2.0)}, {"bias": (["a", "b"], np.add)}
    assert fn.port({"bias": jnp.zeros(2)}, source, rules)["bias"].tolist() == [1, 2]
    with pytest.raises(ValueError, match="computes new numbers"):
        fn.export({"bias": jnp.zeros(2)}, source, rules)


def test_linens_gru_goes_native_and_trains_alike():
    rnn, x = linen.RNN(linen.GRUCell(3, bias_init=jax.nn.initializers.normal(1.0))), X[None]
    variables = rnn.init(KEY, x)
    rules = {"dense_i": ["ir", "iz", "in"], "dense_h": ["hr", "hz", "hn"]}
    rules["candidate_bias"] = "hn/bias"
    like = fn.nn.RNN(fn.nn.GRUCell(8, 3, use_candidate_bias=True, key=KEY))
    ours = fn.port(like, variables, rules)
    gradient = fn.export(jax.grad(lambda m: (m(x) ** 2).sum())(ours), variables, rules)
    assert_close(gradient, jax.grad(lambda v: (rnn.apply(v, x) ** 2).sum())(variables))
    assert fn.flax.compare(ours, fn.flax.wrap(rnn, variables), x, rules=rules)


def test_nnxs_fused_lstm():
    cell, carry = nnx.OptimizedLSTMCell(8, 3, rngs=nnx.Rngs(0)), (X[:, :3], X[:, 3:6])
    rules = {("ii", "if_", "ig", "io"): "dense_i", ("hi", "hf", "hg", "ho"): "dense_h"}
    assert_close(fn.flax.port(fn.nn.LSTMCell(8, 3, key=KEY), cell, rules)(carry, X), cell(carry, X))


def lines_of(like, source, rules=None):
    with pytest.raises(ValueError, match="Cannot port") as caught:
        fn.port(like, source, rules)
    return str(caught.value).split("\n  ")[1:]


def test_a_stacks_leaf_is_listed_once_with_a_plausible_match():
    source = tensors(30, fc__weight=(4, 8), fc__bias=(4,), norm__weight=(4,), other__weight=(2, 16))
    like = fn.Stack(lambda key: {"up": fn.nn.Linear(8, 4, key=key)}, 30, key=KEY)
    kernel, bias, *unused = lines_of(like, source, {"": "model.h"})
    assert kernel.endswith("perhaps model.h.0.fc.weight (and 29 more like it)")
    assert bias.endswith("perhaps model.h.0.fc.bias (and 29 more like it)") and len(unused) == 4
    [misshapen, *_] = lines_of(like, source, {"": "model.h", "up": "fc", "kernel": "weight"})
    assert misshapen.endswith("`'kernel': ('weight', np.transpose)` (and 29 more like it)")


def test_a_square_weight_needs_its_layout_unless_another_shows_it():
    linear = lambda *sizes: fn.nn.Linear(*sizes, use_bias=False, key=KEY)
    weight, rule = np.arange(9, dtype=np.float32).reshape(3, 3), {"kernel": "weight"}
    [line] = lines_of(linear(3, 3), {"weight": weight}, rule)
    assert "ambiguous: kernel" in line and "('weight', np.transpose)" in line
    kept = fn.port(linear(3, 3), {"weight": weight}, {"kernel": ("weight", np.asarray)})
    both = {"a": linear(3, 3), "b": linear(2, 3)}
    shown = fn.port(both, {"a.weight": weight, "b.weight": weight[:2]}, rule)
    assert kept.kernel.tolist() == shown["a"].kernel.tolist() == weight.tolist()


@pytest.mark.parametrize("transpose", [np.transpose, jnp.transpose])
def test_the_rule_for_linear_layers_is_refused_for_a_convolution(transpose):
    like = {"patch": fn.nn.Conv(2, 4, (3, 3), use_bias=False, key=KEY)}
    weight = np.arange(72, dtype=np.float32).reshape(4, 2, 3, 3)
    source, rules = {"patch.weight": weight}, {"kernel": ("weight", transpose)}
    [line] = lines_of(like, source, rules)
    assert "`'patch.kernel': ('weight', lambda x: x.transpose(2, 3, 1, 0))`" in line
    source["head.weight"] = weight[:, :, 0, 0]
    like["head"] = fn.nn.Linear(2, 4, use_bias=False, key=KEY)
    rules["patch.kernel"] = "weight", lambda x: x.transpose(2, 3, 1, 0)
    assert fn.port(like, source, rules)["patch"].kernel[0, 1, 0, 0] == weight[0, 0, 0, 1]


def test_the_hint_for_a_convolution_keeps_height_and_width_apart():
    like, weight = fn.nn.Conv(2, 4, (3, 3), use_bias=False, key=KEY), np.ones((4, 2, 3, 3))
    [line] = lines_of(like, {"weight": weight}, {"kernel": "weight"})
    assert "x.transpose(2, 3, 1, 0)" in line


@pytest.mark.parametrize("shape", [(2, 4, 8), (8, 2, 4), (4, 16)])
def test_only_splitting_an_axis_is_a_reshape(shape):
    [line] = lines_of({"w": jnp.ones((8, 4, 2))}, {"w": np.ones(shape)})
    assert line.startswith("misshapen")


def test_a_function_does_not_round_as_a_narrow_checkpoint_does():
    source = {"scale": np.array([2.0**-10], jnp.bfloat16)}
    ported = fn.port(fn.nn.RMSNorm(1), source, {"scale": ("scale", lambda w: w + 1)})
    assert ported.scale.tolist() == [1 + 2.0**-10]
    with pytest.raises(TypeError, match="gives no name"):
        fn.port(fn.nn.RMSNorm(1), source, {"scale": np.transpose})


def test_our_own_file_ports_without_its_settings(tmp_path):
    fn.save(tmp_path / "file", layer := attention(KEY))
    assert_close(fn.port(attention(jax.random.key(1)), tmp_path / "file"), layer, 1e-30)


def test_only_a_dropout_rate_is_left_out():
    like = {"learning_rate": {"value": jnp.zeros(2)}, "drop": fn.nn.Dropout(0.5), "w": jnp.zeros(2)}
    ported = fn.port(like, {"learning_rate.value": np.ones(2), "w": np.ones(2)})
    assert ported["learning_rate"]["value"].tolist() == [1, 1]
    assert "missing: learning_rate.value" in lines_of(like, {"w": np.ones(2)}, {})[0]
