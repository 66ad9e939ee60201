"""The steps and regions that `stepwatch run` finds in unedited training loops."""

import sys

import pytest

from support.forked_programs import run_forked
from support.plain_loops import counts, elapsed, script

LOOPS = {
    "accumulation, with a scheduler": (
        """
        optimizer = torch.optim.AdamW(model.parameters())
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        for index, x in enumerate(loader):
            model(x).sum().backward()
            if index % 3 == 2:
                optimizer.step(); scheduler.step(); optimizer.zero_grad()
        pickle.dumps(copy.deepcopy((model, optimizer)))
        if hasattr(torch.jit, "script"):
            torch.jit.script(model)
        """,
        {"steps": 4, "data": 12, "forward": 12, "backward": 12, "optimizer": 4},
    ),
    "two optimizers, one a subclass, and one unused": (
        """
        class Mine(torch.optim.SGD):
            def step(self):
                return super().step()
        first, second = torch.optim.SGD(model[0].parameters()), Mine(model[1].parameters())
        unused = torch.optim.Adam(model.parameters())
        for x in loader:
            model(x).sum().backward()
            first.step()
            model(x).sum().backward()
            second.step()
        """,
        {"steps": 12, "data": 12, "forward": 24, "backward": 24, "optimizer": 24},
    ),
    "a scaler that skips steps": (
        """
        optimizer, scaler = torch.optim.SGD(model.parameters()), torch.amp.GradScaler("cpu")
        for index, x in enumerate(loader):
            optimizer.zero_grad()
            scaler.scale(model(x).sum() * (float("inf") if index % 2 else 1)).backward()
            scaler.step(optimizer); scaler.update()
        """,
        {"steps": 12, "data": 12, "forward": 12, "backward": 12, "optimizer": 12},
    ),
    "an optimizer for each parameter, stepped in backward": (
        """
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(lambda p, own=torch.optim.SGD([parameter]): own.step())
        for x in loader:
            model(x).sum().backward()
        """,
        {"steps": 12, "data": 12, "forward": 12, "backward": 12},
    ),
    "a closure, and no loader": (
        """
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(5):
            optimizer.step(lambda: model(torch.ones(8)).sum().backward())
        """,
        {"steps": 5, "forward": 5, "backward": 5, "optimizer": 5},
    ),
    "lazy regularisation": (
        """
        first, second = torch.optim.SGD(model[0].parameters()), torch.optim.SGD(model[1].parameters())
        for index, x in enumerate(loader):
            for optimizer in (first, second):
                for _ in range(1 if index % 4 else 2):
                    optimizer.step()
        """,
        {"steps": 12, "data": 12, "optimizer": 30},
    ),
    "an unpickled optimizer, and a new optimizer of the input in each step": (
        """
        import subprocess, sys
        make = "import torch; m = torch.nn.Linear(8, 1); torch.save((m, torch.optim.SGD(m.parameters())), 'all.pt')"
        subprocess.run([sys.executable, "-c", make], check=True)
        model, optimizer = torch.load("all.pt", weights_only=False)
        for x in loader:
            inner = torch.optim.SGD([x.requires_grad_()])
            inner.step(); inner.step()
            model(x).sum().backward()
            optimizer.step()
        """,
        {"steps": 12, "data": 12, "forward": 12, "backward": 12, "optimizer": 12},
    ),
    "a prefetching thread, then training on another thread": (
        """
        from concurrent.futures import ThreadPoolExecutor
        optimizer, pool = torch.optim.SGD(model.parameters()), ThreadPoolExecutor(1)
        batches = pool.submit(list, loader).result()
        train = lambda: [optimizer.step() for _ in batches]
        train(); pool.submit(train).result(); train()
        """,
        {"steps": 36, "optimizer": 36},
    ),
    "an averaged copy is evaluated, and fetches are without gradients": (
        """
        optimizer, averaged = torch.optim.SGD(model.parameters()), copy.deepcopy(model).eval()
        for epoch in range(2):
            batches = iter(loader)
            for _ in range(6):
                with torch.no_grad():
                    x = next(batches)
                model.train()(x).sum().backward()
                optimizer.step()
                model.eval()
            for x in DataLoader(torch.ones(9, 8)):
                averaged(x)
        """,
        {"steps": 12, "data": 12, "forward": 12, "backward": 12, "optimizer": 12, "eval": 2},
    ),
    "its own steps, regions and counts": (
        """
        import stepwatch
        optimizer = torch.optim.SGD(model.parameters())
        for x in loader:
            with stepwatch.step():
                for _ in range(2):
                    with stepwatch.region("forward"):
                        loss = model(x).sum()
                    loss.backward()
                    optimizer.step()
        """,
        {"steps": 12, "data": 12, "forward": 24, "backward": 24, "optimizer": 24},
    ),
    "its own start and steps()": (
        """
        import stepwatch
        optimizer = torch.optim.SGD(model.parameters())
        with stepwatch.start():
            for x in stepwatch.steps(loader):
                model(x).sum().backward()
                optimizer.step()
        optimizer.step()
        """,
        {"steps": 12, "data": 12, "forward": 12, "backward": 12, "optimizer": 12},
    ),
}


