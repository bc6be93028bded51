"""Generated layers, loop options and nestings of transforms."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from hypothesis import strategies as st

import funcnets as fn

from .reference import KEY

WIDTH = 4


class Gated(eqx.Module):
    """A user's own module, with a function, a flag and an integer array among its leaves."""

    kernel: jax.Array
    order: jax.Array
    activation: Callable
    residual: bool

    def __init__(self, key):
        self.kernel = 0.5 * jax.random.normal(key, (WIDTH, WIDTH))
        self.order = jax.random.permutation(jax.random.fold_in(key, 1), WIDTH)
        self.activation = lambda x: jnp.tanh(x)
        self.residual = True

    def __call__(self, x):
        y = self.activation(x[self.order] @ self.kernel)
        return x + y if self.residual else y


class Noisy(eqx.Module):
    linear: fn.nn.Linear
    ours: fn.nn.Dropout
    theirs: eqx.nn.Dropout

    def __init__(self, key):
        self.linear = fn.nn.Linear(WIDTH, WIDTH, key=key)
        self.ours, self.theirs = fn.nn.Dropout(0.25), eqx.nn.Dropout(0.25)

    def __call__(self, x, *, key):
        first, second = jax.random.split(key)
        return x + self.theirs(self.ours(jnp.tanh(self.linear(x)), key=first), key=second)


class Attention(eqx.Module):
    attention: eqx.nn.MultiheadAttention

    def __init__(self, key):
        self.attention = eqx.nn.MultiheadAttention(2, 2, dropout_p=0.25, key=key)

    def __call__(self, x, *, key):
        tokens = x.reshape(2, 2)
        return x + self.attention(tokens, tokens, tokens, key=key).reshape(WIDTH)


def mlp(key):
    return eqx.nn.MLP(WIDTH, WIDTH, 3, 1, activation=jax.nn.silu, key=key)


def call(layer, x, key):
    """The rule for containers, written out: the key goes only to layers that take one."""
    return layer(x) if isinstance(layer, Gated) else layer(x, key=key)


makers = st.sampled_from([Gated, Noisy, Attention, mlp])
lengths = st.sampled_from([0, 1, 2, 3, 5, 6, 7])
keys = st.sampled_from([None, KEY, jax.random.PRNGKey(1)])
remats = st.sampled_from([False, True, "nested", jax.checkpoint_policies.dots_saveable])
speed_options = st.fixed_dictionaries({"remat": remats, "unroll": st.sampled_from([1, 2, 3, True])})


def total(tree):
    """A scalar that depends on every float, each in its own way."""
    leaves = [x for x in jax.tree.leaves(tree) if eqx.is_inexact_array(x) or type(x) is float]
    terms = (jnp.sin(jnp.ravel(x).real.astype(float) + jnp.arange(jnp.size(x))) for x in leaves)
    return sum((term.sum() for term in terms), jnp.zeros(()))


def _jvp(f):
    def tangent(x):
        floats = lambda x: eqx.filter(f(x), eqx.is_inexact_array)
        return jax.jvp(floats, (x,), (jnp.cos(x),))

    return tangent


def _vmap(f):
    return lambda x: eqx.filter_vmap(lambda x: eqx.filter(f(x), eqx.is_array))(
        jnp.stack([x, -x / 2])
    )


# Each maps a function of one array to another.
TRANSFORMS = {
    "jit": lambda f: eqx.filter_jit(lambda x: f(x)),
    "grad": lambda f: jax.value_and_grad(lambda x: total(f(x))),
    "jvp": _jvp,
    "vmap": _vmap,
    "remat": lambda f: eqx.filter_checkpoint(lambda x: f(x)),
}
nestings = st.lists(st.sampled_from(list(TRANSFORMS)), max_size=3)


def transformed(f, names):
    for name in names:
        f = TRANSFORMS[name](f)
    return f


def numbers_as_arrays(tree):
    """Under a transform, a Python loop's Python numbers would count as static."""
    convert = lambda x: jnp.add(x, 0) if isinstance(x, (int, float)) else x
    return jax.tree.map(convert, tree, is_leaf=lambda x: isinstance(x, eqx.Module))
