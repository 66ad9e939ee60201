"""Writes one node's part of a record. It is given what to write, and so runs without a daemon too."""

import contextlib
import dataclasses
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from stepwatch import procfs
from stepwatch.diagnose.episode import Episode
from stepwatch.diagnose.finding import unix_time
from stepwatch.diagnose.stretches import steady_points
from stepwatch.record import history, layout, state
from stepwatch.record.layout import RecordError
from stepwatch.record.state import Capture, NodeHeader, Process, StoredRank
from stepwatch.segment.history import HistoryPoint
from stepwatch.segment.reader import RankView
from stepwatch.tracing.folders import RECORD_NODES, RECORD_RUNNING

_EVERY_POINT_S = 60.0  # a rank's first points all become rows, so that a short job has enough of them
_MAX_PROCESSES = 2000
_MAX_EPISODES = 400
_MAX_CAPTURES = 200


class NodeWriter:
    """Continues the node's files if they exist. Methods raise OSError, and a later call makes up for a failed one."""

    def __init__(self, folder: Path, node: str, host: str = "") -> None:
        self.folder = folder
        self.node = node
        self.header = NodeHeader(host=host or socket.gethostname(), written=0.0)  # as last written
        with contextlib.suppress(RecordError):
            self.header = state.read_state(folder, node, with_ranks=False).header
        # How many steps of each process the history file covers, by rank and restart.
        self._covered = {(each.rank, each.restart): float(each.steps) for each in self.header.processes}

    def write(
        self,
        ranks: Sequence[StoredRank],
        *,
        restart: int = 0,
        episodes: Sequence[Episode] = (),
        captures: Sequence[Capture] = (),
        gpu_throttling: Mapping[str, str] | None = None,
        judges: Sequence[str] = (),
        live_segments: Sequence[Path] = (),
        now: float | None = None,
    ) -> None:
        """Record the node's ranks as they are at the Unix time `now`.

        `episodes` replace the stored ones that have these ranks' `Identity.job`. `captures` add to the stored ones.
        """
        views, before = [rank.view(Path()) for rank in ranks], self.header
        job, known = views[0].identity.job, {each.id for each in before.captures}
        processes = {(each.rank, each.restart): _ended_by(each, restart) for each in before.processes}
        processes |= {(view.identity.rank, restart): _process(view, restart) for view in views}
        header = dataclasses.replace(
            before,
            written=time.time() if now is None else now,
            job=job,
            world_size=views[0].identity.world_size,
            restart=restart,
            processes=list(processes.values())[-_MAX_PROCESSES:],
            episodes=[*(each for each in before.episodes if each.job != job), *episodes][-_MAX_EPISODES:],
            captures=[*before.captures, *(each for each in captures if each.id not in known)][-_MAX_CAPTURES:],
            gpu_throttling=dict(gpu_throttling or {}),
            judges=list(judges),
            boot_id=procfs.boot_id() if live_segments else "",
            live_segments=list(map(str, live_segments)),
        )
        marker = self.folder / RECORD_NODES / f"{self.node}{RECORD_RUNNING}"
        if not marker.exists():
            marker.parent.mkdir(exist_ok=True)
            marker.touch()
        size = self._append(ranks, views, header)
        state.write_state(self.folder, self.node, header, ranks)
        if not header.is_running:
            marker.unlink(missing_ok=True)
        if size > (limit := history.size_limit(len(ranks), header.world_size)):
            history.thin(layout.history_path(self.folder, self.node), limit)

    def _append(self, ranks: Sequence[StoredRank], views: Sequence[RankView], header: NodeHeader) -> int:
        lines: list[bytes] = []
        covered = {}
        for rank, view in zip(ranks, views, strict=True):
            process = (view.identity.rank, header.restart)
            done = self._covered.get(process, 0.0)
            if points := [point for point in view.snapshot.breakdown.history.points() if point.steps > done]:
                lines += _row_lines(rank, view, header.restart, points)
                covered[process] = points[-1].steps
        size = history.append(layout.history_path(self.folder, self.node), [*lines, *_events(self.header, header)])
        self._covered |= covered
        self.header = header
        return size


def _row_lines(rank: StoredRank, view: RankView, restart: int, points: list[HistoryPoint]) -> Iterator[bytes]:
    """Yield rows for some of a rank's new points. The readings go with the point that thinning keeps longest."""
    roundest = max(reversed(points), key=lambda point: history.roundness(point.steps))
    # After a gap in writing, the points are sparse already.
    is_dense = points[0].elapsed < _EVERY_POINT_S or points[-1].at - points[0].at > layout.SILENT_S
    with_readings = [roundest] if view.alive else [roundest, points[-1]]
    for point in points:
        row = (view.identity.rank, restart, unix_time(view, point.at), point, view.snapshot.breakdown.history.regions)
        if point in with_readings:
            yield history.row_line(*row, readings=rank.readings, gauges=view.snapshot.gauges.to_wire(bytearray()))
        elif is_dense:
            yield history.row_line(*row)


def _events(before: NodeHeader, after: NodeHeader) -> Iterator[bytes]:
    """Yield a line for each process that has started or ended, each finding that has, and each new capture."""
    states = {(each.rank, each.restart): each.state for each in before.processes}
    for process in after.processes:
        if states.get((process.rank, process.restart)) != process.state:
            yield history.event_line("process", process)
    known = {(each.kind, each.topic, each.state) for each in before.episodes if each.state == "holds"}
    for episode in after.episodes:
        is_new = (episode.kind, episode.topic, episode.state) not in known and episode not in before.episodes
        if is_new or (episode.state == "holds" and before.is_running and not after.is_running):
            yield history.event_line("finding", episode)
    yield from (history.event_line("capture", each) for each in after.captures if each not in before.captures)


def _ended_by(process: Process, restart: int) -> Process:
    is_replaced = process.restart < restart and process.state == state.RUNNING
    return dataclasses.replace(process, state=state.KILLED) if is_replaced else process


def _process(view: RankView, restart: int) -> Process:
    identity, snapshot = view.identity, view.snapshot
    return Process(
        rank=identity.rank,
        restart=restart,
        pid=identity.pid,
        started=identity.started,
        last_seen=view.modified,
        state=state.RUNNING if view.alive else snapshot.ended or state.KILLED,
        steps=snapshot.steps.calls,
        step=view.step,
        region=view.region,
        step_seconds=_step_seconds(view),
        goodput=snapshot.breakdown.goodput,
    )


def _step_seconds(view: RankView) -> float | None:
    for points in (steady_points(view), view.snapshot.breakdown.history.points()):
        if len(points) > 1:
            whole = points[-1].since(points[0])
            return whole.elapsed / whole.steps
    return view.ring[-1].seconds if view.ring else None
