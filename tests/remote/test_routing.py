"""Where a `TenantRef`'s transaction runs, and how long it waits for an owner."""

from sqlite3 import ProgrammingError

import pytest

from models.defaults import ACME, ALICE, BOB, TTL
from tenure import (
    BusyError,
    InvalidIdError,
    LeaseHeldError,
    StoreUnavailableError,
    TenantClosedError,
    TenantLease,
    TenantRef,
    TimeLimitError,
    UnknownTenantError,
    UsageError,
)
from tenure.lease.rules import LeaseRecord
from tenure.link import dialer, listener
from tenure.remote import search
from tenure.remote.owner import IDLE_S
from tenure.router import peers_of, replica_of
from tests.fleet import book, seats
from tests.remote.support import (
    SILENCE,
    Contested,
    Stopwatch,
    Wire,
    cut_off,
    drop,
    drop_links,
    ids,
    listening,
    stall_links,
)

RENEWAL_S = 2
SOON_S = 0.2


@pytest.mark.spec("REMOTE-1")
def test_making_a_ref_calls_nobody(fleet, owner, caller):
    wire, _ = Wire(caller), caller.methods()

    ref = caller.tenant(ACME, ALICE)

    assert (ref.organization, ref.tenant_id) == (ACME, ALICE)
    assert repr(ref) == f"<TenantRef {ACME}/{ALICE}>"
    assert (caller.methods(), wire.kinds()) == ([], [])
    with pytest.raises(InvalidIdError):
        caller.tenant(ACME, "ann")


@pytest.mark.spec("REMOTE-1")
def test_it_runs_at_the_owner_opens_a_free_tenant_and_never_goes_stale(fleet, owner, caller, ref):
    ref.run(book("1B"))
    assert fleet.row().owner == owner.owner

    owner.open().release()
    with ref.transaction() as db:
        book("1C")(db)
    assert (fleet.row().owner, fleet.row().epoch) == (caller.owner, 2)

    caller.open().release()
    third = listening(fleet)
    third.open()
    assert ref.read(seats) == ["1A", "1B", "1C"]
    assert fleet.row().owner == third.owner


@pytest.mark.spec("REMOTE-1")
def test_later_calls_need_no_store_and_no_new_link_and_a_read_is_one_round_trip(owner, caller, ref):
    ours, theirs = Wire(caller), Wire(owner)
    ref.read(lambda db: db.execute("select 1"))
    assert ours.kinds() == ["HELLO", "START", "EXECUTE", "DISCARD"]
    caller.methods(), theirs.kinds()

    assert ref.read(lambda db: db.execute("select * from booking").fetchall()) == [("1A",)]
    assert (ours.kinds(), theirs.kinds()) == (["START", "DISCARD"], ["STARTED"])
    assert (ref.read(lambda db: 7), ours.kinds()) == (7, [])

    ref.run(lambda db: db.execute("insert into booking values ('1B')"))
    assert (ours.kinds(), caller.methods()) == (["START", "EXECUTE", "COMMIT"], [])


@pytest.mark.spec("REMOTE-1")
def test_with_create_false_it_creates_nothing(fleet, owner, caller):
    with pytest.raises(UnknownTenantError):
        caller.tenant(ACME, BOB, create=False).run(pytest.fail)

    assert fleet.row(BOB).epoch == 0
    assert caller.tenant(ACME, ALICE, create=False).read(seats) == ["1A"]
    assert caller.tenant(ACME, BOB).read(seats) == []


@pytest.mark.spec("REMOTE-1", "ROUTE-6")
def test_a_closed_router_refuses_at_once(fleet, caller, ref, loop):
    db, watch = ref.connect(), Stopwatch(fleet)
    ref.read(seats)
    caller.close()

    calls = [lambda: ref.run(seats), lambda: loop.call(ref.read_async(seats)), ref.connect]
    for call in *calls, lambda: seats(db), lambda: caller.tenant(ACME, ALICE):
        with pytest.raises(TenantClosedError, match="closed"):
            call()
    assert watch.seconds == 0
    assert (caller.runtime.streams, len(fleet.world.acceptors)) == ([], 1)


