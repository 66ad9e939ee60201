"""Compares two records: the verdict, their figures side by side, and what differs in how they were run."""

import difflib
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from stepwatch.comparison.steady_state import WORK, SteadyState, steady_state
from stepwatch.comparison.verdict import Verdict, percent, short_duration, verdict
from stepwatch.diagnose.breakdown import NO_REGION, OTHER_REGIONS, WAITING
from stepwatch.diagnose.overview import mean_goodput
from stepwatch.diagnose.places import code_in_no_region
from stepwatch.formatting import byte_size, duration, printable, rate
from stepwatch.record.attempts import attempts, unpack
from stepwatch.record.overview import earlier_goodput, facts, summary_as_dict
from stepwatch.record.reader import JobRecord

VERSION = 1  # of the JSON output
_MAX_REGIONS = 12
_MAX_COMMAND_CHARS = 30  # two fit side by side in 80 columns; of longer commands, only what differs is shown
_NEGLIGIBLE = 1e-4  # of the step time; a smaller part gets no row
_NOTABLE_OUTLIERS = 0.02  # of the step time


class Figure(NamedTuple):
    name: str
    a: float | None
    b: float | None
    format: Callable[[float], str]
    relative: bool = True  # whether the change is shown as a percentage of `a`
    format_change: Callable[[float], str] | None = None  # for a change that is not relative, if `format` would mislead

    def cells(self) -> tuple[str, str, str, str]:
        """Return the name, both values and the change."""
        a, b = ("-" if value is None else self.format(value) for value in (self.a, self.b))
        if self.relative:
            return self.name, a, b, percent(self.b / self.a - 1) if self.a and self.b is not None else "-"
        change = (self.b or 0.0) - (self.a or 0.0)
        return self.name, a, b, ("-" if change < 0 else "+") + (self.format_change or self.format)(abs(change))


@dataclass(frozen=True)
class Job:
    """One side of a comparison."""

    record: JobRecord
    steady: SteadyState

    @classmethod
    def of(cls, record: JobRecord) -> "Job":
        """Read the record's history, and use its longest attempt. Raises ValueError if that is too short."""
        found, steady = attempts(record.histories()), None
        if longest := max(found, key=lambda attempt: unpack(attempt[0])[-1].steps, default=None):
            breakdowns = {view.identity.rank: view.snapshot.breakdown for view in record.views}
            steady = steady_state(longest, breakdowns, record.world_size if longest is found[-1] else len(longest))
        if steady is None:
            raise ValueError(f"its {record.steps:,} steps are too few; let it train for at least 10 steps and 2 s")
        return cls(record, steady)

    def per_second(self) -> dict[str, float]:
        return {name: amount / self.steady.seconds for name, amount in self.steady.work.items()}

    @cached_property
    def peak_memory(self) -> dict[str, float]:
        """Return the most that any rank has been seen to use, on the host with its workers and on the device."""
        samples = (sample for each in self.record.memory.values() for sample in each)
        devices = [view.snapshot.device for view in self.record.views if view.snapshot.device]
        peaks = {
            "host": max((each.resident + (each.workers or 0) for each in samples if each.resident), default=0),
            "device": max((device.allocator.get("peak", 0) for device in devices), default=0),
        }
        return {name: size for name, size in peaks.items() if size}

    def goodput(self) -> float | None:
        parts = mean_goodput(self.record.views, earlier_goodput(self.record))
        return parts.get("productive", 0.0) / wall if (wall := sum(parts.values())) else None

    def describe(self) -> str:
        steps = f"steps {self.steady.first_step:,} to {self.steady.last_step:,}"
        return f"job {self.record.id} of run {self.record.run}, {self.record.state}, {steps}"


