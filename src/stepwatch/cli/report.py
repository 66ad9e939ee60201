"""`stepwatch report [CAPTURE]` writes an HTML page about a capture, a whole job, or the runs on this node."""

import argparse
from pathlib import Path

from stepwatch.cli import sources
from stepwatch.cli.options import CommandError, runtime_folders, settings_of
from stepwatch.diagnose.overview import RunOverview
from stepwatch.files import write_text
from stepwatch.formatting import describe
from stepwatch.report.capture import capture_page
from stepwatch.report.run import run_page


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "capture", nargs="?", type=Path, help="A capture's folder. Leave it out to report on the runs on this node."
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("stepwatch-report.html"),
        help="The file to write. The default is %(default)s.",
    )
    parser.add_argument("--run", help="Report only on this run, if the node has several.")
    sources.add_source_options(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.job is not None and (arguments.capture or arguments.run):
        raise CommandError("--job cannot be combined with --run or a capture's folder", status=2)
    if arguments.job is not None:
        record = sources.read_record(sources.chosen_record(arguments))
        text = run_page([sources.recorded_run(record)], record)
    elif arguments.capture:
        try:
            text = capture_page(arguments.capture)
        except ValueError as error:
            raise CommandError(f"cannot report on {arguments.capture}: {error}") from None
    else:
        text = run_page(_chosen_runs(arguments))
    save(arguments.output, text)
    print(arguments.output)
    return 0


def _chosen_runs(arguments: argparse.Namespace) -> list[RunOverview]:
    folders = runtime_folders(arguments, settings_of(arguments))
    nodes = [sources.read_node(folder)[0] for folder in folders]
    runs = [each for views in nodes for each in sources.node_runs(views, in_retrospect=True)]
    if not runs:
        raise CommandError(sources.no_rank_message(folders))
    chosen = [each for each in runs if arguments.run in (None, each.name)]
    if not chosen:
        names = ", ".join(repr(each.name) for each in runs)
        raise CommandError(f"no run {arguments.run!r} on this node, which has {names}")
    return chosen


def save(path: Path, text: str) -> None:
    """Write a report, creating its folder if needed. Raises CommandError."""
    try:
        if path.exists() and not path.is_file():  # such as /dev/stdout, which a rename would replace
            path.write_text(text, encoding="utf-8")
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_text(path.resolve(), text)
    except OSError as error:
        raise CommandError(f"cannot write the report to {path} ({describe(error)})") from None
