"""The public functions.

Each first asks whether torch.compile is tracing it, before it reads any state. Compiled code then contains nothing of
stepwatch's, and is not recompiled when stepwatch starts, stops or captures.
"""

import math
import numbers
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from stepwatch import validators
from stepwatch.accounting import collectives
from stepwatch.accounting.waits import WaitingBlock
from stepwatch.rank.host_numbers import host_number, is_device_tensor
from stepwatch.rank.lifecycle import Sampler, process
from stepwatch.rank.telemetry import Telemetry
from stepwatch.sampler.blocks import NO_OP
from stepwatch.sampler.loops import wrap_iterable
from stepwatch.sampler.step_blocks import CachedStep, StepBlock
from stepwatch.tracing.request import make_request

T = TypeVar("T")
M = TypeVar("M", bound=torch.nn.Module)

_MAX_AMOUNT = 10**30


def start(**settings: Any) -> Sampler:
    """Start timing this process and serving its metrics. See docs/settings.md for the arguments.

    A bad argument raises. After that, problems such as a full disk give one warning and never raise.
    While stepwatch runs, another call returns the same Sampler and takes only `mesh` and `on_capture`.
    """
    return process.start(settings)


def running() -> Telemetry | None:
    return process.running


def stop() -> None:
    """Publish the last metrics, save any capture in progress and stop. This also happens by itself at exit."""
    if not is_dynamo_compiling() and process.running:
        process.stop(process.running, None)


def step(number: int | None = None) -> AbstractContextManager[None]:
    """Time one optimizer step. Steps count from 1, or on from `number` in a resumed job.

    A step inside another is the same step. Time in the regions `eval` and `checkpoint` is left out.
    """
    if is_dynamo_compiling():
        return nullcontext()
    if number is None and (cached := process.cached) is not None:
        try:
            if not (usual := cached.step).depth and not usual.by_name.depth:
                return usual.block  # type: ignore[no-any-return]
        except AttributeError:  # this thread has none yet
            pass
    return _new_step(number)


def _new_step(number: int | None) -> AbstractContextManager[None]:
    if number is not None and not (type(number) is int and 0 <= number < 2**53):
        if not isinstance(number, numbers.Integral) or isinstance(number, bool):
            raise TypeError(f"number must be an int, not {type(number).__name__}")
        if not 0 <= (number := int(number)) < 2**53:
            raise ValueError(f"number must be from 0 to 2**53 - 1, not {number}")
    if (telemetry := process.running or process.find_running()) is None:
        return NO_OP  # type: ignore[no-any-return]
    cached = telemetry.threads.cached
    usual = getattr(cached, "step", None)
    if number is None and (usual is None or (usual.depth and usual.is_abandoned())):
        cached.step = CachedStep(telemetry.steps)
    return StepBlock(telemetry.steps, number)


def steps(iterable: Iterable[T]) -> Iterable[T]:
    """Time each pass of a loop as one step. Fetching the item is the region `data`, inside the step.

    A step left by `break` counts. The fetch that ends the iterable is no step. `len()` still works.
    """
    return iterable if is_dynamo_compiling() else wrap_iterable(iterable, process.find_running, as_steps=True)


def batches(iterable: Iterable[T]) -> Iterable[T]:
    """Time each fetch as the region `data`, and leave the steps to `step()`. `len()` still works."""
    return iterable if is_dynamo_compiling() else wrap_iterable(iterable, process.find_running, as_steps=False)


# No `*` before the options: CPython calls a function with keyword-only parameters more slowly.
def region(name: str, every: int = 1, min_ms: float = 0.0, enabled: bool = True) -> AbstractContextManager[None]:
    """Time a block. Regions nest, recurse, work on any thread and record when the body raises.

    `every=N` times the first call and then one in N. `min_ms` keeps shorter calls out of the histogram.
    Calls are counted exactly either way. Inside compiled code a region records nothing.
    """
    if is_dynamo_compiling():
        return nullcontext()
    # The usual calls cost one lookup. Options are checked when that misses, before they are cached.
    if enabled:
        if process.cached is not None:
            try:
                its_every, its_min_ms, block = process.cached.latest[name]
                if its_every == every and its_min_ms == min_ms:
                    return block  # type: ignore[no-any-return]
            except (AttributeError, KeyError, TypeError):  # no signal handler runs in this block, which makes no call
                pass
        elif type(name) is str and every == 1 and min_ms == 0.0:
            return NO_OP  # type: ignore[no-any-return]
    return _new_region(name, every, min_ms, enabled)


