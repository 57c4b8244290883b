"""One epoch's log, driven directly with made-up pages."""

import pytest

from models.defaults import ACME, ALICE, KEY
from models.format_reader import read_copy
from models.world import START_MS
from tenure import (
    LeaseLostError,
    StoreMismatchError,
    StoreUnavailableError,
    TenantClosedError,
    TenantLease,
)
from tenure.copies.log import Log
from tenure.copies.objects import TenantObjects
from tenure.copies.packs import Packer
from tenure.copies.sealed import SealedObjects
from tenure.ids import TenantKey
from tenure.lease.rules import LeaseRecord, Position
from tenure.pages import Changes
from tenure.waiting import STORE_WAIT_S
from tests.copies.support import PAGE, PREFIX, sent, stored, whole

INHERITED = Position(0, 7)


@pytest.fixture
def lease(replica):
    lease = TenantLease(replica.leases, ACME, ALICE, ttl=600, runtime=replica.runtime)
    lease.acquire()
    replica.calls.clear()
    return lease


@pytest.fixture
def failures():
    return []


@pytest.fixture
def flushes():
    return []


@pytest.fixture
def log(replica, lease, failures, flushes):
    def on_flushed(*times):
        flushes.append(times)

    sealed = SealedObjects(TenantObjects(replica.copies, TenantKey(ACME, ALICE)), KEY)
    packer = Packer(sealed, lease, replica.runtime, 0)
    return Log(sealed, packer, lease, replica.runtime, INHERITED, failures.append, on_flushed)


def pages(letters):
    """Page n is filled with letter n. A dot leaves it out."""
    return {n: letter.encode() * PAGE for n, letter in enumerate(letters, 1) if letter != "."}


def commit(log, letters="a", previous="", checksum=7):
    log.append(Changes(pages(letters), PAGE, len(letters), checksum, pages(previous)))


def segment(fleet, sequence):
    return read_copy(fleet.copies.objects, whole(fleet, f"1/segment-{sequence}"), KEY)


@pytest.mark.spec("COPY-3")
def test_a_flush_uploads_and_then_confirms(replica, log):
    commit(log)
    assert (log.committed, log.flushed, log.failure, sent(replica)) == (1, 0, None, [])

    log.flush_all()

    assert sent(replica) == ["put 1/segment-1", "read"]
    assert (log.committed, log.flushed, log.failure) == (1, 1, None)


@pytest.mark.spec("COPY-3")
def test_a_takeover_just_before_the_upload_fails_the_flush(fleet, replica, log, failures):
    commit(log)
    replica.copies.on("put_if_absent", lambda: fleet.leases.set_row(LeaseRecord(epoch=2)))

    with pytest.raises(LeaseLostError) as caught:
        log.flush_all()

    assert (log.flushed, failures) == (0, [caught.value])


@pytest.mark.spec("COPY-10")
def test_the_next_renewal_reports_what_was_flushed_and_no_more(fleet, replica, lease, log):
    commit(log)
    log.flush_all()
    commit(log)
    replica.copies.down = True
    with pytest.raises(StoreUnavailableError):
        log.flush_all()

    lease.renew()

    assert fleet.row().watermark == (1, 1)


@pytest.mark.spec("COPY-4")
def test_each_segment_names_its_parent_and_the_time_of_its_last_commit(fleet, log):
    commit(log, "ab")
    log.flush_all()
    commit(log, "c.d")
    fleet.sleep(2)
    commit(log, "e...", checksum=9)
    fleet.sleep(3)
    log.flush_all()

    assert segment(fleet, 1) == (INHERITED, START_MS, PAGE, 2, 7, pages("ab"), set())
    assert segment(fleet, 2) == ((1, 1), START_MS + 2000, PAGE, 4, 9, pages("e.d"), set())


@pytest.mark.spec("COPY-4")
def test_pages_that_a_later_commit_cut_off_are_not_stored(fleet, log):
    commit(log, "abcd")
    commit(log, "e.")
    log.flush_all()

    assert segment(fleet, 1).pages == pages("eb")


