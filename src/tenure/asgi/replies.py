"""WEB-9: what a client is told when its request cannot be completed."""

import json
from typing import NamedTuple

from tenure.asgi.interface import DENIAL, SERVICE_RESTART, Message, Scope, Send


class Verdict(NamedTuple):
    status: int
    outcome: str
    detail: str
    """Fixed words, so that nothing of a tenant or a store can leak (WEB-11)."""


BAD_IDS = Verdict(400, "not-applied", "The request does not name a valid tenant.")
NOT_APPLIED = Verdict(503, "not-applied", "Nothing was applied. Send the request again.")
UNKNOWN = Verdict(504, "unknown", "The request may have been applied.")

_RETRY_AFTER_S = b"1"
_STARTS = "http.response.start", f"{DENIAL}.start"


class Reply:
    """A `send` that knows how far its response has come."""

    def __init__(self, scope: Scope, send: Send) -> None:
        self._scope = scope
        self._send = send
        self._accepted = False
        self._begun = False
        self.complete = False

    async def send(self, message: Message) -> None:
        kind = message["type"]
        self._accepted |= kind == "websocket.accept"
        self._begun |= kind in _STARTS
        self.complete |= kind == "websocket.close" or is_last_body(message)
        await self._send(message)

    async def fail(self, verdict: Verdict, cause: Exception) -> None:
        """Tell the client, or else raise `cause`, on which a server breaks the response off."""
        if self._begun or self.complete:
            raise cause
        if self._scope["type"] == "http":
            await self._respond("http.response", verdict)
        elif not self._accepted and DENIAL in (self._scope.get("extensions") or ()):
            await self._respond(DENIAL, verdict)
        else:
            await self.send({"type": "websocket.close", "code": SERVICE_RESTART})

    async def _respond(self, kind: str, verdict: Verdict) -> None:
        body = json.dumps({"detail": verdict.detail}).encode()
        headers = [
            (b"content-type", b"application/json"),
            (b"content-length", b"%d" % len(body)),
            (b"tenure-outcome", verdict.outcome.encode()),
        ]
        if verdict is NOT_APPLIED:
            headers.append((b"retry-after", _RETRY_AFTER_S))
        await self.send({"type": f"{kind}.start", "status": verdict.status, "headers": headers})
        await self.send({"type": f"{kind}.body", "body": body})


def is_last_body(message: Message) -> bool:
    return message["type"].endswith("response.body") and not message.get("more_body")
