"""The closing summary of a launch that had rank 0 of a job with two nodes, on simulated ranks."""

import dataclasses

import pytest

from stepwatch.cli import closing_summary
from stepwatch.segment.reader import read_segment

from support.records import SimulatedRecord
from support.simulated import simulated_node


@pytest.fixture
def record(tmp_path):
    record = SimulatedRecord(tmp_path, straggler=1, steps=60, regions=4)
    for (rank,) in record.nodes:
        rank.snapshot.identity = dataclasses.replace(rank.snapshot.identity, output_dir=str(record.output))
    record.finish()
    return record


def summarise(record, views, monkeypatch):
    """Return the report."""
    monkeypatch.setattr(closing_summary.launch, "ranks_of", lambda token: views)
    report = record.output / "report.html"
    closing_summary.summarise("token", record.output / "no-snapshot", record.output, report, failed=False)
    return report.read_text()


@pytest.mark.parametrize("other_ranks", [1, 2])
def test_another_run_of_the_launch_is_shown_beside_the_whole_job(record, tmp_path, monkeypatch, capsys, other_ranks):
    others = simulated_node(tmp_path / "other", range(other_ranks), other_ranks, steps=60, regions=4, data=0.5)
    for rank in others:
        rank.snapshot.identity = dataclasses.replace(rank.snapshot.identity, run="other")
        rank.publish()
    page = summarise(record, [*record.views(0), *(read_segment(rank.path) for rank in others)], monkeypatch)
    printed = capsys.readouterr().err
    assert "rank 1 is holding the job back" in printed
    assert "waited for `data`" in printed
    assert "Run other" in page
    assert page.count("Job abc-1 started") == 1


def test_findings_that_are_left_out_are_found_in_the_record(record, monkeypatch, capsys):
    monkeypatch.setattr(closing_summary, "_MAX_EPISODES", 0)
    summarise(record, record.views(0), monkeypatch)
    assert f"see `stepwatch report --job {record.folder}`" in capsys.readouterr().err
