import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from ..tree import is_traced


class KVCache(eqx.Module):
    """The keys and values of a sequence so far. Make one with `attention.init_cache`.

    >>> attention = fn.nn.MultiHeadAttention(2, 8, key=jax.random.key(0))
    >>> y, cache = attention(jnp.ones((3, 8)), cache=attention.init_cache((10, 8)))
    >>> cache.index.item(), cache.max_length
    (3, 10)
    """

    # Heads come before positions, so that attention reads them without a transpose.
    key: Float[Array, "*batch heads max_length head_dim"]
    value: Float[Array, "*batch heads max_length head_dim"]
    index: Int[Array, ""]

    @property
    def max_length(self) -> int:
        """How many positions it has room for."""
        return self.key.shape[-2]

    def append(
        self, key: Float[Array, "*batch new heads dim"], value: Float[Array, "*batch new heads dim"]
    ) -> "KVCache":
        """With further positions. Past the end, this raises, or for a traced index writes NaN."""
        *batch, new, heads, dim = key.shape
        if (*batch, heads, self.max_length, dim) != self.key.shape:
            raise ValueError(
                f"The cache has shape {self.key.shape}, but the input has batch shape "
                f"{tuple(batch)} and {heads} key heads of size {dim}. Make the cache with this "
                "layer's `init_cache((*batch, max_length, features))`."
            )
        end = self.index + new
        known = 0 if is_traced(self.index) else int(self.index)
        if known + new > self.max_length:
            raise IndexError(
                f"The cache is full: it has room for {self.max_length} positions, but needs "
                f"{known + new}. Make it longer in `init_cache`."
            )

        def write(buffer: Array, rows: Array) -> Array:
            rows = jnp.where(end > self.max_length, jnp.nan, rows).astype(buffer.dtype)
            return jax.lax.dynamic_update_slice_in_dim(
                buffer, jnp.swapaxes(rows, -2, -3), self.index, -2
            )

        return KVCache(write(self.key, key), write(self.value, value), end)
