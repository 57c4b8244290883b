"""What a link needs of the network, and the addresses at which replicas listen."""

import ipaddress
import re
from abc import ABC, abstractmethod
from contextlib import suppress
from typing import NamedTuple, Protocol

from tenure.errors import UsageError
from tenure.owners import LINK_SCHEME

LOOPBACK = "127.0.0.1"
PORTS = range(1 << 16)

_LISTEN = re.compile(
    r"(?:\[(?P<v6>[0-9A-Fa-f:.]+)\]|(?P<host>[A-Za-z0-9_.-]+))"
    r"(?::(?P<first>[0-9]{1,5})(?:-(?P<last>[0-9]{1,5}))?)?"
)


class LinkLostError(OSError):
    """The other replica is gone, silent, or not speaking this protocol."""


class Stream(Protocol):
    """Bytes in order, which only holders of a key can read or write. Failures are final."""

    def send(self, data: bytes, timeout: float, /) -> None:
        """Raise `LinkLostError` if the other end takes nothing for `timeout` seconds."""

    def receive(self, timeout: float, /) -> bytes:
        """What has arrived, if anything does within `timeout`. The end is a `LinkLostError`."""

    def cut(self) -> None:
        """From any thread: fail the call that is under way, and all later ones."""

    def close(self) -> None:
        """Only while no other thread is in a call. It is safe to repeat."""


class Acceptor(Protocol):
    """A listening socket."""

    port: int

    def accept(self) -> Stream | None:
        """The next connection, or None once `close` has been called."""

    def close(self) -> None: ...


class PeerNetwork(ABC):
    """A simulation's `Runtime` also inherits from this, and so stands in for the real network."""

    @abstractmethod
    def connect(self, host: str, port: int, timeout: float) -> Stream:
        """Raises `LinkLostError`."""

    @abstractmethod
    def listen(self, host: str, port: int) -> Acceptor:
        """Raises `OSError`, as `bind` does. Port 0 is any."""


class Endpoint(NamedTuple):
    """A host, and the ports to try there."""

    host: str
    ports: tuple[int, ...] = (0,)

    def is_loopback(self) -> bool:
        with suppress(ValueError):
            return ipaddress.ip_address(self.host).is_loopback
        return self.host == "localhost"


def parse_listen(text: object, name: str = "listen") -> Endpoint:
    """`host`, `host:port` or `host:first-last`."""
    endpoint = _parse(text) if isinstance(text, str) else None
    if endpoint is None:
        raise UsageError(
            f"{name} must be like 10.0.0.5, 10.0.0.5:7400 or 10.0.0.5:7400-7415,"
            " with an IPv6 address in brackets"
        )
    if not endpoint.host.strip("0.:"):  # 0.0.0.0 or ::, however it is spelled
        raise UsageError(
            f"{name} must name one address of this machine and not all of them,"
            " because other replicas read it from the leases"
        )
    return endpoint


def format_address(host: str, port: int) -> str:
    return f"{LINK_SCHEME}[{host}]:{port}" if ":" in host else f"{LINK_SCHEME}{host}:{port}"


def parse_address(address: str | None) -> Endpoint | None:
    """Where a lease's owner listens, if it does."""
    if address is None or not address.startswith(LINK_SCHEME):
        return None
    return _parse(address.removeprefix(LINK_SCHEME))


def _parse(text: str) -> Endpoint | None:
    if not (found := _LISTEN.fullmatch(text)):
        return None
    first = int(found["first"] or 0)
    last = int(found["last"] or first)
    if not first <= last < len(PORTS):
        return None
    return Endpoint(found["v6"] or found["host"], tuple(range(first, last + 1)))
