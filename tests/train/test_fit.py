import itertools
import os
import signal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import funcnets as fn
from funcnets.testing import assert_close, compilations
from funcnets.train import _run

from ..optim.test_optimisers import same_bits
from ..reference import KEY, normal

QUIET = {"progress": False}


def block(key):
    return fn.nn.Sequential(fn.nn.Linear(3, 3, key=key), fn.nn.BatchNorm(3), fn.nn.Dropout(0.2))


def loss(model, name, x, key):
    y, blocks = model["blocks"].update(x, key=key)
    value = (model["heads"][name](y) ** 2).mean()
    return fn.Loss(value, {"mean": y.mean(), "y": y}, {**model, "blocks": blocks})


def trainer(**options):
    heads = fn.Bank(lambda key: fn.nn.Linear(3, 1, key=key), list("abcde"), key=KEY)
    model = {"blocks": fn.Stack(block, 4, key=KEY), "heads": heads}
    return fn.Trainer(model, optax.adamw(0.01, eps=1e-3), loss, key=KEY, **options)


def batch(step):
    return "abc"[step % 3], np.random.default_rng(step).standard_normal((4, 3), np.float32)


def counter(loss=lambda w, x: w * x, **options):
    """Each step subtracts its batch."""
    return fn.Trainer(jnp.zeros(()), optax.sgd(1.0), loss, **options)


@pytest.mark.parametrize("sparse", [False, True])
def test_fit_equals_a_loop_of_steps(sparse):
    start = stepped = trainer(sparse=sparse)
    batches, losses = [*map(batch, range(20)), ("d", np.asarray(normal(0, 2, 3)))], []
    for one in batches:
        stepped, metrics = stepped.step(*one)
        losses.append(metrics["loss"])
    fitted = start.fit(iter(batches), **QUIET)
    assert_close((fitted.model, fitted.history["loss"]), (stepped.model, jnp.stack(losses)))
    assert (fitted.steps, start.steps, sorted(fitted.history)) == (21, 0, ["loss", "mean"])
    assert same_bits(start.model, trainer().model)


@pytest.mark.parametrize("size", [1, 2**17])
def test_a_loader_may_fill_one_array_again(size):
    def loader(buffer):
        for i in range(50):
            buffer[:] = i
            yield buffer

    end = counter(lambda w, x: w * x.mean()).fit(loader(np.zeros(size, np.float32)), **QUIET)
    assert end.model == -sum(range(50))


def test_a_callback_keeps_its_trainers_and_can_stop():
    seen = []

    def callback(trainer, metrics):
        seen.append((trainer, metrics["loss"]))
        return trainer.steps == 9

    end = counter().fit(lambda step: 1.0, callback=callback, callback_every=3, **QUIET)
    assert [(t.model, loss, len(t.history["loss"])) for t, loss in seen] == [
        (-3, -2, 3),
        (-6, -5, 6),
        (-9, -8, 9),
    ]
    assert end.fit(itertools.repeat(1.0), 2, **QUIET).model == -11 and end.model == -9


def test_the_progress_bar(capsys):
    counter().fit([1.0] * 5)
    assert "5/5" in (shown := capsys.readouterr().err) and "loss=-4" in shown


def raises_after(n, error):
    yield from [1.0] * n
    raise error


def ctrl_c_after(n):
    yield from [1.0] * n
    os.kill(os.getpid(), signal.SIGINT)
    yield from [1.0] * n


def stops_running(w, x):
    return w * eqx.error_if(x, x < 0, "negative")


@pytest.mark.parametrize(
    "loss, batches, error, message",
    [
        (None, lambda: [1.0] * 300 + [np.nan] + [1.0] * 9, FloatingPointError, "step 300.*is nan"),
        (
            lambda w, x: w + jnp.sqrt(x * w**2 + x),
            lambda: [1e-20] * 300 + [0.0, 1.0],
            FloatingPointError,
            "gradient",
        ),
        (None, lambda: [1.0] * 300 + [np.ones(2), 1.0], TypeError, "must be a scalar"),
        (None, lambda: raises_after(300, OSError("disk")), OSError, "disk"),
        (None, lambda: ctrl_c_after(300), KeyboardInterrupt, None),
        (stops_running, lambda: [1.0] * 300 + [-1.0] + [1.0] * 9, Exception, "negative"),
    ],
)
def test_what_stops_fit_leaves_the_last_good_trainer(loss, batches, error, message, tmp_path):
    start = counter(loss) if loss else counter()
    with pytest.raises(error, match=message) as caught:
        start.fit(batches(), checkpoint=tmp_path / "run", **QUIET)
    last = caught.value.trainer
    assert (last.steps, last.model, len(last.history["loss"])) == (300, -300, 300)
    assert fn.load(tmp_path / "run", start).model == -300 and start.model == 0


