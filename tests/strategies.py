"""Generated cases that only our own tests need, beside those of `funcnets.testing`."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
from hypothesis import strategies as st

from funcnets.testing import strategies
from funcnets.testing._check import total
from funcnets.testing._programs import TRANSFORMS

from .reference import KEY

makers, speed_options = strategies.makers(), strategies.loop_options()
remats = speed_options.map(lambda options: options["remat"])
lengths = st.sampled_from([0, 1, 2, 3, 5, 6, 7])
keys = st.sampled_from([None, KEY, jax.random.PRNGKey(1)])


nestings = st.lists(st.sampled_from(list(TRANSFORMS)), max_size=3)


def transformed(f, names):
    """`f(x)`, and a number that follows from all of it under the kit's transforms."""
    body = lambda x, w, tag, key: w + (jnp.cos(x) * total(f(x)) / 8).astype(x.dtype)
    for name in names:
        body = functools.partial(TRANSFORMS[name], strategies.Program(name), True, body)
    return lambda x: (f(x), body(x, jnp.sin(x), 0, KEY) if names else None)


def numbers_as_arrays(tree):
    """Under a transform, a Python loop's Python numbers would count as static."""
    convert = lambda x: jnp.add(x, 0) if isinstance(x, (int, float)) else x
    return jax.tree.map(convert, tree, is_leaf=lambda x: isinstance(x, eqx.Module))
