"""The capture signal in a job that calls `stepwatch.start()`."""

import os
import signal

import pytest

from support.site import LOOP


def test_usr1_gives_a_three_step_trace_and_the_job_continues(site):
    job = site.fork(LOOP)
    site.stepping()
    os.kill(job.pid, signal.SIGUSR1)
    (capture,) = site.captures(1)
    assert len(capture.traced_steps()) == capture.names().count("forward") == 3
    site.stepping(steps=capture["steps"][-1] + 5)
    site.stop_jobs()
    assert str(capture.folder) in job.ends()
    assert job.warnings == []


def test_the_signal_is_harmless_while_the_job_shuts_down(site):
    job = site.python(
        """
        import atexit, os, signal

        class AtTheVeryEnd:
            def __del__(self, kill=os.kill, pid=os.getpid(), number=int(signal.SIGUSR1)):
                kill(pid, number)

        last = AtTheVeryEnd()
        atexit.register(signal.raise_signal, signal.SIGUSR1)
        import stepwatch
        stepwatch.start()
        """
    )
    job.ends()


@pytest.mark.parametrize(
    ("handler", "expected_output"),
    [
        ("signal.signal(signal.SIGUSR1, lambda *_: print('own handler ran'))", "own handler ran"),
        ("faulthandler.register(signal.SIGUSR1)", "most recent call first"),
    ],
)
def test_another_handler_is_left_alone_with_a_pointer_to_the_trigger_file(site, handler, expected_output):
    job = site.fork(
        f"""
        import faulthandler, signal, stepwatch
        {handler}
        stepwatch.start()
        for _ in stepwatch.steps(range(9)):
            signal.raise_signal(signal.SIGUSR1)
        """
    )
    assert expected_output in job.ends()
    assert [str(site.trigger) in warning for warning in job.warnings] == [True]
    assert ("kill -USR1" in job.output, site.captures()) == (False, [])


@pytest.mark.parametrize("requeue", [True, False])
def test_under_slurm_a_trainer_finds_the_signal_free_and_may_take_it_for_requeueing(site, requeue):
    job = site.fork(
        f"""
        import signal, stepwatch
        stepwatch.start()
        assert signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL
        if {requeue}:
            signal.signal(signal.SIGUSR1, lambda *_: print("requeued"))
        for step in stepwatch.steps(range(9)):
            if step == 0:
                signal.raise_signal(signal.SIGUSR1)
        """,
        SLURM_JOB_ID="7",
    )
    assert ("requeued" in job.ends(), len(site.captures())) == (requeue, 0 if requeue else 1)


def test_start_on_another_thread_works_without_the_signal(site):
    job = site.fork(
        """
        import threading, stepwatch

        def train():
            stepwatch.start(schedule="")
            for _ in stepwatch.steps(range(9)):
                pass

        thread = threading.Thread(target=train)
        thread.start()
        thread.join()
        """
    )
    job.ends()
    assert ["only the main thread" in warning for warning in job.warnings] == [True]
    assert site.captures()[0].traced_steps() == [2, 3, 4]
