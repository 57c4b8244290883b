"""The faults, their order, and how each is injected into an owner and lifted again (DRILL-2)."""

import fcntl
import random
from collections.abc import Iterator
from pathlib import Path

from tenure.drill.cluster import Cluster, ReplicaProcess
from tenure.drill.history import CallKind, Fault, FaultKind, ObservedGrant
from tenure.drill.messages import Conditions, LinkState
from tenure.stores.urls import COPIES_FILE, LEASES_FILE, local_path

_TEN_MINUTES_MS = 600_000
_EVICTION_S = 3.0  # a server takes 2 s to evict a client that froze with a row locked

# These faults cost the victim its leases, and last until other replicas have taken over.
_UNTIL_TAKEOVER = {
    FaultKind.CUT_LEASES: Conditions(leases=LinkState.CUT),
    FaultKind.DELAY_CALLS: Conditions(leases=LinkState.DELAYED, copies=LinkState.DELAYED),
    FaultKind.SLOW_CLOCK: Conditions(clock_rate=0.1, wall_offset_ms=-_TEN_MINUTES_MS),
}
# These faults need not cause a takeover, so they last for a fixed time.
_FOR_HALF_A_TERM = {
    FaultKind.CUT_COPIES: Conditions(copies=LinkState.CUT),
    FaultKind.DROP_REPLIES: Conditions(leases=LinkState.LOSSY, copies=LinkState.LOSSY),
    FaultKind.FAST_CLOCK: Conditions(clock_rate=2, wall_offset_ms=_TEN_MINUTES_MS),
}

STALL_POLL_S = 0.025
STALL_POLLS = 12


def schedule(seed: int) -> Iterator[FaultKind]:
    """Yield faults without end, in shuffled rounds that hold every kind once."""
    chance = random.Random(seed)
    while True:
        yield from chance.sample(list(FaultKind), len(FaultKind))


