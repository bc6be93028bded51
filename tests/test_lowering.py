"""Training steps lower for CUDA and TPU, with nothing in them that is meant for a CPU."""

import importlib
import pathlib
import re

import jax
import jax.numpy as jnp
import optax
import pytest

import funcnets as fn
from funcnets.train.batches import as_arguments

from .reference import KEY

EXAMPLES = sorted(pathlib.Path(__file__).parent.parent.glob("examples/*.py"))
TRAINING = [
    x.stem for x in EXAMPLES if "fn.Trainer(" in x.read_text() and x.stem != "llama_sharded"
]
MAY_RAISE = {"equilibrium"}  # its loop has `throw=True`
each_platform = pytest.mark.parametrize("platform", ["cuda", "tpu"])


def lowered(f, *args, platform):
    return jax.jit(f).trace(*args).lower(lowering_platforms=(platform,)).as_text()


def check(text):
    assert not re.search(r"optimization_barrier|lapack|cpu_|callback|stablehlo\.(send|recv)", text)


class Reached(Exception):
    """Holds a trainer and its first batch."""


@pytest.mark.slow
@pytest.mark.parametrize("name", TRAINING)
def test_every_example(name, monkeypatch, tmp_path):
    def step(trainer, *batch):
        raise Reached(trainer, batch)

    def fit(trainer, batches, *_, **__):
        step(trainer, *as_arguments(batches(0) if callable(batches) else next(iter(batches))))

    with monkeypatch.context() as patch, pytest.raises(Reached) as reached:
        patch.setattr(fn.Trainer, "step", step)
        patch.setattr(fn.Trainer, "fit", fit)
        patch.setattr("sys.argv", [name, *[__file__, f"--out={tmp_path}"] * (name == "llama_lora")])
        importlib.import_module(name).main()
    trainer, batch = reached.value.args
    # JAX lowers a callback only for a platform that is there, so a stand-in counts them.
    callbacks = []
    monkeypatch.setattr(jax, "pure_callback", lambda f, x, *_, **__: callbacks.append(f) or x)
    jax.clear_caches()
    for platform in "cuda", "tpu":
        check(lowered(lambda t: t.step(*batch), trainer, platform=platform))
    jax.clear_caches()
    assert bool(callbacks) == (name in MAY_RAISE)


@each_platform
def test_convolutions_and_building(platform):
    def build_and_step(key, x):
        stack = fn.Stack(lambda key: fn.nn.Conv(2, 2, (3, 3), key=key), 3, key=key)
        return fn.Trainer(stack, optax.adam(0.1), lambda m, x: m(x).std()).step(x)[0].model

    args = KEY, jnp.ones((2, 5, 5, 2))
    check(text := lowered(build_and_step, *args, platform=platform))
    assert "stablehlo.reverse" in text and "threefry" in text
    assert "optimization_barrier" in lowered(build_and_step, *args, platform="cpu")


@each_platform
def test_a_tile_of_attention_has_all_heads_except_on_a_cpu(platform):
    layer, x = fn.nn.MultiHeadAttention(3, 12, key=KEY), jnp.ones((2, 1024, 12))
    gradient = jax.grad(lambda x: layer(x, is_causal=True).sum())
    tiles = lambda name: set(
        re.findall(r"<(\dx\d)x1x512x512xf32", lowered(gradient, x, platform=name))
    )
    assert tiles(platform) == {"2x3"} and tiles("cpu") == {"1x1"}


@each_platform
def test_a_fixed_point_allows_for_the_rounding_of_its_platform(platform):
    solve = lambda w: fn.fixed_point(lambda z: jnp.tanh(z @ w + 1), jnp.ones(2), throw=False).value
    loops = lambda name: lowered(solve, jnp.eye(2) / 2, platform=name).count("stablehlo.while")
    with jax.default_matmul_precision("default"):
        assert (loops("cpu"), loops(platform)) == (1, 2)
