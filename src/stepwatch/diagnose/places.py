"""Names the code behind a rank's time in no region, from the samples of its training thread's place."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from stepwatch.formatting import printable
from stepwatch.segment.history import HistoryPoint
from stepwatch.segment.places import Flag, Place, PlaceSample
from stepwatch.segment.reader import RankView
from stepwatch.segment.split import StepSplit

MIN_SAMPLES = 8  # in no region, before any code is named
_MAX_RANKS = 32  # the samples of this many ranks, evenly spaced, stand for a larger job's
_RECENT_S = 30.0
_NOTABLE_PERCENT = 10
_STANDARD_ERRORS = 2.0
_MIN_PART = 0.2  # of the samples, for code that has no majority
_MIN_PART_SAMPLES = 4


@dataclass(frozen=True)
class Code:
    """A function, or one line of a function that contains the training loop."""

    place: Place  # with the line that was sampled most
    samples: int  # in it, or in what it calls
    late: int  # how many of those have Flag.LATE
    synchronising: int  # how many have Flag.SYNCHRONISES
    depth: int

    def __str__(self) -> str:
        return printable(f"`{self.place.function}` ({self.place.file}:{self.place.line})")


@dataclass(frozen=True)
class Explanation:
    """Where the time in no region went."""

    code: list[Code]  # empty if there are too few samples, or if they are spread widely
    mostly: bool  # the first has more than half of that time, beyond reasonable doubt
    samples: int  # in no region

    def names(self) -> str:
        return f"{'mostly' if self.mostly else 'partly'} in {' and '.join(map(str, self.code))}"

    def __str__(self) -> str:
        """Return a phrase such as "mostly in `get_batch` (train.py:31)", or "" if no code stands out."""
        if not self.code:
            return ""
        text, first = self.names(), self.code[0]
        if self.mostly and 2 * first.synchronising > first.samples:
            return f"{text}, where the host is merely waiting for the device"
        return f"{text} or the Python code just before it" if 2 * first.late > first.samples else text


def explain(samples: Sequence[PlaceSample], measured_share: float = 0.0) -> Explanation:
    """`measured_share` is the share of the host's time that the timers put in no region, if that is known."""
    outside = [sample for sample in samples if sample.flags & Flag.NO_REGION]
    if len(outside) < MIN_SAMPLES:
        return Explanation([], mostly=False, samples=len(outside))
    # Short runs of Python code keep the GIL, so their samples slip into the next region. The timers show how many.
    total = len(outside)
    if _bound(total, len(samples), +1) < measured_share:
        total = round(measured_share * len(samples))
    found = _count(outside)
    if majority := [code for code in found.values() if _bound(code.samples, total, -1) > 0.5]:
        return Explanation([max(majority, key=_usefulness)], mostly=True, samples=len(outside))
    enough = max(_MIN_PART * total, _MIN_PART_SAMPLES)
    parts: list[Code] = []
    left = outside
    while len(parts) < 2 and (large := [code for code in _count(left).values() if code.samples >= enough]):
        parts.append(max(large, key=_usefulness))
        left = [sample for sample in left if _key(parts[-1].place) not in map(_key, sample.stack)]
    return Explanation(sorted(parts, key=lambda code: -code.samples), mostly=False, samples=len(outside))


def describe_no_region(splits: Sequence[tuple[RankView, StepSplit]], percent: int | None, on_device: bool) -> list[str]:
    """Return sentences on the ranks' time in no region, unless it is small. `percent` is its share, if measured."""
    spaced = splits[:: math.ceil(len(splits) / _MAX_RANKS)]
    samples = [sample for view, split in spaced for sample in _samples(view, split.start, split.end)]
    sentences = []
    if percent is not None and percent >= _NOTABLE_PERCENT:
        # A line that only waits for the device did not cause the device's time in no region.
        enough = [sample for view, split in splits for sample in _enough_samples(view, split)]
        found = explain(_keep(enough, synchronising=False), percent / 100)
        if found.code:
            where = f", {found}"
        elif all(view.snapshot.places is None for view, _ in splits):
            where = "; its code is not sampled on free-threaded Python"
        elif on_device and len(samples) >= 2 * MIN_SAMPLES:
            where = ", which includes device work that was launched outside regions"
        else:
            where = (
                "; there are too few samples to name its code" if found.samples < MIN_SAMPLES else ", in many places"
            )
        sentences.append(f"{percent}% of the step is in no region{where}.")
    if on_device:
        sentences += _describe_host(samples, percent)
    return sentences


