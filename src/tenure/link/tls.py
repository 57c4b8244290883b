"""The real network: TCP with mutual TLS 1.3, on certificates made from the router's keys (LINK-2).

Each key gives one self-signed certificate, the same on every replica, and a link trusts nothing but
that certificate. The caller names the key that it tries in the TLS server name, and goes on to its
next key if the listener lacks that one. So replicas in a key rotation need only one in common.

TLS runs on memory buffers and not on the socket, so that an event loop can take a connection over.
"""

import os
import secrets
import select
import socket
import ssl
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, NoReturn

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from tenure.calls import raise_if_interrupt, suppress_failure
from tenure.forking import close_in_forked_children
from tenure.link.network import LinkLostError, PeerNetwork
from tenure.runtime import Runtime

Scratch = Callable[[], AbstractContextManager[Path]]
"""Gives a private path for one file, which is removed after the block."""

BUSY_POLL_S = 0.00015

_MAX_BUSY_POLLS = 1000  # in case the clock stands still
_PURPOSE = b"tenure link 1"
_SEED_BYTES = 32
# Fixed, so that every replica makes the same certificate whatever its clock says.
_VALID_FROM, _VALID_UNTIL = datetime(1970, 1, 1, tzinfo=UTC), datetime(9999, 1, 1, tzinfo=UTC)
_RECORD_BYTES = 1 << 14
_PIECE_BYTES = 1 << 16
_BACKLOG = 1024
_ACCEPT_POLL_S = 0.5
_ACCEPT_RETRY_S = 0.1
_NO_KEY = "what listens there has none of this router's keys"


class _Identity(NamedTuple):
    """The TLS settings that go with one key."""

    name: str
    client: ssl.SSLContext
    server: ssl.SSLContext


def _identity(key: bytes, scratch: Scratch) -> _Identity:
    seed = HKDF(SHA256(), _SEED_BYTES, None, _PURPOSE).derive(key)
    private = Ed25519PrivateKey.from_private_bytes(seed)
    name = f"{private.public_key().public_bytes_raw()[:16].hex()}.tenure.invalid"
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    certificate = (
        x509.CertificateBuilder(subject, subject, private.public_key(), serial_number=1)
        .not_valid_before(_VALID_FROM)
        .not_valid_after(_VALID_UNTIL)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), critical=False)
        .sign(private, None)
        .public_bytes(serialization.Encoding.PEM)
    )
    # `ssl` reads a private key only from a file, so it goes there under a throwaway password.
    password = secrets.token_hex().encode()
    locked = private.private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(password),
    )
    client, server = map(ssl.SSLContext, (ssl.PROTOCOL_TLS_CLIENT, ssl.PROTOCOL_TLS_SERVER))
    server.num_tickets = 0
    with scratch() as path:
        path.write_bytes(certificate + locked)
        for context in client, server:
            context.minimum_version = ssl.TLSVersion.TLSv1_3
            context.verify_mode = ssl.CERT_REQUIRED
            context.load_verify_locations(cadata=certificate.decode())
            context.load_cert_chain(path, password=password)
    return _Identity(name, client, server)


class TlsSession:
    """One connection's encryption, with no socket. It raises `ssl.SSLError`."""

    def __init__(self, context: ssl.SSLContext, server_name: str | None) -> None:
        self._incoming, self.outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        is_server = server_name is None
        self._tls = context.wrap_bio(self._incoming, self.outgoing, is_server, server_name)

    def shake_hands(self) -> bool:
        """Take the handshake as far as it can go, and return whether it is complete."""
        try:
            self._tls.do_handshake()
        except ssl.SSLWantReadError:
            return False
        return True

    def encrypt(self, data: bytes | memoryview) -> bytes:
        self._tls.write(data)
        return self.outgoing.read()

    def decrypt(self, data: bytes) -> bytes:
        """During the handshake this gives nothing, and may leave an answer in `outgoing`."""
        self._incoming.write(data)
        clear = b""
        try:
            while self._incoming.pending:
                if not (record := self._tls.read(_RECORD_BYTES)):
                    raise ssl.SSLEOFError
                clear += record
        except ssl.SSLWantReadError:
            pass
        return clear


