"""Tests the alerts with `promtool test rules`. Each test changes one thing in two hours of a healthy two-node run."""

import re

import pytest

from stepwatch.daemon.nvml import PROGRAM_XIDS

from support.alert_cluster import ALERTS, GIB, ONSET, Cluster, changes
from support.site import ROOT


@pytest.fixture(params=["full", "lean"])
def cluster(request):
    return Cluster(lean=request.param == "lean")


def test_a_healthy_run_fires_nothing(cluster, tmp_path):
    cluster.is_quiet(tmp_path)


@pytest.mark.parametrize("ending", ["the daemon lingers", "the pod is deleted", "the scheduler ends the daemon"])
def test_a_run_that_ends_normally_fires_nothing(cluster, tmp_path, ending):
    if ending == "the daemon lingers":
        cluster.everywhere(cluster.state, changes("running", "finished", at=ONSET - 1))
    for node, last in {"a": ONSET, "b": ONSET + 1}.items():
        cluster.gauge("scheduled", int("scheduler" in ending), instance=node)
        cluster.silence(node, last, up=None if ending == "the pod is deleted" else 0)
    cluster.is_quiet(tmp_path)


def test_a_stall_is_one_alert_for_the_run(cluster, tmp_path):
    cluster.hang(0, 1, 2, 3)
    summary = "Run x is making no progress on 4 of its ranks."
    cluster.fires(tmp_path, ("StepwatchRunStalled", {"run": "x"}, summary), at=ONSET + 1)


def test_a_stalled_rank_fires_while_the_others_go_on_stepping(cluster, tmp_path):
    cluster.hang(3)
    summary = "Run x is making no progress on 1 of its ranks."
    cluster.fires(tmp_path, ("StepwatchRunStalled", {"run": "x"}, summary), at=ONSET + 1)


@pytest.mark.parametrize("hangs", [False, True])
def test_waiting_for_an_evaluation_on_another_node_fires_only_once_that_stops_too(cluster, tmp_path, hangs):
    end = ONSET + 25
    for rank in (0, 1):
        cluster.progress(rank, steps_until=ONSET, active_until=ONSET + 15 if hangs else end)
        cluster.state(rank, changes("running", "finished", at=end))
    for rank in (2, 3):
        cluster.progress(rank, steps_until=ONSET, active_until=ONSET)
        cluster.state(rank, lambda m: "running" if m < ONSET + 5 else "stalled" if m < end else "finished")
    stalled = ("StepwatchRunStalled", {"run": "x"}, "Run x is making no progress on 2 of its ranks.")
    cluster.fires(tmp_path, *[stalled] if hangs else [], at=ONSET + 17)


@pytest.mark.parametrize("has_stepped", [True, False])
def test_a_rank_that_is_active_and_finishes_no_step_fires(cluster, tmp_path, has_stepped):
    cluster.progress(1, steps_until=ONSET)
    if not has_stepped:
        cluster.gauge("last_step_timestamp_seconds", None, **cluster.rank(1))
        cluster.gauge("start_timestamp_seconds", 60 * ONSET, **cluster.rank(1))
    summary = "A rank of x has finished no step for 32m 0s."
    cluster.fires(tmp_path, ("StepwatchNoRecentStep", {"run": "x"}, summary), at=ONSET + 32)


def test_the_old_last_step_of_a_finished_rank_is_quiet(cluster, tmp_path):
    cluster.progress(1, steps_until=ONSET, active_until=ONSET)
    cluster.state(1, changes("running", "finished"))
    cluster.is_quiet(tmp_path)


def test_a_stall_seen_in_one_scrape_is_quiet(cluster, tmp_path):
    cluster.everywhere(cluster.state, changes("running", "stalled", until=ONSET + 1))
    cluster.is_quiet(tmp_path)


def test_a_dead_rank_still_fires_after_its_daemon_has_exited(cluster, tmp_path):
    cluster.everywhere(cluster.state, changes("running", "finished"))
    cluster.state(2, changes("running", "dead"))
    for node in "ab":
        cluster.silence(node, ONSET + 1)
    summary = "Rank 2 of x crashed or was killed on b."
    cluster.fires(tmp_path, ("StepwatchRankDead", cluster.rank(2), summary), at=ONSET + 8)


@pytest.mark.parametrize("nodes", ["ab", "abc", "aabb"])
def test_a_straggler_is_found_across_nodes(tmp_path, nodes):
    cluster = Cluster(nodes)
    cluster.everywhere(cluster.own, changes(0.9, 0.75))
    cluster.own(1, 0.9)
    summary = f"Rank 1 on {nodes[1]} is a straggler that costs x 15% of each step."
    cluster.fires(tmp_path, ("StepwatchStraggler", cluster.rank(1), summary), at=ONSET + 10)


