"""Decides which samples count as recent, and computes quantiles and rates from them."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import pairwise

from stepwatch.segment.histogram import nearest_rank
from stepwatch.segment.layout import StepRecord
from stepwatch.segment.ring import Ring
from stepwatch.wire import SMALLEST

WINDOW_SAMPLES = 256
WINDOW_SECONDS = 60.0
_MIN_SAMPLES = 20
_STARTUP_SAMPLES = 10
STATS = {"p50": 0.5, "p90": 0.9, "p99": 0.99, "max": 1.0}


def window(times: Sequence[float], total: int) -> int:
    """Return how many of the newest samples are recent, given their ascending times and the total number ever taken.

    A job's first ten samples include compilation and warm-up. They are dropped one by one as later samples arrive,
    so that at least half of all samples remain.
    """
    fresh = len(times) - bisect_left(times, times[-1] - WINDOW_SECONDS) if times else 0
    return min(len(times), max(fresh, _MIN_SAMPLES), total - min(_STARTUP_SAMPLES, total // 2))


def recent_steps(ring: Sequence[StepRecord]) -> list[StepRecord]:
    """Return the recent steps, without those that a capture slowed down."""
    uncaptured = [step for step in ring if not step.captured]
    if not uncaptured:
        return []
    total = ring[-1].steps - (len(ring) - len(uncaptured))
    return uncaptured[len(uncaptured) - window([step.ended for step in uncaptured], total) :]


def _recent_without_unpacking(ring: Sequence[StepRecord]) -> Ring | None:
    """Return the same as `recent_steps` if no step is captured or missing, as is usual, and else None."""
    if not (isinstance(ring, Ring) and ring) or any(ring.column("captured")):
        return None
    steps = ring.newest(window(ring.column("ended"), ring[-1].steps))
    return steps if steps and steps[-1].steps - steps[0].steps == len(steps) - 1 else None


def stats(seconds: Iterable[float]) -> dict[str, float]:
    """Return the exact quantiles named in STATS, or an empty dict if there are no samples."""
    ordered = sorted(seconds)
    if not ordered:
        return {}
    return {name: ordered[nearest_rank(len(ordered), quantile) - 1] for name, quantile in STATS.items()}


def step_stats(ring: Sequence[StepRecord]) -> dict[str, float]:
    steps = _recent_without_unpacking(ring)
    return stats(steps.column("seconds") if steps else [step.seconds for step in recent_steps(ring)])


def rates(ring: Sequence[StepRecord]) -> dict[str, float]:
    """Return recent steps and counted work per second of wall time. Time around a capture is left out."""
    if steps := _recent_without_unpacking(ring):
        pairs = [(steps[0], steps[-1])]
    else:
        pairs = [(a, b) for a, b in pairwise(recent_steps(ring)) if b.steps == a.steps + 1]
    if (elapsed := sum(b.ended - a.ended for a, b in pairs)) < SMALLEST:
        return {}
    return {
        name: sum(getattr(b, name) - getattr(a, name) for a, b in pairs) / elapsed
        for name in ("steps", "tokens", "samples", "flops")
        if getattr(ring[-1], name)
    }
