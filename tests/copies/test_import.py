"""An import is an open with another starting point."""

import pytest

from models import format_reader
from models.defaults import ACME, ALICE
from models.world import START_MS
from tenure import (
    OutcomeUnknownError,
    StoreUnavailableError,
    TenantExistsError,
    WrongKeyError,
)
from tests.copies.support import (
    PAGE,
    PREFIX,
    SNAPSHOT,
    base_of,
    deaths,
    flip,
    ledger_file,
    seats_in,
    sent,
    serve,
    stored,
    write,
)

pytestmark = pytest.mark.spec("COPY-18")


@pytest.fixture
def replace(tmp_path):
    path = ledger_file(tmp_path, "new")
    return lambda replica, **options: replica.import_ledger(
        ACME, ALICE, path, replace=True, **options
    )


@pytest.mark.spec("COPY-2")
@pytest.mark.usefixtures("small_parts")
def test_an_import_stores_chunks_then_their_manifest_then_a_base(fleet, replica, replace):
    heard = []

    replace(replica, progress=lambda *told: heard.append(told))

    puts = "put 1/snapshot-0.0", "put 1/snapshot-0", "put 1/base"
    assert sent(replica) == ["acquire", "list", *puts, "renew", "release"]
    assert heard[-2:] == [(2 * PAGE, 3 * PAGE), (3 * PAGE, 3 * PAGE)]
    body = base_of(fleet, 1).body
    assert (body["line"], body["branches"]) == ([[[1, 0, START_MS]], []], [])
    assert serve(fleet, "2A") == serve(fleet) == ["new", "2A"]


@pytest.mark.parametrize("page_size", [512, 65536])
def test_the_page_size_may_change_with_a_replace(fleet, replica, tmp_path, page_size):
    serve(fleet, "old")
    replica.import_ledger(
        ACME, ALICE, ledger_file(tmp_path, "new", page_size=page_size), replace=True
    )

    assert serve(fleet, "3A", SNAPSHOT, "3B") == serve(fleet) == ["new", "3A", "3B"]


def test_an_existing_ledger_is_replaced_only_when_told_to(fleet, replica, tmp_path):
    serve(fleet, "old")

    with pytest.raises(TenantExistsError):
        replica.import_ledger(ACME, ALICE, ledger_file(tmp_path, "new"))
    assert serve(fleet) == ["old"]


@pytest.mark.spec("COPY-16")
def test_a_replace_needs_the_key(fleet, replace):
    serve(fleet, "old")

    with pytest.raises(WrongKeyError):
        replace(fleet.replica(key=bytes(32)))
    assert stored(fleet) == ["1/base", "1/segment-1"]


def test_each_replaced_history_is_kept_whole_as_a_branch(fleet, replica, replace, tmp_path):
    serve(fleet, "1A", SNAPSHOT, "1B")
    fleet.sleep(1)
    replace(replica)
    serve(fleet, "3A")
    fleet.sleep(1)
    replace(replica)
    serve(fleet, SNAPSHOT)
    flip(fleet, "5/snapshot-0")
    serve(fleet)

    base = base_of(fleet, 6)
    left = []
    for line, left_ms in base.body["branches"]:
        path = tmp_path / f"{left_ms}.db"
        path.write_bytes(
            format_reader.read_ledger(fleet.copies.objects, PREFIX, base.data_key, line)
        )
        left.append((left_ms - START_MS, seats_in(path)))
    assert left == [(1000, ["1A", "1B"]), (2000, ["new", "3A"])]


@pytest.mark.spec("COPY-13")
def test_a_branch_is_pruned_once_retain_has_passed(fleet, replace):
    serve(fleet, "old")
    replica = fleet.replica(retain=10)
    replace(replica)
    tenant = replica.open()
    fleet.sleep(9)
    write(tenant, SNAPSHOT)
    assert "1/segment-1" in stored(fleet)

    fleet.sleep(1)
    write(tenant, SNAPSHOT)
    assert "1/segment-1" not in stored(fleet)


@pytest.mark.spec("COPY-14")
def test_with_no_retain_the_replaced_history_goes_at_once(fleet, replace):
    serve(fleet, "old", SNAPSHOT)

    replace(fleet.replica(retain=0))
    fleet.world.settle()

    assert stored(fleet) == ["1/base", "2/base", "2/snapshot-0"]


@pytest.mark.usefixtures("small_parts")
def test_cut_off_at_any_store_call_it_is_all_or_nothing_and_says_which(fleet, replace):
    serve(fleet, "old")

    outcomes = {(type(error), *serve(fleet)) for error in deaths(fleet, replace, retain=0)}

    assert outcomes == {
        (StoreUnavailableError, "old"),
        (OutcomeUnknownError, "old"),
        (OutcomeUnknownError, "new"),
        (type(None), "new"),
    }


@pytest.mark.spec("COPY-8")
def test_a_base_that_lands_after_a_takeover_replaces_nothing(fleet, replica, replace):
    serve(fleet, "old")
    upload = replica.copies.hold("put_if_absent", naming="base")
    late = fleet.start(replace, replica)
    fleet.take_over().release()
    upload.release()

    with pytest.raises(OutcomeUnknownError, match="the import took effect whole or not at all"):
        late.result()
    assert serve(fleet) == ["old"]


@pytest.mark.usefixtures("small_parts")
def test_an_interrupted_import_takes_its_chunks_back(fleet, replica, replace):
    def interrupt(done, total):
        if stored(fleet):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        replace(replica, progress=interrupt)
    assert stored(fleet) == []
