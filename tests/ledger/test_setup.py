"""A router's `setup` and `extensions` on a ledger's connections. Extensions are stand-ins here."""

import sqlite3
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

import tenure
from tenure.forking import ForkSafeConnection
from tenure.ledger import functions
from tenure.ledger.setup import ConnectionSetup
from tests.extensions import GUESTS, guests, own_code
from tests.ledger.helpers import OopsError, one, throw

pytestmark = pytest.mark.spec("SETUP-1")


class Product:
    """An aggregate, which is also a window function."""

    def __init__(self):
        self.total = 1

    def step(self, x):
        self.total *= x

    def inverse(self, x):
        self.total //= x

    def value(self):
        return self.total

    finalize = value


def every_kind(db):
    own_code(db)
    db.create_aggregate("product", 1, Product)
    db.create_window_function("sliding", 1, Product)
    db.create_function("ANY_", -1, lambda *all_: len(all_))


def use_every_kind(db):
    rows = "(select 2 as x union all select 3)"
    return (
        one(db, "select mirror('ab')"),
        one(db, "select 'a' > 'b' collate backwards"),
        one(db, f"select product(x) from {rows}"),
        one(db, f"select sum(p) from (select sliding(x) over (order by x) p from {rows})"),
        one(db, "select any_(0)"),
    )


EVERY_RESULT = "ba", 1, 6, 8, 1


def native(db):
    db.create_function("Native", 1, lambda _: "native")
    db.create_function("spread", -1, lambda *_: "native")
    db.create_function("upper", 1, lambda _: "native")
    db.create_collation("Sorted", lambda a, b: 0)


@pytest.fixture
def loads(monkeypatch):
    """Gives every connection a stand-in for loading, and lists the calls to it."""
    calls = []
    libraries = {"native": native, "writer": lambda db: db.execute("create table own (a)")}

    def enable(db, on):
        calls.append(on)

    def load(db, path):
        calls.append(path)
        if (name := Path(path).name) not in libraries:
            raise sqlite3.OperationalError("invalid ELF header")
        libraries[name](db)

    methods = {"enable_load_extension": enable, "load_extension": load}
    loading = type("Loading", (sqlite3.Connection,), methods)
    monkeypatch.setattr(sqlite3, "connect", partial(sqlite3.connect, factory=loading))
    monkeypatch.setattr("tenure.ledger.setup._LIBRARY_SUFFIX", ".so")
    for name, method in methods.items():
        monkeypatch.setattr(ForkSafeConnection, name, method, raising=False)
    return calls


@pytest.fixture
def refusal(tmp_path):
    """The error with which a router is refused, having touched nothing."""

    def refusal(**settings):
        with pytest.raises(tenure.UsageError) as caught:
            tenure.Router(tmp_path / "data", **settings)
        assert list(tmp_path.iterdir()) == []
        return caught.value

    return refusal


def test_every_kind_holds_in_transactions_and_reads(fleet):
    tenant = fleet.replica(setup=every_kind).open()

    assert tenant.run(use_every_kind) == tenant.read(use_every_kind) == EVERY_RESULT


def test_it_holds_in_migrations_and_after_a_takeover(fleet):
    fleet.replica(setup=own_code, migrations=[GUESTS]).open()

    assert fleet.take_over(setup=own_code).read(guests) == ["c", "b", "a"]


def test_it_is_called_once_for_each_real_connection(fleet):
    calls = []
    tenant = fleet.replica(setup=calls.append).open()
    for call in 2 * [tenant.run, tenant.read]:
        call(lambda db: one(db, "select 1"))

    assert [type(db) for db in calls] == 3 * [tenure.SetupConnection]  # scratch, writer, reader


def test_a_function_is_deterministic_only_if_it_says_so(fleet):
    tenant = fleet.replica(setup=every_kind).open()

    with pytest.raises(sqlite3.OperationalError, match="non-deterministic"):
        tenant.run(lambda db: db.execute("create table t (a, b as (any_(a)))"))


