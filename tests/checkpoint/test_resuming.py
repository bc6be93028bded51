"""A run that stops loses nothing, and goes on only as itself."""

import itertools
import signal
import subprocess
import sys

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import funcnets as fn

from ..optim.test_optimisers import same_bits
from ..reference import KEY
from ..train.test_fit import QUIET, batch, counter, stops_running, trainer


def fail():
    raise OSError("disk")


STOPS = {
    OSError: fail,
    KeyboardInterrupt: lambda: signal.raise_signal(signal.SIGINT),
    SystemExit: lambda: signal.raise_signal(signal.SIGTERM),
}
STEPS = 24
stops = st.tuples(
    st.integers(0, STEPS - 1),
    st.sampled_from(list(STOPS)),
    st.sampled_from(["loader", "callback"]),
)


@hypothesis.given(
    st.lists(stops, min_size=1, max_size=3, unique_by=lambda stop: stop[0]),
    st.sampled_from([1, 5, 1000]),
    st.booleans(),
    st.booleans(),
)
def test_resuming_equals_not_stopping(tmp_path_factory, stops, every, sparse, from_function):
    start, path = trainer(sparse=sparse), tmp_path_factory.mktemp("run") / "run"

    def run(at=None, error=None, place=None):
        def loader(step):
            if (step, place) == (at, "loader"):
                STOPS[error]()
            return batch(step)

        def callback(trainer, _):
            if trainer.steps == at + 1:
                STOPS[error]()

        batches = loader if from_function else map(loader, itertools.count())
        options = {"callback": callback} if place == "callback" else {}
        return start.fit(
            batches, STEPS, checkpoint=path, checkpoint_every=every, **options, **QUIET
        )

    for at, error, place in sorted(stops, key=lambda stop: stop[0]):
        with pytest.raises(error) as caught:
            run(at, error, place)
        assert caught.value.trainer.steps == at + (place == "callback")
        assert not path.exists() or same_bits(fn.load(path, start), caught.value.trainer)
    assert same_bits(run(), start.fit(batch, STEPS, **QUIET))


TRAINS_FOREVER = """
import itertools, sys, jax.numpy as jnp, optax, funcnets as fn
trainer = fn.Trainer(jnp.zeros(()), optax.sgd(1.0), lambda w, x: w * x)
def batch(step):
    if step == 500:
        print("running", flush=True)
    return 1.0
trainer.fit(batch, 10**7, checkpoint=sys.argv[1], checkpoint_every=10**7, progress=False)
"""


