"""`Trainer.fit`."""

import contextlib
import itertools
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, NamedTuple

import jax
import numpy as np
from tqdm.auto import tqdm

from ..loops import check_count, is_transformed
from ._batch import Batch, arguments, check_batches
from ._checkpoint import resume, save
from ._compiled import Compiled
from ._history import History, scalars

SECONDS_PER_CALL = 0.1  # so that the progress bar moves, and Ctrl-C is heard


class Options(NamedTuple):
    callback: Callable[..., Any] | None
    callback_every: int
    checkpoint: Any
    checkpoint_every: int
    progress: bool


def fit(trainer: Any, batches: Any, steps: int | None, options: Options) -> Any:
    if is_transformed():
        raise TypeError(
            "`fit` cannot run under a JAX transform. Call `step` inside `fn.fold` there."
        )
    for name in "callback_every", "checkpoint_every":
        check_count(getattr(options, name), name, 1)
    if steps is not None:
        steps = check_count(steps, "steps")
    elif not isinstance(batches, Iterable) and options.callback is None:
        raise TypeError("Batches that come from a function never end. Pass `steps=`.")
    first = trainer.steps
    if options.checkpoint is not None:
        trainer = resume(options.checkpoint, trainer)
    skipped = trainer.steps - first
    source = _batches(batches, first, skipped, steps, options.checkpoint)
    if skipped and jax.process_index() == 0:
        tqdm.write(
            f"funcnets: resuming from step {trainer.steps} of {options.checkpoint}", sys.stderr
        )
    known = [
        n for n in (steps, len(batches) if isinstance(batches, Sized) else None) if n is not None
    ]
    hidden = {} if options.progress and jax.process_index() == 0 else {"disable": True}
    with tqdm(total=min(known, default=None), initial=skipped, unit="step", **hidden) as bar:  # pyright: ignore
        run = _Run(trainer, options, bar)
        try:
            run.through(source)
            run.save()
        except BaseException as error:
            error.trainer = run.result()  # pyright: ignore[reportAttributeAccessIssue]
            error.add_note(
                f"`fit` stopped after {run.steps} steps. The last good trainer is this error's "
                "`trainer` attribute; at a prompt, `sys.last_value.trainer`."
            )
            try:
                if jax.process_count() == 1:  # the other processes may not have stopped
                    run.save()
            except (Exception, KeyboardInterrupt) as failure:
                error.add_note(f"It could not be saved: {failure!r}")
            raise
    return run.result(last=True)


def _batches(batches: Any, first: int, skipped: int, steps: int | None, path: Any) -> Iterator[Any]:
    """The batches that are left, after those that a checkpoint has seen."""
    check_batches(batches, functions=True)
    if isinstance(batches, Iterable):
        source = itertools.islice(batches, steps)
        enough = sum(1 for _ in itertools.islice(source, skipped)) == skipped
    else:
        source = map(batches, itertools.islice(itertools.count(first), skipped, steps))
        enough = steps is None or skipped <= steps
    if not enough:
        raise ValueError(
            f"{path} holds step {first + skipped}, which is past the end of this `fit`. Give one "
            "`fit` all the batches of the run, for all epochs, or use another path for a new run."
        )
    return source