@pytest.mark.spec("COPY-4", "COPY-5")
def test_commits_during_an_upload_wait_for_it_and_share_the_next_segment(fleet, replica, log):
    upload = replica.copies.hold("put_if_absent")
    flushes = []
    for letters in "a", ".b", "..c":
        commit(log, letters)
        flushes.append(fleet.start(log.flush_all))
    assert sent(replica) == ["put 1/segment-1"]
    assert not any(flush.done for flush in flushes)

    upload.release()
    for flush in flushes:
        flush.result()

    assert sent(replica) == ["read", "put 1/segment-2", "read"]
    assert [segment(fleet, n).pages for n in (1, 2)] == [pages("a"), pages(".bc")]


@pytest.mark.spec("COPY-4")
def test_a_cut_ends_the_segment_and_a_flush_goes_no_further_than_asked(fleet, log):
    assert log.cut() == ((1, 0), INHERITED)
    commit(log, "ab")
    commit(log, ".cd")
    assert log.cut() == ((1, 1), (1, 1))
    commit(log, "e..")

    log.flush(1, None)
    assert stored(fleet) == ["1/segment-1"]

    commit(log, ".f.")
    commit(log, ".g.")
    assert log.cut() == ((1, 2), (1, 2))


@pytest.mark.spec("COPY-4")
def test_a_segment_waits_until_the_one_before_is_known_stored(fleet, replica, log):
    replica.copies.fail("put_if_absent", naming="1'", after=True, times=2)
    commit(log)
    log.cut()
    commit(log)

    with pytest.raises(StoreUnavailableError):
        log.flush_all()
    assert stored(fleet) == ["1/segment-1"]

    log.flush_all()
    assert stored(fleet) == ["1/segment-1", "1/segment-2"]


@pytest.mark.spec("COPY-4")
def test_a_put_whose_reply_was_lost_meets_itself_and_goes_on(replica, log, failures):
    replica.copies.fail("put_if_absent", after=True)
    commit(log)

    log.flush_all()

    assert sent(replica) == ["put 1/segment-1", "put 1/segment-1", "get 1/segment-1", "read"]
    assert failures == []


@pytest.mark.spec("COPY-2", "COPY-4", "COPY-6")
def test_a_later_retry_sends_the_same_bytes(fleet, replica, log):
    replica.leases.fail("read", times=2)
    commit(log, "a")
    with pytest.raises(StoreUnavailableError) as caught:
        log.flush_all()
    assert (type(log.failure), log.failure.args) == (StoreUnavailableError, caught.value.args)
    commit(log, "b")

    log.flush_all()

    first, retry, _ = (call.args for call in replica.calls if call.method == "put_if_absent")
    assert first == retry
    assert [segment(fleet, n).pages for n in (1, 2)] == [pages("a"), pages("b")]
    assert log.failure is None


@pytest.mark.spec("COPY-4", "COPY-11")
def test_other_bytes_under_the_name_are_a_mismatch(fleet, log):
    fleet.copies.objects[f"{PREFIX}e{1:016}/segment-{1:016}"] = b"another's"
    commit(log)

    with pytest.raises(StoreMismatchError, match="another writer"):
        log.flush_all()
    assert log.flushed == 0


@pytest.mark.spec("COPY-4")
def test_an_object_swept_between_two_tries_is_neither_stored_nor_a_mismatch(fleet, replica, log):
    replica.copies.fail("put_if_absent", after=True)
    replica.copies.on("get", fleet.copies.objects.clear)
    commit(log)

    with pytest.raises(StoreUnavailableError, match="was deleted"):
        log.flush_all()


@pytest.mark.spec("COPY-2")
@pytest.mark.usefixtures("small_parts")
def test_a_large_segment_goes_in_chunks_with_its_manifest_last(fleet, replica, log):
    commit(log, "abc.de")
    log.flush_all()

    assert sent(replica) == ["put 1/segment-1.0", "put 1/segment-1.1", "put 1/segment-1", "read"]
    assert segment(fleet, 1).pages == pages("abc.de")


