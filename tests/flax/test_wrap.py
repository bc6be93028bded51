import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest

import funcnets as fn
from funcnets.testing import assert_close, compilations

from ..reference import KEY, normal
from . import originals, ours

pytestmark = pytest.mark.filterwarnings("ignore:Using .Module.sow:DeprecationWarning")
X = normal(0, 5, 4)


class Block(nn.Module):
    kernel_init: object = nn.initializers.lecun_normal()
    rate: float = 0.0
    normalises: bool = False

    @nn.compact
    def __call__(self, x, train=True):
        x = nn.Dense(4, kernel_init=nn.with_partitioning(self.kernel_init, ("a", "b")))(x)
        self.sow("losses", "size", (x**2).mean())
        x = nn.BatchNorm(not train)(x) if self.normalises else x
        return nn.Dropout(self.rate, deterministic=not train)(jnp.tanh(x))


def linen(key, **options):
    module = Block(nn.initializers.normal(0.3), **options)
    return fn.flax.wrap(module, module.init(key, X))


@pytest.fixture(params=["linen", "nnx"])
def make(request):
    if request.param == "linen":
        return linen
    nnx = request.getfixturevalue("nnx")
    return lambda key, **options: fn.flax.wrap(_nnx_block(nnx)(nnx.Rngs(key), **options))


@functools.cache
def _nnx_block(nnx):
    class Block(nnx.Module):
        def __init__(self, rngs, rate=0.0, normalises=False):
            self.linear = nnx.Linear(4, 4, kernel_init=nnx.initializers.normal(0.3), rngs=rngs)
            self.norm = nnx.BatchNorm(4, rngs=rngs) if normalises else None
            self.dropout, self.squash = nnx.Dropout(rate, rngs=rngs), lambda x: jnp.tanh(x)

        def __call__(self, x):
            x = self.linear(x)
            self.sow(nnx.Intermediate, "size", (x**2).mean())
            return self.dropout(self.squash(self.norm(x) if self.norm else x))

    return Block


def in_flax(wrapped, x):
    module = wrapped.module
    return module.apply(wrapped.variables, x) if isinstance(module, nn.Module) else module(x)


def test_wrapped_modules_in_stacks_banks_and_loops(make):
    layers = [make(key) for key in jax.random.split(KEY, 3)]
    expected = in_flax(layers[2], in_flax(layers[1], in_flax(layers[0], X)))
    assert_close(
        [fn.Stack(make, 3, key=KEY)(X), fn.Stack.of(layers)(X), fn.roll(layers)(X)], [expected] * 3
    )
    bank = fn.Bank.of(dict(zip("abc", layers, strict=True)))
    assert_close(
        bank(["c", "a"], X[:2]), jnp.stack([in_flax(layers[2], X[0]), in_flax(layers[0], X[1])])
    )

    def loops(layer):
        counted = fn.while_loop(
            lambda c: c[0] < 2, lambda c: (c[0] + 1, layer(c[1])), (0, X), max_steps=4
        )
        return (fn.repeat(layer, X, 2, remat=True) + counted.value[1]).sum()

    twice = lambda layer: 2 * in_flax(layer, in_flax(layer, X)).sum()
    assert_close(
        jax.jit(jax.value_and_grad(loops))(layers[0]), jax.value_and_grad(twice)(layers[0])
    )
    z = fn.fixed_point(lambda z: layers[0](z / 2 + X), X).value
    assert_close(in_flax(layers[0], z / 2 + X), z, 1e-3)


def test_equal_modules_do_not_compile_again_and_unequal_ones_do_not_stack(make):
    run, first, second = jax.jit(lambda layer: layer(X)), make(KEY), make(jax.random.key(1))
    run(first)
    with compilations() as events:
        run(second)
    assert not events
    with pytest.raises(ValueError, match="cannot stack"):
        fn.Stack.of([first, make(KEY, rate=0.5)])


def test_dropout_differs_by_layer_and_needs_a_key(make):
    layer = make(KEY, rate=0.5)
    kept = fn.Stack.of([layer] * 2).activations(jnp.ones((50, 4)), key=KEY) != 0
    assert (kept[0] != kept[1]).any() and 0.3 < kept.mean() < 0.7
    with pytest.raises(Exception, match="Pass `key=`"):
        layer(X)
    still = eqx.nn.inference_mode(layer)
    assert_close(still(X, not still.inference) if make is linen else still(X), make(KEY)(X))