@pytest.mark.parametrize("share", [0.58, 0.1, changes(0.5, 0.8, until=ONSET + 2)])
def test_a_rank_that_is_a_little_slow_or_fast_or_briefly_slow_is_not_a_straggler(tmp_path, share):
    cluster = Cluster()
    cluster.everywhere(cluster.own, 0.5)
    cluster.own(1, share)
    cluster.is_quiet(tmp_path)


def test_ranks_with_different_work_are_not_compared(tmp_path):
    cluster = Cluster()
    for rank in (2, 3):
        cluster.gauge("peer_group_info", None, **cluster.rank(rank), group="all")
        cluster.gauge("peer_group_info", 1, **cluster.rank(rank), group="second stage")
        cluster.own(rank, 0.4)
    cluster.is_quiet(tmp_path)


def pipeline(stages):
    """Two ranks in each stage, and a node for each. All wait for a bubble of 40% of the step."""
    cluster = Cluster([f"node{rank // 2}" for rank in range(2 * stages)])
    for rank, node in enumerate(cluster.nodes):
        cluster.gauge("peer_group_info", None, **cluster.rank(rank), group="all")
        cluster.gauge("peer_group_info", 1, **cluster.rank(rank), group=f"pp{rank // 2}-all")
        cluster.own(rank, 0.5)
        cluster.gauge("wait_floor_ratio", 0.45, instance=node, run="x")
        cluster.gauge("pipeline_bubble_ratio", 0.4, instance=node, run="x")
    return cluster


@pytest.mark.parametrize("stages", [2, 3])
def test_a_heavy_stage_is_found_across_nodes_and_the_bubble_is_quiet(tmp_path, stages):
    cluster = pipeline(stages)
    for rank in (2, 3):
        cluster.own(rank, changes(0.5, 0.7))
    summary = "Pipeline stage 1 of x works longer than the others, by 20% of each step."
    cluster.fires(tmp_path, ("StepwatchStageImbalance", {"run": "x", "stage": 1}, summary), at=ONSET + 15)


def test_a_straggler_in_a_pipeline_is_not_a_heavy_stage(tmp_path):
    cluster = pipeline(2)
    cluster.own(3, 0.8)
    summary = "Rank 3 on node1 is a straggler that costs x 30% of each step."
    cluster.fires(tmp_path, ("StepwatchStraggler", cluster.rank(3), summary), at=ONSET)


IMBALANCE = "StepwatchImbalance", {"run": "x"}, ALERTS["StepwatchImbalance"]["annotations"]["summary"]
COMMUNICATION = "StepwatchCommunication", {"run": "x"}, ALERTS["StepwatchCommunication"]["annotations"]["summary"]


def for_run_x(alert):
    return *alert[:2], alert[2].replace("{{ $labels.run }}", "x")


@pytest.mark.parametrize(
    ("floors", "alerts"),
    [((0.38, 0.39), [COMMUNICATION]), ((0.38, 0.02), [IMBALANCE]), ((0.38, None), [])],
    ids=["all ranks always wait", "a rank is sometimes the slowest", "a node does not report"],
)
def test_waiting_of_all_ranks_is_told_apart_across_nodes(tmp_path, floors, alerts):
    cluster = Cluster(("a", "b"))
    cluster.everywhere(cluster.own, 0.6)
    for node, floor in zip("ab", floors, strict=True):
        cluster.gauge("wait_floor_ratio", floor, instance=node, run="x")
    cluster.fires(tmp_path, *map(for_run_x, alerts), at=ONSET)


def test_a_nodes_own_findings_of_imbalance_and_communication_fire_once_for_the_run(tmp_path):
    cluster = Cluster()
    for rank in (0, 1):
        for kind in ("imbalance", "communication"):
            cluster.gauge("finding", changes(None, 1), **cluster.rank(rank), kind=kind)
    cluster.fires(tmp_path, for_run_x(IMBALANCE), for_run_x(COMMUNICATION), at=ONSET + 10)


def test_steps_that_become_slower_fire(cluster, tmp_path):
    cluster.everywhere(cluster.step_time, changes(1.0, 1.3))
    summary = "Steps of x take 30% longer than they used to."
    cluster.fires(tmp_path, ("StepwatchStepTimeRegression", {"run": "x"}, summary), at=ONSET + 30)


