"""The copy store in a bucket of S3 or of a compatible service (spec/s3.md).

The services differ in what they support, so this also finds the hazards of a bucket and its
service. `s3_client` sends the requests.
"""

from __future__ import annotations

import builtins
import re
from collections.abc import Iterator, Sequence
from functools import partial
from http import HTTPStatus
from typing import Any

from tenure.calls import suppress_failure
from tenure.errors import UsageError
from tenure.runtime import Runtime
from tenure.stores.hazards import Hazard
from tenure.stores.servers.s3_client import MAX_TRIES, RequestError, S3Client, content_md5
from tenure.stores.servers.url import check_options, parse_options, take_timeout
from tenure.waiting import Once

TIMEOUT_S = 10
# How many pages in a row may add no name to a listing. It is high because a correct listing can
# have many empty pages, as when the bucket keeps a marker for each deleted object.
MAX_IDLE_PAGES = 10_000
PARALLEL_DELETES = 8

_CONFLICT_PAUSE_S = 0.05
# What services that lack `DeleteObjects` answer to it. Google's answer is a 400.
_NO_BULK_DELETE = HTTPStatus.BAD_REQUEST, HTTPStatus.METHOD_NOT_ALLOWED, HTTPStatus.NOT_IMPLEMENTED
_GOOGLE_SERVER = "UploadServer"
_OPTIONS = "endpoint_url", "region"
_URL = re.compile(
    r"(?i:s3)://(?P<bucket>[\w.-]+)(?P<path>(?:/(?!\.)[\w.=-]+)*)/?(?:\?(?P<query>[^#@]*))?",
    re.ASCII,
)
_ENDPOINT = re.compile(r"https?://[^@\s]+")


