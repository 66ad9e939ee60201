"""Keeps an output folder's captures and records under their quota, by removing only files that stepwatch wrote."""

import contextlib
import os
import shutil
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from stepwatch.tracing import folders, ownership
from stepwatch.tracing.manifest import read_manifest
from stepwatch.tracing.plans import PLAN

# A capture or record in progress that has not changed for this long belongs to a dead job.
# It is far more than any two nodes' clocks differ.
_ABANDONED_S = 86400


@dataclass(frozen=True, kw_only=True)
class _Stored:
    folder: Path
    paths: list[Path]  # what stepwatch wrote
    size: int
    finished_at: float
    in_progress: bool


def prune(output_dir: Path, quota: int, keep: Path, still_to_come: int = 0) -> list[str]:
    """Remove the oldest finished captures, and then records, until the rest fit. Return a warning if they cannot.

    The capture or record in `keep` is never removed, nor is the newest capture. Room is also made for
    `still_to_come` more bytes of `keep`.
    """
    in_runs = [each for run in _subfolders(output_dir) for each in _subfolders(run) if each != keep]
    records = [each for folder in in_runs if folder.name == folders.RECORDS for each in _subfolders(folder)]
    captures = _oldest_first(map(_survey_capture, in_runs))
    others = captures + _oldest_first(_survey_record(each) for each in records if each != keep)
    # If `keep` is a capture, it is the newest one itself.
    newest_capture = captures[-1] if captures and folders.is_record_folder(output_dir, keep) else None
    total = size_of(keep) + still_to_come + sum(stored.size for stored in others)
    for stored in others:
        if total > quota and not stored.in_progress and stored is not newest_capture:
            _remove(stored)
            total -= stored.size
    return [f"disk_quota_bytes={quota} is exceeded even without older captures"] if total > quota else []


def _oldest_first(found: Iterable[_Stored]) -> list[_Stored]:
    return sorted((stored for stored in found if stored.paths), key=lambda stored: stored.finished_at)


def size_of(path: Path) -> int:
    """Return the size of a file, or of all that a folder holds, without following links."""
    try:
        if path.is_dir() and not path.is_symlink():
            return sum(size_of(inner) for inner in path.iterdir())
        return path.lstat().st_size
    except OSError:
        return 0


def _modified_at(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except OSError:
        return 0.0


def _subfolders(folder: Path) -> list[Path]:
    """List a folder's subfolders, leaving out links and those that an untrusted user made."""
    try:
        with os.scandir(folder) as entries:
            return [Path(entry) for entry in entries if entry.is_dir(follow_symlinks=False) and _trusted(Path(entry))]
    except OSError:
        return []


def _trusted(path: Path) -> bool:
    try:
        return ownership.is_trusted(path.lstat(), path.parent)
    except OSError:
        return False


def _survey_capture(folder: Path) -> _Stored:
    """Find a capture's own files: those that its manifests list and that lie inside its folder."""
    paths: list[Path] = []
    finished_at, in_progress, resolved = 0.0, False, folder.resolve()
    for rank_folder in filter(_trusted, folders.rank_folders(folder).values()):
        in_progress |= time.time() - _modified_at(rank_folder / folders.PENDING) < _ABANDONED_S
        if rank_folder.is_symlink() or not _trusted(rank_folder / folders.MANIFEST):
            continue
        if manifest := read_manifest(rank_folder):
            listed = [folder / name for name in manifest.files if "\0" not in name]
            paths += [path for path in listed if resolved in path.resolve().parents]
            paths.append(rank_folder / folders.MANIFEST)
            finished_at = max(finished_at, _modified_at(rank_folder / folders.MANIFEST))
    if paths:
        paths += [folder / PLAN, folder / folders.SUMMARY]
    size = sum(map(size_of, paths))
    return _Stored(folder=folder, paths=paths, size=size, finished_at=finished_at, in_progress=in_progress)


def _survey_record(folder: Path) -> _Stored:
    """Find a record's own files. Each node has a state file, and a history file of the same name."""
    paths = [path for each in _subfolders(folder) if each.name == folders.RECORD_NODES for path in each.glob("*")]
    paths += [folder / f"{path.stem}{folders.RECORD_HISTORY}" for path in paths]
    paths = [*dict.fromkeys(paths), folder / folders.RECORD_JOB] if paths else []
    finished_at = max(map(_modified_at, paths), default=0.0)
    is_running = any(path.suffix == folders.RECORD_RUNNING for path in paths)
    has_state = any(path.suffix == folders.RECORD_STATE for path in paths)
    in_progress = (is_running or not has_state) and time.time() - finished_at < _ABANDONED_S
    size = sum(map(size_of, paths))
    return _Stored(folder=folder, paths=paths, size=size, finished_at=finished_at, in_progress=in_progress)


def _remove(stored: _Stored) -> None:
    for path in stored.paths:
        with contextlib.suppress(OSError):
            if path.name == folders.NPU and path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
    inner = {stored.folder / folders.TRACES, *(path.parent for path in stored.paths)} - {stored.folder}
    for folder in (*inner, stored.folder):
        with contextlib.suppress(OSError):  # A folder stays if the user has put something in it.
            folder.rmdir()