def test_a_key_is_linens_dropout_stream():
    layer = linen(KEY, rate=0.5)
    expected = layer.module.apply(layer.variables, X, rngs={"dropout": KEY})
    assert_close([layer(X, key=KEY), layer(X, rngs={"dropout": KEY})], [expected] * 2)


@pytest.mark.parametrize("split", [True, False])
def test_a_stream_of_any_name_is_split_as_the_scan_says(split):
    class Noise(nn.Module):
        @nn.compact
        def __call__(self, carry, _):
            noise = jax.random.normal(self.make_rng("noise"))
            return carry, (noise, self.has_rng("optional"))

    splits = {"params": not split, "noise": split, "optional": True}
    scanned = nn.scan(Noise, split_rngs=splits, length=3)()
    noise, found = fn.flax.wrap(scanned, {}, streams=["optional"])(X, None, key=KEY)[1]
    assert len(set(noise.tolist())) == (3 if split else 1) and found.all()


def test_an_nnx_method_that_changes_the_module_is_refused(nnx):
    class Clipped(nnx.Linear):
        def clip(self):
            self.kernel[...] = self.kernel[...].clip(0, 1)

    for method in (
        fn.flax.wrap(nnx.BatchNorm(4, rngs=nnx.Rngs(0))).eval,
        fn.flax.wrap(Clipped(2, 2, rngs=nnx.Rngs(0))).clip,
    ):
        with pytest.raises(TypeError, match="is pure"):
            method()


def test_statistics_follow_the_batch_and_are_not_trained(make):
    def loss(stack):
        y, stack = stack.update(X)
        return fn.Loss((y**3).sum(), model=stack)

    stack = fn.Stack(lambda key: make(key, normalises=True), 2, key=KEY)
    end = fn.Trainer(stack, optax.adamw(0.1, weight_decay=1.0), loss).step()[0].model
    part = lambda tree, name: next(
        x for p, x in jax.tree.leaves_with_path(tree) if p[-1].key == name
    )
    h = X @ part(stack[0].params, "kernel")
    assert_close(part(end[0].variables["batch_stats"], "var"), 0.99 + 0.01 * h.var(0))
    assert (part(end[0].params, "scale") != 1).all()


def test_other_methods_and_submodules():
    module, variables, z = originals.VAE(), originals.initial("vae"), normal(0, 2, 3)
    wrapped, expected = (
        fn.flax.wrap(module, variables),
        module.apply(variables, z, method="generate"),
    )
    assert_close([wrapped.generate(z), jax.nn.sigmoid(wrapped.decoder(z))], [expected] * 2)
    assert_close(jax.jit(lambda f: f(z))(fn.freeze(wrapped).generate), expected)
    assert not hasattr(wrapped, "missing")


def test_a_linen_decode_cache_in_a_loop():
    (tokens,), module = ours.batch("transformer", 0), originals.Transformer(decode=True)
    wrapped = fn.flax.wrap(module, variables := jax.jit(module.init)(KEY, tokens))
    _, logits = fn.scan(lambda model, token: model(token[:, None])[::-1], wrapped, tokens.T)
    whole = originals.Transformer().apply({"params": variables["params"]}, tokens)
    assert_close(jnp.swapaxes(logits[:, :, 0], 0, 1), whole)


def test_an_nnx_decode_cache_in_a_stack(nnx):
    def make(key, decode=True):
        attention = nnx.MultiHeadAttention(2, 4, decode=decode, rngs=nnx.Rngs(key))
        if decode:
            attention.init_cache((1, 5, 4))
        return fn.flax.wrap(attention)

    stack = fn.Stack(make, 2, key=KEY)
    _, y = fn.scan(lambda stack, x: stack.update(x[None, None])[::-1], stack, X)
    whole = fn.Stack(lambda key: make(key, False), 2, key=KEY)
    assert_close(y[:, 0, 0], whole(X[None], mask=nnx.make_causal_mask(X[None, :, 0]))[0])


