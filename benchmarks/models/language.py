"""The training step of the Llama example's model, beside Linen, NNX and Transformers on PyTorch.

All sides have the usual loss: the cross-entropy of the logits. The limit is the step's matrix
products alone, with half of attention's, since it is causal.
"""

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import funcnets as fn

from ..measure import Row, Timing, example, in_fresh_process, largest_program, warm
from ..residual import stepper
from ..training import clipped_adamw
from ..weights import by_name, with_weights
from .peers import flax_step, our_step, pytorch_step, trained_alike

CONFIG = {
    "vocab_size": 8192,
    "hidden_size": 256,
    "intermediate_size": 688,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "rms_norm_eps": 1e-5,
}
WORDS, WIDTH, HIDDEN, DEPTH, HEADS, EPSILON = CONFIG.values()
SHAPES = (2, 1024), (8, 256)  # of a batch of tokens


def loss_of(predict):
    def loss(model, tokens):
        logits = predict(model, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    return loss


def rotary_attention(query, key, value, **_):
    _, length, _, size = query.shape
    angles = jnp.arange(length)[:, None, None] * 10_000 ** -(jnp.arange(0, size, 2) / size)
    cos, sin = jnp.cos(angles), jnp.sin(angles)

    def rotated(x):
        a, b = jnp.split(x, 2, -1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    return jax.nn.dot_product_attention(rotated(query), rotated(key), value, is_causal=True)


ATTENTION = {"use_bias": False, "attention_fn": rotary_attention}


class LinenBlock(linen.Module):
    @linen.compact
    def __call__(self, x):
        norm = lambda name: linen.RMSNorm(EPSILON, name=name)
        dense = lambda size, name: linen.Dense(size, use_bias=False, name=f"mlp.{name}")
        x = x + linen.MultiHeadAttention(HEADS, name="attention", **ATTENTION)(norm("norm1")(x))
        h = norm("norm2")(x)
        h = linen.silu(dense(HIDDEN, "gate")(h)) * dense(HIDDEN, "up")(h)
        return x + dense(WIDTH, "down")(h), None


class LinenLlama(linen.Module):
    @linen.compact
    def __call__(self, tokens):
        blocks = linen.scan(LinenBlock, {"params": 0}, split_rngs={"params": True}, length=DEPTH)
        x, _ = blocks(name="blocks")(linen.Embed(WORDS, WIDTH, name="tokens")(tokens))
        x = linen.RMSNorm(EPSILON, name="norm")(x)
        return linen.Dense(WORDS, use_bias=False, name="head")(x)


class NnxBlock(nnx.Module):
    def __init__(self, key):
        rngs = nnx.Rngs(key)
        linear = lambda *sizes: nnx.Linear(*sizes, use_bias=False, rngs=rngs)
        self.norm1, self.norm2 = (nnx.RMSNorm(WIDTH, epsilon=EPSILON, rngs=rngs) for _ in "12")
        self.attention = nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, rngs=rngs, **ATTENTION)
        self.mlp = nnx.Dict(
            gate=linear(WIDTH, HIDDEN), up=linear(WIDTH, HIDDEN), down=linear(HIDDEN, WIDTH)
        )

    def __call__(self, x):
        x = x + self.attention(self.norm1(x))
        h = self.norm2(x)
        return x + self.mlp.down(nnx.silu(self.mlp.gate(h)) * self.mlp.up(h))


class NnxLlama(nnx.Module):
    def __init__(self, rngs):
        self.tokens = nnx.Embed(WORDS, WIDTH, rngs=rngs)
        self.blocks = nnx.vmap(NnxBlock)(jax.random.split(rngs(), DEPTH))
        self.norm = nnx.RMSNorm(WIDTH, epsilon=EPSILON, rngs=rngs)
        self.head = nnx.Linear(WIDTH, WORDS, use_bias=False, rngs=rngs)

    def __call__(self, tokens):
        run = nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return self.head(self.norm(run(self.tokens(tokens), self.blocks)))


def as_transformers_names(model):
    matrix = lambda layer: layer.kernel.reshape(np.prod(layer.in_features), -1).T
    arrays = {"model.embed_tokens": model.tokens.embedding, "model.norm": model.norm.scale}
    for i, block in enumerate(model.blocks):
        own = {"input_layernorm": block.norm1.scale, "post_attention_layernorm": block.norm2.scale}
        for name in "query", "key", "value", "out":
            own[f"self_attn.{name[0]}_proj"] = matrix(getattr(block.attention, name))
        for name in "gate", "up", "down":
            own[f"mlp.{name}_proj"] = matrix(getattr(block.mlp, name))
        arrays |= {f"model.layers.{i}.{name}": x for name, x in own.items()}
    arrays["lm_head"] = matrix(model.head)
    return {f"{name}.weight": x for name, x in arrays.items()}


def step_of(library, batch, length):
    tokens = jnp.asarray(np.random.default_rng(0).integers(WORDS, size=(batch, length + 1)))
    model = example("llama").Llama(CONFIG, jax.random.key(0))
    if library == "funcnets":
        loss = loss_of(lambda model, tokens: model(tokens))
        return stepper(our_step, fn.Trainer(model, clipped_adamw(), loss, donate=True), [tokens])
    if library == "PyTorch":
        return pytorch_step("llama", CONFIG, as_transformers_names(model) | {"tokens": tokens})
    if library == "Linen":
        like = jax.eval_shape(LinenLlama().init, jax.random.key(0), tokens)["params"]
        predict = lambda params, tokens: LinenLlama().apply({"params": params}, tokens)
    else:
        graph, like = nnx.split(NnxLlama(nnx.Rngs(0)))
        predict = lambda params, tokens: nnx.merge(graph, params)(tokens)
    weights = {name.replace("._layers", ""): x for name, x in by_name(model).items()}
    is_stacked = lambda name: "blocks" in name
    return flax_step(with_weights(like, weights), loss_of(predict), [tokens], is_stacked)


def products(batch, length):
    """Each as the quickest kind, `a @ b` on operands in the cache, and thrice for the gradient."""
    tokens, size = batch * length, WIDTH // HEADS
    shapes = {  # with how many there are
        (tokens, WIDTH, WIDTH): 4 * DEPTH,
        (tokens, WIDTH, HIDDEN): 2 * DEPTH,
        (tokens, HIDDEN, WIDTH): DEPTH,
        (tokens, WIDTH, WORDS): 1,
        (length, size, length): DEPTH * batch * HEADS // 2,
        (length, length, size): DEPTH * batch * HEADS // 2,
    }
    operands = [(jnp.ones((m, k)), jnp.ones((k, n))) for m, k, n in shapes]

    def repeated(count, a, b):
        again = lambda _, x: (*(ab := jax.lax.optimization_barrier(x)[:2]), jnp.dot(*ab))
        return jax.lax.fori_loop(1, 3 * count, again, (a, b, a @ b))[2][0, 0]

    run = jax.jit(lambda xs: [repeated(n, *x) for n, x in zip(shapes.values(), xs, strict=True)])
    return lambda: run(operands)


def step_bytes(library, batch, length):
    step = step_of(library, batch, length)
    jax.block_until_ready(step())
    return largest_program()["peak"]


def rows(repeats):
    for shape in SHAPES if jax.default_backend() == "cpu" else [*SHAPES, (32, 1024)]:
        work = "Llama, {} x {:,} tokens".format(*shape)
        steps = {name: step_of(name, *shape) for name in ("funcnets", "Linen", "NNX", "PyTorch")}
        yield Row(work, warm(trained_alike(steps, 1e-4) | {"limit": products(*shape)}, repeats))
        del steps["PyTorch"]
        peaks = {name: Timing(in_fresh_process(step_bytes, name, *shape), 0) for name in steps}
        yield Row(f"peak memory, {work}", peaks, "B")
