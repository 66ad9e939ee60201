"""Own time, the history and goodput, on a clock of the test's own."""

import gc
import threading
import time

import pytest

import stepwatch
from stepwatch.accounting.host_counters import GcClock
from stepwatch.diagnose.stretches import Usage
from stepwatch.segment.reader import read_folder


@pytest.fixture
def stop_and_read(site, clock, monkeypatch):
    """A function that stops stepwatch, and gives the mean step since the first and the rank's time breakdown."""
    clock.now = time.monotonic() + 1000
    monkeypatch.setattr("stepwatch.accounting.waits.perf_counter", clock)
    stepwatch.start(device="cpu")

    def close():
        stepwatch.stop()
        (view,), _ = read_folder(site.runtime)
        points = view.snapshot.breakdown.history.points()
        return Usage.of(view, [(points[0], points[-1])]), view.snapshot.breakdown

    return close


def test_waits_pauses_and_other_threads_are_kept_out_of_a_regions_own_time(stop_and_read, clock):
    def prefetch():
        with stepwatch.region("data"), stepwatch.waiting():
            clock.spend(0.125)

    for _ in range(11):
        with stepwatch.step(), stepwatch.region("outer"):
            with stepwatch.region("forward"):
                clock.spend(1)
                with stepwatch.waiting(), stepwatch.waiting():
                    clock.spend(0.5)
            with stepwatch.region("eval"), stepwatch.region("forward"), stepwatch.waiting():
                clock.spend(8)
            thread = threading.Thread(target=prefetch)
            thread.start()
            thread.join()
        clock.spend(0.25)
    usage, breakdown = stop_and_read()
    assert (usage.elapsed, usage.wait) == pytest.approx((1.875, 0.5))
    assert usage.regions == pytest.approx({"outer": 1.125, "forward": 1})
    assert (breakdown.own_seconds, breakdown.wait_seconds) == pytest.approx((13.75, 5))
    assert (breakdown.goodput["productive"], breakdown.goodput["eval"]) == pytest.approx((16.25, 88))


@pytest.mark.parametrize("inside", [True, False])
def test_data_counts_once_whether_it_is_inside_the_step_or_before_it(stop_and_read, clock, inside):
    def loader():
        for _ in range(101):
            clock.spend(1)
            yield

    for _ in (stepwatch.steps if inside else stepwatch.batches)(loader()):
        with stepwatch.step():
            clock.spend(3)
    goodput = stop_and_read()[1].goodput
    assert (goodput["productive"], goodput["data"], goodput["other"]) == pytest.approx((300, 100, 0), abs=1.01)


def test_an_evaluations_fetches_do_not_move_the_steps_own_fetches_out_of_the_step(stop_and_read, clock):
    for _ in range(101):
        with stepwatch.step():
            with stepwatch.region("data"):
                clock.spend(1)
            clock.spend(3)
        with stepwatch.region("eval"):
            list(stepwatch.batches(range(2)))
        clock.spend(1)
    goodput = stop_and_read()[1].goodput
    assert (goodput["productive"], goodput["data"], goodput["other"]) == pytest.approx((300, 100, 100), abs=1.01)


def test_a_job_that_never_marks_a_wait_exports_no_own_time(site, final):
    stepwatch.start()
    list(stepwatch.steps(range(30)))
    assert final().all("own_seconds_total") == []


def test_watch_takes_only_a_module():
    with pytest.raises(TypeError, match="not a list"):
        stepwatch.watch([])


def test_collections_are_timed_until_the_clock_is_closed():
    collector = GcClock()
    collector.open()
    began = time.perf_counter()
    gc.collect()
    collector.close()
    assert 0 < (seconds := collector.seconds) <= time.perf_counter() - began
    gc.collect()
    assert collector.seconds == seconds


def test_a_missing_private_api_switches_off_only_the_measuring_of_waits(site):
    job = site.python(
        """
        import torch, torch.distributed as dist, stepwatch
        del torch.nn.parallel.DistributedDataParallel._sync_buffers
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        stepwatch.watch(torch.nn.Identity())
        from stepwatch.rank.lifecycle import process
        stepwatch.start()
        for _ in stepwatch.steps(range(30)):
            dist.barrier()
        audit = process.running.accounting.waits.audit
        print(stepwatch.summary()["stepwatch/steps"], "steps;", audit.unmeasured_reason)
        """
    )
    assert "30 steps; this torch has no DistributedDataParallel._sync_buffers" in job.ends()
    assert job.warnings == []
