"""Decides when to read the node between scrapes, and passes the results on to the ranks and the records."""

import math
import time
from collections.abc import Callable
from pathlib import Path

from stepwatch import locks
from stepwatch.daemon.job_verdict import JobVerdict
from stepwatch.daemon.node import NodeState, NodeView
from stepwatch.daemon.notifier import FindingNotifier
from stepwatch.daemon.recordings import GpuOf, Recordings
from stepwatch.daemon.verdicts import IdlenessCheck, VerdictPoster
from stepwatch.log import ErrorGuard
from stepwatch.segment.reader import segment_paths

# The node is read again once the latest reading is this old. A scrape counts as a reading.
REFRESH_WHILE_IDLE_S = 1.0
REFRESH_S = 5.0
REFRESH_WITHOUT_RANKS_S = 20.0  # ended ranks must be retired even if nobody scrapes
_RECORD_CHECK_S = 1.4  # how often to check whether a record is due, while nothing else happens
_LIST_RANKS_S = 1.4  # how often to look for ranks that have started or ended without waking the daemon


class NodeMonitor:
    """Call `poll` from the daemon's main thread, about once per second. Scrapes read through `node`."""

    def __init__(
        self,
        folder: Path,
        linger_s: float,
        clock: Callable[[], float] = time.monotonic,
        gpu_of: GpuOf = lambda view: None,
        wake: Callable[[], None] = lambda: None,
    ) -> None:
        """Other threads call `wake` when `poll` has something to do."""
        self._folder = folder
        self._clock = clock
        self._listed: set[Path] = set()
        self._listed_at = -math.inf
        self._recordings = Recordings(gpu_of, wake)
        self._job_verdicts: dict[str, JobVerdict] = {}
        self._notifier = FindingNotifier(folder, self._recordings.verdicts)
        self._verdicts = VerdictPoster()
        self.node = NodeState(folder, linger_s, clock, on_refresh=self._notifier.observe)
        self._idleness = IdlenessCheck([])
        self._idleness_checked_at = -math.inf
        self._recorded_view: NodeView | None = None
        self._record_checked_at = -math.inf
        self._verdict_errors = ErrorGuard("cannot tell idle ranks whether they are stalled ({error})")
        self._notifier_errors = ErrorGuard("cannot log the job's findings ({error})")
        self._memory_errors = ErrorGuard("cannot measure the ranks' memory ({error})")
        self._record_errors = ErrorGuard("cannot keep the jobs' records ({error})")

    def poll(self, has_live_rank: bool, may_post: bool = True, was_woken: bool = False) -> None:
        """`may_post` is False while another daemon owns the runtime folder, and so speaks to the ranks."""
        view = self.node.latest
        if view is None or self._ranks_have_changed(view, was_woken) or self._is_stale(view, has_live_rank):
            view = self.node.refresh()
        if may_post:
            # Verdicts go first, because the notifier may wait for stacks.
            with self._verdict_errors:
                self._verdicts.post(view.ranks)
            with self._notifier_errors:
                self._notify(view)
            with self._memory_errors:
                self.node.memory.sample(view.ranks)
            now = self._clock()
            if was_woken or view is not self._recorded_view or now - self._record_checked_at >= _RECORD_CHECK_S:
                self._recorded_view, self._record_checked_at = view, now
                self._record(view)

    def close(self, may_post: bool) -> None:
        """Remove the expired segments, and bring the records up to date."""
        if may_post:
            self._record(self.node.refresh(), is_last=True)
        self._recordings.close()

    def _notify(self, view: NodeView) -> None:
        if (verdicts := self._recordings.verdicts()) != self._job_verdicts:
            self._job_verdicts = verdicts
            self._notifier.observe(view)
        self._notifier.deliver(view.ranks)
        for run, text in self._recordings.take_notes():
            self._notifier.post_note(view.ranks, run, text)

    def _record(self, view: NodeView, is_last: bool = False) -> None:
        with self._record_errors:
            now = math.inf if is_last else self._clock()
            self._recordings.update(view, self.node.memory.samples, self._notifier.episodes(), now)

    def _ranks_have_changed(self, view: NodeView, was_woken: bool) -> bool:
        """Return whether a rank has started or ended since the reading. An ending rank waits for its record."""
        if not was_woken and self._clock() - self._listed_at < _LIST_RANKS_S:
            return False
        self._listed_at = self._clock()
        before, self._listed = self._listed, set(segment_paths(self._folder))
        has_started = bool(self._listed - before - {rank.path for rank in view.processes})
        return has_started or any(rank.alive and locks.holder_of(rank.path) is None for rank in view.ranks)

    def _is_stale(self, view: NodeView, has_live_rank: bool) -> bool:
        now = self._clock()
        if now - view.read_at >= (REFRESH_S if has_live_rank else REFRESH_WITHOUT_RANKS_S):
            return True
        if now - max(view.read_at, self._idleness_checked_at) < REFRESH_WHILE_IDLE_S:
            return False
        self._idleness_checked_at = now
        if self._idleness.ranks is not view.ranks:
            self._idleness = IdlenessCheck(view.ranks)
        return self._idleness.any_idle(now)
