"""Finds the ranks that keep losing time to Python's garbage collector: to their own, or waiting for their peers'."""

from collections.abc import Iterator, Sequence

from stepwatch.diagnose.finding import GC, WAITING, Finding
from stepwatch.diagnose.job import Job
from stepwatch.diagnose.own_times import ranges_without_capture
from stepwatch.diagnose.recurring import Threshold, recurring_cost, while_training
from stepwatch.diagnose.stretches import Usage, steady_points
from stepwatch.formatting import duration
from stepwatch.ranks import name_ranks
from stepwatch.segment.reader import RankView

_THRESHOLD = Threshold(share=0.1, seconds=15.0, steps=30)
_SOONER = Threshold(share=0.15, seconds=6.0, steps=30)


def find(job: Job) -> Iterator[Finding]:
    yield from _find_among([view for view in job.live_ranks if view.snapshot.breakdown.wait_seconds is not None])
    for view in job.live_ranks:
        if view.snapshot.breakdown.wait_seconds is None:
            yield from _find_among([view])


def explains(gc: Finding, other: Finding) -> bool:
    """The collector explains a spike in which it ran, and a slowdown if it accounts for half of the lost time."""
    if other.kind == "spike":
        return GC in other.coincided
    return (GC in other.coincided or other.cause == WAITING) and 2 * (gc.seconds or 0.0) >= (other.seconds or 0.0)


def describe_recovery(finding: Finding) -> str:
    return f"{name_ranks(finding.ranks, 'is', 'are')} no longer held up by garbage collection"


def _find_among(views: Sequence[RankView]) -> Iterator[Finding]:
    """Judge ranks that wait for each other, over the same stretches."""
    if not views:
        return
    points = [{point.steps: point for point in steady_points(view)} for view in views]
    ranges = ranges_without_capture(points, sorted(set(points[0]).intersection(*points[1:])))
    by_range = zip(*([each[b].gc - each[a].gc for a, b in ranges] for each in points), strict=True)
    if not any(map(_may_be_costly, by_range, (points[0][b].elapsed - points[0][a].elapsed for a, b in ranges))):
        return
    # For each range, every rank's time in the collector.
    collecting = [[while_training(each[b].gc - each[a].gc, (each[a], each[b])) for each in points] for a, b in ranges]
    # Time that every rank spends collecting may overlap, and then nobody waits. So `apart` is a lower bound.
    shared = [min(seconds) for seconds in collecting]
    apart = [sum(seconds) - least * len(views) for seconds, least in zip(collecting, shared, strict=True)]
    for index, (view, own_points) in enumerate(zip(views, points, strict=True)):
        stretches = [(own_points[a], own_points[b]) for a, b in ranges]
        costs = [
            seconds[index] + min(last.wait - first.wait, of_all - (seconds[index] - least))
            for (first, last), seconds, least, of_all in zip(stretches, collecting, shared, apart, strict=True)
        ]
        if not (cost := recurring_cost(stretches, costs, _THRESHOLD) or recurring_cost(stretches, costs, _SOONER)):
            continue
        own = Usage.of(view, cost.window).gc
        if own <= 0 or own < cost.seconds / len(views) / 2:
            continue  # it merely waits
        message = (
            f"rank {view.identity.rank} lost {duration(cost.seconds)} per step ({cost.share:.0%}) to garbage collection"
        )
        if cost.seconds > 1.1 * own:
            message += f", {duration(cost.seconds - own)} of it in waiting for other ranks to collect"
        # Older stretches are too long to show which collections were apart, so the window's ratio applies to them.
        own_since_onset = Usage.of(view, [each for each in stretches if each[0].steps >= cost.onset[0].steps])
        steps = cost.window[-1][1].steps - cost.onset[0].steps
        fields = cost.finding_fields(view) | {"lost_seconds": min(own_since_onset.gc / own, 1) * cost.seconds * steps}
        yield Finding.about(view, kind="gc", cause=GC, message=message, **fields)


def _may_be_costly(seconds: Sequence[float], elapsed: float) -> bool:
    """Bound the cost of one range to any rank, given each rank's time in the collector.

    This spares a large healthy job the rest of the rule.
    """
    least = min(seconds)
    apart = sum(seconds) - least * len(seconds)
    return least + apart >= _THRESHOLD.share / 2 * elapsed
