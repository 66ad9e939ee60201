"""The integration for OLMo-core: `TrainerConfig(...).with_callback("stepwatch", StepwatchCallback())`."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

from olmo_core.distributed.parallel import get_world_mesh
from olmo_core.io import copy_file, is_url, join_path
from olmo_core.train.callbacks import Callback, CheckpointerCallback, EvaluatorCallback, ProfilerCallback

import stepwatch
from stepwatch.integrations._tracker import Tracker
from stepwatch.log import ErrorGuard
from stepwatch.rank import api
from stepwatch.sampler.spans import ABANDONED
from stepwatch.tracing import folders
from stepwatch.tracing.manifest import read_manifest
from stepwatch.tracing.request import MAX_CYCLES, MAX_SECONDS, Request, make_request

__all__ = ["StepwatchCallback"]

_AUTOMATIC_NAME = "stepwatch_run"  # the callback's name under `stepwatch run`; the script may still add "stepwatch"
_guard = ErrorGuard("cannot follow all of this trainer ({error}), so regions may be missing")
# The capture request's key for each option of OLMo-core's ProfilerCallback.
_REQUEST_KEYS = {
    "skip_first": "skip",
    "wait": "wait",
    "warmup": "warmup",
    "active": "steps",
    "repeat": "repeat",
    "with_stack": "stacks",
    "profile_memory": "memory",
    "enable_cuda_sync_events": "sync_events",
    "ranks": "ranks",
}


@dataclasses.dataclass(init=False)
class StepwatchCallback(Callback):  # type: ignore[misc]
    """Times a trainer's steps and regions.

    Give the fields as keywords. Any other keyword is a setting of `stepwatch.start()`, and is kept in `settings`.
    Giving any of `ProfilerCallback`'s options schedules a capture, with that class's defaults for the others.
    `log_summary` adds `summary()` to the trainer's metrics. `persist` copies captures to the save folder.
    """

    priority: ClassVar[int] = 100  # so that it runs before the callbacks that save and evaluate

    skip_first: int | None = None
    wait: int | None = None
    warmup: int | None = None
    active: int | None = None
    repeat: int | None = None
    with_stack: bool | None = None
    profile_memory: bool | None = None
    enable_cuda_sync_events: bool | None = None
    ranks: str | None = None
    enabled: bool = True
    log_summary: bool = False
    persist: bool = True
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)

    def __init__(self, **options: Any) -> None:
        settings = options.pop("settings", {})
        for each in dataclasses.fields(self):
            if each.name in options:
                setattr(self, each.name, options.pop(each.name))
        self.settings = {**settings, **options}
        self._schedule()  # a bad option raises now, and not after the model is built
        self.tracker = Tracker(**self.settings)
        self._in_train_batch = False
        self._summaries: dict[int, dict[str, float]] = {}
        self._error: BaseException | None = None

    def _schedule(self) -> Request | None:
        given = {name: value for name in _REQUEST_KEYS if (value := getattr(self, name)) is not None}
        if not given:
            return None
        request = {key: given.get(name, getattr(ProfilerCallback, name)) for name, key in _REQUEST_KEYS.items()}
        # OLMo-core's profiler has no time limit, and `repeat=0` repeats for ever. Use a capture's largest values.
        return make_request(request | {"max_seconds": MAX_SECONDS, "repeat": request["repeat"] or MAX_CYCLES})

    def post_attach(self) -> None:
        if self.trainer.callbacks.get(_AUTOMATIC_NAME, self) is not self:
            del self.trainer.callbacks[_AUTOMATIC_NAME]

    def pre_train(self) -> None:
        if not self.enabled:
            return
        trainer, tracker, self._error = self.trainer, self.tracker, None
        tracker.settings = self.settings
        tracker.start(mesh=_mesh(trainer.train_module))
        if not (tracker.active and (telemetry := api.running())):
            return
        if schedule := self._schedule():
            tracker.schedule(schedule)
        if self.persist:
            on_capture = telemetry.captures.context.on_capture
            if isinstance(on_capture, functools.partial) and on_capture.func is _persist:  # left by an earlier trainer
                on_capture = on_capture.args[-1]
            persist = functools.partial(_persist, str(trainer.save_folder), telemetry.rank, on_capture)
            stepwatch.start(on_capture=persist)
        with _guard:
            tracker.share_by(trainer.data_loader.dp_world_size)
            self._follow(trainer)

    def _follow(self, trainer: Any) -> None:
        """Wrap methods until training ends, because no hook marks forward, backward, evaluation or saving."""
        tracker, module = self.tracker, trainer.train_module

        def train_batch(method: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
            if kwargs.get("dry_run") or any(args[:1]):
                return method(batch, *args, **kwargs)
            tracker.count_batch(batch)
            self._in_train_batch = True
            try:
                return method(batch, *args, **kwargs)
            finally:
                self._in_train_batch = False
                tracker.phase(None)

        def forward(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if not self._in_train_batch:
                tracker.record_activity()
                return method(*args, **kwargs)
            tracker.phase("forward")
            result = method(*args, **kwargs)
            tracker.phase("backward")  # `loss.backward()` comes next, with no method around it
            return result

        def reshuffle(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            tracker.begin_step(self.step + 1)  # opens the first step, now that the dry run is over
            return tracker.before_fetches(method, *args, **kwargs)

        def iter_batches(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            self.pre_load_batch()  # the trainer calls `iter(loader)` before that hook
            return method(*args, **kwargs)

        def eval_batch(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            tracker.record_activity()
            return method(*args, **kwargs)

        tracker.patch(trainer.data_loader, "reshuffle", reshuffle)
        tracker.patch(trainer, "_iter_batches", iter_batches)
        tracker.patch(module, "eval_batch", eval_batch)
        tracker.patch(module, "train_batch", train_batch)
        for name in ("model_forward", "model_forward_no_pipeline"):
            tracker.patch(module, name, forward)
        tracker.time(module, "optim_step", "optimizer")
        for name in ("save_checkpoint", "save_checkpoint_async"):
            tracker.time(trainer, name, "checkpoint")
        for callback in trainer.callbacks.values():
            if isinstance(callback, EvaluatorCallback):
                tracker.time(callback, "perform_eval", "eval")
            elif isinstance(callback, CheckpointerCallback):  # its method also waits for the previous save
                tracker.time(callback, "_save_checkpoint", "checkpoint")

    def pre_load_batch(self) -> None:
        self.tracker.begin_step(self.step + 1)
        self.tracker.enter("data")

    def pre_step(self, batch: dict[str, Any]) -> None:
        self.tracker.leave("data")

    def post_epoch(self) -> None:
        self.tracker.leave("data", ABANDONED)

    def post_train_batch(self) -> None:
        self.tracker.end_step(self.step)
        self.tracker.begin_step(self.step + 1)
        if self.log_summary and self.tracker.active and self.step % self.trainer.metrics_collect_interval == 0:
            self._summaries[self.step] = stepwatch.summary()

    def pre_log_metrics(self, step: int, metrics: dict[str, float]) -> None:
        self.tracker.record_logged(metrics)
        # These metrics are already reduced. `record_metric` would run collectives on names that differ by rank.
        metrics.update(self._summaries.pop(step, {}))

    def on_error(self, exc: BaseException) -> None:
        self._error = exc

    def close(self) -> None:
        error, self._error = self._error, None
        self.tracker.finish(error)


def _mesh(train_module: Any) -> Any:
    mesh = getattr(train_module, "world_mesh", None)
    return mesh.get("dense") if isinstance(mesh, dict) else get_world_mesh()  # OLMoDDPTrainModule keeps several


def _persist(save_folder: str, rank: int, then: Callable[[Path], object] | None, capture: Path) -> None:
    """Copy this rank's files of a capture, with the manifest last, and then call `then`. Other ranks copy their own."""
    try:
        if is_url(save_folder) or not capture.resolve().is_relative_to(Path(save_folder).resolve()):
            rank_folder = folders.rank_folder(capture, rank)
            target = join_path(save_folder, "profiler", capture.parent.name, capture.name)
            manifest = read_manifest(rank_folder)
            for name in [*(manifest.files if manifest else ()), f"{rank_folder.name}/{folders.MANIFEST}"]:
                copy_file(capture / name, join_path(target, name), save_overwrite=True, quiet=True)
    finally:
        if then:
            then(capture)


def attach(trainer: Any) -> None:
    """Add the callback for `stepwatch run`, unless the script has added its own."""
    if not trainer.has_callback(StepwatchCallback):
        trainer.add_callback(_AUTOMATIC_NAME, StepwatchCallback())
