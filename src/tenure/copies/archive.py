"""The archive: a second copy store, for packs and snapshots (COPY-29).

Bases and fresh segments stay in the first store, so a commit never waits for this one. A tenant's
*markers* there name the archive by its id, so that a missing or wrong one is never taken for lost
copies. objects.py writes the markers, and decides where each object goes.

The copy store in turn holds a *claim* to the archive. Without one, a second deployment that was
given the same archive would take the first one's objects for its own garbage. So would the
copy store that a deployment has moved away from, and a move therefore revokes its claim.
"""

import os
import re
import secrets

from tenure.calls import call_store_retrying
from tenure.copies.store import CopyStore
from tenure.errors import StoreMismatchError

ID_NAME = "archive-id"
REVOKED = "archive-revoked-"

_IN_USE = "archive-in-use"
_YES = b"yes"
_ID_BYTES = 16
_ID = re.compile(rb"\s*([0-9a-f]{32})\s*")
_FOREIGN = f"the archive is another deployment's, or its {ID_NAME} is damaged; use another prefix"
_EMPTY = f"these copies have an archive, but the one given has no {ID_NAME}; check its place"
_NONE_GIVEN = "none was given; pass archive=, --archive or TENURE_ARCHIVE"
_ANOTHER_GIVEN = f"the one given has another {ID_NAME} or none; check where it points"


class WrongArchiveError(StoreMismatchError):
    """A tenant's archive is not the one given. Unlike other mismatches, it shows no rival owner."""


def stored_id(archive: CopyStore) -> str | None:
    """The archive's id, or None unless it has one. White space may surround it."""
    found = _ID.fullmatch(call_store_retrying(archive.get, ID_NAME) or b"")
    return found and found[1].decode()


def claim_name(archive_id: str) -> str:
    return f"{ID_NAME}-{archive_id}"


def _claim_in(copies: CopyStore, archive_id: str) -> str | None:
    """The random token by which the archive knows this copy store."""
    data = call_store_retrying(copies.get, claim_name(archive_id))
    return None if data is None else data.hex()


def claimed_id(archive: CopyStore, copies: CopyStore) -> str | None:
    """The archive's id, if it is this copy store's."""
    if (found := stored_id(archive)) and (token := _claim_in(copies, found)):
        return found if call_store_retrying(archive.get, REVOKED + token) is None else None
    return None


def require_claim(archive: CopyStore, copies: CopyStore) -> str:
    if found := claimed_id(archive, copies):
        return found
    raise WrongArchiveError(_FOREIGN)


def claim(archive: CopyStore, copies: CopyStore) -> str:
    """The archive's id. One that has none yet gets one, and becomes this copy store's."""
    if call_store_retrying(archive.get, ID_NAME) is None:
        # An archive that is lost or unmounted looks new. With a second id, none could serve all.
        if call_store_retrying(copies.get, _IN_USE):
            raise WrongArchiveError(_EMPTY)
        new_id = secrets.token_hex(_ID_BYTES)
        # The claim first, so that no failure leaves an id that nobody has claimed.
        _put_claim(copies, new_id)
        call_store_retrying(archive.put_if_absent, ID_NAME, new_id.encode())
        call_store_retrying(copies.put_if_absent, _IN_USE, _YES)
    return require_claim(archive, copies)


def move_claim(archive: CopyStore, source: CopyStore, target: CopyStore) -> None:
    """OPS-10: if the archive is `source`'s, make it `target`'s. It is safe to repeat."""
    if found := claimed_id(archive, source):
        _put_claim(target, found)
        call_store_retrying(target.put_if_absent, _IN_USE, _YES)
        # The two may be one store under two names.
        if (token := _claim_in(source, found)) != _claim_in(target, found):
            call_store_retrying(archive.put_if_absent, f"{REVOKED}{token}", _YES)


def _put_claim(copies: CopyStore, archive_id: str) -> None:
    call_store_retrying(copies.put_if_absent, claim_name(archive_id), os.urandom(_ID_BYTES))


def require_archive(archive: CopyStore | None, wanted: set[str], prefix: str) -> CopyStore:
    """The archive, if it is the one that the markers under `prefix` name."""
    if archive is not None and wanted == {stored_id(archive)}:
        return archive
    told = _NONE_GIVEN if archive is None else _ANOTHER_GIVEN
    raise WrongArchiveError(f"{prefix} uses the archive {', '.join(sorted(wanted))}, but {told}")
