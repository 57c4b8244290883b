"""Switching tasks where a thread could be switched, and not only where it waits.

A *switch point* lies on either side of every mutex and store call, and before every access to an
attribute of the objects that a replica's threads share. The last kind is what finds a missing lock.
A *site* is a switch point's place in the code: the function, and what it does there.

A race needs a task to stop at one particular site while others get far. So a seed does not spread
its switches evenly: it picks a few sites, and stops tasks at those often. A task that stops draws a
rank, and the lowest rank goes on first, so some tasks stay stopped through whole calls of others.

With no seed, `stop_at` stops one task at one site, which is how race_pairs.py tries each in turn.
"""

import dis
import functools
import hashlib
import inspect
import math
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from greenlet import getcurrent, greenlet

from models.world import World
from tenure.replica.commit import Commit

BEFORE_CAPTURE = "Log.append: takes a lock"
"""The site at which SQLite has made a commit, and the log has not heard of it."""

_SHARED = (
    *("tenure.replica", "tenure.lease", "tenure.copies", "tenure.waiting"),
    *("tenure.ledger.file", "tenure.ledger.readers"),
)
_ONE_CALLERS_OWN = "Commit", "Read", "TransactionBlock", "Epoch", "CopiesView"
_SHARED_WITH_AN_EXPIRY = frozenset({"_refusal", "_transaction"})
"""The attributes of a `Commit` or a `Read` through which another thread ends it."""
_CONTAINERS = deque, dict, list, set
_SHARES_OF_SITES = 0.1, 0.2, 0.4
_WEIGHT_OF_A_CONSTANT = 0.1
"""Reading an attribute that never changes is no race, but may lie between two steps that race."""
_CHANCES_AT_A_SITE = 0.5, 0.5, 1
_CHANCES_AT_A_STORE_CALL = 0.1, 0.5, 0.5
_RANKS_OF_THE_SCRIPT = 0, 0.5, 0.8


class PreemptionScheduler:
    """Decides at each switch point whether the running task is switched out.

    It is off until `start` lets a seed decide, or `stop_at` names one site. `stop` turns it off.
    """

    def __init__(self, world: World) -> None:
        self._world = world
        self._watches = ExitStack()
        self._share = self._at_a_site = self._at_a_store_call = self._script_rank = 0.0
        self._seed = 0
        self._draws: dict[tuple[str, str], float] = {}
        self._is_atomic = False
        self._chance = random.Random(0)
        self.is_on = False
        self.switches = 0
        self.passed: dict[str, bool] | None = None
        """The sites that tasks have reached since `stop_at`, and whether they held a lock there."""
        self.has_stopped_a_task = False
        """Whether `stop_at` has ever held a task, which may so have missed a deadline."""
        self._breakpoint: str | None = None
        self._stopped: deque[tuple[str, greenlet]] = deque()

    def start(self, seed: int) -> None:
        self.stop()
        self._seed = seed
        self._draws.clear()
        self._chance.seed(seed)
        self._share, self._at_a_site = self._pick(_SHARES_OF_SITES), self._pick(_CHANCES_AT_A_SITE)
        self._at_a_store_call = self._pick(_CHANCES_AT_A_STORE_CALL)
        self._script_rank = self._pick(_RANKS_OF_THE_SCRIPT)
        self._watch()

    def stop_at(self, site: str) -> None:
        """`site` may leave out the caller, and then stands for the site under any caller."""
        self.stop()
        self._breakpoint, self.passed = site, {}
        self._script_rank = math.inf
        self._watch()

    def is_stopped_at(self, site: str) -> bool:
        return any(full.endswith(site) for full, _ in self._stopped)

    def wake_first(self) -> None:
        """Wake the task that `stop_at` has held for longest."""
        if self._stopped:
            _, task = self._stopped.popleft()
            self._world.wake([task])

    def go_on(self) -> None:
        """Wake the tasks that `stop_at` has stopped, and stop no other."""
        self._breakpoint = None
        while self._stopped:
            self.wake_first()

    def stop(self) -> None:
        self._watches.close()
        self.is_on, self.passed = False, None

    def between_steps(self) -> None:
        """Let other tasks run before the script's next step.

        The lower the script's rank, the sooner it goes on, and so the more of its calls overlap.
        """
        self._world.preempt(self._script_rank)

    def at_a_site(self, action: str, weight: float = 1) -> None:
        """Perhaps switch tasks. The site is two frames up, in the code that a hook has watched."""
        if self.passed is not None:
            if self._breakpoint is not None and weight == 1:
                frame = sys._getframe(2)
                self._pass(
                    f"{frame.f_back.f_code.co_qualname} > {frame.f_code.co_qualname}: {action}"
                )
            return
        site = sys._getframe(2).f_code.co_qualname, action
        if (draw := self._draws.get(site)) is None:
            # By name, so that the choice stays the same while a failing script is cut down.
            digest = hashlib.blake2b(f"{self._seed} {site}".encode(), digest_size=2).digest()
            draw = self._draws[site] = int.from_bytes(digest) / 2**16
        if draw < self._share * weight:
            self._maybe_switch(self._at_a_site)

    def at_a_store_call(self, point: str) -> None:
        if self.passed is None:
            self._maybe_switch(self._at_a_store_call)
        elif self._breakpoint is not None:
            self._pass(point)

    @contextmanager
    def atomically(self) -> Iterator[None]:
        self._is_atomic = True
        try:
            yield
        finally:
            self._is_atomic = False

    def _watch(self) -> None:
        for kind in _shared_classes():
            self._watches.enter_context(_watching(kind, self.at_a_site))
        self._watches.enter_context(_watching_only(_SHARED_WITH_AN_EXPIRY, Commit, self.at_a_site))
        self.is_on = True

    def _may_switch(self) -> bool:
        return self.is_on and not self._is_atomic and self._world.is_in_a_task

    def _pass(self, site: str) -> None:
        if not self._may_switch():
            return
        self.passed.setdefault(site, self._world.locks_held > 0)
        if self._breakpoint in (site, site.rpartition(" > ")[2]):
            self._breakpoint = None
            self.has_stopped_a_task = True
            self.switches += 1
            self._stopped.append((site, getcurrent()))
            self._world.suspend()

    def _maybe_switch(self, chance: float) -> None:
        if self._may_switch() and self._chance.random() < chance:
            self.switches += 1
            self._world.preempt(self._chance.random())

    def _pick(self, options: tuple[float, ...]) -> float:
        # Python promises the same numbers in every version for `random()` only.
        return options[int(self._chance.random() * len(options))]


