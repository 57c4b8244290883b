"""A second reader of the WAL, which trusts the checksums that tenure skips."""

import struct

_LITTLE_ENDIAN_MAGIC = 0x377F0682


def replay(main: bytes, wal: bytes) -> bytes:
    """The ledger that SQLite would recover from these files. Every frame must verify."""
    if not wal:
        return main
    magic, page_size = struct.unpack_from(">I4xI", wal)
    pair = struct.Struct("<II" if magic == _LITTLE_ENDIAN_MAGIC else ">II")

    def checksum(data, a, b):
        for x, y in pair.iter_unpack(data):
            a = (a + x + b) & 0xFFFFFFFF
            b = (b + y + a) & 0xFFFFFFFF
        return a, b

    sums = checksum(wal[:24], 0, 0)
    image, page_count = bytearray(main), 0
    for offset in range(32, len(wal), 24 + page_size):
        number, page_count, salt, *stored = struct.unpack_from(">II8sII", wal, offset)
        page = wal[offset + 24 : offset + 24 + page_size]
        sums = checksum(wal[offset : offset + 8] + page, *sums)
        assert (salt, tuple(stored)) == (wal[16:24], sums), "a frame does not verify"
        image = image.ljust(number * page_size, b"\0")
        image[(number - 1) * page_size : number * page_size] = page
    assert page_count, "the last frame does not end a commit"
    return bytes(image[: page_count * page_size])
