"""The program of a replica process: an ordinary router that does what the drill asks.

The router has no hooks for faults. They come from what it is given: a runtime whose clocks the
drill can change, and proxies of the stores whose calls the drill can cut, delay or leave
unanswered. It differs from a service's router only in that it packs much shorter runs.
"""

from __future__ import annotations

import builtins
import ctypes
import os
import random
import signal
import sys
import threading  # noqa: TID251  # only for its hook, which no Runtime has
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection as Pipe
from typing import TypeVar

from tenure import (
    CopyStore,
    LeaseHeldError,
    LeaseLostError,
    LeaseRecord,
    LeaseStore,
    OutcomeUnknownError,
    Router,
    Runtime,
    StoreUnavailableError,
    Tenant,
    TenantClosedError,
    TenantRef,
    TenureError,
)
from tenure.copies import packs
from tenure.drill import messages, workload
from tenure.drill.history import CallKind, CallOutcome, LedgerTail
from tenure.drill.messages import CallReply, CallRequest, FromReplica, LinkState
from tenure.drill.workload import REFUSALS, STORE_OUTAGE_S, id_of, retry_store_errors, tenant_of
from tenure.lease.rules import Holder, Position
from tenure.lease.store import Renewal
from tenure.link.network import LOOPBACK
from tenure.runtime import Signal
from tenure.stores import open_copy_store, open_lease_store

T = TypeVar("T")

_SHORTEST_WAIT_S = 0.005
_REPLY_LOSS_RATE = 0.5
_PR_SET_PDEATHSIG = 1
_PACK_SEGMENTS = 2


class DrillReplica:
    """Applies the drill's messages to a router, and reports what comes of them."""

    def __init__(
        self, setup: messages.ReplicaSetup, real: Runtime, report: Callable[[FromReplica], None]
    ) -> None:
        self._setup = setup
        self._real = real
        self._report = report
        self._clock = AdjustableRuntime(real)
        self._to_leases, self._to_copies = StoreLink(real), StoreLink(real)
        self._tenants: dict[int, Tenant] = {}
        # The stores are opened on real time, because an embedded lease store's clock decides expiry
        # for every replica.
        # The replica waits longer for them than the drill does, so that a store that stays
        # unavailable is reported as an outage and not as this replica's error.
        limit_s = 2 * STORE_OUTAGE_S + 10 * setup.ttl
        leases = retry_store_errors(real, limit_s, partial(open_lease_store, setup.store))

        def open_copies(location: str) -> CopyStore:
            store = retry_store_errors(real, limit_s, partial(open_copy_store, location))
            return CopyStoreProxy(store, self._to_copies, report)

        self._router = Router(
            LeaseStoreProxy(leases, self._to_leases, report),
            copies=open_copies(setup.copies),
            archive=None if setup.archive is None else open_copies(setup.archive),
            key=setup.key,
            listen=LOOPBACK,
            ttl=setup.ttl,
            # Frequent snapshots and no retention make faults also hit snapshots, prunes and sweeps.
            snapshot_interval=setup.ttl,
            retain=0,
            workdir=setup.workdir,
            runtime=self._clock,
        )
        report(messages.Ready())

    def handle_message(self, message: messages.Conditions | CallRequest) -> None:
        """Start a call on a thread of its own, or apply new conditions."""
        if isinstance(message, CallRequest):
            self._real.spawn(lambda: self._report(self._answer(message)))
            return
        self._clock.skew(message.clock_rate, message.wall_offset_ms)
        self._to_leases.switch(message.leases)
        self._to_copies.switch(message.copies)
        self._report(messages.Ready())

    def _answer(self, request: CallRequest) -> CallReply:
        try:
            return CallReply(request.number, CallOutcome.ACKNOWLEDGED, *self._serve(request))
        except OutcomeUnknownError as error:
            return CallReply(request.number, CallOutcome.UNKNOWN, cause=str(error))
        except LeaseHeldError:
            return CallReply(request.number, CallOutcome.REFUSED, cause="the lease is held")
        except REFUSALS as error:
            is_over = isinstance(error, LeaseLostError | TenantClosedError)
            return CallReply(
                request.number, CallOutcome.REFUSED, must_reopen=is_over, cause=str(error)
            )
        except Exception as error:
            self._report(_error_report(request.tenant, error))
            return CallReply(request.number, CallOutcome.UNKNOWN)

    def _serve(self, request: CallRequest) -> tuple[int, LedgerTail]:
        ids = self._setup.organization, id_of(request.tenant)
        if request.is_remote:
            return 0, self._serve_remote(self._router.tenant(*ids, create=False), request)
        if request.kind is CallKind.OPEN:
            opened = self._router.open_tenant(*ids, wait=self._setup.ttl, create=False)
            self._tenants[request.tenant] = opened
        # The tenant is used until it raises, even after a takeover, as a careless caller would.
        tenant, tail = self._tenants[request.tenant], LedgerTail()
        match request.kind:
            case CallKind.WRITE:
                tail = tenant.run(partial(workload.write, number=request.number))
            case CallKind.READ | CallKind.STRICT_READ:
                # A transaction that only reads must keep the same promises as a read.
                read = random.choice([tenant.read, tenant.run])
                tail = read(workload.read, strict=request.kind is CallKind.STRICT_READ)
            case CallKind.RELEASE:
                tenant.release()
        return tenant.epoch, tail

    def _serve_remote(self, tenant: TenantRef, request: CallRequest) -> LedgerTail:
        if request.kind is CallKind.WRITE:
            return tenant.run(partial(workload.write, number=request.number))
        return random.choice([tenant.read, tenant.run])(workload.read, strict=True)


