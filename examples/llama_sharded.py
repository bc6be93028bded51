"""The Llama example's training step, with FSDP and tensor parallelism together.

As a program, it plans a step of a 7-billion-parameter model by its shapes alone, with no weights
and no GPU: it traces the step, lowers it for CUDA, and counts the bytes of each device's share.
"""

import argparse
import math
import time

import jax
import llama
import numpy as np
import optax

import funcnets as fn

# Heads and hidden features are split over "tp". `fn.shard` splits the rest over "fsdp".
RULES = {
    **{f"{name}.kernel": jax.P(None, "tp") for name in ("query", "key", "value", "gate", "up")},
    **{f"{name}.kernel": jax.P("tp") for name in ("out", "down")},
    "embedding": jax.P("tp"),
    "head.kernel": jax.P(None, "tp"),
}
LLAMA_7B = {
    "vocab_size": 32_000,
    "hidden_size": 4096,
    "intermediate_size": 11_008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "rms_norm_eps": 1e-5,
}
OPTIMISER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-4))


def loss(model, tokens):
    logits = jax.lax.with_sharding_constraint(model(tokens[:, :-1]), jax.P("fsdp", None, "tp"))
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def trainer_for(model, optimiser=OPTIMISER):
    return fn.Trainer(model, optimiser, loss, data_axis="fsdp", donate=True)


def build(config, mesh):
    """Each device makes only its own share."""
    make = lambda key: fn.shard(llama.Llama(config, key), mesh, rules=RULES)
    return jax.jit(make)(jax.random.key(0))


def bytes_per_device(tree):
    size = lambda x: math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize
    return sum(map(size, jax.tree.leaves(tree)))


def plan(config, mesh, length, optimiser=OPTIMISER):
    """A trainer that holds only shapes, and its step, lowered for CUDA."""
    shapes = jax.eval_shape(lambda: llama.Llama(config, jax.random.key(0)))
    trainer = trainer_for(fn.shard(shapes, mesh, rules=RULES), optimiser)
    by_example = jax.NamedSharding(jax.tree.leaves(trainer)[0].sharding.mesh, jax.P("fsdp"))
    tokens = jax.ShapeDtypeStruct((mesh.shape["fsdp"], length + 1), np.int32, sharding=by_example)
    step = jax.jit(lambda trainer, tokens: trainer.step(tokens), donate_argnums=0)
    return trainer, step.trace(trainer, tokens).lower(lowering_platforms=("cuda",))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fsdp", type=int, default=4)
    parser.add_argument("--tp", type=int, default=2)
    parser.add_argument("--length", type=int, default=4096)
    args = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", args.fsdp * args.tp)
    mesh = jax.make_mesh((args.fsdp, args.tp), ("fsdp", "tp"), devices=jax.devices("cpu"))
    began = time.perf_counter()
    trainer, _ = plan(LLAMA_7B, mesh, args.length)
    print(f"traced and lowered in {time.perf_counter() - began:.1f} s")
    print(f"{sum(x.size for x in jax.tree.leaves(trainer.model)):,} parameters")
    for name, tree in ("parameters", trainer.model), ("optimiser state", trainer.opt_state):
        print(f"{name}: {bytes_per_device(tree) / 1e9:.2f} GB on each of {mesh.size} devices")


if __name__ == "__main__":
    main()
