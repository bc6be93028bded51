"""A convolution whose gradient stays fast inside a loop on CPU.

XLA's CPU backend has a fast kernel for channels-last inputs and `(*window, in, out)` kernels. It
converts other layouts only outside loops, and JAX's own gradient uses other layouts. Here both
gradients are convolutions in the fast layout, with their transposes kept apart by barriers. A
program that is lowered for another platform gets JAX's own convolutions.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..tracing import Op, program_of
from ..tree import is_symbolic
from ._common import is_on_one_device

Ints = tuple[int, ...]


class Geometry(NamedTuple):
    strides: Ints
    padding: tuple[tuple[int, int], ...]
    input_dilation: Ints
    kernel_dilation: Ints
    groups: int
    precision: lax.PrecisionLike


def dilated(size: int, dilation: int) -> int:
    return max((size - 1) * dilation + 1, 0)


@functools.partial(jax.jit, static_argnums=2)
def convolve(
    x: Float[Array, "batch *space in"], kernel: Float[Array, "..."], geometry: Geometry
) -> Float[Array, "batch ... out"]:
    plain, sharding = functools.partial(_plain, geometry=geometry), jax.typeof(x).sharding
    if sharding.spec[0] is not None:  # JAX cannot infer the gradient's explicit sharding
        return jax.sharding.auto_axes(plain, out_sharding=jax.P(sharding.spec[0]))(x, kernel)  # pyright: ignore
    # Over a mesh, the gradient needs sums across devices, which JAX's own rules supply.
    if not is_on_one_device(x):
        return plain(x, kernel)
    x_type, kernel_type = jax.typeof(x), jax.typeof(kernel)

    def on_cpu(*operands: Array) -> list[Array]:
        return [lax.optimization_barrier(plain(*lax.optimization_barrier(operands)))]

    def jvp(primals: list[Array], tangents: list[Array | None]) -> tuple[list[Array], list]:
        (x, kernel), (dx, dkernel) = primals, tangents
        pairs = [(a, b) for a, b in ((dx, kernel), (x, dkernel)) if a is not None and b is not None]
        terms = [convolve(*pair, geometry) for pair in pairs]
        return [convolve(x, kernel, geometry)], [functools.reduce(jnp.add, terms)]

    def transpose(operands: list, cotangents: list) -> list[Array | None]:
        (x, kernel), (dy,) = operands, cotangents
        if dy is None:
            return [None, None]
        is_of_input, kinds = x is None, (x_type, kernel_type)

        def on_cpu(dy: Array, other: Array) -> Array:
            if not is_of_input:
                return _kernel_gradient(dy, other, kernel_type.shape, geometry)
            adjoint = _adjoint(x_type.shape, kernel_type.shape, dy.shape, geometry)
            return convolve(dy, _flip(other, geometry.groups), adjoint)

        def elsewhere(dy: Array, other: Array) -> Array:
            f = lambda own: plain(own, other) if is_of_input else plain(other, own)
            return jax.linear_transpose(f, kinds[not is_of_input])(dy)[0]

        other = kernel if is_of_input else x
        gradient = lax.platform_dependent(dy, other, cpu=on_cpu, default=elsewhere)
        return [gradient, None] if is_of_input else [None, gradient]

    def batch(axis, operands: list[Array], axes: tuple) -> tuple[list[Array], tuple]:
        x, kernel = operands
        if axes[1] is not None:
            return op.mapped(axis, axes)(x, kernel), (0,)
        y = convolve(lax.collapse(x, 0, 2), kernel, geometry)
        return [y.reshape(*x.shape[:2], *y.shape[1:])], (0,)

    out_types = program_of(lambda *operands: [plain(*operands)], x, kernel).out_types
    run, settings = lambda *operands: [plain(*operands)], ("convolve", geometry)
    op = Op(run, out_types, None, settings, jvp, batch, transpose, run_on={"cpu": on_cpu})
    return op(x, kernel)[0]


def _plain(x: Array, kernel: Array, geometry: Geometry) -> Array:
    if any(map(is_symbolic, jax.tree.leaves(geometry.padding))):  # which only `lax.pad` takes
        pairs = zip(geometry.padding, geometry.input_dilation, strict=True)
        widths = [(0, 0, 0), *((*ends, gap - 1) for ends, gap in pairs), (0, 0, 0)]
        x, n = lax.pad(x, jnp.zeros((), x.dtype), widths), x.ndim - 2
        geometry = geometry._replace(padding=((0, 0),) * n, input_dilation=(1,) * n)
    last = x.ndim - 1
    image = (0, last, *range(1, last))
    layout = lax.ConvDimensionNumbers(image, (last, last - 1, *range(last - 1)), image)
    return lax.conv_general_dilated(
        x, kernel, *geometry[:4], layout, geometry.groups, 1, geometry.precision
    )


def _extents(x: Ints, kernel: Ints, y: Ints, g: Geometry) -> list[tuple[int, int, int, int]]:
    """Per axis: the low padding, and the dilated sizes of the input, the kernel and the output."""
    lows = [low for low, _ in g.padding]
    sizes = (x[1:], g.input_dilation), (kernel, g.kernel_dilation), (y[1:], g.strides)
    return list(zip(lows, *(map(dilated, *pair) for pair in sizes), strict=True))


def _adjoint(x: Ints, kernel: Ints, y: Ints, g: Geometry) -> Geometry:
    """The convolution, by the flipped kernel, that takes the output's gradient to the input's."""
    padding = tuple((k - 1 - low, x + low - y) for low, x, k, y in _extents(x, kernel, y, g))
    return g._replace(strides=g.input_dilation, padding=padding, input_dilation=g.strides)


def _flip(kernel: Array, groups: int) -> Array:
    """Reverses the window, and swaps inputs with outputs in each group. It is its own inverse."""
    *window, ins, outs = kernel.shape
    kernel = lax.rev(kernel, tuple(range(len(window)))).reshape(
        *window, ins, groups, outs // groups
    )
    return lax.collapse(jnp.swapaxes(kernel, -1, -3), -2)


def _kernel_gradient(dy: Array, x: Array, kernel_shape: Ints, g: Geometry) -> Array:
    """The batch plays the features' part, and `dy` the kernel's."""
    if math.prod(g.input_dilation) > math.prod(g.strides):
        # An enlarged input is mostly zeros. The adjoint has the same gradient, and skips them.
        flipped = (*kernel_shape[:-2], kernel_shape[-1] // g.groups, x.shape[-1])
        adjoint = _adjoint(x.shape, kernel_shape, dy.shape, g)
        return _flip(_kernel_gradient(x, dy, flipped, adjoint), g.groups)
    extents = _extents(x.shape, kernel_shape, dy.shape, g)
    padding = tuple((low, y + k - 1 - x - low) for low, x, k, y in extents)
    by_feature = jnp.swapaxes(x.reshape(*x.shape[:-1], g.groups, kernel_shape[-2]), 0, -1)
    by_feature = lax.collapse(by_feature, -2)
    geometry = g._replace(strides=g.kernel_dilation, padding=padding, kernel_dilation=g.strides)
    return jnp.moveaxis(convolve(by_feature, jnp.moveaxis(dy, 0, -2), geometry), 0, -2)
