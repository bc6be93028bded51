"""Donating steps of scanned blocks, beside Linen and NNX, and for recurrent layers, PyTorch.

A model is a table of one block's layers and a function that applies them, for all three libraries.
"""

import types

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import funcnets as fn

from ..measure import Row, normal, warm
from ..residual import stepper
from ..training import clipped_adamw
from ..weights import by_name, with_weights
from .peers import flax_step, our_step, pytorch_step, trained_alike

CELLS = "LSTMCell", "GRUCell"


def transformer(width, heads, is_causal=True):
    def apply(m, x):
        mask = np.tri(x.shape[1], dtype=bool)[None, None] if is_causal else None
        x = x + m.attention(m.norm1(x), mask=mask)
        return x + m.down(jax.nn.gelu(m.up(m.norm2(x))))

    return apply, {
        "norm1": ("LayerNorm", width),
        "attention": ("MultiHeadAttention", heads, width),
        "norm2": ("LayerNorm", width),
        "up": ("Linear", width, 4 * width),
        "down": ("Linear", 4 * width, width),
    }


def recurrent(cell, width):
    return lambda m, x: x + m.rnn(x), {"rnn": (cell, width, width)}


def state_space(width, states):
    """A selective scan, as in Mamba: each channel has a few states, whose decay the input sets."""

    def apply(m, x):
        def step(state, inputs):
            u, rate, write, read = inputs
            decay = jnp.exp(-rate[..., None] * np.arange(1, states + 1, dtype=np.float32))
            state = decay * state + (rate * u)[..., None] * write[:, None]
            return state, (state * read[:, None]).sum(-1)

        u, gate = jnp.split(m.up(m.norm(x)), 2, -1)
        u = jax.nn.silu(u)
        inputs = u, jax.nn.softplus(m.rate(u)) / 8, *jnp.split(m.select(u), 2, -1)
        start = jnp.zeros((len(x), 2 * width, states))
        _, y = getattr(m, "scan", jax.lax.scan)(step, start, [a.swapaxes(0, 1) for a in inputs])
        return x + m.down(y.swapaxes(0, 1) * jax.nn.silu(gate))

    return apply, {
        "norm": ("RMSNorm", width),
        "up": ("Linear", width, 4 * width),
        "rate": ("Linear", 2 * width, 2 * width),
        "select": ("Linear", 2 * width, 2 * states),
        "down": ("Linear", 2 * width, width),
    }


def convolutions(width):
    conv = "Conv", width, width, (3, 3)
    apply = lambda m, x: x + m.second(jax.nn.relu(m.first(m.norm(x)))) / 4
    return apply, {"norm": ("GroupNorm", width, 4), "first": conv, "second": conv}


def gated(width, hidden):
    up = "Linear", width, hidden
    apply = lambda m, x: x + m.down(jax.nn.silu(m.gate(h := m.norm(x))) * m.up(h))
    return apply, {
        "norm": ("RMSNorm", width),
        "gate": up,
        "up": up,
        "down": ("Linear", hidden, width),
    }


# name: (model, depth, the input's shape, the dtype to compute in)
WORK = {
    "transformer, small": (transformer(32, 2), 2, (2, 16, 32), jnp.float32),
    "transformer, large": (transformer(256, 8), 6, (8, 128, 256), jnp.float32),
    "transformer, bfloat16, small": (transformer(32, 2), 2, (2, 16, 32), jnp.bfloat16),
    "transformer, bfloat16, large": (transformer(256, 8), 6, (8, 128, 256), jnp.bfloat16),
    "vision transformer, small": (transformer(48, 3, False), 4, (8, 17, 48), jnp.float32),
    "vision transformer, large": (transformer(192, 3, False), 12, (8, 197, 192), jnp.float32),
    "state-space model, small": (state_space(16, 4), 2, (2, 24, 16), jnp.float32),
    "state-space model, large": (state_space(128, 16), 4, (8, 256, 128), jnp.float32),
    "convolutions, small": (convolutions(8), 3, (2, 8, 8, 8), jnp.float32),
    "convolutions, large": (convolutions(48), 6, (8, 24, 24, 48), jnp.float32),
    "gated MLP, odd sizes, small": (gated(13, 37), 3, (5, 13), jnp.float32),
    "gated MLP, odd sizes, large": (gated(333, 911), 11, (257, 333), jnp.float32),
}
RECURRENT = {
    "3 LSTM layers of 256": (recurrent("LSTMCell", 256), 3, (32, 100, 256), jnp.float32),
    "3 GRU layers of 256": (recurrent("GRUCell", 256), 3, (32, 100, 256), jnp.float32),
    "2 LSTM layers of 650": (recurrent("LSTMCell", 650), 2, (20, 35, 650), jnp.float32),
    "2 LSTM layers of 16": (recurrent("LSTMCell", 16), 2, (2, 12, 16), jnp.float32),
}


