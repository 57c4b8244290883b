"""Compressing and sealing, bound to an object's name. spec/format.md gives the layout."""

import hmac
import os
import sys
from collections import deque

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from tenure.errors import CopyDamagedError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAGIC = b"TNR\x01"
KEY_BYTES = 32

_SALT_BYTES = 32
_INFO = b"tenure object"
_NONCE = bytes(12)  # each derived key seals one message
_LEVEL = 1
_KEY_ID = b"tenure key id"
_KEY_ID_BYTES = 8
_DIGEST = "sha256"
_compressors: deque[zstd.ZstdCompressor] = deque(maxlen=4)


def new_data_key() -> bytes:
    return os.urandom(KEY_BYTES)


def key_id(key: bytes) -> str:
    return hmac.digest(key, _KEY_ID, _DIGEST)[:_KEY_ID_BYTES].hex()


def seal(key: bytes, name: str, content: bytes, header: bytes = b"") -> bytes:
    salt = os.urandom(_SALT_BYTES)
    packed = _compress(content)
    return MAGIC + salt + _cipher(key, salt).encrypt(_NONCE, packed, _binding(name, header))


def unseal(key: bytes, name: str, sealed: bytes, header: bytes = b"") -> bytes:
    body = len(MAGIC) + _SALT_BYTES
    cipher = _cipher(key, sealed[len(MAGIC) : body])
    try:
        if sealed.startswith(MAGIC):
            packed = cipher.decrypt(_NONCE, memoryview(sealed)[body:], _binding(name, header))
            return zstd.decompress(packed)
    except InvalidTag:
        pass
    raise damaged(name, "does not verify")


def damaged(name: str, how: str) -> CopyDamagedError:
    return CopyDamagedError(
        f"the copy {name} {how}; check that this is the right copy store,"
        " put the object back from a backup, or run `tenure recover`"
    )


def _compress(content: bytes) -> bytes:
    """Making a compressor costs more than compressing a page, so idle ones are kept."""
    try:
        compressor = _compressors.pop()
    except IndexError:
        compressor = zstd.ZstdCompressor(_LEVEL)
    packed = compressor.compress(content, compressor.FLUSH_FRAME)
    _compressors.append(compressor)
    return packed


def _binding(name: str, header: bytes) -> bytes:
    return MAGIC + name.encode() + header


def _cipher(key: bytes, salt: bytes) -> AESGCM:
    return AESGCM(HKDF(SHA256(), KEY_BYTES, salt, _INFO).derive(key))
