"""The `timed` decorator."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast, overload

from torch.compiler import is_dynamo_compiling

from stepwatch.log import suppress
from stepwatch.rank.api import check_region, region
from stepwatch.rank.lifecycle import process
from stepwatch.sampler.blocks import NO_OP

F = TypeVar("F", bound=Callable[..., Any])


@overload
def timed(name: F, /) -> F: ...
@overload
def timed(
    name: str | None = None, *, every: int = 1, min_ms: float = 0.0, enabled: bool = True
) -> Callable[[F], F]: ...
def timed(name: Any = None, *, every: int = 1, min_ms: float = 0.0, enabled: bool = True) -> Any:
    """Time each call of a function or coroutine as a region. It may be applied before `start()`.

    The default name is the function's, and for a method `Class.method`, by the instance's class.
    """
    if callable(name) or isinstance(name, classmethod):
        return timed(every=every, min_ms=min_ms, enabled=enabled)(cast(Any, name))
    check_region("" if name is None else name, every, min_ms)

    def decorate(function: Any) -> Any:
        if isinstance(function, staticmethod | classmethod):
            return type(function)(decorate(function.__func__))
        if not callable(function):
            raise TypeError(f"timed decorates a function, not a {type(function).__name__}")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(
                f"timed cannot time the generator {function.__name__}, whose call returns before it runs: "
                "loop over stepwatch.batches(...), or put a region inside it"
            )
        return _wrap(function, name, every, min_ms) if enabled else function

    return decorate


def _wrap(function: Any, name: str | None, every: int, min_ms: float) -> Any:
    own_name = getattr(function, "__name__", type(function).__name__)
    receiver = _receiver(function) if name is None else None
    if name is None:
        owner = getattr(function, "__self__", None) if inspect.ismethod(function) else None
        scope = getattr(function, "__qualname__", own_name).rpartition("<locals>.")[2]
        name = scope if owner is None else f"{_class_name(owner)}.{own_name}"

    def named(args: tuple[Any, ...]) -> str:
        return f"{_class_name(args[0])}.{own_name}" if receiver and args else name

    def call(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or process.cached is None:
            return function(*args, **kwargs)
        with region(named(args) if receiver else name, every, min_ms):
            return function(*args, **kwargs)

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        running = process.running
        with running.regions.for_coroutine(named(args), every, min_ms) if running else NO_OP:
            return await function(*args, **kwargs)

    wrapper = call_async if inspect.iscoroutinefunction(function) else call
    # torch.compile caches by code object: with a shared one, all timed functions would share its
    # limit on recompiles.
    wrapper.__code__ = wrapper.__code__.replace(co_name=f"timed_{own_name}")
    return functools.wraps(function)(wrapper)


def _receiver(function: Any) -> str | None:
    """Return `self` or `cls`, if that is the function's first parameter."""
    first = None
    with suppress(TypeError, ValueError):
        first = next(iter(inspect.signature(function).parameters), None)
    return first if first in ("self", "cls") else None


def _class_name(owner: object) -> str:
    return owner.__name__ if isinstance(owner, type) else type(owner).__name__
