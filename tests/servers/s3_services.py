"""Mocks of the services that CI cannot reach: one bucket in memory, with each service's quirks.

MinIO behind a proxy would not do, as it cannot check the signature of a request that the proxy has
changed, nor of one made in an S3 Express session.
"""

import base64
import hashlib
import re
import threading
import zlib
from http.server import ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

from tests.servers.s3_proxy import S3Handler
from tests.servers.throwaway import HOST

PAGE_SIZE = 4


class S3Error(Exception):
    """An error reply. Its arguments are the HTTP status and the S3 code."""


class Service(ThreadingHTTPServer):
    """A mock of plain S3. Each subclass changes what its service does differently."""

    bucket = "bucket"
    name = "AmazonS3"
    request_queue_size = 64

    def __init__(self):
        super().__init__((HOST, 0), _ServiceHandler)
        self.lock = threading.Lock()
        self.objects = {}
        self.methods = []

    def url(self, bucket=None):
        endpoint = f"http://{HOST}:{self.server_port}"
        return f"s3://{bucket or self.bucket}/app?endpoint_url={endpoint}&region=us-east-1"

    def answer(self, method, bucket, key, query, headers, body):
        self.methods.append(method)
        if bucket != self.bucket:
            raise S3Error(404, "NoSuchBucket")
        if method == "PUT":
            return self.put(key, headers, body)
        if method == "DELETE":
            return self.delete(key)
        if method == "POST":
            return self.delete_many(headers, body)
        if key:
            return self.get(key)
        if "list-type" in query:
            return self.list(query["prefix"], query.get("continuation-token"))
        [setting] = query
        return getattr(self, setting)()

    def put(self, key, headers, body):
        self.check_digest(headers, body)
        if "If-None-Match" in headers:
            self.check_absent(key)
        self.objects[key] = body

    def check_digest(self, headers, body):
        if headers["Content-MD5"] != base64.b64encode(hashlib.md5(body).digest()).decode():
            raise S3Error(400, "BadDigest")

    def check_absent(self, key):
        if key in self.objects:
            raise S3Error(412, "PreconditionFailed")

    def get(self, key):
        if key not in self.objects:
            raise S3Error(404, "NoSuchKey")
        return self.objects[key]

    def delete(self, key):
        self.objects.pop(key, None)

    def delete_many(self, headers, body):
        self.check_digest(headers, body)
        keys = re.findall("<Key>(.*?)</Key>", body.decode())
        for key in keys:
            self.delete(key)
        entries = "".join(f"<Deleted><Key>{key}</Key></Deleted>" for key in keys)
        return f"<DeleteResult>{entries}</DeleteResult>".encode()

    def rank(self, key):
        return key

    def list(self, prefix, after):
        keys = sorted((key for key in self.objects if key.startswith(prefix)), key=self.rank)
        keys = [key for key in keys if not after or self.rank(key) > after]
        page = "".join(f"<Contents><Key>{key}</Key></Contents>" for key in keys[:PAGE_SIZE])
        page += f"<IsTruncated>{str(len(keys) > PAGE_SIZE).lower()}</IsTruncated>"
        if len(keys) > PAGE_SIZE:
            token = self.rank(keys[PAGE_SIZE - 1])
            page += f"<NextContinuationToken>{token}</NextContinuationToken>"
        return f"<ListBucketResult>{page}</ListBucketResult>".encode()

    def versioning(self):
        return b"<VersioningConfiguration/>"

    def lifecycle(self):
        raise S3Error(404, "NoSuchLifecycleConfiguration")


class _WithoutNewChecksums(Service):
    """A service that rejects the SDK's newer checksum headers."""

    def answer(self, method, bucket, key, query, headers, body):
        if any("checksum" in name.lower() for name in headers):
            raise S3Error(400, "InvalidArgument")
        return super().answer(method, bucket, key, query, headers, body)


class Google(_WithoutNewChecksums):
    """Google Cloud Storage ignores a put's condition, and answers 404 to a needless delete."""

    name = "UploadServer"

    def check_absent(self, key):
        """`If-None-Match` counts only on reads."""

    def delete(self, key):
        self.get(key)
        super().delete(key)

    def delete_many(self, headers, body):
        raise S3Error(400, "NotImplemented")

    def lifecycle(self):
        rule = "<Rule><Action><Delete/></Action><Condition><Age>30</Age></Condition></Rule>"
        return f"<LifecycleConfiguration>{rule}</LifecycleConfiguration>".encode()


class Backblaze(_WithoutNewChecksums):
    """Backblaze B2 refuses a put's condition, and always keeps versions."""

    name = "nginx"

    def check_absent(self, key):
        raise S3Error(501, "NotImplemented")

    def versioning(self):
        return b"<VersioningConfiguration><Status>Enabled</Status></VersioningConfiguration>"


class Express(Service):
    """An S3 Express directory bucket needs a session and CRC32, and lists folders in no order."""

    bucket = "bucket--use1-az4--x-s3"

    def answer(self, method, bucket, key, query, headers, body):
        if (key or "list-type" in query) and headers["x-amz-s3session-token"] != "session":
            raise S3Error(403, "AccessDenied")
        return super().answer(method, bucket, key, query, headers, body)

    def session(self):
        keys = "<AccessKeyId>dummy</AccessKeyId><SecretAccessKey>dummy</SecretAccessKey>"
        keys += "<SessionToken>session</SessionToken><Expiration>2999-01-01T00:00:00Z</Expiration>"
        return (
            f"<CreateSessionResult><Credentials>{keys}</Credentials></CreateSessionResult>".encode()
        )

    def check_digest(self, headers, body):
        if "Content-MD5" in headers:
            raise S3Error(501, "NotImplemented")
        if (
            headers["x-amz-checksum-crc32"]
            != base64.b64encode(zlib.crc32(body).to_bytes(4, "big")).decode()
        ):
            raise S3Error(400, "BadDigest")

    def rank(self, key):
        return hashlib.sha256(key.encode()).hexdigest()

    def list(self, prefix, after):
        if prefix and not prefix.endswith("/"):
            raise S3Error(400, "InvalidRequest")
        return super().list(prefix, after)

    def versioning(self):
        raise S3Error(405, "MethodNotAllowed")


class _ServiceHandler(S3Handler):
    """Parses a request, and replies with the mock service's answer."""

    def version_string(self):
        return self.server.name

    def serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        url = urlsplit(self.path)
        bucket, _, key = unquote(url.path)[1:].partition("/")
        query = dict(parse_qsl(url.query, keep_blank_values=True))
        try:
            with self.server.lock:
                content = self.server.answer(self.command, bucket, key, query, self.headers, body)
        except S3Error as error:
            self.refuse(*error.args)
        else:
            self.reply(200, {}, content or b"")

    do_GET = do_PUT = do_DELETE = do_POST = serve  # noqa: N815
