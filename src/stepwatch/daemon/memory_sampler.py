"""Samples each rank's memory from outside its process, for the finding `memory_growth`."""

import contextlib
import math
import os
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path

from stepwatch import procfs
from stepwatch.files import read_text
from stepwatch.runtime import memory_samples
from stepwatch.runtime.memory_samples import MemorySample
from stepwatch.segment.reader import RankView

SAMPLE_S = 4.0  # the least time between samples; the node is read every 5 s
_WALK_BUDGET_S = 0.02  # of CPU time per sample, for walking workers' page tables
_SPACING = 1 / 8  # old samples are thinned out, to at most this fraction of their age apart
_SIZE = re.compile(r"\n(RssAnon|RssShmem|VmSwap|VmData|Shmem|Anonymous|Pss_Anon|Private_Dirty):\s+(\d+) kB")


class _WorkerMemory:
    """Measures the anonymous memory that only a worker has.

    A forked worker's resident size includes the pages that it still shares with its parent, and does not change when
    it copies one. Only a walk of its page tables tells them apart. That is slow, so the workers take turns.
    """

    def __init__(self, root: Path) -> None:
        self._root = root
        self._inherited: dict[int, int] = {}  # the bytes that each worker shares; the next one to be walked is first
        self._budget_s = 0.0

    def private_bytes(self, pids: Iterable[int]) -> dict[int, int]:
        resident = {pid: _sizes(self._root, f"{pid}/status").get("RssAnon", 0) for pid in pids}
        known = {pid: size for pid, size in self._inherited.items() if pid in resident}
        self._inherited = {pid: size for pid, size in resident.items() if pid not in known} | known
        self._budget_s = min(self._budget_s, 0.0) + _WALK_BUDGET_S
        for pid in list(self._inherited):
            if self._budget_s <= 0:
                break
            began, sizes = time.thread_time(), _sizes(self._root, f"{pid}/smaps_rollup")
            self._budget_s -= time.thread_time() - began
            inherited = self._inherited.pop(pid)
            if (private := sizes.get("Private_Dirty")) is not None:
                private = min(private, sizes.get("Pss_Anon", private))  # without files and shared memory
                inherited = sizes.get("Anonymous", resident[pid]) - private
            self._inherited[pid] = inherited
        return {pid: max(size - self._inherited[pid], 0) for pid, size in resident.items()}


class MemorySampler:
    """Keeps the samples in files beside the segments, so the commands and the next daemon have them too."""

    def __init__(self, root: Path = Path("/")) -> None:
        self.samples: dict[Path, list[MemorySample]] = {}  # by segment; replaced whole, so any thread may read it
        self._root = root
        self._workers = _WorkerMemory(root)
        self._due_at = -math.inf

    def sample(self, ranks: Sequence[RankView]) -> None:
        """Take a sample of each live rank that is training, if one is due."""
        live = [view for view in ranks if view.alive]
        if not live:
            self.samples = {}
        if not live or live[0].now < self._due_at:
            return
        self._due_at, samples = live[0].now + SAMPLE_S, {}
        # A rank may have started the others, and the daemon.
        not_workers = {os.getpid(), *(view.holder or 0 for view in live)}
        workers = {view.path: list(self._descendants(view.holder, not_workers)) for view in live if view.holder}
        private = self._workers.private_bytes(pid for pids in workers.values() for pid in pids)
        node_shared = _sizes(self._root, "meminfo").get("Shmem")
        left = _available_by_pid(self._root, [view.holder for view in live if view.holder])
        for view in live:
            earlier = self.samples[view.path] if view.path in self.samples else memory_samples.load(view.path)
            samples[view.path] = earlier
            steps = view.snapshot.steps.calls
            if not view.paused and steps > (earlier[-1].steps if earlier else 0):
                in_workers = sum(private[pid] for pid in workers[view.path]) if view.holder else None
                sample = self._measure(view, in_workers, node_shared, left.get(view.holder or 0))
                samples[view.path] = thinned([*earlier, sample])
                memory_samples.save(view.path, samples[view.path])
        self.samples = samples

    def _measure(
        self, view: RankView, in_workers: int | None, node_shared: int | None, left: int | None
    ) -> MemorySample:
        """A rank in another pid namespace has no host memory here."""
        pid, device = view.holder, view.snapshot.device
        own = _sizes(self._root, f"{pid}/status") if pid else {}
        allocated = device.allocator.get("allocated") if device else None
        return MemorySample(
            at=view.now,
            steps=view.snapshot.steps.calls,
            number=view.step or 0,
            capture_seconds=view.snapshot.breakdown.goodput.get("capture", 0.0),
            resident=own["RssAnon"] + own.get("VmSwap", 0) if "RssAnon" in own else None,
            mapped=own.get("VmData"),
            shared=own.get("RssShmem"),
            node_shared=node_shared,
            workers=in_workers,
            available=left,
            device=None if allocated is None else int(allocated),
        )

    def _descendants(self, pid: int, excluded: set[int]) -> Iterator[int]:
        tasks, children = self._root / f"proc/{pid}/task", set[int]()
        with contextlib.suppress(OSError):  # it has just ended
            for task in os.listdir(tasks):
                children.update(map(int, (read_text(f"{tasks}/{task}/children") or "").split()))
        for child in children - excluded:
            yield child
            yield from self._descendants(child, excluded)


def _sizes(root: Path, name: str) -> dict[str, int]:
    text = read_text(f"{root}/proc/{name}") or ""
    return {field: int(kib) * 1024 for field, kib in _SIZE.findall(f"\n{text}")}


def _available_by_pid(root: Path, pids: Iterable[int]) -> dict[int, int]:
    """Return the memory that is left to each process. It is read once for all that are in the same cgroups."""
    by_cgroups = defaultdict(list)
    for pid in pids:
        by_cgroups[read_text(f"{root}/proc/{pid}/cgroup")].append(pid)
    left: dict[int, int] = {}
    for alike in by_cgroups.values():
        if (available := procfs.available_bytes(root, alike[0], all_page_cache=True)) is not None:
            left |= dict.fromkeys(alike, max(available, 0))
    return left


def thinned(samples: Sequence[MemorySample]) -> list[MemorySample]:
    """Drop each sample whose neighbours are close enough for its age, unless it has the job's peak."""
    peaks = (
        max(samples, key=lambda sample: (sample.resident or 0) + (sample.shared or 0) + (sample.workers or 0)),
        max(samples, key=lambda sample: sample.device or 0),
    )
    kept = [samples[0]]
    for sample, following in pairwise(samples[1:]):
        if (
            sample.at in (peaks[0].at, peaks[1].at)
            or following.at - kept[-1].at > (samples[-1].at - sample.at) * _SPACING
        ):
            kept.append(sample)
    return [*kept, *samples[1:][-1:]]
