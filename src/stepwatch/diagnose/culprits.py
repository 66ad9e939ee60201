"""Decides which of a job's stopped ranks are at fault. A rank is blamed only on evidence that singles it out."""

import enum
import math
from collections import Counter
from collections.abc import Callable

from stepwatch.diagnose.hang import Hang, has_unfinished
from stepwatch.diagnose.stall_limits import CHECKPOINT, EVAL
from stepwatch.diagnose.state import behind_on_collectives, context, is_waiting, may_be_waiting
from stepwatch.segment.reader import RankView


class Reason(enum.Enum):
    STOPPED_FIRST = enum.auto()
    SKIPPED_BATCH = enum.auto()
    OUT_OF_DATA = enum.auto()
    PAUSED_ALONE = enum.auto()
    RAN_AHEAD = enum.auto()
    OTHER_PATH = enum.auto()
    OTHER_CALL = enum.auto()
    LEFT_BEHIND = enum.auto()


Test = tuple[Reason, Callable[[RankView], bool]]


def find_culprits(stopped: list[RankView], hang: Hang) -> tuple[list[RankView], Reason | None]:
    """Return the ranks that pass the first test that tells them apart, or all of them and None if no test does."""
    left_behind: Test = (Reason.LEFT_BEHIND, lambda view: view.identity.rank in hang.left_behind)
    for reason, test in (left_behind, *_tests(stopped, hang)):
        if 0 < len(chosen := list(filter(test, stopped))) < len(stopped):
            return chosen, reason
    return stopped, None


def source_line(view: RankView) -> str | None:
    return view.snapshot.stall_info.line if view.snapshot.stall_info else None


def _tests(stopped: list[RankView], hang: Hang) -> list[Test]:
    # On a device, a rank with an unfinished collective may be waiting for it wherever its host has stopped.
    if not all(is_waiting(view) or (has_unfinished(view) and not _is_on_host(view)) for view in stopped):
        return _tests_for_stuck_rank(stopped)
    tests = _tests_for_deadlock(stopped, hang)
    if not any(map(has_unfinished, stopped)):
        return tests
    if all(map(_is_on_host, stopped)):
        return [] if hang.is_joined_by_all and not hang.ranks_disagree else tests
    # One host may have stopped at an `.item()` that the others do not have, so their positions are no evidence.
    return [test for test in tests if hang.ranks_disagree and test[0] not in (Reason.RAN_AHEAD, Reason.OTHER_PATH)]


def _is_on_host(view: RankView) -> bool:
    return not view.snapshot.device and view.snapshot.breakdown.clock == "host"


def _tests_for_stuck_rank(stopped: list[RankView]) -> list[Test]:
    progress, behind = _progress(stopped), behind_on_collectives(stopped)
    counted = all(view.snapshot.stall_info and view.snapshot.stall_info.collectives for view in stopped)
    on_host = all(map(_is_on_host, stopped))
    tests: list[Callable[[RankView], bool]] = [
        lambda view: not may_be_waiting(view),
        lambda view: view.silent_seconds > view.idle_seconds / 2 and not is_waiting(view),
        lambda view: not on_host and has_unfinished(view) is False and not is_waiting(view),
        lambda view: view.identity.rank in behind and not is_waiting(view),
        lambda view: view.region == "data" and not is_waiting(view),
        lambda view: on_host and not is_waiting(view),
    ]
    return [
        *((Reason.STOPPED_FIRST, test) for test in tests),
        *_tests_of_batches(stopped),
        (Reason.RAN_AHEAD, lambda view: counted and _is_ahead(view, stopped, progress)),
        (Reason.STOPPED_FIRST, lambda view: any(_is_ahead(other, [view], progress) for other in stopped)),
        _test_of_lines(stopped),
    ]


def _tests_for_deadlock(stopped: list[RankView], hang: Hang) -> list[Test]:
    """Test ranks that all wait, in different collectives. Launch counts are no evidence: a rank can queue several."""
    progress = _progress(stopped)
    is_ahead = {view.identity.rank for view in stopped if _is_ahead(view, stopped, progress)}
    paused = {view.identity.rank for view in stopped if view.paused and context(view) in (EVAL, CHECKPOINT)}
    half = len(stopped) / 2
    return [
        *_tests_of_batches(stopped),
        (Reason.PAUSED_ALONE, lambda view: view.identity.rank in paused and len(paused) <= half),
        (Reason.RAN_AHEAD, lambda view: view.identity.rank in is_ahead and len(is_ahead) <= half),
        (Reason.OTHER_CALL, lambda view: view.identity.rank in hang.odd_ranks),
        _test_of_lines(stopped),
    ]


def _tests_of_batches(stopped: list[RankView]) -> list[Test]:
    """Test for a skipped batch or an exhausted loader, by comparing with the ranks that are still in a step."""
    training = [view for view in stopped if view.open_step is not None and not view.paused]
    in_backward = [_untrained_batches(view) for view in training if view.region == "backward"]
    exhausted = {view.identity.rank for view in stopped if view.out_of_data and not view.paused and training}

    def skipped(view: RankView) -> bool:
        # Anywhere else, it may yet train on the batch that it has fetched.
        comparable = view.identity.rank in exhausted or view.region == "backward"
        return comparable and _untrained_batches(view) > min(in_backward, default=math.inf)

    return [
        (Reason.SKIPPED_BATCH, skipped),
        (Reason.OUT_OF_DATA, lambda view: view.identity.rank in exhausted and len(exhausted) <= len(stopped) / 2),
    ]


def _test_of_lines(stopped: list[RankView]) -> Test:
    lines = Counter(map(source_line, stopped))
    return Reason.OTHER_PATH, lambda view: lines[source_line(view)] < max(lines.values())


def _untrained_batches(view: RankView) -> int:
    """Return the rank's fetches less the backward passes that it has begun."""
    calls = {name: timed.calls for name, timed in view.snapshot.regions.items()}
    return calls.get("data", 0) - calls.get("backward", 0) - (view.region == "backward")


def _is_ahead(view: RankView, others: list[RankView], progress: dict[int, tuple[int, int]]) -> bool:
    """Return whether the rank has finished more steps than one of the others, or more of the same step.

    Being in the next step is no evidence against a rank while another is between steps, which may have left its loop.
    """
    steps, calls = progress[view.identity.rank]
    for other in others:
        other_steps, other_calls = progress[other.identity.rank]
        both_in_step = view.open_step is not None and other.open_step is not None
        if steps > other_steps or (steps == other_steps and both_in_step and calls > other_calls):
            return True
    return False


def _progress(views: list[RankView]) -> dict[int, tuple[int, int]]:
    """Return how far each rank has come: its finished steps, and then its finished calls of shared regions.

    A region is shared if all these ranks have called it equally often, give or take one call.
    """
    calls = [{name: timed.calls for name, timed in view.snapshot.regions.items()} for view in views]
    shared = [
        name for name, count in calls[0].items() if all(name in each and abs(each[name] - count) <= 1 for each in calls)
    ]
    return {
        view.identity.rank: (view.ring[-1].steps if view.ring else 0, sum(each[name] for name in shared))
        for view, each in zip(views, calls, strict=True)
    }
