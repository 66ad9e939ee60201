import asyncio
import contextlib
import functools
import inspect
import itertools
import random
import sys
import threading

import pytest

import stepwatch
from stepwatch.rank.lifecycle import process
from stepwatch.sampler import timers
from stepwatch.sampler.region_table import MAX_NAMES, OVERFLOW

from support.site import until


@pytest.fixture(autouse=True)
def started(site):
    return stepwatch.start()


def totals(scrape, region):
    return scrape("region_calls_total", region=region), scrape("region_seconds_total", region=region, clock="host")


def test_regions_nest_and_recurse(clock, final):
    def descend(depth):
        with stepwatch.region("descend"):
            clock.spend(1)
            if depth:
                descend(depth - 1)

    with stepwatch.region("outer"):
        clock.spend(0.5)
        descend(2)
    scrape = final()
    assert totals(scrape, "outer") == (1, 3.5)
    assert totals(scrape, "descend") == (3, 3 + 2 + 1)


@pytest.mark.parametrize("options", [{}, {"min_ms": 1}])
def test_a_kept_region_can_be_entered_again_and_inside_itself(clock, final, options):
    kept = stepwatch.region("kept", **options)
    with kept:
        clock.spend(1)
        with kept:
            clock.spend(2)
    with kept:
        clock.spend(4)
    assert totals(final(), "kept") == (3, 3 + 2 + 4)


@pytest.mark.parametrize("every", [1, 3])
def test_a_body_that_raises_is_recorded_and_counted_and_its_error_passes(clock, final, every):
    def fail():
        with stepwatch.region("risky", every=every):
            clock.spend(2)
            raise KeyError("mine")

    for _ in range(7):
        with pytest.raises(KeyError, match="mine"):
            fail()
    scrape = final()
    assert totals(scrape, "risky") == (7, 14)
    assert scrape("region_errors_total", region="risky") == 7


def test_calls_from_many_threads_are_counted_exactly(final):
    shared = stepwatch.region("shared")

    def work():
        for _ in range(30_000):
            with stepwatch.region("own"), stepwatch.region("thinned", every=7), shared:
                pass
            stepwatch.count(tokens=1)

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        stepwatch.summary()  # flushes while they append
    scrape = final()
    assert [totals(scrape, name)[0] for name in ("own", "thinned", "shared")] == [120_000] * 3
    assert scrape("tokens_total") == 120_000


def test_entering_a_shared_region_keeps_the_call_that_another_thread_is_just_leaving(final):
    shared = stepwatch.region("shared")

    def use():
        with shared:
            pass

    def use_on_another_thread(frame, event, argument):
        sys.settrace(None)
        thread = threading.Thread(target=use)
        thread.start()
        thread.join()

    with shared:
        sys.settrace(use_on_another_thread)
    assert totals(final(), "shared")[0] == 2


def test_a_region_is_counted_and_closed_wherever_another_thread_ends_one_inside_it_meanwhile(final):
    """Threads that share a region object share a chain of open regions. The trace function acts as the second one."""
    places = range(25)

    def leave_inner_at_a_call(frame, event, argument):
        if next(calls) == place:
            inner.close()

    for place in places:  # noqa: B007
        calls, inner = itertools.count(), contextlib.ExitStack()
        with stepwatch.region("shared"):
            inner.enter_context(stepwatch.region("inner"))
            sys.settrace(leave_inner_at_a_call)
        sys.settrace(None)
        inner.close()
        assert process.running.threads.training.open_names() == ()
    scrape = final()
    assert [totals(scrape, name)[0] for name in ("shared", "inner")] == [len(places)] * 2


def test_status_shows_the_training_threads_region_not_another_threads(site):
    def elsewhere():
        with stepwatch.region("prefetch"):
            seen.append(site.status()["ranks"][0]["region"])

    seen = []
    with stepwatch.region("outer"):
        with stepwatch.region("inner", every=5):
            thread = threading.Thread(target=elsewhere)
            thread.start()
            thread.join()
        seen.append(site.status()["ranks"][0]["region"])
    assert [*seen, site.status()["ranks"][0]["region"]] == ["inner", "outer", None]


def test_every_times_the_first_call_and_keeps_the_count_exact(clock, final):
    for call in range(1001):
        with stepwatch.region("thinned", every=10):
            clock.spend(100 if call == 0 else 1)
    scrape = final()
    assert totals(scrape, "thinned") == (1001, 1100)
    assert scrape("region_duration_seconds_count", region="thinned") == 101


def test_every_does_not_lock_onto_a_pattern_of_the_same_period(clock, final, monkeypatch):
    monkeypatch.setattr(timers, "_random", random.Random(1))
    for call in range(50_000):
        with stepwatch.region("periodic", every=10):
            clock.spend(11 if call % 10 == 0 else 1)
    assert totals(final(), "periodic") == (50_000, pytest.approx(100_000, rel=0.05))


