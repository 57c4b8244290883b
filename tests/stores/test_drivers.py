"""What the two SQL connections ask of their drivers, and what they make of the answers.

Each driver's way to the network is replaced. tests/servers holds both to the real servers.
"""

import re
import select
import ssl
from types import SimpleNamespace
from unittest.mock import Mock

import psycopg
import pymysql
import pytest
from psycopg import errors, pq
from psycopg.waiting import Wait

from tenure.errors import StoreUnavailableError
from tenure.stores.servers import dialects, postgresql
from tenure.stores.servers.database import DeniedError, TriggerRefusedError
from tenure.stores.servers.dialects import ALWAYS_WAITS, STILL_WAITS
from tenure.stores.servers.mysql import MAX_STUCK_COMMITS, MysqlConnection
from tenure.stores.servers.opening import DIALECTS
from tenure.stores.servers.url import parse_sql_url
from tests.interrupts import as_handler
from tests.servers.certificates import write_certificates
from tests.servers.support import everything_in

MYSQL, POSTGRESQL = "mysql://app@db/x", "postgresql://app@db/x"
DENIED = (
    "a privilege is missing at {0}://app@db/x: {1}; have an administrator run the SQL that"
    " `tenure schema {0} --grant app` prints"
)
DEFINER = (
    "its triggers run as their definer, the user who made them, who is gone or has lost a privilege"
    " ({}); have an administrator whose account will stay run the SQL that `tenure schema mysql`"
    " prints"
)


def unusable(url, reason):
    return f"the store at {url} cannot be used: {reason}"


def failing_with(text, kind=StoreUnavailableError):
    return pytest.raises(kind, match=f"^{re.escape(text)}$")


class Mysql:
    """The server behind PyMySQL's connection, and that connection's cursor."""

    def __init__(self):
        self.sessions, self.sent = [], []
        self.always_waits = self.still_waits = self.is_closed = False
        self.error = None

    def open(self, url=MYSQL):
        return MysqlConnection(parse_sql_url(url, 4))

    def accept(self, driver):
        if self.error:
            raise self.error
        self.driver = driver
        driver.server_status, driver._sock = 0, SimpleNamespace(fileno=lambda: 7, close=Mock())
        driver.cursor, driver.close = lambda: self, self.close

    def execute(self, sql, parameters):
        if self.error:
            raise self.error
        self.sent.append((sql, parameters, self.driver.use_unicode))
        self.rows = {
            "SHOW PROCESSLIST": self.sessions,
            f"SELECT {ALWAYS_WAITS}": [(self.always_waits,)],
            f"SELECT {STILL_WAITS}": [(self.still_waits,)],
        }.get(sql, [("row",)])
        return 3

    def fetchall(self):
        return self.rows

    def close(self):
        self.is_closed = True
        raise pymysql.Error("already closed")


@pytest.fixture
def mysql(monkeypatch):
    server = Mysql()
    monkeypatch.setattr(pymysql.Connection, "connect", lambda driver: server.accept(driver))
    monkeypatch.setattr(pymysql.connections, "DEFAULT_USER", "login")
    monkeypatch.delenv("MYSQL_PWD", raising=False)
    return server


@pytest.mark.spec("STORE-6", "STORE-7")
def test_mysql_is_given_each_part_of_the_url_and_a_limit_for_each_wait(mysql):
    connection = mysql.open("mysql://app:%C3%A9@db:7/x?timeout=6&socket=s")
    driver = mysql.driver

    assert (driver.host, driver.port, driver.unix_socket, driver.db) == ("db", 7, "s", "x")
    assert (driver.user, driver.password, driver.charset) == ("app", "é".encode(), "utf8mb4")
    assert driver.connect_timeout == driver._read_timeout == driver._write_timeout == 6
    assert driver.autocommit_mode is None
    assert "lock_wait_timeout = 6" in driver.init_command
    assert connection.fileno() == 7


def test_what_a_mysql_url_leaves_out_has_the_usual_default(mysql, monkeypatch):
    mysql.open("mysql:///x")
    driver = mysql.driver
    assert (driver.host, driver.port, driver.user) == ("localhost", 3306, "login")
    assert driver.password == b""

    monkeypatch.setenv("MYSQL_PWD", "hunter2")
    mysql.open()
    assert mysql.driver.password == b"hunter2"


def test_mysql_gives_text_but_for_the_list_of_sessions(mysql):
    connection = mysql.open()

    assert connection.execute("SELECT %s", ["a"]) == connection.execute("DO '%'") == ([("row",)], 3)
    assert mysql.sent[0] == ("SHOW PROCESSLIST", None, False)
    assert mysql.sent[2:] == [("SELECT %s", ("a",), True), ("DO '%'", None, True)]


