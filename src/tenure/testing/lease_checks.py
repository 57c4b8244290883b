"""What every lease store must do (LEASE-1 to LEASE-7, LEASE-9)."""

from dataclasses import replace
from functools import partial

from tenure.errors import LeaseHeldError
from tenure.lease.rules import ORIGIN, Holder, LeaseRecord, Position, exists
from tenure.lease.store import LeaseStore, Renewal
from tenure.lease.terms import MAX_ADDRESS_BYTES, MAX_OWNER_BYTES
from tenure.runtime import Runtime
from tenure.testing.checking import RACERS, ROUNDS, Listener, Trial, expect, require, run_checks

_LONG_MS = 300_000
_SHORT_MS = 100
_PAUSE_S = 0.15
_FIRST = Holder("owner", 1)

LeaseTrial = Trial[LeaseStore]


def check_lease_store(
    store: LeaseStore, *, runtime: Runtime | None = None, on_result: Listener | None = None
) -> None:
    """Run every check, telling `on_result` of each, and raise `ConformanceError` if any failed.

    It is safe on a store in use. Rows are never deleted, so about 25 stay behind, released, under
    throwaway organizations; none counts as a tenant. `runtime.sleep` must move the store's clock.
    """
    run_checks(store, _CHECKS, _clean_up, runtime, on_result)


def _grant(trial: LeaseTrial, ttl_ms: int = _LONG_MS) -> tuple[str, LeaseRecord]:
    name = trial.new_name()
    return name, trial.store.acquire(name, _FIRST.owner, "http://first", ttl_ms)


def _try_acquire(trial: LeaseTrial, name: str, owner: str) -> LeaseRecord | None:
    try:
        return trial.store.acquire(name, owner, None, _LONG_MS)
    except LeaseHeldError:
        return None


def _renew(trial: LeaseTrial, name: str, holder: Holder, mark: Position, ttl_ms: int) -> bool:
    [granted] = trial.store.renew([Renewal(name, holder, mark, ttl_ms)])
    return granted


def _expect_powerless(trial: LeaseTrial, name: str, holder: Holder, who: str) -> None:
    before, mark = trial.store.read(name), Position(holder.epoch, 99)
    expect(f"a renewal by {who}", _renew(trial, name, holder, mark, 2 * _LONG_MS), False)
    expect(f"mark_forgotten by {who}", trial.store.mark_forgotten(name, holder), False)
    expect(f"a release by {who}", trial.store.release(name, holder, mark), False)
    expect(f"the row after calls by {who}", trial.store.read(name), before)


def _identity(trial: LeaseTrial) -> None:
    identity = trial.store.identity()
    require(isinstance(identity, str) and bool(identity), "the id is empty, or not a string")
    expect("the id, asked again", trial.store.identity(), identity)


def _clock(trial: LeaseTrial) -> None:
    started, before_ms = trial.runtime.monotonic(), trial.store.now_ms()
    trial.runtime.sleep(_PAUSE_S)
    moved_s = (trial.store.now_ms() - before_ms) / 1000
    passed_s = trial.runtime.monotonic() - started
    require(
        0.8 * _PAUSE_S <= moved_s <= 1.2 * passed_s,
        f"the store's clock moved {moved_s:.3f} s in {passed_s:.3f} s",
    )


def _absent_row(trial: LeaseTrial) -> None:
    name = trial.new_name()
    expect("a row never written", trial.store.read(name), LeaseRecord())
    _expect_powerless(trial, name, _FIRST, "a holder of nothing")
    expect("the listing after refused calls", trial.store.list(trial.prefix, "", 10), [])


def _first_grant(trial: LeaseTrial) -> None:
    earliest_ms = trial.store.now_ms() + _LONG_MS
    name, granted = _grant(trial)
    latest_ms = trial.store.now_ms() + _LONG_MS
    expect("the grant", granted, LeaseRecord(1, _FIRST.owner, "http://first", granted.expires_ms))
    require(earliest_ms <= granted.expires_ms <= latest_ms, "the expiry is not now_ms() + ttl_ms")
    expect("the row", trial.store.read(name), granted)


def _exclusion(trial: LeaseTrial) -> None:
    name, granted = _grant(trial)
    for owner in ("rival", _FIRST.owner):
        try:
            trial.store.acquire(name, owner, None, _LONG_MS)
        except LeaseHeldError as refusal:
            expect("the row in the refusal", refusal.record, granted)
        expect(f"the row after an acquire by {owner!r}", trial.store.read(name), granted)


def _expiry(trial: LeaseTrial) -> None:
    name, granted = _grant(trial, _SHORT_MS)
    trial.runtime.sleep(_PAUSE_S)
    expect("a renewal after expiry", _renew(trial, name, _FIRST, ORIGIN, _LONG_MS), False)
    expect("mark_forgotten after expiry", trial.store.mark_forgotten(name, _FIRST), False)
    expect("the expired row", trial.store.read(name), granted)
    taken = trial.store.acquire(name, "next", None, _LONG_MS)
    expect("the next grant", taken, LeaseRecord(2, "next", None, taken.expires_ms))
    name, _ = _grant(trial, _SHORT_MS)
    trial.runtime.sleep(_PAUSE_S)
    expect("a release after expiry", trial.store.release(name, _FIRST, ORIGIN), True)


