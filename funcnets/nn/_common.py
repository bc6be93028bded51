"""What the layers share."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PRNGKeyArray, PyTree

from ..engine import check_key
from ..tracing import initialise
from ..tree import Fixed, converts

Initializer = Callable[..., Array]
DType = Any
Sizes = int | Sequence[int]

LECUN_NORMAL = jax.nn.initializers.lecun_normal()

# Lets `eqx.nn.inference_mode` switch a layer without leaving a bool among its leaves.
has_inference_flag = converts("inference", lambda x: Fixed(x) if type(x) is bool else x)


def as_tuple(sizes: Sizes, rank: int = 1) -> tuple[int, ...]:
    return tuple(map(int, sizes)) if isinstance(sizes, Sequence) else (int(sizes),) * rank


def kernel_and_bias(
    owner: object,
    key: PRNGKeyArray,
    dtype: DType,
    kernel: tuple[Initializer, tuple[int, ...]],
    bias: tuple[Initializer, tuple[int, ...]] | None,
    seen_as: tuple[int, ...] | None = None,
) -> tuple[Array, Array | None]:
    """Draws both from an initialiser and a shape. The kernel's initialiser sees `seen_as`."""
    check_key(key, type(owner).__name__)

    def draw() -> tuple[Array, Array | None]:
        # Not a split: the usual bias ignores its key, and then none is compiled.
        bias_key = jax.random.fold_in(key, 1)
        drawn = bias and bias[0](bias_key, (math.prod(bias[1]),), dtype).reshape(bias[1])
        return kernel[0](key, seen_as or kernel[1], dtype).reshape(kernel[1]), drawn

    return initialise(draw)


def common_dtype(dtype: DType, *arrays: ArrayLike | None) -> DType:
    """`dtype`, or without one the arrays' common floating type."""
    _refuse_pair(arrays[0])
    if dtype is None:
        dtype = jnp.result_type(*(x for x in arrays if x is not None))
    return dtype if jnp.issubdtype(dtype, jnp.inexact) else jnp.dtype(jnp.float32)


def promote(dtype: DType, *arrays: ArrayLike | None) -> list[Any]:
    dtype = common_dtype(dtype, *arrays)
    return [None if x is None else jnp.asarray(x, dtype) for x in arrays]


def is_on_one_device(x: Array) -> bool:
    return jax.typeof(x).sharding.mesh.empty


def widened(dtype: DType) -> DType:
    """The dtype to reduce in: float32 or wider."""
    return dtype if jnp.dtype(dtype).itemsize >= 4 else jnp.float32


def optional_dtype(dtype: DType) -> DType:
    """One spelling for each dtype, so that equal layers have equal static fields."""
    return None if dtype is None else jnp.dtype(dtype)


def add_bias(y: Array, bias: Array | None) -> Array:
    return y if bias is None else y + jax.lax.broadcast_to_rank(bias, y.ndim)


def check_features(layer: PyTree, x: ArrayLike, expected: int) -> None:
    _refuse_pair(x)
    shape = jnp.shape(x)
    if shape[-1:] != (expected,):
        fix = f"Build the layer for {shape[-1]} features." if shape else "Add a feature axis."
        if shape and expected == 1:
            fix += " If it has no feature axis, add one: `x[..., None]`."
        elif len(shape) > 2 and expected in shape[:2]:
            axis = int(shape[1] == expected)
            fix += f" If its channels come first, move them: `jnp.moveaxis(x, {axis}, -1)`."
        raise ValueError(
            f"{type(layer).__name__} expects {expected} features on the last axis, but its input "
            f"has shape {shape}. {fix}"
        )


def _refuse_pair(x: object) -> None:
    if isinstance(x, tuple):
        raise TypeError(
            "A layer got a tuple, not an array. A layer with running statistics or a cache returns "
            "a pair, so unpack it: `y, norm = norm(x)`. A cell takes its carry first: "
            "`cell(carry, x)`."
        )