def _error_report(
    tenant: int | None, error: BaseException | None, where: str = ""
) -> messages.ErrorReport:
    # Only tenure's own messages are known to hold no secret.
    detail = f": {error}" if isinstance(error, TenureError) else ""
    return messages.ErrorReport(tenant, f"raised {type(error).__name__}{where}{detail}")


class AdjustableRuntime(Runtime):
    """A runtime whose clocks and timers the drill can speed up, slow down, stop and set wrong."""

    def __init__(self, real: Runtime) -> None:
        self.rate = 1.0
        self._real = real
        self._lock = real.lock()
        self._set_at = self._reading = real.monotonic()
        self._wall_offset_ms = 0

    def skew(self, rate: float, wall_offset_ms: int) -> None:
        """Set the monotonic clock's rate, without a jump, and the wall clock's offset."""
        with self._lock:
            now = self._real.monotonic()
            self._reading += (now - self._set_at) * self.rate
            self._set_at, self.rate, self._wall_offset_ms = now, rate, wall_offset_ms

    def monotonic(self) -> float:
        with self._lock:
            return self._reading + (self._real.monotonic() - self._set_at) * self.rate

    def wall_ms(self) -> int:
        return self._real.wall_ms() + self._wall_offset_ms

    def sleep(self, seconds: float) -> None:
        self.signal().wait(seconds)

    def signal(self) -> Signal:
        return _AdjustedSignal(self, self._real.signal())


class _AdjustedSignal:
    """A signal whose timeouts follow the adjusted clock.

    With real timeouts, a thawed replica would renew at once and so learn that it has lost its
    lease. The drill would then never test that the confirm alone stops its writes.
    """

    def __init__(self, runtime: AdjustableRuntime, real: Signal) -> None:
        self._runtime = runtime
        self._real = real

    def set(self) -> None:
        self._real.set()

    def wait(self, timeout: float, /) -> bool:
        deadline = self._runtime.monotonic() + timeout
        while (left := deadline - self._runtime.monotonic()) > 0:
            # Wait no more than `left` real seconds, as a slow clock may be put right meanwhile.
            if self._real.wait(max(left / max(self._runtime.rate, 1), _SHORTEST_WAIT_S)):
                return True
        return self._real.wait(0)


