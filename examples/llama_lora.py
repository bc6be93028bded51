"""A whole run: LoRA on the Llama example, on a text. Run it again to resume where it stopped."""

import argparse
import pathlib

import jax
import llama
import numpy as np
import optax
import pretrained
from tensorboardX import SummaryWriter

import funcnets as fn


def packed(text, tokenizer, end, length):
    """Rows of tokens, and for each token its paragraph's number, which is -1 for padding."""
    paragraphs = [[*tokenizer.encode(x).ids, end] for x in text.split("\n\n") if x.strip()]
    tokens = np.array([token for paragraph in paragraphs for token in paragraph], np.int32)
    numbers = np.repeat(np.arange(len(paragraphs), dtype=np.int32), list(map(len, paragraphs)))
    rows = lambda x, fill: np.pad(x, (0, -len(x) % length), constant_values=fill).reshape(
        -1, length
    )
    return rows(tokens, end), rows(numbers, -1)


def loss(model, tokens, paragraphs):
    logits = model(tokens[:, :-1], segment_ids=paragraphs[:, :-1])
    errors = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])
    counts = (paragraphs[:, 1:] == paragraphs[:, :-1]) & (paragraphs[:, 1:] >= 0)
    return fn.Loss((errors * counts).sum() / counts.sum().clip(1), weight=counts.sum())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "text", type=pathlib.Path, help="UTF-8, with blank lines between paragraphs"
    )
    parser.add_argument("--model", default=llama.MODEL, help="a Hub name or a folder")
    parser.add_argument("--out", type=pathlib.Path, default="run", help="for checkpoints and logs")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--length", type=int, default=256, help="tokens in a row")
    parser.add_argument("--every", type=int, default=20, help="steps between validations")
    args = parser.parse_args()
    folder = pretrained.find(args.model)
    end = np.ravel(pretrained.settings(folder, "config")["eos_token_id"])[0]
    data = packed(
        args.text.read_text("utf-8-sig"), pretrained.tokenizer_in(folder), end, args.length
    )
    if (rows := len(data[0])) < 2:
        parser.error(f"the text needs more than {args.length} tokens; or lower --length")
    held_out = min(max(rows // 10, 1), 16)
    validation = [[x[i : i + 1] for x in data] for i in range(held_out)]

    def batch(step):
        chosen = np.random.default_rng(step).integers(held_out, rows, size=4)
        return [x[chosen] for x in data]

    options = {"scale": 2.0, "only": ["query", "value"], "key": jax.random.key(0)}
    model = fn.nn.add_lora(fn.freeze(llama.load(folder)), 8, **options)
    rate = optax.warmup_cosine_decay_schedule(1e-4, 1e-3, args.steps // 10, args.steps)
    trainer = fn.Trainer(
        model,
        optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate)),
        loss,
        microbatches=2,
        monitor=lambda step, gradients, _: {"rate": rate(step), "norm": optax.tree.norm(gradients)},
    )
    with SummaryWriter(str(args.out / "logs")) as writer:

        def log(trainer, metrics):
            for name, value in metrics.items():
                writer.add_scalar(name, float(value), trainer.steps)

        trainer = trainer.fit(
            batch,
            args.steps,
            callback=log,
            checkpoint=args.out / "run.safetensors",
            checkpoint_every=args.every,
            validation=validation,
            validation_every=args.every,
            keep_best=True,
        )
    fn.save(args.out / "adapters.safetensors", trainer.model, frozen=False)
    print(f"validation loss {trainer.evaluate(validation)['loss']:.3f}; see {args.out}")


if __name__ == "__main__":
    main()
