"""`Trainer.fit`: from its arguments and its checkpoint to a run."""

import itertools
import operator
import sys
from collections.abc import Iterable

import jax
from tqdm.auto import tqdm

from ..checkpoint import RunFiles
from ..engine import check_count
from ..tracing import is_transformed
from ._core import Core
from ._history import History
from ._keeping import FitOptions, Keeper
from ._run import Run
from ._signals import Signals
from .batches import Feed, Origin, check_batches


def fit[Trained: Core](
    trainer: Trained, batches: Origin, steps: int | None, options: FitOptions
) -> Trained:
    if is_transformed():
        raise TypeError(
            "`fit` cannot run under a JAX transform. Call `step` inside `fn.fold` there."
        )
    options.check()
    check_batches(batches, functions=True)
    steps = batches.steps_left if steps is None and isinstance(batches, Feed) else steps
    if steps is not None:
        steps = check_count(steps, "steps")
    elif not isinstance(batches, Iterable) and options.callback is None:
        raise TypeError("Batches that come from a function never end. Pass `steps=`.")
    total = min(
        operator.length_hint(batches) or sys.maxsize, sys.maxsize if steps is None else steps
    )
    trainer = trainer if trainer._setup.donate else trainer._shared()  # the steps use this one up
    first, past = trainer._steps(), trainer._past
    files = None
    if options.checkpoint is not None:
        files = RunFiles(options.checkpoint, options.keep_last, bool(options.keep_best))
        trainer = files.resume(trainer)
    skipped = trainer._steps() - first
    # What is recorded is of this `fit` only if that began at the same step.
    earlier = trainer._history if skipped else None
    earlier = earlier if earlier and earlier.first_step == first else History([], 0, first)
    seen = skipped + trainer._past.course.failed_batches - past.course.failed_batches
    feed = (
        past.unread if isinstance(past.unread, Feed) and past.unread.origin is batches else batches
    )
    feed = feed if isinstance(feed, Feed) else Feed(batches, first + seen, earlier.loader)
    if feed.is_restored and not feed.taken:
        feed.states[0], seen = earlier.loader, 0
    is_short = isinstance(batches, Iterable) and sum(1 for _ in itertools.islice(feed, seen)) < seen
    if is_short or (steps is not None and skipped > steps):
        raise _past_the_end(options.checkpoint, trainer._steps())
    if skipped and jax.process_index() == 0:
        line = f"funcnets: resuming from step {trainer._steps()} of {options.checkpoint}"
        tqdm.write(line, sys.stderr)

    hidden = {} if options.progress and jax.process_index() == 0 else {"disable": True}
    bar = tqdm(total=total if total < sys.maxsize else None, initial=skipped, unit="step", **hidden)  # pyright: ignore
    with bar, Signals(options.checkpoint is not None) as signals:
        run = Run(trainer, feed, Keeper(options, files, list(earlier.calls)), first, bar, signals)
        try:
            run.until(None if steps is None else first + steps)
            run.save(is_kept=True)
            signals.deliver()
        except BaseException as error:
            run.stop(error)
            feed.steps_left = None if steps is None else first + steps - run.steps
            raise
        return run.result(last=True)


def _past_the_end(path: object, steps: int) -> ValueError:
    return ValueError(
        f"{path} holds step {steps}, which is past the end of this `fit`. To resume, give one "
        "`fit` the batches of all epochs, or take `trainer = fn.load(path, trainer)` and give it "
        "those that are left. For a new run, use another path."
    )
