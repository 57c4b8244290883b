"""Requested handoffs, borrowing and balance."""

from contextlib import closing

import pytest

from models.defaults import ACME, ALICE, BOB, KEY, TTL
from tenure import BusyError, LeaseHeldError, Router, TenantClosedError, UsageError, operations
from tenure.link.network import Endpoint
from tenure.link.tls import TlsNetwork
from tenure.remote.asking import ask_for_handoff
from tenure.remote.giving import WebRequest, is_clearly_fewer, pause_for_requests
from tenure.router import peers_of, replica_of
from tenure.tenant import handle_of
from tests.fleet import book, seats
from tests.remote.support import Stopwatch, Wire, cut_off, drop, ids, listening

HOLD_S = TTL / 20
IDS = ACME, ALICE


def damaged(fleet, owner):
    """Lose the newest segment, so that `recover` has something to do."""
    owner.open().run(book("1B"))
    fleet.sleep(2)
    fleet.copies.delete(f"{ACME}/{ALICE}/{fleet.objects()[-1]}")


def calls_that_need_the_lease(fleet, owner, router, loop, tmp_path):
    (script := tmp_path / "new.sql").write_text("create table t (x)")

    def recover(**how):
        damaged(fleet, owner) if not how else None
        found = operations.diagnose(router, *IDS)
        return operations.recover(router, *IDS, accept=found, **how)

    def rekey(**how):
        [done] = operations.rekey(fleet.replica(key=[bytes(32), KEY]), **how)
        if done.problem:
            raise LeaseHeldError(fleet.row())

    return {
        "open": lambda **how: router.open_tenant(*IDS, **how),
        "forget": lambda **how: router.forget(*IDS, **how),
        "import": lambda **how: router.import_ledger(*IDS, script, replace=True, **how),
        "open_async": lambda **how: loop.call(router.open_tenant_async(*IDS, **how)),
        "forget_async": lambda **how: loop.call(router.forget_async(*IDS, **how)),
        "import_async": lambda **how: loop.call(
            router.import_ledger_async(*IDS, script, replace=True, **how)
        ),
        "rollback": lambda **how: operations.rollback(router, *IDS, "1:1", **how),
        "recover": recover,
        "rekey": rekey,
    }


@pytest.mark.spec("MOVE-1")
@pytest.mark.parametrize(
    "name",
    [
        *("open", "forget", "import", "open_async", "forget_async", "import_async"),
        *("rollback", "recover", "rekey"),
    ],
)
def test_each_call_that_needs_the_lease_asks_only_if_told_to(fleet, owner, loop, tmp_path, name):
    tenant = owner.open()
    call = calls_that_need_the_lease(fleet, owner, fleet.replica(), loop, tmp_path)[name]
    for how in {}, {"wait": 1}:
        with pytest.raises(LeaseHeldError, match="request_handoff=True or --request-handoff"):
            call(**how)
    watch = Stopwatch(fleet)

    call(request_handoff=True)

    assert (fleet.row().epoch >= 2, watch.seconds) == (True, 0)
    with pytest.raises(TenantClosedError):
        tenant.run(seats)


@pytest.mark.spec("MOVE-1", "ROUTE-4")
def test_the_handoff_waits_for_work_in_flight_and_its_failure_is_the_askers(fleet, owner, caller):
    fleet.start(owner.open().run, lambda db: (owner.runtime.sleep(50), book("1B")(db)))

    with pytest.raises(BusyError, match="drain_timeout"):
        caller.open(request_handoff=True)

    assert replica_of(owner).holds == {}
    assert caller.open(request_handoff=True).run(seats) == ["1A", "1B"]


@pytest.mark.spec("MOVE-2")
@pytest.mark.parametrize("who", ["its ref", "its open", "another's ref", "another asker"])
def test_the_old_owner_holds_the_tenants_callers_until_the_asker_has_the_lease(
    fleet, owner, caller, who
):
    other = listening(fleet)
    ref = (other if who == "another's ref" else owner).tenant(*IDS)
    ref.run(seats)
    key, lease = handle_of(owner.open()).key, fleet.row()
    slow_acquire = lambda _: caller.leases.on("acquire", lambda: caller.runtime.sleep(0.3))  # noqa: E731
    Wire(owner).on("before", "FINISHED", slow_acquire)
    asking, watch = fleet.start(caller.open, request_handoff=True), Stopwatch(fleet)
    assert fleet.row().owner is None

    assert (owner.tenant(ACME, BOB).run(seats), watch.seconds) == ([], 0)
    if who == "its open":
        with pytest.raises(LeaseHeldError):
            owner.open()
    elif who == "another asker":
        assert not ask_for_handoff(replica_of(other), peers_of(other).dialer, key, lease)
    else:
        assert ref.run(seats) == ["1A"]

    assert (asking.result().epoch, fleet.row().owner) == (2, caller.owner)
    assert 0.3 <= watch.seconds < 0.45


