"""Hypothesis strategies. Layers, stacks and banks map an array of shape `(WIDTH,)` to another.

>>> import hypothesis
>>> @hypothesis.settings(max_examples=2, deadline=None, database=None)
... @hypothesis.given(fn.testing.strategies.pytrees())
... def a_loop_can_carry(tree):
...     fn.testing.assert_close(fn.repeat(lambda x: x, tree, 3), tree)
>>> a_loop_can_carry()
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st
from hypothesis.strategies import SearchStrategy
from jaxtyping import Array, DTypeLike

from ..containers.bank import Bank
from ..containers.stack import Stack
from ._layers import WIDTH, Attention, Gated, Noisy, mlp
from ._programs import KINDS, Program

__all__ = [
    "WIDTH",
    "Program",
    "arrays",
    "banks",
    "keys",
    "layers",
    "loop_options",
    "makers",
    "programs",
    "pytrees",
    "stacks",
]

Make = Callable[[Array], Any]


def keys() -> SearchStrategy[Array]:
    """Random keys.

    >>> from hypothesis import find
    >>> from funcnets.testing import strategies
    >>> key = find(strategies.keys(), lambda _: True)
    >>> key.shape
    ()
    """
    return st.integers(0, 99).map(jax.random.key)


def arrays(
    shapes: Sequence[tuple[int, ...]] = ((WIDTH,),), dtypes: Sequence[Any] = (jnp.float32,)
) -> SearchStrategy[Array]:
    """Arrays of one of the shapes and dtypes. They come from a seed, so are seldom all alike.

    >>> from hypothesis import find
    >>> from funcnets.testing import strategies
    >>> x = find(strategies.arrays([(2, 3)], [jnp.bfloat16]), lambda _: True)
    >>> x.shape
    (2, 3)
    """
    if not all(isinstance(x, Sequence) for x in (dtypes, shapes, *shapes)):
        raise TypeError("Give lists of choices, as in `arrays([(2, 3)], [jnp.bfloat16])`.")

    def draw(seed: int, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        random = np.random.default_rng(seed)
        if not jnp.issubdtype(dtype, jnp.inexact):
            return jnp.asarray(
                random.integers(2 if dtype == np.dtype(bool) else 100, size=shape), dtype
            )
        real, imaginary = random.standard_normal((2, *shape))
        return jnp.asarray(
            real + 1j * imaginary if jnp.issubdtype(dtype, jnp.complexfloating) else real, dtype
        )

    return st.builds(draw, st.integers(0, 99), st.sampled_from(shapes), st.sampled_from(dtypes))


def pytrees(
    leaves: SearchStrategy[object] | None = None, max_leaves: int = 4
) -> SearchStrategy[Any]:
    """Tuples, lists and dicts, with None among them.

    >>> from hypothesis import find
    >>> from funcnets.testing import strategies
    >>> tree = find(strategies.pytrees(strategies.arrays([(2,)])), lambda _: True)
    >>> {x.shape for x in jax.tree.leaves(tree)}
    {(2,)}
    """

    def nodes(children: SearchStrategy[object]) -> SearchStrategy[Any]:
        lists = st.lists(children | st.none(), min_size=1, max_size=2)
        return (
            st.tuples(children, children)
            | lists
            | st.dictionaries(st.sampled_from("ab"), children, min_size=1)
        )

    return st.recursive(arrays() if leaves is None else leaves, nodes, max_leaves=max_leaves)


def makers() -> SearchStrategy[Make]:
    """Functions from a key to a layer. Some of the layers need a `key` when they are called.

    >>> from hypothesis import find
    >>> from funcnets.testing import strategies
    >>> make = find(strategies.makers(), lambda _: True)
    >>> len(fn.Stack(make, 3, key=jax.random.key(0)))
    3
    """
    return st.sampled_from([Gated, Noisy, Attention, mlp])


def layers(make: Make | None = None) -> SearchStrategy[Any]:
    """Layers from `make`, or from any of the `makers`.

    >>> from hypothesis import find
    >>> from funcnets.testing import strategies
    >>> layer = find(strategies.layers(lambda key: fn.nn.LayerNorm(4)), lambda _: True)
    >>> layer.scale.shape
    (4,)
    """
    return st.builds(lambda make, key: make(key), _or_any(make), keys())


def loop_options() -> SearchStrategy[dict[str, Any]]:
    """The options that change speed and memory, and must change nothing else.

    >>> from hypothesis import find
    >>> from funcnets.testing import strategies
    >>> options = find(strategies.loop_options(), lambda _: True)
    >>> options
    {'remat': False, 'unroll': 1}
    """
    remats = st.sampled_from([False, True, "nested", jax.checkpoint_policies.dots_saveable])
    return st.fixed_dictionaries({"remat": remats, "unroll": st.sampled_from([1, 2, 3, True])})


def stacks(make: Make | None = None, max_length: int = 7) -> SearchStrategy[Stack[Any]]:
    """Stacks of `layers`, with any `loop_options`.

    >>> from hypothesis import find
    >>> from funcnets.testing import strategies
    >>> stack = find(strategies.stacks(lambda key: fn.nn.LayerNorm(4)), lambda _: True)
    >>> len(stack)
    1
    """
    build = lambda make, n, key, options: Stack(make, n, key=key, **options)
    return st.builds(build, _or_any(make), st.integers(1, max_length), keys(), loop_options())


def banks(make: Make | None = None, max_size: int = 6) -> SearchStrategy[Bank[Any]]:
    """Banks of `layers`, with odd names.

    >>> from hypothesis import find
    >>> from funcnets.testing import strategies
    >>> bank = find(strategies.banks(lambda key: fn.nn.LayerNorm(4)), lambda _: True)
    >>> len(bank)
    1
    """
    names = st.lists(st.text("ab.é/", max_size=3), min_size=1, max_size=max_size, unique=True)
    return st.builds(
        lambda make, names, key: Bank(make, names, key=key), _or_any(make), names, keys()
    )


def programs(*levels: Sequence[str] | None) -> SearchStrategy[Program]:
    """Nested loops, containers and transforms. `program.check()` compares one with plain Python.

    Each level, from the outside in, lists its kinds, or is None for any. The default is three.
    The kinds are scan, static, repeat, while_loop, fixed_point, stack, roll, bank, jit, remat,
    checkify, vmap, grad and jvp.

    >>> from hypothesis import find
    >>> from funcnets.testing import strategies
    >>> program = find(strategies.programs(["grad"], ["scan"]), lambda _: True)
    >>> program
    Program('grad', body=Program('scan'))
    """
    if not all(set(kinds or ()) <= set(KINDS) for kinds in levels):
        raise ValueError(f"Each level is a list of some of {list(KINDS)}, but they are {levels}.")

    def one(kinds: Sequence[str] | None) -> SearchStrategy[Program]:
        return st.builds(
            Program,
            st.sampled_from(kinds or list(KINDS)),
            n=st.sampled_from([2, 1, 3, 0] + [5] * (len(levels) in (1, 2))),
            traced=st.booleans(),
            closed=st.booleans(),
            reverse=st.booleans(),
            keyed=st.booleans(),
            remat=st.sampled_from([False, True, "nested", "policy", "offload"]),
            unroll=st.sampled_from([1, 2]),
            grad_steps=st.sampled_from([None, 1, 2, 0]),
        )

    def nest(parts: tuple[Program, ...]) -> Program:
        return dataclasses.replace(parts[0], body=nest(parts[1:])) if parts[1:] else parts[0]

    return st.tuples(*map(one, levels or [None] * 3)).map(nest)


def _or_any(make: Make | None) -> SearchStrategy[Make]:
    return makers() if make is None else st.just(make)
