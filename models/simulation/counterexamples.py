"""What goes wrong without each guard: its pinned script, replayed against the broken source.

Each replay needs a process of its own, which imports a broken copy of tenure. That process is
`python -m models.simulation.counterexamples SCRIPT`. It prints the violation as JSON, with the
trace as the arrows of a sequence diagram. The arrows leave out whatever differs between runs.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from models.simulation.ledger_reference import SpecViolation
from models.simulation.network import parse
from models.simulation.pinned import PINNED
from models.simulation.system import Simulation
from models.traces import Arrow, Counterexample, TraceEvent
from mutation.guard import ROOT, SOURCE, Guard, all_guards
from mutation.guards.simulation import STORIES
from tenure.copies.names import Kind, ObjectName
from tenure.lease.rules import LeaseRecord


def simulated_counterexamples() -> list[Counterexample]:
    guards = [guard for guard in all_guards() if guard.name in STORIES]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(_counterexample, guards))


def _counterexample(guard: Guard) -> Counterexample:
    with tempfile.TemporaryDirectory() as folder:
        source = shutil.copytree(SOURCE, Path(folder) / "tenure")
        (source / guard.path).write_text(guard.broken_source())
        command = [sys.executable, "-m", "models.simulation.counterexamples", STORIES[guard.name]]
        env = {**os.environ, "PYTHONPATH": folder}
        run = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=60)
    if run.returncode:
        raise AssertionError(f"{guard.name}: {run.stderr}")
    requirement, violation, steps = json.loads(run.stdout)
    return Counterexample(guard.name, requirement, violation, [Arrow(*step) for step in steps])


CLIENT, LEASES, COPIES = "client", "lease store", "copy store"

_PARTIES = {"leases": LEASES, "copies": COPIES, "archive": "archive"}


def narrate(trace: Iterable[TraceEvent]) -> list[Arrow]:
    """Turn a trace into the arrows of a sequence diagram."""
    steps: list[Arrow] = []
    for step in (step for call in trace for step in _steps(call)):
        if step not in steps[-1:]:  # renewals in a row
            steps.append(step)
    return steps


def _steps(call: TraceEvent) -> Iterator[Arrow]:
    if call.store == "client":
        yield from _client_steps(call)
    elif call.phase == "failed":
        yield Arrow(call.replica, _PARTIES[call.store], f"{call.method} fails")
    elif call.phase == "applied" and (text := _effect(call)):
        yield Arrow(call.replica, _PARTIES[call.store], text)


def _client_steps(call: TraceEvent) -> Iterator[Arrow]:
    if call.method == "note":
        party, (text, *copies) = _PARTIES.get(call.replica, call.replica), call.args
        yield Arrow(party, party, " ".join([*map(_name, copies), text]))
    elif call.method == "acknowledge":
        return
    elif call.phase == "sent":
        yield Arrow(CLIENT, call.replica, " ".join([*call.args, call.method]))
    elif call.phase == "failed":
        yield Arrow(call.replica, CLIENT, type(call.result).__name__)
    elif call.result:
        yield Arrow(call.replica, CLIENT, f"ok: {call.result}")


def _effect(call: TraceEvent) -> str | None:
    """Describe what a store call did, or return None if it would tell a reader nothing."""
    match call.method, call.result:
        case "acquire", LeaseRecord(epoch=epoch):
            return f"acquire: epoch {epoch}"
        case "read", LeaseRecord(epoch=epoch):
            return f"read the row: epoch {epoch}"
        case "renew", answers:
            return "renew" if all(answers) else "renew: refused"
        case (("acquire" | "release" | "mark_forgotten") as method, answer):
            return method if answer is True else f"{method}: refused"
        case "list", found:
            return f"list: {', '.join(map(_name, sorted(map(parse, found)))) or 'nothing'}"
        case "put_if_absent", _:
            return f"put {_name(parse(call.args[0]))}"
        case "delete", _:
            return f"delete {_name(parse(call.args[0]))}"
        case "get", None:
            return f"get {_name(parse(call.args[0]))}: missing"
    return None


def _name(copy: ObjectName) -> str:
    epoch, sequence = copy.position
    return (
        f"base {epoch}"
        if copy.kind is Kind.BASE
        else f"{copy.kind.name.lower()} {epoch}.{sequence}"
    )


def main(script: str) -> None:
    with Simulation() as sim:
        try:
            PINNED[script](sim)
        except SpecViolation as violation:
            if violation.__cause__:
                raise  # a crash shows a faulty edit, not a missing guard
            print(json.dumps([violation.requirement, violation.text, narrate(sim.observer.trace)]))
        else:
            sys.exit(f"nothing goes wrong in {script}")


if __name__ == "__main__":
    main(*sys.argv[1:])
