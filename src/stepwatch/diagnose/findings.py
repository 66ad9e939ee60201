"""Applies the rules in the table of kinds to the ranks of a node or of a record."""

import dataclasses
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from stepwatch.diagnose.finding import Finding, GpuThrottling, MemorySamples, unix_time
from stepwatch.diagnose.job import Job
from stepwatch.diagnose.kinds import KINDS, severity_order, supersedes
from stepwatch.formatting import printable
from stepwatch.ranks import name_ranks
from stepwatch.segment.layout import SUFFIX
from stepwatch.segment.reader import RankView


def findings(
    views: Iterable[RankView], gpu_throttling: GpuThrottling | None = None, memory: MemorySamples | None = None
) -> list[Finding]:
    """Return the findings that hold now, the most serious first. `views` must have one view per rank."""
    jobs = defaultdict(list)
    for view in views:
        jobs[view.identity.run, view.identity.job].append(view)
    judged = (Job(ranks, gpu_throttling or {}, memory or {}) for ranks in jobs.values())
    found = [_completed(finding, job) for job in judged for finding in _job_findings(job)]
    return sorted(found, key=lambda finding: (severity_order(finding), finding.run, finding.rank))


def _job_findings(job: Job) -> Iterator[Finding]:
    more_serious: list[Finding] = []  # superseded ones too, since they still hide the findings below them
    for kind in KINDS.values():
        found = list(kind.rule(job))
        shown = _not_superseded(found, by=more_serious)
        shown = _not_superseded(shown, by=shown)
        yield from _merge_ranks(shown, job) if kind.merges_ranks else shown
        if found and kind.supersedes_all_below:
            return
        more_serious += found


def _completed(finding: Finding, job: Job) -> Finding:
    """Fill in the advice and the times, where the rule has left them out."""
    advice = finding.advice or KINDS[finding.kind].advice
    if finding.began is not None:
        return dataclasses.replace(finding, advice=advice)
    view = next((view for view in job.ranks if view.identity.rank == finding.rank), job.ranks[0])
    began = unix_time(view, view.now - (finding.seconds or 0.0)) if finding.seconds else view.modified
    return dataclasses.replace(
        finding, advice=advice, began=began, lasted_seconds=finding.seconds, lost_seconds=finding.seconds
    )


def _not_superseded(found: Sequence[Finding], by: Sequence[Finding]) -> list[Finding]:
    return [finding for finding in found if not any(supersedes(other, finding) for other in by)]


def _merge_ranks(found: Iterable[Finding], job: Job) -> Iterator[Finding]:
    """Yield one finding per cause. It names all the ranks, and has the numbers of the worst one."""
    by_cause = defaultdict(list)
    for finding in found:
        by_cause[finding.cause].append(finding)
    for alike in by_cause.values():
        worst = max(alike, key=lambda finding: finding.seconds or finding.bytes_per_second or 0.0)
        ranks = tuple(sorted(finding.rank for finding in alike))
        others = [view.identity.rank for view in job.live_ranks if view.identity.rank != worst.rank]
        yield dataclasses.replace(
            worst,
            ranks=ranks,
            peer=min(others, key=lambda rank: rank in ranks, default=None),  # an unaffected one, if there is one
            message=name_ranks(ranks) + worst.message.removeprefix(name_ranks(worst.ranks)),
        )


def blind_spots(views: Sequence[RankView]) -> list[tuple[str, str]]:
    """Return each run in which findings may be missed, with a message that says why."""
    unmeasured = [
        (run, f"no straggler can be named among {name_ranks(ranks)}: waiting is not measured, because {reason}")
        for (run, reason), ranks in unmeasured_waits(views).items()
    ]
    return [*unmeasured, *_partly_on_this_node(views)]


def _partly_on_this_node(views: Sequence[RankView]) -> Iterator[tuple[str, str]]:
    runs = defaultdict(list)
    for view in views:
        if view.path.suffix == SUFFIX:  # a record says itself which ranks it lacks
            runs[view.identity.run].append(view)
    for run, ranks in runs.items():
        world_size = max(view.identity.world_size for view in ranks)
        if len(ranks) < world_size and any(view.alive and view.ring for view in ranks):
            seen, job = name_ranks(view.identity.rank for view in ranks), printable(shlex.quote(run))
            yield (
                run,
                f"this node has only {seen} of the job's {world_size:,} ranks, so it cannot tell whether one elsewhere "
                f"is slow or stuck; `stepwatch status --job {job}` judges them all",
            )


def unmeasured_waits(views: Iterable[RankView]) -> dict[tuple[str, str], list[int]]:
    """Return the live ranks whose waiting is not measured, by run and reason."""
    ranks = defaultdict(list)
    for view in views:
        if view.alive and (reason := view.snapshot.breakdown.unmeasured_reason):
            ranks[view.identity.run, printable(reason)].append(view.identity.rank)
    return ranks
