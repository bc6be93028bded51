"""One token through 6 scanned transformer blocks, with a cache of 1,024 positions.

Each sample decodes in one compiled loop, until the cache is a quarter full, or full.
"""

import equinox as eqx
import flax.linen as linen
import jax
import jax.numpy as jnp
from flax import nnx

import funcnets as fn

from .measure import Row, normal, side_by_side
from .weights import by_name, with_weights

DEPTH, WIDTH, HEADS, POSITIONS = 6, 256, 8, 1024


def block(layers, x, attend):
    x = x + attend(layers.norm1(x))
    return x + layers.down(jax.nn.gelu(layers.up(layers.norm2(x))))


class Block(eqx.Module):
    norm1: fn.nn.LayerNorm
    attention: fn.nn.MultiHeadAttention
    norm2: fn.nn.LayerNorm
    up: fn.nn.Linear
    down: fn.nn.Linear

    def __init__(self, key):
        keys = jax.random.split(key, 3)
        self.norm1, self.norm2 = fn.nn.LayerNorm(WIDTH), fn.nn.LayerNorm(WIDTH)
        self.attention = fn.nn.MultiHeadAttention(HEADS, WIDTH, key=keys[0])
        self.up = fn.nn.Linear(WIDTH, 4 * WIDTH, key=keys[1])
        self.down = fn.nn.Linear(4 * WIDTH, WIDTH, key=keys[2])

    def __call__(self, x, cache):
        y, cache = self.attention(self.norm1(x), cache)
        return block(self, x, lambda _: y), cache


class LinenBlock(linen.Module):
    def setup(self):
        self.norm1, self.norm2 = linen.LayerNorm(), linen.LayerNorm()
        self.attention = linen.MultiHeadDotProductAttention(HEADS, decode=True)
        self.up, self.down = linen.Dense(4 * WIDTH), linen.Dense(WIDTH)

    def __call__(self, x):
        return block(self, x, self.attention), None


class NNXBlock(nnx.Module):
    def __init__(self, batch, rngs):
        self.norm1, self.norm2 = nnx.LayerNorm(WIDTH, rngs=rngs), nnx.LayerNorm(WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(HEADS, WIDTH, decode=True, rngs=rngs)
        self.attention.init_cache((batch, POSITIONS, WIDTH))
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)


def contenders(batch):
    key, shape = jax.random.key(0), (batch, POSITIONS, WIDTH)
    stack = fn.Stack(Block, DEPTH, key=key)
    weights = by_name(stack)
    empty = lambda cache: jax.tree.map(jnp.zeros_like, cache)

    def run(step, cache, tokens):
        return jax.lax.scan(lambda cache, x: step(x, cache)[::-1], cache, tokens)[1]

    def ours(weights, tokens):
        blocks = with_weights(stack, weights)
        return run(blocks.thread, blocks.map(lambda b: b.attention.init_cache(shape)), tokens)

    axes = {"variable_axes": {"params": 0, "cache": 0}, "split_rngs": {"params": True}}
    scanned = linen.scan(LinenBlock, length=DEPTH, **axes)()
    variables = jax.eval_shape(scanned.init, key, jnp.zeros(shape))

    def in_linen(weights, tokens):
        def step(x, cache):
            params = with_weights(variables["params"], weights)
            (y, _), new = scanned.apply({"params": params, "cache": cache}, x, mutable="cache")
            return y, new["cache"]

        return run(step, empty(variables["cache"]), tokens)

    make = nnx.vmap(lambda key: NNXBlock(batch, nnx.Rngs(key)))
    graph, params, caches = nnx.split(
        nnx.eval_shape(make, jax.random.split(key, DEPTH)), nnx.Param, nnx.Cache
    )

    def in_nnx(weights, tokens):
        def step(x, cache):
            blocks = nnx.merge(graph, with_weights(params, weights), cache, copy=True)
            apply = nnx.scan(
                lambda x, b: block(b, x, b.attention), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry
            )
            return apply(x, blocks), nnx.state(blocks, nnx.Cache)

        return run(step, empty(caches), tokens)

    return {"funcnets": ours, "Linen": in_linen, "NNX": in_nnx}, weights


def rows(repeats):
    for batch, length in (1, 256), (4, 256), (1, 1024):
        functions, weights = contenders(batch)
        timings = side_by_side(functions, (weights, normal(0, length, batch, 1, WIDTH)), repeats)
        per_token = {name: t._replace(median=t.median / length) for name, t in timings.items()}
        yield Row(f"decode one token of {length:,}, batch {batch}", per_token)