@pytest.mark.spec("REMOTE-2", "REMOTE-5")
@pytest.mark.parametrize("first", ["execute", "executemany", "with"])
@pytest.mark.parametrize("change", ["a handoff", "a lost link"])
def test_a_read_whose_owner_has_changed_goes_on_elsewhere_and_runs_once(
    fleet, owner, caller, ref, change, first
):
    ref.read(seats)
    owner.open().release() if change == "a handoff" else drop_links(caller)
    runs = []

    def work(db):
        runs.append(1)
        if first == "executemany":
            with pytest.raises(db.OperationalError, match="readonly"):
                db.executemany("insert into booking values (?)", iter([("1B",)]))
        elif first == "with":
            with db:
                pass
        return db.execute("select seat from booking where seat = ?", ("1A",)).fetchall()

    assert (ref.read(work), runs) == ([("1A",)], [1])


@pytest.mark.spec("REMOTE-2", "REMOTE-5")
def test_a_read_that_cannot_go_on_elsewhere_fails_even_if_its_work_hides_that(owner, caller, ref):
    ref.read(seats)
    owner.open().release()
    caller.leases.down = True

    def work(db):
        for _ in range(2):
            with pytest.raises(StoreUnavailableError):
                seats(db)

    with pytest.raises(StoreUnavailableError):
        ref.read(work)


@pytest.mark.spec("REMOTE-5")
@pytest.mark.parametrize("where", ["at the owner", "at the caller"])
def test_it_waits_out_a_handoff(fleet, owner, caller, where):
    tenant = owner.open()
    ref = (owner if where == "at the owner" else caller).tenant(ACME, ALICE)
    fleet.start(tenant.run, lambda db: (book("1B")(db), owner.runtime.sleep(2 * TTL)))
    fleet.start(tenant.release)
    watch = Stopwatch(fleet)

    assert ref.run(seats) == ["1A", "1B"]
    assert 2 * TTL <= watch.seconds < 2 * TTL + SOON_S


@pytest.mark.spec("REMOTE-5")
@pytest.mark.parametrize("fate", ["dies", "is cut off", "is cut off before the first call"])
def test_a_lost_owner_costs_its_term_and_no_more(fleet, owner, caller, ref, fate):
    if fate != "is cut off before the first call":
        ref.read(seats)
    if fate == "dies":
        cut_off(owner)
    else:
        stall_links(caller)
        owner.leases.down = owner.runtime.is_firewalled = True
    fleet.sleep(1)
    watch = Stopwatch(fleet)

    assert ref.run(seats) == ["1A"]
    assert TTL - 1 <= watch.seconds < TTL - 1 + SOON_S


@pytest.mark.spec("REMOTE-5", "CLI-8")
@pytest.mark.parametrize(
    ("settings", "why", "within_s"),
    [
        ({}, "takes no calls", RENEWAL_S),
        ({"listen": "10.0.0.1"}, "but connection refused", RENEWAL_S),
        ({"listen": "127.0.0.1"}, "but connection refused", RENEWAL_S),
    ],
)
def test_an_owner_that_lives_beyond_reach_is_a_quick_error(fleet, caller, settings, why, within_s):
    owner = fleet.replica(**settings)
    owner.open()
    owner.runtime.close_sockets()
    watch = Stopwatch(fleet)

    with pytest.raises(LeaseHeldError, match=rf"{why}.* listen=") as raised:
        caller.tenant(ACME, ALICE).run(pytest.fail)

    assert raised.value.record.owner == owner.owner
    assert within_s <= watch.seconds < within_s + SOON_S


@pytest.mark.spec("REMOTE-5", "MOVE-3")
@pytest.mark.parametrize("address", ["a job", "tenure://127.0.0.1:1", "tenure://localhost:1"])
def test_an_owner_that_may_be_borrowing_gets_a_term(fleet, caller, address, monkeypatch):
    fleet.replica(address=address).open()
    monkeypatch.setattr(search, "this_machine", lambda: "another-machine")
    watch = Stopwatch(fleet)

    with pytest.raises(LeaseHeldError, match="listen="):
        caller.tenant(ACME, ALICE).run(pytest.fail)

    assert TTL <= watch.seconds < TTL + SOON_S


