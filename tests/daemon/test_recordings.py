"""Node monitors and their real record threads, over simulated ranks. They write as often as they are polled."""

import dataclasses
import shutil
import threading
import time
from types import SimpleNamespace

import pytest

from stepwatch.daemon import job_verdict, monitor, record_thread
from stepwatch.daemon.monitor import NodeMonitor
from stepwatch.diagnose.findings import findings
from stepwatch.diagnose.state import in_expected_pause
from stepwatch.record import handover, history, layout
from stepwatch.record.catalog import list_jobs
from stepwatch.record.handover import RecordStatus
from stepwatch.record.reader import read_job
from stepwatch.runtime.mailbox import Mailbox
from stepwatch.segment import reader
from stepwatch.segment.reader import read_segment

from support.simulated import simulated_node
from support.site import until


class Node:
    def __init__(self, folder, output, ranks, world_size, **options):
        self.folder, self.output, self.log = folder, output, []
        self.ranks = simulated_node(folder, ranks, world_size, steps=60, regions=4, **options)
        for rank in self.ranks:
            rank.snapshot.identity = dataclasses.replace(rank.snapshot.identity, started=time.time())
            rank.ask_for_record(output)
        self._mailbox = Mailbox(self.ranks[0].path)
        self.monitor = NodeMonitor(folder, linger_s=60)

    def poll(self):
        for rank in self.ranks:
            rank.publish()
        self.monitor.poll(has_live_rank=True)
        self.log += [message["text"] for message in self._mailbox.collect() if "text" in message]

    def statuses(self):
        self.poll()
        return [handover.load(RecordStatus, rank.path) for rank in self.ranks]

    def recorded_steps(self):
        self.poll()
        return [job.steps for job in list_jobs(self.output)[0]]


@pytest.fixture
def make_node(tmp_path, monkeypatch):
    monkeypatch.setattr(layout, "WRITE_S", 0.02)
    monkeypatch.setattr(monitor, "REFRESH_S", 0)
    monkeypatch.setattr(job_verdict, "_MAX_INTERVAL_S", 0)
    nodes = []

    def make(ranks=(0, 1), world_size=2, **options):
        nodes.append(Node(tmp_path / f"node{len(nodes)}", tmp_path / "out", ranks, world_size, **options))
        return nodes[-1]

    yield make
    for node in nodes:
        node.monitor.close(may_post=False)


def until_logged(node, text, *others):
    def poll():
        for each in (node, *others):
            each.poll()
        return [line for line in node.log if text in line]

    return until(poll, 30)


def test_the_next_daemon_continues_the_record_and_repeats_no_row(make_node):
    node = make_node()
    until(lambda: node.recorded_steps() == [60] and node.statuses()[0].folder)
    node.monitor.close(may_post=True)
    node.monitor = NodeMonitor(node.folder, linger_s=60)
    for rank in node.ranks:
        rank.step(4)
    until(lambda: node.recorded_steps() == [64])
    (path,) = node.output.rglob("*.jsonl")
    lines = path.read_text().splitlines()
    assert len(set(lines)) == len(lines) == 2 + 2 * sum('"steps","rank":0' in line for line in lines)


@pytest.mark.parametrize("scrape_s", [None, 4, 15])
def test_a_kill_of_everything_at_any_moment_loses_under_ten_seconds(tmp_path, monkeypatch, scrape_s):
    """The daemon and its intervals are real, on an injected clock. Each simulated step stands for one second."""
    now, submitted = [time.monotonic()], []
    monkeypatch.setattr(record_thread.RecordThread, "submit", lambda self, batch: submitted.append(batch))
    monkeypatch.setattr(reader, "time", SimpleNamespace(monotonic=lambda: now[0], time=time.time))
    node = Node(tmp_path / "node", tmp_path / "out", (0, 1), 2)
    node.monitor = NodeMonitor(node.folder, linger_s=60, clock=lambda: now[0])
    losses = []
    for second in range(1, 61):
        now[0] += 1.01
        for rank in node.ranks:
            rank.step()
            rank.writer.set_activity(now[0])
        if scrape_s and second % scrape_s == 0:
            node.monitor.node.refresh()
        if submitted:
            losses.append(60 + second - submitted[-1].views[0].snapshot.steps.calls)
        node.monitor.poll(has_live_rank=True)
    node.monitor.close(may_post=False)
    assert len(submitted) < 20
    assert max(losses) + reader._STALE_S < 10  # a real rank's snapshot can be that much older than its steps


