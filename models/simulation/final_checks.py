"""The checks at the end of every run: once the faults stop, the system must come back by itself."""

from models.abstraction import TraceError, check_trace
from models.defaults import TTL
from models.simulation.ledger_reference import SpecViolation, demand
from models.simulation.system import Simulation
from models.traces import TraceEvent
from models.world import VirtualTask
from tenure import CopyDamagedError, StoreMismatchError, TenureError

NEWCOMER = "z"

_WAIT_LIMIT_S = 12 * TTL


def finish(sim: Simulation) -> None:
    """Check that the system comes back, and that each trace is a run of the proved model."""
    steps = len(sim.script)
    try:
        _recover(sim)
    finally:
        del sim.script[steps:]  # a replay adds the final steps by itself
    for tenant, simulated in sim.tenants.items():
        _check_abstraction(simulated.observer.trace[: sim.left_model_at.get(tenant)])
    _note_outcomes(sim)


def _recover(sim: Simulation) -> None:
    """Stop the faults. Then each replica in turn, and a new one, must open, write and release."""
    sim.settle()
    sim.stop_faults()
    _await_all(sim)
    sim.check_idle_flush()  # a round of renewals tells each replica whether it is still the owner
    _await_all(sim)
    for tenant, simulated in sim.tenants.items():
        if simulated is not sim.tenants["alice"] and simulated.observer.grants:
            _check_newcomer_reads(sim, tenant)
    owner = sim.stores.row().owner
    survivors = sorted(
        sim.replicas.keys() - {NEWCOMER},
        key=lambda name: (sim.replicas[name].router.owner != owner, name),
    )
    for name in (*survivors, NEWCOMER):
        opened = _outcome(sim, sim.open(name, wait=_WAIT_LIMIT_S))
        # `Clients` has already checked that harm explains these two errors.
        is_refused = isinstance(opened, CopyDamagedError | StoreMismatchError)
        if is_refused and name == NEWCOMER and sim.stores.listing():  # recover must help (OPS-8)
            _demand_success(_outcome(sim, sim.recover(name)), "recover")
            opened, is_refused = _outcome(sim, sim.open(name)), False
        if not is_refused:
            _demand_success(opened, "open")
            _demand_success(_outcome(sim, sim.write(name, strict=True)), "write")
            _demand_success(_outcome(sim, sim.release(name)), "release")
        sim.close(name)
    _await_all(sim)
    demand(not any(sim.folder.glob("work/*/*/*")), "ROUTE-2", "a live ledger is left behind")


def _check_newcomer_reads(sim: Simulation, tenant: str) -> None:
    """A new replica must read this tenant. It is never harmed, so no refusal is excused."""
    for name in list(sim.replicas):
        sim.release(name, tenant=tenant)
    _demand_success(_outcome(sim, sim.open(NEWCOMER, tenant=tenant, wait=_WAIT_LIMIT_S)), "open")
    _demand_success(_outcome(sim, sim.read(NEWCOMER, tenant=tenant, strict=True)), "read")
    _demand_success(_outcome(sim, sim.release(NEWCOMER, tenant=tenant)), "release")


def _await_all(sim: Simulation) -> None:
    deadline = sim.world.now + _WAIT_LIMIT_S
    under_way = [simulated.observer.operations for simulated in sim.tenants.values()]
    while waiting := [operation.verb for each in under_way for operation in each.values()]:
        demand(sim.world.now < deadline, "ASSUME-7", f"with no fault left, {waiting[0]} never ends")
        sim.wait(1)


def _outcome(sim: Simulation, task: VirtualTask) -> object:
    _await_all(sim)
    return task.result()


def _demand_success(outcome: object, verb: str) -> None:
    if isinstance(outcome, TenureError):
        text = f"with no fault left, {verb} raises {type(outcome).__name__}"
        raise SpecViolation("ROUTE-1", text) from outcome


def _check_abstraction(trace: list[TraceEvent]) -> None:
    try:
        check_trace(trace)
    except TraceError as error:
        raise SpecViolation("abstraction", str(error)) from error


def _note_outcomes(sim: Simulation) -> None:
    """Record the coverage goals that show only by comparing one owner's ledger with the next."""
    reference, coverage = sim.reference, sim.observer.coverage
    for grant, state in reference.restored.items():
        if grant - 1 not in reference.restored:
            continue
        shown, promise = reference.shown.get(grant - 1, ()), reference.promises.get(grant - 1)
        if reference.binding and promise and len(promise.kept) <= len(state) < len(shown):
            coverage.add("LIMIT-2: an acknowledged write is lost within rpo")
        for label in sim.clients.unknown:
            if label in reference.writes and reference.writes[label].grant == grant - 1:
                coverage.add(f"an unknown outcome {'survives' if label in state else 'vanishes'}")
