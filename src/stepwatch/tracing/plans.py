"""A plan is an accepted request. It has an id, its ranks and, if there are several, the step that they start on."""

import dataclasses
import json
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import ClassVar

from stepwatch import wire
from stepwatch.files import read_stored
from stepwatch.segment.layout import StepRecord
from stepwatch.tracing.request import Request
from stepwatch.wire import key

PLAN = "plan.json"
PLAN_VERSION = 1
POLL_S = 1.0  # how often each node looks for requests, after the first `ticks.EAGER_S` seconds
STEPS_TO_PLAN = 3  # The first step is slowed by compilation, so it says nothing about the step rate.
_RATE_WINDOW_STEPS = 64
_PLAN_WRITE_WAIT_S = 5.0


@dataclass(frozen=True)
class CapturePlan:
    KIND: ClassVar[None] = None  # in a mailbox, a plan is the message that has no kind
    id: str = key("id")
    request: Request = key("request")
    ranks: str = key("ranks")
    start_step: int | None = key("start_step")  # None means as soon as the rank gets the plan
    source: str = key("source")
    warnings: list[str] = key("warnings")
    finding: str | None = key("finding", None)  # the finding that caused an automatic capture
    version: int = key("version", PLAN_VERSION)

    def capture_id(self, cycle: int) -> str:
        return self.id if cycle == 1 else f"{self.id}-cycle-{cycle}"


def step_ahead(ring: Sequence[StepRecord], margin_s: float) -> int:
    """Return a step that no rank will begin within the margin, judging by the rate of the job's faster steps."""
    newest = ring[-_RATE_WINDOW_STEPS:]
    rates = sorted(
        (later.number - earlier.number) / (later.ended - earlier.ended)
        for earlier, later in pairwise(newest)
        if later.number > earlier.number and later.ended > earlier.ended
    )
    steps_per_second = rates[len(rates) * 3 // 4] if rates else 0.0
    # The step after the last finished one is already open, and a peer may be in the one after that.
    return ring[-1].number + 3 + math.floor(steps_per_second * margin_s)


def agree(proposal: CapturePlan, capture_folder: Path) -> CapturePlan:
    """Agree on a start step with the other nodes: the first to create the plan file decides for all.

    Returns `proposal` itself if this node decided. Raises OSError.
    """
    capture_folder.mkdir(parents=True, exist_ok=True)
    path = capture_folder / PLAN
    try:
        with path.open("x", encoding="utf-8") as file:
            json.dump(wire.encode(proposal), file, indent=2)
        return proposal
    except FileExistsError:
        deadline = time.monotonic() + _PLAN_WRITE_WAIT_S  # the other node may still be writing
        while (plan := read_plan(capture_folder)) is None and time.monotonic() < deadline:
            time.sleep(0.05)
        return dataclasses.replace(proposal, start_step=plan.start_step, finding=plan.finding) if plan else proposal


def read_plan(capture_folder: Path) -> CapturePlan | None:
    return read_stored(CapturePlan, capture_folder / PLAN)
