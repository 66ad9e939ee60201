"""Times how long the rank waits for other ranks."""

from collections import defaultdict, deque
from time import perf_counter

from stepwatch.accounting.wait_audit import REPLAYED, WaitAudit
from stepwatch.log import ErrorGuard
from stepwatch.sampler.blocks import SingleUseBlock
from stepwatch.sampler.device import DeviceClock
from stepwatch.sampler.device_events import EventPair
from stepwatch.sampler.device_steps import WaitPlace
from stepwatch.sampler.step_state import StepState
from stepwatch.sampler.threads import Threads
from stepwatch.segment.step_waits import MAX_STEPS
from stepwatch.segment.writer import SegmentWriter
from stepwatch.torch_private import autograd_api

_guard = ErrorGuard("a waiting() block could not be timed ({error})")


class WaitTimer:
    """Waits nest, and only the outermost is timed. They come from the training thread, or from autograd's."""

    def __init__(self, writer: SegmentWriter, threads: Threads, state: StepState, device: DeviceClock) -> None:
        self.audit = WaitAudit()
        self.seconds: defaultdict[WaitPlace, float] = defaultdict(float)  # on the host clock
        self.by_step: deque[tuple[int, float]] = deque(maxlen=MAX_STEPS)  # each step's count, and its host seconds
        self._summed_step, self._step_seconds = 0, 0.0  # the step that is not in `by_step` yet
        self.count = 0
        self.owner: object = None  # what began the open wait
        self._writer = writer
        self._threads = threads
        self._state = state
        self._device = device
        self._place: WaitPlace | None = None  # None during a pause, whose waits are not part of any step
        self._events: EventPair | None = None
        self._in_parts = False  # only parts of the open wait get events
        self._start = 0.0
        self._step_count = 0  # when the open wait began

    @property
    def measured(self) -> bool:
        return bool(self.seconds) and self.audit.trusted

    def is_training_thread(self) -> bool:
        return self._threads.local.state.training or autograd_api.inside_backward()

    def begin(self, owner: object, on_device: bool = True, group: str = "") -> bool:
        """Returns False inside another wait. `group` is the label of the process group that is waited for."""
        if self.owner is not None and not self.drop_if_abandoned():
            return False
        self.owner, self._step_count = owner, self._state.count
        self.count += 1
        self._writer.set_waiting(True)
        if self.audit.expected is not None:
            self.audit.check(last=autograd_api.inside_backward())
        if self._state.pause is None:
            place = tuple.__new__(WaitPlace, (self._threads.training.open_names(), group))  # twice as fast
            if self._device.bound and not self.audit.unmeasured_reason:
                if self._device.is_capturing_graph():  # its replays will wait where no hook runs
                    self.audit.give_up(REPLAYED)
                elif on_device and self._device.timing_regions:
                    self._events = self._device.begin_wait(place)
            self._place, self._start = place, perf_counter()
        return True

    @property
    def has_device(self) -> bool:
        return self._device.name is not None

    @property
    def timed_stream(self) -> object:
        """The step's stream, if waits get events on it now."""
        return self._device.stream if self._device.timing_regions and not self.audit.unmeasured_reason else None

    def time_in_parts(self) -> None:
        """Give events to the parts of the open wait in which the step's stream waits."""
        self._in_parts = True
        self._device.check_current_stream()

    def begin_part(self, stream: object) -> bool:
        """`stream` is the one that is made to wait, or None for the current one."""
        if not self._in_parts or self._events or self._place is None or not self.is_training_thread():
            return False
        self._events = self._device.begin_wait(self._place, stream, may_overlap=True)
        return self._events is not None

    def end_part(self) -> None:
        events, self._events = self._events, None
        if events:
            self._device.end_wait(events)

    def end(self, owner: object) -> None:
        if self.owner is not owner:
            return
        if self._place is not None:
            seconds = perf_counter() - self._start
            self.seconds[self._place] += seconds
            if self._summed_step != self._step_count:
                self.by_step.append((self._summed_step + 1, self._step_seconds))
                self._summed_step, self._step_seconds = self._step_count, 0.0
            self._step_seconds += seconds
        if self._events:
            self._device.end_wait(self._events)
        self._clear()

    def drop_if_abandoned(self) -> bool:
        """Drop the open wait if an exception has kept it from ending. None of torch's waits outlasts a step."""
        if (owner := self.owner) is None:
            return False
        if not (owner.is_abandoned() if isinstance(owner, WaitingBlock) else self._step_count != self._state.count):
            return False
        self.drop(owner)
        return True

    def drop(self, owner: object) -> None:
        if self.owner is owner:
            if self._events:
                self._device.discard(self._events)
            self._clear()

    def _clear(self) -> None:
        if self.audit.expected is not None:
            self.audit.record_wait_end()
        self._writer.set_waiting(False)
        self.owner, self._place, self._events, self._in_parts = None, None, None, False


class WaitingBlock(SingleUseBlock):
    """The context manager behind `waiting()`."""

    __slots__ = ("_waits",)

    def __init__(self, waits: WaitTimer) -> None:
        self._waits = waits
        self._exit_method = None
        self.depth = 0

    def __enter__(self) -> None:
        with _guard:
            if self._waits.is_training_thread():
                if not self.depth:
                    self._waits.drop(self)  # the job may use it again after it was interrupted
                self.depth += 1
                self._waits.begin(self)

    def leave(self, kind: object, error: object, traceback: object) -> None:
        with _guard:
            if self.depth and self._waits.is_training_thread():
                self.depth -= 1
                if not self.depth:
                    self._waits.end(self)
                    self._exit_method = None
