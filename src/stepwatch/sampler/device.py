"""Device time for steps, regions and waits.

Everything here that reaches the device runs on the training thread, or in its backward pass.
"""

import dataclasses
import functools
import os
from collections import defaultdict
from collections.abc import Callable
from threading import get_ident
from time import perf_counter
from typing import Any, Concatenate, ParamSpec, TypeVar

from stepwatch.config import Settings
from stepwatch.log import ErrorGuard, WarnOnce
from stepwatch.sampler.accelerator import DeviceFinder
from stepwatch.sampler.aggregate import Sample
from stepwatch.sampler.device_events import EventPair, EventQueue
from stepwatch.sampler.device_steps import DATA, Boundary, DeviceSteps, Reading, TimedStep, WaitPlace
from stepwatch.sampler.step_state import StepState
from stepwatch.sampler.thinning import Thinning
from stepwatch.sampler.timers import RegionTimer
from stepwatch.segment.snapshot import Device
from stepwatch.torch_private.autograd_api import inside_backward

P = ParamSpec("P")
R = TypeVar("R")

_ALLOCATOR_POLL_S = 1.0


def _device_call(
    method: Callable[Concatenate["DeviceClock", P], R],
) -> Callable[Concatenate["DeviceClock", P], R | None]:
    """Skip the method while there is no device, guard it, and charge its time to the overhead budget."""

    @functools.wraps(method)
    def call(self: "DeviceClock", /, *args: P.args, **kwargs: P.kwargs) -> R | None:
        result = None
        if self.bound:
            began = perf_counter()
            with self._guard:
                result = method(self, *args, **kwargs)
            self._call_seconds += perf_counter() - began
        return result

    return call


@dataclasses.dataclass(slots=True)
class _OpenStep:
    reading: Reading
    pair: EventPair | None  # None during a pause