class FaultInjector:
    """Injects one fault at a time into a cluster, whose clients keep working meanwhile."""

    def __init__(self, cluster: Cluster, ttl: float, lock_files: list[Path]) -> None:
        self._cluster = cluster
        self._ttl = ttl
        self._limit_s = 3 * ttl + _EVICTION_S
        self._lock_files = lock_files

    def inject(self, kind: FaultKind, victim: ReplicaProcess) -> None:
        """Start a fault, wait until it has had its effect, record it, and lift it."""
        cluster = self._cluster
        if kind is FaultKind.KILL_OPENER:
            victim = self._catch_opener(victim)
        elif kind is FaultKind.FREEZE_WITH_CLOCK:
            self._stop_clock(victim)
        self._run_into_commit(victim)
        began_at, held, stalled = cluster.now(), cluster.leases_of(victim), False
        match kind:
            case FaultKind.KILL | FaultKind.KILL_OPENER:
                self._kill(victim, held)
            case FaultKind.FREEZE | FaultKind.FREEZE_WITH_CLOCK:
                stalled = self._freeze(victim, held)
            case FaultKind.HANDOFF:
                self._hand_off(victim)
                cluster.run_until(lambda: self._have_moved(held), self._ttl / 2)
            case _ if kind in _UNTIL_TAKEOVER:
                self._apply(victim, _UNTIL_TAKEOVER[kind])
                cluster.run_until(lambda: self._have_moved(held), self._limit_s)
            case _:
                self._apply(victim, _FOR_HALF_A_TERM[kind])
                cluster.run_for(self._ttl / 2)
        fault = Fault(kind, victim.number, began_at, cluster.now(), held, stalled)
        cluster.history.faults.append(fault)
        if kind in (FaultKind.FREEZE_WITH_CLOCK, FaultKind.SLOW_CLOCK) and not stalled:
            # By its own clock the victim still holds its leases, so only the confirm can stop its
            # writes. Let it try some before its clock is put right.
            cluster.run_until(lambda: not cluster.open_clients(victim), 2 * self._ttl)
        victim.send(Conditions())

    def _kill(self, victim: ReplicaProcess, held: tuple[ObservedGrant, ...]) -> None:
        if victim.number in self._cluster.children:
            self._cluster.kill(victim)
        self._cluster.start_replicas()
        self._cluster.run_until(lambda: self._have_moved(held), self._limit_s)

    def _freeze(self, victim: ReplicaProcess, held: tuple[ObservedGrant, ...]) -> bool:
        """Freeze the victim until its tenants have moved. Return whether a stall cut that short."""
        detector = StallDetector(self._lock_files)
        deadline = self._cluster.now() + self._limit_s
        victim.freeze()
        try:
            while self._cluster.now() < deadline:
                if self._cluster.run_until(lambda: self._have_moved(held), STALL_POLL_S):
                    break
                if detector.is_stalled():
                    return True
            return False
        finally:
            victim.thaw()

    def _hand_off(self, victim: ReplicaProcess) -> None:
        for client in self._cluster.open_clients(victim):
            client.request(CallKind.RELEASE)

    def _catch_opener(self, owner: ReplicaProcess) -> ReplicaProcess:
        """Make `owner` hand off, and return the next replica that is granted a lease."""
        grants = self._cluster.history.grants
        known = len(grants)
        self._hand_off(owner)
        if not self._cluster.run_until(lambda: len(grants) > known, self._limit_s):
            return owner
        return self._cluster.children.get(grants[-1].replica, owner)

    def _stop_clock(self, victim: ReplicaProcess) -> None:
        """Stop the victim's clock, and wait for a write on each of its tenants.

        The wait lets a renewal that is under way finish. Otherwise that renewal would tell the
        victim of the takeover as soon as it thaws, and the confirm would not be tested.
        """
        cluster = self._cluster
        self._apply(victim, Conditions(clock_rate=0))
        since, writes = cluster.now(), cluster.last_writes.values()
        cluster.run_until(
            lambda: all(w.sent_at > since for w in writes if w.replica == victim.number), self._ttl
        )

    def _apply(self, victim: ReplicaProcess, conditions: Conditions) -> None:
        victim.send(conditions)
        self._cluster.run_until(victim.is_ready, self._limit_s)

    def _run_into_commit(self, victim: ReplicaProcess) -> None:
        """Send writes, and return at a random moment during their commit.

        Clients are idle most of the time, so a fault would otherwise seldom hit a commit.
        """
        for client in self._cluster.open_clients(victim):
            client.request(CallKind.WRITE)
        quickest_s = min(w.ended_at - w.sent_at for w in self._cluster.last_writes.values())
        self._cluster.run_for(random.uniform(0, quickest_s))

    def _have_moved(self, held: tuple[ObservedGrant, ...]) -> bool:
        """Return whether a later epoch has acknowledged a write for each of these leases."""
        return all(self._cluster.last_writes[lease.tenant].epoch > lease.epoch for lease in held)


def lock_files(store: str, copies: str, archive: str | None) -> list[Path]:
    """Return the lock files of those stores that are embedded."""
    files = (store, LEASES_FILE), (copies, COPIES_FILE), (archive, COPIES_FILE)
    paths = (local_path(location, file, schemes=["sqlite"]) for location, file in files if location)
    return [Path(f"{path}.lock") for path in paths if path]


class StallDetector:
    """Detects that a frozen replica holds an embedded store's file lock (DRILL-3, LIMIT-6).

    That is a *stall*: no other replica can use the store, so none can take over. A running process
    holds the lock only briefly, so a lock found taken many times in a row means a stall.
    """

    def __init__(self, files: list[Path]) -> None:
        self._found_taken = dict.fromkeys(files, 0)

    def is_stalled(self) -> bool:
        """Poll each lock once, and return whether one was taken `STALL_POLLS` times in a row."""
        for file, times in self._found_taken.items():
            self._found_taken[file] = times + 1 if _is_taken(file) else 0
        return any(times >= STALL_POLLS for times in self._found_taken.values())


def _is_taken(file: Path) -> bool:
    with file.open("rb") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