@pytest.mark.spec("STORE-14")
@pytest.mark.parametrize(
    ("query", "is_required", "verifies", "checks_name"),
    [
        ("", False, ssl.CERT_NONE, False),
        ("ssl-mode=REQUIRED", True, ssl.CERT_NONE, False),
        ("ssl-mode=verify_ca&ssl-ca=ca.pem", True, ssl.CERT_REQUIRED, False),
        ("ssl-ca=ca.pem", True, ssl.CERT_REQUIRED, True),
    ],
)
def test_mysql_verifies_what_the_url_asks_for(
    mysql, tmp_path, monkeypatch, query, is_required, verifies, checks_name
):
    write_certificates(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("pymysql.VERSION", (1, 2, 0, "final"))

    mysql.open(f"{MYSQL}?{query}")

    context = mysql.driver.ctx
    assert (mysql.driver.ssl, mysql.driver._ssl_required) == (True, is_required)
    assert (context.verify_mode, context.check_hostname) == (verifies, checks_name)
    assert len(context.get_ca_certs()) == ("ssl-ca" in query)


@pytest.mark.spec("STORE-14")
def test_mysql_may_show_a_certificate_trust_the_system_or_do_without_tls(mysql, monkeypatch):
    calls = Mock()
    for method in "load_default_certs", "load_cert_chain":
        monkeypatch.setattr(ssl.SSLContext, method, getattr(calls, method))

    mysql.open(f"{MYSQL}?ssl-cert=me.pem&ssl-key=me.key")
    assert mysql.driver.ctx.protocol == ssl.PROTOCOL_TLS_CLIENT
    mysql.open(f"{MYSQL}?ssl-mode=disabled")

    calls.load_default_certs.assert_called_once_with()
    calls.load_cert_chain.assert_called_once_with("me.pem", "me.key", password="")
    assert mysql.driver.ssl is False


@pytest.mark.spec("STORE-23")
def test_mysql_takes_no_connection_beside_ten_stuck_commits(mysql):
    def session(database=b"x", age_s=4, state=b"Waiting for semi-sync ACK from replica"):
        return 1, b"app", b"host", database, b"Query", age_s, state, b"COMMIT"

    others = [session(database=b"y"), session(age_s=3), session(state=None), session(state=b"a")]
    mysql.sessions = [session()] * (MAX_STUCK_COMMITS - 1) + others
    mysql.open()
    mysql.sessions.append(session(state=b"waiting for handler commit"))

    reason = "10 commits are stuck there; check its semisynchronous replica and its disk"
    with failing_with(unusable(MYSQL, reason)):
        mysql.open()
    assert mysql.is_closed


@pytest.mark.spec("STORE-19")
@pytest.mark.parametrize("commit", ["COMMIT", "INSERT INTO tenure_copy"])
def test_a_commit_fails_if_mysql_has_stopped_waiting_for_its_replica(mysql, commit):
    mysql.open().execute(commit)
    mysql.always_waits = mysql.still_waits = True
    connection = mysql.open()
    connection.execute(commit)

    mysql.still_waits = False
    connection.execute("SELECT 1")
    mysql.driver.server_status = 1  # inside a transaction
    connection.execute("INSERT INTO tenure_copy")
    mysql.driver.server_status = 2
    reason = (
        "it has stopped waiting for its semisynchronous replica, so a failover could undo this"
        " commit; check the replica"
    )
    with failing_with(unusable(MYSQL, reason)):
        connection.execute(commit)


@pytest.mark.spec("STORE-4", "STORE-24")
@pytest.mark.parametrize(
    ("sql", "code", "reason", "blames"),
    [
        ("UPDATE tenure_lease", 1449, "no such user", "definer"),
        ("UPDATE tenure_lease", 1142, "TRIGGER denied", "definer"),
        ("UPDATE tenure_lease", 1143, "SELECT denied to 'gone'@'%'", "definer"),
        ("UPDATE tenure_lease", 1143, "SELECT denied to 'app'@'%'", "user"),
        ("UPDATE tenure_lease", 1142, "UPDATE denied", "user"),
        ("CREATE TRIGGER ON tenure_lease", 1142, "TRIGGER denied", "user"),
        ("UPDATE tenure_copy", 1143, "UPDATE denied to 'role'@'%'", "user"),
        ("UPDATE tenure_lease", 1644, "never", "trigger"),
        ("UPDATE tenure_lease", 2013, "lost", "server"),
    ],
)
def test_an_error_of_mysql_blames_the_right_party(mysql, sql, code, reason, blames):
    connection = mysql.open()
    mysql.error = pymysql.OperationalError(code, reason)
    expected = {
        "definer": (StoreUnavailableError, unusable(MYSQL, DEFINER.format(reason))),
        "user": (DeniedError, DENIED.format("mysql", reason)),
        "trigger": (TriggerRefusedError, f"a trigger at {MYSQL} refused a change ({reason})"),
        "server": (StoreUnavailableError, unusable(MYSQL, reason)),
    }

    with pytest.raises(StoreUnavailableError) as caught:
        connection.execute(sql)
    assert (caught.type, str(caught.value)) == expected[blames]


@pytest.mark.spec("STORE-13")
def test_a_failure_to_reach_mysql_is_told_in_one_line_and_chains_nothing(mysql):
    mysql.error = OSError("timed\n  out")

    with failing_with(unusable(MYSQL, "timed out")) as caught:
        mysql.open()
    assert "OSError" not in everything_in(caught.value)


@pytest.fixture
def connect(monkeypatch):
    """In the place of psycopg's, with a connection that leads straight to the server."""
    connect = Mock()
    connect.return_value.info.backend_pid = 77
    connect.return_value.prepare_threshold = None
    connect.return_value.cursor().execute().fetchall.return_value = [("row",)]
    connect.return_value.cursor().execute.reset_mock()
    monkeypatch.setattr(postgresql._TimeoutConnection, "connect", connect)
    return connect


@pytest.fixture
def driver(connect):
    return connect.return_value


def open_postgresql(url=POSTGRESQL):
    return postgresql.PostgresqlConnection(parse_sql_url(url, 4))


@pytest.mark.spec("STORE-7", "STORE-14")
def test_postgresql_is_given_only_what_the_url_holds(connect, driver):
    fixed = {
        "dbname": "x",
        "client_encoding": "utf8",
        "connect_timeout": 4,
        "autocommit": True,
        "prepare_threshold": None,
        "fallback_application_name": "tenure",
    }

    open_postgresql("postgresql:///x")
    connect.assert_called_with(**fixed)
    connection = open_postgresql("postgresql://app:secret@db:7/x?sslmode=require")
    given = {"host": "db", "port": 7, "user": "app", "password": "secret", "sslmode": "require"}
    connect.assert_called_with(**fixed, **given)
    assert (driver.timeout_s, connection.fileno()) == (4, driver.fileno())


@pytest.mark.spec("STORE-18", "STORE-22")
def test_postgresql_prepares_statements_only_on_a_direct_connection(driver):
    execute = driver.cursor().execute
    execute.return_value.fetchall.return_value = []
    open_postgresql()
    assert driver.prepare_threshold is None
    execute.assert_called_once_with(postgresql._LIMIT_IF_DIRECT, ["4s", 77], binary=True)

    execute.return_value.fetchall.return_value = [("4s",)]
    open_postgresql()
    assert (driver.prepare_threshold, driver.prepared_max) == (5, 16)


def test_postgresql_sends_statements_without_parameters_as_text(driver):
    connection, execute = open_postgresql(), driver.cursor().execute
    execute.return_value.rownumber, execute.return_value.rowcount = None, 3

    assert connection.execute("BEGIN; SET x") == ((), 3)
    execute.assert_called_with("BEGIN; SET x", None, binary=False)


@pytest.mark.spec("STORE-19")
def test_a_commit_fails_if_postgresql_warns_that_its_wait_was_cancelled(driver):
    connection = open_postgresql()
    [notify] = driver.add_notice_handler.call_args.args
    notify(SimpleNamespace(source_function="exec_stmt_raise"))
    connection.execute("COMMIT")

    notify(SimpleNamespace(source_function="SyncRepWaitForLSN"))
    reason = (
        "a commit's wait for the synchronous standby was cancelled, so a failover could undo it;"
        " check the standby"
    )
    with failing_with(unusable(POSTGRESQL, reason)):
        connection.execute("COMMIT")


@pytest.mark.spec("STORE-4", "STORE-13")
@pytest.mark.parametrize(
    ("error", "kind", "text"),
    [
        (errors.InsufficientPrivilege, DeniedError, DENIED.format("postgresql", "no")),
        (
            errors.RaiseException,
            TriggerRefusedError,
            f"a trigger at {POSTGRESQL} refused a change (no)",
        ),
        (errors.AdminShutdown, StoreUnavailableError, unusable(POSTGRESQL, "no")),
    ],
)
def test_an_error_of_postgresql_is_told_by_its_kind_and_first_line(driver, error, kind, text):
    for raised in (
        error("no"),
        error("no, in detail", info={pq.DiagnosticField.MESSAGE_PRIMARY: b"no"}),
    ):
        driver.cursor().execute.side_effect = raised
        with failing_with(text, kind) as caught:
            open_postgresql()
        assert (caught.type, caught.value.__context__) == (kind, None)
    assert driver.close.call_count == 2


@pytest.mark.spec("STORE-4")
def test_a_url_without_a_user_is_told_of_a_grant_to_any(driver):
    driver.cursor().execute.side_effect = errors.InsufficientPrivilege("no")

    with pytest.raises(DeniedError, match="--grant USER`"):
        open_postgresql("postgresql://db/x")


@pytest.mark.spec("STORE-22")
@pytest.mark.parametrize("status", [pq.TransactionStatus.ACTIVE, pq.TransactionStatus.INTRANS])
@pytest.mark.parametrize("is_safe", [False, True])
def test_closing_cancels_a_statement_if_that_cannot_hang(driver, monkeypatch, status, is_safe):
    monkeypatch.setattr(psycopg.capabilities, "has_cancel_safe", lambda: is_safe)
    driver.pgconn.transaction_status = status
    driver.cancel_safe.side_effect = errors.CancellationTimeout

    open_postgresql().close()

    cancels = is_safe and status == pq.TransactionStatus.ACTIVE
    assert [call.kwargs for call in driver.cancel_safe.mock_calls] == [{"timeout": 1}] * cancels
    driver.close.assert_called_once_with()


@pytest.mark.spec("STORE-7")
def test_an_exchange_with_postgresql_waits_for_each_event_but_not_for_ever(monkeypatch):
    def exchange():
        return (yield Wait.W), (yield Wait.R)

    poll, driver = Mock(), SimpleNamespace(fileno=lambda: 7, timeout_s=4)
    monkeypatch.setattr(select, "poll", lambda: poll)

    assert postgresql._TimeoutConnection.wait(driver, exchange()) == (Wait.W, Wait.R)
    assert [(name, *arguments) for name, arguments, _ in poll.mock_calls] == [
        ("register", 7, select.POLLOUT),
        ("poll", 4000),
        ("modify", 7, select.POLLIN),
        ("poll", 4000),
    ]
    poll.poll.return_value = []
    with failing_with("timed out after 4 s", psycopg.OperationalError):
        postgresql._TimeoutConnection.wait(driver, exchange())


@pytest.mark.spec("STORE-4", "STORE-24")
def test_a_script_is_in_the_form_that_the_servers_own_client_reads():
    assert DIALECTS["postgresql"].script(["A", "B"]) == "BEGIN;\n\nA;\n\nB;\n\nCOMMIT;\n"
    assert DIALECTS["mysql"].script(["A; B"]).split("\n\n") == [
        "DELIMITER //",
        "SET SESSION lock_wait_timeout = 1 //",
        "A; B //",
        "DELIMITER ;\n",
    ]


@pytest.mark.spec("STORE-24")
def test_a_spare_trigger_keeps_the_rule_while_one_is_made_anew():
    assert dialects._remake_trigger("t", "BODY") == (
        "CREATE TRIGGER IF NOT EXISTS t_spare BODY",
        "DROP TRIGGER IF EXISTS t",
        "CREATE TRIGGER IF NOT EXISTS t BODY",
        "DROP TRIGGER IF EXISTS t_spare",
    )


@pytest.mark.spec("STORE-26")
def test_a_semisynchronous_setting_is_sought_under_its_older_name_too():
    names = re.findall(r"'(rpl_\w+)'", dialects._semisync("wait_no_replica", "= 'OFF'"))

    assert names == ["rpl_semi_sync_source_wait_no_replica", "rpl_semi_sync_master_wait_no_slave"]


@pytest.mark.spec("STALL-3")
@pytest.mark.parametrize(
    ("connect", "url", "wrapper", "method"),
    [
        (MysqlConnection, MYSQL, pymysql.OperationalError, "pymysql.Connection.connect"),
        (MysqlConnection, f"{MYSQL}?ssl-ca=a", OSError, "ssl.SSLContext.load_verify_locations"),
        (postgresql.PostgresqlConnection, POSTGRESQL, psycopg.Error, "psycopg.Connection.connect"),
    ],
)
def test_an_interrupt_that_a_driver_has_wrapped_arrives_as_itself(
    monkeypatch, connect, url, wrapper, method
):
    def wrap(*_, **__):
        try:
            as_handler(TimeoutError())()
        except OSError as error:
            raise wrapper from error

    monkeypatch.setattr("pymysql.VERSION", (1, 2, 0, "final"))
    monkeypatch.setattr(method, wrap)
    with pytest.raises(TimeoutError):
        connect(parse_sql_url(url, 4))
