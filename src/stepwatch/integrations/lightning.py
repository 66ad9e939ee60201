"""The integration for Lightning, under either import name: `Trainer(..., callbacks=[StepwatchCallback()])`."""

import importlib
import sys
from collections.abc import Callable
from time import monotonic
from typing import Any

import stepwatch
from stepwatch.integrations._tracker import Tracker
from stepwatch.log import ErrorGuard, suppress
from stepwatch.sampler.spans import UNCOUNTED

__all__ = ["StepwatchCallback"]

_FETCH_ACTION = "train_dataloader_next"  # how Lightning names a training fetch to its profiler

_guard = ErrorGuard("cannot follow all of this trainer ({error}), so regions may be missing")


def _callback_classes() -> tuple[type, ...]:
    """Return the Callback class of each installed import name. A trainer accepts only the class from its own."""
    found = []
    for name in sorted(("lightning.pytorch", "pytorch_lightning"), key=lambda name: name not in sys.modules):
        with suppress(ImportError):
            found.append(importlib.import_module(name).Callback)
    if not found:
        raise ImportError("stepwatch.integrations.lightning needs lightning or pytorch-lightning")
    return tuple(found)


class StepwatchCallback(*_callback_classes()):  # type: ignore[misc]
    """Times a trainer's steps and regions.

    `settings` are those of `stepwatch.start()`. `log_summary` sends `summary()` to the trainer's loggers.
    """

    def __init__(self, *, log_summary: bool = False, **settings: Any) -> None:
        self.log_summary = log_summary
        self.tracker = Tracker(**settings)
        self._global_step = self._steps = 0
        self._default_phase: str | None = None  # the region to return to after a fetch, backward or an update
        self._forward_began = self._forward_so_far = 0.0
        self._in_fetch = False
        self._fetched_before: int | None = None  # the fetcher's count before a fetch whose batch is not counted yet

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            with _guard:
                _FirstLoaderSetup.install(trainer.fit_loop)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        setup_seconds = _FirstLoaderSetup.remove(trainer.fit_loop)
        self.tracker.start(mesh=getattr(trainer.strategy, "_device_mesh", None))
        with _guard:
            self._follow(trainer)
        self._global_step = trainer.global_step
        self.tracker.begin_step(self._global_step + 1, at=monotonic() - setup_seconds)
        self.tracker.postpone_data(setup_seconds)

    def _follow(self, trainer: Any) -> None:
        """Wrap the methods for which Lightning has no suitable hook, until training ends."""
        tracker, strategy = self.tracker, trainer.strategy
        replicas = (getattr(strategy, "distributed_sampler_kwargs", None) or {}).get("num_replicas")
        tracker.share = (replicas or trainer.world_size) / trainer.world_size

        def before_fetch(method: Callable[..., Any], action_name: str) -> Any:
            if action_name.endswith(_FETCH_ACTION):
                if self._default_phase:  # inside `training_step`, where a fetch must not split `forward` into two calls
                    self._forward_so_far = monotonic() - self._forward_began
                    tracker.leave("forward", UNCOUNTED)
                tracker.phase(None)
                if _step_fetches_batches(trainer):
                    self._count_last_fetch(trainer)
                    self._fetched_before = trainer.fit_loop._data_fetcher.fetched
                self._in_fetch = tracker.enter("data")  # false for a prefetch inside `iter(loader)`
            return method(action_name)

        def after_fetch(method: Callable[..., Any], action_name: str) -> Any:
            if action_name.endswith(_FETCH_ACTION):
                if self._in_fetch:
                    tracker.leave("data")
                self._enter_default_phase(ago=self._forward_so_far)
            return method(action_name)

        # With automatic optimization, `training_step` runs inside `optimizer.step`. With manual optimization it is the
        # other way round. So these regions follow each other and are not nested.
        def training_step(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            self._default_phase = "forward"
            self._enter_default_phase()
            try:
                return method(*args, **kwargs)
            finally:
                self._default_phase = None
                tracker.phase(None)

        def optimizer_step(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            try:
                return method(*args, **kwargs)
            finally:
                self._enter_default_phase()

        def log_metrics(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if not tracker.paused:  # validation may log a `loss` too
                tracker.record_logged(args[0] if args else kwargs.get("metrics", {}))
            return method(*args, **kwargs)

        tracker.patch(trainer.logger, "log_metrics", log_metrics)
        tracker.patch(trainer.profiler, "start", before_fetch)
        tracker.patch(trainer.profiler, "stop", after_fetch)
        # One of these calls `iter(loader)` in each later epoch.
        tracker.patch(trainer.fit_loop, "setup_data", tracker.before_fetches)
        tracker.patch(trainer.fit_loop.epoch_loop, "on_run_start", tracker.before_fetches)
        tracker.patch(strategy, "training_step", training_step)
        tracker.patch(strategy, "optimizer_step", optimizer_step)
        # Lightning's hooks would end these regions too soon: other callbacks and the module run theirs after ours.
        tracker.time(trainer.fit_loop.epoch_loop.val_loop, "run", "eval")
        tracker.time(trainer, "save_checkpoint", "checkpoint")

    def _enter_default_phase(self, ago: float = 0.0) -> None:
        if self.tracker.active:  # and so not being compiled, where reading a clock would break the graph
            self._forward_began = monotonic() - ago
            self.tracker.phase(self._default_phase, ago)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if not _step_fetches_batches(trainer):  # else `batch` is the previous one
            self.tracker.count_batch(batch)

    def _count_last_fetch(self, trainer: Any) -> None:
        """Count the batch that `training_step` last took from `dataloader_iter`. No hook sees each of those."""
        before, self._fetched_before = self._fetched_before, None
        if before is not None and (fetcher := trainer.fit_loop._data_fetcher).fetched > before:
            self.tracker.count_batch(fetcher._batch)

    def on_validation_batch_start(self, *args: Any, **kwargs: Any) -> None:
        self.tracker.record_activity()

    on_validation_batch_end = on_validation_batch_start

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Any) -> None:
        self.tracker.phase("backward")

    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        self._enter_default_phase()

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        self.tracker.phase("optimizer")

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._count_last_fetch(trainer)
        # This runs for each micro-batch. `global_step` counts each optimizer's step, so it can advance by several.
        advance, self._global_step = trainer.global_step - self._global_step, trainer.global_step
        if advance <= 0:
            return
        self.tracker.end_step(self._global_step)
        self.tracker.begin_step(self._global_step + advance)
        self._steps += 1
        every = trainer.log_every_n_steps
        if self.log_summary and every and self._steps % every == 0 and (summary := stepwatch.summary()):
            for logger in trainer.loggers:
                logger.log_metrics(summary, step=self._global_step - 1)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self.tracker.finish()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        _FirstLoaderSetup.remove(trainer.fit_loop)
        self.tracker.finish(exception)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        _FirstLoaderSetup.remove(trainer.fit_loop)  # still there if there was nothing to train


class _FirstLoaderSetup:
    """Times the method that makes the first epoch's iterator. It runs before training, and so stepwatch, starts."""

    def __init__(self, fit_loop: Any) -> None:
        self._fit_loop = fit_loop
        self._seconds = 0.0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        began = monotonic()
        result = type(self._fit_loop).setup_data(self._fit_loop, *args, **kwargs)
        self._seconds += monotonic() - began
        return result

    @classmethod
    def install(cls, fit_loop: Any) -> None:
        vars(fit_loop).setdefault("setup_data", cls(fit_loop))

    @classmethod
    def remove(cls, fit_loop: Any) -> float:
        """Return the seconds that the method took."""
        if not isinstance(timer := vars(fit_loop).get("setup_data"), cls):
            return 0.0
        del fit_loop.setup_data
        return timer._seconds


def _step_fetches_batches(trainer: Any) -> bool:
    """Return whether `training_step` takes a `dataloader_iter`, and so fetches its own batches."""
    return hasattr(getattr(trainer.fit_loop, "_data_fetcher", None), "_batch")


def attach(trainer: Any) -> None:
    """Add the callback for `stepwatch run`, unless the script has added its own."""
    if not any(isinstance(callback, StepwatchCallback) for callback in trainer.callbacks):
        trainer.callbacks.insert(0, StepwatchCallback())
