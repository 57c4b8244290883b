"""The bytes of every stored object. spec/format.md gives the layout, and this file implements it.

It has four sections:

1. Sealing. Content is compressed, then encrypted with AES-GCM. The object's whole name is
   authenticated with it, so an object that was changed, swapped or moved never verifies (COPY-16).
2. Parts. A segment or a snapshot is cut into *parts*, each a header and some pages, and
   each sealed as one object. The last part is the *manifest*, and those before it are *chunks*.
3. Packs. A pack holds small segments as they were stored, behind a *summary* of them all.
4. Bases. A base holds an epoch's history as sealed JSON, behind a header that needs no key.

There are two levels of keys. Each tenant has a random *data key*, which seals its copies. The
router's *wrapping key* seals only that data key, which is stored in each base. So a change of
wrapping key rewrites no pages, and deleting the bases makes all other copies unreadable.
"""

import hmac
import json
import os
import struct
import sys
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from tenure.calls import raise_if_interrupt
from tenure.copies.plan import Branch, HistoryTree, Snapshot, Span, Timeline
from tenure.errors import CopyDamagedError, StoreMismatchError, WrongKeyError
from tenure.lease.rules import Position
from tenure.pages import Changes

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# Sealing: compressing and encrypting one object.

VERSION = 2
MAGIC = b"TNR\x02"
"""Starts every object that is written. Its last byte is the format's version."""
KEY_BYTES = 32

_READABLE = b"TNR\x01", MAGIC
_SALT_BYTES = 32
_INFO = b"tenure object"
_NONCE = bytes(12)  # a fixed nonce is safe, as each derived key encrypts only one message
_LEVEL = 1
_KEY_ID = b"tenure key id"
_KEY_ID_BYTES = 8
_DIGEST = "sha256"
_compressors: deque[zstd.ZstdCompressor] = deque(maxlen=4)


def new_data_key() -> bytes:
    return os.urandom(KEY_BYTES)


def key_id(key: bytes) -> str:
    """A fingerprint that tells which wrapping key a base needs, and does not reveal the key."""
    return hmac.digest(key, _KEY_ID, _DIGEST)[:_KEY_ID_BYTES].hex()


def seal(key: bytes, name: str, content: bytes, header: bytes = b"") -> bytes:
    """Compress and encrypt. `name` and `header` are authenticated, but not included."""
    salt = os.urandom(_SALT_BYTES)
    packed = _compress(content)
    associated = _associated_data(MAGIC, name, header)
    return MAGIC + salt + _cipher(key, salt).encrypt(_NONCE, packed, associated)


def unseal(key: bytes, name: str, sealed: bytes, header: bytes = b"") -> bytes:
    """Undo `seal`. Raises `CopyDamagedError` if the bytes, key, name or header differ."""
    magic, body = sealed[: len(MAGIC)], len(MAGIC) + _SALT_BYTES
    cipher = _cipher(key, sealed[len(MAGIC) : body])
    try:
        associated = _associated_data(magic, name, header)
        return zstd.decompress(cipher.decrypt(_NONCE, memoryview(sealed)[body:], associated))
    except InvalidTag:
        raise damaged(name, "does not verify") from None


def version_of(sealed: bytes) -> int:
    return sealed[len(MAGIC) - 1]


def damaged(name: str, how: str) -> CopyDamagedError:
    """The error for a missing or damaged object. `how` says what is wrong with it."""
    return CopyDamagedError(
        f"the copy {name} {how}; check that this is the right copy store,"
        " put the object back from a backup, or run `tenure recover`"
    )


def _compress(content: bytes) -> bytes:
    """Making a compressor costs more than compressing a page, so idle ones are reused."""
    try:
        compressor = _compressors.pop()
    except IndexError:
        compressor = zstd.ZstdCompressor(_LEVEL)
    packed = compressor.compress(content, compressor.FLUSH_FRAME)
    _compressors.append(compressor)
    return packed


def _associated_data(magic: bytes, name: str, header: bytes) -> bytes:
    """AES-GCM's associated data, which ties the content to its version and its name."""
    return magic + name.encode() + header


def _cipher(key: bytes, salt: bytes) -> AESGCM:
    """A cipher whose key is derived from `key` for the one object that has this salt."""
    return AESGCM(HKDF(SHA256(), KEY_BYTES, salt, _INFO).derive(key))


