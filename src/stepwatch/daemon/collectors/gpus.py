"""The source `nvml`: GPU metrics. It polls its backend on a thread of its own, because a driver call can hang."""

import threading
import time
from collections.abc import Callable

from stepwatch.daemon.gpu_backend import Gpu, GpuBackend, GpuReading
from stepwatch.daemon.metric_builder import MetricBuilder
from stepwatch.daemon.metric_types import Labels, rank_labels
from stepwatch.daemon.node import NodeView
from stepwatch.formatting import describe
from stepwatch.runtime.gpu_throttling import bare_uuid
from stepwatch.segment.reader import RankView
from stepwatch.ticks import EAGER_S

_POLL_S = 5.0
_POLL_AT_FIRST_S = 2.0  # for the first EAGER_S
_STALE_AFTER_S = 10.0
_NO_ANSWER = GpuReading([], problem="no answer")


def _open_nvml() -> GpuBackend:
    from stepwatch.daemon.nvml import NvmlBackend  # imported here, so that a broken pynvml breaks only this source

    return NvmlBackend()


class GpuSource:
    def __init__(self, open_backend: Callable[[], GpuBackend] = _open_nvml) -> None:
        self.has_seen_gpu = False
        self._open_backend = open_backend
        self._latest = (GpuReading([]), time.monotonic())
        self._polled = threading.Event()

    def start(self, eager_s: float = EAGER_S) -> None:
        """Start the polling thread, which polls more often for the first `eager_s` seconds."""
        threading.Thread(target=self._poll, args=(time.monotonic() + eager_s,), name="gpus", daemon=True).start()

    def _poll(self, eager_until: float) -> None:
        backend = None
        while True:
            try:
                backend = backend or self._open_backend()
                reading = backend.read()
            except Exception as error:
                reading = GpuReading([], describe(error))
            self.has_seen_gpu |= bool(reading.gpus)
            self._latest = (reading, time.monotonic())
            self._polled.set()
            time.sleep(_POLL_AT_FIRST_S if reading.gpus and time.monotonic() < eager_until else _POLL_S)

    def _current(self) -> GpuReading:
        reading, taken = self._latest
        return reading if time.monotonic() - taken <= _STALE_AFTER_S else _NO_ANSWER

    def first_reading(self, wait_s: float) -> GpuReading:
        """Return the current reading, and wait up to `wait_s` if there has been none yet."""
        return self._current() if self._polled.wait(wait_s) else _NO_ANSWER

    @property
    def problem(self) -> str | None:
        return self._current().problem

    def throttling(self) -> dict[str, list[str]]:
        """Return the unusual reasons for GPU throttling that apply now, by the bare UUID of each GPU and partition."""
        gpus = _by_bare_uuid(self._current().gpus)
        return {uuid: gpu.unusual_throttling for uuid, gpu in gpus.items() if gpu.unusual_throttling}

    def of_rank(self, view: RankView) -> Gpu | None:
        uuid = view.snapshot.device and view.snapshot.device.uuid
        return _by_bare_uuid(self._current().gpus).get(bare_uuid(uuid)) if uuid else None

    def collect(self, node: NodeView, metrics: MetricBuilder) -> bool:
        gpus, problem = self._current()
        for gpu in gpus:
            _add_gpu(gpu, metrics)
        by_uuid = _by_bare_uuid(gpus)
        for view in node.ranks:
            device = view.snapshot.device
            if view.alive and device and device.uuid and (used := by_uuid.get(bare_uuid(device.uuid))):
                metrics.add("rank_gpu_info", (*rank_labels(view), *_gpu_labels(used)), 1)
        return self._polled.is_set() and problem is None


def _by_bare_uuid(gpus: list[Gpu]) -> dict[str, Gpu]:
    return {bare_uuid(uuid): gpu for gpu in gpus for uuid in (gpu.uuid, *gpu.instance_uuids)}


def _gpu_labels(gpu: Gpu) -> Labels:
    return str(gpu.index), gpu.uuid


def _add_gpu(gpu: Gpu, metrics: MetricBuilder) -> None:
    labels = _gpu_labels(gpu)
    metrics.add("gpu_info", (*labels, gpu.name), 1 if gpu.name else None)
    metrics.add("gpu_lost", labels, 1 if gpu.lost else None)
    metrics.add("gpu_utilization_ratio", labels, gpu.utilization_ratio)
    metrics.add("gpu_memory_used_bytes", labels, gpu.memory_used_bytes)
    metrics.add("gpu_memory_capacity_bytes", labels, gpu.memory_capacity_bytes)
    metrics.add("gpu_power_watts", labels, gpu.power_watts)
    metrics.add("gpu_power_limit_watts", labels, gpu.power_limit_watts)
    metrics.add("gpu_energy_joules_total", labels, gpu.energy_joules)
    metrics.add("gpu_temperature_celsius", labels, gpu.temperature_celsius)
    for domain, hertz in gpu.clock_hertz.items():
        metrics.add("gpu_clock_hertz", (*labels, domain), hertz)
    for reason, applies in gpu.throttling.items():
        metrics.add("gpu_throttled", (*labels, reason), int(applies))
    for kind, count in gpu.ecc_errors.items():
        metrics.add("gpu_ecc_errors_total", (*labels, kind), count)
    metrics.add("gpu_xid_events_total", labels, gpu.xid_events)
    metrics.add("gpu_last_xid", labels, gpu.last_xid)
