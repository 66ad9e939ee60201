"""`stepwatch doctor`: checks that stepwatch can work on this machine, and says how to fix what cannot."""

import argparse
import errno
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import stepwatch
from stepwatch import config
from stepwatch.cli.options import add_settings, runtime_folders, settings_of
from stepwatch.daemon import web
from stepwatch.daemon.collectors.gpus import GpuSource
from stepwatch.files import make_private_folder
from stepwatch.formatting import describe
from stepwatch.runtime import daemon_info
from stepwatch.segment.reader import live_ranks

_PROBE_TIMEOUT_S = 180
_NVML_TIMEOUT_S = 10


class Verdict(NamedTuple):
    topic: str
    level: str  # ok, note or FAULT
    text: str


def configure(parser: argparse.ArgumentParser) -> None:
    add_settings(parser, "device", "signal", "host", "port", "runtime_dir", "output_dir", "trigger_file", "scratch_dir")


def run(arguments: argparse.Namespace) -> int:
    settings = settings_of(arguments)
    print(f"stepwatch {stepwatch.__version__}, Python {sys.version.split()[0]}")
    faults = 0
    for verdict in _verdicts(settings, runtime_folders(arguments, settings)):
        print(f"{verdict.level:6}{verdict.topic:15}{verdict.text}", flush=True)
        faults += verdict.level == "FAULT"
    return 1 if faults else 0


def _verdicts(settings: config.Settings, folders: list[Path]) -> Iterator[Verdict]:
    torch_verdicts, gpu_platform = _probe_torch(settings.device)
    yield from torch_verdicts
    yield _nvml(gpu_platform)
    yield _folder("runtime_dir", settings.runtime_dir, needed=1 << 20, private=True)
    yield _folder("output_dir", settings.output_dir, needed=1 << 28, private=False)
    yield _folder("scratch_dir", settings.scratch_dir, needed=1 << 28, private=True)
    if settings.trigger_file.exists() and not settings.trigger_file.is_file():
        yield Verdict("trigger_file", "FAULT", f"{settings.trigger_file} is not a regular file. Remove it.")
    yield _port(settings)
    yield from _signal(settings, folders)
    yield from _daemons(folders)


def _probe_torch(device: str) -> tuple[list[Verdict], str | None]:
    """Run the checks that need torch. Return their verdicts and the GPU platform: "cuda", "rocm" or None.

    They run in another process, because a broken driver or profiler can crash or hang it.
    """
    command = [sys.executable, "-m", "stepwatch.cli.doctor_probe", device]
    environ = {name: value for name, value in os.environ.items() if not name.startswith(config.PREFIX)}
    try:
        done = subprocess.run(command, capture_output=True, timeout=_PROBE_TIMEOUT_S, env=environ)
        output, ending = done.stdout, f"ended with status {done.returncode}" if done.returncode else None
    except subprocess.TimeoutExpired as error:
        output, ending = error.stdout or b"", f"hung for {_PROBE_TIMEOUT_S} s"
    reports = [json.loads(line) for line in output.splitlines() if line.startswith(b'["')]
    verdicts = [Verdict(*values) for kind, *values in reports if kind == "verdict"]
    gpu_platform = next((values[0] for kind, *values in reports if kind == "gpu_platform"), None)
    if ending:
        topic = ("torch", "device events", "profiler")[min(len(verdicts), 2)]
        verdicts.append(Verdict(topic, "FAULT", f"the check {ending}. To see why, run: {' '.join(command)}"))
    return verdicts, gpu_platform


def _nvml(gpu_platform: str | None) -> Verdict:
    if gpu_platform == "rocm":
        return Verdict("NVML", "note", "no GPU metrics: torch is built for ROCm, and NVML reads only NVIDIA GPUs")
    source = GpuSource()
    source.start()
    gpus, problem = source.first_reading(_NVML_TIMEOUT_S)
    if problem is None:
        return Verdict("NVML", "ok", f"{len(gpus)} GPUs: {', '.join(sorted({gpu.name for gpu in gpus}))}")
    if gpu_platform is None:
        return Verdict("NVML", "note", f"no GPU metrics ({problem}), as expected without an NVIDIA GPU")
    remedy = 'Check nvidia-smi; a container needs NVIDIA_DRIVER_CAPABILITIES to include "utility".'
    return Verdict("NVML", "FAULT", f"{problem}. {remedy}")


