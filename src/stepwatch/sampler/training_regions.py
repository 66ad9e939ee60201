"""Reads the training thread's time in its regions, and keeps `eval` and `checkpoint` out of that time."""

from collections import defaultdict

from stepwatch.sampler.device_steps import DATA
from stepwatch.sampler.region_reading import InPauses, RegionReading
from stepwatch.sampler.threads import NO_REGION, OpenRegion, Threads
from stepwatch.sampler.timers import PAUSING_REGIONS, RegionTimer

_CLOCK_SLACK_S = 1e-6
_MIN_NESTED_SHARE = 0.01


class TrainingRegions:
    def __init__(self, threads: Threads) -> None:
        self.timers: list[RegionTimer] = []  # the training thread's, without those that pause the step
        self._threads = threads
        self._in_pauses = InPauses({}, {})
        self.before_pause = self.read()  # as the latest pause began
        self._open_before_pause: dict[OpenRegion, float] = {}
        self._data_calls_before_pause = self._data_calls_in_pauses = 0

    def read(self) -> RegionReading:
        open_calls = []
        if self._threads.training.innermost is not NO_REGION:
            open_calls = [(call.name, call.open_seconds()) for call in self._open_calls()]
        return RegionReading([timer.read() for timer in self.timers], open_calls, self._in_pauses)

    def data_calls(self) -> int:
        """Return the finished calls of `data`, without those of pauses that have ended."""
        return sum([timer.read()[2] for timer in self.timers if timer.name == DATA]) - self._data_calls_in_pauses

    def nesting(self) -> dict[str, dict[str, float]]:
        """Return each nested region's share of its time that is directly inside each other region. Any thread."""
        totals: defaultdict[str, float] = defaultdict(float)
        nested: defaultdict[tuple[str, str], float] = defaultdict(float)
        for timer, total, _, _, inside in map(RegionTimer.read, self.timers):
            totals[timer.name] += total
            for outer, seconds in inside.items():
                if outer in PAUSING_REGIONS:
                    totals[timer.name] -= seconds
                elif outer != NO_REGION.name:
                    nested[timer.name, outer] += seconds
        shares: dict[str, dict[str, float]] = {}
        for (name, outer), seconds in nested.items():
            if totals[name] > 0 and seconds >= _MIN_NESTED_SHARE * totals[name]:
                shares.setdefault(name, {})[outer] = round(min(seconds / totals[name], 1.0), 3)
        return shares

    def begin_pause(self) -> None:
        self.before_pause = self.read()
        self._data_calls_before_pause = self.data_calls()
        self._open_before_pause = {call: call.open_seconds() for call in self._open_calls()}

    def end_pause(self, seconds: float) -> None:
        """Take a pause out of the totals: all of it for the regions around it, and the calls made inside it."""
        self._data_calls_in_pauses += self.data_calls() - self._data_calls_before_pause
        now, before, earlier = self.read(), self.before_pause, self._in_pauses
        around = [
            call
            for call in self._open_calls()
            if call in self._open_before_pause and not 0 < call.open_seconds() < seconds - _CLOCK_SLACK_S
        ]
        whole = _gained(now.seconds(), before.seconds()) | {call.name: seconds for call in around}
        own = _gained(now.self_seconds(), before.self_seconds())
        # An inferred pause begins and ends in the past. The innermost region around all of it makes up the difference.
        if around and (open_seconds := around[0].open_seconds()):
            own[around[0].name] += seconds - (open_seconds - self._open_before_pause[around[0]])
        self._in_pauses = InPauses(_added(earlier.seconds, whole), _added(earlier.self_seconds, own))

    def _open_calls(self) -> list[OpenRegion]:
        return [call for call in self._threads.training.open_regions() if call.name not in PAUSING_REGIONS]


def _gained(now: dict[str, float], before: dict[str, float]) -> dict[str, float]:
    return {name: total - before.get(name, 0.0) for name, total in now.items()}


def _added(totals: dict[str, float], more: dict[str, float]) -> dict[str, float]:
    return totals | {name: totals.get(name, 0.0) + seconds for name, seconds in more.items()}