def test_two_scans_of_one_linen_class_are_equal():
    def make():
        scanned = nn.scan(
            originals.Block,
            variable_axes={"params": 0},
            split_rngs={"params": True},
            length=2,
            metadata_params={nn.PARTITION_NAME: None},
        )(False)
        return fn.flax.wrap(scanned, jax.eval_shape(scanned.init, KEY, jnp.ones((1, 2, 8)), None))

    assert jax.tree.structure(make()) == jax.tree.structure(make())


@pytest.mark.parametrize("args", [(), ({"Dense_0": {"kernel": X}},)])
def test_a_linen_module_needs_its_variables(args):
    with pytest.raises(TypeError, match='"params": params'):
        fn.flax.wrap(Block(), *args)


class Parts(nn.Module):
    def setup(self):
        self.scale = self.param("scale", nn.initializers.ones, (4,))
        self.encoder, self.norms = nn.Dense(4), [nn.LayerNorm(), nn.BatchNorm(False)]
        self.head = nn.Dense(2, name="output")

    def __call__(self, x):
        return self.head(self.norms[1](self.norms[0](self.encoder(x * self.scale[None]))))


@pytest.fixture(params=["linen", "nnx"])
def with_parts(request):
    """4 parameters of its own, 20 in `encoder`, 8 in each of the `norms`, and 10 in `head`."""
    if request.param == "linen":
        return fn.flax.wrap(Parts(), Parts().init(KEY, X))
    nnx = request.getfixturevalue("nnx")

    class NNXParts(nnx.Module):
        def __init__(self, rngs):
            self.scale, self.encoder = nnx.Param(jnp.ones(4)), nnx.Linear(4, 4, rngs=rngs)
            self.norms = nnx.List([nnx.LayerNorm(4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)])
            self.head = nnx.Linear(4, 2, rngs=rngs)

    return fn.flax.wrap(NNXParts(nnx.Rngs(0)))


def test_a_submodule_is_its_own_arrays_alone(with_parts):
    w, trainable = with_parts, lambda model: fn.summary(model).trainable
    assert trainable(fn.freeze(w, lambda m: m.encoder)) == 50 - 20
    assert trainable(fn.freeze(w, lambda m: [m.norms[1], m.scale])) == 50 - 12
    assert trainable(fn.unfreeze(fn.freeze(w), lambda m: m.head)) == 10
    assert [trainable(x) for x in (w.head, w.norms, fn.freeze(w).head)] == [10, 16, 0]
    assert sum(x.size for x in jax.tree.leaves(w.head)) == 10
    slow = fn.per_layer(optax.sgd(1.0), rates=lambda m: [(m.head, 0.25)])
    updates = slow.update(jax.tree.map(jnp.ones_like, w), slow.init(w), w)[0]
    assert [jax.tree.leaves(x)[0][0] for x in (updates.head, updates.encoder)] == [-0.25, -1]


def test_a_submodule_with_statistics_gives_the_whole_model_back(with_parts):
    y, updated = jax.jit(lambda norm: norm(X))(fn.freeze(with_parts, lambda m: m.head).norms[1])
    assert fn.summary(updated).trainable == 40
    assert_close(jax.tree.leaves(updated.stats)[0], 0.01 * X.mean(0))
    assert_close(y.mean(0), jnp.zeros(4))


def test_one_nnx_parameter_can_be_frozen(nnx):
    w = fn.flax.wrap(nnx.Sequential(nnx.Linear(4, 2, rngs=nnx.Rngs(0))))
    assert fn.summary(fn.freeze(w, lambda m: m.layers[0].kernel)).trainable == 2


def test_fp8_scales_run_but_do_not_train():
    module = nn.Dense(4, dot_general_cls=nn.Fp8DotGeneral)
    wrapped = fn.flax.wrap(module, variables := module.init(KEY, X))
    assert_close(wrapped(X)[0], module.apply(variables, X))

    def loss(model):
        y, model = model(X)
        return fn.Loss(y.sum(), model=model)

    with pytest.raises(NotImplementedError, match="_overwrite_with_gradient"):
        fn.Trainer(wrapped, optax.sgd(0.1), loss).step()


