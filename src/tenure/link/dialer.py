"""The caller's side of making links, and the idle ones that it keeps for reuse."""

from weakref import WeakKeyDictionary

from tenure.lease.rules import LeaseRecord
from tenure.link.frames import VERSION, Frame, encode, unexpected_error
from tenure.link.link import Link
from tenure.link.network import LinkLostError, PeerNetwork, parse_address
from tenure.runtime import Runtime
from tenure.waiting import Timers

MAX_IDLE_LINKS = 128
KEEP_IDLE_S = 30.0
"""Half as long as a listener keeps one, so that none is closed just as it is reused."""


class Dialer:
    """Links to the owners that leases name."""

    def __init__(self, network: PeerNetwork, runtime: Runtime, timers: Timers) -> None:
        self._network = network
        self._runtime = runtime
        self._timers = timers
        self._lock = runtime.lock()
        self._idle: dict[Link, float] = {}
        """When each became idle, the oldest first."""
        self._all: WeakKeyDictionary[Link, None] = WeakKeyDictionary()
        """Those in use too, but not the middleware's, which it closes itself."""
        self._is_closed = False

    def connect(self, lease: LeaseRecord, timeout: float, *, for_requests: bool = False) -> Link:
        """A new link, or `LinkLostError`. One `for_requests` carries web requests only."""
        if (endpoint := parse_address(lease.address)) is None:
            raise LinkLostError("it does not listen")
        deadline = self._runtime.monotonic() + timeout
        stream = self._network.connect(endpoint.host, endpoint.ports[0], timeout)
        link = Link(stream, self._runtime, self._timers)
        try:
            if not for_requests:
                self._add(link)
            link.send(encode(Frame.HELLO, VERSION, for_requests))
            match link.receive(deadline):
                case (Frame.WELCOME, str(owner), float(silence_s), bool(has_application)):
                    # LINK-3: another replica may have taken a dead owner's port.
                    if owner != lease.owner:
                        raise LinkLostError("another replica listens there")
                    link.owner, link.silence_s = owner, silence_s
                    link.has_application = has_application
                    return link
            raise unexpected_error()
        except BaseException:
            link.close()
            raise

    def _add(self, link: Link) -> None:
        with self._lock:
            if self._is_closed:
                raise LinkLostError("this router is closed")
            self._all[link] = None

    def take_idle(self, lease: LeaseRecord) -> Link | None:
        with self._lock:
            for link in reversed(self._idle):
                if link.owner == lease.owner:
                    del self._idle[link]
                    return link
        return None

    def put_back(self, link: Link) -> None:
        """Keep it for reuse. If it is lost, drop its owner's others: each may cost a long wait."""
        link.is_active = False
        with self._lock:
            self._idle[link] = self._runtime.monotonic()
            if link.loss:
                for each in [each for each in self._idle if each.owner == link.owner]:
                    self._close(each)
            elif len(self._idle) > MAX_IDLE_LINKS:
                self._close(next(iter(self._idle)))

    def close_stale(self) -> None:
        """Close the links that have been idle for long, or whose other end has gone."""
        with self._lock:
            for link, since in self._idle.copy().items():
                link.look()
                if link.loss or self._runtime.monotonic() - since >= KEEP_IDLE_S:
                    self._close(link)

    def close(self) -> None:
        """End every link. An open transaction's heartbeats would keep its tenant locked."""
        with self._lock:
            self._is_closed = True
            for link in [*self._all]:
                link.cut()

    def _close(self, link: Link) -> None:
        link.close()
        del self._idle[link]
