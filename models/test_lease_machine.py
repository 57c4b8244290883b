"""The state machine of lease_machine.py, on the embedded store."""

from contextlib import closing, nullcontext

import pytest
from hypothesis import Phase
from hypothesis.stateful import run_state_machine_as_test

from models.hypothesis_settings import quick
from models.lease_machine import STATES_THAT_MATTER, Binding, machine_for
from models.removal import Edit, edited
from tenure.lease import rules
from tenure.lease.holder import TenantLease
from tenure.runtime import Runtime
from tenure.stores.sqlite import SqliteLeaseStore

# No shrinking: a run is short enough to read as it is, and a mutant should fail fast.
QUICK = quick(
    max_examples=120, stateful_step_count=20, phases=[Phase.generate], report_multiple_bugs=False
)


class StoreClock(Runtime):
    now_ms = 1_000_000_000

    def wall_ms(self):
        return self.now_ms

    def advance(self, ms):
        self.now_ms += ms


@pytest.fixture
def machine(tmp_path):
    clock = StoreClock()
    with closing(SqliteLeaseStore(tmp_path / "leases.db", clock)) as store:
        yield machine_for(lambda: nullcontext(Binding(store, clock.advance)))


@pytest.mark.spec(*(f"LEASE-{n}" for n in (2, 3, 4, 5, 6, 9)))
@pytest.mark.spec(*(f"HOLD-{n}" for n in (1, 2, 3, 4, 5, 6, 8)))
def test_the_embedded_store_and_its_holders_follow_the_reference(machine):
    run_state_machine_as_test(machine, settings=QUICK)
    assert set(+machine.seen) == STATES_THAT_MATTER


@pytest.mark.parametrize(
    "edit",
    [
        Edit(rules, "renew", "has_expired(lease, now_ms)", "False"),
        Edit(TenantLease, "_next_deadline", "self._terms.margin", "0"),
    ],
    ids=["store", "holder"],
)
def test_the_machine_objects_to_a_broken(machine, edit):
    with edited(edit), pytest.raises(AssertionError):
        run_state_machine_as_test(machine, settings=QUICK)
