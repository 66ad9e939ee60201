"""The names and places of a capture's files."""

import itertools
import os
import re
import shutil
import threading
import time
from collections.abc import Mapping
from pathlib import Path

from stepwatch.files import file_name, read_text
from stepwatch.log import suppress
from stepwatch.tracing import ownership

MANIFEST_VERSION = 1
TRACED = ("ok", "partial")  # the outcomes that come with a trace
OUTCOMES = (*TRACED, "refused", "failed")
HEARTBEAT_S = 2.0  # how often the pending marker is rewritten

# In a capture's folder, or in a rank's folder inside it.
MANIFEST = "manifest.json"
PENDING = "pending.json"
TRACES = "traces"
NPU = "npu"
SUMMARY = "summary.md"
DIGEST = "digest.json"

# A run's folder holds its jobs' records in RECORDS. `record/layout.py` describes their files.
RECORDS = "records"
RECORD_JOB = "job.json"
RECORD_NODES = "nodes"
RECORD_HISTORY = ".jsonl"
RECORD_STATE = ".state"
RECORD_RUNNING = ".running"

# In a capture's scratch folder.
RAW = "trace.json"
JOB = "job.json"

_MIN_FREE_BYTES = 16 * 2**20


def stamp(seconds: float | None = None) -> str:
    """Format a time, by default now, for use in a capture's id."""
    return time.strftime("%Y%m%d-%H%M%S", time.gmtime(seconds))


def traced(outcomes: Mapping[str, int]) -> int:
    """Given the number of captures with each outcome, return how many gave a trace."""
    return sum(outcomes.get(outcome, 0) for outcome in TRACED)


def capture_folder(output_dir: Path, run: str, capture_id: str) -> Path:
    """Return a capture's folder. This uses the file system, so do not call it on the training thread."""
    return ownership.run_folder(output_dir, run) / file_name(capture_id)


def is_record_folder(output_dir: Path, folder: Path) -> bool:
    """Return whether a folder is at `<output_dir>/<run>/records/<id>`. A capture's is one level higher."""
    return folder.parent.name == RECORDS and folder.parent.parent.parent == output_dir


def rank_folder(capture: Path, rank: int) -> Path:
    return capture / f"rank-{rank}"


def claim_rank_folder(output_dir: Path, run: str, capture_id: str, rank: int) -> tuple[str, Path]:
    """Create a new folder for one rank's part of a capture. Return the id that it got, and the folder.

    An earlier job with the same run name may have used the id. Its files stay, and the id gets a suffix.
    """
    attempts = itertools.count(1)
    while True:
        name = capture_id if (attempt := next(attempts)) == 1 else f"{capture_id}-{attempt}"
        folder = rank_folder(capture_folder(output_dir, run, name), rank)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            folder.mkdir()
            return name, folder


def rank_folders(capture: Path) -> dict[int, Path]:
    """Return the rank folders in a capture's folder, in order of rank."""
    names = []
    with suppress(OSError):
        names = os.listdir(capture)
    matches = (re.fullmatch(r"rank-(\d{1,9})", name) for name in names)
    return dict(sorted((int(match[1]), capture / match[0]) for match in matches if match))


def check_room(folder: Path) -> None:
    """Raise OSError if a folder cannot be written to, or its disk is almost full."""
    probe = folder / f".probe-{threading.get_native_id()}"
    try:
        probe.write_bytes(b"\0")
    finally:
        probe.unlink(missing_ok=True)
    usage = shutil.disk_usage(folder)
    if usage.total and usage.free < _MIN_FREE_BYTES:  # Some FUSE file systems report no size at all.
        raise OSError(0, f"only {usage.free >> 20} MiB is free")


def read_summary_headline(folder: Path) -> str:
    """Return the first paragraph of a folder's summary, with its Markdown escapes undone."""
    paragraphs = (read_text(folder / SUMMARY) or "").split("\n\n")
    return re.sub(r"\\(.)", r"\1", " ".join(paragraphs[1].split())) if len(paragraphs) > 1 else "there is no summary"
