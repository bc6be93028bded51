"""What the layers do beyond their Flax twins."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import funcnets as fn
from funcnets.testing import assert_close, unrolled
from funcnets.testing._check import total

from .. import strategies as some
from ..reference import KEY, normal


def test_inference_mode_keeps_plain_transforms_working():
    model = fn.nn.Linear(2, 2, key=KEY), fn.nn.Dropout(0.5)
    off = eqx.nn.inference_mode(model)
    gradient = jax.jit(jax.grad(lambda m: m[1](m[0](jnp.ones(2))).sum()))(off)
    assert gradient[0].bias.tolist() == [1, 1]
    assert off[1].inference and not model[1].inference


@pytest.mark.parametrize("token", [5, -1])
def test_a_traced_token_out_of_range_gives_nan(token):
    vectors = jax.jit(lambda tokens: fn.nn.Embed(5, 2, key=KEY)(tokens))(jnp.array([0, token]))
    assert jnp.isnan(vectors).tolist() == [[False, False], [True, True]]


def test_layer_norm_with_a_large_mean():
    assert_close(fn.nn.LayerNorm(2)(jnp.array([9999.0, 10001.0])), jnp.array([-1.0, 1.0]))


@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm", "GroupNorm", "BatchNorm"])
def test_norms_reduce_in_float32_under_strict_promotion(name):
    x = (1000 * normal(0, 64, 64)).astype(jnp.float16)  # its squares overflow float16
    run = lambda dtype: jax.tree.leaves(getattr(fn.nn, name)(64, dtype=dtype)(x))[0]
    with jax.numpy_dtype_promotion("strict"):
        assert_close(run(jnp.float16), run(jnp.float32).astype(jnp.float16), 1e-3)


@given(st.sampled_from([1, 2]), st.sampled_from([1, 2]), st.sampled_from([1, 2]), some.nestings)
def test_convolution_under_transforms(stride, dilation, groups, nesting):
    """Both operands depend on the input, so that each rule meets every other."""
    conv = fn.nn.Conv(
        2, 4, (3, 2), stride, kernel_dilation=dilation, feature_group_count=groups, key=KEY
    )
    kernel = lambda x: conv.kernel * x[0, 0, 0, 0]
    ours = lambda x: eqx.tree_at(lambda c: c.kernel, conv, kernel(x))(x) + conv(x)

    def plain(x):
        options = {"rhs_dilation": (dilation,) * 2, "dimension_numbers": ("NHWC", "HWIO", "NHWC")}
        both = kernel(x) + conv.kernel
        return jax.lax.conv_general_dilated(
            x, both, (stride,) * 2, "SAME", feature_group_count=groups, **options
        )

    x = normal(0, 2, 5, 4, 2) / 4
    for names in nesting, ["grad", "grad"]:
        assert_close(*(some.transformed(f, names)(x) for f in (ours, plain)), 1e-4)


class Normed(eqx.Module):
    linear: fn.nn.Linear
    norm: fn.nn.BatchNorm

    def __call__(self, x):
        y, norm = self.norm(self.linear(x))
        return jnp.tanh(y), Normed(self.linear, norm)


def normed(key):
    return Normed(fn.nn.Linear(3, 3, key=key), fn.nn.BatchNorm(3, momentum=0.5))


def updated(layers, x):
    layers = list(layers)
    for i, layer in enumerate(layers):
        x, layers[i] = layer(x)
    return x, layers


X = 1 + normal(0, 8, 3)


def test_statistics_in_a_stack():
    stack = fn.Stack(normed, 3, key=KEY)
    y, new = jax.jit(fn.Stack.update)(stack, X)
    assert_close((y, new), updated(stack, X))
    off = eqx.nn.inference_mode(new)
    assert_close(jax.jit(fn.Stack.update)(off, X), (updated(off, X)[0], list(new)))


def test_statistics_in_nested_containers():
    inner = lambda key: fn.Stack(normed, 2, key=key)
    stack = fn.Stack(inner, 2, key=KEY)
    y, layers = updated([*stack[0], *stack[1]], X)
    assert_close(stack.update(X), (y, [layers[:2], layers[2:]]))
    for run in fn.nn.Sequential(stack, jnp.sin), fn.roll([stack[0], stack[1], jnp.sin]).update:
        out, new = run(X)
        assert_close(out, jnp.sin(y))
        assert_close(
            jnp.sort(jnp.hstack([*map(jnp.ravel, jax.tree.leaves(new))])),
            jnp.sort(jnp.hstack([*map(jnp.ravel, jax.tree.leaves(layers))])),
        )


def test_statistics_in_a_weight_shared_repeat():
    x, layer = X, normed(KEY)
    ours = fn.repeat(lambda carry: carry[1](carry[0]), (x, layer), 3)
    for _ in range(3):
        x, layer = layer(x)
    assert_close(ours, (x, layer))


def test_statistics_in_a_bank():
    bank = fn.Bank(normed, ["a", "b"], key=KEY)
    y, new = jax.jit(fn.Bank.update)(bank, bank.id("b"), X)
    assert_close(((y, new["b"]), new["a"]), (bank["b"](X), bank["a"]))


def test_batch_norm_across_vmap():
    norm = fn.nn.BatchNorm(3, axis_name="batch")
    y, new = jax.vmap(lambda x: norm(x), out_axes=(0, None), axis_name="batch")(X)
    assert_close((y, new), fn.nn.BatchNorm(3)(X))


def test_the_trainer_takes_the_statistics_and_nothing_else():
    def loss(stack):
        y, new = stack.update(X)
        spoiled = new.map(
            lambda layer: eqx.tree_at(lambda m: m.linear.bias, layer, jnp.full(3, 9.0))
        )
        return fn.Loss(0 * y.sum(), model=spoiled)

    stack = fn.Stack(normed, 2, key=KEY)
    trainer = fn.Trainer(stack, optax.adamw(0.5, weight_decay=1.0), loss)
    stats = lambda layers: [layer.norm.stats for layer in layers]
    model = trainer.step()[0].model
    assert_close(stats(model), stats(updated(stack, X)[1]))
    assert_close(
        [layer.linear for layer in model], jax.tree.map(lambda p: p / 2, [m.linear for m in stack])
    )


def test_activations():
    layers = [fn.nn.Linear(3, 3, key=key) for key in jax.random.split(KEY, 2)]
    expected = [layers[0](X), layers[1](layers[0](X))]
    assert_close(list(fn.Stack.of(layers).activations(X)), expected)
    assert_close(fn.roll(layers).activations(X), expected)
    halve = lambda x: x[::2]
    assert_close(fn.roll([halve] * 3).activations(X), [X[::2], X[::4], X[::8]])


@given(
    st.sampled_from([None, 1]),
    st.sampled_from([None, 100.0]),
    st.sampled_from([(), (2,)]),
    st.integers(1, 3),
    st.sampled_from(["stack", "shared", "bank", "rolled"]),
)
@settings(max_examples=min(settings().max_examples, 6))
def test_cached_decoding_equals_the_full_pass(kv_heads, rotary_base, batch, prompt, how):
    make = lambda key: fn.nn.MultiHeadAttention(
        2, 8, num_kv_heads=kv_heads, rotary_base=rotary_base, key=key
    )
    stack, bank = fn.Stack(make, 2, key=KEY), fn.Bank(make, ["a", "b"], key=KEY)
    layers = {"shared": [stack[0]] * 2, "bank": [bank["b"]] * 2}.get(how, list(stack))
    model = fn.roll(layers) if how == "rolled" else stack
    empty = model.map(lambda layer: layer.init_cache((*batch, 7, 8)))
    thread = {
        "shared": lambda x, cache: fn.scan(layers[0], x, cache),
        "bank": lambda x, cache: fn.scan(lambda x, c: bank(jnp.add(0, 1), x, c), x, cache),
    }.get(how, model.thread)

    def cached(x):
        first, cache = thread(x[..., :prompt, :], empty)
        step = lambda cache, token: thread(token[..., None, :], cache)[::-1]
        rest = fn.scan(step, cache, jnp.moveaxis(x[..., prompt:, :], -2, 0))[1]
        return jnp.concatenate([first, *rest], axis=-2)

    full = lambda x: unrolled.fold(lambda x, layer: layer(x, is_causal=True), x, layers)
    both = lambda f: jax.jit(lambda x: (f(x), jax.grad(lambda x: total(f(x)))(x)))
    x = normal(0, *batch, 6, 8)
    assert_close(both(cached)(x), both(full)(x))


def test_rotary_positions_by_hand():
    # With identity projections and one head of size 2, position p turns a vector by p radians.
    eye = lambda key, shape, dtype: jnp.eye(2, dtype=dtype)
    layer = fn.nn.MultiHeadAttention(1, 2, rotary_base=10.0, kernel_init=eye, key=KEY)
    logits = jnp.array([-jnp.sin(3.0), 1.0]) / 2**0.5  # the second token against each token
    for positions in [0, 3], [10, 13]:
        assert_close(layer(jnp.eye(2), positions=jnp.array(positions))[1], jax.nn.softmax(logits))


def test_a_full_cache_gives_nan_under_jit():
    layer = fn.nn.MultiHeadAttention(1, 2, key=KEY)
    step, cache, seen = (
        jax.jit(lambda cache: layer(jnp.ones((1, 2)), cache)),
        layer.init_cache((2, 2)),
        [],
    )
    for _ in range(4):
        y, cache = step(cache)
        seen.append(bool(jnp.isnan(y).all()))
    assert seen == [False, False, True, True]


def test_decoding_does_not_copy_the_caches():
    stack = fn.Stack(lambda key: fn.nn.MultiHeadAttention(2, 16, key=key), 16, key=KEY)
    cache = stack.map(lambda layer: layer.init_cache((4096, 16)))
    decode = jax.jit(
        lambda cache: fn.repeat(lambda c: stack.thread(*c), (jnp.ones((1, 16)), cache), 5),
        donate_argnums=0,
    )
    size = sum(x.nbytes for x in jax.tree.leaves(cache))
    assert decode.lower(cache).compile().memory_analysis().temp_size_in_bytes < size / 4


class OwnCell(eqx.Module):
    linear: fn.nn.Linear

    def __init__(self, n_in, n_out, key):
        self.linear = fn.nn.Linear(n_in, n_out, key=key)

    def initialize_carry(self, shape):
        return jnp.zeros((*shape[:-1], self.linear.out_features))

    def __call__(self, h, x):  # NaN on zeros
        h = jnp.tanh(h + self.linear(x / jnp.linalg.norm(x, axis=-1, keepdims=True)))
        return h, h


CELLS = pytest.mark.parametrize("cell", [fn.nn.LSTMCell, fn.nn.GRUCell, OwnCell])


@CELLS
def test_an_rnn_on_a_large_batch_and_with_a_bad_traced_length(cell):
    rnn, x = fn.nn.RNN(cell(2, 3, key=KEY)), normal(0, 5, 8, 4, 2)
    lengths = jnp.arange(40).reshape(5, 8) % 5
    assert_close(rnn(x, seq_lengths=lengths)[1], rnn(x[1], seq_lengths=lengths[1]))
    y = jax.jit(lambda n: rnn(x[0, :3], seq_lengths=n))(jnp.array([-1, 4, 5]))
    assert jnp.isnan(y).all((1, 2)).tolist() == [True, False, True]


@given(st.sampled_from(["LayerNorm", "GroupNorm", "BatchNorm"]), some.nestings)
def test_norms_under_transforms(name, nesting):
    layer = fn.nn.GroupNorm(4, 1) if name == "GroupNorm" else getattr(fn.nn, name)(4, epsilon=1e-6)
    ours = lambda x: jax.tree.leaves(layer(x))[0]
    axis = 0 if name == "BatchNorm" else 1
    plain = lambda x: (
        (x - x.mean(axis, keepdims=True)) / jnp.sqrt(x.var(axis, keepdims=True) + 1e-6)
    )
    assert_close(*(some.transformed(f, nesting)(normal(0, 5, 4)) for f in (ours, plain)), 1e-4)


@CELLS
def test_an_rnn_ignores_nan_padding(cell):
    rnn = fn.nn.Bidirectional(*(fn.nn.RNN(cell(2, 3, key=key)) for key in jax.random.split(KEY)))
    x, lengths = normal(0, 2, 4, 2).at[0, 3:].set(jnp.nan).at[1].set(jnp.nan), jnp.array([3, 0])
    both = lambda f: jax.value_and_grad(lambda rnn: jnp.sin(f(rnn)).sum())(rnn)
    assert_close(both(lambda rnn: rnn(x, seq_lengths=lengths)), both(lambda rnn: rnn(x[0, :3])))


def test_lora_everywhere():
    attention = lambda key: fn.nn.MultiHeadAttention(2, 4, key=key)
    rnn = fn.nn.RNN(fn.nn.LSTMCell(4, 4, key=KEY))
    model = fn.Stack(attention, 3, key=KEY), fn.Bank(attention, ["a"], key=KEY), rnn
    run = lambda model: model[2](model[1]("a", model[0](normal(0, 5, 4))))
    tuned = fn.nn.add_lora(model, 2, key=KEY, only=["query", "out", "hi"])
    assert_close(run(tuned), run(model))
    first, second, _ = tuned[0]
    assert (first.out.lora_a.shape, first.query.lora_b.shape) == ((2, 2, 2), (2, 2, 2))
    assert (first.out.lora_a != second.out.lora_a).all() and type(first.key) is fn.nn.Linear

    step = jax.tree.map(lambda p, g: p - g, tuned, jax.grad(lambda m: run(m).sum())(tuned))
    merged = fn.nn.merge_lora(step)
    assert jax.tree.structure(merged) == jax.tree.structure(model)
    assert_close(run(merged), run(step))
    assert jnp.abs(step[0][0].out.lora_b).max() > 0


def test_lora_on_bfloat16_is_stored_wide():
    tuned = fn.nn.add_lora(fn.nn.Linear(2, 2, param_dtype=jnp.bfloat16, key=KEY), 1, key=KEY)
    assert (tuned.lora_a.dtype, tuned(jnp.ones(2, jnp.bfloat16)).dtype) == (
        jnp.float32,
        jnp.bfloat16,
    )


def test_statistics_survive_a_cast_to_bfloat16_and_an_empty_mask():
    norm, x = jax.tree.map(jnp.bfloat16, (fn.nn.BatchNorm(1), jnp.array([[3.0], [7.0]])))
    norm = fn.repeat(lambda norm: norm(x)[1], norm, 2000)
    assert_close((norm.mean[0], norm.var[0]), (5.0, 4.0))
    assert_close(norm(x, mask=jnp.zeros((2, 1), bool))[1], norm, 1e-9)


def test_activations_of_layers_with_statistics():
    stack = fn.Stack(normed, 2, key=KEY)
    expected = [updated(stack[:n], X)[0] for n in (1, 2)]
    assert_close([list(stack.activations(X)), fn.roll(stack).activations(X)], [expected] * 2)


def test_a_subclass_of_layer_norm_may_hold_a_function():
    class Activated(fn.nn.LayerNorm):
        activation: object

        def __init__(self, num_features, activation):
            super().__init__(num_features)
            self.activation = activation

        def __call__(self, x):
            return self.activation(super().__call__(x))

    assert Activated(2, jax.nn.relu)(jnp.array([3.0, 7.0])).round(3).tolist() == [0, 1]


def test_a_cache_has_the_dtype_of_the_layer_under_its_adapters():
    attention = fn.nn.MultiHeadAttention(2, 8, param_dtype=jnp.bfloat16, key=KEY)
    tuned = fn.nn.add_lora(attention, 2, key=KEY)
    assert tuned.init_cache((4, 8)).key.dtype == jnp.bfloat16


def test_frozen_adapters_get_new_ones_on_top():
    stack = fn.Stack(lambda key: fn.nn.Linear(3, 3, key=key), 2, key=KEY)
    train = lambda m: fn.Trainer(m, optax.sgd(0.1), lambda m: (m(X) ** 2).sum()).step()[0].model
    once = train(fn.nn.add_lora(fn.freeze(stack), 1, key=KEY))
    with pytest.raises(ValueError, match="none to add"):
        fn.nn.add_lora(once, 2, key=KEY)
    twice = fn.nn.add_lora(fn.freeze(once), 2, key=KEY)
    assert fn.summary(twice).trainable == 2 * (3 * 2 + 2 * 3)
    assert_close(twice(X), once(X))
    merged = fn.nn.merge_lora(twice := train(twice))
    assert isinstance(merged[0], fn.nn.Linear) and not jnp.allclose(twice(X), once(X))
    assert_close(merged(X), twice(X))


def test_loras_scale_multiplies_the_correction():
    linear, x = fn.nn.Linear(3, 2, key=KEY), normal(0, 4, 3)
    tuned = fn.nn.add_lora(linear, 2, scale=4, key=KEY)
    tuned = eqx.tree_at(lambda m: m.lora_b, tuned, normal(1, 2, 2))
    expected = linear(x) + 4 * x @ tuned.lora_a @ tuned.lora_b
    assert_close([tuned(x), fn.nn.merge_lora(tuned)(x)], [expected] * 2)


@pytest.mark.parametrize("kind", [fn.nn.Conv, fn.nn.ConvTranspose])
def test_an_int_kernel_size_is_refused_for_images(kind):
    images, make = jnp.ones((2, 5, 5, 3)), lambda size: kind(3, 4, size, key=jax.random.key(0))
    with pytest.raises(ValueError, match=r"For images, write `\(3, 3\)`"):
        make(3)(images)
    assert_close(make((3,))(images)[0], make(3)(images[0]))


def test_two_caches_and_an_axis_out_of_range_are_refused():
    attention, x = fn.nn.MultiHeadAttention(2, 4, key=jax.random.key(0)), jnp.ones((1, 3, 4))
    with pytest.raises(TypeError, match="Pass only one"):
        attention(x, attention.init_cache(x.shape), cache=attention.init_cache(x.shape))
    with pytest.raises(ValueError, match="reduction_axes"):
        fn.nn.GroupNorm(4, 2, reduction_axes=(5, -1))(x)


def test_adapters_of_different_scales_stack():
    layers = [
        fn.nn.LoRA(3, 2, 3, scale=s, b_initializer=jax.nn.initializers.ones, key=KEY)
        for s in (1, 2)
    ]
    x, stack = normal(0, 3), fn.Stack.of(layers)
    assert_close(jax.jit(fn.Stack.__call__)(stack, x), layers[1](layers[0](x)))
    assert float(stack[1].scale) == 2
