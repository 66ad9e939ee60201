"""Decides whether a rank is running, stalled, finished or dead."""

import math
from bisect import bisect_left
from collections.abc import Hashable, Iterable, Sequence
from itertools import pairwise

from stepwatch.diagnose import stall_limits as limits
from stepwatch.segment import recent
from stepwatch.segment.reader import RankView
from stepwatch.segment.snapshot import Activity, StallInfo

STATES = ("running", "stalled", "finished", "dead")

_PAUSE_LAG_S = 2.0  # a snapshot reports an expected pause up to this much later
_STEPS_AHEAD = 2  # a peer that finishes more steps than this without a rank does not train in step with it


def rank_state(view: RankView, others: Iterable[RankView] = ()) -> str:
    """Return one of STATES. `others` are the node's ranks, and may include this one and those of other runs."""
    if not view.alive:
        return "finished" if view.snapshot.ended == "finished" else "dead"
    return "stalled" if _is_idle_for_long(view) and _stalled_seconds(view, others) else "running"


def rank_states(views: Sequence[RankView]) -> list[str]:
    """Return each rank's `rank_state` among these, in a time that does not grow with the square of their number."""
    return [
        ("stalled" if seconds else "running") if view.alive else rank_state(view)
        for view, seconds in zip(views, stalled_seconds(views), strict=True)
    ]


def stalled_seconds(views: Sequence[RankView]) -> list[float]:
    """Return each stalled rank's `quiet_seconds`, and 0 for the others."""
    ages = sorted(map(_age_of_recent_steps, views))
    judged: dict[Hashable, float] = {}

    def judge(view: RankView) -> float:
        # Ranks that may be waiting for the same peers get the same result.
        own, waiting = view.identity, is_waiting(view)
        is_usual = waiting or (may_be_waiting(view) and not _trains_without(view, view))
        left_out = 0 if waiting else bisect_left(ages, view.idle_seconds)
        key = own.run, own.job, own.stall_s, waiting, left_out, None if is_usual else own.rank
        if key not in judged:
            judged[key] = _stalled_seconds(view, views)
        return judged[key]

    return [judge(view) if view.alive and _is_idle_for_long(view) else 0.0 for view in views]


def _is_idle_for_long(view: RankView) -> bool:
    return view.idle_seconds > (view.identity.stall_s or limits.MIN_STALL_S)


def _stalled_seconds(view: RankView, others: Iterable[RankView]) -> float:
    peers = job_peers(view, others)
    return seconds if (seconds := quiet_seconds(view, peers)) > stall_limit(view, peers) else 0.0


def job_peers(view: RankView, others: Iterable[RankView]) -> list[RankView]:
    """Return the other ranks of the same job."""
    own = view.identity
    return [
        other
        for other in others
        if (other.identity.run, other.identity.job) == (own.run, own.job) and other.identity.rank != own.rank
    ]


def current_stall_info(view: RankView) -> StallInfo | None:
    """Return where an idle rank is, unless it has been active since it published that."""
    return view.snapshot.stall_info if view.snapshot.taken >= view.now - view.idle_seconds else None


def is_waiting(view: RankView) -> bool:
    """Return whether the rank is seen to wait for other ranks.

    The flag in the mapped part changes up to a tick before the time of the last activity does. So an idle rank's
    snapshot comes first: with the flag, a wait that has just begun or ended would seem to have lasted for long.
    """
    info = current_stall_info(view)
    return info.in_collective if info and view.snapshot.activity and not view.silent_seconds else view.waiting


def may_be_waiting(view: RankView) -> bool:
    """Return whether the rank is waiting for other ranks, or that cannot be ruled out.

    With a device it never can: the host runs ahead of a collective, and blocks wherever it next synchronises.
    """
    breakdown = view.snapshot.breakdown
    return is_waiting(view) or breakdown.wait_seconds is None or breakdown.clock != "host"


def context(view: RankView) -> str:
    """Return what the rank is doing, as one of the contexts in `stall_limits`."""
    published = view.snapshot.activity.context if view.snapshot.activity else ""
    if published and current_stall_info(view):
        return published
    if view.paused:
        known = (each for each in (view.region, published) if each in (limits.EVAL, limits.CHECKPOINT, limits.FINISHED))
        return next(known, None) or limits.CAPTURE
    if published == limits.STARTUP and not view.ring and view.open_step is None:
        return published
    steps = view.ring[-1].steps if view.ring else 0
    return limits.loop_context(steps, in_step=view.open_step is not None, in_data=view.region == "data")


def quiet_seconds(view: RankView, peers: list[RankView]) -> float:
    """Return the seconds since the last activity of the rank, or of any peer that it may be waiting for."""
    return min(map(_unexplained_seconds, _with_awaited(view, peers)))


def in_expected_pause(view: RankView, others: Iterable[RankView]) -> bool:
    """Return whether the rank, or a peer that it may be waiting for, is starting up, paused, compiling or the like."""
    return any(
        context(each) in limits.EXPECTED_PAUSES or each.now - each.snapshot.last_expected_pause < _PAUSE_LAG_S
        for each in _with_awaited(view, job_peers(view, others))
        if not is_waiting(each)
    )


