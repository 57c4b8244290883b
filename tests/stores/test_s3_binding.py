"""What the S3 binding sends through the real SDK, and what it makes of scripted replies.

The SDK's transport is replaced, so nothing is sent. tests/servers holds it to MinIO.
"""

import base64
import functools
import hashlib
import io
import os
import re
import threading
from contextlib import ExitStack, closing
from unittest.mock import Mock
from urllib.parse import parse_qs, urlsplit

import botocore.loaders
import pytest
from botocore.awsrequest import AWSResponse
from botocore.exceptions import ClientError, ReadTimeoutError
from urllib3 import HTTPResponse

from tenure.errors import StoreUnavailableError, UsageError
from tenure.runtime import is_main_thread
from tenure.stores import concurrency, open_copy_store
from tenure.stores.servers.s3 import service_hazards, setting_hazards
from tenure.stores.servers.s3_client import MAX_REQUESTS
from tenure.testing import ManualRuntime
from tests.interrupts import as_handler
from tests.servers.support import everything_in

pytestmark = pytest.mark.spec("STORE-15")

ENDPOINT = "http://127.0.0.1:1"
DIRECTORY = "bucket--use1-az4--x-s3"
LOST = ReadTimeoutError(endpoint_url="hunter2")
_one_loader = functools.cache(botocore.loaders.create_loader)  # each would parse 2 MB of JSON


def ok(body="", **headers):
    return 200, body, headers


def refusal(status, code="", **headers):
    return status, code and f"<Error><Code>{code}</Code></Error>", headers


def page(*names, token="", truncated="true"):
    keys = "".join(f"<Contents><Key>{name}</Key></Contents>" for name in names)
    more = token and f"<NextContinuationToken>{token}</NextContinuationToken>"
    return ok(f"<List><IsTruncated>{truncated}</IsTruncated>{more}{keys}</List>")


def deleted(*keys, errors=""):
    entries = "".join(f"<Deleted><Key>{key}</Key></Deleted>" for key in keys)
    return ok(f"<DeleteResult>{entries}{errors}</DeleteResult>")


CUT = ok("who", **{"Content-Length": "5"})
TAKEN = refusal(412, "PreconditionFailed")
MISSING = refusal(404, "NoSuchKey")
CONFLICT = refusal(409, "ConditionalRequestConflict")
UNKNOWN = refusal(501, "NotImplemented")
FORBIDDEN = refusal(403, "AccessDenied")
NO_RULES = refusal(404, "NoSuchLifecycleConfiguration")
SESSION = ok(
    "<Result><Credentials><AccessKeyId>a</AccessKeyId><SecretAccessKey>b</SecretAccessKey>"
    "<SessionToken>c</SessionToken><Expiration>2999-01-01T00:00:00Z</Expiration></Credentials>"
    "</Result>"
)


class Wire:
    def __init__(self, stack):
        self.clock = ManualRuntime()
        self.replies, self.requests = [], []
        self._stack = stack

    def open(self, place="bucket/app", options=""):
        url = f"s3://{place}?endpoint_url={ENDPOINT}&region=eu-west-3{options}"
        return self._stack.enter_context(closing(open_copy_store(url, runtime=self.clock)))

    def expect(self, *replies):
        assert not self.replies
        self.replies, self.requests = [*replies], []

    def send(self, request):
        self.requests.append(request)
        self.sender = threading.current_thread()
        if not self.replies or not request.url.startswith(ENDPOINT):
            pytest.fail(f"{request.method} {request.url} was not expected")
        if isinstance(reply := self.replies.pop(0), Exception):
            raise reply
        status, body, headers = reply
        raw = HTTPResponse(io.BytesIO(body.encode()), preload_content=False)
        return AWSResponse(request.url, status, headers, raw)

    def lines(self):
        return [f"{each.method} {urlsplit(each.url).path}" for each in self.requests]

    def asked(self, name):
        return [parse_qs(urlsplit(each.url).query).get(name) for each in self.requests]

    def signers(self):
        signatures = (each.headers["Authorization"].decode() for each in self.requests)
        return [re.search(r"Credential=(\w+)", each)[1] for each in signatures]


