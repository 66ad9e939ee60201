"""Sleeping between ticks. With cold caches, waking a thread costs more than the work that it then does."""

import math
import struct
import threading
import time
from zlib import crc32

from stepwatch.log import suppress

# For this long, ranks and daemons publish and poll twice as often, since people watch a job as it starts.
EAGER_S = 30.0
_JITTER_S = 0.1
_SWEEP_S = 0.5
_SWEEP_PERIOD_S = 10.7


def until_tick(period: float) -> float:
    """Return the seconds until the next tick. There is one for each multiple of `period`, a little after it.

    Threads that wake together share warm caches. Ranks that wake together delay the same step, not one step each.
    """
    now = time.monotonic()
    count = math.floor((now - _SWEEP_S - _JITTER_S) / period)
    while (left := count * period + _delay(count * period) - now) <= period / 10:
        count += 1
    return left


def _delay(instant: float) -> float:
    """Return how long the tick for an instant is put off, which is the same in every thread and process.

    Evenly spaced ticks would always find steps of a round length at the same place. The jitter prevents that for short
    steps, and the slow sweep for long ones.
    """
    sweep = abs(instant / _SWEEP_PERIOD_S % 1 * 2 - 1)
    return _SWEEP_S * sweep + _JITTER_S * crc32(struct.pack("d", instant)) / 2**32


class Sleeper:
    """One thread's sleep, which others can cut short. It is cheaper than an Event."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lock.acquire()

    def sleep(self, seconds: float) -> None:
        self._lock.acquire(timeout=seconds)

    def wake(self) -> None:
        """End the current sleep, or else the next one."""
        with suppress(RuntimeError):
            self._lock.release()
