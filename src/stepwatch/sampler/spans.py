"""The hot path of `region()`.

The usual call costs two clock reads, a few stores and one `list.append`. Bucketing happens later, in bulk, on the
side thread. Each thread caches one `Span` per region, so nothing is allocated and nothing is locked. Every other kind
of call gets a `RegionCall`.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from threading import get_ident
from time import perf_counter
from typing import Any

from stepwatch.log import ErrorGuard
from stepwatch.profiler import annotations
from stepwatch.sampler.blocks import Exit, ReusableBlock
from stepwatch.sampler.device import DeviceClock
from stepwatch.sampler.device_events import EventPair
from stepwatch.sampler.device_steps import DATA
from stepwatch.sampler.step_state import Detail
from stepwatch.sampler.steps import Steps
from stepwatch.sampler.threads import NO_REGION, OpenRegion, Threads, ThreadState
from stepwatch.sampler.timers import RegionTimer
from stepwatch.torch_private.autograd_api import ends_recomputation

# Passed in place of an exception's type, to leave a region without recording the call.
ABANDONED = object()
# The same, except that its device time goes to the next call. The caller adds its host time to that one.
UNCOUNTED = object()

_annotation_guard = ErrorGuard("regions cannot be shown in traces ({error})")


@dataclass(frozen=True, slots=True)
class SpanContext:
    """The parts of the rank that a region call can involve."""

    threads: Threads
    steps: Steps
    device: DeviceClock


def _is_failure(kind: object) -> bool:
    return kind is not None and not ends_recomputation(kind)


def _record_nesting(call: OpenRegion, thread: ThreadState, timer: RegionTimer, seconds: float) -> None:
    """Record which region a call that is about to be closed was in, so that no time is counted twice."""
    outer = call.outer
    if thread.innermost is not call:  # a call that began inside it outlasts it, as a generator's can
        overlap = sum([each.open_seconds() for each in thread.open_regions() if each.outer is call])
        timer.inside[call.name] += overlap
        seconds -= overlap
    if outer is not NO_REGION:
        timer.inside[outer.name] += seconds


class RegionCall(OpenRegion):
    """A call that needs more than the hot path: device events, a span in a trace, a pause, or recursion."""

    __slots__ = (
        "_annotation", "_captured", "_context", "_events", "_span", "_start", "_thread", "_timer", "_weight",
        "frame_id", "thread_id",
    )  # fmt: skip

    def __init__(
        self, context: SpanContext, timer: RegionTimer, thread: ThreadState, span: "Span | None", frame_id: int | None
    ) -> None:
        """`frame_id` identifies the frame that runs the `with` block, if there is one."""
        super().__init__(timer.name, timer.index, NO_REGION)
        self.thread_id, self.frame_id = get_ident(), frame_id
        self._context, self._timer, self._thread, self._span = context, timer, thread, span
        self._weight = timer.next_weight()
        self._captured = context.steps.state.capturing
        self._annotation: Any = None
        self._events: EventPair | None = None
        self._start: float | None = None

    def open(self, ago: float = 0.0) -> None:
        """`ago` puts the start of its host time that many seconds in the past."""
        context, timer = self._context, self._timer
        self._thread.push(self)
        if self._span:
            self._span.add_call(self)
        if self._captured:
            with _annotation_guard:
                self._annotation = annotations.begin(annotations.trace_name(timer.name))
        if self._thread.training:
            if timer.pauses_step:
                context.steps.pause(self, timer.name, ago)
            if self._weight and context.device.bound:
                self._events = context.device.begin_region(timer, self._weight, self._outer_name())
        self._start = perf_counter() - ago

    def _outer_name(self) -> str:
        """Return the region whose time this call's is part of, or "" if there is none or it is inside a pause."""
        pause = self._context.steps.state.pause
        return self.outer.name if pause is None or pause.owner is self else ""

    def open_seconds(self) -> float:
        start = self._start
        return 0.0 if start is None or self._timer.every > 1 else perf_counter() - start

    def close(self, kind: object, ago: float = 0.0) -> None:
        """If this is interrupted, it can be called again to do the rest."""
        now, context = perf_counter() - ago, self._context
        start, self._start = None if kind is ABANDONED else self._start, None
        if self._events and start is None:
            context.device.discard(self._events)
        elif self._events:
            context.device.end_region(self._events, is_uncounted=kind is UNCOUNTED)
        if self._timer.pauses_step:
            context.steps.resume(self, ago)
        if self._annotation:
            annotation, self._annotation = self._annotation, None
            with _annotation_guard:
                annotations.end(annotation)
        if start is not None and kind is not UNCOUNTED:
            seconds = max(now - start, 0.0)
            self._timer.record(seconds, self._weight, self._captured, failed=_is_failure(kind))
            _record_nesting(self, self._thread, self._timer, seconds * self._weight)
        if self._span:
            self._span.remove_call(self)
        self._thread.remove(self)

    def drop_if_abandoned(self) -> None:
        # One that is in the chain but not among its span's calls was interrupted as it opened or closed.
        if (span := self._span) and (self not in span.calls or (self.frame_id and span.is_abandoned())):
            self.close(ABANDONED)


