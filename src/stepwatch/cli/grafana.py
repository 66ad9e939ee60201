"""`stepwatch grafana FOLDER`: write the dashboards, the rules and the files that set up Prometheus and Grafana."""

import argparse
import json
import re
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path

import stepwatch
from stepwatch import config, validators
from stepwatch.cli.options import CommandError, add_settings, checked, settings_of
from stepwatch.files import fingerprint, read_json, read_text, write_json, write_text

WRITTEN = ".stepwatch-written.json"  # the fingerprint of each file as it was written, which shows the user's changes
WRITTEN_VERSION = 1

_PACKAGE = Path(stepwatch.__file__).parent
# A wheel has the files under `data`, where pyproject.toml puts them. An editable install reads the checkout's.
_SOURCE = _PACKAGE / "data" if (_PACKAGE / "data").is_dir() else _PACKAGE.parents[1]


def _matching(pattern: str, expected: str) -> Callable[[str], str]:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(f"must be {expected}")
        return text

    return checked(check)


def configure(parser: argparse.ArgumentParser) -> None:
    url = _matching(r"https?://[\w\[][\w.:/@%~+=&?\[\]-]*", "a URL that starts with http:// or https://, without a #")
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="Where to write the files. It is made if needed.")
    parser.add_argument(
        "--target",
        action="append",
        type=_matching(r"([\w.-]+|\[[\da-fA-F:.]+\])(:\d{1,5})?", "a host or HOST:PORT, such as node1:29464"),
        metavar="HOST[:PORT]",
        help="A daemon for Prometheus to scrape. Repeat it for each node. Default: this machine's, unless there is a "
        "discovery folder.",
    )
    add_settings(parser, "discovery_dir")
    parser.add_argument(
        "--scrape-interval",
        type=checked(validators.whole(1, 60)),
        default=15,
        metavar="SECONDS",
        help="How often Prometheus scrapes and evaluates the rules. Default: 15.",
    )
    parser.add_argument(
        "--prometheus-url",
        type=url,
        default="http://127.0.0.1:9090",
        metavar="URL",
        help="Where Grafana finds Prometheus. Default: %(default)s.",
    )
    parser.add_argument(
        "--runbook-url", type=url, metavar="URL", help="Where alerts link to the runbook. Default: the written file."
    )
    parser.add_argument("--force", action="store_true", help="Also overwrite the files that you have changed.")


def run(arguments: argparse.Namespace) -> int:
    folder = arguments.folder.expanduser().absolute()
    if folder.exists() and not folder.is_dir():
        raise CommandError(f"{folder} is a file; name a folder", status=2)
    files = _render(folder, arguments)
    kept = _write(folder, files, arguments.force)
    print(f"{folder} now has the current version of {len(files) - len(kept)} files.")
    if kept:
        print("Kept these files, which you have changed. Delete one or use --force to replace it:")
        print(*(f"  {name}" for name in kept), sep="\n")
    quoted = shlex.quote(str(folder))
    print(f"""
Next steps:
1. Start Prometheus, or copy rule_files and scrape_configs from this file into your own configuration:
     prometheus --config.file={quoted}/prometheus.yml
2. Start Grafana with this variable, or import dashboards/*.json into your own Grafana:
     GF_PATHS_PROVISIONING={quoted}/provisioning
3. Start the job with `stepwatch run`. If Prometheus is on another machine, set STEPWATCH_HOST=0.0.0.0 in the job.
runbook.md says what to do about each alert.""")
    return 0


def _render(folder: Path, arguments: argparse.Namespace) -> dict[str, str]:
    """Return the text of each file, by its path in `folder`. A JSON string is also a YAML string."""
    source = _SOURCE / "grafana"
    paths = [*source.glob("dashboards/*.json"), *source.glob("rules/*.yml"), *source.glob("provisioning/*/*.yml")]
    files = {str(path.relative_to(source)): path.read_text("utf-8") for path in sorted(paths)}
    # The manual's other pages are not written, so a link to one becomes its name.
    runbook = (_SOURCE / "docs/runbook.md").read_text("utf-8")
    files["runbook.md"] = re.sub(r"\[([^\]]+)\]\(([\w/-]+\.md)[^)]*\)", r"\1 (see docs/\2)", runbook)
    files["prometheus.yml"] = _prometheus_config(arguments)

    runbook_url = arguments.runbook_url or (folder / "runbook.md").as_uri()
    files["rules/alerts.yml"] = files["rules/alerts.yml"].replace("docs/runbook.md#", f"{runbook_url}#")
    for kind, key, value in (
        ("dashboards", "path", str(folder / "dashboards")),
        ("datasources", "url", arguments.prometheus_url),
        ("datasources", "timeInterval", f"{arguments.scrape_interval}s"),
    ):
        name = f"provisioning/{kind}/stepwatch.yml"
        quoted = json.dumps(value.replace("$", "$$"), ensure_ascii=False)  # Grafana would expand a single $
        files[name] = re.sub(rf"(?<= {key}: )\S+", quoted.replace("\\", r"\\"), files[name])
    return files


def _prometheus_config(arguments: argparse.Namespace) -> str:
    settings = settings_of(arguments)
    hosts = arguments.target or ([] if settings.discovery_dir else ["127.0.0.1"])
    port = settings.port or config.DEFAULT_PORT
    targets = [each if re.search(r":\d+$", each) else f"{each}:{port}" for each in hosts]
    text = f"""\
global:
  scrape_interval: {arguments.scrape_interval}s
  evaluation_interval: {arguments.scrape_interval}s

rule_files:  # relative to this file
  - rules/recording.yml
  - rules/alerts.yml

scrape_configs:
  - job_name: stepwatch
"""
    if targets:
        text += f"    static_configs:\n      - targets: {json.dumps(targets)}\n"
    if settings.discovery_dir:
        pattern = json.dumps(f"{settings.discovery_dir}/*.json", ensure_ascii=False)
        text += f"    file_sd_configs:\n      - files: [{pattern}]\n        refresh_interval: 30s\n"
    return text


def _write(folder: Path, files: Mapping[str, str], force: bool) -> list[str]:
    """Write each file that is missing or is as it was last written. Return the names of the others, which are kept."""
    earlier = read_json(folder / WRITTEN) or {}
    written = earlier.get("files") if earlier.get("version") == WRITTEN_VERSION else None
    written, kept = written if isinstance(written, dict) else {}, []
    for name, text in files.items():
        path, new = folder / name, _fingerprint(text)
        current = _fingerprint(read_text(path) or "")
        if (path.exists() or path.is_symlink()) and not force and current not in (new, written.get(name)):
            kept.append(name)
            continue
        if current != new:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_text(path, text)
        written[name] = new
    write_json(folder / WRITTEN, {"version": WRITTEN_VERSION, "files": written})
    return kept


def _fingerprint(text: str) -> str:
    """Hash a file's text, ignoring line endings, which a checkout on Windows may change."""
    return fingerprint(text.splitlines())
