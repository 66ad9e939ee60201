"""The training thread's time that does not count toward any step."""

from collections.abc import Callable
from typing import NamedTuple

AFTER_TRAINING = "after_training"  # from a trainer's end to the next step, if there is one
_KINDS = ("eval", "checkpoint", "capture", AFTER_TRAINING)


class _State(NamedTuple):
    totals: dict[str, float]
    current: str | None  # the kind of the period in progress
    since: float


class ExcludedTime:
    """Seconds by kind. One period at a time is in progress. Any thread may read the totals."""

    def __init__(self, step_count: Callable[[], int]) -> None:
        self.last_ended = 0.0  # monotonic time at which the last excluded period ended
        self._step_count = step_count
        self._state = _State(dict.fromkeys(_KINDS, 0.0), None, 0.0)  # replaced whole, so never seen half changed
        self._at_step = (0, self._state.totals)
        self._last_active: Callable[[], float | None] = lambda: None

    def follow(self, last_active: Callable[[], float | None]) -> None:
        """While a period is only inferred, `last_active` returns the time at which it may turn out to have ended."""
        self._last_active = last_active

    def certain_totals(self, now: float) -> dict[str, float]:
        """Return the totals without the end of an inferred evaluation, which may turn out to be training."""
        return self.totals(min(self._last_active() or now, now))

    def totals(self, now: float) -> dict[str, float]:
        totals, current, since = self._state
        return totals if current is None else totals | {current: totals[current] + max(now - since, 0.0)}

    def totals_at_last_step(self) -> dict[str, float]:
        steps, totals = self._at_step
        return totals if steps == self._step_count() else self._state.totals

    def switch(self, kind: str | None, at: float) -> None:
        """End the period in progress, and begin one of `kind` unless that is None."""
        if (current := self._state.current) != kind:
            self._replace(_State(self.totals(at), kind, at))
            if current:
                self.last_ended = at

    def add(self, kind: str, seconds: float) -> None:
        """Add time that is over, unless a period in progress covers it."""
        totals, current, _ = self._state
        if current is None:
            self._replace(_State(totals | {kind: totals[kind] + seconds}, None, 0.0))

    def _replace(self, state: _State) -> None:
        self._at_step = (self._step_count(), self.totals_at_last_step())
        self._state = state
