"""What the training thread is doing. Only `StepState` changes that, or writes it to the segment."""

import enum
import math
from typing import NamedTuple

from stepwatch.sampler.excluded_time import AFTER_TRAINING, ExcludedTime
from stepwatch.sampler.threads import NO_REGION
from stepwatch.segment.layout import CONFIRMED, NO_STEP, OUT_OF_DATA, POSITION, POSITION_AT, STAGE_AT
from stepwatch.segment.writer import SegmentWriter


class Phase(enum.Enum):
    IDLE = enum.auto()  # between steps
    STEPPING = enum.auto()
    PAUSED = enum.auto()  # in `eval` or `checkpoint`, inside a step or between two
    FINISHED = enum.auto()  # a trainer has finished, so no further step is expected
    CLOSED = enum.auto()  # stepwatch has stopped


# Reading an enum member costs as much as reading the clock.
IDLE = Phase.IDLE
STEPPING = Phase.STEPPING
_pack_position = POSITION.pack_into  # the usual step does `set_position` inline


class StepOwner:
    """Whatever opened the step. It alone may end it."""

    __slots__ = ()
    opens_ahead = False  # it opens each step as the one before ends, so its last one is not a real step
    is_guessing = False  # it only infers where steps are, so it gives way to any other owner

    def is_abandoned(self) -> bool:
        """Return whether an exception has kept it from ending its step."""
        return False

    def at_close(self) -> None:
        """Called as stepwatch stops: the last chance to end a step that was opened ahead."""


class Pause(NamedTuple):
    owner: object  # the region call that began it, which alone may end it
    kind: str
    since: float


class Detail:
    """Says whether region calls need device events or spans in a trace, and so must leave the hot path."""

    __slots__ = ("needed", "usual_outer")

    def __init__(self) -> None:
        self.set(False)

    def set(self, needed: bool) -> None:
        # `innermost is usual_outer` then tests two things at once: no detail is needed, and no region is open.
        self.needed, self.usual_outer = needed, None if needed else NO_REGION


class StepState:
    """The phase follows from the open step, the pause and the end of training, and is recomputed when they change.

    Each change is made in one statement, so an exception cannot leave half of one. All times are monotonic.
    """

    def __init__(self, writer: SegmentWriter) -> None:
        self.phase = IDLE
        self.capturing = False  # the profiler is on
        self.region_detail = Detail()
        self.data_detail = Detail()  # `data` gets device events in more steps than other regions
        self.owner: StepOwner | None = None
        self.open_number = NO_STEP
        self.stage = CONFIRMED  # see `layout.STAGE_AT`
        self.pause: Pause | None = None
        self.pauses_ended: dict[str, int] = {}  # by kind
        # Totals of the finished steps.
        self.count = 0
        self.seconds = 0.0
        self.last_number = 0
        self.activity = 0  # how often hooks have reported activity that opens no region
        self.excluded = ExcludedTime(lambda: self.count)
        self._started = 0.0  # of the open step, moved forward by the length of each pause in it
        self._training_finished = False
        self._writer = writer

    def begin_step(self, owner: StepOwner, number: int, at: float) -> None:
        if self.phase is IDLE:  # the usual case of what follows
            self.owner, self.open_number, self._started, self.phase = owner, number, at, STEPPING
            _pack_position(self._writer.mapped, POSITION_AT, number, at, number, at)
        else:
            self.owner, self.open_number, self._started, self._training_finished = owner, number, at, False
            self.refresh(at)

    def record_activity(self) -> None:
        """Show that the training thread is not stalled. For a fetch or a forward pass that is not timed."""
        self.activity += 1

    def confirm_step(self) -> None:
        """Show that a step which was opened ahead is a real one, because a batch or a pass has been seen for it."""
        if self.stage and self.pause is None:
            self.set_stage(CONFIRMED)

    def record_end_of_data(self) -> None:
        """The training loader has no more batches, so a step that was opened ahead may never happen."""
        if self.pause is None and (self.owner is None or self.owner.opens_ahead):
            self.set_stage(OUT_OF_DATA)

    def set_stage(self, stage: int) -> None:
        self.stage, self._writer.mapped[STAGE_AT] = stage, stage

    def renumber(self, number: int) -> None:
        self.open_number = number

    def end_step(self, at: float) -> float:
        """Count the open step. Returns how long it took, less any pauses."""
        started, pause = self._started, self.pause
        # A step can end during a pause: either the pause outlasts it, or the whole step lies inside the pause.
        ended = at if pause is None or pause.since < started else pause.since
        seconds = ended - started if ended > started else 0.0
        self.owner, self.count, self.last_number = None, self.count + 1, self.open_number
        self.seconds += seconds
        if self.phase is STEPPING:  # the usual case of `refresh`
            self.phase = IDLE
            _pack_position(self._writer.mapped, POSITION_AT, NO_STEP, at, NO_STEP, at)
        else:
            self.refresh(at)
        return seconds

    def cancel_step(self, at: float) -> None:
        self.owner = None
        self.refresh(at)

    def begin_pause(self, owner: object, kind: str, at: float) -> None:
        self.pause = pause = Pause(owner, kind, max(at, self._started))
        self.refresh(pause.since)

    def end_pause(self, at: float, now: float) -> float:
        """End the pause at `at`, which may be in the past. Returns how long it lasted."""
        since = self.pause.since if self.pause else at
        if self.pause:
            self.pauses_ended[self.pause.kind] = self.pauses_ended.get(self.pause.kind, 0) + 1
        seconds = max(at - since, 0.0)
        self.pause, self._started = None, self._started + (seconds if since >= self._started else 0.0)
        self.excluded.switch(None, at)
        self.refresh(now)
        return seconds

    def finish_training(self, now: float) -> None:
        self._training_finished = True
        self.refresh(now)

    def close(self) -> None:
        """The segment keeps its last position, which shows where the rank ended."""
        self.owner, self.phase, self.capturing = None, Phase.CLOSED, False
        self.region_detail.set(False)
        self.data_detail.set(False)

    def set_detail(self, capturing: bool, device_regions: bool, device_data: bool) -> None:
        if self.phase is not Phase.CLOSED:
            self.capturing = capturing
            if self.region_detail.needed != (capturing or device_regions):
                self.region_detail.set(capturing or device_regions)
            if self.data_detail.needed != (capturing or device_data):
                self.data_detail.set(capturing or device_data)

    def announce_delay(self, number: int) -> None:
        """Show an expected pause until the next change, while the profiler starts or stops."""
        self._writer.set_position(number, math.inf)

    def refresh(self, now: float) -> None:
        """Recompute the phase, and bring the excluded time and the segment in line with it."""
        if self.phase is Phase.CLOSED:
            return
        if self.pause:
            self.phase, excluded = Phase.PAUSED, self.pause.kind
        elif self._training_finished:
            self.phase, excluded = Phase.FINISHED, AFTER_TRAINING
        else:
            self.phase, excluded = IDLE if self.owner is None else STEPPING, None
        self.excluded.switch(excluded, now)
        number = NO_STEP if self.owner is None else self.open_number
        self._writer.set_position(number, math.inf if excluded else now)
