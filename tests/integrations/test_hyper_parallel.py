"""The hyper-parallel integration. It runs on a stand-in, because hyper-parallel cannot be installed as a package."""

import json

import pytest

from support.site import ROOT

CALLS = {"data": 16, "forward": 16, "backward": 16, "optimizer": 8, "eval": 2, "checkpoint": 2}
TRAIN = """
    import json, sys, time
    from hyper_parallel.trainer.base import BaseTrainer
    from hyper_parallel.trainer.config.parser import parse_training_args
    from hyper_parallel.trainer.text_trainer import TextTrainer, VLMTrainer

    trainer = globals()[sys.argv[2]](parse_training_args())
    base = getattr(trainer, "base", trainer)
    if "callback" in sys.argv:
        from stepwatch.integrations.hyper_parallel import StepwatchCallback
        base._callbacks.append(StepwatchCallback(trainer, log_summary=True))
    before = dict(vars(base))
    began = time.monotonic()
    trainer.train()
    ending = {"seconds": time.monotonic() - began, "last": getattr(base, "step_env_metrics", None)}
    patched = [name for name, value in vars(base).items() if callable(value) and before.get(name) is not value]
    with open(f"result-{base.global_rank}.json", "w") as file:
        json.dump({"steps": base.state.global_step, "logged": base.logged, "patched": patched} | ending, file)
"""


