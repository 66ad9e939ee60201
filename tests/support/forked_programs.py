"""Runs many small programs with and without `stepwatch run`. Each is a fork of one process that has imported torch."""

import dataclasses
import os
import sys
import textwrap

from support.site import until

# A child leaves the loop and runs its program as the main script, so that it exits the way any script does.
_FORK_SERVER = """
    import gc, os, runpy, sys
    sys.modules["triton"] = None  # after gc.freeze(), it would report leaks at every exit
    import torch, torch._dynamo

    if sys.argv[1] == "compile":
        with torch.no_grad():  # with a CUDA build of torch, a child cannot use autograd after its parent has
            torch.compile(torch.nn.Linear(1, 1), backend="aot_eager")(torch.ones(1))
    gc.freeze()
    for folder in sys.argv[2:]:
        if (pid := os.fork()) == 0:
            os.chdir(folder)
            os.dup2(os.open("stdout", os.O_WRONLY | os.O_CREAT), 1)
            os.dup2(os.open("stderr", os.O_WRONLY | os.O_CREAT), 2)
            os.environ["STEPWATCH_RUN"] = os.path.basename(folder)
            runpy.run_path("program.py", run_name="__main__")
            break
        os.symlink(str(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])), f"{folder}/status")
"""


@dataclasses.dataclass
class Outcome:
    """What a program did. Outcomes are equal if a user could not tell them apart, except by stepwatch's own lines."""

    status: int
    stdout: str
    stderr: list[str]
    warnings: list[str] = dataclasses.field(compare=False)  # stepwatch's
    calls: dict[str, int] = dataclasses.field(compare=False)  # the steps and regions that stepwatch counted


def run_forked(site, programs, *, wrapped, compiles=False):
    """Run each source in `programs` under `stepwatch run` or, if not `wrapped`, plainly. Return outcomes by name."""
    prefix = "wrapped" if wrapped else "plain"
    folders = {name: site.folder / f"{prefix}-{index}" for index, name in enumerate(programs)}
    for name, folder in folders.items():
        folder.mkdir()
        (folder / "program.py").write_text(textwrap.dedent(programs[name]))
    server = site.folder / "fork_server.py"
    server.write_text(textwrap.dedent(_FORK_SERVER))
    job = (site.run if wrapped else site.python)(server, "compile" if compiles else "eager", *folders.values())
    outcomes = {name: _outcome(site, job, folder) for name, folder in folders.items()}
    job.ends()
    return outcomes


def _outcome(site, job, folder):
    until(lambda: (folder / "status").is_symlink() or job.process.poll() is not None, seconds=240)
    assert (folder / "status").is_symlink(), job.describe()
    calls = {}
    for rank in site.status()["ranks"]:
        if rank["run"] == folder.name:
            calls = {name: region["calls"] for name, region in rank["regions"].items() if region["calls"]}
            calls["steps"] = rank["steps"]["calls"]
    stderr = (folder / "stderr").read_text().splitlines()
    if sys.version_info < (3, 11):  # where a frame cannot leave itself out of a traceback
        stderr = [line for line in stderr if "<stepwatch hook" not in line]
    return Outcome(
        status=int(os.readlink(folder / "status")),
        stdout=(folder / "stdout").read_text(),
        stderr=[line for line in stderr if not line.startswith("stepwatch: ")],
        warnings=[line for line in stderr if line.startswith("stepwatch: warning:")],
        calls=calls,
    )


def differences(plain, wrapped):
    """Return the plain and the wrapped outcome of each program for which they differ."""
    return {name: (plain[name], wrapped[name]) for name in plain if plain[name] != wrapped[name]}
