"""The Llama example on a 4 x 2 mesh. As a program, it is one of two processes that share it."""

import functools
import sys

import jax
import llama
import llama_sharded
import numpy as np
import optax
import pytest

import funcnets as fn

CONFIG = llama_sharded.LLAMA_7B | {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
OPTIMISER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.01, eps=1e-3))


def grid():
    return jax.make_mesh((4, 2), ("fsdp", "tp"))


def batch(step):
    return np.random.default_rng(step).integers(64, size=(12, 9), dtype=np.int32)


def start():
    return llama_sharded.trainer_for(llama_sharded.build(CONFIG, grid()), OPTIMISER)


@functools.cache
def on_one_device():
    def loss(model, tokens):
        logits = model(tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    first = fn.Trainer(llama.Llama(CONFIG, jax.random.key(0)), OPTIMISER, loss)
    return first, first.fit(batch, 3, progress=False)


def main(address, path, rank):
    jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
    trainer = start().fit(batch, 2, progress=False)
    # The third batch is loaded in shares.
    own = np.split(batch(2), 2)[int(rank)]
    share = jax.make_array_from_process_local_data(jax.NamedSharding(grid(), jax.P("fsdp")), own)
    fn.save(path, trainer.step(share)[0])

    model = fn.shard({"w": np.ones(8, np.float32)}, grid())
    padded = fn.Trainer(model, optax.sgd(1.0), lambda m, x: jax.numpy.nansum(x) * m["w"][0])
    assert padded.step(np.array([1, np.nan] * 4))[1]["loss"] == 4
    with pytest.raises(ValueError, match="different batches"):
        padded.step(np.full(16, float(rank)))


if __name__ == "__main__":
    main(*sys.argv[1:])
