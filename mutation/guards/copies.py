"""Broken guards of the log, the open, pruning, forget, export and the sealing."""

from mutation.guard import Guard


def _guard(name: str, requirement: str, function: str, old: str, new: str, check: str) -> Guard:
    module, test = check.split("::")
    node = f"tests/copies/test_{module}.py::test_{test}"
    return Guard(f"copies: {name}", requirement, function, old, new, node)


def _without(name: str, requirement: str, function: str, step: str, check: str) -> Guard:
    return _guard(name, requirement, function, step, "pass", check)


_LOG = [
    _guard(
        "a commit joins a segment that is on its way",
        "COPY-4",
        "Log._close_oldest",
        "if segment is self._growing:",
        "if False:",
        "log::commits_during_an_upload_wait_for_it_and_share_the_next_segment",
    ),
    _guard(
        "a retry seals anew",
        "COPY-4",
        "Log._seal",
        "segment.sealed or self._sealed",
        "self._sealed",
        "log::a_later_retry_sends_the_same_bytes",
    ),
    _guard(
        "a lost lease is not recorded as the log's failure",
        "COPY-6",
        "Log._flush_next",
        "except Exception as cause:",
        "except StoreUnavailableError as cause:",
        "log::a_takeover_just_before_the_upload_fails_the_flush",
    ),
    _guard(
        "the manifest goes before its chunks",
        "COPY-2",
        "SealedSegment.__init__",
        "self._seal_part = seal_part",
        "self._seal_part = seal_part = lambda n, seal=seal_part: seal(parts - 1 - n)",
        "log::a_large_segment_goes_in_chunks_with_its_manifest_last",
    ),
    _guard(
        "parts are too large to store",
        "COPY-2",
        "PART_BYTES",
        "PART_BYTES = 1 << 20",
        "PART_BYTES = 16 << 20",
        "room::a_commit_and_a_snapshot_past_the_largest_object_go_in_chunks",
    ),
]

_OPEN = [
    _guard(
        "the watermark is not checked",
        "COPY-10",
        "Storage.find_history",
        "if plan.ends_before_watermark(head, row):",
        "if False:",
        "damage::an_emptied_copy_store_never_yields_an_empty_tenant",
    ),
    _guard(
        "a segment applies to any parent",
        "COPY-10",
        "_Writer.replay",
        "if manifest.header.parent != tip:",
        "if False:",
        "damage::a_segment_applies_only_to_its_own_parent",
    ),
    _guard(
        "chunks of two attempts mix",
        "COPY-10",
        "_Writer._apply",
        "if chunk.header != manifest.header:",
        "if False:",
        "damage::the_chunks_of_two_attempts_never_mix",
    ),
    _without(
        "a restored file is not cut to its page count",
        "COPY-8",
        "_Writer._apply",
        "self._file.truncate(manifest.header.page_size * manifest.header.page_count)",
        "open::a_ledger_that_shrank_is_restored_at_its_new_length",
    ),
    _guard(
        "a base of any lease store is taken",
        "COPY-11",
        "check_base_header",
        "if written_for != store_id:",
        "if False:",
        "mismatch::a_replaced_lease_store_is_refused_on_every_try",
    ),
    _guard(
        "a segment of an unreported epoch is taken",
        "COPY-11",
        "unexpected_object",
        "if copy.kind in _LOG and is_unreported(copy.position.epoch, lease):",
        "if False:",
        "mismatch::a_lease_store_rolled_back_past_a_commit_is_refused_on_every_try",
    ),
    _guard(
        "objects at or above the opener's epoch are overlooked",
        "COPY-11",
        "unexpected_object",
        "if not is_earlier(copy.position.epoch, own_epoch):",
        "if False:",
        "mismatch::a_lease_store_rolled_back_past_opens_alone_never_reuses_their_epochs",
    ),
    _guard(
        "no confirm before reporting damage",
        "COPY-12",
        "Epoch.confirming_before_errors",
        "except (CopyDamagedError, StoreMismatchError):",
        "except StoreMismatchError:",
        "mismatch::a_deposed_opener_does_not_call_its_successors_pruning_damage",
    ),
    _guard(
        "no confirm before reporting a mismatch",
        "COPY-12",
        "Epoch.confirming_before_errors",
        "except (CopyDamagedError, StoreMismatchError):",
        "except CopyDamagedError:",
        "mismatch::a_deposed_opener_does_not_call_its_successor_a_mismatch",
    ),
    _guard(
        "a fallback stores no snapshot of its own",
        "COPY-9",
        "open_tenant",
        "if restored.skipped:",
        "if False:",
        "damage::after_a_fallback_there_are_two_good_snapshots_again",
    ),
    _guard(
        "a store that is down causes a fallback",
        "COPY-9",
        "restore",
        "except CopyDamagedError:\n    if snapshot",
        "except Exception:\n    if snapshot",
        "damage::a_store_that_does_not_answer_is_no_reason_to_fall_back",
    ),
    _guard(
        "a fallback crosses a replace",
        "COPY-9",
        "import_image",
        "Timeline((snapshot,))",
        "Timeline((*timeline.snapshots, snapshot), timeline.spans)",
        "damage::a_fallback_never_crosses_a_replace",
    ),
    _guard(
        "an import that may have landed is reported as not applied",
        "COPY-18",
        "import_image",
        "with outcome_unknown(_IMPORT_UNKNOWN):",
        "if True:",
        "import::cut_off_at_any_store_call_it_is_all_or_nothing_and_says_which",
    ),
]

