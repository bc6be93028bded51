"""Small layers of the sorts that users write. Each maps an array of shape `(WIDTH,)` to another."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from .. import nn

WIDTH = 4


class Gated(eqx.Module):
    """A function, a flag and an integer array are among its leaves."""

    kernel: Array
    order: Array
    activation: Callable[[Array], Array]
    residual: bool

    def __init__(self, key: PRNGKeyArray):
        self.kernel = 0.5 * jax.random.normal(key, (WIDTH, WIDTH))
        self.order = jax.random.permutation(jax.random.fold_in(key, 1), WIDTH)
        self.activation = lambda x: jnp.tanh(x)
        self.residual = True

    def __call__(self, x: Array) -> Array:
        y = self.activation(x[self.order] @ self.kernel)
        return x + y if self.residual else y


class Noisy(eqx.Module):
    linear: nn.Linear
    ours: nn.Dropout
    theirs: eqx.nn.Dropout

    def __init__(self, key: PRNGKeyArray):
        self.linear = nn.Linear(WIDTH, WIDTH, key=key)
        self.ours, self.theirs = nn.Dropout(0.25), eqx.nn.Dropout(0.25)

    def __call__(self, x: Array, *, key: PRNGKeyArray) -> Array:
        first, second = jax.random.split(key)
        return x + self.theirs(self.ours(jnp.tanh(self.linear(x)), key=first), key=second)


class Attention(eqx.Module):
    attention: eqx.nn.MultiheadAttention

    def __init__(self, key: PRNGKeyArray):
        self.attention = eqx.nn.MultiheadAttention(2, 2, dropout_p=0.25, key=key)

    def __call__(self, x: Array, *, key: PRNGKeyArray) -> Array:
        tokens = x.reshape(2, 2)
        return x + self.attention(tokens, tokens, tokens, key=key).reshape(WIDTH)


class Normalised(eqx.Module):
    """It has running statistics, and so returns itself too."""

    inner: nn.Sequential

    def __init__(self, key: PRNGKeyArray):
        self.inner = nn.Sequential(nn.Linear(2, 2, key=key), jnp.sin, nn.BatchNorm(2, epsilon=0.1))

    def __call__(self, x: Array) -> tuple[Array, "Normalised"]:
        y, inner = self.inner(x.reshape(-1, 2))
        return x + y.ravel(), eqx.tree_at(lambda layer: layer.inner, self, inner)


def mlp(key: PRNGKeyArray) -> eqx.nn.MLP:
    return eqx.nn.MLP(WIDTH, WIDTH, 3, 1, activation=jax.nn.silu, key=key)
