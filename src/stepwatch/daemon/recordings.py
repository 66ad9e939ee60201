"""Sorts a node's ranks into jobs, and hands each job's state to the thread that writes its record.

This runs on the daemon's main thread, and so never touches the output folder.
"""

import dataclasses
import math
import os
import socket
import time
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path

from stepwatch.daemon import job_facts
from stepwatch.daemon.gpu_backend import Gpu
from stepwatch.daemon.job_verdict import JobVerdict
from stepwatch.daemon.node import NodeView
from stepwatch.daemon.record_thread import Batch, RecordThread
from stepwatch.diagnose.episode import Episode
from stepwatch.diagnose.finding import MemorySamples
from stepwatch.files import file_name, fingerprint
from stepwatch.log import suppress
from stepwatch.record import handover, layout
from stepwatch.record.handover import RecordRequest, RecordStatus
from stepwatch.record.state import StoredRank
from stepwatch.runtime import memory_samples
from stepwatch.runtime.gpu_throttling import recent_throttling
from stepwatch.segment.reader import RankView
from stepwatch.tracing.manifest import StoredPath

_FIRST_RANK_WAIT_S = 4.0  # for the node's first rank, by which the node claims its place in the job
_UNREADABLE_S = 15.0  # a rank whose segment has been unreadable for this long counts as dead
_CLOSE_WAIT_S = 3.0

GpuOf = Callable[[RankView], Gpu | None]


class _Recording:
    """One job's ranks on this node, through its elastic restarts."""

    def __init__(self, first: RankView, request: RecordRequest, status: RecordStatus, wake: Callable[[], None]) -> None:
        node = status.node or f"{file_name(socket.gethostname())}-{fingerprint(first.path.name)}"
        self.thread = RecordThread(request, node, status.folder.path if status.folder else None, wake)
        self.output_dir = request.output_dir.path
        self.first = first.identity
        self.restart = status.restart
        self.views: dict[Path, RankView] = {}  # of the ranks since the last restart
        self._earlier_episodes: set[Hashable] | None = None
        self.submitted: tuple[float, set[tuple[Path, bool]]] = (-math.inf, set())  # when, and which ranks were alive
        self.notes_logged: set[str] = set()
        self.warning: tuple[Path, str] | None = None  # the segment of the rank that logs it, and its text

    @property
    def ranks(self) -> list[RankView]:
        return sorted(self.views.values(), key=lambda view: view.identity.rank)

    def own_episodes(self, episodes: Sequence[Episode]) -> list[Episode]:
        """Leave out the episodes of an earlier job, which has the same `Identity.job` if it was launched alike."""
        job = (self.first.run, self.ranks[0].identity.job)
        if self._earlier_episodes is None:
            over = (each for each in episodes if each.began + each.lasted_seconds < self.first.started)
            self._earlier_episodes = {(each.kind, each.began) for each in over}
        own = (each for each in episodes if (each.run, each.job) == job)
        return [each for each in own if (each.kind, each.began) not in self._earlier_episodes]

    def is_peer(self, view: RankView) -> bool:
        new, ranks = view.identity, self.views.values()
        overlaps = any(each.alive or new.started <= each.modified for each in ranks)
        return overlaps and all(each.identity.job == new.job and each.identity.rank != new.rank for each in ranks)

    def is_restart(self, view: RankView) -> bool:
        """Return whether the same torchrun has replaced the ranks. A second `start()` in one process is a new job."""
        new = view.identity
        replaces = not any(each.alive or each.identity.pid == new.pid for each in self.views.values())
        return replaces and bool(new.agent) and new.agent == self.first.agent


