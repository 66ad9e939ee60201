"""Reading and writing small files that other processes use at the same time."""

import contextlib
import errno
import fcntl
import hashlib
import json
import os
import re
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from stepwatch import streams, wire
from stepwatch.log import reraise_if_from_signal_handler, suppress

T = TypeVar("T")


def open_regular(path: Path | str, flags: int = os.O_RDONLY, mode: int = 0o600) -> int:
    """Open a plain file. A FIFO or device in its place raises OSError instead of blocking."""
    descriptor = os.open(path, flags | os.O_NONBLOCK, mode)
    if descriptor < streams.FIRST_PRIVATE_DESCRIPTOR:  # the job has closed stdin, stdout or stderr
        standard = descriptor
        descriptor = fcntl.fcntl(standard, fcntl.F_DUPFD_CLOEXEC, streams.FIRST_PRIVATE_DESCRIPTOR)
        os.close(standard)
        streams.reserve_standard_descriptors()
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OSError(errno.EINVAL, "not a regular file", str(path))
    return descriptor


def inode(found: os.stat_result) -> tuple[int, int]:
    return found.st_dev, found.st_ino


class Descriptor:
    """A file that stays open inside the job's process.

    The job may close it, as with `os.closerange`, and then get the same number for a file of its own. So the number
    is checked before each use, and before it is closed.
    """

    def __init__(self, path: Path, flags: int) -> None:
        self._number = open_regular(path, flags)
        self.inode = inode(os.fstat(self._number))

    def is_open(self) -> bool:
        with suppress(OSError):
            return self._number >= 0 and inode(os.fstat(self._number)) == self.inode
        return False

    def is_at(self, path: Path) -> bool:
        """Return whether it is open, and `path` still leads to it."""
        with suppress(OSError):
            return inode(path.lstat()) == self.inode and self.is_open()
        return False

    def number(self) -> int:
        """Raises OSError if it is no longer open."""
        if not self.is_open():
            raise OSError(errno.EBADF, os.strerror(errno.EBADF))
        return self._number

    def close(self) -> None:
        is_open, number, self._number = self.is_open(), self._number, -1
        if is_open:
            os.close(number)


def read_text(path: Path | str, limit: int = 1 << 22) -> str | None:
    """Return the start of a plain file, or None if it cannot be read. This is several times cheaper than `open`."""
    data = b""
    try:
        descriptor = open_regular(path)
        try:
            while len(data) < limit and (more := os.read(descriptor, min(limit - len(data), 1 << 16))):
                data += more
        finally:
            os.close(descriptor)
    except OSError as error:
        reraise_if_from_signal_handler(error)
        return None
    return data.decode(errors="replace")


def read_json(path: Path) -> dict[str, Any] | None:
    """Return the JSON object in a file, or None if there is none."""
    value = None
    with suppress(ValueError, RecursionError):
        value = json.loads(read_text(path) or "")
    return value if isinstance(value, dict) else None


def read_stored(kind: type[T], path: Path) -> T | None:
    """Decode the JSON object in a file as a `kind`. Return None if the file is missing or does not hold one."""
    with suppress(ValueError):
        return wire.decode(kind, read_json(path))
    return None


@contextlib.contextmanager
def replacing(path: Path, staging: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path that becomes `path`, by rename, if the block succeeds."""
    temporary = (staging or path.parent) / f".{os.urandom(6).hex()}.tmp"
    try:
        yield temporary
        os.replace(temporary, path)
    finally:
        with suppress(OSError):
            temporary.unlink()


def write_text(path: Path, text: str | Iterable[str]) -> None:
    with replacing(path) as temporary, temporary.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines([text] if isinstance(text, str) else text)


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def fingerprint(*parts: object) -> str:
    """Return eight hex digits that are the same in every process for the same values."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:8]


def file_name(text: str) -> str:
    """Turn `text` into one path component. If it had to be changed, a suffix keeps it distinct from other texts."""
    safe = re.sub(r"^\.|[^A-Za-z0-9_.+=@,-]", "_", text)[:100]
    return safe if safe and safe == text else f"{safe}-{fingerprint(text)}"


def make_private_folder(path: Path) -> None:
    """Create a folder for this user alone. Raise OSError if one there is not safe to use."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    found = path.lstat()
    if stat.S_ISLNK(found.st_mode):
        raise OSError(errno.ELOOP, "it is a symbolic link", str(path))
    # Volumes that a container runtime mounts belong to root.
    if found.st_uid not in (os.geteuid(), 0):
        raise OSError(errno.EPERM, "it belongs to another user", str(path))
