import functools
from collections.abc import Callable, Hashable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.nn import initializers
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray, PyTree
from numpy.lib.array_utils import normalize_axis_index

from ..engine import check_key
from ..tree import Statistics
from ._common import (
    DType,
    Initializer,
    Sizes,
    add_bias,
    as_tuple,
    check_features,
    common_dtype,
    has_inference_flag,
    optional_dtype,
    widened,
)


class _Norm(eqx.Module):
    """The parameters and options that all the norms have."""

    scale: Float[Array, " features"] | None
    bias: Float[Array, " features"] | None
    num_features: int = eqx.field(static=True)
    epsilon: float = eqx.field(static=True)
    dtype: DType = eqx.field(static=True)

    def __init__(
        self,
        num_features: int,
        *,
        epsilon: float = 1e-6,
        dtype: DType = None,
        param_dtype: DType = jnp.float32,
        use_bias: bool = True,
        use_scale: bool = True,
        bias_init: Initializer = initializers.zeros,
        scale_init: Initializer = initializers.ones,
        key: PRNGKeyArray | None = None,
        **unknown: object,
    ):
        if unknown:
            raise TypeError(
                f"{type(self).__name__} has no option {sorted(unknown)}. Features go last, `key=` "
                "stands for Flax's `rngs=`, `inference=` for its `use_running_average=`, and "
                "`epsilon=` for PyTorch's `eps=`."
            )
        keys: Any = None, None
        if key is not None:
            check_key(key, type(self).__name__)
            keys = jax.random.split(key)

        def draw(init: Initializer, key: PRNGKeyArray) -> Array:
            if init not in (initializers.zeros, initializers.ones):
                check_key(key, f"{type(self).__name__} with an initialiser of your own")
            return init(key, (num_features,), param_dtype)

        self.scale = draw(scale_init, keys[0]) if use_scale else None
        self.bias = draw(bias_init, keys[1]) if use_bias else None
        self.num_features = num_features
        self.epsilon = epsilon
        self.dtype = optional_dtype(dtype)

    def _widen(self, x: ArrayLike) -> tuple[Array, DType]:
        """The input in float32 or wider, and the dtype of the output."""
        check_features(self, x, self.num_features)
        dtype = common_dtype(self.dtype, x, self.scale, self.bias)
        return jnp.asarray(x, widened(dtype)), dtype

    def _finish(self, centred: Array, variance: Array, dtype: DType) -> Array:
        factor = jax.lax.rsqrt(variance + self.epsilon).astype(centred.dtype)
        if self.scale is not None:
            factor *= jax.lax.broadcast_to_rank(self.scale.astype(factor.dtype), factor.ndim)
        bias = None if self.bias is None else self.bias.astype(factor.dtype)
        return add_bias(centred * factor, bias).astype(dtype)


def _dot(x: Array, y: Array) -> Array:
    return (x.conj() * y).real


def funcnets_moments(average: Callable[..., Array], x: Array, *mask: Array) -> tuple[Array, Array]:
    """The mean and the variance, by `average(x, *mask)`.

    It takes two passes, since `mean(x ** 2) - mean(x) ** 2` loses a small variance. Its name tells
    the program cache that its derivative rule is fixed.
    """
    mean = average(x, *mask)
    return mean, average(_dot(x - mean, x - mean), *mask)


_moments: Any = jax.custom_jvp(funcnets_moments, nondiff_argnums=(0,))


@_moments.defjvp
def _moments_jvp(
    average: Callable[..., Array], primals: Any, tangents: Any
) -> tuple[PyTree, PyTree]:
    """Moving the mean does not move the variance, which saves the gradient a pass."""
    (x, *mask), dx = primals, tangents[0]
    mean, variance = _moments(average, x, *mask)
    return (mean, variance), (average(dx, *mask), 2 * average(_dot(x - mean, dx), *mask))


