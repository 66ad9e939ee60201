"""A node's state file: all that the rules and the views need of its ranks, without the job's long history.

The first line is the `NodeHeader`, which is enough to list the job. The second is the ranks, each with its whole
snapshot, and the snapshots' packed numbers follow. So a field that is added to the snapshot is recorded too.
"""

import json
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from stepwatch import wire
from stepwatch.diagnose.episode import Episode
from stepwatch.files import replacing
from stepwatch.formatting import describe
from stepwatch.record import layout
from stepwatch.record.layout import RecordError
from stepwatch.record.memory import PackedMemory
from stepwatch.runtime.memory_samples import MemorySample
from stepwatch.segment.layout import RING_STEPS
from stepwatch.segment.reader import RankView
from stepwatch.segment.ring import Ring
from stepwatch.segment.snapshot import Snapshot
from stepwatch.wire import key

RUNNING, FINISHED, CRASHED, KILLED = "running", "finished", "crashed", "killed"
# A job of more ranks than this keeps fewer of its newest steps, so that reading it stays quick.
_LARGE_JOB = 256
_LARGE_JOB_STEPS = 64


@dataclass(frozen=True, kw_only=True)
class Process:
    """One process of one rank. An elastic restart gives the rank a new one."""

    rank: int = key("rank")
    restart: int = key("restart", 0)  # how often its node had restarted the job's ranks before
    pid: int = key("pid", 0)
    started: float = key("started", 0.0)  # Unix time
    last_seen: float = key("last_seen", 0.0)  # Unix time
    state: str = key("state")  # RUNNING, FINISHED, CRASHED (an uncaught exception) or KILLED
    steps: int = key("steps", 0)  # how many it has finished
    step: int | None = key("step", None)  # the job's own number for its last one
    region: str | None = key("region", None)  # where it was last seen
    step_seconds: float | None = key("step_seconds", None)  # the mean, without the first steps, eval and checkpoint
    goodput: dict[str, float] = key("goodput", factory=dict)


@dataclass(frozen=True, kw_only=True)
class Capture:
    id: str = key("id")  # the name of its folder, which is beside `records`
    ranks: str = key("ranks")
    outcome: str = key("outcome")
    first_step: int | None = key("first_step", None)
    time: float = key("time")  # Unix time at which it was saved


@dataclass(frozen=True, kw_only=True)
class NodeHeader:
    version: int = key("version", layout.VERSION)
    host: str = key("host", "")
    written: float = key("written")  # Unix time
    job: str = key("job", "")  # `Identity.job`, which changes when a restart changes the job's nodes
    world_size: int = key("world_size", 1)
    restart: int = key("restart", 0)
    processes: list[Process] = key("processes", factory=list)  # those from before a restart too
    episodes: list[Episode] = key("episodes", factory=list)
    captures: list[Capture] = key("captures", factory=list)
    gpu_throttling: dict[str, str] = key("gpu_throttling", factory=dict)
    judges: list[str] = key("judges", factory=list)  # the other nodes whose findings this one logs
    # These let a command on the same machine see at once that the ranks have died.
    boot_id: str = key("boot_id", "")
    live_segments: list[str] = key("live_segments", factory=list)

    @property
    def current(self) -> list[Process]:
        return [process for process in self.processes if process.restart == self.restart]

    @property
    def is_running(self) -> bool:
        return any(process.state == RUNNING for process in self.current)


@dataclass(frozen=True, kw_only=True)
class StoredRank:
    """A `RankView`, and what the daemon has measured of the rank from outside."""

    snapshot: Snapshot = key("snapshot")
    ring: Ring = key("ring")
    has_process: bool = key("has_process")
    open_step: int | None = key("open_step", None)
    region: str | None = key("region", None)
    idle_seconds: float = key("idle_seconds", 0.0)
    modified: float = key("modified", 0.0)
    now: float = key("now")
    paused: bool = key("paused", False)
    waiting: bool = key("waiting", False)
    out_of_data: bool = key("out_of_data", False)
    memory: PackedMemory = key("memory_table", factory=PackedMemory)
    readings: dict[str, float] = key("readings", factory=dict)  # memory and GPU state; see docs/records.md

    @classmethod
    def of(
        cls, view: RankView, memory: Sequence[MemorySample] = (), readings: dict[str, float] | None = None
    ) -> "StoredRank":
        copied = {name: getattr(view, name) for name in _COPIED}
        kept = RING_STEPS if view.identity.world_size <= _LARGE_JOB else _LARGE_JOB_STEPS
        ring, has_process = Ring.of(view.ring).newest(kept), view.holder is not None
        return cls(
            **copied, ring=ring, has_process=has_process, memory=PackedMemory.of(memory), readings=readings or {}
        )

    def view(self, path: Path, is_gone: bool = False) -> RankView:
        """Return the rank as its daemon last saw it. Its monotonic times are those of its own node."""
        holder = 0 if self.has_process and not is_gone else None
        copied = {name: getattr(self, name) for name in _COPIED}
        return RankView(**copied, path=path, ring=self.ring, holder=holder)


_COPIED = [name for name in RankView.__dataclass_fields__ if name not in ("path", "ring", "holder")]


@dataclass(frozen=True, kw_only=True)
class NodeFile:
    name: str
    header: NodeHeader
    ranks: list[StoredRank]  # empty if only the header was read
    modified: float  # Unix time, by the file system's clock
    size: int

    @property
    def age(self) -> float:
        """The seconds since it was written. Either the node's clock or the file system's may differ from ours."""
        return min(abs(time.time() - at) for at in (self.modified, self.header.written))


def write_state(folder: Path, node: str, header: NodeHeader, ranks: Sequence[StoredRank]) -> None:
    """Raises OSError."""
    binary = bytearray()
    text = f"{wire.dumps(header)}\n{wire.dumps(ranks, binary)}\n"
    with replacing(layout.state_path(folder, node)) as temporary, temporary.open("wb") as file:
        file.writelines([text.encode(), binary])


def read_state(folder: Path, node: str, with_ranks: bool = True) -> NodeFile:
    """Raises RecordError."""
    try:
        with layout.open_bounded(layout.state_path(folder, node)) as file:
            found = os.fstat(file.fileno())
            header = wire.decode(NodeHeader, layout.parse_versioned(file.readline()))
            ranks = wire.decode(list[StoredRank], json.loads(file.readline()), file.read()) if with_ranks else []
    except OSError as error:
        raise RecordError(describe(error)) from None
    except (ValueError, RecursionError) as error:
        raise RecordError(f"its file is damaged: {error}") from None
    return NodeFile(name=node, header=header, ranks=ranks, modified=found.st_mtime, size=found.st_size)
