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
    return _pages(store, "" if organization is None else organization_prefix(organization))


def _pages(store: LeaseStore, prefix: str) -> Iterator[TenantInfo]:
    after = ""
    while page := ask(store.list, prefix, after, PAGE):
        for after, record in page:
            if exists(record):
                organization, _, tenant_id = after.partition("/")
                yield TenantInfo(organization, tenant_id, record)
