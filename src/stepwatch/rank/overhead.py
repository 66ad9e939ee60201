"""Estimates the CPU time that stepwatch's calls cost the training thread, outside captures."""

from statistics import median_low
from time import thread_time
from typing import Any

from stepwatch.log import WarnOnce
from stepwatch.rank.recorder import Recorder
from stepwatch.sampler.region_table import RegionTable
from stepwatch.sampler.regions import Regions
from stepwatch.sampler.spans import SpanContext
from stepwatch.sampler.threads import Threads
from stepwatch.segment.writer import SegmentWriter

_CALIBRATION_CALLS = 200
_CALIBRATION_ROUNDS = 3
_WITH_LOOKUP = 1.55  # a whole region call, relative to entering and leaving its block
# Each of these costs about as much as this many regions. A wait's is a guess, and the rest are from benchmarks.
_STEP = 4
_WAIT = 4
_INTEGRATION_REGION = 3
_WARM_STEP_RECORD = 3
_COLD_STEP_RECORD = 1.75
_COLD_CALLS_PER_STEP = 16  # further calls are taken to come from an inner loop, where caches are warm


class OverheadEstimate:
    """Timing each call would double its cost, so calls are counted and multiplied by a cost per call.

    The job's work leaves the CPU's caches cold, which makes a call about 25 times as expensive. The time that it took
    to record some recent steps shows the actual factor.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._warm_cost = self._seconds = self._units = 0.0
        self._steps = 0

    def of_calls(self, waits: int) -> float:
        """Return the total seconds for the calls that have been flushed."""
        recorder = self._recorder
        steps = recorder.steps.aggregate.timed.calls
        units = float(_STEP * steps + _WAIT * waits)
        for name, region in recorder.table.aggregates.copy().items():
            units += region.timed.calls * (1 if name in recorder.regions.timed_by_job else _INTEGRATION_REGION)
        self._warm_cost = self._warm_cost or self._measure_warm_cost()
        new = max(units - self._units, 0.0)
        recording = median_low(recorder.steps.recording_costs.copy() or [0.0])
        extra_when_cold = max(recording - _WARM_STEP_RECORD * self._warm_cost, 0.0) / _COLD_STEP_RECORD
        cold_units = min(new, _COLD_CALLS_PER_STEP * (steps - self._steps))
        self._seconds += new * self._warm_cost + cold_units * extra_when_cold
        self._units, self._steps = units, steps
        return self._seconds

    def _measure_warm_cost(self) -> float:
        writer, costs = SegmentWriter(), []
        context = SpanContext(Threads(writer), self._recorder.steps, self._recorder.device)
        block: Any = Regions(RegionTable(writer, WarnOnce(), context.threads), context).for_job("spare", 1, 0.0).block
        for _ in range(_CALIBRATION_ROUNDS):
            began = thread_time()
            for _ in range(_CALIBRATION_CALLS):
                with block:
                    pass
            costs.append((thread_time() - began) / _CALIBRATION_CALLS)
        return _WITH_LOOKUP * min(costs)
