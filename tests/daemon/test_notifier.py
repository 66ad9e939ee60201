"""What the notifier posts and when, for chosen findings on an injected clock."""

import dataclasses

import pytest

from stepwatch.daemon.episodes import CLEARED_AFTER_S, CONFIRMED_AFTER_S, REPEAT_AFTER_S
from stepwatch.daemon.node import NodeView
from stepwatch.daemon.notifier import FindingNotifier
from stepwatch.diagnose.finding import Finding
from stepwatch.runtime.mailbox import Mailbox
from stepwatch.segment.snapshot import StallInfo

from support.histories import SimulatedJob


def finding(kind, rank=1, cause="data", seconds=0.1, step=7):
    fields = {"kind": kind, "cause": cause, "seconds": seconds, "step": step, "began": 1e9}
    fields |= {"lasted_seconds": 42.0, "lost_seconds": 12.0}
    return Finding(run="test", rank=rank, ranks=(rank,), message=f"{kind} in {cause}", peer=2, **fields)


class Node:
    def __init__(self, folder):
        views = SimulatedJob(ranks=3).views()
        self.ranks = [dataclasses.replace(view, path=folder / view.path) for view in views]
        self._mailboxes = [Mailbox(view.path) for view in self.ranks]
        self._notifier = FindingNotifier(folder)
        self._now = 0.0

    def change(self, rank, **fields):
        self.ranks[rank] = dataclasses.replace(self.ranks[rank], **fields)

    def posts(self, *findings, after=0.0, failed=False):
        """Let `after` seconds pass, and then these findings hold. Return each message with the rank that got it."""
        self._now += after
        view = NodeView(
            read_at=self._now,
            ranks=self.ranks,
            apply_rules=lambda: None if failed else list(findings),
            skipped={},
            restart_offsets={},
            processes=self.ranks,
            retired_histograms={},
        )
        self._notifier.observe(view)
        self._notifier.deliver(self.ranks)
        return [(rank, message) for rank, mailbox in enumerate(self._mailboxes) for message in mailbox.collect()]

    def lines(self, *findings, **options):
        return [message["text"] for _, message in self.posts(*findings, **options)]

    def lines_once_gone(self, *remaining):
        return self.lines(*remaining) + self.lines(*remaining, after=CLEARED_AFTER_S)


@pytest.fixture
def node(tmp_path, monkeypatch):
    monkeypatch.setattr("stepwatch.runtime.stack_requests.collect", lambda views: views)  # no process would answer
    monkeypatch.setattr("stepwatch.runtime.stack_requests.render", lambda views: f"stacks of {len(views)} ranks")
    return Node(tmp_path)


def test_a_finding_is_logged_once_and_clears_after_a_time_however_often_the_node_is_read(node):
    straggler = finding("straggler")
    assert node.lines(straggler) == ["straggler in data"]
    assert node.lines(straggler, after=2 * REPEAT_AFTER_S) == []
    assert [line for _ in range(40) for line in node.lines(after=CLEARED_AFTER_S / 40)] == []
    assert node.lines(after=CLEARED_AFTER_S / 40) == [
        "rank 1 is no longer holding the job back; it lasted 42 s and cost 12.0 s"
    ]
    assert node.lines_once_gone() == []


def test_a_short_gap_does_not_end_an_episode(node):
    straggler = finding("straggler")
    node.lines(straggler)
    for _ in range(3):
        assert node.lines(after=1) + node.lines(after=CLEARED_AFTER_S - 1) + node.lines(straggler, after=1) == []


def test_a_finding_that_comes_and_goes_is_logged_again_only_after_the_quiet_period(node):
    waiting = finding("input_bound")
    assert len(node.lines(waiting) + node.lines_once_gone()) == 2
    assert node.lines(waiting) + node.lines_once_gone() + node.lines(waiting) == []
    assert node.lines(waiting, after=REPEAT_AFTER_S) == ["input_bound in data"]


def test_each_stall_is_logged_with_stacks_and_its_end_with_its_length(node):
    for step in (7, 9):
        ((rank, message),) = node.posts(finding("stall", seconds=8, step=step))
        assert (rank, message["stacks"], message["file"]) == (0, "stacks of 3 ranks", f"stall-step-{step}-rank-1.txt")
        assert node.lines(finding("stall", seconds=42.2, step=step), after=34) == []
        assert node.lines_once_gone() == ["rank 1 is making progress again; it lasted 42 s and cost 12.0 s"]


def test_a_stall_does_not_clear_while_its_rank_is_still_idle(node):
    node.lines(finding("stall", seconds=8))
    node.ranks[1].snapshot.stall_info = StallInfo()
    assert node.lines_once_gone() == []
    node.ranks[1].snapshot.stall_info = None
    assert node.lines() == ["rank 1 is making progress again; it lasted 42 s and cost 12.0 s"]


