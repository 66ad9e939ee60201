"""The record of real jobs. Each simulated node has a runtime folder and a daemon of its own."""

import json
import re
import subprocess
import sys

import psutil

from stepwatch.diagnose.findings import findings
from stepwatch.record import handover
from stepwatch.record.catalog import list_jobs
from stepwatch.record.handover import RecordStatus
from stepwatch.record.reader import read_job

from support.site import free_port, gloo_has_flight_recorder, in_namespaces, program, until

# Rank 1 is slow in `data`. It hangs there while the file `hang` exists.
TWO_NODES = """
    import os, time, torch, stepwatch
    torch.distributed.init_process_group("gloo")
    stepwatch.start()
    model = stepwatch.watch(torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8)))
    def stuck_on_a_read():
        while os.path.exists("hang"):
            time.sleep(0.1)
    while True:
        with stepwatch.step():
            with stepwatch.region("data"):
                if torch.distributed.get_rank() == 1:
                    time.sleep(0.06)
                    stuck_on_a_read()
            time.sleep(0.01)
            model(torch.ones(2, 8)).sum().backward()
"""


def jobs(site):
    return list_jobs(site.output)[0]


def from_login_node(site, *arguments):
    return site.command(*arguments, STEPWATCH_RUNTIME_DIR=site.folder / "login").ends()


def test_two_nodes_give_one_verdict_and_their_record_outlasts_a_kill_of_everything(site):
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": 2, "LOCAL_RANK": 0}
    shared |= {"STEPWATCH_AUTO_CAPTURE": "true", "STEPWATCH_STALL_S": 4, "STEPWATCH_CAPTURE_MARGIN_S": 1}
    runtimes = [site.folder / f"node{rank}" for rank in (0, 1)]
    first, second = (site.fork(TWO_NODES, RANK=n, STEPWATCH_RUNTIME_DIR=runtimes[n], **shared) for n in (0, 1))

    first.says("rank 1 is holding the job back")
    alone = site.status(runtimes[0])
    assert "straggler" not in [each["kind"] for each in alone["findings"]]
    assert "this node has only rank 0 of the job's 2 ranks" in alone["blind_spots"][0]["message"]
    captured = sorted((each["rank"], each["outcome"], each["finding"][:17]) for each in site.captures(2))
    assert captured == [(0, "ok", "rank 1 is holding"), (1, "ok", "rank 1 is holding")]

    live = json.loads(from_login_node(site, "status", "--job", "test", "--json"))
    assert [(each["rank"], each["state"]) for each in live["ranks"]] == [(0, "running"), (1, "running")]

    (site.folder / "hang").touch()
    first.says("rank 1 stopped first")
    second.says("stuck_on_a_read")
    logged_once = ["finding: rank 1 is holding the job back"]
    if gloo_has_flight_recorder():
        first.says("of group world waits for rank 1")
        until(lambda: len(list(site.output.glob("test/flight-recorder-*/gloo/rank_*"))) == 2)
        logged_once.append("waits for rank 1")
    last_step = site.status(runtimes[1])["ranks"][0]["step"]
    for process in (*site.detached(), *(psutil.Process(job.pid) for job in (first, second))):
        process.kill()

    assert re.findall(r"rank 1 is holding the job back.*, in `data`", first.output)
    for text in logged_once:
        assert (first.output.count(text), second.output.count(text)) == (1, 0), first.output + second.output
    assert "no progress" not in second.output
    (summary,) = until(lambda: jobs(site), accept=lambda found: [job.state for job in found] == ["dead"])
    job = read_job(summary.folder)
    assert [(view.identity.rank, view.step) for view in job.views] == [(0, last_step), (1, last_step)]
    assert f"rank 1 was killed or crashed in step {last_step}, in `data`" in [f.message for f in findings(job.views)]
    assert ("straggler", [1], "data") in [(each.kind, each.ranks, each.cause) for each in job.episodes]
    assert [(each.ranks, each.outcome) for each in job.captures] == [("0-1", "ok")]
    assert len(list(job.folder.glob("*.jsonl"))) == 2
    (listed,) = json.loads(from_login_node(site, "runs", "--json"))["jobs"]
    assert (listed["id"], listed["state"], listed["steps"]) == (job.id, "dead", last_step - 1)
    story = " ".join(from_login_node(site, "status", "--job", job.id).split())
    assert "rank 1 is holding the job back" in story
    assert "was killed or crashed" in story
    rows = [json.loads(line) for path in job.folder.glob("*.jsonl") for line in path.read_text().splitlines()]
    last_readings = {row["rank"]: row["readings"] for row in rows if "readings" in row}
    assert last_readings.keys() == job.hosts.keys()
    assert all(each["host_memory_bytes"] > 1e7 for each in last_readings.values())