@pytest.mark.spec("MOVE-2")
def test_the_hold_ends_if_the_old_owner_cannot_read_the_lease(fleet, owner, caller):
    Wire(owner).on("before", "FINISHED", lambda _: owner.leases.fail("read", times=2))

    assert caller.open(request_handoff=True).epoch == 2
    fleet.world.settle()
    assert replica_of(owner).holds == {}


@pytest.mark.spec("MOVE-1")
def test_a_handoff_is_answered_once(fleet, owner, caller):
    wire = Wire(owner)

    caller.open(request_handoff=True)
    fleet.sleep(1)

    assert wire.kinds() == ["WELCOME", "FINISHED"]


@pytest.mark.spec("MOVE-2")
def test_the_hold_ends_after_a_moment_if_nobody_takes_the_lease(fleet, owner, caller):
    Wire(owner).on("before", "FINISHED", lambda _: caller.leases.fail("acquire", times=2))
    fleet.start(caller.open, request_handoff=True)
    watch = Stopwatch(fleet)

    assert owner.open().epoch == 2
    assert watch.seconds == pytest.approx(HOLD_S, abs=0.01)


@pytest.mark.spec("MOVE-1")
def test_an_asker_that_loses_the_race_asks_the_winner_once_that_has_opened(fleet, owner, caller):
    winner = listening(fleet)
    winner.copies.on("list", lambda: winner.runtime.sleep(3))
    Wire(owner).on(
        "before", "FINISHED", lambda _: (fleet.world.spawn(winner.open), owner.runtime.sleep(0))
    )
    watch = Stopwatch(fleet)

    assert caller.open(request_handoff=True).epoch == 3
    assert 3 <= watch.seconds < 3.2


@pytest.mark.spec("MOVE-1")
def test_two_askers_both_get_their_turn(fleet, owner):
    fleet.start(owner.open().run, lambda db: owner.runtime.sleep(1))
    request = WebRequest()
    handle_of(owner.open()).add_user(request)
    askers = [fleet.start(listening(fleet).open, request_handoff=True) for _ in range(2)]
    watch = Stopwatch(fleet)

    assert sorted(asker.result().epoch for asker in askers) == [2, 3]
    assert watch.seconds < 1.1


@pytest.mark.spec("MOVE-1")
def test_an_owner_that_never_ends_its_open_is_asked_for_a_bounded_time(fleet):
    opener = listening(fleet)
    hold = opener.copies.hold("list")
    fleet.start(opener.open)
    watch = Stopwatch(fleet)

    with pytest.raises(LeaseHeldError):
        fleet.replica(busy_timeout=3).open(request_handoff=True)
    assert watch.seconds == pytest.approx(TTL + 3, abs=0.1)
    hold.release()


@pytest.mark.spec("MOVE-1", "REMOTE-5")
def test_an_owner_beyond_reach_is_a_quick_error_unless_the_asker_also_waits(fleet, owner, caller):
    cut_off(owner)
    watch = Stopwatch(fleet)

    with pytest.raises(LeaseHeldError, match=r"but connection refused.* listen="):
        caller.open(request_handoff=True)
    assert watch.seconds < 0.01
    assert caller.open(request_handoff=True, wait=2 * TTL).epoch == 2


@pytest.mark.spec("MOVE-1")
def test_an_asker_whose_answer_is_lost_still_takes_the_lease(fleet, owner, caller):
    Wire(owner).on("before", "FINISHED", lambda stream: stream.cut())

    assert caller.open(request_handoff=True).epoch == 2


