"""A few times per second, the training thread copies its totals at a step's end for the side thread to process."""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from stepwatch.accounting import collectives
from stepwatch.accounting.host_counters import GcClock
from stepwatch.accounting.waits import WaitTimer
from stepwatch.sampler import accelerator
from stepwatch.sampler.device import DeviceClock
from stepwatch.sampler.device_steps import WaitPlace
from stepwatch.sampler.region_reading import RegionReading
from stepwatch.sampler.region_table import RegionTable
from stepwatch.sampler.steps import Steps
from stepwatch.sampler.timers import PAUSING_REGIONS
from stepwatch.torch_private import compiler_api

_SPACING_S = 0.25
_MAX_SPACING_S = 1.0
_EVERY_STEP_UNTIL = 8
_MAX_QUEUED = 4096
_DATA_CHECK_S = 2.0  # how often to check whether the loop fetches its batches between steps


@dataclass(slots=True, kw_only=True)
class RawTotals:
    """Totals since the rank started. They are taken on the host, and `DeviceTimeline` puts a device's times in."""

    steps: int
    number: int
    at: float  # monotonic
    step_seconds: float
    excluded: dict[str, float]  # the totals of ExcludedTime
    tokens: float = 0.0
    samples: float = 0.0
    elements: int = 0
    workloads: int = 0
    calls: int = 0
    gc: float = 0.0
    compiling: float = 0.0
    compilations: int = 0
    retries: float = 0.0  # of the device's allocator
    clock: str | None  # that of `seconds`; None if the host's would mislead and the device's is missing
    seconds: dict[str | WaitPlace, float]  # in each region, and waiting at each place
    steps_covered: float  # by `seconds`
    has_device: bool = False
    untimed: tuple[float, float, float] = (0, 0.0, 0.0)  # the steps, time and waiting in which a device timed no waits
    data_between_steps: bool = False
    self_seconds: dict[str, float] = field(default_factory=dict)  # in each region, less the regions nested in it
    throttled: set[str] = field(default_factory=set)
    in_region: bool = False  # the step ended inside a region
    enclosing: str = ""  # the innermost region that has been open for several steps
    read_late: float = 0.0  # seconds from the step's end to the reading of the regions' totals


