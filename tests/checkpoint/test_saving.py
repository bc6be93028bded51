"""`save` loses nothing: not a leaf, not the user's files, and not a good checkpoint."""

import argparse
import collections
import dataclasses
import enum
import functools
import os
import pathlib
import shutil
import stat

import equinox as eqx
import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import funcnets as fn
from funcnets.checkpoint.files import _orbax

from ..train.test_fit import QUIET, counter
from .test_checkpoints import FORMATS, stored_trainer

Pair = collections.namedtuple("Pair", "inference other")
Colour = enum.Enum("Colour", "RED BLUE")
Level = enum.IntEnum("Level", "LOW HIGH")


@dataclasses.dataclass
class Record:
    held: object


class Module(eqx.Module):
    held: object


class Scales:
    def __init__(self, w):
        self.w = w

    def __call__(self, x):
        return self.w * x


def closure(w):
    return lambda x: w * x


# Each makes a leaf from a number, so that what is saved and `like` differ in all their data.
SAVED = {
    **{
        dtype: lambda n, dtype=dtype: jnp.full((2, 1), n, dtype)
        for dtype in ["float32", "bfloat16", "bool", "int4", "float8_e5m2", "complex64"]
    },
    "float64": lambda n: np.full(2, n / 3),
    "int64": lambda n: np.int64(n << 40),
    "strided": lambda n: (np.arange(12).reshape(3, 4) * n)[::-1, ::2],
    "key": jax.random.key,
    "int": lambda n: -n,
    "float": lambda n: n / 3,
    "infinity": lambda n: np.inf if n else 0.0,
    "flag": bool,
    "str": lambda n: "naïve\0\ud800" * n,
    "None": lambda n: None,
}
REFUSED = {
    "bytes": lambda n: b"a" * n,
    "enum": lambda n: list(Colour)[n],
    "int enum": lambda n: list(Level)[n],
    "set": lambda n: {n},
    "huge int": lambda n: n + 2**70,
    "path": lambda n: pathlib.Path(str(n)),
    "strings": lambda n: np.array([str(n)]),
    "NumPy bytes": lambda n: np.array([b"%d" % n]),
    "structured": lambda n: np.array([(n, n)], [("a", "i4"), ("b", "f4")]),
    "big-endian": lambda n: np.array([n], ">f4"),
    "objects": lambda n: np.array([n, None]),
    "dates": lambda n: np.array([n], "datetime64[D]"),
    "durations": lambda n: np.array([n], "timedelta64[s]"),
    "masked": lambda n: np.ma.masked_array([1.0], [bool(n)]),
    "dataclass": lambda n: Record(jnp.full(2, n)),
    "UserDict": lambda n: collections.UserDict(w=jnp.full(2, n)),
    "Namespace": lambda n: argparse.Namespace(w=jnp.full(2, n)),
    "deque": lambda n: collections.deque([jnp.full(2, n)]),
    "generator": np.random.default_rng,
    "callable": lambda n: Scales(jnp.full(2, n)),
    "closure": lambda n: closure(jnp.full(2, n)),
    "partial": lambda n: functools.partial(jnp.multiply, jnp.full(2, n)),
}
NAMES = ["a", "a.b", "a%2Eb", "", "%", "0", "inference", "__metadata__", "model", "é/ \n", "\ud800"]


def containers(parts):
    def keyed(kind, makers):
        return lambda n: kind({key: make(n) for key, make in makers.items()})

    def listed(kind, makers):
        return lambda n: kind([make(n) for make in makers])

    kinds = [dict, collections.OrderedDict, functools.partial(collections.defaultdict, list)]
    keys = [st.sampled_from(NAMES), st.integers(0, 2), st.tuples(st.sampled_from(NAMES))]
    repeated = [lambda x: fn.Stack.of(x * 2), lambda x: fn.Bank.of(dict.fromkeys("ab", x[0]))]
    arrays = st.lists(st.just(SAVED["float32"]), min_size=1, max_size=1)
    single = [lambda x: Pair(x[0], x[0]), lambda x: Module(x[0])]
    return st.one_of(
        *(
            st.builds(keyed, st.sampled_from(kinds), st.dictionaries(key, parts, max_size=3))
            for key in keys
        ),
        st.builds(listed, st.sampled_from([list, tuple]), st.lists(parts, max_size=3)),
        st.builds(listed, st.sampled_from(single), st.lists(parts, min_size=1, max_size=1)),
        st.builds(listed, st.sampled_from(repeated), arrays),
    )


LEAVES = st.sampled_from([*SAVED.values()] * 8 + [*REFUSED.values()])


@hypothesis.settings(max_examples=20 * hypothesis.settings().max_examples)
@hypothesis.given(st.recursive(LEAVES, containers, max_leaves=8))
def test_save_refuses_or_round_trips(tmp_path_factory, make):
    file = tmp_path_factory.mktemp("trees") / "file"
    try:
        fn.save(file, make(1))
    except (TypeError, ValueError) as error:
        assert "cannot be saved" in str(error) or "nothing to save" in str(error)
        assert not [*file.parent.iterdir()]
    else:
        assert eqx.tree_equal(fn.load(file, make(0)), make(1), typematch=True)


