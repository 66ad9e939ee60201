"""The file through which a daemon tells its ranks whether Prometheus can discover it.

Ranks must not touch the shared discovery folder to find that out, and nobody reads the log of a daemon that a rank
launched.
"""

import ipaddress
from dataclasses import dataclass
from pathlib import Path

from stepwatch import wire
from stepwatch.files import read_stored, write_json
from stepwatch.log import reraise_if_from_signal_handler, suppress
from stepwatch.wire import key

STATUS_FILE = "discovery.json"  # in the runtime folder


@dataclass(frozen=True, kw_only=True)
class DiscoveryStatus:
    pid: int = key("pid")  # of the daemon
    folder: str = key("folder")  # the daemon's discovery_dir
    problem: str | None = key("problem", None)


def write_status(runtime_dir: Path, status: DiscoveryStatus) -> None:
    """Bring the file up to date. Call it regularly: if the folder is full or gone, the next call tries again."""
    if _read_status(runtime_dir) != status:
        with suppress(OSError):
            write_json(runtime_dir / STATUS_FILE, wire.encode(status))


def _read_status(runtime_dir: Path) -> DiscoveryStatus | None:
    return read_stored(DiscoveryStatus, runtime_dir / STATUS_FILE)


def problem_for_ranks(folder: Path, runtime_dir: Path, daemon_pid: int) -> str | None:
    """Return why Prometheus will not find the running daemon through `folder`, or None if it will."""
    status = _read_status(runtime_dir)
    # Decoding escapes the bytes of a path that are not valid UTF-8, so escape them on both sides.
    if status is None or (status.pid, status.folder) != (daemon_pid, wire.decode(str, str(folder))):
        return (
            f"this node's daemon was started without discovery_dir={folder}, so it writes no target file there. "
            "Start it with that setting, or give the job its own runtime_dir for a daemon of its own."
        )
    return status.problem or None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError as error:
        reraise_if_from_signal_handler(error)
        return host.partition(".")[0] == "localhost"