@pytest.fixture(autouse=True)
def _stand_in(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/trainers/hyper_parallel/stand_in"))


def result(site, job, warnings=0):
    job.ends()
    assert len(job.warnings) == warnings, job.output
    return json.loads((site.folder / "result-0.json").read_text())


def train(site, *words, trainer="TextTrainer", warnings=0, **config):
    return result(site, site.fork(TRAIN, json.dumps(config), trainer, *words), warnings)


def calls(scrape, **labels):
    return {sample.labels["region"]: sample.value for sample in scrape.all("region_calls_total", **labels)}


def losses(trained):
    return [metrics["training/total_loss"] for metrics in trained["logged"]]


@pytest.mark.parametrize(("trainer", "fetches"), [("TextTrainer", 16), ("VLMTrainer", 16), ("BaseTrainer", 8)])
def test_each_trainer_gets_exact_steps_regions_and_tokens(site, trainer, fetches):
    without = train(site, trainer=trainer)
    trained = train(site, "callback", trainer=trainer, eval_seconds=1, shuffle_seconds=0.3)
    scrape = site.scrape()
    assert (losses(trained), trained["patched"]) == (losses(without), [])
    assert scrape("steps_total") == scrape("step_number") == trained["steps"] == 8
    assert calls(scrape) == CALLS | {"data": fetches}
    assert (scrape("tokens_total"), scrape("samples_total")) == (256, 32)
    # Training batches take 0.32 s to load in all, two shuffles 0.6 s, and evaluation 2 s.
    assert 0.92 <= scrape("region_seconds_total", region="data") <= scrape("step_seconds_total")
    assert scrape("region_seconds_total", region="eval") >= 2
    assert scrape("step_seconds_total") + scrape("region_seconds_total", region="eval") <= trained["seconds"]
    assert ["stepwatch/steps" in metrics for metrics in trained["logged"]] == [True] * 4
    assert scrape.gauges() == {"loss": trained["last"]["training/total_loss"], "learning_rate": 0.1}
    assert site.captures() == []


def test_a_resumed_job_keeps_its_step_numbers_and_counts_the_window_from_its_start(site):
    train(site)
    train(site, "callback", restore_from=4, profiler={"start_step": 3, "stop_step": 10})
    assert [site.scrape()(name) for name in ("steps_total", "step_number")] == [4, 8]
    assert [(each["outcome"], each["steps"]) for each in site.captures()] == [("partial", [7, 8])]


@pytest.mark.parametrize(
    ("config", "steps", "options"),
    [
        (
            {"profiler": {"start_step": 1, "stop_step": 2, "memory": True, "level": 2, "data_simplification": True}},
            [1, 2],
            {"memory": True, "npu_level": 2, "npu_simplify": True},
        ),
        (
            {"profiler": {"start_step": 8, "stop_step": 8, "warmup_steps": 3, "analysis": {"async_mode": False}}},
            [8],
            {"warmup": 3, "npu_async": False},
        ),
        (
            {"profiling": {"start_step": 4, "end_step": 6, "record_shapes": True, "with_stack": True}},
            [4, 5],
            {"memory": False, "shapes": True, "stacks": True},
        ),
    ],
    ids=["profiler", "profiler with analysis", "profiling"],
)
def test_the_profiler_config_becomes_a_capture_in_place_of_its_own(site, config, steps, options):
    train(site, "callback", **config)
    (capture,) = site.captures()
    assert (capture["outcome"], capture.traced_steps()) == ("ok", steps)
    assert capture["request"].items() >= options.items()
    assert not (site.folder / "own-trace.json").exists()


@pytest.mark.parametrize(("enabled", "options"), [("0", {}), ("1", {"mstx": True}), ("1", {"stop_step": 10**6})])
def test_its_own_profiler_stays_where_stepwatch_cannot_take_its_place(site, monkeypatch, enabled, options):
    monkeypatch.setenv("STEPWATCH_ENABLED", enabled)
    assert train(site, "callback", profiler=options, warnings=int(enabled))["steps"] == 8
    assert ((site.folder / "own-trace.json").exists(), site.captures()) == (True, [])


@pytest.mark.parametrize(
    ("parallel", "options", "chosen"),
    [
        ("tp", {"rank_ids": [1]}, [1]),
        ("cp", {}, [0, 1]),
        ("pp", {"rank_ids": [0], "pipeline_stage_leaders": True}, [0, 1]),
    ],
)
def test_two_ranks_give_their_topology_and_count_each_batch_once(site, parallel, options, chosen):
    config = json.dumps({"parallel": parallel, "profiler": {"start_step": 2, "stop_step": 2, **options}})
    result(site, site.torchrun(TRAIN, 2, config, "TextTrainer", "callback"))
    scrape = site.scrape()
    assert [sum(sample.value for sample in scrape.all(name)) for name in ("tokens_total", "samples_total")] == [256, 32]
    assert [each.trace["stepwatch"]["coordinates"][parallel] for each in site.captures()] == chosen
    assert bool(calls(scrape, rank=0).get("forward")) == (parallel != "pp")


def test_a_trigger_yields_a_trace(site):
    job = site.fork(TRAIN, '{"train_iters": 1000000}', "TextTrainer", "callback")
    site.stepping()
    site.trigger.write_text("steps=2\n")
    (capture,) = site.captures(1)
    site.stop_jobs()
    assert result(site, job)["steps"] == site.scrape()("steps_total")
    assert [capture.names().count(name) for name in ("forward", "backward", "optimizer")] == [4, 4, 2]


@pytest.mark.parametrize(
    "words",
    [
        ["BaseTrainer"],
        ["BaseTrainer", "callback"],
        ["TextTrainer"],
        ["TextTrainer", "callback"],
    ],
    ids=" ".join,
)
def test_stepwatch_run_attaches_by_itself_and_counts_nothing_twice(site, words):
    result(site, site.run(TRAIN, '{"profiler": {"stop_step": 1}}', *words))
    scrape = site.scrape()
    assert (scrape("steps_total"), scrape("tokens_total")) == (8, 256)
    assert calls(scrape) == CALLS | ({"data": 8} if "BaseTrainer" in words else {})
    assert (site.folder / "own-trace.json").exists() == ("callback" not in words)


def test_a_loop_that_never_calls_on_train_begin_is_counted(site):
    source = """
        from types import SimpleNamespace
        from stepwatch.integrations.hyper_parallel import StepwatchCallback

        state, callback = SimpleNamespace(global_step=40), StepwatchCallback(SimpleNamespace())
        for _ in range(3):
            callback.on_step_begin(state)
            state.global_step += 1
            callback.on_step_end(state, loss=0.0)
        callback.on_train_end(state)
    """
    site.fork(source).ends()
    assert [site.scrape()(name) for name in ("steps_total", "step_number")] == [3, 43]


def test_the_example_runs(site):
    site.fork(ROOT / "examples/hyper_parallel_trainer.py", "{}").ends()
    assert calls(site.scrape()) == CALLS
