"""Sorts more rows than fit in memory, by an external merge sort that handles them in blocks."""

import heapq
import marshal
import os
import tempfile
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path
from typing import Any, Generic, TypeVar

RUN_ROWS = 1 << 14  # sorted in memory at a time
BLOCK_ROWS = 128  # read from a run at a time
MAX_MERGED_RUNS = 256  # merged at a time; a merge holds about three blocks of each
_MARSHAL_VERSION = 2  # later versions look for repeated objects, which is slower
_LENGTH_BYTES = 4

Row = TypeVar("Row", bound=tuple[Any, ...])


class SortedRows(Generic[Row]):
    """Add tuples of built-in values, then iterate over them in ascending order, as often as needed.

    The rows are kept in a file in `folder` that has no name, so a killed process leaves nothing behind.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._unsorted: list[Row] = []
        self._runs: list[tuple[int, int]] = []  # where each sorted run starts and ends in the file

    def close(self) -> None:
        with suppress(OSError):  # after a failed write, closing tries that write again
            self._file.close()

    def add(self, row: Row) -> None:
        self._unsorted.append(row)
        if len(self._unsorted) >= RUN_ROWS:
            self._spill()

    def __iter__(self) -> Iterator[Row]:
        self._spill()
        while (excess := len(self._runs) - MAX_MERGED_RUNS) > 0:
            count = min(excess + 1, MAX_MERGED_RUNS)
            oldest, self._runs = self._runs[:count], self._runs[count:]
            self._write_run(chain.from_iterable(self._merge(oldest)))
        return chain.from_iterable(self._merge(self._runs))

    def _spill(self) -> None:
        if self._unsorted:
            self._unsorted.sort()
            self._write_run(self._unsorted)
            self._unsorted.clear()

    def _write_run(self, rows: Iterable[Row]) -> None:
        remaining, start = iter(rows), self._file.tell()
        try:
            while block := list(islice(remaining, BLOCK_ROWS)):
                data = marshal.dumps(block, _MARSHAL_VERSION)
                self._file.write(len(data).to_bytes(_LENGTH_BYTES, "little") + data)
            self._file.flush()
        except OSError as error:
            raise OSError(f"cannot sort the trace in {self._folder}: {error}") from error
        self._runs.append((start, self._file.tell()))

    def _read_run(self, offset: int, end: int) -> Iterator[list[Row]]:
        descriptor = self._file.fileno()
        while offset < end:
            length = int.from_bytes(os.pread(descriptor, _LENGTH_BYTES, offset), "little")
            yield marshal.loads(os.pread(descriptor, length, offset + _LENGTH_BYTES))
            offset += _LENGTH_BYTES + length

    def _merge(self, runs: list[tuple[int, int]]) -> Iterator[list[Row]]:
        """Yield the runs' rows in order, in lists.

        Blocks are taken in order of their first rows. So the rows up to the newest block's first can be yielded:
        no later block has a smaller one.
        """
        pending: list[Row] = []
        sort_at = 0
        for block in heapq.merge(*(self._read_run(*run) for run in runs), key=itemgetter(0)):
            pending += block
            if len(pending) >= sort_at:
                pending.sort()
                done = bisect_right(pending, block[0])
                yield pending[:done]
                del pending[:done]
                sort_at = 2 * len(pending)  # so that a row is not sorted again for every block that it waits through
        pending.sort()
        yield pending
