"""The thread that does all of one job's I/O in the output folder, which may be slow, full or gone."""

import dataclasses
import errno
import math
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from stepwatch import procfs
from stepwatch.daemon import job_facts
from stepwatch.daemon.job_verdict import JobJudge, JobVerdict
from stepwatch.diagnose.episode import Episode
from stepwatch.files import fingerprint
from stepwatch.formatting import describe
from stepwatch.log import ErrorGuard, suppress
from stepwatch.record import claims, layout
from stepwatch.record.description import JobDescription, read_description, write_description
from stepwatch.record.handover import RecordRequest
from stepwatch.record.layout import RecordError
from stepwatch.record.state import Capture, StoredRank
from stepwatch.record.writer import NodeWriter
from stepwatch.segment.reader import RankView
from stepwatch.tracing import folders, quota
from stepwatch.tracing.manifest import read_manifest
from stepwatch.tracing.ownership import run_folder

SLOW_S = 10.0  # a write that takes longer is a failure
_VERDICT_LASTS_S = 15.0
_MAY_MOVE_S = 180.0  # for this long, a node checks that it has joined the right record
_PRUNE_S = 3600.0


@dataclass(frozen=True, kw_only=True)
class Batch:
    """One reading of a job's ranks on this node, lowest first."""

    restart: int
    views: list[RankView]
    ranks: list[StoredRank]
    episodes: list[Episode]
    gpu_throttling: dict[str, str]


