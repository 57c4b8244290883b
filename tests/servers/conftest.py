"""One server of each kind for the whole run. A test that disturbs one puts it right again."""

import socket
from contextlib import ExitStack, closing

import pytest

from tenure.stores import open_copy_store, open_lease_store
from tests.servers.throwaway import HOST, Minio, Mysql, Postgresql, running


@pytest.fixture(scope="package")
def mysql():
    with running(Mysql) as server:
        yield server


@pytest.fixture(scope="package")
def postgresql():
    with running(Postgresql) as server:
        yield server


@pytest.fixture(scope="package")
def minio():
    with running(Minio) as server:
        yield server


@pytest.fixture
def s3(minio, monkeypatch):
    """MinIO, with the environment pointing at it."""
    minio.use(monkeypatch)
    return minio


@pytest.fixture(params=["mysql", "postgresql"])
def server(request):
    """Each SQL server in turn."""
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["mysql", "postgresql", "s3"])
def copy_server(request):
    """Each server that can hold copies in turn."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def database(server):
    return server.new_database()


@pytest.fixture
def url(server, database):
    return server.url(database)


@pytest.fixture
def dead_port():
    """A port of our own on which nothing listens."""
    with socket.socket() as reserved:
        reserved.bind((HOST, 0))
        yield reserved.getsockname()[1]


@pytest.fixture
def leases_at():
    """Opens a lease store that is closed after the test."""
    with ExitStack() as stack:
        yield lambda url, **options: stack.enter_context(closing(open_lease_store(url, **options)))


@pytest.fixture
def copies_at():
    """Opens a copy store that is closed after the test."""
    with ExitStack() as stack:
        yield lambda url: stack.enter_context(closing(open_copy_store(url)))
