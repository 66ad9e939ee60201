"""Times DDP's wait for gradients, which happens in C++ at the end of the backward pass."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from stepwatch.accounting.layout import DATA_PARALLEL, LayoutFinder
from stepwatch.accounting.wait_audit import HIDDEN
from stepwatch.accounting.waits import WaitTimer
from stepwatch.torch_private import autograd_api, distributed_api

_MAX_OUTPUTS = 8

Protect = Callable[[Callable[..., Any]], Callable[..., Any]]


class BackwardWait:
    """DDP waits in an autograd callback that its last gradient queues.

    We queue one callback at the first gradient, which therefore runs before DDP's. That one queues another, which
    runs after DDP's.
    """

    def __init__(self, protect: Protect, on_new_model: Callable[[torch.nn.Module], None], finder: LayoutFinder) -> None:
        """`protect` guards a function, and passes it the current WaitTimer as its first argument."""
        self._on_new_model = on_new_model
        self._finder = finder
        self._models: weakref.WeakSet[Any] = weakref.WeakSet()
        self._backward_pass: int | None = None
        self._begin, self._end = protect(self._begin_wait), protect(self._end_wait)
        on_gradient = protect(self._on_gradient)

        def hook(gradients: object) -> None:
            if not is_dynamo_compiling():
                on_gradient()

        self.gradient_hook = hook

    def after_forward(self, waits: WaitTimer, ddp: Any, output: object) -> None:
        # A pipeline stage runs every forward pass under `no_sync`, and has DDP reduce in the last backward pass.
        if not (torch.is_grad_enabled() and (ddp.require_backward_grad_sync or self._finder.layout.microbatches)):
            return
        if distributed_api.reduces_in_compiled_code(ddp):
            waits.audit.give_up(HIDDEN)
        if ddp not in self._models:
            self._models.add(ddp)
            self._on_new_model(ddp)
            # Under reentrant checkpointing the last gradient may come from a nested pass, and DDP then waits there.
            if (first := next((each for each in ddp.parameters() if each.requires_grad), None)) is not None:
                torch.autograd.graph.get_gradient_edge(first).node.register_prehook(self.gradient_hook)
        nodes = [tensor.grad_fn for tensor in autograd_api.tensors_in(output) if tensor.grad_fn is not None]
        for node in nodes[:_MAX_OUTPUTS]:
            node.register_prehook(self.gradient_hook)

    def _on_gradient(self, waits: WaitTimer) -> None:
        if (current := autograd_api.backward_pass()) != self._backward_pass:
            self._backward_pass = current
            waits.audit.check(last=True)  # DDP's own collectives start now, and we will see the wait for them
            autograd_api.after_backward(self._begin)

    def _begin_wait(self, waits: WaitTimer) -> None:
        waits.drop(self)  # an exception in an earlier pass may have skipped the callback that ends its wait
        if waits.begin(self, group=DATA_PARALLEL):
            autograd_api.after_backward(self._end)

    def _end_wait(self, waits: WaitTimer) -> None:
        waits.end(self)
