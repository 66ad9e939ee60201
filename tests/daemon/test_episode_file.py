"""The record of a job's episodes, as the notifier keeps it and the closing summary reads it."""

import dataclasses

import pytest

from stepwatch.daemon import episode_file
from stepwatch.daemon.episode_file import job_episodes
from stepwatch.daemon.episodes import CLEARED_AFTER_S
from stepwatch.daemon.node import NodeView
from stepwatch.daemon.notifier import FindingNotifier
from stepwatch.diagnose.episode import Episode
from stepwatch.diagnose.finding import Finding
from stepwatch.diagnose.findings import findings
from stepwatch.diagnose.kinds import KINDS
from stepwatch.runtime.mailbox import Mailbox

from support.histories import SimulatedJob

START = 1.7e9


def finding(kind="input_bound", began=0.0, lasted=20.0, lost=10.0):
    times = {"began": START + began, "lasted_seconds": lasted, "lost_seconds": lost}
    return Finding(kind=kind, run="test", rank=0, ranks=(0,), cause="data", message="slow", step=7, advice="x", **times)


class Node:
    def __init__(self, folder):
        (view,) = SimulatedJob(ranks=1).views()
        self.ranks = [dataclasses.replace(view, path=folder / view.path)]
        self._folder, self._mailbox, self._now = folder, Mailbox(self.ranks[0].path), 0.0
        self.relaunch()

    def relaunch(self):
        self._notifier = FindingNotifier(self._folder)

    def lines(self, *found, after=1.0):
        self._now += after
        unused = {"skipped": {}, "restart_offsets": {}, "processes": [], "retired_histograms": {}}
        self._notifier.observe(NodeView(read_at=self._now, ranks=self.ranks, apply_rules=lambda: list(found), **unused))
        self._notifier.deliver(self.ranks)
        return [message["text"] for message in self._mailbox.collect()]

    def recorded(self, *current):
        return [(each.state, each.lasted_seconds, each.lost_seconds) for each in job_episodes(self.ranks, current)]


@pytest.fixture
def node(tmp_path):
    return Node(tmp_path)


def test_an_episode_is_logged_with_advice_and_stays_on_record_once_cleared(node):
    assert node.lines(finding()) == ["slow\n  try: x"]
    assert node.recorded() == [("holds", 20, 10)]
    node.lines(finding(lasted=60, lost=30))
    assert node.lines() == []
    assert node.recorded() == [("cleared", 60, 30)]
    assert node.lines(after=CLEARED_AFTER_S) == [
        "rank 0 is no longer held up by waiting for `data`; it lasted 60 s and cost 30.0 s"
    ]
    node.lines(finding(began=500))
    assert node.recorded() == [("cleared", 60, 30), ("holds", 20, 10)]
    assert job_episodes(node.ranks)[0].describe().endswith(" input_bound: slow (cleared; lasted 60 s and cost 30.0 s)")


def test_time_that_two_sightings_share_is_counted_once(node):
    node.lines(finding(lasted=100, lost=50))
    node.lines(finding(began=80, lasted=40, lost=20))
    assert node.recorded() == [("holds", 120, 60)]


def test_a_relaunched_daemon_neither_loses_nor_repeats_an_episode(node):
    node.lines(finding("spike", lasted=3, lost=3))
    node.lines(finding("slowdown", began=9))
    node.lines(finding("slowdown", began=9), after=CLEARED_AFTER_S)
    node.relaunch()
    assert node.lines(finding("slowdown", began=9, lasted=40, lost=15)) == []
    node.relaunch()
    (line,) = node.lines() + node.lines(after=CLEARED_AFTER_S)
    assert line.endswith("it lasted 40 s and cost 15.0 s")
    assert [each[1:] for each in node.recorded()] == [(3, 3), (40, 15)]


def test_findings_that_hold_at_the_end_join_the_record_with_or_without_a_daemon(node):
    assert node.recorded(finding()) == [("holds", 20, 10)]
    node.lines(finding())
    assert node.recorded(finding(lasted=24, lost=12)) == [("holds", 24, 12)]


def test_another_job_of_the_same_run_starts_with_no_episodes(node):
    node.lines(finding())
    snapshot = node.ranks[0].snapshot
    snapshot.identity = dataclasses.replace(snapshot.identity, job="next")
    assert node.recorded() == []
    node.lines(finding(began=100, lasted=8, lost=2))
    assert node.recorded() == [("holds", 8, 2)]


def test_the_record_keeps_a_jobs_costliest_episodes_and_is_bounded():
    def episodes(job):
        return [Episode.of(finding(began=n, lost=n % 150), job=job, launch="", topic="") for n in range(150)]

    assert [each.lost_seconds for each in episode_file.bounded(episodes("a"))] == list(range(50, 150))
    assert len(episode_file.bounded(each for job in "abcdef" for each in episodes(job))) == episode_file.MAX_IN_FILE


@pytest.mark.parametrize("text", ["", "[]", '{"episodes": [{"kind": 1}]}'])
def test_a_damaged_file_is_replaced(node, tmp_path, text):
    (tmp_path / episode_file.FILE).write_text(text)
    assert node.recorded() == []
    node.lines(finding())
    assert node.recorded() == [("holds", 20, 10)]


def test_every_finding_has_advice_and_a_time():
    jobs = [
        SimulatedJob().run(200, on=[1], forward=0.05).views(),
        SimulatedJob().run(200).run(60, forward=0.05).views(),
        SimulatedJob().run(200).run(1, forward=5).views(),
        [dataclasses.replace(view, idle_seconds=900) for view in SimulatedJob().run(30).views()],
        [dataclasses.replace(view, holder=None) for view in SimulatedJob(ranks=1).run(30).views()],
    ]
    found = [finding for views in jobs for finding in findings(views)]
    assert [finding.kind for finding in found] == ["straggler", "slowdown", "spike", "stall", "dead"]
    assert all(finding.advice and finding.began is not None for finding in found)
    assert [kind.name for kind in KINDS.values() if not kind.advice] == []
