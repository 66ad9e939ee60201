"""The two files beside a segment through which a rank asks the daemon for a record, and learns how that went."""

from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from stepwatch import wire
from stepwatch.files import read_stored, write_text
from stepwatch.log import suppress
from stepwatch.record.description import JobDescription
from stepwatch.segment.snapshot import Identity
from stepwatch.tracing.manifest import StoredPath
from stepwatch.wire import key


@dataclass(frozen=True, kw_only=True)
class RecordRequest:
    """What only the rank knows. A rank with `record=False` writes none."""

    description: JobDescription = key("description")  # the daemon completes it
    output_dir: StoredPath = key("output_dir")
    mount_namespace: str = key("mounts", "")
    quota_bytes: int = key("quota")
    code_dirs: list[StoredPath] = key("code_dirs", factory=list)  # where to look for the job's git repository
    lineage: str = key("lineage", "")  # the same for all ranks across elastic restarts, if the launcher gives an id


@dataclass(frozen=True, kw_only=True)
class RecordStatus:
    """The daemon's answer. The next daemon continues the record from it."""

    folder: StoredPath | None = key("folder", None)  # None until it has been created
    node: str = key("node", "")
    restart: int = key("restart", 0)
    complete: bool = key("complete", False)  # the rank has ended, and that is recorded
    failing: bool = key("failing", False)
    warning: str | None = key("warning", None)  # for one rank of the node to log


T = TypeVar("T", RecordRequest, RecordStatus)
_SUFFIXES: dict[type, str] = {RecordRequest: ".job", RecordStatus: ".record"}


def is_worth_recording(identity: Identity, has_stepped: bool, has_failed: bool) -> bool:
    """A lone process that has not stepped may yet join a group, or may only launch the job."""
    return bool(identity.job) and (identity.world_size > 1 or has_stepped or has_failed)


def paths(segment: Path) -> list[Path]:
    return [segment.with_suffix(suffix) for suffix in _SUFFIXES.values()]


def save(segment: Path, value: RecordRequest | RecordStatus) -> bool:
    """Write the file, and return whether that worked. The runtime folder may be full or gone."""
    with suppress(OSError):
        write_text(segment.with_suffix(_SUFFIXES[type(value)]), wire.dumps(value))
        return True
    return False


def load(kind: type[T], segment: Path) -> T | None:
    return read_stored(kind, segment.with_suffix(_SUFFIXES[kind]))
