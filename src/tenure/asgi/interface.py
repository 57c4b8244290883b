"""The shapes that ASGI and `resolve` agree on."""

import inspect
import logging
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

from tenure.errors import UsageError
from tenure.ids import TenantKey

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Scope, Receive, Send], Awaitable[None]]

TenantIds = tuple[str, str] | None
Resolve = Callable[[Scope], TenantIds | Awaitable[TenantIds]]

DENIAL = "websocket.http.response"
"""The extension that refuses a WebSocket with an HTTP response."""
SERVICE_RESTART = 1012
"""The WebSocket close code that asks a client to connect again."""

log = logging.getLogger("tenure.asgi")


async def tenant_of(scope: Scope, resolve: Resolve) -> TenantKey | None:
    ids = resolve(scope)
    if inspect.isawaitable(ids):
        ids = await ids
    if ids is None:
        return None
    if not isinstance(ids, tuple) or len(ids) != 2:
        raise UsageError("resolve must return (organization, tenant_id) or None")
    return TenantKey(*ids)
