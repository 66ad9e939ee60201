"""Real processes: what a job gets from stepwatch, and what it must never get."""

import json
import os
import re
import signal
import subprocess
import sys

import psutil
import pytest

from support.site import LOOP, ROOT, free_port, until


def final_loss(job):
    return re.search(r"final loss (\S+)", job.ends())[1]


def test_the_plain_example_has_exact_counts_and_the_same_loss_with_stepwatch_on_and_off(site):
    example = ROOT / "examples/plain_loop.py"
    on, off = (
        site.python(example, 3, STEPWATCH_SCHEDULE="start_step=49"),
        site.python(example, 3, STEPWATCH_ENABLED="0"),
    )
    assert final_loss(on) == final_loss(off)
    assert "stepwatch" not in off.output
    scrape = site.scrape()
    assert (scrape("steps_total"), scrape("samples_total")) == (150, 4800)
    assert [sample.value for sample in scrape.all("region_calls_total")] == [150] * 4
    assert site.captures()[0].traced_steps() == [49, 50, 51]


def test_the_ddp_example_has_exact_counts_and_the_same_loss_with_stepwatch_on_and_off(site):
    example = ROOT / "examples/ddp.py"
    on = final_loss(site.torchrun(example, 2, 30, STEPWATCH_SCHEDULE="ranks=1", STEPWATCH_RUN=None))
    assert on == final_loss(site.torchrun(example, 2, 30, STEPWATCH_ENABLED="0"))
    scrape = site.scrape()
    for rank in (0, 1):
        calls = {s.labels["region"]: s.value for s in scrape.all("region_calls_total", run="ddp", rank=rank)}
        assert calls == {"data": 60, "forward": 60, "backward": 60, "optimizer": 30}
        assert scrape("rank_state", rank=rank, state="finished") == 1
    assert scrape("step_duration_seconds_count", clock="host") == 60


def test_metrics_answer_while_a_rank_holds_the_gil_and_a_killed_rank_is_dead_at_once(site):
    job = site.fork(
        """
        import ctypes, stepwatch
        stepwatch.start()
        for step in stepwatch.steps(range(100)):
            if step == 41:
                with stepwatch.region("native"):
                    ctypes.PyDLL(None).sleep(600)
        """
    )
    until(lambda: [rank for rank in site.status()["ranks"] if rank["region"] == "native"])
    scrape = site.scrape(lambda scrape: scrape("steps_total") == 41)
    assert scrape("rank_state", state="running") == 1
    assert scrape("process_resident_memory_bytes") == pytest.approx(psutil.Process(job.pid).memory_info().rss, rel=0.05)
    job.process.kill()
    job.ends(-signal.SIGKILL)
    scrape = site.scrape()
    assert (scrape("rank_state", state="dead"), scrape("steps_total"), scrape("process_resident_memory_bytes")) == (
        1,
        41,
        None,
    )
    status = json.loads(site.command("status", "--json").ends())
    assert (status["version"], status["url"]) == (1, site.url())
    assert [finding["kind"] for finding in status["findings"]] == ["dead"]
    expected = {"run": "test", "rank": 0, "pid": job.pid, "state": "dead", "step": 42, "region": "native"}
    assert status["ranks"][0].items() >= expected.items()


def test_a_fork_records_nothing_survives_the_signal_and_does_not_keep_its_dead_parent_alive(site):
    job = site.python(
        """
        import os, signal, time, stepwatch
        stepwatch.start()
        with stepwatch.step(), stepwatch.region("parent"):
            if os.fork():
                time.sleep(600)
        for _ in stepwatch.steps(range(5)):
            signal.raise_signal(signal.SIGUSR1)
        print("child", os.getpid(), stepwatch.summary(), flush=True)
        while not os.path.exists("stop"):
            time.sleep(0.05)
        """
    )
    job.says("{}")
    job.process.kill()
    job.ends(-signal.SIGKILL)
    (rank,) = site.status()["ranks"]
    site.stop_jobs()
    assert (rank["state"], rank["region"], rank["steps"]["calls"]) == ("dead", "parent", 0)


