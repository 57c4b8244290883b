"""Broken guards of a ledger's readers, of what spills to disk, of refusals and of finalizers."""

from mutation.guard import Guard

_LEDGER = "tests/ledger/test_reads.py::test_"
_ROUTER = "tests/router/test_reads.py::test_"
_DROPPED = "tests/router/test_dropped.py::test_"

_SORT = _LEDGER + "a_large_sort_spills_to_disk"
_WRITE_IN_A_READ = _LEDGER + "a_write_in_a_read_is_sqlites_own_error"
_BUDGET = _LEDGER + "readers_past_the_first_share_a_budget_and_give_it_back"

GUARDS = [
    Guard(
        "readers: a reader opens the file for writing",
        "READ-1",
        "_READER",
        "&mode=ro",
        "",
        _LEDGER + "a_reader_is_read_only_and_guarded_whatever_its_pragmas_say",
    ),
    Guard(
        "readers: a read may make a temporary table",
        "READ-1",
        "_READER_SETUP",
        '"PRAGMA query_only = ON", ',
        "",
        _WRITE_IN_A_READ,
    ),
    Guard(
        "readers: a read may switch query_only off",
        "READ-1",
        "_QUERY_ONLY",
        '"query_only"',
        '""',
        _WRITE_IN_A_READ,
    ),
    Guard(
        "readers: a commit checkpoints beside a read",
        "READ-5",
        "Ledger.commit",
        "self.readers.if_unused(self._checkpoint)",
        "self._checkpoint()",
        _LEDGER + "a_checkpoint_waits_until_no_read_is_under_way",
    ),
    Guard(
        "readers: a full WAL is emptied beside a read",
        "READ-5",
        "Commit._empty_wal",
        "with_cleanup(checkpoint, readers.resume)",
        "self.handle.ledger.empty_wal()",
        _ROUTER + "short_reads_are_not_ended_at_the_bound",
    ),
    Guard(
        "readers: a ledger takes readers past the budget",
        "READ-4",
        "ReaderPool.acquire",
        " and self._budget.try_acquire((self, self._size))",
        "",
        _BUDGET,
    ),
    Guard(
        "readers: a closed ledger keeps its share of the budget",
        "READ-4",
        "ReaderPool.close",
        "if self._budget:",
        "if False:",
        _BUDGET,
    ),
    Guard(
        "readers: a reader that cannot open raises SQLite's error",
        "READ-4",
        "Ledger._connect_reader",
        "except sqlite3.Error as error:",
        "except sqlite3.IntegrityError as error:",
        _LEDGER + "a_reader_that_cannot_be_opened_fails_only_its_read",
    ),
    Guard(
        "readers: a statement that lost its cursor keeps the view",
        "READ-2",
        "BaseTransaction.finish_statements",
        "cursor.close()",
        "pass",
        _LEDGER + "a_statement_that_lost_its_cursor_keeps_no_old_view",
    ),
    Guard(
        "spill: a large sort stays in memory",
        "STALL-4",
        "_SPILL_TO_DISK",
        "temp_store = FILE",
        "temp_store = MEMORY",
        _SORT,
    ),
    Guard(
        "spill: sorts stay in memory once temporary tables were freed",
        "STALL-4",
        "_FREE_TEMPORARY",
        'MEMORY", "PRAGMA temp_store = FILE"',
        'FILE", "PRAGMA temp_store = MEMORY"',
        _SORT + "[run]",
    ),
    Guard(
        "spill: a large temporary table stays in memory",
        "STALL-4",
        "_NEVER_SPILL",
        "main.cache_spill = 2147483647",
        "cache_spill = OFF",
        _LEDGER + "a_large_temporary_table_spills_and_a_large_transaction_does_not",
    ),
    Guard(
        "refusal: only the progress handler stops a statement",
        "TIME-2",
        "Transaction.refuse",
        "if has_functions and",
        "if False and",
        _LEDGER + "a_refusal_stops_even_a_statement_of_few_and_slow_steps",
    ),
    Guard(
        "refusal: a late one interrupts the next transaction",
        "TIME-2",
        "Transaction.refuse",
        "self._finished or ",
        "",
        "tests/ledger/test_leftovers.py"
        "::test_a_late_refusal_of_work_with_functions_interrupts_nobody",
    ),
    Guard(
        "finalizer: a dropped connection is rolled back inside the collector",
        "STALL-5",
        "DropWatch.watch",
        "partial(self.queued.setdefault, cleanup)",
        "lambda _: cleanup()",
        _DROPPED + "collected_inside_a_lock_it_only_queues_and_a_waiter_goes_on_in_a_second",
    ),
    Guard(
        "finalizer: it runs Python code",
        "STALL-3",
        "DropWatch.watch",
        "partial(self.queued.setdefault, cleanup)",
        "lambda user: self.queued.setdefault(cleanup, user)",
        _DROPPED + "no_signal_handler_can_run_in_its_finalizer",
    ),
    Guard(
        "finalizer: a dropped block keeps the transaction lock",
        "STALL-3",
        "TransactionBlock.__enter__",
        "watch(self, commit.discard)",
        "watch(self, lambda: None)",
        _ROUTER + "a_block_whose_exit_never_ran_is_rolled_back_once_it_is_dropped",
    ),
]
