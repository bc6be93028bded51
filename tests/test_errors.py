"""Each mistake gets an error that names the place, the values and the fix."""

import types

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest

import funcnets as fn
from funcnets.testing._layers import Noisy

from .reference import KEY

X = jnp.ones(4)
BANK = fn.Bank.of({"mouse7": jnp.ones(2), "rat": jnp.ones(2), "cat": jnp.ones(2)})


def linear(key=KEY, out=4, **options):
    return fn.nn.Linear(4, out, key=key, **options)


def stack():
    return fn.Stack(linear, 3, key=KEY)


class Forgetful(eqx.Module):
    norm: fn.nn.BatchNorm

    def __call__(self, x):
        return self.norm(x)


def attention(**options):
    return fn.nn.MultiHeadAttention(2, 4, key=KEY, **options)


def toggle(x):
    return x.astype(jnp.bfloat16 if x.dtype == jnp.float32 else jnp.float32)


def trainer(loss, **options):
    return fn.Trainer(linear(), optax.sgd(0.1), loss, **options)


def batch_norm():
    return eqx.nn.BatchNorm(4, "batch", mode="batch")


# name: (mistake, error, what the message must hold)
MISTAKES = {
    "carry shape": (
        lambda: fn.repeat(lambda c: {"h": linear(out=3)(c["h"])}, {"h": jnp.ones((3, 4, 4))}, 3),
        TypeError,
        ["carry['h']", "(3, 4, 4)", "(3, 4, 3)", "output size equal the input size"],
    ),
    "carry structure": (
        lambda: fn.repeat(lambda c: (c[0], X), (X, None), 3),
        TypeError,
        ["carry[1]", "None", "float32 of shape (4,)", "`init`"],
    ),
    "carry keys": (
        lambda: fn.repeat(lambda c: {"b": X}, {"a": X}, 3),
        TypeError,
        ["['a']", "['b']"],
    ),
    "carry static field": (
        lambda: fn.repeat(lambda c: fn.nn.LayerNorm(4, epsilon=0.5), fn.nn.LayerNorm(4), 3),
        TypeError,
        ["carry.epsilon", "1e-06", "0.5"],
    ),
    "carry dtype": (
        lambda: fn.repeat(lambda c: [toggle(c[0])], [X], 5),
        TypeError,
        ["carry[0]", "float32", "bfloat16", "never settles", ".astype("],
    ),
    "carry text": (
        lambda: fn.repeat(lambda c: (c[0], c[1] + "!"), (X, ""), 10**6),
        TypeError,
        ["carry[1]", "never settles", "fn.Static"],
    ),
    "scan without y": (
        lambda: fn.scan(lambda c, x: c, jnp.ones(2), X),
        TypeError,
        ["(carry, y)", "fn.fold"],
    ),
    "outputs": (
        lambda: fn.scan(lambda c, n: (c, {"y": jnp.ones(n)}), None, fn.Static([1, 2])),
        TypeError,
        ["y['y']", "(1,)", "(2,)", "fn.fold"],
    ),
    "lengths": (
        lambda: fn.fold(lambda c, x: c, 0, {"data": X, "layers": stack()}),
        ValueError,
        ["`xs['data']` has 4", "`xs['layers']` has 3", "one entry per step"],
    ),
    "length argument": (
        lambda: fn.fold(lambda c, x: c, 0, fn.Static("ab"), length=3),
        ValueError,
        ["`length` is 3", "`xs` has 2"],
    ),
    "no length": (lambda: fn.fold(lambda c, x: c, 0, None), ValueError, ["length="]),
    "list as xs": (lambda: fn.fold(lambda c, x: c, 0, [1, 2]), ValueError, ["xs[0]", "fn.Static"]),
    "negative n": (lambda: fn.repeat(jnp.sin, X, -1), ValueError, ["`n`", "-1"]),
    "float n": (lambda: fn.repeat(jnp.sin, X, 2.0), TypeError, ["`n`", "integer"]),
    "traced n": (
        lambda: jax.jit(lambda n: fn.repeat(jnp.sin, X, n))(2),
        TypeError,
        ["traced `n`", "max_steps="],
    ),
    "n above the cap": (lambda: fn.repeat(jnp.sin, X, 5, max_steps=4), ValueError, ["4", "is 5"]),
    "no cap": (lambda: fn.while_loop(jnp.any, jnp.sin, X), TypeError, ["max_steps"]),
    "negative cap": (
        lambda: fn.while_loop(jnp.any, jnp.sin, X, max_steps=-1),
        ValueError,
        ["`max_steps`", "-1"],
    ),
    "huge cap": (lambda: fn.fixed_point(jnp.cos, X, max_steps=10**12), ValueError, ["2**30"]),
    "cond gives an array": (
        lambda: fn.while_loop(lambda x: x > 0, jnp.sin, X, max_steps=3),
        TypeError,
        ["bool of shape (4,)", ".any()", "jax.vmap"],
    ),
    "cond gives a number": (
        lambda: fn.while_loop(jnp.sum, jnp.sin, X, max_steps=3),
        TypeError,
        ["float32 of shape ()", "comparison"],
    ),
    "cap hit": (
        lambda: fn.while_loop(lambda c: c[0] < 100, lambda c: [2 * c[0]], [1.0], max_steps=5),
        RuntimeError,
        ["max_steps=5", "32 in `carry[0]`", "throw=False"],
    ),
    "slow fixed point": (
        lambda: fn.fixed_point(lambda z: z / 2, 1.0, rtol=0, atol=1 / 32, max_steps=3),
        RuntimeError,
        ["max_steps=3", "4 times the tolerance", "Anderson"],
    ),
    "diverging fixed point": (
        lambda: fn.fixed_point(lambda z: 2 * z + 1, 0.0),
        RuntimeError,
        ["diverged", "contraction"],
    ),
    "tolerance": (lambda: fn.fixed_point(jnp.cos, X, rtol=-1), ValueError, ["`rtol`"]),
    "solver": (lambda: fn.fixed_point(jnp.cos, X, solver="anderson"), TypeError, ["fn.Anderson()"]),
    "text in a while loop": (
        lambda: fn.while_loop(lambda c: True, lambda c: "after", "before", max_steps=3),
        TypeError,
        ["'before'", "'after'", "only at run time"],
    ),
    "valid per example": (
        lambda: fn.fold(jnp.add, 0.0, X, valid=jnp.array([1, 2])),
        TypeError,
        ["`valid`", "(2,)", "jax.vmap"],
    ),
    "valid too large": (lambda: fn.fold(jnp.add, 0.0, X, valid=5), ValueError, ["4", "is 5"]),
    "roll of no layer": (lambda: fn.roll([jnp.sin, 3]), TypeError, ["layers[1]"]),
    "rolled index": (lambda: fn.roll([jnp.sin])[1], IndexError, ["Index 1"]),
    "remat": (lambda: fn.repeat(jnp.sin, X, 2, remat="all"), ValueError, ["'all'", "'nested'"]),
    "unroll": (lambda: fn.repeat(jnp.sin, X, 2, unroll=0), ValueError, ["`unroll`"]),
    "branch on a counter": (
        lambda: fn.repeat(lambda i: i + 1 if i < 3 else i, 0, 5),
        jax.errors.TracerBoolConversionError,
        ["fn.Static"],
    ),
    "loop key missing": (
        lambda: fn.repeat(lambda x, key: x, X, 2),
        TypeError,
        ["needs a random key"],
    ),
    "loop key unused": (
        lambda: fn.repeat(lambda x: x, X, 2, key=KEY),
        TypeError,
        ["no `key` parameter"],
    ),
    "seed as key": (lambda: fn.repeat(lambda x, key: x, X, 2, key=0), TypeError, ["random.key(0)"]),
    "layer key missing": (lambda: fn.Stack(Noisy, 2, key=KEY)(X), TypeError, ["`Noisy`", "key="]),
    "dropout key missing": (lambda: fn.nn.Dropout(0.1)(X), TypeError, ["key=", "inference_mode"]),
    "build key missing": (
        lambda: fn.Stack(linear, 2),
        TypeError,
        ["key"],
    ),
    "layers, not make": (lambda: fn.Stack([linear()], 1, key=KEY), TypeError, ["Stack.of"]),
    "layer shapes": (
        lambda: fn.Stack.of([linear(), linear(), linear(out=5)]),
        ValueError,
        ["layer.kernel", "(4, 4) in layer 0", "(4, 5) in layer 2", "fn.roll"],
    ),
    "layer settings": (
        lambda: fn.Stack.of([fn.nn.LayerNorm(4), fn.nn.LayerNorm(4, epsilon=0.5)]),
        ValueError,
        ["layer.epsilon", "1e-06", "0.5"],
    ),
    "layer settings that compare equal": (
        lambda: fn.Stack.of([(X, 1), (X, True)]),
        ValueError,
        ["layer[1]", "1 in layer 0", "True in layer 1"],
    ),
    "layer types": (
        lambda: fn.Stack.of([linear(), fn.nn.LayerNorm(4)]),
        ValueError,
        ["a Linear", "a LayerNorm"],
    ),
    "state indices": (
        lambda: fn.Stack.of([batch_norm(), batch_norm()]),
        ValueError,
        ["share statistics", "stack.thread"],
    ),
    "set another shape": (
        lambda: stack().at[0].set(linear(use_bias=False)),
        ValueError,
        ["layer.bias", "None in the new layer"],
    ),
    "raw scan over a stack": (
        lambda: jax.lax.scan(lambda x, layer: (layer(x), None), X, stack()),
        ValueError,
        ["layer.kernel", "stack.partition()"],
    ),
    "raw scan over a square stack": (
        lambda: jax.lax.scan(lambda x, s: (s(x), None), X, fn.Stack(linear, 4, key=KEY)),
        ValueError,
        ["stack.partition()"],
    ),
    "list of layers as xs": (
        lambda: fn.fold(lambda x, f: f(x), X, [linear()]),
        TypeError,
        ["Stack.of"],
    ),
    "a layer, not make": (
        lambda: fn.Stack(linear(), 2, key=KEY),
        TypeError,
        ["a function from a key"],
    ),
    "list of states": (lambda: stack().thread(X, [X, X, X]), TypeError, ["Stack.of(states)"]),
    "no pytree": (
        lambda: fn.scan(lambda c, x: (c, [types.SimpleNamespace(x=x)]), None, X),
        TypeError,
        ["y[0]", "SimpleNamespace", "eqx.Module"],
    ),
    "stack index": (lambda: stack()[3], IndexError, ["Index 3", "3 layers", "-3 to 2"]),
    "stack index array": (lambda: stack()[jnp.int32(-4)], IndexError, ["Index -4"]),
    "stack index float": (lambda: stack()[1.0], TypeError, ["one integer"]),
    "bank position": (lambda: BANK[3], IndexError, ["Index 3", "0 to 2"]),
    "bank negative position": (lambda: BANK[-1], IndexError, ["Index -1", "0 to 2"]),
    "bank name": (lambda: BANK["mouse8"], KeyError, ["'mouse8'", "Did you mean 'mouse7'"]),
    "bank id": (lambda: BANK.id(["cat", "ratt"]), KeyError, ["Did you mean 'rat'"]),
    "foreign id": (lambda: BANK[fn.Bank.of({"x": X}).id("x")], KeyError, ["not among"]),
    "repeated name": (lambda: fn.Bank(linear, ["a", "a"], key=KEY), ValueError, ["'a'", "Rename"]),
    "one string of names": (lambda: fn.Bank(linear, "abc", key=KEY), TypeError, ["['abc']"]),
    "ids and examples": (
        lambda: fn.Bank(linear, ["a"], key=KEY)(["a", "a"], jnp.ones((3, 4))),
        ValueError,
        ["2 ids", "(3, 4)"],
    ),
    "features": (lambda: linear()(jnp.ones((4, 2))), ValueError, ["4 features", "(4, 2)", "last"]),
    "channels first": (
        lambda: fn.nn.Conv(3, 8, (3, 3), key=KEY)(jnp.ones((2, 3, 8, 8))),
        ValueError,
        ["(2, 3, 8, 8)", "channels come first", "jnp.moveaxis(x, 1, -1)"],
    ),
    "no channels": (
        lambda: fn.nn.Conv(1, 8, (3, 3), key=KEY)(jnp.ones((8, 8))),
        ValueError,
        ["x[..., None]"],
    ),
    "strides": (lambda: fn.nn.Conv(1, 8, 3, (2, 2), key=KEY), ValueError, ["`strides`", "(3, 3)"]),
    "padding": (
        lambda: fn.nn.Conv(1, 8, (3, 3), padding="CAUSAL", key=KEY),
        ValueError,
        ["'REFLECT'"],
    ),
    "general axes": (
        lambda: fn.nn.Linear((2, 3), 1, key=KEY)(jnp.ones((3, 2))),
        ValueError,
        ["(2, 3)", "(3, 2)"],
    ),
    "batch of one": (lambda: fn.nn.BatchNorm(4)(X), ValueError, ["no batch", "axis_name"]),
    "statistics in a call": (
        lambda: fn.Stack(lambda key: fn.nn.BatchNorm(2), 2, key=KEY)(jnp.eye(2)),
        TypeError,
        ["stack.update(x)"],
    ),
    "part of the model": (
        lambda: fn.Trainer(
            [fn.nn.BatchNorm(2)], optax.sgd(1), lambda m: fn.Loss(0.0, model=m[0])
        ).step(),
        ValueError,
        ["the whole model"],
    ),
    "full cache": (
        lambda: attention()(
            jnp.ones((2, 4)), attention()(jnp.ones((2, 4)), attention().init_cache((3, 4)))[1]
        ),
        IndexError,
        ["room for 3", "needs 4", "init_cache"],
    ),
    "another layer back": (
        lambda: fn.Stack.of([Forgetful(fn.nn.BatchNorm(4))] * 2).update(jnp.eye(4)),
        TypeError,
        ["Forgetful must return itself", "BatchNorm", "eqx.tree_at"],
    ),
    "statistics in a rolled call": (
        lambda: fn.roll([fn.nn.BatchNorm(4), jnp.sin])(jnp.eye(4)),
        TypeError,
        [".update(x)"],
    ),
    "pair as input": (lambda: linear()(fn.nn.BatchNorm(4)(jnp.eye(4))), TypeError, ["y, norm ="]),
    "norm mask": (lambda: fn.nn.BatchNorm(4)(jnp.eye(4), mask=X > 0), ValueError, ["[..., None]"]),
    "flax option": (
        lambda: fn.nn.BatchNorm(4, use_running_average=True),
        TypeError,
        ["inference="],
    ),
    "int window": (lambda: fn.nn.max_pool(jnp.ones((4, 4, 1)), 2), TypeError, ["(2, 2)"]),
    "additive mask": (lambda: attention()(jnp.eye(4), mask=jnp.eye(4)), TypeError, ["mask > 0"]),
    "boolean bias": (lambda: attention()(jnp.eye(4), bias=jnp.eye(4) > 0), TypeError, ["bool"]),
    "one position per example": (
        lambda: attention(rotary_base=10.0)(jnp.ones((2, 1, 4)), positions=jnp.arange(2)),
        ValueError,
        ["(2,)", "(2, 1)"],
    ),
    "positions unused": (lambda: attention()(jnp.eye(4), positions=X), ValueError, ["rotary_base"]),
    "cached cross-attention": (
        lambda: attention()(jnp.eye(4), jnp.eye(4), cache=attention().init_cache((8, 4))),
        ValueError,
        ["self-attention"],
    ),
    "causal, unequal lengths": (
        lambda: attention()(X[None], jnp.eye(4), is_causal=True),
        ValueError,
        ["1 queries", "4 keys"],
    ),
    "cache without features": (
        lambda: attention().init_cache((2, 9)),
        ValueError,
        ["max_length, 4"],
    ),
    "nothing to adapt": (lambda: fn.nn.add_lora(X, 1, key=KEY), ValueError, ["no `fn.nn.Linear`"]),
    "cache batch": (
        lambda: attention()(jnp.ones((2, 1, 4)), attention().init_cache((3, 4))),
        ValueError,
        ["batch shape (2,)", "init_cache"],
    ),
    "mask without heads": (
        lambda: attention()(jnp.ones((2, 3, 4)), mask=jnp.ones((2, 3, 3), bool)),
        ValueError,
        ["(2, 3, 3)", "(2, 2, 3, 3)", "[:, None, None, :]"],
    ),
    "attention dropout key": (
        lambda: attention(dropout_rate=0.1)(jnp.ones((2, 4))),
        TypeError,
        ["key="],
    ),
    "lora field": (
        lambda: fn.nn.add_lora(attention(), 1, key=KEY, only=["q"]),
        ValueError,
        ["'q'", "'query'"],
    ),
    "lengths of an RNN": (
        lambda: fn.nn.RNN(fn.nn.GRUCell(4, 2, key=KEY))(
            jnp.ones((1, 3, 4)), seq_lengths=jnp.array([4])
        ),
        IndexError,
        ["4", "3 steps"],
    ),
    "rolled as xs": (
        lambda: fn.fold(jnp.add, X, fn.roll([linear()] * 2)),
        TypeError,
        ["Rolled", "Call it"],
    ),
    "which rolled layer": (
        lambda: fn.roll([linear(out=3), jnp.sin, linear()])(X),
        ValueError,
        ["from layer 2"],
    ),
    "token": (lambda: fn.nn.Embed(5, 2, key=KEY)(jnp.array([1, 5])), IndexError, ["Index 5"]),
    "loss shape": (lambda: trainer(lambda m: m(X)).step(), TypeError, ["(4,)", ".mean()"]),
    "loss key missing": (lambda: trainer(lambda m, key: 0.0).step(), TypeError, ["random key"]),
    "loss key unused": (
        lambda: trainer(lambda m: 0.0, key=KEY).step(),
        TypeError,
        ["`key` parameter"],
    ),
    "too long to unroll": (
        lambda: fn.repeat(jnp.sin, X, 10**6, unroll=True),
        ValueError,
        ["10,000", "unroll=8"],
    ),
    "too many static values": (
        lambda: fn.fold(jnp.add, X, fn.Static(range(10**6))),
        ValueError,
        ["2,000", "an array"],
    ),
    "endless nesting": (
        lambda: (f := lambda x: fn.repeat(f, x, 2))(X),
        RecursionError,
        ["16 deep"],
    ),
    "fit without an end": (lambda: trainer(lambda m: 0.0).fit(lambda i: ()), TypeError, ["steps="]),
    "fit on one batch": (lambda: trainer(lambda m: 0.0).fit((X, X)), TypeError, ["in a list"]),
    "nothing to evaluate": (lambda: trainer(lambda m: 0.0).evaluate([]), ValueError, ["used up"]),
    "freeze a part": (lambda: fn.freeze(stack(), stack()[:2]), TypeError, ["lambda m"]),
    "freeze another model": (lambda: fn.freeze(stack(), lambda _: linear()), ValueError, ["given"]),
    "freeze some rows": (
        lambda: fn.freeze(stack(), lambda s: s[0].kernel[:2]),
        ValueError,
        ["kernel", "(2, 4) of (4, 4)"],
    ),
    "freeze the last rows": (
        lambda: fn.freeze(linear(), lambda m: m.kernel[2:]),
        ValueError,
        ["part of `model.kernel`"],
    ),
    "freeze by a mask": (
        lambda: fn.freeze(stack(), lambda s: jax.tree.map(lambda x: x.ndim > 1, s)),
        ValueError,
        ["a mask"],
    ),
    "typo among names": (
        lambda: fn.Trainer(BANK, optax.sgd(1.0), lambda b, i: b(i, X[:2]).sum()).step(
            ["rat", "cut"]
        ),
        KeyError,
        ["Did you mean 'cat'"],
    ),
    "freeze past the end": (lambda: fn.freeze(stack(), lambda s: s[3]), IndexError, ["Index 3"]),
    "all frozen": (
        lambda: fn.Trainer(fn.freeze(stack()), optax.sgd(1.0), lambda m: 0.0),
        ValueError,
        ["unfrozen"],
    ),
    "one state for a bank": (
        lambda: fn.Trainer(BANK, optax.flatten(optax.adam(0.1)), lambda m: 0.0, sparse=True).step(),
        ValueError,
        ["optax.flatten"],
    ),
    "rates that are no pairs": (
        lambda: fn.Trainer(
            BANK, fn.per_layer(optax.sgd(0.1), rates=lambda m: (m, 2)), lambda m: 0.0
        ).step(),
        TypeError,
        ["`rates` must return pairs"],
    ),
    "add twice": (lambda: BANK.add({"rat": jnp.ones(2)}), ValueError, ["'rat'", "bank.at"]),
    "remove a stranger": (lambda: BANK.remove("rats"), KeyError, ["Did you mean 'rat'"]),
    "pad a norm": (
        lambda: fn.Bank.of({"a": fn.nn.LayerNorm(2), "b": fn.nn.LayerNorm(3)}).padded(),
        ValueError,
        ["num_features", "count the zeros"],
    ),
    "save backwards": (lambda: fn.save(stack(), "file"), TypeError, ["fn.save(path, tree)"]),
    "mesh axis": (
        lambda: fn.shard(stack(), jax.make_mesh((1,), ("a",)), "b"),
        ValueError,
        ["no axis 'b'"],
    ),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_mistake(name):
    mistake, kind, phrases = MISTAKES[name]
    with pytest.raises(kind) as caught:
        mistake()
    message = "\n".join([str(caught.value), *getattr(caught.value, "__notes__", [])])
    assert [phrase for phrase in phrases if phrase not in message] == [], message
