"""Reads from the side thread what the training thread is doing, at no cost to the training thread."""

import math

from stepwatch.accounting.waits import WaitTimer
from stepwatch.diagnose import stall_limits
from stepwatch.rank.recorder import Recorder
from stepwatch.sampler.step_state import Phase
from stepwatch.segment.layout import CONFIRMED
from stepwatch.segment.writer import SegmentWriter
from stepwatch.torch_private import compiler_api

_WARMING_UP = {"forward", "backward", "optimizer"}


class ActivityProbe:
    def __init__(self, recorder: Recorder, writer: SegmentWriter, waits: WaitTimer) -> None:
        self._recorder = recorder
        self._state = recorder.steps.state
        self._threads = recorder.threads
        self._writer = writer
        self._waits = waits

    def signature(self) -> tuple[object, ...]:
        """Return a value that changes with any activity of the training thread, and with that of no other."""
        state = self._state
        readings = [timer.read() for timer in self._recorder.table.training.timers]
        return (
            self._writer.last_progress(),
            state.count,
            state.activity,
            state.phase,
            state.stage,
            state.pause,
            state.excluded.last_ended,
            self._threads.training.innermost,
            [calls for _, _, calls, _, _ in readings],
            self._waits.count,
            self.waiting,
            compiler_api.compile_totals()[0],
        )

    @property
    def waiting(self) -> bool:
        return self._waits.owner is not None

    @property
    def computing(self) -> bool:
        """Whether it is in one of the regions that are slow the first time, as they load and tune kernels."""
        return not _WARMING_UP.isdisjoint(self._threads.training.open_names())

    @property
    def others_communicate(self) -> bool:
        """Whether another thread has made a collective since the last steps."""
        return self._waits.audit.other_thread

    def context(self) -> str:
        """Return the context as far as the step state tells it. Others show only in the thread's stack."""
        state = self._state
        if pause := state.pause:
            return pause.kind
        if state.phase is Phase.FINISHED:
            return stall_limits.FINISHED
        if self._writer.last_progress() == math.inf or state.phase is Phase.CLOSED:  # `stop()` waits for captures
            return stall_limits.CAPTURE
        in_step = state.owner is not None and state.stage == CONFIRMED
        return stall_limits.loop_context(state.count, in_step, in_data="data" in self._threads.training.open_names())
