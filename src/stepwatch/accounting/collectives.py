"""Hooks on the places where torch waits for other ranks: process groups, DDP, FSDP2 and functional collectives.

They go on the classes and into the dispatcher, so models pickle and copy as before. They stay for the life of the
process, and only call through while stepwatch is off or torch.compile traces them.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed
from torch.compiler import is_dynamo_compiling

from stepwatch.accounting.backward_wait import BackwardWait
from stepwatch.accounting.layout import DATA_PARALLEL, PIPELINE, LayoutFinder
from stepwatch.accounting.stream_waits import StreamWaits
from stepwatch.accounting.wait_audit import INTERNAL_ERROR
from stepwatch.accounting.waits import WaitTimer
from stepwatch.log import ErrorGuard
from stepwatch.torch_private import autograd_api, compiler_api, distributed_api, functional_api

Function = Callable[..., Any]

_MAX_UNWAITED = 4096  # a job need not wait for what it has launched


class CollectiveHooks:
    """The `_begin` methods return the WaitTimer if they have begun a wait, since another thread may call `stop()`."""

    def __init__(self) -> None:
        self.wanted = False  # the job or an integration has asked for waits to be measured
        self.saw_messages = False  # gloo counts sends and receives as collectives, so ranks' counts differ
        self.model_sizes: set[int] = set()  # ranks whose models differ are not compared
        self.finder = LayoutFinder()
        self._waits: WaitTimer | None = None
        self._hooked: set[tuple[type, str]] = set()
        self._has_kernels = False
        self._backward: BackwardWait | None = None
        self._modules_seen = 0
        self._last_group = ""  # of the latest call of a process group's method
        self._unwaited: dict[int, str] = {}  # each launch's group, by the id of its Work or the address of its result
        self._guard = ErrorGuard("waiting is no longer measured after an error ({error})", on_error=self._fail)

    @functools.cached_property
    def _streams(self) -> StreamWaits:
        return StreamWaits(self._protect, _replace)

    def watch(self, model: torch.nn.Module | None) -> None:
        self.wanted = True
        if model is not None:
            with self._guard:
                self._measure(model)

    def _measure(self, model: torch.nn.Module) -> None:
        self.model_sizes.add(sum(each.numel() for each in model.parameters() if not torch.nn.parameter.is_lazy(each)))
        self.finder.add_model(model)

    def attach(self, waits: WaitTimer) -> None:
        """Hook what exists by now. It is called repeatedly, since a process group or FSDP's import may come later."""
        if not self.wanted or (self._waits is waits and len(sys.modules) == self._modules_seen):
            return
        with self._guard:
            distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
            if not distributed or waits.audit.unmeasured_reason == INTERNAL_ERROR:
                return
            self._waits = waits
            if missing := distributed_api.missing_waiting_places():
                self._waits = None
                waits.audit.give_up(f"this torch has no {missing[0]}")
                return
            for owner, name, role in distributed_api.waiting_places():
                if (owner, name) not in self._hooked:
                    _replace(owner, name, self._wrap(role, getattr(owner, name)))
                    self._hooked.add((owner, name))
            # Without these kernels, the audit finds any functional collectives and says that they are not timed.
            if not self._has_kernels and functional_api.is_available():
                self._has_kernels = True
                for operator in functional_api.operators():
                    kernel = (self._make_wait_kernel if operator.role == "wait" else self._make_kernel)(operator)
                    functional_api.register(operator, compiler_api.never_compiled(kernel, callees=True))
            waits.audit.enable()
            self._modules_seen = len(sys.modules)

    def detach(self) -> None:
        self._waits = None
        self._unwaited.clear()

    def _fail(self, error: Exception) -> None:
        if waits := self._waits:
            self._waits = None
            waits.audit.give_up(INTERNAL_ERROR)
            waits.drop(waits.owner)

    def _guarded(self, action: Function) -> Function:
        return compiler_api.never_compiled(self._guard.wrap(action), callees=True)

    def _protect(self, action: Function) -> Function:
        """Guard `action`, and pass it the WaitTimer."""
        return self._guarded(lambda *args: None if (waits := self._waits) is None else action(waits, *args))

    def _own_timer(self) -> WaitTimer | None:
        """Return the WaitTimer, unless stepwatch is off or this thread's waits are not the training thread's."""
        if (waits := self._waits) is None or waits.is_training_thread():
            return waits
        waits.audit.record_other_thread()
        return None

    def _remember(self, launch: int, group: str) -> None:
        if len(self._unwaited) >= _MAX_UNWAITED:
            self._unwaited.clear()
        self._unwaited[launch] = group

    # Methods of torch's classes

    def _wrap(self, role: str, original: Function) -> Function:
        if role == "ddp_forward":
            if self._backward is None:
                self._backward = BackwardWait(self._protect, self._measure, self.finder)
                compiler_api.never_compiled(self._backward.gradient_hook, callees=True)
            return _call_after(original, self._protect(self._backward.after_forward))
        if role == "schedule":
            return _call_after(original, self._guarded(lambda schedule, result: self.finder.add_schedule(schedule)))
        methods: dict[str, tuple[Function, Function]] = {
            "collective": (self._begin_collective, self._end_launch),
            "message": (self._begin_message, self._end_launch),
            "end_of_batch": (self._begin_end_of_batch, self._end_launch),
            "work": (self._begin_work, WaitTimer.end),
            "data_parallel": (self._begin_data_parallel, WaitTimer.end),
            "fsdp": (self._begin_fsdp, WaitTimer.end),
            "unshard": (self._begin_unshard, WaitTimer.end),
        }
        begin_method, end_method = methods[role]
        begin, end = self._guarded(begin_method), self._guarded(end_method)
        is_launch = end_method is not WaitTimer.end

        def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or not (waits := begin(original, self, args)):
                return original(self, *args, **kwargs)
            work = None
            try:
                work = original(self, *args, **kwargs)
                return work
            finally:
                if is_launch:
                    end(waits, original, work)
                else:
                    end(waits, original)

        return wrapper

    def _begin_launch(self, owner: object, group: str, on_device: bool) -> WaitTimer | None:
        if (waits := self._own_timer()) is None or not waits.begin(owner, on_device, group):
            return None
        self._last_group = group
        return waits

    def _end_launch(self, waits: WaitTimer, owner: object, work: object) -> None:
        waits.end(owner)
        if work is not None:
            self._remember(id(work), self._last_group)

    def _begin_collective(self, owner: object, group: Any, args: tuple[Any, ...]) -> WaitTimer | None:
        # An asynchronous one is only launched here, perhaps on another stream as by PowerSGD, and waited for elsewhere.
        return self._begin_launch(owner, self.finder.label(group), not (args and getattr(args[-1], "asyncOp", False)))

    def _begin_message(self, owner: object, group: Any, args: tuple[Any, ...]) -> WaitTimer | None:
        self.saw_messages = True
        if waits := self._begin_launch(owner, PIPELINE, on_device=False):
            waits.audit.record_message()
        return waits

    def _begin_end_of_batch(self, owner: object, group: Any, args: tuple[Any, ...]) -> WaitTimer | None:
        """NCCL launches a batch of calls together, and returns one Work for all of them."""
        return self._begin_launch(owner, self._last_group, on_device=True)

    def _begin_work(self, owner: object, work: object, args: tuple[Any, ...]) -> WaitTimer | None:
        waits = self._own_timer()
        return waits if waits and waits.begin(owner, True, self._unwaited.pop(id(work), "")) else None

    def _begin_data_parallel(self, owner: object, instance: object, args: tuple[Any, ...]) -> WaitTimer | None:
        return waits if (waits := self._own_timer()) and waits.begin(owner, True, DATA_PARALLEL) else None

    def _begin_fsdp(self, owner: object, instance: object, args: tuple[Any, ...]) -> WaitTimer | None:
        if (waits := self._timer_for_fsdp()) is None:
            return None
        in_parts = (stream := waits.timed_stream) is not None and self._streams.follow(stream)
        if not waits.begin(owner, not in_parts, DATA_PARALLEL):
            return None
        if in_parts:
            waits.time_in_parts()
        return waits

    def _begin_unshard(self, owner: object, instance: object, args: tuple[Any, ...]) -> WaitTimer | None:
        """FSDP starts an all-gather. A device runs it on another stream, and waits for it later."""
        waits = self._timer_for_fsdp()
        return waits if waits and waits.begin(owner, False, DATA_PARALLEL) else None

    def _timer_for_fsdp(self) -> WaitTimer | None:
        """Without a device, only the collectives inside FSDP's methods are waits. The rest of their time is copying."""
        waits = None if self.finder.fsdp_is_alone else self._own_timer()
        return waits if waits and waits.has_device else None

    # Functional collectives. torch.compile also runs them on meta tensors, to learn their results' shapes.

    def _make_wait_kernel(self, operator: functional_api.Operator) -> Function:
        """A step may have thousands of these waits, so this avoids each call and conversion that it can."""
        redispatch, address, unwaited = operator.redispatch, functional_api.storage_address(), self._unwaited
        on_cpu, on_cuda = map(functional_api.keys_of_device, ("CPU", "CUDA"))

        def wait_tensor(tensor: torch.Tensor) -> Any:
            keys = on_cuda if tensor.is_cuda else on_cpu if tensor.is_cpu else None
            waits = None
            try:
                if (keys is not None or not tensor.is_meta) and (waits := self._own_timer()):
                    waits.audit.functional_waits += 1
                    if not waits.begin(operator, True, unwaited.pop(address(tensor), "")):
                        waits = None
            except Exception:
                with self._guard:
                    raise
            try:
                return redispatch(functional_api.keys_of_tensor(tensor) if keys is None else keys, tensor)
            finally:
                try:
                    if waits:
                        waits.end(operator)
                except Exception:
                    with self._guard:
                        raise

        return wait_tensor

    def _make_kernel(self, operator: functional_api.Operator) -> Function:
        redispatch, below, address = operator.redispatch, functional_api.keys_below(), functional_api.storage_address()
        unwaited, group_at = self._unwaited, operator.group_at

        def begin_wait(args: tuple[Any, ...]) -> WaitTimer | None:
            tensor = args[0][0] if type(args[0]) is list and args[0] else args[0]
            if (waits := self._own_timer()) is None or getattr(tensor, "is_meta", True):
                return None
            group = unwaited.pop(address(tensor), "") if group_at is None else self.finder.label(args[group_at])
            waits.audit.functional_waits += 1
            return waits if waits.begin(operator, True, group) else None

        def begin_launch(args: tuple[Any, ...]) -> WaitTimer | None:
            if (waits := self._own_timer()) and waits.audit.expected is not None and waits.owner is None:
                waits.audit.check(last=autograd_api.inside_backward())
            return waits

        def end_launch(waits: WaitTimer, args: tuple[Any, ...], result: Any) -> None:
            """A launch takes no waiting. The audit accepts it, because the wait for its result will be timed."""
            if waits.audit.expected is not None:
                waits.audit.record_wait_end()
            for tensor in result if type(result) is list else (result,):
                if tensor.is_meta:
                    return
                if operator.role == "message":
                    self.saw_messages = True
                    waits.audit.record_message()
                group = PIPELINE if operator.role == "message" else self.finder.label(args[group_at or 0])
                self._remember(address(tensor), group)

        if operator.role == "blocking":
            begin, end = self._guard.wrap(begin_wait), self._guard.wrap(WaitTimer.end)

            def timed(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
                if not (waits := begin(args)):
                    return redispatch(keys & below, *args, **kwargs)
                try:
                    return redispatch(keys & below, *args, **kwargs)
                finally:
                    end(waits, operator)

            return timed

        before, after = self._guard.wrap(begin_launch), self._guard.wrap(end_launch)

        def followed(keys: Any, /, *args: Any, **kwargs: Any) -> Any:
            waits = before(args)
            result = redispatch(keys & below, *args, **kwargs)
            if waits:
                after(waits, args, result)
            return result

        return followed


def _call_after(original: Function, action: Function) -> Function:
    """Wrap a method so that `action` gets its instance and its result."""

    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(self, *args, **kwargs)
        if not is_dynamo_compiling():
            action(self, result)
        return result

    return wrapper


def _replace(owner: type, name: str, wrapper: Any) -> None:
    # pybind tells `super().wait()` in a Python subclass from a fresh call by the caller's name and first argument.
    wrapper.__code__ = wrapper.__code__.replace(co_name=name)
    compiler_api.never_compiled(wrapper, callees=False)
    functools.update_wrapper(wrapper, getattr(owner, name))
    setattr(owner, name, _NotInherited(owner, name, wrapper) if owner is torch.distributed.ProcessGroup else wrapper)


class _NotInherited:
    """Hides a wrapper from Python subclasses. torch would take it for an override, and two aliases call each other."""

    def __init__(self, owner: type, name: str, wrapper: Any) -> None:
        self._owner, self._original, self._wrapper = owner, inspect.getattr_static(owner, name), wrapper

    def __get__(self, instance: object, kind: type | None = None) -> Any:
        return (self._wrapper if kind is self._owner else self._original).__get__(instance, kind)


hooks = CollectiveHooks()  # one per process, like the classes that it patches
