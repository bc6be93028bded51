"""Checks one kind of layer: stacked, against unrolled."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import hypothesis
import jax
import jax.numpy as jnp
from hypothesis import strategies as st
from jaxtyping import Array, PRNGKeyArray, PyTree

from ..containers.stack import Stack
from ..engine import check_count, key_first
from ..tracing import trace
from ..tree import first_difference, has_statistics, outline, show_path, split
from . import strategies, unrolled
from ._assertions import assert_close, compilations, tolerance


def settings(examples: int, shrink: bool = True) -> hypothesis.settings:
    """Repeatable, and with no limit on time, since most of it goes to compiling."""
    phases = [
        phase
        for phase in hypothesis.Phase
        if phase.name in ("explicit", "generate", *["shrink"] * shrink)
    ]
    return hypothesis.settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        phases=phases,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),  # pyright: ignore[reportArgumentType]
    )


def check_layer(
    make: Callable[..., object],
    example_input: PyTree,
    *args: object,
    examples: int = 8,
    rtol: float | None = None,
    **kwargs: object,
) -> None:
    """Asserts that `fn.Stack(make, n, key=key)` acts as the list of its layers does.

    For several depths, keys and remat options it compares the layers, each step's output, running
    statistics, gradients and `vmap`, and checks that an equal stack compiles nothing. `args` and
    `kwargs` go to every layer. `rtol` is by default the `tolerance` of the narrowest type that the
    layer computes in. A failure names the first step and leaf that differ, in the smallest example.

    >>> fn.testing.check_layer(lambda key: fn.nn.Linear(4, 4, key=key), jnp.ones(4), examples=1)
    """
    check_count(examples, "examples", 1)
    Stack(make, 1, key=jax.random.key(0))  # for its errors, such as a layer in place of `make`
    if not any(map(eqx.is_inexact_array, jax.tree.leaves(example_input))):
        raise TypeError(
            "`example_input` must hold a floating-point array, as a layer's output does."
        )

    @settings(examples)
    @hypothesis.given(
        depth=st.sampled_from([2, 1, 3, 5]),
        seed=st.integers(0, 99),
        options=strategies.loop_options(),
    )
    def stacked_equals_unrolled(depth: int, seed: int, options: dict[str, object]) -> None:
        check_once(key_first(make), example_input, depth, seed, options, rtol, *args, **kwargs)

    stacked_equals_unrolled()


def check_once(
    make: Callable[..., Any],
    x: PyTree,
    depth: int,
    seed: int,
    options: dict[str, Any],
    rtol: float | None,
    /,
    *args: object,
    **kwargs: object,
) -> None:
    build_key, key, other_key = jax.random.split(jax.random.key(seed), 3)
    layers = [make(k) for k in jax.random.split(build_key, depth)]
    stack, stateful = Stack(make, depth, key=build_key, **options), has_statistics(layers[0])
    call = lambda layer, x, key: unrolled.call(layer, x, key, *args, **kwargs)
    if rtol is None:
        rtol = max(
            tolerance(t, 25 * depth) for t in _float_types(lambda: call(layers[0], x, key), x)
        )

    def close(actual: object, expected: object, name: str) -> None:
        floats = (a for a in jax.tree.leaves(expected) if eqx.is_inexact_array(a))
        # Leaves that are zero but for rounding are held to the size of the others.
        scale = min(1.0, max((float(abs(a).max(initial=0)) for a in floats), default=1.0))
        assert_close(actual, expected, rtol, scale=scale, name=name)

    def same(actual: Any, expected: Any, name: str) -> None:
        for i in range(depth):
            close(actual[i], expected[i], name.format(i))

    def stacked(stack: Stack[object], x: PyTree) -> tuple[PyTree, Any]:
        out = (stack.update if stateful else stack)(x, *args, key=key, **kwargs)
        return out if stateful else (out, stack)

    def python(layers: list[object], x: PyTree) -> tuple[PyTree, list[Any]]:
        def step(x: PyTree, layer: PyTree, key: PRNGKeyArray) -> Any:
            x, layer = call(layer, x, key) if stateful else (call(layer, x, key), layer)
            return x, (x, layer)

        return unrolled.scan(step, x, layers, key=key)

    def gradient(run: Any) -> Any:
        return eqx.filter_grad(lambda pair: total(run(*pair)[0]))

    same(stack, layers, "As built, layer {}")
    outputs, updated = zip(*python(layers, x)[1], strict=True)
    activations = stack.activations(x, *args, key=key, **kwargs)
    steps = [jax.tree.map(lambda y, i=i: y[i], activations) for i in range(depth)]
    same(steps, outputs, "In step {}, the output")
    same(stacked(stack, x)[1], updated, "After the call, layer {}")

    by_stack, by_x = (compiled := eqx.filter_jit(gradient(stacked)))((stack, x))
    by_layers, expected = gradient(python)((layers, x))
    same(
        [eqx.filter(g, eqx.is_inexact_array) for g in by_stack],
        by_layers,
        "The gradient of layer {}",
    )
    close(by_x, expected, "The gradient of the input")

    inputs = x, jax.tree.map(lambda a: a / 2 if eqx.is_inexact_array(a) else a, x)
    batched = eqx.filter_vmap(lambda x: stacked(stack, x)[0])(unrolled.stacked(inputs))
    expected = unrolled.stacked([python(layers, x)[0] for x in inputs])
    close(batched, expected, "Under vmap, the output")

    other = Stack(make, depth, key=other_key, **options)
    with compilations() as events:
        compiled((other, x))
    if events:
        cause = "it holds a new function or object each time. Define that outside `make`"
        if found := first_difference(outline(stack[0]), outline(other[0])):
            cause = f"{show_path('layer', found.path)} is {found.left}, then {found.right}"
        raise AssertionError(f"A second stack from `make` compiles again: {cause}.")


def _float_types(f: Callable[[], PyTree], x: PyTree) -> set[Any]:
    """Those of `x`, and all that `f` computes in."""
    equations = trace(lambda: split(f())).program.equations()
    found = [*jax.tree.leaves(x), *(v.aval for eqn in equations for v in eqn.outvars)]
    dtypes = {t.dtype for t in found if hasattr(t, "dtype")}
    return {jnp.result_type(dtype) for dtype in dtypes if jnp.issubdtype(dtype, jnp.inexact)}


def total(tree: PyTree) -> Array:
    """A scalar that depends on every float, each in its own way."""
    leaves = [x for x in jax.tree.leaves(tree) if eqx.is_inexact_array(x) or type(x) is float]
    terms = (jnp.sin(jnp.ravel(x).real.astype(float) + jnp.arange(jnp.size(x))) for x in leaves)
    return sum((term.sum() for term in terms), jnp.zeros(()))
