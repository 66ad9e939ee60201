"""Fault injection into a real training job, which must keep behaving like the same job without stepwatch."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import psutil

from support.site import ROOT, STARTUP, Site, fetch, program, until, until_scrape

SCRIPT = ROOT / "tests/faults/train.py"


class Reference(NamedTuple):
    """The results of the job when it never imports stepwatch."""

    losses: list[str]
    status: int


class TrialSite(Site):
    """A site that several tests can share: it passes its variables to each process instead of patching os.environ."""

    def __init__(self, folder):
        super().__init__(folder)
        paths = [ROOT / "tests/faults/stand_ins", ROOT / "tests", os.environ.get("PYTHONPATH"), STARTUP]
        self.variables |= {"FAULT_SWITCHES": folder, "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths)))}

    def spawn(self, *command, **variables):
        return super().spawn(*command, **self.variables | variables)

    def losses(self, name):
        path = self.folder / f"{name}.losses"
        return path.read_text().split("\n")[:-1] if path.exists() else []

    def put(self, name, content):
        """Write a file in the site's folder atomically."""
        (self.folder / "putting").write_bytes(content if isinstance(content, bytes) else str(content).encode())
        (self.folder / "putting").rename(self.folder / name)

    def daemon(self):
        return psutil.Process(until(lambda: self.status()["daemons"])[0]["pid"])


class Trial:
    """A running job, with the checks that it is unharmed."""

    def __init__(self, site, job, reference, name="job"):
        self.site, self.job, self.name = site, job, name
        self._reference = reference
        self._warnings_seen = 0
        self.trains()
        self.url = re.search(r"metrics at (\S+)", job.output)[1].rstrip(";")

    @property
    def steps(self):
        return len(self.site.losses(self.name))

    def trains(self):
        """Check that the job takes more steps, and that every loss so far equals the reference's."""
        before = self.steps
        until(lambda: self.steps >= before + 2 or self.job.process.poll() is not None)
        assert self.job.process.poll() is None, self.job.output
        self.has_the_same_losses()

    def has_the_same_losses(self):
        losses = self.site.losses(self.name)
        assert losses
        assert losses == self._reference.losses[: len(losses)]

    def scrape(self, when=lambda scrape: True):
        """Scrape the job's original address, because Prometheus would not follow it to a new one."""
        buckets = re.compile(r"(?m)^stepwatch_\w+_bucket.*\n")  # slow to parse, and not needed here
        return until_scrape(lambda: buckets.sub("", fetch(self.url)), when)

    def is_served(self):
        """Check that the job's metrics are up to date and miss no step."""
        wanted = self.steps + 1
        scrape = self.scrape(lambda scrape: (scrape("samples_total", run="test") or 0) >= 4 * wanted)
        assert scrape("rank_state", run="test", state="running") == 1

    def warns(self, *parts):
        """Check that the next warning contains these words, and that the job keeps training."""
        until(lambda: len(self.job.warnings) > self._warnings_seen)
        warning = self.job.warnings[self._warnings_seen]
        self._warnings_seen += 1
        assert all(str(part) in warning for part in parts), warning
        self.trains()

    def wait_for_node_check(self):
        """Wait until the rank has checked its node, which it does at every second snapshot that it publishes."""
        for _ in range(3):
            self.is_served()

    def has_recovered(self):
        """Check that the job is served, keeps training, and has logged no unexpected warning."""
        self.is_served()
        self.trains()
        unexpected, self._warnings_seen = self.job.warnings[self._warnings_seen :], len(self.job.warnings)
        assert unexpected == []

    def order(self, function):
        """Have the job call one of its script's functions between two steps, and wait for that."""
        self.site.put(f"{self.name}.order", function)
        until(lambda: not (self.site.folder / f"{self.name}.order").exists() or self.job.process.poll() is not None)

    def command(self, *arguments, status=0):
        return self.site.command(*arguments).ends(status)

    @contextlib.contextmanager
    def paused(self):
        """Suspend the job, so that it never sees a fault that is only half set up."""
        process = psutil.Process(self.job.pid)
        process.suspend()
        try:
            until(lambda: process.status() == psutil.STATUS_STOPPED)
            yield
        finally:
            process.resume()

    def ends(self):
        self.site.stop_jobs()
        assert "Traceback" not in self.job.ends(self._reference.status)
        self.has_the_same_losses()
        assert self.job.warnings[self._warnings_seen :] == []


class MountedTrial(Trial):
    """A trial whose job has its own mount namespace, so that a test can change the file systems under it."""

    @property
    def inside(self):
        return program("nsenter"), f"--target={self.job.pid}", "--user", "--mount", "--preserve-credentials"

    def seen(self, path):
        """Return a path that leads to what the job sees at `path`."""
        return Path(f"/proc/{self.job.pid}/root{path}")

    def command(self, *arguments, status=0):
        return self.site.spawn(*self.inside, sys.executable, "-m", "stepwatch", *arguments).ends(status)

    def run(self, *command, **options):
        subprocess.run([*self.inside, *map(str, command)], check=True, **options)

    @contextlib.contextmanager
    def covered(self, folder, options):
        """Mount a tmpfs with these options over a folder."""
        self.run("mount", "-t", "tmpfs", "-o", options, "none", folder)
        try:
            yield
        finally:
            self.run("umount", "--lazy", folder)

    @contextlib.contextmanager
    def filled(self, folder):
        """Fill a folder's file system. It must be a small tmpfs that only the job sees."""
        assert self.seen(folder).stat().st_dev != self.site.folder.stat().st_dev
        with (
            self.paused(),
            self.seen(folder / "filler").open("wb", buffering=0) as filler,
            contextlib.suppress(OSError),
        ):
            while True:
                filler.write(bytes(1 << 20))
        try:
            yield
        finally:
            self.seen(folder / "filler").unlink()