@pytest.mark.spec("REMOTE-5")
def test_a_firewall_is_an_error_after_two_tries(fleet, owner, ref):
    owner.runtime.is_firewalled = True
    watch = Stopwatch(fleet)

    with pytest.raises(LeaseHeldError, match="does not answer"):
        ref.run(pytest.fail)
    assert TTL / 2 <= watch.seconds < TTL / 2 + SOON_S


@pytest.mark.spec("REMOTE-5")
def test_each_new_owner_is_judged_anew(fleet, caller):
    first, second = fleet.replica(), fleet.replica()
    first.open()
    waiting = fleet.start(caller.tenant(ACME, ALICE).run, seats)
    fleet.sleep(RENEWAL_S - 0.5)
    first.open().release()
    second.open()
    fleet.sleep(0.4)
    second.open().release()

    assert waiting.result() == []


@pytest.mark.spec("REMOTE-5", "TIME-1")
@pytest.mark.parametrize(
    ("usual", "given", "seconds"), [(None, None, TTL + 3), (20, None, 20), (20, 0.5, 0.5)]
)
def test_it_waits_for_an_open_within_its_timeout_or_else_ttl_and_busy_timeout(
    fleet, usual, given, seconds
):
    opener, caller = fleet.replica(), listening(fleet, busy_timeout=3, timeout=usual)
    hold = opener.copies.hold("list")
    fleet.start(opener.open)
    watch = Stopwatch(fleet)

    with pytest.raises(BusyError, match=f"{seconds:g} s" if usual else "does not listen") as raised:
        caller.tenant(ACME, ALICE).run(pytest.fail, timeout=given)

    assert watch.seconds == pytest.approx(seconds)
    assert isinstance(raised.value, TimeLimitError) == bool(usual)
    assert caller.methods().count("acquire") < 10 * seconds + 10
    hold.release()


@pytest.mark.spec("TIME-1")
def test_its_timeout_covers_its_own_open_which_then_goes_on(fleet, caller):
    hold, watch, ref = caller.copies.hold("list"), Stopwatch(fleet), caller.tenant(ACME, ALICE)

    for _ in range(10):  # more than there are threads for
        with pytest.raises(TimeLimitError, match="of 1 s"):
            ref.run(pytest.fail, timeout=1)
    assert watch.seconds == pytest.approx(10)

    hold.release()
    assert (ref.run(seats, timeout=1), fleet.row().epoch) == ([], 1)
    with pytest.raises(UsageError, match="timeout"):
        ref.run(seats, timeout=0)


@pytest.mark.spec("TIME-1")
def test_the_time_spent_searching_counts_against_the_work(fleet, caller):
    TenantLease(fleet.leases, ACME, ALICE, ttl=3).acquire()

    with pytest.raises(TimeLimitError):
        caller.tenant(ACME, ALICE).run(lambda db: caller.runtime.sleep(2), timeout=4)


@pytest.mark.spec("REMOTE-5")
def test_an_open_that_is_deposed_is_tried_again(fleet, caller):
    caller.copies.on("put_if_absent", lambda: fleet.let_the_store_clock_pass(2 * TTL))

    assert caller.tenant(ACME, ALICE).run(seats) == []
    assert fleet.row().epoch == 2


@pytest.mark.spec("LINK-3")
def test_another_replica_on_a_dead_owners_port_is_told_nothing(fleet, caller):
    other = listening(fleet)
    other.open().run(book("1A"))
    fleet.let_the_store_clock_pass(2 * TTL)  # the other replica has not noticed yet
    TenantLease(fleet.leases, ACME, ALICE, ttl=1, address=other.address).acquire()
    wire = Wire(caller)

    with pytest.raises(TimeLimitError):
        caller.tenant(ACME, ALICE).read(pytest.fail, timeout=0.5)
    assert set(wire.kinds()) == {"HELLO"}
    assert caller.runtime.streams == []