@pytest.mark.parametrize("kind", ["stall", "straggler"])
def test_a_rank_that_dies_has_not_recovered(node, kind):
    node.lines(finding(kind))
    node.change(1, holder=None)
    assert node.lines_once_gone() == []


@pytest.mark.parametrize(
    ("first", "then", "clears"),
    [
        (finding("straggler"), finding("stall"), False),
        (finding("slowdown"), finding("straggler"), False),
        (finding("input_bound"), finding("straggler"), False),
        (finding("straggler"), finding("straggler", cause="forward"), False),
        (finding("stall"), finding("stall", rank=2, step=8), False),
        (finding("straggler"), finding("straggler", rank=2), True),
        (finding("input_bound"), finding("straggler", cause="forward"), True),
        (finding("straggler"), finding("slowdown"), True),
    ],
)
def test_a_finding_that_gives_way_to_one_that_explains_it_has_not_cleared(node, first, then, clears):
    node.lines(first)
    announced, *cleared = node.lines_once_gone(then)
    assert (announced, bool(cleared)) == (then.message, clears)


@pytest.mark.parametrize("kind", ["spike", "dead"])
def test_a_one_off_finding_ends_silently(node, kind):
    assert node.lines(finding(kind)) + node.lines_once_gone() == [f"{kind} in data"]


def test_a_failure_of_the_rules_clears_nothing(node):
    node.lines(finding("straggler"))
    assert node.lines(failed=True) + node.lines(failed=True, after=2 * CLEARED_AFTER_S) == []


@pytest.mark.parametrize(
    ("kind", "per_hour", "captures"),
    [("straggler", 1, True), ("slowdown", 1, True), ("input_bound", 1, False), ("straggler", 0, False)],
)
def test_a_lasting_finding_asks_its_rank_for_one_capture_if_its_kind_and_the_job_allow(node, kind, per_hour, captures):
    for view in node.ranks:
        view.snapshot.identity = dataclasses.replace(view.identity, auto_captures_per_hour=per_hour)
    found = finding(kind)
    node.posts(found)
    assert node.posts(found, after=CONFIRMED_AFTER_S - 1) == []
    request = (1, {"kind": "capture", "ranks": "1,2", "finding": found.message})
    assert node.posts(found, after=1) + node.posts(found, after=60) == ([request] if captures else [])


def test_the_lowest_rank_that_can_run_gets_the_message(node):
    node.change(0, holder=None)
    node.ranks[1].snapshot.taken -= 60
    assert [rank for rank, _ in node.posts(finding("spike"))] == [2]


def test_the_daemon_logs_a_stall_itself_if_no_rank_can_run(node, warnings):
    for view in node.ranks:
        view.snapshot.taken -= 60
    assert node.lines(finding("stall")) == ["stall in data"]
    assert warnings() == ["stall in data\nstacks of 3 ranks"]


def test_a_finding_waits_until_its_run_has_a_live_rank_to_log_it(node):
    for rank in range(3):
        node.change(rank, holder=None)
    assert node.lines(finding("dead")) == []
    node.change(0, holder=1)
    assert node.lines(finding("dead"), after=1) == ["dead in data"]


def test_a_run_is_told_once_that_waiting_is_not_measured_although_its_ranks_report_one_by_one(node):
    lines = []
    for view in node.ranks:
        view.snapshot.breakdown.unmeasured_reason = "of this"
        lines += node.lines(after=2 * REPEAT_AFTER_S)
    assert lines == ["a straggler may be missed: waiting is not measured, because of this"]


@pytest.mark.parametrize(("at_first", "count"), [(None, 1), ("all_reduce 7 waits", 0)])
def test_a_collective_that_becomes_known_after_its_stall_was_logged_is_logged_too(
    tmp_path, monkeypatch, at_first, count
):
    monkeypatch.setattr("stepwatch.runtime.stack_requests.collect", lambda views: [])
    node, stall = Node(tmp_path), dataclasses.replace(finding("stall"), collective="all_reduce 7 waits")
    assert len(node.posts(dataclasses.replace(stall, collective=at_first))) == 1
    assert len(node.posts(stall, after=1)) == count
    assert node.posts(stall, after=CONFIRMED_AFTER_S) == []


def test_a_finding_has_not_cleared_because_the_rank_that_it_compares_with_has_finished(tmp_path):
    node = Node(tmp_path)
    node.posts(finding("stage_imbalance"))
    node.change(2, holder=None)
    assert node.posts(after=1) == node.posts(after=CLEARED_AFTER_S) == []