def test_what_is_saved_comes_back_under_any_name(path):
    make = lambda n: {name: {k: f(n) for k, f in SAVED.items()} for name in NAMES[:-1]}
    nested = lambda n: [make(n), {"inference": bool(n)}, Pair(n, n), Module({"inference": n})]
    fn.save(path, nested(1))
    assert eqx.tree_equal(fn.load(path, nested(0)), nested(1), typematch=True)


@pytest.mark.parametrize("name", REFUSED)
def test_what_would_not_come_back_is_refused_by_its_path(name, tmp_path):
    with pytest.raises(TypeError, match=r"The leaf 'extra\.1' cannot be saved"):
        fn.save(tmp_path / "file", {"w": jnp.ones(2), "extra": [None, REFUSED[name](1)]})


def test_a_run_that_cannot_be_saved_fails_before_its_first_step(tmp_path):
    start = counter(lambda model, x: model[0] * x).with_model((jnp.ones(()), {1}))
    with pytest.raises(TypeError, match="cannot be saved"):
        start.fit(batches := iter([1.0]), checkpoint=tmp_path / "run")
    assert next(batches) == 1


@pytest.mark.parametrize("url", ["gs://bucket/run", pathlib.Path("s3://bucket/run")])
def test_a_url_is_refused(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    calls = [fn.save, fn.load, lambda url, _: counter().fit([1.0], checkpoint=url)]
    for call in calls:
        with pytest.raises(ValueError, match="is a URL"):
            call(url, jnp.ones(2))
    assert not [*tmp_path.iterdir()]


def test_the_users_files_in_a_checkpoint_folder_stay(tmp_path):
    def callback(trainer, _):
        for name in str(trainer.steps), *(x.name for x in tmp_path.glob("funcnets-*")):
            (tmp_path / name).mkdir(exist_ok=True)
            written.add(tmp_path / name / "sample.txt")
            (tmp_path / name / "sample.txt").write_text("mine")

    written = set()
    for steps in 2, 4:
        options = {"checkpoint": tmp_path, "checkpoint_every": 1, "callback": callback}
        counter().fit([1.0] * steps, **options, **QUIET)
    assert {file.read_text() for file in written} == {"mine"} and len(written) == 8
    assert len([*tmp_path.glob("*/arrays")]) == 1 and fn.load(tmp_path, counter()).model == -4


def test_a_format_1_folder_goes_on(tmp_path):
    folder = shutil.copytree(FORMATS / "1.orbax", tmp_path / "run")
    for steps in 2, 3:
        assert stored_trainer().fit(["b"] * steps, checkpoint=folder, **QUIET).steps == steps
    assert [entry.name for entry in folder.iterdir()] == ["funcnets-1"]


def test_a_save_that_was_cut_off_is_passed_over(tmp_path):
    fn.save(tmp_path, jnp.zeros(2))
    shutil.copytree(tmp_path / "funcnets-0", tmp_path / "funcnets-1.orbax-checkpoint-tmp")
    fn.save(tmp_path, jnp.ones(2))
    assert fn.load(tmp_path, jnp.zeros(2)).tolist() == [1, 1]
    assert [entry.name for entry in tmp_path.iterdir()] == ["funcnets-1"]


@pytest.mark.parametrize("data", [b"my notes", safetensors.numpy.save({"w": np.ones(2)})])
def test_another_programs_file_is_not_replaced(data, tmp_path):
    (tmp_path / "file").write_bytes(data)
    with pytest.raises(FileExistsError, match="delete that file first"):
        fn.save(tmp_path / "file", {"w": np.zeros(2)})
    with pytest.raises(ValueError, match=r"not a|damaged"):
        counter().fit([1.0], checkpoint=tmp_path / "file")
    assert (tmp_path / "file").read_bytes() == data


def test_a_link_is_followed(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "file")
    for value in 0, 1:
        fn.save(tmp_path / "link", jnp.full(1, value))
    assert (tmp_path / "link").is_symlink() and fn.load(tmp_path / "file", jnp.full(1, 0)) == 1


def test_nan_replaces_only_nan(path):
    make = lambda *values: fn.Stack.of([jnp.float32(x) for x in values])
    for second in 1, 2:
        fn.save(path, make(np.nan, second))
    with pytest.raises(FloatingPointError, match="`1` holds NaN"):
        fn.save(path, make(np.nan, np.nan))
    assert fn.load(path, make(0, 0))[1] == 2


def test_the_new_name_reaches_the_disk(tmp_path, monkeypatch):
    file, synced = tmp_path / "new" / "file", []

    def fsync(descriptor):
        status = os.fstat(descriptor)
        synced.append((stat.S_ISDIR(status.st_mode) and status.st_ino, file.exists()))

    monkeypatch.setattr(os, "fsync", fsync)
    fn.save(file, jnp.ones(2))
    folders = tmp_path.stat().st_ino, file.parent.stat().st_ino
    assert synced == [(folders[0], False), (False, False), (folders[1], True)]


def test_resuming_from_a_folder_reads_each_array_once(tmp_path, monkeypatch):
    stored_trainer().fit(["b"], checkpoint=tmp_path, **QUIET)
    restore, read = _orbax._restore, []
    monkeypatch.setattr(_orbax, "_restore", lambda f, hows: read.extend(hows) or restore(f, hows))
    stored_trainer().fit(["b"], checkpoint=tmp_path, **QUIET)
    assert len(read) == len(set(read)) > 5
