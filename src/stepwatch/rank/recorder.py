"""The parts of a rank that record, and the snapshots and summaries drawn from them."""

import re
import threading
from collections.abc import Callable

from stepwatch.config import Settings
from stepwatch.log import WarnOnce
from stepwatch.profiler.controller import CaptureController
from stepwatch.sampler.device import DeviceClock
from stepwatch.sampler.gauges import GaugeTable
from stepwatch.sampler.region_table import RegionTable
from stepwatch.sampler.regions import Regions
from stepwatch.sampler.spans import SpanContext
from stepwatch.sampler.steps import Steps
from stepwatch.sampler.threads import Threads
from stepwatch.segment import recent
from stepwatch.segment.snapshot import Device
from stepwatch.segment.writer import SegmentWriter

_BACKLOG_CALLS = 4000


class Recorder:
    def __init__(
        self,
        settings: Settings,
        warnings: WarnOnce,
        writer: SegmentWriter,
        captures: CaptureController,
        on_backlog: Callable[[], None],
    ) -> None:
        self.lock = threading.RLock()  # held while the aggregates are flushed or read
        self.threads = Threads(writer)
        self.device = DeviceClock(settings, warnings)
        self.table = RegionTable(writer, warnings, self.threads)
        self.steps = Steps(
            writer=writer,
            threads=self.threads,
            regions=self.table,
            device=self.device,
            captures=captures,
            on_backlog=on_backlog,
        )
        self.regions = Regions(self.table, SpanContext(self.threads, self.steps, self.device))
        self.gauges = GaugeTable()
        self._writer = writer
        # Experiment trackers take only numbers, and some take only these characters in a key.
        keys = (f"label/{name}/" + re.sub(r"[^\w.-]", "_", value) for name, value in (settings.labels or {}).items())
        self._label_keys = dict.fromkeys(keys, 1.0)

    def flush(self) -> None:
        with self.lock:
            # Steps come first, so that whoever sees a step counted also sees all of its regions and work.
            self.steps.flush()
            self.table.flush()

    def flush_backlog(self) -> bool:
        """Flush if calls come so fast that they would take much memory by the next tick. Returns whether they do."""
        if backlog := self.steps.unflushed + self.table.unflushed > _BACKLOG_CALLS:
            self.flush()
        return backlog

    def device_snapshot(self) -> Device | None:
        return self.device.snapshot(self.steps.aggregate.recent_stats("device"))

    def summary(self) -> dict[str, float]:
        with self.lock:
            self.flush()
            ring, device = self._writer.ring(), self.device_snapshot()
            values: dict[str, float] = {"steps": self.steps.aggregate.timed.calls}
            if ring:
                values["step_number"] = ring[-1].number
            values |= self.steps.work.totals()
            values |= {f"{name}_per_second": rate for name, rate in recent.rates(ring).items()}
            timings = {"step/host": recent.step_stats(ring), "step/device": device.recent if device else {}}
            for name, region in self.table.aggregates.copy().items():
                values[f"region/{name}/calls"] = region.timed.calls
                timings |= {f"region/{name}/{clock}": region.recent_stats(clock) for clock in region.timed.clocks}
        for prefix, stats in timings.items():
            values |= {f"{prefix}_{stat}_seconds": seconds for stat, seconds in stats.items()}
        # What the trainer has logged is left out: the summary goes back into its log, possibly for a later step.
        values |= {f"gauge/{name}": value for name, value in self.gauges.from_job.copy().items()} | self._label_keys
        return {f"stepwatch/{key}": value for key, value in values.items()}
