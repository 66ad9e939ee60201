"""The one place where the daemon reads its node's segments and computes findings."""

import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

from stepwatch import locks
from stepwatch.daemon import totals
from stepwatch.daemon.cleanup import remove_segment
from stepwatch.daemon.memory_sampler import MemorySampler
from stepwatch.daemon.totals import Buckets, HistogramKey, RankKey, RestartOffsets, RetiredTotals, rank_key
from stepwatch.diagnose.finding import Finding, MemorySamples
from stepwatch.diagnose.findings import findings
from stepwatch.diagnose.state import rank_state
from stepwatch.log import ErrorGuard
from stepwatch.runtime.gpu_throttling import recent_throttling
from stepwatch.segment.reader import RankView, newest_of_each_rank, read_folder, segment_paths

# How long an ended rank is still served: past the next scrape, and for a dead rank past an alert's delay.
KEEP_S = {"finished": 60.0, "dead": 300.0}


@dataclass(frozen=True, kw_only=True)
class NodeView:
    """One reading of the node. The metrics, the job's log and the idle verdicts all come from these."""

    read_at: float  # on the daemon's clock
    ranks: list[RankView]  # the newest process of each rank
    apply_rules: Callable[[], list[Finding] | None]
    skipped: dict[Path, str]  # why each unreadable segment was skipped
    restart_offsets: dict[RankKey, RestartOffsets]  # of the ranks that were restarted
    processes: list[RankView]  # every process that is not retired, including those that a restart replaced
    retired_histograms: dict[HistogramKey, Buckets]

    @cached_property
    def findings(self) -> list[Finding] | None:
        """None if a rule failed. They are computed on first use, since a verdict across nodes may take their place."""
        return self.apply_rules()

    def histograms(self) -> dict[HistogramKey, Buckets]:
        """Return each run's histograms, summed over all the processes that it has had on this node."""
        return totals.sum_histograms(self.retired_histograms, self.processes)


@dataclass(frozen=True)
class _Process:
    view: RankView  # the last one that could be read
    ended_at: float | None  # on the daemon's clock