@pytest.mark.spec("MOVE-1")
def test_a_request_whose_asker_has_gone_takes_nothing_away(fleet, owner, caller):
    Wire(caller).on("after", "HANDOFF", lambda stream: (stream.cut(), cut_off(caller)))

    with pytest.raises(Exception, match="store"):
        caller.open(request_handoff=True)

    assert (fleet.row().owner, fleet.row().epoch) == (owner.owner, 1)


@pytest.mark.spec("WEB-15")
@pytest.mark.parametrize(("request_s", "waited_s"), [(0.4, 0.4), (5, 1)])
def test_web_requests_under_way_get_a_short_pause(fleet, owner, caller, request_s, waited_s):
    handle, watch = handle_of(owner.open()), Stopwatch(fleet)
    handle.add_user(request := WebRequest())
    handle.add_user("a WebSocket")
    fleet.start(lambda: (owner.runtime.sleep(request_s), handle.remove_user(request)))

    caller.open(request_handoff=True)

    assert watch.seconds == pytest.approx(waited_s, abs=0.011)


def test_with_a_short_term_the_pause_is_a_quarter_of_it():
    assert pause_for_requests(2) == 0.5


# Borrowing.


@pytest.mark.spec("MOVE-3")
@pytest.mark.parametrize(
    ("settings", "borrows"),
    [({"address": "a job"}, True), ({}, True), ({"listen": "10.0.0.1"}, False)],
)
def test_a_job_that_may_be_beyond_reach_returns_a_tenant_after_an_idle_second(
    fleet, settings, borrows
):
    job = fleet.replica(**settings)
    job.tenant(*IDS).run(book("1A"))

    fleet.sleep(0.95)
    assert fleet.row().owner == job.owner
    fleet.sleep(0.35)
    assert (fleet.row().owner is None) == borrows


@pytest.mark.spec("MOVE-3")
def test_on_an_embedded_store_or_under_a_middleware_nothing_is_borrowed(fleet, tmp_path):
    web = fleet.replica(address="replaced")
    peers_of(web).serve_requests(pytest.fail, None)
    with Router(tmp_path / "embedded", runtime=fleet.new_runtime()) as embedded:
        for router in web, embedded:
            router.tenant(*IDS).run(book("1A"))
        fleet.sleep(TTL)

        assert [replica_of(router).count() for router in (web, embedded)] == [1, 1]


@pytest.mark.spec("MOVE-3")
@pytest.mark.parametrize("how", ["before", "after", "async", "async after"])
def test_what_open_tenant_has_given_out_is_kept(fleet, loop, how):
    job = fleet.replica(address="a job")
    ref = job.tenant(*IDS)
    ref.run(seats) if "after" in how else None
    tenant = loop.call(job.open_tenant_async(*IDS)) if "async" in how else job.open()
    fleet.sleep(TTL)

    assert tenant.run(seats) == []


@pytest.mark.spec("MOVE-3", "MOVE-2")
def test_a_busy_job_lets_a_waiting_replica_in_within_a_term_and_fails_nothing(fleet, caller):
    job = fleet.replica(address="a job")
    job.tenant(ACME, BOB), job.open(BOB)  # kept, and looked at first

    def work():
        for number in range(8):
            job.tenant(*IDS).run(lambda db, n=number: (book(f"j{n}")(db), job.runtime.sleep(1.5)))

    working, watch = fleet.start(work), Stopwatch(fleet)

    assert caller.tenant(*IDS).run(seats) == ["j0", "j1", "j2", "j3"]
    assert 6 <= watch.seconds < 6.2
    working.result()
    assert (len(caller.open().run(seats)), fleet.row().epoch) == (8, 2)


@pytest.mark.spec("MOVE-3")
def test_a_slow_return_holds_up_no_other(fleet, monkeypatch):
    monkeypatch.setattr("tenure.replica.services._HANDOFFS", 1)
    job = fleet.replica(address="a job")
    fleet.start(job.tenant(ACME, BOB).run, lambda db: job.runtime.sleep(8))
    fleet.start(job.tenant(*IDS).run, lambda db: job.runtime.sleep(5.5))

    fleet.sleep(5.6)

    assert fleet.row().owner is None
    fleet.sleep(3)


@pytest.mark.spec("MOVE-3")
def test_a_return_that_waits_for_a_request_is_started_once(fleet):
    job = fleet.replica(address="a job")
    job.tenant(*IDS).run(seats)
    replica_of(job).handles()[0].add_user(WebRequest())

    fleet.sleep(TTL / 2 + 2)

    assert (fleet.row().owner, fleet.world.crashes) == (None, [])