@pytest.fixture
def wire(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name in "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY":
        monkeypatch.setenv(name, "old")
    for name in "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG":
        monkeypatch.setenv(name, os.devnull)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "9")  # which must change nothing
    monkeypatch.setattr("botocore.session.create_loader", _one_loader)
    monkeypatch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda *_: 0)
    monkeypatch.setattr(concurrency, "is_main_thread", lambda: False)  # so `send` can fail a test
    with ExitStack() as stack:
        wire = Wire(stack)
        monkeypatch.setattr("botocore.httpsession.URLLib3Session.send", wire.send)
        yield wire
    assert not wire.replies


@pytest.fixture
def store(wire):
    return wire.open()


def unusable(cause):
    text = f"the store at s3://bucket/app cannot be used: {cause}"
    return pytest.raises(StoreUnavailableError, match=f"^{re.escape(text)}$")


@pytest.mark.parametrize(
    ("place", "key"), [("bucket", "a"), ("bucket/X/y/", "X/y/a"), ("bucket/app", "app/a")]
)
def test_an_object_lies_under_the_prefix(wire, place, key):
    store = wire.open(place)
    wire.expect(ok(), ok("data"), ok())

    assert (store.put_if_absent("a", b"x"), store.get("a"), store.delete("a")) == (
        True,
        b"data",
        None,
    )
    assert wire.lines() == [f"{method} /bucket/{key}" for method in ("PUT", "GET", "DELETE")]


@pytest.mark.spec("S3-1")
def test_a_put_has_its_condition_and_one_checksum_and_waits_for_no_leave(wire, store):
    wire.expect(ok(), ok())

    store.put_if_absent("a", b"x")
    store.get("a")

    put, get = wire.requests
    assert (put.body.read(), put.headers["If-None-Match"]) == (b"x", b"*")
    assert put.headers["Content-MD5"] == b"ndTkYSaMgDT1yFZOFVxnpg=="
    assert b"/eu-west-3/" in put.headers["Authorization"]
    assert not [name for name in (*put.headers, *get.headers) if re.search("Expect|checksum", name)]


@pytest.mark.spec("STORE-7", "STORE-11")
@pytest.mark.parametrize(("options", "timeout_s"), [("", 10), ("&timeout=3", 3)])
def test_each_wait_is_bounded_and_a_closed_store_sends_nothing(wire, options, timeout_s):
    store = wire.open(options=options)
    config = store._client._sdk.meta.config

    waits = config.connect_timeout, config.read_timeout, store._client._slots._timeout_s
    assert (waits, config.max_pool_connections) == ((timeout_s,) * 3, MAX_REQUESTS)
    store.close()
    with pytest.raises(StoreUnavailableError, match="at s3://bucket/app has been closed"):
        store.get("a")


