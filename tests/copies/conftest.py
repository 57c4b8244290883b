"""Fixtures for the tests of the copies: stores in memory, and small chunks."""

import pytest

from tenure.copies import encoding
from tests.copies.support import PAGE, EditableLeases, UnorderedCopies
from tests.fleet import Fleet


@pytest.fixture
def fleet(tmp_path, monkeypatch):
    """The usual fleet, on stores in memory, which a test can damage, save and put back."""
    monkeypatch.setattr("tests.fleet.open_lease_store", lambda _, runtime: EditableLeases(runtime))
    monkeypatch.setattr("tests.fleet.open_copy_store", lambda _, runtime: UnorderedCopies())
    fleet = Fleet(tmp_path / "fleet")
    yield fleet
    fleet.close()


@pytest.fixture
def small_parts(monkeypatch):
    """Two pages to an object, so that a small ledger goes in chunks."""
    monkeypatch.setattr(encoding, "PART_BYTES", 2 * PAGE)
