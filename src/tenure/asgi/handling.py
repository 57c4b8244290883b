"""Running the application on a tenant that is open here."""

from http import HTTPStatus

from tenure.asgi.interface import App, Message, Receive, Scope, Send, log
from tenure.asgi.replies import NOT_APPLIED, UNKNOWN, Reply, is_last_body
from tenure.asgi.witness import FAILURES, Witness
from tenure.errors import OutcomeUnknownError
from tenure.tenant import Tenant, handle_of


async def handle(app: App, tenant: Tenant, scope: Scope, receive: Receive, send: Send) -> None:
    witness = Witness(tenant)
    # A copy, as some servers give one state to all the requests of a connection.
    scope["state"] = {**scope.get("state", {}), "tenant": witness}
    reply = Reply(scope, send)
    holder = _ErrorHolder(reply.send)

    async def fail(failure: Exception) -> None:
        untouched = witness._seal() and not isinstance(failure, OutcomeUnknownError)
        log.warning("a request for %s failed: %s", handle_of(tenant).key.name, failure)
        await reply.fail(NOT_APPLIED if untouched else UNKNOWN, failure)

    try:
        await app(scope, receive, holder.send)
    except FAILURES as failure:
        await fail(failure)
    except Exception:
        # Ours in a wrapper, or a bug that followed it. Either way the server gets to log it.
        await (fail(witness._failure) if witness._failure else holder.release())
        raise
    else:
        await (fail(witness._failure) if witness._failure and holder.held else holder.release())


class _ErrorHolder:
    """Holds a 500 back: a framework sends it before it lets on, if ever, what went wrong."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self.held: list[Message] = []

    async def send(self, message: Message) -> None:
        is_error = message.get("status") == HTTPStatus.INTERNAL_SERVER_ERROR
        if is_error or (len(self.held) == 1 and is_last_body(message)):
            self.held.append(message)
        else:
            await self.release()
            await self._send(message)

    async def release(self) -> None:
        while self.held:
            await self._send(self.held.pop(0))
