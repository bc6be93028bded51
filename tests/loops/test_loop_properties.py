"""Every loop equals the Python loop in its docstring, in values and in gradients."""

import equinox as eqx
import jax
import jax.numpy as jnp
from hypothesis import given
from hypothesis import strategies as st

import funcnets as fn
from funcnets.testing import assert_close, unrolled
from funcnets.testing._check import total
from funcnets.testing._layers import WIDTH, Noisy

from .. import strategies as some
from ..reference import KEY, normal
from ..strategies import numbers_as_arrays, transformed


def noise(key):
    return 0.0 if key is None else jax.random.uniform(key)


@given(some.makers, some.lengths, some.keys, st.booleans(), some.speed_options, some.nestings)
def test_scan_under_transforms(make, n, key, reverse, options, nesting):
    layers = [make(k) for k in jax.random.split(KEY, max(n, 1))]
    stack, data = fn.Stack.of(layers)[:n], normal(0, n, WIDTH)

    def program(loop):
        def run(w):
            def f(carry, x, key=None):
                h = unrolled.call(x["layer"], carry["h"] * w + x["data"] + noise(key), KEY)
                h = jnp.tanh(unrolled.call(carry["module"], h, KEY))
                new = {**carry, "h": h, "sum": carry["sum"] + h.sum(), "count": carry["count"] + 1}
                return new, (h, carry["count"])

            carry, ys = loop(f, {"h": w, "sum": 0.0, "count": 0, "module": layers[0]}, data * w[0])
            return numbers_as_arrays((carry["h"], carry["sum"], carry["count"])), ys

        return transformed(run, nesting)(normal(1, WIDTH))

    def ours(f, init, data):
        return fn.scan(f, init, {"layer": stack, "data": data}, key=key, reverse=reverse, **options)

    def python(f, init, data):
        xs = [{"layer": layers[i], "data": data[i]} for i in range(n)]
        carry, ys = unrolled.scan(f, init, xs, key=key, reverse=reverse)
        return carry, unrolled.stacked(ys) if n else (jnp.zeros((0, WIDTH)), jnp.zeros(0, int))

    assert_close(program(ours), program(python))


scalars = st.sampled_from([0.5, 1, True])
dtypes = st.sampled_from([jnp.float32, jnp.bfloat16, jnp.float16, jnp.int32, jnp.complex64])
arrays = st.builds(lambda s, d: jnp.full(s, 2, d), st.sampled_from([(), (2,), (1, 3)]), dtypes)
weak_arrays = st.just(jnp.full(2, 0.5))
carries = fn.testing.strategies.pytrees(scalars | arrays | weak_arrays)


@given(carries, dtypes, some.lengths.filter(bool), st.booleans(), some.speed_options)
def test_any_carry_is_promoted_as_in_python(init, dtype, n, reverse, options):
    # Quarters and small integers are exact in every dtype here, so no rounding can differ.
    xs = (jnp.arange(n) % 3).astype(dtype)

    def run(loop, xs):
        f = lambda carry, x: (jax.tree.map(lambda c: c + x, carry), jax.tree.map(jnp.square, carry))
        return loop(f, xs)

    def python(f, xs):
        carry, ys = unrolled.scan(f, init, list(xs), reverse=reverse)
        return carry, unrolled.stacked(ys)

    ours = lambda f, xs: fn.scan(f, init, xs, reverse=reverse, **options)
    assert_close(run(ours, xs), run(python, xs))
    if jnp.issubdtype(dtype, jnp.floating):
        gradient = lambda loop: jax.grad(lambda xs: total(run(loop, xs)[0]))(xs)
        assert_close(gradient(ours), gradient(python))


@given(
    some.makers,
    some.lengths,
    st.none() | st.integers(0, 8),
    some.keys,
    st.booleans(),
    some.speed_options,
    some.nestings,
)
def test_repeat(make, n, grad_steps, key, reverse, options, nesting):
    def program(repeat, **options):
        def run(module, x):
            f = lambda h, key=None: jnp.tanh(unrolled.call(module, h + x + noise(key), KEY))
            return repeat(f, x, n, grad_steps=grad_steps, key=key, reverse=reverse, **options)

        module, x = make(KEY), normal(0, WIDTH)
        by_module = eqx.filter_grad(lambda module: total(run(module, x)))(module)
        return by_module, transformed(lambda x: run(module, x), nesting)(x)

    assert_close(program(fn.repeat, **options), program(unrolled.repeat))


