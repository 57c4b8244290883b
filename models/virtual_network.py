"""The network between replicas, in virtual time. It carries the real frames, with no TLS."""

import errno
import itertools
from collections import deque
from typing import ClassVar

from tenure.link.network import LinkLostError, PeerNetwork


class VirtualStream:
    """One end of a connection. What it sends arrives at once, unless it `is_stalled`."""

    def __init__(self, runtime):
        self._runtime = runtime
        self._inbox = b""
        self._arrived = None
        self._has_ended = False
        self.other = self
        self.is_closed = False
        self.is_stalled = False
        """Whether all that it sends is lost, its close too, as behind a firewall."""
        runtime.streams.append(self)

    def send(self, data, timeout):
        self._runtime.pass_link_point(self, "before", data)
        if self.is_closed:
            raise LinkLostError("it is closed")
        if not self.is_stalled:
            self.other.deliver(data)
        self._runtime.pass_link_point(self, "after", data)

    def deliver(self, data):
        """No data means the end."""
        self._inbox += data
        self._has_ended |= not data
        if self._arrived:
            self._arrived.set()

    def receive(self, timeout):
        if timeout > 0 and not (self._inbox or self._has_ended):
            self._arrived = self._runtime.signal()
            self._arrived.wait(timeout)
        data, self._inbox = self._inbox, b""
        if self.is_closed or (self._has_ended and not data):
            raise LinkLostError("it has closed the connection")
        return data

    def cut(self):
        if not self.is_closed:
            self.is_closed = True
            self._runtime.streams.remove(self)
            self.deliver(b"")
            if not self.is_stalled:
                self.other.deliver(b"")

    close = cut


class VirtualAcceptor:
    """A listening socket. Connections queue here even while its process is frozen."""

    def __init__(self, runtime, host, port):
        self.runtime = runtime
        self.port = port
        self._place = host, port
        self._queue = deque()
        self._wake = runtime.signal()
        runtime.world.acceptors[self._place] = self

    def add(self, stream):
        self._queue.append(stream)
        self._wake.set()

    def accept(self):
        while self._is_open() and not self._queue:
            self._wake = self.runtime.signal()
            self._wake.wait(1e9)
        return self._queue.popleft() if self._is_open() else None

    def _is_open(self):
        return self.runtime.world.acceptors.get(self._place) is self

    def close(self):
        if self._is_open():
            del self.runtime.world.acceptors[self._place]
        while self._queue:
            self._queue.pop().close()
        self._wake.set()


class VirtualNetwork(PeerNetwork):
    """The part of a machine's runtime that stands in for its sockets."""

    streams: list[VirtualStream]
    """Its open connections."""
    is_firewalled = False
    """Whether connections to it get no answer."""
    FIRST_PORT: ClassVar = 7400

    def pass_link_point(self, stream, when, data):
        """Called `before` and `after` each frame is sent, for a test or a simulation to act on."""

    def connect(self, host, port, timeout):
        if (acceptor := self.world.acceptors.get((host, port))) is None:
            raise LinkLostError("connection refused")
        if acceptor.runtime.is_firewalled:
            self.sleep(timeout)
            raise LinkLostError("it does not answer")
        ours, theirs = VirtualStream(self), VirtualStream(acceptor.runtime)
        ours.other, theirs.other = theirs, ours
        acceptor.add(theirs)
        return ours

    def listen(self, host, port):
        for each in [port] if port else itertools.count(self.FIRST_PORT):
            if (host, each) not in self.world.acceptors:
                return VirtualAcceptor(self, host, each)
        raise OSError(errno.EADDRINUSE, "Address already in use")

    def close_sockets(self):
        """As the kernel does for a process that has died."""
        for each in [*self.streams, *self.world.acceptors.values()]:
            if isinstance(each, VirtualStream) or each.runtime is self:
                each.close()
