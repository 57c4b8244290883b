"""Reads in the protocol: what they wait for, what waits for them, and the bound on the WAL."""

import pytest

from tenure import (
    BusyError,
    FencedError,
    LeaseLostError,
    LimitError,
    StoreUnavailableError,
    TenantClosedError,
    TimeLimitError,
    UsageError,
)
from tenure.ledger import file
from tenure.ledger.readers import MAX_READERS
from tenure.replica.commit import READ_GRACE_S
from tenure.replica.read import Read
from tenure.tenant import handle_of
from tests.fleet import book, seats, sleep_in_a_user_function
from tests.ledger.helpers import after

PUT = "put_if_absent"


@pytest.fixture
def tenant(tenant):
    tenant.run(book("1A"))
    return tenant


def report(fleet, seconds):
    """Work that reads, sleeps and reads again."""
    return lambda db: (seats(db), fleet.store_runtime.sleep(seconds), seats(db))[::2]


def wal_size(fleet):
    [wal] = fleet.workdir.rglob("*.db-wal")
    return wal.stat().st_size


@pytest.mark.spec("READ-1", "READ-6")
def test_commits_reads_and_snapshots_go_on_during_a_report(fleet):
    replica = fleet.replica(snapshot_interval=1)
    tenant = replica.open()
    tenant.run(book(0))
    running = fleet.start(tenant.read, report(fleet, 5))

    for second in range(1, 5):
        tenant.run(book(second))
        assert len(tenant.read(seats)) == second + 1
        assert fleet.world.now == second - 1
        fleet.sleep(1)

    assert fleet.heard(replica).count("snapshot") == 4
    assert running.result() == (["0"], ["0"])


@pytest.mark.spec("READ-1")
def test_a_read_and_a_transaction_can_run_inside_each_other(tenant):
    assert tenant.run(lambda db: (book("1B")(db), tenant.read(seats))[1]) == ["1A"]
    assert tenant.read(lambda db: (tenant.run(book("1C")), seats(db))[1]) == ["1A", "1B"]


@pytest.mark.spec("READ-3", "COPY-5")
def test_a_read_waits_for_the_flush_of_what_it_saw_and_of_nothing_later(fleet, replica, tenant):
    earlier = fleet.start(tenant.read, report(fleet, 1))
    hold = replica.copies.hold(PUT)
    fleet.start(tenant.run, book("1B"))
    later = fleet.start(tenant.read, seats)

    assert earlier.result() == (["1A"], ["1A"])
    assert not later.done
    hold.release()
    assert later.result() == ["1A", "1B"]


@pytest.mark.spec("READ-3", "COPY-6")
def test_a_read_retries_a_failed_flush_and_shows_nothing_until_it_succeeds(fleet, replica, tenant):
    replica.copies.down = True
    assert fleet.start(tenant.run, book("1B")).error

    with pytest.raises(StoreUnavailableError):
        tenant.read(seats)
    replica.copies.down = False
    assert tenant.read(seats) == ["1A", "1B"]


@pytest.mark.spec("READ-2")
def test_a_plain_read_calls_no_store_and_a_strict_one_confirms(fleet, replica, tenant):
    replica.methods()
    tenant.read(seats)
    assert replica.methods() == []
    fleet.take_over().run(book("1B"))

    with pytest.raises(LeaseLostError):
        tenant.read(seats, strict=True)


@pytest.mark.spec("READ-2")
def test_a_strict_read_only_connection_confirms(replica, tenant):
    db = tenant.connect(read_only=True, strict=True, autocommit=True)
    replica.methods()
    db.execute("select 1")
    assert replica.methods() == ["read"]
    db.close()


@pytest.mark.spec("READ-2")
def test_a_read_that_ends_past_the_fence_returns_nothing(replica, tenant):
    with pytest.raises(FencedError):
        tenant.read(lambda db: setattr(replica.runtime, "skew", 100))


@pytest.mark.spec("READ-2", "ROUTE-4")
def test_a_handoff_waits_for_a_read_and_admits_no_other(fleet, tenant):
    running = fleet.start(tenant.read, report(fleet, 5))
    release = fleet.start(tenant.release)

    with pytest.raises(TenantClosedError):
        tenant.read(seats)
    release.result()
    assert (fleet.world.now, running.result()) == (5, (["1A"], ["1A"]))


@pytest.mark.spec("READ-4", "ROUTE-5")
def test_reads_get_a_reader_in_order_and_hear_at_once_of_the_end(fleet, tenant):
    for number in range(MAX_READERS):
        fleet.start(tenant.read, report(fleet, 9 if number else 1))
    first, second = (fleet.start(tenant.read, report(fleet, 3)) for _ in range(2))
    third = fleet.start(tenant.read, seats)

    assert (first.result(), fleet.world.now, second.done) == ((["1A"], ["1A"]), 4, False)
    tenant.abandon()
    fleet.world.settle()
    assert isinstance(third.error, TenantClosedError)


@pytest.mark.spec("STALL-5")
def test_dropped_connections_give_their_readers_back(fleet, tenant):
    for _ in range(MAX_READERS + 1):
        seats(tenant.connect(read_only=True))
    assert (tenant.read(seats), fleet.world.now) == (["1A"], 0)


