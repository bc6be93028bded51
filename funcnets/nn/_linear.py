import equinox as eqx
import jax
import jax.numpy as jnp
from jax.nn import initializers
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from ..loops import check_key, initialise
from ._common import DType, Initializer, along_features, check_features, optional_dtype, promote

_LECUN_NORMAL = initializers.lecun_normal()


class Linear(eqx.Module):
    """`x @ kernel + bias` over the last axis.

    `param_dtype` is how the parameters are stored. `dtype` is what the layer computes in; by
    default, the common type of the input and the parameters.

    >>> fn.nn.Linear(4, 8, key=jax.random.key(0))(jnp.ones((2, 3, 4))).shape
    (2, 3, 8)
    """

    kernel: Float[Array, "in out"]
    bias: Float[Array, " out"] | None
    dtype: DType = eqx.field(static=True)
    precision: jax.lax.PrecisionLike = eqx.field(static=True)

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        use_bias: bool = True,
        dtype: DType = None,
        param_dtype: DType = jnp.float32,
        precision: jax.lax.PrecisionLike = None,
        kernel_init: Initializer = _LECUN_NORMAL,
        bias_init: Initializer = initializers.zeros,
        key: PRNGKeyArray,
    ):
        check_key(key, "Linear")

        def parameters() -> tuple[Array, Array | None]:
            # Not a split: the usual bias ignores its key, and then none is compiled.
            bias = (
                bias_init(jax.random.fold_in(key, 1), (out_features,), param_dtype)
                if use_bias
                else None
            )
            return kernel_init(key, (in_features, out_features), param_dtype), bias

        self.kernel, self.bias = initialise(parameters)
        self.dtype = optional_dtype(dtype)
        self.precision = precision

    @property
    def in_features(self) -> int:
        return self.kernel.shape[0]

    @property
    def out_features(self) -> int:
        return self.kernel.shape[1]

    def __call__(self, x: Float[ArrayLike, "*batch in"]) -> Float[Array, "*batch out"]:
        check_features(self, x, self.in_features)
        x, kernel, bias = promote(self.dtype, x, self.kernel, self.bias)
        y = jnp.dot(x, kernel, precision=self.precision)
        return y if bias is None else y + along_features(bias, y)
