"""Copies in an S3 bucket, through boto3 and its usual settings."""

from __future__ import annotations

import builtins
import re
from collections.abc import Callable
from contextlib import closing
from http import HTTPStatus
from typing import Any, TypeVar

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from tenure.errors import StoreUnavailableError, UsageError
from tenure.runtime import Runtime
from tenure.stores.hazards import Hazard
from tenure.stores.servers.lanes import Lanes
from tenure.stores.servers.url import check_options, parse_options, take_timeout

T = TypeVar("T")

TIMEOUT_S = 10
MAX_REQUESTS = 32
MAX_TRIES = 3

_CONFLICT_PAUSE_S = 0.05
_OPTIONS = "endpoint_url", "region"
_URL = re.compile(
    r"(?i:s3)://(?P<bucket>[\w.-]+)(?P<path>(?:/(?!\.)[\w.=-]+)*)/?(?:\?(?P<query>[^#@]*))?",
    re.ASCII,
)
_ENDPOINT = re.compile(r"https?://[^@\s]+")


class _ReplyError(StoreUnavailableError):
    """S3 answered, with an error."""

    code: str
    status: int
    was_retried: bool


class S3CopyStore:
    """The bucket must exist. Nothing is sent before the first call."""

    def __init__(self, url: str, runtime: Runtime) -> None:
        found = _URL.fullmatch(url)
        if not found:
            raise UsageError(
                "an S3 URL is s3://bucket/prefix?option=value, with a prefix of letters, digits"
                " and _ . = - /; credentials come from the usual AWS settings"
            )
        options = parse_options(found["query"] or "")
        timeout_s = take_timeout(options, TIMEOUT_S)
        check_options(options, _OPTIONS)
        if "endpoint_url" in options and not _ENDPOINT.fullmatch(options["endpoint_url"]):
            raise UsageError("endpoint_url is http://host:port or https://host, with no password")
        self._bucket = found["bucket"]
        self._prefix = f"{found['path']}/".lstrip("/")
        self._where = f"s3://{self._bucket}{found['path']}"
        self._runtime = runtime
        self._lanes = Lanes(runtime, MAX_REQUESTS, timeout_s, self._where)
        config = Config(
            connect_timeout=timeout_s,
            read_timeout=timeout_s,
            max_pool_connections=MAX_REQUESTS,
            retries={"mode": "standard", "total_max_attempts": MAX_TRIES},
        )
        self._client = self._request(
            lambda: boto3.Session(region_name=options.get("region")).client(
                "s3", endpoint_url=options.get("endpoint_url"), config=config
            )
        )

    def put_if_absent(self, name: str, data: bytes) -> bool:
        tries, may_have_landed = 0, False
        while True:
            tries += 1
            try:
                self._call("put_object", Key=self._prefix + name, Body=data, IfNoneMatch="*")
                return True
            except _ReplyError as error:
                may_have_landed |= error.was_retried
                if error.status == HTTPStatus.PRECONDITION_FAILED:
                    # After a lost reply, the SDK's next try meets what its first one stored.
                    return may_have_landed and self.get(name) == data
                # A conflict means that another request was under way, not that it succeeded.
                if error.status != HTTPStatus.CONFLICT or tries == MAX_TRIES:
                    raise
            self._runtime.sleep(tries * _CONFLICT_PAUSE_S)

    def get(self, name: str) -> bytes | None:
        def download() -> bytes:
            reply = self._client.get_object(Bucket=self._bucket, Key=self._prefix + name)
            with closing(reply["Body"]) as body:
                return bytes(body.read())

        try:
            return self._request(download)
        except _ReplyError as error:
            if error.code != "NoSuchKey":  # a missing bucket is a 404 too
                raise
        return None

    def list(self, prefix: str) -> builtins.list[str]:
        def read_pages() -> builtins.list[str]:
            paginator = self._client.get_paginator("list_objects_v2")
            pages = paginator.paginate(Bucket=self._bucket, Prefix=self._prefix + prefix)
            keys = (entry["Key"] for page in pages for entry in page.get("Contents", ()))
            return [key.removeprefix(self._prefix) for key in keys]

        return self._request(read_pages)

    def delete(self, name: str) -> None:
        self._call("delete_object", Key=self._prefix + name)

    def hazards(self) -> builtins.list[Hazard]:
        found: builtins.list[Hazard] = []
        if self._setting("get_bucket_versioning", found).get("Status"):
            text = "the bucket keeps versions, which prune and forget cannot reach; expire them"
            found.append(Hazard(text, voids=False))
        for rule in self._setting("get_bucket_lifecycle_configuration", found).get("Rules", ()):
            if _removes_copies(rule, self._prefix):
                found.append(
                    Hazard(
                        f"the lifecycle rule {rule.get('ID')!r} expires or archives copies, which"
                        " a dormant tenant needs however old they are; exclude this prefix"
                    )
                )
        return found

    def _setting(self, method: str, found: builtins.list[Hazard]) -> Any:
        try:
            return self._call(method)
        except _ReplyError as error:
            if error.code != "NoSuchLifecycleConfiguration":
                found.append(Hazard(f"not checked: {method} gave {error.code}", voids=False))
            return {}

    def close(self) -> None:
        self._lanes.close()
        self._client.close()

    def _call(self, method: str, **arguments: object) -> Any:
        return self._request(
            lambda: getattr(self._client, method)(Bucket=self._bucket, **arguments)
        )

    def _request(self, call: Callable[[], T]) -> T:
        """Errors keep only a code or a type: the SDK's texts quote endpoints and headers."""
        problem = f"the store at {self._where} cannot be used"
        failure: StoreUnavailableError
        with self._lanes.one():
            try:
                return call()
            except ClientError as error:
                code = error.response.get("Error", {}).get("Code", "")
                reply = error.response.get("ResponseMetadata", {})
                failure = _ReplyError(f"{problem}: S3 answered {code}")
                failure.code, failure.status = code, reply.get("HTTPStatusCode", 0)
                failure.was_retried = bool(reply.get("RetryAttempts"))
            except (BotoCoreError, ValueError) as error:
                failure = StoreUnavailableError(
                    f"{problem}: {type(error).__name__}; check the endpoint and the AWS settings"
                )
        raise failure  # out here, the SDK's error is not even its context


def _removes_copies(rule: dict[str, Any], prefix: str) -> bool:
    scope = rule.get("Filter", rule)
    scope = scope.get("And", scope)
    covered = scope.get("Prefix", "")
    overlaps = covered.startswith(prefix) or prefix.startswith(covered)
    needs_tags = "Tag" in scope or "Tags" in scope  # tenure sets none
    expires = rule.get("Expiration", {}).keys() & {"Days", "Date"}
    classes = {step.get("StorageClass") for step in rule.get("Transitions", ())}
    removes = bool(expires or classes & {"GLACIER", "DEEP_ARCHIVE"})
    return rule.get("Status") == "Enabled" and overlaps and not needs_tags and removes
