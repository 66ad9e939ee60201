"""Real captures of this process, read back as a user would read them."""

import json
import signal
import sys
import time

import pytest
import torch
from torch.profiler import schedule

import stepwatch
from stepwatch import procfs
from stepwatch.torch_private import profiler_api

from support import stand_in_torch_npu
from support.captured_steps import captured, one_step, train, train_until
from support.site import until
from support.stand_in_device import StandInDevice


def test_a_capture_has_its_steps_regions_tables_and_manifest_and_leaves_nothing_behind(site):
    persisted = []
    with stepwatch.start(on_capture=lambda folder: persisted.extend(folder.rglob("*.*"))):
        train(20)
        stepwatch.capture()
        train(20)
    (capture,) = site.captures()
    assert (capture["version"], capture["outcome"], capture["reason"], capture["aligned"]) == (1, "ok", None, True)
    assert capture["steps"] == capture.traced_steps() == [22, 23, 24]
    assert capture.names().count("forward") == capture.names().count("backward") == 3
    assert capture["request"].items() >= {"steps": 3, "warmup": 1, "max_seconds": 60, "stacks": False}.items()
    assert capture["stall_seconds"] > 0
    assert all(capture["step_seconds"][when] > 0 for when in ("before", "during", "after"))
    assert "aten::addmm" in capture.text("ops.txt")
    assert "`forward`" in capture.text("summary.md")
    assert list((capture.folder / "traces").iterdir()) == [capture.trace_path]
    files = {capture.folder / name for name in (*capture["files"], "rank-0/manifest.json")}
    assert set(persisted) == set(capture.folder.rglob("*.*")) == files
    assert list(site.scratch.iterdir()) == []
    assert site.scrape()("captures_total", outcome="ok") == 1


def test_skip_wait_warmup_and_repeat_pick_the_steps_that_torchs_own_schedule_does(site):
    theirs = schedule(skip_first=3, wait=2, warmup=1, active=2, repeat=3)
    expected = [index + 1 for index in range(30) if theirs(index).name.startswith("RECORD")]
    with stepwatch.start(schedule="skip=3 wait=2 warmup=1 steps=2 repeat=3", cooldown_s=60):
        train(30)
    captures = site.captures()
    assert [step for capture in captures for step in capture.traced_steps()] == expected
    assert len({capture.folder for capture in captures}) == 3


def test_an_inclusive_window_follows_a_resumed_jobs_numbers(site):
    with stepwatch.start(schedule="start_step=1003 stop_step=1006 warmup=2"):
        for number in range(1000, 1010):
            one_step(number)
    assert [capture.traced_steps() for capture in site.captures()] == [[1003, 1004, 1005, 1006]]


def test_a_rank_that_gets_a_request_too_late_records_the_next_steps_and_says_so(site):
    with stepwatch.start():
        train(10)
        stepwatch.capture(start_step=5, steps=2)
        train(5)
    (capture,) = site.captures()
    assert (capture["steps"], capture["aligned"], capture["start_step"]) == ([12, 13], False, 5)
    assert "not aligned" in capture["warnings"][0]


def test_shapes_flops_stacks_and_memory_each_give_their_output(site):
    (capture,) = captured(site, memory=True, flops=True)
    assert (capture["request"]["stacks"], capture["request"]["shapes"]) == (True, True)
    tables = capture.text("ops.txt")
    assert "[8, 32], [32, 64]" in tables
    assert all(word in tables.lower() for word in ("by input shape", "by stack", "flops"))
    assert any("one_step" in line and "aten::addmm" in line for line in capture.text("stacks.folded").splitlines())
    assert "<svg" in capture.text("memory.html")


def test_tensorboards_profiler_reads_the_trace(site):
    from torch_tb_profiler.consts import WORKER_PATTERN
    from torch_tb_profiler.profiler.data import RunProfileData

    (capture,) = captured(site)
    assert WORKER_PATTERN.match(capture.trace_path.name)
    assert RunProfileData.parse("rank-0", None, str(capture.trace_path), str(site.folder)).steps_names == [
        "2",
        "3",
        "4",
    ]


def test_options_that_need_a_device_say_so_without_one(site):
    if torch.cuda.is_initialized():
        pytest.skip("an earlier test has set up a real GPU")
    assert "sync_events needs a CUDA device" in captured(site, sync_events=True)[0]["warnings"][0]
    refused = captured(site, cpu=False)[1]
    assert (refused["outcome"], refused["reason"]) == (
        "refused",
        "cpu=false, and the job has no device that can be traced",
    )


