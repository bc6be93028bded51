"""Validation, logs, loaders with a state, and the files that a run keeps."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import funcnets as fn
from funcnets.checkpoint import _resume
from funcnets.testing import assert_close
from funcnets.train import _buffers

from ..reference import KEY, normal


def start(**options):
    """Each step moves the weight halfway to its batch."""
    return fn.Trainer(jnp.zeros(()), optax.sgd(0.25), lambda w, y: (w - y) ** 2, **options)


def test_validation_the_best_and_the_last_few_across_a_resume(path):
    path, seen = path / "run.st" if path.is_dir() else path.with_suffix(".st"), []
    options = {"validation": [6.5], "validation_every": 2, "keep_best": True, "keep_last": 2}
    options |= {"checkpoint": path, "checkpoint_every": 3, "progress": False}
    start().fit([8.0] * 4, **options)
    end = start().fit([8.0] * 9, callback=lambda _, metrics: seen.append(metrics), **options)
    weights = 8 - 8 * 0.5 ** np.arange(10)
    expected = np.where(np.arange(1, 10) % 2, np.nan, (weights[1:] - 6.5) ** 2)
    np.testing.assert_allclose(end.history["validation/loss"], expected)
    np.testing.assert_allclose(end.history["loss"], (weights[:-1] - 8) ** 2)
    assert ["validation/loss" in metrics for metrics in seen] == [False, True] * 2 + [False]
    kept = {x.name[len(path.stem) :]: fn.load(x, start()).steps for x in path.parent.iterdir()}
    assert kept == {".st": 9, ".best.st": 2, ".step-6.st": 6, ".step-9.st": 9}
    assert len(fn.load(path, start()).history["loss"]) == 9
    path.unlink()
    with pytest.raises(FileExistsError, match="of another run"):
        start().fit([8.0], **options)


def test_the_history_survives_in_a_folder(tmp_path):
    for steps in 2, 3:
        end = start().fit([8.0] * steps, checkpoint=tmp_path, progress=False)
    assert end.history["loss"].tolist() == [64, 16, 4]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"keep_last": 2}, "beside `checkpoint=`"),
        ({"validation": iter([1.0])}, "is an iterator"),
        ({"keep_best": True, "checkpoint": "run"}, "Pass `validation=`"),
    ],
)
def test_options_that_do_not_go_together(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        start().fit([1.0], **options)


@pytest.mark.parametrize("sparse", [False, True])
def test_the_gradients_norm_and_the_rate_as_metrics(sparse):
    rate = optax.linear_schedule(0.5, 0.0, 2)
    monitor = lambda step, g, _: {"norm": optax.tree.norm(g), "rate": rate(step), "c": g["c"][0]}
    bank = fn.Bank.of(dict.fromkeys("abcd", jnp.array([3.0, 4.0])))
    loss = lambda bank, id: (bank[id] ** 2).sum() / 2
    trainer = fn.Trainer(bank, optax.sgd(rate), loss, monitor=monitor, sparse=sparse)
    history = trainer.fit(["c", "c"], progress=False).history
    assert [history[x].tolist() for x in ("norm", "rate", "c")] == [[5, 2.5], [0.5, 0.25], [3, 1.5]]


def test_a_callback_copies_the_state_only_if_it_takes_or_keeps_it(monkeypatch):
    copies, copy, kept = [], _buffers.copy_array, []
    monkeypatch.setattr(_buffers, "copy_array", lambda x: copies.append(x) or copy(x))

    def count(callback):
        copies.clear()
        start().fit([8.0] * 4, callback=callback, progress=False)
        return len(copies)

    assert count(lambda t, metrics: [t.steps, t.history, t.evaluate([1.0]), metrics]) == count(None)
    assert (
        count(lambda t, _: kept.append(t)) == count(lambda t, _: kept.append(t.model)) > count(None)
    )
    assert [float(getattr(x, "model", x)) for x in kept] == [4, 6, 7, 7.5] * 2


class Counting:
    """An iterator with Grain's two methods."""

    def __init__(self, fails_at=None, extra=b"\xff"):
        self.at, self.read, self.fails_at, self.extra = 0, [], fails_at, extra

    def __iter__(self):
        return self

    def __next__(self):
        self.read.append(self.at)
        self.at += 1
        return np.nan if self.at - 1 == self.fails_at else float(self.at)

    def get_state(self):
        return {"at": np.int64(self.at), 3: (self.extra, [None, np.ones(2)])}

    def set_state(self, state):
        assert state[3][0] == self.extra and state[3][1][0] is None
        self.at = int(state["at"])


