"""The SQL of PostgreSQL and of MySQL: tables, triggers, statements and dangerous settings.

It is kept apart from the connections, because `tenure schema` prints it with no driver installed.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from tenure.stores.hazards import Hazard
from tenure.stores.rows import COLUMNS, FORMAT

StorePart = Literal["leases", "copies"]
"""One database can hold both stores. Each has its own tables, made on its first use."""


@dataclass(frozen=True, slots=True)
class SqlDialect:
    """All the SQL that differs between servers."""

    now_ms: str
    """An expression for the clock, in UTC, read no earlier than its statement starts."""
    is_standby: str
    """An expression that is true where reads may be stale."""
    has_standby: str
    """An expression that is true if commits wait for a standby, but false for a known reader."""
    begin: str
    """Starts a durable READ COMMITTED transaction. It is formatted with `url`."""
    commit: Sequence[str]
    lock_leases: str
    """Locks the rows `{values}`, which are names, inserting blank ones where there are none."""
    write_leases: str
    """Overwrites the rows `{values}`, which exist."""
    put_copy: str
    """Changes one row, or none if the name is taken. It is durable outside a transaction too."""
    find_meta: str
    """Gives a row if `tenure_meta` exists."""
    lock_schema: str
    """Locks out others who create tables, at least until the commit and at most until we close."""
    schema: Mapping[StorePart, Sequence[str]]
    """Statements that are safe to repeat. The last marks the part as ready in `tenure_meta`."""
    repairs: Mapping[StorePart, Sequence[str]]
    """What else an administrator runs, after `schema`, to mend a part that may be in use."""
    grants: Mapping[StorePart, Sequence[str]]
    """What `{user}` needs once the schema is there."""
    script: Callable[[Sequence[str]], str]
    """Joins statements into a script for the server's own command-line client."""
    hazards: Mapping[str, Hazard]
    """Conditions, in SQL, and what it means if one is true."""


# PostgreSQL 14 and newer.

_POSTGRESQL_META = (
    """CREATE TABLE IF NOT EXISTS tenure_meta (
    name text COLLATE "C" PRIMARY KEY,
    value text NOT NULL
)""",
    f"""INSERT INTO tenure_meta
    VALUES ('format', '{FORMAT}'), ('id', replace(gen_random_uuid()::text, '-', ''))
    ON CONFLICT DO NOTHING""",
)
_POSTGRESQL_LEASES = (
    """CREATE TABLE IF NOT EXISTS tenure_lease (
    name text COLLATE "C" PRIMARY KEY,
    epoch bigint NOT NULL DEFAULT 0,
    owner text COLLATE "C",
    address text,
    expires_ms bigint NOT NULL DEFAULT 0,
    floor bigint NOT NULL DEFAULT 0,
    watermark_epoch bigint NOT NULL DEFAULT 0,
    watermark_sequence bigint NOT NULL DEFAULT 0
)""",
    """CREATE OR REPLACE FUNCTION tenure_guard() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF TG_OP IN ('DELETE', 'TRUNCATE') THEN
        RAISE 'tenure: a lease is never deleted';
    ELSIF TG_OP = 'INSERT' THEN
        IF NEW.epoch <> 0 OR NEW.owner IS NOT NULL THEN
            RAISE 'tenure: a lease starts blank';
        END IF;
    ELSIF NEW.name <> OLD.name THEN
        RAISE 'tenure: a lease is never renamed';
    ELSIF NEW.epoch NOT IN (OLD.epoch, OLD.epoch + 1) THEN
        RAISE 'tenure: an epoch never goes back or skips';
    ELSIF NEW.epoch = OLD.epoch AND NEW.owner IS NOT NULL
            AND NEW.owner IS DISTINCT FROM OLD.owner THEN
        RAISE 'tenure: an epoch has one owner';
    ELSIF NEW.floor < OLD.floor THEN
        RAISE 'tenure: the floor never falls';
    ELSIF (NEW.watermark_epoch, NEW.watermark_sequence)
            < (OLD.watermark_epoch, OLD.watermark_sequence) THEN
        RAISE 'tenure: the watermark never falls';
    END IF;
    RETURN NULL;
END $$""",
    # The trigger is AFTER, because BEFORE also fires for an insert that turns into an update.
    """CREATE OR REPLACE TRIGGER tenure_lease_change
    AFTER INSERT OR UPDATE OR DELETE ON tenure_lease
    FOR EACH ROW EXECUTE FUNCTION tenure_guard()""",
    """CREATE OR REPLACE TRIGGER tenure_lease_truncate
    BEFORE TRUNCATE ON tenure_lease EXECUTE FUNCTION tenure_guard()""",
    "INSERT INTO tenure_meta VALUES ('leases', 'ready') ON CONFLICT DO NOTHING",
)
_POSTGRESQL_COPIES = (
    """CREATE TABLE IF NOT EXISTS tenure_copy (
    name text COLLATE "C" PRIMARY KEY,
    data bytea NOT NULL
)""",
    "INSERT INTO tenure_meta VALUES ('copies', 'ready') ON CONFLICT DO NOTHING",
)
_POSTGRESQL_GRANT_META = 'GRANT SELECT ON tenure_meta TO "{user}"'
_POSTGRESQL_ASSIGN = ", ".join(
    f"{column} = excluded.{column}" for column in COLUMNS.split(", ")[1:]
)

