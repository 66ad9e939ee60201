"""Gets findings into the job's log, with stacks and automatic captures, by posting to a rank's mailbox."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from stepwatch.daemon import episode_file
from stepwatch.daemon.episodes import Change, EpisodeTracker, Event
from stepwatch.daemon.job_verdict import JobVerdict
from stepwatch.daemon.node import NodeView
from stepwatch.diagnose.episode import Episode
from stepwatch.diagnose.finding import Finding
from stepwatch.diagnose.findings import unmeasured_waits
from stepwatch.diagnose.kinds import KINDS
from stepwatch.log import log
from stepwatch.runtime import mailbox, stack_requests
from stepwatch.runtime.messages import AutoCapture, DumpFlightRecorder, LogFinding, LogNote
from stepwatch.segment.reader import RankView

_MAX_PENDING = 256  # nothing is delivered while another daemon owns the folder
_MAX_LINES_PER_HANG = 3


class FindingNotifier:
    """`observe` only decides, so a scrape can call it. `deliver` does the I/O, and can wait seconds for stacks."""

    def __init__(self, folder: Path, verdicts: Callable[[], Mapping[str, JobVerdict]] = dict) -> None:
        """`verdicts` returns the verdict on each multi-node job, by run. It replaces the node's own findings."""
        self._folder = folder
        self._verdicts = verdicts
        self._stalls_answered: set[tuple[str, str]] = set()
        self._episodes: EpisodeTracker | None = None
        self._ended: list[Episode] = []
        self._saved: list[Episode] = []
        self._lock = threading.Lock()  # for the episodes, which a scrape's thread updates
        self._pending: deque[tuple[Change, list[RankView]]] = deque(maxlen=_MAX_PENDING)
        self._runs_with_wait_note: set[str] = set()
        self._stalled_runs: set[str] = set()  # the multi-node runs that are stalled now
        self._hangs: dict[str, Finding] = {}  # each run's current stall
        self._logged_hangs: dict[str, list[str | None]] = {}  # by run, the collectives logged for that stall

    def observe(self, node: NodeView) -> None:
        verdicts = self._verdicts()
        own = node.findings if any(view.identity.run not in verdicts for view in node.ranks) else []
        if own is None:
            return
        with self._lock:
            if self._episodes is None:  # only now has an earlier daemon given up the folder
                self._episodes = EpisodeTracker(episode_file.load(self._folder))
            found = [each for each in own if each.run not in verdicts]
            found += [each for verdict in verdicts.values() for each in verdict.findings]
            self._hangs = {each.run: each for each in found if each.kind == "stall"}
            remote = [view for verdict in verdicts.values() for view in verdict.remote]
            for change in self._episodes.update(found, [*node.ranks, *remote], node.read_at):
                self._pending.append((change, _live_ranks(node.ranks, change.finding.run)))
            if ended := self._episodes.take_ended():
                self._ended = episode_file.bounded([*self._ended, *ended])

    def deliver(self, ranks: Sequence[RankView]) -> None:
        """Post what `observe` has decided on, and tell each run once if its waiting is not measured."""
        self._save_episodes()
        while self._pending:
            (event, finding, episode), live = self._pending.popleft()
            kind = KINDS[finding.kind]
            if event is Event.BEGAN and finding.kind == "stall":
                self._logged_hangs[finding.run] = [finding.collective]
            if event is Event.BEGAN:
                _post(live, _with_stacks(finding, live) if kind.logs_stacks else LogFinding(finding.text))
            elif event is Event.CONFIRMED and kind.captures:
                _request_capture(finding, live)
            elif event is Event.CLEARED and kind.describe_recovery:
                _post(live, LogNote(f"{kind.describe_recovery(finding)}; it {episode.describe_cost()}"))
        self._ask_for_flight_recorders(ranks)
        self._log_hung_collectives(ranks)
        self._post_stacks_for_other_node(ranks)
        self._runs_with_wait_note &= {view.identity.run for view in ranks if view.alive}
        for run, reason in unmeasured_waits(ranks):
            if run not in self._runs_with_wait_note:  # the note names no rank, as the others may not have reported yet
                self._runs_with_wait_note.add(run)
                self.post_note(ranks, run, f"a straggler may be missed: waiting is not measured, because {reason}")

    def post_note(self, ranks: Sequence[RankView], run: str, text: str) -> None:
        _post(_live_ranks(ranks, run), LogNote(text))

    def _post_stacks_for_other_node(self, ranks: Sequence[RankView]) -> None:
        """Log this node's stacks for a stall that another node has logged, since that node cannot collect them."""
        stalls = {(run, verdict.stall) for run, verdict in self._verdicts().items() if verdict.stall}
        for run, step in stalls - self._stalls_answered:
            if live := _live_ranks(ranks, run):
                stacks = stack_requests.render(stack_requests.collect(live))
                text = "the log of the job's lowest rank reports a stall that involves this node"
                _post(
                    live, LogFinding(text, stacks, file=f"stall-step-{step}-node-of-rank-{live[0].identity.rank}.txt")
                )
        self._stalls_answered = stalls

    def episodes(self) -> list[Episode]:
        """Return the episodes of all of the node's jobs, ended or not."""
        with self._lock:
            return [*self._ended, *self._episodes.open_episodes()] if self._episodes else []

    def _ask_for_flight_recorders(self, ranks: Sequence[RankView]) -> None:
        stalled = {run for run, verdict in self._verdicts().items() if verdict.is_stalled}
        for view in (view for run in stalled - self._stalled_runs for view in _live_ranks(ranks, run)):
            with contextlib.suppress(OSError):
                mailbox.post(view.path, DumpFlightRecorder())
        self._stalled_runs = stalled

    def _log_hung_collectives(self, ranks: Sequence[RankView]) -> None:
        """NCCL's flight recorder is read only once a stall has been found, so its results come later, node by node."""
        hangs = self._hangs
        self._logged_hangs = {run: logged for run, logged in self._logged_hangs.items() if run in hangs}
        for run, logged in self._logged_hangs.items():
            if hangs[run].collective not in (None, *logged) and len(logged) < _MAX_LINES_PER_HANG:
                logged.append(hangs[run].collective)
                _post(_live_ranks(ranks, run), LogFinding(hangs[run].text))

    def _save_episodes(self) -> None:
        episodes = self.episodes()
        if episodes != self._saved or (episodes and not (self._folder / episode_file.FILE).exists()):
            with contextlib.suppress(OSError):  # the folder is full or gone; the next call tries again
                episode_file.save(self._folder, episode_file.bounded(episodes))
                self._saved = episodes


