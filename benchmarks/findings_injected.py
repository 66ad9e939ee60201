"""Injects stragglers and stalls into real gloo jobs, and runs the same jobs without faults."""

import contextlib
import functools
import itertools
import json
import random
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import psutil
from findings_processes import MAX_LOAD_PER_CORE, Task, launched, run_together, torchrun

from stepwatch.cli.status import read_status
from stepwatch.files import read_json, write_json

SCRIPT = Path(__file__).resolve().parents[1] / "tests/support/findings_job.py"
WITHIN_STEPS = 50
WITHIN_S = 10.0
# Each job has its ranks, the cores that it keeps busy, and its options.
JOBS = {
    "DDP": (4, 0.3, {}),
    "DDP, BatchNorm": (3, 0.25, {"batch_norm": True}),
    "DDP, accumulation": (4, 0.25, {"accumulate": 4, "step_s": 0.08}),
    "DDP, 300 ms steps": (4, 0.1, {"step_s": 0.3}),
    "FSDP2": (3, 0.35, {"parallel": "fsdp", "step_s": 0.08}),
    "FSDP2, accumulation": (2, 0.35, {"parallel": "fsdp", "accumulate": 2, "step_s": 0.08}),
    "DDP, on the CPU": (2, 2.0, {"compute": True}),
}
DELAYS = ("data", "forward", "backward", "optimizer")
TITLES = {
    "data": "An extra 20% or 50% of a step in `data`",
    "forward": "The same in `forward`",
    "backward": "The same in `backward`",
    "optimizer": "The same in `optimizer`",
    "gc": "Garbage collection at every fourth step, 30% in total",
    "stuck_loader": "A stuck loader",
    "skip_collective": "A skipped collective",
    "all": "All",
}
HEALTHY = {
    "steady": (4, 0.65, {"step_s": 0.015, "steps": 4000}),
    "noisy": (4, 0.65, {"step_s": 0.015, "steps": 4000, "noise": 0.5}),
    "variable lengths": (4, 0.65, {"step_s": 0.015, "steps": 4000, "variable_lengths": True}),
    "evaluation and checkpoints": (3, 0.45, {"step_s": 0.015, "steps": 4000, "pause_every": 500, "pause_s": 9}),
    "on the CPU": (2, 2.0, {"step_s": 0.015, "steps": 3000, "compute": True, "batch_norm": True}),
    "FSDP2, noisy, variable lengths": (
        2,
        0.6,
        {"parallel": "fsdp", "step_s": 0.02, "steps": 2000, "noise": 0.3, "variable_lengths": True},
    ),
    "300 ms steps, noisy, variable lengths": (
        4,
        0.1,
        {"step_s": 0.3, "steps": 300, "noise": 0.3, "variable_lengths": True},
    ),
}


class Job:
    def __init__(self, process, folder, on_started):
        self.process, self.folder, self._on_started = process, folder, on_started

    def status(self):
        time.sleep(0.25)
        if self.process.poll():
            raise RuntimeError(f"a job failed:\n{(self.folder / 'log').read_text()}")
        status = read_status([self.folder / "RUNTIME"])
        if status["ranks"]:
            self._on_started()
        return status

    def wait_until_healthy(self):
        """Wait until no straggler or stall has been reported for a while, and return the median step time."""
        since = None
        while True:
            status = self.status()
            step = min((rank["step"] for rank in status["ranks"]), default=0)
            if since is None or step < 10 or any(f["kind"] in ("straggler", "stall") for f in status["findings"]):
                since = (step, time.monotonic())
            elif step - since[0] > 32 and time.monotonic() - since[1] > 6:
                return status["ranks"][0]["recent_step_seconds"]["host"]["p50"]

    def trial(self, name, number, kind, share, rank):
        """Inject a fault. Return whether the first finding was right and in time, and its delay in seconds."""
        step_s = self.wait_until_healthy()
        fault = {"id": number, "kind": kind, "ranks": [rank], "seconds": share * step_s, "every": 4}
        write_json(self.folder / "fault.json", fault)
        while not (struck := read_json(self.folder / f"struck-{number}.json")):
            self.status()
        while True:
            status = self.status()
            seconds, steps = time.monotonic() - struck["at"], status["ranks"][rank]["step"] - struck["step"]
            found = [each for each in status["findings"] if each["kind"] in ("straggler", "stall")]
            if found or (seconds > 4 * WITHIN_S and (steps > 4 * WITHIN_STEPS or steps < 2)):
                break
        write_json(self.folder / "fault.json", {})
        wanted = {
            "stuck_loader": ("stall", "data"),
            "skip_collective": ("stall", found[0]["cause"] if found else None),
            "gc": ("straggler", "forward"),
        }.get(kind, ("straggler", kind))
        right = [(each["kind"], each["cause"], each["ranks"]) for each in found] == [(*wanted, [rank])]
        right = right and (kind != "gc" or "gc" in found[0]["coincided"])
        timely = seconds <= WITHIN_S or (steps <= WITHIN_STEPS and wanted[0] != "stall")
        verdict = "right" if right and timely else "LATE" if right else "WRONG"
        messages = "; ".join(each["message"] for each in found) or "nothing"
        fault = f"{kind} {share:.0%} on rank {rank}"
        print(f"{verdict:5} {name}: {fault}, {seconds:.1f} s, {steps} steps: {messages}\n", end="", flush=True)
        return right and timely, seconds


