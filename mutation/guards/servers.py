"""The SQL servers' guards. Their checks need the servers."""

from mutation.guard import Guard

STANDBY = "tests/servers/test_standby.py::test_"
NO_WRITE = STANDBY + "no_write_and_no_retry_succeeds_until_the_standby_has_it"
SEMISYNC = "tests/servers/test_semisync.py::test_"
SCHEMA = "tests/servers/test_schema.py::test_"
LOCKED = (
    "tests/servers/test_connections.py::test_the_server_ends_calls_that_gave_up_on_a_locked_table"
)

GUARDS = [
    Guard(
        "a cancelled wait for the standby counts as a commit",
        "STORE-19",
        "PostgresqlConnection.execute",
        "if _STANDBY_WAIT in self._notice_sources:",
        "if False:",
        STANDBY + "a_promoted_standby_has_every_row_that_a_router_acknowledged",
    ),
    Guard(
        "the server may hide its warning about the standby",
        "STORE-19",
        "_BE_DURABLE",
        "set_config('client_min_messages', 'warning', true)",
        "''",
        NO_WRITE,
    ),
    Guard(
        "a commit counts although MySQL has stopped waiting for its replica",
        "STORE-19",
        "MysqlConnection.__init__",
        "self._always_waits = self._is_true(ALWAYS_WAITS)",
        "self._always_waits = False",
        SEMISYNC + "no_write_succeeds_because_the_server_stops_waiting[switch]",
    ),
    Guard(
        "a lone put that finds its name taken waits for no standby",
        "STORE-20",
        "ServerCopyStore._put_alone",
        "return self._put_together(pool, [copy])[0]",
        "return False",
        NO_WRITE,
    ),
    Guard(
        "a batch that stores nothing waits for no standby",
        "STORE-20",
        "ServerCopyStore._put_together",
        "if not any(stored.values()) and self._database.waits_for_standby(connection):",
        "if False:",
        NO_WRITE,
    ),
    Guard(
        "a delete of what is gone waits for no standby",
        "STORE-20",
        "ServerCopyStore.delete_many",
        "if not _delete(connection, some):",
        "if _delete(connection, some) < 0:",
        NO_WRITE,
    ),
    Guard(
        "a lease write that changes nothing waits for no standby",
        "STORE-20",
        "_LeaseWriter.transact",
        "self._touch(connection, names[0])",
        "pass",
        SEMISYNC + "no_retry_succeeds_on_commits_that_are_shown_before_the_replica_has_them",
    ),
    Guard(
        "a listing shows what the standby lacks",
        "STORE-21",
        "ServerCopyStore.list",
        "if self._bulk_pool.run(self._database.waits_for_standby):",
        "if False:",
        STANDBY + "a_successor_builds_on_no_segment_that_the_standby_lacks",
    ),
    Guard(
        "a statement that was given up is not cancelled",
        "STORE-22",
        "PostgresqlConnection._cancel",
        "self._driver.cancel_safe(timeout=_CANCEL_S)",
        "pass",
        LOCKED + "[postgresql-pooler]",
    ),
    Guard(
        "the server waits for a lock for a client that has died",
        "STORE-22",
        "PostgresqlConnection._keep_state_if_direct",
        'limit = f"{self._url.timeout_s}s"',
        'limit = "0"',
        LOCKED + "[postgresql-no-cancel]",
    ),
    Guard(
        "commits that wait for a replica pile up",
        "STORE-23",
        "MysqlConnection._refuse_if_stuck",
        "if stuck >= MAX_STUCK_COMMITS:",
        "if False:",
        SEMISYNC + "commits_that_wait_for_a_replica_do_not_fill_the_server",
    ),
    Guard(
        "a trigger is made anew with no spare in its place",
        "STORE-24",
        "_remake_trigger",
        '_create_trigger(f"{name}_spare", body),',
        "",
        SCHEMA + "the_triggers_hold_and_leases_work_at_every_step_of_tenure_schema",
    ),
]
