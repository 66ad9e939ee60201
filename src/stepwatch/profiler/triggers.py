"""The thread that handles capture requests which come through files.

One rank of each run on a node polls and passes requests on. The others stand by to take over. All file access happens
on this thread, because on a shared file system any call can block.
"""

import threading
import time
from collections import deque
from collections.abc import Callable

from stepwatch.formatting import describe
from stepwatch.log import ErrorGuard, log, reraise_if_from_signal_handler
from stepwatch.profiler.context import RankContext
from stepwatch.profiler.request_dispatcher import Neighbours, RequestDispatcher
from stepwatch.profiler.request_scanner import RequestScanner
from stepwatch.profiler.trigger_status import StatusWriter, waiting_text
from stepwatch.ticks import EAGER_S, Sleeper, until_tick
from stepwatch.tracing.plans import POLL_S, CapturePlan

_SETTLING_POLL_S = 0.25
_STANDBY_POLL_S = 2.0
_CALLER_WAIT_S = 2.0  # the longest that `open` and `close` wait for the thread
_CHECKS_BEFORE_WARNING = 4
_GIL_CONTENDED_S = 0.05


class TriggerPoller:
    """Runs the polling thread. Its methods may be called from any thread, and do no file access themselves."""

    def __init__(self, context: RankContext, neighbours: Neighbours, submit: Callable[[CapturePlan], None]) -> None:
        self.cpu_seconds = 0.0
        self._context = context
        self._polling = _Polling(context, neighbours, submit)
        self._sleeper = Sleeper()
        self._opened_ns: int | None = None  # the wall clock at `open`, set once that has returned
        self._needs_thread = False
        self._thread_claim = threading.Lock()  # taken for good by the one thread that runs
        self._polled_once = threading.Event()
        self._finished = threading.Event()
        self._checks_since_poll = 0
        self._stopping = False
        self._closed = False

    def open(self) -> None:
        """Start polling. Any change to the trigger file after this returns is a request."""
        opened_ns = time.time_ns()
        if self._start_thread():
            self._polled_once.wait(_CALLER_WAIT_S)
        self._opened_ns = opened_ns

    def stop_dispatching(self) -> None:
        """Start no more captures. Call this before the rank's captures are closed."""
        self._stopping = True

    def close(self) -> None:
        """Answer what is left and end the thread. Call this after the rank's captures are closed."""
        self._stopping = self._closed = True
        self._sleeper.wake()
        has_thread = self._start_thread() if self._needs_thread else self._thread_claim.locked()
        if has_thread:
            self._finished.wait(_CALLER_WAIT_S)
        else:
            self._polling.report_unsent()

    def check(self) -> None:
        """Retry a thread that could not start, and warn if polling hangs. Call this every two seconds.

        This counts calls and not seconds, because the whole process may have been suspended.
        """
        if self._stopping:
            return
        if self._needs_thread:
            self._start_thread()
        elif self._checks_since_poll == 0:
            self._checks_since_poll = 1
            self._context.warnings.reset("polling")
        elif not _gil_is_contended():
            self._checks_since_poll += 1
            if self._checks_since_poll > _CHECKS_BEFORE_WARNING and not self._stopping:
                settings = self._context.settings
                self._context.warnings.warn(
                    "polling",
                    f"the file system of {settings.trigger_file} or {settings.output_dir} does not answer, so no "
                    "capture request is seen until it does. Training and metrics are not affected. Check that mount.",
                )

    def relay(self, plan: CapturePlan) -> None:
        """Pass a `capture()` call on to the ranks that may not be making the same call."""
        self._polling.to_relay.append(plan)
        self._sleeper.wake()

    def ask_automatically(self, ranks: str, finding: str) -> None:
        """Capture these ranks because of a finding, if the hourly limit allows it."""
        self._polling.findings.append((ranks, finding))
        self._sleeper.wake()

    def _start_thread(self) -> bool:
        try:
            threading.Thread(target=self._run, name="stepwatch-triggers", daemon=True).start()
        except RuntimeError as error:
            reraise_if_from_signal_handler(error)
            self._needs_thread = True
            self._context.warnings.warn(
                "polling thread",
                f"cannot start the thread that polls for capture requests ({describe(error)}). Until it starts, this "
                "rank does not see the trigger file or `stepwatch capture`. Raise the limit on processes and threads.",
            )
            return False
        self._needs_thread = False
        return True

    def _run(self) -> None:
        if not self._thread_claim.acquire(blocking=False):
            return
        guard = ErrorGuard("cannot poll for capture requests ({error})")
        with guard:
            self._polling.begin(lambda: self._opened_ns)
        while not self._closed:
            with guard:
                self._polling.poll(lambda: self._stopping)
            self._checks_since_poll = 0
            self._polled_once.set()
            self.cpu_seconds = time.thread_time()
            self._sleeper.sleep(self._polling.seconds_to_next_poll())
        with guard:
            self._polling.end()
        self._polled_once.set()
        self._finished.set()


def _gil_is_contended() -> bool:
    """Return whether a thread holds the GIL for long stretches, which slows polling just as a hung mount does."""
    began = time.monotonic()
    time.sleep(0.001)
    return time.monotonic() - began > _GIL_CONTENDED_S


class _Polling:
    """What the thread does. Other threads only append to `to_relay` and `findings`."""

    def __init__(self, context: RankContext, neighbours: Neighbours, submit: Callable[[CapturePlan], None]) -> None:
        self.to_relay: deque[CapturePlan] = deque()
        self.findings: deque[tuple[str, str]] = deque()
        self._context = context
        self._neighbours = neighbours
        self._scanner = RequestScanner(context.settings, context.warnings)
        self._status = StatusWriter(context)
        self._dispatcher = RequestDispatcher(context, neighbours, submit, self._status)
        self._is_polling_rank = False
        self._eager_until = time.monotonic() + EAGER_S

    def begin(self, late_since_ns: Callable[[], int | None]) -> None:
        self._scanner.record_initial_state(late_since_ns)

    def poll(self, is_stopping: Callable[[], bool], *, last: bool = False) -> None:
        """Poll once. `is_stopping` is asked again after reading the files, which can take long."""
        while self.to_relay:
            self._dispatcher.relay(self.to_relay.popleft())
        while self.findings and not is_stopping():
            self._dispatcher.add_automatic(*self.findings.popleft())
        was_polling_rank, self._is_polling_rank = self._is_polling_rank, self._neighbours.polls_triggers()
        if self._is_polling_rank:
            if not was_polling_rank:
                self._scanner.take_over(waiting_text(self._context.identity().run))
                self._status.follow_unfinished()
            for file in self._scanner.poll(last=last):
                self._dispatcher.add_file(file)
        if is_stopping():
            self._dispatcher.give_up()
        else:
            self._dispatcher.dispatch()
        self._status.poll()

    def end(self) -> None:
        self.poll(lambda: True, last=True)
        self._status.write_at_exit()
        self.report_unsent()

    def seconds_to_next_poll(self) -> float:
        if not self._is_polling_rank:
            return until_tick(_STANDBY_POLL_S)
        if self._scanner.settling:
            return _SETTLING_POLL_S
        return until_tick(POLL_S / 2 if time.monotonic() < self._eager_until else POLL_S)

    def report_unsent(self) -> None:
        for plan in list(self.to_relay):
            log.warning("capture %s was not passed on to the other ranks: the polling thread did not start", plan.id)
        if self.findings:
            log.info("no automatic capture: the job is ending")
