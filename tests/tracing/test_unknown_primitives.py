"""Wherever a trace is read by its primitives' names, an unknown one costs time or raises."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

import funcnets as fn
from funcnets.testing import assert_close, unrolled
from funcnets.tracing import end_of_raising, makes_ref, trace

from ..reference import KEY, normal

strange_p = Primitive("strange")
strange_p.def_impl(lambda x, *, by: x * by)
strange_p.def_abstract_eval(lambda x, *, by: x)
mlir.register_lowering(strange_p, mlir.lower_fun(lambda x, *, by: x * by, multiple_results=False))
ad.deflinear2(strange_p, lambda ct, _, *, by: [strange(ct, by)])
batching.defvectorized(strange_p)


def strange(x, by=1.0):
    return strange_p.bind(x, by=by)


def test_the_cache_tells_its_parameters_apart():
    assert [fn.repeat(lambda x, by=by: strange(x, by), 1.0, 3) for by in (2.0, 3.0)] == [8, 27]


def test_remat_and_patches():
    def run(scan, xs):
        write = lambda row, h: strange(jax.lax.dynamic_update_slice(row, h[None], (1,)), 2.0)
        step = lambda h, row: (jnp.tanh(jnp.exp(strange(h * row[0], 0.5))), write(row, h))
        h, rows = scan(step, jnp.float32(1), xs)
        return h + sum(rows).sum()

    plain = lambda f, init, xs: unrolled.scan(f, init, list(xs))
    both = lambda scan: jax.value_and_grad(lambda xs: run(scan, xs))(normal(0, 4, 3))
    assert_close(both(fn.scan), both(plain))


def test_shared_weights():
    def run(fold, w):
        step = lambda h, x: jnp.tanh(strange(h, 0.5) @ strange(w, 2.0) + x)
        return fold(step, normal(1, 2, 128), normal(2, 4, 2, 128)).sum()

    both = lambda fold: jax.value_and_grad(lambda w: run(fold, w))(normal(0, 128, 128) / 11)
    assert_close(both(fn.fold), both(unrolled.fold), length=50)


def test_building():
    make = lambda key: strange(jax.random.normal(key, (2,)), 3.0)
    assert_close(fn.Stack(make, 4, key=KEY), list(map(make, jax.random.split(KEY, 4))))


@pytest.mark.parametrize("sparse", [False, True])
def test_a_bank_that_is_looked_up_through_it(sparse):
    bank = fn.Bank.of(dict.fromkeys("abcdefgh", jnp.ones(2)))
    loss = lambda bank, id: jax.tree.map(lambda x: strange(x, 2.0), bank)[id].sum()
    end = fn.Trainer(bank, optax.sgd(1.0), loss, sparse=sparse).fit(["b", "c", "b"], progress=False)
    assert [x[0] for x in end.model.values()] == [1, -3, -1, 1, 1, 1, 1, 1]


def test_an_optimiser_that_sums_across_layers_through_it():
    def normalise(gradients, _):
        total = sum(strange(x.sum(), i + 1.0) for i, x in enumerate(jax.tree.leaves(gradients)))
        return jax.tree.map(lambda x: strange(x, -1.0) / total, gradients)

    layers, optimiser = list(normal(0, 6, 2)), optax.stateless(normalise)
    loss = lambda layers: sum(jnp.exp(x).sum() for x in layers)
    actual = fn.Trainer(fn.Stack.of(layers), optimiser, loss).step()[0].model
    assert_close(actual, unrolled.train(optimiser, layers, loss, [()]))


def test_a_padded_bank_under_an_optimiser_that_hides_a_size_in_it():
    bank = fn.Bank.of({"a": jnp.ones(2), "b": jnp.ones(3)}).padded()
    scale = lambda by: optax.stateless(lambda g, _: jax.tree.map(lambda x: strange(x, by(x)), g))
    fn.Trainer(bank, scale(lambda x: 0.5), lambda bank: 0.0)
    with pytest.raises(ValueError, match="depend on the size"):
        fn.Trainer(bank, scale(lambda x: 1 / x.size), lambda bank: 0.0)


def test_a_fixed_point_that_may_carry_an_input_through_it():
    solve = lambda x: fn.fixed_point(lambda z: (z[0] / 2 + z[1], strange(z[1])), (0.0, x)).value[0]
    assert_close(solve(jnp.float32(1)), jnp.float32(2), 1e-4)
    with pytest.raises(NotImplementedError, match="primitives that funcnets does not know"):
        jax.grad(solve)(1.0)


def test_it_may_raise_and_ordinary_layers_do_not():
    last = lambda f, *args: end_of_raising(trace(lambda *x: ([f(*x)], None), *args).program)
    assert last(lambda x: jnp.sin(jax.jit(strange)(jnp.cos(x))), 1.0) == 2
    searches = lambda x: jnp.searchsorted(x, x) + jnp.nonzero(x, size=2)[0] + jnp.frexp(x)[1]
    assert last(lambda x: jnp.einsum("i,j", searches(x), jnp.ldexp(x, 2)), jnp.ones(2)) == 0
    layers = fn.nn.Sequential(
        fn.nn.Embed(9, 4, key=KEY),
        fn.nn.Conv(4, 4, 3, key=KEY),
        fn.Stack(lambda key: fn.nn.MultiHeadAttention(2, 4, key=key), 3, key=KEY),
        fn.nn.RNN(fn.nn.GRUCell(4, 4, key=KEY)),
        *(fn.nn.LayerNorm(4), jax.nn.gelu, fn.nn.Dropout(0.5), jax.nn.log_softmax),
    )
    optimiser = optax.chain(optax.clip_by_global_norm(1.0), optax.contrib.muon(0.1))
    start = fn.Trainer(layers, optimiser, lambda m, x, key: m(x, key=key).mean(), key=KEY)
    assert last(lambda x: start.step(x)[0].model[0].embedding, np.ones((2, 5), np.int32)) == 0


def test_a_reference_is_found_in_any_call():
    def body(x):
        jax.new_ref(x)[...] = x
        return x + 1

    loop = lambda x: ([jax.lax.while_loop(lambda x: x < 3, body, x)], None)
    assert makes_ref(trace(loop, 1.0).program.jaxpr)