@pytest.mark.spec("STALL-3")
def test_a_block_whose_exit_never_ran_is_rolled_back_once_it_is_dropped(tenant):
    book("never")(tenant.transaction().__enter__())
    assert tenant.run(seats) == ["1A"]


@pytest.mark.spec("READ-3", "TIME-1", "ROUTE-10")
def test_the_wait_for_a_capture_has_the_reads_limit_and_is_kept_off_a_loop(
    fleet, tenant, monkeypatch
):
    def slow_capture():
        assert not Read(handle_of(tenant), False).try_lock()
        hurried = fleet.start(tenant.read, pytest.fail, timeout=1)
        sleep_in_a_user_function(fleet, 2)
        assert type(hurried.error) is TimeLimitError

    after(monkeypatch, "COMMIT", slow_capture)
    tenant.run(book("1B"))
    assert tenant.read(seats) == ["1A", "1B"]


def test_a_result_with_any_attribute_is_no_awaitable(tenant):
    row = type("AttributeRow", (dict,), {"__getattr__": dict.get})(seat="1A")
    assert tenant.run(lambda db: row) is row


def test_work_that_would_run_after_the_read_is_refused(tenant):
    async def later(db):
        pass

    with pytest.raises(UsageError, match="read_async"):
        tenant.read(later)
    with pytest.raises(UsageError, match="generator"):
        tenant.read(lambda db: (row for row in db.execute("select 1")))


# The bound on the WAL.


@pytest.fixture
def small_wal(monkeypatch):
    monkeypatch.setattr(file, "CHECKPOINT_BYTES", 20_000)
    monkeypatch.setattr(file, "MAX_WAL_BYTES", 50_000)


def fill_the_wal(fleet, tenant):
    while wal_size(fleet) <= file.MAX_WAL_BYTES:
        tenant.run(book(wal_size(fleet)))


@pytest.mark.spec("READ-5")
@pytest.mark.usefixtures("small_wal")
def test_a_reader_that_never_ends_cannot_grow_the_wal_past_its_bound(fleet, tenant):
    forgotten = tenant.connect(read_only=True)
    seats(forgotten)
    sizes = []

    for number in range(20):
        tenant.run(book(number))
        sizes.append(wal_size(fleet))

    one_transaction = sizes[1] - sizes[0]
    assert file.MAX_WAL_BYTES < max(sizes) <= file.MAX_WAL_BYTES + one_transaction
    assert fleet.world.now == READ_GRACE_S
    with pytest.raises(LimitError, match="WAL"):
        seats(forgotten)
    forgotten.rollback()
    assert seats(forgotten) == fleet.take_over().run(seats)
    forgotten.close()


@pytest.mark.spec("READ-5")
@pytest.mark.usefixtures("small_wal")
def test_short_reads_are_not_ended_at_the_bound(fleet, tenant):
    under_way = fleet.start(tenant.read, report(fleet, 0.5))
    fill_the_wal(fleet, tenant)

    write = fleet.start(tenant.run, seats)
    newcomer = fleet.start(tenant.read, seats)

    assert not newcomer.done
    assert newcomer.result() == write.result()
    assert (fleet.world.now, wal_size(fleet), under_way.result()) == (0.5, 0, (["1A"], ["1A"]))


@pytest.mark.spec("READ-5", "TIME-1")
@pytest.mark.usefixtures("small_wal")
def test_a_hurried_transaction_does_not_cut_the_reads_time_short(fleet, tenant):
    under_way = fleet.start(tenant.read, report(fleet, 0.5))
    fill_the_wal(fleet, tenant)

    with pytest.raises(TimeLimitError):
        tenant.run(seats, timeout=0.25)

    assert tenant.read(seats)
    assert (fleet.world.now, under_way.result()) == (0.25, (["1A"], ["1A"]))


@pytest.mark.spec("READ-5", "LIMIT-19")
@pytest.mark.usefixtures("small_wal")
def test_a_read_that_cannot_be_ended_stops_the_writes_and_not_the_reads(fleet, tenant):
    def stuck(db):
        db.create_function("stuck", 0, lambda: sleep_in_a_user_function(fleet, 5))
        db.execute("select stuck()")

    running = fleet.start(tenant.read, stuck)
    fill_the_wal(fleet, tenant)

    with pytest.raises(LimitError, match="stuck in a user function"):
        tenant.run(book("1B"))
    assert tenant.read(seats)
    assert fleet.world.now == 2 * READ_GRACE_S
    with pytest.raises(LimitError, match="the read was ended"):
        running.result()
    tenant.run(book("1B"))


@pytest.mark.spec("READ-5", "OPS-12")
def test_a_compaction_ends_a_read_that_keeps_deleted_rows_in_the_files(fleet, tenant):
    tenant.run(book("a marker"))
    running = fleet.start(tenant.read, report(fleet, 5))
    tenant.run(lambda db: db.execute("delete from booking"))

    tenant.compact()

    assert not any(b"a marker" in path.read_bytes() for path in fleet.workdir.rglob("*.db*"))
    with pytest.raises(LimitError):
        running.result()


def test_a_wait_for_the_lock_names_the_lock(fleet, tenant):
    fleet.start(tenant.run, report(fleet, 60))
    with pytest.raises(BusyError, match="transaction lock did not come within busy_timeout"):
        tenant.run(seats)
    fleet.sleep(60)