class DeviceClock:
    _events: EventQueue  # once `bound`

    def __init__(self, settings: Settings, warnings: WarnOnce) -> None:
        self.finder = DeviceFinder(settings.device, warnings)
        self.steps = DeviceSteps()
        self.step_samples: list[Sample] = []
        self.bound = False  # a device has been found, and has not failed
        self.is_closed = False  # stepwatch has stopped while it was bound
        self.is_up_to_date = False  # and the device had finished all steps by then
        self.timing_regions = self.timing_data = False  # these hold from one step's end to the next
        self.stream: Any = None  # that of the latest timed step
        self._call_seconds = 0.0
        self._thinning = Thinning(settings.overhead_budget)
        self._regions_allowed = settings.device_regions
        self._info: Device | None = None
        self._timed: TimedStep | None = None  # the step that is open or comes next, if it is timed
        self._open: _OpenStep | None = None
        self._count = -1  # of that step
        self._stream_checked = -1  # the count of the last step in which the current stream was checked
        self._last_ended = 0.0  # as `Boundary.host_seconds`
        self._cost_seen, self._records_seen = 0.0, 0
        self._weight_owed: defaultdict[RegionTimer | None, float] = defaultdict(float)  # of calls without events
        self._uncounted: dict[str, float] = {}  # weighted seconds that go to each region's next call
        self._paused_in: tuple[str, ...] | None = None  # during a pause, the regions around it
        self._thread = 0
        self._captured = False
        self._next_poll = 0.0
        self._guard = ErrorGuard(
            "device timing is off after an error ({error}); host time is still measured. "
            "Set device=cpu to leave the device alone.",
            on_error=lambda error: self.switch_off(),
        )

    @property
    def name(self) -> str | None:
        return self._info.name if self._info else None

    @property
    def cost(self) -> float:
        """The host seconds that device calls have cost."""
        return self._call_seconds - (self._events.blocked_seconds if self._info else 0.0)

    @property
    def dropped(self) -> dict[str, int]:
        return self._events.dropped if self._info else {}

    @property
    def allocator(self) -> dict[str, float]:
        return self._info.allocator if self._info else {}

    @property
    def measures_regions(self) -> bool:
        return self._is_healthy and bool(self._regions_allowed)

    @property
    def _is_healthy(self) -> bool:
        return self._info is not None and not self._guard.errors

    def bind(self) -> None:
        with self._guard:
            if (found := self.finder.search()) is None:
                return
            if self._regions_allowed is None:
                self._regions_allowed = os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS", "").strip() != "1"
            self._events = EventQueue(found, self._deliver, self.steps.add_boundary)
            info = Device(name=found.name, uuid=found.uuid(), model=found.model(), memory_bytes=found.memory_bytes())
            self._info, self.bound = info, True
            self.finder.stop()

    def begin_step(self, count: int, captured: bool) -> None:
        if self._open:  # the end of the step before was interrupted
            self.cancel_step()
        self._thread, self._captured = get_ident(), captured
        if self._count != count:
            self._prepare(count)
        if self._timed:
            self._begin_timed_step(self._timed)

    def _prepare(self, count: int) -> None:
        """Decide how a step is timed. That covers the time before its beginning, in which its batch may be fetched."""
        thinning = self._thinning
        weight, full_weight = thinning.choose(count)
        self._count, self._timed = count, TimedStep(count, weight, full_weight) if weight else None
        allowed = self.bound and bool(self._regions_allowed)
        self.timing_data, self.timing_regions = allowed and weight > 0, allowed and full_weight > 0
        if full_weight and self.bound:
            cost, records = self.cost, self._events.records
            thinning.adjust(cost - self._cost_seen, records - self._records_seen)
            self._cost_seen, self._records_seen = cost, records

    @_device_call
    def _begin_timed_step(self, step: TimedStep) -> None:
        reading = Reading(self.step_samples, step.weight + self._weight_owed[None], self._captured, step)
        self.stream, reading.began = self._events.current_stream(), perf_counter()
        self._open = _OpenStep(reading, self._events.begin(reading, self.stream))

    def end_step(self, state: StepState, now: float, seconds: float, is_sampled: bool) -> None:
        """`seconds` is the step's host time. `is_sampled` says that the history gets a point here."""
        ended = now - sum(state.excluded.totals(now).values())
        step, elapsed, self._last_ended = self._timed, ended - (self._last_ended or ended - seconds), ended
        self._thinning.end_step(elapsed)
        self._prepare(state.count + 1)
        if get_ident() != self._thread:  # a call there could open a context on the wrong device
            self.cancel_step()
            return
        if step:
            step.host_gap = max(elapsed - seconds, 0.0)
        if step or self._timed or is_sampled:
            self._end_step(Boundary(state.count, step, ended))
        if self._events.in_flight or perf_counter() >= self._next_poll:
            self._collect()

    @_device_call
    def _end_step(self, boundary: Boundary) -> None:
        opened, self._open = self._open, None
        if opened and opened.pair:
            self._events.end(opened.pair, boundary=boundary)
        else:
            self._record_boundary(boundary)
        if boundary.step:
            was_timed = opened and opened.pair and not opened.reading.lost
            self._weight_owed[None] = 0 if was_timed else self._weight_owed[None] + boundary.step.weight

    def _record_boundary(self, boundary: Boundary) -> None:
        if pair := self._events.begin(None, self.stream or self._events.current_stream()):
            self._events.end(pair, boundary=boundary)

    def cancel_step(self) -> None:
        opened, self._open = self._open, None
        if opened and opened.pair:
            self.discard(opened.pair)

    @_device_call
    def pause_step(self, around: tuple[str, ...]) -> None:
        """`around` names the regions that the pause is in."""
        self._paused_in, opened = around, self._open
        if opened and opened.pair:
            pair, opened.pair = opened.pair, None
            self._events.end(pair, is_last=False, boundary=Boundary(None))
        else:
            self._record_boundary(Boundary(None))

    @_device_call
    def resume_step(self, kind: str) -> None:
        self._paused_in, opened = None, self._open
        if get_ident() == self._thread:
            self._record_boundary(Boundary(None, ended_pause=kind))
            if opened and not opened.pair:
                opened.pair = self._events.begin(opened.reading, self.stream)

    def begin_region(self, timer: RegionTimer, calls: int, outer: str) -> EventPair | None:
        """`calls` is how many calls this one represents, and `outer` is the region that it is directly inside."""
        if timer.pauses_step:  # these are rare and long, so timing each is cheap and an estimate would be poor
            return self._begin_region(timer, calls, outer, 1) if self._regions_allowed else None
        if (step := self._timed) and (self.timing_data if timer.name == DATA else self.timing_regions):
            return self._begin_region(timer, calls, outer, step.weight if timer.name == DATA else step.full_weight)
        return None

    @_device_call
    def _begin_region(self, timer: RegionTimer, calls: int, outer: str, steps: int) -> EventPair | None:
        events, usage, weight = self._events, self._thinning.usage, calls * steps
        reading = Reading(timer.samples, weight + self._weight_owed[timer], self._captured, calls=calls, outer=outer)
        reading.name = timer.name
        if timer.pauses_step and outer:
            reading.step, reading.paused_in = self._timed, self._paused_in or ()
        elif self._paused_in is None and (step := self._timed):
            reading.step, reading.key, reading.before_step = step, timer.name, self._open is None
            step.unread += 1
        if timer.name == DATA:
            usage.data_calls += 1
        elif not timer.pauses_step:
            usage.region_calls += 1
        empty_before, stream = events.dropped["event_pool_empty"], events.current_stream()
        # With the same object for the step's stream, reading the pair needs no query.
        if pair := events.begin(reading, self.stream if stream == self.stream else stream):
            self._weight_owed[timer], reading.began = 0, perf_counter()
        elif events.dropped["event_pool_empty"] > empty_before:
            self._weight_owed[timer] += weight
            if reading.step:
                reading.step.is_complete = False
        return pair

    def end_region(self, pair: EventPair, is_uncounted: bool) -> None:
        """A call on another thread could open a context on the wrong device, so there the pair is dropped."""
        if (reading := pair.reading) is None or (get_ident() != self._thread and not inside_backward()):
            self.discard(pair)
            return
        reading.is_uncounted, reading.ended = is_uncounted, perf_counter()
        if (step := reading.step) and step.count < self._count - 1:  # it has enclosed a whole step
            reading.step = None
        elif step and reading.key == DATA:
            step.host_data += (reading.ended - reading.began) * reading.calls
        self.end_wait(pair)

    @_device_call
    def begin_wait(self, place: WaitPlace, stream: Any = None, may_overlap: bool = False) -> EventPair | None:
        """Autograd's threads may call this too, since the training thread is blocked while they run.

        `stream` is the one that waits, if that is not the current one. With `may_overlap` a wait on a side stream is
        expected, because the step's stream will wait for that one where stepwatch sees it.
        """
        if (step := self._timed) is None:
            return None
        on_side_stream = (stream or self._events.current_stream()) != self.stream
        if not (may_overlap and on_side_stream):
            self.steps.record_wait(on_side_stream)
        if on_side_stream:
            return None
        self._thinning.usage.waits += 1
        pair = self._events.begin(Reading(None, 0, self._captured, step, place), self.stream)
        if pair is None:
            step.is_complete = False
        return pair

    def check_current_stream(self) -> None:
        """Waits that are expected on the step's stream would be missed on another. Once per step is enough."""
        if self._stream_checked != self._count:
            self._stream_checked = self._count
            with self._guard:
                self.steps.record_wait(self._events.current_stream() != self.stream)

    @_device_call
    def end_wait(self, pair: EventPair) -> None:
        self._events.end(pair)

    def discard(self, pair: EventPair) -> None:
        self._events.discard(pair)

    def is_capturing_graph(self) -> bool:
        with self._guard:
            return self._events.device.is_capturing_graph()
        return False

    @_device_call
    def _collect(self, final: bool = False) -> None:
        device = self._events.device
        if device.is_capturing_graph():
            return
        self._events.collect(every_pair=final)
        if self._info and (final or perf_counter() >= self._next_poll):
            began = perf_counter()
            self._info = dataclasses.replace(self._info, allocator=device.allocator())
            self._next_poll = perf_counter() + _ALLOCATOR_POLL_S
            self._cost_seen += perf_counter() - began  # timing fewer steps would not reduce it

    def _deliver(self, reading: Reading) -> None:
        self.steps.add_reading(reading)
        if reading.samples is self.step_samples:
            self._thinning.device_steps.append(reading.seconds)
        if reading.samples is not None:
            seconds = reading.seconds + self._uncounted.pop(reading.name, 0.0) / reading.weight
            if reading.is_uncounted:
                self._uncounted[reading.name] = seconds * reading.weight
            else:
                reading.samples.append(Sample("device", seconds, reading.weight, reading.captured))

    def switch_off(self) -> None:
        self.bound = self.timing_regions = self.timing_data = False
        self.finder.stop()

    def close(self) -> None:
        """Take the readings that are ready, and drop the rest without waiting for them."""
        if get_ident() == self._thread:
            self._collect(final=True)
        if self.bound:
            self.steps.release()
            self.is_closed, self.is_up_to_date = True, not self._events.in_flight
            self._events.close()
        self.switch_off()

    def snapshot(self, recent: dict[str, float]) -> Device | None:
        """`recent` has the quantiles of the steps' device time."""
        if self._info is None:
            return None
        recent, lead = (recent, self.steps.lead_meter.summary()) if self._is_healthy else ({}, None)
        return dataclasses.replace(
            self._info, stride=self._thinning.full_stride, timing_seconds=self.cost, recent=recent, lead=lead
        )
