"""Static data per step: each layer of a stack comes with its own einops pattern and image size."""

import einops
import jax
import jax.numpy as jnp

import funcnets as fn

PATTERNS = ["h w c -> w h c", "h w c -> h w c"] * 12
SIZES = [8] * 8 + [16] * 8 + [32] * 8


def step(image, inputs):
    layer, pattern, size = inputs  # a module, a real string and a real int
    image = jax.image.resize(einops.rearrange(image, pattern), (size, size, 3), "linear")
    return image + 0.1 * jnp.tanh(layer(image))


def run(layers, image):
    return fn.fold(step, image, (layers, fn.Static(PATTERNS), fn.Static(SIZES)))


def main():
    layers = fn.Stack(lambda key: fn.nn.Linear(3, 3, key=key), 24, key=jax.random.key(0))
    print("(8, 8, 3) ->", jax.jit(run)(layers, jnp.ones((8, 8, 3))).shape)


if __name__ == "__main__":
    main()
