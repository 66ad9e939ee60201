"""The private parts of torch.compile that stepwatch uses."""

import importlib
import sys
from collections.abc import Callable
from typing import Any

import torch

_torch: Any = torch  # torch's private parts have no type annotations
_EMPTY: dict[str, Any] = {}


def never_compiled(function: Callable[..., Any], callees: bool) -> Callable[..., Any]:
    """Make torch.compile run `function`, and with `callees` all that it calls, as plain Python between graphs.

    This does not import the compiler, which takes seconds.
    """
    frames = _torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip if callees else default))
        return function

    # An older torch can skip only single frames, so switch the compiler off for the call, as its `disable` does.
    def call_without_compiler(*args: Any, **kwargs: Any) -> Any:
        compiler = frames.set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            frames.set_eval_frame(compiler)

    frames.skip_code(function.__code__)
    frames.skip_code(call_without_compiler.__code__)
    return call_without_compiler if callees else function


def compiled_module() -> type | None:
    """Return the class of the wrapper that `torch.compile` puts around a module."""
    return getattr(importlib.import_module("torch._dynamo"), "OptimizedModule", None)


def compile_totals() -> tuple[int, float]:
    """Return how many graphs torch.compile has made, and how long it has spent on that, without importing it."""
    if (module := sys.modules.get("torch._dynamo.utils")) is None:
        return 0, 0.0
    names = module.__dict__  # some may be missing while it is being imported
    graphs = names.get("counters", _EMPTY).get("stats", _EMPTY).get("unique_graphs", 0)
    if (phases := names.get("cumulative_time_spent_ns")) is not None:
        # A backward graph is compiled at its first use, outside its frame's compilation.
        return graphs, (phases.get("entire_frame_compile", 0) + phases.get("entire_backward_compile", 0)) / 1e9
    frames = list(names.get("frame_phase_timing", _EMPTY).values())  # an older torch keeps seconds per frame
    return graphs, float(sum(each.get("entire_frame_compile", 0.0) for each in frames))
