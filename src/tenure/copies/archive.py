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

from tenure.calls import call_store, call_store_retrying
from tenure.copies.store import CopyStore
from tenure.errors import StoreMismatchError

# The dot keeps these apart from the names of organizations.
ID_NAME = "archive.id"
REVOKED = "archive.revoked-"
IN_USE = "archive.in-use"
_CLAIM = "archive.claim-"

_YES = b"yes"
_ID_BYTES = 16
_ID = re.compile(rb"\s*([0-9a-f]{32})\s*")
_NONE_GIVEN = "none was given; pass archive=, --archive or TENURE_ARCHIVE"
_ANOTHER_GIVEN = f"the one given has another {ID_NAME} or none; check where it points"


class WrongArchiveError(StoreMismatchError):
    """A tenant's archive is not the one given. Unlike other mismatches, it shows no rival owner."""


def require_archive(archive: CopyStore | None, wanted: set[str], user: str) -> CopyStore:
    """The archive, if it is the one that `user` names, as a tenant does by its markers."""
    if archive is not None and wanted == {_id_in(archive, ID_NAME)}:
        return archive
    told = _NONE_GIVEN if archive is None else _ANOTHER_GIVEN
    raise WrongArchiveError(f"{user} uses the archive {', '.join(sorted(wanted))}, but {told}")


def require_no_other(archive: CopyStore | None, copies: CopyStore) -> None:
    """Raise if the copy store has begun to use an archive, and this is not that one.

    An archive that is lost or unmounted looks new. With a second one, none could serve all tenants.
    """
    if in_use := _id_in(copies, IN_USE):
        require_archive(archive, {in_use}, f"according to {IN_USE}, the copy store")


def require_claim(archive: CopyStore, copies: CopyStore) -> str:
    """The archive's id, if it is this copy store's."""
    if not (found := _id_in(archive, ID_NAME)):
        raise WrongArchiveError(f"the archive's {ID_NAME} is damaged or gone; check its place")
    if not (token := _token(copies, found)):
        raise WrongArchiveError(
            f"the archive is another deployment's, as the copy store has no {claim_name(found)};"
            " use another prefix, or see docs/copies.md if that object was lost"
        )
    if call_store_retrying(archive.get, REVOKED + token) is not None:
        raise WrongArchiveError(
            "the archive has moved to another copy store; use that one, or if the move recovered"
            f" no tenant, undo it by deleting {REVOKED}{token} in the archive"
        )
    return found


def has_claim(archive: CopyStore, copies: CopyStore) -> bool:
    try:
        require_claim(archive, copies)
    except WrongArchiveError:
        return False
    return True


def require_claim_unless_new(archive: CopyStore, copies: CopyStore) -> str | None:
    """`require_claim`, but None for an archive that this copy store may yet claim."""
    require_no_other(archive, copies)
    is_new = call_store_retrying(archive.get, ID_NAME) is None
    return None if is_new else require_claim(archive, copies)


def claim(archive: CopyStore, copies: CopyStore) -> str:
    """The archive's id. One that has none yet gets one, and becomes this copy store's."""
    if not (found := require_claim_unless_new(archive, copies)):
        new_id = secrets.token_hex(_ID_BYTES)
        # The claim first, so that no failure leaves an id that nobody has claimed.
        _put_claim(copies, new_id)
        call_store_retrying(archive.put_if_absent, ID_NAME, new_id.encode())
        found = require_claim(archive, copies)
    call_store_retrying(copies.put_if_absent, IN_USE, found.encode())
    return found


def move_claim(archive: CopyStore, source: CopyStore, target: CopyStore) -> None:
    """OPS-10: if the archive was ever `source`'s, make it `target`'s. It is safe to repeat."""
    for copies in source, target:
        require_no_other(archive, copies)
    if not ((found := _id_in(archive, ID_NAME)) and (token := _token(source, found))):
        return
    if not has_claim(archive, target):
        require_claim(archive, source)  # or two moves from one source would both have the archive
        if _token(target, found):  # an earlier move has revoked it
            call_store(target.delete, claim_name(found))
        _put_claim(target, found)
    claim(archive, target)
    # The two may be one store under two names.
    if token != _token(target, found):
        call_store_retrying(archive.put_if_absent, REVOKED + token, _YES)


def claim_name(archive_id: str) -> str:
    return _CLAIM + archive_id


def _put_claim(copies: CopyStore, archive_id: str) -> None:
    call_store_retrying(copies.put_if_absent, claim_name(archive_id), os.urandom(_ID_BYTES))


def _token(copies: CopyStore, archive_id: str) -> str | None:
    """What the claim holds. By this the archive knows the copy store."""
    data = call_store_retrying(copies.get, claim_name(archive_id))
    return None if data is None else data.hex()


def _id_in(store: CopyStore, name: str) -> str | None:
    """The archive's id that this object holds, if it does. White space may surround it."""
    found = _ID.fullmatch(call_store_retrying(store.get, name) or b"")
    return found and found[1].decode()
