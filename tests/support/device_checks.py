"""What device timing must do, on the stand-in and on a real GPU alike.

A rig has `work(seconds)`, which queues device work and returns at once, `step_done()`, `catch_up()`,
which waits for the device, and `graph_capture()`. Each check expects stepwatch to be started.
"""

import threading
import time

import pytest

import stepwatch
from stepwatch.segment.reader import read_folder


def _finish(site, rig):
    rig.catch_up()
    stepwatch.stop()
    return site.scrape()


def steps_and_regions_get_device_time(site, rig):
    for _ in range(10):
        with stepwatch.step():
            with stepwatch.region("forward"):
                rig.work(0.02)
                with stepwatch.region("inner"):
                    rig.work(0.01)
            with stepwatch.region("backward"):
                rig.work(0.04)
        rig.step_done()
    scrape = _finish(site, rig)
    assert scrape("step_seconds_total", clock="device") == pytest.approx(0.7, rel=rig.tolerance)
    assert scrape("step_recent_seconds", clock="device", stat="p50") == pytest.approx(0.07, rel=rig.tolerance)
    for region, seconds in {"forward": 0.3, "inner": 0.1, "backward": 0.4}.items():
        assert scrape("region_seconds_total", region=region, clock="device") == pytest.approx(
            seconds, rel=rig.tolerance
        )
        assert scrape("region_calls_total", region=region) == 10
        assert scrape("region_seconds_total", region=region, clock="host") > 0


def eval_is_taken_out_of_the_device_step(site, rig):
    for _ in range(5):
        with stepwatch.step():
            rig.work(0.02)
            with stepwatch.region("eval"):
                rig.work(0.1)
            rig.work(0.02)
        rig.step_done()
    scrape = _finish(site, rig)
    assert scrape("step_seconds_total", clock="device") == pytest.approx(0.2, rel=rig.tolerance)
    assert scrape("region_seconds_total", region="eval", clock="device") == pytest.approx(0.5, rel=rig.tolerance)


def a_graph_capture_is_left_alone_and_counted(site, rig):
    with stepwatch.step():
        rig.work(0.01)
    with rig.graph_capture(), stepwatch.step(), stepwatch.region("graphed"):
        pass
    with stepwatch.step(), rig.graph_capture(), stepwatch.region("graphed"):
        pass
    scrape = _finish(site, rig)
    assert scrape("dropped_total", reason="graph_capture") == 3  # a step, and two calls
    assert scrape("region_calls_total", region="graphed") == 2
    assert scrape("region_seconds_total", region="graphed", clock="device") is None
    assert scrape("step_duration_seconds_count", clock="device") == 2


def other_threads_get_host_time_only(site, rig):
    def load():
        with stepwatch.region("prefetch"):
            pass

    with stepwatch.step():
        thread = threading.Thread(target=load)
        thread.start()
        thread.join()
    scrape = _finish(site, rig)
    assert [sample.labels["clock"] for sample in scrape.all("region_seconds_total")] == ["host"]


def waiting_and_data_are_what_the_device_felt(site, rig):
    for _ in range(40):
        with stepwatch.step():
            with stepwatch.region("data"):
                pass  # the device has work queued, so it does not wait for this
            with stepwatch.region("backward"):
                rig.work(0.03)
                with stepwatch.waiting():
                    rig.work(0.01)
            time.sleep(0.04)  # as a host does that has run as far ahead as it may
        rig.step_done()
    time.sleep(0.2)  # otherwise the stand-in finishes its queued work in no time, which shortens the last step
    scrape = _finish(site, rig)
    marks = read_folder(site.runtime)[0][0].snapshot.breakdown.history.points()
    late = marks[-1].since(next(mark for mark in marks if mark.steps >= 8))
    assert late.wait / late.steps == pytest.approx(0.01, rel=rig.tolerance)
    assert max(late.regions) / late.steps == pytest.approx(0.03, rel=rig.tolerance)
    assert scrape("wait_seconds_total", clock="device") == marks[-1].wait
    assert scrape("goodput_seconds_total", part="data") < 0.05 * scrape("goodput_seconds_total", part="productive")


ALL = [
    waiting_and_data_are_what_the_device_felt,
    steps_and_regions_get_device_time,
    eval_is_taken_out_of_the_device_step,
    a_graph_capture_is_left_alone_and_counted,
    other_threads_get_host_time_only,
]
