"""Compiled and distributed loops give the same results under `stepwatch run`, and are counted exactly."""

import re

import pytest

from support.plain_loops import SET_UP, counts
from support.site import needs_cpu_fsdp2

COMPILED = """
from torch._dynamo.utils import counters
graphs = []
def compile(thing, **options):
    return torch.compile(thing, backend=lambda graph, inputs: graphs.append(graph) or graph, **options)

class Plain(torch.optim.Optimizer):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data.add_(parameter.grad, alpha=-0.01)

optimizer = {optimizer}
def train(x):
    loss = model(x).sum()
    loss.backward()
    update()
    return loss
update = optimizer.step
{compiling}
for x in loader:
    loss = train(x)
print("result", loss.item(), len(graphs), sum(counters["graph_break"].values()))
"""
ADAM = "torch.optim.Adam(model.parameters())"


@pytest.mark.parametrize(
    ("optimizer", "compiling", "regions"),
    [
        (
            ADAM,
            "model = compile(model, fullgraph=True); update = compile(optimizer.step)",
            ("forward", "backward", "optimizer"),
        ),
        (ADAM, "train = compile(train)", ("backward", "optimizer")),
        (
            "Plain(model.parameters(), {})",
            "update = compile(lambda: optimizer.step(), fullgraph=True)",
            ("forward", "backward"),
        ),
    ],
    ids=["model and optimizer", "whole step", "optimizer in one graph"],
)
def test_compiled_code_keeps_its_graphs_and_its_loss_and_steps_are_exact(site, optimizer, compiling, regions):
    source = SET_UP + COMPILED.format(optimizer=optimizer, compiling=compiling)
    jobs = site.fork(source), site.run(source, STEPWATCH_SCHEDULE="start_step=6")
    without, under = (re.search("result .*", job.ends())[0] for job in jobs)
    assert under == without
    assert counts(site) == dict.fromkeys(("steps", "data", *regions), 12)
    assert site.captures()[0].traced_steps() == [6, 7, 8]


DISTRIBUTED = """
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer
dist.init_process_group("gloo")
{wrapping}
rows = [{{"input_ids": row}} for row in torch.randn(48, 8)]
sampler = torch.utils.data.DistributedSampler(rows, **{sharing})
one_worker = dict(num_workers=1, multiprocessing_context="fork")
for index, batch in enumerate(DataLoader(rows, batch_size=2, sampler=sampler, **one_worker)):
    loss = model(batch["input_ids"]).square().mean()
    loss.backward()
    if index % 2:
        optimizer.step(); optimizer.zero_grad()
if dist.get_rank() == 0:
    print("result", loss.item())
dist.barrier()
dist.destroy_process_group()
"""
DDP = "model = nn.parallel.DistributedDataParallel(model)"
FSDP = "from torch.distributed.fsdp import fully_shard; fully_shard(model[0]); fully_shard(model)"


@pytest.mark.parametrize(
    ("wrapping", "sharing", "steps"),
    [
        (f"optimizer = {ADAM}; {DDP}", {}, 6),
        (
            f"{DDP}; optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)",
            {"num_replicas": 1, "rank": 0},
            12,
        ),
        pytest.param(f"{FSDP}; optimizer = {ADAM}", {}, 6, marks=needs_cpu_fsdp2),
    ],
    ids=["DDP", "ZeRO, both ranks on the same batches", "FSDP2"],
)
def test_an_unedited_torchrun_script_has_exact_counts_and_the_same_loss(site, wrapping, sharing, steps):
    path = site.script(SET_UP + DISTRIBUTED.format(wrapping=wrapping, sharing=sharing))
    without = re.search("result .*", site.torchrun(path, 2).ends())[0]
    job = site.command("run", "--run", "flagged", "--", *site.torchrun_command(2), path)
    assert without in job.ends()
    assert [(rank["run"], rank["rank"]) for rank in site.status()["ranks"]] == [("flagged", 0), ("flagged", 1)]
    for rank in (0, 1):
        passes = dict.fromkeys(("data", "forward", "backward"), 2 * steps)
        assert counts(site, rank=rank) == {"steps": steps, "optimizer": steps, **passes}
    assert (sum(sample.value for sample in site.scrape().all("tokens_total")), job.warnings) == (48 * 8, [])