def test_loader_workers_never_become_ranks_and_one_forked_in_a_capture_does_not_record(site):
    job = site.fork(
        """
        import psutil, torch, stepwatch
        from torch.utils.data import DataLoader
        stepwatch.start(schedule="warmup=0 steps=99")

        def collate(batch):
            before = psutil.Process().memory_info().rss
            x = torch.ones(1)
            with stepwatch.region("worker"):
                for _ in range(100_000):
                    x.view(1)
            return psutil.Process().memory_info().rss - before

        if __name__ == "__main__":
            for context in ("spawn", "fork"):
                with stepwatch.step():
                    pass
                loader = DataLoader([0], num_workers=1, collate_fn=collate, multiprocessing_context=context)
                print("grew", *stepwatch.steps(loader))
        """
    )
    assert [int(grew) < 10e6 for grew in re.findall(r"grew (-?\d+)", job.ends())] == [True, True]
    (rank,) = site.status()["ranks"]
    assert (list(rank["regions"]), job.warnings) == (["data"], [])


def test_spawned_ranks_learn_their_numbers_from_a_process_group_made_after_start(site):
    job = site.python(
        """
        import os, torch, torch.distributed as dist, stepwatch

        def train(rank):
            stepwatch.start()
            dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=2)
            for _ in stepwatch.steps(range(3 + rank)):
                pass
            dist.barrier()

        if __name__ == "__main__":
            torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork")
        """
    )
    job.ends()
    seen = [(rank["run"], rank["rank"], rank["step"], rank["state"]) for rank in site.status()["ranks"]]
    assert (seen, job.warnings) == ([("test", 0, 3, "finished"), ("test", 1, 4, "finished")], [])


def test_a_second_job_of_the_same_name_gets_a_suffix_and_shares_the_endpoint(site):
    site.fork(LOOP)
    site.stepping()
    second = site.fork(LOOP)
    site.stepping(ranks=2)
    assert {sample.labels["run"] for sample in site.scrape().all("steps_total")} == {"test", "test-2"}
    assert ["'test-2'" in warning for warning in second.warnings] == [True]
    assert len(site.detached()) == 1


def test_the_daemon_holds_no_pipe_open_and_leaves_after_the_last_rank(site):
    environ = os.environ | {"STEPWATCH_LINGER_S": "4"}
    subprocess.run(
        [sys.executable, "-c", "import stepwatch; stepwatch.start()"], env=environ, capture_output=True, check=True
    )
    assert site.scrape()("rank_state", state="finished") == 1
    until(lambda: not site.detached())
    status = site.status()
    assert (status["url"], status["ranks"][0]["state"]) == (None, "finished")


@pytest.mark.parametrize("launcher", ["srun", "rank 0 itself"])
def test_ranks_that_set_up_their_group_after_start_stay_one_run(site, launcher):
    """Rank 0 is the last to notice the group. As under Lightning, it may also have begun as a lone process."""
    source = f"""
        import os, sys, time, torch.distributed as dist, stepwatch
        rank = int(sys.argv[1])
        if rank == 0:  # its side thread never ticks, so only its first step notices the group
            from stepwatch.rank import side_thread
            side_thread.TICK_S = 10**6
        stepwatch.start()
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="{free_port()}")
        dist.init_process_group("gloo", rank=rank, world_size=2)
        for turn in (1, 0):
            if turn == rank:
                list(stepwatch.steps(range(3)))
            dist.barrier()
    """
    variables = [{"SLURM_PROCID": r, "SLURM_NTASKS": 2} if launcher == "srun" else {"LOCAL_RANK": r} for r in (0, 1)]
    jobs = [site.python(source, rank, **variables[rank]) for rank in (0, 1)]
    for job in jobs:
        job.ends()
        assert job.warnings == []
    assert [(rank["run"], rank["rank"]) for rank in site.status()["ranks"]] == [("test", 0), ("test", 1)]
