"""Reduces a record to the overview that `status`, `top` and `report` show of a run on one node."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

from stepwatch.diagnose.episode import Episode
from stepwatch.diagnose.finding import unix_time
from stepwatch.diagnose.outliers import Found
from stepwatch.diagnose.overview import RunOverview, overviews
from stepwatch.formatting import clock_time, time_span
from stepwatch.record.reader import JobRecord, JobSummary
from stepwatch.record.state import Process

RESTART = "restart"  # the part of goodput between one process's end and the next one's start
_SAME_TIME_S = 10.0  # times on two nodes that are this close count as the same


def job_overview(record: JobRecord) -> RunOverview:
    """Apply the rules to all of the job's ranks. One that has ended keeps the findings that it had at its end."""
    run = overviews(record.views, record.gpu_throttling, record.memory, in_retrospect=True)[0]
    ahead = _clocks_ahead(record)

    def on_first_clock(found: Found, rank: int) -> Found:
        seconds = ahead.get(record.hosts.get(rank, ""))
        return dataclasses.replace(found, began=max(found.began - seconds, 0.0)) if seconds and found.began else found

    return dataclasses.replace(
        run,
        findings=[on_first_clock(finding, finding.rank) for finding in run.findings],
        episodes=_joined(on_first_clock(each, each.ranks[0]) for each in record.episodes if each.ranks),
        earlier_goodput=earlier_goodput(record),
        scope="the recorded ranks",
    )


def _clocks_ahead(record: JobRecord) -> dict[str, float]:
    """Return how far each node's clock is ahead of the first node's, judging by when they ended the same step."""
    lowest = {record.hosts.get(view.identity.rank, ""): view for view in reversed(record.views) if view.ring}
    first, ahead = record.views[0], {}
    ended = {point.steps: point.at for point in first.snapshot.breakdown.history.points()}
    for host, view in lowest.items():
        common = [point for point in view.snapshot.breakdown.history.points() if point.steps in ended]
        if common and first.ring:
            seconds = unix_time(view, common[0].at) - unix_time(first, ended[common[0].steps])
            ahead[host] = seconds if abs(seconds) > _SAME_TIME_S else 0.0
    return ahead


def earlier_goodput(job: JobSummary) -> dict[str, float]:
    """Return the lowest rank's seconds in each part of goodput, up to the start of its latest process."""
    parts: defaultdict[str, float] = defaultdict(float)
    for before, after in restarts(job):
        for part, seconds in before.goodput.items():
            parts[part] += seconds
        parts[RESTART] += max(after.last_seen - sum(after.goodput.values()) - before.last_seen, 0.0)
    return parts


def restarts(job: JobSummary) -> list[tuple[Process, Process]]:
    """Return the lowest rank's processes before and after each restart."""
    lowest = job.current[:1]
    return list(pairwise([*(each for each in job.earlier if lowest and each.rank == lowest[0].rank), *lowest]))


def last_seen(job: JobSummary) -> float:
    """Return when the first node last saw a rank. That node's clock also gives the job's start."""
    first = job.hosts[job.current[0].rank] if job.current else None
    return max((each.last_seen for each in job.current if job.hosts[each.rank] == first), default=job.updated)


def describe_job(job: JobSummary) -> str:
    """Return a sentence on when the job ran, and how it has ended."""
    started, nodes, count = job.description.started, len(set(job.hosts.values())), len(restarts(job))
    size = f"{job.world_size:,} rank{'s' if job.world_size > 1 else ''}" + (f" on {nodes:,} nodes" if nodes > 1 else "")
    restarted = {0: "", 1: ", was restarted once"}.get(count, f", was restarted {count:,} times")
    span = time_span(last_seen(job) - started)
    ending = {"running": f"has been running for {span}", "finished": f"finished after {span}"}.get(
        job.state, f"died after {span}, at about {clock_time(last_seen(job))}"
    )
    return f"Job {job.id} started at {clock_time(started)} with {size}{restarted}, and {ending}."


def facts(job: JobSummary) -> dict[str, str]:
    """Return what is known of how the job was run, as text."""
    described, commit = job.description, job.description.commit
    known = {
        "commit": commit and commit.hash[:12] + (" with uncommitted changes" if commit.dirty else ""),
        "branch": commit and commit.branch,
        "command": described.command_line,
        **{f"label {name}": value for name, value in described.labels.items()},
        "ranks": f"{job.world_size:,}",
        "nodes": f"{len(set(job.hosts.values())):,}",
        "mesh": " ".join(f"{name}={size}" for name, size in described.mesh.items()),
    }
    return {name: text for name, text in (known | described.versions | described.hardware).items() if text}


def summary_as_dict(job: JobSummary) -> dict[str, Any]:
    """Return a job as `stepwatch runs --json` prints it."""
    described = job.description
    return {
        "run": job.run,
        "id": job.id,
        "path": str(job.folder.absolute()),
        "state": job.state,
        "steps": job.steps,
        "step_seconds": job.step_seconds,
        "script": described.script or None,
        "started": described.started,
        "last_seen": last_seen(job),
        "world_size": job.world_size,
        "restarts": len(restarts(job)),
        "commit": described.commit.hash if described.commit else None,
        "labels": described.labels,
        "findings": sorted({episode.kind for episode in job.episodes}),
        "notes": job.notes,
    }


def _joined(episodes: Iterable[Episode]) -> list[Episode]:
    """Each node records what its own ranks show. Join what several have seen at the same time or step."""
    joined: list[Episode] = []
    latest: dict[tuple[str, str], int] = {}
    for episode in sorted(episodes, key=lambda each: each.began):
        index = latest.get((episode.kind, episode.topic))
        if index is not None and _is_same(known := joined[index], episode):
            joined[index] = dataclasses.replace(known.extended(episode), ranks=sorted({*known.ranks, *episode.ranks}))
        else:
            latest[episode.kind, episode.topic] = len(joined)
            joined.append(episode)
    return joined


def _is_same(known: Episode, later: Episode) -> bool:
    if not set(known.ranks).isdisjoint(later.ranks):  # one node recorded both, so only an overlap joins them
        return later.began < known.began + known.lasted_seconds
    return later.step == known.step or later.began <= known.began + known.lasted_seconds + _SAME_TIME_S