class NodeState:
    """Follows the segments in a runtime folder, and retires those of ended ranks: it removes them but keeps the totals.

    Any thread may call `refresh`. `on_refresh` gets every view, in order, and must not block.
    """

    def __init__(
        self,
        folder: Path,
        linger_s: float,
        clock: Callable[[], float] = time.monotonic,
        on_refresh: Callable[[NodeView], None] = lambda view: None,
    ) -> None:
        self.latest: NodeView | None = None
        self.memory = MemorySampler()  # the monitor drives it, so that no scrape waits for it
        self._folder = folder
        self._linger_s = linger_s
        self._clock = clock
        self._on_refresh = ErrorGuard("cannot log the job's findings ({error})").wrap(on_refresh)
        self._rule_errors = ErrorGuard("cannot compute findings ({error})")
        self._processes: dict[Path, _Process] = {}
        self._unreadable_since: dict[Path, float] = {}
        self._retired = RetiredTotals()
        self._retired_is_saved = True
        self._live_segment: Path | None = None
        self._lock = threading.Lock()

    def has_live_rank(self) -> bool:
        """Return whether any rank is alive. This runs at every tick, so it first tries the last live segment."""
        if self._live_segment is None or locks.holder_of(self._live_segment) is None:
            live = (path for path in segment_paths(self._folder) if locks.holder_of(path) is not None)
            self._live_segment = next(live, None)
        return self._live_segment is not None

    def refresh(self) -> NodeView:
        """Read every segment, retire those whose time is up, and compute the findings."""
        with self._lock:
            now = self._clock()
            views, skipped = read_folder(self._folder)
            views = [view for view in sorted(views, key=lambda view: view.identity.started) if self._track(view, now)]
            if self.latest is None:
                self._retired = totals.load(self._folder, {view.path.name for view in views})
            newest = {view.path for view in newest_of_each_rank(views)}
            expired = {view.path for view in views if self._retire_if_expired(view, view.path in newest, now)}
            ranks = newest_of_each_rank([view for view in views if view.path not in expired])
            self._retire_unreadable({view.path for view in views}, skipped, now)
            self._save_retired()
            self.latest = NodeView(
                read_at=now,
                ranks=ranks,
                apply_rules=partial(self._findings, ranks, self.memory.samples),
                skipped=skipped,
                restart_offsets=self._restart_offsets(ranks, live={view.path for view in views if view.alive}),
                processes=[process.view for process in self._processes.values()],
                retired_histograms=self._retired.histograms,
            )
            self._on_refresh(self.latest)
            return self.latest

    def _findings(self, ranks: list[RankView], memory: MemorySamples) -> list[Finding] | None:
        with self._rule_errors:
            return findings(ranks, recent_throttling(ranks), memory)
        return None

    def _track(self, view: RankView, now: float) -> bool:
        """Record a view. If an earlier job or container left its segment behind, remove that and return False."""
        known = self._processes.get(view.path)
        if view.alive:
            ended_at = None
        elif known:
            ended_at = now if known.ended_at is None else known.ended_at
        else:  # this daemon never saw it alive, so count from its last write
            ended_at = now - max(time.time() - view.modified, 0)
            if now - ended_at > self._keep_s(rank_state(view)):
                remove_segment(view.path)
                return False
        self._processes[view.path] = _Process(view, ended_at)
        return True

    def _keep_s(self, state: str) -> float:
        return max(KEEP_S[state], self._linger_s)

    def _retire_if_expired(self, view: RankView, is_newest: bool, now: float) -> bool:
        """Return whether an ended rank has been served for long enough."""
        ended_at = self._processes[view.path].ended_at
        # A replaced process must not outlast its successor, or a job that finished would then seem dead.
        if ended_at is None or now - ended_at <= self._keep_s(rank_state(view) if is_newest else "finished"):
            return False
        remove_segment(view.path)
        if not view.path.exists():  # otherwise it would be read again, and counted twice
            self._retire(view.path)
        return True

    def _retire_unreadable(self, readable: set[Path], skipped: dict[Path, str], now: float) -> None:
        """Retire segments that are gone or corrupt, but only after a while: a live rank may recreate its segment."""
        unreadable = (self._processes.keys() - readable) | skipped.keys()
        self._unreadable_since = {path: self._unreadable_since.get(path, now) for path in unreadable}
        for path, since in self._unreadable_since.items():
            lock_is_hidden = os.path.exists(path) and not os.access(path, os.R_OK)  # it is another user's
            if now - since > KEEP_S["dead"] and locks.holder_of(path) is None and not lock_is_hidden:
                remove_segment(path)
                self._retire(path)

    def _retire(self, path: Path) -> None:
        if process := self._processes.pop(path, None):
            self._retired = self._retired.plus(process.view)
            self._retired_is_saved = False

    def _save_retired(self) -> None:
        """Forget the runs that have no segment left, and save the rest if they have changed."""
        runs = {path.name: process.view.identity.run for path, process in self._processes.items()}
        self._retired = self._retired.of_runs(set(runs.values()))
        if not self._retired_is_saved:
            totals.save(self._folder, self._retired, runs)
        self._retired_is_saved = True

    def _restart_offsets(self, ranks: list[RankView], live: set[Path]) -> dict[RankKey, RestartOffsets]:
        """Sum the counters of each rank's earlier processes, retired or not."""
        current = {rank_key(view): view for view in ranks}
        offsets = dict(self._retired.offsets)
        for view in sorted((each.view for each in self._processes.values()), key=lambda view: view.identity.started):
            key = rank_key(view)
            if view.path not in live and view.identity.started < current.get(key, view).identity.started:
                offsets[key] = offsets.get(key, RestartOffsets()).plus(view)
        return {key: offsets[key].inherited_by(view.identity) for key, view in current.items() if key in offsets}
