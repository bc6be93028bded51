"""Donating steps of scanned models that nothing was tuned on, beside Linen and NNX.

A model is a table of one block's layers and a function that applies them, for all three libraries.
"""

import functools
import types

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import funcnets as fn

from .measure import Row, allowed, normal, warm
from .residual import stepper
from .training import clipped_adamw
from .weights import by_name, with_weights

OPTIMISER = clipped_adamw(layer_axes=1)


def transformer(width, heads):
    def apply(m, x):
        x = x + m.attention(m.norm1(x), mask=np.tri(x.shape[1], dtype=bool)[None, None])
        return x + m.down(jax.nn.gelu(m.up(m.norm2(x))))

    return apply, {
        "norm1": ("LayerNorm", width),
        "attention": ("MultiHeadAttention", heads, width),
        "norm2": ("LayerNorm", width),
        "up": ("Linear", width, 4 * width),
        "down": ("Linear", 4 * width, width),
    }


def lstm(width):
    return lambda m, x: x + m.rnn(x), {"rnn": ("LSTMCell", width, width)}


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
    "LSTM, small": (lstm(16), 2, (2, 12, 16), jnp.float32),
    "LSTM, large": (lstm(256), 3, (32, 100, 256), jnp.float32),
    "convolutions, small": (convolutions(8), 3, (2, 8, 8, 8), jnp.float32),
    "convolutions, large": (convolutions(48), 6, (8, 24, 24, 48), jnp.float32),
    "gated MLP, odd sizes, small": (gated(13, 37), 3, (5, 13), jnp.float32),
    "gated MLP, odd sizes, large": (gated(333, 911), 11, (257, 333), jnp.float32),
}


def error(y, x):
    return ((y.astype(jnp.float32) - jnp.flip(x, 0)) ** 2).mean()


def in_funcnets(apply, table, depth, dtype):
    def make(key):
        def layer(i, kind, *args):
            made = getattr(fn.nn, kind)(*args, dtype=dtype, key=jax.random.fold_in(key, i))
            return fn.nn.RNN(made) if kind == "LSTMCell" else made

        return {name: layer(i, *spec) for i, (name, spec) in enumerate(table.items())}

    step = lambda x, layers: apply(types.SimpleNamespace(**layers), x)
    loss = lambda stack, x: error(fn.fold(step, x, stack), x)
    model = fn.Stack(make, depth, key=jax.random.key(0))
    return fn.Trainer(model, clipped_adamw(layer_axes=0), loss, donate=True)


def in_linen(apply, table, depth, dtype, x):
    def layer(name, kind, *args):
        if kind == "LSTMCell":
            return linen.RNN(linen.OptimizedLSTMCell(args[1], dtype=dtype, name=f"{name}.cell"))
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
                setattr(self, name, nnx.RNN(made) if kind == "LSTMCell" else made)

    blocks = nnx.vmap(Block)(jax.random.split(jax.random.key(0), depth))
    graph, like, rest = nnx.split(blocks, nnx.Param, ...)
    run = nnx.scan(lambda x, block: apply(block, x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    return like, lambda params, x: run(x, nnx.merge(graph, params, rest, copy=True))


def peer_step(like, forward, weights):
    """On flat leaves, and donating, which is the quickest way to call."""
    leaves, treedef = jax.tree.flatten(with_weights(like, weights))
    leaves = list(map(jnp.copy, leaves))

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state, x):
        loss = lambda leaves: error(forward(treedef.unflatten(leaves), x), x)
        value, gradients = jax.value_and_grad(loss)(state[0])
        updates, opt_state = OPTIMISER.update(gradients, state[1], state[0])
        return (optax.apply_updates(state[0], updates), opt_state), value

    return step, (leaves, OPTIMISER.init(leaves))


def contenders(name):
    model, depth, shape, dtype = WORK[name]
    x, trainer = normal(0, *shape).astype(dtype), in_funcnets(*model, depth, dtype)
    weights = by_name(trainer.model)
    weights |= {name.replace(".if_.", ".if."): w for name, w in weights.items()}  # Linen's name
    our_step = lambda trainer, x: ((out := trainer.step(x))[0], out[1]["loss"])
    steps = {"funcnets": stepper(our_step, trainer, [x])}
    for peer, build in ("Linen", in_linen), ("NNX", in_nnx):
        steps[peer] = stepper(*peer_step(*build(*model, depth, dtype, x), weights), [x])
    losses = {name: [step() for _ in range(3)] for name, step in steps.items()}
    for peer, own in losses.items():
        rtol = allowed(1e-3 if dtype == jnp.float32 else 2e-2)
        np.testing.assert_allclose(own, losses["funcnets"], rtol, err_msg=f"{name}, {peer}")
    return steps


def rows(repeats):
    for name in WORK:
        yield Row(
            f"training step, {name}",
            warm(contenders(name), repeats * (3 if "small" in name else 1)),
            "1x",
        )