@pytest.mark.parametrize("seconds", [changes(1.0, 1.15), changes(1.0, 3.0, until=ONSET + 4), changes(9.0, 1.0, at=3)])
def test_a_small_or_short_slowdown_and_a_slow_start_are_quiet(tmp_path, seconds):
    cluster = Cluster()
    cluster.everywhere(cluster.step_time, seconds)
    cluster.is_quiet(tmp_path)


def test_a_slower_device_fires_although_the_host_launches_as_fast_as_before(tmp_path):
    cluster = Cluster()
    for rank in range(4):
        cluster.step_time(rank, 0.002)
        cluster.gauge("step_recent_seconds", changes(1.0, 1.3), **cluster.rank(rank), stat="p50", clock="device")
    summary = "Steps of x take 30% longer than they used to."
    cluster.fires(tmp_path, ("StepwatchStepTimeRegression", {"run": "x"}, summary), at=ONSET + 30)


def test_device_time_is_not_compared_with_the_host_time_before_it(tmp_path):
    cluster = Cluster()
    for rank in range(4):
        cluster.step_time(rank, 0.002)
        cluster.gauge("step_recent_seconds", changes(None, 1.0), **cluster.rank(rank), stat="p50", clock="device")
    cluster.is_quiet(tmp_path)


def test_a_new_job_is_not_compared_with_an_earlier_one_of_the_same_name(tmp_path):
    cluster = Cluster()
    for rank in range(4):
        cluster.step_time(rank, changes(1.0, 3.0))
        cluster.gauge("start_timestamp_seconds", changes(0, 60 * ONSET), **cluster.rank(rank))
    cluster.is_quiet(tmp_path)


def test_waiting_for_data_fires(cluster, tmp_path):
    cluster.everywhere(cluster.data, changes(0.02, 0.4))
    summary = "Run x waits for data 40% of the time."
    cluster.fires(tmp_path, ("StepwatchInputBound", {"run": "x"}, summary), at=ONSET + 15)


def test_a_slow_start_of_an_epoch_is_not_input_bound(cluster, tmp_path):
    cluster.everywhere(cluster.data, changes(0.02, 1.0, until=ONSET + 3))
    cluster.is_quiet(tmp_path)


def test_a_gpu_that_is_too_hot_most_of_the_time_fires(cluster, tmp_path):
    cluster.flag(
        "gpu_throttled", lambda minute: minute >= ONSET and minute % 4 > 0, **cluster.gpu(3), reason="hw_thermal"
    )
    labels = {"instance": "b", "gpu": 3, "reason": "hw_thermal"}
    cluster.fires(
        tmp_path, ("StepwatchGpuThrottled", labels, "GPU 3 on b has its clocks reduced by hw_thermal."), at=ONSET + 12
    )


def test_a_gpu_that_is_throttled_now_and_then_or_has_no_rank_is_quiet(cluster, tmp_path):
    cluster.flag("gpu_throttled", lambda minute: minute % 4 == 3, **cluster.gpu(3), reason="hw_thermal")
    cluster.gauge("gpu_throttled", 1, instance="a", gpu=7, uuid="GPU-7", reason="hw_thermal")
    cluster.is_quiet(tmp_path)


def with_xid(code):
    cluster = Cluster()
    cluster.gauge("gpu_xid_events_total", changes(0, 1), **cluster.gpu(0))
    cluster.gauge("gpu_last_xid", changes(None, code), **cluster.gpu(0))
    return cluster


def test_a_hardware_xid_and_an_uncorrected_error_fire(tmp_path):
    cluster = with_xid(79)
    cluster.gauge("gpu_ecc_errors_total", changes(3, 4), **cluster.gpu(1), kind="uncorrected")
    summary = "GPU {} on a had an XID or an uncorrected memory error."
    expected = [("StepwatchGpuFaulty", {"instance": "a", "gpu": gpu}, summary.format(gpu)) for gpu in (0, 1)]
    cluster.fires(tmp_path, *expected, at=ONSET)


def test_a_programs_own_xid_and_corrected_errors_are_quiet(tmp_path):
    cluster = with_xid(45)
    cluster.counter("gpu_ecc_errors_total", 1, **cluster.gpu(1), kind="corrected")
    cluster.is_quiet(tmp_path)


def test_the_alert_and_the_daemon_agree_on_the_xids_that_a_program_can_cause():
    assert set(map(int, re.findall(r"!= (\d+)", ALERTS["StepwatchGpuFaulty"]["expr"]))) == PROGRAM_XIDS


