"""Generated cases that only our own tests need, beside those of `funcnets.testing`."""

import equinox as eqx
import jax
import jax.numpy as jnp
from hypothesis import strategies as st

from funcnets.testing import strategies
from funcnets.testing._check import total

from .reference import KEY

makers, speed_options = strategies.makers(), strategies.loop_options()
remats = speed_options.map(lambda options: options["remat"])
lengths = st.sampled_from([0, 1, 2, 3, 5, 6, 7])
keys = st.sampled_from([None, KEY, jax.random.PRNGKey(1)])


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
