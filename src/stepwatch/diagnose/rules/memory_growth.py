"""Finds the ranks whose host memory, workers included, or device memory keeps growing toward its limit."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from stepwatch.diagnose.finding import Finding, unix_time
from stepwatch.diagnose.job import Job
from stepwatch.diagnose.stretches import IGNORED_FIRST_STEPS
from stepwatch.formatting import byte_size, time_span
from stepwatch.ranks import name_ranks
from stepwatch.runtime.memory_samples import MemorySample
from stepwatch.segment.reader import RankView

# The causes.
HOST = "host"
WORKERS = "workers"
DEVICE = "device"

# The shortest window. Each further one is twice as long, to find slow growth and growth in jumps.
_MIN_WINDOW_S = 40.0
_MIN_WINDOW_STEPS = 20
_MIN_GROWTH_BYTES = 64 << 20

_PARTS = 4  # of a window
_EACH_RATE = 0.4  # each part must reach this share of the window's rate
_NEWER_RATE = 0.85  # the second half, and the last part, must reach this share of the first half's

_MAX_EXTRAPOLATION = 300  # the limit must be at most this many windows away
_MAX_TIME_LEFT_S = 7 * 86400.0
_STALE_S = 120.0

_NAMES = {HOST: "host memory", WORKERS: "host memory in worker processes", DEVICE: "device memory"}
_ADVICE = {
    HOST: "look for a list or cache that grows with each step, such as losses kept without .item() or .detach()",
    WORKERS: "keep the dataset's index in a NumPy or Arrow array: workers gradually copy a Python list or dict",
    DEVICE: "look for tensors that are kept from step to step, such as losses or outputs without .item() or .detach()",
}

# Given a sample and the window's first, returns the bytes in use, counted from any fixed level.
_Level = Callable[[MemorySample, MemorySample], float]


@dataclass(frozen=True)
class _Growth:
    first: MemorySample
    last: MemorySample
    size: float  # in bytes

    @property
    def seconds(self) -> float:
        return self.last.at - self.first.at

    @property
    def rate(self) -> float:
        return self.size / self.seconds


def find(job: Job) -> Iterator[Finding]:
    on_host = []
    for view in job.live_ranks:
        samples = [sample for sample in job.memory.get(view.path, ()) if sample.steps >= IGNORED_FIRST_STEPS]
        if not _are_current(samples, view):
            continue
        if growths := list(_steady_growths([each for each in samples if each.resident is not None], _host_level)):
            on_host.append((view, growths))
        growths = list(_steady_growths([each for each in samples if each.device is not None], _device_level))
        if growths and (total := view.snapshot.device and view.snapshot.device.memory_bytes):
            left = max(total - (growths[0].last.device or 0), 0)
            yield from _if_limit_is_near(view, DEVICE, growths, left, growths[0].rate)
    rate_of_all = sum(growths[0].rate for _, growths in on_host)  # the ranks share the host's memory
    for view, growths in on_host:
        first, last = growths[0].first, growths[0].last
        if last.available is not None:
            in_workers = (last.workers or 0) - (first.workers or 0) > growths[0].size / 2
            yield from _if_limit_is_near(view, WORKERS if in_workers else HOST, growths, last.available, rate_of_all)


def which_memory(finding: Finding) -> str:
    return DEVICE if finding.cause == DEVICE else HOST


def describe_recovery(finding: Finding) -> str:
    return f"the growth of {which_memory(finding)} memory on {name_ranks(finding.ranks)} is over, or no longer steady"


def _are_current(samples: Sequence[MemorySample], view: RankView) -> bool:
    """Return whether the samples reach up to the last step. They do not if the daemon has stopped."""
    last_step = view.ring[-1].ended if view.ring else view.now
    return bool(samples) and last_step - samples[-1].at <= _STALE_S


def _host_level(sample: MemorySample, first: MemorySample) -> float:
    if sample is first:
        return 0

    def gained(name: str) -> int:
        return int((getattr(sample, name) or 0) - (getattr(first, name) or 0))

    # Filling a buffer that is already allocated, such as a replay buffer, ends by itself.
    # And touching shared memory that already exists, such as a data set in /dev/shm, takes none.
    own = min(gained("resident"), max(gained("mapped"), 0))
    return own + min(gained("shared"), max(gained("node_shared"), 0)) + gained("workers")


def _device_level(sample: MemorySample, first: MemorySample) -> float:
    return sample.device or 0


def _steady_growths(samples: Sequence[MemorySample], level: _Level) -> Iterator[_Growth]:
    """Yield the growth in each window that ends now and in which it is steady, the shortest first."""
    times, seconds = [sample.at for sample in samples], _MIN_WINDOW_S
    while samples and (start := bisect_right(times, times[-1] - seconds) - 1) >= 0:
        first, last = samples[start], samples[-1]
        if first.capture_seconds != last.capture_seconds:
            return  # a capture takes memory too
        if last.steps - first.steps >= _MIN_WINDOW_STEPS and (growth := _growth(samples, start, level)):
            yield growth
        seconds *= 2


def _growth(samples: Sequence[MemorySample], start: int, level: _Level) -> _Growth | None:
    window = samples[start:]
    if level(window[-1], window[0]) - level(window[0], window[0]) < _MIN_GROWTH_BYTES:
        return None  # the usual case, which must be cheap
    # Growth is judged per step, so that neither an evaluation nor a change of speed makes it uneven.
    steps, levels = [sample.steps for sample in window], [level(sample, window[0]) for sample in window]
    # Only memory that is never given back counts. The newest sample just confirms the one before it.
    end = len(window) - 2
    cuts = (bisect_right(steps, steps[0] + (steps[end] - steps[0]) * part / _PARTS) - 1 for part in range(1, _PARTS))
    edges = [0, *cuts, end]
    if any(steps[a] >= steps[b] or window[a].at >= window[b].at for a, b in pairwise(edges)):
        return None
    kept = {edge: min(levels[edge:]) for edge in edges}

    def rate(a: int, b: int) -> float:
        return (kept[b] - kept[a]) / (steps[b] - steps[a])

    size, middle = kept[end] - kept[0], edges[_PARTS // 2]
    if size < _MIN_GROWTH_BYTES or min(rate(a, b) for a, b in pairwise(edges)) < _EACH_RATE * rate(0, end):
        return None
    if min(rate(middle, end), rate(edges[-2], end)) < _NEWER_RATE * rate(0, middle):
        return None  # it is levelling off
    # Memory that rises in each epoch and is freed at its end stays below its earlier peak.
    peak = max((level(sample, window[0]) for sample in samples[:start]), default=kept[0])
    return _Growth(window[0], window[end], size) if kept[end] - peak >= size / 2 else None


def _if_limit_is_near(
    view: RankView, cause: str, growths: Sequence[_Growth], bytes_left: float, rate_of_all: float
) -> Iterator[Finding]:
    newest, longest, seconds_left = growths[0], growths[-1], bytes_left / rate_of_all
    if seconds_left > min(_MAX_EXTRAPOLATION * longest.seconds, _MAX_TIME_LEFT_S):
        return
    per_step = newest.size / (newest.last.steps - newest.first.steps)
    yield Finding.about(
        view,
        kind="memory_growth",
        cause=cause,
        message=(
            f"rank {view.identity.rank} took {byte_size(60 * newest.rate)} more {_NAMES[cause]} per minute "
            f"({byte_size(per_step)} per step); at this rate, the {byte_size(bytes_left)} that are left "
            f"run out in {time_span(seconds_left)}"
        ),
        step=longest.first.number,
        advice=_ADVICE[cause],
        began=unix_time(view, longest.first.at),
        lasted_seconds=longest.seconds,
        bytes_per_second=newest.rate,
        seconds_left=seconds_left,
    )
