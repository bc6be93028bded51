"""Sharded arrays, on eight simulated devices. Those must be set up before JAX starts."""

import contextlib
import os
import socket
import subprocess
import sys
import tracemalloc

import jax
import jax.numpy as jnp
import llama_sharded
import numpy as np
import optax
import pytest

import funcnets as fn
from funcnets.testing import assert_close, compilations
from funcnets.testing._training import assert_same_updates

from ..reference import KEY, normal
from . import distributed, sharded_llama

SIMULATED = jax.default_backend() == "cpu" and jax.device_count() == 8
on_eight_devices = pytest.mark.skipif(not SIMULATED, reason="runs in the process started below")
KINDS = [jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto]

PER_EXAMPLE = {
    "while": lambda w, x, n: (
        fn.while_loop(lambda c: c.max() > n / 9, lambda c: c * w, x, max_steps=99).value
    ),
    "count": lambda w, x, n: fn.repeat(lambda c: jnp.sin(c * w), x, n, max_steps=4),
    "fixed point": lambda w, x, n: fn.fixed_point(lambda z: w * jnp.tanh(z) + x / n, x).value,
    "valid": lambda w, x, n: fn.fold(lambda c, u: jnp.tanh(c * w + u), x[0], x, valid=n),
}


def mesh(kind):
    return jax.set_mesh(jax.make_mesh((4,), ("d",), (kind,), devices=jax.devices()[:4]))


@pytest.mark.slow
@pytest.mark.skipif(SIMULATED, reason="this is that process")
def test_in_a_process_with_eight_devices():
    env = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8"}
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", __file__], env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-5000:]


@on_eight_devices
@pytest.mark.parametrize("kind", KINDS)
def test_a_sharded_layer_axis(kind):
    stack = fn.Stack(lambda key: fn.nn.Linear(2, 2, key=key), 4, key=KEY)
    x = expected = normal(0, 8, 2)
    for layer in stack:
        expected = layer(expected)
    with mesh(kind):
        sharded = jax.device_put((stack, x), jax.P("d"))
        outputs = [run(*sharded) for run in (fn.Stack.__call__, jax.jit(fn.Stack.__call__))]
    assert_close(outputs, [expected] * 2)


@on_eight_devices
def test_a_carry_that_comes_to_vary_by_device():
    total = lambda xs: fn.fold(jnp.add, jnp.zeros(1), xs)
    with mesh(KINDS[1]):
        sums = jax.shard_map(total, in_specs=jax.P("d"), out_specs=jax.P("d"))(
            jnp.arange(8.0)[:, None]
        )
    assert sums.tolist() == [1, 5, 9, 13]


@on_eight_devices
@pytest.mark.parametrize("how", [*KINDS, "shard_map"])
@pytest.mark.parametrize("name", PER_EXAMPLE)
def test_examples_that_stop_apart_on_different_devices(name, how):
    batched = jax.vmap(PER_EXAMPLE[name], (None, 0, 0))
    if (name, how) == ("fixed point", KINDS[0]):  # JAX cannot vmap a linear solve over such an axis
        batched = lambda w, x, n: PER_EXAMPLE[name](w, x, n[:, None])
    gradient = lambda f: jax.jit(jax.value_and_grad(lambda *args: f(*args).sum()))
    batch = jnp.abs(normal(0, 8, 4)), jnp.array([1, 1, 2, 3, 4, 4, 2, 1])
    expected = gradient(batched)(0.5, *batch)
    with mesh(KINDS[1] if how == "shard_map" else how):
        batch = jax.device_put(batch, jax.P("d"))
        if how == "shard_map":
            specs = {"in_specs": (jax.P(), jax.P("d"), jax.P("d")), "out_specs": jax.P("d")}
            with pytest.raises(NotImplementedError, match="check_vma=False"):
                gradient(jax.shard_map(batched, **specs))(0.5, *batch)
            batched = jax.shard_map(batched, **specs, check_vma=False)
        actual = gradient(batched)(0.5, *batch)
    assert_close(actual, expected)


