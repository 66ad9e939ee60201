"""Reads segments. It takes no locks, so it never blocks a rank; checksums reject half-written records."""

import math
import os
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from stepwatch import locks
from stepwatch.formatting import describe
from stepwatch.log import reraise_if_from_signal_handler
from stepwatch.segment import layout, recent
from stepwatch.segment.layout import StepRecord
from stepwatch.segment.ring import Ring
from stepwatch.segment.snapshot import Identity, Snapshot, Timing, decode

# Ranks publish every 2 s. A snapshot this old means that the side thread cannot run, for example because another
# thread holds the GIL.
_STALE_S = 3.5
_READ_ATTEMPTS = 20


class SegmentError(Exception):
    """The file is not a segment that this version can read."""


@dataclass(frozen=True, kw_only=True)
class RankView:
    """The contents of one rank's segment at the time of reading."""

    path: Path
    snapshot: Snapshot
    ring: Sequence[StepRecord]  # the newest steps, oldest first
    holder: int | None  # the rank's pid; 0 if it is in another pid namespace; None once the process is gone
    open_step: int | None  # None between steps, which includes a step that was opened ahead and has not got going
    region: str | None
    idle_seconds: float  # since the last activity
    modified: float  # the file's modification time, on the wall clock
    now: float  # the monotonic time of reading
    paused: bool  # in an expected pause, such as a checkpoint
    waiting: bool  # waiting for other ranks
    out_of_data: bool = False  # its latest fetch reached the end of the loader

    @classmethod
    def of(cls, snapshot: Snapshot) -> "RankView":
        """Build the view of a rank that has ended, from its last snapshot alone."""
        return cls(
            path=Path(),
            snapshot=snapshot,
            ring=[],
            holder=None,
            open_step=None,
            region=None,
            idle_seconds=0.0,
            modified=time.time(),
            now=snapshot.taken,
            paused=False,
            waiting=False,
        )

    @property
    def identity(self) -> Identity:
        return self.snapshot.identity

    @property
    def alive(self) -> bool:
        return self.holder is not None and self.snapshot.ended is None

    @property
    def silent_seconds(self) -> float:
        """How long the side thread has been unable to publish, or 0 if it is keeping up."""
        return silence if (silence := self.now - self.snapshot.taken) > _STALE_S else 0.0

    @property
    def step(self) -> int | None:
        """The step in progress, else the last one finished."""
        if self.open_step is not None:
            return self.open_step
        finished = self.ring or self.snapshot.breakdown.history.points()
        return int(finished[-1].number) if finished else None

    @property
    def step_clock(self) -> str:
        """The clock that views show step time on. On a device, the host's may be only the time to launch the work."""
        return "device" if self.snapshot.device and self.snapshot.device.recent else "host"

    def recent_stats(self, clock: str | None = None) -> dict[str, float]:
        """Return the quantiles of the recent steps' time, by default on `step_clock`."""
        if (clock or self.step_clock) == "host":
            return recent.step_stats(self.ring)
        return self.snapshot.device.recent if self.snapshot.device else {}


def read_segment(path: Path) -> RankView:
    """Read one segment. Raises FileNotFoundError if it is gone, and SegmentError if it is unreadable."""
    try:
        with locks.borrow(path) as descriptor:
            # Check the lock first. In the other order, a rank that finishes in between would look dead.
            holder = locks.holder(descriptor)
            _check_header(descriptor)
            snapshot = _read_snapshot(descriptor)
            mapped = os.pread(descriptor, layout.MAPPED_SIZE, 0).ljust(layout.MAPPED_SIZE, b"\0")
            modified = os.fstat(descriptor).st_mtime
    except FileNotFoundError:
        raise
    except OSError as error:
        reraise_if_from_signal_handler(error)
        raise SegmentError(describe(error)) from None

    now = time.monotonic()
    ring = Ring.from_segment(mapped)
    if ring and (holder is None or now - snapshot.taken > _STALE_S):
        _add_unpublished_steps(snapshot, ring[-1])
    step, since, *copy = layout.POSITION.unpack_from(mapped, layout.POSITION_AT)
    intact = [step, since] == copy
    region, stage = layout.read_name(mapped, mapped[layout.CURSOR_AT]), mapped[layout.STAGE_AT]
    in_step = stage == layout.CONFIRMED or (region == "data" and since != math.inf)
    return RankView(
        path=path,
        snapshot=snapshot,
        ring=ring,
        holder=holder,
        open_step=step if intact and in_step and step >= 0 else None,
        region=region,
        idle_seconds=max(now - (layout.last_activity(mapped) or now), 0.0),
        modified=modified,
        now=now,
        paused=intact and since == math.inf,
        waiting=mapped[layout.WAITING_AT] == 1,
        out_of_data=stage == layout.OUT_OF_DATA,
    )


