"""Print the CPU seconds of one forwarded request. It uses only names that every release has."""

import asyncio
import sys
import time

import tenure
from tenure.asgi import TenantMiddleware

IDS = "acme", f"t-{0:032x}"
HEADERS = [(b"host", b"example.com"), (b"authorization", b"Bearer " + b"x" * 200)]


async def application(scope, receive, send):
    if scope["type"] == "http":
        await receive()
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": b"x" * 100})


async def request(worker):
    inbox, sent = asyncio.Queue(), asyncio.Queue()
    inbox.put_nowait({"type": "http.request", "body": b"x" * 100})
    scope = {"type": "http", "method": "POST", "path": "/", "headers": HEADERS}
    await worker(scope, inbox.get, sent.put)
    assert sent.get_nowait()["status"] == 200


async def main(folder, count):
    workers, lifespans = [], []
    for _ in "owner", "front":
        worker = TenantMiddleware(
            application, router=lambda: tenure.Router(folder), resolve=lambda _: IDS
        )
        events, answers = asyncio.Queue(), asyncio.Queue()
        events.put_nowait({"type": "lifespan.startup"})
        task = asyncio.create_task(worker({"type": "lifespan"}, events.get, answers.put))
        await answers.get()
        await request(worker)
        workers.append(worker)
        lifespans.append((events, task))
    started = time.process_time()
    for _ in range(count):
        await request(workers[1])
    print((time.process_time() - started) / count)
    for events, task in reversed(lifespans):
        events.put_nowait({"type": "lifespan.shutdown"})
        await task


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], int(sys.argv[2])))