@pytest.mark.spec("ROUTE-3", "REMOTE-9")
@pytest.mark.parametrize("where", ["here", "at the owner"])
def test_a_caller_that_would_wait_for_itself_is_told_at_once(fleet, owner, caller, where):
    ref, watch = (owner if where == "here" else caller).tenant(ACME, ALICE), Stopwatch(fleet)

    with ref.transaction() as db:
        with pytest.raises(BusyError, match="its own"):
            ref.run(pytest.fail)
        assert ref.read(seats) == ["1A"]
        other = fleet.start(ref.run, book("1C"))
        book("1B")(db)
    other.result()

    assert ref.read(lambda _: ref.run(seats)) == ["1A", "1B", "1C"]
    assert (watch.seconds, peers_of(caller).lock_owners) == (0, {})


@pytest.mark.spec("ROUTE-3")
def test_callers_on_the_same_links_queue_again_and_again(fleet, caller, ref):
    def slowly(seat):
        return lambda db: (book(seat)(db), caller.runtime.sleep(1))

    for row in "23":
        calls = [fleet.start(ref.run, slowly(row + letter)) for letter in "ABC"]
        for call in calls:
            call.result()

    assert ref.read(seats) == ["1A", "2A", "2B", "2C", "3A", "3B", "3C"]
    assert len(caller.runtime.streams) == 3


@pytest.mark.spec("ROUTE-3")
@pytest.mark.parametrize("call", ["run", "read"])
def test_the_owners_busy_timeout_is_the_callers_error(fleet, caller, call, monkeypatch):
    owner = listening(fleet, busy_timeout=2)
    tenant, ref = owner.open(), caller.tenant(ACME, ALICE)
    ref.read(seats)
    for _ in range(8 if call == "read" else 1):
        fleet.start(getattr(tenant, call), lambda db: owner.runtime.sleep(3))

    def work(db):
        for _ in range(2):
            with pytest.raises(BusyError):
                seats(db)

    with pytest.raises(BusyError, match="busy_timeout"):
        getattr(ref, call)(work)
    assert (getattr(ref, call)(seats), len(caller.runtime.streams)) == ([], 1)


@pytest.mark.spec("LINK-4")
def test_idle_links_are_silent_few_and_closed_in_time(fleet, owner, caller, ref, monkeypatch):
    monkeypatch.setattr(dialer, "MAX_IDLE_LINKS", 2)
    for read in [
        fleet.start(ref.read, lambda db: (seats(db), caller.runtime.sleep(1))) for _ in "abc"
    ]:
        read.result()
    wires = Wire(owner), Wire(caller)

    fleet.sleep(dialer.KEEP_IDLE_S - 1)
    assert (len(owner.runtime.streams), [wire.heartbeats for wire in wires]) == (2, [0, 0])
    fleet.sleep(2)
    assert owner.runtime.streams == []

    ref.read(seats)
    drop_links(caller)
    fleet.sleep(1)
    assert caller.runtime.streams == []


@pytest.mark.spec("LINK-4")
def test_a_listener_serves_only_so_many_links_for_so_long(fleet, owner, caller, monkeypatch):
    monkeypatch.setattr(listener, "MAX_LINKS", 1)
    connect = peers_of(caller).dialer.connect
    connect(fleet.row(), 1)
    with pytest.raises(OSError, match="closed the connection"):
        connect(fleet.row(), 1)

    fleet.sleep(IDLE_S - 1)
    assert len(owner.runtime.streams) == 1
    fleet.sleep(2)
    assert connect(fleet.row(), 1).silence_s == SILENCE


@pytest.mark.spec("LINK-4")
def test_connections_that_do_not_greet_are_few_and_short_lived(fleet, owner, caller, ref):
    host, port = next(iter(fleet.world.acceptors))
    crowd = []
    for _ in range(listener.MAX_HANDSHAKES):
        crowd.append(caller.runtime.connect(host, port, 1))
        fleet.world.settle()  # a greenlet starts as deep in the stack as the one before it
    watch = Stopwatch(fleet)

    assert ref.read(seats) == ["1A"]

    assert watch.seconds == pytest.approx(listener.HANDSHAKE_GRACE_S, abs=0.01)
    assert [each.other.is_closed for each in crowd] == [True] + [False] * (len(crowd) - 1)
    fleet.sleep(listener.GREETING_S)
    assert len(owner.runtime.streams) == 1


