"""S3's own ways to fail."""

import json

import pytest
from click.testing import CliRunner

import tenure
from tenure.cli import main
from tenure.errors import StoreUnavailableError
from tenure.testing import ManualRuntime, MemoryLeaseStore
from tests.servers.s3_front import CONFLICT, CUT_THE_BODY, LOSE_THE_REPLY, THROTTLE, front_of
from tests.servers.support import NEEDS_SERVERS, everything_in
from tests.servers.throwaway import HOST

pytestmark = [*NEEDS_SERVERS, pytest.mark.spec("STORE-15")]

ALICE = "t-" + "a" * 32


@pytest.fixture
def front(s3):
    with front_of(s3) as front:
        yield front


@pytest.fixture
def front_url(s3, front):
    return f"{s3.new_url()}?endpoint_url={front.endpoint}&region=us-east-1"


@pytest.fixture
def store(front_url, copies_at):
    return copies_at(front_url)


def test_objects_lie_under_their_names_and_prefixes_stay_apart(s3, copies_at):
    bucket = s3.new_bucket()
    whole, short, long = (copies_at(f"s3://{bucket}{path}") for path in ("", "/app/", "/app2"))
    short.put_if_absent("acme/a", b"1")
    long.put_if_absent("acme/b", b"2")

    assert short.list("") == ["acme/a"]
    assert whole.list("") == ["app/acme/a", "app2/acme/b"]


def test_a_put_whose_reply_is_lost_recognises_itself_but_not_another(store, front):
    front.faults = [LOSE_THE_REPLY]
    assert store.put_if_absent("a", b"mine") is True
    assert front.methods == ["PUT", "PUT", "GET"]

    front.faults = [LOSE_THE_REPLY]
    assert store.put_if_absent("a", b"another's") is False
    assert store.put_if_absent("a", b"mine") is False


@pytest.mark.parametrize("fault", [THROTTLE, CONFLICT], ids=["throttling", "conflict"])
def test_a_put_that_is_turned_away_is_tried_three_times(store, front, fault):
    front.faults = [fault] * 2
    assert store.put_if_absent("a", b"x") is True

    front.faults = [fault] * 4
    with pytest.raises(StoreUnavailableError, match=fault[1]):
        store.put_if_absent("b", b"x")
    assert len(front.faults) == 1


def test_a_listing_throttled_on_its_second_page_is_whole_or_fails(store, front, s3, front_url):
    bucket = front_url.split("/")[2]
    names = [f"{number:04d}" for number in range(1001)]
    for name in names:
        front.client.put_object(Bucket=bucket, Key=f"some/prefix/{name}", Body=b"")

    front.faults = [None, THROTTLE]
    assert store.list("") == names

    front.faults = [None, THROTTLE, THROTTLE, THROTTLE]
    with pytest.raises(StoreUnavailableError, match="SlowDown"):
        store.list("")


def test_a_download_cut_short_is_an_outage_and_not_a_damaged_copy(store, front):
    store.put_if_absent("a", b"whole")
    front.faults = [CUT_THE_BODY]

    with pytest.raises(StoreUnavailableError):
        store.get("a")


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
def test_a_store_that_ignores_conditions_loses_no_acknowledged_write(store, front):
    front.ignores_conditions = True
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
def test_tenure_check_says_that_a_store_ignores_conditions(front, front_url, tmp_path):
    front.ignores_conditions = True

    result = CliRunner().invoke(
        main, ["check", "--json", "--store", str(tmp_path), "--copies", front_url]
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
