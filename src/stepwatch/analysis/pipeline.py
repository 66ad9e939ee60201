"""Runs the whole analysis, from a raw trace to a folder of output files."""

import gc
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import TypeVar

from stepwatch.analysis import kinds
from stepwatch.analysis.device import DeviceTotals, add_up_devices
from stepwatch.analysis.digest import make_digest
from stepwatch.analysis.event_store import EventStore
from stepwatch.analysis.host import HostTotals
from stepwatch.analysis.memory import memory_timelines, render_memory
from stepwatch.analysis.reader import TraceError, TraceReader
from stepwatch.analysis.steps import Steps, StepSpan
from stepwatch.analysis.summary import render_summary
from stepwatch.analysis.tables import render_tables
from stepwatch.analysis.text import number_ranges
from stepwatch.files import write_text
from stepwatch.formatting import printable
from stepwatch.tracing import folders

T = TypeVar("T")
_PROGRESS_EVENTS = 4096
_GC_THRESHOLD = 200_000  # objects


@dataclass(frozen=True)
class Analysis:
    steps: list[int]  # the ProfilerStep numbers found, ascending
    events: int
    warnings: list[str]
    files: list[str]  # the names of the files that were written


def analyse(
    trace: Path,
    folder: Path,
    *,
    title: str,
    rank: int,
    regions: Mapping[str, str] | None,
    notes: Sequence[str] = (),
    device_expected: bool = False,
    flops: bool | None = False,
    scratch: Path | None = None,
    import_path: Sequence[str] = (),
    progress: Callable[[str, float], None] = lambda stage, share: None,
) -> Analysis:
    """Read `trace` (plain or gzipped) and write its tables, summary, stacks and timeline into `folder`.

    `regions` maps each region's span name in the trace to the name to show. `notes` are sentences for the top of the
    summary. With `device_expected`, a trace without device data gets a warning. Temporary files go under `scratch`,
    or else the system's temporary folder, and are removed afterwards. `import_path` is the job's `sys.path`, with
    which its own functions are told from installed ones.

    For a trace that stepwatch did not take, `regions=None` makes each `record_function` span a region, and
    `flops=None` counts FLOPs if there are shapes. `progress` is called now and then with a stage and its share done.

    Raises `TraceError`, before writing anything, if the trace is unusable, and `OSError` if a disk fails or is full.
    """
    reader = TraceReader(trace)
    scratch = Path(scratch or tempfile.gettempdir()).absolute()
    with _rare_collections(), closing(EventStore(scratch, regions, flops=flops is not False)) as store:
        store.load(_reporting(reader, lambda count: progress("reading", reader.share_read())))
        if not store.events:
            raise TraceError("the trace has no readable events")
        if regions is None and not store.kinds and not store.memory_devices:
            raise TraceError("the trace has no operators, kernels or other events of torch.profiler")
        time_range = store.time_range()
        if store.steps:
            steps = Steps(store.steps)
        else:
            steps = Steps([StepSpan(*time_range, thread=store.guess_training_thread())], numbered=False)
        device = add_up_devices(store, steps)
        host = HostTotals(steps, device.complete_steps, stacks=kinds.FRAME in store.kinds, import_path=import_path)
        spans = _reporting(store.spans(), lambda count: progress("adding up", count / store.events))
        host.add(spans, store.names, time_range)
        memory = memory_timelines(store.memory_samples(), time_range)

    warnings = [*_device_warnings(store, steps, device, device_expected), *_reading_warnings(reader, store)]
    if flops and host.operators and not host.by_shape:
        warnings.append("FLOPs are left out, because the trace has no input shapes.")
    digest = make_digest(title=title, rank=rank, steps=steps, host=host, device=device, warnings=warnings)
    outputs: dict[str, Iterable[str]] = {
        "ops.txt": [render_tables(title, host, device.kernels)],
        folders.SUMMARY: [render_summary(digest, notes)],
        folders.DIGEST: [digest.to_json()],
    }
    if host.tree:
        outputs["stacks.folded"] = host.tree.folded(lambda node: node.self_cpu)
        if store.has_device_work:
            outputs["stacks-device.folded"] = host.tree.folded(lambda node: node.self_device)
    if memory:
        outputs["memory.html"] = [render_memory(title, memory, steps, time_range)]
    for name, pieces in outputs.items():
        write_text(folder / name, pieces)
    return Analysis(steps=sorted(set(steps.numbers)), events=store.events, warnings=warnings, files=list(outputs))


def _reporting(items: Iterable[T], report: Callable[[int], None]) -> Iterator[T]:
    """Pass the items on, and report their count now and then. No Python code runs for the items in between."""
    remaining = iter(items)

    def slices() -> Iterator[Iterable[T]]:
        for index, first in enumerate(remaining):
            report(index * _PROGRESS_EVENTS)
            yield [first]
            yield islice(remaining, _PROGRESS_EVENTS - 1)

    return chain.from_iterable(slices())


@contextmanager
def _rare_collections() -> Iterator[None]:
    """Keep the garbage collector from scanning each batch of events, which has no cycles."""
    thresholds = gc.get_threshold()
    gc.set_threshold(_GC_THRESHOLD)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def _device_warnings(store: EventStore, steps: Steps, device: DeviceTotals, expected: bool) -> Iterator[str]:
    if not store.has_device_work and (expected or kinds.LAUNCH in store.kinds):
        yield (
            "The trace has no GPU data. Another profiler (such as nsys) may be using CUPTI, "
            "CUPTI may be missing, or these steps ran nothing on the GPU."
        )
    if device.truncation:
        if device.complete_steps:
            effect = f"GPU times per step cover only {number_ranges('step', steps.numbers[: device.complete_steps])}"
        else:
            effect = "GPU times per step are left out"
        yield (
            f"The GPU data looks truncated: {device.truncation}. {effect}. "
            "The profiler's buffer may have filled; record fewer steps."
        )


def _reading_warnings(reader: TraceReader, store: EventStore) -> Iterator[str]:
    if store.unknown:
        names = ", ".join(f"{printable(name) or 'none'} ({count:,})" for name, count in store.unknown.most_common(5))
        yield (
            f"Events in these categories are not understood, and are left out: {names}. "
            "If they are a device's work, its time is missing from this summary."
        )
    if skipped := reader.skipped + store.malformed:
        yield f"{skipped:,} unreadable event{'s' if skipped > 1 else ''} skipped."
    if repaired := reader.repaired:
        yield (
            f"{repaired:,} event{'s' if repaired > 1 else ''} with invalid JSON repaired; trace viewers may "
            "refuse the file. The usual cause is a quote or backslash in a record_function name."
        )