def test_a_lost_gpu_fires_at_once_and_after_its_daemon_has_exited(cluster, tmp_path):
    cluster.flag("gpu_lost", changes(False, True), **cluster.gpu(2))
    cluster.everywhere(cluster.state, changes("running", "finished"))
    for node in "ab":
        cluster.silence(node, ONSET + 1)
    lost = ("StepwatchGpuLost", {"instance": "b", "gpu": 2}, "GPU 2 on b no longer answers its driver.")
    for minute in (ONSET, ONSET + 8):
        cluster.fires(tmp_path, lost, at=minute)


def test_a_leak_of_gpu_memory_fires(cluster, tmp_path):
    cluster.gauge("allocator_allocated_bytes", lambda m: (30 + 0.2 * max(m - ONSET, 0)) * GIB, **cluster.rank(0))
    summary = "Rank 0 of x is on course to run out of GPU memory within an hour."
    cluster.fires(tmp_path, ("StepwatchGpuMemoryRunningOut", cluster.rank(0), summary), at=ONSET + 25)


def test_a_leak_of_host_memory_fires(cluster, tmp_path):
    cluster.gauge("host_memory_available_bytes", lambda m: (64 - 0.8 * max(m - ONSET, 0)) * GIB, instance="b")
    summary = "b is on course to run out of host memory within an hour."
    cluster.fires(tmp_path, ("StepwatchHostMemoryRunningOut", {"instance": "b"}, summary), at=ONSET + 40)


@pytest.mark.parametrize("minutes", [5, 30])
def test_a_finding_of_memory_growth_fires_if_it_lasts(cluster, tmp_path, minutes):
    cluster.flag("finding", changes(False, True, until=ONSET + minutes), **cluster.rank(2), kind="memory_growth")
    growing = ("StepwatchMemoryGrowth", {"run": "x"}, "The memory of 1 of the ranks of x keeps growing.")
    cluster.fires(tmp_path, *[growing] if minutes > 10 else [], at=ONSET + 10)


def test_memory_that_jumps_once_or_grows_very_slowly_is_quiet(tmp_path):
    cluster = Cluster()
    cluster.gauge("allocator_allocated_bytes", changes(10 * GIB, 60 * GIB), **cluster.rank(0))
    cluster.gauge("allocator_allocated_bytes", lambda minute: (30 + 0.01 * minute) * GIB, **cluster.rank(1))
    cluster.gauge("host_memory_available_bytes", changes(64 * GIB, 4 * GIB), instance="b")
    cluster.is_quiet(tmp_path)


@pytest.mark.parametrize(("nodes", "scheduled"), [("ab", 0), ("ab", 1), ("bb", 0)])
def test_a_node_that_goes_silent_in_mid_run_fires(tmp_path, nodes, scheduled):
    cluster = Cluster(nodes)
    cluster.gauge("scheduled", scheduled, instance="b")
    cluster.silence("b", ONSET)
    labels, summary = (
        {"job": "stepwatch", "instance": "b", "run": "x"},
        "b cannot be scraped, and last had live ranks of x.",
    )
    cluster.fires(tmp_path, ("StepwatchTelemetryDown", labels, summary), at=ONSET + 5)


def test_a_few_missed_scrapes_are_quiet(cluster, tmp_path):
    cluster.silence("b", ONSET, until=ONSET + 3)
    cluster.is_quiet(tmp_path)


def test_a_lost_driver_and_unreadable_segments_fire(tmp_path):
    cluster = Cluster()
    cluster.gauge("source_up", changes(1, 0), instance="a", source="nvml")
    cluster.gauge("segments_skipped", changes(0, 1), instance="b")
    summary = "The daemon on {} cannot read some of its ranks or GPUs."
    expected = [("StepwatchTelemetryIncomplete", {"instance": node}, summary.format(node)) for node in "ab"]
    cluster.fires(tmp_path, *expected, at=ONSET + 10)


def test_a_node_without_gpus_and_a_sidecar_that_sees_no_process_are_quiet(tmp_path):
    cluster = Cluster()
    for source in ("nvml", "process"):
        cluster.gauge("source_up", 0, instance="a", source=source)
    cluster.is_quiet(tmp_path)


def test_each_alert_has_a_runbook_entry():
    entries = re.findall(r"^## (\w+)", (ROOT / "docs/runbook.md").read_text(), re.MULTILINE)
    assert entries == list(ALERTS)
    assert [rule["annotations"]["runbook_url"] for rule in ALERTS.values()] == [
        f"docs/runbook.md#{entry.lower()}" for entry in entries
    ]
