"""Stragglers, slowdowns, spikes and input-bound, on simulated histories."""

import pytest

from stepwatch.diagnose.findings import findings
from stepwatch.segment.history import MAX_POINTS
from stepwatch.segment.snapshot import Device

from support.histories import REGIONS, SimulatedJob


def found(job, **options):
    return [(each.kind, each.ranks, each.cause) for each in findings(job.views(**options))]


@pytest.mark.parametrize("region", REGIONS)
@pytest.mark.parametrize("step_s", [0.005, 0.1, 3.0])
def test_a_fifth_of_a_step_is_found_within_50_steps_or_10_seconds_and_clears(region, step_s):
    allowed = max(50, round(10 / (1.2 * step_s)))
    job = SimulatedJob(step_s=step_s).run(3 * allowed).run(allowed, on=[2], **{region: 0.2 * step_s})
    assert found(job) == [("straggler", (2,), region)]
    assert found(job.run(allowed)) == []


def test_the_sentence_has_the_cost_the_region_and_the_onset():
    job = SimulatedJob(step_s=0.3, noise=0).run(1239).run(35, on=[3], data=0.1)
    (finding,) = findings(job.views())
    assert finding.message == "rank 3 is holding the job back by 100 ms per step (25%), in `data`, since step 1,240"
    assert finding.peer in (0, 1, 2)


def test_an_onset_before_the_oldest_history_point_is_given_as_or_earlier():
    (finding,) = findings(SimulatedJob().run(2000, on=[1], data=0.05).views())
    assert finding.message.endswith("since step 129 or earlier")


@pytest.mark.parametrize(("cpu_wait", "cause"), [(0.02, "backward"), (0.0, "other")])
def test_cpu_starvation_does_not_hide_the_region_that_slowed_down(cpu_wait, cause):
    job = SimulatedJob(noise=0).run(256).run(48, backward=0.027, forward=0.012, optimizer=0.011, cpu_wait=cpu_wait)
    assert found(job) == [("slowdown", (0, 1, 2, 3), cause)]


def test_a_disturbed_step_of_a_peer_does_not_hide_a_straggler():
    job = SimulatedJob(ranks=2).run(200).run(30, on=[1], forward=0.02).run(1, on=[0], backward=0.15)
    assert found(job.run(30, on=[1], forward=0.02)) == [("straggler", (1,), "forward")]


def test_one_of_three_noisy_ranks_is_no_straggler_for_being_slower_than_the_faster_peer_of_each_step():
    assert "straggler" not in [kind for kind, _, _ in found(SimulatedJob(3, 1.0, 0.15, seed=5).run(12_624))]


def test_two_stragglers_are_both_named():
    assert found(SimulatedJob().run(200, on=[1, 3], forward=0.03)) == [
        ("straggler", (1,), "forward"),
        ("straggler", (3,), "forward"),
    ]


def test_ranks_with_different_work_or_unmeasured_waiting_are_not_compared():
    job = SimulatedJob().run(200, on=[2, 3], forward=0.05)
    assert found(job, groups=["pp0", "pp0", "pp1", "pp1"]) == found(job, measured=False) == []


def test_a_straggler_with_more_tokens_or_garbage_collection_says_so():
    job = SimulatedJob(ranks=2)
    for _ in range(100):
        job.run(1, tokens=100).run(1, on=[1], forward=0.06, gc=0.05, tokens=50)
    (finding,) = findings(job.views())
    assert finding.coincided == ("gc", "tokens")
    assert "50% more tokens" in finding.message


@pytest.mark.parametrize(("ranks", "step_s", "noise"), [(1, 0.02, 0.8), (2, 0.3, 0.2), (8, 0.05, 0.1), (4, 0.1, 0.02)])
def test_healthy_jobs_raise_nothing(ranks, step_s, noise):
    job = SimulatedJob(ranks, step_s, noise)
    for turn in range(120):
        assert found(job.run(25)) == []
        if turn % 10 == 9:
            job.run(1, on=[0] if turn % 20 == 9 else None, paused=20)
            assert found(job) == found(job.run(8), measured=False) == []


def test_noise_that_costs_a_large_share_of_each_step_is_imbalance_and_nothing_else():
    job = SimulatedJob(8, 0.05, noise=0.5).run(200)
    assert {kind for _ in range(40) for kind, _, _ in found(job.run(25))} == {"imbalance"}