def test_on_cuda_the_profiler_is_asked_for_kernels_and_sync_events(site, monkeypatch):
    """Without a GPU this shows only what is asked for. tests/gpu opens the real trace."""
    asked, real = [], torch.profiler.profile
    both = {torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA}
    monkeypatch.setattr("torch.profiler.supported_activities", lambda: both)
    monkeypatch.setattr(profiler_api, "experimental_config", lambda **extras: (asked.append(extras), []))
    only_cpu = [torch.profiler.ProfilerActivity.CPU]
    monkeypatch.setattr(
        "torch.profiler.profile", lambda activities, **_: asked.append(activities) or real(activities=only_cpu)
    )
    StandInDevice(monkeypatch)
    (capture,) = captured(site, sync_events=True)
    assert (asked[0]["enable_cuda_sync_events"], set(asked[1])) == (True, both)
    assert "no gpu data" in capture["warnings"][0].lower()


@pytest.mark.parametrize(("analyse", "in_background"), [(True, False), (True, True), (False, False)])
def test_ascend_options_reach_torch_npu(site, monkeypatch, analyse, in_background):
    assert "torch_npu" not in sys.modules
    monkeypatch.setitem(sys.modules, "torch_npu.profiler", stand_in_torch_npu)
    StandInDevice(monkeypatch, kind="npu")
    (capture,) = captured(site, npu_level=2, npu_simplify=False, npu_analyse=analyse, npu_async=in_background)
    info = json.loads(next(capture.rank_folder.glob("npu/*/profiler_info.json")).read_text())
    assert (info["level"], info["simplify"], info["async"], info["activities"]) == (
        "Level2",
        False,
        in_background,
        ["CPU", "NPU"],
    )
    assert (capture["outcome"], info["stepwatch"]["rank"]) == ("ok", 0)
    if analyse and not in_background:
        assert [span["name"] for span in capture.trace] == [f"ProfilerStep#{step}" for step in (2, 3, 4)]
    else:
        assert not capture.trace_path.exists()


def test_any_region_or_run_name_leaves_the_trace_valid_and_inside_the_output_folder(site):
    names = ['say "hi"\\', "前向", "<b>\n", "ProfilerStep#9"]
    with stepwatch.start(run='../"ü"', schedule="steps=1 memory=true"):
        for _ in stepwatch.steps(range(3)):
            for name in names:
                with stepwatch.region(name, every=100):
                    torch.ones(4)
    (capture,) = site.captures()
    assert capture.folder.resolve().parents[1] == site.output
    assert (capture.traced_steps(), len(set(capture.names())), capture["warnings"]) == ([2], 6, [])
    assert "前向" in capture.text("summary.md")
    assert "<b>" not in capture.text("memory.html")


def test_the_fetch_that_ends_an_epoch_is_no_step_in_the_trace(site):
    with stepwatch.start(schedule="start_step=2 steps=9"):
        for _ in range(2):
            for _ in stepwatch.steps(range(3)):
                torch.ones(1)
    (capture,) = site.captures()
    assert capture["steps"] == capture.traced_steps() == [2, 3, 4, 5, 6]
    assert (capture["outcome"], capture["reason"]) == ("partial", "the job ended")


def test_a_request_that_the_job_never_reaches_says_so(site, warnings):
    (capture,) = captured(site, start_step=100)
    assert (capture["outcome"], capture["reason"]) == ("failed", "the job ended before step 100")
    assert "the job ended before step 100" in warnings()[0]


def test_max_seconds_ends_a_capture_at_the_next_boundary(site):
    with stepwatch.start(schedule="steps=10000 warmup=0 max_seconds=0.2"):
        train_until(site.captures)
    (capture,) = site.captures()
    assert (capture["outcome"], capture["reason"]) == ("partial", "it reached max_seconds=0.2")
    assert capture.traced_steps() == capture["steps"]


def test_too_little_memory_ends_a_capture_and_refuses_the_next(site, monkeypatch):
    with stepwatch.start(schedule="steps=10000"):
        train(4)
        monkeypatch.setattr(procfs, "available_bytes", lambda: 100 << 20)
        train_until(site.captures)
        stepwatch.capture()
        train(1)
    outcomes = [(capture["outcome"], capture["reason"][:35]) for capture in site.captures()]
    assert outcomes == [(outcome, "too little memory: 100 MiB is free ") for outcome in ("partial", "refused")]


def test_one_capture_at_a_time_and_then_a_cool_down(site):
    with stepwatch.start(cooldown_s=600):
        for _ in range(3):
            stepwatch.capture()
            train(2)
    first, *refused = site.captures()
    assert (first["outcome"], [each["outcome"] for each in refused]) == ("ok", ["refused"] * 2)
    assert "in progress" in refused[0]["reason"]
    assert "cool-down" in refused[1]["reason"]


def test_a_schedule_that_is_far_off_does_not_block_other_requests(site):
    with stepwatch.start(schedule="start_step=20"):
        stepwatch.capture()
        train(25)
    assert [capture["steps"] for capture in site.captures()] == [[2, 3, 4], [20, 21, 22]]


