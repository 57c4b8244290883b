"""One end of a link, for a thread that may block.

The two ends take turns: one sends a frame, and the other answers it. Either may take as long as it
likes, so slowness must be told from death. While a transaction or a handoff is under way the link
is *active*: both ends send heartbeats, and each gives the other up after `silence_s` without one.

Only one thread is on the stream at a time. While the link's user is away, running a statement or
the application's work, a timer stands in for it. So an owner hears of an interrupt or of a lost
caller even during a statement (REMOTE-6).
"""

from collections import deque
from collections.abc import Callable
from contextlib import suppress

from tenure.link.frames import Fields, Frame, FrameReader, encode
from tenure.link.network import LinkLostError, Stream
from tenure.runtime import Runtime
from tenure.waiting import Timers

TICK_S = 0.05
"""How often an active link is looked after."""
GREETING_S = 2.0
MIN_SILENCE_S = 0.5

_SILENCE_TERMS = 0.75
_HEARTBEATS_PER_SILENCE = 5
_HEARTBEAT = encode(Frame.HEARTBEAT)


def silence_limit(ttl: float) -> float:
    return max(_SILENCE_TERMS * ttl, MIN_SILENCE_S)


def _nothing() -> None:
    pass


class Link:
    """Frames over a stream. After any exception from `send` or `receive`, `close` it."""

    def __init__(self, stream: Stream, runtime: Runtime, timers: Timers) -> None:
        self.stream = stream
        self.frames = FrameReader()
        self.silence_s = GREETING_S
        self.owner = ""
        """At the caller's end, the id of the replica that listens."""
        self.has_application = False
        """At the caller's end, whether that replica runs web requests."""
        self.loss: str | None = None
        """Why the link is over, once it is."""
        self.is_active = False
        self.on_interrupt: Callable[[], None] = _nothing
        self.on_loss: Callable[[], None] = _nothing
        """These two may be called on the timer's thread, and must not wait."""
        self._now = runtime.monotonic
        self._timers = timers
        self._mutex = runtime.lock()
        self._inbox: deque[Fields] = deque()
        self._is_in_use = False
        self._is_timer_set = False
        self._heard_at = self._sent_at = self._now()

    def activate(self) -> None:
        """Send and expect heartbeats, until `is_active` is cleared."""
        with self._mutex:
            self._heard_at = self._sent_at = self._now()
            self.is_active = True
            if not self._is_timer_set:
                self._set_timer()

    def send(self, data: bytes) -> None:
        """Send a frame from `encode`."""
        self._take_stream()
        self._write(data, self.silence_s)
        self._is_in_use = False

    def receive(self, deadline: float, on_tick: Callable[[], None] = _nothing) -> Fields:
        """The next frame. The link is lost if none has come by `deadline`."""
        self._take_stream()
        while not self._inbox:
            time_left = deadline - self._now()
            self._read(min(time_left, TICK_S) if self.is_active else time_left)
            if not self._inbox:
                if self._now() >= deadline:
                    raise self._lose("it does not answer")
                self._keep_alive()
                on_tick()
                self._take_stream()
        self._is_in_use = False
        return self._inbox.popleft()

    def look(self) -> None:
        """Take in what has arrived, without waiting, so that `loss` is up to date."""
        with self._mutex, suppress(LinkLostError):
            # With a frame waiting, nothing more is read, so that a peer cannot fill the memory.
            if not (self._is_in_use or self.loss or self._inbox):
                self._read(0)
                self._keep_alive()

    def cut(self) -> None:
        """`close`, from any thread."""
        with self._mutex:
            if self._is_in_use:
                self.loss = self.loss or "it was closed at this end"
                self.stream.cut()
            else:
                self.close()

    def close(self) -> None:
        self._lose("it was closed at this end")

    def _take_stream(self) -> None:
        with self._mutex:
            if self.loss:
                raise self._lose(self.loss)
            self._is_in_use = True

    def _write(self, data: bytes, timeout: float) -> None:
        try:
            self.stream.send(data, timeout)
        except LinkLostError as error:
            raise self._lose(str(error)) from None
        self._sent_at = self._now()

    def _read(self, timeout: float) -> None:
        try:
            if not (data := self.stream.receive(timeout)):
                return
            frames = self.frames.feed(data)
        except LinkLostError as error:
            raise self._lose(str(error)) from None
        self._heard_at = self._now()
        for frame in frames:
            if frame[0] == Frame.INTERRUPT:
                self.on_interrupt()
            elif frame[0] != Frame.HEARTBEAT:
                self._inbox.append(frame)

    def _keep_alive(self) -> None:
        """Call it right after a read, so that this end's own pause is not taken for silence."""
        if self.is_active:
            now = self._now()
            if now - self._heard_at > self.silence_s:
                raise self._lose("it has gone silent")
            if now - self._sent_at >= self.silence_s / _HEARTBEATS_PER_SILENCE:
                self._write(_HEARTBEAT, 0)

    def _lose(self, why: str) -> LinkLostError:
        with self._mutex:
            self.loss = self.loss or why
            self.is_active = False
            self.stream.close()
        self.on_loss()
        return LinkLostError(self.loss)

    def _set_timer(self) -> None:
        # All links tick at the same instants, so that the timers' thread wakes once for them all.
        self._timers.set(self._tick, (round(self._now() / TICK_S) + 1) * TICK_S)
        self._is_timer_set = True

    def _tick(self) -> None:
        with self._mutex:
            self._is_timer_set = False
            if self.is_active:
                self.look()
                self._set_timer()
