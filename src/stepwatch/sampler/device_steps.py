"""Assigns each reading of device time to the step that it measured, however late it arrives."""

from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import NamedTuple

from stepwatch.sampler.aggregate import Sample
from stepwatch.sampler.lead import LeadMeter, TimedCall

DATA = "data"
_MAX_FINISHED = 2**14


class WaitPlace(NamedTuple):
    regions: tuple[str, ...]  # those that were open around the wait, the innermost first
    group: str = ""  # the label of the process group that was waited for, if it is known


@dataclass(slots=True)
class TimedStep:
    """The device's time from the end of the step before to the end of this one, without pauses and captures."""

    count: int
    weight: int  # how many steps its own time and that of `data` represent
    full_weight: int  # the same for the other regions and the waits; 0 if those are not timed
    elapsed: float | None = None  # None unless both of its ends had an event
    in_step: float | None = None  # from the step's beginning
    data_before: float = 0.0  # in `data` before the step's beginning
    seconds: defaultdict[str | WaitPlace, float] = field(default_factory=lambda: defaultdict(float))
    nested: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))  # directly inside each region
    paused: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))  # anywhere inside each region
    host_data: float = 0.0  # the host's time in `data`
    host_gap: float = 0.0  # the host's time before the step's beginning
    unread: int = 0  # how many of its region calls have no reading yet
    captured: bool = False
    is_complete: bool = True  # none of its waits went without events


@dataclass(slots=True)
class Reading:
    """The device time of one step, region call or wait. A step that is paused has a pair for each of its parts."""

    samples: list[Sample] | None  # where the result goes for the metrics
    weight: float  # how many calls or steps it represents in the metrics
    captured: bool
    step: TimedStep | None = None  # the step that it counts toward
    key: str | WaitPlace | None = None  # the entry of the step's `seconds` that it adds to
    name: str = ""  # of its region
    calls: int = 1  # how many of that step's calls it represents
    outer: str = ""  # the region that it is directly inside
    paused_in: tuple[str, ...] = ()  # for a pause, all regions around it
    before_step: bool = False
    is_uncounted: bool = False  # its time belongs to the region's next call
    began: float = 0.0  # on the host
    ended: float = 0.0
    seconds: float = 0.0
    lost: bool = False


@dataclass(slots=True)
class Boundary:
    """The end of a step, or the beginning or end of a pause."""

    count: int | None  # of the step that ends here
    step: TimedStep | None = None  # that step, if it is timed
    host_seconds: float = 0.0  # monotonic time, less all excluded time so far
    ended_pause: str = ""  # the kind of the pause that ends here
    recorded: float = 0.0  # monotonic time at which the host launched the event
    lead: float = 0.0  # how much later the device reached it


class DeviceStep(NamedTuple):
    """A step that the device has finished."""

    steps: int  # the count
    lead: float  # how much later than the host it did so
    extra_paused: dict[str, float]  # by kind, how much longer all pauses so far took the device than the host
    timed: TimedStep | None


class DeviceSteps:
    """Readings and boundaries arrive in the order in which they ended. The side thread takes `finished`."""

    def __init__(self) -> None:
        self.finished: deque[DeviceStep] = deque(maxlen=_MAX_FINISHED)
        self.lead_meter = LeadMeter()
        self._held: DeviceStep | None = None  # it waits for a region that outlasts it
        self._lead = 0.0
        self._extra_paused: dict[str, float] = {}
        self._last_end = (-1, 0.0)  # a step's count, and the device's time at its end
        self._lost_waits: bool | None = None
        self._side_stream: bool | None = None

    def add_reading(self, reading: Reading) -> None:
        if (step := reading.step) is None:
            return
        seconds = reading.seconds * reading.calls
        if isinstance(reading.key, WaitPlace):
            step.seconds[reading.key] += seconds
            return
        if reading.key is None and not reading.outer:
            step.in_step, step.captured = seconds, reading.captured
            self.lead_meter.add_step(reading.began, seconds)
            return
        if reading.key:
            step.seconds[reading.key] += seconds
            step.unread -= 1
            if step.full_weight and step.count > self._last_end[0]:  # otherwise it has outlasted its step
                call = TimedCall(reading.name, reading.key == DATA, reading.began, reading.ended, reading.seconds)
                self.lead_meter.add_region(call)
        if reading.outer:
            step.nested[reading.outer] += seconds
        for name in reading.paused_in:
            step.paused[name] += seconds
        if reading.key == DATA and reading.before_step:
            step.data_before += seconds

    def add_boundary(self, boundary: Boundary) -> None:
        use_step = bool(boundary.step and boundary.step.full_weight and not boundary.step.captured)
        self.lead_meter.add_boundary(boundary.count, boundary.recorded, boundary.lead, use_step)
        if kind := boundary.ended_pause:
            extra = self._extra_paused.get(kind, 0.0) + boundary.lead - self._lead
            self._extra_paused = self._extra_paused | {kind: extra}
        self._lead = boundary.lead
        if boundary.count is None:
            return
        ended = boundary.host_seconds + boundary.lead - sum(self._extra_paused.values())
        (last_count, last_ended), self._last_end = self._last_end, (boundary.count, ended)
        if step := boundary.step:
            if last_count == boundary.count - 1:
                step.elapsed = max(ended - last_ended, 0.0)
            if step.full_weight:
                self._lost_waits = not step.is_complete
        self.release()
        self._held = DeviceStep(boundary.count, boundary.lead, self._extra_paused, step)
        if not (step and step.unread):
            self.release()

    def release(self) -> None:
        held, self._held = self._held, None
        if held:
            self.finished.append(held)

    def record_wait(self, on_side_stream: bool) -> None:
        self._side_stream = on_side_stream or bool(self._side_stream)

    def pop_wait_problems(self) -> tuple[bool | None, bool | None]:
        """Return whether a wait ran on a side stream, and whether one got no events, since the last call.

        None means that nothing has been seen either way.
        """
        problems = self._side_stream, self._lost_waits
        self._side_stream = self._lost_waits = None
        return problems
