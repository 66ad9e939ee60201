"""Which regions each thread is in, and which thread is the training thread."""

import threading
from typing import Any

from stepwatch.segment.writer import SegmentWriter
from stepwatch.torch_private import autograd_api

_REMOVAL_ATTEMPTS = 8  # a thread that shares a region object can change the chain while it is being searched


class OpenRegion:
    """A link in a thread's chain of open regions, which runs from the innermost to the outermost.

    A closed link has `outer` NO_REGION and is its own `outermost`, exactly like an open link that is in no other. So
    the hot path need not write either field for a region that is not nested. Such a link is open if it is the
    `outermost` of its thread's innermost link.
    """

    __slots__ = ("index", "name", "outer", "outermost")

    def __init__(self, name: str, index: int, outer: "OpenRegion | None" = None) -> None:
        self.name = name
        self.index = index
        self.outer: OpenRegion = outer or self  # only NO_REGION is its own outer link
        self.outermost: OpenRegion = self

    def open_seconds(self) -> float:
        """Return how long the call has been open, or 0 if its region is throttled."""
        return 0.0

    def drop_if_abandoned(self) -> None:
        """Close it without a record if an exception has kept it from being left."""


NO_REGION = OpenRegion("", 0)  # the end of every chain


class ThreadState:
    """One thread's open regions. The hot path in `spans.py` does the usual `push` and `remove` inline."""

    __slots__ = ("cursor", "innermost", "latest", "spans", "training")

    def __init__(self) -> None:
        self.innermost = NO_REGION
        # Holds the innermost region's index. The training thread's is a byte of the segment.
        self.cursor = memoryview(bytearray(1))
        self.training = False
        # The thread's cached spans. `latest` has the options and the block that the job last used for each name.
        self.spans: dict[object, Any] = {}
        self.latest: dict[str, tuple[int, float, Any]] = {}

    def open_regions(self) -> list[OpenRegion]:
        """Return the chain, innermost first."""
        found: dict[OpenRegion, None] = {}
        region = self.innermost
        # Threads that share one region object could race the chain into a loop, which must not hang the job.
        while region is not NO_REGION and region not in found:
            found[region] = None
            region = region.outer
        return list(found)

    def open_names(self) -> tuple[str, ...]:
        """Return each name once, the innermost first."""
        region = self.innermost
        if region is NO_REGION:
            return ()
        if region.outer is NO_REGION:  # the usual case
            return (region.name,)
        return tuple({each.name: None for each in self.open_regions()})

    def open_for(self, seconds: float) -> OpenRegion:
        """Return the innermost region that has been open for longer than this, or NO_REGION."""
        return next((each for each in self.open_regions() if each.open_seconds() > seconds), NO_REGION)

    def push(self, region: OpenRegion) -> None:
        outermost = region if self.innermost is NO_REGION else self.innermost.outermost
        region.outer, region.outermost, self.innermost = self.innermost, outermost, region
        self.cursor[0] = region.index

    def is_open(self, region: OpenRegion) -> bool:
        return region.outer is not NO_REGION or self.innermost.outermost is region

    def remove(self, region: OpenRegion) -> None:
        """Unlink a region wherever it is: coroutines and generators leave theirs in any order."""
        for _ in range(_REMOVAL_ATTEMPTS):
            if self.innermost is region:
                self.cursor[0] = region.outer.index
                self.innermost, region.outer, region.outermost = region.outer, NO_REGION, region
                return
            if self._remove_outer(region) or not self.is_open(region):
                return

    def _remove_outer(self, region: OpenRegion) -> bool:
        """Unlink a region that has others open inside it, and return whether it was found."""
        others, found = [each for each in self.open_regions() if each is not region], False
        for each in others:
            if each.outer is region:
                each.outer, region.outer, region.outermost, found = region.outer, NO_REGION, region, True
        if found:
            for each in others:
                each.outermost = others[-1] if each.outer is not NO_REGION else each
        return found

    def drop_abandoned(self) -> None:
        for region in self.open_regions():
            region.drop_if_abandoned()

    def set_role(self, training: bool, cursor: memoryview) -> None:
        """The cached spans are dropped, because the training thread has timers of its own."""
        cursor[0] = self.innermost.index
        self.cursor, self.training = cursor, training
        self.spans.clear()
        self.latest.clear()


class PerThread(threading.local):
    def __init__(self, threads: "Threads") -> None:
        # A checkpointed block runs again on autograd's thread, while the training thread waits in `backward()`.
        self.state: ThreadState = threads.training if autograd_api.is_device_thread() else ThreadState()
        threads.cached.latest = self.state.latest


class Threads:
    """The training thread is the one that last began a step."""

    def __init__(self, writer: SegmentWriter) -> None:
        self.training = ThreadState()
        # Each thread's `latest` blocks for `region()`, and its `step` for `step()`. This is a plain `threading.local`
        # because a subclass's attributes, such as those of `local`, are slower to read.
        self.cached = threading.local()
        self.local = PerThread(self)
        self.training_id = 0
        self.training_native_id = 0
        self._writer = writer

    def adopt_current(self) -> None:
        """Make the calling thread the training thread."""
        self.release()
        self.training_id, self.training_native_id = threading.get_ident(), threading.get_native_id()
        self.training = self.local.state
        self.training.set_role(True, self._writer.cursor)

    def release(self) -> None:
        """Cut the training thread off from the segment."""
        self.training.set_role(False, memoryview(bytearray(1)))

    def follow_segment(self) -> None:
        """Point the training thread's cursor into the segment again, after that has been recreated."""
        if self.training.training:
            self.training.cursor = self._writer.cursor
