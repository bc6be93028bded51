"""What a loop's gradient stores."""

import jax
import jax.numpy as jnp

import funcnets as fn

from ..reference import normal, scratch_bytes


def block(x, layer):
    return x + jax.nn.gelu(x @ layer["w"] + layer["b"][None])


def layers(depth, width):
    return [
        {"w": normal(i, width, width) / width, "b": normal(-i % 99, width)} for i in range(depth)
    ]


def test_a_gradient_stores_the_products_and_the_carry_alone():
    stack, x = fn.Stack.of(layers(64, 16)), normal(0, 512, 16)
    stored = scratch_bytes(jax.grad(lambda stack: fn.fold(block, x, stack).sum()), stack)
    assert stored < 2.3 * 64 * x.nbytes


def test_an_effect_in_the_body_is_not_repeated_by_the_gradient():
    seen = []

    def body(x, w):
        jax.debug.callback(lambda x: seen.append(x.item()), x, ordered=True)
        return jnp.square(w * x)

    jax.grad(lambda x: fn.fold(body, x, jnp.array([2.0, 1.0, 1.0])))(1.0)
    jax.effects_barrier()
    assert seen == [1, 4, 16]
