"""The properties that `python -m funcnets.testing` checks."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import optax
from hypothesis import strategies as st

from ..containers import Bank
from ..loops import Stack, fold
from ..train import Trainer, freeze, shard, unfreeze
from . import strategies, unrolled
from ._assertions import assert_close, tolerance
from ._check import check_once, settings
from ._layers import Normalised
from ._programs import LOOPS, TRANSFORMS, Program

DTYPES = "float32", "float64", "bfloat16", "complex64"


class Property(NamedTuple):
    """`check(case, dtype)` asserts it. The `corners` are checked whatever else is drawn."""

    check: Callable[[Any, Any], None]
    cases: Callable[[], st.SearchStrategy[Any]]
    corners: Sequence[Any] = ()
    dtypes: Sequence[str] = DTYPES

    def run(self, dtype: str, examples: int, shrink: bool = True) -> None:
        test = hypothesis.given(self.cases())(lambda case: self.check(case, jnp.dtype(dtype)))
        for case in self.corners if dtype == "float32" else self.corners[:1]:
            test = hypothesis.example(case)(test)
        with jax.enable_x64(True) if dtype == "float64" else contextlib.nullcontext():
            settings(examples, shrink)(test)()


def _program(case: tuple[Program, bool], dtype: Any) -> None:
    case[0].check(dtype, jit=case[1])


def _programs(*levels: Any, corners: Sequence[Program] = (), **options: Any) -> Property:
    cases = lambda: st.tuples(strategies.programs(*levels), st.booleans())
    return Property(_program, cases, list(zip(corners, itertools.cycle([True, False]))), **options)


def _corners(kind: str) -> Iterator[Program]:
    """Each loop with all its options on, and the cases that few draws would miss."""
    loop = functools.partial(Program, kind, n=5, keyed=True)
    if kind == "fixed_point":
        yield from (loop(), Program("vmap", loop()))
        return
    yield loop(reverse=True, remat="nested", grad_steps=2)
    yield loop(traced=True, reverse=kind != "while_loop", grad_steps=2)
    yield Program("vmap", loop(n=3, traced=True))
    yield Program("scan", loop(n=3, traced=kind in ("scan", "repeat")), n=3)
    if kind == "while_loop":  # longer than one tape
        yield loop(n=70)


def _layer(case: Any, dtype: Any) -> None:
    make, depth, options = case
    check_once(make, jnp.linspace(-1, 1, strategies.WIDTH, dtype=dtype), depth, 0, options, None)


def _indices(index: int, dtype: Any) -> None:
    """An index that is out of range never gives another entry."""
    values = [jnp.full(2, i, dtype) for i in range(3)]
    bank = Bank.of(dict(zip("bca", values, strict=True)))
    get = jax.jit(lambda container, index: container[index])
    unknown = Bank.of({"z": values[0]}).id("z")
    for container, at, inside in (
        (Stack.of(values), index, -3 <= index < 3),
        (bank, index, 0 <= index < 3),
        (bank, bank.id("bca"[index]) if 0 <= index < 3 else unknown, 0 <= index < 3),
    ):
        found = get(container, at)
        if inside:
            assert_close(found, values[index])
        elif not jnp.isnan(found).all():
            raise AssertionError(
                f"Index {index} of a {type(container).__name__} of 3 gave {found}."
            )


_OPTIMISERS = {
    "AdamW": lambda: optax.adamw(
        0.05, eps=1e-3, weight_decay=1.0, mask=lambda tree: jax.tree.map(lambda x: x.ndim > 1, tree)
    ),
    "LAMB": lambda: optax.lamb(0.05, eps=1e-3, weight_decay=0.1),
    "Adafactor": lambda: optax.adafactor(0.05, min_dim_size_to_factor=2),
}
_CLIP = 0.1


def _numbers(seed: int, dtype: Any, *shape: int) -> Any:
    return jnp.asarray(np.random.default_rng(seed).uniform(-1, 1, shape), dtype)


def _dense(seed: int, dtype: Any) -> dict[str, Any]:
    return {"w": _numbers(seed, dtype, 8, 8) / 2, "b": _numbers(seed + 99, dtype, 8)}


def _apply(x: Any, layer: Any) -> Any:
    return jnp.tanh(x @ layer["w"] + layer["b"][None])


def _clipped(name: str) -> Any:
    return optax.chain(optax.clip_by_global_norm(_CLIP), _OPTIMISERS[name]())


def _training(case: Any, dtype: Any, mesh: Any = None, split: bool = False) -> None:
    """A partly frozen stack trains as its list does, with the frozen layers left out."""
    name, frozen = case
    layers = [_dense(i, dtype) for i in range(len(frozen) + 1)]
    batches = [(_numbers(i, dtype, 8, 8),) for i in range(3)]
    loss = lambda loop: lambda layers, x: (loop(_apply, x, layers) ** 2).sum()
    stack = freeze(Stack.of(layers), lambda s: [s[i] for i, still in enumerate(frozen) if still])
    trainer = Trainer(shard(stack, mesh) if split else stack, _clipped(name), loss(fold), mesh=mesh)
    actual = jax.device_get(unfreeze(trainer.fit(batches, progress=False).model))
    trained = [dict.fromkeys("wb", not still) for still in [*frozen, False]]
    expected = unrolled.train(_clipped(name), layers, loss(unrolled.fold), batches, trained)
    assert_close(actual, expected, length=100 * len(layers), name="layers")


def _steps(case: Any, dtype: Any) -> None:
    """Small steps pack their arrays, and large ones update each layer in the backward loop."""
    name, width, donate, passes = case
    layers = [
        {"w": _numbers(i, dtype, width, width) / width**0.5, "b": _numbers(i + 99, dtype, width)}
        for i in range(4)
    ]
    batches = [(_numbers(i, dtype, 4, width),) for i in range(4)]

    def loss(loop: Any, model: Any, x: Any) -> Any:
        for _ in range(passes):
            x = loop(_apply, x, model[0])
        return (_apply(x, model[1]) ** 2).sum()

    model, ours = (Stack.of(layers), layers[0]), functools.partial(loss, fold)
    trainer = Trainer(model, _OPTIMISERS[name](), ours, donate=donate)
    for batch in batches[:3]:
        trainer, _ = trainer.step(*batch)
    actual = trainer.fit(batches[3:], progress=False).model
    plain = functools.partial(loss, unrolled.fold)
    expected = unrolled.train(_OPTIMISERS[name](), (layers, layers[0]), plain, batches)
    assert_close(actual, expected, length=100 * len(layers) * width, name="model")


def _bank_training(case: Any, dtype: Any) -> None:
    """Each entry trains as a module of its own, which is stepped only when it is used."""
    name, schedule = case
    parts = {part: _dense(i, dtype) for i, part in enumerate(["core", *"fedcba"])}
    x, batches = _numbers(0, dtype, 2, 8), [(list(names),) for names in schedule]
    error = lambda core, entry: (_apply(_apply(x, core), entry) ** 2).sum()
    model = parts["core"], Bank.of({part: parts[part] for part in "fedcba"})
    loss = lambda m, ids: jax.vmap(lambda id: error(m[0], m[1][id]))(ids).sum()
    core, bank = Trainer(model, _clipped(name), loss).fit(batches, progress=False).model
    plain = lambda parts, names: sum(error(parts["core"], parts[n]) for n in names)
    used = lambda names: ["core", *names]
    expected = unrolled.train_parts(_OPTIMISERS[name](), parts, plain, batches, used, _CLIP)
    assert_close({"core": core, **bank}, expected, length=100 * len(batches), name="parts")


def mesh_devices() -> list[Any]:
    """Up to eight of this kind of device, or where there is just one, the CPU's simulated ones."""
    return (jax.devices() if jax.device_count() > 1 else jax.devices("cpu"))[:8]


