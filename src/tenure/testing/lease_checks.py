"""What every lease store must do (LEASE-1 to LEASE-7, LEASE-9)."""

from dataclasses import replace
from functools import partial

from tenure.errors import LeaseHeldError
from tenure.lease.rules import ORIGIN, Holder, LeaseRecord, Position, exists
from tenure.lease.store import LeaseStore, Renewal
from tenure.lease.terms import MAX_ADDRESS_BYTES, MAX_OWNER_BYTES
from tenure.runtime import Runtime
from tenure.testing.checking import RACERS, ROUNDS, CheckRun, OnResult, expect, require, run_checks

_LONG_MS = 300_000
_SHORT_MS = 100
_PAUSE_S = 0.15
_FIRST = Holder("owner", 1)

LeaseCheckRun = CheckRun[LeaseStore]


def check_lease_store(
    store: LeaseStore, *, runtime: Runtime | None = None, on_result: OnResult | None = None
) -> None:
    """Run every check, telling `on_result` of each, and raise `ConformanceError` if any failed.

    It is safe on a store in use. Rows are never deleted, so about 25 stay behind, released, under
    throwaway organizations; none counts as a tenant. `runtime.sleep` must move the store's clock.
    """
    run_checks(store, _CHECKS, _clean_up, runtime, on_result)


def _grant(run: LeaseCheckRun, ttl_ms: int = _LONG_MS) -> tuple[str, LeaseRecord]:
    name = run.new_name()
    return name, run.store.acquire(name, _FIRST.owner, "http://first", ttl_ms)


def _try_acquire(run: LeaseCheckRun, name: str, owner: str) -> LeaseRecord | None:
    try:
        return run.store.acquire(name, owner, None, _LONG_MS)
    except LeaseHeldError:
        return None


def _renew(run: LeaseCheckRun, name: str, holder: Holder, mark: Position, ttl_ms: int) -> bool:
    [granted] = run.store.renew([Renewal(name, holder, mark, ttl_ms)])
    return granted


def _expect_powerless(run: LeaseCheckRun, name: str, holder: Holder, who: str) -> None:
    before, mark = run.store.read(name), Position(holder.epoch, 99)
    expect(f"a renewal by {who}", _renew(run, name, holder, mark, 2 * _LONG_MS), False)
    expect(f"mark_forgotten by {who}", run.store.mark_forgotten(name, holder), False)
    expect(f"a release by {who}", run.store.release(name, holder, mark), False)
    expect(f"the row after calls by {who}", run.store.read(name), before)


def _identity(run: LeaseCheckRun) -> None:
    identity = run.store.identity()
    require(isinstance(identity, str) and bool(identity), "the id is empty, or not a string")
    expect("the id, asked again", run.store.identity(), identity)


def _clock(run: LeaseCheckRun) -> None:
    started, before_ms = run.runtime.monotonic(), run.store.now_ms()
    run.runtime.sleep(_PAUSE_S)
    moved_s = (run.store.now_ms() - before_ms) / 1000
    passed_s = run.runtime.monotonic() - started
    require(
        0.8 * _PAUSE_S <= moved_s <= 1.2 * passed_s,
        f"the store's clock moved {moved_s:.3f} s in {passed_s:.3f} s",
    )


def _absent_row(run: LeaseCheckRun) -> None:
    name = run.new_name()
    expect("a row never written", run.store.read(name), LeaseRecord())
    _expect_powerless(run, name, _FIRST, "a holder of nothing")
    expect("the listing after refused calls", run.store.list(run.prefix, "", 10), [])


def _first_grant(run: LeaseCheckRun) -> None:
    earliest_ms = run.store.now_ms() + _LONG_MS
    name, granted = _grant(run)
    latest_ms = run.store.now_ms() + _LONG_MS
    expect("the grant", granted, LeaseRecord(1, _FIRST.owner, "http://first", granted.expires_ms))
    require(earliest_ms <= granted.expires_ms <= latest_ms, "the expiry is not now_ms() + ttl_ms")
    expect("the row", run.store.read(name), granted)


def _exclusion(run: LeaseCheckRun) -> None:
    name, granted = _grant(run)
    for owner in ("rival", _FIRST.owner):
        try:
            run.store.acquire(name, owner, None, _LONG_MS)
        except LeaseHeldError as refusal:
            expect("the row in the refusal", refusal.record, granted)
        expect(f"the row after an acquire by {owner!r}", run.store.read(name), granted)


def _expiry(run: LeaseCheckRun) -> None:
    name, granted = _grant(run, _SHORT_MS)
    run.runtime.sleep(_PAUSE_S)
    expect("a renewal after expiry", _renew(run, name, _FIRST, ORIGIN, _LONG_MS), False)
    expect("mark_forgotten after expiry", run.store.mark_forgotten(name, _FIRST), False)
    expect("the expired row", run.store.read(name), granted)
    taken = run.store.acquire(name, "next", None, _LONG_MS)
    expect("the next grant", taken, LeaseRecord(2, "next", None, taken.expires_ms))
    name, _ = _grant(run, _SHORT_MS)
    run.runtime.sleep(_PAUSE_S)
    expect("a release after expiry", run.store.release(name, _FIRST, ORIGIN), True)


def _renewal(run: LeaseCheckRun) -> None:
    name, granted = _grant(run)
    high = Position(1, 10**16 - 1)  # too large for 32 bits, and for a float
    expect("a renewal", _renew(run, name, _FIRST, high, 2 * _LONG_MS), True)
    renewed = run.store.read(name)
    require(renewed.expires_ms >= granted.expires_ms + _LONG_MS, "the expiry did not move")
    expect("the row", renewed, replace(granted, expires_ms=renewed.expires_ms, watermark=high))
    expect("a shorter renewal", _renew(run, name, _FIRST, Position(1, 1), _SHORT_MS), True)
    expect("the row after a shorter renewal", run.store.read(name), renewed)


