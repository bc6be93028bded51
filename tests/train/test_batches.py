"""What a loss sees of a batch, however a loader holds it."""

import argparse
import collections
import dataclasses
import enum
import gc
import pathlib
import types
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import funcnets as fn

from .test_fit import QUIET, counter


def losses(loss, batches):
    """The same from each interface that takes batches. The model stays at 1."""
    start = fn.Trainer(jnp.ones(()), optax.sgd(0.0), lambda w, batch: w * loss(batch))
    stepped = [start.step(batch)[1]["loss"].item() for batch in batches()]
    assert start.fit(((x,) for x in batches()), **QUIET).history["loss"].tolist() == stepped
    assert [start.evaluate([(batch,)])["loss"] for batch in batches()] == stepped
    return stepped


def counted(loss):
    traces = []
    return counter(lambda w, *batch: traces.append(1) or loss(w, *batch)), traces


@dataclasses.dataclass
class Record:
    beta: object = None


@dataclasses.dataclass(slots=True)
class Slotted:
    beta: object = None


@pytest.mark.parametrize("value", [float, np.float32, lambda x: np.full(1, x)])
@pytest.mark.parametrize("kind", [argparse.Namespace, types.SimpleNamespace, Record, Slotted])
def test_a_record_that_is_changed_is_read_again(kind, value):
    def batches():
        record = kind()
        for beta in 1, 2, 3:
            record.beta = value(beta)
            yield record

    assert losses(lambda record: jnp.sum(record.beta), batches) == [1, 2, 3]


class Lazy(collections.abc.Mapping):
    def __init__(self):
        self.held = {}

    def __setitem__(self, key, value):
        self.held[key] = value

    __getitem__ = lambda self, key: self.held[key]
    __iter__ = lambda self: iter(self.held)
    __len__ = lambda self: len(self.held)


class OwnDict(dict):
    pass


MAPPINGS = [
    dict,
    collections.UserDict,
    collections.OrderedDict,
    collections.ChainMap,
    OwnDict,
    Lazy,
]


@pytest.mark.parametrize("kind", MAPPINGS)
def test_a_mapping_that_is_refilled_is_read_again(kind):
    def batches():
        mapping, buffer = kind(), np.zeros(2)
        for i in 1, 2, 3:
            buffer[:] = i
            mapping["x"], mapping["y"] = buffer, [10 * i, 0]
            yield mapping

    assert losses(lambda batch: batch["x"][0] + batch["y"].sum(), batches) == [11, 22, 33]


def test_fresh_mappings_cost_one_trace_and_are_not_kept():
    start, traces = counted(lambda w, batch: w * batch["x"].mean())
    alive, most = weakref.WeakValueDictionary(), []

    def batches():
        for i in range(100):
            alive[i] = batch = collections.UserDict(x=np.ones(2**18, np.float32))
            most.append(len(alive))
            yield batch

    assert start.fit(batches(), **QUIET).model == -100
    gc.collect()
    assert (len(traces), len(alive)) == (1, 0) and max(most) <= 3


TEXTS = {
    "a string": lambda i: f"file {i}",
    "a list": lambda i: [f"a {i}", f"b {i}"],
    "a tuple": lambda i: (f"a {i}", f"b {i}"),
    "ragged lists": lambda i: [["word"] * i, ["other"]],
    "a NumPy array": lambda i: np.array(["a" * i, "b"]),
    "NumPy objects": lambda i: np.array(["a" * i, "b"], object),
    "bytes": lambda i: [b"a" * i, b"b"],
    "paths": lambda i: [pathlib.Path(str(i))] * 2,
    "dates": lambda i: np.array([i, i], "datetime64[D]"),
}


@pytest.mark.parametrize("name", TEXTS)
def test_text_that_is_not_read_costs_no_trace(name):
    start, traces = counted(lambda w, batch: w * batch["x"].sum())
    batches = [{"x": np.ones(1), "text": TEXTS[name](i)} for i in range(1, 9)]
    assert start.fit(batches, **QUIET).model == -8
    assert [start.step(batch)[0].model for batch in batches] == [-1] * 8
    assert start.evaluate(batches) == {"loss": 0} and len(traces) == 3


def swallows_errors(text):
    try:
        return len(text)
    except Exception:
        return 0


def matches(text):
    match text:
        case "a":
            return 1
        case _:
            return 2


READS = [
    len,
    swallows_errors,
    matches,
    lambda text: {"a": 1, "bb": 2}[text],
    lambda text: 1 + (text != "a"),
    lambda text: 1 + text.startswith("b"),
    lambda text: len(f"{text}"),
    lambda text: len("".join([text])),
    lambda text: len(np.array(text).item()),
    lambda text: 2 - (text in "xax"),
    lambda text: len(text) if type(text) is str else 0,
    lambda text: len(text) if isinstance(text, str) else 0,
    lambda text: eqx.filter_jit(len)(text),
]


