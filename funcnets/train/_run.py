"""The steps of one `fit`.

Each batch that has been taken from the feed is in one place: in the queue, in one of the two
calls that may be running, or done with, because its step was taken or failed. What is in the queue
when the run stops goes back to the feed.

The steps work in place. One that is not finite is held back on the device, by its guard, so the
trainer is still the last good one. The batch is then tried once more, with the strictest guard.
A call that was sent behind it takes no step, and its batches go back to the queue.
"""

import collections
import functools
import itertools
import sys
import time
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from tqdm.auto import tqdm

from ..tracing import Arrays
from ..tree import within
from ._buffers import Buffers
from ._compile import Mode, Outputs
from ._core import Core
from ._history import History, Rows
from ._keeping import Keeper
from ._setup import Compiled
from ._signals import Signals
from .batches import Batch, Feed, as_arguments
from .step import Guard, scalars

SECONDS_PER_CALL = 0.1  # so that the progress bar moves, and Ctrl-C is heard


class _Call(NamedTuple):
    """Steps that the device is taking."""

    mode: Mode
    compiled: Compiled
    batches: list[Batch]
    began: float
    outputs: Outputs
    before: Core | None  # the trainer, unless the call has overwritten it


class Run[Trained: Core]:
    """Queues batches of one kind, and takes their steps in one call while it queues the next."""

    def __init__(
        self, trainer: Trained, feed: Feed, keeper: Keeper, first: int, bar: tqdm, signals: Signals
    ):
        self.feed, self.keeper, self.bar, self.signals = feed, keeper, bar, signals
        self.options, self.history_rows, self.first = keeper.options, keeper.history_rows, first
        self.trainer, self.setup = trainer, trainer._setup
        self.steps = self.saved = trainer._steps()  # that are known to be done
        self.lead = feed.taken - self.steps  # which grows by the batches that fail
        course = trainer._past.course
        course = course._replace(failed_batches=course.failed_batches + feed.failed)
        self.trainer._note(trainer._past._replace(course=course))
        feed.failed = 0
        self.metrics: Callable[[], dict[str, Any]] = dict  # of the last step
        self.queue: collections.deque[Batch] = collections.deque()
        self.running: collections.deque[_Call] = collections.deque()
        self.idle_since = 0.0
        self.kind: Hashable = None  # of the last call's batches
        self.most = 1  # steps in the next call
        self.singly_until = 0  # a step, to find the one that raised
        self.nans: int | None = None  # arrays with NaN, before any update went unchecked
        self.all_stop = jax.process_count() == 1  # what stops this process stops them all

    def until(self, end: int | None) -> None:
        options, signals = self.options, self.signals
        self._keep_best()  # in case the run was stopped just before that
        for step in (
            itertools.count(self.steps + 1) if end is None else range(self.steps + 1, end + 1)
        ):
            if (batch := self._next()) is None:
                break
            self.queue.append(batch)
            if len(self.queue) >= self.most or batch.kind != self.kind:
                self._start_all()
            calls_back = options.callback and step % options.callback_every == 0
            saves = options.checkpoint is not None and step % options.checkpoint_every == 0
            stops = signals.shared and signals.all_stop()
            validates = options.validation is not None and step % options.validation_every == 0
            if calls_back or saves or stops or validates:
                self._finish()
            scores = self.keeper.validate(self.trainer) if validates else {}
            if stops:
                self.all_stop = True
                signals.stop()
            if saves:
                self.save(is_kept=True)
            if validates:
                self._keep_best()
            if calls_back and self.trainer._arrays.lend(functools.partial(self._call_back, scores)):
                break
        self._finish()

    def _call_back(self, scores: dict[str, float], arrays: Buffers) -> bool:
        """Whether the callback stops the run."""
        shown = self.trainer._follower(arrays, self.trainer._types)
        shown._history = self._history()
        answer = self.signals.during(
            cast(Any, self.options.callback), shown, self.metrics() | scores
        )
        shown._check_lent()
        if type(answer) is type(shown) and answer is not shown:
            raise TypeError(
                "The callback returned a new trainer, but cannot change the run. Return "
                "True to stop it, and call `fit` on the changed trainer."
            )
        return getattr(answer, "dtype", type(answer)) == np.dtype(bool) and bool(answer)

    def _history(self) -> History:
        loader = self.feed.states.get(self.steps + self.lead)
        return History(self.history_rows, len(self.history_rows), self.first, loader)

    def _keep_best(self) -> None:
        if self.keeper.is_best() and self.keeper.files:
            self.save()
            self.keeper.files.save_best(self.trainer)

    def result(self, last: bool = False) -> Trained:
        """The trainer so far, which later steps leave whole."""
        trainer = self.trainer if last and self.setup.donate else self.trainer._shared()
        trainer._history = self._history()
        return trainer

    def save(self, is_kept: bool = False) -> None:
        if self._is_spoilt():
            raise _spoilt(self.steps)
        if self.keeper.files and self.saved != self.steps:
            self.trainer._history = self._history()
            self.keeper.files.save(self.trainer, is_kept)
            self.saved = self.steps

    def stop(self, error: BaseException) -> None:
        """Saves the run, and gives the error all that is needed to go on with it."""
        if self._is_spoilt():
            error.trainer = error.batches = None  # pyright: ignore[reportAttributeAccessIssue]
            return
        self.feed.give_back([batch.as_given() for batch in self.queue])
        self.feed.failed = self.feed.taken - self.steps - self.lead
        if isinstance(self.feed.origin, Iterator):
            self.trainer._past = self.trainer._past._replace(unread=self.feed)
        error.add_note(
            f"`fit` stopped after {self.steps} steps. The last good trainer is this error's "
            "`trainer` attribute, and the batches that are left are its `batches`. At a prompt, "
            "the error is `sys.last_value`."
        )
        try:
            if self.all_stop:
                self.save()
        except Exception as failure:
            error.add_note(f"It could not be saved: {failure!r}")
            if isinstance(error, SystemExit):  # which Python does not print
                tqdm.write(f"funcnets: the run could not be saved: {failure!r}", sys.stderr)
        error.trainer, error.batches = self.result(), self.feed  # pyright: ignore

    def _next(self) -> Batch | None:
        try:
            # Only one process's state would be saved.
            self.signals.during(
                self.feed.fetch, bool(self.keeper.files) and jax.process_count() == 1
            )
            return self.setup.read(as_arguments(next(self.feed))) if self.feed.ahead else None
        except BaseException as error:  # the batches before a bad one are good
            # If one of those fails, this error is for whoever goes on from there.
            self.feed.error = error if isinstance(error, Exception) else None
            self._finish()
            self.feed.error = None
            raise

    def _finish(self) -> None:
        while self.queue or self.running:
            self._start_all()
            self._wait()

    def _start_all(self) -> None:
        while self.queue:
            if len(self.running) > 1 or (self.running and not self._follows(self.running[0])):
                self._wait()
            else:
                self._start("fit")

    def _follows(self, call: _Call) -> bool:
        """Whether the next batch can be sent now, to run the same code behind this call."""
        return call.compiled.executable.may_run_ahead and call.compiled.serves_both(
            self.queue[0], call.batches[0]
        )

    def _start(self, mode: Mode) -> None:
        """Starts the steps of the first batches in the queue, as far as they are alike."""
        first, ahead = self.queue[0], self.running[0] if self.running else None
        try:
            compiled = (
                ahead.compiled
                if ahead
                else self.signals.during(self.trainer._compiled, mode, first)
            )
        except Exception:
            self.queue.popleft()
            raise
        one = mode == "retry" or self.steps < self.singly_until
        alike = itertools.takewhile(lambda batch: compiled.serves_both(batch, first), self.queue)
        step = compiled.executable
        batches = list(itertools.islice(alike, 1 if one else step.capacity))
        for _ in batches:
            self.queue.popleft()
        if compiled.guard == "gradient" and self.nans is None:
            self.nans = self._count_nans()
        before = None if step.access.in_place else self.trainer
        data, began, self.kind = compiled.data_for(batches), time.perf_counter(), first.kind
        span = np.array([len(batches), self.steps + (len(ahead.batches) if ahead else 0)], np.int32)
        try:
            self.trainer, outputs = self.trainer._advance(compiled, data, span)
        except Exception as error:
            self._wait()
            return self._raised(error, batches, before)
        self.running.append(_Call(mode, compiled, batches, began, outputs, before))
        self.most = min(self.most, step.capacity)

    def _wait(self) -> None:
        """For the older call."""
        if not self.running:
            return
        mode, compiled, batches, began, outputs, before = self.running.popleft()
        # With new arrays, the trainer before the call stands until a step is known to be good.
        after, self.trainer = self.trainer, cast(Trained, before or self.trainer)
        try:
            done = int(cast(Array, outputs.taken))
        except Exception as error:
            self._take_back()
            return self._raised(error, batches, before)
        began, self.idle_since = max(began, self.idle_since), time.perf_counter()
        capacity = compiled.executable.capacity
        in_time = int(len(batches) * SECONDS_PER_CALL / (self.idle_since - began))
        self.most = max(1, min(in_time, capacity))
        arrays = [np.asarray(x)[None if capacity == 1 else ...] for x in outputs.metrics]
        metrics_of = lambda i: compiled.metrics.fill(x[i] for x in arrays)
        if done:
            self.trainer, self.metrics = after, lambda: metrics_of(done - 1)
            rows = scalars(metrics_of(slice(done)), (done,))
            self.history_rows.append(Rows(done, rows))
            self.steps += done
            self.feed.forget_before(self.steps + self.lead)
            self.bar.set_postfix_str(f"loss={rows['loss'][-1]:.4g}", refresh=False)
            self.bar.update(done)
        if done < len(batches):
            self._take_back()
            self.queue.extendleft(reversed(batches[done:]))
            self._not_finite(metrics_of(done)["loss"], mode, compiled.guard)

    def _take_back(self) -> None:
        """The batches of a call that was sent behind one that failed."""
        while self.running:
            self.queue.extendleft(reversed(self.running.pop().batches))

    def _raised(self, error: Exception, batches: list[Batch], before: Core | None) -> None:
        """If one of several steps raises, they are taken again, one by one."""
        if len(batches) == 1 or before is None:
            self.queue.extendleft(reversed(batches[1:]))
            raise error
        self.queue.extendleft(reversed(batches))
        self.singly_until = self.steps + len(batches)

    def _count_nans(self) -> int:
        with within(self.setup.mesh):
            model = self.setup.state.fill(self.trainer._arrays.peek()).model
            return int(_count_nans(list(filter(eqx.is_inexact_array, jax.tree.leaves(model)))))

    def _is_spoilt(self) -> bool:
        """Whether the optimiser has made NaN of a gradient that the guard let through."""
        return self.nans is not None and self._count_nans() > self.nans

    def _not_finite(self, loss: np.ndarray, mode: Mode, guard: Guard | None) -> None:
        """Deals with the first batch in the queue, whose step was held back."""
        if self._is_spoilt():
            raise _spoilt(self.steps)
        # The optimiser may skip such a step, or clip such a gradient.
        if mode == "fit" and (guard == "gradient" or not np.isfinite(loss)):
            self._start("retry")
            return self._wait()
        self.queue.popleft()
        self.all_stop = True
        in_update = "the update, its gradient or a running statistic is not finite"
        raise FloatingPointError(
            f"In step {self.steps}, counting from 0, "
            f"{in_update if np.isfinite(loss) else f'the loss is {loss}'}. That step was not "
            "taken. Check its batch, lower the learning rate, or clip the gradients."
        )


@jax.jit
def _count_nans(arrays: Arrays) -> Array:
    return sum((jnp.isnan(x).any() for x in arrays), jnp.int32(0))


def _spoilt(steps: int) -> FloatingPointError:
    return FloatingPointError(
        f"Before step {steps}, the optimiser made NaN of a finite gradient. That is not saved. "
        "Change it, and go on from the checkpoint, or from the trainer that `fit` was called on."
    )
