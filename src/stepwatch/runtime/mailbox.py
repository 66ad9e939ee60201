"""A rank's mailbox: a private file of JSON lines beside its segment, to which other processes append messages."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol

from stepwatch import wire
from stepwatch.files import open_regular
from stepwatch.log import reraise_if_from_signal_handler, suppress

_MAX_READ_BYTES = 1 << 22


class Message(Protocol):
    """A dataclass with wire keys, such as those in `runtime.messages`."""

    @property
    def KIND(self) -> str | None: ...


def decode(posted: dict[str, Any], known: Iterable[type[Message]]) -> Message | None:
    """Build the message, or return None if a later version added its kind. Raises ValueError."""
    kind = next((each for each in known if posted.get("kind") == each.KIND), None)
    return None if kind is None else wire.decode(kind, posted)


def mailbox_path(segment: Path) -> Path:
    return segment.with_suffix(".mailbox")


def post(segment: Path, message: Message) -> None:
    """Append a message to the mailbox of the rank that owns `segment`. Raises OSError."""
    line = json.dumps({"kind": message.KIND, **wire.encode(message)})
    flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW
    with open(open_regular(mailbox_path(segment), flags), "wb") as file:
        # The leading newline ends any partial line that an interrupted writer left behind.
        file.write(b"\n" + line.encode() + b"\n")


class Mailbox:
    """Reads each message in a rank's mailbox once."""

    def __init__(self, segment: Path) -> None:
        self._path = str(mailbox_path(segment))
        self._inode = self._offset = 0

    def has_unread(self) -> bool:
        """Return whether the file has changed since `collect`. This is far cheaper than calling it."""
        if not (self._offset or os.access(self._path, os.F_OK)):  # the usual case, without the cost of an exception
            return False
        try:
            found = os.lstat(self._path)
        except OSError as error:
            self._handle_read_error(error)
            return False
        return (found.st_ino, found.st_size) != (self._inode, self._offset)

    def collect(self) -> list[dict[str, Any]]:
        """Return the messages that have arrived since the last call."""
        try:
            with open(open_regular(self._path, os.O_RDONLY | os.O_NOFOLLOW), "rb") as file:
                found = os.fstat(file.fileno())
                if found.st_ino != self._inode or found.st_size < self._offset:
                    self._inode, self._offset = found.st_ino, 0
                file.seek(self._offset)
                lines, newline, rest = file.read(_MAX_READ_BYTES).rpartition(b"\n")
        except OSError as error:
            self._handle_read_error(error)
            return []
        self._offset += len(lines) + len(newline)
        if len(rest) == _MAX_READ_BYTES:  # skip an overlong line, or it would block the later ones
            self._offset += len(rest)
        messages = []
        for line in lines.splitlines():
            with suppress(ValueError, RecursionError):
                messages.append(json.loads(line))
        return [message for message in messages if isinstance(message, dict)]

    def _handle_read_error(self, error: OSError) -> None:
        reraise_if_from_signal_handler(error)
        if isinstance(error, FileNotFoundError):
            self._offset = 0  # the next file may get the same inode
