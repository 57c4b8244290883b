"""Switching tasks where a thread could be switched, and not only where it waits.

A *switch point* lies on either side of every mutex and store call, and before every access to an
attribute of the objects that a replica's threads share. The last kind is what finds a missing lock.

A race needs a task to stop at one particular point while others get far. So a seed does not spread
its switches evenly: it picks a few attributes, and stops tasks at those often.
"""

import functools
import hashlib
import inspect
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from tests.world import World

_SHARED = "tenure.replica", "tenure.lease", "tenure.copies", "tenure.waiting", "tenure.ledger.file"
_SHARES_OF_ATTRIBUTES = 0.03, 0.06, 0.12, 0.25
_CHANCES_AT_AN_ATTRIBUTE = 0.25, 0.5
_CHANCES_AT_A_LOCK = 0, 0, 0.02, 0.1
_CHANCES_AT_A_STORE_CALL = 0.1, 0.5


class Scheduler:
    """Between `start` and `stop`, the seed alone decides where tasks are switched."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._watches = ExitStack()
        self._at_a_lock = self._at_a_store_call = 0.0
        self._is_atomic = False
        self._chance = random.Random(0)
        self.is_on = False
        self.switches = 0
        world.choose = self._choose

    def start(self, seed: int) -> None:
        self.stop()
        self._chance.seed(seed)
        self._at_a_lock = self._pick(_CHANCES_AT_A_LOCK)
        self._at_a_store_call = self._pick(_CHANCES_AT_A_STORE_CALL)
        share, chance = self._pick(_SHARES_OF_ATTRIBUTES), self._pick(_CHANCES_AT_AN_ATTRIBUTE)

        @functools.cache
        def chance_at(attribute: str) -> float:
            # By name, so that the choice stays the same while a failing script is cut down.
            digest = hashlib.blake2b(f"{seed} {attribute}".encode(), digest_size=1).digest()
            return chance if digest[0] < share * 256 else 0

        for kind in _shared_classes():
            self._watches.enter_context(_watching(kind, chance_at, self._maybe_switch))
        self.is_on = True

    def stop(self) -> None:
        self._watches.close()
        self.is_on = False

    def at_a_lock(self) -> None:
        self._maybe_switch(self._at_a_lock)

    def at_a_store_call(self) -> None:
        self._maybe_switch(self._at_a_store_call)

    @contextmanager
    def atomically(self) -> Iterator[None]:
        self._is_atomic = True
        try:
            yield
        finally:
            self._is_atomic = False

    def _maybe_switch(self, chance: float) -> None:
        may_switch = self.is_on and not self._is_atomic and self._world.is_in_a_task
        if may_switch and self._chance.random() < chance:
            self.switches += 1
            self._world.preempt()

    def _choose(self, count: int) -> int:
        # Python promises the same numbers in every version for `random()` only.
        return int(self._chance.random() * count)

    def _pick(self, options: tuple[float, ...]) -> float:
        return options[self._choose(len(options))]


class PreemptibleLock:
    def __init__(self, lock: AbstractContextManager[object], scheduler: Scheduler) -> None:
        self._lock = lock
        self._scheduler = scheduler

    def __enter__(self) -> None:
        if self._scheduler.is_on:
            self._scheduler.at_a_lock()
        self._lock.__enter__()

    def __exit__(self, *_: object) -> None:
        self._lock.__exit__(None, None, None)
        if self._scheduler.is_on:
            self._scheduler.at_a_lock()


@functools.cache
def _shared_classes() -> list[type]:
    """The plain classes. Tuples never change, and an abstract class is a store's."""
    return [
        kind
        for name, module in list(sys.modules.items())
        if name.startswith(_SHARED)
        for _, kind in inspect.getmembers(module, inspect.isclass)
        if kind.__module__ == name
        and type(kind) is type
        and kind.__getattribute__ is object.__getattribute__
        and kind.__setattr__ is object.__setattr__
    ]


@contextmanager
def _watching(
    kind: type, chance_at: Callable[[str], float], maybe_switch: Callable[[float], None]
) -> Iterator[None]:
    reading, writing = f"read {kind.__name__}.", f"write {kind.__name__}."

    def read(instance: object, name: str) -> object:
        if chance := chance_at(reading + name):
            maybe_switch(chance)
        return object.__getattribute__(instance, name)

    def write(instance: object, name: str, value: object) -> None:
        if chance := chance_at(writing + name):
            maybe_switch(chance)
        object.__setattr__(instance, name, value)

    kind.__getattribute__, kind.__setattr__ = read, write
    try:
        yield
    finally:
        del kind.__getattribute__, kind.__setattr__