class LayerNorm(_Norm):
    """Normalises the last axis to mean 0 and variance 1, then scales and shifts it.

    Every norm takes `epsilon`, `dtype`, `param_dtype`, `use_bias`, `use_scale`, `bias_init` and
    `scale_init`, and reduces in float32 or wider. Only an initialiser of your own needs `key`.

    >>> fn.nn.LayerNorm(2)(jnp.array([3.0, 7.0])).round(3).tolist()
    [-1.0, 1.0]
    """

    def __call__(self, x: Float[ArrayLike, "*batch features"]) -> Float[Array, "*batch features"]:
        # A subclass may hold leaves that `jax.jit` refuses.
        return _traced_once(self, x) if type(self) is LayerNorm else _layer_norm(self, x)


def _layer_norm(norm: LayerNorm, x: ArrayLike) -> Array:
    h, dtype = norm._widen(x)
    mean, variance = _moments(lambda x: x.mean(-1, keepdims=True), h)
    return norm._finish(h - mean, variance, dtype)


# Eager loops trace their body in every call, and a norm is most of a typical block's operations.
_traced_once = jax.jit(_layer_norm, inline=True)


class RMSNorm(_Norm):
    """Divides the last axis by its root mean square, then scales it. By default it has no bias.

    >>> fn.nn.RMSNorm(2)(jnp.array([3.0, -3.0])).round(3).tolist()
    [1.0, -1.0]
    """

    def __init__(self, num_features: int, **options: object):
        super().__init__(num_features, **{"use_bias": False, **options})

    def __call__(self, x: Float[ArrayLike, "*batch features"]) -> Float[Array, "*batch features"]:
        h, dtype = self._widen(x)
        return self._finish(h, _dot(h, h).mean(-1, keepdims=True), dtype)


class GroupNorm(_Norm):
    """Normalises each group of channels, over `reduction_axes`.

    By default those are all axes but the first, which is the batch. They must include the last.
    To give `group_size`, pass `num_groups=None`.

    >>> fn.nn.GroupNorm(4, 2)(jnp.array([[1.0, 3.0, 10.0, 30.0]])).round(3).tolist()
    [[-1.0, 1.0, -1.0, 1.0]]
    """

    num_groups: int = eqx.field(static=True)
    reduction_axes: tuple[int, ...] | None = eqx.field(static=True)

    def __init__(
        self,
        num_features: int,
        num_groups: int | None = 32,
        group_size: int | None = None,
        *,
        reduction_axes: Sizes | None = None,
        **options: Any,
    ):
        divisor = num_groups or group_size
        if (num_groups is None) == (group_size is None) or not divisor or num_features % divisor:
            raise ValueError(
                f"GroupNorm needs either `num_groups` or `group_size`, with the other None, and it "
                f"must divide the {num_features} features. They are {num_groups} and {group_size}."
            )
        super().__init__(num_features, **options)
        self.num_groups = num_groups or num_features // divisor
        self.reduction_axes = None if reduction_axes is None else as_tuple(reduction_axes)

    def __call__(self, x: Float[ArrayLike, "*batch features"]) -> Float[Array, "*batch features"]:
        h, dtype = self._widen(x)
        last = h.ndim - 1
        given = self.reduction_axes or (*range(1, last), last)
        axes = {normalize_axis_index(axis, h.ndim, "`reduction_axes`") for axis in given}
        if last not in axes:
            raise ValueError(f"`reduction_axes` is {self.reduction_axes}, but must include -1.")

        num_groups = self.num_groups  # the average must not close over the parameters

        def group_mean(h: Array) -> Array:
            # Over space first, which leaves little to regroup.
            means = h.mean(tuple(axes - {last}), keepdims=True)
            groups = means.reshape(*means.shape[:-1], num_groups, -1)
            return jnp.broadcast_to(groups.mean(-1, keepdims=True), groups.shape).reshape(
                means.shape
            )

        mean, variance = _moments(group_mean, h)
        return self._finish(h - mean, variance, dtype)


class Moments(Statistics):
    mean: Float[Array, " features"]
    var: Float[Array, " features"]
    _only_for_inference: ClassVar[bool] = True