def test_the_pauses_between_tries_double_up_to_a_limit():
    backoff = search.Backoff()

    assert [backoff.next_pause() for _ in range(7)] == [0.005, 0.01, 0.02, 0.04, 0.08, 0.1, 0.1]


@pytest.mark.spec("REMOTE-5")
def test_a_try_to_connect_ends_with_the_calls_time(fleet, owner, ref):
    owner.runtime.is_firewalled, watch = True, Stopwatch(fleet)

    with pytest.raises(TimeLimitError):
        ref.run(pytest.fail, timeout=1)
    assert watch.seconds == 1


@pytest.mark.spec("CLI-7")
@pytest.mark.parametrize("how", ["run", "connect"])
def test_a_ref_that_is_not_patient_waits_for_no_lease(fleet, owner, caller, how):
    key = owner.open()._handle.key
    ref, watch = TenantRef(peers_of(caller), key, True, is_patient=False), Stopwatch(fleet)
    cut_off(owner)

    with pytest.raises(LeaseHeldError, match="connection refused"):
        ref.run(seats) if how == "run" else seats(ref.connect())
    assert watch.seconds < SOON_S


@pytest.mark.spec("REMOTE-5")
def test_a_connection_waits_out_a_dead_owners_term(fleet, owner, ref):
    cut_off(owner)

    assert seats(ref.connect(autocommit=True)) == ["1A"]


@pytest.mark.spec("REMOTE-5")
@pytest.mark.parametrize("first", ["execute", "executemany"])
def test_a_read_that_finds_no_owner_says_how_its_first_try_failed(owner, caller, ref, first):
    ref.read(seats)
    replica_of(caller).holds[owner.open()._handle.key] = caller.runtime.signal()
    Wire(caller).on("before", "START", drop)

    with pytest.raises(BusyError, match="lost, as it has closed the connection"):
        ref.read(lambda db: getattr(db, first)("select 1", ()))


@pytest.mark.spec("REMOTE-5")
def test_a_hold_that_lasts_is_named(fleet, owner):
    replica_of(owner).holds[owner.open()._handle.key] = owner.runtime.signal()
    owner.open().release()

    with pytest.raises(BusyError, match=r"busy_timeout: it is being handed off$"):
        owner.tenant(ACME, ALICE).run(pytest.fail)


@pytest.mark.spec("REMOTE-1")
@pytest.mark.parametrize("first", ["execute", "executemany"])
def test_an_owner_that_has_declined_is_forgotten_and_its_link_is_kept(
    fleet, owner, caller, ref, first
):
    ref.read(seats)
    owner.open().release()
    opener = fleet.replica()
    hold, wire = opener.copies.hold("list"), Wire(caller)
    fleet.start(opener.open)

    for _ in range(2):
        with pytest.raises(TimeLimitError):
            ref.read(lambda db: getattr(db, first)("select 1", ()), timeout=0.1)

    assert (wire.kinds(), len(caller.runtime.streams)) == (["START"], 1)
    hold.release()


@pytest.mark.spec("REMOTE-1", "REMOTE-8")
def test_a_tenant_that_has_come_here_is_used_here_and_a_connection_does_not_keep_it(fleet, owner):
    caller = listening(fleet, idle_timeout=5)
    db = caller.tenant(ACME, ALICE).connect(autocommit=True)
    seats(db)
    owner.open().release()
    caller.open()
    wire = Wire(caller)

    assert (seats(db), wire.kinds()) == (["1A"], [])
    fleet.sleep(7)
    assert fleet.row().owner is None