def test_a_rank_that_takes_a_capture_is_no_straggler_and_its_peers_have_no_slowdown():
    job = SimulatedJob().run(200).run(100, on=[1], forward=0.1, capture=0.001)
    assert found(job) == found(job, measured=False) == []


@pytest.mark.parametrize(
    ("added", "name"),
    [
        ({"gc": 0.02}, "gc"),
        ({"compilations": 1}, "recompile"),
        ({"retries": 1}, "allocator"),
        ({"cpu_wait": 0.04}, "cpu"),
    ],
)
def test_a_slowdown_names_the_region_and_what_coincided_and_clears(added, name):
    job = SimulatedJob(noise=0).run(256).run(48, backward=0.05, **added)
    (finding,) = findings(job.views())
    assert (finding.kind, finding.cause, finding.coincided, finding.step) == ("slowdown", "backward", (name,), 257)
    assert finding.message.startswith("ranks 0-3 slowed down from 100 ms to 150 ms per step (+50%), in `backward`")
    assert found(job.run(500, backward=0.05)) == [("slowdown", (0, 1, 2, 3), "backward")]
    assert found(job.run(20)) == []


def test_throttling_is_matched_by_the_ranks_gpu():
    (view,) = SimulatedJob(ranks=1).run(200).run(60, forward=0.05).views()
    view.snapshot.device = Device(name="cuda:0", uuid="a")
    assert "GPU throttling (hw_thermal)" in findings([view], {"a": "hw_thermal"})[0].message
    assert findings([view], {"b": "hw_thermal"})[0].coincided == ()


@pytest.mark.parametrize("unit", ["tokens", "samples", "elements", "calls"])
def test_more_work_at_the_same_speed_is_no_slowdown(unit):
    assert found(SimulatedJob().run(200, **{unit: 100}).run(100, forward=0.1, **{unit: 200})) == []
    assert found(SimulatedJob().run(200, **{unit: 100}).run(100, forward=0.1, **{unit: 110})) != []


def test_a_new_workload_is_compared_only_with_itself():
    job = SimulatedJob(ranks=1).run(200).run(1, workloads=1, forward=5)
    for _ in range(10):
        assert found(job.run(20, forward=0.1)) == []
    assert found(job.run(60, forward=0.2)) == [("slowdown", (0,), "forward")]


def test_a_spike_names_the_slow_rank_and_expires():
    job = SimulatedJob(noise=0).run(200).run(1, on=[1], forward=4, compilations=1).run(20)
    (finding,) = findings(job.views())
    assert finding.message == (
        "rank 1 lost 4.00 s at step 201, in `forward` (a step usually takes 100 ms); "
        "it coincides with torch.compile recompiles"
    )
    assert found(job.run(320)) == []


def test_input_bound_needs_a_fifth_of_the_step_and_region_times_that_can_be_trusted():
    assert found(SimulatedJob().run(100, data=0.012)) == []
    job = SimulatedJob().run(100, data=0.045)
    (finding,) = findings(job.views())
    assert (finding.kind, finding.ranks) == ("input_bound", (0, 1, 2, 3))
    assert finding.share == pytest.approx(0.05 / 0.148, rel=0.03)
    assert found(job, clock=None) == []


def test_history_stays_small_and_keeps_the_beginning():
    points = SimulatedJob(ranks=1, step_s=0.3).run(30_000).views()[0].snapshot.breakdown.history.points()
    assert len(points) < MAX_POINTS
    assert (points[0].steps, points[-1].steps) == (1, 30_000)


def test_a_delay_that_comes_every_fourth_step_is_found_as_soon():
    job = SimulatedJob(step_s=0.25).run(100)
    for _ in range(12):
        job.run(3).run(1, on=[0], forward=0.3, gc=0.3)
    assert found(job) == [("straggler", (0,), "forward")]


def test_a_large_rise_is_found_although_the_machines_speed_varies():
    job = SimulatedJob(ranks=1, noise=0).run(10)
    for stretch, disturbance in enumerate([0, 0, 25, 0, 0, 30, 0, 0, 30, 25, 0, 0, 35, 0, 0, 0]):
        job.run(16, forward=(8 * stretch + 1.4 * disturbance) / 1000)
    (finding,) = findings(job.views())
    assert (finding.cause, "gradually" in finding.message) == ("forward", True)
