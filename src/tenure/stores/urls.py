"""Opens the store that a folder or a URL names."""

import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Protocol
from urllib.parse import unquote

from tenure.copies.store import CopyStore
from tenure.errors import UsageError
from tenure.lease.store import LeaseStore
from tenure.runtime import Runtime
from tenure.stores.directory import DirectoryCopyStore
from tenure.stores.servers.opening import DIALECTS, open_s3_copies, open_sql_copies, open_sql_leases
from tenure.stores.sqlite import SqliteCopyStore, SqliteLeaseStore

Location = str | os.PathLike[str]
"""Where a store is: a folder, or a URL."""

# The two files of an embedded folder.
LEASES_FILE, COPIES_FILE = "leases.db", "copies.db"

_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*):(.*)", re.DOTALL)
_MISTYPED_URL = re.compile(r"://|//[^/]*:[^/]*@")


class OpenLeaseStore(LeaseStore, Protocol):
    """A lease store that `open_lease_store` opened, and that its caller must close."""

    def close(self) -> None: ...


class OpenCopyStore(CopyStore, Protocol):
    """A copy store that `open_copy_store` opened, and that its caller must close."""

    def close(self) -> None: ...


def open_lease_store(url: Location, *, runtime: Runtime | None = None) -> OpenLeaseStore:
    """The lease store in an embedded folder or at a URL, created if missing. Close it after use."""
    runtime = runtime or Runtime()
    scheme, rest = _split(url)
    if scheme in ("", "sqlite"):
        return SqliteLeaseStore(_path(rest) if scheme else _folder(rest) / LEASES_FILE, runtime)
    if scheme in DIALECTS:
        return open_sql_leases(str(url), runtime)
    raise UsageError(
        f"leases go in a folder or at a sqlite:, mysql: or postgresql: URL, not {scheme}:"
    )


def open_copy_store(url: Location, *, runtime: Runtime | None = None) -> OpenCopyStore:
    """The copy store in an embedded folder or at a URL, created if missing. Close it after use."""
    runtime = runtime or Runtime()
    scheme, rest = _split(url)
    if scheme in ("", "sqlite"):
        return SqliteCopyStore(_path(rest) if scheme else _folder(rest) / COPIES_FILE, runtime)
    if scheme == "file":
        return DirectoryCopyStore(_path(rest))
    if scheme in DIALECTS:
        return open_sql_copies(str(url), runtime)
    if scheme == "s3":
        return open_s3_copies(str(url), runtime)
    raise UsageError(
        "copies go in a folder or at a sqlite:, file:, mysql:, postgresql: or s3: URL,"
        f" not {scheme}:"
    )


def embedded_folder(url: Location) -> Path | None:
    """The folder that `url` names, or None if it is a URL."""
    scheme, rest = _split(url)
    return None if scheme else _folder(rest)


def local_path(
    url: Location, file_in_folder: str, schemes: Collection[str] = ("sqlite", "file")
) -> Path | None:
    """Where a local store lies: `file_in_folder` in an embedded folder, or the path of a URL.

    It is None for a URL with no path, or with a scheme that is not in `schemes`. This opens
    nothing, and leaves it to the opening to refuse a URL with a host or options.
    """
    scheme, rest = _split(url)
    if not scheme:
        return _folder(rest) / file_in_folder
    return Path(unquote(rest)).expanduser() if scheme in schemes and rest else None


def copies_beside(url: Location) -> Location:
    """Where copies go by default. SQLite keeps them in a file apart from the leases."""
    scheme, _ = _split(url)
    return f"{url}.copies" if scheme == "sqlite" else url


def _split(url: Location) -> tuple[str, str]:
    """Return the scheme in lower case and the rest. A folder has the scheme ""."""
    found = _URL.fullmatch(url) if isinstance(url, str) else None
    if found:
        return found[1].lower(), found[2]
    # If we took this for a folder, we would make a store that no other replica shares, and whose
    # path may hold a password.
    if isinstance(url, str) and _MISTYPED_URL.search(url):
        raise UsageError("the store looks like a mistyped URL; check how it starts")
    return "", os.fspath(url)


def _folder(text: str) -> Path:
    if not text or "\0" in text:
        raise UsageError("the store's path is empty or holds a NUL")
    # The path is made absolute, so that it stays right if the process changes its directory.
    return Path(text).expanduser().absolute()


def _path(rest: str) -> Path:
    """The path of `scheme:relative`, `scheme:/absolute` or `scheme:///absolute`."""
    if rest.startswith("//") and not rest.startswith("///"):
        raise UsageError("a local URL has no host: write scheme:///absolute/path or scheme:path")
    if "?" in rest or rest.lstrip("/") == ":memory:":
        raise UsageError("a local URL names a path on disk, and takes no options")
    return _folder(unquote(rest))