@pytest.mark.parametrize("size", [1, 2**19])
def test_an_optimiser_that_makes_nan_from_a_finite_gradient(size):
    root = optax.stateless(lambda gradient, _: -jnp.sqrt(gradient))
    start = fn.Trainer(jnp.zeros(size), root, lambda w, x: w.sum() * x, donate=True)
    with pytest.raises(FloatingPointError, match="step 3") as caught:
        start.fit([4.0, 4.0, 1.0, -1.0, 4.0], **QUIET)
    assert caught.value.trainer.steps == 3 and (caught.value.trainer.model == -5).all()


def test_ctrl_c_during_a_call_loses_nothing(monkeypatch):
    advance = fn.Trainer._advance

    def interrupted(*args):
        out = advance(*args)
        os.kill(os.getpid(), signal.SIGINT)
        return out

    monkeypatch.setattr(fn.Trainer, "_advance", interrupted)
    with pytest.raises(KeyboardInterrupt) as caught:
        counter(donate=True).fit([1.0] * 9, **QUIET)
    assert (caught.value.trainer.steps, caught.value.trainer.model) == (1, -1)


@pytest.mark.parametrize("batches", [batch, [*map(batch, range(40))]], ids=["function", "list"])
def test_resuming_is_bit_identical(batches, tmp_path):
    def crash(trainer, _):
        if trainer.steps == 17:
            os.rename(tmp_path / "run", tmp_path / "left")  # what a killed process would leave
            raise SystemExit

    whole = trainer().fit(batches, 40, **QUIET)
    with pytest.raises(SystemExit):
        trainer().fit(batches, 40, callback=crash, checkpoint=tmp_path / "run", checkpoint_every=7)
    for path in tmp_path / "left", tmp_path / "run", tmp_path / "run":
        resumed = trainer().fit(batches, 40, checkpoint=path, **QUIET)
        assert same_bits((resumed, resumed.history), (whole, whole.history))


def test_a_checkpoint_of_something_else_is_not_overwritten(tmp_path):
    counter().fit([1.0] * 5, checkpoint=tmp_path / "run", **QUIET)
    with pytest.raises(ValueError, match="past the end"):
        counter().fit([1.0] * 3, checkpoint=tmp_path / "run", **QUIET)
    with pytest.raises(FileExistsError, match="step 5"):
        counter().fit([1.0] * 6, **QUIET).fit([1.0], checkpoint=tmp_path / "run", **QUIET)
    fn.load(tmp_path / "run", counter()).step(1.0)[0].fit([1.0], checkpoint=tmp_path / "run")
    fn.save(tmp_path / "model", jnp.ones(()))
    with pytest.raises(ValueError, match="not a trainer's"):
        counter().fit([1.0], checkpoint=tmp_path / "model", **QUIET)


