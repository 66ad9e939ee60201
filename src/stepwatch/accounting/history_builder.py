"""Turns the training thread's raw totals into the rank's history and its goodput."""

from collections import defaultdict

from stepwatch.accounting.goodput import Goodput
from stepwatch.accounting.group_waits import GroupWaits
from stepwatch.accounting.history_sampler import RawTotals
from stepwatch.sampler.device_steps import DATA, WaitPlace
from stepwatch.segment import history
from stepwatch.segment.history import HistoryPoint, HistoryWriter


class HistoryBuilder:
    def __init__(self, goodput: Goodput) -> None:
        self.history = HistoryWriter()
        self.group_waits = GroupWaits()
        self.clock: str | None = "host"
        self.point: HistoryPoint | None = None  # the latest
        self.usual_step_seconds = 0.0  # from one step's end to the next, lately
        self.has_timings = False  # the time in waits and regions is known for some steps
        self._goodput = goodput
        self._previous: RawTotals | None = None

    def add(self, totals: RawTotals, cpu_wait: float) -> None:
        previous, self._previous = self._previous, totals
        self.clock = totals.clock
        if previous is None or self.point is None:
            self._goodput.end_startup(totals.at, totals.excluded)
            self._append(HistoryPoint(0), totals, cpu_wait, {})
            return
        steps = totals.steps - previous.steps
        excluded = {kind: max(seconds - previous.excluded[kind], 0.0) for kind, seconds in totals.excluded.items()}
        elapsed = max(totals.at - previous.at - sum(excluded.values()), 0.0)
        gained: dict[str | WaitPlace, float] = {}
        if totals.clock and totals.clock == previous.clock and steps:
            gained = {key: max(now - previous.seconds.get(key, 0.0), 0.0) for key, now in totals.seconds.items()}
            self.has_timings |= totals.steps_covered > previous.steps_covered
        wait, regions = _split(gained, elapsed)
        data = regions.get(DATA, 0.0)
        in_steps = min(max(totals.step_seconds - previous.step_seconds, 0.0), elapsed)
        data_in_steps = data - min(data, elapsed - in_steps) if totals.data_between_steps else data
        self._goodput.add_steps(
            totals.at,
            totals.excluded,
            elapsed=elapsed,
            productive=max(in_steps - data_in_steps, 0.0),
            data=data if totals.clock and DATA in totals.seconds else None,
        )
        if steps:
            self.usual_step_seconds = elapsed / steps
            untimed = [max(now - before, 0.0) for now, before in zip(totals.untimed, previous.untimed, strict=True)]
            point = self.point._replace(
                elapsed=self.point.elapsed + elapsed,
                wait=self.point.wait + wait,
                paused=self.point.paused + sum(excluded.values()) - excluded["capture"],
                checkpoint=self.point.checkpoint + excluded["checkpoint"],
                capture=self.point.capture + excluded["capture"],
                untimed_steps=self.point.untimed_steps + untimed[0],
                untimed_elapsed=self.point.untimed_elapsed + untimed[1],
                untimed_wait=self.point.untimed_wait + untimed[2],
                regions=self._add_regions(self.point.regions, regions),
            )
            self._append(point, totals, cpu_wait, gained)

    def _add_regions(self, before: tuple[float, ...], seconds: dict[str, float]) -> tuple[float, ...]:
        names = self.history.regions
        for name in seconds.keys() - names:
            if len(names) < history.MAX_REGIONS - 1 or name == DATA:  # the last column is kept free for `data`
                self.history.add_region(name)
        before += (0.0,) * (len(names) - len(before))
        return tuple([total + seconds.get(name, 0.0) for name, total in zip(names, before, strict=True)])

    def _append(
        self, point: HistoryPoint, totals: RawTotals, cpu_wait: float, gained: dict[str | WaitPlace, float]
    ) -> None:
        self.point = point._replace(
            steps=totals.steps,
            number=totals.number,
            at=totals.at,
            tokens=totals.tokens,
            samples=totals.samples,
            elements=totals.elements,
            workloads=totals.workloads,
            calls=totals.calls,
            gc=totals.gc,
            compiling=totals.compiling,
            compilations=totals.compilations,
            retries=totals.retries,
            cpu_wait=cpu_wait,
        )
        self.history.add(self.point)
        self.group_waits.add(self.point, gained)


def _split(gained: dict[str | WaitPlace, float], elapsed: float) -> tuple[float, dict[str, float]]:
    """Return the time spent waiting, and the time in each region less the waits inside it."""
    wait = 0.0
    regions: defaultdict[str, float] = defaultdict(float)
    for key, seconds in gained.items():
        if isinstance(key, str):
            regions[key] += seconds
        else:
            wait += seconds
            for name in key.regions:
                regions[name] -= seconds
    # On the host, a region that encloses many steps adds all of its time when it ends.
    return min(wait, elapsed), {name: min(max(seconds, 0.0), elapsed) for name, seconds in regions.items()}