def _check_header(descriptor: int) -> None:
    header = os.pread(descriptor, layout.HEADER.size, 0).ljust(layout.HEADER.size, b"\0")
    magic, version = layout.HEADER.unpack(header)
    if magic != layout.MAGIC:
        raise SegmentError("not a stepwatch segment")
    if version != layout.VERSION:
        raise SegmentError(f"format version {version}, but this stepwatch reads {layout.VERSION}")
    if os.fstat(descriptor).st_size != layout.SIZE:
        raise SegmentError("cut short")


def _read_snapshot(descriptor: int) -> Snapshot:
    for _ in range(_READ_ATTEMPTS):
        slots = []
        for offset in (layout.slot_at(0), layout.slot_at(1)):
            head = os.pread(descriptor, layout.SLOT.size, offset).ljust(layout.SLOT.size, b"\0")
            generation, length = layout.SLOT.unpack(head)
            slots.append((generation, length, offset, head))
        for _, length, offset, head in sorted(slots, reverse=True):
            size = layout.SLOT.size + length + layout.CHECKSUM.size
            body = layout.unseal(os.pread(descriptor, size, offset)) if size <= layout.SLOT_SIZE else None
            if body and body.startswith(head):
                try:
                    return decode(body[layout.SLOT.size :])
                except ValueError as error:
                    reraise_if_from_signal_handler(error)
                    raise SegmentError(f"malformed snapshot: {error}") from None
    raise SegmentError("no whole snapshot")


def _add_unpublished_steps(snapshot: Snapshot, last: StepRecord) -> None:
    """Add the steps that the side thread has not published, so that their count stays exact.

    Call this only for a stale snapshot. In a fresh one, the steps and regions agree with each other as they are.
    """
    if last.steps > snapshot.steps.calls:
        snapshot.steps.calls = last.steps
        snapshot.steps.clocks.setdefault("host", Timing()).seconds = last.total_seconds
        for name in ("tokens", "samples", "flops"):
            if (total := getattr(last, name)) > snapshot.work.get(name, 0.0):
                snapshot.work[name] = total


def segment_paths(folder: Path) -> list[Path]:
    try:
        return sorted(folder / name for name in os.listdir(folder) if name.endswith(layout.SUFFIX))
    except OSError as error:
        reraise_if_from_signal_handler(error)
        return []


def read_folder(folder: Path) -> tuple[list[RankView], dict[Path, str]]:
    """Return every rank in a runtime folder, and the reason for each segment that was skipped."""
    views, skipped = [], {}
    for path in segment_paths(folder):
        try:
            views.append(read_segment(path))
        except FileNotFoundError as error:
            reraise_if_from_signal_handler(error)
        except SegmentError as error:
            skipped[path] = str(error)
    return views, skipped


def live_ranks(folders: Iterable[Path]) -> list[RankView]:
    return [view for folder in folders for view in read_folder(folder)[0] if view.alive]


def newest_of_each_rank(views: list[RankView]) -> list[RankView]:
    """Keep one view per run and rank. After a restart there can be several: prefer a live one, then the newest."""
    ordered = sorted(views, key=lambda view: (view.alive, view.identity.started))
    chosen = {(view.identity.run, view.identity.rank): view for view in ordered}
    return [chosen[key] for key in sorted(chosen)]
