"""A trace, in words."""

from collections.abc import Iterator

from models.exploration.client import MOMENTS, RACE
from models.exploration.moves import How, Move, State
from models.exploration.promises import Ended, Promise, Written, show
from models.exploration.scenario import Scenario
from models.exploration.stores import Held, Request, parse
from tenure.lease.rules import LeaseRecord


def tell(scenario: Scenario, path: list[tuple[Move, State | None]]) -> str:
    names = list(scenario.scripts)
    lines = [f"{name}: {script}" for name, script in scenario.scripts.items()]
    is_race = [bool(move.sent) and move.sent.request.method == RACE for move, _ in path]
    start = max((i + 1 for i, found in enumerate(is_race) if found), default=0)
    lines.append("The shortest trace, from the last `/` on:" if start else "The shortest trace:")
    for number, (move, state) in enumerate(path[start:], 1):
        if move.how is How.DAMAGED:
            lines.append(f"{number:4}  {_name(move.stores.damaged[0])} is damaged")
            continue
        how = "" if move.how is How.ANSWERED else f" {move.how.value}"
        call = f"{_call(move.sent.request)}{how}{_answer(move)}"
        lines.append(f"{number:4}  {names[move.replica]}: {call}")
        if state and move.how not in (How.APPLIED, How.LANDED):
            lines += (f"{'':11}{fact}" for fact in _facts(state.nodes[move.replica].events))
    return "\n".join(lines)


def _call(request: Request) -> str:
    method, args = request
    if method in MOMENTS:
        return f"begins {args[0]}" if args else "begins to read"
    if method in ("put_if_absent", "get", "delete"):
        return f"{method.partition('_')[0]} {_name(args[0])}"
    return "read the row" if method == "read" else method.replace("_", " ")


def _name(name: str) -> str:
    copy = parse(name)
    return f"{'chunk of ' * copy.is_chunk}{copy.kind.name.lower()} {tuple(copy.position)}"


def _answer(move: Move) -> str:
    answer = move.answer
    if isinstance(answer, LeaseRecord):
        return f": epoch {answer.epoch}"
    if move.sent.request.method == "list" and isinstance(answer, tuple):
        return f": {', '.join(map(_name, answer)) or 'nothing'}"
    is_refused = isinstance(answer, Held) or answer is False or answer == (False,)
    return ": refused" if is_refused else ""


def _facts(events: tuple) -> Iterator[str]:
    for event in events:
        if isinstance(event, Written):
            yield f"writes {event.label}"
        elif isinstance(event, Promise):
            yield f"promises {show(event.rows)}"
        elif isinstance(event, Ended):
            yield f"{event.verb} " + (
                f"raises {event.error.__name__}" if event.error else "returns"
            )
