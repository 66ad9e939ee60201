"""A fixed-size histogram of durations, from 1 µs to 9 hours, whose quantiles are within 1%."""

import math
from array import array
from bisect import bisect_left, bisect_right
from itertools import accumulate
from typing import Any

from stepwatch import wire

# With 36 buckets per doubling, every value is within 0.97% of its bucket's middle. The coarser buckets
# that are exported to Prometheus are whole multiples of these.
PER_DOUBLING = 36
_LOWEST_EXPONENT = -20
_HIGHEST_EXPONENT = 15

# Upper edges, inclusive. They are rounded so that a `le` label states its edge exactly.
EDGES = [
    float(f"{2 ** (index / PER_DOUBLING):.6g}")
    for index in range(_LOWEST_EXPONENT * PER_DOUBLING, _HIGHEST_EXPONENT * PER_DOUBLING + 1)
]
BUCKETS = len(EDGES) + 1
_SORT_CHUNK = 1024  # adding values costs least per value at about this size


def edge_indexes(low: int, high: int, per_doubling: int) -> range:
    """Return the indexes in EDGES of the edges from 2**low to 2**high seconds."""
    first, last = (low - _LOWEST_EXPONENT) * PER_DOUBLING, (high - _LOWEST_EXPONENT) * PER_DOUBLING
    return range(first, last + 1, PER_DOUBLING // per_doubling)


def nearest_rank(count: int, quantile: float) -> int:
    """Return a quantile's position among `count` sorted values, counting from 1."""
    return min(count, max(1, math.ceil(count * quantile - 1e-9)))


class Histogram:
    """Counts durations in the buckets of EDGES. It stores only the range of buckets that is in use."""

    __slots__ = ("counts", "first", "sum")

    def __init__(self, first: int = 0, counts: bytes = b"", total: float = 0.0) -> None:
        self.first = first
        self.counts = array("Q", counts)
        self.sum = total

    def to_wire(self, binary: bytearray) -> object:
        start = len(binary)
        binary.extend(self.counts.tobytes())
        return [self.first, start, len(binary), self.sum]

    @classmethod
    def from_wire(cls, value: Any, binary: bytes) -> "Histogram":
        first, start, end, total = value
        if not (type(first) is int and first >= 0 and type(total) is float and wire.SMALLEST <= total < wire.LARGEST):
            first, total = wire.decode(int, first), wire.decode(float, total)
        histogram = cls(first, binary[start:end], total)
        if first + len(histogram.counts) > BUCKETS or 8 * len(histogram.counts) != end - start:
            raise ValueError("a histogram is out of bounds")
        return histogram

    @property
    def count(self) -> int:
        return sum(self.counts)

    def add(self, seconds: list[float], total: float | None = None) -> None:
        """Add values. A caller that has their `total` can save a pass over them."""
        self.sum += sum(seconds) if total is None else total
        for start in range(0, len(seconds), _SORT_CHUNK):
            chunk = seconds[start : start + _SORT_CHUNK]
            chunk.sort()
            self._count_sorted(chunk)

    def _count_sorted(self, seconds: list[float]) -> None:
        """This takes two searches per bucket, instead of one per value."""
        low, high = bisect_left(EDGES, seconds[0]), bisect_left(EDGES, seconds[-1])
        if not self.first <= low <= high < self.first + len(self.counts):
            self._extend_to(low, high)
        counts, first, position = self.counts, self.first, 0
        while (bucket := bisect_left(EDGES, seconds[position], low, high)) < high:
            end = bisect_right(seconds, EDGES[bucket], position)
            counts[bucket - first] += end - position
            position = end
        counts[high - first] += len(seconds) - position

    def _extend_to(self, low: int, high: int) -> None:
        if not self.counts:
            self.first = low
        if low < self.first:
            self.counts = array("Q", bytes(8 * (self.first - low))) + self.counts
            self.first = low
        self.counts.frombytes(bytes(8 * max(0, high + 1 - self.first - len(self.counts))))

    def quantile(self, quantile: float) -> float | None:
        """Estimate a quantile. Return None if there are no values, or if it lies past the last edge."""
        running = list(accumulate(self.counts))
        if not running or not running[-1]:
            return None
        bucket = self.first + bisect_left(running, nearest_rank(running[-1], quantile))
        if bucket == len(EDGES):
            return None
        low, high = EDGES[max(bucket - 1, 0)], EDGES[bucket]
        return 2 * low * high / (low + high)

    def cumulative(self, indexes: range) -> list[int]:
        """Return the number of values up to each of the given edges, followed by the total count."""
        running = [0, *accumulate(self.counts)]
        last = len(self.counts)
        return [running[min(max(index + 1 - self.first, 0), last)] for index in indexes] + [running[-1]]
