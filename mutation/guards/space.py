"""The guards of deleting many copies at once, and of giving their space back."""

from mutation.guard import Guard

SPACE = "tests/stores/test_space.py::test_"
S3 = "tests/stores/test_s3_binding.py::test_"

GUARDS = [
    Guard(
        "a delete leaves its space in the embedded file",
        "FILE-6",
        "SqliteFile.erase",
        "self._try(_CHECKPOINT_AND_EMPTY if self._reserve.is_needed() else _CHECKPOINT)",
        "pass",
        SPACE + "the_file_and_its_reserve_shrink_at_once_and_the_wal_keeps_its_length",
    ),
    Guard(
        "a released file never gives space back",
        "FILE-6",
        "_REBUILD",
        "VACUUM;",
        "",
        SPACE + "a_released_file_is_rebuilt_once_that_is_quick_and_fits",
    ),
    Guard(
        "a lease cannot use the reserved space",
        "FILE-7",
        "SqliteLeaseStore.transact",
        "write_even_if_full",
        "write",
        SPACE + "the_reserve_is_lent_only_in_need_and_comes_back_even_after_an_error",
    ),
    Guard(
        "puts take the reserved space",
        "FILE-7",
        "SqliteCopyStore._put_batch",
        "self._file.reserve_for(size_bytes)",
        "pass",
        SPACE + "puts_stop_while_the_reserve_cannot_be_made_whole",
    ),
    Guard(
        "a bulk delete in a folder is not synced",
        "STORE-27",
        "DirectoryCopyStore._delete_from",
        "disk.sync(folder)",
        "",
        "tests/stores/test_directory.py::test_a_delete_of_many_syncs_each_folder_once",
    ),
    Guard(
        "a bulk delete on S3 hides the error of one key",
        "S3-10",
        "S3CopyStore._delete_singly",
        "job.result()",
        "pass",
        S3 + "a_key_that_a_reply_of_200_leaves_is_deleted_singly_or_raises",
    ),
]
