import types

from stepwatch.rank import side_thread
from stepwatch.rank.side_thread import SideThread, Task

from support.site import until


def test_a_task_that_keeps_failing_warns_once_and_the_others_still_run(monkeypatch, warnings):
    monkeypatch.setattr(side_thread, "TICK_S", 0.01)
    ticks = []
    thread = SideThread([Task("dividing", 1, lambda: 1 / 0), Task("counting", 2, lambda: ticks.append(1))], bool)
    thread.start()
    until(lambda: len(ticks) > 3)
    thread.submit("ending", lambda: ticks.append("last"))
    thread.stop()
    until(lambda: not thread.running)
    assert "last" in ticks
    assert ["while dividing (ZeroDivisionError" in warning for warning in warnings()] == [True]


def test_a_task_runs_more_often_until_the_job_is_no_longer_new(monkeypatch):
    clock = types.SimpleNamespace(monotonic=lambda: len(ticks), thread_time=lambda: 0.0)  # a second per tick
    monkeypatch.setattr(side_thread, "time", clock)
    monkeypatch.setattr(side_thread, "until_tick", lambda period: 0.0)
    monkeypatch.setattr(side_thread, "EAGER_S", 6)
    ticks, published = [], []
    publishing = Task("publishing", 4, lambda: published.append(len(ticks)), every_ticks_at_first=2)
    thread = SideThread([Task("counting", 1, lambda: ticks.append(1)), publishing], bool)
    thread.start()
    until(lambda: len(published) >= 6)
    thread.stop()
    until(lambda: not thread.running)
    assert published[:6] == [2, 4, 6, 8, 12, 16]


def test_no_task_runs_after_a_function_that_stops_the_thread_even_if_a_tick_is_due(monkeypatch):
    """A task would register a finished rank again, and it would then look killed."""
    monkeypatch.setattr(side_thread, "until_tick", lambda period: 0.0)
    ticks = []
    thread = SideThread([Task("counting", 1, lambda: ticks.append(1))], bool)
    thread.submit("stopping", thread.stop)
    thread.start()
    until(lambda: not thread.running)
    assert ticks == []
