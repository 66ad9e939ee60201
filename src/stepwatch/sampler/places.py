"""Samples where the training thread is, so that its time in no region can be attributed to lines of code."""

import dis
import functools
import os
import re
import sys
from collections.abc import Container
from time import monotonic, thread_time
from types import CodeType, FrameType

import torch

from stepwatch.sampler import frames
from stepwatch.sampler.device import DeviceClock
from stepwatch.sampler.step_state import Phase, StepState
from stepwatch.sampler.threads import NO_REGION, Threads
from stepwatch.segment import layout
from stepwatch.segment.places import MAX_DEPTH, Flag, Place, PlaceSamples, PlaceWriter
from stepwatch.segment.writer import SegmentWriter

_BUDGET = 0.00013  # of a core; ticks are skipped while sampling has cost more
_MAX_CREDIT_S = 0.003  # CPU time that may be spent ahead of the budget
_BATCH = 4
_LOOP_REFRESH_S = 15.0
_LATE_S = 0.001
_INNERMOST_KEPT = 3  # of a stack that is too deep; the other places are its outermost

_OWN = ""  # in place of a package's name, for code that is not installed
_PACKAGE = re.compile(r".*/(?:site|dist)-packages/([^/]+)")
_STEPWATCH = os.path.dirname(os.path.dirname(__file__))
_PLUMBING = (f"{os.path.dirname(torch.__file__)}/", f"{_STEPWATCH}/", "<frozen ", "<eval_with_key>")
_STANDARD_LIBRARY = f"{os.path.dirname(os.__file__)}/"
_COMPREHENSIONS = ("<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>")
_SYNCHRONISING = frozenset(("item", "tolist", "cpu", "synchronize", "_cuda_synchronize", "_npu_synchronize"))
_TRAINING = (Phase.IDLE, Phase.STEPPING)

_Line = tuple[str, str, int]  # the file, the function and the line's number


class PlaceSampler:
    """A sample keeps only the part of the stack that is inside the training loop, and only text and numbers."""

    def __init__(self, writer: SegmentWriter, threads: Threads, state: StepState, device: DeviceClock) -> None:
        self._writer = writer
        self._threads = threads
        self._state = state
        self._device = device
        self._samples = PlaceWriter()
        self._published = PlaceSamples()
        self._pending: list[tuple[float, float, frames.Stack]] = []  # when, how late, and where if in no region
        self._credit, self._credited = _MAX_CREDIT_S, monotonic()
        self._loop = _Loop([])
        self._next_refresh = 0.0
        self._synchronising: dict[_Line, bool] = {}

    def find_loop(self, now: float) -> None:
        """Call this on the training thread as a step ends: the functions on its stack contain the training loop."""
        if now >= self._next_refresh:
            stack: frames.Stack = []
            frame: FrameType | None = sys._getframe(1)
            while frame:
                stack.append((frame.f_code, frame.f_lineno))
                frame = frame.f_back
            self._loop, self._next_refresh = _Loop(stack), now + _LOOP_REFRESH_S

    def sample(self, due: float) -> None:
        """Call this on the side thread, first thing after a sleep that was to end at the monotonic time `due`."""
        began, now, state = thread_time(), monotonic(), self._state
        if not (frames.IS_SAFE and state.count and state.phase in _TRAINING):
            return
        self._credit = min(self._credit + _BUDGET * (now - self._credited), _MAX_CREDIT_S)
        self._credited = now
        if self._credit <= 0:
            return
        if self._is_accounted_for():
            self._pending.append((now, 0.0, []))
        elif (stack := frames.stack_of(self._threads.training_id)) and not self._is_accounted_for():
            self._pending.append((now, now - due, stack))
        if len(self._pending) >= _BATCH:
            self._flush()
        self._credit = max(self._credit - (thread_time() - began), -_MAX_CREDIT_S)

    def samples(self) -> PlaceSamples | None:
        if self._state.phase is Phase.CLOSED:
            self._flush()
        return self._published if frames.IS_SAFE else None

    def _flush(self) -> None:
        """Samples are processed several at a time, because most of the cost is in the CPU's cold caches."""
        pending, self._pending = self._pending, []
        for at, lateness, stack in pending:
            flags: int = Flag.NO_REGION if stack else 0
            # A shorter wait than the switch interval ended because the thread gave up the GIL at this line.
            if _LATE_S < lateness < sys.getswitchinterval():
                flags |= Flag.LATE
            if stack and self._device.name and self._synchronises(*stack[0]):
                flags |= Flag.SYNCHRONISES
            self._samples.add(at, flags, self._loop.places(stack))
        self._published = self._samples.samples()

    def _is_accounted_for(self) -> bool:
        return self._threads.training.innermost is not NO_REGION or bool(self._writer.mapped[layout.WAITING_AT])

    def _synchronises(self, code: CodeType, line: int | None) -> bool:
        """Return whether the line calls a method that waits for the device, such as `item`."""
        if _SYNCHRONISING.isdisjoint(code.co_names):
            return False
        key = (code.co_filename, code.co_name, line or 0)
        if key not in self._synchronising and len(self._synchronising) < 1024:
            ranges = [range(start, end) for start, end, number in code.co_lines() if number == line]
            self._synchronising[key] = any(
                each.opcode in dis.hasname and each.argval in _SYNCHRONISING and any(each.offset in r for r in ranges)
                for each in dis.get_instructions(code)
            )
        return self._synchronising.get(key, False)


class _Loop:
    """The lines that lead to the end of a step, outermost first."""

    def __init__(self, stack: frames.Stack) -> None:
        # A job may be installed, or be a few lines that drive a library. Either way its package is on this stack.
        self._packages = {_OWN, *(_package(code.co_filename) for code, _ in stack)} - {None}
        self._lines = _lines(stack, self._packages)
        self._functions = {line[:2] for line in self._lines}

    def places(self, stack: frames.Stack) -> list[Place]:
        """Leave out the lines that run the whole loop, such as `trainer.train()`, and other packages' code."""
        lines = _lines(stack, self._packages)
        shared = 0
        while shared < min(len(lines) - 1, len(self._lines)) and lines[shared] == self._lines[shared]:
            shared += 1
        lines = lines[shared:]
        if len(lines) > MAX_DEPTH:
            outer = MAX_DEPTH - _INNERMOST_KEPT
            inner = [line for line in lines[outer:] if _package(line[0]) == _OWN] or lines[outer:]
            lines = lines[:outer] + inner[-_INNERMOST_KEPT:]
        return [
            Place(name, file.rpartition("/")[2], line, _package(file) == _OWN, (file, name) in self._functions)
            for file, name, line in lines
        ]


def _lines(stack: frames.Stack, packages: Container[str | None]) -> list[_Line]:
    """Return the lines that are in these packages, outermost first."""
    return [
        (code.co_filename, code.co_name, line or 0)
        for code, line in reversed(stack)
        if _package(code.co_filename) in packages and code.co_name not in _COMPREHENSIONS
    ]


@functools.lru_cache(maxsize=1024)
def _package(file: str) -> str | None:
    """Return a file's installed package, `_OWN` if it is in none, or None for Python, torch and stepwatch."""
    if file.startswith(f"{_STEPWATCH}/cli/demo"):
        return _OWN
    if file.startswith(_PLUMBING) or "/torchinductor_" in file:
        return None
    if installed := _PACKAGE.match(file):
        return installed[1]
    return None if file.startswith(_STANDARD_LIBRARY) else _OWN