# This makes the transaction's commit wait for the disk and for any synchronous standby. If that
# wait is cut short, a warning is the only sign, so it also makes the server send warnings.
_BE_DURABLE = """concat(set_config('client_min_messages', 'warning', true),
    set_config('synchronous_commit', CASE current_setting('synchronous_commit')
        WHEN 'remote_apply' THEN 'remote_apply' ELSE 'on' END, true))"""
_OUR_TABLES = """SELECT FROM pg_class AS ours WHERE pg_table_is_visible(ours.oid)
    AND relname IN ('tenure_meta', 'tenure_lease', 'tenure_copy')"""
# Supabase's web API acts as these roles. Role 0 is PUBLIC, which stands for everybody.
_PUBLIC_ROLES = """SELECT oid, rolname FROM pg_roles WHERE rolname IN ('anon', 'authenticated')
    UNION ALL SELECT 0, 'public'"""
_IS_EXPOSED = f"""EXISTS ({_OUR_TABLES} AND EXISTS (SELECT FROM ({_PUBLIC_ROLES}) AS stranger
    WHERE (has_any_column_privilege(rolname, ours.oid, 'SELECT, INSERT, UPDATE')
            OR has_table_privilege(rolname, ours.oid, 'DELETE'))
        AND (NOT relrowsecurity OR EXISTS (SELECT FROM pg_policy
            WHERE polrelid = ours.oid AND polroles && ARRAY[0, stranger.oid]::oid[]))))"""


def _postgresql_script(statements: Sequence[str]) -> str:
    """Use one transaction, as psql goes on after an error and would mark a part as ready."""
    return "\n".join(f"{sql};\n" for sql in ("BEGIN", *statements, "COMMIT"))


