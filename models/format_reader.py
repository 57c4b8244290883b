"""A second reader of the copies. It follows spec/format.md, and imports nothing from tenure."""

import hmac
import io
import json
import re
import sys
import zlib
from typing import NamedTuple

from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from xxhash import xxh3_64_intdigest

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

STARTS = b"TNR\x01", b"TNR\x02"


class DecodedBase(NamedTuple):
    """A base: its clear header, the tenant's data key, and its decrypted body."""

    header: dict
    data_key: bytes
    body: dict


class DecodedCopy(NamedTuple):
    """A segment, snapshot, summary or merge, with its pages by number."""

    parent: tuple
    time_ms: int
    page_size: int
    page_count: int
    checksum: int | None
    pages: dict
    differences: set
    """The numbers of the pages that are stored as differences."""


def unseal(parent_key, name, sealed, header=b""):
    assert sealed[:4] in STARTS
    extracted = hmac.digest(sealed[4:36], parent_key, "sha256")
    key = hmac.digest(extracted, b"tenure object\x01", "sha256")  # HKDF's first block
    packed = AESGCM(key).decrypt(bytes(12), sealed[36:], sealed[:4] + name.encode() + header)
    return zstd.decompress(packed)


def read_base(objects, name, wrapping_key):
    data = objects[name]
    assert zlib.crc32(data[:-4]) == int.from_bytes(data[-4:])
    stream = io.BytesIO(data[:-4])
    assert stream.read(4) in STARTS
    clear = stream.read(int.from_bytes(stream.read(4)))
    header = json.loads(clear)
    assert header["key"] == hmac.digest(wrapping_key, b"tenure key id", "sha256")[:8].hex()
    data_key = unseal(wrapping_key, name, bytes.fromhex(header["data_key"]))
    return DecodedBase(header, data_key, json.loads(unseal(data_key, name, stream.read(), clear)))


def read_copy(objects, name, data_key):
    manifest, chunks = _read_part(objects, name, data_key)
    for number in range(chunks):
        chunk, own_number = _read_part(objects, f"{name}.{number:06}", data_key)
        assert (chunk[:5], own_number) == (manifest[:5], number)
        manifest.pages.update(chunk.pages)
        manifest.differences.update(chunk.differences)
    return manifest


def _read_part(objects, name, data_key):
    return _decode(io.BytesIO(unseal(data_key, name, objects[name])), objects[name][3])


def _decode(stream, version):
    epoch, sequence, time_ms, page_size, page_count, chunks = (
        int.from_bytes(stream.read(width)) for width in (8, 8, 8, 4, 4, 4)
    )
    checksum = int.from_bytes(stream.read(8)) if version > 1 else None
    pages, differences = {}, set()
    while first := int.from_bytes(stream.read(4)):
        is_difference = version > 1 and int.from_bytes(stream.read(1))
        count, odd = divmod(int.from_bytes(stream.read(4)), page_size)
        assert not odd
        pages.update({first + n: stream.read(page_size) for n in range(count)})
        differences.update(range(first, first + count) if is_difference else ())
    sizes = time_ms, page_size, page_count, checksum
    return DecodedCopy((epoch, sequence), *sizes, pages, differences), chunks


def read_pack(objects, name, data_key):
    """A pack's summary, and the bytes of its segments by name."""
    folder, last, first = re.fullmatch(r"(.*/)pack-(\d{16})-(\d{16})", name).groups()
    stream, items = io.BytesIO(unseal(data_key, name, objects[name])), []
    while length := int.from_bytes(stream.read(4)):
        items.append(stream.read(length))
    summary, chunks = _decode(io.BytesIO(items.pop(0)), version=2)
    assert not chunks
    held = (f"{folder}segment-{n:016}" for n in range(int(first), int(last) + 1))
    return summary, dict(zip(held, items, strict=True))


def applied(copy, image):
    """The file after this copy. It must have the copy's checksum."""
    size, pages, checksum = copy.page_size, [], 0
    for number in range(1, copy.page_count + 1):
        old = image[(number - 1) * size : number * size]
        page = copy.pages.get(number, old).ljust(size, b"\0")
        if number in copy.differences:
            assert old, "a page past the parent's end is never a difference"
            page = (int.from_bytes(page) ^ int.from_bytes(old)).to_bytes(size)
        pages.append(page)
        checksum ^= xxh3_64_intdigest(page, seed=number)
    assert copy.checksum in (None, checksum), "the checksum is wrong"
    return b"".join(pages)


def newest_line(objects, prefix, wrapping_key):
    """The highest base, and its timeline with what its own epoch has added."""
    name = max(name for name in objects if re.fullmatch(rf"{prefix}e\d{{16}}/base", name))
    folder = name.removesuffix("base")
    epoch = int(folder[-17:-1])
    base = read_base(objects, name, wrapping_key)
    snapshots, spans = base.body["line"]
    last = 0
    for name in objects:
        if found := re.fullmatch(
            rf"{folder}(segment|snapshot|pack)-(\d{{16}})(?:-(\d{{16}}))?", name
        ):
            last = max(last, int(found[2]))
            if found[1] == "snapshot":
                snapshots = [*snapshots, [epoch, int(found[2]), int(found[3])]]
    return base, [sorted(snapshots), [*spans, [epoch, 1, last]]]


def read_ledger(objects, prefix, data_key, timeline, start=-1):
    """The file at the end of a timeline, built from its snapshot number `start`."""
    snapshots, spans = timeline
    epoch, sequence, time_ms = snapshots[start]
    image, tip, objects = b"", (0, 0), dict(objects)
    if epoch:
        name = f"{prefix}e{epoch:016}/snapshot-{sequence:016}-{time_ms:016}"
        copy = read_copy(objects, name, data_key)
        assert (copy.time_ms, len(copy.pages)) == (time_ms, copy.page_count)
        image, tip = applied(copy, image), copy.parent
    for pack in [n for n in objects for e, *_ in spans if n.startswith(f"{prefix}e{e:016}/pack-")]:
        objects |= read_pack(objects, pack, data_key)[1]
    for position in ((e, n) for e, first, last in spans for n in range(first, last + 1)):
        if position > (epoch, sequence):
            copy = read_copy(objects, prefix + "e{:016}/segment-{:016}".format(*position), data_key)
            assert copy.parent == tip
            image, tip = applied(copy, image), position
    return image
