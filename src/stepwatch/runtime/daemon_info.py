"""The files through which a daemon announces, in its runtime folder, that it is running and where it listens."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

import stepwatch
from stepwatch import wire
from stepwatch.config import Settings
from stepwatch.files import fingerprint, read_stored, write_json
from stepwatch.locks import LockFile, holder, holder_of
from stepwatch.log import suppress
from stepwatch.wire import key

LOCK = "daemon.lock"
INFO = "daemon.json"
LOG = "daemon.log"
_INFO_VERSION = 1

# A daemon locks two bytes of the lock file. READY keeps readers from taking a dead daemon's INFO for the new one's.
OWNER = 0  # locked for as long as the daemon runs
READY = 1  # locked once it has written INFO


@dataclass(frozen=True, kw_only=True)
class DaemonInfo:
    pid: int = key("pid")
    host: str = key("host")
    port: int | None = key("port")  # None while the daemon cannot listen
    url: str | None = key("url")
    error: str | None = key("error", None)
    nvml_error: str | None = key("nvml_error", None)
    # The `daemon_signature` of the rank that launched it. None for `stepwatch serve`, which no rank may replace.
    launched_as: str | None = key("launched_as", None)
    stepwatch: str | None = key("stepwatch", None)  # the daemon's version of stepwatch
    segment_format: int | None = key("segment_format", None)  # the format version that it reads
    record_format: int | None = key("record_format", None)  # the one that it writes; None if it keeps no records


def read_last_info(folder: Path) -> DaemonInfo | None:
    """Read the info file, even if its daemon has died. A daemon that exits normally removes the file."""
    return read_stored(DaemonInfo, folder / INFO)


def running_daemon(folder: Path) -> DaemonInfo | None:
    return read_last_info(folder) if holder_of(folder / LOCK, READY) is not None else None


def heartbeat(folder: Path) -> int | None:
    """Return a value that keeps changing while the daemon runs. Compare it with an earlier one, never a clock."""
    with suppress(OSError):
        return (folder / LOCK).lstat().st_mtime_ns
    return None


class DaemonLock:
    """The daemon's side of these files. Only one daemon per runtime folder can hold the lock."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock: LockFile | None = None
        self._published: DaemonInfo | None = None

    def claim(self, wait_s: float = 0.0) -> bool:
        """Try to acquire the lock. Return False if another daemon holds it. Raises OSError."""
        if self._lock:
            self._lock.close()
        self._lock, self._published = LockFile(self._folder / LOCK), None
        return self._lock.acquire(OWNER, wait_s)

    @property
    def is_held(self) -> bool:
        return self._lock is not None and OWNER in self._lock.held and self._lock.in_place()

    def publish(self, info: DaemonInfo) -> None:
        """Write the info file if it has changed or is missing."""
        if self._lock and self.is_held and (info != self._published or not (self._folder / INFO).exists()):
            with suppress(OSError):  # the folder is full or gone; the next call tries again
                write_json(self._folder / INFO, {"version": _INFO_VERSION, **wire.encode(info)})
                self._lock.acquire(READY)
                self._published = info

    def beat(self) -> None:
        """Advance the heartbeat. It is a file's timestamp, so this also works when the file system is full."""
        if self._lock:
            with suppress(OSError):
                os.utime(self._lock.descriptor)

    def release(self) -> None:
        """Remove the info file and release the lock."""
        if self.is_held:
            with suppress(OSError):
                (self._folder / INFO).unlink()
        if self._lock:
            self._lock.close()


def daemon_signature(settings: Settings) -> str:
    """Summarise the version and settings that a daemon depends on, to tell whether a running one fits a rank."""
    discovery = f" {fingerprint(str(settings.discovery_dir))}" if settings.discovery_dir else ""
    return f"{stepwatch.__version__} {settings.host} {settings.port} {settings.linger_s:g}{discovery}"


def wait_until_released(lock: int, seconds: float) -> None:
    """Wait for a daemon to release its lock. It does that last, so its port is free by then."""
    deadline = time.monotonic() + seconds
    while holder(lock, OWNER) is not None and time.monotonic() < deadline:
        time.sleep(0.02)
