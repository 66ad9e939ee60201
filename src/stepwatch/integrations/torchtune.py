"""The integration for torchtune: a replacement for `torchtune.training.setup_torch_profiler`.

torchtune is imported inside functions, because `stepwatch run` loads this module in the middle of that import.
"""

import functools
import math
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from types import FrameType, ModuleType
from typing import Any

import torch
from torch.utils.data import DataLoader

import stepwatch
from stepwatch.integrations._batches import measure
from stepwatch.integrations._run.wrapping import Hooks, wrap_method
from stepwatch.integrations._tracker import Tracker
from stepwatch.log import ErrorGuard, log
from stepwatch.rank.lifecycle import check_settings
from stepwatch.torch_private import hook_points
from stepwatch.tracing.request import MAX_CYCLES, MAX_SECONDS, RequestError, make_request

__all__ = ["Profiler", "setup_torch_profiler"]

_guard = ErrorGuard("cannot follow all of this recipe ({error}), so regions may be missing")


def setup_torch_profiler(*args: Any, log_summary: bool = False, **kwargs: Any) -> tuple[Any, Any]:
    """Take the arguments of torchtune's function, and return a `Profiler` and the same config.

    Telemetry is on whatever `enabled` says. `log_summary` adds `summary()` to what the recipe logs.
    """
    from torchtune.training._profiler import setup_torch_profiler as stock

    unstarted, config = stock(*args, **kwargs)  # for its defaults, checks and config
    return (Profiler(config, log_summary) if check_settings({}).enabled else unstarted), config


class Profiler:
    """Times the recipe that starts it, which is the nearest caller that has a `global_step`."""

    def __init__(self, config: Mapping[str, Any], log_summary: bool = False) -> None:
        self._tracker = _RecipeTracker(config, log_summary)

    def start(self) -> None:
        self._tracker.follow(*_find_recipe())

    def step(self) -> None:
        """End a step if the recipe's `global_step` has advanced. With no recipe, each call ends one."""
        self._tracker.on_profiler_step()

    def stop(self) -> None:
        self._tracker.finish()

    def __enter__(self) -> "Profiler":
        self.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._tracker.finish(error)


def _find_recipe() -> tuple[Any, list[Any]]:
    """Return the calling recipe and its attributes. If there is none, return None and the caller's variables."""
    caller = sys._getframe(1)
    while caller.f_back and caller.f_globals is globals():
        caller = caller.f_back
    frame: FrameType | None = caller
    while frame:
        owner = frame.f_locals.get("self")
        if isinstance(getattr(owner, "__dict__", {}).get("global_step"), int):
            return owner, list(vars(owner).values())
        frame = frame.f_back
    return None, list(caller.f_locals.values())