def error(y, x):
    return ((y.astype(jnp.float32) - jnp.flip(x, 0)) ** 2).mean()


def in_funcnets(apply, table, depth, dtype):
    def make(key):
        def layer(i, kind, *args):
            made = getattr(fn.nn, kind)(*args, dtype=dtype, key=jax.random.fold_in(key, i))
            return fn.nn.RNN(made) if kind in CELLS else made

        return {name: layer(i, *spec) for i, (name, spec) in enumerate(table.items())}

    step = lambda x, layers: apply(types.SimpleNamespace(**layers, scan=fn.scan), x)
    loss = lambda stack, x: error(fn.fold(step, x, stack), x)
    model = fn.Stack(make, depth, key=jax.random.key(0))
    return fn.Trainer(model, clipped_adamw(layer_axes=0), loss, donate=True)


class LinenGRU(linen.GRUCell):
    """With one product for all three gates, as in NNX. That is quicker than Linen's own."""

    @linen.compact
    def __call__(self, h, x):
        dense = lambda name, **own: linen.Dense(3 * self.features, name=name, **own)
        from_x = jnp.split(dense("dense_i")(x), 3, -1)
        from_h = jnp.split(dense("dense_h", use_bias=False)(h), 3, -1)
        reset, keep = (jax.nn.sigmoid(from_x[i] + from_h[i]) for i in range(2))
        h = keep * h + (1 - keep) * jnp.tanh(from_x[2] + reset * from_h[2])
        return h, h


def in_linen(apply, table, depth, dtype, x):
    def layer(name, kind, *args):
        if kind == "LSTMCell":
            return linen.RNN(linen.OptimizedLSTMCell(args[1], dtype=dtype, name=f"{name}.cell"))
        if kind == "GRUCell":
            return linen.RNN(LinenGRU(args[1], dtype=dtype, name=f"{name}.cell"))
        kind = {"Linear": "Dense"}.get(kind, kind)
        args = args[:1] if kind == "MultiHeadAttention" else args[1:]
        return getattr(linen, kind)(*args, dtype=dtype, name=name)

    class Block(linen.Module):
        @linen.compact
        def __call__(self, x):
            layers = {name: layer(name, *spec) for name, spec in table.items()}
            return apply(types.SimpleNamespace(**layers), x), None

    model = linen.scan(Block, {"params": 0}, split_rngs={"params": True}, length=depth)()
    like = jax.eval_shape(model.init, jax.random.key(0), x)["params"]
    return like, lambda params, x: model.apply({"params": params}, x)[0]


def in_nnx(apply, table, depth, dtype, x):
    class Block(nnx.Module):
        def __init__(self, key):
            for name, (kind, *args) in table.items():
                options = {"decode": False} if kind == "MultiHeadAttention" else {}
                made = getattr(nnx, kind)(*args, dtype=dtype, rngs=nnx.Rngs(key), **options)
                setattr(self, name, nnx.RNN(made) if kind in CELLS else made)

    blocks = nnx.vmap(Block)(jax.random.split(jax.random.key(0), depth))
    graph, like, rest = nnx.split(blocks, nnx.Param, ...)
    run = nnx.scan(lambda x, block: apply(block, x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    return like, lambda params, x: run(x, nnx.merge(graph, params, rest, copy=True))


def contenders(model, depth, shape, dtype):
    x, trainer = normal(0, *shape).astype(dtype), in_funcnets(*model, depth, dtype)
    weights = by_name(trainer.model)
    weights |= {name.replace(".if_.", ".if."): w for name, w in weights.items()}  # Linen's name
    steps = {"funcnets": stepper(our_step, trainer, [x])}
    for peer, build in ("Linen", in_linen), ("NNX", in_nnx):
        like, forward = build(*model, depth, dtype, x)
        loss = lambda params, x, forward=forward: error(forward(params, x), x)
        steps[peer] = flax_step(with_weights(like, weights), loss, [x])
    if "rnn" in model[1]:
        steps["PyTorch"] = pytorch_step("recurrent", {"depth": depth}, weights | {"x": x})
    return trained_alike(steps, 1e-3 if dtype == jnp.float32 else 2e-2)


def rows(repeats):
    for name, work in WORK.items():
        yield Row(name, warm(contenders(*work), repeats * (3 if "small" in name else 1)))


def recurrent_rows(repeats):
    for name, work in RECURRENT.items():
        yield Row(name, warm(contenders(*work), repeats))
