"""Follows findings over time, and decides when one is worth a line in the log or a capture. It does no I/O."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from stepwatch.diagnose.episode import Episode
from stepwatch.diagnose.finding import Finding
from stepwatch.diagnose.kinds import KINDS, supersedes
from stepwatch.segment.reader import RankView

CONFIRMED_AFTER_S = 5.0  # since a finding first held
CLEARED_AFTER_S = 10.0  # since it stopped holding
REPEAT_AFTER_S = 300.0  # a finding that comes and goes is announced at most this often

_Key = tuple[str, str, str]  # the run, the kind and the topic


class Event(Enum):
    BEGAN = auto()
    CONFIRMED = auto()
    CLEARED = auto()


class Change(NamedTuple):
    event: Event
    finding: Finding  # the episode's latest
    episode: Episode


@dataclass
class _Open:
    """An episode that is not over yet. Short gaps do not end it."""

    episode: Episode
    finding: Finding  # the latest
    segments: set[Path]  # of the ranks that it names
    first_seen: float
    absent_since: float | None = None
    announced: bool = False
    confirmed: bool = False


def sightings(found: Iterable[Finding], ranks: Sequence[RankView]) -> dict[_Key, tuple[Finding, Episode]]:
    """Return each finding with the episode that it would be by itself."""
    identities = {view.identity.run: view.identity for view in sorted(ranks, key=lambda view: view.identity.started)}
    seen = {}
    for finding in found:
        topic, identity = str(KINDS[finding.kind].episode_key(finding)), identities[finding.run]
        episode = Episode.of(finding, job=identity.job, launch=identity.launch, topic=topic)
        seen[finding.run, finding.kind, topic] = finding, episode
    return seen


class EpisodeTracker:
    """Joins findings into episodes. Its delays are in seconds, not updates, because every scrape causes an update."""

    def __init__(self, recorded: Iterable[Episode] = ()) -> None:
        """`recorded` are an earlier daemon's episodes. Those that still hold go on, and are not announced again."""
        self._open: dict[_Key, _Open] = {}
        self._announced_at: dict[_Key, float] = {}
        self._inherited = [episode for episode in recorded if episode.state == "holds"]
        self._ended = [episode for episode in recorded if episode.state != "holds"]

    def take_ended(self) -> list[Episode]:
        """Return the episodes that have ended since the last call."""
        ended, self._ended = self._ended, []
        return ended

    def open_episodes(self) -> list[Episode]:
        return [*self._inherited, *(each.episode for each in self._open.values())]

    def update(self, found: Sequence[Finding], ranks: Sequence[RankView], now: float) -> list[Change]:
        """Take the findings that hold now, and return what has happened since the last update."""
        live = {view.path: view for view in ranks if view.alive}
        runs = {view.identity.run for view in live.values()}  # the others have no log to write to
        current = sightings((finding for finding in found if finding.run in runs), ranks)
        self._resume_inherited(list(live.values()), now)
        self._announced_at = {key: at for key, at in self._announced_at.items() if now - at < REPEAT_AFTER_S}
        changes = [change for key, seen in current.items() for change in self._holds(key, *seen, ranks, now)]
        for key in [key for key in self._open if key not in current]:
            changes += self._is_absent(key, found, live, now)
        return changes

    def _resume_inherited(self, live: Sequence[RankView], now: float) -> None:
        jobs = {(view.identity.run, view.identity.job) for view in live}
        for episode in self._inherited:
            key = (episode.run, episode.kind, episode.topic)
            if (episode.run, episode.job) in jobs and episode.kind in KINDS and episode.ranks and key not in self._open:
                finding = episode.as_finding()
                self._open[key] = _Open(episode, finding, _segments(finding, live), now, announced=True, confirmed=True)
            else:
                self._ended.append(episode)
        self._inherited = []

    def _holds(
        self, key: _Key, finding: Finding, sighting: Episode, ranks: Sequence[RankView], now: float
    ) -> Iterator[Change]:
        if key in self._open and self._open[key].episode.job != sighting.job:
            self._ended.append(self._open.pop(key).episode)  # another job has taken the run's name
        named = _segments(finding, ranks)
        each = self._open.setdefault(key, _Open(sighting, finding, named, first_seen=now))
        each.episode = each.episode.extended(sighting)
        each.finding, each.segments, each.absent_since = finding, named, None
        if not each.announced and key not in self._announced_at:
            each.announced, self._announced_at[key] = True, now
            yield Change(Event.BEGAN, finding, each.episode)
        if not each.confirmed and now - each.first_seen >= CONFIRMED_AFTER_S:
            each.confirmed = True
            yield Change(Event.CONFIRMED, finding, each.episode)

    def _is_absent(self, key: _Key, found: Sequence[Finding], live: dict[Path, RankView], now: float) -> list[Change]:
        """End the episode if its time is up. Return a change if the log should say that it has cleared."""
        each = self._open[key]
        if each.absent_since is None:
            each.absent_since = now
        # The state is set at once, because the job may end before the episode does. If its ranks have ended, it stays.
        if each.segments <= live.keys():
            if any(_replaces(finding, each.finding) for finding in found):
                each.episode = dataclasses.replace(each.episode, state="replaced")
            elif any(live[path].snapshot.stall_info for path in each.segments):
                return []  # wait for progress: a peer's expected pause can hide a stall that is not over
            else:
                each.episode = dataclasses.replace(each.episode, state="cleared")
        if now - each.absent_since < CLEARED_AFTER_S:
            return []
        self._ended.append(self._open.pop(key).episode)
        has_cleared = each.episode.state == "cleared" and each.segments <= live.keys()
        return [Change(Event.CLEARED, each.finding, each.episode)] if has_cleared and each.announced else []


def _segments(finding: Finding, ranks: Sequence[RankView]) -> set[Path]:
    """Return the segments of the finding's ranks and of its peer: a finding has not cleared if its peer just ended."""
    named = {*finding.ranks, finding.peer}
    return {view.path for view in ranks if view.identity.run == finding.run and view.identity.rank in named}


def _replaces(finding: Finding, earlier: Finding) -> bool:
    same_but_for_cause = (finding.kind, finding.rank) == (earlier.kind, earlier.rank)
    return finding.run == earlier.run and (same_but_for_cause or supersedes(finding, earlier))
