"""Tells from torch's flight recorder how far an idle rank has come, and saves the recorder's dump at a stall."""

import contextlib
import math
import pickle
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from stepwatch.diagnose.flight_dump import Group, progress_by_group
from stepwatch.files import file_name, replacing
from stepwatch.log import ErrorGuard
from stepwatch.profiler.context import RankContext
from stepwatch.segment.collectives import GroupProgress
from stepwatch.segment.snapshot import Identity, StallInfo
from stepwatch.torch_private import distributed_api, flight_recorder_api
from stepwatch.torch_private.flight_recorder_api import NCCL
from stepwatch.tracing.ownership import run_folder

_QUIET_S = 2.0  # the entries are read once an idle rank's status has stayed the same for this long


@dataclass
class _QuietPeriod:
    """A time in which no collective was launched or completed."""

    statuses: Mapping[str, list[tuple[int, int]]]
    since: float
    progress: dict[str, dict[str, GroupProgress]] = field(default_factory=dict)  # by recorder


def folder_name(identity: Identity) -> str:
    """Name the folder, beside the saved stacks, in which all of a job's ranks save their dumps."""
    return f"flight-recorder-{file_name(identity.job)}"


class FlightRecorder:
    """Its methods are for the side thread. Whatever can block runs on a thread of its own, one at a time."""

    def __init__(self, context: RankContext, clock: Callable[[], float] = time.monotonic) -> None:
        self._context = context
        self._clock = clock
        self._quiet = _QuietPeriod({}, 0.0)
        self._dumped_stall: float | None = None
        self._saving: threading.Thread | None = None
        self._guard = ErrorGuard("torch's flight recorder cannot be read ({error}), so hangs name no collective")

    def describe(self, info: StallInfo, stalled_since: float | None) -> None:
        """Add what the recorder shows to an idle rank's `info`. `stalled_since` is None until the rank is stalled."""
        with self._guard:
            # A recorder reads its settings when it is first used, and the job may not have made them yet.
            if self._guard.errors or not distributed_api.real_groups():
                return
            now, statuses = self._clock(), flight_recorder_api.statuses()
            if statuses != self._quiet.statuses:
                self._quiet = _QuietPeriod(statuses, now)
            if not statuses:
                return
            if now - self._quiet.since >= min(_QUIET_S, (self._context.settings.stall_s or math.inf) / 4):
                self._read(self._quiet, stalled_since)
            progress = self._quiet.progress.copy()
            info.groups = {name: each for groups in progress.values() for name, each in groups.items()}
            unread = [group for recorder, groups in statuses.items() if recorder not in progress for group in groups]
            pending = any(each.collective or each.message for each in info.groups.values())
            info.unfinished = pending or any(launched != completed for launched, completed in unread)

    def _read(self, quiet: _QuietPeriod, stalled_since: float | None) -> None:
        """Reading NCCL's entries touches the device, so that is done only once, and only in a stall."""
        for recorder in quiet.statuses.keys() - quiet.progress.keys() - {NCCL}:
            entries = flight_recorder_api.dump(recorder, with_stacks=False)["entries"]
            quiet.progress[recorder] = progress_by_group(recorder, entries, _groups())
        if stalled_since not in (None, self._dumped_stall) and not (self._saving and self._saving.is_alive()):
            self._dumped_stall = stalled_since
            self._saving = threading.Thread(target=self._dump, args=[quiet], name="stepwatch-dump", daemon=True)
            with contextlib.suppress(RuntimeError):  # no thread can be started
                self._saving.start()

    def _dump(self, quiet: _QuietPeriod) -> None:
        with self._guard:
            dumps, groups = {}, _groups()
            for recorder in quiet.statuses:
                if recorder != NCCL or self._select_device():
                    dumps[recorder] = dump = flight_recorder_api.dump(recorder, with_stacks=True)
                    quiet.progress[recorder] = progress_by_group(recorder, dump["entries"], groups)
            with contextlib.suppress(OSError):  # the finding names the collective all the same
                for recorder, dump in dumps.items():
                    self._save(recorder, dump, groups)

    def _select_device(self) -> bool:
        """A new thread begins on GPU 0, where a query would create a CUDA context. Returns False without a GPU."""
        name = self._context.device() or ""
        if name.startswith("cuda"):
            torch.cuda.set_device(name)
        return name.startswith("cuda")

    def _save(self, recorder: str, dump: dict[str, Any], groups: Mapping[str, Group]) -> None:
        if recorder != NCCL:
            dump = _for_analyser(dump, groups)
        identity = self._context.identity()
        folder = run_folder(self._context.settings.output_dir, identity.run) / folder_name(identity) / recorder
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(folder / f"rank_{identity.rank}") as temporary:
            temporary.write_bytes(pickle.dumps(dump))


def _groups() -> dict[str, Group]:
    return {
        name: Group(distributed_api.group_label(group), torch.distributed.get_process_group_ranks(group))
        for group, name in distributed_api.real_groups().items()
    }


def _for_analyser(dump: dict[str, Any], groups: Mapping[str, Group]) -> dict[str, Any]:
    """Fill in what gloo leaves out and `torchfrtrace` needs: the groups' ranks, and which collectives completed."""
    entries = [
        entry | {"state": "completed"} if entry["retired"] else entry
        for entry in dump["entries"]
        if entry["process_group"][0] in groups
    ]
    config = {name: {"name": name, "desc": each.label, "ranks": str(each.ranks)} for name, each in groups.items()}
    return dump | {"entries": entries, "pg_config": config}