@pytest.mark.parametrize("extra, first_read", [(b"\xff", 20), (Ellipsis, 0)])
def test_a_loader_resumes_behind_what_was_read_ahead(extra, first_read, tmp_path):
    options = {"checkpoint": tmp_path / "run", "progress": False}
    with pytest.raises(FloatingPointError):
        start().fit(broken := Counting(20, extra), 40, **options)
    end = start().fit(loader := Counting(None, extra), 40, **options)
    assert len(broken.read) > 21 and loader.read == list(range(first_read, 40))
    assert end.model == start().fit(Counting(), 40, progress=False).model


def test_an_error_of_the_loader_and_the_limit_on_steps_outlast_a_bad_batch():
    def batches():
        yield from [1.0, 1.0, np.nan, 1.0]
        raise OSError("disk")

    for origin, steps in (batches(), None), (lambda i: np.nan if i == 2 else 1.0, 9):
        with pytest.raises(FloatingPointError) as caught:
            start().fit(origin, steps, progress=False)
        go_on = lambda error=caught.value: error.trainer.fit(error.batches, progress=False)
        if steps:
            assert go_on().steps == 9
        else:
            with pytest.raises(OSError):
                go_on()


def adapted():
    stack = fn.Stack(lambda key: fn.nn.Linear(64, 64, key=key), 4, key=KEY)
    return fn.nn.add_lora(fn.freeze(stack), 1, key=KEY)


def tuning():
    return fn.Trainer(adapted(), optax.adam(0.1), lambda m, x: m(x).std())


def test_frozen_arrays_are_written_once(tmp_path, monkeypatch):
    monkeypatch.setattr(_resume, "_MUCH_FROZEN", 1000)
    batches, options = (
        itertools.repeat(normal(0, 2, 64)),
        {"checkpoint_every": 1, "progress": False},
    )
    tuning().fit(batches, 2, checkpoint=tmp_path / "run", keep_last=1, **options)
    [frozen] = tmp_path.glob("*.frozen")
    written = frozen.stat().st_mtime_ns
    end = tuning().fit(batches, 4, checkpoint=tmp_path / "run", keep_last=1, **options)
    assert frozen.stat().st_mtime_ns == written and len([*tmp_path.iterdir()]) == 3
    assert (tmp_path / "run").stat().st_size < frozen.stat().st_size / 4
    blank = jax.tree.map(jnp.zeros_like, adapted())
    assert_close(fn.load(tmp_path / "run", blank), end.model, 1e-30)
    frozen.write_bytes(frozen.read_bytes()[:-8] + bytes(8))
    deleting = lambda trainer, _: frozen.unlink() if trainer.steps == 1 else None
    for name, callback in ("mends", None), ("writes again", deleting):
        tuning().fit(batches, 2, checkpoint=tmp_path / name, callback=callback, **options)
        assert_close(
            fn.load(tmp_path / name, blank)[0].base_module, end.model[0].base_module, 1e-30
        )
    frozen.unlink()
    with pytest.raises(FileNotFoundError, match="Copy that file too"):
        fn.load(tmp_path / "run", blank)


def test_adapters_alone(path):
    tuned = tuning().step(normal(0, 2, 64))[0].model
    fn.save(path, tuned, frozen=False)
    assert_close(fn.load(path, adapted(), partial=True), tuned, 1e-30)
    with pytest.raises(ValueError, match="kernel: not in the file"):
        fn.load(path, adapted())
    fn.save(path, tuned)
    with pytest.raises(FileExistsError, match="would drop"):
        fn.save(path, tuned, frozen=False)


def test_a_dot_in_a_name_and_new_bests_leave_the_last_few_alone(tmp_path):
    options = {"validation": [8.0], "validation_every": 2, "keep_best": True, "keep_last": 2}
    for name in "rate0.1", "rate0.01":
        start().fit(
            [8.0] * 9, checkpoint=tmp_path / name, checkpoint_every=3, progress=False, **options
        )
    ends = {x.name.removeprefix("rate0.1") for x in tmp_path.glob("rate0.1*")}
    assert ends == {"", ".best", ".step-6", ".step-9"}
