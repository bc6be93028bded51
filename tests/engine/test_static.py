import einops
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import funcnets as fn
from funcnets.testing import assert_close, unrolled

from ..reference import KEY, code_size, normal, scratch_bytes


def test_the_body_sees_each_distinct_value_once():
    values = ["a", 3, (1, 2), jnp.sin, [1, 2], {"b": [1]}, None, 1, 1.0, True, 0.0, -0.0, (1.0, 2)]
    seen = []
    fn.fold(lambda c, value: seen.append(value), None, fn.Static([*values, [1, 2], *values]))
    assert list(map(repr, seen)) == list(map(repr, values))


def test_fresh_lambdas_count_as_one_value_when_they_hold_the_same():
    times = lambda k: lambda x: x * k
    seen = []
    f = lambda x, g: seen.append(g) or g(x)
    assert fn.fold(f, jnp.ones(()), fn.Static(map(times, [2, 3, 2, 3, 2]))) == 72
    assert len(seen) == 2


def test_beside_stacks_arrays_and_other_statics():
    stack = fn.Stack(lambda key: fn.nn.Linear(3, 3, key=key), 6, key=KEY)
    patterns, signs = ["a b -> b a", "a b -> a b"] * 3, [1, 1, -1] * 2
    f = lambda x, s: s[1](einops.rearrange(x, s[0])) * s[2] + s[3]
    steps = list(zip(patterns, stack, signs, normal(0, 6), strict=True))
    ours = fn.fold(f, normal(1, 3, 3), (fn.Static(patterns), stack, fn.Static(signs), normal(0, 6)))
    assert_close(ours, unrolled.fold(f, normal(1, 3, 3), steps))


def test_values_that_hold_parameters_get_gradients():
    def run(w):
        first, second = (lambda x: x * w[0]), (lambda x: x + w[1])
        return fn.fold(lambda x, g: g(x), 1.0, fn.Static([first, second] * 3))

    # ((a + b) a + b) a + b at a = 2, b = 1
    assert jax.grad(run)(jnp.array([2.0, 1.0])).tolist() == [17, 7]


def test_outputs_are_promoted_as_by_jnp_stack():
    _, ys = fn.scan(lambda c, value: (c, value), None, fn.Static([1, 2.5, True] * 3))
    assert ys.tolist() == [1, 2.5, 1] * 3


def test_the_carry_may_change_structure():
    def f(skips, action):
        return [*skips, 2 * skips[-1]] if action == "down" else [*skips[:-2], skips[-2] + skips[-1]]

    assert fn.fold(f, [jnp.ones(())], fn.Static(["down", "down", "up", "up"])) == [7]


def resize(x, size):
    return jnp.tanh(jax.image.resize(x, (size, size), "linear"))


SCHEDULES = {
    "alternating": lambda n: [4, 8] * n,
    "runs": lambda n: [4] * n + [8] * n + [16] * n,
    "random": lambda n: [
        4,
        4,
        6,
        6,
        8,
        8,
        4,
        8,
        6,
        4,
        *np.random.default_rng(0).choice([4, 6, 8], n).tolist(),
    ],
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_code_grows_with_distinct_values_not_steps(name):
    run = lambda n: lambda x: fn.fold(resize, x, fn.Static(SCHEDULES[name](n))).sum()
    x = normal(0, 4, 4)
    assert code_size(jax.grad(run(5000)), x) <= 1.1 * code_size(jax.grad(run(20)), x)
    python = lambda x: unrolled.fold(resize, x, SCHEDULES[name](20)).sum()
    assert_close(jax.value_and_grad(run(20))(x), jax.value_and_grad(python)(x))


@pytest.mark.parametrize("batched", [False, True])
def test_only_the_branch_taken_runs(batched):
    ran = []

    def f(x, name):
        jax.debug.callback(lambda: ran.append(name), ordered=True)
        return x + len(name)

    names = np.random.default_rng(0).choice(["a", "bb", "ccc", "dddd"], 500).tolist()
    run = lambda x: fn.fold(f, x, fn.Static(names))
    out = jax.jit(jax.vmap(run) if batched else run)(jnp.zeros(2))
    jax.effects_barrier()
    assert ran == names and out[0] == len("".join(names))


def test_gradient_memory_does_not_multiply_by_the_branches():
    def memory(branches):
        # Each branch has residuals of its own shape, so a switch could not share their storage.
        f = lambda x, k: x.at[k:].set(jnp.sin(jnp.tanh(x[k:])))
        run = lambda x: fn.fold(f, x, fn.Static([i % branches for i in range(256)])).sum()
        return scratch_bytes(jax.grad(run), jnp.ones(1000))

    assert memory(16) < 1.2 * memory(2) < 1.5 * 256 * 4000


def test_static_passes_through_plain_jit():
    run = jax.jit(lambda values: fn.fold(lambda x, k: x * len(k), 1.0, values))
    assert [run(fn.Static(v)) for v in ([[1, 2]] * 3, [[1, 2, 3]] * 3)] == [8, 27]
