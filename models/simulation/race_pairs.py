"""Systematic races: one call is stopped at each of its sites in turn, while other calls run.

A *site* is a place where a task can be switched out (see preemption.py). Most races need only one
task to be stopped at the wrong site. A random walk draws that site now and then, but this search
always comes to it.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from models.defaults import TTL
from models.simulation.network import IN_TRANSACTION
from models.simulation.preemption import BEFORE_CAPTURE
from models.simulation.runs import RunStats, run
from models.simulation.system import Simulation

_NOWHERE = ""
_TRIALS_PER_RUN = 20
"""A compromise: the ledger grows with each trial, but a new simulation costs several trials."""

_ACTIONS: dict[str, Callable[[Simulation], object]] = {
    "write": lambda sim: sim.write("a"),
    "strict write": lambda sim: sim.write("a", strict=True),
    "failing write": lambda sim: sim.write("a", raises=True),
    "async write": lambda sim: sim.write("a", via="run_async"),
    "read": lambda sim: sim.read("a"),
    "strict read": lambda sim: sim.read("a", strict=True),
    "async strict read": lambda sim: sim.read("a", strict=True, via="run_async"),
    "view": lambda sim: sim.read("a", via="read"),
    "strict view": lambda sim: sim.read("a", via="read", strict=True),
    "async view": lambda sim: sim.read("a", via="read_async"),
    "connected view": lambda sim: sim.read("a", via="read_only"),
    "timed view": lambda sim: sim.read("a", via="read", timeout=1),
    "timed write": lambda sim: sim.write("a", timeout=1),
    "timed async write": lambda sim: sim.write("a", via="run_async", timeout=1),
    "write up to its capture": lambda sim: (sim.stop_at(BEFORE_CAPTURE), sim.write("a")),
    "go on": lambda sim: sim.wake_first(),
    "vacuum": lambda sim: sim.vacuum("a"),
    "small wal": lambda sim: sim.use_a_small_wal(),
    "snapshot": lambda sim: sim.snapshot("a"),
    "open": lambda sim: sim.open("a"),
    "release": lambda sim: sim.release("a"),
    "abandon": lambda sim: sim.abandon("a"),
    "late end": lambda sim: sim.end_the_former_handle("a"),
    "forget": lambda sim: sim.forget("a"),
    "tick": lambda sim: sim.wait(2),
    "stall": lambda sim: sim.hold("a", "before put segment"),
    "linger": lambda sim: sim.hold("a", IN_TRANSACTION),
    "cancel": lambda sim: sim.cancel(),
    "resume": lambda sim: sim.resume("a"),
}


class RacePair(NamedTuple):
    """The calls to stop, the calls to run meanwhile, and the calls that set the scene before.

    Each of the three is a list of keys of `_ACTIONS`, with commas between them. A `read` is a
    transaction that only reads, and a `view` is a read on a reader.
    """

    stopped: str
    meanwhile: str
    before: str = ""
    rpo: float = 0
    inside_locks: bool = False
    """Whether to stop under a lock too, which shows only code that fails to take that lock."""

    def __str__(self) -> str:
        text = f"{self.stopped} beside {self.meanwhile}"
        return text + f" after {self.before}" * bool(self.before) + " with rpo" * bool(self.rpo)


def try_each_stop(race: RacePair, stats: RunStats) -> None:
    """Run the pair once to find the sites that it passes, and then once for each site."""
    with run(stats) as sim:
        _set_up(sim, race)
        passed = _try(sim, race, _NOWHERE)
    sites = [site for site, is_locked in passed.items() if race.inside_locks or not is_locked]
    for start in range(0, len(sites), _TRIALS_PER_RUN):
        with run(stats) as sim:
            _set_up(sim, race)
            for site in sites[start : start + _TRIALS_PER_RUN]:
                _try(sim, race, site)


def _set_up(sim: Simulation, race: RacePair) -> None:
    # A tick that is stopped should have a periodic snapshot to take.
    timers = {"snapshot_interval": 1} if "tick" in race.stopped else {}
    sim.configure("a", rpo=race.rpo, retain=0, **timers)
    if "tick" in race.stopped + race.meanwhile:
        sim.pack_early()
    _take(sim, "open, write")


def _try(sim: Simulation, race: RacePair, site: str) -> dict[str, bool]:
    """Run the pair with a stop at `site`.

    Returns each site that the stopped calls passed, and whether they held a lock there.
    """
    _take(sim, "open")
    _take(sim, race.before)
    sim.stop_at(site)
    _take(sim, race.stopped)
    passed = dict(sim.scheduler.passed)
    _take(sim, race.meanwhile)
    sim.settle()
    sim.mend("a")
    sim.check_no_call_waits()
    sim.read("a")  # a handle that should have ended may still answer
    if race.rpo:
        sim.check_idle_flush()
    return passed


def _take(sim: Simulation, steps: str) -> None:
    for name in filter(None, steps.split(", ")):
        _ACTIONS[name](sim)


def try_batch_order(order: Sequence[str], stats: RunStats) -> None:
    """Tenants flush together in this order, and each in turn is the one that is deposed."""
    for deposed, regained in zip(order, [*order[1:], order[0]], strict=True):
        with run(stats) as sim:
            for tenant in order:
                sim.open("a", tenant=tenant)
            sim.hold("a", "before put segment")
            sim.write("a", tenant=deposed)  # its flush is under way, so the batch leaves it out
            _write_together(sim, order)
            sim.resume("a")

            sim.hold("a", "before put segment")
            _write_together(sim, order)
            sim.jump_store_clock(TTL)
            sim.open("b", tenant=deposed)
            sim.read("b", tenant=deposed)
            sim.resume("a")

            # Every lease has run out, so the next renewal is granted to this tenant alone.
            sim.release("a", tenant=regained)
            sim.open("a", tenant=regained)
            sim.wait(2.25)
            for tenant in order:
                sim.read("a", tenant=tenant)


def _write_together(sim: Simulation, order: Sequence[str]) -> None:
    sim.pause("a")
    for tenant in order:
        sim.write("a", tenant=tenant, via="coroutine")
    sim.unpause("a")


_QUEUE = "stall, write, write"
"""One segment is on its way, and the next still takes commits."""

QUICK = [
    RacePair("write", "write"),
    RacePair("write", "strict read, view", inside_locks=True),
    RacePair("view", "stall, write up to its capture, go on"),
    RacePair("view", "release, linger, go on, resume", before="stall, write", rpo=2),
    RacePair("write", "linger, write"),
    RacePair("async write", "cancel"),
    RacePair("failing write", "write"),
    RacePair("strict read", "strict read"),
    RacePair("async write", "write"),
    RacePair("snapshot", "write, snapshot", before="write"),
    RacePair("snapshot", "strict write", before=_QUEUE, rpo=2),
    RacePair("write", "resume", before=_QUEUE, inside_locks=True),
    RacePair("resume", "write, tick", before=_QUEUE),
    RacePair("write", "write", rpo=2),
    RacePair("release", "write, release, open", before="write"),
    RacePair("abandon", "abandon, open"),
    RacePair("late end", "open, write", before="abandon, open"),
]
SLOW = [
    RacePair("write", "snapshot"),
    RacePair("vacuum", "view, snapshot"),
    RacePair("view", "write, vacuum, snapshot", before="small wal"),
    RacePair("write", "view", before="small wal"),
    RacePair("snapshot", "write, write, write", before="small wal"),
    RacePair("view", "release, open, write"),
    RacePair("connected view", "abandon, open, write"),
    RacePair("strict view", "write"),
    RacePair("async view", "cancel, write"),
    RacePair("timed view", "tick, release"),
    RacePair("timed write", "tick, write"),
    RacePair("timed async write", "tick, write"),
    RacePair("tick", "resume, write", before="linger, timed write"),
    RacePair("snapshot", "write", before=_QUEUE),
    RacePair("write", "release", rpo=2),
    RacePair("write", "abandon, open, write"),
    RacePair("strict read", "write"),
    RacePair("strict read", "release"),
    RacePair("async write", "async strict read"),
    RacePair("resume", "read, strict write", before=_QUEUE, rpo=2),
    RacePair("tick", "write, snapshot", before="write, write"),
    RacePair("open", "open, write", before="release"),
    RacePair("resume", "open, write", before="stall, write, abandon, open"),
    RacePair("open", "forget", before="write, release"),
    RacePair("forget", "open, write", before="write"),
]
