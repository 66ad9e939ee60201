"""`stepwatch status`: show the ranks and findings of this node, or of a whole job. It needs no daemon."""

import argparse
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rich.console import Console, RenderableType
from rich.text import Text

from stepwatch import wire
from stepwatch.cli import sources, tables
from stepwatch.cli.options import runtime_folders, settings_of
from stepwatch.cli.tables import MAX_REGIONS, plain
from stepwatch.diagnose.bottleneck import bound_by, lead_of
from stepwatch.diagnose.breakdown import step_breakdown
from stepwatch.diagnose.kinds import severity_order
from stepwatch.diagnose.mfu import mfu
from stepwatch.diagnose.outliers import describe_choice, first_of_each_kind, median_of
from stepwatch.diagnose.overview import RankOverview, RunOverview
from stepwatch.diagnose.unmeasured import unmeasured_notes
from stepwatch.formatting import duration
from stepwatch.record.overview import describe_job, summary_as_dict
from stepwatch.record.reader import JobRecord
from stepwatch.runtime.daemon_info import DaemonInfo
from stepwatch.segment import recent
from stepwatch.segment.snapshot import Timed

VERSION = 1  # of the JSON output


@dataclass(frozen=True)
class _Status:
    runs: list[RunOverview]
    daemons: dict[Path, DaemonInfo] = field(default_factory=dict)  # by runtime folder
    skipped: dict[Path, str] = field(default_factory=dict)  # the reason for each unreadable segment
    record: JobRecord | None = None


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="Print the full status as JSON.")
    sources.add_source_options(parser)


def run(arguments: argparse.Namespace) -> int:
    folders = runtime_folders(arguments, settings_of(arguments))
    if arguments.job is None:
        status = _read_folders(folders)
    else:
        record = sources.read_record(sources.chosen_record(arguments))
        status = _Status([sources.recorded_run(record)], record=record)
    if arguments.json:
        print(json.dumps(_as_dict(status), indent=2))
    elif status.runs or status.skipped:
        console = Console(highlight=False)
        for part in _render(status):
            console.print(part, soft_wrap=isinstance(part, Text))
    else:
        print(sources.no_rank_message(folders))
    return 0


def read_status(folders: Sequence[Path]) -> dict[str, Any]:
    """Return what `stepwatch status --json` prints."""
    return _as_dict(_read_folders(folders))


def _read_folders(folders: Sequence[Path]) -> _Status:
    status = _Status([])
    for folder in folders:
        views, unreadable, daemon = sources.read_node(folder)
        status.runs.extend(sources.node_runs(views, in_retrospect=False))
        status.skipped.update(unreadable)
        if daemon:
            status.daemons[folder] = daemon
    return status


def _as_dict(status: _Status) -> dict[str, Any]:
    runs, record = status.runs, status.record
    ranks = []
    for rank in (rank for run in runs for rank in run.ranks):
        daemon = status.daemons.get(rank.view.path.parent)
        host = record.hosts.get(rank.rank) if record else None
        ranks.append(_rank_status(rank) | {"url": daemon.url if daemon else None, "host": host})
    daemons = [
        {"runtime_dir": str(folder), "pid": daemon.pid, "url": daemon.url, "error": daemon.error}
        for folder, daemon in status.daemons.items()
    ]
    urls = [each["url"] for each in (*(rank for rank in ranks if rank["state"] == "running"), *daemons)]
    found = sorted((finding for run in runs for finding in run.findings), key=severity_order)
    return {
        "version": VERSION,
        "url": next(filter(None, urls), None),
        "job": summary_as_dict(record) if record else None,
        "ranks": ranks,
        "findings": [finding.as_dict() for finding in found],
        "episodes": [wire.encode(episode) for run in runs for episode in run.episodes],
        "blind_spots": [{"run": run.name, "message": message} for run in runs for message in run.blind_spots],
        "breakdowns": [run.breakdown(MAX_REGIONS).as_dict() for run in runs],
        "unmeasured": [
            {"run": run.name, "message": note} for run in runs for note in unmeasured_notes(run.views[0].snapshot)
        ],
        "daemons": daemons,
        "skipped": [{"path": str(path), "reason": reason} for path, reason in status.skipped.items()],
    }


