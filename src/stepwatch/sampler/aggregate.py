"""Turns raw durations into totals, histograms and recent quantiles."""

from collections import defaultdict, deque
from itertools import repeat
from time import monotonic
from typing import NamedTuple, TypeVar

from stepwatch.segment import recent
from stepwatch.segment.snapshot import Timed, Timing

T = TypeVar("T")


def drain(queue: list[T]) -> list[T]:
    """Remove and return the items of a list that other threads may be appending to."""
    taken = queue[:]
    del queue[: len(taken)]
    return taken


class Sample(NamedTuple):
    """A duration with its details. The usual call records a bare float instead."""

    clock: str
    seconds: float
    weight: float  # how many calls it represents
    captured: bool  # the profiler was on, so it is left out of the recent quantiles


class Aggregate:
    """The metrics of the steps, or of one region. Only one thread at a time may use it."""

    def __init__(self) -> None:
        self.timed = Timed(clocks={"host": Timing()})
        self._recent: dict[str, _RecentDurations] = defaultdict(_RecentDurations)

    def add_calls(self, calls: int, errors: int = 0) -> None:
        self.timed.errors += errors
        self.timed.calls += calls

    def add(
        self, clock: str, seconds: list[float], weight: float = 1, min_seconds: float = 0.0, captured: bool = False
    ) -> None:
        """Add durations to the total, and those of at least `min_seconds` to the histogram."""
        if not seconds:
            return
        timing = self.timed.clocks.get(clock) or self.timed.clocks.setdefault(clock, Timing())
        timing.seconds += (total := sum(seconds)) * weight
        if min_seconds:
            total = sum(seconds := [each for each in seconds if each >= min_seconds])
        timing.histogram.add(seconds, total)
        if not captured:
            self._recent[clock].extend(seconds)

    def add_samples(self, samples: list[Sample], min_seconds: float = 0.0) -> None:
        for sample in samples:
            self.add(sample.clock, [sample.seconds], sample.weight, min_seconds, sample.captured)

    def recent_stats(self, clock: str) -> dict[str, float]:
        return self._recent[clock].stats()


class _RecentDurations:
    def __init__(self) -> None:
        self._seconds: deque[float] = deque(maxlen=recent.WINDOW_SAMPLES)
        self._times: deque[float] = deque(maxlen=recent.WINDOW_SAMPLES)
        self._total = 0

    def extend(self, seconds: list[float]) -> None:
        newest = seconds[-recent.WINDOW_SAMPLES :]
        self._seconds.extend(newest)
        self._times.extend(repeat(monotonic(), len(newest)))
        self._total += len(seconds)

    def stats(self) -> dict[str, float]:
        seconds = list(self._seconds)
        return recent.stats(seconds[len(seconds) - recent.window(list(self._times), self._total) :])
