import pytest

import stepwatch
from stepwatch.rank.lifecycle import process
from stepwatch.rank.overhead import OverheadEstimate


@pytest.mark.parametrize(
    ("regions", "record_us", "expected_us"),
    [(4, 3, 8), (4, 38, 8 * 21), (996, 38, 16 * 21 + 984)],
    ids=["warm", "cold", "an inner loop"],
)
def test_the_cost_per_call_follows_how_cold_the_caches_are(site, monkeypatch, regions, record_us, expected_us):
    monkeypatch.setattr(OverheadEstimate, "_measure_warm_cost", lambda self: 1e-6)
    stepwatch.start()
    recorder = process.running.recorder
    for _ in range(10):
        with stepwatch.step():
            for _ in range(regions):
                with stepwatch.region("forward"):
                    pass
    stepwatch.stop()
    costs = recorder.steps.recording_costs
    assert len(costs) >= 8
    costs.extend([record_us / 1e6] * costs.maxlen)
    overhead = OverheadEstimate(recorder)
    assert overhead.of_calls(waits=0) == pytest.approx(10 * expected_us / 1e6)
    costs.clear()
    assert overhead.of_calls(waits=0) == pytest.approx(10 * expected_us / 1e6)  # a counter never falls
