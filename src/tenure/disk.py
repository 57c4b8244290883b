"""Making local files durable, and usable by whoever owns their folder."""

import fcntl
import os
from contextlib import suppress
from pathlib import Path

from tenure.calls import suppress_failure


def sync(path: Path) -> None:
    """Flush a file, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync_descriptor(descriptor)
    finally:
        os.close(descriptor)


def sync_descriptor(descriptor: int) -> None:
    """`sync`, for a file that is already open."""
    # On macOS, fsync stops at the drive's cache.
    if full := getattr(fcntl, "F_FULLFSYNC", None):
        fcntl.fcntl(descriptor, full)
    else:
        os.fsync(descriptor)


def make_folder(folder: Path) -> None:
    """Make a private folder, unless it is there."""
    with suppress(FileExistsError):
        folder.mkdir(mode=0o700)
        give_to_folder_owner(folder)


def make_folders(folder: Path, mode: int = 0o700) -> None:
    """Durably make a folder and any missing parents. `mode` applies only to the folder itself."""
    if not folder.is_dir():
        make_folders(folder.parent, 0o777)
        folder.mkdir(mode, exist_ok=True)
        give_to_folder_owner(folder)
        sync(folder.parent)


def make_file(path: Path, mode: int) -> None:
    """Make an empty file, unless it is there."""
    with suppress(FileExistsError):
        path.touch(mode, exist_ok=False)
        give_to_folder_owner(path)


def give_to_folder_owner(made: Path) -> None:
    """FILE-5: when running as root, give a new file or folder to the owner of its parent folder.

    Otherwise a command run under `sudo` could lock the service out of its own store.
    """
    if os.geteuid():
        return
    # The stat and the chown use one descriptor of the folder, so that a symbolic link swapped in
    # between them cannot make root give away another file.
    folder = os.open(made.parent, os.O_RDONLY | os.O_DIRECTORY)
    try:
        owner = os.fstat(folder)
        if owner.st_uid:
            # Some mounts and containers let nobody change an owner.
            with suppress_failure(OSError):
                ids = owner.st_uid, owner.st_gid
                os.chown(made.name, *ids, dir_fd=folder, follow_symlinks=False)
    finally:
        os.close(folder)


def is_writable(path: Path) -> bool:
    return os.access(path, os.W_OK, effective_ids=True)
