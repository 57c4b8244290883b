"""The tenants that an operation covers: one, an organization's, or all."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from tenure.calls import call_store_retrying
from tenure.copies.storage import Storage
from tenure.copies.store import CopyStore
from tenure.errors import InvalidIdError, UsageError
from tenure.ids import TenantKey, organization_prefix
from tenure.listing import list_rows


class TenantSelection:
    """`one` is the tenant if just one was named, and `prefix` starts the names of all."""

    def __init__(self, organization: str | None, tenant_id: str | None) -> None:
        if organization is None and tenant_id is not None:
            raise UsageError("a tenant id needs its organization")
        self.one = None if tenant_id is None else TenantKey(organization or "", tenant_id)
        self.prefix = "" if organization is None else organization_prefix(organization)

    def in_either_store(self, storage: Storage) -> Iterator[TenantKey]:
        """Each with a row or with copies, even if it does not exist yet, or is forgotten."""
        seen = set()
        if not self.one:
            for key in _keys(name for name, _ in list_rows(storage.leases, self.prefix)):
                seen.add(key)
                yield key
        # A lease store restored from a backup has no row for the tenants made since.
        yield from sorted(self.in_copies(storage.copies) - seen, key=lambda key: key.name)

    def in_copies(self, store: CopyStore) -> set[TenantKey]:
        if self.one:
            return {self.one}
        return call_store_retrying(lambda: set(_keys(store.list(self.prefix))))


def _keys(names: Iterable[str]) -> Iterator[TenantKey]:
    for name in names:
        organization, _, rest = name.partition("/")
        # Names that are no tenant's, such as those of a conformance check, are passed over.
        with suppress(InvalidIdError):
            yield TenantKey(organization, rest.partition("/")[0])
