import sqlite3
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from alembic.config import Config
from sqlalchemy import MetaData

import tenure
from models.defaults import ACME, ALICE
from tenure.alembic import load_migrations

TABLES = """
op.create_table("trip", sa.Column("id", sa.Integer, primary_key=True), sa.Column("note", sa.Text))
op.execute("create table seat (trip integer references trip on delete cascade)")
op.execute("insert into trip values (1, 'x')")
op.execute("insert into seat values (1)")
"""
REBUILD = """
with op.batch_alter_table("trip", recreate="always") as trip:
    trip.drop_column("note")
"""
VERSION = "select version_num from alembic_version"
NAMES = (
    "select name from sqlite_master where type = 'table' and name not like 'alembic%' order by 1"
)


class AlembicFolder:
    def __init__(self, path):
        self.path = path
        (path / "versions").mkdir(parents=True)

    def add(self, revision, parent, body=None):
        body = body or f"op.execute('create table {revision} (x)')"
        (self.path / "versions" / f"{revision}.py").write_text(
            "import time\nimport sqlalchemy as sa\nfrom alembic import context, op\n"
            f"revision, down_revision = {revision!r}, {parent!r}\n"
            f"def upgrade():\n{textwrap.indent(body, '    ')}\n"
        )

    def load(self, **options):
        return load_migrations(self.path, **options)


@pytest.fixture
def folder(tmp_path):
    """With one revision, `first`."""
    folder = AlembicFolder(tmp_path / "schema")
    folder.add("first", None, TABLES)
    return folder


@pytest.fixture
def ask(fleet):
    """Open the tenant with these migrations, read one column, and hand it off."""

    def ask(migrations, sql):
        with fleet.replica(migrations=migrations) as replica:
            return replica.open().run(lambda db: [value for (value,) in db.execute(sql)])

    return ask


def import_managed_database(replica, path, revision):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(f"""
            create table trip (id integer primary key, note text);
            create table alembic_version (version_num varchar(32) primary key);
            insert into alembic_version values ('{revision}');""")
    replica.import_ledger(ACME, ALICE, path)


@pytest.mark.spec("ORM-9")
def test_each_revision_runs_once_and_a_newer_ledger_opens_as_it_is(folder, ask):
    old = folder.load()
    assert ask(old, VERSION) == ["first"]

    folder.add("second", "first")
    folder.add("a_third", "second", "assert not context.is_offline_mode()")

    assert ask(folder.load(), "pragma user_version") == [3]
    assert ask(old, VERSION) == ["a_third"]
    assert ask(old, NAMES) == ["seat", "second", "trip"]


@pytest.mark.spec("ORM-9")
def test_a_database_that_alembic_managed_is_adopted(folder, ask, replica, tmp_path):
    folder.add("second", "first")
    folder.add("third", "second")
    import_managed_database(replica, tmp_path / "old.db", "second")

    assert ask(folder.load(), NAMES) == ["third", "trip"]
    assert ask([], VERSION) == ["third"]


@pytest.mark.spec("ORM-9")
def test_a_config_and_the_options_of_env_py_are_taken(folder, ask):
    config = Config()
    config.set_main_option("script_location", str(folder.path))
    metadata = MetaData(naming_convention={"pk": "pk_%(table_name)s"})
    migrations = load_migrations(config, version_table="history", target_metadata=metadata)

    assert ask(migrations, "select * from history") == ["first"]
    assert ask([], "select name from sqlite_master where sql like '%pk_trip%'") == ["trip"]


@pytest.mark.spec("ORM-16")
def test_a_database_with_a_user_version_of_its_own_is_reported(folder, ask, caplog):
    ask([], "pragma user_version = 10200")

    assert ask(folder.load(), NAMES) == []
    assert "is not migrated: its user_version is 10200" in caplog.text


@pytest.mark.spec("ORM-15")
def test_an_old_orphan_survives_a_batch_migration(fleet, folder, ask):
    with fleet.replica(migrations=folder.load(), foreign_keys=False) as replica:
        replica.open().run(lambda db: db.execute("insert into seat (rowid, trip) values (9, 7)"))
    body = "with op.batch_alter_table('seat', recreate='always') as seat:\n"
    folder.add("second", "first", body + "    seat.add_column(sa.Column('name', sa.Text))")

    assert ask(folder.load(), "select rowid from pragma_foreign_key_check") == [2]


@pytest.mark.spec("ORM-10")
def test_a_ledger_from_another_history_is_refused(folder, ask, replica, tmp_path):
    import_managed_database(replica, tmp_path / "old.db", "foreign")

    with pytest.raises(tenure.MigrationError, match="another history"):
        ask(folder.load(), NAMES)


@pytest.mark.spec("ORM-10")
@pytest.mark.parametrize(("had", "lacked"), [("east", "west"), ("west", "east")])
def test_branches_are_refused_until_they_are_merged(folder, ask, had, lacked):
    folder.add(had, "first")
    ask(folder.load(), NAMES)
    folder.add(lacked, "first", "raise KeyError")
    with pytest.raises(tenure.UsageError, match=r"east, west .* merge"):
        folder.load()

    folder.add("both", ("east", "west"))
    with pytest.raises(tenure.MigrationError, match=f"revision {lacked}.*: KeyError"):
        ask(folder.load(), NAMES)
    folder.add(lacked, "first")

    assert ask(folder.load(), NAMES) == ["both", "east", "seat", "trip", "west"]
    assert ask([], VERSION) == ["both"]


@pytest.mark.spec("ORM-10")
@pytest.mark.parametrize("wrong", ["missing", "versions"])
def test_a_wrong_folder_is_refused(folder, wrong):
    with pytest.raises(tenure.UsageError, match=wrong):
        load_migrations(folder.path / wrong)


@pytest.mark.spec("ORM-11")
def test_a_batch_migration_keeps_child_rows(folder, ask):
    ask(folder.load(), NAMES)
    folder.add("second", "first", REBUILD)

    assert ask(folder.load(), "select trip from seat") == [1]
    assert ask([], "select name from pragma_table_info('trip')") == ["id"]


@pytest.mark.spec("ORM-11")
@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("op.drop_table('nowhere')", "no such table: nowhere"),
        ("op.get_bind().commit()\nraise KeyError('a row')", "KeyError; nothing"),
        ("with op.get_context().autocommit_block(): pass", "ArgumentError"),
    ],
)
def test_a_failed_revision_changes_nothing_and_is_named(fleet, folder, ask, body, cause):
    ask(folder.load(), NAMES)
    folder.add("second", "first")
    folder.add("broken", "second", body)

    with pytest.raises(tenure.MigrationError, match=f"revision broken.*{cause}") as raised:
        fleet.replica(migrations=folder.load()).open()

    assert raised.value.step == 3
    assert fleet.row().owner is None
    assert ask([], NAMES) == ["seat", "trip"]
    assert ask([], VERSION) == ["first"]


@pytest.mark.spec("ORM-12")
@pytest.mark.realtime
def test_tenants_migrate_on_many_threads_at_once(folder, tmp_path):
    folder.add("second", "first", "time.sleep(0.02)\nop.execute('insert into seat values (1)')")
    start = threading.Barrier(4)

    def count_seats(digit):
        start.wait()
        tenant = router.open_tenant(ACME, f"t-{digit * 32}")
        return tenant.run(lambda db: db.execute("select count(*) from seat").fetchone()[0])

    router = tenure.Router(tmp_path / "data", migrations=folder.load())
    with router, ThreadPoolExecutor(4) as threads:
        assert list(threads.map(count_seats, "1234")) == [2] * 4
