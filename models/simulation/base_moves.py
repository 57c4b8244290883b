"""The random settings of a run, and the parts from which every family builds its moves.

A *move* is a short, randomly chosen series of simulation steps. Every choice goes through
`pick(options)`, so the same moves can be driven by hypothesis or by a seeded random walk.
"""

from collections.abc import Callable, Sequence
from typing import Any

from models.defaults import TTL
from models.simulation.network import ANYWHERE, IN_TRANSACTION
from models.simulation.system import Simulation
from models.simulation.transactions import READER_APIS

Pick = Callable[[Sequence[Any]], Any]

NAMES = ("a", "b", "c")

_OPEN = ("acquire", "list", "get", "put base", "put base", "renew", "delete")
_STORE_CALLS = {
    "write": ("put segment", "put segment", "read"),
    "read": ("read",),
    "snapshot": ("put snapshot", "read", "list", "delete"),
    "release": ("release", "release", "put snapshot", "put pack"),
    "vacuum": ("put segment", "put chunk"),
    "open": _OPEN,
    "import_ledger": (*_OPEN, "put snapshot"),
    "forget": ("acquire", "list", "mark_forgotten", "mark_forgotten", "mark_forgotten", "delete"),
    "export": ("read", "list", "get"),
}
"""For each client call, the store calls at which it can be held. A repeat adds weight."""
_AFRESH = ("acquire", "list", "put snapshot", "put base", "put base", "renew", "delete")
OPERATOR_CALLS = {
    "rollback": _AFRESH,
    "recover": _AFRESH,
    "rekey": ("acquire", "list", "put base", "renew", "delete"),
    "compact": ("put segment", "put snapshot", "read", "list", "delete"),
}
_HARMS = ("damage", "delete", "delete", "rewind_lease_store")
NEED_THE_LEASE = ("open", "forget", "import_ledger", "rollback", "recover", "rekey")


