"""Judges a job of several nodes as one, from the states that its nodes write to the record."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from stepwatch.diagnose.episode import Episode
from stepwatch.diagnose.finding import Finding
from stepwatch.diagnose.findings import findings
from stepwatch.formatting import printable
from stepwatch.ranks import name_ranks
from stepwatch.record import layout, state
from stepwatch.record.layout import RecordError
from stepwatch.record.memory import MemoryByRank
from stepwatch.record.reader import node_view, read_nodes
from stepwatch.record.state import NodeFile, StoredRank
from stepwatch.segment.reader import RankView
from stepwatch.segment.snapshot import Snapshot

MAX_NODES = 8
_CPU_SHARE = 0.0015  # of a core, for judging ranks that make progress
_MAX_INTERVAL_S = 60.0


@dataclass(frozen=True, kw_only=True)
class JobVerdict:
    """Takes the place of a node's own findings about a job, in the job's log."""

    findings: list[Finding] = field(default_factory=list)  # none on a node that leaves the log to another
    remote: list[RankView] = field(default_factory=list)  # the other nodes' ranks, without their metrics
    judges: list[str] = field(default_factory=list)  # the names of the other nodes that this verdict covers
    stall: str = ""  # the topic of a stall that another node has logged, if it blames ranks of this node
    is_stalled: bool = False  # the job is stalled, whichever node is to blame


class JobJudge:
    """Of the nodes that are running, the one with the lowest rank judges the job and logs the findings for all."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.notes: dict[str, str] = {}  # for the job's log, each once, by topic
        self._clock = clock
        self._written: dict[str, tuple[float, float]] = {}  # each node's last `written`, and when that was first seen
        self._verdict: JobVerdict | None = None
        self._judged_segments: list[Path] = []  # of this node's ranks at that verdict; a restart changes them
        self._due_at = -math.inf  # until then the verdict is reused, to stay within _CPU_SHARE

    def judge(
        self,
        folder: Path,
        node: str,
        ranks: Sequence[StoredRank],
        views: Sequence[RankView],
        throttling: dict[str, str],
    ) -> JobVerdict | None:
        """Return None if the node is on its own. `views` are its ranks, lowest first, and `ranks` their stored form."""
        own = views[0].identity
        if len(views) >= own.world_size or not any(view.alive for view in views):
            return None
        if own.world_size > MAX_NODES * len(views):
            if own.rank == 0 and views[0].ring:  # by then, all of the node's ranks are there
                self.notes["size"] = (
                    f"this job has more than {MAX_NODES} nodes, so each node logs only the findings among its own "
                    f"ranks. For all ranks, use Prometheus or `stepwatch status --job {folder}`"
                )
            return None
        is_steady = all(view.alive and not view.snapshot.stall_info for view in views)
        segments = [view.path for view in views]
        if self._verdict and is_steady and segments == self._judged_segments and self._clock() < self._due_at:
            return self._verdict
        self._verdict, self._judged_segments = None, segments
        began = time.thread_time()
        others, silent = self._other_nodes(folder, node, own.job)
        if lower := [each for each in others if each.header.is_running and _lowest_rank(each) < own.rank]:
            leader = min(lower, key=_lowest_rank)
            verdict = JobVerdict(stall=_stall_among(leader, views), is_stalled=bool(_stalls(leader)))
            return verdict if node in leader.header.judges else None
        self._note_silent(silent)
        if not others:
            return None
        self._verdict = _verdict(folder, [each.name for each in others], ranks, views, throttling)
        # A node that joins and the end of a stall must be noticed at once.
        has_all_ranks = len(views) + len(self._verdict.remote) >= own.world_size
        may_reuse = is_steady and has_all_ranks and not self._verdict.is_stalled
        reuse_s = min((time.thread_time() - began) / _CPU_SHARE, _MAX_INTERVAL_S) - layout.WRITE_S
        self._due_at = self._clock() + reuse_s if may_reuse else -math.inf
        return self._verdict

    def _other_nodes(self, folder: Path, node: str, job: str) -> tuple[list[NodeFile], list[NodeFile]]:
        """Return the job's other nodes that report, and those that are silent. This compares no clocks."""
        try:
            nodes = [each for each in read_nodes(folder, with_ranks=False)[0] if each.name != node]
        except RecordError:
            nodes = []
        now, others, silent = self._clock(), list[NodeFile](), list[NodeFile]()
        for each in (each for each in nodes if each.header.job == job and each.header.current):
            if self._written.get(each.name, (None, 0))[0] != each.header.written:
                self._written[each.name] = (each.header.written, now)
            is_silent = each.header.is_running and now - self._written[each.name][1] > layout.SILENT_S
            (silent if is_silent else others).append(each)
        return others, silent

    def _note_silent(self, silent: list[NodeFile]) -> None:
        for each in silent:
            ranks = name_ranks(process.rank for process in each.header.current)
            self.notes[each.name] = (
                f"node {printable(each.header.host)} has written nothing to the job's record for {layout.SILENT_S:.0f} "
                f"s, so findings leave out {ranks}. Check that the node is up and can reach the output folder"
            )


def _lowest_rank(node: NodeFile) -> int:
    return min(process.rank for process in node.header.current)


def _stalls(leader: NodeFile) -> list[Episode]:
    return [each for each in leader.header.episodes if (each.kind, each.state) == ("stall", "holds")]


def _stall_among(leader: NodeFile, views: Sequence[RankView]) -> str:
    own = {view.identity.rank for view in views if view.alive and view.snapshot.stall_info}
    return next((each.topic for each in _stalls(leader) if own & set(each.ranks)), "")


def _verdict(
    folder: Path, nodes: list[str], ranks: Sequence[StoredRank], views: Sequence[RankView], throttling: dict[str, str]
) -> JobVerdict:
    stored = {view.identity.rank: (rank, view) for rank, view in zip(ranks, views, strict=True)}
    judges, remote = [], []
    for name in nodes:
        with contextlib.suppress(RecordError):
            node = state.read_state(folder, name)
            throttling = throttling | node.header.gpu_throttling
            judges.append(name)
            for rank in node.ranks:
                if (number := rank.snapshot.identity.rank) not in stored:
                    stored[number] = rank, node_view(folder, node, rank)
                    remote.append(_without_metrics(stored[number][1]))
    memory = MemoryByRank({view.path: rank.memory for rank, view in stored.values()})
    found = findings([stored[number][1] for number in sorted(stored)], throttling, memory)
    return JobVerdict(
        findings=found, remote=remote, judges=judges, is_stalled=any(each.kind == "stall" for each in found)
    )


def _without_metrics(view: RankView) -> RankView:
    """Keep only what tells whether a finding has cleared, to save memory."""
    snapshot = Snapshot(identity=view.identity, ended=view.snapshot.ended, stall_info=view.snapshot.stall_info)
    return dataclasses.replace(view, snapshot=snapshot, ring=[])
