"""The local files of an import and of an export."""

import os
import sqlite3
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TypeVar

from tenure.disk import sync
from tenure.errors import UsageError
from tenure.ids import TenantKey
from tenure.ledger.file import make_plain
from tenure.pages import Image
from tenure.replica.workdir import Workdir
from tenure.runtime import Runtime

T = TypeVar("T")

_READ = "rb"
_SIZES = "SELECT * FROM pragma_page_size, pragma_page_count"
_COMPANIONS = ("-wal", "-shm", "-journal")
_SCRATCH_PREFIX = ".tenure-export-"
_PRIVATE = 0o600


def with_image(path: Path, use: Callable[[Image], T]) -> T:
    """Call `use` on the pages of a closed database file."""
    with closing(sqlite3.connect(path)) as db:
        [(page_size, page_count)] = db.execute(_SIZES)
    with path.open(_READ) as file:
        return use(Image(partial(os.pread, file.fileno()), page_size, page_count))


def write_export(
    key: TenantKey, target: Path, replace: bool, runtime: Runtime, build: Callable[[Path], None]
) -> None:
    """COPY-17: have `build` make the file beside `target`, and put it there only when whole."""
    _check_target(target, replace)
    # FILE-2: as a workdir, it sweeps what a killed export has left here.
    beside = Workdir(target.parent, runtime, _SCRATCH_PREFIX)
    with closing(beside), beside.scratch(key) as path:
        build(path)
        make_plain(path)
        path.chmod(_PRIVATE)
        sync(path)
        _check_target(target, replace)
        path.replace(target)
        sync(target.parent)


def _check_target(target: Path, replace: bool) -> None:
    if not os.path.isdir(target.parent):
        raise UsageError(f"nothing can be written in {target.parent}: it is not a folder")
    if os.path.lexists(target):
        if not os.path.isfile(target):
            raise UsageError(f"{target} is not a regular file; name a file to export to")
        if not replace:
            raise UsageError(f"{target} exists; to replace it, pass replace=True or --replace")
    for suffix in _COMPANIONS:
        # SQLite would apply it to the new file.
        if os.path.lexists(f"{target}{suffix}"):
            raise UsageError(f"{target}{suffix} shows a database in use there; export elsewhere")