@pytest.mark.spec("MOVE-3", "STALL-1")
def test_an_idle_tenant_whose_flush_is_slow_holds_up_no_other(fleet, monkeypatch):
    monkeypatch.setattr("tenure.replica.services._HANDOFFS", 1)
    job = fleet.replica(address="a job", rpo=5)
    hold = job.copies.hold("put_if_absent", naming="segment")
    job.tenant(ACME, BOB).run(book("1A"))
    job.tenant(*IDS).run(seats)

    fleet.sleep(1.3)

    assert fleet.row().owner is None
    hold.release()


@pytest.mark.spec("MOVE-1", "STALL-1")
def test_an_async_asker_holds_up_no_other(fleet, owner, loop, monkeypatch):
    monkeypatch.setattr("tenure.replica.services._ASYNC_CALLS", 1)
    asker, watch = fleet.replica(), Stopwatch(fleet)
    fleet.start(owner.open(BOB).run, lambda db: owner.runtime.sleep(2))
    slow = fleet.start(loop.call, asker.open_tenant_async(ACME, BOB, request_handoff=True))

    loop.call(asker.open_tenant_async(*IDS, request_handoff=True))

    assert (watch.seconds, slow.result().epoch) == (0, 2)


@pytest.mark.spec("MOVE-3")
def test_a_return_that_fails_is_tried_again(fleet):
    job = fleet.replica(address="a job", drain_timeout=1)
    job.tenant(*IDS).run(lambda db: job.runtime.sleep(TTL))
    fleet.sleep(0.3)

    assert fleet.row().owner is None


# Balance.


def counts(replicas):
    return [replica_of(each).count() for each in replicas]


def keep_busy(fleet, replicas, tenant_ids, seconds):
    for _ in range(seconds):
        for replica in replicas:
            for tenant_id in tenant_ids:
                replica.tenant(ACME, tenant_id).read(seats)
        fleet.sleep(1)


@pytest.mark.spec("MOVE-4")
def test_tenants_even_out_slowly_and_then_stay(fleet):
    replicas, tenant_ids = [listening(fleet, balance=True) for _ in range(3)], ids(12)
    keep_busy(fleet, replicas, tenant_ids, 10)
    assert counts(replicas) == [12, 0, 0]

    keep_busy(fleet, replicas[:2], tenant_ids, 2)
    assert counts(replicas) == [10, 2, 0]
    keep_busy(fleet, replicas, tenant_ids, 18)
    assert counts(replicas) == [4, 4, 4]

    epochs = [fleet.row(each).epoch for each in tenant_ids]
    keep_busy(fleet, replicas, tenant_ids, 12)
    assert [fleet.row(each).epoch for each in tenant_ids] == epochs


@pytest.mark.spec("MOVE-4")
@pytest.mark.parametrize(
    ("ours", "theirs", "asks"),
    [
        (0, 1, False),
        (0, 2, True),
        (8, 10, True),
        (9, 11, False),
        (100, 124, False),
        (100, 125, True),
    ],
)
def test_clearly_fewer_is_by_two_and_by_a_quarter(ours, theirs, asks):
    assert is_clearly_fewer(ours, theirs) is asks


@pytest.fixture
def crowded(fleet):
    """Three tenants that it has had for a term. The second has the smallest ledger."""

    def make(by="open", **settings):
        owner = listening(fleet, **{"balance": True} | settings)
        for tenant_id, size in zip(ids(3), (50_000, 0, 20_000), strict=True):
            tenant = owner.open(tenant_id) if by == "open" else owner.tenant(ACME, tenant_id)
            tenant.run(
                lambda db, size=size: db.execute(f"create table t as select zeroblob({size})")
            )
        fleet.sleep(TTL)
        return owner

    return make


def taken_by(replica):
    return [ids(3).index(handle.key.tenant_id) for handle in replica_of(replica).handles()]


@pytest.mark.spec("MOVE-4")
def test_it_asks_for_the_smallest_of_the_tenants_that_it_has_work_for(fleet, crowded):
    crowded()
    first, second = listening(fleet, balance=True), listening(fleet, balance=True)

    keep_busy(fleet, [first], ids(3), 1)
    keep_busy(fleet, [second], ids(1), 1)

    assert (taken_by(first), taken_by(second)) == ([1], [0])


