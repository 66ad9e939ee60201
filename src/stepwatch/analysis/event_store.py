"""Holds a trace's events in temporary files, and returns them in time order.

The trace has microseconds. The store, and all code that reads from it, uses integer nanoseconds.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from math import trunc
from pathlib import Path
from typing import Any

from stepwatch.analysis import kinds
from stepwatch.analysis.costs import OTHER
from stepwatch.analysis.disk_sort import SortedRows
from stepwatch.analysis.flops import count_flops
from stepwatch.analysis.launches import link_work
from stepwatch.analysis.reader import Event
from stepwatch.analysis.rows import NO_LINK, MemorySample, Span, SpanByLink, Work, WorkByLink
from stepwatch.analysis.steps import StepSpan
from stepwatch.formatting import printable

MAX_NAMES = 30_000
MAX_NAME_CHARS = 400
MAX_SHAPE_CHARS = 200
MAX_THREADS = 4096
MAX_DEVICES = 32
_MAX_UNKNOWN_CATEGORIES = 100
_MIN_INTEGER, _MAX_INTEGER = -4 * 10**18, 4 * 10**18
_NO_ARGS: Mapping[str, Any] = {}
_round = float.__round__  # twice as fast as `round`, which looks it up on each call
_OBJECT_ADDRESS = re.compile(r" at 0x[0-9a-f]+(?=>)")
_MODULE_INSTANCE = re.compile(r"^(nn\.Module: .*)_\d+$")
_DEVICE_TYPES = {0: "cpu", 1: "cuda", 6: "hip", 12: "xpu", 13: "mps", 19: "mtia", 20: "privateuse1"}


class _ThreadIds(dict[tuple[object, object], int]):
    """Numbers each pair of pid and tid on first use. Threads beyond the limit share one id."""

    def __missing__(self, ids: tuple[object, object]) -> int:
        return self.setdefault(ids, len(self)) if len(self) < MAX_THREADS else MAX_THREADS


class EventStore:
    """Call `load` once, then query. Names and threads are stored as integer ids, and `names[id]` is a name's text."""

    def __init__(self, folder: Path, regions: Mapping[str, str] | None, *, flops: bool) -> None:
        self._folder = folder
        self._files: list[SortedRows[Any]] = []
        self._spans: SortedRows[Span] = self._new_rows()
        self._calls: SortedRows[SpanByLink] = self._new_rows()
        self._unlinked_work: SortedRows[WorkByLink] = self._new_rows()
        self._work: Iterable[Work] = ()
        self._memory: SortedRows[MemorySample] = self._new_rows()
        self._first_time = 1 << 63
        self._last_time = -(1 << 63)
        self._regions = regions
        self._flops = flops
        self._classified: dict[tuple[str, str], tuple[int | None, int]] = {}
        self._name_ids = {OTHER: 0}
        self._threads = _ThreadIds()
        self.names = [OTHER]
        self.steps: list[StepSpan] = []
        self.kinds: set[int] = set()
        self.memory_devices: set[str] = set()
        self.events = 0
        self.malformed = 0
        self.unknown: Counter[str] = Counter()  # spans in categories that the analysis does not know

    def _new_rows(self) -> SortedRows[Any]:
        self._files.append(SortedRows(self._folder))
        return self._files[-1]

    def close(self) -> None:
        for rows in self._files:
            rows.close()

    @property
    def has_device_work(self) -> bool:
        return any(kind >= kinds.COMPUTE for kind in self.kinds)

    def load(self, events: Iterable[Event]) -> None:
        for event in events:
            try:
                if event["ph"] == "X":
                    self._add_span(event)
                elif event.get("name") == "[memory]":
                    self._add_memory(event)
            except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError):
                self.malformed += 1
                continue
            self.events += 1
        self._spans, self._work = link_work(self._calls, self._unlinked_work, self._spans, self._new_rows)

    def _add_span(self, event: Event) -> None:
        key = (event.get("cat", ""), event["name"])
        kind, name = self._classified.get(key) or self._classify(*key)
        if kind is None:
            if key[0].lower() not in kinds.IGNORED_CATEGORIES:
                has_room = len(self.unknown) < _MAX_UNKNOWN_CATEGORIES
                self.unknown[key[0][:MAX_NAME_CHARS] if has_room else OTHER] += 1
            return
        start, duration = _nanoseconds(event["ts"]), _duration_nanoseconds(event["dur"])
        stop, position = start + duration, self.events
        if kind == kinds.FRAME or type(args := event.get("args")) is not dict:  # a frame has none that we use
            args = _NO_ARGS
        if kind >= kinds.COMPUTE:
            device = _link_id(args.get("device", event.get("pid")))
            device = device if device < MAX_DEVICES else 0
            link = _link_id(args.get("correlation"))
            self._unlinked_work.add((link, position, device, start, stop, kind, name, _external_id(args)))
        else:
            thread = self._threads[event.get("pid"), event["tid"]]
            if kind == kinds.STEP:
                self.steps.append(StepSpan(start, stop, kinds.step_number(key[1]) or 0, thread))
            shapes, flops = None, 0.0
            if "Input Dims" in args and (dims := args["Input Dims"]):
                shapes = str(dims)[:MAX_SHAPE_CHARS]
                if self._flops:
                    flops = count_flops(key[1], dims, args.get("Concrete Inputs"))
            if kind >= kinds.CALL:
                link = _link_id(args.get("correlation"))
                self._calls.add((link, position, start, -duration, kind, thread, name, shapes, flops))
            else:
                link = _external_id(args) if args else NO_LINK
                self._spans.add((start, -duration, kind, position, thread, name, link, shapes, flops, None))
        self.kinds.add(kind)
        if start < self._first_time:
            self._first_time = start
        if stop > self._last_time:
            self._last_time = stop

    def _classify(self, category: str, raw: str) -> tuple[int | None, int]:
        """Return an event's kind and name id, and cache them for later events with the same category and name."""
        if not isinstance(raw, str):
            raise TypeError("a name must be text")
        kind = kinds.classify(category, raw, self._regions)
        name = 0
        if kind not in (None, kinds.STEP, kinds.NOT_A_STEP):
            shown = self._regions[raw] if self._regions and kind == kinds.REGION else None
            text = printable((raw if shown is None else shown)[:MAX_NAME_CHARS])
            if kind == kinds.FRAME:  # drop object addresses and module numbers, so that the same code is one frame
                text = _MODULE_INSTANCE.sub(r"\1", _OBJECT_ADDRESS.sub("", text))
            name = self._name_ids.get(text, 0)
            if not name and (len(self.names) < MAX_NAMES or shown is not None):
                name = self._name_ids[text] = len(self.names)
                self.names.append(text)
        if len(self._classified) < MAX_NAMES and len(category) + len(raw) <= 4 * MAX_NAME_CHARS:
            self._classified[category, raw] = (kind, name)
        return kind, name

    def _add_memory(self, event: Event) -> None:
        args = event["args"]
        device = _device_name(args["Device Type"], args.get("Device Id", 0))
        reserved = _integer(args["Total Reserved"]) if "Total Reserved" in args else None
        allocated, change = _integer(args["Total Allocated"]), _integer(args.get("Bytes", 0))
        if device not in self.memory_devices and len(self.memory_devices) >= MAX_DEVICES:
            raise ValueError("too many devices")
        time = _nanoseconds(event["ts"])
        self._memory.add((device, time, self.events, allocated, reserved, change))
        self.memory_devices.add(device)
        if time < self._first_time:
            self._first_time = time
        if time > self._last_time:
            self._last_time = time

    def spans(self) -> Iterator[Span]:
        """Return the host spans of all threads by start time, with each parent before its children."""
        return iter(self._spans)

    def device_work(self) -> Iterator[Work]:
        """Return the kernels and copies, sorted by device and start."""
        return iter(self._work)

    def kernel_launches(self) -> Iterator[int]:
        """Return the start of each call that must result in a kernel, in no particular order."""
        return (start for _, _, start, _, kind, _, _, _, _ in self._calls if kind == kinds.LAUNCH)

    def memory_samples(self) -> Iterator[MemorySample]:
        """Return the samples sorted by device and time."""
        return iter(self._memory)

    def time_range(self) -> tuple[int, int]:
        """Return when the first event starts and the last one ends."""
        return (self._first_time, self._last_time) if self._first_time <= self._last_time else (0, 0)

    def guess_training_thread(self) -> int:
        """Guess the training thread of a trace without steps: the first one with a region, or else an operator."""
        candidates = (
            (kind != kinds.REGION, kind == kinds.FRAME, start, position, thread)
            for start, _, kind, position, thread, _, _, _, _, _ in self._spans
        )
        return min(candidates, default=(0,))[-1]


