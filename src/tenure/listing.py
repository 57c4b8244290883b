"""Listing the tenants that exist. It needs no key and no lease."""

from collections.abc import Iterator
from dataclasses import dataclass

from tenure.calls import ask
from tenure.ids import organization_prefix
from tenure.lease.rules import LeaseRecord, exists
from tenure.lease.store import LeaseStore

PAGE = 1000


@dataclass(frozen=True, slots=True)
class TenantInfo:
    organization: str
    tenant_id: str
    record: LeaseRecord


def list_tenants(store: LeaseStore, organization: str | None = None) -> Iterator[TenantInfo]:
    """In order of their names, fetched a page at a time."""
    rows = list_rows(store, "" if organization is None else organization_prefix(organization))
    return (_info(name, record) for name, record in rows if exists(record))


def list_rows(store: LeaseStore, prefix: str) -> Iterator[tuple[str, LeaseRecord]]:
    after = ""
    while page := ask(store.list, prefix, after, PAGE):
        yield from page
        after, _ = page[-1]


def _info(name: str, record: LeaseRecord) -> TenantInfo:
    organization, _, tenant_id = name.partition("/")
    return TenantInfo(organization, tenant_id, record)
