"""Combines waits, the history and goodput into the snapshot's breakdown of a rank's time."""

import dataclasses
import math
import time

from stepwatch.accounting import collectives
from stepwatch.accounting.device_timeline import DeviceTimeline
from stepwatch.accounting.goodput import Goodput
from stepwatch.accounting.history_builder import HistoryBuilder
from stepwatch.accounting.history_sampler import HistorySampler
from stepwatch.accounting.host_counters import CpuWait
from stepwatch.accounting.split_builder import SplitBuilder
from stepwatch.accounting.waits import WaitTimer
from stepwatch.files import fingerprint
from stepwatch.sampler.device import DeviceClock
from stepwatch.sampler.region_table import RegionTable
from stepwatch.sampler.steps import Steps
from stepwatch.sampler.threads import Threads
from stepwatch.segment.snapshot import Identity, Layout, TimeBreakdown
from stepwatch.segment.step_waits import StepWaits
from stepwatch.segment.writer import SegmentWriter
from stepwatch.torch_private import compiler_api

# More reasons why waiting is not measured, beside the audit's. Each follows the word "because".
_NO_DEVICE_TIME = "regions have no device time (see the settings device and device_regions)"
_NOT_WATCHED = "the job calls neither stepwatch.watch(model) nor waiting()"
_NEVER_WAITED = "no rank has been seen to wait for another"
_ANOTHER_THREAD = "another thread keeps making collectives, so hidden ones cannot be ruled out"
_STEPS_BEFORE_REPORTING = 20


class TimeAccounting:
    """`advance` and `breakdown` are for the side thread."""

    def __init__(
        self,
        *,
        writer: SegmentWriter,
        threads: Threads,
        steps: Steps,
        regions: RegionTable,
        device: DeviceClock,
        began: float,
    ) -> None:
        """`began` is the monotonic time that goodput counts from."""
        self.waits = WaitTimer(writer, threads, steps.state, device)
        self._sampler = HistorySampler(steps, regions, device, self.waits)
        self.sample = self._sampler.on_step  # for the training thread, at the end of some steps
        self._goodput = Goodput(began)
        self._builder = HistoryBuilder(self._goodput)
        self._splits = SplitBuilder()
        self._began_timestamp = time.time() - (time.monotonic() - began)
        self._cpu_wait = CpuWait()
        self._writer = writer
        self._timeline = DeviceTimeline(device)
        self._threads = threads
        self._regions = regions
        self._state = steps.state

    @property
    def usual_step_seconds(self) -> float:
        return self._builder.usual_step_seconds

    def install_hooks(self) -> None:
        self._sampler.gc_clock.open()

    def remove_hooks(self) -> None:
        collectives.hooks.detach()
        self._sampler.gc_clock.close()

    def finish(self) -> None:
        ring = self._writer.ring()
        self._sampler.finish(ring[-1].ended if ring else 0.0, time.monotonic())

    def advance(self, idle_part: str | None = None, idle_seconds: float = 0.0) -> None:
        """Bring goodput up to now. The last `idle_seconds` without progress go to the part `idle_part`."""
        self._cpu_wait.read(self._threads.training_native_id)
        now = time.monotonic()
        # Add finished steps before advancing the clock. During a stall, wait:
        # the step that ends it would count as productive.
        if not idle_part:
            self._add_samples()
        # Goodput's parts never decrease, so leave out evaluation time that may yet turn out to be training.
        excluded = self._state.excluded
        if self._state.count and not idle_part:
            totals = self._timeline.at_least(excluded.certain_totals(now))
        else:
            totals = self._timeline.on_device(excluded.totals(now))
        self._goodput.advance(now, totals, idle_part, idle_seconds)

    def _add_samples(self) -> None:
        for totals in self._timeline.take_ready(self._sampler.totals()):
            self._splits.add(totals)
            self._builder.add(totals, self._cpu_wait.seconds or 0.0)

    def breakdown(self, identity: Identity, layout: Layout) -> TimeBreakdown:
        if not self._state.count:
            self.advance()
        self._add_samples()
        builder, point = self._builder, self._builder.point
        measured = self.waits.measured and builder.clock is not None and builder.has_timings
        by_step = self._timeline.waits_by_step if builder.clock == "device" else self.waits.by_step
        compilations, compile_seconds = self._sampler.compiled(compiler_api.compile_totals())
        return TimeBreakdown(
            goodput=self._goodput.parts(),
            began=self._began_timestamp,
            clock=builder.clock,
            own_seconds=max(point.elapsed - point.wait, 0.0) if point and measured else None,
            wait_seconds=point.wait if point and measured else None,
            unmeasured_reason=None if measured or identity.world_size == 1 else self._unmeasured_reason(),
            group=_peer_group(identity.rank, layout),
            gc_seconds=self._sampler.gc_clock.seconds,
            compilations=compilations,
            compile_seconds=compile_seconds,
            cpu_wait_seconds=self._cpu_wait.seconds,
            history=builder.history.history(),
            group_waits=builder.group_waits.history(),
            nesting=self._regions.training.nesting(),
            step_waits=StepWaits(by_step.copy() if measured else ()),
            whole_split=self._splits.whole(),
            recent_split=self._splits.recent(),
        )

    def _unmeasured_reason(self) -> str | None:
        if (reason := self.waits.audit.unmeasured_reason) or self._state.count < _STEPS_BEFORE_REPORTING:
            return reason
        if self._builder.clock is None:
            return _NO_DEVICE_TIME
        if not self.waits.seconds:
            return _NEVER_WAITED if collectives.hooks.wanted else _NOT_WATCHED
        return None if self.waits.measured else _ANOTHER_THREAD

    def layout(self, world_size: int) -> Layout:
        layout = collectives.hooks.finder.layout
        # Dimensions that cover all ranks leave no room for a pipeline. Ring attention, too, sends to other ranks.
        if self.waits.audit.keeps_sending and layout.stage is None and math.prod(layout.mesh.values()) < world_size:
            return dataclasses.replace(layout, stage_unknown=True)
        return layout


def _peer_group(rank: int, layout: Layout) -> str:
    """Name the ranks that this one can be compared with: those of its pipeline stage that have the same model."""
    if layout.stage_unknown:
        return f"rank{rank}"
    sizes = sorted(collectives.hooks.model_sizes.copy())
    return ("" if layout.stage is None else f"pp{layout.stage}-") + (fingerprint(sizes) if sizes else "all")
