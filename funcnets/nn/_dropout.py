from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from ..tree import Constant, Fixed, converts, is_traced, unwrap
from ._common import has_inference_flag


@converts("rate", lambda rate: Fixed(rate) if type(rate) is float else rate)
@has_inference_flag
class Dropout(eqx.Module):
    """Zeroes each element with probability `rate`, and scales the rest to keep the mean.

    One mask is shared along `broadcast_dims`. `eqx.nn.inference_mode` turns the layer off. The
    rate may be an array, such as one layer's share of `xs`; it is never trained.

    >>> drop = fn.nn.Dropout(0.5)
    >>> sorted(set(drop(jnp.ones(64), key=jax.random.key(0)).tolist()))
    [0.0, 2.0]
    >>> eqx.nn.inference_mode(drop)(jnp.ones(2)).tolist()
    [1.0, 1.0]
    """

    rate: Any
    inference: bool
    broadcast_dims: tuple[int, ...] = eqx.field(static=True)

    def __init__(
        self,
        rate: Float[ArrayLike, ""],
        *,
        broadcast_dims: Sequence[int] = (),
        inference: bool = False,
    ):
        if jnp.ndim(rate) or not (is_traced(rate) or 0 <= rate <= 1):  # pyright: ignore
            raise ValueError(f"Dropout's rate must be one number from 0 to 1, but is {rate}.")
        self.rate = Constant(rate) if isinstance(rate, jax.Array) else float(rate)  # pyright: ignore
        self.inference = bool(inference)
        self.broadcast_dims = tuple(broadcast_dims)

    @property
    def is_active(self) -> bool:
        """Whether a call may drop anything, and so needs a key."""
        return not (self.inference or (isinstance(self.rate, Fixed) and self.rate == 0))

    def __call__(
        self, x: Float[ArrayLike, "..."], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "..."]:
        x, rate = jnp.asarray(x), unwrap(self.rate)
        if not self.is_active:
            return x
        if key is None:
            raise TypeError(
                f"Dropout({self.rate}) needs a random key while training, but got none. Pass "
                "`key=` to it and to each stack, loop or Trainer around it. To evaluate, turn "
                "it off with `model = eqx.nn.inference_mode(model)`."
            )
        shape = list(x.shape)
        for axis in self.broadcast_dims:
            shape[axis] = 1
        keep = 1.0 - rate
        mask = jax.random.bernoulli(key, keep, shape)
        # At rate 1 nothing is kept, and dividing by zero would put NaN in the gradient.
        divisor = jnp.where(keep > 0, keep, 1.0).astype(jnp.result_type(x, 1.0))
        dropped = jnp.asarray(0 * keep, divisor.dtype)  # NaN if the rate is, as after a bad index
        return jnp.where(mask, x / divisor, dropped)