class Span(OpenRegion):
    """One region on one thread. It times the usual call by itself, and keeps a `RegionCall` for each other one.

    The job's `with` statements use `block`. stepwatch's own code calls `enter` and `leave` on spans that have none.
    """

    __slots__ = (
        "_context", "_sole_thread", "_start", "_thread", "_usual", "_weight", "block", "calls", "enter", "leave",
        "timer",
    )  # fmt: skip
    _USUAL_WEIGHT = 1  # how many calls the usual one represents

    def __init__(self, context: SpanContext, timer: RegionTimer, for_job: bool) -> None:
        super().__init__(timer.name, timer.index, NO_REGION)
        self.timer = timer
        self.calls: list[RegionCall] = []
        self._usual: Span | None = self  # None while any open call is not a usual one, which saves `leave` a check
        self._context, self._thread = context, context.threads.local.state
        self._sole_thread: int | None = get_ident()  # None once another thread has been seen to use it
        self._start, self._weight = 0.0, self._USUAL_WEIGHT
        state = context.steps.state
        self.enter, self.leave = self._hot_path(state.data_detail if timer.name == DATA else state.region_detail)
        self.block = ReusableBlock(self, by_name=_EnteredByName(self)) if for_job else None

    def _hot_path(self, detail: Detail) -> tuple[Callable[[], None], Exit]:
        """Return `enter` and `leave`. They are closures, because `with` calls a method more slowly.

        Python switches threads and runs signal handlers only at calls and loops. There are none between the checks
        and the stores, which is why both read the clock first.

        `enter` has three cases: a call in no other region, a call that needs detail or whose span is open already,
        and a nested call. `leave` must keep a variable that `enter` does not use; see `ReusableBlock`.
        """
        thread, durations = self._thread, self.timer.durations

        def enter() -> None:
            now = perf_counter()
            if thread.innermost is detail.usual_outer:
                self._start = now
                thread.innermost = self
            elif detail.needed or self.outer is not NO_REGION or thread.innermost.outermost is self:
                self.open_call(id(sys._getframe(1)))
                return
            else:
                self._start = now
                self.outer, self.outermost, thread.innermost = thread.innermost, thread.innermost.outermost, self
            thread.cursor[0] = self.index

        def leave(kind: object, error: object, traceback: object) -> None:
            now = perf_counter()
            if kind is None and thread.innermost is self._usual:
                if self.outer is NO_REGION:
                    thread.cursor[0] = 0
                    thread.innermost = NO_REGION
                else:
                    self.timer.inside[self.outer.name] += now - self._start
                    thread.cursor[0] = self.outer.index
                    thread.innermost, self.outer, self.outermost = self.outer, NO_REGION, self
                durations.append(now - self._start)
            else:
                self.close(kind, id(sys._getframe(1)))

        return enter, leave

    def open_call(self, frame_id: int | None = None, ago: float = 0.0) -> None:
        context = self._context
        self._note_calling_thread()
        is_open = self.calls or self._thread.is_open(self)
        # If only the block that is beginning uses it, an exception has kept the earlier calls from being left.
        # That does not hold for a shared block, because `running` leaves out a thread that is inside `leave`.
        if is_open and frame_id and self._sole_thread and self.block and self.block.running() == 1:
            for call in [call for call in self.calls if call.frame_id]:
                call.close(ABANDONED)
            self._unlink()
        RegionCall(context, self.timer, context.threads.local.state, self, frame_id).open(ago)

    def _note_calling_thread(self) -> None:
        if self._sole_thread != get_ident():
            self._sole_thread = None

    def add_call(self, call: RegionCall) -> None:
        self._usual = None
        self.calls.append(call)

    def remove_call(self, call: RegionCall) -> None:
        if call in self.calls:
            self.calls.remove(call)
        self._usual = None if self.calls or self._weight != self._USUAL_WEIGHT else self

    def close(self, kind: object, frame_id: int | None = None, ago: float = 0.0) -> None:
        """End the call that this frame began, else the usual one, else the latest. Do nothing if none is open."""
        self._note_calling_thread()
        calls = self.calls[::-1]
        mine = [call for call in calls if call.frame_id == frame_id]
        if frame_id is None:
            mine.sort(key=lambda call: call.thread_id != get_ident())
        if not mine and self._thread.is_open(self):
            seconds, weight = max(perf_counter() - ago - self._start, 0.0), self._weight
            if counted := kind is not ABANDONED and kind is not UNCOUNTED:
                _record_nesting(self, self._thread, self.timer, seconds * weight)
            self._unlink()
            if counted:
                self.timer.record(seconds, weight, captured=False, failed=_is_failure(kind))
        elif mine or calls:
            (mine or calls)[0].close(kind, ago)

    def record_past(self, seconds: float) -> None:
        """Add a call that is over. It has host time only."""
        self.timer.record(seconds, weight=1, captured=False, failed=False)
        self.timer.inside[self._thread.open_for(seconds).name] += seconds

    def open_seconds(self) -> float:
        return 0.0 if self.timer.every > 1 else perf_counter() - self._start

    def is_abandoned(self) -> bool:
        return self.block is not None and not self.block.running()

    def drop_if_abandoned(self) -> None:
        if self.is_abandoned():
            self._unlink()

    def _unlink(self) -> None:
        self._weight, self._usual = self._USUAL_WEIGHT, None if self.calls else self
        self._thread.remove(self)


