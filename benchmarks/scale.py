"""Build, compile and take two steps, at a large size and at a tenth of it, in fresh processes."""

import jax
import jax.numpy as jnp
import optax

import funcnets as fn

from .measure import Row, beside_a_tenth, peak_bytes, seconds

X = (8, 16)


def linear(key):
    return fn.nn.Linear(16, 16, key=key)


def residual(x, layer):
    return x + jnp.tanh(layer(x)) / 10_000


def layers(n, key):
    return fn.Stack(linear, n, key=key), lambda m: fn.fold(residual, jnp.ones(X), m)


def steps(n, key):
    return linear(key), lambda m: fn.repeat(
        lambda x: residual(x, m), jnp.ones(X), n, remat="nested"
    )


def bank(n, key):
    return fn.Bank(linear, map(str, range(n)), key=key), lambda m: m["7"](jnp.ones(X))


WORK = {"layers": (layers, 10_000), "steps": (steps, 1_000_000), "bank entries": (bank, 10_000)}


def run(name, n):
    def work():
        model, forward = WORK[name][0](n, jax.random.key(0))
        trainer = fn.Trainer(model, optax.lamb(1e-3), lambda m: (forward(m) ** 2).mean())
        assert jnp.isfinite(trainer.step()[0].step()[1]["loss"])

    return seconds(work), peak_bytes()


def rows(repeats):
    for name, (_, n) in WORK.items():
        times, memory = beside_a_tenth(run, name, n, repeats)
        yield Row(f"time, {n:,} {name}", times)
        yield Row(f"peak memory, {n:,} {name}", memory, "B")