class RecordThread:
    """`submit` and the properties never block. `on_progress` is called from the thread after each attempt to write."""

    def __init__(self, request: RecordRequest, node: str, folder: Path | None, on_progress: Callable[[], None]) -> None:
        self.node = node
        self.folder = folder
        self.complete: frozenset[Path] = frozenset()  # the segments of the ranks whose end is recorded
        self.judge = JobJudge()
        self.ranks_see_problem = False  # the output folder itself is unusable, so the ranks already warn
        self._request = request
        self._sees_ranks_folders = request.mount_namespace == procfs.mount_namespace()
        self._on_progress = on_progress
        self._pending: dict[int, Batch] = {}  # the newest of each restart
        self._changed = threading.Condition()
        self._closed = False
        self._error: str | None = None
        self._busy_since = math.inf
        self._verdict: tuple[JobVerdict | None, float] = (None, 0.0)
        self._writer: NodeWriter | None = None
        self._claimed: claims.Claimant | None = None
        self._description: JobDescription | None = None
        self._capture_counts: dict[Path, int] = {}
        self._began, self._pruned_at = time.monotonic(), -math.inf
        self._write_errors = ErrorGuard(on_error=self._failed)
        self._other_errors = ErrorGuard("cannot judge a job across its nodes, or prune old records ({error})")
        self._thread = threading.Thread(target=self._run, name="record", daemon=True)
        self._thread.start()

    @property
    def problem(self) -> str | None:
        """Why the record is not up to date."""
        if time.monotonic() - self._busy_since > SLOW_S:
            return f"the file system has not answered for {SLOW_S:.0f} s"
        return self._error

    @property
    def verdict(self) -> JobVerdict | None:
        verdict, at = self._verdict
        return verdict if time.monotonic() - at < _VERDICT_LASTS_S else None

    def submit(self, batch: Batch) -> None:
        with self._changed:
            self._pending[batch.restart] = batch
            self._changed.notify()

    def close(self, wait_s: float = 0.0) -> None:
        """End the thread after one more attempt to write what is pending."""
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join(wait_s)

    def _run(self) -> None:
        is_last = False
        while not is_last:
            with self._changed:
                if not self._closed and (self._error or not self._pending):
                    self._changed.wait(layout.WRITE_S if self._pending else None)
                is_last, batches = self._closed, list(self._pending.values())
            for batch in batches:
                if not self._process(batch):
                    break

    def _process(self, batch: Batch) -> bool:
        is_written, self._busy_since = False, time.monotonic()
        with self._write_errors:
            self._write(batch)
            is_written, self._error = True, None
            self.complete |= {view.path for view in batch.views if not view.alive}
            with self._changed:
                if self._pending[batch.restart] is batch:
                    del self._pending[batch.restart]
        self._busy_since = math.inf
        self._on_progress()
        if self.folder:
            with self._other_errors:
                if is_written:
                    verdict = self.judge.judge(self.folder, self.node, batch.ranks, batch.views, batch.gpu_throttling)
                    self._verdict = (verdict, time.monotonic())
                    if verdict:
                        self._on_progress()
                self._prune(self.folder, batch.views[0])
        return is_written

    def _failed(self, error: Exception) -> None:
        self.ranks_see_problem = self._sees_ranks_folders and not os.access(self._request.output_dir.path, os.W_OK)
        self._error = describe(error)

    def _write(self, batch: Batch) -> None:
        folder = self.folder = self._locate(batch)
        if self._writer is None or self._writer.folder != folder:
            self._writer = NodeWriter(folder, self.node)
        self._describe(folder, batch)
        verdict, counts = self.verdict, {view.path: sum(view.snapshot.captures.values()) for view in batch.views}
        capturing = [view for view in batch.views if counts[view.path] > self._capture_counts.get(view.path, 0)]
        self._writer.write(
            batch.ranks,
            restart=batch.restart,
            episodes=batch.episodes,
            captures=_captures(folder, capturing) if capturing else [],
            gpu_throttling=batch.gpu_throttling,
            judges=verdict.judges if verdict else [],
            live_segments=[view.path for view in batch.views if view.alive],
        )
        self._capture_counts = counts

    def _locate(self, batch: Batch) -> Path:
        """Return the record's folder, with this node's claim in it."""
        lowest, output = batch.views[0].identity, self._request.output_dir.path
        if not self._sees_ranks_folders and not output.is_dir():  # a folder made here would be invisible to the job
            raise OSError(errno.ENOENT, "the daemon's container does not have that folder")
        folder, claimant = self.folder, self._claimed
        if claimant is None or claimant.attempt != lowest.job:
            key = fingerprint(lowest.run, self._request.lineage or lowest.job)
            claimant = claims.Claimant(key=key, attempt=lowest.job, rank=lowest.rank, node=self.node)
        if folder is None:
            folder = claims.join(_below(output, run_folder(output, lowest.run) / folders.RECORDS), claimant)
        elif claimant is not self._claimed or not claimant.path(folder).exists():
            claims.claim(_below(output, folder), claimant)
        elif (
            not batch.restart and len(batch.views) < lowest.world_size and time.monotonic() - self._began < _MAY_MOVE_S
        ):
            folder = claims.better_record(folder, claimant) or folder
        self._claimed = claimant
        return folder

    def _describe(self, folder: Path, batch: Batch) -> None:
        """Write `job.json`. Any node may create it, but only rank 0's node updates it, and only before a restart."""
        lowest, stored = batch.views[0], None
        with suppress(RecordError):
            stored = read_description(folder)
        if stored and (lowest.identity.rank or batch.restart):
            return
        if self._description is None:
            # After a restart of the daemon, the repository may have moved on.
            is_own = stored and stored.started == lowest.identity.started
            code_dirs = [each.path for each in self._request.code_dirs]
            commit = stored.commit if stored and is_own else job_facts.find_commit(code_dirs)
            hardware = job_facts.host_hardware()
            self._description = dataclasses.replace(self._request.description, commit=commit, hardware=hardware)
        if (description := job_facts.with_rank(self._description, lowest)) != stored:
            write_description(folder, description)

    def _prune(self, folder: Path, lowest: RankView) -> None:
        if lowest.identity.rank == 0 and time.monotonic() - self._pruned_at > _PRUNE_S:
            self._pruned_at = time.monotonic()
            quota.prune(self._request.output_dir.path, self._request.quota_bytes, keep=folder)


def _below(output: Path, folder: Path) -> Path:
    if output.resolve() not in folder.resolve().parents:
        raise OSError(errno.ELOOP, f"{folder} leads out of the output folder")
    return folder


def _captures(record: Path, views: list[RankView]) -> list[Capture]:
    """Return the captures that these ranks have saved."""
    found = {}
    for capture in sorted(record.parents[1].iterdir()):
        for view in views:
            rank_folder = folders.rank_folder(capture, view.identity.rank)
            with suppress(OSError):
                saved = (rank_folder / folders.MANIFEST).stat().st_mtime
                if saved >= view.identity.started and (manifest := read_manifest(rank_folder)):
                    first_step = next(iter(manifest.steps), None)
                    found[capture] = Capture(
                        id=capture.name,
                        ranks=manifest.ranks,
                        outcome=manifest.outcome,
                        first_step=first_step,
                        time=saved,
                    )
    return list(found.values())