def _nanoseconds(microseconds: Any) -> int:
    if not -4e15 < microseconds < 4e15:  # also rejects NaN, and raises TypeError for a non-number
        raise ValueError("time out of range")
    whole: int = trunc(microseconds)  # scaled separately, because a float cannot hold the nanoseconds exactly
    return whole * 1000 + _round((microseconds - whole) * 1000.0)


@lru_cache(maxsize=1 << 14)  # most durations occur many times
def _duration_nanoseconds(microseconds: Any) -> int:
    if (duration := _nanoseconds(microseconds)) < 0:
        raise ValueError("negative duration")
    return duration


def _integer(value: Any) -> int:
    if not _MIN_INTEGER < value < _MAX_INTEGER:
        raise ValueError("number out of range")
    return value if type(value) is int else trunc(value)


@lru_cache(maxsize=MAX_DEVICES)
def _device_name(type_number: Any, index: Any) -> str:
    type_number, index = _integer(type_number), _integer(index)
    return "cpu" if type_number == 0 else f"{_DEVICE_TYPES.get(type_number, f'type{type_number}')}:{index}"


def _external_id(args: Mapping[str, Any]) -> int:
    return _link_id(args.get("External id") or args.get("external id"))


def _link_id(value: object) -> int:
    if type(value) is float and value.is_integer():  # in a trace that another tool has rewritten
        value = int(value)
    return value if type(value) is int and 0 < value < 1 << 63 else NO_LINK
