"""What `stepwatch run` wraps behaves as it does without stepwatch."""

import textwrap

import torch

from support.forked_programs import differences, run_forked

SET_UP = """
import copy, inspect, io, pickle, warnings, torch
from torch import nn
from torch.utils.data import DataLoader
torch.manual_seed(0)

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        return self.layer(x).tanh()

def train(model, optimizer=None, call=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1)
    for x in DataLoader(torch.randn(6, 4), batch_size=2):
        loss = (call or model)(x).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    print("loss", loss.item())
    return optimizer
"""

# Each calls `train` once.
PROGRAMS = {
    "mixins, diamonds and later subclasses": """
        class Residual(nn.Module):
            def __call__(self, x):
                return x + super().__call__(x)

        class Block(nn.Sequential, Residual):
            pass

        train(nn.Sequential(Block(nn.Linear(4, 4), nn.Tanh()), nn.Linear(4, 4)))

        class Doubling(nn.Module):
            def _call_impl(self, x):
                return 2 * super()._call_impl(x)

        class Later(nn.Sequential, Doubling, Residual):
            pass

        print(Later(nn.Tanh())(torch.ones(1)))
    """,
    "an optimizer that inherits its step": """
        torch.optim.SGD([torch.ones(1)])

        class Inherits(torch.optim.SGD):
            pass

        class Logs(torch.optim.SGD):
            def step(self):
                print("logged")
                return super().step()

        model = Net()
        train(model, Inherits(model.parameters(), 0.1))
        print("step" in vars(Inherits), type("Both", (Inherits, Logs), {}).step is Logs.step)
    """,
    "a __call__ that runs forward itself": """
        class Direct(Net):
            def __call__(self, x, scale=2):
                warnings.warn("blames the caller", stacklevel=2)
                return scale * self.forward(x)

        train(Direct())
        print(inspect.signature(Direct.__call__), inspect.getsource(Direct.__call__))
    """,
    "introspection": """
        from torch import save
        from torch.autograd import backward

        model = Net()
        optimizer = train(model)
        print("__call__" in vars(Net), Net.__call__ is nn.Module.__call__, list(vars(model)), dir(model))
        print("__call__" in vars(nn.parallel.DistributedDataParallel), list(vars(optimizer)))
        print(save is torch.save is torch.serialization.save, backward is torch.autograd.backward)
        for each in (save, backward, model.__call__, optimizer.step, torch.amp.GradScaler.step, torch.optim.Optimizer):
            print(each.__module__, each.__qualname__, inspect.signature(each), len(inspect.getsource(each)))
        print(torch.optim.SGD.step.__wrapped__.__code__.co_name, sorted(vars(torch.optim.SGD.step)))
        print(vars(torch.__loader__).keys(), pickle.loads(pickle.dumps(save)) is save)
    """,
    "warnings and tracebacks": """
        import traceback

        class TooLong(torch.utils.data.IterableDataset):
            def __len__(self):
                return 0

            def __iter__(self):
                yield 1

            def __repr__(self):
                return "TooLong"

        model = Net()
        optimizer = train(model, torch.optim.SGD([*model.parameters(), model.layer.bias], 0.1))
        loader = DataLoader(TooLong())
        print(len(loader), list(loader))
        try:
            torch.save(1, "no/such/folder")
        except RuntimeError:
            traceback.print_exc()
        try:
            torch.optim.SGD([])
        except ValueError:
            traceback.print_exc()
    """,
    "learning-rate schedulers": """
        model = Net()
        optimizer = torch.optim.Adam(model.parameters())
        early = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        early.step()
        train(model, optimizer)
        torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5).step()
        print(optimizer.param_groups[0]["lr"])
    """,
    "TorchScript": """
        model = Net()
        train(model)

        @torch.jit.script
        def differentiate_and_save(x: torch.Tensor) -> torch.Tensor:
            torch.autograd.backward(x * x)
            torch.save(x, "saved.pt")
            return x

        print(differentiate_and_save.code, torch.jit.script(model).code, torch.jit.trace(model, torch.ones(4)).code)
    """,
    "fx and export": """
        model = Net()
        traced = torch.fx.symbolic_trace(nn.Sequential(model))
        train(traced)
        traced.recompile()
        print(copy.deepcopy(traced).code, torch.fx.symbolic_trace(nn.Sequential(traced)).code)
        for strict in (False, True):
            print(torch.export.export(traced, (torch.ones(4),), strict=strict).graph)
    """,
    "__torch_function__ tables": """
        HANDLED = {torch.autograd.backward: "backward", torch.Tensor.backward: "Tensor.backward"}

        class Spy(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, function, types, args=(), kwargs=None):
                print(HANDLED.get(function, ""), end="")
                return function(*args, **(kwargs or {}))

        def with_gradient_penalty(x):
            y = model(x).sum()
            return y + torch.autograd.grad(y, model.layer.bias, create_graph=True)[0]

        model = Net()
        with Spy():
            train(model, call=with_gradient_penalty)
        print(torch.autograd.backward in HANDLED, torch.save in torch.overrides.get_ignored_functions())
    """,
    "pickling and copying": """
        import dill, sys
        model = Net()
        optimizer = train(model)
        pair = (model, optimizer)
        for loaded, _ in (copy.deepcopy(pair), pickle.loads(pickle.dumps(pair))):
            print(loaded(torch.ones(4)), list(vars(loaded)))
        if sys.version_info < (3, 15):  # where dill 0.4 can pickle a function
            print(dill.copy(model, recurse=True, ignore=True)(torch.ones(4)))
        torch.utils.swap_tensors(model.layer.bias, nn.Parameter(torch.ones(4)))
    """,
    "Module.compile before the optimizer": """
        model = Net()
        model.compile(backend=lambda graph, inputs: print(graph.code) or graph, fullgraph=True)
        train(model)
    """,
    "Module.compile after the optimizer": """
        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        model.compile(backend=lambda graph, inputs: print(graph.code) or graph, fullgraph=True)
        train(model, optimizer)
    """,
    "a compiled container with a hook": """
        model = nn.Sequential(Net(), nn.Sequential(nn.Tanh()))
        model.register_forward_hook(lambda module, args, output: 2 * output)
        train(torch.compile(model, backend=lambda graph, inputs: print(graph.code) or graph, fullgraph=True))
    """,
}
if not hasattr(torch.jit, "script"):
    del PROGRAMS["TorchScript"]