@pytest.mark.parametrize("read", READS)
def test_text_that_is_read_is_never_stale(read):
    batches = lambda: ({"mode": x, "id": str(i)} for i, x in enumerate(["a", "bb", "a", "bb"]))
    assert losses(lambda batch: read(batch["mode"]), batches) == [1, 2, 1, 2]


def test_only_the_text_that_is_read_compiles_again():
    start, traces = counted(lambda w, batch: w * len(batch["mode"]))
    batches = [{"mode": "ab"[: 1 + i % 2], "id": str(i)} for i in range(20)]
    assert start.fit(batches, **QUIET).model == -30 and len(traces) <= 3


def test_the_number_of_texts_may_be_read_and_text_may_be_a_metric():
    assert losses(len, lambda: (["a"] * n for n in (1, 2, 3))) == [1, 2, 3]
    start = counter(lambda w, name: fn.Loss(w, {"name": name}))
    assert [start.step(name)[1]["name"] for name in "ab"] == ["a", "b"]


def test_names_and_other_text_beside_each_other():
    bank = fn.Bank.of({"a": jnp.zeros(()), "b": jnp.zeros(())})
    loss = lambda bank, batch: jax.vmap(lambda id: bank[id])(batch["head"]).sum()
    batches = [{"head": ["a", "b", "b"], "file": [f"{i}.wav"] * 3} for i in range(4)]
    end = fn.Trainer(bank, optax.sgd(1.0), loss).fit(batches, **QUIET)
    assert dict(end.model) == {"a": -4, "b": -8}


@pytest.mark.parametrize("names", [["a", "c"], np.array(["a", "c"])], ids=["list", "array"])
def test_a_misspelt_name_is_named(names):
    bank = fn.Bank.of({"a": fn.nn.Dropout(0.0), "b": fn.nn.Dropout(0.0)})
    loss = lambda model, names: model[0] * model[1](names, jnp.ones(2)).sum()
    with pytest.raises(KeyError, match="No entry is named 'c'"):
        fn.Trainer((jnp.ones(()), bank), optax.sgd(1.0), loss).step(names)


class Plain:
    beta = 1.0


class Colour(enum.Enum):
    RED, BLUE = 1, 2


def test_an_object_that_could_change_unseen_is_refused():
    with pytest.raises(TypeError, match=r"`batch\[0\]\['config'\]` is a Plain, which could change"):
        counter(lambda w, batch: w).step({"config": Plain()})
    with pytest.raises(TypeError, match="masked array"):
        counter().step(np.ma.masked_array([1.0], [True]))
    (loop := []).append(loop)
    with pytest.raises(ValueError, match="holds itself"):
        counter().step(loop)


def test_values_that_cannot_change_are_static():
    assert losses(lambda colour: colour.value, lambda: Colour) == [1, 2]
    assert losses(lambda f: f(-1.0), lambda: [jnp.abs, jax.nn.relu]) == [1, 0]

    def growing():
        held = set()
        for i in 1, 2:
            held.add(i)
            yield held

    assert losses(sum, growing) == [1, 3]


def test_arrays_as_files_hold_them():
    rows = np.array([(1, 2.5)], [("n", "i4"), ("x", "f4")])
    assert losses(lambda rows: (rows["n"] + rows["x"]).sum(), lambda: [rows]) == [3.5]
    assert losses(jnp.sum, lambda: [np.array([1, 2], ">f4"), [[1, 2], [3, 4]]]) == [3, 10]


@pytest.mark.parametrize("form", [list, np.array])
def test_integers_that_would_wrap_are_refused_where_they_are_read(form):
    batches = [{"n": form([1]), "time": form([t])} for t in (5, 1_700_000_000_123)]
    assert counter(lambda w, batch: w * batch["n"][0]).fit(batches, **QUIET).model == -2
    with pytest.raises(OverflowError, match=r"`batch\[0\]\['time'\]` holds integers"):
        counter(lambda w, batch: w * (batch["time"][0] % 10)).fit(batches, **QUIET)
    with pytest.raises(OverflowError, match=r"`batch\[0\]` holds integers"):
        counter(lambda w, x: w * x[0]).step(batches[1]["time"])


def test_text_that_happens_to_hold_a_name_is_text():
    bank, traces = fn.Bank.of({"a": jnp.zeros(())}), []
    start = fn.Trainer(bank, optax.sgd(1.0), lambda bank, words: traces.append(1) or bank["a"])
    assert start.fit([(words,) for words in (["a", "x"], ["y", "a"])], **QUIET).steps == 2
    assert len(traces) == 1
    by_name = fn.Trainer(bank, optax.sgd(1.0), lambda b, ids: jax.vmap(b.__getitem__)(ids).sum())
    with pytest.raises((TypeError, ValueError), match="no entry is named 'c'"):
        by_name.step(["a", "c"])
