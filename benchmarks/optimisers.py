"""Seconds to start a Trainer and compile its step, for the residual stack of width 16."""

import jax
import optax

import funcnets as fn

from .measure import Row, in_fresh_process, interleave, seconds
from .residual import batch, ours
from .training import of_rank_above


def halved(updates, _):
    return optax.tree.scale(0.5, updates)


OPTIMISERS = {
    "AdamW with a mask": lambda: optax.adamw(1e-3, mask=of_rank_above(1)),
    "LAMB, clipped": lambda: optax.chain(optax.clip_by_global_norm(1.0), optax.lamb(1e-3)),
    "Adafactor": lambda: optax.adafactor(1e-3, min_dim_size_to_factor=16),
    "Muon": lambda: optax.contrib.muon(1e-3),
    "AdamW and a function of the user's": lambda: optax.chain(
        optax.adamw(1e-3), optax.stateless(halved)
    ),
}


def first_step_seconds(name, depth):
    model, data = jax.block_until_ready(ours.build(jax.random.key(0), depth, 16)), batch(8, 16)
    return seconds(lambda: fn.Trainer(model, OPTIMISERS[name](), ours.loss).step(*data))


def rows(repeats):
    depths = {"funcnets": 1024, "funcnets at 16 layers": 16}
    for name in OPTIMISERS:
        cold = lambda depth, name=name: lambda: in_fresh_process(first_step_seconds, name, depth)
        timings = interleave({label: cold(depth) for label, depth in depths.items()}, repeats)
        yield Row(f"first step, 1,024 layers, {name}", timings)