class S3CopyStore:
    """Copies in a bucket, which must exist. Nothing is sent before the first call."""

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
        where = f"s3://{found['bucket']}{found['path']}"
        self._prefix = f"{found['path']}/".lstrip("/")
        self._refuses_conditions = False
        self._runtime = runtime
        self._client = S3Client(found["bucket"], where, options, timeout_s, runtime)
        self._is_directory = self._client.is_directory

    def put_if_absent(self, name: str, data: bytes) -> bool:
        if not self._looks_first():
            try:
                return self._put_on_condition(name, data)
            except RequestError as error:
                if error.status != HTTPStatus.NOT_IMPLEMENTED:
                    raise
        # With no conditional put, get and then put (S3-6). Another writer could come between the
        # two, but tenure never sends two contents under one name (COPY-2).
        if self.get(name) is not None:
            return False
        self._put(name, data)
        # The plain put worked, so it was the condition that the service refused.
        self._refuses_conditions = True
        return True

    def _looks_first(self) -> bool:
        """Whether a put must first get the object, as the service has no conditional put."""
        # Google accepts the condition, and overwrites all the same.
        return self._refuses_conditions or self._client.server == _GOOGLE_SERVER

    def _put_on_condition(self, name: str, data: bytes) -> bool:
        """Put with `If-None-Match`, and try again after a conflict with another request."""
        tries, may_have_landed = 0, False
        while True:
            tries += 1
            try:
                self._put(name, data, IfNoneMatch="*")
                return True
            except RequestError as error:
                may_have_landed |= error.was_retried
                if error.status == HTTPStatus.PRECONDITION_FAILED:
                    # After a lost reply, the SDK's next try meets what its first one stored.
                    return may_have_landed and self.get(name) == data
                # A conflict means that another request was under way, not that it succeeded.
                if error.status != HTTPStatus.CONFLICT or tries == MAX_TRIES:
                    raise
            self._runtime.sleep(tries * _CONFLICT_PAUSE_S)

    def _put(self, name: str, data: bytes, **condition: str) -> None:
        # Every service checks an MD5, except a directory bucket, which refuses it (S3-1).
        checksum = {"ChecksumAlgorithm": "CRC32"} if self._is_directory else _md5_argument(data)
        self._client.call("put_object", Key=self._prefix + name, Body=data, **checksum, **condition)

    def get(self, name: str) -> bytes | None:
        try:
            return bytes(self._client.call("get_object", Key=self._prefix + name)["Body"].read())
        except RequestError as error:
            _raise_unless_key_is_missing(error)
        return None

    def list(self, prefix: str) -> builtins.list[str]:
        wanted = self._prefix + prefix
        # A directory bucket lists only whole folders, so ask for the folder and filter it (S3-7).
        asked = wanted[: wanted.rfind("/") + 1] if self._is_directory else wanted
        keys = self._list_keys(asked)
        return sorted(key.removeprefix(self._prefix) for key in keys if key.startswith(wanted))

    def _list_keys(self, prefix: str) -> set[str]:
        """Read every page of a listing, and fail if it may be incomplete (S3-2).

        A listing that is cut short would restore a ledger without its last writes.
        """
        keys: set[str] = set()
        tokens: set[str] = set()
        resume: dict[str, str] = {}
        idle_pages = 0
        while idle_pages < MAX_IDLE_PAGES:
            page = self._client.call("list_objects_v2", Prefix=prefix, **resume)
            if "IsTruncated" not in page:
                raise self._client.error("its reply is no listing; check the endpoint")
            found = {entry["Key"] for entry in page.get("Contents", ())}
            if not all(key.startswith(prefix) for key in found):
                raise self._client.error("its listing holds names that were not asked for")
            idle_pages = idle_pages + 1 if found <= keys else 0
            keys |= found
            token = page.get("NextContinuationToken")
            # botocore reads anything but `true` as false, even `True` and `1`.
            if not page["IsTruncated"] and not token:
                return keys
            if not token or token in tokens:
                raise self._client.error("its listing is cut short, with no new token to go on")
            tokens.add(token)
            resume = {"ContinuationToken": token}
        raise self._client.error(f"its listing gave no new name in {MAX_IDLE_PAGES} pages")

    def delete(self, name: str) -> None:
        try:
            self._client.call("delete_object", Key=self._prefix + name)
        except RequestError as error:
            _raise_unless_key_is_missing(error)  # Google reports a missing key, though S3 does not

    def delete_many(self, names: Sequence[str]) -> None:
        """Delete in one request, and then singly whatever that may have left (S3-10).

        A reply of 200 can hold an error for each key. A single delete of such a key tries again,
        and raises if the error lasts.
        """
        if names:
            deleted = self._delete_in_bulk([self._prefix + name for name in names])
            self._delete_singly([name for name in names if self._prefix + name not in deleted])

    def _delete_in_bulk(self, keys: Sequence[str]) -> set[str]:
        """Return the keys that the service reports as deleted."""
        try:
            reply = self._client.call(
                "delete_objects", Delete={"Objects": [{"Key": key} for key in keys]}
            )
        except RequestError as error:
            if error.status not in _NO_BULK_DELETE:
                raise
            return set()
        return {entry["Key"] for entry in reply.get("Deleted", ())}

    def _delete_singly(self, names: Sequence[str]) -> None:
        """Delete on a few threads, each of which stops at its first error."""

        def delete_share(first: int) -> None:
            for name in names[first::PARALLEL_DELETES]:
                self.delete(name)

        threads = range(min(len(names), PARALLEL_DELETES))
        jobs = [Once(self._runtime, partial(delete_share, first)) for first in threads]
        for job in jobs:
            with suppress_failure(RuntimeError):  # no thread can be started, as during exit
                self._runtime.spawn(job.run)
        for job in jobs:
            job.run()  # does nothing if a thread has begun it
            job.wait()  # so that no delete is still under way when an error is raised
        for job in jobs:
            job.result()

    def hazards(self) -> builtins.list[Hazard]:
        # The settings come first, as their replies say which service this is.
        found = setting_hazards(self._client, self._prefix, is_directory=self._is_directory)
        return [*found, *service_hazards(self._client.server, looks_first=self._looks_first())]

    def close(self) -> None:
        self._client.close()


