"""Finds the ranks whose steps have become slower than they used to be, in one jump or gradually."""

import dataclasses
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import pairwise
from operator import attrgetter
from statistics import correlation, median

from stepwatch.diagnose.advice import advice_for
from stepwatch.diagnose.finding import OTHER, WAITING, Finding, describe_cause, unix_time
from stepwatch.diagnose.job import Job
from stepwatch.diagnose.places import code_that_grew
from stepwatch.diagnose.stretches import (
    BASELINE_STRETCHES,
    RECENT_STRETCHES,
    Stretch,
    Usage,
    cause_of,
    coincidences,
    comparable_points,
    cut_stretches,
    describe_coincidences,
    describe_onset,
    explained_by_more_work,
    first_step,
    step_count,
    step_seconds,
)
from stepwatch.formatting import duration
from stepwatch.ranks import name_ranks
from stepwatch.segment.history import HistoryPoint
from stepwatch.segment.reader import RankView

_STRETCH_SIZES = ((1.5, 3), (6.0, 15))  # seconds and steps; the longer stretches average out more noise
_MIN_BASELINE_STRETCHES = 3
_EXPIRES_AFTER_S = 3600.0

# How many times slower than the baseline the recent stretches must be.
_EACH_SLOWER = 1.2
_MEDIAN_SLOWER = 1.25
_MIN_DEVIATIONS = 8  # and by how many of the baseline's median deviations, so that a noisy job needs more

# A gradual rise.
_MIN_RISE_S = 20.0
_RISE_STRETCHES = 16  # what a window is cut into, where the history is fine enough
_MIN_RISE_STRETCHES = 8
_MIN_RISE_STRETCH_STEPS = 4
_MIN_RISE_ERRORS = 10  # the slope, in standard errors; a single jump reaches 7 at most
_LARGE_RISE = 1.75  # times the first stretch
_MIN_LARGE_RISE_ERRORS = 7.5  # noise cannot explain such a rise, so it may be less even
_RISE_ADVICE = "look for something that grows with each step, such as a list, or a loss or state kept without .detach()"


def find(job: Job) -> Iterator[Finding]:
    for view in job.live_ranks:
        points = comparable_points(view)
        times = [(last.elapsed - first.elapsed) / (last.steps - first.steps) for first, last in pairwise(points)]
        if not times or max(times) < _MEDIAN_SLOWER * min(times):
            continue  # the steps are too even for a slowdown, however they are cut into stretches
        jumps = (_find_jump(view, job, points, seconds, steps) for seconds, steps in _STRETCH_SIZES)
        if finding := _find_rise(view, job, points, times) or next(filter(None, jumps), None):
            yield finding


def explains_waiting(slowdown: Finding, other: Finding) -> bool:
    """A rank that slowed down by itself explains why the others now wait longer."""
    return slowdown.cause != WAITING and other.cause == WAITING


def explains_spike(slowdown: Finding, spike: Finding) -> bool:
    return (slowdown.rank, slowdown.cause) == (spike.rank, spike.cause)


def describe_recovery(finding: Finding) -> str:
    # A slowdown also ends when it has lasted long enough to be the baseline, so this must not claim a recovery.
    return (
        f"{name_ranks(finding.ranks, 'is', 'are')} no longer slower than usual: the slowdown since step "
        f"{finding.step:,} is over, or has become the usual speed"
    )


def _find_jump(view: RankView, job: Job, points: list[HistoryPoint], seconds: float, steps: int) -> Finding | None:
    if not (split := _split_at_onset(cut_stretches(points, seconds, steps))):
        return None
    baseline, since_onset = split
    recent, typical = since_onset[-RECENT_STRETCHES:], median(map(step_seconds, baseline))
    fast = [stretch for stretch in baseline if step_seconds(stretch) <= _EACH_SLOWER * typical]
    usual = Usage.of(view, fast)
    extra = Usage.of(view, recent).elapsed - usual.elapsed
    if step_seconds(cut_stretches(points, seconds / 2, 2)[-1]) < usual.elapsed + extra / 3:
        return None  # the rank has recovered
    around_onset = [point for point in points if baseline[-1][0].steps <= point.steps <= since_onset[0][1].steps]
    onset = _first_slow(list(pairwise(around_onset)), threshold=usual.elapsed + extra / 2)
    return _describe(view, job, fast, recent, onset, verb="slowed down")


def _find_rise(view: RankView, job: Job, points: list[HistoryPoint], times: list[float]) -> Finding | None:
    """Look for steady growth over the whole history, then over its newer half, and so on.

    `times` has the time per step from each point to the next.
    """
    while len(points) > _MIN_RISE_STRETCHES and points[-1].elapsed - points[0].elapsed >= _MIN_RISE_S:
        if max(times) < _MEDIAN_SLOWER * min(times):
            return None  # the steps are too even for a rise, here and in any shorter window
        span = points[-1].steps - points[0].steps
        stretches = cut_stretches(points, 0.0, max(int(span / _RISE_STRETCHES), _MIN_RISE_STRETCH_STEPS))
        if len(stretches) >= _MIN_RISE_STRETCHES and _rises_steadily(stretches):
            usual = Usage.of(view, stretches[:1])
            newest = cut_stretches(points, *_STRETCH_SIZES[0])[-RECENT_STRETCHES:]
            if newest and max(map(step_seconds, newest)) < _EACH_SLOWER * usual.elapsed:
                return None  # the rank has recovered
            finding = _describe(view, job, stretches[:1], stretches[-1:], stretches[0], verb="slowed down gradually")
            return finding if not finding or finding.coincided else dataclasses.replace(finding, advice=_RISE_ADVICE)
        half = bisect_left(points, points[-1].steps - span / 2, key=attrgetter("steps"))
        points, times = points[half:], times[half:]
    return None


