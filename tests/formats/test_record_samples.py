"""Records that an earlier stepwatch wrote, whole and damaged. make_record_sample.sh made them.

They come from examples/ddp.py: two nodes with one rank each, 300 steps, and a capture from step 50.
"""

import json
import re
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from stepwatch import wire
from stepwatch.diagnose.overview import overviews
from stepwatch.record import history, layout
from stepwatch.record.layout import RecordError
from stepwatch.record.reader import read_job
from stepwatch.segment.history import COLUMNS

from support.site import ROOT

SAMPLES = sorted(Path(__file__).parent.glob("record-*"))


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.name)
def test_a_sample_reads_as_the_job_that_it_came_from(sample):
    job = read_job(sample)
    assert (job.run, job.state, job.steps, job.hosts) == ("sample", "finished", 300, {0: "node0", 1: "node1"})
    assert (job.description.command_line, job.description.labels) == ("python ddp.py 300", {"team": "speech"})
    assert [(each.first_step, each.ranks, each.outcome) for each in job.captures] == [(50, "0-1", "ok")]
    assert [(view.step, view.snapshot.regions["forward"].calls) for view in job.views] == [(300, 600)] * 2
    for each in job.histories():
        last = each.history.points()[-1]
        assert (last.steps, last.samples) == (300, 300 * 128)
        assert set(each.history.regions) == {"data", "forward", "backward", "optimizer"}
    assert job.notes == []


def test_no_stored_key_has_been_renamed_or_dropped():
    job, rows = read_job(SAMPLES[-1]), set()
    assert job.description.version == layout.VERSION
    assert json.loads((job.folder / "job.json").read_text()).keys() <= wire.encode(job.description).keys()
    for node in job.nodes:
        header, ranks = map(json.loads, layout.state_path(job.folder, node.name).read_bytes().split(b"\n")[:2])
        assert header.keys() <= wire.encode(node.header).keys()
        assert header["processes"][0].keys() <= wire.encode(node.header.processes[0]).keys()
        assert ranks[0].keys() <= wire.encode(node.ranks[0]).keys()
        lines = map(json.loads, layout.history_path(job.folder, node.name).read_text().splitlines())
        rows.update(key for line in lines if line["type"] == "steps" for key in line)
    assert rows <= {"type", "rank", "restart", "time", "regions", "readings", "gauges", *COLUMNS}


def test_the_docs_explain_every_key_of_the_description_and_every_column():
    documented = set(re.findall(r"`(\w+)`", (ROOT / "docs/records.md").read_text()))
    assert {*wire.encode(read_job(SAMPLES[-1]).description), *COLUMNS} - documented == set()


def test_the_docs_example_gives_the_step_time_with_pandas():
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/records.md").read_text(), re.DOTALL)
    names, job = {}, read_job(SAMPLES[-1])
    exec(re.sub(r'"\S+\.jsonl"', "path", code), {"path": min(job.folder.glob("*.jsonl"))}, names)
    assert names["step_seconds"].min() <= job.current[0].step_seconds <= names["step_seconds"].max()


VALUES = [b"null", b"-1", b"0", b"1e308", b"NaN", b"9" * 400, b"true", b"[]", b"{}", b'"\\ud800\\u0000"', b"[" * 5000]
JSON_VALUE = re.compile(rb'(?<=":) ?("[^"]*"|[\d.e-]+|null|true|false|\[[^\[\]]*\]|\{[^{}]*\})')
DAMAGE = st.tuples(
    st.sampled_from(["value", "value", "value", "bytes", "cut"]),
    st.integers(0, 10**6),
    st.sampled_from(VALUES) | st.binary(min_size=1, max_size=8),
)


def damaged(data, how, place, new):
    if how == "value" and (values := list(JSON_VALUE.finditer(data))):
        start, end = values[place % len(values)].span()
        return data[:start] + new + data[end:]
    start = place % (len(data) + 1)
    return data[:start] if how == "cut" else data[:start] + new + data[start + len(new) :]


@settings(max_examples=120, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    pattern=st.sampled_from(["job.json", "*.jsonl", "*.state", "*.state"]),
    damage=st.lists(DAMAGE, min_size=1, max_size=3),
)
def test_a_damaged_record_is_read_in_part_or_refused_with_a_reason(tmp_path, pattern, damage):
    shutil.copytree(SAMPLES[-1], tmp_path, dirs_exist_ok=True)
    path = min(tmp_path.rglob(pattern))
    for each in damage:
        path.write_bytes(damaged(path.read_bytes(), *each))
    try:
        job = read_job(tmp_path)
    except RecordError:
        assert pattern == "job.json"  # the other node is intact
        return
    assert 1 in [each.rank for each in job.histories() if each.history.points()]
    assert job.steps >= 300
    assert overviews(job.views, job.gpu_throttling, job.memory, in_retrospect=True)
    if pattern == "*.jsonl":
        history.thin(path, limit=2000)
        assert path.stat().st_size <= 2000