def _md5_argument(data: bytes) -> dict[str, str]:
    return {"ContentMD5": content_md5(data)}


def _raise_unless_key_is_missing(error: RequestError) -> None:
    # The status would not do, because a missing bucket is a 404 too (S3-5).
    if error.code != "NoSuchKey":
        raise error


# These are warnings, as the service may be set up well and no S3 request shows whether it is.
_WARNINGS_BY_SERVER = {
    "tigris": (
        "on Tigris a global bucket, the default, or a dual-region one is only eventually consistent"
        " across regions, so a new owner elsewhere can miss acknowledged writes; make sure that"
        " this one is multi-region or single-region"
    ),
    "seaweedfs": (
        "by default SeaweedFS acknowledges a put before it is on disk, so a power cut can lose"
        " acknowledged writes; make sure that fs.configure has set -fsync for this bucket, that"
        " this version heeds it for S3 (4.18 does not), and that the filer's store syncs"
    ),
}
_ONE_ZONE = "a directory bucket lies in one zone, and the copies are lost with it"
_VERSIONS = "the bucket keeps versions, which prune and forget cannot reach; expire them"
_TWO_STEPS = (
    "the service has no conditional put, so a put looks first, and two at once can both win;"
    " tenure loses no acknowledged write by that, but give each deployment its own prefix"
)
_FOREIGN_RULE = (
    "not checked: a lifecycle rule is not in S3's form; make sure that it removes no copies"
)


def setting_hazards(client: S3Client, prefix: str, *, is_directory: bool) -> list[Hazard]:
    """Find the hazards in the bucket's versioning and lifecycle rules."""
    found: list[Hazard] = []

    def setting(method: str) -> Any:
        try:
            return client.call(method)
        except RequestError as error:
            if not error.status:
                raise
            if error.code != "NoSuchLifecycleConfiguration":
                found.append(Hazard(f"not checked: {method} gave {error.code}", voids=False))
            return {}

    if is_directory:  # it has no versions to ask about
        found.append(Hazard(_ONE_ZONE, voids=False))
    elif setting("get_bucket_versioning").get("Status"):
        found.append(Hazard(_VERSIONS, voids=False))
    for rule in setting("get_bucket_lifecycle_configuration").get("Rules", ()):
        if "Status" not in rule:  # the SDK reads one of Google's as empty
            found.append(Hazard(_FOREIGN_RULE, voids=False))
        elif _removes_copies(rule, prefix):
            found.append(
                Hazard(
                    f"the lifecycle rule {rule.get('ID')!r} expires or archives copies, which"
                    " a dormant tenant needs however old they are; exclude this prefix"
                )
            )
    return found


def service_hazards(server: str, *, looks_first: bool) -> Iterator[Hazard]:
    """Yield the known hazards of the service whose `Server` header is `server`."""
    if looks_first:
        yield Hazard(_TWO_STEPS, voids=False)
    for name, text in _WARNINGS_BY_SERVER.items():
        if name in server.lower():
            yield Hazard(text, voids=False)


def _removes_copies(rule: dict[str, Any], prefix: str) -> bool:
    """Whether a lifecycle rule would delete or archive objects under `prefix`."""
    scope = rule.get("Filter", rule)
    scope = scope.get("And", scope)
    covered = scope.get("Prefix", "")
    overlaps = covered.startswith(prefix) or prefix.startswith(covered)
    needs_tags = "Tag" in scope or "Tags" in scope  # tenure sets none
    expires = rule.get("Expiration", {}).keys() & {"Days", "Date"}
    classes = {step.get("StorageClass") for step in rule.get("Transitions", ())}
    removes = bool(expires or classes & {"GLACIER", "DEEP_ARCHIVE"})
    return rule.get("Status") == "Enabled" and overlaps and not needs_tags and removes
