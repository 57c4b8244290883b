"""Sends requests to one bucket through boto3, and handles their retries, credentials and errors."""

from __future__ import annotations

import base64
import hashlib
import io
import math
from collections.abc import Callable, Mapping
from contextlib import closing
from http import HTTPStatus
from typing import Any, TypeVar

import boto3
import botocore.session
from botocore.config import Config
from botocore.credentials import Credentials
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError
from urllib3.exceptions import HTTPError

from tenure.calls import raise_if_interrupt
from tenure.errors import StoreUnavailableError
from tenure.runtime import Runtime
from tenure.stores.concurrency import OffMainThread, Slots

T = TypeVar("T")

MAX_REQUESTS = 32
MAX_TRIES = 3
REREAD_PAUSE_S = 1

# A bad key is a 401 or a 403, but a bad token is a 400.
_REFUSED_STATUSES = HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN
_REFUSED_CODES = "ExpiredToken", "InvalidToken", "TokenRefreshRequired"
_DIRECTORY_SUFFIXES = "--x-s3", "--xa-s3"  # of an S3 Express bucket, and of its access point
_CRC_HEADERS = "x-amz-checksum-crc32", "x-amz-sdk-checksum-algorithm"
_MD5_HEADER = "Content-MD5"
_SIGNING_A_BULK_DELETE = "before-sign.s3.DeleteObjects"


class RequestError(StoreUnavailableError):
    """A request failed. It has no `code` and no `status` if the service gave no answer."""

    code = ""
    status = 0
    was_retried = False
    blames_credentials = False


