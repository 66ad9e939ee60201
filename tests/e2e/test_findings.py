"""Findings in real gloo jobs. benchmarks/findings.py measures how often and how soon."""

import itertools
import json
import re
import time

import psutil
import pytest

from stepwatch.files import write_json

from support.site import ROOT, needs_cpu_fsdp2, until

_serial = itertools.count()


def launch(site, ranks=2, variables=None, **options):
    job = site.torchrun(ROOT / "tests/support/findings_job.py", ranks, json.dumps(options), **variables or {})
    site.stepping(ranks, steps=12)
    return job


def inject(site, kind=None, rank=1):
    write_json(site.folder / "fault.json", {"id": next(_serial), "kind": kind, "ranks": [rank], "seconds": 0.06})


def finding(site, kind):
    return until(lambda: next((each for each in site.status()["findings"] if each["kind"] == kind), None))


def test_ddp_a_delay_inside_backward_is_told_captured_and_cleared_and_then_a_stuck_loader(site):
    job = launch(site, variables={"STEPWATCH_AUTO_CAPTURE": 1}, batch_norm=True, accumulate=2)
    inject(site, "backward")
    found = finding(site, "straggler")
    assert (found["rank"], found["cause"]) == (1, "backward")
    job.says("stepwatch: finding: rank 1 is holding the job back")
    scrape = site.scrape(lambda scrape: scrape("finding", rank=1, kind="straggler"))
    assert scrape("finding", rank=0, kind="straggler") == 0
    assert scrape("own_seconds_total", rank=1, clock="host") > scrape("own_seconds_total", rank=0, clock="host")
    assert scrape("wait_seconds_total", rank=0, clock="host") > scrape("wait_seconds_total", rank=1, clock="host")

    healthy, suspect = site.captures(2)
    assert healthy["steps"] == suspect["steps"] != []
    assert suspect["source"] == "auto"
    summary = " ".join(until(lambda: next(suspect.folder.glob("summary.md"), None)).read_text().split())
    assert "Taken automatically, because rank 1 is holding the job back" in summary
    assert "Rank 1 holds the others up" in summary

    inject(site, "stuck_loader", rank=0)
    found = finding(site, "stall")
    assert (found["ranks"], found["cause"]) == ([0], "data")
    assert "in wait_until_cleared; rank 1 merely waits" in found["message"]
    saved = until(lambda: next(site.output.glob("test/stall-step-*-rank-0.txt"), None)).read_text()
    assert "in loader" in saved
    assert "in _sync_buffers" in saved
    inject(site)
    job.says("stepwatch: rank 0 is making progress again")
    assert all(rank["goodput_seconds"]["stall"] > 6 for rank in site.status()["ranks"])
    site.stop_jobs()
    job.ends()
    assert job.warnings == []


@needs_cpu_fsdp2
def test_fsdp2_a_slow_loader_is_not_blamed_on_the_peers_forward_and_a_skipped_collective_is_named(site):
    launch(site, parallel="fsdp", variables={"STEPWATCH_STALL_S": 5})
    inject(site, "data", rank=0)
    found = finding(site, "straggler")
    assert (found["rank"], found["cause"]) == (0, "data")
    inject(site, "skip_collective")
    assert "rank 1 ran ahead" in finding(site, "stall")["message"]


def test_stacks_come_from_a_rank_that_holds_the_gil_and_alike_ranks_are_shown_once(site):
    job = site.torchrun(
        """
        import ctypes, os, time, stepwatch
        stepwatch.start(stall_s=2)
        def native(): ctypes.PyDLL(None).sem_wait(ctypes.create_string_buffer(64))
        def asleep(): time.sleep(600)
        for number in stepwatch.steps(range(99)):
            time.sleep(0.2)
            while number == 6:
                (native if os.environ["RANK"] == "1" else asleep)()
        """,
        3,
    )
    until(lambda: "rank 1 stopped first in step 7" in str(site.status()["findings"]))
    odd, alike = site.command("stacks").ends().strip().split("\n\n")
    assert re.fullmatch("(?s)run 'test', rank 1:.* in native", odd)
    assert re.fullmatch("(?s)run 'test', ranks 0,2:.* in asleep", alike)
    job.says("These stacks are saved")
    assert "another thread" in site.command("stacks", "--ranks=0", "--all-threads").ends()
    assert "no live rank on this node matches" in site.command("stacks", "--run=other").ends(1)


