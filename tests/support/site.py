"""Runs real jobs and daemons inside one test's folder, and waits for what they do."""

import contextlib
import gzip
import http.client
import importlib.metadata
import itertools
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import textwrap
import time
import urllib.request
from pathlib import Path

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.fork_server import ForkedProcess

ROOT = Path(__file__).parents[2]
STARTUP = ROOT / "tests/support/startup"
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_LOG_TAIL_CHARS = 4000
_open_sites = []
_ports = itertools.count(secrets.randbelow(19000))  # each test process starts somewhere else

# A job that trains until the test creates the file `stop`.
LOOP = """
    import os, time, torch, stepwatch
    stepwatch.start()
    model = torch.nn.Linear(16, 16)
    while not os.path.exists("stop"):
        with stepwatch.step():
            with stepwatch.region("forward"):
                model(torch.ones(4, 16))
            time.sleep(0.02)
"""


TORCH_VERSION = tuple(map(int, importlib.metadata.version("torch").split(".")[:2]))
needs_cpu_fsdp2 = pytest.mark.skipif(TORCH_VERSION < (2, 6), reason="FSDP2 needs a GPU in this torch")


def gloo_has_flight_recorder():
    import torch

    return hasattr(torch._C._distributed_c10d, "_dump_fr_trace")


def until(read, seconds=90, *, accept=bool):
    """Call `read()` until `accept` is true of its result, and return that result.

    On a timeout the test fails with the last result and the logs of the open sites' jobs.
    """
    __tracebackhide__ = True
    deadline, cpu_before = time.monotonic() + seconds, time.thread_time()
    while not accept(value := read()):
        if time.monotonic() >= deadline:
            logs = "".join(site.logs() for site in _open_sites)
            raise AssertionError(f"timed out after {seconds} s; the last value was {value!r}\n{logs}")
        # Sleep longer after a costly read, such as a scrape, so that polling takes about 3% of a core.
        time.sleep(min(0.03 + 30 * (time.thread_time() - cpu_before), 0.25))
        cpu_before = time.thread_time()
    return value


def program(name):
    """Return a program's path. If it is missing, skip the test, or fail it in CI."""
    if (path := shutil.which(name)) is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{name} is not installed")
    return path


def in_namespaces(*kinds):
    """Return a command prefix that enters new namespaces, or skip the test if the machine forbids that."""
    command = [program("unshare"), "--map-root-user", *kinds]
    if subprocess.run([*command, "true"], capture_output=True).returncode:
        pytest.skip("this machine does not let a user make namespaces")
    return command


def free_port():
    """Return a port below those that Linux hands out by itself, so that no other socket takes it before its use."""
    while True:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", 10000 + next(_ports) % 19000)) as taken:
            return taken.getsockname()[1]


def fetch(url):
    with _direct.open(url, timeout=30) as response:
        return response.read().decode()


class Scrape:
    def __init__(self, text):
        self.text = text
        self.samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def __repr__(self):
        return "\n".join(line for line in self.text.splitlines() if not line.startswith("#") and "_bucket{" not in line)

    def all(self, name, /, **labels):
        wanted = {key: str(value) for key, value in labels.items()}.items()
        return [s for s in self.samples if s.name == f"stepwatch_{name}" and wanted <= s.labels.items()]

    def gauges(self, **labels):
        return {sample.labels["name"]: sample.value for sample in self.all("user_value", **labels)}

    def __call__(self, name, /, **labels):
        """Return the value of the one matching sample, or None."""
        found = self.all(name, **labels)
        assert len(found) <= 1, found
        return found[0].value if found else None


def until_scrape(read_text, when):
    """Return the first scrape of which `when` is true.

    A failed scrape is retried, because a daemon that is being replaced refuses connections or stops in mid-response.
    """

    def attempt():
        try:
            return Scrape(read_text())
        except (OSError, http.client.HTTPException) as error:
            return error

    return until(attempt, accept=lambda found: isinstance(found, Scrape) and when(found))


class Capture:
    """One rank's part of a finished capture."""

    def __init__(self, manifest_path):
        self.rank_folder = manifest_path.parent
        self.folder = self.rank_folder.parent
        self.manifest = json.loads(manifest_path.read_text())

    def __getitem__(self, key):
        return self.manifest[key]

    def text(self, name):
        return (self.rank_folder / name).read_text()

    @property
    def trace_path(self):
        return self.folder / "traces" / f"rank-{self['rank']}-step-{self['steps'][0]}.pt.trace.json.gz"

    @property
    def trace(self):
        return json.loads(gzip.decompress(self.trace_path.read_bytes()))

    def names(self, category="user_annotation"):
        return [event["name"] for event in self.trace["traceEvents"] if event.get("cat") == category]

    def traced_steps(self):
        return [int(name.partition("#")[2]) for name in self.names() if name.startswith("ProfilerStep#")]


def _new_process(command, folder, environ, log):
    with log.open("wb") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": subprocess.STDOUT}
        return subprocess.Popen(command, cwd=folder, env=environ, start_new_session=True, **streams)


