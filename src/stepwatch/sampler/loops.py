"""The iterables behind `steps()` and `batches()`."""

from collections.abc import Callable, Iterable, Iterator, Sized
from itertools import chain, islice, repeat, takewhile
from operator import attrgetter
from time import monotonic
from typing import Any, Generic, Protocol, TypeVar, cast

from stepwatch.log import WarnOnce
from stepwatch.profiler.controller import Ending
from stepwatch.sampler.regions import Regions
from stepwatch.sampler.spans import ABANDONED, UNCOUNTED
from stepwatch.sampler.step_state import IDLE, StepOwner
from stepwatch.sampler.steps import Steps
from stepwatch.sampler.threads import Threads

T = TypeVar("T")

_MIN_SETUP_S = 0.001  # a quicker `iter` is ignored, because backdating a step to include it loses its device time


class Running(Protocol):
    steps: Steps
    regions: Regions
    threads: Threads
    warnings: WarnOnce


FindRunning = Callable[[], Running | None]  # asked for each item, since a job may start or stop stepwatch in its loop


class _Pass(StepOwner, Generic[T]):
    """One pass over an iterable. It owns the steps that it makes."""

    def __init__(self, iterable: Iterable[T], find_running: FindRunning, as_steps: bool) -> None:
        self.unfinished = True
        self._setup_seconds = 0.0  # the time of `iter`, until the first fetch has taken it
        self._setup_was_in_step = False
        self._items = self._iterate(iterable, find_running())
        self._find_running = find_running
        self._as_steps = as_steps
        self._displaced = False  # another loop has ended one of its steps

    def _iterate(self, iterable: Iterable[T], running: Running | None) -> Iterator[T]:
        """Call `iter`, in which a loader shuffles and starts its workers. That time joins the first call of `data`."""
        if running is None:
            return iter(iterable)
        owner, span, began = running.steps.state.owner, running.regions.for_fetches(), monotonic()
        try:
            span.enter()
            items = iter(iterable)
            span.close(UNCOUNTED)
        except BaseException:
            span.close(ABANDONED)
            raise
        if (seconds := monotonic() - began) >= _MIN_SETUP_S:
            self._setup_seconds, self._setup_was_in_step = seconds, owner is not None and not owner.is_guessing
        return items

    def run(self) -> Iterator[T]:
        """A generator, because Python closes one as soon as the job leaves its loop, which ends the step."""
        fetched: list[T] = []  # handed over by `pop`, so that no batch stays alive here once the job drops it
        running = steps = None
        try:
            while True:
                running = self._find_running()
                steps = running.steps if running else None
                if not self._fetch(running, fetched):
                    self.unfinished = False
                    return
                try:
                    yield fetched.pop()
                except BaseException:
                    if steps:
                        steps.end(self, Ending.LEFT)
                    raise
                if steps:
                    steps.end(self)
        finally:
            if steps:
                steps.cancel(self)
                if not self.unfinished and running and running.threads.local.state.training:
                    steps.state.record_end_of_data()

    def _fetch(self, running: Running | None, fetched: list[T]) -> bool:
        """Begin a step and fetch its item. Returns False at the end of the iterable."""
        if running is None:
            fetched.extend(islice(self._items, 1))
            return bool(fetched)
        setup, self._setup_seconds = self._setup_seconds, 0.0
        if self._as_steps and (running.steps.state.phase is IDLE or self._may_step(running)):
            running.steps.begin(self, None, monotonic() - setup if setup and not self._setup_was_in_step else None)
        if self._displaced:
            running.warnings.warn(
                "nested steps",
                "a steps() loop ran inside another, so its items count as steps too. "
                'Use batches() for the inner one, or put it in region("eval").',
            )
        span = running.regions.for_fetches()
        try:
            try:
                if setup:
                    span.open_call(ago=setup)
                else:
                    span.enter()
                fetched.append(next(self._items))
                span.leave(None, None, None)
            except StopIteration:
                span.close(ABANDONED)
        except BaseException as error:  # the outer `try` also covers a Ctrl-C that lands in the inner `except`
            span.close(type(error))
            raise
        return bool(fetched)

    def _may_step(self, running: Running) -> bool:
        steps = running.steps
        steps.recover()
        # An `eval` that `stepwatch run` has inferred stays open until this step trains.
        if (pause := steps.state.pause) and pause.kind in running.regions.timed_by_job:
            return False
        if isinstance(other := steps.state.owner, _Pass):  # an outer loop, or one that was left but is still referenced
            other._displaced = True
            steps.end(other, Ending.LEFT)
        return True


class Loop(Generic[T]):
    """Wraps an iterable. It can be looped over as often as the iterable can, and forwards attribute reads to it."""

    def __init__(self, iterable: Iterable[T], find_running: FindRunning, as_steps: bool) -> None:
        self._iterable = iterable
        self._find_running = find_running
        self._as_steps = as_steps
        self._iterator: Iterator[T] | None = None  # for a job that calls `next` on the loop itself

    def __iter__(self) -> Iterator[T]:
        # `iter` is called now, not in the generator: a DataLoader draws its seed here, and that must not move.
        one_pass = _Pass(self._iterable, self._find_running, self._as_steps)
        # A job may catch a fetch's error and fetch again, but an exception ends a generator. So chain new ones.
        return chain.from_iterable(map(_Pass.run, takewhile(attrgetter("unfinished"), repeat(one_pass))))

    def __next__(self) -> T:
        if self._iterator is None:
            self._iterator = iter(self)
        return next(self._iterator)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._iterable, name)


class SizedLoop(Loop[T]):
    def __len__(self) -> int:
        return len(cast(Sized, self._iterable))


def wrap_iterable(iterable: Iterable[T], find_running: FindRunning, as_steps: bool) -> Loop[T]:
    if not (isinstance(iterable, Iterable) or hasattr(iterable, "__getitem__")):
        raise TypeError(f"iterable must be something to loop over, not {type(iterable).__name__}")
    return (SizedLoop if isinstance(iterable, Sized) else Loop)(iterable, find_running, as_steps)