@contextlib.contextmanager
def running(ranks, options, on_started):
    command = [*torchrun(ranks), SCRIPT, json.dumps(options)]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, launched(command, Path(folder)) as process:
        yield Job(process, Path(folder), on_started)


def plan_trials():
    """Return each job's faults as (kind, share of a step, rank). They are the same in every run."""
    rng, plans = random.Random(0), {}
    for name, (ranks, _, _) in JOBS.items():
        delays = [(kind, 0.2) for kind in DELAYS] + [(rng.choice(DELAYS), 0.5), ("gc", 0.3)]
        # The stalls are far apart, because a recent stall raises the threshold for the next.
        trials = [("stuck_loader", 0), *delays, ("skip_collective", 0)]
        plans[name] = [(kind, share, rng.randrange(ranks)) for kind, share in trials]
    return plans


def run_faults(name, trials, on_started):
    """Return the kind of each fault, whether it was found right and in time, and after how many seconds."""
    ranks, _, options = JOBS[name]
    with running(ranks, options, on_started) as job:
        return [(trial[0], *job.trial(name, number, *trial)) for number, trial in enumerate(trials)]


def run_healthy(name, on_started):
    """Return the job's steps, its number of findings, and how far goodput's parts are from its wall time."""
    ranks, _, options = HEALTHY[name]
    seen, errors, started_at = {}, [], {}
    with running(ranks, options, on_started) as job:
        while job.process.poll() is None:
            status = job.status()
            seen |= {(each["kind"], each["rank"], each["step"]): each["message"] for each in status["findings"]}
            for rank in status["ranks"]:
                with contextlib.suppress(psutil.Error):
                    started_at.setdefault(rank["rank"], psutil.Process(rank["pid"]).create_time())
        for rank in job.status()["ranks"]:
            (segment,) = (job.folder / "RUNTIME").glob(f"{rank['pid']}-*.segment")
            wall_seconds = segment.stat().st_mtime - started_at[rank["rank"]]
            errors.append(abs(sum(rank["goodput_seconds"].values()) / wall_seconds - 1))
    # Ranks whose steps vary this much really do wait for each other.
    is_uneven = options.get("noise") or options.get("variable_lengths")
    real = {kind: message for (kind, _, _), message in seen.items() if is_uneven and kind == "imbalance"}
    seen = {key: message for key, message in seen.items() if key[0] not in real}
    verdict = "FALSE" if seen else "right"
    lines = [f"{verdict} {name}: {options['steps']:,} healthy steps", *seen.values(), *real.values()]
    print("\n      ".join(lines) + "\n", end="", flush=True)
    return options["steps"], len(seen), max(errors)


def print_table(trials):
    by_kind = defaultdict(list)
    for kind, right, seconds in trials:
        by_kind[kind].append((right, seconds))
    by_kind["all"] = list(itertools.chain(*by_kind.values()))
    print("\n| Fault | Right and in time | Median time |\n|---|---:|---:|")
    for kind, title in TITLES.items():
        right, seconds = zip(*by_kind[kind], strict=True)
        print(f"| {title} | {sum(right)} of {len(right)} | {statistics.median(seconds):.1f} s |")


def in_waves(tasks, cores):
    """Group the tasks so that each group fits on the cores. A job that starts beside others would slow them down."""
    waves = []
    for task in sorted(tasks, key=lambda task: task.load):  # the lightest jobs have the longest steps
        if not waves or sum(each.load for each in waves[-1]) + task.load > MAX_LOAD_PER_CORE * len(cores):
            waves.append([])
        waves[-1].append(task)
    return waves


def run(halves, cores):
    if "faults" in halves:
        tasks = [Task(functools.partial(run_faults, name, plan), JOBS[name][1]) for name, plan in plan_trials().items()]
        print_table(itertools.chain(*run_together(sorted(tasks, key=lambda task: task.load), cores)))
    if "healthy" in halves:
        tasks = [Task(functools.partial(run_healthy, name), load) for name, (_, load, _) in HEALTHY.items()]
        results = [result for wave in in_waves(tasks, cores) for result in run_together(wave, cores)]
        steps, raised, errors = zip(*results, strict=True)
        print(f"\n{sum(raised)} findings in {sum(steps):,} healthy steps.")
        print(f"Goodput's parts sum to wall time within {max(errors):.2%}.")