@has_inference_flag
class BatchNorm(_Norm):
    """Normalises each feature over all other axes. Returns the output and itself, updated.

    It keeps running statistics, `old * momentum + new * (1 - momentum)`, and uses them once
    `eqx.nn.inference_mode` has switched it. With `axis_name`, the batch also spans that axis of
    `jax.vmap` or `jax.shard_map`. `mask` has as many axes as `x`, each of its size or 1. Elements
    where it is false stay out of the statistics.

    >>> y, norm = fn.nn.BatchNorm(1, momentum=0.5)(jnp.array([[2.0], [6.0]]))
    >>> y.round(3).tolist(), norm.mean.tolist(), norm.var.tolist()
    ([[-1.0], [1.0]], [2.0], [2.5])
    """

    stats: Moments
    inference: bool
    momentum: float = eqx.field(static=True)
    axis_name: Hashable = eqx.field(static=True)

    def __init__(
        self,
        num_features: int,
        *,
        inference: bool = False,
        momentum: float = 0.99,
        epsilon: float = 1e-5,
        axis_name: Hashable = None,
        **options: Any,
    ):
        super().__init__(num_features, epsilon=epsilon, **options)
        self.stats = Moments(
            jnp.zeros(num_features, jnp.float32), jnp.ones(num_features, jnp.float32)
        )
        self.inference = bool(inference)
        self.momentum = momentum
        self.axis_name = axis_name

    @property
    def mean(self) -> Float[Array, " features"]:
        """The running mean."""
        return self.stats.mean

    @property
    def var(self) -> Float[Array, " features"]:
        """The running variance."""
        return self.stats.var

    def __call__(
        self, x: Float[ArrayLike, "*batch features"], *, mask: Bool[ArrayLike, "..."] | None = None
    ) -> tuple[Float[Array, "*batch features"], "BatchNorm"]:
        h, dtype = self._widen(x)
        old = jax.lax.stop_gradient(self.stats)
        if self.inference:
            mean, var = (
                jax.lax.broadcast_to_rank(s.astype(h.dtype), h.ndim) for s in (old.mean, old.var)
            )
            return self._finish(h - mean, var, dtype), self
        if h.ndim == 1 and self.axis_name is None:
            raise ValueError(
                f"BatchNorm is training, but its input of shape {h.shape} has no batch. Pass a "
                "batch, give it the `axis_name` of your `jax.vmap`, or use `eqx.nn.inference_mode`."
            )
        masks = () if mask is None else (_full_mask(mask, h),)
        average = functools.partial(_batch_mean, self.axis_name)
        mean, var = _moments(average, h, *masks)
        # 1, or 0 for a feature that is masked out everywhere.
        seen = average(jnp.ones(h.shape, var.dtype), *masks).ravel() if masks else 1

        def blend(old: Array, new: Array) -> Array:
            old = old.astype(widened(old.dtype))  # in 16 bits, the small updates would vanish
            return old + ((1 - self.momentum) * seen * (new.ravel() - old)).astype(old.dtype)

        stats = jax.lax.stop_gradient(Moments(blend(old.mean, mean), blend(old.var, var)))
        return self._finish(h - mean, var, dtype), eqx.tree_at(lambda norm: norm.stats, self, stats)


def _full_mask(mask: Any, x: Array) -> Array:
    shape = jnp.shape(mask)
    if len(shape) != x.ndim or any(n not in (1, m) for n, m in zip(shape, x.shape, strict=True)):
        raise ValueError(
            f"`mask` has shape {shape}, but needs an axis for each of the input's, {x.shape}. For "
            "one flag per position, pass `mask[..., None]`."
        )
    return jnp.broadcast_to(mask, x.shape).astype(bool)


def _batch_mean(axis_name: Hashable, x: Array, mask: Array | None = None) -> Array:
    def total(x: Array) -> Array:
        x = x.sum(tuple(range(x.ndim - 1)), keepdims=True)
        return x if axis_name is None else jax.lax.psum(x, axis_name)

    if mask is not None:
        return total(jnp.where(mask, x, 0)) / jnp.maximum(total(mask.astype(x.dtype)), 1)
    copies = 1 if axis_name is None else jax.lax.axis_size(axis_name)
    return total(x) / (copies * x.size // x.shape[-1])