class Job:
    """A process whose stdout and stderr go to one log file."""

    def __init__(self, process, log):
        self.process, self.pid, self._log = process, process.pid, log

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    @property
    def warnings(self):
        return [line for line in self.output.splitlines() if line.startswith("stepwatch: warning:")]

    def says(self, text):
        """Wait for `text` in the log. The job's stdout is buffered, so it must print with `flush=True`."""
        until(lambda: text in self.output or self.process.poll() is not None)
        assert text in self.output, self.output

    def ends(self, status=0, seconds=240):
        """Wait for the job to exit with `status`, and return its log."""
        found = until(self.process.poll, seconds, accept=lambda found: found is not None)
        assert found == status, f"expected status {status}\n{self.describe()}"
        return self.output

    def describe(self):
        """Return the command, its state and the end of its log, for a failure message."""
        state = "still running" if self.process.poll() is None else f"exited with status {self.process.returncode}"
        command = textwrap.shorten(" ".join(self.process.args), 300)
        return f"--- {command} ({state}; full log in {self._log})\n{self.output[-_LOG_TAIL_CHARS:]}\n"

    def kill(self):
        with contextlib.suppress(psutil.Error):
            if self.process.poll() is None:
                for child in psutil.Process(self.pid).children(recursive=True):
                    with contextlib.suppress(psutil.Error):
                        child.kill()
        self.process.kill()
        self.process.wait()


class Site:
    """A test's own node: its folders, its settings and the processes that it starts."""

    def __init__(self, folder):
        self.folder = folder
        self.runtime, self.output, self.scratch = folder / "runtime", folder / "out", folder / "scratch"
        self.trigger = self.output / "trigger"
        self.variables = {
            "STEPWATCH_RUNTIME_DIR": str(self.runtime),
            "STEPWATCH_OUTPUT_DIR": str(self.output),
            "STEPWATCH_SCRATCH_DIR": str(self.scratch),
            "STEPWATCH_PORT": "0",
            "STEPWATCH_RUN": "test",
            "STEPWATCH_COOLDOWN_S": "0",
            "AXOLOTL_DO_NOT_TRACK": "1",
            "HF_HUB_OFFLINE": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "SWANLAB_MODE": "offline",
            "WANDB_MODE": "disabled",
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
        }
        self._jobs = []
        _open_sites.append(self)

    def logs(self):
        return "".join(job.describe() for job in self._jobs)

    def spawn(self, *command, forked=False, **variables):
        """Start a process with these extra environment variables. A variable set to None is removed.

        A `forked` Python process starts with torch already imported: see `support.fork_server`.
        """
        paths = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH"), str(STARTUP)]))
        merged = os.environ | {"PYTHONPATH": paths} | variables
        environ = {name: str(value) for name, value in merged.items() if value is not None}
        log = self.folder / f"job-{len(self._jobs)}.log"
        start = ForkedProcess if forked else _new_process
        self._jobs.append(Job(start(list(map(str, command)), self.folder, environ, log), log))
        return self._jobs[-1]

    def script(self, source):
        if isinstance(source, Path):
            return source
        path = self.folder / f"train{len(self._jobs)}.py"
        path.write_text(textwrap.dedent(source))
        return path

    def python(self, source, *arguments, **variables):
        return self.spawn(sys.executable, self.script(source), *arguments, **variables)

    def fork(self, source, *arguments, **variables):
        return self.python(source, *arguments, forked=True, **variables)

    def torchrun_command(self, ranks):
        launcher = (sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}")
        return (*launcher, "--master-addr=127.0.0.1", f"--master-port={free_port()}")

    def torchrun(self, source, ranks, *arguments, **variables):
        """Only torchrun itself is forked. It starts each rank as a new interpreter."""
        return self.spawn(*self.torchrun_command(ranks), self.script(source), *arguments, forked=True, **variables)

    def command(self, *arguments, **variables):
        return self.spawn(sys.executable, "-m", "stepwatch", *arguments, **variables)

    def run(self, source, *arguments, **variables):
        """Start a script under `stepwatch run`."""
        return self.command("run", "--", sys.executable, self.script(source), *arguments, **variables)

    def stop_jobs(self):
        (self.folder / "stop").touch()

    def status(self, runtime=None):
        from stepwatch.cli.status import read_status

        return read_status([runtime or self.runtime])

    def stepping(self, ranks=1, steps=5, runtime=None):
        """Wait until that many ranks are running and have reached that step, and return their status."""

        def ready(found):
            return [rank for rank in found if rank["state"] == "running" and rank["step"] >= steps]

        return ready(until(lambda: self.status(runtime)["ranks"], accept=lambda found: len(ready(found)) >= ranks))

    def url(self):
        return until(self.status, accept=lambda status: status["url"])["url"]

    def scrape(self, when=lambda scrape: True):
        """Return the first scrape of which `when` is true."""
        return until_scrape(lambda: fetch(self.url()), when)

    def captures(self, count=0):
        """Wait for at least `count` finished captures, and return all of them, oldest first."""
        paths = until(lambda: list(self.output.glob("*/*/rank-*/manifest.json")), accept=lambda p: len(p) >= count)
        found = map(Capture, paths)
        return sorted(found, key=lambda each: (each["steps"][:1] or [2**60], each["id"], each["rank"]))

    def detached(self):
        """Return the daemons and finishers that this site's jobs started. Their arguments name its folder."""
        processes = psutil.process_iter(["cmdline"])
        lines = ((process, " ".join(process.info["cmdline"] or [])) for process in processes)
        return [process for process, line in lines if " -m stepwatch" in line and f"{self.folder}/" in line]

    def close(self):
        if self in _open_sites:
            _open_sites.remove(self)
        if "stepwatch.rank.api" in sys.modules:
            sys.modules["stepwatch.rank.api"].stop()
        for job in self._jobs:
            job.kill()
        for process in self.detached():
            with contextlib.suppress(psutil.Error):
                process.send_signal(signal.SIGKILL)