def test_a_url_needs_no_options_and_a_bad_endpoint_is_refused(wire, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", ENDPOINT)
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    wire.expect(MISSING)

    with closing(open_copy_store("s3://bucket")) as store:
        assert store.get("a") is None
    with pytest.raises(UsageError, match="endpoint_url is"):
        open_copy_store("s3://bucket?endpoint_url=127.0.0.1")


@pytest.mark.parametrize(
    ("replies", "stored"),
    [
        ([TAKEN], False),
        ([LOST, TAKEN, ok("mine")], True),
        ([LOST, TAKEN, ok("another's")], False),
        ([LOST, CONFLICT, TAKEN, ok("mine")], True),
        ([LOST, FORBIDDEN, TAKEN, ok("mine")], True),
        ([FORBIDDEN, LOST, TAKEN, ok("mine")], True),
        ([FORBIDDEN, TAKEN], False),
    ],
)
def test_a_put_recognises_itself_only_if_a_reply_was_lost(wire, store, replies, stored):
    wire.expect(*replies)

    assert store.put_if_absent("a", b"mine") is stored
    assert {line.split()[1] for line in wire.lines()} == {"/bucket/app/a"}


def test_a_put_has_three_tries_against_a_conflict_and_one_against_a_refusal(wire, store):
    wire.expect(CONFLICT, CONFLICT, CONFLICT)
    with unusable("S3 answered ConditionalRequestConflict"):
        store.put_if_absent("a", b"x")
    assert wire.clock.monotonic() == pytest.approx(0.15)

    wire.expect(refusal(400, "BadDigest"))
    with unusable("S3 answered BadDigest"):
        store.put_if_absent("a", b"x")


@pytest.mark.spec("S3-6")
def test_a_put_looks_first_once_the_condition_alone_was_refused(wire, store):
    wire.expect(UNKNOWN, MISSING, UNKNOWN)
    with unusable("S3 answered NotImplemented"):
        store.put_if_absent("a", b"x")

    wire.expect(UNKNOWN, MISSING, ok())
    assert store.put_if_absent("a", b"x") is True

    wire.expect(ok(""), MISSING, ok())
    assert [store.put_if_absent(name, b"y") for name in "ab"] == [False, True]
    assert wire.lines() == ["GET /bucket/app/a", "GET /bucket/app/b", "PUT /bucket/app/b"]
    assert wire.requests[-1].body.read() == b"y"


@pytest.mark.spec("S3-6", "S3-9")
def test_google_is_known_by_its_last_reply_that_was_not_a_proxys(wire, store):
    wire.expect(ok(Server="UploadServer"), ok(), *[refusal(500, Server="proxy")] * 3)
    store.delete("a")
    store.delete("a")
    with unusable("S3 answered 500"):
        store.delete("a")

    wire.expect(ok("there"))
    assert store.put_if_absent("a", b"x") is False

    wire.expect(ok("<Versions/>"), NO_RULES)
    [(text, voids)] = store.hazards()
    assert ("no conditional put" in text, voids) == (True, False)


@pytest.mark.spec("S3-5")
@pytest.mark.parametrize("method", ["get", "delete"])
def test_only_one_code_means_a_missing_key(wire, store, method):
    wire.expect(MISSING, refusal(404, "NoSuchBucket"), refusal(404), refusal(300))

    assert getattr(store, method)("a") is None
    for code in "NoSuchBucket", "404", "300":
        with unusable(f"S3 answered {code}"):
            getattr(store, method)("a")


@pytest.mark.spec("S3-10")
def test_many_objects_are_deleted_by_one_request_with_an_md5(wire, store):
    wire.expect(deleted("app/a", "app/b"))

    store.delete_many([])
    store.delete_many(["a", "b"])

    [post] = wire.requests
    assert re.findall(b"<Key>(.*?)</Key>", post.body) == [b"app/a", b"app/b"]
    assert post.headers["Content-MD5"] == base64.b64encode(hashlib.md5(post.body).digest())
    assert not [name for name in post.headers if "checksum" in name]


@pytest.mark.spec("S3-10")
def test_a_directory_bucket_gets_a_crc_with_a_delete_of_many(wire):
    wire.expect(SESSION, deleted("a"))

    wire.open(DIRECTORY).delete_many(["a"])

    headers = wire.requests[1].headers
    assert ("x-amz-checksum-crc32" in headers, "Content-MD5" in headers) == (True, False)


@pytest.mark.spec("S3-10", "STORE-27")
def test_a_key_that_a_reply_of_200_leaves_is_deleted_singly_or_raises(wire, store):
    error = "<Error><Key>app/b</Key><Code>InternalError</Code></Error>"
    wire.expect(deleted("app/a", errors=error), refusal(404, "NoSuchBucket"))

    with unusable("S3 answered NoSuchBucket"):
        store.delete_many(["a", "b"])
    assert wire.lines() == ["POST /bucket", "DELETE /bucket/app/b"]

    wire.expect(refusal(404, "NoSuchBucket"))
    with unusable("S3 answered NoSuchBucket"):
        store.delete_many(["a", "b"])


@pytest.mark.spec("S3-10")
@pytest.mark.parametrize("reply", [refusal(400), refusal(405), UNKNOWN, ok("<html/>")])
def test_a_service_with_no_delete_of_many_gets_single_deletes(wire, store, monkeypatch, reply):
    monkeypatch.setattr("tenure.stores.servers.s3.PARALLEL_DELETES", 2)
    spawn = Mock(side_effect=RuntimeError)  # as during exit
    monkeypatch.setattr(wire.clock, "spawn", spawn)
    wire.expect(reply, ok(), MISSING, ok())

    store.delete_many(["a", "b", "c"])

    assert wire.lines()[1:] == [f"DELETE /bucket/app/{name}" for name in "acb"]
    assert [callable(*call.args) for call in spawn.call_args_list] == [True, True]


@pytest.mark.spec("S3-3")
def test_a_download_cut_short_has_three_tries(wire, store):
    wire.expect(CUT, CUT, ok("whole"), CUT, CUT, CUT)

    assert store.get("a") == b"whole"
    with unusable("S3 answered with a download that broke off"):
        store.get("a")


@pytest.mark.spec("STORE-13")
def test_an_error_of_the_sdk_is_told_only_by_its_type(wire, store):
    wire.expect(LOST, LOST, LOST)

    with unusable("ReadTimeoutError; check the endpoint and the AWS settings") as caught:
        store.hazards()
    assert "hunter2" not in everything_in(caught.value)

    with unusable("S3 answered 0"):
        store._client._translating_errors(Mock(side_effect=ClientError({}, "with no details")))


@pytest.mark.spec("S3-1")
def test_a_put_works_where_md5_is_banned_for_security(wire, store, monkeypatch):
    def md5(data, usedforsecurity=True):
        assert not usedforsecurity
        return hashlib.new("md5", data)

    monkeypatch.setattr(hashlib, "md5", md5)
    wire.expect(ok())

    assert store.put_if_absent("a", b"x") is True


@pytest.mark.spec("S3-2")
def test_a_listing_follows_each_token_past_empty_pages(wire, store, monkeypatch):
    monkeypatch.setattr("tenure.stores.servers.s3.MAX_IDLE_PAGES", 2)
    wire.expect(
        page(token="1"),
        page("app/ab", token="2", truncated="True"),
        page("app/ab", token="3"),
        page("app/aa", truncated="false"),
    )

    assert store.list("a") == ["aa", "ab"]
    assert wire.asked("continuation-token") == [None, ["1"], ["2"], ["3"]]
    assert wire.asked("prefix") == [["app/a"]] * 4


@pytest.mark.spec("S3-2")
@pytest.mark.parametrize(
    ("replies", "cause"),
    [
        ([page("app/a")], "its listing is cut short, with no new token to go on"),
        ([page("app/a", token="1")] * 2, "its listing is cut short, with no new token to go on"),
        ([ok("<html/>")], "its reply is no listing; check the endpoint"),
        ([page("app/a", "b")], "its listing holds names that were not asked for"),
        ([page("app/a", token=n) for n in "123"], "its listing gave no new name in 2 pages"),
    ],
)
def test_a_listing_that_may_not_be_whole_is_refused(wire, store, monkeypatch, replies, cause):
    monkeypatch.setattr("tenure.stores.servers.s3.MAX_IDLE_PAGES", 2)
    wire.expect(*replies)

    with unusable(cause):
        store.list("")


@pytest.mark.spec("S3-1", "S3-7", "S3-9")
def test_a_directory_bucket_is_asked_for_whole_folders_and_sent_a_crc(wire):
    store = wire.open(f"{DIRECTORY}/app")
    wire.expect(SESSION, page("app/a/b1", "app/a/c", truncated="false"), ok(), NO_RULES)

    assert store.list("a/b") == ["a/b1"]
    store.put_if_absent("a", b"x")
    [(text, voids)] = store.hazards()

    assert wire.asked("prefix")[1] == ["app/a/"]
    put = wire.requests[2].headers
    assert (put["x-amz-checksum-crc32"], "Content-MD5" in put) == (b"jNwWgw==", False)
    assert put["x-amz-sdk-checksum-algorithm"] == b"CRC32"
    assert ("one zone" in text, voids) == (True, False)


@pytest.mark.spec("S3-4")
@pytest.mark.parametrize("refused", [FORBIDDEN, refusal(401), refusal(400, "InvalidToken")])
def test_a_refused_request_is_sent_again_with_the_new_key(wire, store, monkeypatch, refused):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "new")
    wire.expect(refused, ok("data"))

    assert store.get("a") == b"data"
    assert wire.signers() == ["old", "new"]


