"""Compares ranks over the same steps, by their own time: the step less waiting for other ranks."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

from stepwatch.diagnose.finding import unix_time
from stepwatch.diagnose.stall_limits import WARM_UP_STEPS
from stepwatch.diagnose.stretches import IGNORED_FIRST_STEPS, Stretch, Usage, describe_onset, first_step
from stepwatch.segment.history import HistoryPoint
from stepwatch.segment.reader import RankView

StepRange = tuple[float, float]  # two step counts, at which every rank has a history point
Ranges = Sequence[StepRange]
Cost = Callable[[StepRange], float]  # seconds per step

MIN_SHARE = 0.10  # of the step; a smaller difference between ranks is no finding


class WindowSize(NamedTuple):
    min_seconds: float
    min_steps: int
    max_ranges: int  # how many ranges of steps it is cut into
    min_share: float = MIN_SHARE
    min_errors: float = 0.0  # standard errors, if more are needed than usual


USUAL_WINDOW = WindowSize(min_seconds=6.0, min_steps=32, max_ranges=32)
_SHORTEST_WINDOW = WindowSize(min_seconds=6.0, min_steps=6, max_ranges=6, min_share=0.25, min_errors=25.0)
_WINDOW_SIZES = (
    USUAL_WINDOW,
    # The coarser cuts find a delay that comes only every few steps.
    WindowSize(min_seconds=6.0, min_steps=32, max_ranges=8),
    WindowSize(min_seconds=30.0, min_steps=160, max_ranges=16),
    # A larger effect needs fewer steps.
    WindowSize(min_seconds=6.0, min_steps=16, max_ranges=16, min_share=0.15),
    _SHORTEST_WINDOW,
)
_MIN_RANGES = 4
_TRIM_ONE_IN = 6  # of a window's ranges, at each end
# A device times only some steps. A window needs this many of those, and this share of its least number of steps.
_MIN_TIMED_STEPS = 8
_MIN_TIMED_SHARE = 0.25


def mean(cost: Cost, ranges: Ranges) -> float:
    """Return the mean cost per step."""
    return sum(cost((a, b)) * (b - a) for a, b in ranges) / sum(b - a for a, b in ranges)


def ranges_without_capture(points: Sequence[Mapping[float, HistoryPoint]], edges: Sequence[float]) -> Ranges:
    """Return the ranges between `edges` in which no rank took a capture. `points` has each rank's, by step count."""
    captured = [each for each in points if edges and each[edges[0]].capture != each[edges[-1]].capture]
    return [(a, b) for a, b in pairwise(edges) if all(each[a].capture == each[b].capture for each in captured)]


def _is_above_zero(values: list[float], trim: int, min_errors: float) -> bool:
    """A t-test for a chance of about one in a million, without `trim` values at each end (Yuen's test)."""
    kept = sorted(values)[trim : len(values) - trim]
    clipped, count = kept + trim * [kept[0], kept[-1]], len(kept)
    centre = sum(clipped) / len(clipped)
    standard_error = math.sqrt(sum((value - centre) ** 2 for value in clipped) / (count - 1) / count)
    return sum(kept) / count > max(5 + 40 / count, min_errors) * standard_error