SHORT = """
    import os, psutil, stepwatch
    from stepwatch.runtime.daemon_info import running_daemon
    from pathlib import Path
    for steps, record in ((3, True), (5, False), (7, True)):
        stepwatch.start(record=record, labels={"team": "speech"})
        for _ in range(steps):
            with stepwatch.step():
                stepwatch.gauge(loss=-0.5)
        stepwatch.stop()
    psutil.Process(running_daemon(Path(os.environ["STEPWATCH_RUNTIME_DIR"])).pid).kill()
"""


def test_short_jobs_are_recorded_to_their_last_step_each_apart_and_without_secrets(site):
    script, git = site.script(SHORT), [program("git"), "-C", site.folder, "-c", "user.name=a", "-c", "user.email=a@b"]
    for arguments in (["init", "-b", "work"], ["add", script], ["commit", "--no-gpg-sign", "-m", "first"]):
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    job = site.python(script, "--lr", "0.1", "--api-key", "hunter2", SOME_VARIABLE="swordfish")
    job.ends()
    assert job.warnings == []

    assert [(each.state, each.steps) for each in jobs(site)] == [("finished", 7), ("finished", 3)]
    last = jobs(site)[0]
    described = last.description
    assert described.command == [sys.executable, str(script), "--lr", "0.1", "--api-key", "***"]
    head = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    assert (described.commit.hash, described.commit.branch, described.commit.dirty) == (head, "work", False)
    assert (described.script, described.labels) == (script.name, {"team": "speech"})
    assert described.versions.keys() >= {"python", "torch", "stepwatch"}
    assert described.hardware.keys() == {"cpu", "cores", "memory"}
    (history,) = last.folder.glob("*.jsonl")
    rows = [row for row in map(json.loads, history.read_text().splitlines()) if row["type"] == "steps"]
    assert (rows[-1]["steps"], rows[-1]["gauges"]) == (7, {"loss": -0.5})
    written = b"".join(path.read_bytes() for path in site.output.rglob("*") if path.is_file())
    assert not re.search(b"hunter2|swordfish", written)


FAILS_ONCE = """
    import os, stepwatch
    stepwatch.start()
    for step in range(20):
        with stepwatch.step():
            if step == 12 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
                raise RuntimeError("the first attempt fails")
"""


def test_an_elastic_restart_continues_the_record(site):
    site.spawn(*site.torchrun_command(1), "--max-restarts=1", site.script(FAILS_ONCE)).ends()
    (job,) = jobs(site)
    processes = [(each.restart, each.state, each.steps) for each in (*job.earlier, *job.current)]
    assert processes == [(0, "crashed", 13), (1, "finished", 20)]
    assert [each.history.points()[-1].steps for each in read_job(job.folder).histories()] == [13, 20]


TWO_LAUNCHES = """
    import os, time, torch
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(120):
        time.sleep(0.07 if torch.distributed.get_rank() else 0.01)
        model(torch.ones(2, 8)).sum().backward()
        optimizer.step()
"""


def test_the_closing_summary_and_report_of_the_first_node_cover_all_nodes(site):
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": 2, "LOCAL_RANK": 0}
    script = site.script(TWO_LAUNCHES)
    launches = [
        site.command(
            *("run", "--report", f"node{rank}.html", "--", sys.executable, script),
            RANK=rank,
            STEPWATCH_RUNTIME_DIR=site.folder / f"node{rank}",
            **shared,
        )
        for rank in (0, 1)
    ]
    first, second = (launch.ends() for launch in launches)
    assert "at the end: rank 1 is holding the job back" in first
    assert "holding the job back" not in second
    assert "rank 1 is holding the job back" in (site.folder / "node0.html").read_text()


READ_ONLY = """
    import os, time, stepwatch
    stepwatch.start()
    while not os.path.exists("stop"):
        with stepwatch.step():
            time.sleep(0.01)
"""


def test_a_read_only_output_folder_gives_one_warning_and_blocks_neither_steps_nor_scrapes(site):
    site.output.mkdir()
    command = f"mount -t tmpfs -o ro none {site.output} && exec {sys.executable} {site.script(READ_ONLY)}"
    job = site.spawn(*in_namespaces("--mount"), "sh", "-c", command)
    (segment,) = until(lambda: list(site.runtime.glob("*.segment")))
    until(lambda: (status := handover.load(RecordStatus, segment)) and status.failing)
    steps = site.scrape()("steps_total")
    until(lambda: site.scrape()("steps_total") > steps + 200)
    (site.folder / "stop").touch()
    job.ends()
    (warning,) = job.warnings
    assert str(site.output) in warning
    assert "record" in warning