def stall_limit(view: RankView, peers: list[RankView]) -> float:
    """Return the `quiet_seconds` after which the rank is stalled.

    A rank that waits gets the limit of the ranks that it waits for, whatever it is doing itself.
    """
    ranks = _with_awaited(view, peers)
    behind = behind_on_collectives(ranks)
    working = [each for each in ranks if not is_waiting(each)]
    limit = max((_limit_at_work(each, view, ranks, behind) for each in working), default=_limit_of_deadlock(ranks))
    has_other_nodes = view.identity.world_size > 1 + len(peers)
    if has_other_nodes and all(map(_seems_to_wait, ranks)) and not behind and not view.identity.stall_s:
        # What the other node is doing cannot be seen from here.
        return max(limit, limits.LONG_S, *(_limit(each, limits.WAITING) for each in ranks))
    return limit


def _with_awaited(view: RankView, peers: list[RankView]) -> list[RankView]:
    """Return the rank, and the live peers that it may be waiting for."""
    if not may_be_waiting(view):
        return [view]
    return [view, *(peer for peer in peers if peer.alive and (is_waiting(view) or not _trains_without(peer, view)))]


def _trains_without(peer: RankView, view: RankView) -> bool:
    return _age_of_recent_steps(peer) < view.idle_seconds


def _age_of_recent_steps(view: RankView) -> float:
    return view.now - view.ring[-1 - _STEPS_AHEAD].ended if len(view.ring) > _STEPS_AHEAD else math.inf


def _unexplained_seconds(view: RankView) -> float:
    if view.snapshot.activity:
        return view.idle_seconds
    # A rank of an earlier release shows no activity but its steps, so its expected pauses have to count as activity.
    return 0.0 if view.paused or not view.ring else min(view.idle_seconds, view.now - view.snapshot.last_expected_pause)


def _limit_at_work(working: RankView, judged: RankView, ranks: list[RankView], behind: set[int]) -> float:
    """Return the limit that a rank which is not seen to wait gives the rank being judged, which may be itself."""
    doing = context(working)
    if doing == limits.FINISHED and is_waiting(judged):
        doing = limits.CAPTURE  # any long pause: the wait ends in a timeout, however long the other may take
    elif doing == limits.STARTUP and any(context(each) != limits.STARTUP for each in ranks):
        doing = limits.FIRST_STEPS
    elif doing == limits.BETWEEN_STEPS and behind and working.identity.rank not in behind and may_be_waiting(working):
        doing = limits.STEP  # its device waits in a collective that another rank has not begun
    return _limit(working, doing)


def _limit_of_deadlock(ranks: list[RankView]) -> float:
    """Return the limit for ranks that all wait. It is short in any phase, unless all have waited long before."""
    limit = min(_limit(each, limits.WAITING) for each in ranks)
    on_device = any(each.snapshot.device and context(each) in limits.EXPECTED_PAUSES for each in ranks)
    if on_device and not ranks[0].identity.stall_s:
        return max(limit, limits.BETWEEN_STEPS_S)  # a group's first collective sets up its communicator
    return limit


def _limit(view: RankView, doing: str) -> float:
    activity = view.snapshot.activity or Activity(longest_gaps={doing: _longest_in_steps(view)})
    kinds = (doing, limits.FROZEN) if view.silent_seconds else (doing,)
    return limits.stall_limit(
        doing,
        stall_s=view.identity.stall_s,
        step_seconds=view.recent_stats("host").get("p90", 0.0),
        longest_gap=max(activity.longest_gaps.get(kind, 0.0) for kind in kinds),
        earlier_pauses=activity.pauses.get(doing, 0),
    )


def _seems_to_wait(view: RankView) -> bool:
    return is_waiting(view) or (may_be_waiting(view) and view.region != "data" and not view.silent_seconds)


def _longest_in_steps(view: RankView) -> float:
    """Estimate the longest gap to expect of a rank of an earlier release, which does not record its gaps."""
    steps = recent.recent_steps(view.ring)
    gaps = [step.seconds for step in steps]
    if view.open_step is None:
        gaps += [b.ended - b.seconds - a.ended for a, b in pairwise(steps) if b.steps == a.steps + 1]
    data = view.snapshot.regions.get("data")
    if view.region == "data" and data and "host" in data.clocks:
        gaps.append(data.clocks["host"].histogram.quantile(1.0) or 0.0)
    return max(gaps, default=0.0)


def behind_on_collectives(views: list[RankView]) -> set[int]:
    """Return the ranks that have begun fewer collectives than another rank in one of their process groups."""
    counts = {view.identity.rank: view.snapshot.stall_info.collectives for view in views if view.snapshot.stall_info}
    most: dict[str, int] = {}
    for each in counts.values():
        most |= {group: max(count, most.get(group, 0)) for group, count in each.items()}
    return {rank for rank, each in counts.items() if any(count < most[group] for group, count in each.items())}
