"""The router's wrapping keys: given, from the environment, or the embedded folder's own."""

import os
import secrets
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from tenure.disk import give_to_folder_owner, sync, sync_descriptor
from tenure.errors import UsageError

KEY_BYTES = 32

_VARIABLE = "TENURE_KEY"


def given_keys(given: bytes | Sequence[bytes] | None, has_folder: bool) -> tuple[bytes, ...]:
    """The keys from the argument or the environment, newest first; none if neither has any."""
    if given is not None:
        keys = tuple(given) if isinstance(given, list | tuple) else (given,)
        valid = tuple(key for key in keys if isinstance(key, bytes) and len(key) == KEY_BYTES)
        if not keys or len(valid) != len(keys):
            raise UsageError(f"key must be {KEY_BYTES} bytes, or a list of such, newest first")
        return valid
    # An empty variable is refused as a mistake. It does not fall back to the folder's key.
    if _VARIABLE in os.environ:
        return _parse(os.environ[_VARIABLE], _VARIABLE)
    if not has_folder:
        raise UsageError(f"a key is needed: make one with `tenure keygen` and set {_VARIABLE}")
    return ()


def folder_keys(folder: Path, holds_tenants: Callable[[], bool]) -> tuple[bytes, ...]:
    """The keys in the folder's key file. FILE-1: one is made only if the stores hold no tenant."""
    path = folder / "key"
    try:
        if not os.path.lexists(path) and not holds_tenants():
            _create(path)
        # Look again: a replica that started at the same time may have made a key and a tenant.
        if not os.path.lexists(path):
            raise UsageError(
                f"the store at {folder} holds tenants, but there is no key; set {_VARIABLE} to"
                f" the one that they are sealed with, or put {path} back"
            )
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
    """Write a key and link it into place, so that one racing replica wins and none sees half."""
    with tempfile.NamedTemporaryFile("w", dir=path.parent, prefix=".key-") as file:
        give_to_folder_owner(Path(file.name))
        file.write(secrets.token_hex(KEY_BYTES) + "\n")
        file.flush()
        sync_descriptor(file.fileno())
        with suppress(FileExistsError):
            os.link(file.name, path)
    sync(path.parent)
