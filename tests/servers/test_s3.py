"""S3's own ways to fail."""

import json
import os
import shlex
from contextlib import closing

import pytest
from click.testing import CliRunner

import tenure
from tenure.cli import main
from tenure.errors import StoreUnavailableError
from tenure.stores import open_copy_store
from tenure.testing import ManualRuntime, MemoryLeaseStore
from tests.servers.s3_proxy import (
    CHANGE_THE_UPLOAD,
    CONFLICT,
    CUT_THE_BODY,
    LOSE_THE_REPLY,
    STALL_THE_BODY,
    THROTTLE,
    proxy_for,
)
from tests.servers.support import NEEDS_SERVERS, everything_in
from tests.servers.throwaway import HOST

pytestmark = [*NEEDS_SERVERS, pytest.mark.spec("STORE-15")]

ALICE = "t-" + "a" * 32


@pytest.fixture
def proxy(s3, monkeypatch):
    monkeypatch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda *_: 0)
    with proxy_for(s3) as proxy:
        yield proxy


@pytest.fixture
def proxy_url(s3, proxy):
    return f"{s3.new_url()}?endpoint_url={proxy.endpoint}&region=us-east-1"


@pytest.fixture
def store(proxy_url, copies_at):
    return copies_at(proxy_url)


def test_objects_lie_under_their_names_and_prefixes_stay_apart(s3, copies_at):
    bucket = s3.new_bucket()
    whole, short, long = (copies_at(f"s3://{bucket}{path}") for path in ("", "/app/", "/app2"))
    short.put_if_absent("acme/a", b"1")
    long.put_if_absent("acme/b", b"2")

    assert short.list("") == ["acme/a"]
    assert whole.list("") == ["app/acme/a", "app2/acme/b"]


def test_a_put_whose_reply_is_lost_recognises_itself_but_not_another(store, proxy):
    proxy.faults = [LOSE_THE_REPLY]
    assert store.put_if_absent("a", b"mine") is True
    assert proxy.methods == ["PUT", "PUT", "GET"]

    proxy.faults = [LOSE_THE_REPLY]
    assert store.put_if_absent("a", b"another's") is False
    assert store.put_if_absent("a", b"mine") is False


@pytest.mark.parametrize("fault", [THROTTLE, CONFLICT], ids=["throttling", "conflict"])
def test_a_put_that_is_turned_away_is_tried_three_times(store, proxy, fault):
    proxy.faults = [fault] * 2
    assert store.put_if_absent("a", b"x") is True

    proxy.faults = [fault] * 4
    with pytest.raises(StoreUnavailableError, match=fault[1]):
        store.put_if_absent("b", b"x")
    assert len(proxy.faults) == 1


def test_a_listing_throttled_on_its_second_page_is_whole_or_fails(store, proxy, s3, proxy_url):
    bucket = proxy_url.split("/")[2]
    names = [f"{number:04d}" for number in range(1001)]
    for name in names:
        proxy.client.put_object(Bucket=bucket, Key=f"some/prefix/{name}", Body=b"")

    proxy.faults = [None, THROTTLE]
    assert store.list("") == names

    proxy.faults = [None, THROTTLE, THROTTLE, THROTTLE]
    with pytest.raises(StoreUnavailableError, match="SlowDown"):
        store.list("")


@pytest.mark.spec("S3-1")
def test_a_put_does_not_wait_for_leave_to_send_its_body(store, proxy):
    proxy.faults = [THROTTLE]
    assert store.put_if_absent("a", b"x") is True

    assert proxy.methods == ["PUT", "PUT"]
    assert "Expect" not in proxy.last_headers


@pytest.mark.spec("S3-1")
def test_a_large_put_hears_a_refusal_that_comes_before_its_body_is_sent(s3, copies_at):
    store, data = copies_at(s3.new_url()), os.urandom(8 << 20)

    assert [store.put_if_absent("a", each) for each in (b"first", data)] == [True, False]