def _batches(run: LeaseCheckRun) -> None:
    first, second, third = (_grant(run)[0] for _ in range(3))
    asked = [(third, _FIRST), (first, Holder("rival", 1)), (second, _FIRST)]
    mark = Position(1, 7)
    answers = run.store.renew([Renewal(name, holder, mark, _LONG_MS) for name, holder in asked])
    expect("the answers", answers, [True, False, True])
    marks = [run.store.read(name).watermark for name, _ in asked]
    expect("the watermarks", marks, [mark, ORIGIN, mark])
    expect("the answers to an empty batch", run.store.renew([]), [])


def _release(run: LeaseCheckRun) -> None:
    name, _ = _grant(run)
    mark = Position(1, 7)
    expect("a release", run.store.release(name, _FIRST, mark), True)
    expect("the released row", run.store.read(name), LeaseRecord(1, watermark=mark))
    _expect_powerless(run, name, _FIRST, "a holder that has released")
    taken = run.store.acquire(name, "next", None, _LONG_MS)
    expect("the next grant", taken, LeaseRecord(2, "next", None, taken.expires_ms, 0, mark))


def _forgetting(run: LeaseCheckRun) -> None:
    name, granted = _grant(run)
    expect("mark_forgotten", run.store.mark_forgotten(name, _FIRST), True)
    expect("the row", run.store.read(name), replace(granted, floor=1))
    run.store.release(name, _FIRST, ORIGIN)
    expect("the next grant's floor", run.store.acquire(name, "next", None, _LONG_MS).floor, 1)


def _epochs(run: LeaseCheckRun) -> None:
    name, _ = _grant(run)
    run.store.release(name, _FIRST, ORIGIN)
    run.store.acquire(name, _FIRST.owner, None, _LONG_MS)
    _expect_powerless(run, name, _FIRST, "the same owner in an earlier epoch")
    _expect_powerless(run, name, Holder(_FIRST.owner, 3), "the same owner in a later epoch")


def _exact_owners(run: LeaseCheckRun) -> None:
    name, _ = _grant(run)
    for twin in ("OWNER", "owner ", "ówner"):
        _expect_powerless(run, name, Holder(twin, 1), f"{twin!r} on the lease of 'owner'")
    name, text = run.new_name(), "\N{KEY}'\\%s"
    owner = text + "o" * (MAX_OWNER_BYTES - len(text.encode()))
    address = text + " " * (MAX_ADDRESS_BYTES - len(text.encode()))
    run.store.acquire(name, owner, address, _LONG_MS)
    row = run.store.read(name)
    require((row.owner, row.address) == (owner, address), "a long owner or address was changed")


def _listing(run: LeaseCheckRun) -> None:
    names = [run.new_name() for _ in range(4)]
    granted = {name: run.store.acquire(name, "owner", None, _LONG_MS) for name in names[::-1]}
    rows = [(name, granted[name]) for name in names]
    expect("the first page", run.store.list(run.prefix, "", 3), rows[:3])
    expect("the next page", run.store.list(run.prefix, names[2], 3), rows[3:])
    expect("a narrow listing", run.store.list(names[1], "", 3), rows[1:2])
    expect("a listing from before its prefix", run.store.list(names[2], names[0], 3), rows[2:3])


def _fresh_reads(run: LeaseCheckRun) -> None:
    name, _ = _grant(run)
    for sequence in range(1, ROUNDS + 1):
        _renew(run, name, _FIRST, Position(1, sequence), _LONG_MS)
        seen = run.race(lambda _: run.store.read(name).watermark.sequence)
        expect("what readers saw of the last write", seen, [sequence] * RACERS)


def _racing_acquires(run: LeaseCheckRun) -> None:
    def contend(name: str, racer: int) -> LeaseRecord | None:
        return _try_acquire(run, name, f"racer-{racer}")

    for name in [run.new_name() for _ in range(ROUNDS)]:
        for epoch in (1, 2):  # with no row to lock, then with one
            grants = [grant for grant in run.race(partial(contend, name)) if grant]
            expect("the epochs granted in one race", [grant.epoch for grant in grants], [epoch])
            expect("the row after the race", run.store.read(name), grants[0])
            run.store.release(name, Holder(str(grants[0].owner), epoch), ORIGIN)


def _clean_up(run: LeaseCheckRun) -> None:
    """Free every row, and forget those with a watermark, so that none is listed as a tenant."""
    for name in run.names:
        row = _try_acquire(run, name, "cleaner") or run.store.read(name)
        holder = Holder(str(row.owner), row.epoch)
        if exists(row):
            run.store.mark_forgotten(name, holder)
        run.store.release(name, holder, ORIGIN)


_CHECKS = (
    (_identity, "the store has an id that stays"),
    (_clock, "its clock counts milliseconds"),
    (_absent_row, "a missing row reads as empty, and refused calls leave it so"),
    (_first_grant, "the first grant is epoch 1, and lasts ttl on the store's clock"),
    (_exclusion, "a live lease is refused to everybody, its owner too"),
    (_expiry, "an expired lease is never revived, and goes to the next epoch"),
    (_renewal, "a renewal never shortens the lease or lowers the watermark"),
    (_batches, "each renewal in a batch gets its own answer"),
    (_release, "a release frees the lease at once and for good"),
    (_forgetting, "the floor rises to the epoch, and stays"),
    (_epochs, "a holder from another epoch changes nothing"),
    (_exact_owners, "owners are kept and compared exactly"),
    (_listing, "a listing pages through a prefix in order"),
    (_fresh_reads, "a read on any thread sees the last write"),
    (_racing_acquires, "of concurrent acquires, one wins"),
)