POSTGRESQL = SqlDialect(
    # now() would be the time at which the transaction began, before it waited for the lock.
    now_ms="floor(extract(epoch FROM clock_timestamp()) * 1000)::bigint",
    is_standby="pg_is_in_recovery()",
    has_standby="""current_setting('synchronous_standby_names') <> ''
        AND current_setting('transaction_read_only') = 'off'
        AND has_any_column_privilege('tenure_copy', 'INSERT')""",
    # No setting outlives its transaction, as a pooler may pass the session to somebody else.
    begin=f"""BEGIN ISOLATION LEVEL READ COMMITTED;
        SET LOCAL lock_timeout = '{{url.timeout_s}}s';
        SET LOCAL idle_in_transaction_session_timeout = '{{url.eviction_s}}s';
        SET LOCAL tcp_user_timeout = '{{url.eviction_s}}s';
        SELECT {_BE_DURABLE}""",
    commit=("COMMIT",),
    # A conflicting row is locked even though the condition leaves it unchanged.
    lock_leases="""INSERT INTO tenure_lease (name) VALUES {values}
        ON CONFLICT (name) DO UPDATE SET epoch = tenure_lease.epoch WHERE false""",
    write_leases=f"""INSERT INTO tenure_lease ({COLUMNS}) VALUES {{values}}
        ON CONFLICT (name) DO UPDATE SET {_POSTGRESQL_ASSIGN}""",
    put_copy=f"INSERT INTO tenure_copy SELECT %s, %s FROM {_BE_DURABLE} ON CONFLICT DO NOTHING",
    # to_regclass would answer from a cache that a wait for the schema's lock does not refresh.
    find_meta="SELECT 1 FROM pg_class WHERE relname = 'tenure_meta' AND pg_table_is_visible(oid)",
    lock_schema=f"SELECT pg_advisory_xact_lock({int.from_bytes(b'tenure')})",
    schema={
        "leases": _POSTGRESQL_META + _POSTGRESQL_LEASES,
        "copies": _POSTGRESQL_META + _POSTGRESQL_COPIES,
    },
    repairs={"leases": (), "copies": ()},
    grants={
        "leases": (
            _POSTGRESQL_GRANT_META,
            'GRANT SELECT, INSERT, UPDATE ON tenure_lease TO "{user}"',
        ),
        "copies": (
            _POSTGRESQL_GRANT_META,
            'GRANT SELECT, INSERT, DELETE ON tenure_copy TO "{user}"',
        ),
    },
    script=_postgresql_script,
    hazards={
        "current_setting('fsync') = 'off'": Hazard(
            "fsync is off, so a power cut can lose commits; turn it on"
        ),
        "current_setting('full_page_writes') = 'off'": Hazard(
            "full_page_writes is off, so a power cut can damage tables unless the storage never"
            " tears a page",
            voids=False,
        ),
        f"EXISTS ({_OUR_TABLES} AND relpersistence = 'u')": Hazard(
            "a table of tenure's is unlogged, so a crash empties it; ALTER TABLE ... SET LOGGED"
        ),
        """current_setting('synchronous_standby_names') = ''
            AND EXISTS (SELECT FROM pg_stat_replication)""": Hazard(
            "replication is asynchronous, so promoting a standby can lose commits; set"
            " synchronous_standby_names before relying on a failover",
            voids=False,
        ),
        _IS_EXPOSED: Hazard(
            "a table of tenure's is open to PUBLIC, anon or authenticated, so on Supabase anybody"
            " with the public key may reach it; REVOKE ALL on tenure's tables from those roles",
            voids=False,
        ),
    },
)


# MySQL 8.0.29 and newer.

# Names and owners must compare exactly, and even utf8mb4_bin would ignore trailing spaces.
_TABLE = "ENGINE = InnoDB CHARACTER SET utf8mb4 COLLATE utf8mb4_0900_bin"
_REFUSE = "SIGNAL SQLSTATE '45000' SET MESSAGE_TEXT ="

_TRIGGERS = {
    # The trigger is AFTER, because BEFORE also fires for an insert that turns into an update.
    "tenure_lease_insert": f"""AFTER INSERT ON tenure_lease FOR EACH ROW
IF NEW.epoch <> 0 OR NEW.owner IS NOT NULL THEN
    {_REFUSE} 'tenure: a lease starts blank';
END IF""",
    "tenure_lease_update": f"""BEFORE UPDATE ON tenure_lease FOR EACH ROW
IF NEW.name <> OLD.name THEN
    {_REFUSE} 'tenure: a lease is never renamed';
ELSEIF NEW.epoch NOT IN (OLD.epoch, OLD.epoch + 1) THEN
    {_REFUSE} 'tenure: an epoch never goes back or skips';
ELSEIF NEW.epoch = OLD.epoch AND NEW.owner IS NOT NULL AND NOT (NEW.owner <=> OLD.owner) THEN
    {_REFUSE} 'tenure: an epoch has one owner';
ELSEIF NEW.floor < OLD.floor THEN
    {_REFUSE} 'tenure: the floor never falls';
ELSEIF (NEW.watermark_epoch, NEW.watermark_sequence)
        < (OLD.watermark_epoch, OLD.watermark_sequence) THEN
    {_REFUSE} 'tenure: the watermark never falls';
END IF""",
    "tenure_lease_delete": f"""BEFORE DELETE ON tenure_lease FOR EACH ROW
{_REFUSE} 'tenure: a lease is never deleted'""",
}


