"""A small training loop in the test's own process, to take captures of."""

import torch

import stepwatch

from support.site import until

MODEL = torch.nn.Linear(32, 64)


def one_step(number=None):
    with stepwatch.step(number):
        with stepwatch.region("forward"):
            loss = MODEL(torch.ones(8, 32)).sum()
        with stepwatch.region("backward"):
            loss.backward()


def train(steps):
    for _ in range(steps):
        one_step()


def train_until(condition):
    return until(lambda: one_step() or condition())


def captured(site, **request):
    """Train with a scheduled capture, and return all of the site's captures."""
    with stepwatch.start(schedule=request):
        train(8)
    return site.captures()