@pytest.mark.spec("TIME-1", "STALL-1")
def test_opens_that_time_out_neither_pile_up_nor_hold_up_another_tenant(fleet, monkeypatch):
    monkeypatch.setattr("tenure.replica.services._ASYNC_CALLS", 1)
    caller = listening(fleet)
    hold, ref = caller.copies.hold("list"), caller.tenant(ACME, ALICE)
    for _ in range(2):
        with pytest.raises(TimeLimitError):
            ref.run(pytest.fail, timeout=1)

    assert caller.tenant(ACME, BOB).run(seats, timeout=1) == []
    assert replica_of(caller).services.async_calls._queued == {}
    hold.release()


@pytest.mark.spec("MOVE-2", "TIME-1")
def test_a_held_tenant_keeps_no_caller_past_its_timeout(fleet, owner):
    replica_of(owner).holds[owner.open()._handle.key] = owner.runtime.signal()
    owner.open().release()
    watch = Stopwatch(fleet)

    with pytest.raises(TimeLimitError):
        owner.tenant(ACME, ALICE).run(pytest.fail, timeout=0.02)
    assert watch.seconds == pytest.approx(0.02)


@pytest.mark.spec("REMOTE-5")
def test_an_owner_that_keeps_declining_is_named(fleet, caller):
    opener = listening(fleet)
    hold = opener.copies.hold("list")
    fleet.start(opener.open)

    with pytest.raises(BusyError, match="its owner does not have it open"):
        listening(fleet, ttl=1, busy_timeout=1).tenant(ACME, ALICE).run(pytest.fail)
    hold.release()


@pytest.mark.spec("ROUTE-3")
def test_a_transaction_that_has_ended_counts_as_holding_no_lock(caller, ref):
    [lock_owner] = ref.run(lambda db: [*peers_of(caller).lock_owners.values()])

    assert lock_owner.holds_lock is False


@pytest.mark.spec("REMOTE-2", "REMOTE-5")
@pytest.mark.parametrize("error", [BusyError, KeyboardInterrupt])
def test_a_read_that_fails_to_start_here_fails_even_if_its_work_hides_that(fleet, owner, error):
    def interrupt():
        raise KeyboardInterrupt

    def work(db):
        owner.open().release()
        if error is BusyError:
            for _ in range(8):
                fleet.start(caller.open().read, lambda _: caller.runtime.sleep(2))
        else:
            caller.leases.on("acquire", interrupt)
        with pytest.raises(error):
            seats(db)

    caller = listening(fleet, busy_timeout=1)
    ref = caller.tenant(ACME, ALICE)
    ref.read(seats)

    with pytest.raises(BusyError if error is BusyError else ProgrammingError, match=r"busy|ended"):
        ref.read(work)
    fleet.sleep(2)


@pytest.mark.spec("REMOTE-5")
def test_other_threads_may_change_the_callers_tables_at_any_time(owner, caller, ref, monkeypatch):
    peers = peers_of(caller)
    peers.lock_owners = Contested()
    ref.run(seats)
    peers.routes.pop = lambda *_: None  # as if another call had just put the route back
    owner.open().release()
    assert ref.read(seats) == ["1A"]

    monkeypatch.setattr(search, "MAX_ROUTES", 10)
    routes = Contested.fromkeys(ids(10))
    search.Routes.remember(routes, "one more", LeaseRecord())
    assert len(routes) == 10


@pytest.mark.spec("MOVE-2")
def test_a_caller_that_loses_its_place_in_the_queue_is_held_too(fleet, owner, ref):
    tenant, wire = owner.open(), Wire(owner)
    fleet.start(tenant.run, lambda db: owner.runtime.sleep(1))
    waiting = fleet.start(ref.run, seats)
    replica_of(owner).holds[tenant._handle.key] = hold = owner.runtime.signal()

    tenant.abandon()
    fleet.sleep(2)

    assert wire.kinds() == ["WELCOME"]
    replica_of(owner).holds.clear()
    hold.set()
    assert waiting.result() == ["1A"]


def test_only_so_many_owners_are_remembered(monkeypatch):
    monkeypatch.setattr(search, "MAX_ROUTES", 20)
    routes = search.Routes()
    for key in ids(21):
        assert len(routes) == ids(21).index(key)
        routes.remember(key, LeaseRecord())

    assert list(routes) == ids(21)[2:]
