"""The daemon's main loop: claim the runtime folder, listen, monitor the ranks, and exit when no longer needed."""

import contextlib
import errno
import math
import os
import threading
import time
from pathlib import Path

import stepwatch
from stepwatch import config
from stepwatch.daemon import web
from stepwatch.daemon.cleanup import remove_abandoned
from stepwatch.daemon.collector import NodeCollector, all_sources
from stepwatch.daemon.collectors.gpus import GpuSource
from stepwatch.daemon.discovery import FileSdWriter
from stepwatch.daemon.monitor import NodeMonitor
from stepwatch.daemon.takeover import take_over
from stepwatch.formatting import describe
from stepwatch.log import log
from stepwatch.record import layout as record_layout
from stepwatch.runtime import daemon_info, gpu_throttling
from stepwatch.runtime.daemon_info import daemon_signature
from stepwatch.segment import layout
from stepwatch.ticks import EAGER_S

_TICK_S = 1.0
_RECORD_THROTTLING_S = 5.0
_NVIDIA_DEVICE = Path("/dev/nvidiactl")


class ServeError(Exception):
    """The daemon cannot run. The message says what to do about it."""


class Daemon:
    """Serves one runtime folder.

    A daemon that a rank launched (`for_ranks`) keeps retrying a port that is taken, and exits `linger_s` after the
    last rank has ended. One that a user started runs until it is stopped.
    """

    def __init__(self, settings: config.Settings, for_ranks: bool) -> None:
        self._settings = settings
        self._folder = settings.runtime_dir
        self._for_ranks = for_ranks
        self._lock = daemon_info.DaemonLock(self._folder)
        self.wake = threading.Event()  # set it to cut short the wait for the next tick
        self._gpus = GpuSource()
        self._monitor = NodeMonitor(self._folder, settings.linger_s, gpu_of=self._gpus.of_rank, wake=self.wake.set)
        self._collector = NodeCollector(self._monitor.node, all_sources(self._gpus))
        self._discovery = FileSdWriter(settings.discovery_dir, self._folder)
        self._server: web.Server | None = None
        self._logged_gpu_problem = False
        self._throttling_recorded_at = -math.inf

    def run(self, stop: threading.Event, earlier_port: int | None = None) -> None:
        """Serve until `stop` is set. `earlier_port` is the last daemon's port, in case its info file was deleted."""
        try:
            self._claim()
            earlier = daemon_info.read_last_info(self._folder)
            self._gpus.start()
            if config.runtime_root() in (self._folder, self._folder.parent):
                remove_abandoned(config.all_runtime_folders(self._folder)[1:])
            self._loop(stop, earlier.port if earlier else earlier_port)
            self._monitor.close(may_post=self._lock.is_held)
        finally:
            self._discovery.stop()
            if self._server:
                self._server.stop()
            self._lock.release()

    def _loop(self, stop: threading.Event, earlier_port: int | None) -> None:
        began = rank_seen_at = time.monotonic()
        while True:
            listen_error = None if self._server else self._listen(earlier_port)
            self._log_gpu_problem()
            self._publish_info(listen_error)
            self._lock.beat()
            if was_woken := self.wake.wait(_TICK_S / 2 if time.monotonic() - began < EAGER_S else _TICK_S):
                self.wake.clear()
            if stop.is_set():
                return
            if not self._lock.is_held:
                if self._for_ranks:
                    return  # the folder was deleted, or another daemon is taking over; ranks launch one if needed
                self._claim_again()
            now, has_live_rank = time.monotonic(), self._monitor.node.has_live_rank()
            if has_live_rank:
                rank_seen_at = now
                self._record_throttling(now)
            if self._for_ranks and now - rank_seen_at > self._settings.linger_s:
                return
            self._monitor.poll(has_live_rank, may_post=self._lock.is_held, was_woken=was_woken)

    def _claim(self) -> None:
        try:
            config.make_runtime_folder(self._folder)
            claimed = self._lock.claim() if self._for_ranks else take_over(self._lock, self._settings)
        except OSError as error:
            remedy = "choose another with --runtime-dir"
            if isinstance(error, PermissionError):
                remedy = f"run as the job's user (this is uid {os.geteuid()}), or {remedy}"
            raise ServeError(f"cannot use the runtime folder {self._folder} ({describe(error)}); {remedy}") from None
        if not claimed:
            other = daemon_info.running_daemon(self._folder)
            where = f" at {other.url} (pid {other.pid})" if other else ""
            raise ServeError(f"a daemon already serves {self._folder}{where}; use it, stop it, or set --runtime-dir")

    def _claim_again(self) -> None:
        """Claim the folder after it was deleted. If another daemon got there first, keep serving metrics anyway."""
        with contextlib.suppress(ServeError):
            self._claim()

    def _listen(self, earlier_port: int | None) -> str | None:
        """Start the HTTP server. If that fails, a daemon for ranks returns the reason, and any other raises it."""
        host, port = self._settings.host, self._settings.port
        try:
            self._server = web.listen(host, port, earlier_port, self._collector.scrape)
        except (OSError, UnicodeError) as error:
            taken = getattr(error, "errno", None) == errno.EADDRINUSE
            remedy = "Free it, or set port to another one or to 0" if taken else "Check the settings host and port"
            problem = f"cannot listen on {host} port {port or config.DEFAULT_PORT} ({describe(error)}). {remedy}."
            if not self._for_ranks:
                raise ServeError(problem) from None
            return problem
        self._server.start()
        self._discovery.start(host, str(self._server.server_address[0]), self._server.port)
        log.info("serving %s at %s", self._folder, self._server.url)
        return None

    def _log_gpu_problem(self) -> None:
        if self._logged_gpu_problem or not (problem := self._gpus.problem):
            return
        self._logged_gpu_problem = True
        if self._gpus.has_seen_gpu or _NVIDIA_DEVICE.exists():
            log.info("GPU metrics are missing: NVML says %r. Check that nvidia-smi works on this node.", problem)
        else:
            log.info("GPU metrics are off, because they need an NVIDIA GPU and none was found (NVML says %r)", problem)

    def _record_throttling(self, now: float) -> None:
        if now - self._throttling_recorded_at >= _RECORD_THROTTLING_S and self._lock.is_held:
            self._throttling_recorded_at = now
            gpu_throttling.record(self._folder, self._gpus.throttling())

    def _publish_info(self, listen_error: str | None) -> None:
        """Update the files from which ranks and commands learn about this daemon."""
        if self._lock.is_held:
            self._discovery.write_status()
        server = self._server
        self._lock.publish(
            daemon_info.DaemonInfo(
                pid=os.getpid(),
                host=self._settings.host,
                port=server.port if server else None,
                url=server.url if server else None,
                error=listen_error,
                nvml_error=self._gpus.problem,
                launched_as=daemon_signature(self._settings) if self._for_ranks else None,
                stepwatch=stepwatch.__version__,
                segment_format=layout.VERSION,
                record_format=record_layout.VERSION,
            )
        )
