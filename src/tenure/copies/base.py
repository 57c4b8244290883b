"""A base: the history that an epoch continues, and the tenant's wrapped data key."""

import json
import struct
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from tenure.copies.plan import Branch, HistoryTree, Snapshot, Span, Timeline
from tenure.copies.sealing import MAGIC, damaged, key_id, seal, unseal
from tenure.errors import StoreMismatchError, WrongKeyError
from tenure.lease.rules import Position

_START = struct.Struct(f">{len(MAGIC)}sI")
_CRC = struct.Struct(">I")


class Base(NamedTuple):
    data_key: bytes
    history: HistoryTree
    time_ms: int
    retain_ms: int

    def __repr__(self) -> str:
        return "<Base>"  # without its key


class Envelope(NamedTuple):
    """A stored base, as far as it can be read with no key."""

    key_id: str
    wrapped_key: bytes
    header: bytes
    sealed: bytes


def encode(base: Base, name: str, store_id: str, key: bytes) -> bytes:
    wrapped = seal(key, name, base.data_key).hex()
    header = json.dumps({"store": store_id, "key": key_id(key), "data_key": wrapped}).encode()
    body = {
        "time_ms": base.time_ms,
        "retain_ms": base.retain_ms,
        "line": _line_to_json(base.history.line),
        "branches": [[_line_to_json(line), left_ms] for line, left_ms in base.history.branches],
    }
    sealed = seal(base.data_key, name, json.dumps(body).encode(), header)
    data = _START.pack(MAGIC, len(header)) + header + sealed
    return data + _CRC.pack(zlib.crc32(data))


def check_header(data: bytes, name: str, store_id: str) -> Envelope:
    """Check all that needs no key."""
    try:
        written_for, envelope = split(data, name)
    except (struct.error, ValueError, LookupError, TypeError):
        raise damaged(name, "does not verify") from None
    if written_for != store_id:
        raise StoreMismatchError(
            f"{name} was written under another lease store; use the one that these copies belong"
            " to, or move them to this one with `tenure recover`"
        )
    return envelope


def split(data: bytes, name: str) -> tuple[str, Envelope]:
    content, crc = data[: -_CRC.size], data[-_CRC.size :]
    if crc != _CRC.pack(zlib.crc32(content)):
        raise ValueError("wrong CRC")
    magic, length = _START.unpack_from(content)
    if magic != MAGIC:
        raise StoreMismatchError(f"{name} is in format {magic[-1]}; upgrade tenure to read it")
    header, sealed = content[_START.size :][:length], content[_START.size + length :]
    clear = json.loads(header)
    return clear["store"], Envelope(clear["key"], bytes.fromhex(clear["data_key"]), header, sealed)


def decode(data: bytes, name: str, store_id: str, keys: Sequence[bytes]) -> Base:
    envelope = check_header(data, name, store_id)
    key = next((key for key in keys if key_id(key) == envelope.key_id), None)
    if key is None:
        raise WrongKeyError(
            f"{name} is sealed under the key with id {envelope.key_id!r}, which this replica lacks;"
            " add that key to TENURE_KEY or key="
        )
    data_key = unseal(key, name, envelope.wrapped_key)
    body = json.loads(unseal(data_key, name, envelope.sealed, envelope.header))
    branches = (Branch(_line_from_json(line), left_ms) for line, left_ms in body["branches"])
    history = HistoryTree(_line_from_json(body["line"]), tuple(branches))
    return Base(data_key, history, body["time_ms"], body["retain_ms"])


def _line_to_json(line: Timeline) -> list[Any]:
    return [[[*position, time_ms] for position, time_ms in line.snapshots], line.spans]


def _line_from_json(fields: list[Any]) -> Timeline:
    snapshots, spans = fields
    return Timeline(
        tuple(Snapshot(Position(*position), time_ms) for *position, time_ms in snapshots),
        tuple(Span(*span) for span in spans),
    )