class _Run:
    """Gathers batches of one kind, and takes their steps in one call while it gathers the next."""

    def __init__(self, trainer: Any, options: Options, bar: Any):
        self.options, self.bar, self.setup = options, bar, trainer._setup
        self.trainer = trainer if self.setup.donate else trainer._shared()
        self.steps = self.saved = trainer.steps  # that are known to be done
        self.calls: list[tuple[int, dict[str, np.ndarray]]] = []
        self.metrics: Any = None
        self.running: tuple[Compiled, int, float, Any, Any, Any] | None = None
        self.compiled: Any = None  # for the batches that are waiting
        self.kind: Any = None
        self.data: Any = None
        self.waiting, self.most = 0, 1

    def through(self, source: Iterator[Any]) -> None:
        options = self.options
        try:
            for step, batch in enumerate(source, self.steps + 1):
                self._add(self.setup.read(arguments(batch)))
                calls_back = options.callback and step % options.callback_every == 0
                saves = options.checkpoint is not None and step % options.checkpoint_every == 0
                if calls_back or saves:
                    self._finish()
                if saves:
                    self.save()
                if calls_back and options.callback:
                    answer = options.callback(self.result(), self.metrics())
                    if getattr(answer, "dtype", type(answer)) == np.dtype(bool) and answer:
                        return
        finally:  # the batches before a bad one are good
            self._finish()

    def result(self, last: bool = False) -> Any:
        """The trainer so far, which later steps leave whole."""
        trainer = self.trainer if last and self.setup.donate else self.trainer._shared()
        trainer._history = History(self.calls, len(self.calls))
        return trainer

    def save(self) -> None:
        if self.options.checkpoint is not None and self.saved != self.steps:
            save(self.options.checkpoint, self.trainer)
            self.saved = self.steps

    def _add(self, batch: Batch) -> None:
        if self.waiting and batch.kind != self.kind:
            self._start()
        if not self.waiting:
            self.compiled, self.kind = self.trainer._compiled("fit", batch), batch.kind
            capacity, types = self.compiled.capacity, self.compiled.data_types
            self.data = (
                batch.data
                if capacity == 1
                else [np.empty((capacity, *t.shape), t.dtype) for t in types]
            )
        if self.compiled.capacity > 1:
            for buffer, x in zip(self.data, batch.data, strict=True):
                buffer[self.waiting] = x
        self.waiting += 1
        if self.waiting >= min(self.most, self.compiled.capacity):
            self._start()

    def _start(self) -> None:
        count, self.waiting = self.waiting, 0
        self._wait()
        if not count:
            return
        if self.compiled.access.writes == "old" or count == 1:
            return self._call(self.data, count)
        try:  # if one of the steps raises, those before it are taken again, one by one
            self._call(self.data, count)
            self._wait()
        except FloatingPointError:
            raise
        except Exception:
            for i in range(count):
                self._wait()
                self._call([np.roll(x, -i, axis=0) for x in self.data], 1)

    def _call(self, data: Any, count: int) -> None:
        with _uninterrupted():
            began = time.perf_counter()
            trainer, metrics, done = self.trainer._advance(self.compiled, data, np.int32(count))
            before = None if self.compiled.access.writes == "old" else self.trainer
            self.trainer, self.running = (
                trainer,
                (self.compiled, count, began, metrics, done, before),
            )

    def _wait(self) -> None:
        if self.running is None:
            return
        with _uninterrupted():
            (compiled, count, began, arrays, done, before), self.running = self.running, None
            # Without donation, the trainer before the call stands until a step is known good.
            after, self.trainer = self.trainer, before or self.trainer
            if done := int(done):
                self.trainer = after
            self.most = max(1, int(count * SECONDS_PER_CALL / (time.perf_counter() - began)))
            arrays = [np.asarray(x)[None if compiled.capacity == 1 else ...] for x in arrays]
            self.metrics = lambda i=count - 1: compiled.metrics.fill(x[i] for x in arrays)
            if done:
                rows = compiled.metrics.fill(x[:done] for x in arrays)
                self.calls.append((done, scalars(rows, 1)))
                self.steps += done
                self.bar.set_postfix_str(f"loss={rows['loss'][-1]:.4g}", refresh=False)
                self.bar.update(done)
        if done < count:
            loss = self.metrics(done)["loss"]
            cause = (
                "the update, or the gradient behind it, is not finite"
                if np.isfinite(loss)
                else f"the loss is {loss}"
            )
            raise FloatingPointError(
                f"In step {self.steps}, counting from 0, {cause}. That step was not taken. Check "
                "its batch, lower the learning rate, or clip the gradients."
            )

    def _finish(self) -> None:
        self._start()
        self._wait()


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Holds Ctrl-C back. Between donating the old state and keeping the new, both would be lost."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    heard = []
    signal.signal(signal.SIGINT, lambda *args: heard.append(args))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if heard:
        handler(*heard[0])
