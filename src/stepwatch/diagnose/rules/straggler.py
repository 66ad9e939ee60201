"""Finds the ranks whose own time, the step less waiting, is longer than their peers' over the same steps."""

from collections.abc import Iterator, Sequence
from functools import cache, partial

from stepwatch.diagnose.advice import advice_for
from stepwatch.diagnose.finding import COMPUTE, GC, OTHER, WAITING, Finding, GpuThrottling, describe_cause
from stepwatch.diagnose.job import Job
from stepwatch.diagnose.own_times import MIN_SHARE, OwnTimes, Ranges, StepRange, mean
from stepwatch.diagnose.places import code_in_no_region, code_that_grew
from stepwatch.diagnose.stretches import Usage, cause_of, coincidences, describe_coincidences
from stepwatch.formatting import duration

_PASSES = ("forward", "backward")
_ALIKE = 2 / 3  # each compute region's growth, in proportion to its length, is at least this much of the whole's


def find(job: Job) -> Iterator[Finding]:
    for times in job.peer_groups:
        yield from _PeerGroup(times).findings(job.gpu_throttling)


def explains_slowdown(finding: Finding, slowdown: Finding) -> bool:
    """A finding explains a slowdown if it accounts for at least half of the lost time."""
    return 2 * (finding.seconds or 0.0) >= (slowdown.seconds or 0.0)


def explains_gc(straggler: Finding, gc: Finding) -> bool:
    return GC in straggler.coincided and straggler.rank == gc.rank


def explains_input_bound(straggler: Finding, input_bound: Finding) -> bool:
    return straggler.cause == "data" and straggler.rank == input_bound.rank


def describe_recovery(finding: Finding) -> str:
    return f"rank {finding.rank} is no longer holding the job back"


def _compute_grew_alike(slow: Usage, usual: Usage) -> bool:
    """Return whether both passes, and every other large region but `data`, grew by about the same factor."""
    own = usual.elapsed - usual.wait
    large = {name: seconds for name, seconds in usual.regions.items() if name != "data" and seconds >= own / 10 > 0}
    if not all(name in large for name in _PASSES):
        return False
    growth = (slow.elapsed - slow.wait) / own - 1
    return all(slow.regions.get(name, 0.0) / seconds - 1 >= _ALIKE * growth for name, seconds in large.items())


def _median_of_others(ordered: Sequence[float], own: float, upper: bool = False) -> float:
    """Return the lower or upper median of sorted values, leaving out one that equals `own`."""
    middle = (len(ordered) - 2 + upper) // 2
    return ordered[middle + (own <= ordered[middle])]


def _indexes_by_value(values: Sequence[float]) -> list[int]:
    return sorted(range(len(values)), key=values.__getitem__)


class _PeerGroup:
    """Ranks that do the same work. What is common to them is computed once, because hundreds may be slow."""

    def __init__(self, times: OwnTimes) -> None:
        self._times = times
        # None of these may refer to `self`: a cycle would keep the ranks' views in memory until the next collection.
        self._sorted_own = cache(lambda steps: sorted(times.own(steps)))
        self._mean_waits = mean_waits = cache(partial(times.means, times.waits))
        self._sorted_waits = cache(lambda ranges: sorted(mean_waits(ranges)))
        self._mean_own = mean_own = cache(partial(times.means, times.own))
        self._sorted_mean_own = cache(lambda ranges: sorted(mean_own(ranges)))
        self._by_own_time = cache(lambda ranges: _indexes_by_value(mean_own(ranges)))

    def findings(self, gpu_throttling: GpuThrottling) -> Iterator[Finding]:
        for index in self._times.ever_above(self._lower_median):
            for window in self._times.steady_windows(partial(self._excess, index), index):
                if self._is_slower_on_average(index, window) and self._peers_wait_for(index, window):
                    yield self._describe(index, window, gpu_throttling)
                    break

    def _lower_median(self, steps: StepRange) -> float:
        """Return a lower bound on the median own time of any rank's peers."""
        ordered = self._sorted_own(steps)
        return ordered[(len(ordered) - 2) // 2]

    def _excess(self, index: int, steps: StepRange) -> float:
        """Return the rank's own time per step, less the lower median of its peers'."""
        own = self._times.own(steps)[index]
        return own - _median_of_others(self._sorted_own(steps), own)

    def _is_slower_on_average(self, index: int, window: Ranges) -> bool:
        """With two noisy peers, the excess is over whichever was faster in each range, which overstates it."""
        own = self._mean_own(tuple(window))[index]
        usual = _median_of_others(self._sorted_mean_own(tuple(window)), own)
        return bool(own - usual >= MIN_SHARE * self._times.step_seconds(window, index))

    def _peers_wait_for(self, index: int, window: Ranges) -> bool:
        """A rank holds nobody back unless its peers really wait longer than it does."""
        own_wait = self._mean_waits(tuple(window))[index]
        usual_wait = _median_of_others(self._sorted_waits(tuple(window)), own_wait, upper=True)
        return bool(usual_wait - own_wait >= mean(partial(self._excess, index), window) / 2)

    def _slow_code(self, index: int, since_onset: Ranges, extra: float, peer: Usage) -> str:
        """Name the code behind an excess in no region, and never the code that all ranks spend time in."""
        view, points = self._times.views[index], self._times.points[index]
        first, onset, last = points[self._times.steps[0]], points[since_onset[0][0]], points[since_onset[-1][1]]
        if peer.elapsed - peer.wait - sum(peer.regions.values()) < extra:  # the excess is most of its time there
            return code_in_no_region(view, onset.at)
        return code_that_grew(view, (onset, last), (first, onset))

    def _describe(self, index: int, window: Ranges, gpu_throttling: GpuThrottling) -> Finding:
        times, excess = self._times, partial(self._excess, index)
        view, (since_onset, recent) = times.views[index], times.split_at_onset(excess, window)
        extra = mean(excess, recent)
        others = [each for each in self._by_own_time(tuple(recent)) if each != index]
        peer = others[(len(others) - 1) // 2]
        slow, usual = times.usage(index, recent), times.usage(peer, recent)
        if (cause := cause_of(extra, slow, usual)) == WAITING:
            cause = OTHER
        coincided = coincidences(view, extra, slow, usual, gpu_throttling)
        if usual.tokens and slow.tokens > 1.05 * usual.tokens:
            coincided["tokens"] = f"{slow.tokens / usual.tokens - 1:.0%} more tokens than its peers have"
        if _compute_grew_alike(slow, usual) and not coincided.keys() & {"tokens", "gc", "recompile"}:
            cause = COMPUTE
        code = self._slow_code(index, since_onset, extra, usual) if cause == OTHER else ""
        share = min(extra / slow.elapsed, 1.0)
        return Finding.about(
            view,
            kind="straggler",
            cause=cause,
            message=(
                f"rank {view.identity.rank} is holding the job back by {duration(extra)} per step ({share:.0%}), "
                f"{describe_cause(cause, code)}, since {times.describe_onset(index, since_onset)}"
                f"{describe_coincidences(coincided, cause)}"
            ),
            seconds=extra,
            share=share,
            coincided=tuple(coincided),
            peer=times.views[peer].identity.rank,
            advice=advice_for(cause, coincided, code),
            **times.finding_fields(index, since_onset, mean(excess, since_onset)),
        )
