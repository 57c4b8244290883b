"""What an open does, in which order, and whose objects it takes into the history."""

import pytest

import tenure
from models.defaults import ACME, ALICE, BOB
from models.world import START_MS
from tenure import LeaseLostError, OutcomeUnknownError, StoreUnavailableError
from tests.copies.support import (
    PREFIX,
    SNAPSHOT,
    base_of,
    deaths,
    exported,
    ledger_file,
    sent,
    serve,
    stored,
    whole,
    write,
)
from tests.fleet import book, seats


@pytest.mark.spec("COPY-8")
def test_a_first_open_stores_a_base_and_reports_it(fleet, replica):
    replica.open()

    assert sent(replica) == ["acquire", "list", "put 1/base", "renew"]
    assert fleet.row().watermark == (1, 0)


@pytest.mark.spec("COPY-8", "COPY-14")
def test_an_open_restores_then_stores_its_base_then_renews_then_sweeps(fleet, replica):
    serve(fleet, "1A", SNAPSHOT, "1B")
    serve(fleet, "2A")

    assert replica.open().run(seats) == ["1A", "1B", "2A"]
    assert sent(replica) == [
        *("acquire", "list", "get 2/base"),
        *("get 1/snapshot-1", "get 1/segment-2", "get 2/segment-1"),
        *("put 3/base", "renew", "delete 1/base"),
    ]
    assert fleet.row().watermark == (3, 0)


@pytest.mark.spec("COPY-8")
def test_a_base_pins_its_whole_history_and_needs_no_other_base(fleet):
    serve(fleet, "1A", "1B")
    fleet.sleep(1)
    serve(fleet)
    serve(fleet, "3A", SNAPSHOT)
    serve(fleet, retain=60)
    del fleet.copies.objects[whole(fleet, "3/base")]

    assert base_of(fleet, 4).body == {
        "time_ms": START_MS + 1000,
        "retain_ms": 60_000,
        "line": [[[0, 0, START_MS], [3, 1, START_MS + 1001]], [[1, 1, 2], [3, 1, 1]]],
        "branches": [],
    }
    assert serve(fleet) == ["1A", "1B", "3A"]


@pytest.mark.spec("COPY-8")
def test_numbering_restarts_in_each_epoch_and_nothing_is_overwritten(fleet):
    twenty = [f"{row}A" for row in range(20)]
    write(fleet.replica().open(), *twenty)
    write(fleet.take_over(), "21A")

    assert fleet.take_over().run(seats) == [*twenty, "21A"]


@pytest.mark.spec("COPY-8", "COPY-14")
def test_what_a_deposed_owner_uploads_late_never_enters_the_history(fleet, replica, tenant):
    write(tenant, "1A")
    upload = replica.copies.hold("put_if_absent")
    late = fleet.start(tenant.run, book("late"))
    new = fleet.take_over()
    upload.release()
    with pytest.raises(OutcomeUnknownError):
        late.result()
    new.release()
    assert "1/segment-2" in stored(fleet)

    assert serve(fleet) == ["1A"]
    assert stored(fleet) == ["1/segment-1", "2/base", "3/base"]


@pytest.mark.spec("COPY-8", "COPY-14")
def test_a_deposed_opener_neither_serves_nor_sweeps(fleet, replica):
    serve(fleet, "1A")
    serve(fleet)
    upload = replica.copies.hold("put_if_absent")
    late = fleet.start(replica.open)
    new = fleet.take_over()
    write(new, "4A")
    upload.release()

    with pytest.raises(LeaseLostError):
        late.result()

    assert not [call for call in sent(replica) if call.startswith("delete")]
    new.release()
    assert serve(fleet) == ["1A", "4A"]


@pytest.mark.spec("COPY-8", "COPY-14")
def test_an_open_cut_off_at_any_store_call_loses_nothing(fleet):
    serve(fleet, "1A")
    serve(fleet, SNAPSHOT, "2A", SNAPSHOT, "2B")

    for _ in deaths(fleet, lambda replica: replica.open(), retain=0):
        assert serve(fleet) == ["1A", "2A", "2B"]


