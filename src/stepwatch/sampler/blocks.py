"""Context managers that can tell whether their `with` block is still running.

Python runs signal handlers as a function is entered, so Ctrl-C can land in `__enter__` or `__exit__` and leave a step
or region open although its block is over. No `try` can prevent that. But a `with` statement holds a reference to the
`__exit__` method for exactly as long as its block runs, and both classes here watch that reference.
"""

import sys
from collections.abc import Callable
from types import CellType
from typing import Any
from weakref import ref

Exit = Callable[[Any, Any, Any], None]
_FRAMES_HOLD_THEIR_FUNCTION = sys.version_info >= (3, 11)


class _LookupOnClass(type):
    """`ExitStack` calls `type(manager).__enter__(manager)`, which needs a function. `with` does not come here."""

    @property
    def __enter__(cls) -> Callable[[Any], None]:
        return lambda manager: manager.__enter__()

    @property
    def __exit__(cls) -> Callable[..., None]:
        return lambda manager, *error: manager.__exit__(*error)


class SingleUseBlock(metaclass=_LookupOnClass):
    """For a context manager that is made anew for each `with`. Subclasses define `__enter__` and `leave`."""

    __slots__ = ("_exit_method", "depth")
    _exit_method: "ref[Exit] | None"
    depth: int  # how often it has been entered and not yet left

    def leave(self, kind: object, error: object, traceback: object) -> None:
        raise NotImplementedError

    @property
    def __exit__(self) -> Exit:
        method = self.leave  # a new object at each lookup
        if not self.depth:  # `with` looks it up before it enters
            self._exit_method = ref(method)
        elif self.is_abandoned():
            self._exit_method, self.depth = ref(method), 0
        return method

    def is_abandoned(self) -> bool:
        """Return whether it was entered by a `with` block that has ended since."""
        return self._exit_method is not None and self._exit_method() is None


class ReusableBlock(metaclass=_LookupOnClass):
    """For a context manager that is cached, and must cost `with` nothing but the two calls.

    `with` reads the two functions straight from the slots. Code that calls `__enter__` and `__exit__` by name holds no
    reference that could be watched, so it gets the methods of `by_name` instead.
    """

    __slots__ = ("__enter__", "__exit__", "_by_name", "_cell", "_idle_references")
    __enter__: Callable[[], None]
    __exit__: Exit

    def __init__(self, target: Any, by_name: Any) -> None:
        """`target` has `enter` and `leave`. If `leave` is a closure, it needs a variable that `enter` does not use."""
        self.__enter__, self.__exit__, self._by_name = target.enter, target.leave, by_name
        self._cell = _own_cell(target.leave, target.enter) if _FRAMES_HOLD_THEIR_FUNCTION else None
        self._idle_references = self._references()

    def __getattribute__(self, name: str) -> Any:
        if name in ("__enter__", "__exit__"):
            return getattr(self._by_name, name)
        return object.__getattribute__(self, name)

    def _references(self) -> int:
        """Count the references to `leave`, without those from its own frames, which a traceback can keep alive.

        Each such frame also refers to the closure's cells, so the count of `_cell` cancels them out.
        """
        references = sys.getrefcount(object.__getattribute__(self, "__exit__"))
        return references if self._cell is None else references - sys.getrefcount(self._cell)

    def running(self) -> int:
        """Return how many `with` blocks are using it."""
        return self._references() - self._idle_references


def _own_cell(function: Any, other: Any) -> CellType | None:
    """Return a closure cell of `function` that `other` does not share, if there is one."""
    others = set(map(id, other.__closure__ or ()))
    return next((cell for cell in function.__closure__ or () if id(cell) not in others), None)


class _NoOp(metaclass=_LookupOnClass):
    """Does nothing, through two C functions, which `with` calls at a third of the cost of methods."""

    __slots__ = ()
    __enter__ = type(None)
    __exit__ = "".format


NO_OP: Any = _NoOp()
