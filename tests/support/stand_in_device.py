"""A strict stand-in for an accelerator. It is not a GPU: it has only the order of events and the rules of CUDA.

Work queues up on streams and takes time, and the host runs ahead until it synchronises or a stream's queue is full.
Nothing runs: the time at which each operation ends is computed, and the host sleeps when it has to wait.
Whatever would harm a real job raises. It is also kept in `violations`, because stepwatch catches the error.

A job's process calls `install()`, which runs in real time and adds collectives and autograd's thread. A test in its
own process makes a `StandInDevice`, either with a clock of its own or with a `lag` in steps.
"""

import atexit
import contextlib
import importlib
import os
import struct
import sys
import threading
import time
import types
from collections import deque

import torch

UUID = "aaaaaaaa-0000-0000-0000-00000000000{}"


def install(collective_seconds=1e-4, **options):
    """Give this process a real-time device, and return it. If stepwatch breaks a rule, the process exits with 70.

    Call it before `init_process_group` and `stepwatch.start()`. The options are those of `StandInDevice`.
    """
    from support import stand_in_autograd, stand_in_collectives

    if torch.__version__ < "2.6":  # its compiler refuses to be imported once the event class has been replaced
        importlib.import_module("torch._dynamo")
    patch = types.SimpleNamespace(setattr=lambda owner, name, value, raising=True: setattr(owner, name, value))
    device = StandInDevice(patch, **{"clock": RealTime(), "event_cost": 5e-6} | options)
    device.job_may_synchronise = True
    stand_in_autograd.run_backward_on_another_thread(device, patch)
    device.collectives = stand_in_collectives.Collectives(device, collective_seconds)

    @atexit.register
    def fail_on_violations():
        if device.violations:
            print(f"stand-in device: {device.violations}", file=sys.stderr, flush=True)
            os._exit(70)

    return device


class RealTime:
    """A test's own clock has `spend` for both kinds of time, and needs no `sleep`."""

    __call__ = staticmethod(time.monotonic)
    sleep = staticmethod(time.sleep)

    def spend(self, seconds):
        """Use the CPU. This is only for the microseconds that a call into the driver takes."""
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            pass


class Operation:
    """An entry of a stream. `end` is None until all that it depends on is known, and may then lie in the future."""

    __slots__ = ("end", "launched", "seconds", "step", "waits_for")

    def __init__(self, launched, step, seconds, waits_for):
        """`waits_for(reached)` returns the time until which it holds the stream up, or None while that is unknown."""
        self.launched, self.step, self.seconds, self.waits_for, self.end = launched, step, seconds, waits_for, None


class Stream:
    def __init__(self, device, index):
        self.device, self.index = device, index
        self.clock = 0.0  # when the last operation with a known end ends
        self.unresolved = deque()
        self._queue = deque(maxlen=device.queue_depth)

    def launch(self, seconds=0.0, waits_for=None):
        """Queue an operation. This blocks while the queue is full."""
        if len(self._queue) == self._queue.maxlen and self.device.clock:
            self.device.wait_for(self._queue[0])
        self._queue.append(operation := self.mark(seconds, waits_for))
        return operation

    def mark(self, seconds=0.0, waits_for=None):
        """Add an operation that takes no place in the queue. Tests learn true times from its `end`."""
        device = self.device
        operation = Operation(device.clock() if device.clock else 0.0, device.now, seconds, waits_for)
        with device.lock:
            self.unresolved.append(operation)
            if len(self.unresolved) == 1:
                self.resolve()
                if self.unresolved:
                    device.blocked_streams.add(self)
        return operation

    def resolve(self):
        """Compute the ends that can be known by now. Returns whether there were any."""
        before = len(self.unresolved)
        while self.unresolved:
            operation = self.unresolved[0]
            start = max(self.clock, operation.launched)
            if (until := operation.waits_for(start) if operation.waits_for else start) is None:
                break
            self.clock = operation.end = max(start, until) + operation.seconds
            self.unresolved.popleft()
        return len(self.unresolved) < before

    def wait_operation(self, operation):
        self.launch(waits_for=lambda reached: operation.end)

    def wait_event(self, event):
        self.device.check_no_wait_by_stepwatch("made a stream wait")
        if event.operation:
            self.wait_operation(event.operation)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def record_event(self, event=None):
        event = event or Event(self.device, timing=False)
        event.record(self)
        return event

    def query(self):
        return self.device.has_passed(self.mark())

    def synchronize(self):
        self.device.check_synchronisation("synchronised a stream")
        self.device.wait_for(self.mark())


