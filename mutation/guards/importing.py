"""The guards of an import's advice, and of its way around shadow tables."""

from mutation.guard import Guard

_TESTS = "tests/importing/test_advice.py::"

GUARDS = [
    Guard(
        "an import drops a shadow table that holds rows",
        "CLI-4",
        "_replace_shadow_tables",
        'if db.execute(f"SELECT 1 FROM {name} LIMIT 1").fetchall():',
        "if False:",
        _TESTS + "test_a_shadow_table_with_rows_is_never_dropped",
    ),
    Guard(
        "an import loses a table that only looks like a shadow table",
        "CLI-4",
        "_replace_shadow_tables",
        ", *shadows.values()]",
        "]",
        _TESTS + "test_a_schema_may_list_shadow_tables",
    ),
    Guard(
        "an import skips a table that only looks like a shadow table",
        "CLI-4",
        "_is_existing_shadow_table",
        " and _is_virtual(db, owner)",
        "",
        _TESTS + "test_the_true_cause_is_named",
    ),
    Guard(
        "an import blames another dialect for a broken constraint",
        "CLI-4",
        "explain_failure",
        "isinstance(error, sqlite3.IntegrityError) or ",
        "",
        _TESTS + "test_the_true_cause_is_named",
    ),
    Guard(
        "an import blames its script for a signal",
        "LEDGER-12",
        "Sandbox.__exit__",
        "self._db.catcher.raise_caught()",
        "pass",
        "tests/importing/test_refusals.py::test_a_signal_is_not_taken_for_a_fault_of_the_script",
    ),
]
