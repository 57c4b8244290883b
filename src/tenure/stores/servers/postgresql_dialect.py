"""The SQL for PostgreSQL 14 and newer."""

from collections.abc import Sequence

from tenure.stores.hazards import Hazard
from tenure.stores.rows import COLUMNS, FORMAT
from tenure.stores.servers.dialect import Dialect

_META = (
    """CREATE TABLE IF NOT EXISTS tenure_meta (
    name text COLLATE "C" PRIMARY KEY,
    value text NOT NULL
)""",
    f"""INSERT INTO tenure_meta
    VALUES ('format', '{FORMAT}'), ('id', replace(gen_random_uuid()::text, '-', ''))
    ON CONFLICT DO NOTHING""",
)
_LEASES = (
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
    # AFTER, because BEFORE also fires for an insert that turns into an update.
    """CREATE OR REPLACE TRIGGER tenure_lease_change
    AFTER INSERT OR UPDATE OR DELETE ON tenure_lease
    FOR EACH ROW EXECUTE FUNCTION tenure_guard()""",
    """CREATE OR REPLACE TRIGGER tenure_lease_truncate
    BEFORE TRUNCATE ON tenure_lease EXECUTE FUNCTION tenure_guard()""",
    "INSERT INTO tenure_meta VALUES ('leases', 'ready') ON CONFLICT DO NOTHING",
)
_COPIES = (
    """CREATE TABLE IF NOT EXISTS tenure_copy (
    name text COLLATE "C" PRIMARY KEY,
    data bytea NOT NULL
)""",
    "INSERT INTO tenure_meta VALUES ('copies', 'ready') ON CONFLICT DO NOTHING",
)
_READ_META = 'GRANT SELECT ON tenure_meta TO "{user}"'
_ASSIGN = ", ".join(f"{column} = excluded.{column}" for column in COLUMNS.split(", ")[1:])

# For this transaction, a commit waits for the disk and for any synchronous standby.
# If that wait is cut short, a warning is the only sign, so the server must not hold it back.
_BE_DURABLE = """concat(set_config('client_min_messages', 'warning', true),
    set_config('synchronous_commit', CASE current_setting('synchronous_commit')
        WHEN 'remote_apply' THEN 'remote_apply' ELSE 'on' END, true))"""
_OUR_TABLES = """SELECT FROM pg_class AS ours WHERE pg_table_is_visible(ours.oid)
    AND relname IN ('tenure_meta', 'tenure_lease', 'tenure_copy')"""
# Supabase's web API acts as these roles. Role 0 is PUBLIC, which stands for everybody.
_STRANGERS = """SELECT oid, rolname FROM pg_roles WHERE rolname IN ('anon', 'authenticated')
    UNION ALL SELECT 0, 'public'"""
_IS_EXPOSED = f"""EXISTS ({_OUR_TABLES} AND EXISTS (SELECT FROM ({_STRANGERS}) AS stranger
    WHERE (has_any_column_privilege(rolname, ours.oid, 'SELECT, INSERT, UPDATE')
            OR has_table_privilege(rolname, ours.oid, 'DELETE'))
        AND (NOT relrowsecurity OR EXISTS (SELECT FROM pg_policy
            WHERE polrelid = ours.oid AND polroles && ARRAY[0, stranger.oid]::oid[]))))"""


def _script(statements: Sequence[str]) -> str:
    """One transaction, as psql goes on after an error and would record a part as whole."""
    return "\n".join(f"{sql};\n" for sql in ("BEGIN", *statements, "COMMIT"))


POSTGRESQL = Dialect(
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
        ON CONFLICT (name) DO UPDATE SET {_ASSIGN}""",
    put_copy=f"INSERT INTO tenure_copy SELECT %s, %s FROM {_BE_DURABLE} ON CONFLICT DO NOTHING",
    # to_regclass would answer from a cache that a wait for the schema's lock does not refresh.
    find_meta="SELECT 1 FROM pg_class WHERE relname = 'tenure_meta' AND pg_table_is_visible(oid)",
    lock_schema=f"SELECT pg_advisory_xact_lock({int.from_bytes(b'tenure')})",
    schema={"leases": _META + _LEASES, "copies": _META + _COPIES},
    repairs={"leases": (), "copies": ()},
    grants={
        "leases": (_READ_META, 'GRANT SELECT, INSERT, UPDATE ON tenure_lease TO "{user}"'),
        "copies": (_READ_META, 'GRANT SELECT, INSERT, DELETE ON tenure_copy TO "{user}"'),
    },
    script=_script,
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
