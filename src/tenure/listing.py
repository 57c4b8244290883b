"""Listing the tenants that exist. It needs no key and no lease."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from tenure.calls import call_store_retrying
from tenure.copies.store import CopyStore
from tenure.ids import organization_prefix
from tenure.lease.rules import LeaseRecord, exists
from tenure.lease.store import LeaseStore

PAGE = 1000

_BASE = re.compile(r"[^/]+/t-[0-9a-f]+/e[0-9]+/base")


@dataclass(frozen=True, slots=True)
class TenantInfo:
    """A tenant that exists, with its lease row."""

    organization: str
    tenant_id: str
    record: LeaseRecord


def list_tenants(store: LeaseStore, organization: str | None = None) -> Iterator[TenantInfo]:
    """The tenants that exist, in order of their names, fetched a page at a time."""
    rows = list_rows(store, "" if organization is None else organization_prefix(organization))
    return (_info(name, record) for name, record in rows if exists(record))


def list_rows(store: LeaseStore, prefix: str) -> Iterator[tuple[str, LeaseRecord]]:
    """Every lease row under `prefix`, even of tenants that were forgotten or never created."""
    after = ""
    while page := call_store_retrying(store.list, prefix, after, PAGE):
        yield from page
        after, _ = page[-1]


def holds_tenants(leases: LeaseStore, copies: CopyStore) -> bool:
    """Whether either store has a tenant. The copies count too, in case the lease store was lost."""
    return any(list_tenants(leases)) or call_store_retrying(
        lambda: any(map(_BASE.fullmatch, copies.list("")))
    )


def _info(name: str, record: LeaseRecord) -> TenantInfo:
    organization, _, tenant_id = name.partition("/")
    return TenantInfo(organization, tenant_id, record)
