"""What `stepwatch run` prints when its command has ended: where the time went, and the job's findings."""

import contextlib
import io
import shlex
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from stepwatch.cli.options import CommandError
from stepwatch.cli.report import save
from stepwatch.cli.sources import node_runs, read_record, recorded_run
from stepwatch.cli.tables import MAX_REGIONS, breakdown_table, describe_goodput
from stepwatch.diagnose.breakdown import step_breakdown
from stepwatch.diagnose.episode import Episode, most_important_first
from stepwatch.diagnose.overview import RunOverview
from stepwatch.diagnose.unmeasured import unmeasured_notes
from stepwatch.formatting import clock_time, duration, printable
from stepwatch.record.catalog import find_job
from stepwatch.record.layout import RecordError
from stepwatch.record.reader import JobRecord, read_summary
from stepwatch.report.run import run_page
from stepwatch.runtime import launch
from stepwatch.segment.reader import RankView, newest_of_each_rank
from stepwatch.segment.snapshot import Snapshot, decode
from stepwatch.tracing.folders import traced

_MAX_EPISODES = 10
_OTHER_NODES_WAIT_S = 3.0  # for them to record their end
_P50_NOTE = "The calls and p50 are rank {rank}'s. A call's time includes its waits and the regions inside it."
_NO_STEP = (
    "no training step was seen. stepwatch finds steps from the calls of torch optimizers, in Python 3.10+ processes "
    "that inherit PYTHONPATH and do not run with -I, -E or -S. Ranks on other nodes must share {output}. If your loop "
    "updates its weights in another way, or the script creates a trainer but trains without it, mark each step with "
    "`with stepwatch.step():`."
)


def summarise(token: str, snapshot_file: Path, output_dir: Path, report: Path | None, failed: bool) -> None:
    """Print the summary of the launch with this token, and save its report if one is wanted."""
    ranks = launch.ranks_of(token)
    # Prefer rank 0's final snapshot. A killed job leaves only what its ranks on this node last published.
    snapshot = _take_final_snapshot(snapshot_file) or next((view.snapshot for view in ranks), None)
    views = newest_of_each_rank(ranks) or ([RankView.of(snapshot)] if snapshot else [])
    record = _record_of_whole_job(snapshot, views) if snapshot else None
    unrecorded = [view for view in views if not record or view.identity.run != record.run]
    runs = [*([recorded_run(record)] if record else []), *node_runs(unrecorded, in_retrospect=True)]
    if snapshot is None or not snapshot.steps.calls:
        _say("the command failed before any training step was seen." if failed else _NO_STEP.format(output=output_dir))
    else:
        same_run = [run for run in runs if run.name == snapshot.identity.run]
        _print_time(snapshot, (same_run or node_runs([RankView.of(snapshot)], in_retrospect=True))[0])
    _print_episodes([episode for run in runs for episode in run.episodes if episode.kind != "dead"], record)
    if report and not runs:
        _say("no report, because no rank was seen")
    elif report:
        try:
            save(report, run_page(runs, record))
            _say(f"report: {report}")
        except CommandError as error:
            _say(str(error))


def _record_of_whole_job(snapshot: Snapshot, views: Sequence[RankView]) -> JobRecord | None:
    """Return the record if this launch had rank 0, and the job has more ranks than this node shows."""
    first = snapshot.identity
    on_this_node = sum(view.identity.run == first.run for view in views)
    if first.rank or on_this_node >= first.world_size:
        return None
    with contextlib.suppress(RecordError, CommandError):
        folder, deadline = find_job(first.run, Path(first.output_dir)), time.monotonic() + _OTHER_NODES_WAIT_S
        while read_summary(folder).state == "running" and time.monotonic() < deadline:
            time.sleep(0.2)
        record = read_record(folder)
        is_current = record.views[0].identity == first and record.views[0].snapshot.taken >= snapshot.taken
        if is_current and len(record.views) > on_this_node:
            return record
    return None


def _take_final_snapshot(file: Path) -> Snapshot | None:
    """Read the file and delete it."""
    try:
        return decode(file.read_bytes())
    except (OSError, ValueError):
        return None
    finally:
        with contextlib.suppress(OSError):
            file.unlink()


def _print_time(snapshot: Snapshot, run: RunOverview) -> None:
    identity, steps = snapshot.identity, snapshot.steps
    # Either clock can miss time: the host's if it only launches the work, and the device's in the first and last steps.
    seconds = max(timing.seconds for timing in steps.clocks.values())
    script = f" ({printable(run.script)})" if run.script else ""
    _write(
        f"\nstepwatch: run {identity.run!r}{script}, rank {identity.rank} of {identity.world_size}: "
        f"{steps.calls:,} steps in {duration(seconds)}\n"
    )
    breakdown = step_breakdown([rank.view for rank in run.ranks], MAX_REGIONS)
    if breakdown.parts:
        _write(f"{breakdown.caption()}\n")
    if (rows := breakdown_table(breakdown, snapshot.regions)).row_count:
        # rich exits if it writes to a broken pipe, so it only renders.
        terminal = Console(stderr=True)
        rendered = io.TextIOWrapper(io.BytesIO(), encoding=terminal.encoding, errors="replace")
        Console(file=rendered, force_terminal=terminal.is_terminal, highlight=False, markup=False).print(rows)
        rendered.seek(0)
        _write(rendered.read())
        if identity.world_size > 1 or snapshot.breakdown.nesting:
            _write(_P50_NOTE.format(rank=identity.rank) + "\n")
    for line in (*breakdown.notes, *describe_goodput(run.goodput()), *unmeasured_notes(snapshot)):
        _write(f"{printable(line)}\n")
    if captures := traced(snapshot.captures):
        _write(f"captures: {captures}, in {identity.output_dir}\n")


def _print_episodes(episodes: Sequence[Episode], record: JobRecord | None) -> None:
    """Print the oldest first. If there are many, keep those that held at the end, and then the costliest."""
    shown = most_important_first(episodes)[:_MAX_EPISODES]
    for episode in sorted(shown, key=lambda each: each.began):
        when = "at the end" if episode.state == "holds" else "earlier"
        cost = f"; {episode.describe_cost()}" if episode.lasted_seconds else ""
        _say(printable(f"{when}: {episode.message} ({episode.kind} from {clock_time(episode.began)}{cost})"))
        if episode.advice:
            _write(f"  try: {printable(episode.advice)}\n")
    if more := len(episodes) - len(shown):
        job = f" --job {shlex.quote(str(record.folder))}" if record else ""
        _say(printable(f"and {more} more that cost less; see `stepwatch report{job}`"))


def _write(text: str) -> None:
    """Write to stderr. If it is broken, the text is lost and the command's status still stands."""
    with contextlib.suppress(OSError):
        print(text, end="", file=sys.stderr, flush=True)


def _say(message: str) -> None:
    _write(f"stepwatch: {message}\n")
