"""Starts a Python command as a fork of a process that has imported torch and its compiler, which saves 2 s of CPU time.

Run as a script, this is that process. It never imports stepwatch. Use it only where a test does not depend on what
happens as the interpreter starts or as torch is imported.
"""

import atexit
import contextlib
import functools
import gc
import json
import os
import runpy
import signal
import subprocess
import sys
import time
from pathlib import Path


class ForkedProcess:
    """The part of `subprocess.Popen` that the tests use. The command is `python SCRIPT ...` or `python -m NAME ...`."""

    def __init__(self, command, folder, environ, log):
        self.args, self.returncode = command, None
        self._status = log.with_suffix(".status")
        log.touch()
        request = [command[1:], str(folder), environ, str(log), str(self._status)]
        print(json.dumps(request), file=_server().stdin, flush=True)
        self.pid = int(_server().stdout.readline())

    def poll(self):
        with contextlib.suppress(FileNotFoundError):
            self.returncode = int(os.readlink(self._status))
        return self.returncode

    def wait(self):
        while self.poll() is None:
            time.sleep(0.01)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


@functools.cache
def _server():
    environ = os.environ | {"PYTHONPATH": str(Path(__file__).with_name("startup")), "OMP_NUM_THREADS": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    server = subprocess.Popen([sys.executable, __file__], cwd="/", env=environ, **pipes)
    atexit.register(server.communicate)
    return server


def _serve():
    """Return a request in each new job's process, and None in the server once the test process has ended."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that no zombies are left
    for line in sys.stdin:
        *request, status = json.loads(line)
        if os.fork():
            continue
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if (pid := os.fork()) == 0:
            return request
        print(pid, flush=True)  # this process is the job's parent, and only waits for it
        try:
            os.symlink(str(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])), status)
        finally:
            os._exit(0)
    return None


def _run(arguments, folder, environ, log):
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environ)
    with open(os.devnull) as nothing, open(log, "w") as output:
        for descriptor, file in enumerate((nothing, output, output)):
            os.dup2(file.fileno(), descriptor)
    sys.path[:0] = environ["PYTHONPATH"].split(os.pathsep)
    sys.orig_argv = [sys.executable, *arguments]
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        sys.path.insert(0, os.path.dirname(arguments[0]))
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    del sys.path[0]  # the modules beside this one are imported as `support.NAME`
    sys.modules["triton"] = None  # after gc.freeze(), it would report leaks at every exit
    import torch._dynamo
    import torch.distributed.launcher  # noqa: F401

    gc.freeze()
    if job := _serve():
        _run(*job)
