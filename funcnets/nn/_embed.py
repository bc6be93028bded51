import equinox as eqx
import jax.numpy as jnp
from jax.nn import initializers
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

from ..tree import check_index, take
from ._common import DType, Initializer, check_features, kernel_and_bias, optional_dtype, promote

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
        table = embedding_init, (num_embeddings, features)
        self.embedding, _ = kernel_and_bias(self, key, param_dtype, table, None)
        self.dtype = optional_dtype(dtype)

    def __call__(self, tokens: Int[ArrayLike, "*batch"]) -> Float[Array, "*batch features"]:
        size = len(self.embedding)
        name = f"an embedding of {size} tokens"
        (vectors,) = take([self.embedding], check_index(tokens, size, name), size, name)
        return promote(self.dtype, vectors)[0]

    def attend(self, query: Float[ArrayLike, "*batch features"]) -> Float[Array, "*batch tokens"]:
        """The product with every token's vector: the logits of an output layer tied to this one.

        >>> fn.nn.Embed(100, 8, key=jax.random.key(0)).attend(jnp.ones((3, 8))).shape
        (3, 100)
        """
        check_features(self, query, self.embedding.shape[1])
        return jnp.inner(*promote(self.dtype, query, self.embedding))
