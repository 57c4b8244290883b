"""WEB-4: what proves to one worker that another has the router's key."""

import hmac
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgpack  # type: ignore[import-untyped]

from tenure.asgi.interface import DENIAL, Scope

OFFER_LIFE_MS = 60_000
CHALLENGE_BYTES = 16

_DIGEST = "sha256"
_PURPOSE = b"tenure forwarding 1"
_CARRIED = (
    *("type", "http_version", "method", "scheme", "root_path", "path", "raw_path"),
    *("query_string", "headers", "client", "server", "subprotocols"),
)


class Offer(NamedTuple):
    """A request without its body, as a front puts it to an owner."""

    organization: str
    tenant_id: str
    expires_ms: int
    silence_s: float
    """The front's, so that workers with different lease terms keep one rhythm."""
    request: dict[str, Any]


def portable(scope: Scope) -> dict[str, Any]:
    """The part of a scope that means the same in another process."""
    request = {name: scope[name] for name in _CARRIED if name in scope}
    request["headers"] = list(scope["headers"])
    request["extensions"] = {DENIAL: {}} if DENIAL in (scope.get("extensions") or ()) else {}
    return request


class Signer:
    """Signs with every key and accepts any, so that one key in common sees a rotation through."""

    def __init__(self, router_keys: Sequence[bytes]) -> None:
        self._keys = [hmac.digest(key, _PURPOSE, _DIGEST) for key in router_keys]

    def sign(self, *fields: object) -> list[bytes]:
        message = msgpack.packb(fields)
        return [hmac.digest(key, message, _DIGEST) for key in self._keys]

    def verify(self, signatures: Sequence[bytes], *fields: object) -> bool:
        expected = self.sign(*fields)
        return any(hmac.compare_digest(given, ours) for given in signatures for ours in expected)


class Conversation:
    """Signs or checks the offers on one connection.

    Each is bound to the listener's fresh challenge and to its own place in line, so a recorded
    one is good nowhere, and nobody has to remember it.
    """

    def __init__(self, signer: Signer, owner: str, challenge: bytes) -> None:
        self._signer = signer
        self._owner = owner
        self._challenge = challenge
        self._offers = 0

    def seal(self, offer: Offer) -> tuple[bytes, list[bytes]]:
        payload = msgpack.packb(offer)
        return payload, self._signer.sign(*self._next(payload))

    def unseal(self, payload: bytes, signatures: Sequence[bytes]) -> Offer | None:
        if not self._signer.verify(signatures, *self._next(payload)):
            return None
        return Offer(*msgpack.unpackb(payload, use_list=False))

    def _next(self, payload: bytes) -> tuple[object, ...]:
        self._offers += 1
        return "offer", self._owner, self._challenge, self._offers, payload
