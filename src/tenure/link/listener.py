"""The owner's side of making links: it accepts connections, and serves each on a thread (LINK-5).

Anybody may connect, so a connection counts for little until its handshake has proved a key. Few
such are kept, and only briefly. A flood of them delays a new link, and harms none that exists
(LINK-4).
"""

import errno
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from tenure.calls import raise_if_interrupt
from tenure.errors import UsageError
from tenure.link.frames import VERSION, Frame, encode
from tenure.link.link import GREETING_S, Link
from tenure.link.network import Acceptor, Endpoint, LinkLostError, PeerNetwork, format_address
from tenure.runtime import Runtime, Signal
from tenure.waiting import Timers, run_and_report

MAX_HANDSHAKES = 64
MAX_LINKS = 1000
HANDSHAKE_GRACE_S = 0.25
"""How long a handshake is safe from being closed to make room for another."""
CLOSE_S = 1.0

_POLL_S = 0.005


class LinkListener:
    """Greets each new link as `owner`, and passes it to `serve` or to the `application`."""

    def __init__(
        self,
        network: PeerNetwork,
        runtime: Runtime,
        timers: Timers,
        owner: str,
        silence_s: float,
        serve: Callable[[Link], None],
    ) -> None:
        self._network = network
        self._runtime = runtime
        self._timers = timers
        self._owner = owner
        self._silence_s = silence_s
        self._serve = serve
        self._lock = runtime.lock()
        self._acceptors: dict[Acceptor, Signal] = {}
        """Each with the signal that its thread has ended."""
        self._handshakes: dict[Link, float] = {}
        """When each began, the oldest first."""
        self._links: set[Link] = set()
        self.application: Callable[[Link], None] | None = None
        """Takes over each link that is meant for web requests."""

    def open(self, endpoint: Endpoint) -> str:
        """Listen on the first free port, and return the address."""
        for port in endpoint.ports:
            try:
                acceptor = self._network.listen(endpoint.host, port)
            except (OSError, UnicodeError) as error:
                raise_if_interrupt(error)
                if getattr(error, "errno", None) != errno.EADDRINUSE:
                    why = getattr(error, "strerror", "it is no host name")
                    raise UsageError(f"cannot listen on {endpoint.host}: {why}") from error
            else:
                self._acceptors[acceptor] = ended = self._runtime.signal()
                self._runtime.spawn(partial(self._accept, acceptor, ended))
                return format_address(endpoint.host, acceptor.port)
        raise UsageError(
            f"cannot listen on {endpoint.host}, as every port given is in use; give a range with"
            " two for each process, an old and a new one"
        )

    def close(self) -> None:
        """Stop listening, and end every link. An answer that is on its way gets a moment."""
        deadline = self._runtime.monotonic() + CLOSE_S
        for acceptor, ended in self._acceptors.items():
            acceptor.close()
            ended.wait(deadline - self._runtime.monotonic())
        while links := [*self._handshakes.copy(), *self._links.copy()]:
            is_late = self._runtime.monotonic() >= deadline
            for link in links:
                if is_late or not link.is_active:
                    link.cut()
            if is_late:
                return
            self._runtime.sleep(_POLL_S)

    def _accept(self, acceptor: Acceptor, ended: Signal) -> None:
        while stream := acceptor.accept():
            link = Link(stream, self._runtime, self._timers)
            self._make_room()
            self._handshakes[link] = self._runtime.monotonic()
            try:
                self._runtime.spawn(
                    partial(run_and_report, self._runtime, partial(self._run, link))
                )
            except RuntimeError:  # no thread can be started
                self._forget(link)
                link.close()
        ended.set()

    def _make_room(self) -> None:
        while len(handshakes := self._handshakes.copy()) >= MAX_HANDSHAKES:
            oldest, since = next(iter(handshakes.items()))
            with self._lock:
                is_old = self._runtime.monotonic() - since >= HANDSHAKE_GRACE_S
                if is_old and self._handshakes.pop(oldest, None) is not None:
                    oldest.cut()
                    return
            self._runtime.sleep(_POLL_S)

    def _run(self, link: Link) -> None:
        is_taken_over = False
        try:
            with suppress(LinkLostError):
                for_requests = self._greet(link)
                application = self.application
                welcome = self._owner, self._silence_s, application is not None
                link.send(encode(Frame.WELCOME, *welcome))
                if not for_requests:
                    self._serve(link)
                elif application:
                    self._forget(link)
                    application(link)
                    is_taken_over = True
        finally:
            if not is_taken_over:
                link.close()
            self._forget(link)

    def _greet(self, link: Link) -> bool:
        """Wait for the handshake and the caller's HELLO. Returns whether it is for web requests."""
        match link.receive(self._runtime.monotonic() + GREETING_S):
            case (Frame.HELLO, version, bool(for_requests)) if version == VERSION:
                with self._lock:
                    if len(self._links) < MAX_LINKS:
                        self._links.add(link)
                        self._handshakes.pop(link, None)
                        link.silence_s = self._silence_s
                        return for_requests
        raise LinkLostError("it is not wanted")

    def _forget(self, link: Link) -> None:
        self._handshakes.pop(link, None)
        self._links.discard(link)