@pytest.mark.spec("MOVE-5")
@pytest.mark.parametrize(
    ("owners", "askers", "moves"),
    [
        ({}, {"balance": True}, True),
        ({"balance": None, "by": "ref"}, {"balance": True}, True),
        ({"balance": None}, {"balance": True}, False),
        ({"balance": False, "by": "ref"}, {"balance": True}, False),
        ({}, {}, False),
        ({}, {"balance": False}, False),
    ],
)
def test_both_sides_must_be_willing(fleet, crowded, owners, askers, moves):
    crowded(**owners)
    asker = listening(fleet, **askers)
    wire = Wire(asker)

    keep_busy(fleet, [asker], ids(3), 2)

    assert (taken_by(asker), "HANDOFF" in wire.kinds()) == ([1] * moves, moves)


@pytest.mark.spec("MOVE-4")
def test_a_full_replica_asks_for_nothing(fleet, crowded):
    crowded()
    asker = listening(fleet, balance=True, max_open=1)
    asker.open()
    wire = Wire(asker)

    keep_busy(fleet, [asker], ids(3), 2)

    assert "HANDOFF" not in wire.kinds()


@pytest.mark.spec("MOVE-4")
def test_the_owner_counts_again_when_two_ask_at_once(fleet, crowded):
    owner = crowded()
    owner.open(ids(3)[2]).release()
    askers = [listening(fleet, balance=True) for _ in range(2)]
    owner.leases.on("release", lambda: owner.runtime.sleep(0.5))
    for asker, tenant_id in zip(askers, ids(2), strict=True):
        asker.tenant(ACME, tenant_id).read(seats)
    fleet.sleep(2)

    assert counts([owner, *askers]) == [1, 1, 0]


@pytest.mark.spec("MOVE-5")
@pytest.mark.parametrize(
    "tie", ["a connection", "a late connection", "a slow request", "slow work"]
)
def test_a_tenant_that_a_move_would_disturb_stays_and_the_next_is_asked_for(fleet, crowded, tie):
    owner, asker = crowded(), listening(fleet, balance=True)
    tenant, users = owner.open(ids(2)[1]), []
    handle = handle_of(tenant)
    if tie == "a connection":
        users.append(tenant.connect())
    elif tie == "slow work":
        fleet.start(tenant.run, lambda db: owner.runtime.sleep(4))
    else:
        handle.add_user(request := WebRequest())
        if tie == "a late connection":
            late = lambda: (users.append(tenant.connect()), handle.remove_user(request))  # noqa: E731
            fleet.start(lambda: (owner.runtime.sleep(0.6), late()))

    keep_busy(fleet, [asker], ids(3), 1)
    assert bool(replica_of(owner).holds) == ("slow" in tie)
    keep_busy(fleet, [asker], ids(3), 2)

    assert (taken_by(asker), tenant.run(seats)) == ([2], [])


@pytest.mark.spec("MOVE-5", "ROUTE-6")
@pytest.mark.parametrize("how", ["close", "drain"])
def test_a_move_for_balance_does_not_shorten_a_drain(fleet, crowded, how):
    events = []
    owner, asker = crowded(on_event=events.append), listening(fleet, balance=True)
    tenant = owner.open(ids(2)[1])
    work = fleet.start(tenant.run, lambda db: (owner.runtime.sleep(4), book("1A")(db)))
    asker.tenant(ACME, ids(2)[1]).read(seats)
    fleet.sleep(0.5)
    assert handle_of(tenant).state.name == "HANDING_OFF"

    getattr(owner, how)()

    work.result()
    assert fleet.row(ids(2)[1]).owner != owner.owner
    assert "drain_timeout" not in [event.kind for event in events]


@pytest.mark.spec("MOVE-5", "STALL-2")
def test_a_move_for_balance_does_not_lengthen_a_drain(fleet, crowded):
    owner = crowded(drain_timeout=2)
    fleet.start(owner.open(ids(2)[1]).run, lambda db: owner.runtime.sleep(5))
    keep_busy(fleet, [listening(fleet, balance=True)], ids(2), 1)
    watch = Stopwatch(fleet)

    with pytest.raises(BusyError, match="drain_timeout"):
        owner.drain()
    assert watch.seconds == pytest.approx(2)