def test_counts_are_exact(site):
    outcomes = run_forked(site, {name: script(loop) for name, (loop, _) in LOOPS.items()}, wrapped=True)
    found = {name: (outcome.status, outcome.calls, outcome.warnings) for name, outcome in outcomes.items()}
    assert found == {name: (0, expected, []) for name, (_, expected) in LOOPS.items()}


def test_loader_delay_is_data_while_evaluation_and_checkpoints_leave_the_step(site):
    job = site.run(
        script(
            """
            def slowly(seconds):
                return lambda rows: time.sleep(seconds) or {"input_ids": torch.stack(rows)}

            class Slow:
                def __reduce__(self):
                    return time.sleep(1) or (int, ())

            train = DataLoader(torch.randn(12, 8), batch_size=4, collate_fn=slowly(0.1))
            validation = DataLoader(torch.randn(8, 8), batch_size=4, collate_fn=slowly(0.5))
            optimizer = torch.optim.SGD(model.parameters())
            start_timer()
            for epoch in range(2):
                model.train()
                for batch in train:
                    model(batch["input_ids"]).sum().backward()
                    optimizer.step()
                model.eval()
                for batch in validation:
                    with torch.no_grad():
                        model(batch["input_ids"])
                if epoch == 0:
                    torch.save(Slow(), "checkpoint.pt")
            """
        ),
        STEPWATCH_SCHEDULE="start_step=5 steps=9",
    )
    assert "6 steps in" in job.ends()
    assert counts(site) == {
        "steps": 6,
        "data": 6,
        "forward": 6,
        "backward": 6,
        "optimizer": 6,
        "eval": 2,
        "checkpoint": 1,
    }
    scrape = site.scrape()
    assert 0.6 <= scrape("region_seconds_total", region="data") <= scrape("step_seconds_total")
    outside_steps = sum(scrape("region_seconds_total", region=name) for name in ("eval", "checkpoint"))
    assert scrape("step_seconds_total") + outside_steps <= elapsed(site)
    assert scrape("region_seconds_total", region="eval") >= 2
    assert (scrape("tokens_total"), scrape("samples_total")) == (192, 24)
    (capture,) = site.captures()
    assert (capture.traced_steps(), capture.names().count("backward")) == ([5, 6], 2)


def test_python_dash_m_is_followed_too_and_a_process_that_only_makes_an_optimizer_is_not_a_rank(site):
    (site.folder / "trainer.py").write_text(
        script(
            """
            optimizer = torch.optim.SGD(model.parameters())

            def train(rank):
                for x in loader:
                    model(x).sum().backward()
                    optimizer.step()

            if __name__ == "__main__":
                torch.multiprocessing.spawn(train)
            """
        )
    )
    job = site.command("run", "--", sys.executable, "-m", "trainer")
    job.ends()
    assert (len(list(site.runtime.glob("*.segment"))), counts(site)["steps"], job.warnings) == (1, 12, [])


@pytest.mark.skipif(sys.version_info >= (3, 15), reason="dill 0.4 cannot pickle a function on Python 3.15")
def test_tracing_and_pickling_see_no_hook(site):
    source = script(
        """
        import dill, subprocess, sys

        class Net(nn.Module):
            def forward(self, x):
                return self.layers(x)

        net = Net()
        net.layers = model
        linear = nn.Linear(8, 8)
        optimizers = [torch.optim.SGD(each.parameters()) for each in (net, linear)]
        net(torch.ones(8)).sum().backward()
        print("result", [node.op for node in torch.fx.symbolic_trace(model).graph.nodes])
        assert pickle.loads(pickle.dumps(torch.save)) is torch.save
        saved = dill.dumps(net)
        assert b"stepwatch.integrations" not in saved
        load = "import dill, sys, torch; sys.modules['stepwatch'] = None; dill.load(sys.stdin.buffer)(torch.ones(8))"
        subprocess.run([sys.executable, "-E", "-c", load], input=saved, check=True)
        """
    )
    job = site.run(source)
    assert f"result {['placeholder', *['call_module'] * 3, 'output']}" in job.ends()
    assert job.warnings == []


def test_setting_up_the_next_fold_and_idling_after_evaluation_count_as_neither_step_nor_eval(site):
    site.run(
        script(
            """
            for fold in range(2):
                time.sleep(1.5)
                model = nn.Linear(8, 1)
                optimizer = torch.optim.SGD(model.parameters())
                start_timer()
                for x in loader:
                    model(x).sum().backward()
                    optimizer.step()
                with torch.no_grad():
                    model.eval()(x)
            time.sleep(1.5)
            """
        )
    ).ends()
    scrape = site.scrape()
    assert (scrape("steps_total"), scrape("region_calls_total", region="eval")) == (24, 2)
    assert scrape("step_seconds_total") + scrape("region_seconds_total", region="eval") <= elapsed(site) - 2 * 1.5
