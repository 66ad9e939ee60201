"""A rank's history: its running totals, sampled at step boundaries. Recent points are dense, older ones sparse.

The difference between any two points gives exact sums for the steps between them. The step count decides which
points are kept, so the ranks of a job have most of their points in common and can be compared over the same steps.

A history is stored as a table of doubles with one row per point: the named columns, then one column per region.
A reader skips columns that it does not know and reads missing ones as 0. To add a column, add a field to
`HistoryPoint` and give it a name in `_COLUMN_NAMES`.
"""

import math
import sys
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import sub
from typing import Any, NamedTuple

from stepwatch import wire
from stepwatch.wire import key

MAX_REGIONS = 40
MAX_POINTS = 256
_ALWAYS_KEPT = 40  # this many of the newest points are kept, whatever their step count
_RETENTION = 16  # a point whose step count is a multiple of 2**n is kept for _RETENTION * 2**n steps
_MAX_VALUE = 1e30


class HistoryPoint(NamedTuple):
    """Totals since the first step ended. The difference of two points has the same type. Times are in seconds."""

    steps: float
    number: float = 0.0  # the job's own number for the step
    at: float = 0.0  # monotonic time
    elapsed: float = 0.0  # all time except `paused` and `capture`, including the time between steps
    wait: float = 0.0  # time spent waiting for other ranks
    paused: float = 0.0  # time in eval and checkpoint regions, and after a trainer has finished
    capture: float = 0.0
    tokens: float = 0.0
    gc: float = 0.0
    compilations: float = 0.0
    retries: float = 0.0  # how often the device's memory allocator had to retry
    cpu_wait: float = 0.0
    samples: float = 0.0
    calls: float = 0.0  # the training thread's region calls, and its fetches and passes that open no region
    compiling: float = 0.0  # time in torch.compile's compiler
    checkpoint: float = 0.0  # the part of `paused` that is in checkpoint regions
    elements: float = 0.0  # of the batches' inputs, such as pixels
    workloads: float = 0.0  # how often the job has begun to train something else
    # A device times regions and waits only in some steps. In the others, those are estimates.
    untimed_steps: float = 0.0
    untimed_elapsed: float = 0.0
    untimed_wait: float = 0.0
    regions: tuple[float, ...] = ()  # the training thread's time in each region, without its waits there

    @property
    def timed_steps(self) -> float:
        return self.steps - self.untimed_steps

    def since(self, earlier: "HistoryPoint") -> "HistoryPoint":
        return HistoryPoint._make([*map(sub, self[:-1], earlier), tuple(map(sub, self.regions, earlier.regions))])


# The stored name of each field's column. These names are part of the segment format.
_COLUMN_NAMES = {
    "steps": "steps",
    "number": "step_number",
    "at": "monotonic_time",
    "elapsed": "elapsed_seconds",
    "wait": "wait_seconds",
    "paused": "paused_seconds",
    "capture": "capture_seconds",
    "tokens": "tokens",
    "gc": "gc_seconds",
    "compilations": "compilations",
    "retries": "allocator_retries",
    "cpu_wait": "cpu_wait_seconds",
    "samples": "samples",
    "calls": "calls",
    "compiling": "compile_seconds",
    "checkpoint": "checkpoint_seconds",
    "elements": "input_elements",
    "workloads": "workloads",
    "untimed_steps": "untimed_steps",
    "untimed_elapsed": "untimed_elapsed_seconds",
    "untimed_wait": "untimed_wait_seconds",
}
COLUMNS = tuple(_COLUMN_NAMES[field] for field in HistoryPoint._fields[:-1])

# Older segments store `[regions, start, end]` without column names, and always have these columns.
_IMPLICIT_COLUMNS = (
    "steps",
    "step_number",
    "monotonic_time",
    "elapsed_seconds",
    "wait_seconds",
    "paused_seconds",
    "capture_seconds",
    "tokens",
    "gc_seconds",
    "compilations",
    "allocator_retries",
    "cpu_wait_seconds",
)


@dataclass(frozen=True, kw_only=True)
class _TableHeader:
    """Names a stored table's columns, and says where its rows are in the snapshot's packed numbers."""

    columns: list[str] = key("columns")
    regions: list[str] = key("regions")
    start: int = key("start")
    end: int = key("end")


