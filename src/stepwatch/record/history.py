"""A node's history file: JSON Lines, with a row for some points of each rank's history, and lines for events.

Rows hold running totals, so the rows that remain after thinning still give exact sums for the steps between them.
"""

import os
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stepwatch import wire
from stepwatch.files import open_regular, replacing
from stepwatch.record import layout
from stepwatch.segment.history import COLUMNS, MAX_REGIONS, History, HistoryPoint

ROW = "steps"  # the `type` of a row
_MAX_RANK_BYTES = 800_000
_MAX_JOB_BYTES = 160_000_000
_MIN_RANK_BYTES = 50_000
_KEPT_SHARE = 0.7  # of the limit, after thinning
_EVENT_SHARE = 0.1  # the most that events may take of what is kept
_MAX_ROWS = 20_000  # the most that are read for one process
_ZEROS = (0.0,) * len(COLUMNS)


@dataclass(frozen=True)
class ProcessHistory:
    """The history of one process of a rank, over all of its life."""

    rank: int
    restart: int
    history: History  # `points()` gives no point at all if the file holds impossible numbers
    time_offset: float  # add this to a point's `at` for its Unix time


def row_line(
    rank: int, restart: int, time: float, point: HistoryPoint, regions: Sequence[str], **readings: object
) -> bytes:
    """Encode a point, and any `readings` and `gauges`. Totals that are zero are left out."""
    row = {"type": ROW, "rank": rank, "restart": restart, "time": round(time, 3), **_named(COLUMNS, point[:-1])}
    row["regions"] = _named(regions, point.regions)
    return wire.dumps(row | {name: value for name, value in readings.items() if value}).encode() + b"\n"


def _named(names: Sequence[str], values: Sequence[float]) -> dict[str, float]:
    pairs = zip(names, rounded(values), strict=True)
    return {name: int(value) if value.is_integer() else value for name, value in pairs if value}


def rounded(values: Iterable[float]) -> list[float]:
    """Round to six decimals. This is several times faster than `round`."""
    return [int(value * 1e6 + 0.5) / 1e6 if value < 1e9 else float(int(value)) for value in values]


def event_line(kind: str, event: object) -> bytes:
    """Encode a dataclass with wire keys."""
    return wire.dumps({"type": kind, **wire.encode(event)}).encode() + b"\n"


def append(path: Path, lines: Iterable[bytes]) -> int:
    """Append lines, and return the file's size. What an interrupted write has left is removed first. Raises OSError."""
    with open(open_regular(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, mode=0o666), "r+b") as file:
        size = file.seek(0, os.SEEK_END)
        if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
            start = file.seek(max(size - layout.MAX_LINE_BYTES, 0))
            file.seek(file.truncate(start + file.read().rfind(b"\n") + 1))
        file.write(b"".join(lines))
        return file.tell()


def size_limit(ranks: int, world_size: int) -> int:
    """Return the size at which the file of a node with this many ranks is thinned."""
    return ranks * max(min(_MAX_RANK_BYTES, _MAX_JOB_BYTES // max(world_size, 1)), _MIN_RANK_BYTES)


def roundness(steps: float) -> int:
    """Return the largest power of two that divides a step count. Preferring round counts keeps ranks comparable."""
    return int(steps) & -int(steps)


def thin(path: Path, limit: int) -> None:
    """Rewrite a file to well below `limit`. Raises OSError and RecordError.

    Each process keeps its first and last row, and those with the roundest step counts, which are evenly spaced.
    Of the events, the newest are kept.
    """
    rows: list[tuple[float, float, int, int]] = []  # roundness, time, line number and size
    ends: dict[tuple[int, int], list[int]] = {}  # each process's first and last place in `rows`
    events: list[tuple[int, int]] = []
    for number, (line, value) in enumerate(_lines(path)):
        if process := _process_of(value):
            ends.setdefault(process, [len(rows), 0])[1] = len(rows)
            rows.append((roundness(value["steps"]), value["time"], number, len(line)))
        elif value:
            events.append((number, len(line)))
    for index in (index for pair in ends.values() for index in pair):
        rows[index] = (float("inf"), *rows[index][1:])
    room = limit * _KEPT_SHARE
    kept = _fitting(reversed(events), room * _EVENT_SHARE)
    kept |= _fitting((row[2:] for row in sorted(rows, reverse=True)), room * (1 - _EVENT_SHARE))
    with replacing(path) as temporary, temporary.open("wb") as file, layout.open_bounded(path) as old:
        file.writelines(line for number, line in enumerate(old) if number in kept)


def _fitting(lines: Iterable[tuple[int, int]], room: float) -> set[int]:
    return {number for number, size in lines if (room := room - size) >= 0}


def _lines(path: Path) -> Iterator[tuple[bytes, dict[str, Any]]]:
    """Yield each line with its value, which is empty if the line is damaged, too long or not finished yet."""
    with layout.open_bounded(path) as file:
        for line in file:
            try:
                yield line, layout.parse_object(line) if len(line) <= layout.MAX_LINE_BYTES else {}
            except ValueError:
                yield line, {}


def _process_of(value: dict[str, Any]) -> tuple[int, int] | None:
    """Return the rank and the restart if the value is a row."""
    rank, restart, steps, time = value.get("rank"), value.get("restart"), value.get("steps"), value.get("time")
    is_row = value.get("type") == ROW and type(rank) is type(restart) is type(steps) is int
    if is_row and isinstance(time, int | float) and 0 <= time < wire.LARGEST:
        return rank, restart  # type: ignore[return-value]
    return None


@dataclass
class Rows:
    """Collects one process's points, packed and in any order."""

    by_steps: dict[float, bytes] = field(default_factory=dict)
    regions: dict[str, None] = field(default_factory=dict)  # in the order of their columns
    time_offset: float = 0.0

    def add(self, totals: Iterable[float], regions: dict[str, float]) -> None:
        """Raises TypeError or OverflowError unless all are numbers."""
        if not regions.keys() <= self.regions.keys():
            self.regions = dict.fromkeys(list(self.regions | dict.fromkeys(regions))[:MAX_REGIONS])
        row = array("d", [*totals, *[regions.get(name, 0.0) for name in self.regions]])
        self.by_steps[row[0]] = row.tobytes()

    def add_line(self, row: dict[str, Any]) -> None:
        self.add(map(row.get, COLUMNS, _ZEROS), row["regions"])
        self.time_offset = row["time"] - row.get("monotonic_time", 0.0)

    def history(self) -> History:
        width = 8 * (len(COLUMNS) + len(self.regions))
        packed = b"".join([self.by_steps[steps].ljust(width, b"\0") for steps in sorted(self.by_steps)])
        return History([wire.decode(str, name) for name in self.regions], packed)


def read_rows(path: Path) -> dict[tuple[int, int], Rows]:
    """Return a file's rows by rank and restart. Damaged lines are skipped. Raises OSError and RecordError."""
    found: defaultdict[tuple[int, int], Rows] = defaultdict(Rows)
    for _, value in _lines(path):
        if (process := _process_of(value)) and len((rows := found[process]).by_steps) < _MAX_ROWS:
            try:
                rows.add_line(value)
            except (ValueError, TypeError, LookupError, AttributeError, OverflowError):
                continue
    return found
