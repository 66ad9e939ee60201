"""The tokens, samples and FLOPs that a rank has processed."""

import sys
import threading

_MIN_WORKLOAD_STEPS = 10  # a loop that starts afresh more often, as in meta-learning, is all one workload


class WorkCounter:
    def __init__(self) -> None:
        self.tokens = self.samples = self.flops = 0.0
        # These two are not exported. They keep larger inputs or a new model from being reported as a slowdown.
        self.elements = 0  # of the batches' inputs
        self.workloads = 0
        self._began_after_steps = 0
        self.rejected = 0  # values given to `count()` that could not be used
        self._job_counts = False
        # With a GIL, Python switches threads only at calls and loops, and `_add` has none.
        self.add = self._add_with_lock if "t" in sys.abiflags else self._add
        self._lock = threading.RLock()

    def _add(self, tokens: float, samples: float, flops: float) -> None:
        """Add what the job gave to `count()`, on any thread."""
        self._job_counts = True
        self.tokens += tokens
        self.samples += samples
        self.flops += flops

    def _add_with_lock(self, tokens: float, samples: float, flops: float) -> None:
        with self._lock:
            self._add(tokens, samples, flops)

    def add_inferred(self, tokens: float, samples: float) -> None:
        """Add what an integration has counted, unless the job counts by itself."""
        if not self._job_counts:
            self.tokens += tokens
            self.samples += samples

    def add_elements(self, elements: int) -> None:
        self.elements += elements

    def begin_workload(self, steps_so_far: int) -> None:
        """The job begins to train something else, so its earlier steps are no baseline for the next ones."""
        if steps_so_far - self._began_after_steps >= _MIN_WORKLOAD_STEPS:
            self.workloads += 1
        self._began_after_steps = steps_so_far

    def reject(self) -> None:
        self.rejected += 1

    def totals(self) -> dict[str, float]:
        """Leave out what has never been counted, which is not the same as none of it."""
        totals = {"tokens": self.tokens, "samples": self.samples, "flops": self.flops}
        return {name: total for name, total in totals.items() if total}
