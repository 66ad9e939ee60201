"""Measures how far the host runs ahead of the device, which says which of the two limits the step.

It makes no device call. The device cannot pass an event before the host has recorded it, nor before it has passed the
earlier ones, so the readings that exist anyway give the earliest time at which it can have reached each point.
"""

from collections import deque
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from stepwatch.segment import recent
from stepwatch.segment.snapshot import Lead

_LATENCY_S = 100e-6  # even a device that keeps up is behind by about one launch
_MIN_LEAD = 0.1  # of a region's device time: if that much is left as the host leaves it, the device was behind in it
_MIN_REGIONS = 2  # with fewer, the device may do most of its work, and be waited for, between two events
_MIN_STEPS = 5


class TimedCall(NamedTuple):
    name: str
    is_fetch: bool
    began: float  # on the host
    ended: float
    device_seconds: float


class _Step(NamedTuple):
    """Seconds on the device. What is neither `behind` nor `keeping_up` cannot be told."""

    ended: float
    lead: float
    seconds: float
    behind: float
    keeping_up: float


def _split_step(calls: Sequence[TimedCall], began: float, seconds: float, ended: float, done: float) -> _Step:
    """`ended` is the step's end on the host. `began` and `done` are the earliest that its ends on the device can be."""
    device_at, behind, in_fetches = began, 0.0, 0.0
    for call in calls:
        device_at = max(device_at, call.began) + call.device_seconds
        if call.is_fetch:  # it launches its work last, if it has any
            in_fetches += call.device_seconds
        elif device_at - call.ended > max(_LATENCY_S, _MIN_LEAD * call.device_seconds):
            behind += call.device_seconds
    # Outside regions, the device is known to be behind only once the host has reached the step's end.
    behind = min(behind + max(done - max(device_at, ended + _LATENCY_S), 0.0), seconds)
    has_regions = len({call.name for call in calls if not call.is_fetch}) >= _MIN_REGIONS
    return _Step(ended, max(done, device_at) - ended, seconds, behind, seconds - behind if has_regions else in_fetches)


class LeadMeter:
    """Add each step's regions and then its end, in the order in which they ended. The side thread calls `summary`."""

    def __init__(self) -> None:
        self._steps: deque[_Step] = deque(maxlen=recent.WINDOW_SAMPLES)
        self._total = 0
        self._calls: list[TimedCall] = []  # the outermost ones of the next step
        self._next_count: int | None = None
        self._device_began = self._device_done = 0.0

    def add_step(self, began: float, device_seconds: float) -> None:
        """Add the step's own reading. A job that waits for the device between steps shows its lead only here."""
        self._device_done = began + device_seconds

    def add_region(self, call: TimedCall) -> None:
        while self._calls and self._calls[-1].ended > call.began:
            self._calls.pop()
        self._calls.append(call)

    def add_boundary(self, count: int | None, at: float, lead: float, use_step: bool) -> None:
        """`count` is that of the step that ends here. It is None at a pause, and the step around that is left out."""
        if use_step and count == self._next_count:
            # `lead` may be too small, but by the same amount at both ends of a step.
            seconds, done = max(at + lead - self._device_began, 0.0), max(at + lead, self._device_done)
            self._steps.append(_split_step(self._calls, self._device_began, seconds, at, done))
            self._total += 1
        self._next_count = None if count is None else count + 1
        self._device_began, self._calls = at + lead, []

    def summary(self) -> Lead | None:
        """Describe the recent steps, once there are enough."""
        steps = list(self._steps.copy())
        steps = steps[len(steps) - recent.window([step.ended for step in steps], self._total) :]
        if len(steps) < _MIN_STEPS or (seconds := sum(step.seconds for step in steps)) <= 0:
            return None
        behind, keeping_up = sum(step.behind for step in steps), sum(step.keeping_up for step in steps)
        share = behind / seconds if max(behind, keeping_up) >= seconds / 2 else None
        return Lead(seconds=median(step.lead for step in steps), device_bound_share=share)
