import equinox as eqx
import jax
import jax.numpy as jnp
from jax.nn import initializers
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from ..loops import check_key
from ._common import DType, Initializer, along_features, check_features, optional_dtype, promote


class LayerNorm(eqx.Module):
    """Normalises the last axis to mean 0 and variance 1, then scales and shifts it.

    The statistics are computed in float32 or wider. Only an initialiser of your own needs `key`.

    >>> fn.nn.LayerNorm(2)(jnp.array([3.0, 7.0])).round(3).tolist()
    [-1.0, 1.0]
    """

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
    ):
        keys = None, None
        if key is not None or {scale_init, bias_init} - {initializers.zeros, initializers.ones}:
            check_key(key, "LayerNorm with an initialiser of your own")
            keys = jax.random.split(key)  # pyright: ignore[reportArgumentType]
        self.scale = scale_init(keys[0], (num_features,), param_dtype) if use_scale else None
        self.bias = bias_init(keys[1], (num_features,), param_dtype) if use_bias else None
        self.num_features = num_features
        self.epsilon = epsilon
        self.dtype = optional_dtype(dtype)

    def __call__(self, x: Float[ArrayLike, "*batch features"]) -> Float[Array, "*batch features"]:
        check_features(self, x, self.num_features)
        dtype = promote(self.dtype, x, self.scale, self.bias)[0].dtype
        wide = dtype if dtype.itemsize >= 4 else jnp.float32
        h, scale, bias = promote(wide, x, self.scale, self.bias)
        centred = h - jnp.mean(h, axis=-1, keepdims=True)
        variance = jnp.mean((centred * centred.conj()).real, axis=-1, keepdims=True)
        y = centred * jax.lax.rsqrt(variance + self.epsilon).astype(wide)
        if scale is not None:
            y *= along_features(scale, y)
        if bias is not None:
            y += along_features(bias, y)
        return y.astype(dtype)