class BaseMoves:
    """Draws a run's settings, and offers the helpers that moves share.

    Each run leaves out some kinds of call and fault, so that the remaining ones meet more often
    (swarm testing). Replicas are referred to by their names in `NAMES`.
    """

    SMALL_CHUNKS_ONE_IN = 4

    def __init__(self, sim: Simulation, pick: Pick) -> None:
        self.sim = sim
        self.pick = pick
        self.verbs = ["write", "write", "write", "read", "snapshot", "snapshot", "open"]
        self.verbs += self.some("release", "forget", "export", "vacuum")
        self.verbs += self.some("import_ledger", "abandon", "evict", "close", one_in=3)
        self.focus = pick(list(_STORE_CALLS))
        """A call that this run makes and interrupts more often than the others."""
        self.verbs.append(self.focus)
        self.apis = ["run", "run", "run", "connect"]
        """The values of `via` that this run's transactions draw from."""
        self.faults = self.some("cut", "lag", "pause", "crash", "drift", "misdate", "jump")
        self.harms = pick([(), (), (), ("damage",), ("delete",), ("rewind_lease_store",), _HARMS])
        settings = self.settings()
        for name in NAMES:
            sim.configure(name, **{setting: pick(values) for setting, values in settings.items()})
        if self.chance(self.SMALL_CHUNKS_ONE_IN):
            sim.use_small_chunks()
        self.has_a_small_wal = self.chance(4)
        if self.has_a_small_wal:
            sim.use_a_small_wal()
        self.timeouts = pick([[None], [None], [None, None, None, 0.5, 3]])
        self.packs_early = False
        if self.chance(4):
            self.pack_early()
        self.has_archive = self.chance(4)
        if self.has_archive:
            sim.use_an_archive()
        if self.chance(4):
            sim.delete_in_batches()

    def pack_early(self) -> None:
        if not self.packs_early:
            self.packs_early = True
            self.sim.pack_early()

    def settings(self) -> dict[str, list[float]]:
        """For each setting of this run, the values that a replica may have."""
        rpos = self.pick([[0], [0], [0], [0], [2], [0, 0.5, 4]])
        retains = self.pick([[0], [0], [0, 3, 86_400], [86_400]])
        timers = {"snapshot_interval": 2, "idle_timeout": 6, "max_open": 1, "drain_timeout": 2}
        chosen = {name: [timers[name]] for name in self.some(*timers, one_in=4)}
        if "evict" in self.verbs:
            chosen |= {"max_open": [1], "busy_timeout": [1]}
        return {"rpo": rpos, "retain": retains, **chosen}

    def random_call(self, name: str, verb: str, **given: object) -> None:
        """Take the step `verb` on a replica, with random options except for those given."""
        options = {}
        if verb in ("write", "read"):
            options = {"strict": self.chance(4 if verb == "write" else 2)}
            options |= {"via": self.pick(self.apis), "raises": self.chance(5)}
            options |= {"timeout": self.pick(self.timeouts)}
            if verb == "read" and self.chance(2):
                options["via"] = READER_APIS[options["via"]]
        elif verb == "import_ledger":
            options = {"replace": not self.chance(4)}
        elif verb == "rollback":
            options = {"back": self.pick([1, 2, 0, 5]), "undo": self.chance(3)}
        getattr(self.sim, verb)(name, **options | given)

    def read_on_a_reader(self, name: str, **given: object) -> None:
        self.random_call(name, "read", via=READER_APIS[self.pick(self.apis)], **given)

    def begin_and_hold(self, verb: str, point: str | None = None) -> str:
        """Start a call on a replica that can make it, and hold it at `point` or at a random one.

        Returns the replica's name.
        """
        if verb in NEED_THE_LEASE:
            owner = self.owner()
            name = self.other_than(owner) if verb == "open" else self.pick(NAMES)
            self.maybe_mend(name)
            if name != owner:
                self.end_lease(owner)
        else:
            name = self.serving_owner()
        if verb == "snapshot" and self.chance(2):  # so that there is something to prune
            self.sim.write(name)
            self.sim.snapshot(name)
        if point:
            self.sim.hold(name, point)
        else:
            self.hold_inside(name, verb)
        self.random_call(name, verb)
        return name

    def hold_inside(self, name: str, verb: str) -> None:
        """Set a breakpoint at a random point that the replica's next `verb` may reach."""
        calls = (_STORE_CALLS | OPERATOR_CALLS).get(verb, ())
        if not calls or self.chance(5):
            self.sim.hold(
                name, ANYWHERE, skip=self.pick(range(16 if verb in NEED_THE_LEASE else 5))
            )
        elif verb in ("write", "read") and self.chance(5):
            self.sim.hold(name, IN_TRANSACTION)
        else:
            self.sim.hold(name, f"{self.pick(['before', 'after'])} {self.pick(calls)}")

    def resolve_held_call(self, name: str) -> None:
        """Let one of the replica's held calls go on, fail or time out."""
        sim, replica = self.sim, self.sim.replicas.get(name)
        if not replica:
            return
        sim.unpause(name)
        nth = self.pick(range(max(1, len(replica.link.held))))
        free = self.pick([sim.resume, sim.resume, sim.resume, sim.fail, sim.time_out])
        then = self.pick(["go on", "go on", "go on", "hold again", "outage"])
        if then == "hold again":
            sim.hold(name, ANYWHERE, skip=self.pick(range(4)))
        elif then == "outage":  # or the retry would succeed
            sim.cut(name, "leases", "copies", "archive")
        free(name, nth=nth)
        if replica.link.down:
            sim.cut(name)
        if sim.network.late and self.chance(2):
            sim.land()

    def depose(self, name: str) -> None:
        """End this replica's lease, and let another one take over."""
        self.end_lease(name)
        self.open_as_successor(self.other_than(name))

    def open_as_successor(self, name: str) -> None:
        """Open the tenant on this replica, perhaps after an operation, and use it a little."""
        self.maybe_mend(name)
        first = self.pick(["open", *(verb for verb in self.verbs if verb in NEED_THE_LEASE)])
        if first != "open":
            self.random_call(name, first)
        self.sim.open(name)
        for _ in range(self.pick([1, 1, 2, 3, 0])):
            self.random_call(name, self.pick(["write", "write", "read", "snapshot"]))

    def end_lease(self, name: str) -> None:
        """End the lease, if it is live: by a release, a fault or a jump of the store's clock."""
        sim = self.sim
        if sim.stores.row().expires_ms <= sim.clock.wall_ms():
            return
        how = self.pick(["jump", "jump", "release", *self.faults])
        if how == "release":
            sim.release(name)
        elif how == "cut":
            sim.cut(name, "leases")
            sim.wait(TTL)
        elif how in ("pause", "crash"):
            getattr(sim, how)(name)
            sim.wait(TTL)
        else:
            sim.jump_store_clock(TTL)

    def call_beside(self, name: str) -> None:
        """Make one or two more calls on a replica, beside the one that is held."""
        for _ in range(self.pick([1, 2])):
            self.random_call(name, self.pick(["read", "read", "write", *self.verbs]))

    def owner(self) -> str:
        """The replica that the lease row names, or a random one if it names none."""
        owner = self.sim.stores.row().owner
        named = (name for name, r in self.sim.replicas.items() if r.router.owner == owner)
        return next(named, None) or self.pick(NAMES)

    def serving_owner(self) -> str:
        """Like `owner`, but the replica first opens the tenant if it does not seem to serve it."""
        name = self.owner()
        self.maybe_mend(name)
        replica = self.sim.replicas.get(name)
        if not (replica and self.sim.observer.tenant_of(replica).is_serving):
            if not replica or replica.router.owner != self.sim.stores.row().owner:
                self.end_lease(name)
            self.sim.open(name)
        return name

    def maybe_mend(self, name: str) -> None:
        """End the replica's faults three times in four, or they would pile up and stop all work."""
        replica = self.sim.replicas.get(name)
        if replica and replica.is_impaired and not self.chance(4):
            self.sim.mend(name)

    def other_than(self, name: str) -> str:
        return self.pick([other for other in NAMES if other != name])

    def chance(self, one_in: int) -> bool:
        return self.pick(range(one_in)) == one_in - 1

    def some(self, *options: str, one_in: int = 2) -> list[str]:
        """A random subset of the options."""
        return [option for option in options if self.chance(one_in)]
