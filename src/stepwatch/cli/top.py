"""`stepwatch top`: a live view of the runs and GPUs on this node, or of a whole job. It needs no daemon."""

import argparse
import contextlib
import math
import os
import select
import sys
import termios
import time
import tty
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from statistics import fmean

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from stepwatch import validators
from stepwatch.cli import sources
from stepwatch.cli.options import checked, runtime_folders, settings_of
from stepwatch.cli.tables import finding_lines, plain, rank_rows, run_title, table
from stepwatch.daemon.collectors.gpus import GpuSource
from stepwatch.daemon.gpu_backend import Gpu
from stepwatch.diagnose.outliers import describe_choice, median_of
from stepwatch.diagnose.overview import RunOverview, overviews
from stepwatch.diagnose.stall_limits import WARM_UP_STEPS
from stepwatch.formatting import duration
from stepwatch.record.layout import WRITE_S
from stepwatch.record.overview import describe_job, job_overview
from stepwatch.runtime.gpu_throttling import recent_throttling
from stepwatch.runtime.memory_samples import memory_samples
from stepwatch.segment.reader import RankView

# The characters that charts are drawn with, from lowest to highest.
_LEVELS = "▁▂▃▄▅▆▇█"
_ASCII_LEVELS = "_.-:=+*#"
_SPARKLINE_WIDTH = 16
_BAR_WIDTH = 20
_MAX_REGIONS = 6


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--once",
        action="store_true",
        help="Print one frame and exit. This is the default when output is not a terminal.",
    )
    parser.add_argument(
        "--interval",
        type=checked(validators.number(0.1, 3600)),
        help=f"Seconds between frames. Default: 1, or {WRITE_S:g} with --job.",
    )
    sources.add_source_options(parser)


def run(arguments: argparse.Namespace) -> int:
    console = Console(highlight=False)
    levels = _ASCII_LEVELS if console.options.ascii_only else _LEVELS
    frame = _node_frames(arguments, levels) if arguments.job is None else _job_frames(arguments, levels)
    interval = arguments.interval or (1 if arguments.job is None else WRITE_S)
    if arguments.once or not console.is_terminal or console.is_dumb_terminal:
        console.print(frame())
        return 0
    with _keys() as keys, Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            title = Text.assemble(("stepwatch top", "bold"), f"   {time.strftime('%H:%M:%S')}   q quits\n")
            live.update(Group(title, frame()), refresh=True)
            if select.select(keys, [], [], interval)[0] and os.read(keys[0], 1) in b"qQ":
                return 0


def _node_frames(arguments: argparse.Namespace, levels: str) -> Callable[[], RenderableType]:
    settings, gpus = settings_of(arguments), GpuSource()
    gpus.start(eager_s=math.inf)

    def frame() -> RenderableType:
        folders = runtime_folders(arguments, settings)
        nodes = [sources.read_node(folder)[0] for folder in folders]
        runs = [run for views in nodes for run in overviews(views, recent_throttling(views), memory_samples(views))]
        parts = [part for run in runs for part in _render_run(run, levels)]
        nothing = [] if runs else map(plain, sources.no_rank_message(folders).splitlines())
        return Group(*parts, *nothing, *_render_gpus(gpus.first_reading(wait_s=0.5).gpus))

    return frame


def _job_frames(arguments: argparse.Namespace, levels: str) -> Callable[[], RenderableType]:
    folder = sources.chosen_record(arguments)

    def frame() -> RenderableType:
        record = sources.read_record(folder)
        return Group(*_render_run(job_overview(record), levels, about=[describe_job(record), *record.notes]))

    return frame


@contextlib.contextmanager
def _keys() -> Iterator[list[int]]:
    """Make key presses readable without Enter. Yield stdin's descriptor in a list, or [] if it is no terminal."""
    if not (sys.stdin and sys.stdin.isatty()):
        yield []
        return
    before = termios.tcgetattr(sys.stdin)
    try:
        tty.setcbreak(sys.stdin)
        yield [sys.stdin.fileno()]
    finally:
        with contextlib.suppress(termios.error):  # the terminal is gone
            termios.tcsetattr(sys.stdin, termios.TCSADRAIN, before)