@pytest.mark.spec("MOVE-5")
def test_a_refs_connection_follows_a_move_for_balance(fleet, crowded):
    owner, asker = crowded(), listening(fleet, balance=True)
    with closing(owner.tenant(ACME, ids(2)[1]).connect()) as db:
        book("1A")(db)
        asker.tenant(ACME, ids(2)[1]).read(seats)
        fleet.sleep(0.5)
        db.commit()
        fleet.sleep(0.1)

        assert (taken_by(asker), seats(db)) == ([1], ["1A"])


@pytest.mark.spec("MOVE-4")
def test_a_request_for_balance_that_fails_is_only_tried_later(fleet, crowded):
    crowded()
    asker = listening(fleet, balance=True)
    Wire(asker).on("before", "HANDOFF", drop)

    keep_busy(fleet, [asker], ids(1), 10)
    assert taken_by(asker) == []
    keep_busy(fleet, [asker], ids(1), 2)
    assert taken_by(asker) == [0]


@pytest.mark.spec("MOVE-4")
def test_a_replica_asks_once_in_a_tenth_of_its_term(fleet, crowded):
    crowded()
    asker = listening(fleet, balance=True, ttl=1)
    slow = listening(fleet, balance=True, ttl=30)
    wires = Wire(asker), Wire(slow)
    for wire in wires:
        wire.on("before", "HANDOFF", drop)

    asker.tenant(ACME, ids(1)[0]).read(seats)
    fleet.sleep(0.11)
    keep_busy(fleet, [slow], ids(3), 3)

    assert [wire.kinds().count("HANDOFF") for wire in wires] == [1, 1]


@pytest.mark.spec("MOVE-4")
def test_a_tenant_that_is_forgotten_as_it_moves_is_not_made_again(fleet, crowded):
    owner, asker, [tenant_id] = crowded(), listening(fleet, balance=True), ids(1)
    Wire(owner).on("before", "FINISHED", lambda _: fleet.replica().forget(ACME, tenant_id))

    keep_busy(fleet, [asker], [tenant_id], 1)

    assert (taken_by(asker), fleet.objects(tenant_id)) == ([], [])


@pytest.mark.spec("MOVE-5")
@pytest.mark.parametrize("balance", [False, True])
def test_an_owner_that_is_unwilling_or_busy_declines(fleet, crowded, balance):
    owner, asker, [tenant_id] = crowded(balance=balance), listening(fleet), ids(1)
    fleet.start(owner.open(tenant_id).run, lambda db: owner.runtime.sleep(2 * balance))
    key, dialer = handle_of(owner.open(tenant_id)).key, peers_of(asker).dialer

    lease = fleet.row(tenant_id)
    assert not ask_for_handoff(replica_of(asker), dialer, key, lease, for_balance=True)


# Settings.


@pytest.mark.spec("LINK-1", "MOVE-4")
@pytest.mark.parametrize(
    ("settings", "where", "address"),
    [
        ({}, None, "127.0.0.1:7400"),
        ({"listen": "10.0.0.1", "balance": False}, None, "10.0.0.1:7401"),
        ({"listen": "10.0.0.1", "balance": True}, Endpoint("10.0.0.2"), "10.0.0.2:7400"),
        ({"address": "its own"}, None, "127.0.0.1:7400"),
    ],
)
def test_a_middleware_uses_the_routers_listener_and_turns_balance_on(
    fleet, caller, settings, where, address
):
    router = fleet.replica(**settings)
    peers, tasks = peers_of(router), []

    peers.serve_requests(pytest.fail, where)
    router.open()

    assert router.address == f"tenure://{address}"
    assert peers.balancer.is_on is peers.giver.balance is settings.get("balance", True)
    assert peers_of(caller).dialer.connect(fleet.row(), 1).has_application
    router.runtime.spawn = tasks.append
    router.tenant(*IDS)
    del router.runtime.spawn
    assert tasks == []


@pytest.mark.spec("LINK-1")
def test_a_ref_waits_only_so_long_for_another_callers_listener(fleet):
    router = fleet.replica()
    listen = router.runtime.listen
    router.runtime.listen = lambda *where: (router.runtime.sleep(61), listen(*where))[1]
    first, watch = fleet.start(router.tenant, *IDS), Stopwatch(fleet)

    with pytest.raises(BusyError, match="still starting"):
        router.tenant(*IDS)

    assert watch.seconds == 60
    first.result()