def _on_a_mesh(case: Any, dtype: Any) -> None:
    devices = mesh_devices()
    _training(case[1:], dtype, jax.sharding.Mesh(devices, ("devices",)), case[0])


def _sharded_program(program: Program, dtype: Any) -> None:
    """Examples that stop at different steps, each on its own device."""
    devices = mesh_devices()
    mesh = jax.sharding.Mesh(devices, ("devices",), (jax.sharding.AxisType.Auto,))
    xs, tags = _numbers(0, dtype, len(devices), 3), np.arange(len(devices), dtype=np.int32)
    w, key = _numbers(1, dtype, 3), jax.random.key(0)
    run = jax.jit(jax.vmap(lambda x, tag: program.function(True)(x, w, tag, key)))
    actual = run(*jax.device_put((xs, tags), jax.NamedSharding(mesh, jax.P("devices"))))
    expected = [program.function(False)(x, w, tag, key) for x, tag in zip(xs, tags, strict=True)]
    assert_close(jax.device_get(actual), jnp.stack(expected), tolerance(dtype, program.length()))


_optimisers = lambda: st.sampled_from(list(_OPTIMISERS))
_freezing = lambda: st.lists(st.booleans(), min_size=1, max_size=5)
_schedules = lambda: st.lists(st.text("abcde", min_size=3, max_size=3), min_size=2, max_size=4)
_layers = lambda: st.tuples(strategies.makers(), st.integers(1, 5), strategies.loop_options())
_REAL, _SINGLE = DTYPES[:2], DTYPES[:1]

PROPERTIES = {
    **{kind: _programs([kind], corners=list(_corners(kind))) for kind in LOOPS},
    "transforms": _programs(list(TRANSFORMS), list(LOOPS)),
    "nestings": _programs(None, None, None, dtypes=("float32", "float64", "complex64")),
    "layers": Property(_layer, _layers, [(Normalised, 3, {"remat": True})], _REAL),
    "indices": Property(_indices, lambda: st.integers(-5, 5), [3, -1, -4, 2]),
    "training": Property(
        _training,
        lambda: st.tuples(_optimisers(), _freezing()),
        [("LAMB", [False, True, False, False])],
        _SINGLE,
    ),
    "steps": Property(
        _steps,
        lambda: st.tuples(_optimisers(), st.just(4), st.booleans(), st.integers(1, 2)),
        [("AdamW", 4, False, 1), ("AdamW", 1024, False, 1), ("LAMB", 1024, True, 2)],
        _SINGLE,
    ),
    "bank_training": Property(
        _bank_training,
        lambda: st.tuples(_optimisers(), _schedules()),
        [("AdamW", ["aab", "cbc", "aaa"]), ("AdamW", ["abababa", "ccccccc"])],
        _SINGLE,
    ),
    "mesh_loops": Property(
        _sharded_program,
        lambda: strategies.programs(list(LOOPS)),
        [Program("while_loop", n=3, traced=True)],
        _SINGLE,
    ),
    "mesh_training": Property(
        _on_a_mesh,
        lambda: st.tuples(st.booleans(), _optimisers(), _freezing()),
        [(True, "LAMB", [True, False, False])],
        _SINGLE,
    ),
}
