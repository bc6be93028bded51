"""What matters most on an accelerator: a stack beside unrolled code, cuDNN, and a busy device.

The stack has 8 of the Llama example's blocks, of width 256, on 4 x 256 tokens. The loader waits for
as long as a step takes.
"""

import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import funcnets as fn

from .measure import Row, example, interleave, normal, seconds, side_by_side

CONFIG = {"hidden_size": 256, "intermediate_size": 688, "num_attention_heads": 4}
STEPS = 20


def stack_row(stack, x, repeats):
    def unrolled(layers, x):
        return functools.reduce(lambda x, layer: layer(x), layers, x)

    gradient = lambda call, layers: jax.grad(lambda x, layers: call(layers, x).std(), (0, 1))(
        x, layers
    )
    functions = {
        "funcnets": lambda stack, _: gradient(fn.Stack.__call__, stack),
        "unrolled": lambda _, layers: gradient(unrolled, layers),
    }
    timings = side_by_side(functions, (stack, list(stack)), repeats, first_only=True)
    return Row("gradient of 8 Llama blocks", timings)


def cudnn_row(repeats):
    options = {"dtype": jnp.bfloat16, "key": jax.random.key(0)}
    kernel = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")
    make = lambda **own: fn.nn.MultiHeadAttention(16, 1024, **options, **own)
    loss = lambda layer: lambda x: layer(x, is_causal=True).astype(float).std()
    layers = {"funcnets": make(), "cuDNN": make(attention_fn=kernel)}
    functions = {name: jax.grad(loss(layer)) for name, layer in layers.items()}
    timings = side_by_side(functions, [normal(0, 4, 4096, 1024)], repeats, tolerance=0.05)
    return Row("causal attention's gradient, bfloat16, 4,096 positions", timings)


def loader_row(stack, x, repeats):
    start, x = fn.Trainer(stack, optax.adamw(1e-4), lambda m, x: m(x).std()), np.asarray(x)

    def a_step(wait):
        batch = lambda _: time.sleep(wait) or x
        return seconds(lambda: start.fit(batch, STEPS, progress=False).model) / STEPS

    _, alone = a_step(0), a_step(0)
    timings = interleave({"funcnets": lambda: a_step(alone), "no wait": lambda: a_step(0)}, repeats)
    return Row("a step of `fit` with a slow loader", timings)


def rows(repeats):
    make = functools.partial(example("llama").Block, CONFIG | {"rms_norm_eps": 1e-5})
    stack, x = fn.Stack(make, 8, key=jax.random.key(0)), normal(0, 4, 256, 256)
    yield stack_row(stack, x, repeats)
    if jax.default_backend() == "gpu":
        yield cudnn_row(repeats)
    yield loader_row(stack, x, repeats)
