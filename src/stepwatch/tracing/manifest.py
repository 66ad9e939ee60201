"""The files that describe one rank's part of a capture: the manifest, the pending marker and the finisher's job."""

import os
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stepwatch import wire
from stepwatch.files import read_stored, write_json
from stepwatch.log import suppress
from stepwatch.tracing import folders
from stepwatch.wire import key


@dataclass(frozen=True, kw_only=True)
class StepSeconds:
    """The median step time around a capture. None where no such step was seen."""

    before: float | None = key("before", None)
    during: float | None = key("during", None)
    after: float | None = key("after", None)


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """What one rank was asked to capture, and how that ended. docs/capture-limits.md explains each key."""

    version: int = key("version", folders.MANIFEST_VERSION)
    stepwatch_version: str = key("stepwatch")
    torch_version: str = key("torch")
    id: str = key("id")
    run: str = key("run")
    rank: int = key("rank")
    world_size: int = key("world_size")
    mesh: dict[str, int] | None = key("mesh", None)
    source: str = key("source")
    finding: str | None = key("finding", None)
    # Not a `Request`, which would reject the keys that a later version adds.
    request: dict[str, Any] = key("request")
    ranks: str = key("ranks")
    cycle: int = key("cycle", 1)
    start_step: int | None = key("start_step", None)
    steps: list[int] = key("steps", factory=list)
    files: list[str] = key("files", factory=list)  # relative to the capture's folder
    outcome: str = key("outcome", "pending")  # one of folders.OUTCOMES in a published manifest
    reason: str | None = key("reason", None)
    aligned: bool | None = key("aligned", None)
    device: str | None = key("device", None)
    warnings: list[str] = key("warnings", factory=list)
    blocked_seconds: float = key("stall_seconds", 0.0)  # how long the capture blocked the training thread
    step_seconds: StepSeconds = key("step_seconds", StepSeconds())

    @property
    def has_trace(self) -> bool:
        return self.outcome in folders.TRACED


@dataclass(frozen=True, kw_only=True)
class PendingManifest(Manifest):
    """The manifest so far, with the scratch folder of the raw trace once there is one."""

    raw_trace: str | None = key("raw_trace", None)


@dataclass(frozen=True, kw_only=True)
class PendingMarker:
    """Takes the manifest's place until there is an outcome. It is rewritten regularly, as a heartbeat."""

    version: int = key("version", folders.MANIFEST_VERSION)
    state: str = key("state")  # "waiting", "recording" or "finishing"
    step: int | None = key("step", None)  # the rank's last finished step
    pid: int = key("pid")
    pid_namespace: str = key("where")
    nonce: str = key("beat")  # new at each write, because clocks on other nodes cannot be compared with ours
    manifest: PendingManifest = key("capture")


@dataclass(frozen=True)
class StoredPath:
    """A path that is stored exactly. `wire` escapes the bytes of a plain string that are not valid UTF-8."""

    path: Path

    def to_wire(self, binary: bytearray) -> object:
        return str(self.path)

    @classmethod
    def from_wire(cls, value: Any, binary: bytes) -> "StoredPath":
        return cls(Path(value))


@dataclass(frozen=True, kw_only=True)
class FinisherJob:
    """All that the finisher needs besides the raw trace. It lies next to that trace, in the scratch folder."""

    version: int = key("version", folders.MANIFEST_VERSION)
    rank_folder: StoredPath = key("folder")
    manifest: Manifest = key("manifest")
    # Step spans that were opened for a fetch which found the data loader empty.
    not_steps: list[int] = key("not_steps")
    regions: dict[str, str] = key("regions")  # each region's name in the trace, and its name as the user typed it
    quota_bytes: int = key("quota")
    import_path: list[str] = key("import_path", factory=list)  # the rank's `sys.path`; the finisher's may differ


def read_manifest(rank_folder: Path) -> Manifest | None:
    """Return a rank folder's manifest, or None if it is missing, damaged or not stepwatch's."""
    manifest = read_stored(Manifest, rank_folder / folders.MANIFEST)
    return manifest if manifest and manifest.outcome in folders.OUTCOMES else None


def publish_manifest(rank_folder: Path, manifest: Manifest) -> None:
    """Write the manifest and remove the pending marker. Raises OSError."""
    write_json(rank_folder / folders.MANIFEST, wire.encode(manifest))
    (rank_folder / folders.PENDING).unlink(missing_ok=True)


def read_pending(rank_folder: Path) -> PendingMarker | None:
    return read_stored(PendingMarker, rank_folder / folders.PENDING)


def write_pending(
    rank_folder: Path, manifest: Manifest, state: str, *, step: int | None = None, raw_trace: Path | None = None
) -> None:
    """Show that this process is working on the capture. A failure to write is ignored."""
    marker = PendingMarker(
        state=state,
        step=step,
        pid=os.getpid(),
        pid_namespace=pid_namespace(),
        nonce=os.urandom(4).hex(),
        manifest=PendingManifest(**vars(manifest), raw_trace=str(raw_trace) if raw_trace else None),
    )
    with suppress(OSError):
        write_json(rank_folder / folders.PENDING, wire.encode(marker))


def read_job(scratch: Path) -> FinisherJob | None:
    return read_stored(FinisherJob, scratch / folders.JOB)


def write_job(scratch: Path, job: FinisherJob) -> None:
    write_json(scratch / folders.JOB, wire.encode(job))


def pid_namespace() -> str:
    """Return a name that is the same in two processes if they can look each other up by pid."""
    with suppress(OSError):
        return f"{socket.gethostname()} {os.readlink('/proc/self/ns/pid')}"
    return socket.gethostname()