def _new_region(name: str, every: int, min_ms: float, enabled: bool) -> AbstractContextManager[None]:
    name, every, min_ms = check_region(name, every, min_ms)
    telemetry = process.running
    return telemetry.regions.for_job(name, every, min_ms).block if telemetry and enabled else NO_OP  # type: ignore[return-value]


def check_region(name: object, every: object, min_ms: object) -> tuple[str, int, float]:
    if not isinstance(name, str):
        raise TypeError(f"a region's name must be a string, not {type(name).__name__}")
    if type(every) is not int and not isinstance(every, numbers.Integral):
        raise TypeError(f"every must be an int, not {type(every).__name__}")
    if type(min_ms) is not float and not isinstance(min_ms, numbers.Real):
        raise TypeError(f"min_ms must be a number, not {type(min_ms).__name__}")
    if not 1 <= int(every) < 2**53:
        raise ValueError(f"every must be at least 1, not {validators.shown(every)}")
    if not 0 <= float(min_ms) < math.inf:
        raise ValueError(f"min_ms must be a finite number of at least 0, not {validators.shown(min_ms)}")
    return str.__str__(name), int(every), float(min_ms)


def count(*, tokens: float = 0, samples: float = 0, flops: float = 0) -> None:
    """Add this rank's share of the work, so that the sum over ranks is the job's.

    Give host numbers. A device tensor, whose reading would synchronise, is dropped with a warning.
    """
    if is_dynamo_compiling() or (telemetry := process.running) is None:
        return
    tokens, samples, flops = (
        tokens if type(tokens) is int and 0 <= tokens < _MAX_AMOUNT else _amount(telemetry, "tokens", tokens),
        samples if type(samples) is int and 0 <= samples < _MAX_AMOUNT else _amount(telemetry, "samples", samples),
        flops if type(flops) is int and 0 <= flops < _MAX_AMOUNT else _amount(telemetry, "flops", flops),
    )
    telemetry.steps.work.add(tokens, samples, flops)


def _amount(telemetry: Telemetry, name: str, value: object) -> float:
    if (number := host_number(value)) is not None and 0 <= number < _MAX_AMOUNT:
        return number
    problem = f"must be one finite number of at least 0, not this {type(value).__name__}"
    if is_device_tensor(value):
        problem = "is a device tensor, and reading it would synchronise. Use a shape or numel()"
    telemetry.steps.work.reject()
    telemetry.warnings.warn(f"count {name}", f"count({name}=...) is dropped: it {problem}")
    return 0.0


def gauge(**values: float) -> None:
    """Publish the job's own numbers, such as `loss=0.31`. Each keeps its last value.

    Give host numbers. A device tensor, whose reading would synchronise, is dropped with a warning.
    """
    if is_dynamo_compiling() or (telemetry := process.running) is None:
        return
    gauges = telemetry.recorder.gauges
    for name, value in values.items():
        number = value if type(value) is float else host_number(value)
        if number is None:
            problem: str | None = "must be one number"
            if is_device_tensor(value):
                problem = "is a device tensor, and reading it would synchronise. Pass a value that you have logged"
        elif (problem := gauges.refusal(name)) is None:
            gauges.from_job[name] = number
        if problem:
            telemetry.warnings.warn(f"gauge {problem}", f"the gauge {validators.shown(name)} is dropped: it {problem}")


def watch(model: M) -> M:
    """Measure how long the rank waits for other ranks, so that a straggler can be named. Returns the model.

    Call it on every rank, before or after `start()`. It covers every kind of parallelism that torch has.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"watch takes a torch.nn.Module, not a {type(model).__name__}")
    collectives.hooks.watch(model)
    if telemetry := process.running:
        collectives.hooks.attach(telemetry.accounting.waits)
    return model


def waiting() -> AbstractContextManager[None]:
    """Count a block as waiting for other ranks. Use it for communication that `watch` does not see."""
    if is_dynamo_compiling():
        return nullcontext()
    return WaitingBlock(telemetry.accounting.waits) if (telemetry := process.running) else NO_OP


def capture(**request: Any) -> None:
    """Ask for a capture at the next step boundaries. See docs/captures.md for the arguments.

    It returns at once. Ranks that make the same call in the same step record the same steps.
    """
    if is_dynamo_compiling():
        return
    checked = make_request(request)
    if telemetry := process.running:
        telemetry.captures.ask(checked, "code")


def summary() -> dict[str, float]:
    """Return recent metrics as a flat dict, ready for an experiment tracker's `log`. It is empty when stopped."""
    if is_dynamo_compiling() or (telemetry := process.running) is None:
        return {}
    return telemetry.recorder.summary()
