"""The gradient of causal attention, with 4 heads of 64 at batch 2, beside its Flax NNX twin.

The long row is two layers of one head of 32, in a Stack. Memory is XLA's count of scratch bytes.
"""

import jax
from flax import nnx

import funcnets as fn

from .measure import Row, Timing, normal, side_by_side


def gradients():
    twin = nnx.MultiHeadAttention(4, 256, decode=False, rngs=nnx.Rngs(0))
    ours = fn.flax.port(fn.nn.MultiHeadAttention(4, 256, key=jax.random.key(0)), twin)
    gradient = lambda layer, x: jax.grad(lambda m, x: m(x, is_causal=True).std(), (0, 1))(layer, x)
    of_x_and_all = lambda layer: lambda x: gradient(layer, x)[::-1]
    return {"funcnets": of_x_and_all(ours), "NNX": of_x_and_all(twin)}


def scratch(f, *args):
    return Timing(jax.jit(f).lower(*args).compile().memory_analysis().temp_size_in_bytes, 0)


def rows(repeats):
    functions = gradients()
    for length in 128, 512, 2048, 4096:
        x, work = normal(0, 2, length, 256), f"causal attention's gradient, {length:,} positions"
        yield Row(work, side_by_side(functions, [x], repeats, first_only=True))
    yield Row(f"memory of {work}", {k: scratch(f, x) for k, f in functions.items()}, "B")
    stack = fn.Stack(lambda key: fn.nn.MultiHeadAttention(1, 32, key=key), 2, key=jax.random.key(0))
    gradient = jax.grad(lambda stack, x: stack(x, is_causal=True).std())
    sizes = {"funcnets": 16_384, "funcnets at 4,096": 4096}
    memory = {name: scratch(gradient, stack, normal(0, n, 32)) for name, n in sizes.items()}
    yield Row("memory of two narrow layers' gradient, 16,384 positions", memory, "B")