@pytest.mark.spec("S3-1")
def test_an_upload_that_changes_on_the_way_is_not_stored(
    proxy, proxy_url, copies_at, tmp_path, monkeypatch
):
    # As over TLS, where the signature does not cover the body.
    (tmp_path / "config").write_text("[default]\ns3 =\n  payload_signing_enabled = false\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    store = copies_at(proxy_url)
    proxy.faults = [CHANGE_THE_UPLOAD]

    with pytest.raises(StoreUnavailableError, match="BadDigest"):
        store.put_if_absent("a", b"whole")
    assert store.get("a") is None


def page(*names, token="", truncated="true", prefix="some/prefix/"):
    keys = "".join(f"<Contents><Key>{prefix}{name}</Key></Contents>" for name in names)
    more = token and f"<NextContinuationToken>{token}</NextContinuationToken>"
    body = f"<IsTruncated>{truncated}</IsTruncated>{more}{keys}"
    return f"<ListBucketResult>{body}</ListBucketResult>".encode()


LAST_PAGE = page("z", truncated="false")
BAD_LISTINGS = {
    "no_token": ([page("a")], "cut short"),
    "same_token": ([page("a", token="1"), page("b", token="2"), page(token="1")], "cut short"),
    "empty": ([b""], "no listing"),
    "web_page": ([page("a", token="1"), b"<html><p>Welcome</p></html>"], "no listing"),
    "buckets": ([b"<ListAllMyBucketsResult><Buckets/></ListAllMyBucketsResult>"], "no listing"),
    "not_xml": ([b"hunter2"] * 3, "cannot be used"),
    "strangers": ([page("a", prefix="some%2Fprefix%2F", truncated="false")], "not asked for"),
    "endless": ([page("a", token=str(n)) for n in range(4)], "no new name in 3 pages"),
}


@pytest.mark.spec("S3-2")
@pytest.mark.parametrize("case", BAD_LISTINGS)
def test_a_listing_that_may_not_be_whole_is_refused(store, proxy, monkeypatch, case):
    monkeypatch.setattr("tenure.stores.servers.s3.MAX_IDLE_PAGES", 3)
    replies, cause = BAD_LISTINGS[case]
    proxy.faults = [*replies, LAST_PAGE]

    with pytest.raises(StoreUnavailableError, match=cause) as caught:
        store.list("")
    assert "hunter2" not in everything_in(caught.value)


@pytest.mark.spec("S3-2")
@pytest.mark.parametrize("truncated", ["True", "1", ""])
def test_a_listing_follows_a_token_however_truncation_is_spelled(store, proxy, truncated):
    proxy.faults = [page("a", token="1", truncated=truncated), LAST_PAGE]

    assert store.list("") == ["a", "z"]


@pytest.mark.spec("S3-2")
def test_a_listing_goes_on_past_empty_pages(store, proxy, monkeypatch):
    monkeypatch.setattr("tenure.stores.servers.s3.MAX_IDLE_PAGES", 2)
    proxy.faults = [page(token="1"), page("a", token="2"), page(token="3"), LAST_PAGE]

    assert store.list("") == ["a", "z"]


@pytest.mark.spec("S3-3")
def test_a_download_cut_short_has_three_tries_and_is_then_an_outage(store, proxy):
    store.put_if_absent("a", b"whole")
    proxy.faults = [CUT_THE_BODY] * 2
    assert store.get("a") == b"whole"

    proxy.faults = [CUT_THE_BODY, THROTTLE, CUT_THE_BODY, CUT_THE_BODY]
    with pytest.raises(StoreUnavailableError, match="a download that broke off"):
        store.get("a")
    assert len(proxy.faults) == 1


@pytest.mark.spec("S3-3")
def test_a_download_that_stalls_is_tried_again(store, proxy, proxy_url, copies_at):
    store.put_if_absent("a", b"whole")
    proxy.faults = [STALL_THE_BODY]

    assert copies_at(f"{proxy_url}&timeout=2").get("a") == b"whole"


@pytest.fixture
def clock():
    return ManualRuntime()


@pytest.fixture(params=["credentials", "config", "process", "environment"])
def write_secret(request, s3, monkeypatch, tmp_path):
    """Puts a secret in each source of credentials in turn."""
    source, path = request.param, tmp_path / "keys"
    if source == "environment":
        return lambda secret: monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", secret)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    if source == "process":
        config = tmp_path / "config"
        config.write_text(f"[default]\ncredential_process = cat {shlex.quote(str(path))}\n")
        monkeypatch.setenv("AWS_CONFIG_FILE", str(config))
        key = {"Version": 1, "AccessKeyId": s3.access_key}
        return lambda secret: path.write_text(json.dumps({**key, "SecretAccessKey": secret}))
    variable = "AWS_CONFIG_FILE" if source == "config" else "AWS_SHARED_CREDENTIALS_FILE"
    monkeypatch.setenv(variable, str(path))
    key = f"[default]\naws_access_key_id = {s3.access_key}\n"
    return lambda secret: path.write_text(f"{key}aws_secret_access_key = {secret}\n")


@pytest.mark.spec("S3-4")
def test_a_rotated_key_is_found_and_the_endpoint_stays(s3, write_secret, monkeypatch, dead_port):
    write_secret("revoked")
    with closing(open_copy_store(s3.new_url())) as store:
        write_secret(s3.secret_key)
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{HOST}:{dead_port}")

        assert store.put_if_absent("a", b"x") is True


@pytest.mark.spec("S3-4")
@pytest.mark.parametrize("write_secret", ["credentials"], indirect=True)
def test_credentials_may_come_late_and_outlive_their_file(
    s3, proxy, proxy_url, write_secret, clock, tmp_path
):
    with closing(open_copy_store(proxy_url, runtime=clock)) as store:
        with pytest.raises(StoreUnavailableError, match="NoCredentialsError"):
            store.get("a")
        write_secret(s3.secret_key)
        clock.advance(1)
        assert store.get("a") is None

        (tmp_path / "keys").write_text("")
        clock.advance(1)
        proxy.faults = [(403, "AccessDenied")]
        with pytest.raises(StoreUnavailableError, match="AccessDenied"):
            store.get("a")
        assert store.get("a") is None


@pytest.mark.spec("S3-4")
def test_a_refusal_that_lasts_has_credentials_read_once_a_second(proxy, proxy_url, clock):
    proxy.faults = [(400, "InvalidToken")] * 9
    sent = []
    with closing(open_copy_store(proxy_url, runtime=clock)) as store:
        for pause in (0, 0.5, 0.5):
            clock.advance(pause)
            with pytest.raises(StoreUnavailableError, match="InvalidToken"):
                store.get("a")
            sent.append(len(proxy.methods))

    assert sent == [2, 3, 5]


@pytest.mark.spec("S3-4")
def test_a_put_recognises_itself_across_a_rotation(store, proxy):
    proxy.faults = [LOSE_THE_REPLY, (403, "InvalidAccessKeyId")]

    assert store.put_if_absent("a", b"mine") is True


@pytest.mark.spec("S3-5")
def test_a_404_with_no_code_is_not_a_missing_key(store, proxy):
    for call in (store.get, store.delete):
        proxy.faults = [(404, "")]
        with pytest.raises(StoreUnavailableError, match="404"):
            call("a")


@pytest.mark.spec("S3-6")
def test_a_refusal_of_something_else_does_not_end_conditional_puts(store, proxy):
    proxy.faults = [(501, "NotImplemented"), None, (501, "NotImplemented")]
    with pytest.raises(StoreUnavailableError, match="NotImplemented"):
        store.put_if_absent("a", b"x")

    assert store.put_if_absent("a", b"x") is True
    assert proxy.last_headers["If-None-Match"] == "*"


@pytest.mark.spec("S3-5")
def test_a_missing_bucket_is_not_an_empty_one(s3, copies_at):
    store = copies_at("s3://never-made")

    for call in (store.get, store.list, store.delete, lambda name: store.put_if_absent(name, b"")):
        with pytest.raises(StoreUnavailableError, match="NoSuchBucket"):
            call("a")


@pytest.mark.spec("STORE-13")
@pytest.mark.parametrize(
    ("variable", "cause"),
    [
        ("AWS_SECRET_ACCESS_KEY", "SignatureDoesNotMatch"),
        ("AWS_ENDPOINT_URL", "EndpointConnectionError"),
    ],
)
def test_no_failure_shows_a_secret(s3, copies_at, monkeypatch, dead_port, variable, cause):
    url = s3.new_url()
    monkeypatch.setenv(variable, f"http://user:hunter2@{HOST}:{dead_port}")

    with pytest.raises(StoreUnavailableError, match=cause) as caught:
        copies_at(url).get("a")
    assert "hunter2" not in everything_in(caught.value)


@pytest.mark.spec("STORE-16", "COPY-2")
def test_a_store_that_ignores_conditions_loses_no_acknowledged_write(store, proxy):
    proxy.ignores_conditions = True
    assert [store.put_if_absent("probe", data) for data in (b"1", b"2")] == [True, True]
    store_clock = ManualRuntime()
    leases = MemoryLeaseStore(store_clock)

    def replica():
        return tenure.Router(leases, copies=store, key=bytes(32), ttl=600)

    def book(seat):
        return lambda db: db.execute("insert into booking values (?)", (seat,))

    with replica() as first, replica() as second:
        old = first.open_tenant("acme", ALICE)
        old.run(lambda db: db.execute("create table booking (seat)"))
        old.run(book("before"))
        store_clock.advance(601)  # the old owner's own clock has hardly moved
        new = second.open_tenant("acme", ALICE)
        for seat in ("1", "2", "3"):  # the sequence numbers that the old owner has and will use
            new.run(book(seat))
        with pytest.raises(tenure.OutcomeUnknownError):
            old.run(book("deposed"))
    with replica() as third:
        tenant = third.open_tenant("acme", ALICE)
        seats = tenant.run(lambda db: db.execute("select seat from booking").fetchall())

    assert seats == [("before",), ("1",), ("2",), ("3",)]


@pytest.mark.spec("STORE-16", "STORE-17")
def test_tenure_check_says_that_a_store_ignores_conditions(proxy, proxy_url, tmp_path, monkeypatch):
    monkeypatch.setattr("tenure.testing.copy_checks._LONG_LISTING", 20)  # slow, and tested above
    proxy.ignores_conditions = True

    result = CliRunner().invoke(
        main, ["check", "--json", "--store", str(tmp_path), "--copies", proxy_url]
    )

    failed = {e["name"]: e["detail"] for e in json.loads(result.stdout) if e["status"] == "failed"}
    assert result.exit_code == 1
    assert list(failed) == ["conditional_put", "racing_puts"]
    assert "ignores the condition" in failed["conditional_put"]
    assert "loses no acknowledged write" in failed["conditional_put"]


@pytest.mark.spec("STORE-17")
def test_versioning_and_rules_that_expire_copies_are_reported(s3, copies_at):
    bucket, client = s3.new_bucket(), s3.client()
    store = copies_at(f"s3://{bucket}/app")
    assert store.hazards() == []
    expiring = {"Status": "Enabled", "Expiration": {"Days": 30}, "Filter": {"Prefix": ""}}
    rules = {
        "all": {},
        "one organization": {"Filter": {"Prefix": "app/acme/"}},
        "elsewhere": {"Filter": {"Prefix": "apples/"}},
        "off": {"Status": "Disabled"},
        "tagged": {"Filter": {"And": {"Prefix": "app", "Tags": [{"Key": "a", "Value": "b"}]}}},
        "markers": {"Expiration": {"ExpiredObjectDeleteMarker": True}},
    }
    client.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": "Enabled"})
    client.put_bucket_lifecycle_configuration(
        Bucket=bucket,
        LifecycleConfiguration={"Rules": [{**expiring, "ID": k, **v} for k, v in rules.items()]},
    )

    versions, *expired = store.hazards()

    assert (versions.voids, "keeps versions" in versions.text) == (False, True)
    assert [(h.voids, h.text.split("'")[1]) for h in expired] == [
        (True, "all"),
        (True, "one organization"),
    ]
