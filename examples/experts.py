"""A small language model on bytes, whose MLPs are mixtures of experts: a Bank in each layer."""

import argparse
import pathlib

import equinox as eqx
import jax
import jax.numpy as jnp
import llama
import numpy as np
import optax

import funcnets as fn

CONFIG = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "rms_norm_eps": 1e-5,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}


class Mixture(eqx.Module):
    router: fn.nn.Linear
    experts: fn.Bank
    choices: int = eqx.field(static=True)

    def __init__(self, config, key):
        n, keys = config["num_local_experts"], jax.random.split(key)
        self.router = fn.nn.Linear(config["hidden_size"], n, use_bias=False, key=keys[0])
        self.experts = fn.Bank(
            lambda key: llama.MLP(config, key), [*map(str, range(n))], key=keys[1]
        )
        self.choices = config["num_experts_per_tok"]

    def __call__(self, x):
        """The output, and a penalty that is 1 when all experts get as many tokens."""
        tokens = x.reshape(-1, x.shape[-1])
        logits = self.router(tokens)
        scores, chosen = jax.lax.top_k(logits, self.choices)
        y = jnp.einsum("nk,nkd->nd", jax.nn.softmax(scores), self.experts(chosen, tokens))
        shares = (
            jnp.bincount(chosen.ravel(), length=len(self.experts)).astype(y.dtype) / chosen.size
        )
        return y.reshape(x.shape), len(self.experts) * shares @ jax.nn.softmax(logits).mean(0)


def predict(model, tokens):
    """The logits, and each layer's penalty."""

    def layer(x, block):
        x = x + block.attention(block.norm1(x), is_causal=True)
        y, imbalance = block.mlp(block.norm2(x))
        return x + y, imbalance

    x, imbalances = fn.scan(layer, model.tokens(tokens), model.blocks)
    return model.logits(x), imbalances


def loss(model, tokens):
    logits, imbalances = predict(model, tokens[:, :-1])
    error = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()
    metrics = {"bits_per_byte": error / np.log(2), "imbalance": imbalances.mean()}
    return fn.Loss(error + 0.01 * imbalances.mean(), metrics=metrics)


def train(text, steps, length=65):
    """Trains on nine tenths of the bytes, and returns the metrics on the rest."""
    tokens = np.frombuffer(text, np.uint8).astype(np.int32)
    if len(tokens) < 10 * length:
        raise ValueError(f"The text has {len(tokens)} bytes, but needs at least {10 * length}.")
    unseen = len(tokens) // 10 // length * length
    stretches = np.lib.stride_tricks.sliding_window_view(tokens[:-unseen], length)
    batch = lambda step: stretches[np.random.default_rng(step).integers(len(stretches), size=16)]
    optimiser = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-3))
    trainer = fn.Trainer(llama.Llama(CONFIG, jax.random.key(0), Mixture), optimiser, loss)
    rows = tokens[-unseen:].reshape(-1, length)
    return trainer.fit(batch, steps).evaluate(np.split(rows, range(16, len(rows), 16)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=pathlib.Path, help="default: these examples' code")
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args()
    files = [args.text] if args.text else sorted(pathlib.Path(__file__).parent.glob("*.py"))
    metrics = train(b"".join(file.read_bytes() for file in files), args.steps)
    print(", ".join(f"{name} {x:.3f}" for name, x in metrics.items()))
    return metrics


if __name__ == "__main__":
    main()
