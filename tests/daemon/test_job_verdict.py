"""When the judge of a job's nodes reuses its last verdict. The clock stands still, so a rest never runs out."""

import dataclasses

import pytest

from stepwatch.daemon import job_verdict
from stepwatch.daemon.job_verdict import JobJudge
from stepwatch.record.state import StoredRank

from support.records import SimulatedRecord


@pytest.fixture
def record(tmp_path):
    return SimulatedRecord(tmp_path, straggler=1, steps=60, regions=4)


@pytest.fixture
def judge(record, monkeypatch):
    monkeypatch.setattr(job_verdict, "_CPU_SHARE", 1e-9)
    judge = JobJudge(clock=lambda: 0.0)
    return lambda views: judge.judge(record.folder, "node0", [StoredRank.of(view) for view in views], views, {})


def test_a_verdict_is_reused_until_the_ranks_are_restarted(record, judge):
    first = judge(record.views(0))
    assert [finding.kind for finding in first.findings] == ["straggler"]
    assert judge(record.views(0)) is first
    restarted = [dataclasses.replace(view, path=view.path.with_stem("restarted")) for view in record.views(0)]
    assert judge(restarted) is not first


def test_a_stall_that_only_an_outdated_state_shows_ends_with_that_nodes_next_write(record, judge):
    (view,) = record.views(1)
    snapshot = dataclasses.replace(view.snapshot, breakdown=dataclasses.replace(view.snapshot.breakdown, clock="host"))
    record.writers[1].write([StoredRank.of(dataclasses.replace(view, snapshot=snapshot, idle_seconds=300.0))])
    assert judge(record.views(0)).is_stalled
    record.write()
    assert not judge(record.views(0)).is_stalled