@on_eight_devices
@pytest.mark.parametrize("how", [*KINDS, "shard_map"])
def test_batch_norm_and_convolution_across_devices(how):
    def loss(conv, x, axis_name=None):
        y, norm = fn.nn.BatchNorm(3, axis_name=axis_name)(conv(x))
        total = jnp.sin(y).sum()
        return jax.lax.psum(total, axis_name) if axis_name else total, (norm.mean, norm.var)

    conv, x = fn.nn.Conv(2, 3, 3, key=KEY), normal(0, 8, 5, 2)
    gradient = lambda f: jax.jit(jax.value_and_grad(f, has_aux=True))
    expected = gradient(loss)(conv, x)
    with mesh(KINDS[1] if how == "shard_map" else how):
        f = loss
        if how == "shard_map":
            f = jax.shard_map(
                lambda *a: loss(*a, "d"), in_specs=(jax.P(), jax.P("d")), out_specs=jax.P()
            )
        actual = gradient(f)(conv, jax.device_put(x, jax.P("d")))
    assert_close(actual, expected)


@on_eight_devices
@pytest.mark.parametrize("how", ["data", "sharded", "two axes"])
def test_training_on_a_mesh_equals_one_device(how, tmp_path):
    shape, names = ((2, 4), ("d", "f")) if how == "two axes" else ((8,), ("f",))
    grid = jax.make_mesh(shape, names, (KINDS[0],) * len(shape))
    build = jax.jit(lambda key: fn.shard(distributed.network(key), grid, "f"))
    with jax.set_mesh(grid) if how == "data" else contextlib.nullcontext():
        model = distributed.network(KEY) if how == "data" else build(KEY)
        start = distributed.trainer(model, mesh=grid if how == "data" else None)
        for steps in 1, 2:
            start.fit(distributed.batch, steps, checkpoint=tmp_path / "run", progress=False)
        with compilations() as events:
            end = start.fit(distributed.batch, 5, checkpoint=tmp_path / "run", progress=False)
        stepped, scores = end.step(*distributed.batch(5))[0], end.evaluate([distributed.batch(5)])
    assert not events
    expected = distributed.on_one_device(5)
    assert_close(*jax.device_get((end.model, expected.model)))
    assert_close(*jax.device_get((stepped.model, expected.step(*distributed.batch(5))[0].model)))
    assert scores == pytest.approx(expected.evaluate([distributed.batch(5)]), 1e-4)
    for tree in stepped.model, stepped.opt_state[1][0].mu:
        kernel = jax.tree.leaves(tree["blocks"])[0]
        assert (
            kernel.addressable_shards[0].data.size * (1 if how == "data" else shape[-1])
            == kernel.size
        )
        assert len(kernel.devices()) == 8 and len(kernel.addressable_shards[0].data) == 8


@on_eight_devices
def test_a_sharded_build_holds_no_whole_array(tmp_path):
    grid = jax.make_mesh((8,), ("f",))
    make = lambda key: fn.Stack(lambda key: fn.nn.Linear(256, 256, key=key), 8, key=key)
    built = jax.jit(lambda key: fn.shard(make(key), grid)).lower(KEY).compile()
    memory = built.memory_analysis()
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes < 8 * 256 * 256 * 4
    fn.save(tmp_path / "file", built(KEY))
    loaded = fn.load(tmp_path / "file", fn.shard(jax.eval_shape(make, KEY), grid))
    assert jax.tree.leaves(loaded)[0].addressable_shards[0].data.shape == (8, 32, 256)
    assert_close(jax.device_get(loaded), make(KEY))


@on_eight_devices
def test_a_trainer_on_arrays_with_explicit_sharding():
    stack, x = fn.Stack(lambda key: fn.nn.Linear(2, 2, key=key), 4, key=KEY), normal(0, 8, 2)
    step = lambda m, x: fn.Trainer(m, optax.lamb(0.1), lambda m, x: m(x).sum()).step(x)[0].model
    expected = step(stack, x)
    with mesh(KINDS[0]):
        actual = step(jax.device_put(stack, jax.P()), jax.device_put(x, jax.P("d")))
    assert_close(jax.device_get(actual), expected)


