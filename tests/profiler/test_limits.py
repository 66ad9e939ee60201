"""The limits on a capture's memory and disk space."""

import os
import types
from pathlib import Path

import pytest

from stepwatch import procfs
from stepwatch.files import file_name, read_json, write_json
from stepwatch.profiler import memory_guard
from stepwatch.segment.snapshot import Identity
from stepwatch.tracing import quota

MIB = 2**20
GIB = 2**30
MANIFEST = read_json(Path(__file__).parents[1] / "formats/version-1/capture/rank-0/manifest.json")


def available_on(root, files):
    for name, text in ({"proc/meminfo": f"MemTotal: 1 kB\nMemAvailable: {64 * 2**20} kB\n"} | files).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(text))
    return procfs.available_bytes(root)


def test_available_memory_is_the_machines_without_a_limit(tmp_path):
    assert available_on(tmp_path, {"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/memory.max": "max"}) == 64 * GIB


def test_available_memory_obeys_an_enclosing_cgroup_v2_and_counts_droppable_cache(tmp_path):
    files = {
        "proc/self/cgroup": "0::/job/step\n",
        "sys/fs/cgroup/job/step/memory.max": "max",
        "sys/fs/cgroup/job/memory.max": 8 * GIB,
        "sys/fs/cgroup/job/memory.current": 7 * GIB,
        "sys/fs/cgroup/job/memory.stat": f"active_file 5\ninactive_file {2 * GIB}\n",
    }
    assert available_on(tmp_path, files) == 3 * GIB


def test_available_memory_obeys_a_containers_cgroup_v1(tmp_path):
    files = {
        "proc/self/cgroup": "5:cpu:/x\n4:memory:/docker/abc\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": 2 * GIB,
        "sys/fs/cgroup/memory/memory.usage_in_bytes": GIB,
    }
    assert available_on(tmp_path, files) == GIB


class Process:
    """A stand-in for a process that records under a memory limit."""

    def __init__(self, monkeypatch, limit_mib, ranks=1):
        self.used = self.cpu_seconds = 0
        monkeypatch.setattr(procfs, "anonymous_bytes", lambda: self.used)
        monkeypatch.setattr(procfs, "available_bytes", lambda: limit_mib * MIB - self.used)
        monkeypatch.setattr(memory_guard, "time", types.SimpleNamespace(process_time=lambda: self.cpu_seconds))
        self.guard = memory_guard.MemoryGuard(memory_guard.StopCost(bytes_per_byte=8, seconds_per_mib=0.1), ranks)

    def step(self, mib, cpu_seconds=1):
        self.guard.start_recording()
        self.used += mib * MIB
        self.cpu_seconds += cpu_seconds
        return self.guard.reason_to_stop()


def test_a_capture_ends_while_there_is_still_room_to_save_it(monkeypatch):
    process = Process(monkeypatch, limit_mib=3000)
    assert [process.step(100), process.step(100)] == [None, None]
    assert process.step(100) == "too little memory: 2700 MiB is free and the capture needs 3556 MiB"
    assert process.guard.reason_to_discard() is None
    assert process.guard.stop_seconds == pytest.approx(30)


@pytest.mark.parametrize(("ranks", "discarded"), [(1, False), (2, True)])
def test_a_first_step_is_dropped_if_the_nodes_ranks_cannot_all_save_it(monkeypatch, ranks, discarded):
    process = Process(monkeypatch, limit_mib=1000, ranks=ranks)
    assert process.step(100)
    assert bool(process.guard.reason_to_discard()) == discarded


def test_what_the_job_allocates_in_the_warm_up_or_faster_than_a_profiler_can_is_not_the_captures(monkeypatch):
    process = Process(monkeypatch, limit_mib=4000)
    process.used = 1000 * MIB
    assert process.step(1000, cpu_seconds=0.1) is None


def test_only_the_chosen_ranks_on_this_node_share_its_memory(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert memory_guard.ranks_on_this_node("0-5,7-9", Identity(run="x", rank=5, local_rank=1)) == 3


def stored_capture(output, name, age, files=("traces/t.gz",)):
    folder = output / "run" / name
    for each in ("traces", "rank-0"):
        (folder / each).mkdir(parents=True)
    (folder / "traces/t.gz").write_bytes(bytes(10_000))
    write_json(folder / "rank-0/manifest.json", MANIFEST | {"files": list(files)})
    os.utime(folder / "rank-0/manifest.json", (1e9 - age, 1e9 - age))
    return folder


def test_the_quota_removes_the_oldest_captures_and_nothing_of_the_users(tmp_path):
    oldest, older, old, newest = (
        stored_capture(tmp_path, name, age) for name, age in zip("zaqb", (4, 3, 2, 1), strict=True)
    )
    (older / "notes.txt").write_text("mine")
    foreign = stored_capture(tmp_path, "foreign", 9)
    write_json(foreign / "rank-0/manifest.json", {"outcome": "ok", "files": ["traces/t.gz"]})
    assert quota.prune(tmp_path, 25_000, keep=newest) == []
    assert not oldest.exists()
    assert [path.name for path in older.iterdir()] == ["notes.txt"]
    assert all((each / "traces/t.gz").exists() for each in (old, newest, foreign))


def test_a_run_named_records_has_its_captures_pruned_like_any_other(tmp_path):
    for name, age in (("old", 2), ("new", 1)):
        stored_capture(tmp_path, name, age)
    run = (tmp_path / "run").rename(tmp_path / "records")
    assert quota.prune(tmp_path, 15_000, keep=run / "new") == []
    assert [path.name for path in run.iterdir()] == ["new"]


def test_the_quota_spares_the_newest_and_the_unfinished_and_follows_no_path_outside(tmp_path):
    (tmp_path / "weights").write_text("precious")
    stored_capture(tmp_path, "odd", 3, files=["../../weights", str(tmp_path / "weights"), "\0"])
    busy, newest = stored_capture(tmp_path, "busy", 2), stored_capture(tmp_path, "newest", 1)
    (busy / "rank-1").mkdir()
    (busy / "rank-1/pending.json").touch()
    assert "is exceeded" in quota.prune(tmp_path, 1, keep=newest)[0]
    assert all(path.exists() for path in (tmp_path / "weights", busy / "traces/t.gz", newest / "traces/t.gz"))


def test_no_run_name_leads_outside_the_output_folder_and_none_collide():
    names = ["..", ".", "../x", "/etc", "a/b", "a_b", ".requests", "\0", "é", "è", "x" * 200, "x" * 199]
    safe = [file_name(name) for name in names]
    assert len(set(safe)) == len(names)
    assert not any("/" in name or name.startswith(".") or len(name) > 120 for name in safe)
    assert file_name("llama-8b_v1.2") == "llama-8b_v1.2"
