"""One rank of a training job into which faults can be injected. Its argument is a JSON object of options.

The model is real but small. Most of a step is sleep, which leaves the CPU free as an accelerator would, so the job
can have more ranks than the machine has cores. With `"compute": true` it multiplies matrices instead.
"""

import gc
import json
import os
import random
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import stepwatch

OPTIONS = json.loads(sys.argv[1])
RANK = int(os.environ["RANK"])
SHARES = {"data": 0.03, "forward": 0.3, "backward": 0.55, "optimizer": 0.12}
MICRO_BATCHES = OPTIONS.get("accumulate", 1)
rng = random.Random(OPTIONS.get("seed", 0) * 100 + RANK)


class Faults:
    """Reads the current fault from `fault.json`, and writes `struck-ID.json` when that fault first takes effect."""

    def __init__(self):
        self.fault, self.step, self.scale, self._struck = {}, 0, 1.0, None

    def read(self):
        path = Path("fault.json")
        fault = json.loads(path.read_text()) if path.exists() else {}
        self.fault = fault if RANK in fault.get("ranks", ()) else {}

    def applies(self, kind):
        if self.fault.get("kind") != kind:
            return False
        if self._struck != self.fault["id"]:
            self._struck = self.fault["id"]
            Path(f".struck-{RANK}").write_text(json.dumps({"step": self.step, "at": time.monotonic()}))
            os.replace(f".struck-{RANK}", f"struck-{self._struck}.json")
        return True

    def wait_until_cleared(self):
        fault = self.fault
        while self.fault == fault:
            time.sleep(0.1)
            self.read()


faults = Faults()
matrix = torch.randn(96, 96)


def spend(region):
    calls = 1 if region == "optimizer" else MICRO_BATCHES
    seconds = OPTIONS.get("step_s", 0.04) * SHARES[region] / calls * faults.scale
    seconds *= rng.lognormvariate(0, OPTIONS.get("noise", 0.03))
    if OPTIONS.get("compute"):
        for _ in range(round(seconds / 25e-6)):
            matrix @ matrix
    else:
        time.sleep(seconds)
    if faults.applies(region):
        time.sleep(faults.fault["seconds"] / calls)


class Work(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        spend("forward")
        return tensor.clone()

    @staticmethod
    def backward(ctx, gradient):
        spend("backward")
        return gradient


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        norm = nn.BatchNorm1d if OPTIONS.get("batch_norm") else nn.LayerNorm
        self.first, self.second = (nn.Sequential(nn.Linear(32, 32), norm(32), nn.ReLU()) for _ in range(2))
        self.head = nn.Linear(32, 1)

    def forward(self, batch):
        return self.head(self.second(Work.apply(self.first(batch)))).square().mean()


def loader():
    while True:
        length = rng.randint(8, 64) if OPTIONS.get("variable_lengths") else 36
        faults.scale = length / 36
        spend("data")
        if faults.applies("stuck_loader"):
            faults.wait_until_cleared()
        yield torch.randn(length, 32)


def parallel(model):
    if OPTIONS.get("parallel") != "fsdp":
        return nn.parallel.DistributedDataParallel(model)
    from torch.distributed.fsdp import fully_shard

    mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
    for part in (model.first, model.second, model):
        fully_shard(part, mesh=mesh)
    return model


def collect_garbage(seconds):
    """Run real garbage collections, over the lists that `main` keeps alive."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        gc.collect(2)


def main():
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    metrics = dist.new_group()
    model = stepwatch.watch(parallel(Model()))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    gc.collect()
    gc.freeze()  # so that only `garbage` decides how long a collection takes
    garbage = [[index] for index in range(100_000)]
    stepwatch.start()
    batches = iter(stepwatch.batches(loader()))
    while True:
        faults.step += 1
        faults.read()
        with stepwatch.step():
            for micro in range(MICRO_BATCHES):
                batch = next(batches)
                model.require_backward_grad_sync = micro == MICRO_BATCHES - 1
                with stepwatch.region("forward"):
                    if faults.applies("gc") and faults.step % faults.fault["every"] == 0:
                        collect_garbage(faults.fault["seconds"] * faults.fault["every"] / MICRO_BATCHES)
                    loss = model(batch)
                with stepwatch.region("backward"):
                    loss.backward()
                stepwatch.count(tokens=len(batch))
            with stepwatch.region("optimizer"):
                spend("optimizer")
                optimizer.step()
                optimizer.zero_grad()
            done = torch.tensor(float(faults.step >= OPTIONS.get("steps", 1e9) or os.path.exists("stop")))
            if not faults.applies("skip_collective"):
                dist.all_reduce(done, group=metrics)
        if (every := OPTIONS.get("pause_every")) and faults.step % every == 0:
            evaluating = faults.step // every % 2
            if evaluating or RANK == 0:  # the others wait for the checkpoint in their next step
                with stepwatch.region("eval" if evaluating else "checkpoint"):
                    time.sleep(OPTIONS["pause_s"])
        if done:
            break
    del garbage
    stepwatch.stop()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