class TlsStream:
    """A `Stream` on a socket."""

    def __init__(self, connected: socket.socket, session: TlsSession, runtime: Runtime) -> None:
        self._now = runtime.monotonic
        self._is_quick = False
        self.socket = connected
        self.session = session
        close_in_forked_children(connected)
        connected.setblocking(False)
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self._readable, self._writable = select.poll(), select.poll()
        self._readable.register(connected, select.POLLIN)
        self._writable.register(connected, select.POLLOUT)

    def send(self, data: bytes, timeout: float, /) -> None:
        try:
            if len(data) <= _PIECE_BYTES:
                return self.send_raw(self.session.encrypt(data), timeout)
            for start in range(0, len(data), _PIECE_BYTES):
                self.send_raw(self.session.encrypt(data[start : start + _PIECE_BYTES]), timeout)
        except OSError as error:
            _raise_lost(error)

    def send_raw(self, data: bytes, timeout: float) -> None:
        while data:
            try:
                data = data[self.socket.send(data) :]
            except BlockingIOError:
                if not self._writable.poll(max(timeout, 0) * 1000):
                    raise LinkLostError("it does not read") from None

    def receive(self, timeout: float, /) -> bytes:
        try:
            if not self._becomes_readable(timeout):
                return b""
            if not (data := self.socket.recv(_PIECE_BYTES)):
                raise LinkLostError("it has closed the connection")
            try:
                return self.session.decrypt(data)
            finally:
                if self.session.outgoing.pending:  # a step of the handshake, or an alert
                    self.send_raw(self.session.outgoing.read(), 0)
        except OSError as error:
            _raise_lost(error)

    def _becomes_readable(self, timeout: float) -> bool:
        """Poll briefly before sleeping, while the other end keeps answering that fast.

        On loopback, to sleep and be woken costs more time and more CPU than the answer takes.
        """
        if timeout <= 0:
            return bool(self._readable.poll(0))
        began = self._now()
        for _ in range(_MAX_BUSY_POLLS if self._is_quick else 0):
            if self._readable.poll(0):
                return True
            if self._now() - began >= BUSY_POLL_S:
                break
            os.sched_yield()
        is_readable = bool(self._readable.poll(timeout * 1000))
        self._is_quick = self._now() - began < 2 * BUSY_POLL_S
        return is_readable

    def cut(self) -> None:
        with suppress_failure(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.socket.close()


class _HandshakeError(LinkLostError):
    """The other end answered, but not as a holder of the key does."""


def _raise_lost(error: OSError) -> NoReturn:
    raise_if_interrupt(error)
    if isinstance(error, LinkLostError):
        raise error
    if isinstance(error, ssl.SSLError):
        raise _HandshakeError(_NO_KEY) from None
    raise LinkLostError((error.strerror or "it does not answer").lower()) from None


class TlsNetwork(PeerNetwork):
    """Sockets for one router. Its certificates are made at their first use."""

    def __init__(self, keys: Sequence[bytes], scratch: Scratch, runtime: Runtime) -> None:
        self._keys = keys
        self._scratch = scratch
        self._runtime = runtime

    @cached_property
    def _identities(self) -> dict[str, _Identity]:
        identities = (_identity(key, self._scratch) for key in self._keys)
        return {identity.name: identity for identity in identities}

    def connect(self, host: str, port: int, timeout: float) -> TlsStream:
        identities = self._identities.values()
        deadline = self._runtime.monotonic() + timeout
        for identity in identities:
            with suppress(_HandshakeError):
                return self._connect_as(identity, host, port, deadline)
        raise LinkLostError(_NO_KEY)

    def _connect_as(self, identity: _Identity, host: str, port: int, deadline: float) -> TlsStream:
        def time_left() -> float:
            if (left := deadline - self._runtime.monotonic()) <= 0:
                raise LinkLostError("it does not answer")
            return left

        try:
            connected = socket.create_connection((host, port), time_left())
            try:
                stream = TlsStream(
                    connected, TlsSession(identity.client, identity.name), self._runtime
                )
                while not stream.session.shake_hands():
                    stream.send_raw(stream.session.outgoing.read(), time_left())
                    stream.receive(time_left())
            except BaseException:
                connected.close()
                raise
        except UnicodeError:
            raise LinkLostError("its host name is malformed") from None
        except OSError as error:
            _raise_lost(error)
        return stream

    def listen(self, host: str, port: int) -> "_TlsAcceptor":
        context = next(iter(self._identities.values())).server
        context.sni_callback = self._choose_key
        [(family, *_, address), *_] = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        listening = socket.create_server(address, family=family, backlog=_BACKLOG)
        return _TlsAcceptor(listening, context, self._runtime)

    def _choose_key(self, tls: ssl.SSLObject, name: str | None, _: object) -> int | None:
        if name not in self._identities:
            return ssl.ALERT_DESCRIPTION_UNRECOGNIZED_NAME
        tls.context = self._identities[name].server
        return None


class _TlsAcceptor:
    """An `Acceptor` on a socket. The handshake is left to the stream's first `receive`."""

    def __init__(self, listening: socket.socket, context: ssl.SSLContext, runtime: Runtime) -> None:
        close_in_forked_children(listening)
        listening.settimeout(_ACCEPT_POLL_S)  # `shutdown` ends an `accept` only on Linux
        self.port: int = listening.getsockname()[1]
        self._socket = listening
        self._context = context
        self._runtime = runtime
        self._closed = runtime.signal()

    def accept(self) -> TlsStream | None:
        pause = 0.0
        while not self._closed.wait(pause):
            try:
                return TlsStream(
                    self._socket.accept()[0], TlsSession(self._context, None), self._runtime
                )
            except TimeoutError:
                pause = 0
            except OSError:  # as for want of descriptors, which may come free
                pause = _ACCEPT_RETRY_S
        self._socket.close()
        return None

    def close(self) -> None:
        self._closed.set()
        with suppress_failure(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