_DELETING = [
    _guard(
        "a prune keeps one snapshot",
        "COPY-13",
        "trimmed",
        "snapshots[1 : 1 - KEPT_SNAPSHOTS]",
        "snapshots[1:]",
        "prune::a_snapshot_cut_off_at_any_store_call_leaves_a_fallback",
    ),
    _guard(
        "a prune reaches a higher epoch",
        "COPY-14",
        "garbage",
        "if is_earlier(copy.position.epoch, own_epoch):",
        "if copy.position.epoch != own_epoch:",
        "prune::an_owner_deposed_after_its_confirm_leaves_what_its_successor_needs",
    ),
    _guard(
        "a failed snapshot takes back the chunks of a manifest that was sent",
        "COPY-2",
        "SealedObjects.put_snapshot",
        "if manifest not in sent:",
        "if True:",
        "prune::a_snapshot_whose_manifest_may_have_landed_keeps_its_chunks",
    ),
    _guard(
        "only a store's failure takes a snapshot's chunks back",
        "COPY-18",
        "SealedObjects.put_snapshot",
        "except BaseException:",
        "except TenureError:",
        "import::an_interrupted_import_takes_its_chunks_back",
    ),
    _guard(
        "forget deletes above its floor",
        "COPY-15",
        "forgotten",
        " if is_forgotten(copy.position.epoch, floor))",
        ")",
        "forget::a_slow_forget_deletes_nothing_of_the_next_life",
    ),
    _guard(
        "forget deletes the bases last",
        "COPY-15",
        "in_stages",
        "sorted(sorted(doomed), key=stage)",
        "sorted(sorted(doomed), key=stage)[::-1]",
        "forget::forget_checks_then_raises_the_floor_then_deletes_with_bases_first",
    ),
    _guard(
        "an open continues a base below the floor",
        "COPY-15",
        "base_to_continue",
        " if not is_forgotten(epoch, floor))",
        ")",
        "forget::an_upload_that_lands_after_a_forget_revives_nothing",
    ),
]

_EXPORT = [
    _guard(
        "an export does not read the row again",
        "COPY-17",
        "Replica.read_consistently",
        "else view.is_same_epoch()",
        "else True",
        "export::a_forget_during_the_read_leaves_no_file",
    ),
    _guard(
        "an export calls a prune damage",
        "COPY-17",
        "Replica.read_consistently",
        "if view.is_unchanged():",
        "if view.is_same_epoch():",
        "export::a_prune_during_the_read_starts_it_over",
    ),
    _guard(
        "an export calls a takeover a mismatch",
        "COPY-17",
        "Replica.read_consistently",
        "CopyDamagedError, StoreMismatchError, UsageError",
        "CopyDamagedError, UsageError",
        "export::a_takeover_before_the_listing_is_no_mismatch",
    ),
    _guard(
        "an export believes a listing that shows nothing",
        "COPY-17",
        "Replica._restore_newest",
        "restored.tip == ORIGIN",
        "False",
        "export::a_listing_that_a_prune_overtook_gives_no_empty_ledger",
    ),
]

_SEALING = [
    _guard(
        "the sealing is off",
        "COPY-16",
        "_cipher",
        "return AESGCM(HKDF(SHA256(), KEY_BYTES, salt, _INFO).derive(key))",
        "def clear(nonce, data, binding):\n"
        "    return data\n"
        'return type("Clear", (), {"encrypt": clear, "decrypt": clear})',
        "sealing::nothing_stored_holds_a_row_or_a_key_in_clear_or_merely_compressed",
    ),
    _guard(
        "the sealing is not bound to the name",
        "COPY-16",
        "_associated_data",
        "magic + name.encode() + header",
        "magic + header",
        "damage::no_two_objects_can_change_places",
    ),
    _guard(
        "the sealing is not bound to the tenant",
        "COPY-16",
        "_associated_data",
        "name.encode()",
        'name.split("/", 2)[-1].encode()',
        "damage::the_copies_of_another_tenant_or_organization_do_not_verify",
    ),
    _guard(
        "the sealing is not bound to a base's header",
        "COPY-16",
        "_associated_data",
        "name.encode() + header",
        "name.encode()",
        "sealing::a_changed_header_does_not_verify_though_its_crc_is_right",
    ),
    _guard(
        "the salt is fixed, so key and nonce repeat",
        "COPY-16",
        "seal",
        "os.urandom(_SALT_BYTES)",
        "bytes(_SALT_BYTES)",
        "sealing::the_same_content_is_never_sealed_under_the_same_key_twice",
    ),
    _guard(
        "a new life keeps the data key",
        "COPY-15",
        "new_data_key",
        "os.urandom(KEY_BYTES)",
        "bytes(KEY_BYTES)",
        "forget::a_forgotten_tenant_opens_empty_with_a_new_data_key",
    ),
    _guard(
        "the key derivation drifts from format 1",
        "COPY-20",
        "_INFO",
        'b"tenure object"',
        'b"tenure copy"',
        "format::format_1_exports_opens_and_takes_more_writes",
    ),
    _guard(
        "a newer version is not refused by name",
        "COPY-20",
        "split_base",
        "if magic not in _READABLE:",
        "if False:",
        "format::a_newer_version_is_refused_by_name",
    ),
]

GUARDS = [*_LOG, *_OPEN, *_DELETING, *_EXPORT, *_SEALING]
