"""The file in which the daemon records recent GPU throttling, so that the commands' findings can mention it."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stepwatch import wire
from stepwatch.files import read_stored, write_json
from stepwatch.formatting import printable
from stepwatch.log import suppress
from stepwatch.segment.reader import RankView

_FILE = "throttled.json"  # maps a GPU's bare UUID to its last `_Throttling`
_RECENT_S = 30.0


@dataclass(frozen=True)
class _Throttling:
    seen_at: float  # monotonic time
    reasons: str

    def to_wire(self, binary: bytearray) -> object:
        return [self.seen_at, self.reasons]

    @classmethod
    def from_wire(cls, value: Any, binary: bytes) -> "_Throttling":
        seen_at, reasons = value
        return cls(wire.decode(float, seen_at), wire.decode(str, reasons))


def bare_uuid(uuid: str) -> str:
    """Return a UUID without the `GPU-` or `MIG-` prefix, which NVML writes and torch does not."""
    return uuid.lower().removeprefix("gpu-").removeprefix("mig-")


def record(folder: Path, reasons: Mapping[str, list[str]]) -> None:
    """Record the GPUs that are throttled now. `reasons` maps their bare UUIDs to NVML's reasons."""
    if reasons:
        current = {uuid: _Throttling(time.monotonic(), ", ".join(each)) for uuid, each in reasons.items()}
        with suppress(OSError):
            write_json(folder / _FILE, wire.encode(_read(folder) | current))


def recent_throttling(views: Iterable[RankView]) -> dict[str, str]:
    """Return the reasons for recent throttling of these ranks' GPUs, by the UUID that each rank reports."""
    folders = {view.snapshot.device.uuid: view.path.parent for view in views if view.snapshot.device}
    recorded = {folder: _read(folder) for folder in set(folders.values())}
    found = {}
    for uuid, folder in folders.items():
        last = recorded[folder].get(bare_uuid(uuid or ""))
        if uuid and last and 0 <= time.monotonic() - last.seen_at < _RECENT_S:
            found[uuid] = printable(last.reasons)
    return found


def _read(folder: Path) -> dict[str, _Throttling]:
    return read_stored(dict[str, _Throttling], folder / _FILE) or {}