OPERATIONS = {
    "scale": lambda x, w: x * w,
    "wave": lambda x, w: jnp.sin(x + w),
    "grow": lambda x, w: jnp.concatenate([x, w * x])[:4],
    "shrink": lambda x, w: x[:2] + w,
}


@given(
    st.lists(st.sampled_from(list(OPERATIONS)), min_size=1, max_size=4),
    st.integers(1, 5),
    st.lists(st.sampled_from(list(OPERATIONS)), max_size=4),
    some.keys,
    st.booleans(),
    some.speed_options,
    some.nestings,
)
def test_static_values_and_changing_shapes(period, repeats, tail, key, reverse, options, nesting):
    names = period * repeats + tail

    def program(loop):
        def run(w):
            def f(x, step, key=None):
                x = OPERATIONS[step[0]](x, step[1] * w[0]) + noise(key)
                return x, x.sum()

            return loop(f, w[:1], jnp.cos(jnp.arange(len(names)) + w[1]))

        return transformed(run, nesting)(normal(0, 2))

    def ours(f, init, ws):
        return fn.scan(f, init, (fn.Static(names), ws), key=key, reverse=reverse, **options)

    def python(f, init, ws):
        x, ys = unrolled.scan(f, init, list(zip(names, ws, strict=True)), key=key, reverse=reverse)
        return x, unrolled.stacked(ys)

    assert_close(program(ours), program(python))


def own_scan(stack, x):
    arrays, rebuild = stack.partition()
    body = lambda x, step: (
        unrolled.call(rebuild(step[0]), x, jax.random.fold_in(KEY, step[1])),
        None,
    )
    return jax.lax.scan(body, x, (arrays, jnp.arange(len(stack))))[0]


def own_fori_loop(stack, x):
    body = lambda i, x: unrolled.call(stack[i], x, jax.random.fold_in(KEY, i))
    return jax.lax.fori_loop(0, len(stack), body, x)


@given(
    some.makers,
    some.lengths.filter(bool),
    some.speed_options,
    st.sampled_from([lambda stack, x: stack(x, key=KEY), own_scan, own_fori_loop]),
)
def test_stack_equals_its_list(make, n, options, run):
    stack = fn.Stack(make, n, key=KEY, **options)
    layers = [make(k) for k in jax.random.split(KEY, n)]
    assert_close(stack, layers, rtol=1e-6)
    python = lambda layers, x: unrolled.fold(
        lambda x, f, key: unrolled.call(f, x, key), x, layers, key=KEY
    )
    x = normal(0, WIDTH)
    both = lambda run: eqx.filter_value_and_grad(lambda pair: total(run(*pair)))
    value, (gradient, by_x) = eqx.filter_jit(both(run))((stack, x))
    floats = [eqx.filter(layer, eqx.is_inexact_array) for layer in gradient]
    assert_close((value, (floats, by_x)), both(python)((layers, x)))


@given(st.lists(st.integers(0, 3), min_size=1, max_size=5), st.permutations("abcd"), some.nestings)
def test_bank_equals_its_dict(picks, order, nesting):
    entries = {name: Noisy(jax.random.key(ord(name))) for name in "abcd"}
    names = ["abcd"[i] for i in picks]
    ids = fn.Bank.of(entries).id(names)
    bank = fn.Bank.of({name: entries[name] for name in order})
    scaled = lambda tree, w: jax.tree.map(lambda a: a * w if eqx.is_inexact_array(a) else a, tree)

    def ours(x):
        return jax.jit(lambda bank, ids: bank(ids, x, key=KEY))(scaled(bank, x[0, 0]), ids)

    def python(x):
        own = scaled(entries, x[0, 0])
        return jnp.stack(
            [own[n](x[i], key=jax.random.fold_in(KEY, i)) for i, n in enumerate(names)]
        )

    x = normal(0, len(names), WIDTH)
    assert_close(transformed(ours, nesting)(x), transformed(python, nesting)(x))
