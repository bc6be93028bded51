import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.nn import initializers
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from ._common import (
    LECUN_NORMAL,
    DType,
    Initializer,
    Sizes,
    add_bias,
    as_tuple,
    check_features,
    is_on_one_device,
    kernel_and_bias,
    optional_dtype,
    promote,
)


class Linear(eqx.Module):
    """`x @ kernel + bias` over the last axis.

    Either size may be a tuple, for several axes. `axis` picks input axes other than the last
    ones; the output's features always come last. `param_dtype` is how the parameters are stored.
    `dtype` is what the layer computes in; by default, the common type of input and parameters.

    >>> fn.nn.Linear(4, 8, key=jax.random.key(0))(jnp.ones((2, 3, 4))).shape
    (2, 3, 8)
    >>> fn.nn.Linear((3, 4), (5, 6), key=jax.random.key(0))(jnp.ones((2, 3, 4))).shape
    (2, 5, 6)
    """

    kernel: Float[Array, "..."]
    bias: Float[Array, "..."] | None
    axis: tuple[int, ...] = eqx.field(static=True)
    dtype: DType = eqx.field(static=True)
    precision: jax.lax.PrecisionLike = eqx.field(static=True)

    def __init__(
        self,
        in_features: Sizes,
        out_features: Sizes,
        *,
        axis: Sizes | None = None,
        use_bias: bool = True,
        dtype: DType = None,
        param_dtype: DType = jnp.float32,
        precision: jax.lax.PrecisionLike = None,
        kernel_init: Initializer = LECUN_NORMAL,
        bias_init: Initializer = initializers.zeros,
        key: PRNGKeyArray,
    ):
        ins, outs = as_tuple(in_features), as_tuple(out_features)
        self.axis = tuple(range(-len(ins), 0)) if axis is None else as_tuple(axis)
        if len(self.axis) != len(ins):
            raise ValueError(f"Linear needs one axis per size in {ins}, but `axis` is {axis}.")
        self.kernel, self.bias = kernel_and_bias(
            self,
            key,
            param_dtype,
            kernel=(kernel_init, ins + outs),
            bias=(bias_init, outs) if use_bias else None,
            seen_as=(math.prod(ins), math.prod(outs)),
        )
        self.dtype = optional_dtype(dtype)
        self.precision = precision

    @property
    def in_features(self) -> Sizes:
        """The size of the input's axis, or of each of several."""
        return _sizes(self.kernel.shape[: len(self.axis)])

    @property
    def out_features(self) -> Sizes:
        """The size of the output's axis, or of each of several."""
        return _sizes(self.kernel.shape[len(self.axis) :])

    def __call__(self, x: Float[ArrayLike, "..."]) -> Float[Array, "..."]:
        h, kernel, bias = promote(self.dtype, x, self.kernel, self.bias)
        return add_bias(contract(self, h, kernel, self.axis, self.precision), bias)


def contract(
    layer: eqx.Module,
    x: Array,
    kernel: Array,
    axis: tuple[int, ...],
    precision: jax.lax.PrecisionLike,
) -> Array:
    """Sums the given axes of `x`, in increasing order, against the kernel's first axes."""
    expected = kernel.shape[: len(axis)]
    if axis == (-1,):
        check_features(layer, x, expected[0])
    axes = sorted(a % x.ndim for a in axis if -x.ndim <= a < x.ndim)
    if tuple(x.shape[a] for a in axes) != expected:
        raise ValueError(
            f"{type(layer).__name__} expects sizes {expected} on axes {axis}, but its input has "
            f"shape {x.shape}. Build the layer for those sizes, or change `axis`."
        )
    last = axes == list(range(x.ndim - len(axes), x.ndim))
    if last and x.ndim > 2 and is_on_one_device(x) and is_on_one_device(kernel):
        # As matrices, which costs nothing anywhere. Otherwise, on a CPU, the kernel's gradient
        # takes a transposed copy of the output's cotangent.
        matrix = lambda a, cut: a.reshape(math.prod(a.shape[:cut]), math.prod(a.shape[cut:]))
        y = jax.lax.dot(matrix(x, -len(axes)), matrix(kernel, len(axes)), precision=precision)
        return y.reshape(*x.shape[: -len(axes)], *kernel.shape[len(axes) :])
    return jax.lax.dot_general(x, kernel, ((axes, range(len(axes))), ((), ())), precision)


def _sizes(shape: tuple[int, ...]) -> Sizes:
    return shape[0] if len(shape) == 1 else shape
