"""However a capture is cut short, the job ends as it would have without stepwatch."""

import re
import signal

import pytest

from support.site import LOOP, until


@pytest.mark.parametrize(
    ("ending", "status", "state"),
    [("raise KeyError('mine')", 1, "dead"), ("sys.exit(7)", 7, "finished"), ("break", 0, "finished")],
)
def test_a_job_that_ends_in_mid_capture_keeps_its_status_and_leaves_a_partial_trace(site, ending, status, state):
    job = site.python(
        f"""
        import sys, torch, stepwatch
        stepwatch.start(schedule="steps=50")
        for step in stepwatch.steps(range(1, 99)):
            torch.ones(4).sum()
            if step == 4:
                {ending}
        """
    )
    job.ends(status)
    (capture,) = site.captures()
    assert (capture["outcome"], capture.traced_steps()) == ("partial", [2, 3, 4])
    assert site.status()["ranks"][0]["state"] == state


@pytest.mark.parametrize("how", ["thread ends", "stopped from another thread", "daemon thread"])
def test_a_capture_is_stopped_only_on_the_thread_that_began_it(site, how):
    job = site.fork(
        f"""
        import threading, time, torch, stepwatch
        stepwatch.start(schedule="steps=5000", signal="none")
        going, stopped = threading.Event(), threading.Event()

        def train():
            for step in range(5):
                with stepwatch.step():
                    torch.ones(4).sum()
            going.set()
            if {how!r} != "thread ends":
                stopped.wait()
                with stepwatch.step():
                    pass

        threading.Thread(target=train, daemon={how == "daemon thread"}).start()
        going.wait()
        if {how!r} == "stopped from another thread":
            stepwatch.stop()
            stopped.set()
        """
    )
    job.ends()
    (capture,) = site.captures()
    assert (capture["outcome"], capture["steps"]) == (
        ("failed", []) if how == "daemon thread" else ("partial", [2, 3, 4, 5])
    )


def test_sigterm_in_mid_capture_ends_the_job_as_usual_and_the_reader_reports_failure(site):
    job = site.fork(LOOP)
    site.stepping()
    command = site.command("capture", "steps=5000")
    command.says("recording")
    job.process.terminate()
    job.ends(-signal.SIGTERM)
    assert "rank 0 failed: the rank was killed" in command.ends(1)


def test_memory_stays_flat_over_twenty_captures_with_the_garbage_collector_off(site):
    job = site.fork(
        """
        import gc, queue, psutil, torch, stepwatch
        gc.disable()
        finished, x, resident = queue.SimpleQueue(), torch.ones(4), []
        stepwatch.start(on_capture=finished.put)
        for _ in range(20):
            stepwatch.capture(shapes=True)
            for step in stepwatch.steps(range(14)):
                for _ in range(2000):
                    x.view(4)
            finished.get()
            resident.append(psutil.Process().memory_info().rss)
        print("grew", resident[-1] - resident[0])
        """
    )
    assert int(re.search(r"grew (-?\d+)", job.ends())[1]) < 50e6
    assert until(lambda: [capture["outcome"] for capture in site.captures()] == ["ok"] * 20)


def test_the_jobs_own_span_may_outlive_one_capture_and_end_in_the_next(site):
    job = site.python(
        """
        import torch, stepwatch
        stepwatch.start(schedule="warmup=0 steps=2 wait=1 repeat=6")
        for epoch in range(8):
            with stepwatch.step():
                span = torch.profiler.record_function("mine").__enter__()
                for _ in range(5000):
                    torch.ones(1)
            for step in stepwatch.steps(range(2)):
                pass
            with stepwatch.step():
                span.__exit__(None, None, None)
        """,
        MALLOC_MMAP_THRESHOLD_=16384,  # so that a write to freed events faults
    )
    job.ends()
    assert [capture["outcome"] for capture in site.captures()] == ["ok"] * 6


@pytest.mark.parametrize("stage", ["prepare_trace", "stop_trace", "export_chrome_trace"])
@pytest.mark.parametrize("raised", ["KeyboardInterrupt", "TimeoutError"])
def test_what_a_signal_handler_raises_in_the_profiler_reaches_the_job_and_steps_go_on(site, stage, raised):
    job = site.fork(
        f"""
        import signal, torch, stepwatch

        def handler(*_):
            raise {raised}

        signal.signal(signal.SIGTERM, handler)
        torch.profiler.profile.{stage} = lambda *_: signal.raise_signal(signal.SIGTERM)
        stepwatch.start(schedule="")
        for _ in range(10):
            try:
                with stepwatch.step():
                    pass
            except {raised}:
                print("caught")
        print("steps", stepwatch.summary()["stepwatch/steps"])
        """
    )
    assert job.ends().count("caught") == 1
    assert f"steps {9 if stage == 'prepare_trace' else 10}" in job.output
    assert [capture["outcome"] for capture in site.captures()] == ["failed"]


def test_a_fork_after_a_capture_exits_with_its_own_status(site):
    job = site.python(
        """
        import os, sys, stepwatch
        stepwatch.start(schedule="")
        list(stepwatch.steps(range(6)))
        if (child := os.fork()) == 0:
            sys.exit(5)
        print("child ended with", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        """
    )
    assert "child ended with 5" in job.ends()


def test_a_spawned_rank_that_raises_is_dead(site):
    job = site.python(
        """
        import torch, stepwatch

        def train(rank):
            stepwatch.start()
            raise KeyError

        if __name__ == "__main__":
            torch.multiprocessing.spawn(train)
        """
    )
    job.ends(1)
    assert site.status()["ranks"][0]["state"] == "dead"
