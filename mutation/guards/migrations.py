"""The guards of a migration's checks."""

from mutation.guard import Guard

_OLD = "tests/router/test_migrations.py::test_old_flaws_fail_no_migration"
_NEW = "tests/router/test_migrations.py::test_a_new_flaw_fails_it_even_among_old_ones"

GUARDS = [
    Guard(
        "old flaws fail a migration",
        "ORM-15",
        "_no_new_flaws",
        "tally.executemany(_ADD_FLAW, _flaws(db, old_keys, is_after=False))",
        "pass",
        _OLD,
    ),
    Guard(
        "a migration's orphans are only counted",
        "ORM-15",
        "_VALUE",
        '"hex(child.{})"',
        '"0"',
        _NEW,
    ),
    Guard(
        "a flaw mended in one foreign key excuses a migration's new one in another",
        "ORM-15",
        "_GAINED",
        "GROUP BY child, columns, hash",
        "GROUP BY hash",
        _NEW,
    ),
    Guard(
        "a migration's new foreign keys go unchecked",
        "ORM-15",
        "_GAINED",
        "GROUP BY hash HAVING",
        "GROUP BY hash HAVING 0 AND",
        _NEW,
    ),
    Guard(
        "a migration keeps the table with which it tried a key",
        "ORM-15",
        "_UNDO_PROBE",
        "ROLLBACK TO probe; ",
        "",
        _OLD,
    ),
    Guard(
        "a ledger far past the migrations opens in silence",
        "ORM-16",
        "migrate",
        "_log.warning(_NOT_MIGRATED, name, problem)",
        "pass",
        "tests/router/test_migrations.py::test_a_ledger_far_past_the_list_opens_with_a_warning",
    ),
    Guard(
        "the migration command calls a ledger far past its scripts newer",
        "ORM-16",
        "_Migrator._migrate",
        "version_problem(version, self._latest)",
        "None",
        "tests/cli/test_migrate.py::test_a_ledger_far_past_the_scripts_fails_until_its_version_is_set",
    ),
]
