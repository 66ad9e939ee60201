"""Finds the launches that blocked because the device's queue was full. Times are in nanoseconds."""

import heapq

QUEUE_FULL = "launch (queue full)"  # stands for the name of the runtime call in the table of waits

# CUDA's queue holds about 1,024 entries. Events take entries too, and the trace does not show when they leave it.
_FULL_LAUNCHES = 512
_BLOCKED_NS = 50_000  # a launch that does not block takes about 5 us


class LaunchQueue:
    def __init__(self) -> None:
        self._queued: list[int] = []  # a heap of the times at which the queued work will begin

    def add(self, start: int, stop: int, work_began: int) -> bool:
        """Add a runtime call that launched work, and return whether it blocked. Add the calls in order of `start`."""
        while self._queued and self._queued[0] <= start:
            heapq.heappop(self._queued)
        is_full = len(self._queued) >= _FULL_LAUNCHES
        (heapq.heappushpop if is_full else heapq.heappush)(self._queued, work_began)  # keep only the latest to begin
        return is_full and stop - start > _BLOCKED_NS
