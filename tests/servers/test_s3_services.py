"""Services that speak S3 in their own ways, on mocks."""

import json
import os

import pytest
from click.testing import CliRunner

import tenure
from models.defaults import ACME, ALICE
from tenure.cli import main
from tenure.errors import StoreUnavailableError
from tests.servers.s3_proxy import serving
from tests.servers.s3_services import Backblaze, Express, Google, Service
from tests.servers.support import NEEDS_SERVERS
from tests.servers.throwaway import HOST

pytestmark = NEEDS_SERVERS


def on(*kinds):
    return pytest.mark.parametrize("service", kinds, indirect=True)


@pytest.fixture(params=[Google, Backblaze, Express])
def service(request, monkeypatch):
    pytest.importorskip("boto3")
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "dummy")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, os.devnull)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("no_proxy", HOST)
    with serving(request.param()) as service:
        yield service


@pytest.fixture
def store(service, copies_at):
    return copies_at(service.url())


@pytest.mark.spec("S3-8")
def test_a_tenant_is_written_restored_and_forgotten(service, tmp_path):
    def replica():
        return tenure.Router(tmp_path, copies=service.url(), key=bytes(32), ttl=600)

    with replica() as first:
        tenant = first.open_tenant(ACME, ALICE)
        tenant.run(lambda db: db.execute("create table booking (seat)"))
        for _ in range(9):  # several pages of a listing
            tenant.run(lambda db: db.execute("insert into booking values ('12A')"))
    with replica() as second:
        tenant = second.open_tenant(ACME, ALICE)
        assert tenant.run(lambda db: db.execute("select count(*) from booking").fetchone()) == (9,)
        tenant.release()
        second.forget(ACME, ALICE)

    assert service.objects == {}


@pytest.mark.spec("S3-6", "S3-8", "S3-9")
@pytest.mark.parametrize(
    ("service", "may_fail", "warnings"),
    [
        (Google, {"racing_puts"}, ["not in S3's form", "no conditional put"]),
        (Backblaze, {"racing_puts"}, ["keeps versions", "no conditional put"]),
        (Express, set(), ["one zone"]),
    ],
    indirect=["service"],
    ids=["Google", "Backblaze", "Express"],
)
def test_tenure_check_tells_the_truth(service, may_fail, warnings, tmp_path, monkeypatch):
    monkeypatch.setattr("tenure.testing.copy_checks._LONG_LISTING", 20)  # pages are short here
    monkeypatch.setattr("tenure.testing.copy_checks.MAX_DELETES", 20)

    result = CliRunner().invoke(
        main, ["check", "--json", "--store", str(tmp_path), "--copies", service.url()]
    )

    entries = [entry for entry in json.loads(result.stdout) if entry["store"] == "copies"]
    failed = {entry["name"] for entry in entries if entry["status"] == "failed"}
    warned = [entry["detail"] for entry in entries if entry["status"] == "warning"]
    assert failed <= may_fail  # a race may happen to have one winner
    assert result.exit_code == bool(failed)
    assert all(part in text for part, text in zip(warnings, warned, strict=True))
    assert service.objects == {}


@pytest.mark.spec("S3-5")
def test_a_missing_key_may_be_deleted_but_a_missing_bucket_is_an_error(service, store, copies_at):
    store.delete("a")

    lost = copies_at(service.url(f"no-{service.bucket}"))
    for call in (lost.get, lost.list, lost.delete, lambda name: lost.put_if_absent(name, b"")):
        with pytest.raises(StoreUnavailableError, match="NoSuchBucket"):
            call("a")


@pytest.mark.spec("S3-6")
@on(Google, Backblaze)
def test_a_put_looks_first_where_it_has_no_condition(service, store):
    assert store.put_if_absent("a", b"first") is True
    service.methods.clear()

    assert [store.put_if_absent(name, b"second") for name in "ab"] == [False, True]
    assert service.methods == ["GET", "GET", "PUT"]
    assert service.objects == {"app/a": b"first", "app/b": b"second"}


@pytest.mark.spec("S3-10")
def test_many_objects_are_deleted_in_one_request_where_the_service_can(service, store):
    service.objects = {f"app/{number}": b"x" for number in range(21)}

    store.delete_many([*map(str, range(20)), "missing"])

    assert [*service.objects] == ["app/20"]
    assert service.methods.count("DELETE") == (21 if isinstance(service, Google) else 0)


@pytest.mark.spec("S3-7")
@on(Express)
def test_a_directory_bucket_lists_any_prefix(store):
    names = sorted(f"{folder}/{number}" for folder in ("a", "ab", "b") for number in range(9, 12))
    for name in names:
        store.put_if_absent(name, b"x")

    for prefix in ("", "a", "a/", "a/1", "c"):
        assert store.list(prefix) == [name for name in names if name.startswith(prefix)]


@pytest.mark.spec("S3-9")
@on(Service)
def test_a_service_with_an_unsafe_default_is_warned_of(service, store):
    assert store.hazards() == []

    for service.name, danger in [("Tigris OS", "eventually"), ("SeaweedFS 30GB 4.0", "power cut")]:
        [hazard] = store.hazards()
        assert (hazard.voids, danger in hazard.text) == (False, True)