def _describe_host(samples: Sequence[PlaceSample], device_percent: int | None) -> list[str]:
    """Say where the host of a device job is while it is in no region, as far as the device's time does not show it."""
    sentences = []
    for synchronising in (False, True):
        found = explain(_keep(samples, synchronising))
        if not found.code:
            continue
        spends = f"The host spends about {found.samples / len(samples):.0%} of the step"
        surely_percent = 100 * _bound(found.samples, len(samples), -1)
        if synchronising:
            if surely_percent >= _NOTABLE_PERCENT:
                sentences.append(f"{spends} merely waiting for the device, {found.names()}.")
        elif surely_percent >= (device_percent or 0) + _NOTABLE_PERCENT:
            busy = " The device is busy with regions meanwhile, so the host may merely be waiting for it."
            sentences.append(f"{spends} in no region, {found}.{'' if device_percent is None else busy}")
    return sentences


def _keep(samples: Sequence[PlaceSample], synchronising: bool) -> list[PlaceSample]:
    """Keep the samples that do, or do not, synchronise with the device. The rest count as being in a region."""
    return [
        each if bool(each.flags & Flag.SYNCHRONISES) == synchronising else each._replace(flags=0) for each in samples
    ]


def code_in_no_region(view: RankView, start: float | None = None, end: float = math.inf) -> str:
    """Return a phrase such as "mostly in `get_batch` (train.py:31)", or "" if the samples do not tell.

    `start` and `end` are monotonic times, such as `HistoryPoint.at`. The default is the last 30 seconds.
    """
    return str(explain(_samples(view, view.snapshot.taken - _RECENT_S if start is None else start, end)))


def code_that_grew(
    view: RankView, slow: tuple[HistoryPoint, HistoryPoint], usual: tuple[HistoryPoint, HistoryPoint]
) -> str:
    """Name the code in no region that explains most of the extra time per step, as `code_in_no_region` does.

    `slow` and `usual` are each the first and last point of a range of steps.
    """
    now, before = (_samples(view, first.at, last.at) for first, last in (slow, usual))
    now_s, before_s = (
        (last.elapsed - first.elapsed) / max(last.steps - first.steps, 1) for first, last in (slow, usual)
    )
    if not before or now_s <= before_s:
        return ""
    earlier, grown = _count(before), []
    for key, code in _count(now).items():
        was = earlier[key].samples / len(before) * before_s if key in earlier else 0.0
        gained = code.samples / len(now) * now_s - was
        surely_grew = _bound(code.samples, len(now), -1) * now_s > was
        if code.samples >= _MIN_PART_SAMPLES and surely_grew and gained > (now_s - before_s) / 2:
            grown.append(code)
    return str(Explanation([max(grown, key=_usefulness)], mostly=True, samples=len(now))) if grown else ""


def _samples(view: RankView, start: float, end: float) -> list[PlaceSample]:
    return view.snapshot.places.between(start, end) if view.snapshot.places else []


def _enough_samples(view: RankView, split: StepSplit) -> list[PlaceSample]:
    """A small share of the recent steps never has enough samples, so go back as far as it takes to get them."""
    times = [sample.at for sample in _samples(view, 0.0, split.end) if sample.flags & Flag.NO_REGION]
    return _samples(view, min([split.start, *times[-2 * MIN_SAMPLES :]]), split.end)


def _key(place: Place) -> tuple[str, str, int]:
    return place.function, place.file, place.line if place.in_loop else 0


def _usefulness(code: Code) -> tuple[bool, int, int]:
    """The job's own code says more than a library's, and a function says more than its caller."""
    return code.place.own, code.depth, code.samples


def _count(samples: Sequence[PlaceSample]) -> dict[tuple[str, str, int], Code]:
    seen: defaultdict[tuple[str, str, int], list[tuple[Place, int, int]]] = defaultdict(list)
    for sample in samples:
        # A recursive function counts once, at its innermost call.
        for key, hit in {_key(place): (place, depth, sample.flags) for depth, place in enumerate(sample.stack)}.items():
            seen[key].append(hit)
    return {
        key: Code(
            place=Counter(place for place, _, _ in hits).most_common(1)[0][0],
            samples=len(hits),
            late=sum(bool(flags & Flag.LATE) for _, _, flags in hits),
            synchronising=sum(bool(flags & Flag.SYNCHRONISES) for _, _, flags in hits),
            depth=max(depth for _, depth, _ in hits),
        )
        for key, hits in seen.items()
    }


def _bound(hits: int, total: int, side: int) -> float:
    """Return the lower (-1) or upper (+1) end of Wilson's confidence interval for a share."""
    z = _STANDARD_ERRORS
    return (hits + z * z / 2 + side * z * math.sqrt(hits * (total - hits) / total + z * z / 4)) / (total + z * z)