@pytest.mark.spec("LINK-2")
def test_outside_a_simulation_the_network_is_tls_under_the_routers_keys(fleet, monkeypatch):
    monkeypatch.setattr("tenure.remote.peers.PeerNetwork", TlsNetwork)
    monkeypatch.setattr("tenure.remote.peers.TlsNetwork", lambda *arguments: arguments)
    router = fleet.replica()

    keys, scratch, runtime = peers_of(router).dialer._network

    with scratch() as path:
        assert ([*keys], runtime, fleet.workdir in path.parents) == ([KEY], router.runtime, True)
        assert path.parent.name.startswith("link.")


@pytest.mark.parametrize(("ttl", "rounds"), [(TTL, 2), (1, 5)])
def test_a_crash_in_the_upkeep_is_reported_and_the_upkeep_goes_on(fleet, ttl, rounds):
    caller = listening(fleet, ttl=ttl)
    caller.runtime.report_crash = (crashes := []).append
    peers_of(caller).dialer.close_stale = lambda: 1 / 0

    fleet.sleep(0.55)

    assert len(crashes) == rounds


@pytest.mark.spec("LINK-1")
@pytest.mark.parametrize(
    ("listen", "addresses"),
    [
        ("10.0.0.5", ["10.0.0.5:7400", "10.0.0.5:7401"]),
        ("X", ["X:7400"]),
        ("db-1.internal:80-81", ["db-1.internal:80", "db-1.internal:81"]),
        ("[::1]:65535", ["[::1]:65535"]),
    ],
)
def test_listen_becomes_the_address_and_is_reached_there(fleet, listen, addresses):
    routers = [fleet.replica(listen=listen) for _ in addresses]
    routers[-1].open().run(book("1A"))

    assert [router.address for router in routers] == [f"tenure://{each}" for each in addresses]
    assert fleet.replica().tenant(*IDS).read(seats) == ["1A"]
    if ":" in listen:
        with pytest.raises(UsageError, match="every port given is in use"):
            fleet.replica(listen=listen)
        assert len(list(fleet.workdir.iterdir())) == len(routers) + 1


@pytest.mark.spec("LINK-1", "ROUTE-14")
@pytest.mark.parametrize(
    ("wrong", "why"),
    [
        *(({"listen": each}, "must be like") for each in ("", 80, ":80", "a:", "a:2-1", "a:65536")),
        *(({"listen": each}, "must be like") for each in ("::1", "http://a", "a:1\n", "a:٨٠")),
        *(({"listen": each}, "not all of them") for each in ("0.0.0.0:80", "[::]", "0")),
        ({"listen": "10.0.0.5", "address": "http://a"}, "exclude each other"),
        ({"balance": 1}, "must be"),
    ],
)
def test_a_wrong_setting_is_refused_by_name(fleet, wrong, why):
    with pytest.raises(UsageError, match=f"^{next(iter(wrong))} .*{why}"):
        fleet.replica(**wrong)


@pytest.mark.spec("LINK-1")
def test_the_environment_gives_listen_unless_an_argument_does(fleet, monkeypatch):
    monkeypatch.setenv("TENURE_LISTEN", "10.0.0.7:1")
    made = fleet.replica(), fleet.replica(listen="10.0.0.8:2"), fleet.replica(address="a job")

    assert [each.address for each in made] == [
        "tenure://10.0.0.7:1",
        "tenure://10.0.0.8:2",
        "a job",
    ]
    monkeypatch.setenv("TENURE_LISTEN", "")
    with pytest.raises(UsageError, match=r"^TENURE_LISTEN must"):
        fleet.replica()


@pytest.mark.spec("LINK-1")
def test_only_the_first_ref_of_a_router_with_no_address_listens(fleet):
    plain, job = fleet.replica(), fleet.replica(address="a job")
    assert (plain.address, fleet.world.acceptors) == (None, {})

    for router in plain, job, plain:
        router.tenant(*IDS)

    assert (plain.address, job.address) == ("tenure://127.0.0.1:7400", "a job")
    assert len(fleet.world.acceptors) == 1
