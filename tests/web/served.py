"""What the real servers run: the booking service, with a few more routes for the tests."""

import asyncio
import os
import resource

from app import app as service
from fastapi import Request, WebSocket
from fastapi.responses import StreamingResponse

MIB = 1 << 20


@service.get("/worker")
async def worker(request: Request, after: float = 0):
    await asyncio.sleep(after)
    if tenant := getattr(request.state, "tenant", None):
        await tenant.run_async(lambda db: None)
    return {"pid": os.getpid(), "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss}


@service.post("/bounce")
async def bounce(request: Request):
    """As many bytes back as came in."""
    size = sum([len(part) async for part in request.stream()])

    async def parts():
        for _ in range(size // MIB):
            yield b"x" * MIB

    return StreamingResponse(parts())


@service.websocket("/socket")
async def socket(websocket: WebSocket):
    await websocket.accept()
    async for _ in websocket.iter_text():
        await websocket.send_text(str(os.getpid()))


async def app(scope, receive, send):
    """Names the worker that the client reached."""

    async def sign(message):
        if message["type"] in ("http.response.start", "websocket.accept"):
            message["headers"] = [*message.get("headers", ()), (b"x-front", b"%d" % os.getpid())]
        await send(message)

    await service(scope, receive, sign)
