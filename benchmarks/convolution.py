"""The gradient of 8 residual convolutions of 32 channels: scanned in each library, and unrolled."""

import equinox as eqx
import flax.linen as linen
import jax
import jax.numpy as jnp

import funcnets as fn

from .measure import Row, normal, side_by_side

DEPTH, CHANNELS = 8, 32
# name: (class, window, options)
KINDS = {
    "plain": ("Conv", (3, 3), {}),
    "strided": ("Conv", (3, 3), {"strides": 2, "padding": 1}),
    "dilated": ("Conv", (3, 3), {"kernel_dilation": 2}),
    "grouped": ("Conv", (3, 3), {"feature_group_count": 4}),
    "1-D": ("Conv", (3,), {}),
    "transposed": ("ConvTranspose", (3, 3), {"strides": (2, 2), "padding": ((1, 2), (1, 2))}),
}


def residual(conv, x):
    """Strided layers change the size, so their output is brought back to the input's."""
    y = conv(x)
    if y.shape[1] < x.shape[1]:
        y = y.repeat(2, 1).repeat(2, 2)
    elif y.shape[1] > x.shape[1]:
        y = y.reshape(len(x), x.shape[1], 2, x.shape[2], 2, -1).mean((2, 4))
    return x + jnp.tanh(y) / DEPTH


def in_equinox(name, window, options):
    """Equinox's layer from one of our kernels. It takes one example, with channels first."""
    rank, key = len(window), jax.random.key(0)
    dilation, stride = options.get("kernel_dilation", 1), options.get("strides", 1)
    sizes = {"use_bias": False, "key": key}
    if name == "Conv":
        groups = options.get("feature_group_count", 1)
        layer = eqx.nn.Conv(
            rank, CHANNELS, CHANNELS, window, stride, dilation, dilation, groups, **sizes
        )
    else:
        layer = eqx.nn.ConvTranspose(rank, CHANNELS, CHANNELS, window, stride, 1, 1, **sizes)

    def apply(kernel, x):
        conv = eqx.tree_at(lambda c: c.weight, layer, jnp.moveaxis(kernel, (-1, -2), (0, 1)))
        return jnp.moveaxis(jax.vmap(conv)(jnp.moveaxis(x, -1, 1)), 1, -1)

    return apply


def contenders(name, window, options):
    make = lambda key: getattr(fn.nn, name)(
        CHANNELS, CHANNELS, window, use_bias=False, key=key, **options
    )
    stack = fn.Stack(make, DEPTH, key=jax.random.key(0))
    flax_layer = getattr(linen, name)(CHANNELS, window, use_bias=False, **options)
    in_flax = lambda kernel, x: flax_layer.apply({"params": {"kernel": kernel}}, x)

    def ours(kernels, x):
        layers = jax.tree.unflatten(jax.tree.structure(stack), [kernels])
        return fn.fold(lambda x, conv: residual(conv, x), x, layers)

    def scanned(apply):
        step = lambda x, kernel: (residual(lambda x: apply(kernel, x), x), None)
        return lambda kernels, x: jax.lax.scan(step, x, kernels)[0]

    def unrolled(kernels, x):
        for kernel in kernels:
            x = residual(lambda x, kernel=kernel: in_flax(kernel, x), x)
        return x

    loops = {
        "funcnets": ours,
        "Linen": scanned(in_flax),
        "Equinox": scanned(in_equinox(name, window, options)),
        "limit": unrolled,
    }
    gradients = {k: jax.grad(lambda *a, f=f: (f(*a) ** 2).sum(), (0, 1)) for k, f in loops.items()}
    return gradients, jax.tree.leaves(stack)[0]


def rows(repeats):
    for kind, (name, window, options) in KINDS.items():
        gradients, kernels = contenders(name, window, options)
        x = normal(0, 8, *((16, 16) if len(window) == 2 else (256,)), CHANNELS)
        timings = side_by_side(gradients, (kernels, x), repeats)
        yield Row(f"convolution stack gradient, {kind}", timings)
