"""Parameters, rows and errors in a form that a frame can hold (REMOTE-7).

Adapters and text factories are the caller's code, so they run at the caller. Whatever `sqlite3`
would refuse is sent as a stand-in that it refuses at the owner, in its own words.
"""

import re
import sqlite3
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from msgpack import ExtType

from tenure import errors
from tenure.link.frames import Fields, unexpected_error

# The codes of msgpack extensions.
_UNDECODED_TEXT, _UNSUPPORTED, _TOO_LARGE = range(3)

_INTEGERS = range(-(1 << 63), 1 << 63)
_AS_THEY_ARE = frozenset({type(None), float, str, bytes})
# It may also match inside a string or a comment, which only sends a value that is not used.
_PARAMETER_NAME = re.compile(r"[:@$?]([\w$\x80-\U0010ffff]+)")

_ERRORS: dict[str, type[Exception]] = {
    kind.__name__: kind
    for kind in (*vars(errors).values(), *vars(sqlite3).values())
    if isinstance(kind, type) and issubclass(kind, Exception) and kind is not errors.LeaseHeldError
} | {kind.__name__: kind for kind in (MemoryError, OverflowError, TypeError, ValueError)}
_SQLITE_DETAILS = "sqlite_errorcode", "sqlite_errorname"

undecoded_text: Callable[[bytes], ExtType] = partial(ExtType, _UNDECODED_TEXT)
"""The owner's `text_factory`, when the caller has one of its own."""


def pack_parameters(sql: str, parameters: Any) -> object:
    if isinstance(parameters, dict):
        named = {}
        for name in _PARAMETER_NAME.findall(sql):
            with suppress(LookupError):
                named[name] = _pack_value(parameters[name])
        return named
    if hasattr(type(parameters), "__getitem__"):
        return [_pack_value(parameters[index]) for index in range(len(parameters))]
    return _stand_in(parameters)


def _pack_value(value: Any) -> object:
    kind = type(value)
    is_plain = kind in _AS_THEY_ARE or (kind is int and value in _INTEGERS)
    if is_plain and (kind, sqlite3.PrepareProtocol) not in sqlite3.adapters:
        return value
    value = sqlite3.adapt(value, sqlite3.PrepareProtocol, value)
    if isinstance(value, int):
        value = int.__int__(value)
        return value if value in _INTEGERS else ExtType(_TOO_LARGE, b"")
    if value is None or isinstance(value, float | str):
        return value
    try:
        return memoryview(value).tobytes()
    except TypeError:
        return _stand_in(value)


def _stand_in(value: object) -> ExtType:
    return ExtType(_UNSUPPORTED, type(value).__name__.encode())


def unpack_parameters(parameters: Any) -> object:
    if type(parameters) is dict:
        return {name: _unpack_value(value) for name, value in parameters.items()}
    if type(parameters) is tuple:
        return [*map(_unpack_value, parameters)]
    return _unpack_value(parameters)


def _unpack_value(value: Any) -> object:
    if type(value) is not ExtType:
        return value
    return _INTEGERS.stop if value.code == _TOO_LARGE else type(value.data.decode(), (), {})()


def with_text_made_by(factory: Callable[[bytes], Any], row: Fields) -> Fields:
    """The row as a connection with this `text_factory` gives it, whichever way its text came."""

    def convert(value: Any) -> Any:
        if type(value) is not ExtType and type(value) is not str:
            return value
        data = value.encode() if type(value) is str else value.data
        if factory is not str:
            return factory(data)
        try:
            return data.decode()
        except UnicodeDecodeError:
            raise sqlite3.OperationalError("Could not decode to UTF-8") from None

    return tuple(map(convert, row))


def pack_error(error: BaseException | None) -> Fields | None:
    if error is None:
        return None
    if _ERRORS.get(type(error).__name__) is not type(error):
        # The owner's `setup` raised it. Its class may not exist at the caller.
        known = (kind for kind in type(error).__mro__ if kind in _ERRORS.values())
        kind = next(known, sqlite3.OperationalError)
        return kind.__name__, (f"{type(error).__name__} was raised at the tenant's owner",), ()
    details = [getattr(error, name) for name in _SQLITE_DETAILS if hasattr(error, name)]
    arguments = [each if type(each) is int else _printable(each) for each in error.args]
    return type(error).__name__, arguments, details


def _printable(value: object) -> str:
    return str(value).encode(errors="backslashreplace").decode()


def unpack_error(packed: Fields | None) -> Exception | None:
    match packed:
        case None:
            return None
        case (str(name), tuple(arguments), tuple(details)):
            # A newer owner may have an error that this version lacks.
            error = _ERRORS.get(name, errors.TenureError)(*arguments)
            vars(error).update(zip(_SQLITE_DETAILS, details, strict=False))
            return error
    raise unexpected_error()
