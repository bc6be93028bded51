"""Makes pytrees of random arrays: in one program that compiles quickly, or one for each example."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import jax.extend.random
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray, PyTree

from ..tree import Skeleton, fingerprint, platform_of, split
from ._arrays import sliced_type
from ._cache import compile_once, is_staging
from ._interpret import as_array
from ._program import Program, trace
from ._threefry import run_with_fused_bits

_SMALL = 2**20


class TreeTrace(NamedTuple):
    """A traced function that returns a pytree."""

    program: Program
    consts: list[Any]
    skeleton: Skeleton

    def __call__(self, *arguments: Array) -> PyTree:
        return self.skeleton.fill(self.program(*self.consts, *arguments))

    def meaning(self) -> Hashable:
        # Not the objects among its settings: the marker of a StateIndex is new in each call.
        settings = tuple(_numbers_and_strings(fingerprint(self.skeleton)))
        return self.program.identity(), fingerprint(self.consts), settings


def _numbers_and_strings(nested: object) -> Iterator[object]:
    if isinstance(nested, tuple):
        yield from itertools.chain.from_iterable(map(_numbers_and_strings, nested))
    elif isinstance(nested, (int, str, bytes)):
        yield nested


def trace_example(f: Callable[..., PyTree], arrays: object) -> TreeTrace:
    """`f` on one example of each array."""
    program, consts, skeleton = trace(lambda *x: split(f(*x)), *jax.tree.map(sliced_type, arrays))
    return TreeTrace(program, consts, skeleton)


def for_each(f: Callable[..., PyTree], *arrays: PyTree) -> PyTree:
    """`eqx.filter_vmap(f)(*arrays)`, but each example draws the numbers that it would alone."""
    return map_examples(trace_example(f, arrays), jax.tree.leaves(arrays))


def map_examples(f: TreeTrace, arrays: list[Array]) -> PyTree:
    program = functools.partial(f.program, *f.consts)
    if vmaps_exactly(v.aval for eqn in f.program.equations() for v in eqn.invars):
        return f.skeleton.fill(jax.vmap(program)(*arrays))
    return f.skeleton.fill(jax.lax.map(lambda x: program(*x), arrays))


def vmaps_exactly(types: Iterable[Any]) -> bool:
    """Whether each key among these gives the same numbers under `vmap` as alone, as rbg's don't."""
    is_key = lambda t: jnp.issubdtype(getattr(t, "dtype", bool), jax.dtypes.prng_key)
    return all(t.dtype == jax.random.key_dtype("threefry2x32") for t in types if is_key(t))


def initialise(make: Callable[[], PyTree]) -> PyTree:
    """`make()`, as one program that is quick to compile."""
    program, consts, skeleton = trace(lambda: split(make()))
    if is_staging():
        return skeleton.fill(program(*consts))
    # It runs now, so its platform is known. Code that runs once on little data is not worth
    # optimising.
    is_for_cpu = platform_of(consts) == "cpu"
    is_small = sum(math.prod(t.shape) for t in program.out_types) <= _SMALL
    run = functools.partial(run_with_fused_bits, program.jaxpr) if is_for_cpu else program
    options = {"xla_backend_optimization_level": 0} if is_for_cpu and is_small else None
    settings = "initialise", is_for_cpu
    arrays = compile_once(run, [program], settings, consts, compiler_options=options)(*consts)
    return skeleton.fill(map(as_array, arrays))


def silent_key() -> PRNGKeyArray:
    """A key from which every draw gives one number, whatever the shape."""
    return jax.random.key(0, impl=_SILENT)


_SILENT = jax.extend.random.define_prng_impl(
    key_shape=(1,),
    seed=lambda _: jnp.zeros(1, jnp.uint32),
    split=lambda key, shape: jnp.broadcast_to(key, (*shape, 1)),
    random_bits=lambda _, bits, shape: jnp.full(shape, 2 ** (bits - 1), f"uint{bits}"),
    fold_in=lambda key, _: key,
    name="silent",
    tag="silent",
)
