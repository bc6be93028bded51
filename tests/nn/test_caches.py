"""Decoding with a cache equals one pass over each example. Few slots stand for many."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import funcnets as fn
from funcnets.nn.attend import _decoding, _tiles
from funcnets.testing import assert_close

from ..reference import KEY, normal

ROOM, PROMPT, MORE = 14, 7, 6


@pytest.fixture(scope="module", autouse=True)
def few_slots():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_decoding, "FEWEST_SLOTS", 4)
        yield


def layers(**options):
    make = lambda key: fn.nn.MultiHeadAttention(
        2, 8, num_kv_heads=1, rotary_base=100.0, key=key, **options
    )
    return fn.Stack(make, 2, key=KEY)


def empty(stack, *batch):
    return stack.map(lambda layer: layer.init_cache((*batch, ROOM, 8)))


def decode(stack, prompt, lengths, more, **options):
    first, caches = stack.thread(
        prompt, empty(stack, *prompt.shape[:-2]), lengths=lengths, **options
    )
    step = lambda caches, x: stack.thread(x[..., None, :], caches, **options)[::-1]
    rest = fn.scan(step, caches, jnp.moveaxis(more, -2, 0))[1]
    return first, jnp.moveaxis(rest[..., 0, :], 0, -2)


def one_pass(stack, prompt, lengths, more, bias=None):
    def example(i, n):
        x = jnp.concatenate([prompt[i, :n], more[i]])
        y = stack(x, is_causal=True, bias=None if bias is None else bias[i, ..., : len(x)])
        return jnp.pad(y[:n], ((0, PROMPT - n), (0, 0))), y[n:]

    examples = [example(i, n) for i, n in enumerate(lengths or [PROMPT] * 2)]
    return jax.tree.map(lambda *ys: jnp.stack(ys), *examples)


@settings(max_examples=4)
@given(
    st.none() | st.integers(1, ROOM),
    st.none() | st.tuples(*[st.integers(0, PROMPT)] * 2),
    st.booleans(),
)
@example(3, (7, 0), False)
@example(5, None, True)
@example(None, (2, 6), True)
def test_prompts_of_any_length_and_windows(window, lengths, in_tiles):
    stack, bias = layers(window=window), normal(2, 2, 2, 1, ROOM)
    real = np.arange(PROMPT) < np.array(lengths or [PROMPT] * 2)[:, None]
    prompt = jnp.where(real[..., None], normal(0, 2, PROMPT, 8), jnp.nan)

    def with_gradient(f, lengths):
        run = lambda prompt, more: f(stack, prompt, lengths, more, bias=bias)
        y, pull = jax.vjp(run, prompt, normal(1, 2, MORE, 8))
        return y, pull(y)

    with pytest.MonkeyPatch.context() as patch:
        if in_tiles:
            patch.setattr(_tiles, "TILE", 8)
            patch.setattr(_tiles, "_FEWEST_PAIRS", 0)
        actual = jax.jit(functools.partial(with_gradient, decode))(lengths and np.array(lengths))
    assert_close(actual, jax.jit(lambda: with_gradient(one_pass, lengths))())
    assert empty(stack, 2)[0].key.shape == (2, 1, window or ROOM, 4)


def test_under_vmap_and_without_jit():
    stack, lengths = layers(), (1, 5)
    prompt, more = normal(0, 2, PROMPT, 8), normal(1, 2, MORE, 8)
    expected = jax.jit(lambda: one_pass(stack, prompt, lengths, more))()
    assert_close(
        jax.vmap(functools.partial(decode, stack))(prompt, jnp.array(lengths), more), expected
    )
    y, cache = stack[0](prompt, empty(stack, 2)[0], lengths=jnp.array(lengths))
    assert cache.index.tolist() == [1, 5]
    assert_close(y[1, :5], stack[0](prompt[1, :5], is_causal=True))


def test_a_query_that_sees_nothing_takes_the_mean_of_what_is_filled():
    layer, x = layers()[0], normal(0, 3, 8)
    cached = jax.jit(lambda c: layer(x, c, mask=np.zeros((1, ROOM), bool))[0])
    assert_close(cached(layer.init_cache((ROOM, 8))), layer(x, mask=np.zeros((1, 3), bool)))


@pytest.mark.parametrize("window", [None, 2])
def test_only_the_example_that_overflows_is_nan(window):
    layer = layers(window=window)[0]
    step = jax.jit(lambda cache, lengths: layer(jnp.ones((4, 3, 8)), cache, lengths=lengths))
    _, cache = step(layer.init_cache((4, 4, 8)), jnp.array([3, 3, 0, 0]))
    y, _ = step(cache, jnp.array([1, 2, 4, -1]))
    assert jnp.isnan(y).any((1, 2)).tolist() == [False, True, True, True]
    with pytest.raises(IndexError, match="room for 4 positions, but needs 5"):
        layer(jnp.ones((4, 3, 8)), cache, lengths=jnp.array([1, 2, 0, 0]))


def test_picked_examples_go_on_as_their_originals():
    stack, picked = layers(), jnp.array([1, 1, 0])
    _, caches = stack.thread(normal(0, 2, 5, 8), empty(stack, 2), lengths=jnp.array([2, 5]))
    x = normal(1, 2, 1, 8)
    go_on = jax.jit(lambda i: stack.thread(x[i], caches.map(lambda cache: cache.take(i)))[0])
    assert_close(go_on(picked), stack.thread(x, caches)[0][picked])
    assert jnp.isnan(go_on(jnp.array([0, 2, 1]))).any((1, 2)).tolist() == [False, True, False]
    with pytest.raises(IndexError, match="a cache of 2 examples"):
        caches[0].take(jnp.array([2]))


def test_cross_attention_projects_its_keys_once():
    make = lambda key: fn.nn.MultiHeadAttention(2, 8, None, None, 1, 6, normalize_qk=True, key=key)
    stack, x, other = fn.Stack(make, 2, key=KEY), normal(0, 2, 3, 8), normal(1, 2, 5, 6)
    caches, mask = stack.map(lambda layer: layer.init_cross_cache(other)), normal(2, 3, 5) > 0
    y, same = stack.thread(x, caches, mask=mask)
    assert_close(y, stack(x, other, mask=mask))
    assert jax.tree.leaves(same)[0] is jax.tree.leaves(caches)[0]
    assert_close(stack[0](x[1:], caches[0].take(jnp.array([1])))[0], stack[0](x, other)[1:])


@pytest.mark.parametrize("lengths", [None, np.array([1, 0])])
@pytest.mark.parametrize("window", [None, 1024])
def test_a_token_copies_no_more_than_its_own_layers_cache(window, lengths, monkeypatch):
    monkeypatch.setattr(_decoding, "FEWEST_SLOTS", 512)
    make = lambda key: fn.nn.MultiHeadAttention(2, 16, window=window, key=key)
    stack, x = fn.Stack(make, 32, key=KEY), jnp.ones((2, 1, 16))
    step = lambda c: stack.thread(*c, lengths=lengths)
    start = lambda: step((x, stack.map(lambda layer: layer.init_cache((2, 2048, 16)))))[1]
    caches = jax.eval_shape(start)
    lowered = jax.jit(lambda caches: fn.repeat(step, (x, caches), 5), donate_argnums=0).lower(
        caches
    )
    size = sum(4 * x.size for x in jax.tree.leaves(caches))
    assert lowered.compile().memory_analysis().temp_size_in_bytes < size / 4


def test_the_branches_get_all_layers_caches_and_not_a_copy_of_one():
    stack = layers()
    traced = jax.jit(lambda *args: stack.thread(*args)).trace(jnp.ones((1, 8)), empty(stack))
    [op] = [e for e in fn.tracing.Program(traced.jaxpr).equations() if "op" in e.params][1:]
    assert (2, 1, ROOM, 4) in [v.aval.shape for v in op.invars]


def test_a_whole_cache_that_was_saved_goes_on_under_a_window(tmp_path):
    layer, x = layers(window=3)[0], normal(0, 6, 8)
    whole = lambda: fn.nn.KVCache(*jnp.zeros((2, 1, ROOM, 4)), jnp.int32(0))
    fn.save(tmp_path / "cache", layer(x[:5], whole())[1])
    assert_close(
        layer(x[5:], fn.load(tmp_path / "cache", whole()))[0], layer(x, is_causal=True)[5:]
    )


def test_mistakes():
    layer, x = layers()[0], jnp.ones((2, 3, 8))
    cache, cross = layer.init_cache((2, 9, 8)), layer.init_cross_cache(x)
    for message, call in {
        "Without one, use `mask`": lambda: layer(x, lengths=jnp.array([1, 2])),
        "the batch has": lambda: layer(x, cache, lengths=3),
        "`lengths` on 3 inputs": lambda: layer(x, cache, lengths=np.array([1, 4])),
        "keeps the last 2": lambda: layer(x, layers(window=2)[0].init_cache((2, 9, 8))),
        "init_cross_cache`": lambda: layer(x[0], cross),
        "Leave those inputs out": lambda: layer(x, x, cache=cross),
        "no batch axis": lambda: layer.init_cache((9, 8)).take(jnp.array([0])),
    }.items():
        with pytest.raises((ValueError, IndexError), match=message):
            eqx.filter_eval_shape(call)
