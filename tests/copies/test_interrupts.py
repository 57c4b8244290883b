"""A signal handler's exception in a flush or an open."""

import pytest

from tenure.copies import encoding
from tests.fleet import book, seats
from tests.interrupts import as_handler

pytestmark = pytest.mark.spec("STALL-3")


@pytest.mark.parametrize("after", [False, True])
def test_an_interrupted_flush_has_not_failed_and_the_next_one_makes_it_good(fleet, after):
    replica = fleet.replica()
    tenant = replica.open()
    replica.copies.on("put_if_absent", as_handler(TimeoutError()), after=after)
    with pytest.raises(TimeoutError):
        tenant.run(book("A"))

    tenant.run(book("B"))

    assert "flush_failed" not in fleet.heard(replica)
    assert fleet.take_over().run(seats) == ["A", "B"]


def test_an_interrupt_is_not_taken_for_damage(monkeypatch):
    error = ValueError()
    monkeypatch.setattr(encoding, "split_base", as_handler(error))
    with pytest.raises(ValueError) as raised:  # noqa: PT011 (it is checked by identity)
        encoding.check_base_header(b"", "name", "store")
    assert raised.value is error
