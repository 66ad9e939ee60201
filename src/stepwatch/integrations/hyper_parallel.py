"""The integration for hyper-parallel: `trainer.base._callbacks.append(StepwatchCallback(trainer))`."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from hyper_parallel.trainer.callbacks.base import Callback

import stepwatch
from stepwatch.formatting import describe
from stepwatch.integrations._batches import measure
from stepwatch.integrations._tracker import Tracker
from stepwatch.log import ErrorGuard, log, reraise_if_from_signal_handler
from stepwatch.rank.lifecycle import check_settings
from stepwatch.sampler.spans import ABANDONED
from stepwatch.tracing.request import MAX_SECONDS, Request, make_request

__all__ = ["StepwatchCallback"]

_UNSUPPORTED_OPTIONS = ("mstx", "start_on_init", "with_modules")  # of hyper-parallel's profiler
_guard = ErrorGuard("cannot follow all of this trainer ({error}), so regions may be missing")


class StepwatchCallback(Callback):  # type: ignore[misc]
    """Times a trainer's steps and regions.

    `settings` are those of `stepwatch.start()`. `log_summary` adds `summary()` to the metrics that are logged.
    With `take_profiler`, an enabled profiler config becomes a scheduled capture, in place of the trainer's own.
    """

    def __init__(self, trainer: Any, *, log_summary: bool = False, take_profiler: bool = True, **settings: Any) -> None:
        super().__init__(getattr(trainer, "base", trainer))
        self.log_summary = log_summary
        self.tracker = Tracker(**settings)
        self._schedule: Request | None = None
        self._open_step_number: int | None = None
        self._training = self._in_forward = False
        callbacks = getattr(self.trainer, "_callbacks", [])
        # This callback replaces the one that `stepwatch run` may have added.
        callbacks[:] = [each for each in callbacks if not isinstance(each, StepwatchCallback)]
        # This cannot wait for `on_train_begin`: the trainer's profiler may start in an earlier callback's.
        if take_profiler and check_settings(settings).enabled:
            self._take_profiler(callbacks)

    def _take_profiler(self, callbacks: list[Any]) -> None:
        profilers = [each for each in callbacks if type(each).__name__ in ("ProfilerCallback", "ProfilingCallback")]
        try:
            self._schedule = _request(self.trainer, next(iter(profilers), None))
        except (AttributeError, TypeError, ValueError) as error:
            reraise_if_from_signal_handler(error)
            log.warning(
                "the profiler config cannot become a capture, so hyper-parallel's profiler runs it (%s)",
                describe(error),
            )
        if self._schedule:
            callbacks[:] = [each for each in callbacks if each not in profilers]

    def on_train_begin(self, state: Any, **kwargs: Any) -> None:
        self._training, self._open_step_number = True, None
        self.tracker.start(mesh=_mesh(self.trainer))
        if self.tracker.active:
            if self._schedule:
                self.tracker.schedule(self._schedule)
            with _guard:
                self._follow(self.trainer)

    def _follow(self, trainer: Any) -> None:
        """Wrap methods until training ends, because no hook marks fetches, forward, backward, evaluation or saving."""
        tracker, mesh = self.tracker, getattr(trainer, "mesh", None)
        # Tensor- and pipeline-parallel ranks get the same batch. Context-parallel ones get a slice of each row.
        slices, stages = getattr(mesh, "cp_size", 1), getattr(mesh, "pp_size", 1)
        tracker.share = 1 / (getattr(mesh, "tp_size", 1) * stages)

        def train_step(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            tracker.enter("data")  # until `on_step_begin`
            try:
                return method(*args, **kwargs)
            finally:
                tracker.leave("data", ABANDONED)

        def forward_backward(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if tracker.paused:
                tracker.record_activity()
                return method(*args, **kwargs)
            tracker.leave("data", ABANDONED)  # still open in a loop that does not call `get_batch`
            tokens, samples = measure(args[0] if args else kwargs.get("micro_batch"))
            tracker.count(tokens, samples / slices)
            self._in_forward = stages == 1
            if self._in_forward:
                tracker.enter("forward")
            try:
                return method(*args, **kwargs)
            finally:
                self._in_forward = False
                tracker.leave("forward", ABANDONED)  # it is still open if forward and backward ran as one graph
                tracker.phase(None)

        def postforward(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            tracker.record_activity()
            result = method(*args, **kwargs)
            if self._in_forward:
                tracker.leave("forward")
                tracker.phase("backward")
            return result

        def add_summary(method: Callable[..., Any], state: Any, *args: Any, **kwargs: Any) -> Any:
            result = method(state, *args, **kwargs)
            every = getattr(getattr(trainer, "logging_callback", None), "logging_steps", 0)
            if every > 0 and state.global_step % every == 0:
                # The ranks have reduced these metrics by now, so the summary's keys may differ between them.
                getattr(trainer, "step_env_metrics", {}).update(stepwatch.summary())
            return result

        if getattr(trainer, "get_batch", None) is None:
            tracker.patch(trainer, "train_step", train_step)
        else:
            trainer.get_batch = _TimedFetch(_untimed(trainer.get_batch), tracker)
        tracker.patch(trainer, "forward_backward_step", forward_backward)
        tracker.patch(trainer, "postforward", postforward)
        tracker.time(trainer, "step_optimizers_and_schedulers", "optimizer")
        optimizers = getattr(trainer, "optimizer", None)
        for optimizer in optimizers if isinstance(optimizers, list) else [optimizers]:
            tracker.time(optimizer, "step", "optimizer")
        tracker.time(getattr(trainer, "evaluate_callback", None), "_evaluate", "eval")
        for callback in getattr(trainer, "_callbacks", []):
            for name in ("_save_checkpoint", "_save_hf_checkpoint"):
                tracker.time(callback, name, "checkpoint")
        if self.log_summary:
            tracker.patch(getattr(trainer, "environ_meter_callback", None), "on_step_end", add_summary)

    def _begin_step(self, number: int) -> None:
        self._open_step_number = number
        self.tracker.begin_step(number)

    def on_epoch_begin(self, state: Any, **kwargs: Any) -> None:
        self._begin_step(state.global_step + 1)  # a checkpoint is restored by now, and nothing is fetched yet
        self.tracker.enter("data")  # `iter(loader)` comes next, and is part of the first fetch

    def on_epoch_end(self, state: Any, **kwargs: Any) -> None:
        self.tracker.leave("data", ABANDONED)

    def on_step_begin(self, state: Any, *args: Any, **kwargs: Any) -> None:
        if not self._training:  # a custom loop may never call `on_train_begin`
            self.on_train_begin(state)
        if self._open_step_number is None:
            self._begin_step(state.global_step + 1)
        if not isinstance(getattr(self.trainer, "get_batch", None), _TimedFetch):
            self.tracker.leave("data")

    def on_step_end(self, state: Any, *args: Any, **kwargs: Any) -> None:
        self.tracker.record_logged(getattr(self.trainer, "step_env_metrics", None) or {})
        # Some of hyper-parallel's trainers advance `global_step` only after this hook.
        number = state.global_step + (self._open_step_number == state.global_step + 1)
        self.tracker.end_step(number)
        self._begin_step(number + 1)

    def on_train_end(self, state: Any, **kwargs: Any) -> None:
        self._training = False
        if isinstance(fetch := getattr(self.trainer, "get_batch", None), _TimedFetch):
            self.trainer.get_batch = _untimed(fetch)
        self.tracker.finish()


class _TimedFetch:
    """Times `get_batch`. That is an object with attributes and methods, which a wrapping function would hide."""

    def __init__(self, fetch: Any, tracker: Tracker) -> None:
        vars(self).update(_fetch=fetch, _tracker=tracker)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._tracker.record_activity()
        batch = self._tracker.call([] if self._tracker.paused else ["data"], self._fetch, *args, **kwargs)
        self._tracker.leave("data")  # in an epoch's first fetch, for which it was open already
        return batch

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_fetch"), name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._fetch, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for `isinstance`
        return type(self._fetch)


def _untimed(fetch: Any) -> Any:
    return fetch._fetch if isinstance(fetch, _TimedFetch) else fetch


def _request(trainer: Any, profiler: Any) -> Request | None:
    """Translate the config's `profiler` section, or the older `profiling`, into a capture request.

    Both sections count steps from the start of this run, even if it was resumed.
    """
    sections = getattr(trainer, "config", None)
    config: Any = getattr(sections, "profiler", None) or getattr(sections, "profiling", None)
    if not (getattr(config, "enabled", False) or getattr(config, "enable", False)):
        return None
    if unsupported := [name for name in _UNSUPPORTED_OPTIONS if getattr(config, name, False)]:
        raise ValueError(f"captures do not support the option {unsupported[0]}")
    first = getattr(profiler, "start_step", config.start_step)  # the callback has clamped the config's values
    if hasattr(config, "end_step"):
        options = {
            "steps": config.end_step - first,
            "ranks": config.rank,
            "memory": config.profile_memory,
            "shapes": config.record_shapes,
            "npu_level": 1,
            "npu_simplify": False,
        }
    else:
        ranks, analysis = list(config.rank_ids or []), getattr(config, "analysis", None)
        if getattr(config, "pipeline_stage_leaders", False):
            ranks += range(0, trainer.world_size, trainer.world_size // trainer.mesh.pp_size)
        options = {
            "steps": getattr(profiler, "stop_step", config.stop_step) - first + 1,
            "ranks": ranks or "all",
            "memory": config.memory,
            "npu_level": getattr(profiler, "level", getattr(config, "level", None)),
            "npu_simplify": getattr(config, "data_simplification", None),
            "npu_analyse": getattr(analysis, "enable", None),
            "npu_async": getattr(analysis, "async_mode", None),
        }
    warmup = min(first - 1, getattr(config, "warmup_steps", 1))
    window = {"skip": first - 1 - warmup, "warmup": warmup, "max_seconds": MAX_SECONDS}  # its profiler has no limit
    return make_request(options | window | {"stacks": config.with_stack})


def _mesh(trainer: Any) -> Any:
    """Return a mesh of all ranks. The trainer's may cover only one pipeline stage, a block of consecutive ranks."""
    context = getattr(trainer, "mesh", None)
    mesh: Any = getattr(context, "device_mesh", None)
    if not (hasattr(mesh, "mesh") and getattr(mesh, "mesh_dim_names", None)):
        return None
    if (stages := getattr(context, "pp_size", 1)) == 1 or "pp" in mesh.mesh_dim_names:
        return mesh
    shape = torch.Size((stages, *mesh.mesh.shape))
    grid = torch.arange(shape.numel(), device="cpu").view(shape)
    return SimpleNamespace(mesh=grid, mesh_dim_names=("pp", *mesh.mesh_dim_names))


def attach(trainer: Any) -> None:
    """Add the callback for `stepwatch run`, unless the script has. The job's own profiler stays in place."""
    callbacks = getattr(trainer, "base", trainer)._callbacks
    if not any(isinstance(callback, StepwatchCallback) for callback in callbacks):
        callbacks.append(StepwatchCallback(trainer, take_profiler=False))