def _live_ranks(ranks: Sequence[RankView], run: str) -> list[RankView]:
    return [view for view in ranks if view.alive and view.identity.run == run]


def _with_stacks(finding: Finding, live: list[RankView]) -> LogFinding:
    stacks = stack_requests.render(stack_requests.collect(live))
    if all(view.silent_seconds for view in live):
        log.warning("%s\n%s", finding.text, stacks)  # no rank can log it until one can run again
    return LogFinding(finding.text, stacks, file=f"{finding.kind}-step-{finding.step}-rank-{finding.rank}.txt")


def _request_capture(finding: Finding, live: list[RankView]) -> None:
    if any(view.identity.auto_captures_per_hour for view in live):
        ranks = ",".join(str(rank) for rank in (finding.rank, finding.peer) if rank is not None)
        _post(live, AutoCapture(ranks, finding.message), preferred_rank=finding.rank)


def _post(live: list[RankView], message: mailbox.Message, preferred_rank: int | None = None) -> None:
    """Post to one rank whose threads can run: the preferred one, or else the lowest, whose output launchers show."""
    if live:
        chosen = min(live, key=lambda view: (bool(view.silent_seconds), view.identity.rank != preferred_rank))
        with contextlib.suppress(OSError):
            mailbox.post(chosen.path, message)
