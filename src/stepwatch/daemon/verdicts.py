"""Tells each idle rank whether its idle time is a stall. That depends on its peers, which only the daemon reads."""

import contextlib
import os
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from stepwatch import locks
from stepwatch.diagnose.stall_limits import MIN_IDLE_S, idle_after
from stepwatch.diagnose.state import current_stall_info, in_expected_pause, rank_state
from stepwatch.runtime import mailbox
from stepwatch.runtime.messages import IdleVerdict
from stepwatch.segment import layout
from stepwatch.segment.reader import RankView

_ROUNDING_S = 1e-4  # two computed times that are this close are the same instant


@dataclass(frozen=True)
class _Posted:
    idle_since: float  # monotonic
    goodput_part: str | None


class VerdictPoster:
    """Posts the first verdict of each idle period to the rank's mailbox, and after that only changes."""

    def __init__(self) -> None:
        self._posted: dict[Path, _Posted] = {}

    def post(self, ranks: Sequence[RankView]) -> None:
        live = {view.path: view for view in ranks if view.alive}
        self._posted = {path: posted for path, posted in self._posted.items() if path in live}
        for view in live.values():
            # A rank whose threads are blocked gets a verdict too, and reads it once they run again.
            if view.idle_seconds and (
                current_stall_info(view) or min(view.silent_seconds, view.idle_seconds) > MIN_IDLE_S
            ):
                self._post_if_new(view, _goodput_part(view, ranks))

    def _post_if_new(self, view: RankView, part: str | None) -> None:
        idle_since, last = view.now - view.idle_seconds, self._posted.get(view.path)
        if last and abs(last.idle_since - idle_since) < _ROUNDING_S and last.goodput_part == part:
            return
        with contextlib.suppress(OSError):  # the folder is full or gone; the next call tries again
            mailbox.post(view.path, IdleVerdict(judged_at=view.now, goodput_part=part))
            self._posted[view.path] = _Posted(idle_since, part)


def _goodput_part(view: RankView, ranks: Sequence[RankView]) -> str | None:
    if rank_state(view, ranks) == "stalled":
        return "stall"
    return "other" if in_expected_pause(view, ranks) else None


class IdlenessCheck:
    """Tells whether a rank has become idle since a reading, at far less cost than another reading.

    It reads only the head of a segment, and only once the rank's last known activity is old enough for it to be idle.
    """

    def __init__(self, ranks: Sequence[RankView]) -> None:
        self.ranks = ranks
        self._active_at = {view.path: view.now - view.idle_seconds for view in ranks if view.alive}

    def any_idle(self, now: float) -> bool:
        return any(view.snapshot.stall_info or self._is_idle(view, now) for view in self.ranks if view.alive)

    def _is_idle(self, view: RankView, now: float) -> bool:
        shortest = idle_after(0.0, view.identity.stall_s)
        if now - self._active_at[view.path] <= shortest:
            return False
        try:
            with locks.borrow(view.path) as descriptor:
                active_at = layout.last_activity(os.pread(descriptor, layout.NAMES_AT, 0))
        except (OSError, struct.error):
            return False
        if active_at is None:
            return False
        self._active_at[view.path] = active_at
        quiet = now - active_at
        # The cheap test comes first, because the second needs the step times.
        return quiet > shortest and quiet > idle_after(view.recent_stats("host").get("p50", 0.0), view.identity.stall_s)
