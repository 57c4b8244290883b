"""An S3 server that misbehaves on request: a proxy on loopback, with MinIO behind it."""

import http.client
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.servers.throwaway import HOST

THROTTLE = 503, "SlowDown"
CONFLICT = 409, "ConditionalRequestConflict"
LOSE_THE_REPLY = "lose the reply"
CUT_THE_BODY = "cut the body"
STALL_THE_BODY = "stall the body"
CHANGE_THE_UPLOAD = "change the upload"


class FaultyProxy(ThreadingHTTPServer):
    """Each request takes the next of `faults`, if there is one.

    A fault is one of the above, any other error's status and code, or the bytes of a 200 reply.
    """

    def __init__(self, minio):
        super().__init__((HOST, 0), _ProxyHandler)
        self.minio_port = minio.port
        self.client = minio.client()
        self.faults = []
        self.ignores_conditions = False
        self.methods = []
        self.last_headers = {}
        self.endpoint = f"http://{HOST}:{self.server_port}"


@contextmanager
def serving(server):
    with server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def proxy_for(minio):
    with serving(FaultyProxy(minio)) as proxy, closing(proxy.client):
        yield proxy


class S3Handler(BaseHTTPRequestHandler):
    """A request handler that can send S3's replies and errors."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def reply(self, status, headers, content, cut=False):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(content)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content[:-1] if cut else content)

    def refuse(self, status, code):
        self.reply(status, {}, f"<Error><Code>{code}</Code></Error>".encode() if code else b"")

    def log_message(self, *_):
        pass


class _ProxyHandler(S3Handler):
    """Applies the next fault to a request, or forwards the request to MinIO."""

    def serve(self):
        proxy = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        proxy.methods.append(self.command)
        fault = proxy.faults.pop(0) if proxy.faults else None
        proxy.last_headers = self.headers
        if isinstance(fault, tuple):
            self.refuse(*fault)
        elif isinstance(fault, bytes):
            self.reply(200, {}, fault)
        elif proxy.ignores_conditions and self.command == "PUT":
            # The condition is signed, so the request is made anew without it.
            _, bucket, key = self.path.split("/", 2)
            proxy.client.put_object(Bucket=bucket, Key=key, Body=body)
            self.reply(200, {}, b"")
        else:
            self.forward(body, fault)

    do_GET = do_PUT = do_DELETE = do_POST = serve  # noqa: N815

    def forward(self, body, fault):
        if fault == CHANGE_THE_UPLOAD:
            body = body.swapcase()
        with closing(http.client.HTTPConnection(HOST, self.server.minio_port, timeout=30)) as back:
            back.request(self.command, self.path, body, dict(self.headers))
            answer = back.getresponse()
            content = answer.read()
        self.close_connection = fault is not None
        if fault != LOSE_THE_REPLY:
            kept = {k: v for k, v in answer.getheaders() if k.lower().startswith("x-amz")}
            self.reply(answer.status, kept, content, cut=fault in (CUT_THE_BODY, STALL_THE_BODY))
        if fault == STALL_THE_BODY:
            self.rfile.read()  # until the client hangs up