def _rank_status(rank: RankOverview) -> dict[str, Any]:
    view, identity, snapshot = rank.view, rank.view.identity, rank.view.snapshot
    return {
        "run": identity.run,
        "script": identity.script or None,
        "rank": identity.rank,
        "pid": view.holder or identity.pid,
        "state": rank.state,
        "step": view.step or 0,
        "region": view.region,
        "world_size": identity.world_size,
        "device": snapshot.device.name if snapshot.device else None,
        "trigger_file": identity.trigger_file,
        "output_dir": identity.output_dir,
        "bound_by": bound_by(view),
        "device_bound_share": lead.device_bound_share if (lead := lead_of(view)) else None,
        "host_lead_seconds": lead.seconds if lead else None,
        "step_clock": view.step_clock,
        "recent_step_seconds": {clock: view.recent_stats(clock) for clock in snapshot.steps.clocks},
        "per_second": rank.rates,
        "steps": _totals(snapshot.steps),
        "regions": {name: _totals(timed) | {"errors": timed.errors} for name, timed in snapshot.regions.items()},
        "labels": identity.labels,
        "gauges": wire.encode(snapshot.gauges),
        "captures": snapshot.captures,
        "own_seconds": snapshot.breakdown.own_seconds,
        "wait_seconds": snapshot.breakdown.wait_seconds,
        "goodput_seconds": snapshot.breakdown.goodput,
        "mfu": mfu(view),
        "breakdown": step_breakdown([view]).as_dict(),
    }


def _totals(timed: Timed) -> dict[str, Any]:
    """Return the calls, seconds and quantiles of the steps or of a region, since the rank started."""
    clocks = {
        clock: {"seconds": timing.seconds}
        | {stat: timing.histogram.quantile(recent.STATS[stat]) for stat in ("p50", "p90", "p99")}
        for clock, timing in timed.clocks.items()
    }
    return {"calls": timed.calls, **clocks}


def _render(status: _Status) -> Iterator[RenderableType]:
    for run in status.runs:
        yield from _render_run(run, status.record)
        yield Text()
    live = [rank.view for run in status.runs for rank in run.ranks if rank.view.alive]
    if status.record:
        lines = [f"record: {status.record.folder}"]
    else:
        lines = [f"metrics: {each.url or each.error}" for each in status.daemons.values()]
        lines = lines or ["metrics: no daemon is running"]
    lines += dict.fromkeys(f"trigger file: {view.identity.trigger_file}" for view in live)
    lines += [f"skipped {path}: {reason}" for path, reason in status.skipped.items()]
    if not (live or status.record):
        lines.append(f"No job is live on this node. {sources.RUNS_HINT}")
    yield from map(plain, lines)


def _render_run(run: RunOverview, record: JobRecord | None) -> Iterator[RenderableType]:
    yield tables.run_title(run)
    yield from map(plain, [describe_job(record), *record.notes] if record else [])
    if choice := describe_choice(run):
        yield Text(choice)
    yield _rank_table(run, record.hosts if record else None)
    yield from tables.finding_lines(run, "bold")
    earlier, more = first_of_each_kind(run.earlier_episodes())
    yield from (plain(f"earlier: {each.describe()}") for each in sorted(earlier, key=lambda each: each.began))
    yield from (plain(f"earlier: {text}") for text in more)
    yield Text()
    breakdown = run.breakdown(MAX_REGIONS)
    if breakdown.parts:
        yield plain(breakdown.caption())
        yield tables.breakdown_table(breakdown)
    goodput = tables.describe_goodput(run.goodput())
    yield from map(plain, (*breakdown.notes, *goodput, *unmeasured_notes(run.views[0].snapshot)))


def _rank_table(run: RunOverview, hosts: dict[int, str] | None) -> RenderableType:
    headers = ("rank", *(["node"] if hosts else []), "pid", "state", "step", "region", "step p50", "p99", "tokens/s")
    rows = tables.table(headers, left=("node", "state", "region"))
    for label, state, ranks in tables.rank_rows(run):
        view = ranks[0].view
        own = [hosts.get(ranks[0].rank, "-")] if hosts else []
        *where, region = (*own, str(view.holder or view.identity.pid), view.region or "-")
        if len(ranks) > 1:
            where, region = [""] * len(where), ""
        tokens = median_of(rank.rates.get("tokens") for rank in ranks if rank.state == "running")
        rows.add_row(
            label,
            *map(plain, where),
            state,
            str(median_of(rank.view.step or 0 for rank in ranks)),
            plain(region),
            *(duration(median_of(rank.step_stats.get(stat) for rank in ranks)) for stat in ("p50", "p99")),
            f"{tokens:,.0f}" if tokens else "-",
        )
    return rows
