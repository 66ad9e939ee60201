"""Step boundaries: records each step, and gives device events and captures their turn."""

from collections import deque
from collections.abc import Callable
from time import monotonic, time

from stepwatch.profiler.controller import CaptureController, Ending
from stepwatch.sampler.aggregate import Aggregate, drain
from stepwatch.sampler.device import DeviceClock
from stepwatch.sampler.region_table import RegionTable
from stepwatch.sampler.step_state import IDLE, Phase, StepOwner, StepState
from stepwatch.sampler.threads import NO_REGION, Threads
from stepwatch.sampler.work import WorkCounter
from stepwatch.segment.layout import CONFIRMED, NO_STEP, OPENED_AHEAD
from stepwatch.segment.writer import SegmentWriter

# Called with the time at which a step ended. It returns when to call it again: at the next step whose count has none
# of the bits of a mask, or that ends after a deadline. After an error it returns None.
StepListener = Callable[[float], tuple[int, float] | None]

_BACKLOG_MASK = 4095


class Steps:
    """Drives the `StepState`. One step is open at a time."""

    def __init__(
        self,
        *,
        writer: SegmentWriter,
        threads: Threads,
        regions: RegionTable,
        device: DeviceClock,
        captures: CaptureController,
        on_backlog: Callable[[], None],
    ) -> None:
        """`on_backlog` is called every 4,096 steps, so that very fast ones get flushed before they pile up."""
        self.state = StepState(writer)
        self.work = WorkCounter()
        self.aggregate = Aggregate()
        self.recording_costs: deque[float] = deque(maxlen=15)  # how long it took to record some recent steps
        self.listener_seconds = 0.0
        self._writer = writer
        self._threads = threads
        self._regions = regions
        self._device = device
        self._captures = captures
        self._on_backlog = on_backlog
        self._durations: list[float] = []
        self._before_next: list[Callable[[], object]] = []
        self._listener: StepListener = lambda now: (0, 0.0)
        self._listener_mask, self._listener_deadline = 0, 0.0

    def listen(self, listener: StepListener) -> None:
        self._listener = listener

    def call_before_next(self, callback: Callable[[], object]) -> None:
        """Call it once, as the next step begins."""
        self._before_next.append(callback)

    def begin(self, owner: StepOwner, number: int | None, at: float | None = None) -> None:
        """Open a step, unless this is a step inside another. `at` is a past monotonic time at which it began."""
        state, thread, device = self.state, self._threads.local.state, self._device
        unusual = state.phase is not IDLE or thread.innermost is not NO_REGION
        if unusual and not self._may_begin(owner, number):
            return
        if not thread.training:
            self._threads.adopt_current()
        while self._before_next:
            self._before_next[0]()
            del self._before_next[:1]  # afterwards, so that it is called again if it was interrupted
        if number is None:
            number = state.last_number + 1
        if device.finder.searching:
            device.bind()  # before a capture begins, which asks for the device
        if self._captures.attention:
            self._run_capture_hook(number, self._captures.before_step, number)
        if device.bound or state.data_detail.needed:
            device.begin_step(state.count + 1, state.capturing)
            state.set_detail(state.capturing, device.timing_regions, device.timing_data)
            if at is not None:
                device.cancel_step()  # events cannot be recorded in the past
        if owner.opens_ahead or state.stage:
            state.set_stage(OPENED_AHEAD if owner.opens_ahead else CONFIRMED)
        state.begin_step(owner, number, monotonic() if at is None else at)

    def _may_begin(self, owner: StepOwner, number: int | None) -> bool:
        self.recover()
        state = self.state
        if (current := state.owner) is not None and current is not owner and current.is_guessing:
            self.cancel(current)
        if state.owner is not None and number is not None and self._threads.local.state.training:
            state.renumber(number)  # `step(n)` inside `steps()` numbers the step that is open
        return state.owner is None and state.phase is not Phase.CLOSED

    def recover(self) -> None:
        """Drop the step and the regions that an exception, such as Ctrl-C, has kept from being left."""
        state = self.state
        self._threads.local.state.drop_abandoned()
        if state.phase is IDLE:
            return
        if state.pause:  # perhaps on a thread that has ended since
            self._threads.training.drop_abandoned()
        if (owner := state.owner) is not None and owner.is_abandoned():
            self.cancel(owner)
        elif owner is None and state.pause is None:
            state.refresh(monotonic())

    def end(self, owner: StepOwner, ending: Ending = Ending.WHOLE, at: float | None = None) -> None:
        """End the step if it is `owner`'s. `at` is a past monotonic time at which it ended."""
        now = monotonic() if at is None else at
        state = self.state
        if state.owner is not owner:
            return
        seconds = state.end_step(now)
        self._durations.append(seconds)
        count, number, work = state.count, state.last_number, self.work
        self._writer.add_step(
            (count, number, seconds, now, time(), state.seconds, work.tokens, work.samples, work.flops, state.capturing)
        )  # fmt: skip
        listener_due = not count & self._listener_mask or now > self._listener_deadline
        if listener_due and at is None:
            self.recording_costs.append(monotonic() - now)
        if (device := self._device).bound:
            if at is not None:
                device.cancel_step()
            device.end_step(state, now, seconds, listener_due)
            state.set_detail(state.capturing, device.timing_regions, device.timing_data)
        if not count & _BACKLOG_MASK:
            self._on_backlog()
        if listener_due:
            began = monotonic()
            self._listener_mask, self._listener_deadline = self._listener(now) or (_BACKLOG_MASK, now + 1)
            self.listener_seconds += monotonic() - began
        if self._captures.attention:
            self._run_capture_hook(NO_STEP, self._captures.after_step, number, ending)

    def cancel(self, owner: StepOwner) -> None:
        """Drop the step if it is `owner`'s, because it has turned out not to be one."""
        if self.state.owner is owner:
            number = self.state.open_number
            self.state.cancel_step(monotonic())
            self._device.cancel_step()
            if self._captures.attention:
                self._run_capture_hook(NO_STEP, self._captures.after_step, number, Ending.NO_STEP)

    def _run_capture_hook(self, number: int, hook: Callable[..., object], *arguments: object) -> None:
        """Starting or stopping the profiler can take seconds, which are neither step time nor a stall."""
        state, began = self.state, monotonic()
        try:
            state.announce_delay(number)
            hook(*arguments)
        finally:
            now, profiling = monotonic(), self._captures.profiling
            if profiling or state.capturing:
                state.excluded.add("capture", now - began)
            state.set_detail(profiling, self._device.timing_regions, self._device.timing_data)
            state.refresh(now)

    def pause(self, owner: object, kind: str, ago: float) -> None:
        """Stop the step's clocks for `eval` or `checkpoint`, unless they are stopped already."""
        if self.state.pause is None:
            self._regions.training.begin_pause()
            self.state.begin_pause(owner, kind, monotonic() - ago)
            self._device.pause_step(self._threads.training.open_names()[1:])

    def resume(self, owner: object, ago: float) -> None:
        """End the pause if it is `owner`'s."""
        if (pause := self.state.pause) and pause.owner is owner:
            self._device.resume_step(pause.kind)
            now = monotonic()
            self._regions.training.end_pause(self.state.end_pause(now - ago, now))

    def finish_training(self) -> None:
        """A trainer has finished. Unless it ran inside a step of the job's, expect no activity until the next step."""
        if self.state.owner is None:
            self.state.finish_training(monotonic())
            self._run_capture_hook(NO_STEP, self._captures.finish_on_this_thread, "training ended")

    def close(self, ending: Ending) -> None:
        try:
            if self._threads.local.state.training:
                self.recover()
                if (owner := self.state.owner) is not None:
                    if owner.opens_ahead:
                        owner.at_close()
                        self.cancel(owner)
                    self.end(owner, ending)
        finally:
            self.state.close()

    @property
    def unflushed(self) -> int:
        return len(self._durations)

    def flush(self) -> None:
        durations = drain(self._durations)
        self.aggregate.add_calls(len(durations))
        self.aggregate.add("host", durations)
        self.aggregate.add_samples(drain(self._device.step_samples))