@pytest.mark.parametrize("transform", ["none", "jit", "remat", "scan"])
@pytest.mark.parametrize("writes", [None, "kernel", "calls"])
def test_an_nnx_call_that_writes_to_a_parameter_or_a_constant_is_refused(nnx, transform, writes):
    class Layer(nnx.Module):
        def __init__(self):
            self.kernel, self.calls = nnx.Param(jnp.ones((4, 4))), nnx.Variable(jnp.zeros((4, 4)))

        def __call__(self, x):
            def body(x, layer):
                if writes:
                    getattr(layer, writes)[...] += 1
                return x * layer.kernel.sum()

            axes = {"in_axes": (nnx.Carry, 1), "out_axes": nnx.Carry}
            wrappers = {"jit": nnx.jit, "remat": nnx.remat}
            wrappers["scan"] = lambda f: nnx.scan(nnx.remat(f), **axes)
            return wrappers.get(transform, lambda f: f)(body)(x, self)

    wrapped = fn.flax.wrap(Layer(), mutable=False)
    for call in lambda: wrapped(X), lambda: jax.jit(lambda layer: layer(X))(wrapped):
        if writes:
            with pytest.raises(TypeError, match=f"changes `{writes}`"):
                call()
        else:
            assert_close(call(), Layer()(X))


@pytest.mark.parametrize(
    "layer, sign",
    [
        (nn.Dropout(0.5, deterministic=False), "dropout is on"),
        (nn.Dropout(0.5, deterministic=False, rng_collection="drop_path"), "dropout is on"),
        (nn.MultiHeadAttention(2, dropout_rate=0.5, deterministic=False), "dropout is on"),
        (nn.BatchNorm(False), "updates its `batch_stats`"),
    ],
)
def test_evaluating_a_linen_module_that_goes_on_training_is_refused(layer, sign):
    module = nn.Sequential([nn.Dense(4), layer])
    loss = lambda model, key: jax.tree.leaves(model(X, key=key))[0].sum()
    wrapped = fn.flax.wrap(module, module.init(KEY, X))
    trainer = fn.Trainer(wrapped, optax.sgd(0.1), loss, key=KEY)
    assert "loss" in trainer.evaluate([()], inference=False)
    with pytest.raises(ValueError, match=sign):
        trainer.evaluate([()])


def test_a_key_by_position_reaches_a_wrapped_module_as_the_key():
    class Noise(nn.Module):
        def __call__(self, x, key):
            return jax.random.uniform(key, x.shape)

    stack = fn.Stack.of([fn.flax.wrap(Noise(), {})] * 2)
    assert_close(stack.activations(X, KEY), stack.activations(X, key=KEY))


def test_a_partly_frozen_model_trains_its_other_parts(with_parts):
    frozen = eqx.nn.inference_mode(fn.freeze(with_parts, lambda m: m.encoder))
    loss = lambda m: m.head(m.encoder(X)[0])[0].sum()
    end = fn.Trainer(frozen, optax.adamw(0.1), loss).step()[0].model
    assert_close(jax.tree.leaves(end.encoder), jax.tree.leaves(with_parts.encoder), 0.0)
    assert_close(jax.tree.leaves(end.head)[0], jnp.full(2, -0.1))


def test_inference_mode_reaches_a_submodule_on_its_own(nnx):
    layers = nnx.Sequential(nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
    dropout = fn.flax.wrap(nnx.Sequential(layers)).layers[0]
    assert (dropout(X, key=KEY) == 0).any() and (eqx.nn.inference_mode(dropout)(X) == X).all()


@pytest.mark.parametrize("normalises", [False, True])
def test_sown_values_come_back_and_have_gradients(make, normalises):
    def sown_by(layer, x):
        out = layer(x, sown=True)
        y, sown = out[0] if normalises else out
        [(size,)] = [values["size"] for values in sown.values()]
        return y, size

    def by_hand(layer):
        [linear] = [x for x in layer.variables["params"].values() if "kernel" in x]
        return ((X @ linear["kernel"] + linear["bias"][None]) ** 2).mean()

    stack = fn.Stack(lambda key: make(key, normalises=normalises), 2, key=KEY)
    ours = lambda stack: fn.scan(lambda x, layer: sown_by(layer, x), X, stack)[1][0]
    assert_close(*(jax.value_and_grad(f)(stack) for f in (ours, lambda stack: by_hand(stack[0]))))