class ThrottledSpan(Span):
    """With `every`, the usual call is one that is only counted."""

    __slots__ = ()
    _USUAL_WEIGHT = 0

    def _hot_path(self, detail: Detail) -> tuple[Callable[[], None], Exit]:
        thread, timer, skipped = self._thread, self.timer, self.timer.skipped

        def enter() -> None:
            if thread.innermost is detail.usual_outer:
                thread.innermost = self
            elif detail.needed or self.outer is not NO_REGION or thread.innermost.outermost is self:
                self.open_call(id(sys._getframe(1)))
                return
            else:
                self.outer, self.outermost, thread.innermost = thread.innermost, thread.innermost.outermost, self
            thread.cursor[0] = self.index
            if timer.calls_to_skip > 0:
                timer.calls_to_skip -= 1
            else:
                self._weight, self._start, self._usual = timer.next_weight(), perf_counter(), None

        def leave(kind: object, error: object, traceback: object) -> None:
            if kind is None and thread.innermost is self._usual:
                if self.outer is NO_REGION:
                    thread.cursor[0] = 0
                    thread.innermost = NO_REGION
                else:
                    thread.cursor[0] = self.outer.index
                    thread.innermost, self.outer, self.outermost = self.outer, NO_REGION, self
                skipped.append(None)
            else:
                self.close(kind, id(sys._getframe(1)))

        return enter, leave


class PausingSpan(Span):
    """`eval` and `checkpoint` stop the step's clocks, so they never take the hot path."""

    __slots__ = ()

    def _hot_path(self, detail: Detail) -> tuple[Callable[[], None], Exit]:
        return self._enter, self._leave

    def _enter(self) -> None:
        self.open_call(id(sys._getframe(1)))

    def _leave(self, kind: object, error: object, traceback: object) -> None:
        self.close(kind, id(sys._getframe(1)))


class _EnteredByName:
    """Serves a job that calls `__enter__` and `__exit__` itself, as callbacks and `ExitStack` do."""

    def __init__(self, span: Span) -> None:
        self._span = span

    def __enter__(self) -> None:
        self._span.open_call()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._span.close(kind)
