"""The step state stays right through interrupts, trainers that finish, and coroutines."""

import asyncio
import contextlib
import sys
import time

import pytest

import stepwatch
from stepwatch.integrations._tracker import Tracker
from stepwatch.segment.reader import read_folder

from support.interrupts import check_recovery
from support.stand_in_device import StandInDevice


def work():
    with stepwatch.region("forward"), stepwatch.region("attention", every=2), stepwatch.waiting():
        stepwatch.count(tokens=1)
    with stepwatch.region("eval"), stepwatch.region("forward"):
        pass


def with_step(steps):
    for _ in range(steps):
        with stepwatch.step():
            work()
        with stepwatch.region("checkpoint"):
            pass


def with_steps(steps):
    for _ in stepwatch.steps(range(steps)):
        work()


def with_batches(steps):
    with stepwatch.region("epoch"):
        for number, _ in enumerate(stepwatch.batches(range(steps))):
            with stepwatch.step(number), stepwatch.step():
                work()


KEPT = {}


def with_kept_blocks(steps):
    for _ in range(steps):
        with KEPT["step"], KEPT["region"]:
            work()


def test_a_region_around_the_loop_is_closed_by_its_next_use_after_ctrl_c_landed_in_its_exit(site):
    def interrupt(frame, event, argument):
        raise KeyboardInterrupt

    stepwatch.start()
    with pytest.raises(KeyboardInterrupt) as kept, stepwatch.region("epoch"):
        sys.settrace(interrupt)
    assert kept.traceback[-2].name == "leave"
    with_batches(2)
    assert read_folder(site.runtime)[0][0].region is None
    assert stepwatch.summary()["stepwatch/region/epoch/calls"] == 1


PER_STEP = {"steps": 1, "tokens": 1, "region/forward/calls": 2, "region/attention/calls": 1, "region/eval/calls": 1}


@pytest.mark.parametrize("train", [with_step, with_steps, with_batches, with_kept_blocks])
def test_counts_are_exact_again_after_each_of_500_interrupts(site, train, warnings):
    stepwatch.start()
    KEPT.update(step=stepwatch.step(), region=stepwatch.region("kept"))
    check_recovery(train, PER_STEP)
    assert warnings() == []


def test_device_time_is_right_again_after_each_of_500_interrupts(site, monkeypatch):
    device = StandInDevice(monkeypatch)
    stepwatch.start(overhead_budget=1)

    def train(steps):
        for _ in stepwatch.steps(range(steps)):
            work()
            device.work(0.25)
            device.step_done()

    check_recovery(train, PER_STEP)
    train(600)
    summary = stepwatch.summary()
    assert (summary["stepwatch/step/device_p50_seconds"], device.violations) == (0.25, [])


def test_under_stepwatch_run_counts_are_exact_again_after_each_of_500_interrupts(site):
    job = site.run(
        """
        import torch
        from support.interrupts import check_recovery
        model = torch.nn.Linear(2, 1)
        optimizer, loader = torch.optim.SGD(model.parameters(), 0), torch.utils.data.DataLoader(torch.ones(50, 2))

        def train(steps):
            torch.set_grad_enabled(True)  # an interrupt can skip the end of no_grad()
            model.train()
            for _, batch in zip(range(steps), loader):
                model(batch).sum().backward()
                model.eval()
                with torch.no_grad():
                    model(batch)
                model.train()
                optimizer.step()

        regions = ("data", "forward", "backward", "optimizer", "eval")
        check_recovery(train, {"steps": 1} | {f"region/{name}/calls": 1 for name in regions}, open_step_ahead=True)
        """
    )
    job.ends()
    assert job.warnings == []


def fit(steps):
    tracker = Tracker()
    tracker.start()
    for _ in range(steps):
        tracker.begin_step()
        tracker.end_step()
    tracker.finish()


def only_rank(site):
    (view,), _ = read_folder(site.runtime)
    return view


def test_a_checkpoint_after_a_trainer_has_finished_leaves_stall_detection_off(site):
    stepwatch.start()
    fit(3)
    with stepwatch.region("checkpoint"):
        pass
    assert only_rank(site).paused
    with stepwatch.step():
        pass
    assert not only_rank(site).paused


def test_a_trainer_that_finishes_inside_an_outer_step_leaves_the_time_productive(site, clock):
    clock.now = time.monotonic() + 1000
    stepwatch.start(device="cpu")
    for _ in stepwatch.steps(range(21)):
        fit(2)
        clock.spend(5)
    stepwatch.stop()
    goodput = only_rank(site).snapshot.breakdown.goodput
    assert (goodput["productive"], goodput["other"]) == pytest.approx((100, 0), abs=0.1)


@pytest.mark.parametrize("names", [("a", "b"), ("a", "a"), ("eval", "b")])
def test_regions_held_across_await_get_their_own_time_and_leave_no_current_region(site, clock, final, names):
    async def hold(name, before, after):
        clock.spend(before)
        with stepwatch.region(name):
            await asyncio.sleep(0)
            clock.spend(after)
        seen.append(only_rank(site).region)

    async def both():
        await asyncio.gather(hold(names[0], 0, 1), hold(names[1], 4, 2))  # the first to enter is the first to leave

    seen = []
    stepwatch.start()
    with stepwatch.region("outer"):
        asyncio.run(both())
    assert (seen, only_rank(site).region, only_rank(site).paused) == ([names[1], "outer"], None, False)
    assert stepwatch.summary()[f"stepwatch/region/{names[1]}/host_p50_seconds"] == 1 + 2
    assert final()("region_seconds_total", region=names[0]) == 4 + 1 + (1 + 2 if names[0] == names[1] else 0)


@pytest.mark.parametrize("running", [True, False])
def test_blocks_work_with_an_exit_stack_and_when_entered_by_name(site, running):
    stepwatch.start(enabled=running)
    epoch = stepwatch.region("epoch")
    epoch.__enter__()
    for _ in range(3):
        with contextlib.ExitStack() as stack:
            for block in (stepwatch.step(), stepwatch.region("forward"), stepwatch.waiting(), stepwatch.step()):
                stack.enter_context(block)
    epoch.__exit__(None, None, None)
    counts = [
        stepwatch.summary().get(f"stepwatch/{key}") for key in ("steps", "region/forward/calls", "region/epoch/calls")
    ]
    assert counts == ([3, 3, 1] if running else [None] * 3)


@pytest.mark.parametrize("wrap", [stepwatch.steps, stepwatch.batches])
def test_a_job_can_catch_a_fetchs_error_and_fetch_again(site, wrap):
    def drain(items):
        fetched, iterator = [], iter(items)
        while True:
            with contextlib.suppress(ZeroDivisionError):
                fetched.append(next(iterator, None))
                if fetched[-1] is None:
                    return fetched

    stepwatch.start()
    assert drain(wrap(map(lambda n: 4 // n, [1, 0, 2]))) == [4, 2, None]  # noqa: C417 (a generator would end)
