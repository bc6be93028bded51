import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Real

from ._common import Sizes, as_tuple, common_dtype, widened
from ._conv import Padding, per_axis, read_padding


def max_pool(
    x: Real[ArrayLike, "..."], window_shape: Sizes, strides: Sizes = 1, padding: Padding = "VALID"
) -> Real[Array, "..."]:
    """The maximum over each window of the axes before the channels. The default stride is 1.

    >>> fn.nn.max_pool(jnp.arange(16.0).reshape(4, 4, 1), (2, 2), strides=2)[..., 0].tolist()
    [[5.0, 7.0], [13.0, 15.0]]
    """
    x = jnp.asarray(x)
    lowest = jnp.iinfo(x.dtype).min if jnp.issubdtype(x.dtype, jnp.integer) else -np.inf
    return _pool(x, lowest, lax.max, window_shape, strides, padding)


def avg_pool(
    x: Real[ArrayLike, "..."],
    window_shape: Sizes,
    strides: Sizes = 1,
    padding: Padding = "VALID",
    count_include_pad: bool = True,
) -> Float[Array, "..."]:
    """The mean over each window. Padding counts as zeros, unless `count_include_pad=False`.

    >>> fn.nn.avg_pool(jnp.arange(4.0).reshape(4, 1), (2,), strides=2)[:, 0].tolist()
    [0.5, 2.5]
    """
    dtype, window = common_dtype(None, x), _window(window_shape)
    wide = jnp.asarray(x, widened(dtype))
    total = lambda x: _pool(x, 0, lax.add, window, strides, padding)
    sums, count = total(wide), math.prod(window)
    if not count_include_pad:
        ones = jnp.ones((*wide.shape[-len(window) - 1 : -1], 1), wide.dtype)
        count = lax.broadcast_to_rank(total(ones), wide.ndim)
    return (sums / count).astype(dtype)


def _window(shape: Sizes) -> tuple[int, ...]:
    if isinstance(shape, int):
        raise TypeError(
            f"Give the window one size per axis, as in ({shape}, {shape}), not {shape}."
        )
    return as_tuple(shape)


def _pool(
    x: Array,
    empty: object,
    combine: Callable[..., Array],
    window: Sizes,
    strides: Sizes,
    padding: Padding,
) -> Array:
    window = _window(window)
    batch = x.ndim - len(window) - 1
    if batch < 0:
        raise ValueError(
            f"Pooling over the window {window} needs {len(window)} spatial axes and then channels, "
            f"but the input has shape {x.shape}. For one channel, add an axis with `x[..., None]`."
        )
    every_axis = lambda values, fill: (*[fill] * batch, *values, fill)
    pads = read_padding(padding, window, ["SAME", "SAME_LOWER", "VALID"])
    return lax.reduce_window(
        x,
        np.array(empty, x.dtype),
        combine,
        every_axis(window, 1),
        every_axis(per_axis(strides, window, "strides"), 1),
        pads if isinstance(pads, str) else every_axis(pads, (0, 0)),
    )
