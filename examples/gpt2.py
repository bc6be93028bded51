"""GPT-2 as one Stack, with cached generation in one compiled loop."""

import argparse

import equinox as eqx
import jax
import jax.numpy as jnp
import pretrained
import safetensors.numpy

import funcnets as fn

RULES = {
    "tokens": "wte",
    "positions": "wpe",
    "blocks": "h",
    "norm": "ln_f",
    "norm1": "ln_1",
    "norm2": "ln_2",
    "attention": "attn",
    ("query", "key", "value"): "c_attn",
    "out": "c_proj",
    "up": "mlp.c_fc",
    "down": "mlp.c_proj",
    **dict.fromkeys(["kernel", "embedding", "scale"], "weight"),
}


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


def load(folder):
    config = pretrained.configuration(folder, "gpt2")
    # Some files have a prefix, and some hold each layer's causal mask.
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    tensors = {n.removeprefix("transformer."): x for n, x in tensors.items() if x.ndim in (1, 2)}
    return fn.port(jax.eval_shape(lambda: GPT2(config, jax.random.key(0))), tensors, RULES)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The best way to learn a language is")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hub name or a folder")
    parser.add_argument("--tokens", type=int, default=30)
    parser.add_argument("--temperature", type=float, default=0.7)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    tokenizer = pretrained.tokenizer_in(folder := pretrained.find(args.model))
    prompt = jnp.array(tokenizer.encode(args.prompt).ids, int)
    tokens = generate(
        load(folder), prompt, args.tokens, args.temperature, jax.random.key(args.seed)
    )
    print(args.prompt + tokenizer.decode(tokens.tolist()))


if __name__ == "__main__":
    main()
