"""The bytes of every stored object. spec/format.md gives the layout, and this file implements it.

It has three sections:

1. Sealing. Content is compressed, then encrypted with AES-GCM. The object's whole name is
   authenticated with it, so an object that was changed, swapped or moved never verifies (COPY-16).
2. Parts. A segment, a merge or a snapshot is cut into *parts*, each a header and some pages, and
   each sealed as one object. The last part is the *manifest*, and those before it are *chunks*.
3. Bases. A base holds an epoch's history as sealed JSON, behind a header that needs no key.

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
from tenure.pages import Changes, Image

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

# Sealing: compressing and encrypting one object.

MAGIC = b"TNR\x01"
"""Starts every object. Its last byte is the format's version."""
KEY_BYTES = 32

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
    return MAGIC + salt + _cipher(key, salt).encrypt(_NONCE, packed, _associated_data(name, header))


def unseal(key: bytes, name: str, sealed: bytes, header: bytes = b"") -> bytes:
    """Undo `seal`. Raises `CopyDamagedError` if the bytes, key, name or header differ."""
    body = len(MAGIC) + _SALT_BYTES
    cipher = _cipher(key, sealed[len(MAGIC) : body])
    try:
        if sealed.startswith(MAGIC):
            packed = cipher.decrypt(
                _NONCE, memoryview(sealed)[body:], _associated_data(name, header)
            )
            return zstd.decompress(packed)
    except InvalidTag:
        pass
    raise damaged(name, "does not verify")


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


def _associated_data(name: str, header: bytes) -> bytes:
    """AES-GCM's associated data, which ties the content to its name."""
    return MAGIC + name.encode() + header


def _cipher(key: bytes, salt: bytes) -> AESGCM:
    """A cipher whose key is derived from `key` for the one object that has this salt."""
    return AESGCM(HKDF(SHA256(), KEY_BYTES, salt, _INFO).derive(key))


# Parts: the pages of a segment, a merge or a snapshot, before they are sealed.

PART_BYTES = 1 << 20
"""The most page data in one part. It bounds the memory that a snapshot or a restore uses."""

_HEADER = struct.Struct(">QQQIII")
_RUN = struct.Struct(">II")


class Header(NamedTuple):
    """What all parts of one copy have in common. The size is the ledger's, after this copy."""

    parent: Position
    """The segment that this copy follows. For a snapshot, the last segment that it holds."""
    time_ms: int
    page_size: int
    page_count: int


class Part(NamedTuple):
    """One chunk or manifest, decoded."""

    header: Header
    number: int
    """Counts from 0. The manifest comes last, so its number is also the count of chunks."""
    runs: list[tuple[int, memoryview]]
    """Each run is a page number, and the bytes of consecutive pages that start there."""


def bodies_of_changes(changes: Changes) -> list[bytes]:
    """The bodies of a segment's parts."""
    # A later commit may have shrunk the ledger, so leave out pages past its end.
    pages = [item for item in changes.pages.items() if item[0] <= changes.page_count]
    step = PART_BYTES // changes.page_size
    return [
        b"".join(_run(*page) for page in pages[start : start + step])
        for start in range(0, len(pages), step)
    ]


def bodies_of_image(image: Image) -> tuple[int, Iterator[bytes]]:
    """How many parts a snapshot has, and their bodies, each read when it is asked for."""
    size = image.page_size * image.page_count
    offsets = range(0, size, PART_BYTES)
    return len(offsets), (
        _run(offset // image.page_size + 1, image.read(min(PART_BYTES, size - offset), offset))
        for offset in offsets
    )


def bodies_of_pages(image: Image, numbers: Iterable[int]) -> tuple[int, Iterator[bytes]]:
    """Like `bodies_of_image`, for a merge, which holds only the pages with these numbers."""
    size, step = image.page_size, PART_BYTES // image.page_size
    kept = sorted(number for number in numbers if number <= image.page_count)
    starts = range(0, len(kept), step)
    return len(starts), (
        b"".join(_run(n, image.read(size, (n - 1) * size)) for n in kept[start : start + step])
        for start in starts
    )


def encode_part(header: Header, number: int, body: bytes) -> bytes:
    return _HEADER.pack(*header.parent, *header[1:], number) + body


def decode_part(content: bytes) -> Part:
    epoch, sequence, time_ms, page_size, page_count, number = _HEADER.unpack_from(content)
    runs = []
    rest = memoryview(content)[_HEADER.size :]
    while rest:
        first_page, length = _RUN.unpack_from(rest)
        rest = rest[_RUN.size :]
        runs.append((first_page, rest[:length]))
        rest = rest[length:]
    return Part(Header(Position(epoch, sequence), time_ms, page_size, page_count), number, runs)


def _run(first_page: int, pages: bytes) -> bytes:
    """Encode consecutive pages, behind their first page number and their length."""
    return _RUN.pack(first_page, len(pages)) + pages


# Bases: an epoch's history, and the tenant's data key.

_BASE_PREFIX = struct.Struct(f">{len(MAGIC)}sI")
_CRC = struct.Struct(">I")


class Base(NamedTuple):
    """What an opener records: the history that it continues, when it opened, and its `retain`."""

    data_key: bytes
    history: HistoryTree
    time_ms: int
    retain_ms: int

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
    if magic != MAGIC:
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
    return Base(data_key, history, body["time_ms"], body["retain_ms"])


def _timeline_to_json(timeline: Timeline) -> list[Any]:
    return [[[*position, time_ms] for position, time_ms in timeline.snapshots], timeline.spans]


def _timeline_from_json(fields: list[Any]) -> Timeline:
    snapshots, spans = fields
    return Timeline(
        tuple(Snapshot(Position(*position), time_ms) for *position, time_ms in snapshots),
        tuple(Span(*span) for span in spans),
    )
