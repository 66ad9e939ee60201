"""The package as users get it, outside the checkout."""

import re
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from support.prometheus import Prometheus
from support.site import LOOP, ROOT, program, until


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def copy_project(folder):
    """Copy only what the Docker build gets, so that this also fails if .dockerignore leaves out a file."""
    project = folder / "project"
    (project / "docs").mkdir(parents=True)
    for name in re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE):
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, project / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, project / name)
    return project


def install(folder, target):
    """Install into a new environment, which borrows torch and pip from this one, but not its editable stepwatch."""
    environment = folder / "venv"
    run(sys.executable, "-m", "venv", "--without-pip", environment)
    python = environment / "bin/python"
    (next(environment.glob("lib/*/site-packages")) / "borrowed.pth").write_text(
        "\n".join(path for path in sys.path if path.endswith("-packages"))
    )
    run(python, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed", target)
    shutil.rmtree(folder / "project")
    package = Path(run(python, "-c", "import stepwatch; print(stepwatch.__file__)", cwd=folder)).parent
    assert package.is_relative_to(environment)
    assert (package / "py.typed").exists()
    return environment


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, copy_project(folder))
    return install(folder, *folder.glob("stepwatch-*-py3-none-any.whl"))


@pytest.fixture
def git(tmp_path):
    project = copy_project(tmp_path)
    command = (program("git"), "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
        run(*command, *arguments, cwd=project)
    return install(tmp_path, f"git+file://{project}")


def test_prometheus_scrapes_a_job_and_fires_an_alert_from_the_files_that_the_wheel_writes(site, wheel):
    job = site.spawn(wheel / "bin/python", site.script(LOOP), STEPWATCH_LABELS="team=speech", PYTHONPATH=None)
    options = ("--target", urlsplit(site.url()).netloc, "--scrape-interval", 1)
    site.spawn(wheel / "bin/stepwatch", "grafana", "monitoring", *options, PYTHONPATH=None).ends()
    folder = site.folder / "monitoring"
    for source in (ROOT / "grafana/dashboards").iterdir():
        assert (folder / "dashboards" / source.name).read_text() == source.read_text()

    with Prometheus(site.folder, config=folder / "prometheus.yml") as prometheus:
        until(lambda: prometheus.query('stepwatch_steps_total > 0 and on (run) stepwatch_run_info{team="speech"}'))
        until(lambda: prometheus.query("instance_run:stepwatch_live_ranks:sum == 1"))
        job.process.kill()
        until(lambda: prometheus.query('ALERTS{alertname="StepwatchRankDead", alertstate="firing"}'))
        rules = prometheus.rules()
    assert {rule["health"] for rule in rules} == {"ok"}
    (dead,) = [rule for rule in rules if rule["name"] == "StepwatchRankDead"]
    assert dead["annotations"]["runbook_url"] == f"{(folder / 'runbook.md').as_uri()}#stepwatchrankdead"
    assert "## StepwatchRankDead" in (folder / "runbook.md").read_text()


def test_an_install_from_git_has_the_same_files_as_the_wheel(wheel, git):
    def files(environment):
        (package,) = environment.glob("lib/*/site-packages/stepwatch")
        found = (path for path in package.rglob("*") if path.is_file() and path.suffix != ".pyc")
        return {path.relative_to(package): path.read_bytes() for path in found}

    assert files(git) == files(wheel)
    assert "demo" in run(git / "bin/stepwatch", "--help")


def test_the_demo_runs_once_installed(site, wheel):
    output = site.spawn(wheel / "bin/stepwatch", "demo", "--seconds", 1, "--device", "cpu", PYTHONPATH=None).ends()
    (capture,) = site.captures()
    pid = site.status()["ranks"][1]["pid"]
    for part in (
        f"Metrics: {site.url()}",
        f"kill -USR1 {pid}",
        f"touch {site.trigger}",
        "loss",
        "Summary",
        str(capture.trace_path),
    ):
        assert part in output
    assert "USDT:" not in output
    assert f"stepwatch: run 'test' rank 1/2 is pid {pid}\n" in output
    assert output.count("metrics at") == 1
    assert len(capture.traced_steps()) == 3
    assert [rank["state"] for rank in site.status()["ranks"]] == ["finished"] * 2
