"""Explains why even the rank that waits least on average has to wait.

Ranks that train in step have the same step time, so in each step the slowest rank is the one that waits least. What
it still waits for is communication, and a pipeline's bubble. The rest of the least average wait is imbalance: it would
go away if every rank took its average time in every step.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from stepwatch.diagnose.own_times import USUAL_WINDOW, OwnTimes, Ranges, WindowSize
from stepwatch.segment.reader import RankView

_MIN_STEPS = 16
_SHORT_WINDOW = WindowSize(min_seconds=30.0, min_steps=8, max_ranges=8)

Waits = Sequence[float]  # each rank's


@dataclass(frozen=True)
class WaitSamples:
    """The ranks' waits per step in a window, oldest first."""

    rows: Sequence[Waits]
    steps: Sequence[int]  # the count of each row's step; empty if rows are means of several, which understate imbalance

    @classmethod
    def of(cls, times: OwnTimes, window: Ranges) -> "WaitSamples":
        by_step = [view.snapshot.breakdown.step_waits.by_step() for view in times.views]
        common = sorted(set(by_step[0]).intersection(*by_step[1:]))
        # A device may time few of the window's steps, and then earlier ones are added.
        steps = common[-max(sum(step > window[0][0] for step in common), _MIN_STEPS) :]
        if len(steps) >= _MIN_STEPS:
            return cls([[each[step] for each in by_step] for step in steps], steps)
        exact = all(b - a == 1 for a, b in window)
        return cls([times.waits(each) for each in window], [int(b) for _, b in window] if exact else [])


def least_mean(rows: Sequence[Waits]) -> float:
    """Return the mean wait of the rank that waits least."""
    return min(map(sum, zip(*rows, strict=True))) / len(rows)


def of_slowest(rows: Sequence[Waits]) -> float:
    """Return the mean wait of each step's slowest rank."""
    return fmean(map(min, rows))


def imbalance_seconds(rows: Sequence[Waits]) -> float:
    return least_mean(rows) - of_slowest(rows)


def bubble_seconds(times: OwnTimes, ranges: Ranges) -> float | None:
    """Return how long the heaviest stage idles per step in a pipeline with free communication, or None if unknown.

    It waits for one microbatch to pass through each other stage. An interleaved schedule needs less.
    """
    layout = times.views[0].snapshot.layout
    if layout.stage is None:
        return 0.0
    if not layout.microbatches:
        return None
    stages: defaultdict[int | None, float] = defaultdict(float)
    for view, own in zip(times.views, times.means(times.own, ranges), strict=True):
        stages[view.snapshot.layout.stage] = max(stages[view.snapshot.layout.stage], own)
    heaviest, unseen = max(stages.values()), max(layout.stages - len(stages), 0)
    return (sum(stages.values()) + (unseen - 1) * heaviest) / layout.microbatches


def share_on_critical_path(view: RankView) -> float:
    """Return how much of a stage's time above the mean the step would save, if the stages were even.

    One microbatch passes through all the stages in turn, however the work is split. Each further one adds the
    heaviest stage's time.
    """
    layout = view.snapshot.layout
    return 1 - 1 / layout.microbatches if layout.stage is not None and layout.microbatches else 1.0


def window_for_waits(times: OwnTimes) -> Ranges:
    """Return the newest steps. Early in a job with long steps, the window is shorter than usual."""
    return times.window(USUAL_WINDOW) or times.window(_SHORT_WINDOW)


def wait_floor(views: list[RankView]) -> tuple[float, float] | None:
    """Return the least that one of a job's ranks has waited in a recent step, and the bubble, as shares of the step.

    Some rank is the job's slowest in each step. So the least of all nodes' floors has no waiting for slower ranks.
    """
    is_known = all(
        each.snapshot.breakdown.wait_seconds is not None and not each.snapshot.layout.stage_unknown for each in views
    )
    if not is_known or not (window := window_for_waits(times := OwnTimes(views))):
        return None
    samples, step, bubble = WaitSamples.of(times, window), times.step_seconds(window), bubble_seconds(times, window)
    waits = [min(row) for row in samples.rows if any(row)]  # a step without any wait did not communicate
    if not (samples.steps and waits):
        return None
    floor = min(min(waits) / step, 1.0)
    return floor, floor if bubble is None else min(bubble / step, 1.0)


def is_whole_job(times: OwnTimes) -> bool:
    """Return whether these are all the ranks, so that none of them can be waiting for a slow rank elsewhere."""
    return len(times.views) >= times.views[0].identity.world_size
