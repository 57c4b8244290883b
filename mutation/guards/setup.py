"""The guards of a router's `setup` and `extensions`."""

from mutation.guard import Guard

_LEDGER = "tests/ledger/test_setup.py::"
_OPERATIONS = "tests/operations/test_own_code.py::"

GUARDS = [
    Guard(
        "the loading of extensions stays switched on",
        "SETUP-3",
        "_load",
        "db.enable_load_extension(False)",
        "pass",
        _LEDGER + "test_loading_is_on_only_while_tenure_loads",
    ),
    Guard(
        "setup is not tried when the router is made",
        "SETUP-2",
        "ConnectionSetup.__init__",
        "self._run_setup(db).keys()",
        "set()",
        _LEDGER + "test_a_setup_that_raises_is_refused_and_no_secret_is_quoted",
    ),
    Guard(
        "an extension may write behind the log",
        "SETUP-2",
        "_try_extension",
        "if db.execute(_HAS_PAGES).fetchall():",
        "if False:",
        _LEDGER + "test_an_extension_that_writes_as_it_loads_is_refused",
    ),
    Guard(
        "a guarded connection takes the router's definition with it",
        "SETUP-1",
        "StateSwitcher.leave",
        "shared.install(raw.db)",
        "pass",
        _LEDGER + "test_a_connections_own_definitions_leave_the_routers_in_place",
    ),
    Guard(
        "a guarded connection may replace what cannot be put back",
        "SETUP-1",
        "BaseSession.define",
        "self.state.setup.check_replaceable(definition)",
        "pass",
        _LEDGER + "test_a_refused_definition_leaves_the_routers_in_place",
    ),
    Guard(
        "verify checks without the router's setup",
        "SETUP-1",
        "_Inspection._check_ledger",
        "code.apply(db)",
        "pass",
        _OPERATIONS + "test_with_the_code_an_index_out_of_order_is_found",
    ),
]