def test_it_may_replace_what_sqlite_has_built_in(fleet):
    def setup(db):
        db.create_function("random", 0, lambda: 4)
        db.create_collation("nocase", lambda a, b: 0)

    tenant = fleet.replica(setup=setup).open()

    assert tenant.run(lambda db: one(db, "select random() + ('a' = 'b' collate nocase)")) == 5


@pytest.mark.parametrize("method", ["run", "read"])
@pytest.mark.parametrize("own", [None, max])
def test_a_connections_own_definitions_leave_the_routers_in_place(fleet, method, own):
    call = getattr(fleet.replica(setup=every_kind).open(), method)

    def shadow(db):
        for name, narg in ("MIRROR", 1), ("product", 1), ("sliding", 1), ("any_", -1):
            db.create_function(name, narg, own)
        db.create_collation("backwards", own)

    call(shadow)

    assert call(use_every_kind) == EVERY_RESULT


def test_a_replaced_built_in_comes_back_as_the_routers(fleet):
    tenant = fleet.replica(setup=lambda db: db.create_function("lower", 1, len)).open()

    tenant.run(lambda db: db.create_function("lower", 1, str.upper))

    assert tenant.run(lambda db: one(db, "select lower('abc')")) == 3


def definition(name, narg):
    if narg is None:
        return functions.collation(name, None)
    return functions.function(name, narg, None, False)


@pytest.mark.parametrize(
    "key", [("native", 1), ("upper", 1), ("sorted", None), ("spread", 2), ("any_", 1)]
)
def test_what_could_not_be_put_back_cannot_be_replaced(loads, key):
    code = ConnectionSetup(every_kind, ["native"])

    with pytest.raises(sqlite3.NotSupportedError, match=f"router's own {key[0]} cannot"):
        code.check_replaceable(definition(*key))


@pytest.mark.parametrize(
    "key",
    [("native", 2), ("lower", 1), ("spread", None), ("spread", 3), ("any_", -1), ("mirror", 2)],
)
def test_anything_else_can(loads, key):
    def setup(db):
        every_kind(db)
        db.create_function("spread", 3, max)

    assert ConnectionSetup(setup, ["native"]).check_replaceable(definition(*key)) is None


@pytest.mark.parametrize("name", ["native", "any_"])
def test_a_refused_definition_leaves_the_routers_in_place(fleet, loads, name):
    tenant = fleet.replica(setup=every_kind, extensions=["native"]).open()

    def replace(db):
        with pytest.raises(sqlite3.NotSupportedError, match="cannot be replaced"):
            db.create_function(name, 1, abs)
        return one(db, "select native(0) || any_(0)")

    with closing(tenant.connect()) as db:
        assert replace(db) == "native1"
    assert tenant.run(replace) == tenant.read(replace) == "native1"


def test_extensions_hold_on_the_writer_and_the_readers_and_setup_comes_after(fleet, loads):
    def setup(db):
        db.create_function("upper", 1, lambda _: " setup")

    tenant = fleet.replica(setup=setup, extensions=[Path("native")]).open()

    for call in tenant.run, tenant.read:
        assert call(lambda db: one(db, "select native(1) || upper(1)")) == "native setup"