@pytest.mark.spec("COPY-2", "COPY-8")
@pytest.mark.usefixtures("small_parts")
def test_the_chunks_of_a_segment_with_no_manifest_are_ignored_and_swept(fleet, replica, tenant):
    write(tenant, "1A")
    replica.copies.fail("put_if_absent", naming="2'", times=2)
    with pytest.raises(OutcomeUnknownError):
        write(tenant, "long" * 3000)
    assert "1/segment-2.0" in stored(fleet)

    assert fleet.take_over().run(seats) == ["1A"]
    fleet.world.settle()
    assert stored(fleet) == ["1/base", "1/segment-1", "1/segment-1.0", "2/base"]


@pytest.mark.spec("COPY-8", "COPY-10")
def test_a_segment_that_the_listing_misses_is_fetched_by_name(fleet, monkeypatch):
    serve(fleet, "1A", "1B", "1C")
    listed = set(fleet.copies.list(PREFIX)) - {whole(fleet, "1/segment-2")}
    monkeypatch.setattr(fleet.copies, "list", lambda prefix: iter(listed))

    assert serve(fleet) == ["1A", "1B", "1C"]


@pytest.mark.spec("COPY-8")
def test_a_store_that_fails_halfway_through_a_listing_is_unavailable(fleet, replica, monkeypatch):
    def listing(prefix):
        yield f"{prefix}anything"
        raise ConnectionError

    monkeypatch.setattr(fleet.copies, "list", listing)

    with pytest.raises(StoreUnavailableError):
        replica.open()


@pytest.mark.spec("COPY-2")
@pytest.mark.usefixtures("small_parts")
def test_a_store_that_ignores_the_condition_loses_nothing(fleet, monkeypatch):
    def overwrite(name, data):
        assert fleet.copies.objects.setdefault(name, data) == data
        return True

    monkeypatch.setattr(fleet.copies, "put_if_absent", overwrite)
    old, new = fleet.replica(), fleet.replica()
    frozen = old.open()
    write(frozen, "1A", SNAPSHOT)
    fleet.let_the_store_clock_pass()
    new.copies.fail("put_if_absent", after=True)
    write(new.open(), "2A", SNAPSHOT, SNAPSHOT)
    with pytest.raises(OutcomeUnknownError):
        write(frozen, "late")

    assert fleet.take_over().run(seats) == ["1A", "2A"]
    for epoch, replica in enumerate((old, new), 1):
        puts = [call for call in sent(replica) if call.startswith("put")]
        assert all(put.startswith(f"put {epoch}/") for put in puts)


@pytest.mark.spec("COPY-8", "COPY-19")
def test_a_ledger_that_shrank_is_restored_at_its_new_length(fleet, replica, tenant, tmp_path):
    write(tenant, "long" * 20_000, SNAPSHOT)
    tenant.run(lambda db: db.execute("delete from booking").close())
    with tenant.connect(autocommit=True) as db:
        db.execute("vacuum")
    write(tenant, "1A")
    tenant.release()

    assert exported(replica, tmp_path) == ["1A"]
    assert (tmp_path / "export.db").stat().st_size == 3 * 4096


@pytest.mark.spec("COPY-8", "COPY-15", "COPY-17", "COPY-18")
@pytest.mark.usefixtures("small_parts")
@pytest.mark.parametrize("folder_of_files", [False, True], ids=["sqlite", "file"])
def test_a_whole_life_on_the_embedded_stores(fleet, tmp_path, folder_of_files):
    copies = (tmp_path / "copies").as_uri() if folder_of_files else None

    def router():
        return tenure.Router(
            tmp_path / "data", copies=copies, retain=0, runtime=fleet.new_runtime()
        )

    with router() as first:
        first.import_ledger(ACME, ALICE, ledger_file(tmp_path, "0A"))
        write(first.open_tenant(ACME, ALICE), "1A", SNAPSHOT, "1B", SNAPSHOT, "1C")
        write(first.open_tenant(ACME, BOB), "9Z")
    with router() as second:
        assert second.open_tenant(ACME, ALICE).run(seats) == ["0A", "1A", "1B", "1C"]
        assert exported(second, tmp_path) == ["0A", "1A", "1B", "1C"]
        second.forget(ACME, ALICE)
        assert not list(tmp_path.glob(f"copies/{ACME}/{ALICE}/*/*"))
        assert second.open_tenant(ACME, ALICE).run(seats) == []
        assert second.open_tenant(ACME, BOB).run(seats) == ["9Z"]
