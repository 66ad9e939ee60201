"""The HTML report on a whole job from its record, or on the runs of one node."""

import time
from collections.abc import Iterator, Sequence

from stepwatch.diagnose.outliers import describe_choice, first_of_each_kind, median_of, shown_ranks
from stepwatch.diagnose.overview import RankOverview, RunOverview
from stepwatch.diagnose.unmeasured import unmeasured_notes
from stepwatch.formatting import clock_time, duration, long_duration
from stepwatch.record.attempts import attempts, segment_history
from stepwatch.record.overview import describe_job, facts, restarts
from stepwatch.record.reader import JobRecord
from stepwatch.report import page, plot
from stepwatch.report.timeline import slimmed, timeline
from stepwatch.report.timeline_chart import timeline_section
from stepwatch.segment import recent
from stepwatch.tracing.folders import traced

_MIN_WALL_TIME_SHARE = 1e-4  # smaller parts get no bar
_MAX_ROWS = 20  # of captures, and of regions that have no share


def run_page(runs: Sequence[RunOverview], record: JobRecord | None = None) -> str:
    """Return one page for all the runs. If one of them was read from a record, pass that `record` too."""
    title = f"stepwatch: {', '.join(run.title for run in runs)}"
    sections = (_run(run, record if record and record.run == run.name else None) for run in runs)
    return page.document(title, (element for section in sections for element in section))


def _run(run: RunOverview, record: JobRecord | None) -> Iterator[str]:
    breakdown = list(_breakdown(run))  # first, because reading the whole history frees the recent points
    job_attempts = attempts(map(slimmed, record.histories() if record else map(segment_history, run.views)))
    as_of = f"as of {time.strftime('%Y-%m-%d %H:%M:%S %Z')}"
    if record:
        yield page.heading(1, f"Run {run.title}", f"{describe_job(record)} This page is {as_of}.")
        yield from map(page.note, record.notes)
    else:
        world_size = run.views[0].identity.world_size
        yield page.heading(1, f"Run {run.title}", f"{len(run.ranks)} of its {world_size} ranks, {as_of}")
    yield page.tiles({_tile_name(name): value for name, value in run.headline().items()})
    yield from _findings(run)
    with_own_time = {rank.rank for rank in run.ranks if rank.own is not None}
    yield from timeline_section(timeline(job_attempts, run.episodes, restarts(record) if record else (), with_own_time))
    yield from _wall_time(run)
    yield from breakdown
    if len(with_own_time) > 1:
        yield from _own_and_waiting(run)
    yield from _ranks(run, record)
    if record:
        yield from _captures(record)
        yield page.heading(2, "How it was run")
        yield page.table((), facts(record).items(), of_text=True)


def _tile_name(name: str) -> str:
    return name if name in ("step", "goodput") else f"recent {name}"


def _findings(run: RunOverview) -> Iterator[str]:
    shown, more = first_of_each_kind(run.findings)
    for finding in shown:
        since = f" (since {clock_time(finding.began)})" if finding.began else ""
        yield page.callout(finding.kind, f"{finding.message}{since}.", _advice(finding.advice))
    earlier, more_earlier = first_of_each_kind(run.earlier_episodes())
    for episode in sorted(earlier, key=lambda each: each.began):
        yield page.callout("Earlier", f"{episode.describe()}.", _advice(episode.advice), calm=True)
    yield from (page.note(f"{text[0].upper()}{text[1:]}.") for text in (*more, *more_earlier, *run.blind_spots))
    if not (shown or earlier or run.blind_spots):
        yield page.note("No findings.")


def _advice(advice: str) -> str:
    return f" Try: {advice}." if advice else ""


