"""A capture gives way to a profiler that the job runs itself."""

import json
import threading

import pytest
import torch
from torch.profiler import profile, schedule

import stepwatch

from support.captured_steps import MODEL, one_step, train, train_until


def users_ops(profiler, path):
    profiler.export_chrome_trace(str(path))
    return [event["name"] for event in json.loads(path.read_text())["traceEvents"]].count("aten::addmm")


@pytest.mark.parametrize("stepwatch_first", [True, False])
def test_a_capture_is_refused_while_the_users_profiler_warms_up_or_records(site, stepwatch_first):
    counts = []
    users = profile(
        schedule=schedule(wait=0, warmup=2, active=2, repeat=1),
        on_trace_ready=lambda p: counts.append(users_ops(p, site.folder / "u.json")),
    )
    if stepwatch_first:
        stepwatch.start()
    with users:
        stepwatch.start()
        for _ in range(4):
            stepwatch.capture()
            one_step()
            users.step()
    stepwatch.capture()
    train(4)
    stepwatch.stop()
    assert counts == [2]
    assert [capture["reason"] for capture in site.captures()] == [None, *["the job's own profiler is open"] * 4]


@pytest.mark.parametrize(("steps_before", "outcome"), [(0, "failed"), (2, "partial")])
def test_a_capture_stops_first_when_the_user_starts_a_profiler_in_mid_step(site, steps_before, outcome):
    with stepwatch.start(schedule="steps=50"):
        train(steps_before)
        with stepwatch.step(), stepwatch.region("around"):
            users = profile()
            users.start()
        train(3)
        users.stop()
    assert users_ops(users, site.folder / "u.json") == 3
    (capture,) = site.captures()
    assert capture["outcome"] == outcome
    assert "the job started its own profiler" in capture["reason"]


def test_a_users_profiler_on_another_thread_waits_for_the_capture_to_stop(site):
    def profile_elsewhere():
        with profile() as users:
            MODEL(torch.ones(1, 32))
        counts.append(users_ops(users, site.folder / "u.json"))

    counts, thread = [], threading.Thread(target=profile_elsewhere)
    with stepwatch.start(schedule="steps=10000"):
        train(3)
        thread.start()
        train_until(lambda: not thread.is_alive())
    assert (counts, site.captures()[0]["outcome"]) == ([1], "partial")