def _create_trigger(name: str, body: str) -> str:
    return f"CREATE TRIGGER IF NOT EXISTS {name} {body}"


def _remake_trigger(name: str, body: str) -> Sequence[str]:
    """Statements that make a trigger anew, so that it runs as the current user (STORE-24).

    A MySQL trigger runs as whoever made it. A spare enforces the rule while the trigger is gone.
    """
    return (
        _create_trigger(f"{name}_spare", body),
        f"DROP TRIGGER IF EXISTS {name}",
        _create_trigger(name, body),
        f"DROP TRIGGER IF EXISTS {name}_spare",
    )


def _semisync(setting: str, condition: str) -> str:
    """SQL that is true if this setting of semisynchronous replication meets `condition`.

    The variables exist only if the plugin is loaded, and its older version has other names for
    them.
    """
    return f"""EXISTS (SELECT 1 FROM performance_schema.global_variables
        WHERE variable_name IN ('rpl_semi_sync_source_{setting}',
            'rpl_semi_sync_master_{setting.replace("replica", "slave")}')
        AND variable_value {condition})"""


_IS_SEMISYNC = _semisync("enabled", "= 'ON'")
_GIVES_UP_IN_A_DAY = _semisync("timeout", f"< {24 * 60 * 60 * 1000}")
_GIVES_UP_AT_ONCE = _semisync("wait_no_replica", "= 'OFF'")
_GIVES_UP = f"({_GIVES_UP_IN_A_DAY} OR {_GIVES_UP_AT_ONCE})"
ALWAYS_WAITS = f"{_IS_SEMISYNC} AND NOT {_GIVES_UP}"
"""The server is set to acknowledge no commit before a replica has it."""
STILL_WAITS = """EXISTS (SELECT 1 FROM performance_schema.global_status WHERE variable_value = 'ON'
    AND variable_name IN ('Rpl_semi_sync_source_status', 'Rpl_semi_sync_master_status'))"""
"""The server has not given up on its replica: commits wait for it at this moment."""

_MYSQL_META = (
    f"""CREATE TABLE IF NOT EXISTS tenure_meta (
    name VARCHAR(255) PRIMARY KEY,
    value VARCHAR(255) NOT NULL
) {_TABLE}""",
    f"""INSERT INTO tenure_meta VALUES ('format', '{FORMAT}'), ('id', LOWER(HEX(RANDOM_BYTES(16))))
    ON DUPLICATE KEY UPDATE name = name""",
)
_MYSQL_LEASES = (
    f"""CREATE TABLE IF NOT EXISTS tenure_lease (
    name VARCHAR(255) PRIMARY KEY,
    epoch BIGINT NOT NULL DEFAULT 0,
    owner VARCHAR(255),
    address VARCHAR(1024),
    expires_ms BIGINT NOT NULL DEFAULT 0,
    floor BIGINT NOT NULL DEFAULT 0,
    watermark_epoch BIGINT NOT NULL DEFAULT 0,
    watermark_sequence BIGINT NOT NULL DEFAULT 0
) {_TABLE}""",
    f"""CREATE TABLE IF NOT EXISTS tenure_anchor (
    name VARCHAR(255) PRIMARY KEY,
    FOREIGN KEY (name) REFERENCES tenure_lease (name)
) {_TABLE} COMMENT 'Stays empty. Its foreign key stops TRUNCATE, which fires no trigger.'""",
    *(_create_trigger(name, body) for name, body in _TRIGGERS.items()),
    "INSERT INTO tenure_meta VALUES ('leases', 'ready') ON DUPLICATE KEY UPDATE name = name",
)
_MYSQL_COPIES = (
    f"""CREATE TABLE IF NOT EXISTS tenure_copy (
    name VARCHAR(255) PRIMARY KEY,
    data MEDIUMBLOB NOT NULL
) {_TABLE}""",
    "INSERT INTO tenure_meta VALUES ('copies', 'ready') ON DUPLICATE KEY UPDATE name = name",
)
_MYSQL_GRANT_META = "GRANT SELECT ON tenure_meta TO '{user}'"
_MYSQL_ASSIGN = ", ".join(f"{column} = given.{column}" for column in COLUMNS.split(", ")[1:])