@pytest.mark.spec("SETUP-3")
def test_loading_is_on_only_while_tenure_loads(loads, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = ConnectionSetup(None, ("native.so", "/lib/native"))
    monkeypatch.chdir("/")
    with closing(sqlite3.connect(":memory:")) as db:
        assert code.apply(db) == {}

    assert loads == 2 * [True, f"{tmp_path}/native", False, True, "/lib/native", False]


@pytest.mark.spec("SETUP-3")
def test_sql_cannot_load_an_extension(fleet, loads):
    tenant = fleet.replica(extensions=["native"]).open()

    with pytest.raises(sqlite3.NotSupportedError, match="native code"):
        tenant.run(lambda db: db.execute("select load_extension('native')"))


@pytest.mark.spec("SETUP-3")
@pytest.mark.parametrize(
    ("setup", "told"),
    [
        (lambda db: db.enable_load_extension(True), "extensions=[sqlite_vec.loadable_path()]"),
        (lambda db: db.load_extension("vec0"), "extensions=[sqlite_vec.loadable_path()]"),
        (lambda db: db.execute("select 1"), "no execute, as it only defines"),
        (lambda db: setattr(db, "row_factory", sqlite3.Row), "no row_factory, as it only defines"),
    ],
)
def test_setup_is_told_what_to_do_instead(refusal, setup, told):
    assert told in str(refusal(setup=setup))


@pytest.mark.spec("SETUP-3")
def test_setup_cannot_keep_its_connection():
    kept = []
    ConnectionSetup(kept.append)

    with pytest.raises(tenure.UsageError, match="once setup has returned"):
        kept[0].create_function("late", 0, int)


async def coroutine(db):
    own_code(db)


async def async_generator(db):
    yield own_code(db)


def generator(db):
    yield own_code(db)


@pytest.mark.spec("SETUP-2")
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("setup", ["app:setup", 0, coroutine, async_generator, generator])
def test_setup_must_be_a_plain_function(refusal, setup):
    assert str(refusal(setup=setup)).startswith("setup must be a plain function")


@pytest.mark.spec("SETUP-2")
@pytest.mark.parametrize(
    ("error", "told"),
    [
        (OopsError("a password"), "OopsError"),
        *((kind("no x"), "no x") for kind in (sqlite3.Error, NameError, ImportError)),
    ],
)
def test_a_setup_that_raises_is_refused_and_no_secret_is_quoted(refusal, error, told):
    refused = refusal(setup=throw(error))

    assert (str(refused), refused.__cause__) == (f"setup failed: {told}", error)


@pytest.mark.spec("SETUP-2")
def test_a_definition_that_sqlite_refuses_is_refused(refusal):
    assert "setup failed" in str(refusal(setup=lambda db: db.create_function("f", -5, max)))


@pytest.mark.spec("SETUP-2")
@pytest.mark.parametrize("extensions", ["native", Path("native"), None, [None], [b"native"]])
def test_extensions_must_be_a_list_of_paths(refusal, extensions):
    assert "a list of paths" in str(refusal(extensions=extensions))


@pytest.mark.spec("SETUP-2", "SETUP-3")
def test_an_extension_that_does_not_load_is_refused(refusal, loads):
    told = str(refusal(extensions=["/lib/bad.so"]))

    assert told == "the extension /lib/bad.so cannot be loaded: invalid ELF header"
    assert loads == [True, "/lib/bad", False]


@pytest.mark.spec("SETUP-2")
def test_an_extension_that_writes_as_it_loads_is_refused(refusal, loads):
    assert "writes as it is loaded" in str(refusal(extensions=["writer"]))


@pytest.mark.spec("SETUP-2")
def test_a_python_that_cannot_load_extensions_is_refused(refusal, monkeypatch):
    lacking = property(throw(AttributeError()))
    monkeypatch.setattr(ForkSafeConnection, "enable_load_extension", lacking, raising=False)

    assert "this Python cannot load extensions" in str(refusal(extensions=["native"]))


@pytest.fixture
def failing():
    """While this list holds anything, the `flaky` replica's setup raises."""
    return []


@pytest.fixture
def flaky(fleet, failing):
    return fleet.replica(setup=lambda db: throw(OopsError())() if failing else own_code(db))


@pytest.mark.spec("SETUP-2")
def test_an_open_whose_setup_fails_gives_the_lease_back(fleet, flaky, failing):
    failing.append(True)

    with pytest.raises(tenure.UsageError, match="setup failed"):
        flaky.open()

    assert (fleet.row().owner, fleet.objects(), fleet.live_ledgers()) == (None, [], [])
    failing.clear()
    assert flaky.open().run(lambda db: one(db, "select mirror('ab')")) == "ba"


@pytest.mark.spec("SETUP-2")
def test_a_read_whose_setup_fails_fails_alone(flaky, failing):
    tenant = flaky.open()
    failing.append(True)

    with pytest.raises(tenure.UsageError, match="setup failed"):
        tenant.read(guests)

    tenant.run(lambda db: db.executescript(GUESTS))
    failing.clear()
    assert tenant.read(guests) == ["c", "b", "a"]
