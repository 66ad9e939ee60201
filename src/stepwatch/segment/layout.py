"""The layout of a segment, format version 1. All numbers are little-endian.

    header | cursor | position | activity | region names | ring of steps    mapped
    snapshot slot 0 | snapshot slot 1                                       written in turn

The side thread writes the activity and the snapshots, and the training thread writes the rest.

The slots are sized for the worst case, but the file is sparse: only what is written takes memory.
"""

import math
import struct
import zlib
from typing import NamedTuple

from stepwatch.segment.histogram import BUCKETS

MAGIC = b"STEPWTCH"
VERSION = 1
SUFFIX = ".segment"
HEADER = struct.Struct("<8sI")
CHECKSUM = struct.Struct("<I")

# The index of the training thread's innermost region, or 0. It is one byte, so a reader never sees half a write.
CURSOR_AT = 64
# 1 while that thread waits for other ranks.
WAITING_AT = CURSOR_AT + 1
# Whether the step in the position is a real one. Integrations open each step as the one before ends.
STAGE_AT = CURSOR_AT + 2
CONFIRMED = 0
OPENED_AHEAD = 1  # nothing has been fetched or computed for it yet
OUT_OF_DATA = 2  # the latest fetch reached the end of its loader

# The step in progress (or NO_STEP), and the monotonic time of the last progress (or infinity during
# an expected pause). The pair is written twice: if the copies differ, the reader caught a write in progress.
POSITION = struct.Struct("<qdqd")
POSITION_AT = 128
NO_STEP = -1

# The monotonic time at which the side thread last saw the training thread active, also written twice.
# It is 0 in the segments of earlier releases.
ACTIVITY = struct.Struct("<dd")
ACTIVITY_AT = POSITION_AT + POSITION.size

# The region names: one checksummed entry per region index, starting at 1.
MAX_REGIONS = 135
NAME_BYTES = 240
NAME = struct.Struct(f"<H{NAME_BYTES}s")
NAME_SIZE = NAME.size + CHECKSUM.size
NAMES_AT = 256


class StepRecord(NamedTuple):
    """One finished step, with the totals up to and including it."""

    steps: int
    number: int
    seconds: float
    ended: float  # monotonic time
    timestamp: float  # wall-clock time
    total_seconds: float
    tokens: float
    samples: float
    flops: float
    captured: int  # 1 if a capture slowed this step down


STEP = struct.Struct("<QqdddddddI")
STEP_SIZE = STEP.size + CHECKSUM.size
SEALED_STEP = struct.Struct(f"<{STEP.size}sI")
RING_STEPS = 256
RING_AT = NAMES_AT + MAX_REGIONS * NAME_SIZE
MAPPED_SIZE = 14 * 4096
assert RING_AT + RING_STEPS * STEP_SIZE <= MAPPED_SIZE

# A slot holds a generation number, a length, the snapshot, and a checksum of all three.
SLOT = struct.Struct("<QI")
SLOT_SIZE = 2 * (MAX_REGIONS + 1) * BUCKETS * 8 + 512 * 1024
SIZE = MAPPED_SIZE + 2 * SLOT_SIZE


def slot_at(generation: int) -> int:
    return MAPPED_SIZE + generation % 2 * SLOT_SIZE


def seal(body: bytes) -> bytes:
    """Append a checksum."""
    return body + CHECKSUM.pack(zlib.crc32(body))


def unseal(sealed: bytes) -> bytes | None:
    """Check and remove the checksum. Return None if the data is half written or was never written."""
    body = sealed[: -CHECKSUM.size]
    return body if body and sealed[-CHECKSUM.size :] == CHECKSUM.pack(zlib.crc32(body)) else None


def last_activity(mapped: bytes) -> float | None:
    """Return the monotonic time of the rank's last activity or step boundary, or None if it is not known."""
    step, since, *copy = POSITION.unpack_from(mapped, POSITION_AT)
    active_at, active_at_copy = ACTIVITY.unpack_from(mapped, ACTIVITY_AT)
    if [step, since] != copy or active_at != active_at_copy:
        return None
    return max((each for each in (since, active_at) if 0 < each < math.inf), default=None)


def read_name(mapped: bytes, index: int) -> str | None:
    if not 1 <= index <= MAX_REGIONS:
        return None
    offset = NAMES_AT + (index - 1) * NAME_SIZE
    if (body := unseal(mapped[offset : offset + NAME_SIZE])) is None:
        return None
    length, name = NAME.unpack(body)
    return str(name[:length].decode(errors="replace"))