def _mysql_script(statements: Sequence[str]) -> str:
    """Change the delimiter, or the client would split a trigger at the semicolons inside it."""
    # Lease calls queue behind a statement that waits for a table, so keep that short (STORE-24).
    statements = "SET SESSION lock_wait_timeout = 1", *statements
    return "DELIMITER //\n\n" + "".join(f"{sql} //\n\n" for sql in statements) + "DELIMITER ;\n"


MYSQL = SqlDialect(
    now_ms="TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)) DIV 1000",
    is_standby="(@@read_only OR @@innodb_read_only)",
    has_standby=f"{_IS_SEMISYNC} AND NOT @@transaction_read_only",
    # Only wait_timeout disconnects a client that freezes in a transaction. The commit resets it,
    # or it would end idle connections too.
    begin="SET autocommit = 0, wait_timeout = {url.eviction_s}",
    commit=("COMMIT", "SET autocommit = 1, wait_timeout = DEFAULT"),
    lock_leases="""INSERT INTO tenure_lease (name) VALUES {values}
        ON DUPLICATE KEY UPDATE name = name""",
    write_leases=f"""INSERT INTO tenure_lease ({COLUMNS}) VALUES {{values}} AS given
        ON DUPLICATE KEY UPDATE {_MYSQL_ASSIGN}""",
    # INSERT IGNORE would also hide the error for a value that is too long, and truncate it.
    put_copy="INSERT INTO tenure_copy VALUES (%s, %s) ON DUPLICATE KEY UPDATE name = name",
    find_meta="""SELECT 1 FROM information_schema.tables
        WHERE table_schema = DATABASE() AND table_name = 'tenure_meta'""",
    lock_schema="DO GET_LOCK(CONCAT('tenure.', CRC32(DATABASE())), -1)",
    schema={"leases": _MYSQL_META + _MYSQL_LEASES, "copies": _MYSQL_META + _MYSQL_COPIES},
    repairs={
        "leases": [sql for item in _TRIGGERS.items() for sql in _remake_trigger(*item)],
        "copies": (),
    },
    grants={
        "leases": (_MYSQL_GRANT_META, "GRANT SELECT, INSERT, UPDATE ON tenure_lease TO '{user}'"),
        "copies": (
            _MYSQL_GRANT_META,
            "GRANT SELECT, INSERT, UPDATE (name), DELETE ON tenure_copy TO '{user}'",
        ),
    },
    script=_mysql_script,
    hazards={
        "@@innodb_flush_log_at_trx_commit <> 1": Hazard(
            "innodb_flush_log_at_trx_commit is not 1, so a crash can lose commits; set it to 1"
        ),
        "@@log_bin AND @@sync_binlog <> 1": Hazard(
            "sync_binlog is not 1, so a power cut can lose commits; set it to 1"
        ),
        "@@max_allowed_packet < 17 << 20": Hazard(
            "max_allowed_packet is under 17 MiB, too little for copies; raise it to keep them here",
            voids=False,
        ),
        f"""EXISTS (SELECT 1 FROM information_schema.processlist WHERE command LIKE 'Binlog Dump%')
            AND NOT {STILL_WAITS}""": Hazard(
            "replication is asynchronous, so promoting a replica can lose commits; turn on"
            " semisynchronous replication before relying on a failover",
            voids=False,
        ),
        f"{_IS_SEMISYNC} AND {_GIVES_UP}": Hazard(
            "semisynchronous replication stops waiting for a lost replica, so promoting that one"
            " can lose commits; set rpl_semi_sync_source_timeout to 4294967295 and"
            " rpl_semi_sync_source_wait_no_replica to ON",
            voids=False,
        ),
    },
)
