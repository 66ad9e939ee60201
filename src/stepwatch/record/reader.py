"""Reads a record as one job. Its ranks come back as `RankView`s, so the rules and views of a node apply to them."""

import dataclasses
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from stepwatch import locks, procfs
from stepwatch.diagnose.episode import Episode
from stepwatch.diagnose.finding import unix_time
from stepwatch.formatting import describe, printable, time_span
from stepwatch.ranks import format_spans, name_ranks
from stepwatch.record import layout, state
from stepwatch.record.description import JobDescription, read_description
from stepwatch.record.history import ProcessHistory, Rows, read_rows, rounded
from stepwatch.record.layout import RecordError
from stepwatch.record.memory import MemoryByRank
from stepwatch.record.state import Capture, NodeFile, Process, StoredRank
from stepwatch.segment.reader import RankView


@dataclass(frozen=True, kw_only=True)
class JobSummary:
    """What a record says without its ranks' snapshots."""

    folder: Path
    description: JobDescription
    state: str  # "running", "finished" or "dead"
    world_size: int  # since the last restart
    updated: float  # the Unix time at which a rank was last seen
    current: list[Process]  # each rank's process since the last restart, by rank
    earlier: list[Process]  # those that restarts have ended, oldest first
    hosts: dict[int, str]  # by rank
    episodes: list[Episode]  # oldest first
    captures: list[Capture]  # oldest first
    notes: list[str]  # whole sentences on what is missing

    @property
    def id(self) -> str:
        return self.folder.name

    @property
    def run(self) -> str:
        return self.description.run

    @property
    def steps(self) -> int:
        """How many steps the job has finished, also before restarts."""
        processes = [*self.earlier, *self.current]
        ranks = {each.rank: 0 for each in processes}
        for each in processes:
            ranks[each.rank] += each.steps
        return max(ranks.values(), default=0)

    @property
    def step_seconds(self) -> float | None:
        for processes in (self.current, self.earlier):
            if seconds := [each.step_seconds for each in processes if each.step_seconds]:
                return median(seconds)
        return None


@dataclass(frozen=True, kw_only=True)
class JobRecord(JobSummary):
    """`views`, `gpu_throttling` and `memory` are the arguments of `findings` and `overviews`."""

    views: list[RankView]  # one for each process in `current`
    gpu_throttling: dict[str, str]
    memory: MemoryByRank
    nodes: list[NodeFile]

    def histories(self) -> Iterator[ProcessHistory]:
        """Yield the whole history of each process, node by node. This reads the history files.

        The points are evenly spaced, and denser toward the end. If a file cannot be read, a note is added.
        """
        size = 0
        for node in self.nodes:
            path, found = layout.history_path(self.folder, node.name), {}
            try:
                size = _within_limit(size + os.stat(path).st_size)
                found = read_rows(path)
            except (OSError, RecordError) as error:
                reason = describe(error) if isinstance(error, OSError) else error
                self.notes.append(printable(f"The older history of node {node.name} is missing: {reason}."))
            for rank in node.ranks:
                _add_newest(found.setdefault((rank.snapshot.identity.rank, node.header.restart), Rows()), rank)
            for (number, restart), rows in sorted(found.items()):
                yield ProcessHistory(number, restart, rows.history(), rows.time_offset)


def _add_newest(rows: Rows, rank: StoredRank) -> None:
    history = rank.snapshot.breakdown.history
    for point in history.points():
        # Rounded like the rows, or a total that has not changed would seem to.
        rows.add(rounded(point[:-1]), dict(zip(history.regions, rounded(point.regions), strict=True)))
    history.forget_points()
    if rank.ring:
        rows.time_offset = unix_time(rank.view(Path()), rank.now) - rank.now


def read_summary(folder: Path) -> JobSummary:
    """Raises RecordError."""
    description = read_description(folder)
    return _summary(folder, description, *read_nodes(folder, with_ranks=False))[0]


def read_job(folder: Path) -> JobRecord:
    """Read the latest state of all of a job's ranks, but not its history files. Raises RecordError."""
    description = read_description(folder)
    nodes, notes = read_nodes(folder)
    summary, gone = _summary(folder, description, nodes, notes)
    stored = {
        rank.snapshot.identity.rank: (rank, node_view(folder, node, rank, node.name in gone))
        for node in _current_nodes(nodes, gone)
        for rank in node.ranks
    }
    if not stored:
        raise RecordError("it has no rank yet")
    ranks = [stored[number] for number in sorted(stored)]
    return JobRecord(
        **vars(summary),
        views=[view for _, view in ranks],
        gpu_throttling={uuid: why for node in nodes for uuid, why in node.header.gpu_throttling.items()},
        memory=MemoryByRank({view.path: rank.memory for rank, view in ranks}),
        nodes=nodes,
    )


