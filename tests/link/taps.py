"""A proxy between two replicas, which records the bytes of their links."""

import select
import socket
import threading
from contextlib import contextmanager, suppress


def place_of(router):
    host, _, port = router.address.removeprefix("tenure://").rpartition(":")
    return host, int(port)


@contextmanager
def tapped(router):
    """Leases that the router takes in the block lead through the proxy. Yields what it has seen."""
    seen, target, stop = bytearray(), place_of(router), threading.Event()

    def pump():
        other_end = {}
        while not stop.is_set():
            for ready in select.select([server, *other_end], [], [], 0.02)[0]:
                if ready is server:
                    near, far = server.accept()[0], socket.create_connection(target)
                    other_end |= {near: far, far: near}
                elif data := ready.recv(1 << 16):
                    seen.extend(data)
                    other_end[ready].sendall(data)
        for each in other_end:
            with suppress(OSError):
                each.close()

    with socket.create_server(("127.0.0.1", 0)) as server:
        router.address = f"tenure://127.0.0.1:{server.getsockname()[1]}"
        (thread := threading.Thread(target=pump)).start()
        try:
            yield seen
        finally:
            stop.set()
            thread.join()