def test_a_deleted_record_is_made_again(make_node):
    node = make_node()
    until(lambda: node.recorded_steps() == [60])
    node.monitor.close(may_post=True)
    shutil.rmtree(node.output / "simulated")
    node.monitor = NodeMonitor(node.folder, linger_s=60)
    until(lambda: node.recorded_steps() == [60])


def test_a_folder_that_hangs_blocks_no_reading_and_gives_one_warning(make_node, monkeypatch):
    answers, append = threading.Event(), history.append
    monkeypatch.setattr(history, "append", lambda *arguments: answers.wait() and append(*arguments))
    monkeypatch.setattr(record_thread, "SLOW_S", 0.1)
    node = make_node()
    first, second = until(node.statuses, accept=lambda found: found[0].warning)
    assert "the file system has not answered" in first.warning
    assert (first.failing, second.failing, second.warning) == (True, True, None)
    node.ranks[0].step(5)
    assert node.monitor.node.refresh().ranks[0].step == 66
    answers.set()
    until(lambda: node.recorded_steps() == [65])


def test_nothing_is_written_through_a_link_that_leaves_the_output_folder(make_node, tmp_path):
    node = make_node()
    (tmp_path / "elsewhere").mkdir()
    (node.output / "simulated").symlink_to(tmp_path / "elsewhere")
    assert "leads out of the output folder" in until(lambda: node.statuses()[0].warning)
    assert list((tmp_path / "elsewhere").iterdir()) == []


def test_a_daemon_of_another_user_writes_nothing_and_says_so(make_node, monkeypatch):
    node = make_node()
    monkeypatch.setattr("os.geteuid", lambda: 54321)
    assert "the daemon runs as another user" in node.statuses()[0].warning
    assert list(node.output.iterdir()) == []


def test_the_lowest_node_logs_for_all_and_the_next_takes_over_when_it_falls_silent(make_node, monkeypatch):
    first, second, third = (make_node([rank], 3, straggler=2) for rank in range(3))
    until_logged(first, "rank 2 is holding the job back", second, third)
    (job,) = list_jobs(first.output)[0]
    until(lambda: first.poll() or "straggler" in [each.kind for each in read_job(job.folder).episodes])
    assert not any("holding the job back" in line for line in second.log + third.log)

    monkeypatch.setattr(layout, "SILENT_S", 1.0)
    until_logged(second, "so findings leave out rank 0", third)
    until_logged(second, "rank 2 is holding the job back", third)


def test_a_job_of_too_many_nodes_is_told_once_where_to_look(make_node):
    node = make_node([0], job_verdict.MAX_NODES + 1)
    until_logged(node, "more than 8 nodes")
    node.ranks[0].step()
    until(lambda: node.recorded_steps() == [61])
    (note,) = node.log
    assert f"stepwatch status --job {list_jobs(node.output)[0][0].folder}" in note


def test_ranks_of_different_nodes_are_compared_by_age_and_not_by_clock(make_node):
    own, peer = (read_segment(rank.path) for rank in make_node(straggler=1).ranks)
    later = 1e6  # the peer's node has been up for so much longer, and its last pause was an hour ago
    peer.snapshot.last_expected_pause, peer.snapshot.taken = peer.now + later - 3600, peer.now + later
    peer = dataclasses.replace(peer, now=peer.now + later)
    assert not in_expected_pause(own, [peer])
    assert [(each.kind, each.rank) for each in findings([own, peer])] == [("straggler", 1)]
