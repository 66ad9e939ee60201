"""Turns dataclasses into JSON values and back, for all that stepwatch stores or sends to another process.

Each field states its key with `key()`, so renaming a field cannot change a format. Decoding treats its input as
untrusted and checks it against the type annotations. It skips keys that it does not know, so a field with a default
can be added without a new format version.

A field may be a `bool`, `str`, `int`, `float`, `list`, `dict`, `Any`, `X | None`, another such dataclass, or a class
with the methods of `Custom`. Numbers must be finite and not negative.
"""

import dataclasses
import functools
import json
import math
import operator
import types
import typing
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from stepwatch.log import reraise_if_from_signal_handler

T = TypeVar("T")
_Decoder = Callable[[Any, bytes], Any]

# Decoded numbers are zero or within these bounds, so that no sum, product or ratio of them overflows.
SMALLEST = 1e-60
LARGEST = 1e60
# A packed double whose top byte is one of these is from 0 to 2**97, which allows a check without unpacking.
SMALL_TOP_BYTES = bytes(range(0x46))


class Custom(Protocol):
    """A class that encodes itself. It may put packed numbers in `binary`, which is stored after the JSON."""

    def to_wire(self, binary: bytearray) -> object: ...

    @classmethod
    def from_wire(cls, value: Any, binary: bytes) -> "Custom": ...


def key(name: str, default: Any = dataclasses.MISSING, *, factory: Any = dataclasses.MISSING, was: str = "") -> Any:
    """Declare a dataclass field that is stored under `name`. `was` is an earlier key that is still read."""
    return dataclasses.field(default=default, default_factory=factory, metadata={"key": name, "was": was})


def dumps(value: object, binary: bytearray | None = None, indent: int | None = None) -> str:
    """Encode a value as JSON text."""
    packed = bytearray() if binary is None else binary

    def convert(each: Any) -> object:
        return _encoder(each.__class__)(each, packed)

    separators = None if indent else (",", ":")
    return json.dumps(value, default=convert, indent=indent, separators=separators, check_circular=False)


def encode(value: object) -> Any:
    """Encode a value as plain dicts and lists."""
    return json.loads(dumps(value))


def decode(kind: type[T], value: object, binary: bytes = b"") -> T:
    """Build a `kind` from parsed JSON. Raises ValueError if the value does not fit."""
    try:
        decoded: T = _decoder(kind)(value, binary)  # type: ignore[arg-type]
    except (TypeError, LookupError, AttributeError, OverflowError, RecursionError) as error:
        reraise_if_from_signal_handler(error)
        raise ValueError(str(error)) from None
    return decoded


@functools.cache
def _encoder(kind: Any) -> Callable[[Any, bytearray], object]:
    if hasattr(kind, "to_wire"):
        return kind.to_wire  # type: ignore[no-any-return]
    fields = dataclasses.fields(kind)
    keys = [field.metadata["key"] for field in fields]
    # The two extra names make it return a tuple for any number of fields.
    values = operator.attrgetter(*(field.name for field in fields), "__class__", "__class__")
    return lambda value, binary: dict(zip(keys, values(value), strict=False))


@functools.cache
def _decoder(kind: Any) -> _Decoder:
    if kind is Any:
        return lambda value, binary: value
    if hasattr(kind, "from_wire"):
        return kind.from_wire  # type: ignore[no-any-return]
    if dataclasses.is_dataclass(kind):
        return _dataclass_decoder(kind)
    if typing.get_origin(kind) is dict:
        name, item = map(_decoder, typing.get_args(kind))
        return lambda value, binary: {name(k, binary): item(v, binary) for k, v in value.items()}
    if typing.get_origin(kind) is list:
        item = _decoder(typing.get_args(kind)[0])
        return lambda value, binary: [item(each, binary) for each in _expect(list, value)]
    if isinstance(kind, types.UnionType):
        present = _decoder(typing.get_args(kind)[0])
        return lambda value, binary: None if value is None else present(value, binary)
    return {bool: _flag, str: _text, int: _number_decoder(int), float: _number_decoder(float)}[kind]


def _dataclass_decoder(kind: Any) -> _Decoder:
    hints = typing.get_type_hints(kind)
    fields = {
        stored: (field.name, _decoder(hints[field.name]))
        for field in dataclasses.fields(kind)
        for stored in filter(None, (field.metadata["key"], field.metadata["was"]))
    }

    def build(value: Any, binary: bytes) -> Any:
        arguments = {}
        for stored, item in value.items():
            if found := fields.get(stored):
                arguments[found[0]] = found[1](item, binary)
        return kind(**arguments)

    return build


def _expect(kind: type[T], value: object) -> T:
    if type(value) is not kind:
        raise ValueError(f"expected a valid {kind.__name__}")
    return value


def _flag(value: object, binary: bytes) -> bool:
    return _expect(bool, value)


def _text(value: object, binary: bytes) -> str:
    if type(value) is str and value.isascii():  # the usual case
        return value
    return _expect(str, value).encode(errors="backslashreplace").decode()


def _number_decoder(kind: Any) -> _Decoder:
    def number(value: Any, binary: bytes) -> Any:
        if type(value) is kind and SMALLEST <= value < LARGEST:  # the usual case
            return value
        if type(value) in (int, kind) and math.isfinite(value) and value >= 0:
            return min(value, kind(LARGEST)) if value >= SMALLEST else type(value)()
        raise ValueError(f"expected a valid {kind.__name__}")

    return number
