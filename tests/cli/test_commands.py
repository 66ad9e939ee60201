import json
import signal

import pytest

import stepwatch
from stepwatch.cli import main

from support.segments import WrittenRank
from support.site import LOOP


def test_status_works_without_a_daemon_and_keeps_users_text_as_text(site, capsys):
    assert main(["status"]) == 0
    assert "No rank" in capsys.readouterr().out
    site.runtime.mkdir()
    rank = WrittenRank(site.runtime, run="[red]\x1b[2J")
    rank.step(0.25, 0.25)
    main(["status"])
    printed = capsys.readouterr().out
    assert all(part in printed for part in ("[red]\\x1b[2J", "running", "250 ms", "no daemon"))
    main(["status", "--json"])
    status = json.loads(capsys.readouterr().out)
    assert (status["url"], status["ranks"][0]["step"], status["ranks"][0]["region"]) == (None, 2, None)


def test_status_finds_every_scheduler_jobs_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("stepwatch.config.runtime_root", lambda: tmp_path)
    ranks = []
    for job in ("job-1", "job-2"):
        (tmp_path / job).mkdir()
        ranks.append(WrittenRank(tmp_path / job, run=job))
    main(["status", "--json"])
    assert [rank["run"] for rank in json.loads(capsys.readouterr().out)["ranks"]] == ["job-1", "job-2"]


def test_a_bad_flag_names_itself(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["serve", "--port", "http"])
    assert "--port: 'http' must be a whole number" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["stpes=3"], 2, "did you mean steps?"),
        (["steps=3", "--steps", "4"], 2, "given twice"),
        (["--output-dir", "/nonexistent/out"], 1, "no job found"),
        (["--timeout", "0.3"], 1, "no rank answered within 0.3 s"),
    ],
)
def test_capture_without_a_job_or_with_a_bad_request_fails_with_the_reason(site, capsys, arguments, status, cause):
    site.output.mkdir()
    assert main(["capture", *arguments]) == status
    assert cause in capsys.readouterr().err
    assert list(site.output.rglob("*.json")) == []


@pytest.mark.parametrize(
    ("steps", "request_", "cause"),
    [
        (1, "ranks=3", "rank 3 is out of range"),
        (1, "run=other", "no rank matches: it is for run 'other'"),
        (0, "ranks=0", "no step boundary picked the request up"),
        (1, "ranks=0", "no step boundary picked the request up"),
    ],
)
def test_capture_says_when_no_rank_matches_or_no_step_comes(site, capsys, steps, request_, cause):
    stepwatch.start()
    list(stepwatch.steps(range(steps)))
    assert main(["capture", request_, "--timeout", "2"]) == 1
    assert cause in capsys.readouterr().err


def test_capture_finds_the_jobs_folder_follows_each_cycle_and_fails_on_a_refusal(site):
    site.fork(LOOP, STEPWATCH_COOLDOWN_S=600)
    site.stepping()
    output = site.command("capture", "ranks=tp", "repeat=2", "--shapes", STEPWATCH_OUTPUT_DIR=None).ends()
    assert output.count("rank 0: ok") == output.count("A step took") == 2
    assert "ranks=tp needs start(mesh=...)" in output
    assert site.captures()[0]["request"]["shapes"]
    assert "The request reached" not in output
    elsewhere = WrittenRank(site.runtime, run="another run", output_dir="/elsewhere")
    output = site.command("capture").ends(1)
    assert "rank 0 refused: the cool-down" in output
    assert "The request reached run 'test', but not run 'another run' on this node." in output
    elsewhere.finish()


def test_capture_names_every_run_that_it_reached(site):
    for run in ("first", "second one"):
        site.fork(LOOP, STEPWATCH_RUN=run)
    site.stepping(ranks=2)
    assert "The request reached runs 'first', 'second one'. Add run=NAME" in site.command("capture", "steps=1").ends()


def test_ctrl_c_ends_the_demo_cleanly(site):
    demo = site.command("demo", "--seconds", 600, "--device", "cpu")
    demo.says("tokens/s")
    demo.process.send_signal(signal.SIGINT)
    assert "Summary" in demo.ends()
    assert [rank["state"] for rank in site.status()["ranks"]] == ["finished"] * 2