@pytest.mark.spec("COPY-2", "COPY-4", "COPY-31")
@pytest.mark.usefixtures("small_parts")
def test_a_retry_goes_on_from_the_chunk_that_failed_with_the_same_bytes(fleet, replica, log):
    commit(log, "abcdefg")
    replica.copies.fail("put_if_absent", naming=".000001", after=True, times=2)
    with pytest.raises(StoreUnavailableError):
        log.flush_all()
    sent(replica)

    log.flush_all()

    chunks = "put 1/segment-1.1", "get 1/segment-1.1", "put 1/segment-1.2"
    assert sent(replica) == [*chunks, "put 1/segment-1", "read"]
    assert segment(fleet, 1).pages == pages("abcdefg")


@pytest.mark.spec("COPY-31")
@pytest.mark.usefixtures("small_parts")
def test_a_segment_that_has_grown_large_takes_whole_pages(fleet, log):
    for letters in "b..", ".b.", "..b":
        commit(log, letters, previous=letters.replace("b", "a"))
    log.flush_all()

    assert segment(fleet, 1).differences == {1, 2}


@pytest.mark.spec("COPY-26")
def test_a_shared_segments_differences_are_from_its_parent(fleet, log):
    commit(log, "bc..", previous="a...")
    commit(log, "defg", previous="bcd.")
    log.flush_all()

    first, third = (bytes([ord(old) ^ ord(new)]) * PAGE for old, new in ("ad", "df"))
    assert segment(fleet, 1)[-2:] == (pages(".e.g") | {1: first, 3: third}, {1, 3})


@pytest.mark.spec("COPY-5", "COPY-6")
def test_those_who_waited_for_a_flush_share_its_failure(fleet, replica, log, failures):
    upload = replica.copies.hold("put_if_absent")
    commit(log)
    flushes = [fleet.start(log.flush_all) for _ in range(3)]
    replica.copies.down = True
    upload.release()

    for flush in flushes:
        with pytest.raises(StoreUnavailableError, match="ConnectionError"):
            flush.result()
    assert sent(replica) == ["put 1/segment-1"] * 2
    assert len(failures) == 1


@pytest.mark.spec("COPY-5")
def test_only_what_is_unflushed_waits_for_an_upload_that_hangs(fleet, replica, log):
    commit(log)
    log.flush_all()
    upload = replica.copies.hold("put_if_absent")
    commit(log)
    first = fleet.start(log.flush_all)

    log.flush(1, None)
    assert fleet.world.now == 0
    with pytest.raises(StoreUnavailableError, match="has not returned"):
        log.flush_all()
    assert fleet.world.now == STORE_WAIT_S

    upload.release()
    first.result()


@pytest.mark.spec("COPY-7")
def test_a_log_is_overdue_once_its_oldest_unflushed_commit_is_rpo_old(fleet, log):
    fleet.sleep(5)
    assert not log.is_overdue(0)
    commit(log)
    assert log.is_overdue(0)
    fleet.sleep(1)
    commit(log)
    log.cut()
    commit(log)
    assert (log.is_overdue(1), log.is_overdue(1.5)) == (True, False)

    log.flush(1, None)
    assert (log.is_overdue(0), log.is_overdue(1)) == (True, False)


@pytest.mark.spec("COPY-6")
def test_a_closed_log_starts_no_upload(replica, log):
    commit(log)
    log.close()

    with pytest.raises(TenantClosedError):
        log.flush_all()
    assert sent(replica) == []


@pytest.mark.spec("OPS-16")
def test_it_tells_how_long_commits_wait_and_flushes_take(replica, log, flushes):
    assert log.unflushed_since() is None
    for replica.runtime.skew in 1, 2:
        commit(log)
        log.cut()
    replica.runtime.skew = 5
    replica.copies.on("put_if_absent", lambda: setattr(replica.runtime, "skew", 7))
    assert log.unflushed_since() == 1

    log.flush_all()

    assert flushes == [(1, 5), (2, 7)]
    assert log.unflushed_since() is None


@pytest.mark.spec("COPY-6")
def test_an_error_after_the_confirm_is_no_failure_of_the_flush(log, failures, monkeypatch):
    monkeypatch.setattr(log, "_on_flushed", lambda *_: 1 / 0)
    commit(log)
    with pytest.raises(ZeroDivisionError):
        log.flush_all()

    assert (log.flushed, log.failure, failures) == (1, None, [])