class _ThreadState(threading.local):
    def __init__(self):
        self.current = 0
        self.streams = {}  # by device index, where that is not the default stream
        self.runs_backward = False


class StandInDevice:
    def __init__(
        self, monkeypatch, kind="cuda", initialised=True, devices=2, lag=2, clock=None, queue_depth=1024, event_cost=0.0
    ):
        """Without a `clock`, the device is never idle, and passes an event `lag` calls of `step_done` after its record.

        `event_cost` is the host's time for each `record` and each `elapsed_time`.
        """
        self.kind, self.initialised, self.lag = kind, initialised, lag
        self.clock, self.queue_depth, self.event_cost = clock, queue_depth, event_cost
        self.violations = []
        self.events = self.records = self.now = 0
        self.capturing = self.broken = self.job_may_synchronise = False
        self.on_record = lambda: None
        self.thread, self.local = threading.get_ident(), _ThreadState()
        self.lock = threading.Condition(threading.Lock())
        self.blocked_streams = set()
        self.streams = [Stream(self, index) for index in range(devices)]  # the default ones
        self._other_streams = []
        self.reserved = [2 << 30] + [0] * (devices - 1)
        self.allocations = [0] * devices
        self.tolerance = 1e-5
        self.stream_class = type("Stream", (Stream,), {"__init__": lambda new, **_: self._set_up_stream(new)})
        for stream in self.streams:
            stream.__class__ = self.stream_class
        self.api = {
            "is_initialized": lambda: self.initialised,
            "device_count": self._call(lambda: devices),
            "current_device": self._call(lambda: self.current),
            "current_stream": self._call(self.current_stream),
            "is_current_stream_capturing": self._call(lambda: self.capturing),
            "get_device_properties": self._call(lambda index: types.SimpleNamespace(uuid=UUID.format(index))),
            "memory_stats": self._call(self._memory_stats),
            "device": self._call(self._select),
            "stream": self._call(self.use_stream),
            "Stream": self.stream_class,
            "Event": self._call(lambda enable_timing=False: Event(self, enable_timing)),
            "synchronize": self._synchronize,
            "reset_peak_memory_stats": lambda *_: self.violate("reset the job's peak"),
            "reset_accumulated_memory_stats": lambda *_: self.violate("reset the job's statistics"),
        }
        if not hasattr(torch, kind):
            monkeypatch.setattr(torch, kind, types.ModuleType(kind), raising=False)
        for name, function in self.api.items():
            monkeypatch.setattr(getattr(torch, kind), name, function, raising=False)
        if events := sys.modules.get("stepwatch.sampler.device_events"):
            monkeypatch.setattr(events, "_pools", {})

    # The rules.

    def violate(self, what):
        self.violations.append(what)
        raise RuntimeError(what)

    def check(self):
        if threading.get_ident() != self.thread and not self.local.runs_backward:
            self.violate(f"called from the thread {threading.current_thread().name}")
        if not self.initialised:
            self.violate("called before the job set the device up")
        if self.broken:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")

    def check_synchronisation(self, what):
        """Of stepwatch's code, only a capture may synchronise."""
        caller = sys._getframe(2).f_globals["__name__"]
        is_forbidden = caller.startswith("stepwatch.") and not caller.startswith(("stepwatch.prof", "stepwatch.cli"))
        if is_forbidden or not self.job_may_synchronise:
            self.violate(what)

    def check_no_wait_by_stepwatch(self, what):
        if sys._getframe(2).f_globals["__name__"].startswith("stepwatch.sampler"):
            self.violate(what)

    def _call(self, function):
        def checked(*args, **kwargs):
            self.check()
            return function(*args, **kwargs)

        return checked

    # The parts of `torch.cuda`.

    @property
    def current(self):
        return self.local.current

    @current.setter
    def current(self, index):
        self.local.current = index

    def current_stream(self, index=None):
        index = index if isinstance(index, int) else self.current
        return self.local.streams.get(index) or self.streams[index]

    @contextlib.contextmanager
    def use_stream(self, stream):
        before = self.local.streams
        self.local.streams = before | {stream.index: stream}
        try:
            yield
        finally:
            self.local.streams = before

    def _set_up_stream(self, stream):
        Stream.__init__(stream, self, self.current)
        self._other_streams.append(stream)

    def _memory_stats(self, index):
        reserved = self.reserved[index]
        return {
            "allocated_bytes.all.current": reserved // 2,
            "allocated_bytes.all.peak": reserved * 3 // 4,
            "reserved_bytes.all.current": reserved,
            "allocation.all.allocated": self.allocations[index],
            "num_alloc_retries": 4,
            "num_ooms": 1,
        }

    @contextlib.contextmanager
    def _select(self, index):
        before, self.current = self.current, index
        yield
        self.current = before

    def _synchronize(self, device=None):
        self.check_synchronisation("synchronised the device")
        self.catch_up()

    # Time.

    def resolve(self):
        """Compute what has become known, as after news from another rank. The caller holds the lock."""
        while any([stream.resolve() for stream in self.blocked_streams]):  # noqa: C419
            pass
        self.blocked_streams = {stream for stream in self.blocked_streams if stream.unresolved}
        self.lock.notify_all()

    def has_passed(self, operation):
        if not self.clock:
            return self.now - operation.step >= self.lag
        return operation.end is not None and operation.end <= self.clock()

    def wait_for(self, operation):
        if operation.end is None:
            with self.lock:
                self.lock.wait_for(lambda: operation.end is not None)
        if (seconds := operation.end - self.clock()) > 0:
            getattr(self.clock, "sleep", self.clock.spend)(seconds)

    def charge_event_call(self):
        if self.event_cost:
            self.clock.spend(self.event_cost)

    # What the job does. `support.device_checks` drives a real GPU through the same four methods.

    def work(self, seconds, index=None):
        """Launch a kernel on the current stream of the device `index`, or else of the one with the most memory."""
        index = self.reserved.index(max(self.reserved)) if index is None else index
        self.allocations[index] += 1
        return self.current_stream(index).launch(seconds)

    def step_done(self):
        self.now += 1

    def catch_up(self):
        """Wait for all streams, as `torch.cuda.synchronize()` does."""
        self.now += self.lag
        for stream in (*self.streams, *self._other_streams) if self.clock else ():
            self.wait_for(stream.mark())

    @contextlib.contextmanager
    def graph_capture(self):
        self.capturing = True
        yield
        self.capturing = False

    def item(self):
        """Wait for the current stream, as `loss.item()` does."""
        self.wait_for(self.current_stream().mark())


