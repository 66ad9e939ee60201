"""The thread that does all of a rank's work outside the training loop, including its runtime folder's I/O.

Python runs signal handlers on the main thread only. So work that is done here cannot swallow what they raise, and a
folder that hangs cannot block the job for longer than its caller is willing to wait.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from stepwatch.log import ErrorGuard
from stepwatch.ticks import EAGER_S, Sleeper, until_tick

TICK_S = 0.5
_BACKLOG_INTERVAL_S = 0.025


class Task(NamedTuple):
    """Something that is done every few ticks. It fails alone: the other tasks still run."""

    description: str  # completes "an internal error while ..."
    every_ticks: int
    run: Callable[[], object]
    every_ticks_at_first: int | None = None  # replaces `every_ticks` for the first `EAGER_S` seconds


def _guard_for(description: str) -> ErrorGuard:
    return ErrorGuard(f"an internal error while {description} ({{error}}); training goes on. Please report it.")


class SideThread:
    def __init__(self, tasks: Sequence[Task], flush_backlog: Callable[[], bool]) -> None:
        """`flush_backlog` is called at each wake-up, and again every 25 ms for as long as it returns True."""
        self.cpu_seconds = 0.0
        self.tick = 0.0  # the monotonic time at which the latest tick was due
        self._tasks = [task._replace(run=_guard_for(task.description).wrap(task.run)) for task in tasks]
        self._flush_backlog = _guard_for("flushing durations").wrap(flush_backlog)
        self._calls: deque[tuple[Callable[[], object], threading.Lock]] = deque()
        self._stopping = False
        self._sleeper = Sleeper()
        self._thread = threading.Thread(target=self._run, name="stepwatch", daemon=True)
        # At a breakpoint, debugpy suspends all other threads. This one has to report that the rank is in a debugger.
        vars(self._thread).update(is_pydev_daemon_thread=True, pydev_do_not_trace=True)

    @property
    def running(self) -> bool:
        return self._thread.is_alive()

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        self._sleeper.wake()

    def submit(self, description: str, function: Callable[[], object]) -> Callable[[float], object]:
        """Run a function on this thread soon. Returns a function that waits for it, for at most some seconds."""
        done = threading.Lock()
        done.acquire()
        self._calls.append((_guard_for(description).wrap(function), done))
        self._sleeper.wake()
        return lambda seconds: done.acquire(timeout=seconds)

    def stop(self) -> None:
        """End the thread once it has run the functions submitted so far."""
        self._stopping = True
        self._sleeper.wake()

    def join(self, seconds: float) -> None:
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(seconds)

    def _run(self) -> None:
        count, eager_until = 0, time.monotonic() + EAGER_S
        while self._wait_for_tick():
            count += 1
            for _, every, run, every_at_first in self._tasks:
                if count % (every_at_first if every_at_first and self.tick < eager_until else every) == 0:
                    run()
            self.cpu_seconds = time.thread_time()

    def _wait_for_tick(self) -> bool:
        """Run submitted functions until the next tick. Returns False once the thread is to end."""
        self.tick = tick = time.monotonic() + until_tick(TICK_S)
        while True:
            stopping = self._stopping  # read first, so that no function that was submitted before `stop` is missed
            while self._calls:
                function, done = self._calls.popleft()
                function()
                done.release()
            if stopping:
                return False
            if self._stopping:  # `stop` was called meanwhile, so run the last submitted functions and no task
                continue
            if (left := tick - time.monotonic()) <= 0:
                return True
            self._sleeper.sleep(min(left, _BACKLOG_INTERVAL_S) if self._flush_backlog() else left)
