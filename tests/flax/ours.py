"""Five models in funcnets, and their ports. This file never imports Flax.

Each class has `loss(batch) -> (value, output, model)`, which its original mirrors.
"""

import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

import funcnets as fn
from funcnets import nn

cross_entropy = lambda *args: optax.softmax_cross_entropy_with_integer_labels(*args).mean()
OPTIMISER = optax.chain(
    optax.clip_by_global_norm(1.0), optax.adamw(optax.linear_schedule(3e-3, 1e-3, 30), eps=1e-4)
)
SAVED_AT, MORE_STEPS = 3, 20


def vae_loss(x, mean, log_variance, logits):
    divergence = (mean**2 + jnp.exp(log_variance) - 1 - log_variance).sum(-1).mean() / 2
    return optax.sigmoid_binary_cross_entropy(logits, x).sum(-1).mean() + divergence


class VAE(eqx.Module):
    encoder: dict
    decoder: nn.Sequential

    def __init__(self, key):
        linear = lambda *sizes: nn.Linear(*sizes, key=key)
        self.encoder = {"hidden": linear(12, 8), "mean": linear(8, 3), "log_variance": linear(8, 3)}
        self.decoder = nn.Sequential(linear(3, 8), jax.nn.relu, linear(8, 12))

    def loss(self, x, noise):
        h = jax.nn.relu(self.encoder["hidden"](x))
        mean, log_variance = self.encoder["mean"](h), self.encoder["log_variance"](h)
        logits = self.decoder(mean + noise * jnp.exp(log_variance / 2))
        return vae_loss(x, mean, log_variance, logits), logits, self


class CNN(eqx.Module):
    conv1: nn.Conv
    norm: nn.BatchNorm
    conv2: nn.Conv
    linear: nn.Linear

    def __init__(self, key):
        self.conv1, self.norm = nn.Conv(1, 4, (3, 3), use_bias=False, key=key), nn.BatchNorm(4)
        self.conv2, self.linear = nn.Conv(4, 6, (3, 3), key=key), nn.Linear(24, 5, key=key)

    def loss(self, x, labels):
        x, norm = self.norm(self.conv1(x))
        pool = lambda x: nn.avg_pool(jax.nn.relu(x), (2, 2), (2, 2))
        logits = self.linear(pool(self.conv2(pool(x))).reshape(len(x), -1))
        return cross_entropy(logits, labels), logits, eqx.tree_at(lambda m: m.norm, self, norm)


def conv_norm(key, size, strides=1):
    conv = nn.Conv(size, 4, (3, 3), strides, use_bias=False, key=key)
    return nn.Sequential(conv, nn.BatchNorm(4, momentum=0.9))


class Residual(eqx.Module):
    first: nn.Sequential
    second: nn.Sequential

    def __call__(self, x):
        h, first = self.first(x)
        h, second = self.second(jax.nn.relu(h))
        return jax.nn.relu(x + h), Residual(first, second)


class ResNet(eqx.Module):
    stem: nn.Sequential
    blocks: fn.Stack
    head: nn.Linear

    def __init__(self, key):
        self.stem, self.head = conv_norm(key, 1, strides=2), nn.Linear(4, 5, key=key)
        self.blocks = fn.Stack(lambda k: Residual(conv_norm(k, 4), conv_norm(k, 4)), 3, key=key)

    def loss(self, x, labels):
        x, stem = self.stem(x)
        x, blocks = self.blocks.update(jax.nn.relu(x))
        logits = self.head(x.mean((1, 2)))
        updated = eqx.tree_at(lambda m: (m.stem, m.blocks), self, (stem, blocks))
        return cross_entropy(logits, labels), logits, updated


def real_steps(x, lengths):
    return jnp.where((jnp.arange(x.shape[1])[None] < lengths[:, None])[..., None], x, 0)


class BiLSTM(eqx.Module):
    embed: nn.Embed
    both: nn.Bidirectional
    head: nn.Linear

    def __init__(self, key):
        self.embed, self.head = nn.Embed(11, 4, key=key), nn.Linear(12, 5, key=key)
        self.both = nn.Bidirectional(*(nn.RNN(nn.LSTMCell(4, 6, key=key)) for _ in range(2)))

    def loss(self, tokens, lengths, labels):
        logits = self.head(self.both(self.embed(tokens), seq_lengths=lengths).sum(1))
        return cross_entropy(logits, labels), logits, self


