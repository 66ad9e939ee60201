import errno
import os
import re
import signal
import socket

import psutil
import pytest

import stepwatch
from stepwatch import config
from stepwatch.cli import doctor, doctor_probe

from support.site import LOOP
from support.stand_in_device import StandInDevice


def verdicts(job, status):
    lines = re.findall(r"^(ok|note|FAULT) +(.{15})(.*)", job.ends(status), re.MULTILINE)
    return {topic.strip(): (level, text) for level, topic, text in lines}


def test_a_healthy_node_with_a_job_has_no_fault(site):
    job = site.fork(LOOP)
    site.stepping()
    found = verdicts(site.command("doctor"), 0)
    topics = [
        "torch",
        "device events",
        "profiler",
        "NVML",
        "runtime_dir",
        "output_dir",
        "scratch_dir",
        "port",
        "signal",
        "daemon",
    ]
    assert list(found) == topics
    assert f"(pid {job.pid}) captures a trace on SIGUSR1" in found["signal"][1]
    assert site.url() in found["daemon"][1]


def test_each_fault_comes_with_its_remedy(site):
    site.fork(LOOP, STEPWATCH_SIGNAL="none")
    site.stepping()
    psutil.Process(site.status()["daemons"][0]["pid"]).send_signal(signal.SIGSTOP)
    (site.folder / "file").touch()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = ("--port", taken.getsockname()[1], "--output-dir", "file/out", "--device", "npu")
        found = verdicts(site.command("doctor", *flags), 1)
    remedies = {
        "device events": "Check the driver",
        "output_dir": "set output_dir",
        "port": "set port",
        "daemon": "Kill pid",
    }
    assert {topic for topic, (level, _) in found.items() if level == "FAULT"} == set(remedies)
    assert all(remedy in found[topic][1] for topic, remedy in remedies.items())
    assert "stepwatch capture" in found["signal"][1]


def test_a_torch_that_crashes_is_a_fault_and_the_other_checks_still_run(site):
    (site.folder / "torch.py").write_text("import os; os.abort()")
    found = verdicts(site.command("doctor", PYTHONPATH=site.folder), 1)
    assert (found["torch"][0], found["port"][0], found["signal"][0]) == ("FAULT", "ok", "ok")


@pytest.mark.parametrize(("hip", "level"), [("6.2", "note"), (None, "FAULT")], ids=["ROCm", "CUDA"])
def test_only_a_cuda_job_needs_nvml(site, hip, level):
    # A stand-in for a ROCm build of torch, in the doctor's probe, and for a machine without NVML.
    (site.folder / "sitecustomize.py").write_text(
        "import sys\n"
        "if 'stepwatch.cli.doctor_probe' in sys.orig_argv:\n"
        "    import torch\n"
        f"    torch.version.hip = {hip!r}\n"
        "import pynvml\n"
        "def fail(*arguments):\n"
        "    raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)\n"
        "pynvml.nvmlInit = fail\n"
    )
    paths = os.pathsep.join(filter(None, [str(site.folder), os.environ.get("PYTHONPATH")]))
    job = site.command("doctor", "--device", "cuda", PYTHONPATH=paths, CUDA_VISIBLE_DEVICES="")
    found = verdicts(job, 1)
    assert found["device events"][1].startswith("torch finds no cuda")  # the stand-in has no device
    assert (found["NVML"][0], "nvidia-smi" in job.output) == (level, hip is None)


@pytest.mark.parametrize(("event_seconds", "level"), [(0.1, "ok"), (0.05, "FAULT")])
def test_event_times_are_compared_with_synchronised_times(site, monkeypatch, event_seconds, level):
    device = StandInDevice(monkeypatch)
    monkeypatch.setattr(doctor_probe, "perf_counter", lambda: device.now / device.lag * 0.1)
    stepwatch.start(overhead_budget=1)
    found = doctor_probe.compare_clocks("cuda", lambda: device.work(event_seconds), device.catch_up)
    assert found[0] == level
    assert f"events say {event_seconds * 1e3:.2f} ms, synchronised timing 100.00 ms" in found[1]


def test_a_host_that_cannot_be_listened_on_is_reported_with_the_default_port(tmp_path, monkeypatch):
    def listen(*arguments):
        raise OSError(errno.EADDRNOTAVAIL, "Cannot assign requested address")

    monkeypatch.setattr(doctor.web, "listen", listen)
    verdict = doctor._port(config.load({"runtime_dir": tmp_path}, {}, print))
    assert verdict.level == "FAULT"
    assert f"port {config.DEFAULT_PORT} (" in verdict.text