def _render_run(run: RunOverview, levels: str, about: Sequence[str] = ()) -> Iterator[RenderableType]:
    title = run_title(run)
    title.append(plain("".join(f"  {name}={value}" for name, value in run.labels.items())))
    yield title
    yield from map(plain, about)
    yield Text("  ".join(f"{name} {value}" for name, value in run.headline().items()))
    if gauges := run.gauges():
        yield plain("  ".join(f"{name} {value:.6g}" for name, value in gauges.items()))
    yield from finding_lines(run, "bold red", prefix="! ")
    if not (run.findings or run.blind_spots):
        yield Text("no findings", style="dim")
    yield Text()
    if choice := describe_choice(run):
        yield Text(choice, style="dim")
    yield _rank_table(run, levels)
    yield Text()
    breakdown = run.breakdown(_MAX_REGIONS)
    if breakdown.parts:
        yield Text(breakdown.caption(), style="dim")
        rows = table(("region", "per step", "share", "", "max", "on rank"), left=("region", ""))
        for each in breakdown.parts:
            length = round(each.share * _BAR_WIDTH)
            bar = Text((levels[-2] if levels == _LEVELS else levels[-1]) * length, style="cyan")
            slowest = (duration(each.max_seconds), str(each.slowest_rank))
            rows.add_row(_truncate(each.name, 22), duration(each.seconds), f"{each.percent}%", bar, *slowest)
        yield rows
    yield from map(plain, breakdown.notes)
    yield Text()


def _rank_table(run: RunOverview, levels: str) -> RenderableType:
    headers = ("rank", "state", "step", "region", "own", "wait", "step time")
    rows = table(headers, left=("state", "region", "step time"))
    shown = rank_rows(run)
    series = [_downsample(_step_times(ranks[0].view)) if len(ranks) == 1 else [] for _, _, ranks in shown]
    highest = max((point for each in series for point in each), default=0.0)
    for (label, state, ranks), points in zip(shown, series, strict=True):
        line = "".join(levels[round(point / highest * (len(levels) - 1))] for point in points) if highest else ""
        step_time = duration(median_of(rank.step_stats.get("p50") for rank in ranks))
        rows.add_row(
            label,
            state,
            str(median_of(rank.view.step or 0 for rank in ranks)),
            _truncate((ranks[0].view.region or "-") if len(ranks) == 1 else "", 9),
            duration(median_of(rank.own for rank in ranks)),
            duration(median_of(rank.wait for rank in ranks)),
            Text.assemble(f"{step_time:>7} ", (line[-_SPARKLINE_WIDTH:], "cyan")),
        )
    return rows


def _step_times(view: RankView) -> list[float]:
    """The ring has each step's host time. Device time is known only between the history's points."""
    if view.step_clock == "host":
        return [step.seconds for step in view.ring if step.steps > WARM_UP_STEPS]
    points = [point for point in view.snapshot.breakdown.history.points() if point.steps > WARM_UP_STEPS]
    intervals = (later.since(earlier) for earlier, later in pairwise(points[-2 * _SPARKLINE_WIDTH - 1 :]))
    return [max(each.elapsed, 0.0) / each.steps for each in intervals if each.steps > 0]


def _downsample(seconds: Sequence[float]) -> list[float]:
    size = max(len(seconds) // _SPARKLINE_WIDTH, 1)
    return [fmean(seconds[start : start + size]) for start in range(len(seconds) % size, len(seconds), size)]


def _truncate(name: str, width: int) -> Text:
    text = plain(name)
    if text.cell_len > width:
        text.truncate(width - 1)
        text.append("~")
    return text


def _cell(template: str, value: float | None) -> str:
    return "-" if value is None else template.format(value)


def _render_gpus(gpus: Sequence[Gpu]) -> Iterator[RenderableType]:
    if not gpus:
        return
    rows = table(("gpu", "name", "busy", "memory GiB", "power", "temp", "throttled"), left=("name", "throttled"))
    for gpu in gpus:
        used, capacity = gpu.memory_used_bytes, gpu.memory_capacity_bytes
        rows.add_row(
            str(gpu.index),
            _truncate((gpu.name or "-").removeprefix("NVIDIA "), 16),
            _cell("{:.0%}", gpu.utilization_ratio),
            f"{used / 2**30:.1f}/{capacity / 2**30:.0f}" if used is not None and capacity else "-",
            _cell("{:.0f} W", gpu.power_watts),
            _cell("{:.0f} C", gpu.temperature_celsius),
            Text("lost" if gpu.lost else " ".join(gpu.unusual_throttling), style="bold red"),
        )
    yield rows