def test_throttling_leaves_the_jobs_random_numbers_alone():
    before = random.getstate()
    for _ in range(50):
        with stepwatch.region("thinned", every=3):
            pass
    assert random.getstate() == before


def test_min_ms_keeps_short_calls_out_of_the_histogram_but_in_the_totals(clock, final):
    for seconds in (2**-12, 2**-12, 0.5):
        with stepwatch.region("floored", min_ms=1):
            clock.spend(seconds)
    scrape = final()
    assert totals(scrape, "floored") == (3, 0.5 + 2**-11)
    assert (scrape("region_duration_seconds_count"), scrape("region_duration_seconds_sum")) == (1, 0.5)


def test_a_disabled_region_records_nothing(final):
    with stepwatch.region("off", enabled=False):
        pass
    assert final().all("region_calls_total") == []


@pytest.mark.parametrize("running", [True, False])
@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"name": 3}, "name"),
        ({"name": ["x"]}, "name"),
        ({"name": "x", "every": 0}, "every"),
        ({"name": "x", "every": 2.5}, "every"),
        ({"name": "x", "min_ms": -1}, "min_ms"),
        ({"name": "x", "min_ms": float("nan")}, "min_ms"),
        ({"name": "x", "min_ms": "1"}, "min_ms"),
    ],
)
def test_a_bad_option_raises_alike_whether_or_not_stepwatch_runs(running, arguments, named):
    if not running:
        stepwatch.stop()
    for function in (stepwatch.region, stepwatch.timed):
        with pytest.raises((TypeError, ValueError), match=named):
            function(**arguments)


def test_any_text_reaches_prometheus_as_typed(final):
    names = ['say "hi"', "back\\slash\\n", "two\nlines", "前向 🚀", "{a=b},#", " ", "nul\0"]
    for name in [*names, "lone \udc80", "x" * 5000, "x" * 5001]:
        with stepwatch.region(name):
            pass
    seen = [sample.labels["region"] for sample in final().all("region_calls_total")]
    assert seen[:-2] == [*names, "lone \\udc80"]
    assert seen[-1] != seen[-2]
    assert len(seen[-1]) <= 240


def test_names_past_the_limit_merge_into_one_region_with_one_warning(final, warnings):
    for number in range(5000):
        with stepwatch.region(f"name {number}"):
            pass
    with stepwatch.region("forward"):
        pass
    assert len(process.running.threads.local.state.spans) <= 2048 + MAX_NAMES + 2
    scrape = final()
    assert len(scrape.all("region_calls_total")) == MAX_NAMES + 2 == 130
    assert scrape("region_calls_total", region=OVERFLOW) == 5000 - MAX_NAMES
    assert scrape("region_calls_total", region="forward") == 1
    assert len(warnings()) == 1


def test_metrics_are_published_without_any_step(site):
    with stepwatch.region("alone"):
        pass
    until(lambda: site.scrape()("region_calls_total", region="alone") == 1)


@stepwatch.timed
def load(path):
    """Loads."""
    return path


class Trainer:
    @stepwatch.timed
    def fit(self):
        return "fitted"

    @stepwatch.timed
    @classmethod
    def build(cls):
        return cls()

    @stepwatch.timed
    @staticmethod
    def check(value):
        return value

    @stepwatch.timed("saving", min_ms=0.5)
    def save(self):
        pass


class Tuner(Trainer):
    pass


def test_timed_names_a_method_by_its_instances_class_and_may_precede_start(final):
    assert (load("a"), load.__doc__, list(inspect.signature(load).parameters)) == ("a", "Loads.", ["path"])
    tuner = Tuner.build()
    assert (tuner.fit(), Trainer().fit(), tuner.check(1), tuner.save()) == ("fitted", "fitted", 1, None)
    assert stepwatch.timed(name="partial")(functools.partial(int, "7"))() == 7
    names = {sample.labels["region"] for sample in final().all("region_calls_total")}
    assert names == {"load", "Tuner.build", "Tuner.fit", "Trainer.fit", "Trainer.check", "saving", "partial"}


def test_timed_coroutines_that_interleave_each_get_their_own_time(site, clock, final):
    @stepwatch.timed("call")
    async def call(seconds):
        await asyncio.sleep(0)
        clock.spend(seconds)

    async def both():
        await asyncio.gather(call(1), call(2))

    asyncio.run(both())
    assert site.status()["ranks"][0]["region"] is None
    assert totals(final(), "call") == (2, 1 + 3)


def test_timed_refuses_a_generator_rather_than_time_its_creation():
    def produce():
        yield 1

    with pytest.raises(TypeError, match="generator produce"):
        stepwatch.timed(produce)
