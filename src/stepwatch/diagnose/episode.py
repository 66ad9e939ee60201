"""An episode is one period in which a finding held. It stays on record after the finding has cleared."""

import dataclasses
import time
from collections.abc import Iterable
from dataclasses import dataclass

from stepwatch.diagnose.finding import Finding
from stepwatch.formatting import long_duration, printable, time_span
from stepwatch.wire import key

LAST_DATE = 2**33  # a later Unix time can only come from a damaged file


@dataclass(frozen=True, kw_only=True)
class Episode:
    kind: str = key("kind")
    run: str = key("run")
    job: str = key("job", "")
    launch: str = key("launch", "")  # identifies the `stepwatch run`, which can outlast restarts of the job
    topic: str = key("topic", "")  # tells apart the episodes of one kind that can hold at the same time
    ranks: list[int] = key("ranks")
    cause: str = key("cause")
    step: int = key("step", 0)  # in which it began
    message: str = key("message")  # of the finding at its worst
    advice: str = key("advice", "")
    severity: float = key("severity", 0.0)  # that finding's `seconds`
    began: float = key("began")  # Unix time
    lasted_seconds: float = key("lasted_seconds", 0.0)
    lost_seconds: float | None = key("lost_seconds", None)
    # "holds" if it held when the job was last judged, "cleared", or "replaced" if another finding now explains it.
    state: str = key("state", "holds")

    @classmethod
    def of(cls, finding: Finding, *, job: str, launch: str, topic: str) -> "Episode":
        return cls(
            kind=finding.kind,
            run=finding.run,
            job=job,
            launch=launch,
            topic=topic,
            ranks=list(finding.ranks),
            cause=finding.cause,
            step=finding.step,
            message=finding.message,
            advice=finding.advice,
            severity=finding.seconds or 0.0,
            began=finding.began or 0.0,
            lasted_seconds=finding.lasted_seconds or 0.0,
            lost_seconds=finding.lost_seconds,
        )

    def as_finding(self) -> Finding:
        return Finding(
            kind=self.kind,
            run=self.run,
            rank=self.ranks[0],
            ranks=tuple(self.ranks),
            cause=self.cause,
            message=self.message,
            step=self.step,
            seconds=self.severity,
        )

    def extended(self, later: "Episode") -> "Episode":
        """Join a later sighting. Its period may overlap this one's, and the time lost there must count only once."""
        began = min(self.began, later.began)
        ended = max(each.began + each.lasted_seconds for each in (self, later))
        lost = self.lost_seconds
        if later.lost_seconds is not None:
            share_before = min(max(later.began - self.began, 0.0) / max(self.lasted_seconds, 1e-9), 1.0)
            lost = max(lost or 0.0, share_before * (lost or 0.0) + later.lost_seconds)
        worst = later if later.severity >= 0.9 * self.severity else self  # a later one has more evidence
        severity = max(self.severity, later.severity)
        return dataclasses.replace(
            worst, severity=severity, began=began, lasted_seconds=ended - began, lost_seconds=lost, state=later.state
        )

    def describe_cost(self) -> str:
        """Return a phrase such as "lasted 42 s and cost 12.0 s"."""
        cost = "" if self.lost_seconds is None else f" and cost {long_duration(self.lost_seconds)}"
        return f"lasted {time_span(self.lasted_seconds)}{cost}"

    def describe(self) -> str:
        """Return one line with the local time, the kind, the message, and the length and cost. It has no advice."""
        when = time.strftime("%b %d %H:%M:%S", time.localtime(min(self.began, LAST_DATE)))
        ending = {"cleared": "cleared; ", "replaced": "gave way to another finding; "}.get(self.state, "")
        cost = f" ({ending}{self.describe_cost()})" if self.lasted_seconds else ""
        return printable(f"{when} {self.kind}: {self.message}{cost}")


def most_important_first(episodes: Iterable[Episode]) -> list[Episode]:
    """Sort those that still hold before the others, and then the costliest first."""
    return sorted(episodes, key=lambda each: (each.state != "holds", -(each.lost_seconds or 0.0)))
