"""Flat lists of arrays in plain JAX: no library's overhead."""

from functools import partial

import jax
import jax.numpy as jnp
import optax

from ..training import clipped_adamw

optimiser = clipped_adamw(layer_axes=1)


@partial(jax.jit, static_argnums=(1, 2))
def build(key, depth, width):
    def layer(key):
        up_key, down_key = jax.random.split(key)
        init = jax.nn.initializers.lecun_normal()
        up, down = init(up_key, (width, 2 * width)), init(down_key, (2 * width, width))
        return [jnp.ones(width), jnp.zeros(width), up, jnp.zeros(2 * width), down, jnp.zeros(width)]

    return jax.vmap(layer)(jax.random.split(key, depth))


def load(weights):
    return weights, optimiser.init(weights)


@partial(jax.jit, static_argnums=(1, 2))
def start(key, depth, width):
    return load(build(key, depth, width))


def block(x, weights):
    scale, shift, up, up_bias, down, down_bias = weights
    h = jax.nn.standardize(x, epsilon=1e-6) * scale + shift
    return x + jax.nn.gelu(h @ up + up_bias) @ down + down_bias, None


def forward(weights, x, block=block):
    return jax.lax.scan(block, x, weights)[0]


def step_for(forward):
    @partial(jax.jit, donate_argnums=0)
    def step(state, x, y):
        weights, opt_state = state
        loss, grads = jax.value_and_grad(lambda w: ((forward(w, x) - y) ** 2).mean())(weights)
        updates, opt_state = optimiser.update(grads, opt_state, weights)
        return (optax.apply_updates(weights, updates), opt_state), loss

    return step


step = step_for(forward)
policy = jax.checkpoint_policies.dots_saveable
step_with_remat = step_for(
    partial(forward, block=jax.checkpoint(block, prevent_cse=False, policy=policy))
)
