"""The router's wrapping keys: given, from the environment, or the embedded folder's own."""

import os
import secrets
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tenure.disk import sync, sync_open
from tenure.errors import UsageError

KEY_BYTES = 32

_VARIABLE = "TENURE_KEY"


def find_keys(given: bytes | Sequence[bytes] | None, folder: Path | None) -> tuple[bytes, ...]:
    """The keys, newest first."""
    if given is not None:
        keys = tuple(given) if isinstance(given, list | tuple) else (given,)
        valid = tuple(key for key in keys if isinstance(key, bytes) and len(key) == KEY_BYTES)
        if not keys or len(valid) != len(keys):
            raise UsageError(f"key must be {KEY_BYTES} bytes, or a list of such, newest first")
        return valid
    # Set but empty is a mistake, not a wish for the folder's key.
    if _VARIABLE in os.environ:
        return _parse(os.environ[_VARIABLE], _VARIABLE)
    if folder is None:
        raise UsageError(f"a key is needed: make one with `tenure keygen` and set {_VARIABLE}")
    path = folder / "key"
    try:
        if not path.exists():
            _create(path)
        return _parse(path.read_text(errors="replace"), str(path))
    except OSError as error:
        raise UsageError(f"the key file {path} cannot be used: {error.strerror}") from error


def _parse(text: str, where: str) -> tuple[bytes, ...]:
    with suppress(ValueError):
        keys = tuple(bytes.fromhex(part) for part in text.split(","))
        if all(len(key) == KEY_BYTES for key in keys):
            return keys
    raise UsageError(f"{where} must hold keys of {2 * KEY_BYTES} hex digits, with commas between")


def _create(path: Path) -> None:
    """Of replicas that start at once, one wins, and none sees half a key."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent, prefix=".key-") as file:
        file.write(secrets.token_hex(KEY_BYTES) + "\n")
        file.flush()
        sync_open(file.fileno())
        with suppress(FileExistsError):
            os.link(file.name, path)
    sync(path.parent)
