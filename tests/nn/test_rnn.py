"""An RNN with keys, resets and pytrees equals the Python loop over its steps."""

import equinox as eqx
import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import example, given, settings
from hypothesis import strategies as st

import funcnets as fn
from funcnets.testing import assert_close

from ..reference import KEY, normal

TIME = 4


class Noisy(eqx.Module):
    w: jax.Array

    def initialize_carry(self, shapes):
        return jnp.ones(shapes["x"])

    def __call__(self, h, inputs, key):
        noise = jax.random.normal(key, h.shape)
        h = jnp.tanh(self.w * h + jnp.log(inputs["x"] ** 2) * inputs["gain"] + noise)
        return h, {"h": h, "size": (h**2).sum(-1)}


def in_python(cell, inputs, carry, lengths, resets, reverse):
    """One example at a time, each on the whole batch, whose shape decides the noise."""
    inputs, examples = jax.tree.map(jnp.nan_to_num, inputs), []
    for b, n in enumerate(lengths):
        h, ys = carry, [{"h": jnp.zeros(3), "size": 0.0}] * TIME
        for t in reversed(range(n)) if reverse else range(n):
            if t + reverse < n and resets[b][t + reverse]:
                h = jnp.ones_like(h)
            x = jax.tree.map(lambda x, b=b, t=t: jnp.stack([x[b, t]] * 2), inputs)
            h, y = cell(h, x, jax.random.fold_in(KEY, t))
            ys[t] = jax.tree.map(lambda y, b=b: y[b], y)
        examples.append((h[b], jax.tree.map(lambda *ys: jnp.stack(ys), *ys)))
    return jax.tree.map(lambda *xs: jnp.stack(xs), *examples)


pairs = lambda strategy: st.tuples(strategy, strategy)


@settings(max_examples=3)
@given(pairs(st.integers(0, TIME)), pairs(st.tuples(*[st.booleans()] * TIME)), st.booleans())
@example((4, 2), ((True, False, True, False), (False, True, True, False)), True)
@example((3, 0), ((True, False, True, False), (False,) * 4), False)
def test_keys_resets_and_pytrees(lengths, resets, reverse):
    real = (np.arange(TIME) < np.array(lengths)[:, None])[..., None]
    inputs = {"x": jnp.where(real, normal(0, 2, TIME, 3), jnp.nan), "gain": normal(1, 2, TIME, 1)}
    options = {"seq_lengths": np.array(lengths), "resets": np.array(resets), "key": KEY}

    def ours(cell, carry):
        rnn = fn.nn.RNN(cell, return_carry=True, reverse=reverse, keep_order=True)
        return rnn(inputs, initial_carry=carry, **options)

    def with_gradient(f):
        out, pull = jax.vjp(f, Noisy(normal(2, 2, 3)[:1]), normal(3, 2, 3))
        return out, pull(out)

    plain = lambda cell, carry: in_python(cell, inputs, carry, lengths, resets, reverse)
    assert_close(*(jax.jit(with_gradient, static_argnums=0)(f) for f in (ours, plain)))


def test_packed_sequences_equal_their_parts_in_both_directions():
    rnns = (fn.nn.RNN(fn.nn.LSTMCell(2, 3, key=key)) for key in jax.random.split(KEY))
    both, x = fn.nn.Bidirectional(*rnns), normal(0, 4, 2)
    assert_close(both(x, resets=np.arange(4) == 2), jnp.concatenate(both(x.reshape(2, 2, 2))))


def test_a_subclass_of_our_cell_keeps_its_own_call():
    class Doubled(fn.nn.GRUCell):
        def __call__(self, h, x):
            h, y = super().__call__(h, x)
            return h, 2 * y

    run = lambda kind: fn.nn.RNN(kind(2, 3, key=KEY))(normal(0, 4, 2))
    assert_close(run(Doubled), 2 * run(fn.nn.GRUCell))


@pytest.mark.parametrize("name", ["LSTM", "ConvLSTM", "NNX"])
def test_wrapped_flax_cells(name):
    x, lengths = normal(0, 2, TIME, *[5] * (name == "ConvLSTM"), 3), jnp.array([TIME, 2])
    if name == "NNX":
        cell = nnx.GRUCell(3, 2, rngs=nnx.Rngs(0))
        expected, wrapped = nnx.RNN(cell, rngs=nnx.Rngs(0))(x), fn.flax.wrap(cell)
    else:
        cell = linen.LSTMCell(2) if name == "LSTM" else linen.ConvLSTMCell(2, (3,))
        expected, variables = linen.RNN(cell).init_with_output(KEY, x)
        wrapped = fn.flax.wrap(cell, {"params": variables["params"]["cell"]})
    assert_close(fn.nn.RNN(wrapped)(x, seq_lengths=lengths), expected.at[1, 2:].set(0))


def test_mistakes():
    rnn, x = fn.nn.RNN(Noisy(jnp.ones(()))), jnp.ones((2, TIME, 3))
    gru = fn.nn.RNN(fn.nn.GRUCell(3, 4, key=KEY))
    for message, call in {
        "without features": lambda: rnn({"x": x, "gain": x[..., 0]}, key=KEY),
        "`resets` must be boolean": lambda: rnn({"x": x}, resets=jnp.ones((2, TIME), int)),
        "leading axis for layers": lambda: gru(x, initial_carry=jnp.zeros((1, 2, 4))),
        "takes one array": lambda: gru((x, x)),
        "once it is wrapped": lambda: fn.nn.RNN(linen.GRUCell(4)),
        "needs a random key": lambda: rnn({"x": x, "gain": x}),
    }.items():
        with pytest.raises((ValueError, TypeError), match=message):
            call()


def test_a_cell_without_a_fitting_initialize_carry_is_told_what_it_needs():
    class Bare(eqx.Module):
        def __call__(self, carry, x):
            return carry + x, x

    class AsInFlax(Bare):
        def initialize_carry(self, key, input_shape):
            return jnp.zeros(input_shape)

    class Unbatched(Bare):
        def initialize_carry(self, input_shape):
            return jnp.zeros((1, input_shape[-1]))

    with pytest.raises(TypeError, match="what `initialize_carry` returns"):
        fn.nn.RNN(Unbatched())(jnp.ones((2, 3, 4)))
    for cell in Bare(), AsInFlax():
        with pytest.raises(TypeError, match=r"initialize_carry\(input_shape\)"):
            fn.nn.RNN(cell)(jnp.ones((2, 3, 4)))
