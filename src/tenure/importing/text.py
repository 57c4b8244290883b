"""From a script's bytes to its text. Line ends stay as they are: a literal may hold them."""

import codecs
import re
from collections.abc import Iterator
from typing import BinaryIO

from tenure.errors import InvalidSourceError

_CHUNK_BYTES = 1 << 16

_NOT_TEXT = (
    (rb"\x1f\x8b", "it is compressed with gzip; unpack it first"),
    (rb"PK\x03\x04", "it is a zip archive or a spreadsheet; import the SQL or database in it"),
    (rb"\x28\xb5\x2f\xfd", "it is compressed with zstd; unpack it first"),
    (rb"\xfd7zXZ\0", "it is compressed with xz; unpack it first"),
    (rb"BZh[1-9]", "it is compressed with bzip2; unpack it first"),
    (rb"7z\xbc\xaf", "it is a 7z archive; unpack it first"),
    (rb"(?s:.{257})ustar(?:\0|  \0)", "it is a tar archive; unpack it first"),
    (rb"PGDMP", "it is a PostgreSQL archive; convert it to SQLite first"),
    (rb"\x37\x7f\x06[\x82\x83]", "it is a database's -wal file; import the database beside it"),
    (rb"SQLite format 3", "it is a database file whose header is truncated or damaged"),
)
# With no byte order mark, the zeros around the first character, which is ASCII, tell the width.
_WIDE = (
    (rb"\xff\xfe\0\0|[\t-~]\0\0\0", "UTF-32LE"),
    (rb"\0\0\xfe\xff|\0\0\0[\t-~]", "UTF-32BE"),
    (rb"\xff\xfe|[\t-~]\0", "UTF-16LE"),
    (rb"\xfe\xff|\0[\t-~]", "UTF-16BE"),
)
# A dump is UTF-8 but for the values that were not, so no one encoding need fit the whole file.
_NOT_DECODED = (
    "if the file is a dump, a value there holds other bytes: import the database file, which keeps"
    " them, or correct that value alone, as converting the whole file would garble other rows."
    " If an editor wrote it, save it from there as UTF-8"
)
_BINARY = "it is binary or encrypted, neither a SQLite database nor a script"
# Far more control characters than a script's literals hold; random bytes have one in ten.
_CONTROLS = re.compile(rb"[\0-\x08\x0e-\x1f]")
_MAX_CONTROLS_SHARE = 0.04


def read_text(file: BinaryIO) -> Iterator[str]:
    """The text in pieces, from UTF-8, UTF-16 or UTF-32. Any other encoding would be a guess."""
    chunk = file.read(_CHUNK_BYTES)
    encoding = _encoding_of(chunk)
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    while chunk:
        try:
            text = decoder.decode(chunk)
        except UnicodeDecodeError as error:
            if encoding == "UTF-8" and _looks_binary(chunk) and file.tell() <= _CHUNK_BYTES:
                raise InvalidSourceError(_BINARY) from None
            line += error.object[: error.start].decode(encoding).count("\n")
            raise InvalidSourceError(
                f"line {line}: unknown encoding, as this is not {encoding}; {_NOT_DECODED}"
            ) from None
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise InvalidSourceError(
                f"line {line}: a NUL byte, so the file is binary, damaged, or in mixed encodings"
            )
        line += text.count("\n")
        yield text
        chunk = file.read(_CHUNK_BYTES)
    unfinished, _ = decoder.getstate()
    if unfinished:
        raise InvalidSourceError(
            f"line {line}: the file ends inside a character, so it is truncated or not {encoding}"
        )


def _encoding_of(head: bytes) -> str:
    if not head:
        raise InvalidSourceError("it is empty")
    for pattern, cause in _NOT_TEXT:
        if re.match(pattern, head):
            raise InvalidSourceError(cause)
    return next((name for pattern, name in _WIDE if re.match(pattern, head)), "UTF-8")


def _looks_binary(head: bytes) -> bool:
    return len(_CONTROLS.findall(head)) > len(head) * _MAX_CONTROLS_SHARE