def _folder(setting: str, folder: Path, needed: int, private: bool) -> Verdict:
    """Check that a folder is writable and has room. If it does not exist yet, check its nearest parent instead."""
    try:
        existing = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
        if private and existing == folder:
            make_private_folder(folder)
        with tempfile.TemporaryFile(dir=existing):
            free = shutil.disk_usage(existing).free
    except OSError as error:
        return Verdict(setting, "FAULT", f"cannot use {folder} ({describe(error)}). Fix it, or set {setting}.")
    if free < needed:
        return Verdict(setting, "FAULT", f"{folder} has {free >> 20} MiB free. Make room, or set {setting}.")
    return Verdict(setting, "ok", f"{folder}, {free / 2**30:,.1f} GiB free")


def _port(settings: config.Settings) -> Verdict:
    info, port = daemon_info.running_daemon(settings.runtime_dir), settings.port
    if info and info.port and port in (None, 0, info.port):
        return Verdict("port", "ok", f"the running daemon listens on {info.port}")
    try:
        with web.listen(settings.host, port, None, bytes) as server:
            if port is None and server.port != config.DEFAULT_PORT:
                text = f"{config.DEFAULT_PORT} is taken, so a daemon would use {server.port}. Set port to choose one."
                return Verdict("port", "note", text)
            return Verdict("port", "ok", f"{settings.host} port {server.port} is free")
    except OSError as error:
        remedy = "Free it, or set port." if error.errno == errno.EADDRINUSE else "Check host and port."
        address = f"{settings.host} port {config.DEFAULT_PORT if port is None else port}"
        return Verdict("port", "FAULT", f"cannot listen on {address} ({describe(error)}). {remedy}")


def _signal(settings: config.Settings, folders: list[Path]) -> Iterator[Verdict]:
    live = live_ranks(folders)
    for view in live:
        who = f"run {view.identity.run!r} rank {view.identity.rank} (pid {view.holder or view.identity.pid})"
        if view.snapshot.signal:
            yield Verdict("signal", "ok", f"{who} captures a trace on {view.snapshot.signal}")
        else:
            remedy = f"Do not signal it; use `stepwatch capture` or {view.identity.trigger_file}."
            yield Verdict("signal", "note", f"stepwatch handles no signal in {who}. {remedy}")
    if live:
        return
    if settings.signal == "none":
        yield Verdict("signal", "ok", "turned off")
    elif "SLURM_JOB_ID" in os.environ:
        text = f"a rank will handle {settings.signal}, unless the job does, as Lightning does to requeue under SLURM"
        yield Verdict("signal", "note", text)
    else:
        yield Verdict("signal", "ok", f"a rank will handle {settings.signal}, unless the job has its own handler")


def _daemons(folders: list[Path]) -> Iterator[Verdict]:
    found = [verdict for folder in folders if (verdict := _daemon(folder))]
    yield from found or [Verdict("daemon", "ok", "none is running; start() launches one")]


def _daemon(folder: Path) -> Verdict | None:
    info = daemon_info.running_daemon(folder)
    if info is None:
        if not live_ranks([folder]):
            return None
        remedy = f"Run `stepwatch serve --runtime-dir {folder}` to see why."
        return Verdict("daemon", "FAULT", f"ranks are running without a daemon. {remedy}")
    if info.error or not info.port:
        return Verdict("daemon", "FAULT", info.error or "it is not listening")
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(info.host, info.host)
    url, began = f"http://{f'[{host}]' if ':' in host else host}:{info.port}/metrics", time.monotonic()
    try:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=5).close()
    except OSError as error:
        remedy = f"Kill pid {info.pid}; its ranks will launch a new daemon."
        return Verdict("daemon", "FAULT", f"{info.url} does not answer ({describe(error)}). {remedy}")
    return Verdict("daemon", "ok", f"{info.url} answered in {(time.monotonic() - began) * 1e3:.0f} ms")