class StoreLink:
    """The simulated network between a replica and one store."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._state = LinkState.UP, runtime.signal()

    def switch(self, state: LinkState) -> None:
        """Change the state, and let the calls that were delayed go on."""
        (_, switched), self._state = self._state, (state, self._runtime.signal())
        switched.set()

    def call(self, operation: Callable[[], T]) -> T:
        state, switched = self._state
        if state is LinkState.CUT:
            raise StoreUnavailableError("the drill has cut the line")
        if state is LinkState.DELAYED:
            switched.wait(STORE_OUTAGE_S)
        answer = operation()
        if state is LinkState.LOSSY and random.random() < _REPLY_LOSS_RATE:
            raise StoreUnavailableError("the drill has dropped the reply")
        return answer


class LeaseStoreProxy:
    """A lease store behind a `StoreLink`, which reports grants and releases to the drill.

    It reports at the store's end of the link, so the drill also learns of a grant whose reply is
    lost.
    """

    def __init__(
        self, store: LeaseStore, link: StoreLink, report: Callable[[FromReplica], None]
    ) -> None:
        self._store = store
        self._call = link.call
        self._report = report

    def identity(self) -> str:
        return self._call(self._store.identity)

    def now_ms(self) -> int:
        return self._call(self._store.now_ms)

    def read(self, name: str) -> LeaseRecord:
        return self._call(lambda: self._store.read(name))

    def list(self, prefix: str, after: str, limit: int) -> builtins.list[tuple[str, LeaseRecord]]:
        return self._call(lambda: self._store.list(prefix, after, limit))

    def acquire(self, name: str, owner: str, address: str | None, ttl_ms: int) -> LeaseRecord:
        def call() -> LeaseRecord:
            record = self._store.acquire(name, owner, address, ttl_ms)
            self._report(messages.Granted(tenant_of(name), record.epoch))
            return record

        return self._call(call)

    def renew(self, renewals: Sequence[Renewal]) -> builtins.list[bool]:
        return self._call(lambda: self._store.renew(renewals))

    def release(self, name: str, holder: Holder, watermark: Position) -> bool:
        def call() -> bool:
            self._report(messages.Releasing(tenant_of(name), holder.epoch))
            return self._store.release(name, holder, watermark)

        return self._call(call)

    def mark_forgotten(self, name: str, holder: Holder) -> bool:
        return self._call(lambda: self._store.mark_forgotten(name, holder))


class CopyStoreProxy:
    """A copy store behind a `StoreLink`, which reports the packs stored and read to the drill."""

    def __init__(
        self, store: CopyStore, link: StoreLink, report: Callable[[FromReplica], None]
    ) -> None:
        self._store = store
        self._call = link.call
        self._report = report

    def put_if_absent(self, name: str, data: bytes) -> bool:
        def call() -> bool:
            is_new = self._store.put_if_absent(name, data)
            if is_new and _is_pack(name):
                self._report(messages.PackStored(name))
            return is_new

        return self._call(call)

    def get(self, name: str) -> bytes | None:
        data = self._call(lambda: self._store.get(name))
        if data is not None and _is_pack(name):
            self._report(messages.PackRead(name))
        return data

    def list(self, prefix: str) -> builtins.list[str]:
        return self._call(lambda: builtins.list(self._store.list(prefix)))

    def delete(self, name: str) -> None:
        self._call(lambda: self._store.delete(name))


def _is_pack(name: str) -> bool:
    return "/pack-" in name


def _die_with_parent() -> None:
    """Have Linux kill this process when the drill ends (DRILL-9).

    A frozen process cannot notice that its pipe has closed. Other systems send SIGHUP and SIGCONT
    to a stopped process group that is orphaned. Linux does too, but not if the new parent is in the
    same session, as it can be in a container.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def main(inbox: Pipe, reports: Pipe) -> None:
    """Serve until killed, or until the drill's end of the pipe closes."""
    real = Runtime()
    sending = real.lock()

    def report(message: FromReplica) -> None:
        with sending, suppress(BrokenPipeError):
            reports.send(message)

    # Report a thread that dies. A replica without its renewals or uploads would otherwise look
    # merely slow (DRILL-6).
    threading.excepthook = lambda died: report(_error_report(None, died.exc_value, " in a thread"))
    # No owner lasts long enough in a drill to fill a pack of the usual size (DRILL-14).
    packs.PACK_SEGMENTS = packs.MIN_SEGMENTS = _PACK_SEGMENTS
    try:
        _die_with_parent()
        replica = DrillReplica(inbox.recv(), real, report)
        while True:
            replica.handle_message(inbox.recv())
    except Exception as error:
        report(_error_report(None, error))
    finally:
        # Skip the router's handoff at exit, which a fault could hold up.
        os._exit(1)


if __name__ == "__main__":
    main(Pipe(int(sys.argv[1]), writable=False), Pipe(int(sys.argv[2]), readable=False))
