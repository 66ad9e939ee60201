import gc
import logging
import os
import signal
import sys
import threading

import pytest
from hypothesis import settings

from support.site import Site

pytest.register_assert_rewrite("support.device_checks")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")

# Jobs must buffer their output as users' jobs do: some failures, such as exit status 120, only happen then.
os.environ.pop("PYTHONUNBUFFERED", None)
# Otherwise every job, daemon and finisher would compile stepwatch again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

_PROCESS_EVENTS = {"subprocess.Popen", "os.fork", "os.forkpty", "os.posix_spawn", "os.system"}
_JOB_VARIABLES = ("STEPWATCH_", "SLURM_", "PBS_", "LSB_", "FLUX_", "OMPI_", "PMI_", "TORCHELASTIC_", "MASTER_")


def pytest_addoption(parser):
    parser.addoption("--rewrite", action="store_true", help="rewrite generated files instead of comparing them")
    parser.addoption("--quick", action="store_true", help="run only the tests that start no process")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Save time by excluding the many objects that the tests' imports create from garbage collection."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_collection_modifyitems(config, items):
    """With --quick, leave out the tests that use a site, and skip any other at the moment it starts a process."""
    if config.getoption("--quick"):
        config.hook.pytest_deselected(items=[item for item in items if "site" in item.fixturenames])
        items[:] = [item for item in items if "site" not in item.fixturenames]
        sys.addaudithook(_skip_on_new_process)


def _skip_on_new_process(event, arguments):
    in_test = event in _PROCESS_EVENTS and "PYTEST_CURRENT_TEST" in os.environ
    if in_test and threading.current_thread() is threading.main_thread():
        pytest.skip("it starts a process")


@pytest.fixture(autouse=True)
def _no_surrounding_job(monkeypatch):
    for name in list(os.environ):
        if name.startswith(_JOB_VARIABLES) or name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
            monkeypatch.delenv(name)


@pytest.fixture
def site(tmp_path, monkeypatch):
    """Give the test its own folders and port, and kill whatever it started when it ends."""
    made = Site(tmp_path)
    for name, value in made.variables.items():
        monkeypatch.setenv(name, value)
    yield made
    made.close()
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)


@pytest.fixture
def warnings(caplog):
    """Return a function that lists stepwatch's warnings so far."""
    return lambda: [r.getMessage() for r in caplog.records if r.name == "stepwatch" and r.levelno >= logging.WARNING]


@pytest.fixture
def generated(request):
    """Return a function that compares a file with freshly generated text or, with --rewrite, updates it."""

    def check(path, text):
        if request.config.getoption("--rewrite"):
            path.write_text(text)
        assert path.read_text() == text, f"{path.name} is out of date: run `make docs`"

    return check
