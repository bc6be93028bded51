"""Each layer's output and all its gradients, beside its Flax NNX twin with the same weights."""

import jax
import jax.numpy as jnp
from flax import nnx

import funcnets as fn

from .measure import Row, normal, side_by_side
from .weights import by_name, with_weights

KEY = jax.random.key(0)


def cases(batch, width, side):
    """Name: (how to build it from a library and its key argument, the input, how to call it)."""
    tokens, image = normal(0, batch, side, width), normal(0, batch, side, side, width // 4)
    channels, plain = width // 4, lambda layer, x: layer(x)
    first = lambda layer, x: jax.tree.leaves(layer(x))[0]
    made = lambda name, *args: lambda nn, **key: getattr(nn, name)(*args, **key)
    ours = lambda layer: not isinstance(layer, nnx.Module)
    rnn = lambda cell: lambda nn, **key: nn.RNN(getattr(nn, cell)(width, width, **key))
    run_rnn = lambda layer, x, **kw: (
        layer(x, **kw) if ours(layer) else layer(x, rngs=nnx.Rngs(0), **kw)
    )
    lengths = side - jnp.arange(batch) * side // (2 * batch)
    real = (jnp.arange(side) < lengths[:, None])[..., None]
    pool = lambda name: (
        lambda layer, x: getattr(fn.nn if ours(layer) else nnx, name)(x, (2, 2), (2, 2))
    )
    ids = jnp.arange(batch * side).reshape(batch, side) % 1000
    return {
        "Linear": (made("Linear", width, width), tokens, plain),
        "Embed": (made("Embed", 1000, width), tokens, lambda layer, x: layer(ids)),
        "LoRA": (made("LoRA", width, 4, width), tokens, plain),
        "Conv": (made("Conv", channels, channels, (3, 3)), image, plain),
        "ConvTranspose": (made("ConvTranspose", channels, channels, (3, 3), 2), image, plain),
        "max_pool": (lambda nn, **_: nn.Sequential(), image, pool("max_pool")),
        "avg_pool": (lambda nn, **_: nn.Sequential(), image, pool("avg_pool")),
        "LayerNorm": (made("LayerNorm", width), tokens, plain),
        "RMSNorm": (made("RMSNorm", width), tokens, plain),
        "GroupNorm": (made("GroupNorm", channels, 4), image, plain),
        "BatchNorm": (made("BatchNorm", channels), image, first),
        "Dropout": (
            lambda nn, **_: nn.Dropout(0.1),
            tokens,
            lambda layer, x: layer(x, key=KEY) if ours(layer) else layer(x, rngs=KEY),
        ),
        "MultiHeadAttention": (
            made("MultiHeadAttention", 4, width),
            tokens,
            lambda layer, x: layer(x, is_causal=True, **({} if ours(layer) else {"decode": False})),
        ),
        "LSTMCell": (made("LSTMCell", width, width), tokens[0], lambda cell, x: cell((x, x), x)[1]),
        "GRUCell": (made("GRUCell", width, width), tokens[0], lambda cell, x: cell(x, x)[1]),
        "RNN, LSTM": (rnn("LSTMCell"), tokens, run_rnn),
        "RNN, GRU, padded": (
            rnn("GRUCell"),
            tokens,
            lambda layer, x: real * run_rnn(layer, x, seq_lengths=lengths),
        ),
    }


def contenders(make, call):
    layer = make(fn.nn, key=KEY)
    twin = make(nnx, rngs=nnx.Rngs(0))
    graph, state, rest = nnx.split(twin, nnx.Any(nnx.Param, nnx.BatchStat), ...)
    builders = {
        "funcnets": lambda weights: with_weights(layer, weights),
        "NNX": lambda weights: nnx.merge(graph, with_weights(state, weights), rest, copy=True),
    }

    def forward_and_back(build):
        def run(weights, x, dy):
            y, pull = jax.vjp(lambda weights, x: call(build(weights), x), weights, x)
            return y, pull(dy)

        return run

    return {name: forward_and_back(build) for name, build in builders.items()}, layer


def rows(repeats):
    for size, shape in ("small", (4, 32, 8)), ("large", (32, 256, 64)):
        for name, (make, x, call) in cases(*shape).items():
            functions, layer = contenders(make, call)
            dy = normal(1, *jax.eval_shape(call, layer, x).shape)
            timings = side_by_side(functions, (by_name(layer), x, dy), repeats)
            yield Row(f"{name}, {size}", timings)