def _wall_time(run: RunOverview) -> Iterator[str]:
    parts = run.goodput()
    if total := sum(parts.values()):
        yield page.heading(2, "Where the wall time went", f"{long_duration(total)} since the job started.")
        bars = [
            plot.Bar(name, (seconds,), f"{long_duration(seconds)}, {seconds / total:.0%}")
            for name, seconds in sorted(parts.items(), key=lambda part: -part[1])
            if seconds > total * _MIN_WALL_TIME_SHARE
        ]
        yield plot.bar_chart(bars, whole=total)


def _breakdown(run: RunOverview) -> Iterator[str]:
    breakdown, view = run.breakdown(), run.views[0]
    if breakdown.parts:
        only_recent = " These are the recent steps only." if any(each.alive for each in run.views) else ""
        subtitle = f"{breakdown.caption()}.{only_recent} A region leaves out those nested in it."
        yield page.heading(2, "Time by region", subtitle)
        bars = [
            plot.Bar(part.name, (part.seconds,), f"{duration(part.seconds)}, {part.percent}%")
            for part in breakdown.parts
        ]
        yield plot.bar_chart(bars, whole=breakdown.step_seconds or 0.0)
    elif regions := [(name, timed) for name, timed in view.snapshot.regions.items() if "host" in timed.clocks]:
        yield page.heading(2, "Regions", f"All calls on rank {view.identity.rank}, with the regions nested in them.")
        rows = (
            (name, f"{timed.calls:,}", duration(timed.clocks["host"].histogram.quantile(0.5)))
            for name, timed in regions[:_MAX_ROWS]
        )
        yield page.table(("region", "calls", "host p50"), rows)
    yield from map(page.note, (*breakdown.notes, *unmeasured_notes(view.snapshot)))


def _own_and_waiting(run: RunOverview) -> Iterator[str]:
    subtitle = "Per step, over the last few seconds. The rank that waits least is the one that the others wait for."
    yield page.heading(2, "Own time and waiting", subtitle)
    rows = [(f"rank {rank.rank}", rank.own, rank.wait) for rank in shown_ranks(run)]
    if describe_choice(run):
        rows.insert(
            0, ("median", median_of(each.own for each in run.ranks), median_of(each.wait for each in run.ranks))
        )
    bars = [plot.Bar(name, (own or 0, wait or 0), f"{duration(own)} + {duration(wait)}") for name, own, wait in rows]
    yield plot.bar_chart(bars, ("own", "waiting"))


def _ranks(run: RunOverview, record: JobRecord | None) -> Iterator[str]:
    choice = describe_choice(run)
    recent_only = (
        f"Step times are of the recent steps only, at most the last {max(len(each.ring) for each in run.views)}."
    )
    yield page.heading(2, "Ranks", f"{choice} {recent_only}".strip())

    def row(label: object, ranks: Sequence[RankOverview], *, state: str = "", region: str = "") -> list[object]:
        stats = (duration(median_of(rank.step_stats.get(stat) for rank in ranks)) for stat in recent.STATS)
        step = median_of(rank.view.step or 0 for rank in ranks)
        return [label, state, f"{step:,}", region, *stats]

    rows = [row("median", run.ranks)] if choice else []
    for rank in shown_ranks(run):
        cells = row(rank.rank, [rank], state=rank.state, region=rank.view.region or "-")
        cells.append(traced(rank.view.snapshot.captures))
        rows.append([*cells, record.hosts.get(rank.rank, "-")] if record else cells)
    header = ("rank", "state", "step", "region", *recent.STATS, "captures")
    yield page.table((*header, "node") if record else header, rows)


def _captures(record: JobRecord) -> Iterator[str]:
    if record.captures:
        older = max(len(record.captures) - _MAX_ROWS, 0)
        subtitle = f"Their folders are in the run's folder.{f' {older:,} older ones are left out.' if older else ''}"
        yield page.heading(2, "Captures", subtitle)
        rows = (
            (each.id, clock_time(each.time), each.first_step or "-", each.ranks, each.outcome)
            for each in record.captures[older:]
        )
        yield page.table(("capture", "time", "first step", "ranks", "outcome"), rows)