class S3Client:
    """boto3's client for one bucket, with a limit on how many requests are under way.

    `server` is what the service last called itself in a `Server` header.
    """

    def __init__(
        self, bucket: str, where: str, options: Mapping[str, str], timeout_s: int, runtime: Runtime
    ) -> None:
        self.server = ""
        self.is_directory = bucket.endswith(_DIRECTORY_SUFFIXES)
        self._bucket = bucket
        self._where = where
        self._slots = Slots(runtime, MAX_REQUESTS, timeout_s, where)
        # The SDK swallows some interrupts, and others leave its pool of connections locked.
        self._off_main_thread = OffMainThread()
        self._credentials = self._translating_errors(
            lambda: RotatingCredentials(options.get("region"), runtime)
        )
        self._sdk = self._translating_errors(lambda: self._make_sdk(options, timeout_s))

    def _make_sdk(self, options: Mapping[str, str], timeout_s: int) -> Any:
        config = Config(
            connect_timeout=timeout_s,
            read_timeout=timeout_s,
            max_pool_connections=MAX_REQUESTS,
            retries={"mode": "standard", "total_max_attempts": MAX_TRIES},
            # Other services reject the SDK's own checksums, so each put names one.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        session = botocore.session.get_session()
        session.register_component("credential_provider", self._credentials)
        sdk = boto3.Session(botocore_session=session, region_name=options.get("region")).client(
            "s3", endpoint_url=options.get("endpoint_url"), config=config
        )
        sdk.meta.events.register("before-sign.s3.PutObject", _send_body_at_once)
        sdk.meta.events.register("before-parse.s3.GetObject", _read_body)
        sdk.meta.events.register("needs-retry.s3", _retry_no_interrupt)
        sdk.meta.events.register("after-call.s3", self._note_server)
        if not self.is_directory:
            sdk.meta.events.register(_SIGNING_A_BULK_DELETE, _replace_crc_with_md5)
        return sdk

    def call(self, method: str, **arguments: object) -> Any:
        """Call a method of the SDK and return its reply, with a download's `Body` in memory.

        If the credentials are refused and new ones can be found, the request is sent once more.
        """

        def send() -> Any:
            return getattr(self._sdk, method)(Bucket=self._bucket, **arguments)

        def send_with_good_credentials(_slot: int) -> Any:
            used = self._credentials.current
            try:
                return self._translating_errors(send)
            except RequestError as error:
                if not error.blames_credentials:
                    raise
                if not self._translating_errors(lambda: self._credentials.replace(used)):
                    raise
                was_retried = error.was_retried
            try:
                return self._translating_errors(send)
            except RequestError as error:
                error.was_retried |= was_retried  # a try before the refusal may have landed
                raise

        return self._off_main_thread.run(self._slots.run, send_with_good_credentials)

    def error(self, cause: str) -> RequestError:
        return RequestError(f"the store at {self._where} cannot be used: {cause}")

    def close(self) -> None:
        self._slots.close()
        self._off_main_thread.close()
        self._sdk.close()

    def _note_server(self, http_response: Any, **_: object) -> None:
        # A 5xx reply may come from a proxy, and would then name the proxy.
        if http_response.status_code < HTTPStatus.INTERNAL_SERVER_ERROR:
            self.server = http_response.headers.get("Server", self.server)

    def _translating_errors(self, call: Callable[[], T]) -> T:
        """Raise only an error's code or type, as the SDK's texts quote endpoints and headers."""
        try:
            return call()
        except ClientError as error:
            code = error.response.get("Error", {}).get("Code") or ""
            reply = error.response.get("ResponseMetadata", {})
            status = reply.get("HTTPStatusCode", 0)
            failure = self.error(f"S3 answered {code or status}")
            failure.code, failure.status = code, status
            failure.was_retried = bool(reply.get("RetryAttempts"))
            failure.blames_credentials = status in _REFUSED_STATUSES or code in _REFUSED_CODES
        except Exception as error:  # a reply that the SDK cannot parse raises all kinds
            raise_if_interrupt(error)
            failure = self.error(f"{type(error).__name__}; check the endpoint and the AWS settings")
            failure.blames_credentials = isinstance(error, NoCredentialsError)
        raise failure  # outside `except`, so that the SDK's error is not chained to it


def _send_body_at_once(request: Any, **_: object) -> None:
    """Drop `Expect: 100-continue`, which costs a round trip before the body is sent (S3-1)."""
    del request.headers["Expect"]


def _replace_crc_with_md5(request: Any, **_: object) -> None:
    """The SDK gives `DeleteObjects` a CRC32, but many services demand an MD5 (S3-10)."""
    for name in _CRC_HEADERS:
        del request.headers[name]
    request.headers[_MD5_HEADER] = content_md5(request.body)


def content_md5(data: bytes) -> str:
    return base64.b64encode(hashlib.md5(data, usedforsecurity=False).digest()).decode()


def _retry_no_interrupt(caught_exception: Exception | None, **_: object) -> None:
    """The SDK would take a signal handler's exception for a broken connection (STALL-3).

    It meets one only if `OffMainThread` could start no worker, as during exit.
    """
    if caught_exception is not None:
        raise_if_interrupt(caught_exception)


def _read_body(response_dict: dict[str, Any], **_: object) -> None:
    """Read a download's body while the SDK can still retry the request (S3-3).

    Left alone, the SDK returns after the headers, and a body that breaks off is not retried.
    """
    if response_dict["status_code"] >= HTTPStatus.MULTIPLE_CHOICES:
        return  # an error's body has been read
    try:
        with closing(response_dict["body"]) as body:
            response_dict["body"] = io.BytesIO(body.read())
    except (BotoCoreError, HTTPError) as error:
        raise_if_interrupt(error)
        # This is how the SDK itself asks for another try of a 200 that went wrong. After the
        # last try, the code ends the sentence "S3 answered ...".
        response_dict["status_code"] = HTTPStatus.INTERNAL_SERVER_ERROR.value
        response_dict["body"] = b"<Error><Code>with a download that broke off</Code></Error>"


class RotatingCredentials(Credentials):  # type: ignore[misc]  # botocore has no annotations
    """AWS credentials that can be read again while their client lives (S3-4).

    The SDK renews credentials that state when they expire. It reads all others once, so a rotated
    key would need a restart. A new client would find the new key, but it might find a new endpoint
    too. So the client signs with this object, which passes on `current`: whatever the usual AWS
    settings last gave.
    """

    def __init__(self, region: str | None, runtime: Runtime) -> None:
        super().__init__(access_key="", secret_key="")
        self._region = region
        self._runtime = runtime
        self._lock = runtime.lock()
        self._next_read = -math.inf
        self.current = self._read()

    def load_credentials(self) -> RotatingCredentials:
        """The session calls this, as the object is also its credential provider."""
        return self

    def get_frozen_credentials(self) -> Any:
        """The SDK calls this before it signs each request."""
        if self.current is None:
            raise NoCredentialsError
        return self.current.get_frozen_credentials()

    def replace(self, refused: object) -> bool:
        """Read the settings again, and return whether there are other credentials to try.

        Callers that were refused together share one reading.
        """
        with self._lock:
            if self.current is refused and self._runtime.monotonic() >= self._next_read:
                try:
                    # A file that is being rewritten may be empty for a moment.
                    self.current = self._read() or refused
                finally:
                    self._next_read = self._runtime.monotonic() + REREAD_PAUSE_S
            return self.current is not refused

    def _read(self) -> Any:
        # Only a new session reads the files again.
        return boto3.Session(region_name=self._region).get_credentials()