@pytest.mark.parametrize("every", [2, 100])
def test_a_save_that_fails_loses_no_trainer(every, tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space") as caught:
        counter().fit([1.0] * 5, checkpoint=tmp_path / "run", checkpoint_every=every, **QUIET)
    assert caught.value.trainer.model == -min(every, 5) and not [*tmp_path.iterdir()]


def test_a_state_whose_dtype_settles():
    optimiser = optax.chain(optax.scale(jnp.float32(-0.25)), optax.trace(0.5))
    start = fn.Trainer(jnp.ones(2, jnp.bfloat16), optimiser, lambda w, x: w @ x)
    assert start.fit([jnp.ones(2)] * 3, **QUIET).model.tolist() == [-0.0625] * 2


def test_donation_is_invisible_but_for_the_old_trainer():
    model = {"w": jnp.zeros(3), "frozen": fn.freeze(jnp.ones(3))}
    loss = lambda m: fn.Loss(m["w"] @ m["frozen"], {"w": m["w"]})
    first = fn.Trainer(model, optax.sgd(1.0), loss, donate=True).step()[0]
    read = first.model
    second, metrics = first.step()
    memory = second._arrays.peek()[-1].unsafe_buffer_pointer()
    third, _ = second.step()
    assert third._arrays.peek()[-1].unsafe_buffer_pointer() == memory
    assert [x["w"][0] for x in (model, read, metrics, third.model)] == [0, -1, -1, -3]
    with pytest.raises(RuntimeError, match="used up"):
        second.step()


def test_a_failed_step_does_not_use_a_donating_trainer_up():
    start = counter(donate=True).step(1.0)[0]
    with pytest.raises(TypeError):
        start.step(jnp.ones(2))
    assert start.step(1.0)[0].model == -2


def test_a_second_fit_and_a_loaded_trainer_do_not_compile(tmp_path):
    for steps in 2, 3:
        trainer().fit(batch, steps, checkpoint=tmp_path / "run", **QUIET)
    with compilations() as events:
        trainer().fit(batch, 30, checkpoint=tmp_path / "run", **QUIET)
    assert not events


def test_explain_names_what_changed(capsys):
    def run(rate, x):
        model = fn.nn.Sequential(fn.nn.Linear(2, 2, key=KEY), fn.nn.LayerNorm(2, epsilon=rate))
        fn.Trainer(model, optax.sgd(1.0), lambda m, x: m(x).sum(), explain=True).step(x)
        return capsys.readouterr().err

    run(0.125, jnp.ones(2))
    assert run(0.125, jnp.ones(2)) == ""
    assert "`model.layers[1].epsilon` was 0.125 and is now 0.25" in run(0.25, jnp.ones(2))
    assert "`batch[0]` was float32 of shape (2,) and is now" in run(0.25, jnp.ones((3, 2)))


def test_summary():
    heads = fn.Bank(lambda key, n: fn.nn.Linear(3, n, key=key), {"a": 1, "b": 4, "c": 4}, key=KEY)
    model = fn.freeze(
        {"blocks": fn.Stack(block, 4, key=KEY), "heads": heads}, lambda m: m["blocks"][0]
    )
    table = fn.summary(model)
    assert (table.parameters, table.trainable, table.bytes) == (72 + 36, 54 + 36, 4 * (108 + 24))
    rows = [" ".join(line.split()) for line in str(table).splitlines()]
    assert "['heads'] Bank of 3 in 2 shapes" in rows
    assert "['heads'][name].kernel float32[3, 1..4] 27 108" in rows
    assert "['blocks'][:].layers[0].kernel float32[3, 3] 36 9 144" in rows
    assert fn.summary(eqx.filter_eval_shape(lambda: heads)).parameters == 36
    assert jax.tree.leaves(fn.summary(fn.roll([*heads.values(), jnp.tanh])).parameters) == [36]


@pytest.mark.parametrize("size", [2, 2**18 + 1])
def test_the_next_step_is_sent_before_this_one_is_known_and_waits_its_turn(size, monkeypatch):
    wait, running = _run.Run._wait, []
    monkeypatch.setattr(
        _run.Run, "_wait", lambda run: running.append(len(run.running)) or wait(run)
    )
    monkeypatch.setattr(_run, "SECONDS_PER_CALL", 0)
    start = fn.Trainer(jnp.zeros(size), optax.sgd(1.0), lambda w, x: (w * x).sum())
    with pytest.raises(FloatingPointError, match="In step 3") as caught:
        start.fit([1.0, 2.0, 4.0, np.nan, 8.0, 16.0, 32.0], progress=False)
    assert running[:3] == [2] * 3 and (caught.value.trainer.model == -7).all()
    end = caught.value.trainer.fit(caught.value.batches, progress=False)
    assert end.steps == 6 and (end.model == -63).all()


def test_batches_on_the_device_stay_there(monkeypatch):
    start, batches = fn.Trainer(jnp.zeros(3), optax.sgd(1.0), jnp.dot), list(jnp.ones((300, 3)))
    on_host = []
    monkeypatch.setattr(
        np, "empty", lambda *args, empty=np.empty: on_host.append(args) or empty(*args)
    )
    assert start.fit(batches, progress=False).model.tolist() == [-300] * 3
    assert not [shape for shape, *_ in on_host if shape == (128, 3)]