@pytest.mark.spec("S3-4")
def test_credentials_are_read_once_a_second_and_once_for_callers_refused_together(wire, store):
    for pause_s, tries in (0, 2), (0.5, 1), (0.5, 2):
        wire.clock.advance(pause_s)
        wire.expect(*[FORBIDDEN] * tries)
        with unusable("S3 answered AccessDenied"):
            store.get("a")

    wire.clock.advance(1)
    credentials = store._client._credentials
    current = credentials.current
    assert credentials.replace(object()) is True
    assert credentials.current is current


@pytest.mark.spec("S3-4")
def test_credentials_may_come_late_and_outlive_their_source(wire, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    store = wire.open()
    with unusable("NoCredentialsError; check the endpoint and the AWS settings"):
        store.get("a")

    wire.expect(ok(), FORBIDDEN, ok())
    wire.clock.advance(1)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "late")
    store.get("a")
    wire.clock.advance(1)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with unusable("S3 answered AccessDenied"):
        store.get("a")
    store.get("a")
    assert wire.signers() == ["late"] * 3


@pytest.mark.spec("S3-4")
def test_credentials_are_sought_in_the_region_of_the_url(wire, monkeypatch):
    regions = []
    monkeypatch.setattr("boto3.Session.get_credentials", lambda s: regions.append(s.region_name))

    wire.open()

    assert regions == ["eu-west-3"]


