"""ASGI middleware that runs each request at its tenant's owner. docs/web.md is its manual."""

try:
    import msgpack  # type: ignore[import-untyped]  # noqa: F401
    import websockets  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"tenure.asgi needs {error.name}; install tenure[asgi]", name=error.name
    ) from error

from tenure.asgi.interface import App, Message, Receive, Resolve, Scope, Send
from tenure.asgi.middleware import TenantMiddleware

__all__ = ["App", "Message", "Receive", "Resolve", "Scope", "Send", "TenantMiddleware"]