class HistorySampler:
    def __init__(self, steps: Steps, regions: RegionTable, device: DeviceClock, waits: WaitTimer) -> None:
        self.gc_clock = GcClock()
        self._samples: deque[tuple[Any, ...]] = deque(maxlen=_MAX_QUEUED)  # the arguments of `_complete`
        self._completed: deque[RawTotals] = deque(maxlen=_MAX_QUEUED)
        self._steps = steps
        self._regions = regions.training
        self._device = device
        self._waits = waits
        self._last_count, self._last_time = 0, 0.0
        self._data_calls = 0
        self._data_between_steps = False
        self._data_check_due = 0.0
        self._compiled_before = compiler_api.compile_totals()

    def compiled(self, totals: tuple[int, float]) -> tuple[int, float]:
        """Return the graphs and seconds among torch.compile's totals that came after stepwatch started."""
        return max(totals[0] - self._compiled_before[0], 0), max(totals[1] - self._compiled_before[1], 0.0)

    def on_step(self, now: float) -> tuple[int, float]:
        """Take a sample. This is a `StepListener`."""
        state, waits = self._steps.state, self._waits
        if state.pause:
            return 0, 0.0
        if collectives.hooks.wanted or waits.count:
            collectives.hooks.attach(waits)
            waits.drop_if_abandoned()
            if self._device.bound:
                waits.audit.check_for_replays(waits.count, state.count)
            waits.audit.at_sample(*self._device.steps.pop_wait_problems())
        step_seconds = self._sample(now, state.excluded.totals(now))
        if now >= self._data_check_due or state.count <= _EVERY_STEP_UNTIL:
            self._data_calls, self._data_check_due = self._regions.data_calls(), now + _DATA_CHECK_S
            self._steps.call_before_next(self._check_for_data_between_steps)
        apart = math.ceil(_SPACING_S / step_seconds)
        # A power of two, so that ranks whose spacing differs still have samples in common.
        mask = (1 << (apart - 1).bit_length()) - 1 if state.count >= _EVERY_STEP_UNTIL else 0
        self._last_count, self._last_time = state.count, now
        return mask, now + _MAX_SPACING_S

    def finish(self, last_step_ended: float, now: float) -> None:
        """Sample the last step, and then the time after it, which counts for goodput only."""
        state = self._steps.state
        if state.count > self._last_count:
            before, after = state.excluded.totals_at_last_step(), state.excluded.totals(now)
            paused = sum(after[kind] - before[kind] for kind in PAUSING_REGIONS)
            self._sample(last_step_ended, before, read_late=now - last_step_ended - paused)
        if state.count:
            self._sample(now, state.excluded.totals(now))

    def _sample(self, now: float, excluded: dict[str, float], read_late: float = 0.0) -> float:
        """Queue a sample, and return the time per step since the last one.

        This runs in the step, with cold caches, so it only copies numbers into a tuple.
        """
        state, work, device = self._steps.state, self._steps.work, self._device
        step_seconds = (now - self._last_time) / (state.count - self._last_count or 1) or 1e-9
        self._samples.append((
            (state.count, state.last_number, now, state.seconds, excluded, step_seconds, read_late),
            (work.tokens, work.samples, work.elements, work.workloads, state.activity),
            self._regions.before_pause if state.pause else self._regions.read(),
            None if device.measures_regions else {**self._waits.seconds},
            device.name is not None and (device.bound or device.is_closed),
            device.allocator.get("retries", 0),
            self.gc_clock.seconds,
            compiler_api.compile_totals(),
            self._data_between_steps,
        ))  # fmt: skip
        return step_seconds

    def totals(self) -> deque[RawTotals]:
        """Complete the samples, and return the queue to take them from. For the side thread."""
        while self._samples:
            self._completed.append(self._complete(*self._samples.popleft()))
        return self._completed

    def _complete(
        self,
        step: tuple[int, int, float, float, dict[str, float], float, float],
        work: tuple[float, float, int, int, int],
        regions: RegionReading,
        host_waits: dict[str | WaitPlace, float] | None,
        has_device: bool,
        retries: float,
        gc: float,
        compile_totals: tuple[int, float],
        data_between_steps: bool,
    ) -> RawTotals:
        """The arguments are the items of a tuple from `_sample`, in which a named tuple would cost the step more."""
        steps, number, at, total_seconds, excluded, step_seconds, read_late = step
        tokens, samples, elements, workloads, activity = work
        compilations, compiling = self.compiled(compile_totals)
        clock: str | None = "device"
        if host_waits is not None:
            clock = None if accelerator.any_in_use() else "host"
        seconds = host_waits if host_waits and clock else {}
        seconds.update(regions.seconds().items())
        return RawTotals(
            steps=steps,
            number=number,
            at=at,
            step_seconds=total_seconds,
            excluded=excluded,
            tokens=tokens,
            samples=samples,
            elements=elements,
            workloads=workloads,
            calls=activity + regions.calls(),
            gc=gc,
            compiling=compiling,
            compilations=compilations,
            retries=retries,
            clock=clock,
            seconds=seconds,
            steps_covered=steps,
            has_device=has_device,
            data_between_steps=data_between_steps,
            self_seconds={} if clock == "device" else regions.self_seconds(),
            throttled=regions.throttled(),
            in_region=regions.in_region,
            enclosing=regions.open_for(2 * step_seconds) if clock == "device" else "",
            read_late=read_late,
        )

    def _check_for_data_between_steps(self) -> None:
        self._data_between_steps = self._regions.data_calls() > self._data_calls
