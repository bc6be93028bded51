import equinox as eqx
import jax.numpy as jnp
from jax.nn import initializers
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from ..loops import check_key, initialise
from ..tree import check_index, take
from ._common import DType, Initializer, optional_dtype, promote

_NORMAL = initializers.variance_scaling(1.0, "fan_in", "normal", out_axis=0)


class Embed(eqx.Module):
    """Looks up one vector per token. A token out of range raises, or gives NaN if it is traced.

    >>> fn.nn.Embed(100, 8, key=jax.random.key(0))(jnp.array([[5, 7, 99]])).shape
    (1, 3, 8)
    """

    embedding: Float[Array, "tokens features"]
    dtype: DType = eqx.field(static=True)

    def __init__(
        self,
        num_embeddings: int,
        features: int,
        *,
        dtype: DType = None,
        param_dtype: DType = jnp.float32,
        embedding_init: Initializer = _NORMAL,
        key: PRNGKeyArray,
    ):
        check_key(key, "Embed")
        self.embedding = initialise(
            lambda: embedding_init(key, (num_embeddings, features), param_dtype)
        )
        self.dtype = optional_dtype(dtype)

    def __call__(self, tokens: Int[ArrayLike, "*batch"]) -> Float[Array, "*batch features"]:
        size = len(self.embedding)
        name = f"an embedding of {size} tokens"
        (vectors,) = take([self.embedding], check_index(tokens, size, name), size, name)
        return promote(self.dtype, vectors)[0]