@dataclass(frozen=True)
class Comparison:
    NO_DIFFERENCE: ClassVar[str] = "Nothing differs in what is recorded of the commit, command, versions and hardware."

    a: Job
    b: Job

    @cached_property
    def verdict(self) -> Verdict:
        return verdict(self.a.steady, self.b.steady)

    def sentence(self) -> str:
        """Return the verdict as a sentence. Code in no region is named only if its time has more than doubled."""
        found = self.verdict
        fast, slow = (self.a, self.b) if found.change > 0 else (self.b, self.a)
        before, after = (each.steady.rank_parts.get(found.rank or 0, {}).get(NO_REGION, 0.0) for each in (fast, slow))
        view = next((view for view in slow.record.views if view.identity.rank == found.rank), slow.record.views[0])
        return found.sentence(code_in_no_region(view, start=0.0) if after > 2 * before else "") + "."

    def figures(self) -> list[Figure]:
        a, b, found = self.a, self.b, self.verdict
        rows = [Figure("step time", a.steady.seconds, b.steady.seconds, duration)]
        if found.unit != "step":
            work = f"{found.unit}s"
            rows.append(Figure(f"{work} per step", a.steady.work[work], b.steady.work[work], rate))
            rows.append(Figure(f"time per {found.unit}", found.a, found.b, short_duration))
        rows += [Figure(f"{name}/s", a.per_second().get(name), b.per_second().get(name), rate) for name in WORK]
        for name in ("host", "device"):
            rows.append(Figure(f"peak {name} memory", a.peak_memory.get(name), b.peak_memory.get(name), byte_size))
        if (before := a.goodput()) is not None and (after := b.goodput()) is not None:
            rows.append(Figure("goodput", before, after, "{:.0%}".format, relative=False, format_change=_points))
        return [row for row in rows if row.a is not None or row.b is not None]

    def parts(self, max_regions: int | None = _MAX_REGIONS) -> list[Figure]:
        """Return the parts of the step per unit of the verdict, the one that changed most first."""
        if not (self.a.steady.rank_parts and self.b.steady.rank_parts):
            return []
        a, b = (
            {name: seconds / steady.work.get(f"{self.verdict.unit}s", 1.0) for name, seconds in steady.parts.items()}
            for steady in (self.a.steady, self.b.steady)
        )
        names = [name for name in a | b if max(a.get(name, 0.0), b.get(name, 0.0)) > _NEGLIGIBLE * self.verdict.a]
        names.sort(key=lambda name: -abs(b.get(name, 0.0) - a.get(name, 0.0)))
        rest = [name for name in names if name not in (WAITING, NO_REGION)][max_regions:] if max_regions else []
        rows = [
            Figure(name, a.get(name), b.get(name), short_duration, relative=False) for name in names if name not in rest
        ]
        if rest:
            before, after = (sum(each.get(name, 0.0) for name in rest) for each in (a, b))
            rows.append(Figure(OTHER_REGIONS, before, after, short_duration, relative=False))
        return rows

    def differences(self) -> dict[str, tuple[str | None, str | None]]:
        """Return what differs in the commit, command, labels, versions and hardware. None means not recorded."""
        a, b = facts(self.a.record), facts(self.b.record)
        return {name: (a.get(name), b.get(name)) for name in a | b if a.get(name) != b.get(name)}

    def difference_rows(self) -> Iterator[tuple[str, str, str]]:
        for name, (a, b) in self.differences().items():
            if name == "command" and a and b and max(len(a), len(b)) > _MAX_COMMAND_CHARS:
                yield name, *_changed_words(self.a.record.description.command, self.b.record.description.command)
            else:
                yield name, a or "-", b or "-"

    def notes(self) -> list[str]:
        notes = ["A and B are the same job."] if self.a.record.folder.samefile(self.b.record.folder) else []
        for name, job in (("A", self.a), ("B", self.b)):
            steady = job.steady
            if steady.seconds_with_outliers > (1 + _NOTABLE_OUTLIERS) * steady.seconds:
                with_them = duration(steady.seconds_with_outliers)
                notes.append(f"{name}: A few slow steps are left out. With them, its step time is {with_them}.")
            if not steady.rank_parts:
                notes.append(f"{name}: Regions have no device time, so they cannot be compared.")
            elif any(view.snapshot.breakdown.unmeasured_reason for view in job.record.views):
                notes.append(f"{name}: Waiting for other ranks is not measured, so it counts where it happens.")
            notes += [f"{name}: {note}" for note in job.record.notes]
        if not self.a.steady.work.keys() & self.b.steady.work.keys():
            notes.append(
                "The jobs have no count of tokens or samples in common, so their steps are taken to do equal work."
            )
        return list(map(printable, notes))

    def as_dict(self) -> dict[str, Any]:
        """Return what `stepwatch compare --json` prints."""
        found = self.verdict

        def both(read: Callable[[Job], object]) -> dict[str, object]:
            return {"a": read(self.a), "b": read(self.b)}

        return {
            "version": VERSION,
            "summary": self.sentence(),
            "unit": found.unit,
            "change_percent": 100 * found.change,
            "noise_percent": 100 * found.noise,
            "within_noise": found.within_noise,
            "cause": found.cause,
            "cause_rank": None if found.within_noise else found.rank,
            "step_seconds": both(lambda job: job.steady.seconds),
            "steps_compared": both(lambda job: job.steady.steps),
            "per_step": both(lambda job: job.steady.work),
            "per_second": both(Job.per_second),
            "parts": {row.name: {"a": row.a, "b": row.b} for row in self.parts(max_regions=None)},
            "peak_memory_bytes": both(lambda job: job.peak_memory),
            "goodput": both(Job.goodput),
            "differences": {name: {"a": a, "b": b} for name, (a, b) in self.differences().items()},
            "jobs": both(lambda job: summary_as_dict(job.record)),
            "notes": self.notes(),
        }


def _points(share: float) -> str:
    return f"{100 * share:.0f} points"


def _changed_words(a: Sequence[str], b: Sequence[str]) -> tuple[str, str]:
    """Return the words of two commands that differ, each with one word on either side."""
    groups = list(difflib.SequenceMatcher(None, a, b).get_grouped_opcodes(1))

    def excerpt(words: Sequence[str], spans: list[tuple[int, int]]) -> str:
        text = " ... ".join(shlex.join(words[start:end]) for start, end in spans)
        return f"{'... ' if spans[0][0] else ''}{text}{' ...' if spans[-1][1] < len(words) else ''}"

    in_a = [(group[0][1], group[-1][2]) for group in groups]
    in_b = [(group[0][3], group[-1][4]) for group in groups]
    return excerpt(a, in_a), excerpt(b, in_b)