def _rises_steadily(stretches: Sequence[Stretch]) -> bool:
    if step_seconds(stretches[-1]) < _MEDIAN_SLOWER * step_seconds(stretches[0]):
        return False
    times = [step_seconds(stretch) for stretch in stretches]
    fit = correlation([first.steps + last.steps for first, last in stretches], times)
    errors = _MIN_LARGE_RISE_ERRORS if times[-1] >= _LARGE_RISE * times[0] else _MIN_RISE_ERRORS
    return fit > 0 and fit**2 * (len(times) - 2) >= errors**2 * (1 - fit**2)  # Student's t of the slope


def _describe(
    view: RankView, job: Job, fast: Sequence[Stretch], recent: Sequence[Stretch], onset: Stretch, verb: str
) -> Finding | None:
    """Return None if more work, or a peer's pause, explains why the `recent` stretches are slow."""
    slow, usual, whole = Usage.of(view, recent), Usage.of(view, fast), (recent[0][0], recent[-1][1])
    extra = slow.elapsed - usual.elapsed
    if extra <= 0 or explained_by_more_work(slow, usual, _EACH_SLOWER):
        return None
    if job.peer_pauses.explain(view, whole, extra * step_count(whole)):
        return None
    cause, coincided = cause_of(extra, slow, usual), coincidences(view, extra, slow, usual, job.gpu_throttling)
    if cause == OTHER and "cpu" in coincided:  # starvation spreads over all regions, and can hide the one that grew
        cause = cause_of(extra - min(slow.cpu_wait - usual.cpu_wait, extra / 3), slow, usual)
    since_onset = whole[1].since(onset[0])
    code = _code_that_grew(view, fast, whole, onset) if cause == OTHER else ""
    return Finding.about(
        view,
        kind="slowdown",
        cause=cause,
        message=(
            f"rank {view.identity.rank} {verb} from {duration(usual.elapsed)} to {duration(slow.elapsed)} "
            f"per step (+{extra / usual.elapsed:.0%}), {describe_cause(cause, code)}, since {describe_onset(onset)}"
            f"{describe_coincidences(coincided, cause)}"
        ),
        step=first_step(onset),
        seconds=extra,
        share=extra / slow.elapsed,
        coincided=tuple(coincided),
        advice=advice_for(cause, coincided, code),
        began=unix_time(view, onset[0].at),
        lasted_seconds=max(since_onset.at, 0.0),
        lost_seconds=max(since_onset.elapsed - usual.elapsed * since_onset.steps, 0.0),
    )


def _code_that_grew(view: RankView, fast: Sequence[Stretch], recent: Stretch, onset: Stretch) -> str:
    """The recent steps alone may have too few samples of the code's place, so also try all since the onset."""
    before = (fast[0][0], fast[-1][1])
    return code_that_grew(view, recent, before) or code_that_grew(view, (onset[1], recent[1]), before)


def _first_slow(stretches: Sequence[Stretch], threshold: float) -> Stretch:
    """Return the stretch from which on the most time is spent above `threshold` seconds per step."""
    above = [(step_seconds(stretch) - threshold) * step_count(stretch) for stretch in stretches]
    return stretches[max(range(len(above)), key=lambda start: sum(above[start:]))]


def _split_at_onset(stretches: list[Stretch]) -> tuple[list[Stretch], list[Stretch]] | None:
    """Return the baseline and the slow stretches since then, or None if the recent stretches are not slow."""
    times = [(last.elapsed - first.elapsed) / (last.steps - first.steps) for first, last in stretches]
    onset = len(times) - RECENT_STRETCHES
    if onset < _MIN_BASELINE_STRETCHES:
        return None
    recent, fastest_recent = median(times[onset:]), min(times[onset:])
    # Walk back until two stretches in a row are clearly faster than the recent ones.
    while onset and max(times[max(onset - 2, 0) : onset]) * (1 + _MEDIAN_SLOWER) / 2 >= recent:
        onset -= 1
    if onset < _MIN_BASELINE_STRETCHES or stretches[-1][1].at - stretches[onset][1].at > _EXPIRES_AFTER_S:
        return None
    start = max(onset - BASELINE_STRETCHES, 0)
    usual = median(times[start:onset])
    if fastest_recent < _EACH_SLOWER * usual or recent < _MEDIAN_SLOWER * usual:
        return None
    deviation = median(abs(seconds - usual) for seconds in times[start:onset])
    return (stretches[start:onset], stretches[onset:]) if recent - usual > _MIN_DEVIATIONS * deviation else None