def in_two_processes(module, devices, *arguments):
    """What each printed."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    env = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    command = [sys.executable, "-m", module.__name__, address, *arguments]
    options = {"env": env | {"PYTHONPATH": "examples"}, "stdout": subprocess.PIPE, "text": True}
    workers = [subprocess.Popen([*command, rank], **options) for rank in "01"]
    try:
        printed = [worker.communicate(timeout=240)[0] for worker in workers]
        assert [worker.returncode for worker in workers] == [0, 0]
        return printed
    finally:
        for worker in workers:
            worker.kill()


@pytest.mark.slow
@pytest.mark.skipif(SIMULATED, reason="runs in the first process")
def test_llama_in_two_processes_equals_one_device(tmp_path):
    in_two_processes(sharded_llama, 4, tmp_path / "run")
    first, expected = sharded_llama.on_one_device()
    assert_same_updates(first.model, fn.load(tmp_path / "run", first).model, expected.model, 2500)


@pytest.mark.slow
@pytest.mark.skipif(SIMULATED, reason="runs in the first process")
@pytest.mark.parametrize("signal", ["SIGTERM", "SIGINT"])
def test_two_processes_equal_one_device_and_save_when_one_is_stopped(signal, tmp_path):
    stops = [out.split()[-2:] for out in in_two_processes(distributed, 2, tmp_path / "run", signal)]
    like, expected = distributed.trainer(distributed.network(KEY)), distributed.on_one_device(5)
    loaded = fn.load(tmp_path / "run", like)
    assert_close((loaded.model, loaded.opt_state), (expected.model, expected.opt_state))
    stopped = fn.load(tmp_path / "run-stopped", like)
    second = "SystemExit" if signal == "SIGTERM" else "KeyboardInterrupt"
    assert stops == [[str(stopped.steps), "SystemExit"], [str(stopped.steps), second]]
    assert stopped.steps >= 7


@on_eight_devices
@pytest.mark.parametrize("how", [*KINDS, "shard_map"])
def test_long_attention_on_a_split_batch(how):
    layer, x = fn.nn.MultiHeadAttention(2, 4, key=KEY), normal(0, 4, 520, 4)
    f = lambda layer, x: layer(x, is_causal=True)
    gradient = lambda f: jax.jit(jax.value_and_grad(lambda x, layer: jnp.sin(f(layer, x)).sum()))
    expected = gradient(f)(x, layer)
    with mesh(KINDS[1] if how == "shard_map" else how):
        if how == "shard_map":
            f = jax.shard_map(f, in_specs=(jax.P(), jax.P("d")), out_specs=jax.P("d"))
        actual = gradient(f)(jax.device_put(x, jax.P("d")), layer)
    assert_close(jax.device_get(actual), expected, 1e-4)


@on_eight_devices
def test_a_stack_of_mixtures_of_experts_on_a_mesh():
    def make(key):
        experts = fn.Bank(lambda key: fn.nn.Linear(64, 64, key=key), list("abcd"), key=key)
        return fn.nn.Linear(64, 4, key=key), experts

    def mixture(x, layer):
        scores, chosen = jax.lax.top_k(layer[0](x), 2)
        return jnp.einsum("nk,nkd->nd", jax.nn.softmax(scores), layer[1](chosen, x))

    loss = lambda stack, x: (fn.fold(mixture, x, stack) ** 2).mean()
    step = lambda model: fn.Trainer(model, optax.sgd(1.0), loss).step(normal(0, 128, 64))[0].model
    stack = fn.Stack(make, 2, key=KEY)
    actual = step(fn.shard(stack, jax.make_mesh((8,), ("d",))))
    assert_close(jax.device_get(actual), step(stack), 1e-4)


@on_eight_devices
def test_llama_with_fsdp_and_tensor_parallelism_equals_one_device(tmp_path):
    end = sharded_llama.start().fit(
        sharded_llama.batch, 3, checkpoint=tmp_path / "run", progress=False
    )
    first, expected = sharded_llama.on_one_device()
    assert_same_updates(first.model, jax.device_get(end.model), expected.model, 2500)
    state = end.model, end.opt_state
    share = llama_sharded.bytes_per_device(state) / sum(x.nbytes for x in jax.tree.leaves(state))
    assert 1 / 8 <= share < 1 / 7.8
    like, _ = llama_sharded.plan(
        sharded_llama.CONFIG, sharded_llama.grid(), 8, sharded_llama.OPTIMISER
    )
    loaded = fn.load(tmp_path / "run", like)
    assert [x.sharding for x in jax.tree.leaves(loaded.opt_state)] == [
        x.sharding for x in jax.tree.leaves(like.opt_state)
    ]
    assert_close(*jax.device_get([x.step(sharded_llama.batch(3))[0].model for x in (loaded, end)]))


@on_eight_devices
def test_seven_billion_parameters_lower_for_cuda_by_their_shapes():
    trainer, lowered = llama_sharded.plan(llama_sharded.LLAMA_7B, sharded_llama.grid(), 4096)
    assert sum(x.size for x in jax.tree.leaves(trainer.model)) == 6_738_415_616
    assert llama_sharded.bytes_per_device(trainer) == pytest.approx(6_738_415_616 * 12 / 8, 1e-3)
    assert "callback" not in lowered.as_text()


def specs(tree):
    return [
        tuple(x.sharding.spec) + (None,) * (x.ndim - len(x.sharding.spec))
        for x in jax.tree.leaves(tree)
    ]


@on_eight_devices
def test_moments_follow_their_own_parameter_and_shard_keeps_other_axes():
    grid = jax.make_mesh((4, 2), ("fsdp", "tp"), (KINDS[1],) * 2)
    placed = lambda *spec: jax.device_put(jnp.ones((64, 64)), jax.NamedSharding(grid, jax.P(*spec)))
    model = {"a": placed(None, "tp"), "b": placed()}
    moments = fn.Trainer(model, optax.adam(0.1), lambda m: m["a"].sum()).opt_state[0].mu
    assert specs(moments) == [(None, "tp"), (None, None)]
    assert specs(fn.shard(model, grid, "fsdp")) == [("fsdp", "tp"), ("fsdp", None)]


@on_eight_devices
def test_rules_reach_through_banks_adapters_and_frozen_layers():
    make = lambda key: {"up": fn.nn.Linear(8, 4, use_bias=False, key=key)}
    bank = fn.nn.add_lora(fn.freeze(fn.Bank(make, ["a", "b"], key=KEY)), 1, key=KEY)
    split = lambda rules: fn.shard({"heads": bank}, sharded_llama.grid(), (), rules=rules)
    assert specs(split({"heads.up.kernel": jax.P(None, "tp")}))[-1] == (None, None, "tp")
    for message, rules in {
        "No array's path ends in 'down.kernel'": {"down.kernel": jax.P("tp")},
        "leave their indices and names out": {"a.up.kernel": jax.P("tp")},
        "one layer's array": {"kernel": jax.P(None, None, "tp")},
        "must divide it evenly": {"lora_b": jax.P("tp")},
        "no axis 'model'": {"kernel": jax.P("model")},
    }.items():
        with pytest.raises(ValueError, match=message):
            split(rules)


@on_eight_devices
@pytest.mark.parametrize(
    "n, axis, ways", [(12, None, 4), (16, None, 8), (16, "fsdp", 4), (6, None, 1)]
)
def test_how_a_batch_is_split(n, axis, ways):
    options = {"mesh": sharded_llama.grid(), "data_axis": axis}
    trainer = fn.Trainer(jnp.ones(()), optax.sgd(0.1), lambda w, x: (w * x).sum(), **options)
    [x] = trainer._setup.read((np.ones(n),)).data
    assert x.sharding.shard_shape(x.shape) == (n // ways,)


@on_eight_devices
@pytest.mark.parametrize("table", [jax.P(), jax.P("tp", "fsdp")])
def test_an_embedding_on_explicit_axes(table):
    embed, tokens = fn.nn.Embed(8, 4, key=KEY), np.arange(12).reshape(4, 3) % 8
    gradient = jax.jit(jax.value_and_grad(lambda embed, tokens: jnp.sin(embed(tokens)).sum()))
    with jax.set_mesh(sharded_llama.grid()):
        actual = gradient(jax.device_put(embed, table), jax.device_put(tokens, jax.P("fsdp")))
    assert_close(jax.device_get(actual), gradient(embed, tokens))


@on_eight_devices
@pytest.mark.parametrize("read", [fn.load, lambda path, like: fn.port(like, path)])
def test_loading_into_shards_holds_one_layer_on_the_host(read, tmp_path, monkeypatch):
    # Split by columns, since a simulated device may adopt whole rows of the host's array.
    make = lambda: fn.Stack(lambda key: fn.nn.Linear(256, 1024, key=key), 32, key=KEY)
    fn.save(tmp_path / "file", make())
    like = fn.shard(jax.eval_shape(make), sharded_llama.grid())
    tracemalloc.start()
    loaded, (_, peak) = read(tmp_path / "file", like), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 32 * 2**20 / 4 and specs(loaded) == specs(like)
    assert_close(jax.device_get(loaded), make())


@on_eight_devices
def test_microbatches_on_a_mesh():
    first, expected = sharded_llama.on_one_device()
    model = llama_sharded.build(sharded_llama.CONFIG, sharded_llama.grid())
    options = {"data_axis": "fsdp", "microbatches": 3}
    trainer = fn.Trainer(model, sharded_llama.OPTIMISER, llama_sharded.loss, **options)
    end = trainer.fit(sharded_llama.batch, 3, progress=False)
    assert_same_updates(first.model, jax.device_get(end.model), expected.model, 2500)
