"""The integration for Axolotl: list `stepwatch.integrations.axolotl.StepwatchPlugin` under `plugins:`."""

import dataclasses
import logging
import sys
from collections.abc import Mapping
from typing import Any

from axolotl.integrations.base import BasePlugin
from pydantic import create_model, model_validator

import stepwatch
from stepwatch.config import Settings
from stepwatch.integrations.huggingface import StepwatchCallback
from stepwatch.log import ErrorGuard
from stepwatch.rank.lifecycle import check_settings

__all__ = ["StepwatchPlugin"]

_PREFIX = "stepwatch_"
_LOG_SUMMARY = f"{_PREFIX}log_summary"
# The settings that have an environment variable are the ones that can be written in YAML.
_KEYS = [_PREFIX + each.name for each in dataclasses.fields(Settings) if each.metadata["env"]]
_REGION_PREFIX = "stepwatch/region/"
_swanlab_guard = ErrorGuard("cannot log to SwanLab ({error}); training goes on")


def _settings(cfg: Mapping[str, Any]) -> dict[str, Any]:
    given = (key for key in cfg if str(key).startswith(_PREFIX) and key != _LOG_SUMMARY and cfg[key] is not None)
    return {key.removeprefix(_PREFIX): cfg[key] for key in given}


def _check(cls: type, cfg: Any) -> Any:
    """Validate stepwatch's keys. It reads the whole config, to catch misspelt keys that Axolotl would silently drop."""
    try:
        check_settings(_settings(cfg) if isinstance(cfg, Mapping) else {})
    except TypeError as error:
        raise ValueError(str(error)) from None  # pydantic reports only ValueError
    return cfg


_fields: dict[str, Any] = dict.fromkeys(_KEYS, (Any, None)) | {_LOG_SUMMARY: (bool | None, None)}
_method: Any = classmethod(_check)
_validators: dict[str, Any] = {"check_stepwatch_keys": model_validator(mode="before")(_method)}
StepwatchArgs = create_model(
    "StepwatchArgs",
    __module__=__name__,
    __validators__=_validators,
    **_fields,
)


def _log_as_axolotl(record: logging.LogRecord) -> bool:
    """Rename the record. Axolotl hides other packages' info lines, such as our metrics address and trace paths."""
    record.name = "axolotl.stepwatch"
    return True


class StepwatchPlugin(BasePlugin):  # type: ignore[misc]
    """Times Axolotl's trainer. Each setting of `stepwatch.start()` is a config key, `stepwatch_<name>`."""

    def get_input_args(self) -> str:
        return f"{__name__}.StepwatchArgs"

    def add_callbacks_pre_trainer(self, cfg: Any, model: Any) -> list[StepwatchCallback]:
        if _log_as_axolotl not in logging.getLogger("stepwatch").filters:
            logging.getLogger("stepwatch").filters.insert(0, _log_as_axolotl)  # before Axolotl's filter
        # This hook runs before the trainer exists, so `stepwatch run` finds this callback and adds no other.
        callback_class = _SwanLabCallback if cfg.get("use_swanlab") else StepwatchCallback
        return [callback_class(log_summary=bool(cfg.get(_LOG_SUMMARY)), **_settings(cfg))]


class _SwanLabCallback(StepwatchCallback):
    """Also logs each region's recent median under the name that Axolotl's own profiling would give it."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self._trainer_name = "Trainer"
        self._logged: dict[str, tuple[float, int]] = {}  # a region's calls, and the step, when last logged

    def follow(self, trainer: Any) -> None:
        super().follow(trainer)
        self._trainer_name, self._logged = type(trainer).__name__, {}

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        super().on_log(args, state, control, **kwargs)
        swanlab = sys.modules.get("swanlab")  # Axolotl has imported it if it has started a SwanLab run
        if swanlab is None or not state.is_world_process_zero:
            return
        with _swanlab_guard:
            if times := self._new_times(state.global_step):
                swanlab.log(times, step=state.global_step)

    def _new_times(self, step: int) -> dict[str, float]:
        """Return the medians of regions that ran since they were last logged. SwanLab takes one value per step."""
        summary, times = stepwatch.summary(), {}
        for key, seconds in summary.items():
            if key.startswith(_REGION_PREFIX) and key.endswith("/host_p50_seconds"):
                region = key.removeprefix(_REGION_PREFIX).rpartition("/")[0]
                calls = summary[f"{_REGION_PREFIX}{region}/calls"]
                last_calls, last_step = self._logged.get(region, (0, -1))
                if calls > last_calls and step > last_step:
                    self._logged[region] = calls, step
                    name = region if "." in region else f"{self._trainer_name}.{region}"
                    times[f"profiling/Time taken: {name}"] = seconds
        return times
