"""Fine-tunes GPT-2 on a text by LoRA, with the pretrained weights frozen."""

import argparse
import pathlib

import gpt2
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pretrained

import funcnets as fn

TEXT = "The best way to run a loop is to write it in plain Python and compile it only once."


def loss(model, tokens):
    logits = model(tokens[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def tune(model, tokens, steps, length=64):
    """Trains on random stretches of the tokens. The corrections come back merged in."""
    adapted = fn.nn.add_lora(fn.freeze(model), 8, key=jax.random.key(0), only=["query", "value"])
    size = fn.summary(adapted)
    print(f"training {size.trainable:,} of {size.parameters:,} parameters")
    stretches = np.lib.stride_tricks.sliding_window_view(tokens, min(length, len(tokens)))
    batch = lambda step: np.random.default_rng(step).choice(stretches, min(4, len(stretches)))
    trainer = fn.Trainer(adapted, optax.adamw(1e-3), loss).fit(batch, steps)
    return fn.unfreeze(fn.nn.merge_lora(trainer.model))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=pathlib.Path, help="a UTF-8 file to learn from")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hub name or a folder")
    parser.add_argument("--steps", type=int, default=25)
    parser.add_argument("--save", type=pathlib.Path, help="where to write the tuned model")
    args = parser.parse_args()
    tokenizer = pretrained.tokenizer_in(folder := pretrained.find(args.model))
    tokens = np.array(tokenizer.encode(args.text.read_text("utf-8-sig") if args.text else TEXT).ids)
    if len(tokens) < 6:
        parser.error(f"the text has {len(tokens)} tokens, but needs at least 6")
    model = tune(gpt2.load(folder), tokens, args.steps)
    if args.save:
        fn.save(args.save, model)
    continued = gpt2.generate(model, jnp.array(tokens[:5]), 15)
    print(tokenizer.decode([*tokens[:5].tolist(), *continued.tolist()]))


if __name__ == "__main__":
    main()