class Block(eqx.Module):
    norm1: nn.LayerNorm
    attention: nn.MultiHeadAttention
    norm2: nn.LayerNorm
    up: nn.Linear
    down: nn.Linear

    def __init__(self, key, epsilon=1e-6):
        self.norm1, self.norm2 = nn.LayerNorm(8), nn.LayerNorm(8, epsilon=epsilon)
        self.attention = nn.MultiHeadAttention(2, 8, key=key)
        self.up, self.down = nn.Linear(8, 8, key=key), nn.Linear(8, 8, key=key)

    def __call__(self, x, cache=None):
        out = self.attention(self.norm1(x), cache, is_causal=cache is None)
        x += out if cache is None else out[0]
        x += self.down(jax.nn.gelu(self.up(self.norm2(x))))
        return x if cache is None else (x, out[1])


class Transformer(eqx.Module):
    embed: nn.Embed
    blocks: fn.Stack
    norm: nn.LayerNorm

    def __init__(self, key, **options):
        self.embed, self.norm = nn.Embed(11, 8, key=key), nn.LayerNorm(8)
        self.blocks = fn.Stack(lambda key: Block(key, **options), 4, key=key)

    def __call__(self, tokens):
        return self.embed.attend(self.norm(self.blocks(self.embed(tokens))))

    def decode(self, tokens):
        def step(caches, token):
            x, caches = self.blocks.thread(self.embed(token[:, None]), caches)
            return caches, self.embed.attend(self.norm(x[:, 0]))

        caches = self.blocks.map(lambda block: block.attention.init_cache((*tokens.shape, 8)))
        return jnp.swapaxes(fn.scan(step, caches, tokens.T)[1], 0, 1)

    def loss(self, tokens):
        logits = self(tokens)
        return cross_entropy(logits[:, :-1], tokens[:, 1:]), logits, self


MODELS = {"vae": VAE, "cnn": CNN, "resnet": ResNet, "bilstm": BiLSTM, "transformer": Transformer}
RULES = {
    "vae": {"hidden": "fc1", "mean": "fc2_mean", "log_variance": "fc2_logvar"}
    | {"layers": "", "layers.0": "fc1", "layers.2": "fc2"},
    "cnn": {},
    "resnet": {"blocks": "ResNetBlock", "head": "Dense_0"}
    | dict.fromkeys(["stem", "first", "second", "layers"], "")
    | {"stem.layers.0": "conv_init", "first.layers.0": "Conv_0", "second.layers.0": "Conv_1"}
    | {"stem.layers.1": "bn_init", "first.layers.1": "BatchNorm_0", "layers.1": "BatchNorm_1"},
    "bilstm": {"embed": "Embed_0", "head": "Dense_0", "both": "", "cell": ""}
    | {"forward_rnn": "OptimizedLSTMCell_0", "backward_rnn": "OptimizedLSTMCell_1"},
    "transformer": {"embed": "Embed_0", "blocks": "ScanCheckpointBlock_0", "norm": "LayerNorm_0"}
    | {"norm1": "LayerNorm_0", "attention": "MultiHeadDotProductAttention_0"}
    | {"norm2": "LayerNorm_1", "up": "Dense_0", "down": "Dense_1"},
}


def loss(model, *batch):
    value, _, model = model.loss(*batch)
    return fn.Loss(value, model=model)


def ported(name, path):
    like = fn.Trainer(MODELS[name](jax.random.key(0)), OPTIMISER, loss)
    return fn.flax.port(like, path, RULES[name])


def batch(name, step):
    random = np.random.default_rng(step)
    floats = lambda *shape: random.standard_normal(shape, np.float32)
    ints = lambda n, *shape: random.integers(n, size=shape, dtype=np.int32)
    images = floats(8, 8, 8, 1), ints(5, 8)
    return {
        "vae": (np.float32(floats(8, 12) > 0), floats(8, 3)),
        "bilstm": (ints(11, 8, 6), 1 + ints(6, 8), ints(5, 8)),
        "transformer": (ints(11, 8, 6),),
    }.get(name, images)


def main(folder, *names):
    """Ports each model's checkpoint, and leaves what it computes beside it."""
    for name in names:
        trainer = ported(name, f"{folder}/{name}")
        first = batch(name, SAVED_AT)
        both = jax.jit(jax.grad(lambda model, *batch: model.loss(*batch)[:2], has_aux=True))
        gradients, output = both(trainer.model, *first)
        losses = trainer.fit(lambda step, name=name: batch(name, step), MORE_STEPS).history["loss"]
        decoded = trainer.model.decode(*first) if name == "transformer" else output
        fn.save(f"{folder}/{name}.results", (gradients, output, decoded, losses))


if __name__ == "__main__":
    sys.modules["flax"] = None  # so that importing it fails
    main(*sys.argv[1:])
