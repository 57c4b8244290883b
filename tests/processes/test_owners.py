"""Local stores that belong to another user, or that nobody may write."""

import os
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from models.defaults import ACME, ALICE, BOB
from tenure import Router, StoreUnavailableError, operations
from tests.copies.support import seats_in
from tests.fleet import book, seats

SERVICE = 65534
IS_ROOT = os.geteuid() == 0

stores = pytest.mark.parametrize("copies", [None, "file:{}/copies"], ids=["embedded", "file"])


@pytest.fixture
def home():
    """The service's own folder, which pytest's would not let it reach."""
    with tempfile.TemporaryDirectory() as name:
        with Router(Path(name, "warm-up")) as router:  # the service may not reach every module
            router.open_tenant(ACME, ALICE).run(book("1A"))
        shutil.rmtree(Path(name, "warm-up"))
        if IS_ROOT:
            os.chown(name, SERVICE, SERVICE)
        yield Path(name)


@contextmanager
def as_service():
    """Root ignores every mode."""
    earlier = os.geteuid()
    os.seteuid(SERVICE if IS_ROOT else earlier)
    try:
        yield
    finally:
        os.seteuid(earlier)


def router_in(folder, copies):
    return Router(folder / "data", copies=copies and copies.format(folder))


@pytest.mark.spec("FILE-4")
@stores
@pytest.mark.parametrize("taken", ["at rest", "in use"])
def test_a_read_only_backup_can_be_exported_and_verified(home, copies, taken):
    backup = home / "backup"
    with as_service(), router_in(home / "live", copies) as router:
        router.open_tenant(ACME, ALICE).run(book("1A"))
        if taken == "at rest":
            router.close()
        shutil.copytree(home / "live", backup, ignore=shutil.ignore_patterns("work", "_drafts"))
    for path in backup, *backup.rglob("*"):
        path.chmod(0o500 if path.is_dir() else 0o400)

    with as_service(), router_in(backup, copies) as router:
        router.export(ACME, ALICE, home / "export.db")
        assert [each.problems for each in operations.verify(router)] == [()]
        with pytest.raises(StoreUnavailableError, match="can only read it"):
            router.open_tenant(ACME, BOB)

    assert seats_in(home / "export.db") == ["1A"]


@pytest.mark.spec("FILE-5")
@pytest.mark.skipif(not IS_ROOT, reason="it needs root")
@stores
@pytest.mark.parametrize("first", ["the service", "root"])
def test_what_root_makes_in_a_services_store_is_the_services(home, copies, first):
    if first == "the service":
        with as_service(), router_in(home, copies) as router:
            router.open_tenant(ACME, ALICE)

    with router_in(home, copies) as command:
        for tenant_id in ALICE, BOB:
            command.open_tenant(ACME, tenant_id).run(book("1A"))

    assert {path.stat().st_uid for path in home.rglob("*")} == {SERVICE}
    with as_service(), router_in(home, copies) as router:
        for tenant_id in ALICE, BOB:
            router.open_tenant(ACME, tenant_id).run(book("2B"))
            assert router.open_tenant(ACME, tenant_id).run(seats) == ["1A", "2B"]