def node_view(folder: Path, node: NodeFile, rank: StoredRank, is_gone: bool = False) -> RankView:
    """Return the view of a stored rank. Its path is only a unique key, and no file is there."""
    return rank.view(
        layout.state_path(folder, node.name) / f"{node.header.restart}-{rank.snapshot.identity.rank}", is_gone
    )


def read_nodes(folder: Path, with_ranks: bool = True) -> tuple[list[NodeFile], list[str]]:
    """Return the nodes that can be read, and a note on each of the others. Raises RecordError if none can."""
    try:
        names = layout.node_names(folder)
    except OSError as error:
        raise RecordError(f"cannot list its nodes ({describe(error)})") from None
    nodes, notes, size = [], [], 0
    for name in names:
        try:
            nodes.append(state.read_state(folder, name, with_ranks))
        except RecordError as error:
            notes.append(printable(f"Node {name} is left out: {error}."))
        else:
            size = _within_limit(size + nodes[-1].size)
    if not nodes:
        raise RecordError(notes[0].removesuffix(".") if notes else "no node has written to it yet")
    return nodes, notes


def _within_limit(size: int) -> int:
    if size > layout.MAX_RECORD_BYTES:
        raise RecordError(f"the record is larger than the limit of {layout.MAX_RECORD_BYTES >> 20:,} MiB")
    return size


def _has_died(node: NodeFile) -> bool:
    """Return whether the node is this machine, and shows that its ranks' processes are gone."""
    segments = list(map(Path, node.header.live_segments))
    if not segments or node.header.boot_id != procfs.boot_id():
        return False
    return all(os.access(path, os.R_OK) and locks.holder_of(path) is None for path in segments)


def _current_nodes(nodes: Sequence[NodeFile], gone: Collection[str]) -> list[NodeFile]:
    """Leave out the nodes that an elastic restart has dropped. The one that wrote last comes last."""
    ordered = sorted(nodes, key=lambda node: (node.header.is_running and node.name not in gone, node.modified))
    return [node for node in ordered if node.header.job == ordered[-1].header.job]


def _summary(
    folder: Path, description: JobDescription, nodes: list[NodeFile], notes: list[str]
) -> tuple[JobSummary, set[str]]:
    """Return the summary, and the nodes that last wrote of running ranks but are gone."""
    running = [node for node in nodes if node.header.is_running]
    silent = {node.name for node in running if node.age > layout.SILENT_S}
    gone = silent | {node.name for node in running if _has_died(node)}
    processes = {
        node.name: [_killed(each) if node.name in gone else each for each in node.header.processes] for node in nodes
    }
    current: dict[int, Process] = {}
    hosts: dict[int, str] = {}
    for node in _current_nodes(nodes, gone):
        own = {each.rank: each for each in processes[node.name] if each.restart == node.header.restart}
        current |= own
        hosts |= dict.fromkeys(own, node.header.host)
        world_size = node.header.world_size
        if node.name in silent:
            notes.append(
                f"Node {printable(node.header.host)} has written nothing for {time_span(node.age)}, so "
                f"{name_ranks(own, 'counts', 'count')} as dead."
            )
    if missing := _missing_ranks(sorted(current), world_size):
        notes.append(f"The record has nothing from these of the job's {world_size:,} ranks: {missing}.")
    states, everyone = {each.state for each in current.values()}, [p for each in processes.values() for p in each]
    captures = {each.id: each for node in nodes for each in node.header.captures}
    summary = JobSummary(
        folder=folder,
        description=description,
        state="running" if state.RUNNING in states else "finished" if states == {state.FINISHED} else "dead",
        world_size=world_size,
        updated=max((each.last_seen for each in everyone), default=description.started),
        current=[current[rank] for rank in sorted(current)],
        earlier=sorted((each for each in everyone if current.get(each.rank) is not each), key=lambda p: p.started),
        hosts=hosts,
        episodes=sorted((each for node in nodes for each in node.header.episodes), key=lambda each: each.began),
        captures=sorted(captures.values(), key=lambda each: each.time),
        notes=notes,
    )
    return summary, gone


def _killed(process: Process) -> Process:
    return dataclasses.replace(process, state=state.KILLED) if process.state == state.RUNNING else process


def _missing_ranks(present: list[int], world_size: int) -> str:
    gaps = zip([-1, *present], [*present, world_size], strict=True)
    return format_spans((low + 1, high - 1) for low, high in gaps if high - low > 1)
