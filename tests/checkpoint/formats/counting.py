"""The trainer that the files `*-counts.safetensors` hold, after the steps on `BATCHES`."""

import equinox as eqx
import jax.numpy as jnp
import optax

import funcnets as fn

BATCHES = [("a", "x"), ("b", "x"), ("a", "y"), ("a", "y"), ("b", "y")]


def trainer(**options):
    zero = jnp.zeros(())
    entry = {"w": zero, "inner": fn.Bank.of({"x": zero, "y": zero})}
    norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(1, "batch", mode="batch")
    model = {
        "inner": fn.Bank.of({"a": entry, "b": entry}),
        "blocks": fn.freeze(fn.Stack.of([zero] * 2), lambda stack: stack[0]),
        "norm": (eqx.nn.inference_mode(norm), state),
    }

    def loss(model, outer, inner):
        entry = model["inner"][outer]
        return entry["w"] + entry["inner"][inner] + sum(model["blocks"])

    return fn.Trainer(model, optax.adam(optax.constant_schedule(0.125)), loss, **options)