class PreemptibleLock:
    """A mutex with a switch point before it is taken, and another after it is given up."""

    def __init__(
        self, lock: AbstractContextManager[object], scheduler: PreemptionScheduler
    ) -> None:
        self._lock = lock
        self._scheduler = scheduler

    def __enter__(self) -> None:
        if self._scheduler.is_on:
            self._scheduler.at_a_site("takes a lock")
        self._lock.__enter__()

    def __exit__(self, *_: object) -> None:
        self._lock.__exit__(None, None, None)
        if self._scheduler.is_on:
            self._scheduler.at_a_site("gives up a lock")


@functools.cache
def _shared_classes() -> list[type]:
    """The classes whose attributes are switch points.

    Tuples are left out as they never change, and abstract classes as they belong to the stores.
    """
    return [
        kind
        for name, module in list(sys.modules.items())
        if name.startswith(_SHARED)
        for _, kind in inspect.getmembers(module, inspect.isclass)
        if kind.__module__ == name
        and type(kind) is type
        and not issubclass(kind, tuple)  # from Python 3.14, the last two tests let tuples through
        and kind.__name__ not in _ONE_CALLERS_OWN
        and kind.__getattribute__ is object.__getattribute__
        and kind.__setattr__ is object.__setattr__
    ]


@functools.cache
def _variables() -> set[str]:
    """The attributes that some method assigns after `__init__`."""
    return {
        instruction.argval
        for kind in _shared_classes()
        for name, method in vars(kind).items()
        if inspect.isfunction(method) and name != "__init__"
        for instruction in dis.get_instructions(method)
        if instruction.opname == "STORE_ATTR"
    }


@contextmanager
def _watching(kind: type, at_a_site: Callable[..., None]) -> Iterator[None]:
    """Make each read and write of an attribute of this class a switch point, for the block."""
    variables, get = _variables(), object.__getattribute__

    def read(instance: object, name: str) -> object:
        may_change = name in variables or isinstance(get(instance, name), _CONTAINERS)
        at_a_site(name, 1 if may_change else _WEIGHT_OF_A_CONSTANT)
        return get(instance, name)

    def write(instance: object, name: str, value: object) -> None:
        if sys._getframe(1).f_code.co_name != "__init__":
            at_a_site(f"{name} =")
        object.__setattr__(instance, name, value)

    kind.__getattribute__, kind.__setattr__ = read, write
    try:
        yield
    finally:
        del kind.__getattribute__, kind.__setattr__


@contextmanager
def _watching_only(
    names: frozenset[str], kind: type, at_a_site: Callable[..., None]
) -> Iterator[None]:
    """Like `_watching`, for these attributes alone. The class's others stay as fast as they are."""

    def watched(name: str) -> property:
        def read(instance: object) -> object:
            at_a_site(name)
            return vars(instance)[name]

        def write(instance: object, value: object) -> None:
            if name in vars(instance):
                at_a_site(f"{name} =")
            vars(instance)[name] = value

        return property(read, write)

    for name in names:
        setattr(kind, name, watched(name))
    try:
        yield
    finally:
        for name in names:
            delattr(kind, name)
