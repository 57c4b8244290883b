"""The owner's side of forwarding: a private listener that runs other workers' requests."""

import asyncio
import errno
import ipaddress
import secrets
from collections.abc import Sequence
from contextlib import suppress

from websockets.asyncio.server import Server, ServerConnection, serve

from tenure.asgi.handling import run_request
from tenure.asgi.interface import SERVICE_RESTART, App, Message, Resolve, Scope, log, tenant_of
from tenure.asgi.protocol import (
    CHALLENGE_BYTES,
    IDLE_S,
    OPTIONS,
    Frame,
    LinkLostError,
    MessageChannel,
    Offer,
    OfferSigner,
    PeerLink,
    Signer,
)
from tenure.asgi.shutdown import RequestTracker
from tenure.errors import TenantClosedError, UsageError
from tenure.ids import TenantKey
from tenure.router import Router, replica_of
from tenure.tenant import Tenant

MAX_LINKS = 10_000
CLOSE_S = 2.0

# In this version of ASGI, an application learns of a disconnect from `receive`, not from `send`.
_ASGI = {"version": "3.0", "spec_version": "2.3"}


def check_host(host: str) -> None:
    """Require one specific IP address, because other workers read it from the lease."""
    with suppress(ValueError):
        if isinstance(host, str) and not ipaddress.ip_address(host).is_unspecified:
            return
    raise UsageError("host must be one IP address at which the other workers reach this machine")


class PeerListener:
    """A WebSocket server that verifies offers, and runs those whose tenant is open here."""

    def __init__(self, app: App, resolve: Resolve, router: Router, tracker: RequestTracker) -> None:
        self._app = app
        self._resolve = resolve
        self._replica = replica_of(router, may_be_closed=True)
        self._tracker = tracker
        self._signer = Signer(self._replica.storage.keys)
        self._link_tasks: set[asyncio.Task[None]] = set()
        self._server: Server | None = None
        self.base_scope: Scope | None = None
        """What a request inherits from the lifespan. Offers are declined until it is set."""

    async def open(self, host: str, ports: Sequence[int]) -> str:
        """Listen on the first free port, and return the address."""
        for port in ports:
            try:
                self._server = await serve(
                    self._serve_connection, host, port, close_timeout=CLOSE_S, **OPTIONS
                )
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
            else:
                [socket] = self._server.sockets
                name = f"[{host}]" if ":" in host else host
                return f"ws://{name}:{socket.getsockname()[1]}"
        raise UsageError("all of ports are in use; allow two for each worker, old and new")

    async def close(self) -> None:
        """Stop listening. Handlers that still run see a disconnect, and are then cancelled."""
        server, self._server = self._server, None
        if server:
            server.close()
            with suppress(TimeoutError):
                await asyncio.wait_for(server.wait_closed(), CLOSE_S)
        for task in self._link_tasks:
            task.cancel()

    async def _serve_connection(self, connection: ServerConnection) -> None:
        task = asyncio.current_task()
        if task is None or len(self._link_tasks) >= MAX_LINKS:
            return
        self._link_tasks.add(task)
        try:
            with suppress(LinkLostError):
                await self._serve_link(PeerLink(connection))
        finally:
            self._link_tasks.remove(task)

    async def _serve_link(self, link: PeerLink) -> None:
        """Prove this worker's identity, and then serve one offer after another (WEB-4)."""
        owner, challenge = self._replica.terms.owner, secrets.token_bytes(CHALLENGE_BYTES)
        _, theirs = await link.read(IDLE_S, Frame.HELLO)
        proof = self._signer.sign("greeting", owner, theirs)
        await link.write(IDLE_S, Frame.GREETING, (proof, challenge))
        offers = OfferSigner(self._signer, owner, challenge)
        while True:
            _, signed = await link.read(IDLE_S, Frame.OFFER)
            try:
                offer = offers.verify(*signed)
            except TypeError:  # the frame is malformed
                offer = None
            if offer is None:
                return await link.write(IDLE_S, Frame.REFUSE, "the signature is wrong")
            if offer.expires_ms <= self._replica.runtime.wall_ms():
                return await link.write(IDLE_S, Frame.REFUSE, "it has expired; check the clocks")
            await self._serve_offer(link, offer)

    async def _serve_offer(self, link: PeerLink, offer: Offer) -> None:
        """Answer a verified offer. If it is accepted, run the request on the front's GO."""
        key = TenantKey(offer.organization, offer.tenant_id)
        # The listener never opens a tenant or forwards a request, so no request can travel in a
        # circle (WEB-6).
        tenant = self._find(key)
        if tenant is None or self.base_scope is None:
            return await link.write(IDLE_S, Frame.DECLINE)
        scope = _new_scope(self.base_scope, offer)
        if not await self._resolves_to(key, scope):
            return await link.write(IDLE_S, Frame.REFUSE, "resolve does not name the same tenant")
        with self._tracker.admit(tenant, scope) as admitted:
            if not admitted:
                return await link.write(IDLE_S, Frame.DECLINE)
            await link.write(IDLE_S, Frame.ACCEPT)
            # Wait for GO, because the front may have given up and gone elsewhere (WEB-7).
            await link.read(offer.silence_s, Frame.GO)
            async with MessageChannel(link, offer.silence_s) as channel:
                return await channel.end(failed=not await self._run(tenant, scope, channel))

    def _find(self, key: TenantKey) -> Tenant | None:
        with suppress(TenantClosedError):
            return self._replica.find(key)
        return None

    async def _resolves_to(self, key: TenantKey, scope: Scope) -> bool:
        """Return whether `resolve` names the same tenant here as it did at the front (WEB-5)."""
        try:
            return await tenant_of(scope, self._resolve) == key
        except Exception as error:
            # Only the type is logged, because the message may quote a header (WEB-11).
            log.warning("resolve raised %s for a forwarded request", type(error).__name__)
            return False

    async def _run(self, tenant: Tenant, scope: Scope, channel: MessageChannel) -> bool:
        """Run the application as a server would. Return whether it ended without raising."""
        kind = scope["type"]

        async def receive() -> Message:
            gone = {"type": f"{kind}.disconnect", "code": SERVICE_RESTART}
            return await channel.receive() or gone

        async def send(message: Message) -> None:
            try:
                await channel.send(message)
            except LinkLostError:
                if kind == "websocket":
                    raise
                # An HTTP send after a disconnect does nothing. Yield to the event loop, or an
                # endless stream would block it.
                await asyncio.sleep(0)

        try:
            await run_request(self._app, tenant, scope, receive, send)
        except Exception:
            log.exception("the application failed on a forwarded request")
            return False
        return True


def _new_scope(base: Scope, offer: Offer) -> Scope:
    """Build a forwarded request's scope from the lifespan's scope and the offer."""
    headers, state = list(offer.request["headers"]), dict(base.get("state", {}))
    return {**base, **offer.request, "asgi": dict(_ASGI), "headers": headers, "state": state}
