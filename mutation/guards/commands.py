"""What the command does about an archive and about format 1."""

from mutation.guard import Guard

_MISTYPED = "tests/cli/test_archive.py::test_a_mistyped_archive_is_not_created"

GUARDS = [
    Guard(
        "a command creates a mistyped archive",
        "CLI-5",
        "StoreLocations.missing_path",
        "(self.archive, COPIES_FILE)",
        "(None, COPIES_FILE)",
        _MISTYPED,
    ),
    Guard(
        "a recovery creates a mistyped archive",
        "CLI-5",
        "StoreLocations.require_copies",
        "self.archive is None",
        "True",
        _MISTYPED,
    ),
    Guard(
        "a command converts a tenant in silence",
        "CLI-6",
        "StoreLocations.new_router",
        "on_event=_remark_on",
        "on_event=None",
        "tests/cli/test_remarks.py::test_a_command_that_converts_a_tenant_says_so_once",
    ),
]
