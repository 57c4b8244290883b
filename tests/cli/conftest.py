import os

import pytest

from tests.cli.calls import sql


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    """The folder in TENURE_STORE. It does not exist yet."""
    for name in [name for name in os.environ if name.startswith("TENURE_")]:
        monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TENURE_STORE", str(tmp_path / "data"))
    return tmp_path / "data"


@pytest.fixture
def shop():
    """TENANT, with one booking."""
    sql("create table booking (seat text primary key); insert into booking values ('12A')")