# Parts: the pages of a segment or a snapshot, before they are sealed.

PART_BYTES = 1 << 20
"""The most page data in one part. It bounds the memory that a snapshot or a restore uses."""

_HEADER = struct.Struct(">QQQIIIQ")
_RUN = struct.Struct(">I?I")
# Version 1 has no checksum, and no kind of run: "0s" takes no bytes and reads as false.
_LAYOUTS = {1: (struct.Struct(">QQQIII"), struct.Struct(">I0sI")), VERSION: (_HEADER, _RUN)}


class Header(NamedTuple):
    """What all parts of one copy have in common. The last three are the ledger's, after it."""

    parent: Position
    """The segment that this copy follows. For a snapshot, the last segment that it holds."""
    time_ms: int
    page_size: int
    page_count: int
    checksum: int | None = None
    """Version 1 has none."""


class PageRun(NamedTuple):
    """Consecutive pages, either whole or as their difference from the parent's."""

    first_page: int
    is_difference: bool
    data: bytes | memoryview


class Part(NamedTuple):
    """One chunk or manifest, decoded."""

    header: Header
    number: int
    """Counts from 0. The manifest comes last, so its number is also the count of chunks."""
    runs: list[PageRun]
    stored_bytes: int
    """The size of the object that it came from."""


def xor(one: bytes | memoryview, other: bytes | memoryview) -> bytes:
    """The difference of two pages, or the page that one of them and that difference give."""
    return (int.from_bytes(one) ^ int.from_bytes(other)).to_bytes(len(one))


def run_of_page(changes: Changes, number: int) -> PageRun:
    page, old = changes.pages[number], changes.previous.get(number)
    return PageRun(number, bool(old), xor(page, old) if old else page)


def encode_part(header: Header, number: int, runs: Iterable[PageRun]) -> bytes:
    parent, *sizes, checksum = header
    pieces: list[bytes | memoryview] = [_HEADER.pack(*parent, *sizes, number, checksum)]
    for first_page, is_difference, data in runs:
        pieces += _RUN.pack(first_page, is_difference, len(data)), data
    return b"".join(pieces)


def decode_part(content: bytes | memoryview, sealed: bytes) -> Part:
    """`sealed` is the object that held the content."""
    header, run = _LAYOUTS[version_of(sealed)]
    epoch, sequence, time_ms, page_size, page_count, number, *checksum = header.unpack_from(content)
    runs = []
    rest = memoryview(content)[header.size :]
    while rest:
        first_page, kind, length = run.unpack_from(rest)
        rest = rest[run.size :]
        runs.append(PageRun(first_page, bool(kind), rest[:length]))
        rest = rest[length:]
    shared = Header(Position(epoch, sequence), time_ms, page_size, page_count, *checksum)
    return Part(shared, number, runs, len(sealed))


# Packs: a run of small segments in one object.

_LENGTH = struct.Struct(">I")


def summarize(segments: Iterable[Part]) -> bytes:
    """One encoded part that does what these consecutive segments do."""
    headers = []
    # As integers, because a page that every segment changes is XORed hundreds of times.
    pages: dict[int, tuple[bool, int]] = {}
    for header, _, runs, _ in segments:
        headers.append(header)
        for number, is_difference, data in runs:
            # A whole page starts over. A difference adds to what came before, and keeps its kind.
            kind, earlier = pages.get(number, (True, 0)) if is_difference else (False, 0)
            pages[number] = kind, earlier ^ int.from_bytes(data)
    last = headers[-1]
    kept = (
        PageRun(number, kind, page.to_bytes(last.page_size))
        for number, (kind, page) in pages.items()
        if number <= last.page_count
    )
    return encode_part(last._replace(parent=headers[0].parent), 0, kept)


def encode_items(items: Iterable[bytes]) -> bytes:
    return b"".join(_LENGTH.pack(len(item)) + item for item in items)


def decode_items(content: bytes) -> Iterator[memoryview]:
    rest = memoryview(content)
    while rest:
        end = _LENGTH.size + _LENGTH.unpack_from(rest)[0]
        yield rest[_LENGTH.size : end]
        rest = rest[end:]


# Bases: an epoch's history, and the tenant's data key.