def test_hidden_waits_are_said_and_not_guessed_and_watching_changes_nothing(site):
    job = site.torchrun(
        """
        import copy, os, pickle, time, torch, stepwatch, torch.distributed as dist
        from stepwatch.rank.lifecycle import process
        dist.init_process_group("gloo")
        rank, x = dist.get_rank(), torch.ones(4)

        def verdict(communicate, steps=12):
            with stepwatch.start():
                waits = process.running.accounting.waits
                for _ in stepwatch.steps(range(steps)):
                    communicate()
            if rank == 0:
                print("verdict:", waits.audit.unmeasured_reason or waits.measured)

        stepwatch.watch(torch.nn.Identity())
        verdict(lambda: dist.all_reduce(x, async_op=True).wait())
        # This one is launched and waited for in C++.
        verdict(lambda: (dist._broadcast_coalesced(dist.group.WORLD, [x], 1024), dist.barrier()))

        torch.manual_seed(0)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
        compiled = torch.compile(model, backend="eager")
        compiled(x).sum().backward()
        graphs, plain = torch._dynamo.utils.counters["stats"]["unique_graphs"], model.module.weight.grad.clone()
        verdict(lambda: (model.zero_grad(), compiled(x).sum().backward()))
        assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs
        assert torch.equal(model.module.weight.grad, plain)
        assert b"stepwatch" not in pickle.dumps(copy.deepcopy(model))

        class Custom(dist.ProcessGroup):
            pass
        custom, cpu = Custom(0, 1), torch.device("cpu")
        backend = dist.ProcessGroupGloo(dist.HashStore(), 0, 1)
        custom._register_backend(cpu, dist.ProcessGroup.BackendType.GLOO, backend)
        custom.alltoall_base(received := torch.zeros(4), x, [], []).wait()
        assert torch.equal(received, x)
        dist.destroy_process_group()
        """,
        2,
    )
    verdicts = [line.removeprefix("verdict: ") for line in job.ends().splitlines() if line.startswith("verdict")]
    assert [each[:22] for each in verdicts] == ["True", "collectives run outsid", "True"]
    assert job.warnings == []


def test_run_measures_waiting_by_itself_and_an_unwatched_job_says_why_it_does_not(site):
    script = site.script(
        """
        import os, sys, time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
        optimizer, loop = torch.optim.SGD(model.parameters()), range(10**9 if sys.argv[1:] else 100)
        if sys.argv[1:]:
            import stepwatch
            stepwatch.start(run="unwatched")
            loop = stepwatch.steps(loop)
        for _ in loop:
            time.sleep(0.08 * dist.get_rank())
            model(torch.ones(4)).sum().backward()
            optimizer.step()
        """
    )
    watched = site.command("run", "--report=page.html", "--", *site.torchrun_command(2), script)
    unwatched = site.torchrun(script, 2, "by hand")
    assert "at the end: rank 1 is holding the job back" in watched.ends()
    assert "rank 1 is holding the job back" in (site.folder / "page.html").read_text()
    unwatched.says("a straggler may be missed: waiting is not measured, because the job calls neither")
    until(lambda: site.command("status").ends(), accept=lambda text: "can be named among ranks 0-1" in text)
    assert site.scrape().all("own_seconds_total", run="unwatched") == []


def test_goodput_adds_up_to_wall_time_and_compiling_or_saving_is_no_stall(site):
    job = site.python(
        """
        import gc, os, time, torch, stepwatch
        class Slow:
            def __reduce__(self):
                time.sleep(3)
                return int, ()
        def slow_backend(graph, inputs):
            time.sleep(3)
            return graph
        compiled = torch.compile(lambda x: x + 1, backend=slow_backend)
        def loader():
            for number in range(60):
                time.sleep(0.01)
                yield number
        stepwatch.start(stall_s=2)
        for number in stepwatch.steps(loader()):
            time.sleep(0.02)
            if number == 10:
                stepwatch.capture()
            if number == 30:
                compiled(torch.ones(1))
            if number == 40:
                torch.save(Slow(), "saved")
            if number == 20:
                with stepwatch.region("eval"):
                    for _ in stepwatch.batches(range(25)):
                        time.sleep(0.1)
            if number == 50:
                with stepwatch.region("checkpoint"):
                    time.sleep(2.5)
        stepwatch.stop()
        print("ended", time.clock_gettime(time.CLOCK_BOOTTIME))
        """
    )
    born = psutil.Process(job.pid).create_time() - psutil.boot_time()
    states = set()
    while job.process.poll() is None:
        states |= {rank["state"] for rank in site.status()["ranks"]}
        time.sleep(0.1)
    wall = float(job.ends().rpartition("ended")[2]) - born
    scrape = site.scrape()
    parts = {sample.labels["part"]: sample.value for sample in scrape.all("goodput_seconds_total")}
    assert "stalled" not in states
    assert sum(parts.values()) == pytest.approx(wall, rel=0.01)
    assert parts.pop("stall") == 0
    assert all(seconds > 0 for seconds in parts.values())
    for part in ("eval", "checkpoint"):
        assert parts[part] == pytest.approx(scrape("region_seconds_total", region=part), rel=0.01)
    assert scrape("compilations_total") == 1
    assert scrape("gc_seconds_total") > 0


def test_a_delay_that_alternates_between_ranks_in_short_steps_is_imbalance_from_tokens(site):
    job = """
        import itertools, time, torch, stepwatch
        torch.distributed.init_process_group("gloo")
        model = stepwatch.watch(torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4)))
        stepwatch.start()
        for step in stepwatch.steps(itertools.count()):
            tokens = 100 if step % 2 == torch.distributed.get_rank() else 10
            time.sleep(tokens / 1000)
            stepwatch.count(tokens=tokens)
            model(torch.ones(4)).sum().backward()
        """
    site.torchrun(job, 2)
    found = finding(site, "imbalance")
    assert (found["ranks"], found["cause"]) == ([0, 1], "tokens")