class _RecipeTracker(Tracker):
    def __init__(self, config: Mapping[str, Any], log_summary: bool) -> None:
        super().__init__(output_dir=config.get("output_dir"))
        self._config, self._log_summary = config, log_summary
        self._undo = ExitStack()
        self._recipe: Any = None
        self._steps_at_start = 0
        self._finished_steps = 0
        self._scheduled = False
        self._fetched = (0, 0)  # the tokens and samples of a batch that has not been used yet
        self._in_forward: object = None  # the module whose call is the open `forward` region

    def follow(self, recipe: Any, parts: list[Any]) -> None:
        if self.active:
            return
        self.start()
        if not self.active:
            return
        self._recipe, self._scheduled = recipe, not self._config["enabled"]
        self._steps_at_start = self._finished_steps = 0 if recipe is None else recipe.global_step
        with _guard:
            self._time(recipe, parts)
        if not self._scheduled and (self._accumulation == 1 or not _calls_before_recording(self._config)):
            self._schedule(calls_per_step=1)
        self.begin_step(self._finished_steps + 1)

    def _time(self, recipe: Any, parts: list[Any]) -> None:
        for part in {id(each): each for each in parts}.values():
            if isinstance(part, DataLoader):
                self._time_loader(part)
            elif isinstance(part, torch.optim.Optimizer):
                self._undo.enter_context(part.register_step_pre_hook(lambda *_: self.phase("optimizer")))
                self._undo.enter_context(part.register_step_post_hook(lambda *_: self.phase(None)))
            elif isinstance(part, torch.nn.Module) and next(part.parameters(), None) is not None:
                # Use hooks: if `forward` were replaced, a copy of the model would call the original's.
                self._undo.enter_context(part.register_forward_pre_hook(self._before_forward, prepend=True))
                self._undo.enter_context(part.register_forward_hook(self._after_forward, always_call=True))
        self.patch(torch.autograd, hook_points.RUN_BACKWARD, self._backward)
        for saver in (recipe, getattr(recipe, "_checkpoint_client", None)):
            self.patch(saver, "save_checkpoint", functools.partial(self._pause, "checkpoint"))
        self.patch(recipe, "validate", functools.partial(self._pause, "eval"))
        self.patch(getattr(recipe, "_metric_logger", None), "log_dict", self._log_dict)

    def _log_dict(self, method: Callable[..., Any], payload: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        self.record_logged(payload)
        return method({**payload, **stepwatch.summary()} if self._log_summary else payload, *args, **kwargs)

    def _time_loader(self, loader: Any) -> None:
        """Give the loader a subclass until training ends, because Python looks `__iter__` up on the class."""
        loader_class: Any = type(loader)

        def batches(loader: Any) -> Iterator[Any]:
            self._catch_up()
            iterator = self.before_fetches(loader_class.__iter__, loader)
            return self._batches(iterator, getattr(loader.sampler, "num_replicas", None))

        def reduce_as_original_class(loader: Any, protocol: int) -> Any:
            return object.__new__, (loader_class,), vars(loader)

        methods = {"__iter__": batches, "__reduce_ex__": reduce_as_original_class}
        loader.__class__ = type(loader_class.__name__, (loader_class,), methods)
        self._undo.callback(setattr, loader, "__class__", loader_class)

    def _batches(self, iterator: Iterator[Any], replicas: int | None) -> Iterator[Any]:
        while True:
            self._catch_up()
            self.record_activity()
            try:
                batch = self.call([] if self.paused else ["data"], next, iterator)
            except StopIteration:
                return
            if not self.paused:
                self.share_by(replicas)
                preferences = isinstance(batch, tuple) and hasattr(self._recipe, "concatenated_forward")
                self._fetched = measure({"tokens": batch[0]} if preferences else batch)
            yield batch

    def _before_forward(self, module: object, args: object) -> None:
        self.record_activity()
        if self.active and not self.paused and self._in_forward is None:
            self._catch_up()
            self.count(*self._fetched)  # not at the fetch: some recipes fetch a batch and then end the epoch
            self._fetched = (0, 0)
            self._in_forward = module if self.enter("forward") else None

    def _after_forward(self, module: object, args: object, output: object) -> None:
        if self.active and module is self._in_forward:
            self._in_forward = None
            self.leave("forward")

    def _backward(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return self.call(["backward"] if hook_points.is_backward_call(kwargs) else [], function, *args, **kwargs)

    def _pause(self, region: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._catch_up()
        return self.call([region], method, *args, **kwargs)

    @property
    def _accumulation(self) -> int:
        return int(getattr(self._recipe, "_gradient_accumulation_steps", None) or 1)

    def on_profiler_step(self) -> None:
        if not self.active:
            return
        if self._recipe is None:
            self._next_step(self._finished_steps + 1)
        elif self._recipe.global_step == self._steps_at_start:  # so this recipe calls `step()` for each micro-batch
            self._schedule(calls_per_step=self._accumulation)
        self._catch_up()

    def _catch_up(self) -> None:
        """End the step if `global_step` has advanced.

        Checking at `step()` is not enough: the DPO recipes never call it, and PPO calls it once in several steps.
        """
        if self.active and self._recipe is not None and self._recipe.global_step != self._finished_steps:
            self._next_step(self._recipe.global_step)

    def _next_step(self, finished: int) -> None:
        self._finished_steps = finished
        self.end_step(finished)
        self._schedule(calls_per_step=1)
        self.begin_step(finished + 1)

    def _schedule(self, calls_per_step: int) -> None:
        if self._scheduled or not self.active:
            return
        self._scheduled = True
        try:
            self.schedule(make_request(_request(self._config, self._steps_at_start, calls_per_step)))
        except RequestError as error:
            log.warning("the recipe's profiler config starts no capture: %s", error)

    def at_close(self) -> None:
        if self._recipe is not None and self._recipe.global_step != self._finished_steps:
            self.end_open_step()

    def finish(self, error: BaseException | None = None) -> None:
        self._catch_up()
        super().finish(error)

    def _release(self) -> None:
        self._undo.close()
        self._recipe = self._in_forward = None
        super()._release()


def _calls_before_recording(config: Mapping[str, Any]) -> int:
    return int(config["wait_steps"] + config["warmup_steps"])


def _request(config: Mapping[str, Any], finished: int, calls_per_step: int) -> dict[str, Any]:
    """Translate torchtune's schedule, which counts calls of `step()`, into a request for the steps that hold them."""
    calls_per_cycle = _calls_before_recording(config) + config["active_steps"]
    before, period = _calls_before_recording(config) // calls_per_step, math.ceil(calls_per_cycle / calls_per_step)
    warmup = min(math.ceil(config["warmup_steps"] / calls_per_step), before)
    return {
        "ranks": "all",
        "start_step": finished + before + 1,
        "wait": before - warmup,
        "warmup": warmup,
        "steps": period - before,
        "repeat": min(config["num_cycles"] or MAX_CYCLES, MAX_CYCLES),  # 0 means no limit
        "max_seconds": MAX_SECONDS,
        "cpu": config["cpu"],
        "device": config["cuda"] or config.get("xpu", False),
        "shapes": config["record_shapes"],
        "stacks": config["with_stack"],
        "memory": config["profile_memory"],
        "flops": config["with_flops"],
    }


def attach(training: ModuleType) -> None:
    """For `stepwatch run`, replace the function that stock recipes require, and time recipes with no profiler too."""
    from torchtune.recipe_interfaces import FTRecipeInterface

    def wrap_train(recipe_class: Any, /, **options: Any) -> None:
        super(FTRecipeInterface, recipe_class).__init_subclass__(**options)
        if "train" in vars(recipe_class):
            wrap_method(recipe_class, "train", Hooks(_before_train, _after_train, guard=_guard))

    vars(training)["setup_torch_profiler"] = setup_torch_profiler
    FTRecipeInterface.__init_subclass__ = classmethod(wrap_train)


def _before_train(args: tuple[Any, ...], kwargs: dict[str, Any]) -> _RecipeTracker | None:
    """Start a tracker for a recipe that has no `Profiler` to do so."""
    recipe = args[0]
    parts = list(vars(recipe).values())
    if not isinstance(vars(recipe).get("global_step"), int) or any(isinstance(part, Profiler) for part in parts):
        return None
    tracker = _RecipeTracker({"enabled": False}, log_summary=False)
    tracker.follow(recipe, parts)
    return tracker


def _after_train(tracker: _RecipeTracker, result: object, error_type: object) -> None:
    tracker.finish()