class OwnTimes:
    """The histories of some ranks, at the steps that all of them have. A rank is given by its `index` in `views`.

    Own time and waiting come only from the steps in which they were timed, and every range has one on every rank.
    """

    def __init__(self, views: list[RankView]) -> None:
        self.views = views
        self.points = [{point.steps: point for point in view.snapshot.breakdown.history.points()} for view in views]
        common = sorted(set(self.points[0]).intersection(*self.points[1:]))
        # The first steps are left out as soon as the shortest window can do without them.
        first = min(max(max(common, default=0) - _SHORTEST_WINDOW.min_steps, WARM_UP_STEPS), IGNORED_FIRST_STEPS)
        self.steps = [count for count in common if count >= first]
        self._thinned = [each for each in self.points if common and each[common[-1]].untimed_steps]
        if self._thinned:
            edges = self.steps[-1:]
            for count in reversed(self.steps):
                if self._timed_steps(count, edges[-1]) >= 1:
                    edges.append(count)
            self.steps = edges[::-1]
        self._own: dict[StepRange, list[float]] = {}
        self._waits: dict[StepRange, list[float]] = {}

    def _timed_steps(self, a: float, b: float) -> float:
        """Return the fewest steps that any rank has timed in a range."""
        return min((each[b].timed_steps - each[a].timed_steps for each in self._thinned), default=b - a)

    def own(self, steps: StepRange) -> list[float]:
        """Return each rank's own time per step."""
        if steps not in self._own:
            self._read_range(steps)
        return self._own[steps]

    def waits(self, steps: StepRange) -> list[float]:
        """Return each rank's waiting per step."""
        if steps not in self._waits:
            self._read_range(steps)
        return self._waits[steps]

    def _read_range(self, steps: StepRange) -> None:
        a, b = steps
        own, waits = [], []
        for points in self.points:
            first, last = points[a], points[b]
            timed = (b - last.untimed_steps) - (a - first.untimed_steps)
            waits.append(wait := (last.wait - last.untimed_wait - first.wait + first.untimed_wait) / timed)
            own.append((last.elapsed - last.untimed_elapsed - first.elapsed + first.untimed_elapsed) / timed - wait)
        self._own[steps], self._waits[steps] = own, waits

    def means(self, of_ranks: Callable[[StepRange], list[float]], ranges: Ranges) -> list[float]:
        """Return each rank's mean per step of `own` or `waits`."""
        joined: list[StepRange] = []  # so that the work does not grow with the number of ranges
        for a, b in ranges:
            joined.append((joined.pop()[0] if joined and joined[-1][1] == a else a, b))
        count = sum(b - a for a, b in joined)
        parts = ([value * (b - a) / count for value in of_ranks((a, b))] for a, b in joined)
        return list(map(sum, zip(*parts, strict=True)))

    def step_seconds(self, ranges: Ranges, index: int = 0) -> float:
        points = self.points[index]
        return sum(points[b].elapsed - points[a].elapsed for a, b in ranges) / sum(b - a for a, b in ranges)

    def stretches(self, index: int, ranges: Ranges) -> list[Stretch]:
        return [(self.points[index][a], self.points[index][b]) for a, b in ranges]

    def usage(self, index: int, ranges: Ranges) -> Usage:
        return Usage.of(self.views[index], self.stretches(index, ranges))

    @cached_property
    def all_ranges(self) -> Ranges:
        return ranges_without_capture(self.points, self.steps)

    def window(self, size: WindowSize) -> Ranges:
        """Return the newest steps, cut into ranges, or nothing if there are too few."""
        points, common = self.points[0], self.steps
        min_timed = max(min(size.min_steps, _MIN_TIMED_STEPS), _MIN_TIMED_SHARE * size.min_steps)
        for start in reversed(common):
            end = common[-1]
            is_long = end - start >= size.min_steps and points[end].elapsed - points[start].elapsed >= size.min_seconds
            if is_long and self._timed_steps(start, end) >= min_timed:
                edges = [end]
                for count in reversed(common[common.index(start) :]):
                    if edges[-1] - count >= (end - start) // size.max_ranges:
                        edges.append(count)
                ranges = ranges_without_capture(self.points, edges[::-1])
                return ranges if len(ranges) >= (size.max_ranges if size.min_errors else _MIN_RANGES) else []
        return []

    @cached_property
    def _windows(self) -> list[tuple[WindowSize, Ranges]]:
        return [(size, window) for size in _WINDOW_SIZES if (window := self.window(size))]

    def ever_above(self, floor: Cost) -> list[int]:
        """Return the ranks whose own time exceeds `floor` by enough for `steady_windows` to be worth asking."""
        found: set[int] = set()
        for size, window in self._windows:
            least = mean(floor, window) + size.min_share / 2 * self.step_seconds(window)
            found.update(index for index, own in enumerate(self.means(self.own, window)) if own >= least)
        return sorted(found)

    def steady_windows(self, excess: Cost, index: int) -> Iterator[Ranges]:
        """Yield the windows in which an excess is a large enough share of the rank's step, is steady, and goes on."""
        for size, window in self._windows:
            least, newest = size.min_share * self.step_seconds(window, index), window[-max(len(window) // 8, 2) :]
            if mean(excess, window) < least or mean(excess, newest) < least / 2:
                continue
            values = list(map(excess, window))
            # A few ranges in which a peer was disturbed must not hide the excess, so also try without the extremes.
            trims = {0} if size.min_errors else {0, len(values) // _TRIM_ONE_IN}
            if any(_is_above_zero(values, trim, size.min_errors) for trim in trims):
                yield window

    def since_onset(self, cost: Cost, present: float) -> Ranges:
        """Return the ranges since a cost began: the newest ones that most exceed half its `present` size."""
        gain, best, onset = 0.0, -math.inf, 0
        for position, (a, b) in reversed(list(enumerate(self.all_ranges))):
            gain += (cost((a, b)) - present / 2) * (b - a)
            if gain > best:
                best, onset = gain, position
        return self.all_ranges[onset:]

    def split_at_onset(self, cost: Cost, window: Ranges) -> tuple[Ranges, Ranges]:
        """Return the ranges since a cost began, and those of the window that give its present size."""
        since_onset = self.since_onset(cost, mean(cost, window))
        recent = [steps for steps in window if steps[0] >= since_onset[0][0]]
        return since_onset, recent if recent and mean(cost, recent) > 0 else window

    def describe_onset(self, index: int, since_onset: Ranges) -> str:
        (onset,) = self.stretches(index, since_onset[:1])
        return f"step {first_step(onset):,} or earlier" if onset[0].steps == self.steps[0] else describe_onset(onset)

    def finding_fields(self, index: int, since_onset: Ranges, lost_per_step: float) -> dict[str, Any]:
        """Return when a finding began, and what it has cost since then."""
        onset, newest = self.stretches(index, [since_onset[0], since_onset[-1]])
        return {
            "step": first_step(onset),
            "began": unix_time(self.views[index], onset[0].at),
            "lasted_seconds": max(newest[1].at - onset[0].at, 0.0),
            "lost_seconds": max(lost_per_step * sum(b - a for a, b in since_onset), 0.0),
        }
