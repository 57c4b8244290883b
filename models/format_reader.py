"""A second reader of the copies. It follows spec/format.md, and imports nothing from tenure."""

import hmac
import io
import json
import re
import sys
import zlib
from typing import NamedTuple

from cryptography.hazmat.primitives.ciphers.aead import AESGCM

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

START = b"TNR\x01"


class DecodedBase(NamedTuple):
    """A base: its clear header, the tenant's data key, and its decrypted body."""

    header: dict
    data_key: bytes
    body: dict


class DecodedCopy(NamedTuple):
    """A segment, snapshot or merge, with its pages by number."""

    parent: tuple
    time_ms: int
    page_size: int
    page_count: int
    pages: dict


def unseal(parent_key, name, sealed, header=b""):
    assert sealed[:4] == START
    extracted = hmac.digest(sealed[4:36], parent_key, "sha256")
    key = hmac.digest(extracted, b"tenure object\x01", "sha256")  # HKDF's first block
    packed = AESGCM(key).decrypt(bytes(12), sealed[36:], START + name.encode() + header)
    return zstd.decompress(packed)


def read_base(objects, name, wrapping_key):
    data = objects[name]
    assert zlib.crc32(data[:-4]) == int.from_bytes(data[-4:])
    stream = io.BytesIO(data[:-4])
    assert stream.read(4) == START
    clear = stream.read(int.from_bytes(stream.read(4)))
    header = json.loads(clear)
    assert header["key"] == hmac.digest(wrapping_key, b"tenure key id", "sha256")[:8].hex()
    data_key = unseal(wrapping_key, name, bytes.fromhex(header["data_key"]))
    return DecodedBase(header, data_key, json.loads(unseal(data_key, name, stream.read(), clear)))


def read_copy(objects, name, data_key):
    manifest, chunks = _read_part(objects, name, data_key)
    for number in range(chunks):
        chunk, own_number = _read_part(objects, f"{name}.{number:06}", data_key)
        assert (chunk[:4], own_number) == (manifest[:4], number)
        manifest.pages.update(chunk.pages)
    return manifest


def _read_part(objects, name, data_key):
    stream = io.BytesIO(unseal(data_key, name, objects[name]))
    epoch, sequence, time_ms, page_size, page_count, chunks = (
        int.from_bytes(stream.read(width)) for width in (8, 8, 8, 4, 4, 4)
    )
    pages = {}
    while first := int.from_bytes(stream.read(4)):
        count, odd = divmod(int.from_bytes(stream.read(4)), page_size)
        assert not odd
        pages.update({first + n: stream.read(page_size) for n in range(count)})
    return DecodedCopy((epoch, sequence), time_ms, page_size, page_count, pages), chunks


def newest_line(objects, prefix, wrapping_key):
    """The highest base, and its timeline with what its own epoch has added."""
    name = max(name for name in objects if re.fullmatch(rf"{prefix}e\d{{16}}/base", name))
    folder = name.removesuffix("base")
    epoch = int(folder[-17:-1])
    base = read_base(objects, name, wrapping_key)
    snapshots, spans = base.body["line"]
    last = 0
    for name in objects:
        if found := re.fullmatch(rf"{folder}(segment|snapshot)-(\d{{16}})(?:-(\d{{16}}))?", name):
            last = max(last, int(found[2]))
            if found[1] == "snapshot":
                snapshots = [*snapshots, [epoch, int(found[2]), int(found[3])]]
    return base, [sorted(snapshots), [*spans, [epoch, 1, last]]]


def read_ledger(objects, prefix, data_key, timeline, start=-1):
    """The file at the end of a timeline, built from its snapshot number `start`."""
    snapshots, spans = timeline
    epoch, sequence, time_ms = snapshots[start]
    pages, tip, copy = {}, (0, 0), None
    if epoch:
        name = f"{prefix}e{epoch:016}/snapshot-{sequence:016}-{time_ms:016}"
        copy = read_copy(objects, name, data_key)
        assert (copy.time_ms, len(copy.pages)) == (time_ms, copy.page_count)
        pages, tip = copy.pages, copy.parent
    for position in ((e, n) for e, first, last in spans for n in range(first, last + 1)):
        if position > (epoch, sequence):
            copy = read_copy(objects, prefix + "e{:016}/segment-{:016}".format(*position), data_key)
            assert copy.parent == tip
            pages, tip = pages | copy.pages, position
    return b"".join(pages[number + 1] for number in range(copy.page_count)) if copy else b""
