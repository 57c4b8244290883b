"""A signal handler raises as a tenant is opened, handed off, forgotten, imported or closed.

CPython runs a handler as a function is entered, and after a C call returns. A profile hook raises
at each such instant in turn.
"""

import itertools
import re
import sys

import pytest

import tenure
from models.defaults import ACME, ALICE, BOB, KEY
from tenure.replica import epoch, handle, registry, replica
from tenure.testing import MemoryCopyStore, MemoryLeaseStore
from tests.fleet import book, seats
from tests.interrupts import as_handler

pytestmark = pytest.mark.spec("STALL-3")

FILES = {module.__file__ for module in (epoch, handle, registry, replica)}
VERBS = {
    "open": lambda router, tenant, script: router.open_tenant(ACME, BOB),
    "release": lambda router, tenant, script: tenant.release(),
    "abandon": lambda router, tenant, script: tenant.abandon(),
    "forget": lambda router, tenant, script: router.forget(ACME, ALICE),
    "import": lambda router, tenant, script: router.import_ledger(ACME, BOB, script),
    "drain": lambda router, tenant, script: router.drain(),
    "close": lambda router, tenant, script: router.close(),
}


class Interrupt(BaseException):
    """What the handler raises."""


def is_interrupted(call, is_the_instant):
    """Whether `call` came to the instant. If it did, the caller got that very exception."""
    raised = []

    def hook(frame, event, argument):
        if event in ("call", "c_return") and is_the_instant(frame, event):
            raised.append(Interrupt(frame.f_code.co_qualname, frame.f_lineno))
            raise raised[0]

    caught = []
    try:
        sys.setprofile(hook)
        call()
    except Interrupt as error:
        caught.append(error)
    finally:
        sys.setprofile(None)
    assert caught == raised
    return raised


def instant(number):
    """Picks that one of the instants in `FILES`, and at the entry of whatever they call."""
    seen = itertools.count()

    def is_it(frame, event):
        # Closing a generator runs no handler, though it looks like an entry.
        if frame.f_code.co_name == "<genexpr>":
            return False
        frames = [frame, frame.f_back] if event == "call" else [frame]
        return any(each.f_code.co_filename in FILES for each in frames) and next(seen) == number

    return is_it


def entry_of(name):
    def is_it(frame, event):
        # mutmut renames Class.method to Class.xǁClassǁmethod__mutmut_orig.
        return event == "call" and name in re.sub(r"xǁ\w+ǁ", "", frame.f_code.co_qualname)

    return is_it


def assert_holds_only_its_handles(router):
    table, handles = router._replica._registry, router._replica.handles()
    assert not table._exclusive
    assert table._places == {each.key for each in handles}
    assert set(router._replica._services.renewer._watched) == {each.lease for each in handles}


@pytest.mark.slow
@pytest.mark.parametrize("verb", VERBS)
def test_at_every_instant_nothing_is_left_stuck(tmp_path, verb):
    script = tmp_path / "in.sql"
    script.write_text("create table t (x);")

    def trial(number):
        stores = MemoryLeaseStore(), MemoryCopyStore()
        options = {"key": KEY, "workdir": tmp_path, "max_open": 1, "busy_timeout": 2}
        with tenure.Router(stores[0], copies=stores[1], **options) as router:
            tenant = router.open_tenant(ACME, ALICE)
            tenant.run(book("12A"))
            where = is_interrupted(lambda: VERBS[verb](router, tenant, script), instant(number))
            assert not router._replica._registry._exclusive, where
            try:
                seen = router.open_tenant(ACME, ALICE).run(seats)
                assert seen == ["12A"] or (verb, seen) == ("forget", []), where
                assert_holds_only_its_handles(router)
                router.open_tenant(ACME, BOB).run(book("12A"))
            except tenure.TenantClosedError:
                assert verb in ("drain", "close"), where
        assert not router._replica.handles(), where
        assert router._replica._services.renewer._stop.wait(0), where
        return where

    assert len([*itertools.takewhile(trial, itertools.count())]) > 10


@pytest.mark.parametrize(
    "step", ["Renewer.watch", "Epoch.find_history", "Epoch.__exit__", "Registry._add"]
)
def test_an_interrupted_open_gives_its_lease_files_and_place_back(fleet, replica, step):
    assert is_interrupted(replica.open, entry_of(step))

    assert_holds_only_its_handles(replica)
    assert (fleet.row().owner, fleet.live_ledgers()) == (None, [])
    assert fleet.heard(replica).count("released") == 1


def test_a_forget_that_is_interrupted_as_it_ends_gives_its_lease_back(fleet, replica, tenant):
    assert is_interrupted(lambda: replica.forget(ACME, ALICE), entry_of("Epoch.__exit__"))

    assert_holds_only_its_handles(replica)
    assert fleet.row().owner is None


def test_those_who_joined_an_open_do_not_get_its_callers_interrupt(fleet):
    def handler(number, frame):
        raise KeyError

    replica = fleet.replica()
    hold = replica.copies.hold("list")
    first = fleet.start(replica.open)
    second = fleet.start(replica.open)

    def interrupted_watch(lease, listener):
        del replica._replica._services.renewer.watch
        handler(2, sys._getframe())

    replica._replica._services.renewer.watch = interrupted_watch
    hold.release()

    assert second.result().epoch == 2
    assert type(first.error) is KeyError


@pytest.mark.parametrize("step", ["Once.__init__", "Handle.finish_handoff"])
def test_a_handoff_that_its_caller_has_left_goes_on_within_a_second(fleet, tenant, step):
    assert is_interrupted(tenant.release, entry_of(step))

    fleet.sleep(1)

    assert (fleet.row().owner, fleet.live_ledgers()) == (None, [])


def test_a_handoff_that_is_interrupted_as_it_begins_leaves_the_tenant_serving(tenant):
    assert is_interrupted(tenant.release, entry_of("Handle._hand_off"))

    assert tenant.run(seats) == []


def test_a_ledger_that_stopped_with_no_handoff_gets_one_within_a_second(fleet, tenant):
    stop = tenant._handle.ledger.stop_as_untrusted
    assert is_interrupted(stop, entry_of("Handle._on_untrusted"))

    fleet.sleep(1)

    assert fleet.row().owner is None


@pytest.mark.parametrize("step", ["Log.close", "Registry.remove", "Ledger.close"])
def test_an_end_that_has_begun_is_finished(fleet, replica, tenant, step):
    assert is_interrupted(tenant.abandon, entry_of(step))

    assert_holds_only_its_handles(replica)
    assert (replica._replica.handles(), fleet.live_ledgers()) == ([], [])


@pytest.mark.parametrize("step", ["close_resources", "Registry.close", "Services.close"])
def test_an_interrupted_close_serves_and_renews_nothing(fleet, replica, tenant, step):
    assert is_interrupted(replica.close, entry_of(step))

    for call in tenant.connect, replica.tenants, replica.open:
        with pytest.raises(tenure.TenantClosedError):
            call()
    replica.close()
    fleet.sleep(1)
    assert fleet.world.tasks == set()


def test_an_interrupt_as_the_local_files_are_deleted_arrives(tenant, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(TimeoutError):  # noqa: PT012
        patch.setattr("os.unlink", lambda *_, **__: as_handler(TimeoutError())())
        tenant.release()
