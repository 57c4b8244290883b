"""The archive: a second copy store, for packs and snapshots (COPY-29).

Bases and fresh segments stay in the first store, so a commit never waits for this one. A tenant's
*markers* there name the archive by its id, so that a missing or wrong one is never taken for lost
copies. objects.py writes the markers, and decides where each object goes.
"""

import re
import secrets

from tenure.calls import call_store_retrying
from tenure.copies.store import CopyStore
from tenure.errors import StoreMismatchError, StoreUnavailableError

ID_NAME = "archive-id"

_ID_BYTES = 16
_ID = re.compile(r"[0-9a-f]{32}")
_NONE_GIVEN = "none was given; pass archive=, --archive or TENURE_ARCHIVE"
_ANOTHER_GIVEN = f"the one given has another {ID_NAME} or none; check where it points"


class WrongArchiveError(StoreMismatchError):
    """A tenant's archive is not the one given. Unlike other mismatches, it shows no rival owner."""


def stored_id(archive: CopyStore) -> str | None:
    data = call_store_retrying(archive.get, ID_NAME)
    return None if data is None else data.decode(errors="replace").strip()


def claim_id(archive: CopyStore) -> str:
    """The archive's id, which the first to ask gives it."""
    if (found := stored_id(archive)) is None:
        call_store_retrying(archive.put_if_absent, ID_NAME, secrets.token_hex(_ID_BYTES).encode())
        found = stored_id(archive)
    if not (found and _ID.fullmatch(found)):
        raise StoreUnavailableError(f"the archive's object {ID_NAME} holds no id; restore it")
    return found


def require_archive(archive: CopyStore | None, wanted: set[str], prefix: str) -> CopyStore:
    """The archive, if it is the one that the markers under `prefix` name."""
    if archive is not None and wanted == {stored_id(archive)}:
        return archive
    told = _NONE_GIVEN if archive is None else _ANOTHER_GIVEN
    raise WrongArchiveError(f"{prefix} uses the archive {', '.join(sorted(wanted))}, but {told}")