def test_captured_steps_count_but_stay_out_of_the_recent_step_times(site, monkeypatch):
    now = [0.0]
    for name in ("steps.monotonic", "spans.perf_counter"):
        monkeypatch.setattr(f"stepwatch.sampler.{name}", lambda: now[0])
    stepwatch.start(schedule="start_step=30")
    for number in range(1, 41):
        with stepwatch.step(), stepwatch.region("forward"):
            now[0] += 2 if 29 <= number <= 32 else 1
    summary = stepwatch.summary()
    assert (summary["stepwatch/step/host_max_seconds"], summary["stepwatch/region/forward/host_max_seconds"]) == (1, 1)
    stepwatch.stop()
    assert site.scrape()("step_seconds_total") == site.scrape()("region_seconds_total") == 44


def test_the_quota_keeps_the_newest_capture_and_a_rerun_overwrites_nothing(site):
    (first,) = captured(site)
    assert len({capture.folder for capture in captured(site)}) == 2
    with stepwatch.start(schedule="start_step=5", disk_quota_bytes=1):
        train(8)
    assert [capture["steps"] for capture in site.captures()] == [[5, 6, 7]]
    assert not first.folder.exists()


@pytest.mark.parametrize("setting", ["output_dir", "scratch_dir"])
def test_a_folder_that_cannot_be_written_refuses_the_capture_with_the_remedy(site, warnings, setting):
    (site.folder / "file").touch()
    with stepwatch.start(schedule="", **{setting: site.folder / "file/inside"}):
        train(8)
    assert f"set {setting}" in warnings()[-1]
    assert site.scrape()("captures_total", outcome="refused") == 1


def test_an_export_that_silently_writes_nothing_is_a_failure(site, monkeypatch):
    monkeypatch.setattr("torch.profiler.profile.export_chrome_trace", lambda self, path: None)
    (capture,) = captured(site)
    assert capture["outcome"] == "failed"
    assert "wrote nothing" in capture["reason"]


def test_a_trace_that_is_cut_off_fails_and_is_kept_outside_traces(site, monkeypatch):
    def export(self, path):
        with open(path, "w") as file:
            file.write('{"traceEvents": [{"ph": "X", "na')

    monkeypatch.setattr("torch.profiler.profile.export_chrome_trace", export)
    (capture,) = captured(site)
    assert (capture["outcome"], capture["files"]) == ("failed", ["rank-0/unreadable-trace.json.gz"])


def test_an_on_capture_that_raises_is_a_warning(site, warnings):
    with stepwatch.start(schedule="", on_capture=lambda folder: 1 / 0):
        train(5)
    assert site.captures()[0]["outcome"] == "ok"
    assert "ZeroDivisionError" in warnings()[0]


def test_a_bad_capture_call_raises_whether_or_not_stepwatch_runs():
    with pytest.raises(ValueError, match=r"unknown key 'step'; did you mean steps\?"):
        stepwatch.capture(step=3)


def test_a_burst_of_signals_even_from_a_backward_hook_is_one_capture(site):
    def burst(gradient):
        for _ in range(50):
            signal.raise_signal(signal.SIGUSR1)

    with stepwatch.start():
        for number in range(1, 9):
            with stepwatch.step():
                x = torch.ones(1, requires_grad=True)
                if number <= 3:
                    x.register_hook(burst)
                x.sum().backward()
    assert [(capture["source"], capture.traced_steps()) for capture in site.captures()] == [("signal", [3, 4, 5])]


def test_step_time_after_is_added_when_steps_are_too_slow_to_wait_for(site):
    with stepwatch.start(schedule=""):
        train(4)
        assert site.captures(1)[0]["step_seconds"]["after"] is None
        with stepwatch.step():
            time.sleep(0.01)
        assert until(lambda: site.captures()[0]["step_seconds"]["after"]) >= 0.01


def test_a_last_step_that_is_left_early_makes_the_capture_partial(site):
    with stepwatch.start(schedule=""), pytest.raises(ZeroDivisionError):
        [1 / step for step in stepwatch.steps([3, 2, 1, 0])]
    assert [(capture["outcome"], capture["steps"]) for capture in site.captures()] == [("partial", [2, 3, 4])]


def test_regions_are_not_baked_into_a_graph_that_is_traced_during_a_capture(site):
    from torch.fx.experimental.proxy_tensor import make_fx

    with stepwatch.start(schedule="warmup=0"), stepwatch.step():
        assert "profiler" not in make_fx(stepwatch.timed(lambda x: x + 1))(torch.ones(1)).code


def test_a_device_is_waited_for_only_when_the_job_is_healthy(site, monkeypatch):
    real, both = torch.profiler.profile, [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.CUDA]
    monkeypatch.setattr("torch.profiler.supported_activities", lambda: both)
    monkeypatch.setattr("torch.profiler.profile", lambda **_: real(activities=both[:1]))
    device = StandInDevice(monkeypatch)  # its `synchronize` raises, as after a CUDA error

    def crash():
        with stepwatch.start(schedule="steps=9"):
            train(4)
            raise RuntimeError

    with pytest.raises(RuntimeError):
        crash()
    assert device.violations == []
    assert [capture["outcome"] for capture in captured(site, start_step=3)] == ["partial", "ok"]
    assert device.violations == ["synchronised the device"]
