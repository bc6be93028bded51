"""Attention and routing, which work in tiles, against their definitions."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st
from jaxtyping import Array, DTypeLike, PRNGKeyArray, PyTree

from .. import nn
from ..containers.bank import Bank
from ._assertions import assert_close
from ._training import numbers


class Attending(NamedTuple):
    queries: int
    keys: int | None = None  # None for self-attention
    kv_heads: int = 2
    is_causal: bool = False
    window: int | None = None
    logit_cap: float | None = None
    segments: bool = False
    mask: tuple[bool, ...] | None = None  # whether it varies by batch, head, query and key
    bias: tuple[bool, ...] | None = None


@st.composite
def attendings(draw: st.DrawFn, lengths: st.SearchStrategy[int] | None = None) -> Attending:
    lengths = st.integers(513, 800) if lengths is None else lengths
    queries, keys = draw(lengths), draw(st.none() | st.none() | lengths)
    axes = st.none() | st.tuples(*[st.booleans()] * 4)
    case = Attending(queries, keys, draw(st.sampled_from([1, 2, 4])))
    case = case._replace(logit_cap=draw(st.sampled_from([None, 0.5])))
    if keys is None:
        window = draw(st.none() | st.integers(1, queries))
        case = case._replace(is_causal=draw(st.booleans()), segments=draw(st.booleans()))
        case = case._replace(window=window)
    return case._replace(mask=draw(axes), bias=draw(axes))


def attention_pair(case: Attending, dtype: DTypeLike) -> tuple[PyTree, PyTree, PyTree]:
    """Our attention, its definition, and what both are functions of."""
    n, m = case.queries, case.keys or case.queries
    options = {"window": case.window, "logit_cap": case.logit_cap, "param_dtype": dtype}
    layer = nn.MultiHeadAttention(4, 16, None, 3, case.kv_heads, key=jax.random.key(0), **options)
    shape = lambda varies: np.where(varies, (2, 4, n, m), 1).tolist()
    mask = case.mask and np.asarray(numbers(2, float, *shape(case.mask)) > -0.5)
    segments = np.arange(n)[None] // np.array([[n // 3 + 1], [n - 2]]) if case.segments else None
    others = case.keys and numbers(1, dtype, 2, m, 16)
    bias = case.bias and numbers(3, dtype, *shape(case.bias))

    back = np.arange(n)[:, None] - np.arange(m)
    sees = np.ones((2, 4, n, m), bool) & (abs(back) < (case.window or math.inf))
    sees &= (back >= 0) | (not case.is_causal)
    sees &= True if mask is None else mask
    sees &= True if segments is None else segments[:, None, :, None] == segments[:, None, None, :]

    def ours(layer: PyTree, x: Array, others: Array | None, bias: Array | None) -> Array:
        return layer(
            x, others, mask=mask, bias=bias, is_causal=case.is_causal, segment_ids=segments
        )

    def plain(layer: PyTree, x: Array, others: Array | None, bias: Array | None) -> Array:
        wide, others = jnp.promote_types(dtype, jnp.float32), x if others is None else others
        k, v = (jnp.repeat(f(others), 4 // case.kv_heads, 2) for f in (layer.key, layer.value))
        logits = jnp.einsum("bqhd,bkhd->bhqk", layer.query(x).astype(wide), k.astype(wide)) / 2
        logits = case.logit_cap * jnp.tanh(logits / case.logit_cap) if case.logit_cap else logits
        weights = jax.nn.softmax(jnp.where(sees, logits + (0 if bias is None else bias), -1e30))
        return layer.out(jnp.einsum("bhqk,bkhd->bqhd", weights, v.astype(wide)).astype(dtype))

    return ours, plain, (layer, 2 * numbers(0, dtype, 2, n, 16), others, bias)


def attention(case: Attending, dtype: DTypeLike) -> None:
    ours, plain, args = attention_pair(case, dtype)

    def with_gradient(f: PyTree) -> PyTree:
        y, pull = jax.vjp(f, *args)
        return y, pull(jnp.cos(y))[1:]

    run = lambda f: jax.jit(lambda: with_gradient(f))()
    assert_close(run(ours), run(plain), length=10 * case.queries, name="attention")


class Routing(NamedTuple):
    counts: list[int]  # of the examples for each entry
    choices: int | None = None  # entries for each example


def routings() -> st.SearchStrategy[Routing]:
    counts = st.lists(st.sampled_from([0, 1, 2, 17, 64, 150]), min_size=1, max_size=6)
    return st.builds(Routing, counts.filter(any), st.sampled_from([None, 1, 3]))


class _Expert(NamedTuple):
    w: Array

    def __call__(self, x: Array, *, key: PRNGKeyArray) -> Array:
        noise = jax.random.uniform(key, dtype=jnp.float32).astype(x.dtype)
        return jnp.log(x @ self.w @ x) + noise  # NaN, if it ever ran on padding of zeros


def routing(case: Routing, dtype: DTypeLike) -> None:
    rows = np.random.default_rng(0).permutation(np.repeat(range(len(case.counts)), case.counts))
    if case.choices:
        rows = np.stack([np.roll(rows, j) for j in range(case.choices)], 1)
    key, names = jax.random.key(0), "fedcba"[: len(case.counts)]
    args = abs(numbers(0, dtype, len(names), 128, 128)), abs(numbers(1, dtype, len(rows), 128))

    def ours(w: Array, x: Array, rows: Array) -> Array:
        return Bank.of(dict(zip(names, map(_Expert, w), strict=True)))(rows, x, key=key)

    def plain(w: Array, x: Array, rows: Array) -> Array:
        def example(i: Array) -> Array:
            own = jax.random.fold_in(key, i)
            if not case.choices:
                return _Expert(w[rows[i]])(x[i], key=own)
            keys = (jax.random.fold_in(own, j) for j in range(case.choices))
            return jnp.stack([_Expert(w[rows[i, j]])(x[i], key=k) for j, k in enumerate(keys)])

        return jax.lax.map(example, jnp.arange(len(rows)))

    def with_gradient(f: PyTree, rows: Array) -> PyTree:
        y, pull = jax.vjp(lambda w, x: f(w, x, rows), *args)
        return y, pull(2 + jnp.cos(y))

    run = jax.jit(with_gradient, static_argnums=0)
    assert_close(run(ours, rows), run(plain, rows), length=1000, name="routed")
