"""Finds the device that the job uses, without touching any other."""

from dataclasses import dataclass
from typing import Any

import torch

from stepwatch.config import DEVICE_KINDS
from stepwatch.log import WarnOnce, suppress

_EAGER_SEARCHES = 10
_ALLOCATOR = {
    "allocated": "allocated_bytes.all.current",
    "reserved": "reserved_bytes.all.current",
    "peak": "allocated_bytes.all.peak",
    "retries": "num_alloc_retries",
    "ooms": "num_ooms",
}


@dataclass(frozen=True)
class Accelerator:
    """One device, through its `torch.cuda`-like module. For the training thread only."""

    kind: str
    index: int
    module: Any

    @property
    def name(self) -> str:
        return f"{self.kind}:{self.index}"

    def is_capturing_graph(self) -> bool:
        """Return whether a CUDA graph is being captured, which any event call would break."""
        check = getattr(self.module, "is_current_stream_capturing", None)
        return bool(check and check())

    def uuid(self) -> str | None:
        with suppress(Exception):  # older torch has none
            return str(self.module.get_device_properties(self.index).uuid)
        return None

    def model(self) -> str | None:
        with suppress(Exception):
            return str(self.module.get_device_properties(self.index).name)
        return None

    def memory_bytes(self) -> int | None:
        with suppress(Exception):
            return int(self.module.get_device_properties(self.index).total_memory)
        return None

    def allocator(self) -> dict[str, float]:
        """Read the allocator's statistics. They are never reset, because the job may read the peaks too."""
        stats = self._statistics()
        return {name: stats[key] for name, key in _ALLOCATOR.items() if stats.get(key, -1) >= 0}

    def allocations(self) -> int:
        """Return how many allocations the device has had. `cudaMallocAsync` does not count them."""
        return self._statistics().get("allocation.all.allocated", 0)

    def _statistics(self) -> dict[str, int]:
        with suppress(Exception):  # a pluggable allocator keeps none
            return dict(self.module.memory_stats(self.index))
        return {}


def any_in_use() -> bool:
    # Not `getattr`: for a kind that is missing it would run torch's slow hook, and raise.
    return any(module.is_initialized() for module in map(vars(torch).get, DEVICE_KINDS) if module)


def _candidates(setting: str, can_wait: bool) -> list[Accelerator]:
    """Return the devices that the job may be using, the current one first.

    There are none until the job itself has set one up, since an earlier call would open a context on device 0.
    """
    wanted, _, index = setting.partition(":")
    for kind in DEVICE_KINDS if wanted == "auto" else (wanted,):
        module = getattr(torch, kind, None)
        if module is None or not module.is_initialized():
            continue
        if index:
            return [Accelerator(kind, int(index), module)]
        current = Accelerator(kind, module.current_device(), module)
        reserved = current.allocator().get("reserved")
        if reserved is None or (reserved and current.index):  # only the job can have made that one current
            return [current]
        if current.index and can_wait:  # the job is about to use it
            return []
        # A job may put its model on one device and leave another current, so go by where its memory is.
        devices = dict.fromkeys([current, *(Accelerator(kind, each, module) for each in range(module.device_count()))])
        if with_memory := [device for device in devices if device.allocator().get("reserved")]:
            return with_memory
    return []


class DeviceFinder:
    """Looks for the job's device at each of the first steps, and after that only when asked to."""

    def __init__(self, setting: str, warnings: WarnOnce) -> None:
        self._wanted = setting != "cpu"
        self.searching = self._wanted  # the next step should call `search`
        self._setting = setting
        self._warnings = warnings
        self._searches = 0
        self._allocations: dict[Accelerator, int] = {}  # at the last search

    def search(self) -> Accelerator | None:
        self._searches += 1
        self.searching = self._searches < _EAGER_SEARCHES
        if not self._wanted:  # `search_again` comes from another thread, and may be late
            return None
        candidates = _candidates(self._setting, can_wait=self.searching)
        found = self._choose(candidates)
        if not candidates and self._searches == 2 and self._setting != "auto":
            self._warnings.warn(
                "device",
                f"device={self._setting}, but the job has not set up such a device, so only host time is measured. "
                "Check the driver and the torch build, or use device=auto.",
            )
        return None if found is None or found.is_capturing_graph() else found

    def _choose(self, candidates: list[Accelerator]) -> Accelerator | None:
        """Of several devices, take the one that has allocated most often since the last search.

        The amount of memory would mislead: `torch.load` puts a checkpoint on the device that saved it, on every rank.
        That is usually device 0, which therefore loses a tie.
        """
        if len(candidates) < 2:
            return next(iter(candidates), None)
        before, self._allocations = self._allocations, {device: device.allocations() for device in candidates}
        if not before:
            return None
        return max(candidates, key=lambda each: (self._allocations[each] - before.get(each, 0), each.index > 0))

    def search_again(self) -> None:
        self.searching = self._wanted

    def stop(self) -> None:
        self._wanted = self.searching = False
