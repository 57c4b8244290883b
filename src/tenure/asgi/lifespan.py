"""WEB-1: running the wrapped application's lifespan, as a server would."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from tenure.asgi.interface import App, Message, Scope


class LifespanError(RuntimeError):
    """The application's own report that it failed to start or to stop."""


@asynccontextmanager
async def lifespan_of(app: App, scope: Scope) -> AsyncIterator[None]:
    events: asyncio.Queue[Message] = asyncio.Queue(2)
    answers: asyncio.Queue[Message | None] = asyncio.Queue()  # one for each event, then the end

    async def run() -> None:
        try:
            await app(scope, events.get, answers.put)
        finally:
            answers.put_nowait(None)

    async def announce(event: str) -> bool:
        events.put_nowait({"type": event})
        answer = await answers.get()
        if answer and answer["type"] == f"{event}.failed":
            raise LifespanError(answer.get("message", ""))
        return answer is not None

    task = asyncio.create_task(run())
    try:
        # To end without an answer, even by an exception, is how ASGI says "no lifespan here".
        has_lifespan = await announce("lifespan.startup")
        try:
            yield
        finally:
            if has_lifespan and not await announce("lifespan.shutdown"):
                await task
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
