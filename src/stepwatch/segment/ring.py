"""A rank's newest steps, from its segment. They stay packed until used, because most rules need only the last."""

import struct
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import starmap
from typing import Any, overload

from stepwatch.segment.layout import CHECKSUM, RING_AT, RING_STEPS, SEALED_STEP, STEP, STEP_SIZE, StepRecord, seal
from stepwatch.wire import LARGEST, SMALL_TOP_BYTES

_COUNT = struct.Struct(f"<Q{STEP.size - 8}x")  # a step's first field
_TOP_BYTES_AT = range(15, STEP.size, 8)  # of the step's number and of its doubles
_ALL_BODIES = struct.Struct(f"{STEP.size}s{CHECKSUM.size}x" * RING_STEPS)
# The CRC of entries that each end with their own CRC is a constant, so one call checks a whole ring.
_CHECKSUM_OF_INTACT_RING = zlib.crc32(seal(bytes(STEP.size)) * RING_STEPS)
_step_record = partial(tuple.__new__, StepRecord)  # like `_make`, but faster


def _plausible_steps(packed: bytes) -> list[StepRecord]:
    """Unpack steps, oldest first, without those that hold impossible numbers."""
    # A NaN fails the second comparison.
    return [_step_record(step) for step in sorted(STEP.iter_unpack(packed)) if min(step) >= 0 and sum(step) < LARGEST]


@lru_cache(maxsize=16)
def _column_reader(name: str, steps: int) -> struct.Struct:
    codes, index = STEP.format[1:], StepRecord._fields.index(name)
    before, own = struct.calcsize(f"<{codes[:index]}"), struct.calcsize(f"<{codes[index]}")
    return struct.Struct("<" + f"{before}x{codes[index]}{STEP.size - before - own}x" * steps)


@dataclass(frozen=True)
class Ring(Sequence[StepRecord]):
    """Steps whose numbers are all plausible, oldest first."""

    packed: bytes = b""

    @classmethod
    def of(cls, steps: Sequence[StepRecord]) -> "Ring":
        return steps if isinstance(steps, Ring) else cls(b"".join(starmap(STEP.pack, steps)))

    @classmethod
    def from_segment(cls, mapped: bytes) -> "Ring":
        """Take the steps whose checksums match from a segment's mapped part."""
        sealed = mapped[RING_AT : RING_AT + RING_STEPS * STEP_SIZE]
        if zlib.crc32(sealed) == _CHECKSUM_OF_INTACT_RING:
            intact = list(_ALL_BODIES.unpack(sealed))
        else:
            intact = [body for body, checksum in SEALED_STEP.iter_unpack(sealed) if zlib.crc32(body) == checksum]
        return cls._checked(b"".join(sorted(intact, key=_COUNT.unpack)))

    def to_wire(self, binary: bytearray) -> object:
        start = len(binary)
        binary += self.packed
        return [start, len(binary)]

    @classmethod
    def from_wire(cls, value: Any, binary: bytes) -> "Ring":
        start, end = value
        if not 0 <= start <= end <= min(len(binary), start + RING_STEPS * STEP.size) or (end - start) % STEP.size:
            raise ValueError("a rank's steps are out of bounds")
        counts = list(_COUNT.iter_unpack(packed := binary[start:end]))
        return cls._checked(packed) if counts == sorted(counts) else cls.of(_plausible_steps(packed))

    @classmethod
    def _checked(cls, ordered: bytes) -> "Ring":
        """Leave out the steps with impossible numbers. Usually the top bytes alone show that there are none."""
        if any(ordered[at :: STEP.size].translate(None, SMALL_TOP_BYTES) for at in _TOP_BYTES_AT):
            return cls.of(_plausible_steps(ordered))
        return cls(ordered)

    def column(self, name: str) -> Sequence[Any]:
        """Return one field of every step. This is many times faster than unpacking the steps."""
        return _column_reader(name, len(self)).unpack(self.packed)

    def newest(self, count: int) -> "Ring":
        return Ring(self.packed[max(len(self) - count, 0) * STEP.size :])

    def __len__(self) -> int:
        return len(self.packed) // STEP.size

    def __iter__(self) -> Iterator[StepRecord]:
        return iter(self._unpacked)

    @overload
    def __getitem__(self, index: int) -> StepRecord: ...
    @overload
    def __getitem__(self, index: slice) -> list[StepRecord]: ...
    def __getitem__(self, index: int | slice) -> StepRecord | list[StepRecord]:
        if isinstance(index, slice):
            return self._unpacked[index]
        return _step_record(STEP.unpack_from(self.packed, range(0, len(self.packed), STEP.size)[index]))

    @cached_property
    def _unpacked(self) -> list[StepRecord]:
        return list(map(_step_record, STEP.iter_unpack(self.packed)))
