"""The Trainer against plain Optax on lists and dicts."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from hypothesis import strategies as st
from jaxtyping import Array, DTypeLike, PyTree

from ..containers.bank import Bank
from ..containers.roll import roll
from ..containers.stack import Stack
from ..loops import fold
from ..optim import freeze, unfreeze
from ..train import Trainer, shard
from . import unrolled
from ._assertions import assert_close

OPTIMISERS = {
    "AdamW": lambda rate=0.05: optax.adamw(
        rate, eps=1e-3, weight_decay=1.0, mask=lambda tree: jax.tree.map(lambda x: x.ndim > 1, tree)
    ),
    "LAMB": lambda rate=0.05: optax.lamb(rate, eps=1e-3, weight_decay=0.1),
    "Adafactor": lambda rate=0.05: optax.adafactor(rate, min_dim_size_to_factor=2),
}
_CLIP = 0.1


def numbers(seed: int, dtype: DTypeLike, *shape: int) -> Array:
    return jnp.asarray(np.random.default_rng(seed).uniform(-1, 1, shape), dtype)


def _dense(seed: int, dtype: DTypeLike) -> dict[str, Array]:
    return {"w": numbers(seed, dtype, 8, 8) / 2, "b": numbers(seed + 99, dtype, 8)}


def _apply(x: Any, layer: PyTree) -> Any:
    return jnp.tanh(x @ layer["w"] + layer["b"][None])


def _clipped(name: str) -> Any:
    return optax.chain(optax.clip_by_global_norm(_CLIP), OPTIMISERS[name]())


def assert_same_updates(start: PyTree, actual: PyTree, expected: PyTree, length: int) -> None:
    """A step is small beside the parameters, so comparing those would pass a step of nothing."""
    start, actual, expected = map(unrolled.unstacked, (start, actual, expected))
    moved = lambda end: jax.tree.map(np.subtract, end, start)
    leaves = jax.tree.leaves(wanted := moved(expected))
    scale = float(np.median([abs(x).max() for x in leaves if x.any()]))
    assert_close(moved(actual), wanted, length=length, scale=scale, name="the update of model")


def frozen_stack(case: Any, dtype: DTypeLike, mesh: Any = None, split: bool = False) -> None:
    """A partly frozen stack trains as its list does, with the frozen layers left out."""
    name, frozen = case
    layers = [_dense(i, dtype) for i in range(len(frozen) + 1)]
    batches = [(numbers(i, dtype, 8, 8),) for i in range(3)]
    loss = lambda loop: lambda layers, x: (loop(_apply, x, layers) ** 2).sum()
    stack = freeze(Stack.of(layers), lambda s: [s[i] for i, still in enumerate(frozen) if still])
    trainer = Trainer(shard(stack, mesh) if split else stack, _clipped(name), loss(fold), mesh=mesh)
    actual = jax.device_get(unfreeze(trainer.fit(batches, progress=False).model))
    trained = [dict.fromkeys("wb", not still) for still in [*frozen, False]]
    expected = unrolled.train(_clipped(name), layers, loss(unrolled.fold), batches, trained)
    assert_same_updates(layers, actual, expected, 100 * len(layers))


def steps(case: Any, dtype: DTypeLike) -> None:
    """`step` and `fit` agree with Optax, in new arrays and in place, under either guard."""
    name, width, donate, passes = case
    layers = [
        {"w": numbers(i, dtype, width, width) / width**0.5, "b": numbers(i + 99, dtype, width)}
        for i in range(4)
    ]
    batches = [(numbers(i, dtype, 4, width),) for i in range(4)]

    def loss(loop: Any, model: PyTree, x: Any) -> Any:
        for _ in range(passes):
            x = loop(_apply, x, model[0])
        # Were gradients far above its epsilon, Adam would turn their rounding into whole steps.
        return (_apply(x, model[1]) ** 2).sum() / width

    model, ours = (Stack.of(layers), layers[0]), functools.partial(loss, fold)
    trainer = Trainer(model, OPTIMISERS[name](), ours, donate=donate)
    for batch in batches[:3]:
        trainer, _ = trainer.step(*batch)
    actual = trainer.fit(batches[3:], progress=False).model
    plain = functools.partial(loss, unrolled.fold)
    expected = unrolled.train(OPTIMISERS[name](), (layers, layers[0]), plain, batches)
    assert_same_updates((layers, layers[0]), actual, expected, 100 * len(layers) * width)


_NAMES = "fedcba"
SCHEDULES = {
    "constant": optax.constant_schedule(0.05),
    "warm-up": optax.warmup_cosine_decay_schedule(0.0, 0.1, 2, 8),
    "down to 0": optax.linear_schedule(0.1, 0.0, 2),
}
# Of a leaf, its path, its number among the leaves, how many there are, and a threshold.
MASKS: dict[str, Callable[..., bool]] = {
    "rank": lambda x, path, i, n, k: x.ndim > 1,
    "path": lambda x, path, i, n, k: jax.tree_util.keystr(path[-1:]) in ("['w']", ".w"),
    "name": lambda x, path, i, n, k: f"'{_NAMES[k % 6]}']['" not in jax.tree_util.keystr(path),
    "index": lambda x, path, i, n, k: getattr(path[1], "idx", k) >= k,
    "leaf number": lambda x, path, i, n, k: i >= k,
    "leaf count": lambda x, path, i, n, k: (n > 8 * k) == (x.ndim > 1),
}
USES: dict[str, Callable[[Any, Any], Any]] = {
    "decay": lambda rate, mask: optax.adamw(rate, eps=1e-3, weight_decay=1.0, mask=mask),
    "freeze": lambda rate, mask: optax.partition(
        {True: optax.adam(rate, eps=1e-3), False: optax.set_to_zero()}, mask
    ),
    "two optimisers": lambda rate, mask: optax.partition(
        {True: optax.lamb(rate, eps=1e-3), False: optax.sgd(rate, momentum=0.9)}, mask
    ),
}


class Run(NamedTuple):
    """Layers, then a head for each batch, under an optimiser that tells leaves apart."""

    mask: str
    threshold: int
    use: str
    schedule: str
    depth: int
    rolled: bool = False
    noisy: bool = False


def runs() -> st.SearchStrategy[Run]:
    one_of = lambda table: st.sampled_from(list(table))
    optimiser = one_of(MASKS), st.integers(0, 20), one_of(USES), one_of(SCHEDULES)
    return st.builds(Run, *optimiser, st.integers(1, 40), st.booleans(), st.booleans())


class _Residual(NamedTuple):
    w: Any
    b: Any

    def __call__(self, x: Any) -> Any:
        return x + jnp.tanh(x @ self.w + self.b[None]) / 4


def masked_run(run: Run, dtype: DTypeLike) -> None:
    """Stacks and rolled lists train as lists do, and banks as dicts do."""

    def mask(tree: PyTree) -> PyTree:
        counter, n = itertools.count(), len(jax.tree.leaves(tree))
        decide = lambda path, x: MASKS[run.mask](x, path, next(counter), n, run.threshold)
        return jax.tree.map_with_path(decide, tree)

    def loss(call: Any, model: PyTree, name: Any) -> Any:
        x = call(model["layers"], numbers(0, dtype, 2, 8))
        return (_apply(x, model["heads"][name]) ** 2).sum()

    noise = [optax.add_noise(1e-3, 0.5, jax.random.key(0))] * run.noisy
    optimiser = USES[run.use](SCHEDULES[run.schedule], mask)
    optimiser = optax.chain(optax.clip_by_global_norm(1.0), *noise, optimiser)
    layers: list[Any] = [_Residual(**_dense(i, dtype)) for i in range(run.depth)]
    if run.rolled:  # a stem, and periods of two
        layers[::2] = [layer._replace(b=layer.b[:1]) for layer in layers[::2]]
        layers[0] = layers[0]._replace(w=layers[0].w[:, :1])
    heads = {name: _dense(50 + i, dtype) for i, name in enumerate(_NAMES)}
    ours = {"layers": (roll if run.rolled else Stack.of)(layers), "heads": Bank.of(heads)}
    trainer = Trainer(ours, optimiser, functools.partial(loss, lambda layers, x: layers(x)))
    actual = trainer.fit(list("abac"), progress=False).model

    def plain_loss(model: PyTree, position: object) -> Any:
        picked = jax.tree.map(lambda *xs: jnp.stack(xs)[position], *map(model["heads"].get, "abc"))
        call = lambda layers, x: unrolled.fold(lambda x, layer: layer(x), x, layers)
        return loss(call, {**model, "heads": [picked]}, 0)

    plain = {"layers": layers, "heads": heads}
    expected = unrolled.train(optimiser, plain, plain_loss, [(0,), (1,), (0,), (2,)])
    assert_same_updates(plain, actual, expected, 100 * (run.depth + 4))


class SparseRun(NamedTuple):
    optimiser: str
    schedule: str
    batches: list[str]  # the names in each
    without_decay: str = ""  # a name


def sparse_runs() -> st.SearchStrategy[SparseRun]:
    batches = st.lists(st.text("abcde", min_size=3, max_size=3), min_size=3, max_size=5)
    tables = (st.sampled_from(list(table)) for table in (OPTIMISERS, SCHEDULES))
    return st.builds(SparseRun, *tables, batches, st.sampled_from(["", "a"]))


def sparse_run(run: SparseRun, dtype: DTypeLike) -> None:
    """Each entry is stepped only when it is used, at the rate that the schedule has reached."""
    parts = {part: _dense(i, dtype) for i, part in enumerate(["core", *_NAMES])}
    x, batches = numbers(0, dtype, 2, 8), [(list(names),) for names in run.batches]
    schedule = SCHEDULES[run.schedule]
    error = lambda core, entry: (_apply(_apply(x, core), entry) ** 2).sum()

    def optimiser(rate: Any, decays: Any) -> Any:
        decay = optax.add_decayed_weights(0.1, decays)
        return optax.chain(decay, OPTIMISERS[run.optimiser](rate))

    is_decayed = lambda path, _: jax.tree_util.DictKey(run.without_decay) not in path[:2][1:]
    by_name = lambda tree: jax.tree.map_with_path(is_decayed, tree)
    ours = optax.chain(optax.clip_by_global_norm(_CLIP), optimiser(schedule, by_name))
    model = parts["core"], Bank.of({name: parts[name] for name in _NAMES})
    loss = lambda m, ids: jax.vmap(lambda id: error(m[0], m[1][id]))(ids).sum()
    core, bank = Trainer(model, ours, loss, sparse=True).fit(batches, progress=False).model

    at_step = lambda step, name: optimiser(schedule(step), name != run.without_decay)
    plain = lambda parts, names: sum(error(parts["core"], parts[n]) for n in names)
    used = lambda names: ["core", *names]
    expected = unrolled.train_parts(at_step, parts, plain, batches, used, _CLIP)
    assert_same_updates(parts, {"core": core, **bank}, expected, 100 * len(batches))
