"""`RuledLeaseStore`: what it asks of a binding's `transact`, and what it makes of the answers."""

import pytest

from tenure.errors import LeaseHeldError
from tenure.lease.rules import ORIGIN, Holder, LeaseRecord, Position
from tenure.lease.store import Renewal, RuledLeaseStore

ME = Holder("me", 1)
GRANTED = LeaseRecord(1, "me", "here", 1500)


class Rows(RuledLeaseStore):
    def __init__(self):
        self.now_ms = 1000
        self.rows = {}
        self.locked = []
        self.written = []

    def transact(self, names, decide):
        changed = decide({n: self.rows[n] for n in names if n in self.rows}, self.now_ms)
        self.locked.append(list(names))
        self.written += changed
        self.rows.update(changed)


@pytest.fixture
def rows():
    rows = Rows()
    rows.rows["a"] = GRANTED
    return rows


@pytest.mark.spec("LEASE-3")
def test_a_missing_row_is_granted_in_epoch_one(rows):
    assert rows.acquire("b", "me", "here", 500) == rows.rows["b"] == GRANTED
    assert (rows.locked, rows.written) == ([["b"]], ["b"])


@pytest.mark.spec("LEASE-2", "LEASE-3")
@pytest.mark.parametrize("owner", ["me", "you"])
def test_a_lease_is_held_until_the_millisecond_of_its_expiry(rows, owner):
    rows.now_ms = 1499
    with pytest.raises(LeaseHeldError) as refusal:
        rows.acquire("a", owner, None, 500)
    assert (refusal.value.record, rows.written) == (GRANTED, [])
    rows.now_ms = 1500
    assert rows.acquire("a", owner, None, 500) == LeaseRecord(2, owner, None, 2000)


@pytest.mark.spec("LEASE-1", "LEASE-4")
def test_a_batch_is_one_transaction_with_locks_in_order_and_answers_as_asked(rows):
    rows.rows["c"] = GRANTED
    renewals = [
        Renewal("c", ME, Position(1, 3), 700),
        Renewal("b", ME, ORIGIN, 800),
        Renewal("a", ME, Position(1, 4), 900),
        Renewal("a", Holder("me", 2), ORIGIN, 5000),
    ]
    assert rows.renew(renewals) == [True, False, True, False]
    assert rows.locked == [["a", "b", "c"]]
    assert rows.rows == {
        "a": LeaseRecord(1, "me", "here", 1900, 0, Position(1, 4)),
        "c": LeaseRecord(1, "me", "here", 1700, 0, Position(1, 3)),
    }


@pytest.mark.spec("LEASE-4", "LEASE-7")
def test_two_renewals_of_one_row_in_a_batch_build_on_each_other(rows):
    rows.renew([Renewal("a", ME, Position(1, 9), 900), Renewal("a", ME, Position(1, 2), 600)])
    assert rows.rows["a"] == LeaseRecord(1, "me", "here", 1900, 0, Position(1, 9))


@pytest.mark.spec("LEASE-4", "LEASE-5", "LEASE-6")
def test_an_expired_lease_can_only_be_released(rows):
    rows.now_ms = 1500
    assert rows.renew([Renewal("a", ME, ORIGIN, 500)]) == [False]
    assert rows.mark_forgotten("a", ME) is False
    assert rows.written == []
    assert rows.release("a", ME, Position(1, 2)) is True
    assert rows.rows["a"] == LeaseRecord(1, watermark=Position(1, 2))


@pytest.mark.spec("LEASE-6")
def test_forgetting_raises_the_floor_and_keeps_the_lease(rows):
    rows.now_ms = 1499
    assert rows.mark_forgotten("a", ME) is True
    assert rows.rows["a"] == LeaseRecord(1, "me", "here", 1500, floor=1)


@pytest.mark.spec("LEASE-4", "LEASE-5", "LEASE-6")
@pytest.mark.parametrize(
    ("name", "holder"),
    [("a", Holder("you", 1)), ("a", Holder("me", 0)), ("a", Holder("me", 2)), ("b", ME)],
)
def test_a_request_that_does_not_name_the_grant_writes_nothing(rows, name, holder):
    assert rows.renew([Renewal(name, holder, Position(9, 9), 500)]) == [False]
    assert rows.release(name, holder, Position(9, 9)) is False
    assert rows.mark_forgotten(name, holder) is False
    assert rows.written == []
