"""Small training jobs for tests of capture requests. They are forked from one process, so torch is imported once.

Run as a script, this is that process. It never imports stepwatch itself, so it also gives the reference run.
"""

import contextlib
import ctypes
import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

from support.site import ROOT, STARTUP, until

EXIT_STATUS = 3
_LOSS_STEP = 10


class ForkedJob:
    """One rank. It steps while its `hold` file is missing, and ends once its `stop` file exists."""

    def __init__(self, files):
        self._files = files

    def _read(self, suffix):
        with contextlib.suppress(FileNotFoundError):
            return self._files.with_suffix(suffix).read_text()
        return ""

    @property
    def output(self):
        return self._read(".log")

    @property
    def warnings(self):
        return [line for line in self.output.splitlines() if line.startswith("stepwatch: warning:")]

    def says(self, text):
        until(lambda: self.output, accept=lambda output: text in output)

    def release(self):
        self._files.with_suffix(".hold").unlink()

    @contextlib.contextmanager
    def suspended(self):
        pid = int(self._read(".pid"))
        os.kill(pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.kill(pid, signal.SIGCONT)

    def kill(self):
        if not self._read(".status") and (pid := self._read(".pid")):
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(pid), signal.SIGKILL)
            self._wait()

    def _wait(self):
        return int(until(lambda: self._read(".status")))

    def stop(self):
        """End the job, and return its exit status and the losses that it printed."""
        self._files.with_suffix(".stop").touch()
        return self._wait(), [line for line in self.output.splitlines() if line.startswith("loss")]


class JobServer:
    def __init__(self, folder, command_prefix=()):
        self._folder = folder
        self._jobs = []
        command = [*command_prefix, sys.executable, "-m", __name__]
        paths = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH"), str(STARTUP)]))
        environ = os.environ | {"PYTHONPATH": paths}
        self._process = subprocess.Popen(command, cwd=folder, env=environ, stdin=subprocess.PIPE, text=True)

    def start(self, variables, *, hold=False, behaviour="normal"):
        """Fork a job with these environment variables, and wait until it has started."""
        files = self._folder / f"job-{len(self._jobs)}"
        if hold:
            files.with_suffix(".hold").touch()
        variables = {name: str(value) for name, value in variables.items()}
        print(json.dumps([str(files), variables, behaviour]), file=self._process.stdin, flush=True)
        self._jobs.append(job := ForkedJob(files))
        job.says("ready")
        return job

    def reference(self):
        """Return what `ForkedJob.stop` gives for a job that never imports stepwatch."""
        job = self.start({}, behaviour="without stepwatch")
        job.says("loss")
        return job.stop()

    def kill_jobs(self):
        for job in self._jobs:
            job.kill()

    def close(self):
        self.kill_jobs()
        self._process.communicate()


def _refuse_poller_thread_while(condition):
    start = threading.Thread.start

    def refusing_start(thread):
        if thread.name == "stepwatch-triggers" and condition():
            raise RuntimeError("can't start new thread")
        start(thread)

    threading.Thread.start = refusing_start


def _train(files, behaviour):
    import torch

    held, stopped = files.with_suffix(".hold").exists, files.with_suffix(".stop").exists
    step_context = contextlib.nullcontext
    if behaviour == "no poller thread while held":
        _refuse_poller_thread_while(held)
    if behaviour != "without stepwatch":
        import stepwatch

        stepwatch.start(on_capture=(lambda folder: time.sleep(12)) if behaviour == "slow exit" else None)
        step_context = stepwatch.step
    print("ready", flush=True)
    torch.manual_seed(0)
    model, step = torch.nn.Linear(4, 1), 0
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    while not stopped():
        time.sleep(0.03)
        if held():
            continue
        step += 1
        with step_context():
            loss = model(torch.randn(8, 4)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        if step == _LOSS_STEP:
            if behaviour == "holds the GIL":
                for _ in range(16):
                    ctypes.PyDLL(None).sleep(1)
            print("loss", loss.item(), flush=True)
    sys.exit(EXIT_STATUS)


def _serve():
    import torch._dynamo  # noqa: F401  (The optimizer and the profiler would import it in every job.)

    for line in sys.stdin:
        name, variables, behaviour = json.loads(line)
        files = Path(name)
        if os.fork():
            continue
        if pid := os.fork():  # This process only waits for the job's exit status.
            files.with_suffix(".pid").write_text(str(pid))
            files.with_suffix(".status").write_text(str(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))
            os._exit(0)
        log = os.open(files.with_suffix(".log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.environ.update(variables)
        _train(files, behaviour)


if __name__ == "__main__":
    _serve()