def _renewal(trial: LeaseTrial) -> None:
    name, granted = _grant(trial)
    high = Position(1, 10**16 - 1)  # too large for 32 bits, and for a float
    expect("a renewal", _renew(trial, name, _FIRST, high, 2 * _LONG_MS), True)
    renewed = trial.store.read(name)
    require(renewed.expires_ms >= granted.expires_ms + _LONG_MS, "the expiry did not move")
    expect("the row", renewed, replace(granted, expires_ms=renewed.expires_ms, watermark=high))
    expect("a shorter renewal", _renew(trial, name, _FIRST, Position(1, 1), _SHORT_MS), True)
    expect("the row after a shorter renewal", trial.store.read(name), renewed)


def _batches(trial: LeaseTrial) -> None:
    first, second, third = (_grant(trial)[0] for _ in range(3))
    asked = [(third, _FIRST), (first, Holder("rival", 1)), (second, _FIRST)]
    mark = Position(1, 7)
    answers = trial.store.renew([Renewal(name, holder, mark, _LONG_MS) for name, holder in asked])
    expect("the answers", answers, [True, False, True])
    marks = [trial.store.read(name).watermark for name, _ in asked]
    expect("the watermarks", marks, [mark, ORIGIN, mark])
    expect("the answers to an empty batch", trial.store.renew([]), [])


def _release(trial: LeaseTrial) -> None:
    name, _ = _grant(trial)
    mark = Position(1, 7)
    expect("a release", trial.store.release(name, _FIRST, mark), True)
    expect("the released row", trial.store.read(name), LeaseRecord(1, watermark=mark))
    _expect_powerless(trial, name, _FIRST, "a holder that has released")
    taken = trial.store.acquire(name, "next", None, _LONG_MS)
    expect("the next grant", taken, LeaseRecord(2, "next", None, taken.expires_ms, 0, mark))


def _forgetting(trial: LeaseTrial) -> None:
    name, granted = _grant(trial)
    expect("mark_forgotten", trial.store.mark_forgotten(name, _FIRST), True)
    expect("the row", trial.store.read(name), replace(granted, floor=1))
    trial.store.release(name, _FIRST, ORIGIN)
    expect("the next grant's floor", trial.store.acquire(name, "next", None, _LONG_MS).floor, 1)


def _epochs(trial: LeaseTrial) -> None:
    name, _ = _grant(trial)
    trial.store.release(name, _FIRST, ORIGIN)
    trial.store.acquire(name, _FIRST.owner, None, _LONG_MS)
    _expect_powerless(trial, name, _FIRST, "the same owner in an earlier epoch")
    _expect_powerless(trial, name, Holder(_FIRST.owner, 3), "the same owner in a later epoch")


def _exact_owners(trial: LeaseTrial) -> None:
    name, _ = _grant(trial)
    for twin in ("OWNER", "owner ", "ówner"):
        _expect_powerless(trial, name, Holder(twin, 1), f"{twin!r} on the lease of 'owner'")
    name, text = trial.new_name(), "\N{KEY}'\\%s"
    owner = text + "o" * (MAX_OWNER_BYTES - len(text.encode()))
    address = text + " " * (MAX_ADDRESS_BYTES - len(text.encode()))
    trial.store.acquire(name, owner, address, _LONG_MS)
    row = trial.store.read(name)
    require((row.owner, row.address) == (owner, address), "a long owner or address was changed")


def _listing(trial: LeaseTrial) -> None:
    names = [trial.new_name() for _ in range(4)]
    granted = {name: trial.store.acquire(name, "owner", None, _LONG_MS) for name in names[::-1]}
    rows = [(name, granted[name]) for name in names]
    expect("the first page", trial.store.list(trial.prefix, "", 3), rows[:3])
    expect("the next page", trial.store.list(trial.prefix, names[2], 3), rows[3:])
    expect("a narrow listing", trial.store.list(names[1], "", 3), rows[1:2])
    expect("a listing from before its prefix", trial.store.list(names[2], names[0], 3), rows[2:3])


def _fresh_reads(trial: LeaseTrial) -> None:
    name, _ = _grant(trial)
    for sequence in range(1, ROUNDS + 1):
        _renew(trial, name, _FIRST, Position(1, sequence), _LONG_MS)
        seen = trial.race(lambda _: trial.store.read(name).watermark.sequence)
        expect("what readers saw of the last write", seen, [sequence] * RACERS)


def _racing_acquires(trial: LeaseTrial) -> None:
    def contend(name: str, racer: int) -> LeaseRecord | None:
        return _try_acquire(trial, name, f"racer-{racer}")

    for name in [trial.new_name() for _ in range(ROUNDS)]:
        for epoch in (1, 2):  # with no row to lock, then with one
            grants = [grant for grant in trial.race(partial(contend, name)) if grant]
            expect("the epochs granted in one race", [grant.epoch for grant in grants], [epoch])
            expect("the row after the race", trial.store.read(name), grants[0])
            trial.store.release(name, Holder(str(grants[0].owner), epoch), ORIGIN)


def _clean_up(trial: LeaseTrial) -> None:
    """Free every row, and forget those with a watermark, so that none is listed as a tenant."""
    for name in trial.names:
        row = _try_acquire(trial, name, "cleaner") or trial.store.read(name)
        holder = Holder(str(row.owner), row.epoch)
        if exists(row):
            trial.store.mark_forgotten(name, holder)
        trial.store.release(name, holder, ORIGIN)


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
