"""The program of a replica process: an ordinary router that does as the drill asks."""

import ctypes
import os
import signal
import sys
import threading  # noqa: TID251  # only for its hook, which no Runtime has
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection as Pipe

from tenure import (
    LeaseHeldError,
    LeaseLostError,
    OutcomeUnknownError,
    Router,
    Runtime,
    Tenant,
    TenantClosedError,
    TenureError,
)
from tenure.drill import workload
from tenure.drill.clock import SkewedRuntime
from tenure.drill.history import Kind, Outcome, View
from tenure.drill.links import Line, LinkedCopies, LinkedLeases
from tenure.drill.messages import (
    PATIENCE_S,
    Conditions,
    Ready,
    Reply,
    Report,
    Request,
    Setup,
    Surprise,
    id_of,
)
from tenure.drill.retrying import REFUSALS, persist
from tenure.stores import open_copy_store, open_lease_store

_PR_SET_PDEATHSIG = 1


class Replica:
    def __init__(self, setup: Setup, real: Runtime, report: Callable[[Report], None]) -> None:
        self._setup = setup
        self._real = real
        self._report = report
        self._clock = SkewedRuntime(real)
        self._to_leases, self._to_copies = Line(real), Line(real)
        self._tenants: dict[int, Tenant] = {}
        # The stores keep real time: an embedded lease store's clock is every replica's judge.
        # It outwaits the drill, for which a store that stays away is an outage and no alarm.
        limit_s = 2 * PATIENCE_S + 10 * setup.ttl
        leases = persist(real, limit_s, partial(open_lease_store, setup.store))
        copies = persist(real, limit_s, partial(open_copy_store, setup.copies))
        self._router = Router(
            LinkedLeases(leases, self._to_leases, report),
            copies=LinkedCopies(copies, self._to_copies),
            key=setup.key,
            ttl=setup.ttl,
            # So that faults also meet snapshots, prunes and sweeps.
            snapshot_interval=setup.ttl,
            retain=0,
            workdir=setup.workdir,
            runtime=self._clock,
        )
        report(Ready())

    def obey(self, order: Conditions | Request) -> None:
        if isinstance(order, Request):
            self._real.spawn(lambda: self._report(self._answer(order)))
            return
        self._clock.skew(order.clock_rate, order.wall_offset_ms)
        self._to_leases.switch(order.leases)
        self._to_copies.switch(order.copies)
        self._report(Ready())

    def _answer(self, request: Request) -> Reply:
        try:
            return Reply(request.number, Outcome.ACKNOWLEDGED, *self._serve(request))
        except OutcomeUnknownError as error:
            return Reply(request.number, Outcome.UNKNOWN, cause=str(error))
        except LeaseHeldError:
            return Reply(request.number, Outcome.REFUSED, cause="the lease is held")
        except REFUSALS as error:
            is_over = isinstance(error, LeaseLostError | TenantClosedError)
            return Reply(request.number, Outcome.REFUSED, must_reopen=is_over, cause=str(error))
        except Exception as error:
            self._report(_surprise(request.tenant, error))
            return Reply(request.number, Outcome.UNKNOWN)

    def _serve(self, request: Request) -> tuple[int, View]:
        if request.kind is Kind.OPEN:
            ids = self._setup.organization, id_of(request.tenant)
            opened = self._router.open_tenant(*ids, wait=self._setup.ttl, create=False)
            self._tenants[request.tenant] = opened
        # The handle is kept until it says that it is over, as a careless caller would keep it.
        tenant, view = self._tenants[request.tenant], View()
        match request.kind:
            case Kind.WRITE:
                view = tenant.run(partial(workload.write, number=request.number))
            case Kind.READ | Kind.STRICT_READ:
                view = tenant.run(workload.read, strict=request.kind is Kind.STRICT_READ)
            case Kind.RELEASE:
                tenant.release()
        return tenant.epoch, view


def _surprise(tenant: int | None, error: BaseException | None, where: str = "") -> Surprise:
    # Only tenure's own messages are known to hold no secret.
    detail = f": {error}" if isinstance(error, TenureError) else ""
    return Surprise(tenant, f"raised {type(error).__name__}{where}{detail}")


def _die_with_parent() -> None:
    """DRILL-9: a stopped process cannot notice that its pipe has closed.

    Other systems wake and hang up on a stopped process group that is orphaned. So does Linux,
    unless the adopter is of the same session, as it can be in a container.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def main(orders: Pipe, reports: Pipe) -> None:
    """Serve until killed, or until the drill's end of the pipe closes."""
    real = Runtime()
    sending = real.lock()

    def report(message: Report) -> None:
        with sending, suppress(BrokenPipeError):
            reports.send(message)

    # DRILL-6: a replica whose renewals or uploads have died would pass for a slow one.
    threading.excepthook = lambda died: report(_surprise(None, died.exc_value, " in a thread"))
    try:
        _die_with_parent()
        replica = Replica(orders.recv(), real, report)
        while True:
            replica.obey(orders.recv())
    except Exception as error:
        report(_surprise(None, error))
    finally:
        os._exit(1)  # without the router's handoff at exit, which a fault could hold up


if __name__ == "__main__":
    main(Pipe(int(sys.argv[1]), writable=False), Pipe(int(sys.argv[2]), readable=False))