class History:
    """A stored history. It is unpacked on first use, because most readers never need the points."""

    __slots__ = ("_points", "columns", "packed", "regions")

    def __init__(self, regions: Sequence[str] = (), packed: bytes = b"", columns: Sequence[str] = COLUMNS) -> None:
        self.regions = list(regions)
        self.packed = packed
        self.columns = list(columns)
        self._points: list[HistoryPoint] | None = None

    def to_wire(self, binary: bytearray) -> object:
        start = len(binary)
        binary.extend(self.packed)
        return _TableHeader(columns=self.columns, regions=self.regions, start=start, end=len(binary))

    @classmethod
    def from_wire(cls, value: Any, binary: bytes) -> "History":
        if isinstance(value, list):
            regions, start, end = value
            value = {"columns": list(_IMPLICIT_COLUMNS), "regions": regions, "start": start, "end": end}
        header = wire.decode(_TableHeader, value)
        return cls(header.regions, binary[header.start : header.end], header.columns)

    def points(self) -> list[HistoryPoint]:
        """Return the points, oldest first, or none at all if the table holds impossible numbers."""
        if self._points is None:
            self._points = self._unpack()
        return self._points

    def only(self, fields: Iterable[str]) -> "History":
        """Return a copy without regions, in which only these fields of `HistoryPoint` are kept."""
        width = len(self.columns) + len(self.regions) or 1
        values = array("d", self.packed[: len(self.packed) - len(self.packed) % (8 * width)])
        names = [name for field in fields if (name := _COLUMN_NAMES[field]) in self.columns]
        rows = zip(*(values[self.columns.index(name) :: width] for name in names), strict=True)
        return History((), array("d", chain.from_iterable(rows)).tobytes(), names)

    def forget_points(self) -> None:
        """Free the unpacked points, which take several times the memory of the packed ones."""
        self._points = None

    def _unpack(self) -> list[HistoryPoint]:
        width = len(self.columns) + len(self.regions)
        row_count = len(self.packed) // (8 * width) if width else 0
        if not row_count:
            return []
        values = array("d", self.packed[: 8 * width * row_count]).tolist()
        named = {name: values[index::width] for index, name in enumerate(self.columns)}
        zeros = [0.0] * row_count  # many columns are all zeros, and share these to save memory
        fields = [column if any(column := named.get(name, zeros)) else zeros for name in COLUMNS]
        regions = [values[index::width] for index in range(len(self.columns), width)]
        if not (_are_small(self.packed) or all(map(_is_plausible, fields + regions))):
            return []
        region_rows = list(zip(*regions, strict=True)) or [()] * row_count
        points: list[HistoryPoint] = []
        for row in zip(*fields, region_rows, strict=True):
            point = tuple.__new__(HistoryPoint, row)
            # Readers divide by these differences, so drop a point that does not advance.
            if not points or (point.steps - points[-1].steps >= 1 and point.elapsed - points[-1].elapsed > 1e-9):
                points.append(point)
        return points


def _are_small(packed: bytes) -> bool:
    """Return whether all doubles are from 0 to 2**97, by their top bytes alone. That is the usual case, and quick."""
    return not packed[7 if sys.byteorder == "little" else 0 :: 8].translate(None, wire.SMALL_TOP_BYTES)


def _is_plausible(column: list[float]) -> bool:
    return math.isfinite(sum(column)) and min(column) >= 0 and max(column) < _MAX_VALUE


class HistoryWriter:
    """Collects a rank's points, and drops older ones so that at most `MAX_POINTS` remain."""

    def __init__(self, columns: Sequence[str] = COLUMNS) -> None:
        """`columns` are the first few of COLUMNS, or all."""
        self.regions: list[str] = []
        self._columns = columns
        self._rows: list[tuple[float, bytes]] = []  # the step count at which a row expires, and its packed values

    def add_region(self, name: str) -> None:
        """Add a column for a region. It is 0 in the points so far."""
        self.regions.append(name)
        self._rows = [(expires, row + bytes(8)) for expires, row in self._rows]

    def add(self, point: HistoryPoint) -> None:
        steps, rows = int(point.steps), self._rows
        power_of_two = steps & -steps  # the largest one that divides the step count
        expires = steps + _RETENTION * power_of_two if rows else math.inf
        rows.append((expires, array("d", (*point[:-1][: len(self._columns)], *point.regions)).tobytes()))
        unexpired = [row for row in rows[:-_ALWAYS_KEPT] if row[0] > steps]
        rows[:-_ALWAYS_KEPT] = unexpired[_ALWAYS_KEPT - MAX_POINTS :]

    def history(self) -> History:
        return History(self.regions, b"".join([row for _, row in self._rows]), self._columns)