def test_programs_that_look_closely_at_torch_see_no_difference_and_are_still_counted(site):
    programs = {name: SET_UP + textwrap.dedent(source) for name, source in PROGRAMS.items()}
    plain = run_forked(site, programs, wrapped=False, compiles=True)
    wrapped = run_forked(site, programs, wrapped=True, compiles=True)
    assert {name: outcome for name, outcome in plain.items() if outcome.status} == {}
    assert differences(plain, wrapped) == {}
    assert all(outcome.calls["forward"] >= 3 for outcome in wrapped.values())  # tracing calls the model too
    counted = ("steps", "backward", "optimizer")
    found = {name: ([outcome.calls.get(key) for key in counted], outcome.warnings) for name, outcome in wrapped.items()}
    assert found == {name: ([3, 3, 3], []) for name in programs}


def test_a_target_module_that_is_imported_before_torch_does_not_break_attaching(site):
    (site.folder / "safetensors").mkdir()
    (site.folder / "safetensors/__init__.py").touch()
    (site.folder / "safetensors/torch.py").touch()
    job = site.run("import safetensors.torch, torch; step = torch.optim.SGD([torch.ones(1)]).step; step(); step()")
    assert "2 steps in" in job.ends()
    assert job.warnings == []


def test_one_optimizer_per_parameter_costs_work_in_proportion_to_the_parameters(site):
    source = """
        import itertools, sys, torch

        def count_calls(function):
            calls = itertools.count()
            sys.setprofile(lambda *_: next(calls))
            function()
            sys.setprofile(None)
            return next(calls)

        def make_optimizers(parameters):
            for parameter in parameters:
                own = torch.optim.SGD([parameter], 0.0)
                parameter.register_post_accumulate_grad_hook(lambda _, own=own: own.step())

        def train():
            model(torch.ones(1)).backward()

        model = torch.nn.Sequential(*(torch.nn.Linear(1, 1) for _ in range({layers})))
        first, *others = model.parameters()
        make_optimizers([first])  # this one pays for the imports and the search for the model
        set_up = count_calls(lambda: make_optimizers(others))
        train()
        print(set_up, count_calls(train))
    """
    outcomes = run_forked(site, {layers: source.format(layers=layers) for layers in (50, 200)}, wrapped=True)
    small, large = (map(int, outcome.stdout.split()) for outcome in outcomes.values())
    growth = [more / fewer for fewer, more in zip(small, large, strict=True)]
    assert len(growth) == 2
    assert max(growth) < 4.5
    assert [outcome.calls["steps"] for outcome in outcomes.values()] == [2, 2]