@pytest.mark.spec("STORE-17", "S3-9")
def test_versions_settings_that_cannot_be_read_and_unsafe_services_are_warned_of(wire, store):
    rule = "<ID>old</ID><Status>Enabled</Status><Expiration><Days>1</Days></Expiration>"
    rules = f"<Rule><Action/></Rule><Rule>{rule}<Prefix>app/a</Prefix></Rule>"
    wire.expect(ok("<V><Status>Enabled</Status></V>"), ok(f"<L>{rules}</L>", Server="Tigris OS"))

    versions, foreign, expiry, service = store.hazards()

    assert [versions.voids, foreign.voids, service.voids] == [False] * 3
    assert "keeps versions" in versions.text
    assert "not in S3's form" in foreign.text
    assert "on Tigris" in service.text
    assert expiry == (
        "the lifecycle rule 'old' expires or archives copies, which a dormant tenant needs however"
        " old they are; exclude this prefix",
        True,
    )

    wire.expect(refusal(405, "MethodNotAllowed", Server="AmazonS3"), NO_RULES)
    assert store.hazards() == [("not checked: get_bucket_versioning gave MethodNotAllowed", False)]
    assert "power cut" in next(service_hazards("SeaweedFS 30GB", looks_first=False)).text


@pytest.mark.spec("STORE-17")
@pytest.mark.parametrize(
    ("differences", "removes"),
    [
        ({}, True),
        ({"Status": "Disabled"}, False),
        ({"Prefix": "apples/"}, False),
        ({"Filter": {"Prefix": "a"}}, True),
        ({"Filter": {"Prefix": "app/acme/"}}, True),
        ({"Filter": {"Prefix": "apples/"}}, False),
        ({"Filter": {"Tag": {}}}, False),
        ({"Filter": {"And": {"Prefix": "app", "Tags": [{}]}}}, False),
        ({"Expiration": {"Date": 1}}, True),
        ({"Expiration": {"ExpiredObjectDeleteMarker": True}}, False),
        ({"Expiration": None, "Transitions": [{"StorageClass": "GLACIER"}]}, True),
        ({"Expiration": None, "Transitions": [{"StorageClass": "DEEP_ARCHIVE"}]}, True),
        ({"Expiration": None, "Transitions": [{"StorageClass": "GLACIER_IR"}]}, False),
    ],
)
def test_a_rule_is_reported_if_it_takes_copies_away(differences, removes):
    rule = {"Status": "Enabled", "Expiration": {"Days": 30}, **differences}

    class Client:
        def call(self, _):
            return {"Rules": [{name: value for name, value in rule.items() if value}]}

    assert len(setting_hazards(Client(), "app/", is_directory=False)) == removes


@pytest.mark.spec("STALL-3")
def test_no_signal_handler_can_run_inside_the_sdk(wire, store, monkeypatch):
    monkeypatch.setattr(concurrency, "is_main_thread", is_main_thread)
    wire.expect(ok("whole"))

    assert store.get("a") == b"whole"
    assert wire.sender is not threading.main_thread()


@pytest.mark.spec("STALL-3")
@pytest.mark.parametrize("where", ["the request", "the download"])
def test_with_no_worker_an_interrupt_is_not_retried(wire, store, monkeypatch, where):
    tries = []

    def time_out(*_, **__):
        tries.append(where)
        try:
            as_handler(TimeoutError())()
        except TimeoutError as error:
            raise ReadTimeoutError(endpoint_url=ENDPOINT) from error

    if where == "the request":
        monkeypatch.setattr("botocore.httpsession.URLLib3Session.send", time_out)
    else:
        wire.expect(ok("whole"))
        monkeypatch.setattr("botocore.response.StreamingBody.read", time_out)
    with pytest.raises(TimeoutError):
        store.get("a")
    assert tries == [where]


@pytest.mark.spec("STALL-3")
def test_an_interrupt_as_the_client_is_made_arrives_as_itself(wire, monkeypatch):
    monkeypatch.setattr("botocore.session.get_session", as_handler(TimeoutError()))

    with pytest.raises(TimeoutError):
        wire.open()
