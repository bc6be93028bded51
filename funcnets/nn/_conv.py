from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.nn import initializers
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from ._common import (
    LECUN_NORMAL,
    DType,
    Initializer,
    Sizes,
    add_bias,
    as_tuple,
    check_features,
    kernel_and_bias,
    optional_dtype,
    promote,
)
from ._convolve import Geometry, convolve, dilated

Padding = str | int | Sequence[int | tuple[int, int]]
Pairs = tuple[tuple[int, int], ...]


class _Convolution(eqx.Module):
    kernel: Float[Array, "*window in_per_group out"]
    bias: Float[Array, " out"] | None
    strides: tuple[int, ...] = eqx.field(static=True)
    padding: str | Pairs = eqx.field(static=True)
    kernel_dilation: tuple[int, ...] = eqx.field(static=True)
    dtype: DType = eqx.field(static=True)
    precision: jax.lax.PrecisionLike = eqx.field(static=True)
    has_int_size: bool = eqx.field(static=True, repr=False)  # which in PyTorch may mean a square


class Conv(_Convolution):
    """A convolution over as many axes as `kernel_size` has; an int means one. Channels are last.

    `padding` is "SAME", "SAME_LOWER", "VALID", "CIRCULAR", "REFLECT", "CAUSAL" (one axis only), an
    int, or an int or `(low, high)` pair per axis.

    >>> conv = fn.nn.Conv(3, 16, (3, 3), strides=2, key=jax.random.key(0))
    >>> conv.kernel.shape, conv(jnp.ones((5, 8, 8, 3))).shape
    ((3, 3, 3, 16), (5, 4, 4, 16))
    """

    input_dilation: tuple[int, ...] = eqx.field(static=True)
    feature_group_count: int = eqx.field(static=True)

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: Sizes,
        strides: Sizes = 1,
        *,
        padding: Padding = "SAME",
        input_dilation: Sizes = 1,
        kernel_dilation: Sizes = 1,
        feature_group_count: int = 1,
        use_bias: bool = True,
        dtype: DType = None,
        param_dtype: DType = jnp.float32,
        precision: jax.lax.PrecisionLike = None,
        kernel_init: Initializer = LECUN_NORMAL,
        bias_init: Initializer = initializers.zeros,
        key: PRNGKeyArray,
    ):
        window, self.has_int_size = as_tuple(kernel_size), not isinstance(kernel_size, Sequence)
        if in_features % feature_group_count or out_features % feature_group_count:
            raise ValueError(
                f"`feature_group_count` is {feature_group_count}, but must divide both "
                f"{in_features} input and {out_features} output features."
            )
        self.strides = per_axis(strides, window, "strides")
        self.input_dilation = per_axis(input_dilation, window, "input_dilation")
        self.kernel_dilation = per_axis(kernel_dilation, window, "kernel_dilation")
        names = ["SAME", "SAME_LOWER", "VALID", "CIRCULAR", "REFLECT"] + ["CAUSAL"] * (
            len(window) == 1
        )
        self.padding = read_padding(padding, window, names)
        if isinstance(self.padding, str) and max(self.input_dilation) > 1:
            raise ValueError(f"With `input_dilation`, give `padding` as numbers, not {padding!r}.")
        kernel = kernel_init, (*window, in_features // feature_group_count, out_features)
        bias = (bias_init, (out_features,)) if use_bias else None
        self.kernel, self.bias = kernel_and_bias(self, key, param_dtype, kernel, bias)
        self.feature_group_count = feature_group_count
        self.dtype = optional_dtype(dtype)
        self.precision = precision

    def __call__(self, x: Float[ArrayLike, "*batch_and_space in"]) -> Float[Array, "... out"]:
        h, kernel, bias = promote(self.dtype, x, self.kernel, self.bias)
        images, batch = _as_images(self, h, kernel.shape[-2] * self.feature_group_count)
        window, padding = list(map(dilated, kernel.shape, self.kernel_dilation)), self.padding
        if padding in ("CIRCULAR", "REFLECT"):
            widths = (0, 0), *(((k - 1) // 2, k // 2) for k in window), (0, 0)
            images = jnp.pad(images, widths, "wrap" if padding == "CIRCULAR" else "reflect")
            padding = "VALID"
        if padding == "CAUSAL":
            padding = ((window[0] - 1, 0),)
        elif isinstance(padding, str):
            padding = tuple(
                jax.lax.padtype_to_pads(images.shape[1:-1], window, self.strides, padding)
            )
        dilations = self.input_dilation, self.kernel_dilation
        geometry = Geometry(
            self.strides, padding, *dilations, self.feature_group_count, self.precision
        )
        y = add_bias(convolve(images, kernel, geometry), bias)
        return y.reshape(*batch, *y.shape[1:])


class ConvTranspose(_Convolution):
    """A convolution that enlarges its input by `strides`.

    `padding` is "SAME", "VALID", "CIRCULAR", or numbers as for `Conv`, which pad the enlarged
    input. With `transpose_kernel=True` the kernel is `(*window, out, in)`, and the layer is the
    gradient of the `Conv` that has this kernel.

    >>> fn.nn.ConvTranspose(3, 16, (3, 3), 2, key=jax.random.key(0))(jnp.ones((4, 4, 3))).shape
    (8, 8, 16)
    """

    transpose_kernel: bool = eqx.field(static=True)

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: Sizes,
        strides: Sizes = 1,
        *,
        padding: Padding = "SAME",
        kernel_dilation: Sizes = 1,
        transpose_kernel: bool = False,
        use_bias: bool = True,
        dtype: DType = None,
        param_dtype: DType = jnp.float32,
        precision: jax.lax.PrecisionLike = None,
        kernel_init: Initializer = LECUN_NORMAL,
        bias_init: Initializer = initializers.zeros,
        key: PRNGKeyArray,
    ):
        window, self.has_int_size = as_tuple(kernel_size), not isinstance(kernel_size, Sequence)
        self.strides = per_axis(strides, window, "strides")
        self.kernel_dilation = per_axis(kernel_dilation, window, "kernel_dilation")
        self.padding = read_padding(padding, window, ["SAME", "VALID", "CIRCULAR"])
        features = (out_features, in_features) if transpose_kernel else (in_features, out_features)
        kernel, bias = (kernel_init, window + features), (bias_init, (out_features,))
        self.kernel, self.bias = kernel_and_bias(
            self, key, param_dtype, kernel, bias if use_bias else None
        )
        self.transpose_kernel = transpose_kernel
        self.dtype = optional_dtype(dtype)
        self.precision = precision

    def __call__(self, x: Float[ArrayLike, "*batch_and_space in"]) -> Float[Array, "... out"]:
        h, kernel, bias = promote(self.dtype, x, self.kernel, self.bias)
        rank, padding = len(self.strides), self.padding
        if self.transpose_kernel:
            kernel = jnp.flip(kernel, range(rank)).mT
        images, batch = _as_images(self, h, kernel.shape[-2])
        if isinstance(padding, str):
            window = map(dilated, kernel.shape, self.kernel_dilation)
            padding = tuple(map(self._named_padding, window, self.strides))
        geometry = Geometry(
            (1,) * rank, padding, self.strides, self.kernel_dilation, 1, self.precision
        )
        y = convolve(images, kernel, geometry)
        if self.padding == "CIRCULAR":
            for axis, stride in enumerate(self.strides, 1):
                y = self._wrap_around(y, axis, stride * images.shape[axis])
        return add_bias(y, bias).reshape(*batch, *y.shape[1:])

    def _named_padding(self, window: int, stride: int) -> tuple[int, int]:
        """Pads so that an axis of size n gives n * stride, and for "VALID" the overhang too."""
        if self.padding != "SAME":
            return window - 1, max(window, stride) - 1
        total = window + stride - 2
        low = min(window - 1, (total + 1) // 2)
        return low, total - low

    def _wrap_around(self, y: Array, axis: int, period: int) -> Array:
        """Adds what overhangs at each end to the other end."""
        overhang = y.shape[axis] - period
        start = (overhang + self.transpose_kernel) // 2
        wrapped = jnp.zeros((period, *jnp.moveaxis(y, axis, 0).shape[1:]), y.dtype)
        places = (jnp.arange(y.shape[axis]) - start) % period
        return jnp.moveaxis(wrapped.at[places].add(jnp.moveaxis(y, axis, 0)), 0, axis)


def _as_images(layer: PyTree, x: Array, features: int) -> tuple[Array, tuple[int, ...]]:
    """`x` with exactly one batch axis, and the batch shape that it had."""
    rank = len(layer.strides)
    if x.ndim <= rank:
        raise ValueError(
            f"{type(layer).__name__} needs {rank} spatial axes and then channels, but its input "
            f"has shape {x.shape}. For one channel, add an axis with `x[..., None]`."
        )
    check_features(layer, x, features)
    if layer.has_int_size and x.ndim > 3:
        size = len(layer.kernel)
        raise ValueError(
            f"{type(layer).__name__} has `kernel_size={size}`, which is for one spatial axis, but "
            f"its input has shape {x.shape}. For images, write `({size}, {size})`. For sequences "
            f"with several batch axes, write `({size},)`."
        )
    return jax.lax.collapse(x[None], 0, x.ndim - rank), x.shape[: -rank - 1]


def per_axis(sizes: Sizes | None, window: tuple[int, ...], name: str) -> tuple[int, ...]:
    values = as_tuple(1 if sizes is None else sizes, len(window))
    if len(values) != len(window) or min(values) < 1:
        raise ValueError(
            f"`{name}` must be a positive int, or one for each axis of the window {window}, but "
            f"is {sizes}. For two axes, write the window as a pair, such as (3, 3)."
        )
    return values


def read_padding(padding: Padding, window: tuple[int, ...], names: Sequence[str]) -> str | Pairs:
    if isinstance(padding, str):
        if padding.upper() in names:
            return padding.upper()
    else:
        each = padding if isinstance(padding, Sequence) else [padding] * len(window)
        pairs: Any = tuple(as_tuple(p, 2) for p in each)
        if [len(pair) for pair in pairs] == [2] * len(window):
            return pairs
    raise ValueError(
        f"For the window {window}, `padding` must be one of {list(names)}, an int, or an int or "
        f"pair for each axis, but is {padding!r}."
    )
