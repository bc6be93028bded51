"""`evaluate`, and the metrics in `history`."""

import equinox as eqx
import hypothesis
import hypothesis.strategies as st
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import funcnets as fn

from ..reference import KEY, normal
from .test_fit import QUIET, counter, loss, trainer


def mean(loss, batches):
    return counter(lambda w, *batch: loss(*batch)).evaluate(batches)["loss"]


def test_evaluate_weighs_batches_and_changes_nothing():
    start, x = trainer(), normal(0, 7, 3)
    model = eqx.nn.inference_mode(start.model)
    expected = loss(model, "a", x, KEY)
    scores = start.evaluate([("a", x[:5]), ("a", x[5:])])
    assert scores == pytest.approx(
        {"loss": expected.value.item(), "mean": expected.metrics["mean"].item()}, 1e-5
    )
    assert start.evaluate([("a", x)], inference=False)["loss"] != pytest.approx(scores["loss"])


# Nine examples of 0 and one of 1.
TABLE = np.zeros((1000, 3))
LAYOUTS = {
    "examples first": lambda x: (x[:, None] * np.ones(4), x),
    "time first": lambda x: (x * np.ones((20, 1)),),
    "time first, with labels": lambda x: (x * np.ones((20, 1)), x),
    "a shared table": lambda x: (x, TABLE),
    "pairs of examples": lambda x: (x, np.ones((len(x), len(x)))),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_shapes_tell_the_number_of_examples(name):
    batches = [LAYOUTS[name](x) for x in (np.zeros(9), np.ones(1))]
    read_all = lambda x, *others: x.mean() + 0 * sum(other.sum() for other in others)
    assert mean(read_all, batches) == pytest.approx(0.1)


def test_what_the_loss_does_not_read_does_not_count():
    batches = [(np.zeros(9), np.ones(2)), (np.ones(1), np.ones(50))]
    assert mean(lambda x, _: x.mean(), batches) == pytest.approx(0.1)


@pytest.mark.parametrize(
    "shapes",
    [
        [[(4, 5)], [(4, 7)]],
        [[(4, 9)], [(4, 7)], [(4, 5)]],
        [[(4, 5)], [(2, 7)]],
        [[(4, 5), (4,)], [(4, 7), (4,)]],
        [[(4,), (3,)], [(2,), (9,)]],
    ],
)
def test_where_shapes_do_not_tell_the_weight_is_asked_for(shapes):
    batches = [tuple(map(np.ones, batch)) for batch in shapes]
    with pytest.raises(ValueError, match=r"do not tell how much.*`batch\[0\]` is \(4,.*weight=n"):
        mean(lambda *arrays: sum(x.mean() for x in arrays), batches)


@hypothesis.given(st.lists(st.lists(st.booleans(), min_size=4, max_size=4), min_size=1, max_size=5))
def test_weights_give_the_mean_over_tokens(masks):
    masks = np.array([*masks, [True, False, False, False]])
    values = np.arange(masks.size, dtype=np.float32).reshape(masks.shape)
    masked = lambda x, mask: fn.Loss((x * mask).sum() / mask.sum(), weight=mask.sum())
    assert mean(masked, zip(values, masks, strict=True)) == pytest.approx(values[masks].mean())


@pytest.mark.parametrize(
    "weight, message",
    [(-1.0, "not negative"), (np.nan, "finite"), (0.0, "weight 0"), (np.ones(2), "be a scalar")],
)
def test_a_bad_weight(weight, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mean(lambda n: fn.Loss(1.0, weight=n), [weight])


def test_python_numbers_are_metrics_too():
    def loss(w, is_hard):
        return fn.Loss(w, {"hard": jnp.ones(()) if is_hard else 0.0, "n": 3, "flag": is_hard})

    batches = [True, False, False, False]
    assert counter(loss).evaluate(batches) == {"loss": 0, "hard": 0.25, "n": 3, "flag": 0.25}
    history = counter(loss).fit(batches, **QUIET).history
    assert (history["hard"].tolist(), history["n"].tolist()) == ([1, 0, 0, 0], [3] * 4)


def test_a_metric_of_some_batches_is_averaged_over_those():
    loss = lambda w, task, x: fn.Loss(w, {task: {"error": x}})
    batches = [("a", 1.0), ("b", 5.0), ("a", 3.0)]
    assert counter(loss).evaluate(batches) == {"loss": 0, "a/error": 2, "b/error": 5}
    np.testing.assert_equal(counter(loss).fit(batches, **QUIET).history["a/error"], [1, np.nan, 3])


@pytest.mark.parametrize("metrics", [{"loss": 1.0}, {"a/b": 1.0, "a": {"b": 2.0}}])
def test_metrics_are_never_merged(metrics):
    with pytest.raises(ValueError, match=r"name"):
        counter(lambda w: fn.Loss(w, metrics)).step()


def test_a_metric_named_by_an_id_is_refused_with_a_fix_that_works():
    bank = fn.Bank.of({"a": jnp.ones(()), "b": jnp.full((), 2.0)})
    make = lambda loss: fn.Trainer(bank, optax.sgd(0.0), loss)
    with pytest.raises(ValueError, match="To report by entry"):
        make(lambda bank, id: fn.Loss(bank[id], {f"loss/{id}": bank[id]})).step("a")

    def by_entry(bank, id):
        metrics = {f"loss/{name}": jnp.where(id == name, bank[id], jnp.nan) for name in bank}
        return fn.Loss(bank[id], metrics)

    history = make(by_entry).fit(["a", "b", "a"], **QUIET).history
    np.testing.assert_equal(history["loss/a"], [1, np.nan, 1])
