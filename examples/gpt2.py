"""GPT-2 as one Stack, with cached generation in one compiled loop."""

import argparse

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from pretrained import fill, find, read
from tokenizers import Tokenizer

import funcnets as fn


class Block(eqx.Module):
    norm1: fn.nn.LayerNorm
    attention: fn.nn.MultiHeadAttention
    norm2: fn.nn.LayerNorm
    up: fn.nn.Linear
    down: fn.nn.Linear

    def __init__(self, config, key):
        width, keys = config["n_embd"], jax.random.split(key, 3)
        self.norm1 = fn.nn.LayerNorm(width, epsilon=config["layer_norm_epsilon"])
        self.attention = fn.nn.MultiHeadAttention(config["n_head"], width, key=keys[0])
        self.norm2 = fn.nn.LayerNorm(width, epsilon=config["layer_norm_epsilon"])
        self.up = fn.nn.Linear(width, config.get("n_inner") or 4 * width, key=keys[1])
        self.down = fn.nn.Linear(self.up.out_features, width, key=keys[2])

    def __call__(self, x, cache=None):
        if cache is None:
            return self.mlp(x + self.attention(self.norm1(x), is_causal=True))
        y, cache = self.attention(self.norm1(x), cache)
        return self.mlp(x + y), cache

    def mlp(self, x):
        return x + self.down(jax.nn.gelu(self.up(self.norm2(x))))


class GPT2(eqx.Module):
    tokens: fn.nn.Embed
    positions: fn.nn.Embed
    blocks: fn.Stack
    norm: fn.nn.LayerNorm

    def __init__(self, config, key):
        width, keys = config["n_embd"], jax.random.split(key, 3)
        self.tokens = fn.nn.Embed(config["vocab_size"], width, key=keys[0])
        self.positions = fn.nn.Embed(config["n_positions"], width, key=keys[1])
        self.blocks = fn.Stack(lambda key: Block(config, key), config["n_layer"], key=keys[2])
        self.norm = fn.nn.LayerNorm(width, epsilon=config["layer_norm_epsilon"])

    def __call__(self, tokens):
        """The logits of the next token, at each position of `(*batch, length)` tokens."""
        return self.logits(self.blocks(self.embed(tokens, 0)))

    def embed(self, tokens, start):
        positions = jnp.broadcast_to(start + jnp.arange(tokens.shape[-1]), tokens.shape)
        return self.tokens(tokens) + self.positions(positions)

    def logits(self, x):
        return self.tokens.attend(self.norm(x))


@eqx.filter_jit
def generate(model, prompt, n, temperature=0.0, key=None):
    """The `n` tokens that follow `(*batch, length)` tokens. At temperature 0, the likeliest."""
    *batch, length = prompt.shape
    limit, width = model.positions.embedding.shape
    if not 0 < length <= limit - n:
        raise ValueError(f"The prompt has {length} tokens, but needs from 1 to {limit - n}.")

    def step(carry, position, key=None):
        x, cache = carry
        logits = model.logits(x)
        token = (
            jax.random.categorical(key, logits / temperature) if temperature else logits.argmax(-1)
        )
        return model.blocks.thread(model.embed(token, position), cache), token[..., 0]

    cache = model.blocks.map(lambda block: block.attention.init_cache((*batch, length + n, width)))
    x, cache = model.blocks.thread(model.embed(prompt, 0), cache)
    _, tokens = fn.scan(step, (x[..., -1:, :], cache), length + jnp.arange(n), key=key)
    return eqx.error_if(jnp.moveaxis(tokens, 0, -1), jnp.isnan(x).any(), "A token is out of range.")


def load(source="distilbert/distilgpt2"):
    config, weights = read(source, "gpt2")
    weights = {name.removeprefix("transformer."): array for name, array in weights.items()}
    pair = lambda name: [weights[f"{name}.weight"], weights[f"{name}.bias"]]

    def block(i):
        qkv = zip(
            *(np.split(array, 3, axis=-1) for array in pair(f"h.{i}.attn.c_attn")), strict=True
        )
        rest = (pair(f"h.{i}.{name}") for name in ("attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj"))
        return jax.tree.leaves([pair(f"h.{i}.ln_1"), *qkv, *rest])

    # In the order of the model's fields.
    blocks = map(np.stack, zip(*map(block, range(config["n_layer"])), strict=True))
    arrays = [weights["wte.weight"], weights["wpe.weight"], *blocks, *pair("ln_f")]
    return fill(jax.eval_shape(lambda: GPT2(config, jax.random.key(0))), arrays)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The best way to learn a language is")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hub name or a folder")
    parser.add_argument("--tokens", type=int, default=30)
    parser.add_argument("--temperature", type=float, default=0.7)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    tokenizer = Tokenizer.from_file(str(find(args.model, "tokenizer.json"))).compile()
    prompt = jnp.array(tokenizer.encode(args.prompt).ids, int)
    tokens = generate(
        load(args.model), prompt, args.tokens, args.temperature, jax.random.key(args.seed)
    )
    print(args.prompt + tokenizer.decode(tokens.tolist()))


if __name__ == "__main__":
    main()