class Recordings:
    def __init__(self, gpu_of: GpuOf, wake: Callable[[], None]) -> None:
        """`wake` is called from other threads when `update` has something to pass on."""
        self._gpu_of = gpu_of
        self._wake = wake
        self._recordings: list[_Recording] = []
        self._assigned: dict[Path, tuple[_Recording, int]] = {}  # by segment, with the restart
        self._statuses: dict[Path, RecordStatus] = {}  # as last saved

    def verdicts(self) -> dict[str, JobVerdict]:
        """Return the verdicts across nodes, by run. Any thread may call this."""
        live = (each for each in self._recordings if any(view.alive for view in each.views.values()))
        return {each.first.run: verdict for each in live if (verdict := each.thread.verdict)}

    def take_notes(self) -> list[tuple[str, str]]:
        """Return the judges' notes that have not been logged yet, as (run, text)."""
        notes = []
        for each in self._recordings:
            current = each.thread.judge.notes.copy()
            notes += [(each.first.run, text) for topic, text in current.items() if topic not in each.notes_logged]
            each.notes_logged |= current.keys()
        return notes

    def update(self, node: NodeView, memory: MemorySamples, episodes: Sequence[Episode], now: float) -> None:
        """`now` is on the clock of `node.read_at`."""
        present = {view.path: _dead_if_unreadable(view, node.read_at) for view in node.processes}
        for recording in self._recordings:
            recording.views = {path: present.get(path, view) for path, view in recording.views.items()}
        for view in sorted(present.values(), key=lambda view: view.identity.started):
            if view.path not in self._assigned:
                self._assign(view, lambda ended: self._submit(ended, node, memory, episodes))
        for recording in self._recordings:
            at, alive = recording.submitted
            is_due = now - at >= layout.WRITE_S and node.read_at > at and any(is_alive for _, is_alive in alive)
            if (is_due or alive != _liveness(recording)) and _has_first_rank(recording):
                self._submit(recording, node, memory, episodes)
        self._assigned = {path: each for path, each in self._assigned.items() if path in present}
        self._statuses = {path: self._save_status(path, *each) for path, each in self._assigned.items()}
        in_use = {recording for recording, _ in self._assigned.values()}
        for recording in set(self._recordings) - in_use:
            recording.thread.close()
        self._recordings = [each for each in self._recordings if each in in_use]

    def close(self) -> None:
        """Give the threads a few seconds to write what they have."""
        deadline = time.monotonic() + _CLOSE_WAIT_S
        for recording in self._recordings:
            recording.thread.close(max(deadline - time.monotonic(), 0.0))

    def _assign(self, view: RankView, submit: Callable[[_Recording], None]) -> None:
        has_failed = not view.alive and view.snapshot.ended != "finished"
        if not handover.is_worth_recording(view.identity, view.step is not None, has_failed):
            return
        if (request := handover.load(RecordRequest, view.path)) is None:
            return
        if not _is_own(view.path):
            warning = "the job is not recorded, because the daemon runs as another user. Run it as the job's user."
            if handover.load(RecordStatus, view.path) is None:
                handover.save(
                    view.path, RecordStatus(failing=True, warning=None if view.identity.local_rank else warning)
                )
            return
        status = handover.load(RecordStatus, view.path) or RecordStatus()
        recording, restart = self._recording_of(view, request, status)
        if restart > recording.restart:
            submit(recording)  # how the earlier ranks ended
            recording.restart, recording.views = restart, {}
        if restart == recording.restart:
            recording.views = recording.views | {view.path: view}
            if status.complete:  # an earlier daemon has recorded it
                recording.submitted[1].add((view.path, False))
                recording.thread.complete |= {view.path}
        self._assigned[view.path] = recording, restart

    def _recording_of(self, view: RankView, request: RecordRequest, status: RecordStatus) -> tuple[_Recording, int]:
        for each in reversed(self._recordings):
            if status.node:
                if status.node == each.thread.node:
                    return each, status.restart
            elif (each.output_dir, each.first.run) == (request.output_dir.path, view.identity.run):
                if each.is_peer(view):
                    return each, each.restart
                if each.is_restart(view):
                    return each, each.restart + 1
        self._recordings = [*self._recordings, _Recording(view, request, status, self._wake)]
        return self._recordings[-1], status.restart

    def _submit(
        self, recording: _Recording, node: NodeView, memory: MemorySamples, episodes: Sequence[Episode]
    ) -> None:
        views, ranks = recording.ranks, []
        for view in views:
            samples = memory[view.path] if view.path in memory else memory_samples.load(view.path)
            ranks.append(StoredRank.of(view, samples, job_facts.readings(view, samples, self._gpu_of(view))))
        batch = Batch(
            restart=recording.restart,
            views=views,
            ranks=ranks,
            episodes=recording.own_episodes(episodes),
            gpu_throttling=recent_throttling(views),
        )
        recording.submitted = node.read_at, _liveness(recording)
        recording.thread.submit(batch)

    def _save_status(self, segment: Path, recording: _Recording, restart: int) -> RecordStatus:
        thread = recording.thread
        if (problem := thread.problem) and not recording.warning and not thread.ranks_see_problem:
            text = (
                f"cannot write the job's record in {recording.output_dir} ({problem}), so it is incomplete until that "
                "is fixed. Training and metrics go on. Check output_dir, or set record=False."
            )
            recording.warning = min(recording.ranks, key=lambda view: not view.alive).path, text
        status = RecordStatus(
            folder=StoredPath(thread.folder) if thread.folder else None,
            node=thread.node,
            restart=restart,
            complete=segment in thread.complete,
            failing=problem is not None,
            warning=recording.warning[1] if recording.warning and recording.warning[0] == segment else None,
        )
        is_saved = status == self._statuses.get(segment) or handover.save(segment, status)
        return status if is_saved else RecordStatus()


def _liveness(recording: _Recording) -> set[tuple[Path, bool]]:
    return {(path, view.alive) for path, view in recording.views.items()}


def _has_first_rank(recording: _Recording) -> bool:
    if any(view.identity.local_rank == 0 or not view.alive for view in recording.views.values()):
        return True
    return any(abs(time.time() - view.identity.started) > _FIRST_RANK_WAIT_S for view in recording.views.values())


def _dead_if_unreadable(view: RankView, read_at: float) -> RankView:
    is_stale = view.alive and read_at - view.now > _UNREADABLE_S
    return dataclasses.replace(view, holder=None) if is_stale else view


def _is_own(segment: Path) -> bool:
    with suppress(OSError):
        return segment.lstat().st_uid == os.geteuid()
    return False
