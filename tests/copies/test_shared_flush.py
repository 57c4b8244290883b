"""Several tenants' logs flushed with two calls, and all that is left to their own flushes."""

from contextlib import ExitStack

import pytest

from models.defaults import ACME, ALICE, BOB, CAROL, KEY
from models.format_reader import read_copy
from tenure import LeaseLostError, StoreMismatchError, StoreUnavailableError, TenantLease
from tenure.copies import log as log_module
from tenure.copies.log import MAX_SHARED_BYTES, BatchCalls, Log
from tenure.copies.objects import TenantObjects
from tenure.copies.packs import Packer
from tenure.copies.sealed import SealedObjects
from tenure.ids import TenantKey
from tenure.lease.rules import ORIGIN, LeaseRecord
from tenure.pages import Changes
from tests.copies.support import PAGE, PREFIX

pytestmark = pytest.mark.spec("COPY-22")

TENANTS = ALICE, BOB, CAROL
FIRST = f"e{1:016}/segment-{1:016}"


@pytest.fixture
def reports():
    return []


@pytest.fixture
def logs(replica, reports):
    """Alice's, Bob's and Carol's, each with one commit."""

    def log_of(tenant_id):
        lease = TenantLease(replica.leases, ACME, tenant_id, ttl=600, runtime=replica.runtime)
        lease.acquire()
        sealed = SealedObjects(TenantObjects(replica.copies, TenantKey(ACME, tenant_id)), KEY)
        packer = Packer(sealed, lease, replica.runtime, 0)
        log = Log(
            sealed,
            packer,
            lease,
            replica.runtime,
            ORIGIN,
            reports.append,
            lambda *t: reports.append(t),
        )
        commit(log, tenant_id[-1])
        return log

    logs = [*map(log_of, TENANTS)]
    replica.calls.clear()
    return logs


@pytest.fixture
def flush(replica, logs):
    """Flushes all three together, and tells how far each has come."""

    def flush():
        BatchCalls(replica.leases, replica.copies).flush(logs)
        return [log.flushed for log in logs]

    return flush


def commit(log, letter, pages=1):
    written = dict.fromkeys(range(1, pages + 1), letter.encode() * PAGE)
    log.append(Changes(written, PAGE, pages, 0, {}))


def test_one_call_stores_all_and_then_one_confirms_all(fleet, replica, logs, flush, reports):
    replica.runtime.skew = 3

    assert flush() == [1, 1, 1]

    assert replica.methods() == ["put_all", "read_all"]
    for tenant_id in TENANTS:
        copy = read_copy(fleet.copies.objects, f"{ACME}/{tenant_id}/{FIRST}", KEY)
        assert copy.pages == {1: tenant_id[-1].encode() * PAGE}
    assert reports == [(0, 3)] * 3
    assert (flush(), replica.methods()) == ([1, 1, 1], [])


def test_a_commit_during_the_upload_is_not_taken_for_flushed(replica, logs, flush):
    replica.copies.on("put_all", lambda: commit(logs[0], "x"))

    assert (flush(), logs[0].committed) == ([1, 1, 1], 2)
    assert flush() == [2, 1, 1]


def test_a_takeover_just_before_the_upload_counts_against_that_tenant_only(
    fleet, replica, logs, flush
):
    replica.copies.on("put_all", lambda: fleet.leases.set_row(LeaseRecord(epoch=2)))

    assert flush() == [0, 1, 1]
    with pytest.raises(LeaseLostError):
        logs[0].flush_all()


def test_other_bytes_under_the_name_do_not_count_as_stored(fleet, logs, flush):
    fleet.copies.objects[PREFIX + FIRST] = b"another's"

    assert flush() == [0, 1, 1]
    with pytest.raises(StoreMismatchError):
        logs[0].flush_all()


@pytest.mark.spec("COPY-4")
@pytest.mark.parametrize("after", [False, True])
@pytest.mark.parametrize("method", ["put_all", "read_all"])
def test_after_a_failure_each_sends_the_same_bytes_alone(replica, logs, flush, method, after):
    for link in replica.copies, replica.leases:
        link.fail(method, after=after)
    assert flush() == [0, 0, 0]
    [objects] = replica.calls[0].args

    for log in logs:
        log.flush_all()

    assert [call.args for call in replica.calls if call.method == "put_if_absent"] == objects
    assert [log.flushed for log in logs] == [1, 1, 1]


def test_a_closed_log_and_one_that_has_failed_are_left_out(replica, logs, flush):
    logs[0].close()
    replica.copies.fail("put_if_absent", times=2)
    with pytest.raises(StoreUnavailableError):
        logs[1].flush_all()

    assert flush() == [0, 0, 1]


@pytest.mark.spec("COPY-4")
def test_a_segment_is_never_flushed_by_two_at_once(fleet, replica, logs, flush):
    upload = replica.copies.hold("put_if_absent")
    alone = fleet.start(logs[0].flush_all)
    assert flush() == [0, 1, 1]
    upload.release()
    alone.result()

    commit(logs[0], "x")
    with ExitStack() as until:
        pending = logs[0].start_shared_flush(until)
        alone = fleet.start(logs[0].flush_all)
        assert not alone.done
        pending.mark_flushed()
    alone.result()


def test_a_large_segment_neither_holds_others_up_nor_waits_for_them(fleet, replica, logs, flush):
    commit(logs[0], "x", MAX_SHARED_BYTES // PAGE + 1)
    commit(logs[1], "x", MAX_SHARED_BYTES // PAGE)
    upload = replica.copies.hold("put_all")
    shared = fleet.start(flush)

    logs[0].flush_all()

    upload.release()
    assert shared.result() == [1, 1, 1]
    assert [call.method for call in replica.calls[:2]] == ["put_all", "put_if_absent"]


@pytest.mark.usefixtures("small_parts")
def test_a_segment_in_chunks_goes_alone(logs, flush):
    commit(logs[0], "x", 3)

    assert flush() == [0, 1, 1]


def test_a_crowd_goes_in_batches_until_one_fails(replica, logs, flush, monkeypatch):
    monkeypatch.setattr(log_module, "MAX_SHARED_LOGS", 2)
    replica.copies.fail("put_all")
    assert (flush(), replica.methods()) == ([0, 0, 0], ["put_all"])

    assert flush() == [1, 1, 1]
    assert [len(call.args[0]) for call in replica.calls] == [2, 2, 1, 1]


@pytest.mark.parametrize(("most", "sizes"), [(1, [1, 1, 1]), (2, [2, 1])])
def test_each_log_is_tried_once(fleet, replica, flush, monkeypatch, most, sizes):
    monkeypatch.setattr(log_module, "MAX_SHARED_LOGS", most)
    fleet.copies.objects[f"{ACME}/{BOB}/{FIRST}"] = b"another's"

    assert flush() == [1, 0, 1]
    assert [len(call.args[0]) for call in replica.calls[::2]] == sizes


def test_an_answer_that_leaves_a_segment_out_is_an_error(fleet, flush):
    fleet.copies.put_all = lambda objects: []

    with pytest.raises(ValueError, match="zip"):
        flush()