class Event:
    def __init__(self, device, timing):
        self.device, self.timing, self.stream, self.operation = device, timing, None, None
        device.events += 1

    def _use(self, index):
        self.device.check()
        if self.device.capturing and self.timing:
            self.device.violate("used an event during a graph capture")
        if not self.device.reserved[index]:
            self.device.violate(f"opened a context on device {index}")

    def record(self, stream=None):
        stream = stream or self.device.current_stream()
        self._use(stream.index)
        if self.timing:
            self.device.charge_event_call()
        self.stream, self.operation = stream, stream.launch()
        if self.timing:
            self.device.records += 1
            self.device.on_record()

    def query(self):
        self._use(self.device.current)
        return self.stream is None or self.device.has_passed(self.operation)

    def elapsed_time(self, end):
        if not (self.timing and self.stream and end.stream is self.stream and self.query() and end.query()):
            self.device.violate("timed events that are unrecorded, unfinished or on two streams")
        self.device.charge_event_call()
        return struct.unpack("f", struct.pack("f", (end.operation.end - self.operation.end) * 1000))[0]

    def wait(self, stream=None):
        self.device.check_no_wait_by_stepwatch("made a stream wait")
        if self.operation:
            (stream or self.device.current_stream()).wait_operation(self.operation)

    def synchronize(self):
        self.device.check_synchronisation("synchronised an event")
        if self.operation:
            self.device.wait_for(self.operation)
