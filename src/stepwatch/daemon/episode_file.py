"""The file in the runtime folder that keeps each job's episodes, for the closing summary and for the next daemon."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from stepwatch import wire
from stepwatch.daemon.episodes import sightings
from stepwatch.diagnose.episode import Episode, most_important_first
from stepwatch.diagnose.finding import Finding
from stepwatch.files import read_json, write_json
from stepwatch.segment.reader import RankView

FILE = "episodes.json"
MAX_PER_JOB = 100
MAX_IN_FILE = 400
_VERSION = 1


def load(folder: Path) -> list[Episode]:
    with contextlib.suppress(ValueError):
        return wire.decode(list[Episode], (read_json(folder / FILE) or {}).get("episodes"))
    return []


def save(folder: Path, episodes: Sequence[Episode]) -> None:
    """Raises OSError."""
    write_json(folder / FILE, {"version": _VERSION, "episodes": wire.encode(episodes)})


def bounded(episodes: Iterable[Episode]) -> list[Episode]:
    """Keep each job's most important episodes, and of all those the newest. Return them oldest first."""
    counts: Counter[tuple[str, str]] = Counter()
    kept = []
    for episode in most_important_first(episodes):
        counts[episode.run, episode.job] += 1
        if counts[episode.run, episode.job] <= MAX_PER_JOB:
            kept.append(episode)
    return sorted(kept, key=lambda each: each.began)[-MAX_IN_FILE:]


def job_episodes(views: Sequence[RankView], current: Iterable[Finding] = ()) -> list[Episode]:
    """Return every episode of these ranks' jobs, oldest first.

    `current` are the findings that hold now, or held as the job ended. The daemon may not have seen them yet.
    """
    jobs = {(view.identity.run, view.identity.job) for view in views}
    launches = {view.identity.launch for view in views} - {""}
    folders = {view.path.parent for view in views if view.path.name}
    recorded = (episode for folder in folders for episode in load(folder))
    episodes = [each for each in recorded if (each.run, each.job) in jobs or each.launch in launches]
    return with_findings(episodes, current, views)


def with_findings(recorded: Iterable[Episode], current: Iterable[Finding], views: Sequence[RankView]) -> list[Episode]:
    """Merge the `current` findings into the episodes, extending one or adding one. Return them oldest first."""
    episodes = list(recorded)
    holding = {(each.run, each.kind, each.topic): index for index, each in enumerate(episodes) if each.state == "holds"}
    for key, (_, sighting) in sightings(current, views).items():
        if key in holding:
            episodes[holding[key]] = episodes[holding[key]].extended(sighting)
        else:
            episodes.append(sighting)
    return sorted(episodes, key=lambda each: each.began)
