"""Joins the histories of a job's processes. It goes by step counts, because the nodes' clocks may differ.

An attempt is one start of the job's processes. A job has several if torchrun or a scheduler has restarted it.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence

from stepwatch.diagnose.finding import unix_time
from stepwatch.record.history import ProcessHistory
from stepwatch.segment.history import History, HistoryPoint
from stepwatch.segment.reader import RankView

Attempt = list[ProcessHistory]  # the lowest rank first


def segment_history(view: RankView) -> ProcessHistory:
    """Return the history that a rank has published itself, which is sparser than its record's for older steps."""
    offset = unix_time(view, view.now) - view.now
    return ProcessHistory(view.identity.rank, 0, view.snapshot.breakdown.history, offset)


def unpack(process: ProcessHistory) -> list[HistoryPoint]:
    """Return the points without keeping them. Those of a large job would not all fit in memory."""
    history = process.history
    return History(history.regions, history.packed, history.columns).points()


def attempts(histories: Iterable[ProcessHistory]) -> list[Attempt]:
    """Return one attempt for each process of the lowest rank that has made steps, oldest first.

    Every other process joins the attempt that began and ended at the nearest steps. The number of restarts would not
    do, because each node counts its own.
    """
    ordered = sorted(histories, key=lambda each: each.rank)
    lowest = next((each.rank for each in ordered if _ends(each)), math.inf)
    firsts = [(ends, each) for each in ordered if each.rank == lowest and (ends := _ends(each))]
    if len(firsts) < 2:
        return [[first, *(each for each in ordered if each.rank > lowest)] for _, first in firsts]
    found: dict[tuple[float, float, float], Attempt] = {ends: [] for ends in sorted(ends for ends, _ in firsts)}
    for process in ordered:
        if ends := _ends(process):
            time, first, last = ends
            nearest = min(found, key=lambda each: (abs(each[1] - first) + abs(each[2] - last), abs(each[0] - time)))
            found[nearest].append(process)
    return list(found.values())


def _ends(process: ProcessHistory) -> tuple[float, float, float] | None:
    """Return the Unix time and the number of the first step, and the number of the last."""
    points = unpack(process)
    return (points[0].at + process.time_offset, points[0].number, points[-1].number) if points else None


def points_at(points: Sequence[HistoryPoint], counts: Iterable[float]) -> list[HistoryPoint | None]:
    """Return the totals after each count of steps. They are interpolated between points, and None beyond them."""
    steps = [point.steps for point in points]
    found: list[HistoryPoint | None] = []
    for count in counts:
        index = bisect_left(steps, count)
        if index < len(steps) and steps[index] == count:
            found.append(points[index])
        elif 0 < index < len(steps):
            found.append(_between(points[index - 1], points[index], count))
        else:
            found.append(None)
    return found


def _between(before: HistoryPoint, after: HistoryPoint, count: float) -> HistoryPoint:
    share = (count - before.steps) / (after.steps - before.steps)

    def mix(a: Sequence[float], b: Sequence[float]) -> list[float]:
        return [low + (high - low) * share for low, high in zip(a, b, strict=True)]

    return HistoryPoint._make([*mix(before[:-1], after[:-1]), tuple(mix(before.regions, after.regions))])
