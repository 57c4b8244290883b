"""What goes wrong without each guard: its pinned story, replayed against the broken source."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from models.simulation.ledger_reference import Violation
from models.simulation.network import parse
from models.simulation.pinned import PINNED
from models.simulation.system import Simulation
from models.traces import Call, Step, Story
from mutation.guard import ROOT, SOURCE, Guard
from mutation.guards.simulation import GUARDS, STORIES
from tenure.copies.names import Kind, ObjectName
from tenure.lease.rules import LeaseRecord


def stories() -> list[Story]:
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(_story, GUARDS))


def _story(guard: Guard) -> Story:
    with tempfile.TemporaryDirectory() as folder:
        source = shutil.copytree(SOURCE, Path(folder) / "tenure")
        (source / guard.path).write_text(guard.broken_source())
        command = [sys.executable, "-m", "models.simulation.counterexamples", STORIES[guard.name]]
        env = {**os.environ, "PYTHONPATH": folder}
        run = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=60)
    if run.returncode:
        raise AssertionError(f"{guard.name}: {run.stderr}")
    requirement, violation, steps = json.loads(run.stdout)
    return Story(guard.name, requirement, violation, [Step(*step) for step in steps])


CLIENT, LEASES, COPIES = "client", "lease store", "copy store"

_PARTIES = {"leases": LEASES, "copies": COPIES}


def narrate(trace: Iterable[Call]) -> list[Step]:
    steps: list[Step] = []
    for step in (step for call in trace for step in _steps(call)):
        if step not in steps[-1:]:  # renewals in a row
            steps.append(step)
    return steps


def _steps(call: Call) -> Iterator[Step]:
    if call.store == "client":
        yield from _client_steps(call)
    elif call.phase == "failed":
        yield Step(call.replica, _PARTIES[call.store], f"{call.method} fails")
    elif call.phase == "applied" and (text := _effect(call)):
        yield Step(call.replica, _PARTIES[call.store], text)


def _client_steps(call: Call) -> Iterator[Step]:
    if call.method == "note":
        party, (text, *copies) = _PARTIES.get(call.replica, call.replica), call.args
        yield Step(party, party, " ".join([*map(_name, copies), text]))
    elif call.method == "acknowledge":
        return
    elif call.phase == "sent":
        yield Step(CLIENT, call.replica, " ".join([*call.args, call.method]))
    elif call.phase == "failed":
        yield Step(call.replica, CLIENT, type(call.result).__name__)
    elif call.result:
        yield Step(call.replica, CLIENT, f"ok: {call.result}")


def _effect(call: Call) -> str | None:
    """None for a call that tells a reader nothing."""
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


def main(story: str) -> None:
    with Simulation() as sim:
        try:
            PINNED[story](sim)
        except Violation as violation:
            if violation.__cause__:
                raise  # a crash shows a faulty edit, not a missing guard
            print(json.dumps([violation.requirement, violation.text, narrate(sim.witness.trace)]))
        else:
            sys.exit(f"nothing goes wrong in {story}")


if __name__ == "__main__":
    main(*sys.argv[1:])
