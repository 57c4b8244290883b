"""The SQL for MySQL 8.0.29 and newer."""

from collections.abc import Sequence

from tenure.stores.hazards import Hazard
from tenure.stores.rows import COLUMNS, FORMAT
from tenure.stores.servers.dialect import Dialect

# Of the collations, utf8mb4_bin too ignores trailing spaces.
_TABLE = "ENGINE = InnoDB CHARACTER SET utf8mb4 COLLATE utf8mb4_0900_bin"
_REFUSE = "SIGNAL SQLSTATE '45000' SET MESSAGE_TEXT ="

_TRIGGERS = {
    # AFTER, because BEFORE also fires for an insert that turns into an update.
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
    """STORE-24: a trigger runs as whoever made it. A spare keeps the rule while it is made anew."""
    return (
        _create_trigger(f"{name}_spare", body),
        f"DROP TRIGGER IF EXISTS {name}",
        _create_trigger(name, body),
        f"DROP TRIGGER IF EXISTS {name}_spare",
    )


def _semisync(setting: str, condition: str) -> str:
    """Its variables are there only with the plugin, which has an older name too."""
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

_META = (
    f"""CREATE TABLE IF NOT EXISTS tenure_meta (
    name VARCHAR(255) PRIMARY KEY,
    value VARCHAR(255) NOT NULL
) {_TABLE}""",
    f"""INSERT INTO tenure_meta VALUES ('format', '{FORMAT}'), ('id', LOWER(HEX(RANDOM_BYTES(16))))
    ON DUPLICATE KEY UPDATE name = name""",
)
_LEASES = (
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
_COPIES = (
    f"""CREATE TABLE IF NOT EXISTS tenure_copy (
    name VARCHAR(255) PRIMARY KEY,
    data MEDIUMBLOB NOT NULL
) {_TABLE}""",
    "INSERT INTO tenure_meta VALUES ('copies', 'ready') ON DUPLICATE KEY UPDATE name = name",
)
_READ_META = "GRANT SELECT ON tenure_meta TO '{user}'"
_ASSIGN = ", ".join(f"{column} = given.{column}" for column in COLUMNS.split(", ")[1:])


def _script(statements: Sequence[str]) -> str:
    """The client would split a trigger at the semicolons inside it."""
    # STORE-24: lease calls queue behind a statement that waits for a table, so keep that short.
    statements = "SET SESSION lock_wait_timeout = 1", *statements
    return "DELIMITER //\n\n" + "".join(f"{sql} //\n\n" for sql in statements) + "DELIMITER ;\n"


MYSQL = Dialect(
    now_ms="TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)) DIV 1000",
    is_standby="(@@read_only OR @@innodb_read_only)",
    has_standby=f"{_IS_SEMISYNC} AND NOT @@transaction_read_only",
    # Only wait_timeout evicts a silent client. Left low, it would end idle connections too.
    begin="SET autocommit = 0, wait_timeout = {url.eviction_s}",
    commit=("COMMIT", "SET autocommit = 1, wait_timeout = DEFAULT"),
    lock_leases="""INSERT INTO tenure_lease (name) VALUES {values}
        ON DUPLICATE KEY UPDATE name = name""",
    write_leases=f"""INSERT INTO tenure_lease ({COLUMNS}) VALUES {{values}} AS given
        ON DUPLICATE KEY UPDATE {_ASSIGN}""",
    # INSERT IGNORE would also ignore a truncation.
    put_copy="INSERT INTO tenure_copy VALUES (%s, %s) ON DUPLICATE KEY UPDATE name = name",
    find_meta="""SELECT 1 FROM information_schema.tables
        WHERE table_schema = DATABASE() AND table_name = 'tenure_meta'""",
    lock_schema="DO GET_LOCK(CONCAT('tenure.', CRC32(DATABASE())), -1)",
    schema={"leases": _META + _LEASES, "copies": _META + _COPIES},
    repairs={
        "leases": [sql for item in _TRIGGERS.items() for sql in _remake_trigger(*item)],
        "copies": (),
    },
    grants={
        "leases": (_READ_META, "GRANT SELECT, INSERT, UPDATE ON tenure_lease TO '{user}'"),
        "copies": (
            _READ_META,
            "GRANT SELECT, INSERT, UPDATE (name), DELETE ON tenure_copy TO '{user}'",
        ),
    },
    script=_script,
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
