"""Fixtures for the tests of the ledger: an open tenant with one table, and connections to it."""

import pytest

from tenure.testing import MemoryCopyStore, MemoryLeaseStore
from tests import fleet as fleets
from tests.ledger import remotely
from tests.ledger.remotely import owner_process, pytest_collection_modifyitems  # noqa: F401


class _ClosableLeases(MemoryLeaseStore):
    """The lease store in memory, with the `close` that `Fleet` calls."""

    def close(self):
        pass


class _ClosableCopies(MemoryCopyStore):
    """The copy store in memory, with the `close` that `Fleet` calls."""

    def close(self):
        pass


@pytest.fixture
def fleet(tmp_path, monkeypatch):
    """On stores in memory: they are faster, and leave the live ledger as the only file."""
    monkeypatch.setattr(fleets, "open_lease_store", lambda _, runtime: _ClosableLeases(runtime))
    monkeypatch.setattr(fleets, "open_copy_store", lambda _, runtime: _ClosableCopies())
    fleet = fleets.Fleet(tmp_path)
    yield fleet
    fleet.close()


@pytest.fixture
def tenant(request):
    """With a table `t` that holds 1, 2 and 3."""
    is_remote = request.config.getoption("remote")
    tenant = (
        remotely.open_tenant(request) if is_remote else request.getfixturevalue("replica").open()
    )
    with tenant.transaction() as db:
        db.execute("create table t (x unique)")
        db.execute("insert into t values (1), (2), (3)")
    return tenant


@pytest.fixture
def db(tenant):
    db = tenant.connect()
    yield db
    db.close()


@pytest.fixture
def auto(tenant):
    db = tenant.connect(autocommit=True)
    yield db
    db.close()
