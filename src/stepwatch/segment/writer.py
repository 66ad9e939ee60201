"""Writes a rank's segment."""

import contextlib
import ctypes
import errno
import mmap
import os
import weakref
from pathlib import Path
from typing import Any
from zlib import crc32

from stepwatch.files import replacing
from stepwatch.locks import LockFile
from stepwatch.segment import layout
from stepwatch.segment.ring import Ring

_RING_OFFSETS = [layout.RING_AT + index * layout.STEP_SIZE for index in range(layout.RING_STEPS)]
_pack_step = layout.STEP.pack
_seal_step_into = layout.SEALED_STEP.pack_into


def _write_all(descriptor: int, data: bytes, offset: int) -> None:
    if os.pwrite(descriptor, data, offset) < len(data):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def _map(descriptor: int, size: int) -> memoryview:
    """Map a file until the last view of it is freed.

    `mmap.mmap` would keep a duplicate of the descriptor and close that number when it is freed, even if the job has
    closed it and reused the number by then.
    """
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    length, access = ctypes.c_size_t(size), mmap.PROT_READ | mmap.PROT_WRITE
    address = libc.mmap(None, length, access, mmap.MAP_SHARED, descriptor, ctypes.c_int64(0))
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    memory = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(memory, libc.munmap, ctypes.c_void_p(address), length).atexit = False
    return memoryview(memory).cast("B")


class SegmentWriter:
    """Writes to private memory until `attach` succeeds, so the hot path never has to check for a file."""

    def __init__(self) -> None:
        self._file: LockFile | None = None
        self._generation = 0
        self.names: list[str] = []
        self._use(memoryview(bytearray(layout.MAPPED_SIZE)))
        layout.HEADER.pack_into(self.mapped, 0, layout.MAGIC, layout.VERSION)
        self.set_position(layout.NO_STEP, 0.0)

    def _use(self, mapped: memoryview) -> None:
        self.mapped = mapped
        self.cursor = mapped[layout.CURSOR_AT : layout.CURSOR_AT + 1]

    @property
    def attached(self) -> bool:
        # Taking the lock again restores it if the job has opened and closed the file, which drops our lock.
        return self._file is not None and self._file.in_place() and self._file.acquire()

    def attach(self, path: Path, snapshot: bytes) -> None:
        """Create the file, complete and locked, and write to it from now on. Raises OSError."""
        with replacing(path) as temporary:
            file = LockFile(temporary)
            try:
                # Writing reserves the pages. A store to an unbacked page of a full tmpfs is a SIGBUS.
                _write_all(file.descriptor, bytes(self.mapped), 0)
                os.ftruncate(file.descriptor, layout.SIZE)
                self._write_snapshot(file, snapshot)
                mapped = _map(file.descriptor, layout.MAPPED_SIZE)
                file.acquire()
            except OSError:
                file.close()
                raise
        file.moved_to(path)
        mapped[:] = self.mapped
        self._use(mapped)
        for index in range(1, len(self.names) + 1):  # another thread may have added one meanwhile
            self._write_name(index)
        previous, self._file = self._file, file
        if previous:
            previous.close()

    def detach(self) -> None:
        """Go back to private memory and give up the lock. The file stays for its readers."""
        self._use(memoryview(bytearray(self.mapped)))
        if self._file:
            with contextlib.suppress(OSError):
                self._file.close()
            self._file = None

    def publish(self, snapshot: bytes) -> None:
        """Replace the older of the two snapshots. Raises OSError, in which case the newer one stays valid."""
        if self._file and self._file.file.is_open():  # otherwise the job has closed it, and `attached` is false
            self._write_snapshot(self._file, snapshot)

    def _write_snapshot(self, file: LockFile, snapshot: bytes) -> None:
        generation = self._generation + 1
        sealed = layout.seal(layout.SLOT.pack(generation, len(snapshot)) + snapshot)
        if len(sealed) > layout.SLOT_SIZE:
            raise OSError(errno.EFBIG, os.strerror(errno.EFBIG))
        _write_all(file.descriptor, sealed, layout.slot_at(generation))
        self._generation = generation

    def add_name(self, name: str) -> int:
        """Store a region's name, and return the index that stands for it in the cursor."""
        self.names.append(name)
        self._write_name(len(self.names))
        return len(self.names)

    def _write_name(self, index: int) -> None:
        encoded = self.names[index - 1].encode()
        offset = layout.NAMES_AT + (index - 1) * layout.NAME_SIZE
        self.mapped[offset : offset + layout.NAME_SIZE] = layout.seal(layout.NAME.pack(len(encoded), encoded))

    def set_position(self, step: int, since: float) -> None:
        layout.POSITION.pack_into(self.mapped, layout.POSITION_AT, step, since, step, since)

    def set_waiting(self, waiting: bool) -> None:
        self.mapped[layout.WAITING_AT] = waiting

    def set_activity(self, at: float) -> None:
        layout.ACTIVITY.pack_into(self.mapped, layout.ACTIVITY_AT, at, at)

    def last_progress(self) -> float:
        """Return the monotonic time of the last step boundary, or infinity during an expected pause."""
        since: float = layout.POSITION.unpack_from(self.mapped, layout.POSITION_AT)[1]
        return since

    def add_step(self, record: tuple[Any, ...]) -> None:
        """`record` has a StepRecord's fields, as a plain tuple because that is three times cheaper."""
        body = _pack_step(*record)
        _seal_step_into(self.mapped, _RING_OFFSETS[record[0] % layout.RING_STEPS], body, crc32(body))

    def ring(self) -> Ring:
        return Ring.from_segment(bytes(self.mapped))
