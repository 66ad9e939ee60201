"""Fixtures for tests that run stepwatch inside the test's own process."""

import pytest


class Clock:
    now = 1000.0

    def __call__(self):
        return self.now

    def spend(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    """Stands in for the host clock, so that durations are exact."""
    made = Clock()
    monkeypatch.setattr("stepwatch.sampler.spans.perf_counter", made)
    monkeypatch.setattr("stepwatch.sampler.steps.monotonic", made)
    monkeypatch.setattr("stepwatch.sampler.loops.monotonic", made)
    monkeypatch.setattr("stepwatch.sampler.device_events.monotonic", made)
    return made


@pytest.fixture
def final(site):
    """A function that stops stepwatch and scrapes its last metrics."""
    import stepwatch

    def stop_and_scrape():
        stepwatch.stop()
        return site.scrape()

    return stop_and_scrape