_BASE_PREFIX = struct.Struct(f">{len(MAGIC)}sI")
_CRC = struct.Struct(">I")


class Base(NamedTuple):
    """What an opener records: the history that it continues, when it opened, and its `retain`."""

    data_key: bytes
    history: HistoryTree
    time_ms: int
    retain_ms: int
    version: int = VERSION
    """The format in which it was found. It is always written in the newest."""

    def __repr__(self) -> str:
        return "<Base>"  # the default would show the data key


class Envelope(NamedTuple):
    """A stored base, as far as it can be read with no key."""

    key_id: str
    wrapped_key: bytes
    """The data key, sealed under the wrapping key that `key_id` names."""
    header: bytes
    sealed: bytes


def encode_base(base: Base, name: str, store_id: str, key: bytes) -> bytes:
    """`store_id` is the lease store's id, and `key` is the wrapping key."""
    wrapped = seal(key, name, base.data_key).hex()
    header = json.dumps({"store": store_id, "key": key_id(key), "data_key": wrapped}).encode()
    body = {
        "time_ms": base.time_ms,
        "retain_ms": base.retain_ms,
        "line": _timeline_to_json(base.history.timeline),
        "branches": [
            [_timeline_to_json(timeline), left_ms] for timeline, left_ms in base.history.branches
        ],
    }
    sealed = seal(base.data_key, name, json.dumps(body).encode(), header)
    data = _BASE_PREFIX.pack(MAGIC, len(header)) + header + sealed
    return data + _CRC.pack(zlib.crc32(data))


def check_base_header(data: bytes, name: str, store_id: str) -> Envelope:
    """Check what needs no key: the CRC, the format's version, and the lease store's id."""
    try:
        written_for, envelope = split_base(data, name)
    except (struct.error, ValueError, LookupError, TypeError) as error:
        raise_if_interrupt(error)
        raise damaged(name, "does not verify") from None
    if written_for != store_id:
        raise StoreMismatchError(
            f"{name} was written under another lease store; use the one that these copies belong"
            " to, or move them to this one with `tenure recover`"
        )
    return envelope


def split_base(data: bytes, name: str) -> tuple[str, Envelope]:
    """The id of the lease store that a base was written under, and the rest of the base."""
    # The CRC tells a damaged base from a whole one that has another key or lease store.
    content, crc = data[: -_CRC.size], data[-_CRC.size :]
    if crc != _CRC.pack(zlib.crc32(content)):
        raise ValueError("wrong CRC")
    magic, length = _BASE_PREFIX.unpack_from(content)
    if magic not in _READABLE:
        raise StoreMismatchError(f"{name} is in format {magic[-1]}; upgrade tenure to read it")
    header, sealed = content[_BASE_PREFIX.size :][:length], content[_BASE_PREFIX.size + length :]
    clear = json.loads(header)
    return clear["store"], Envelope(clear["key"], bytes.fromhex(clear["data_key"]), header, sealed)


def decode_base(data: bytes, name: str, store_id: str, keys: Sequence[bytes]) -> Base:
    """Verify and decrypt a base, with whichever of the wrapping keys it names."""
    envelope = check_base_header(data, name, store_id)
    key = next((key for key in keys if key_id(key) == envelope.key_id), None)
    if key is None:
        raise WrongKeyError(
            f"{name} is sealed under the key with id {envelope.key_id!r}, which this replica lacks;"
            " add that key to TENURE_KEY or key="
        )
    data_key = unseal(key, name, envelope.wrapped_key)
    body = json.loads(unseal(data_key, name, envelope.sealed, envelope.header))
    branches = (
        Branch(_timeline_from_json(timeline), left_ms) for timeline, left_ms in body["branches"]
    )
    history = HistoryTree(_timeline_from_json(body["line"]), tuple(branches))
    return Base(data_key, history, body["time_ms"], body["retain_ms"], version_of(data))


def _timeline_to_json(timeline: Timeline) -> list[Any]:
    return [[[*position, time_ms] for position, time_ms in timeline.snapshots], timeline.spans]


def _timeline_from_json(fields: list[Any]) -> Timeline:
    snapshots, spans = fields
    return Timeline(
        tuple(Snapshot(Position(*position), time_ms) for *position, time_ms in snapshots),
        tuple(Span(*span) for span in spans),
    )
