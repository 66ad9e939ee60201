"""How a job's nodes agree on its id, through the output folder alone.

An id is `<key>-<number>`. All of a job's nodes have the same key, but so may an earlier job that was launched the same
way. So each node claims its lowest rank with a file that only one node can create. If another has that claim, the
record is another job's, and the node starts the next number.

A node can choose wrongly, such as the record of a launch that has just failed before this node took part. So it asks
`better_record` for a while, and moves its files if there is one.
"""

import contextlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

from stepwatch.files import file_name, read_text
from stepwatch.record import layout
from stepwatch.tracing.folders import RECORD_JOB, RECORD_NODES, RECORD_RUNNING

_SUFFIX = ".claim"
_CANDIDATES = 4  # how many of the newest records a node may join
_OPEN_S = 120.0  # a record that no node has written to for this long is another job's


@dataclass(frozen=True, kw_only=True)
class Claimant:
    key: str  # the same on all of the job's nodes, also after an elastic restart
    attempt: str  # the same on all nodes until the next restart
    rank: int
    node: str

    def path(self, folder: Path) -> Path:
        return folder / RECORD_NODES / f"{file_name(self.attempt)}-{self.rank}{_SUFFIX}"


def join(records: Path, claimant: Claimant) -> Path:
    """Return the job's record in the folder `records`, and create it on the first node to ask. Raises OSError."""
    records.mkdir(parents=True, exist_ok=True)
    while True:
        numbered = _numbered(records, claimant.key)
        folder = _best(numbered, claimant) or records / f"{claimant.key}-{max(numbered, default=0) + 1}"
        if claim(folder, claimant):
            return folder


def claim(folder: Path, claimant: Claimant) -> bool:
    """Return whether the claim is this node's. Raises OSError."""
    path = claimant.path(folder)
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError), path.open("x") as file:
        file.write(claimant.node)
    return read_text(path) == claimant.node


def better_record(folder: Path, claimant: Claimant) -> Path | None:
    """If the job's other nodes are in another record, move this node's files there and return it. Raises OSError."""
    best = _best(_numbered(folder.parent, claimant.key), claimant)
    if best is None or best == folder or not claim(best, claimant):
        return None
    claimant.path(folder).unlink(missing_ok=True)
    running = folder / RECORD_NODES / f"{claimant.node}{RECORD_RUNNING}"
    for path in (layout.history_path(folder, claimant.node), layout.state_path(folder, claimant.node), running):
        with contextlib.suppress(FileNotFoundError):
            path.rename(best / path.relative_to(folder))
    with contextlib.suppress(OSError):  # it stays if another node has files in it
        (folder / RECORD_NODES).rmdir()
        (folder / RECORD_JOB).unlink(missing_ok=True)
        folder.rmdir()
    return best


def _numbered(records: Path, key: str) -> dict[int, Path]:
    matches = (re.fullmatch(rf"{key}-(\d+)", name, re.ASCII) for name in os.listdir(records))
    return {int(match[1]): records / match[0] for match in matches if match}


def _best(numbered: dict[int, Path], claimant: Claimant) -> Path | None:
    """Prefer a record that goes on after a restart, and otherwise the newest."""
    joinable = []
    for number in sorted(numbered)[-_CANDIDATES:]:
        folder, path = numbered[number], claimant.path(numbered[number])
        with contextlib.suppress(OSError):
            if folder.is_symlink():
                continue
            path.parent.mkdir(exist_ok=True)  # the node that created the record may not have made it yet
            attempts = {name.rpartition("-")[0] for name in os.listdir(path.parent) if name.endswith(_SUFFIX)}
            is_vacant = not os.path.lexists(path) and (not attempts or file_name(claimant.attempt) in attempts)
            if read_text(path) == claimant.node or (is_vacant and _is_open(folder)):
                joinable.append((len(attempts) > 1, number))
    return numbered[max(joinable)[1]] if joinable else None


def _is_open(folder: Path) -> bool:
    os.utime(folder)  # so that both times are by the file system's clock
    return folder.stat().st_mtime - (folder / RECORD_NODES).stat().st_mtime < _OPEN_S
