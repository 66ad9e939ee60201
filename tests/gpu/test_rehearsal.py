"""Runs `tests/gpu/run` on the stand-in, so that a broken check shows before anyone has a GPU for it."""

import re
import sys

import pytest

from support.site import ROOT, TORCH_VERSION

RUN = ROOT / "tests/gpu/run"
RAN = ("passed", "missed a target")  # a short rehearsal meets its targets only by chance


def run(site, *arguments, status=0, **variables):
    """Return the report, and each check's result in it."""
    site.spawn(sys.executable, RUN, *arguments, **variables).ends(status, seconds=290)
    report = (site.folder / "gpu-report.md").read_text()
    return report, dict(re.findall(r"^\| (\w+) \| (.*) \| \d+ \|$", report.partition("\n## ")[0], re.MULTILINE))


# The checks that are left out run in the next test, or share all their code with one that is here.
@pytest.mark.parametrize(
    ("names", "figure"),
    [
        (["device_timing", "no_side_effects", "nvml", "cost"], "| an event pair |"),
        (["bursty_loader", "hidden_loader"], "## hidden_loader"),
        (["ddp", "fsdp2"] if TORCH_VERSION >= (2, 6) else ["ddp"], "## ddp"),
        (["compile", "captures_with_teardown"], "| captures | 2 | 2 | ok |"),
    ],
    ids=["one device", "loaders", "two ranks", "captures"],
)
def test_the_checks_run_on_the_stand_in(site, names, figure):
    report, results = run(site, "--rehearse", "--short", *names)
    assert [name for name in results if results[name] in RAN] == names, report
    assert "No figure below is a GPU's" in report
    assert figure in report


def test_torch_is_enough_and_the_report_says_what_is_left_out(site):
    for package in ("rich", "psutil", "prometheus_client", "pynvml", "hypothesis", "pytest", "numpy"):
        (site.folder / f"{package}.py").write_text(f"raise ModuleNotFoundError(name={package!r})")
    report, results = run(site, "--rehearse", "--short", "malloc_async", "nvml", PYTHONPATH=site.folder)
    assert (results["malloc_async"] in RAN, results["nvml"]) == (True, "skipped: needs pynvml"), report
    for text in ("Not installed: prometheus_client, psutil, pynvml, rich", "without its closing summary"):
        assert text in report


def test_a_check_that_hangs_or_crashes_loses_neither_its_figures_nor_the_next_check(site):
    (site.folder / "torch.py").write_text(
        """
import os, time
from results import Results
Results(os.environ["GPU_CHECK_RESULTS"]).add("first figure", os.environ["GPU_CHECK"])
if os.environ["GPU_CHECK"] == "no_side_effects":
    time.sleep(3600)
os._exit(3)
"""
    )
    report, results = run(site, "--limit=12", "no_side_effects", "cost", status=1, PYTHONPATH=site.folder)
    assert results == {"no_side_effects": "timed out", "cost": "crashed with status 3"}
    assert "| first figure | no_side_effects |" in report
    assert 'torch.py", line 6' in report