def test_a_process_that_is_terminated_saves_and_ends(tmp_path):
    command = [sys.executable, "-c", TRAINS_FOREVER, tmp_path / "run"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
    saved = fn.load(tmp_path / "run", counter())
    assert process.returncode == 143 and saved.steps == -saved.model > 200


def test_the_programs_own_handler_of_sigterm_is_called_and_kept(tmp_path):
    heard = []
    handler = lambda *_: heard.append(1)
    before = signal.signal(signal.SIGTERM, handler)
    try:
        batches = lambda step: (step == 3 and STOPS[SystemExit]()) or 1.0
        assert counter().fit(batches, 9, checkpoint=tmp_path / "run", **QUIET).steps == 9
    finally:
        assert signal.signal(signal.SIGTERM, before) is handler and heard == [1]


@pytest.mark.parametrize("through", ["the iterator", "the error"])
@pytest.mark.parametrize("bad", [np.nan, -1.0, np.ones(2), object])
def test_no_batch_that_was_read_ahead_is_lost(bad, through):
    batches = iter([*map(float, range(1, 501)), bad, *map(float, range(501, 1000))])
    with pytest.raises(Exception, match=r"nan|negative|scalar|'<'") as caught:
        counter(stops_running).fit(batches, **QUIET)
    rest = batches if through == "the iterator" else caught.value.batches
    end = caught.value.trainer.fit(rest, **QUIET)
    assert (end.steps, end.model) == (999, -sum(range(1000)))


@pytest.mark.parametrize("how", [{"steps": 150}, {"callback": lambda t, _: t.steps == 150}])
def test_a_run_that_ends_takes_no_more_batches_than_it_uses(how):
    batches = iter(range(1000))
    counter().fit(batches, **how, **QUIET)
    assert next(batches) == 150


def masked_mean(w, mask):
    return (w.sum() * mask).sum() / mask.sum()


@pytest.mark.parametrize("size", [1, 2**19])
@pytest.mark.parametrize(
    "optimiser",
    [optax.apply_if_finite(optax.adam(0.5), 3), optax.chain(optax.zero_nans(), optax.adam(0.5))],
    ids=["apply_if_finite", "zero_nans"],
)
def test_an_optimiser_may_skip_bad_steps(optimiser, size):
    start = stepped = fn.Trainer(jnp.zeros(size), optimiser, masked_mean)
    batches = [np.full(2, i % 4 != 2, np.float32) for i in range(9)]
    for mask in batches:
        stepped, _ = stepped.step(mask)
    end = start.fit(batches, **QUIET)
    fn.testing.assert_close((end.model, end.opt_state), (stepped.model, stepped.opt_state))
    assert np.isnan(end.history["loss"]).tolist() == [i % 4 == 2 for i in range(9)]


def test_an_optimiser_that_gives_up_skipping_stops_the_run():
    start = fn.Trainer(jnp.zeros(1), optax.apply_if_finite(optax.sgd(1.0), 2), masked_mean)
    with pytest.raises(FloatingPointError) as caught:
        start.fit([np.ones(2)] + [np.zeros(2)] * 5, **QUIET)
    assert (caught.value.trainer.steps, caught.value.trainer.model) == (3, -1)


@pytest.mark.parametrize("size", [2, 2**18])
def test_statistics_that_overflow_stop_the_run_before_it_saves(size, tmp_path):
    def loss(model, x):
        y, norm = model["norm"](x)
        value = model["w"].sum() + jnp.nan_to_num(jax.lax.stop_gradient(y)).mean()
        return fn.Loss(value, model=model | {"norm": norm})

    model = {"w": jnp.zeros(size), "norm": fn.nn.BatchNorm(2)}
    start, x = fn.Trainer(model, optax.sgd(1.0), loss), np.float32([[1, 2], [3, 5]])
    with pytest.raises(FloatingPointError, match="running statistic"):
        start.fit([x, x, x * 1e20, x], checkpoint=tmp_path / "run", checkpoint_every=1, **QUIET)
    assert same_bits(fn.load(tmp_path / "run", start), start.fit([x, x], **QUIET))


def tunable(dropout=0.25, rate=0.5, key=KEY, stack=fn.Stack.of):
    layers = [fn.nn.Sequential(fn.nn.Dropout(dropout), fn.nn.LayerNorm(4))] * 2
    optimiser = optax.inject_hyperparams(optax.sgd)(rate)
    return fn.Trainer(stack(layers), optimiser, lambda m, x, key: m(x, key=key)[0], key=key)


@pytest.mark.parametrize(
    "other, message",
    [
        ({"dropout": 0.5}, "rate: 0.25 in the file, but 0.5 in the trainer"),
        ({"dropout": 0.5, "stack": fn.roll}, "rate: 0.25 in the file, but 0.5 in the trainer"),
        ({"rate": 0.125}, "learning_rate: 0.5 in the file, but 0.125 in the trainer"),
        ({"key": jax.random.key(99)}, "another `key`"),
    ],
)
def test_a_resume_with_other_settings_is_refused(other, message, tmp_path):
    batches = [np.arange(4.0)] * 4
    tunable().fit(batches, 2, checkpoint=tmp_path / "run", **QUIET)
    with pytest.raises(ValueError, match=message):
        tunable(**other).fit(batches, checkpoint=tmp_path / "run", **QUIET)
    assert tunable().fit(batches, checkpoint=tmp_path / "run", **QUIET).steps == 4


def test_a_partial_load_goes_on_with_the_programs_settings(tmp_path, capsys):
    before = tunable().fit([np.arange(4.0)] * 2, checkpoint=tmp_path / "run", **QUIET)
    after = fn.load(tmp_path / "run", tunable(0.5, 0.125), partial=True)
    assert (after.model[1][0].rate, after.opt_state.hyperparams["learning_rate"]) == (0.5, 0.125)
    assert same_bits(after.model[1][1], before.model[1][1]) and after.steps == 2
    assert "learning_rate" in capsys.readouterr().err


def test_an_injected_schedule_is_no_setting(tmp_path):
    make = lambda: tunable(rate=optax.linear_schedule(1.0, 0.0, 4))
    batches = [np.arange(4.0)] * 4
    make().fit(batches, 2, checkpoint=tmp_path / "run", **QUIET)
    resumed = make().fit(batches, checkpoint=tmp_path / "run", **QUIET)
    assert same_bits(resumed, make().fit(batches, **QUIET))


def test_an_injected_rate_is_set_or_the_attempt_is_refused():
    start = fn.Trainer(jnp.zeros(()), optax.inject_hyperparams(optax.sgd)(1.0), lambda w: w)
    start.opt_state.hyperparams["learning_rate"] = 0.0
    with pytest.raises(TypeError, match="with_opt_state"):
        start.step()
    (state := start.opt_state).hyperparams["learning_rate"] = 0.25
    assert start.with_opt_state(state).step()[0].model == -0.25
    with pytest.raises(ValueError, match=r"learning_rate.*of shape \(2,\)"):
        start.with_opt_state(optax.tree.set(start.opt_state, learning_rate=jnp.ones(2)))


@pytest.mark.parametrize("saved_before", [False, True])
def test_a_branch_does_not_replace_another(saved_before, tmp_path):
    path = tmp_path / "run"
    trunk = counter().fit([1.0] * 3, checkpoint=path if saved_before else None, **QUIET)
    one, other = trunk.step(1.0)[0], trunk.step(2.0)[0]
    one.fit([1.0], checkpoint=path, **QUIET)
    with pytest.raises(FileExistsError, match="was not saved as or loaded from"):
        other.fit([2.0] * 9, **QUIET).fit([2.0], checkpoint=path, **QUIET)
    with pytest.raises(FileExistsError, match="was not saved as or loaded from"):
        other.step(2.0)[0].fit([2.0], checkpoint=path, **QUIET)
    assert fn.load(path, trunk).model == -5


def test_a_run_does_not_replace_what_another_wrote_meanwhile(tmp_path):
    other = lambda *_: fn.save(tmp_path / "run", counter().step(7.0)[0])
    with pytest.raises(FileExistsError, match="Another run") as caught:
        counter().fit([1.0] * 3, callback=other, checkpoint=tmp_path / "run", **QUIET)
    assert (fn.load(tmp_path / "run", counter()).model, caught.value.trainer.model) == (-7, -3)


def test_a_run_goes_on_in_its_own_checkpoint_whatever_it_does_between(tmp_path):
    path, run = tmp_path / "run", counter()
    for change in lambda t: t, lambda t: t.step(0.0)[0], lambda t: t.with_model(t.model):
        run = change(run.fit([1.0], checkpoint=path, **QUIET))
    compiled_step = jax.jit(lambda t: t.step(0.0)[0])
    compiled_step(fn.load(path, run)).fit([1.0], checkpoint=path, **QUIET)
    assert fn.load(path, counter()).model == -4


@pytest.mark.parametrize("form", [iter, lambda batches: batches.__getitem__])
@pytest.mark.parametrize("stop_at", [1, 2, 3, 4])
def test_a_resume_skips_the_batches_that_failed_too(form, stop_at, path):
    def program(steps):
        run, batches = counter(), form([1.0, np.nan, 10.0, np.nan, np.nan, 100.0, 1000.0])
        while True:
            try:
                return run.fit(batches, steps - run.steps, checkpoint=path, **QUIET)
            except FloatingPointError as error:
                run, batches = error.trainer, error.batches

    program(stop_at)
    assert program(4).model == -1111


def test_a_rate_that_the_run_set_resumes_aloud(path, capsys):
    start = fn.Trainer(jnp.zeros(()), optax.inject_hyperparams(optax.sgd)(1.0), lambda w: w)
    slower = lambda t, *_: t.with_opt_state(optax.tree.set(t.opt_state, learning_rate=0.25))
    slower(start).fit([()], checkpoint=path, **QUIET)
    assert start.fit([()] * 2, checkpoint=path, **QUIET).model == -0.5
    assert "learning_rate: 0.25 in the file, but 1.0" in capsys.readouterr().err
    with pytest.raises(TypeError, match="cannot change the run"):
        start.fit([()], callback=slower, **QUIET)
