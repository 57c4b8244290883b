"""One replica's clocks and tasks, which can drift, freeze and be paused."""

from contextlib import AbstractContextManager

from models.simulation.preemption import PreemptibleLock, PreemptionScheduler
from models.world import VirtualRuntime, VirtualSignal, World

FOREVER = 1e9


class SimulatedProcess(VirtualRuntime):
    """The `Runtime` of one replica. Its clock's rate and date can be set, and it can be paused."""

    def __init__(self, world: World, scheduler: PreemptionScheduler) -> None:
        super().__init__(world)
        self.scheduler = scheduler
        self.date_offset = 0.0
        self._rate = 1.0
        self._continued: VirtualSignal | None = None
        self._was_disturbed = False

    def monotonic(self) -> float:
        return self.world.now * self._rate + self.skew

    def wall_ms(self) -> int:
        return super().wall_ms() + round(self.date_offset * 1000)

    @property
    def is_punctual(self) -> bool:
        """Whether nothing has ever made its timers early or late."""
        return not (self._was_disturbed or self.scheduler.has_stopped_a_task)

    def set_rate(self, rate: float) -> None:
        self._was_disturbed |= rate != 1
        self.skew += self.world.now * (self._rate - rate)
        self._rate = rate

    def lock(self) -> AbstractContextManager[object]:
        return PreemptibleLock(super().lock(), self.scheduler)

    def signal(self) -> VirtualSignal:
        return _PausableSignal(self)

    def sleep(self, seconds: float) -> None:
        self.signal().wait(seconds)

    @property
    def is_paused(self) -> bool:
        return self._continued is not None

    def pause(self) -> None:
        self._was_disturbed = True
        self._continued = self._continued or VirtualSignal(self.world)

    def unpause(self) -> None:
        continued, self._continued = self._continued, None
        if continued:
            continued.set()

    def wait_while_paused(self) -> None:
        while self._continued:
            self._continued.wait(FOREVER)


class _PausableSignal(VirtualSignal):
    """A signal whose waiters stay put during a pause. A router waits on nothing else."""

    def __init__(self, process: SimulatedProcess) -> None:
        super().__init__(process.world)
        self._process = process

    def wait(self, timeout: float) -> bool:
        was_set = super().wait(timeout)
        self._process.wait_while_paused()
        return was_set
