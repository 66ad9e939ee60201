"""Starts and stops stepwatch in this process: on request, at exit, and in a fork."""

import multiprocessing
import os
import threading
import time
from collections.abc import Mapping
from types import TracebackType

from stepwatch import config, procfs
from stepwatch.log import ErrorGuard, WarnOnce, set_up_logging
from stepwatch.rank.exits import at_exit, fatal_error
from stepwatch.rank.placement import default_run
from stepwatch.rank.telemetry import Telemetry
from stepwatch.tracing.grammar import read_request

_LATE_SETTINGS = ("mesh", "on_capture")
_variable_warnings = WarnOnce()


class Sampler:
    """What `start()` returns. As a context manager it calls `stop()` on the way out."""

    def __init__(self, settings: config.Settings, telemetry: Telemetry | None) -> None:
        self._settings = settings
        self._telemetry = telemetry

    @property
    def enabled(self) -> bool:
        """Whether it is recording."""
        return self._telemetry is not None and self._telemetry.enabled

    @property
    def settings(self) -> config.Settings:
        return self._settings

    @property
    def run(self) -> str:
        if self._telemetry:
            return self._telemetry.node.identity.run
        return self._settings.run or default_run(os.environ)

    @property
    def rank(self) -> int:
        return self._telemetry.rank if self._telemetry else 0

    @property
    def world_size(self) -> int:
        return self._telemetry.node.identity.world_size if self._telemetry else 1

    @property
    def url(self) -> str | None:
        """Where the node's metrics are served, or None while they are not."""
        return self._telemetry.daemon.url if self._telemetry else None

    def __enter__(self) -> "Sampler":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if self._telemetry:
            process.stop(self._telemetry, error)


def check_settings(settings: Mapping[str, object]) -> config.Settings:
    """Merge arguments with the environment's variables. A bad argument raises."""
    set_up_logging()
    return config.load(settings, os.environ, _variable_warnings.warn, {"schedule": read_request})


class Lifecycle:
    def __init__(self) -> None:
        self.running: Telemetry | None = None
        self.cached: threading.local | None = None  # `running.threads.cached`, which saves `region()` two lookups
        # Stopped, but its profiler is still on, because only the training thread can stop that.
        self.draining: Telemetry | None = None
        self._sampler: Sampler | None = None
        self._stopped: Telemetry | None = None  # until its side thread has ended
        self._ever_started = False
        self._lock = threading.RLock()
        self._inherited: list[Telemetry] = []  # never freed: a fork must not run the destructors of device objects

    @property
    def declined(self) -> bool:
        """Whether the job has stopped or disabled stepwatch, or this is a fork of a rank."""
        return self._ever_started and self.running is None

    def start(self, arguments: Mapping[str, object]) -> Sampler:
        settings = check_settings(arguments)
        with self._lock:
            if self.running and self._sampler:
                _take_late_settings(
                    self.running, settings, [name for name, value in arguments.items() if value is not None]
                )
                return self._sampler
            # Imports and building the model count as start-up, unless this is a second `start()`.
            began = time.monotonic() - (0.0 if self._ever_started else procfs.process_age() or 0.0)
            self._ever_started = True
            # A spawned worker imports the script again, and with it any `start()` at the top level.
            if settings.enabled and not getattr(multiprocessing.current_process(), "_inheriting", False):
                with ErrorGuard("could not start ({error}); training goes on without stepwatch"):
                    return self._open(settings, began)
            return Sampler(settings, None)

    def _open(self, settings: config.Settings, began: float) -> Sampler:
        """If this is interrupted, stepwatch is either stopped or finishes starting in the background."""
        self._finish_stopping()
        at_exit(self._at_exit)
        telemetry = Telemetry(settings, began)
        sampler = Sampler(settings, telemetry)
        try:
            self.running, self.cached, self._sampler = telemetry, telemetry.threads.cached, sampler
            telemetry.open()
        except BaseException:
            self.stop(telemetry, None)
            raise
        telemetry.wait_until_connected()
        return sampler

    def stop(self, telemetry: Telemetry, error: BaseException | None) -> None:
        """`error` is the exception that ends the job, if there is one."""
        crashed = isinstance(error, Exception) or (isinstance(error, SystemExit) and error.code not in (None, 0))
        guard = ErrorGuard("could not stop cleanly ({error})")
        with self._lock, guard:
            if telemetry is self.running:
                try:
                    self.running, self.cached, self._sampler, self._stopped = None, None, None, telemetry
                    telemetry.close(crashed)
                finally:
                    self._finish_stopping()

    def _finish_stopping(self) -> None:
        """If a signal handler's exception interrupts this, the next `start()` or the exit does the rest."""
        if stopped := self._stopped:
            if stopped.captures.profiling:
                self.draining = stopped
            stopped.disconnect()
            self._stopped = None

    def find_running(self) -> Telemetry | None:
        """For step boundaries, which are also where a capture that outlived `stop()` can be saved."""
        if self.draining:
            with ErrorGuard("a capture could not be saved ({error})"):
                if self.draining.captures.finish_on_this_thread():
                    self.draining = None
        return self.running

    def _at_exit(self) -> None:
        if self.running:
            self.stop(self.running, fatal_error())
        self._finish_stopping()
        self.find_running()
        if self.draining:
            self.draining.captures.abandon(
                "the job ended while its training thread, which alone can stop it, still ran"
            )
            self.draining.captures.wait_until_written()

    def forget_in_fork(self) -> None:
        self._lock = threading.RLock()
        for telemetry in {self.running, self.draining, self._stopped}:
            if telemetry:
                self._inherited.append(telemetry)
                telemetry.forget_in_fork()
        self.running = self.cached = self.draining = self._sampler = self._stopped = None


def _take_late_settings(telemetry: Telemetry, settings: config.Settings, given: list[str]) -> None:
    telemetry.captures.context.take_late_settings(settings)
    changed = [name for name in given if getattr(settings, name) != getattr(telemetry.settings, name)]
    if ignored := [name for name in changed if name not in _LATE_SETTINGS]:
        telemetry.warnings.warn(
            "restart", f"already started, so the new {', '.join(ignored)} is ignored. Call stop() first."
        )


process = Lifecycle()
os.register_at_fork(after_in_child=process.forget_in_fork)
