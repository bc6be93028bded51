"""A Llama model as one Stack, which answers a batch of unequal prompts in one compiled loop."""

import argparse

import decoding
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pretrained
from jinja2.sandbox import ImmutableSandboxedEnvironment

import funcnets as fn

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RULES = {
    "tokens": "model.embed_tokens",
    "blocks": "model.layers",
    "norm": "model.norm",
    "head": "lm_head",
    "norm1": "input_layernorm",
    "norm2": "post_attention_layernorm",
    "attention": "self_attn",
    **{name: f"{name[0]}_proj" for name in ("query", "key", "value", "out")},
    **{name: f"{name}_proj" for name in ("gate", "up", "down")},
    "kernel": ("weight", np.transpose),
    "embedding": "weight",
    "scale": "weight",
}


class MLP(eqx.Module):
    gate: fn.nn.Linear
    up: fn.nn.Linear
    down: fn.nn.Linear

    def __init__(self, config, key):
        sizes, keys = (config["hidden_size"], config["intermediate_size"]), jax.random.split(key, 3)
        self.gate, self.up = (fn.nn.Linear(*sizes, use_bias=False, key=key) for key in keys[:2])
        self.down = fn.nn.Linear(*sizes[::-1], use_bias=False, key=keys[2])

    def __call__(self, x):
        return self.down(jax.nn.silu(self.gate(x)) * self.up(x))


def frequencies(config, size):
    """The rotary angles per position. Llama 3 slows the long waves down."""
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {"rope_type": "default"}
    base = rope.get("rope_theta", config.get("rope_theta", 10_000))
    plain = base ** -(np.arange(0, size, 2) / size)
    if rope.get("rope_type") == "default":
        return plain
    if rope.get("rope_type") != "llama3":
        raise ValueError(f"This example does not know the rotary positions {rope}.")
    turns = rope["original_max_position_embeddings"] * plain / (2 * np.pi)
    ends = rope["low_freq_factor"], rope["high_freq_factor"]
    return plain * np.interp(turns, ends, (1 / rope["factor"], 1))


class Block(eqx.Module):
    norm1: fn.nn.RMSNorm
    attention: fn.nn.MultiHeadAttention
    norm2: fn.nn.RMSNorm
    mlp: eqx.Module

    def __init__(self, config, key, make_mlp=MLP):
        width, heads = config["hidden_size"], config["num_attention_heads"]
        size, keys = config.get("head_dim") or width // heads, jax.random.split(key)
        self.norm1 = fn.nn.RMSNorm(width, epsilon=config["rms_norm_eps"])
        self.attention = fn.nn.MultiHeadAttention(
            heads,
            width,
            heads * size,
            num_kv_heads=config.get("num_key_value_heads"),
            rotary_frequencies=frequencies(config, size),
            use_bias=False,
            key=keys[0],
        )
        self.norm2 = fn.nn.RMSNorm(width, epsilon=config["rms_norm_eps"])
        self.mlp = make_mlp(config, keys[1])

    def __call__(self, x, cache=None, **options):
        out = self.attention(self.norm1(x), cache, is_causal=True, **options)
        y, cache = (out, None) if cache is None else out
        x = x + y
        x = x + self.mlp(self.norm2(x))
        return x if cache is None else (x, cache)


class Llama(eqx.Module):
    tokens: fn.nn.Embed
    blocks: fn.Stack
    norm: fn.nn.RMSNorm
    head: fn.nn.Linear | None  # None if it is tied to the tokens

    def __init__(self, config, key, make_mlp=MLP):
        width, words, keys = config["hidden_size"], config["vocab_size"], jax.random.split(key, 3)
        self.tokens = fn.nn.Embed(words, width, key=keys[0])
        make = lambda key: Block(config, key, make_mlp)
        self.blocks = fn.Stack(make, config["num_hidden_layers"], key=keys[1])
        self.norm = fn.nn.RMSNorm(width, epsilon=config["rms_norm_eps"])
        is_tied = config.get("tie_word_embeddings")
        self.head = None if is_tied else fn.nn.Linear(width, words, use_bias=False, key=keys[2])

    def __call__(self, tokens, segment_ids=None):
        """The logits of the next token, at each position of `(*batch, length)` tokens."""
        return self.logits(self.blocks(self.tokens(tokens), segment_ids=segment_ids))

    def logits(self, x):
        return (self.tokens.attend if self.head is None else self.head)(self.norm(x))


@eqx.filter_jit
def generate(model, prompts, lengths, ends, limit, temperature=0.0, key=None):
    """What follows the first `lengths` tokens of each row, up to one of the tokens `ends`."""

    def feed(token, caches):
        x, caches = model.blocks.thread(model.tokens(token[:, None]), caches)
        return model.logits(x[:, 0]), caches

    batch, longest, width = (x := model.tokens(prompts)).shape
    caches = model.blocks.map(lambda b: b.attention.init_cache((batch, longest + limit, width)))
    x, caches = model.blocks.thread(x, caches, lengths=lengths)
    logits = model.logits(x[jnp.arange(batch), lengths - 1])
    return decoding.until_end(feed, logits, caches, ends, limit, temperature, key)


def load(folder):
    config = pretrained.configuration(folder, "llama")
    if config["hidden_act"] != "silu":
        raise ValueError(f"This example does not know the activation {config['hidden_act']!r}.")
    like = jax.eval_shape(lambda: Llama(config, jax.random.key(0)))
    return fn.port(like, folder, {k: v for k, v in RULES.items() if k != "head" or like.head})


def prompts_for(folder, questions):
    """Each question as a chat that waits for its answer: padded rows, and their lengths."""
    options, file = pretrained.settings(folder, "tokenizer_config"), folder / "chat_template.jinja"
    template = file.read_text("utf-8") if file.exists() else options["chat_template"]
    render = (
        ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
        .from_string(template)
        .render
    )
    chats = ([{"role": "user", "content": question}] for question in questions)
    texts = (render(options, messages=chat, add_generation_prompt=True) for chat in chats)
    tokenizer = pretrained.tokenizer_in(folder)
    rows = [tokenizer.encode(text, add_special_tokens=False).ids for text in texts]
    lengths = np.array([len(row) for row in rows])
    return np.array([row + [0] * (lengths.max() - len(row)) for row in rows]), lengths


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    default = ["What is the capital of France?", "Write one sentence about loops."]
    parser.add_argument("questions", nargs="*", default=default)
    parser.add_argument("--model", default=MODEL, help="a Hub name or a folder")
    parser.add_argument("--tokens", type=int, default=100, help="the most for an answer")
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.tokens < 1 or args.temperature < 0:
        parser.error("--tokens must be 1 or more, and --temperature 0 or more")
    folder = pretrained.find(args.model)
    model, prompts = load(folder), prompts_for(folder, args.questions)
    ends = np.ravel(pretrained.settings(folder, "config")["eos_token_id"])
    key = jax.random.key(args.seed)
    tokens = generate(model, *prompts, ends, args.tokens, args.temperature, key)
    answers = decoding.texts(pretrained.tokenizer_in(folder), tokens)
    for question, answer in zip(args.questions, answers, strict=True):
        print(f"> {question}\n{answer}\n")


if __name__ == "__main__":
    main()
