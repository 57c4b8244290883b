"""Broken guards of packs, differences and the archive, to which the models must object."""

from mutation.guard import Guard

_EXPLORE = "models/test_exploration.py::test_no_interleaving_breaks_a_promise_or_leaves_the_model"
_STEPS = "models/test_steps.py::test_"


def _explored(scenario: str, name: str, *edit: str) -> Guard:
    return Guard(f"models: {name}", *edit, f"{_EXPLORE}[{scenario}]")


GUARDS = [
    _explored(
        "packs between snapshots",
        "a pack spans a snapshot",
        "COPY-21",
        "Packer._continues",
        "and not run.first <= self._cut_at < sequence",
        "",
    ),
    _explored(
        "packs between snapshots",
        "a pack spans the first of two snapshots in a row",
        "COPY-21",
        "Packer.cut",
        "if self._added == self._cut_at < sequence:",
        "if False:",
    ),
    _explored(
        "a pack at a handoff",
        "a pack is deleted because its segments are there",
        "COPY-21",
        "Collector.sweep",
        "self.delete(objects, held)",
        "self.delete(objects, [pack] if len(held) == pack.position[1] - pack.parent[1] else held)",
    ),
    _explored(
        "damage and a pack",
        "a sweep deletes segments without reading their pack",
        "COPY-21",
        "Collector.sweep",
        "sealed.get_shortcut(pack)",
        "pass",
    ),
    _explored(
        "a forget beside a pack",
        "a forget does not wait for its own pack",
        "COPY-15",
        "SnapshotScheduler.finish",
        "self._lock.acquire(self, STORE_WAIT_S)",
        "self._lock.try_acquire(self)",
    ),
    _explored(
        "a compact beside a pack",
        "a compact leaves its deletes to the background",
        "OPS-12",
        "SnapshotScheduler.take_and_erase",
        "self._collector.delete(self._snapshotter.sealed.objects, self._snapshotter.prune(0))",
        "self._delete_later(self._snapshotter.prune(0), is_all=True)",
    ),
    _explored(
        "a listing in pages",
        "a reader with no lease lists only once",
        "COPY-30",
        "CopiesView._list_twice",
        "later = self.objects.listing()",
        "later = listing",
    ),
    _explored(
        "an archived pack",
        "the archive is listed before the copy store",
        "COPY-29",
        "TenantObjects.listing",
        "found, archive = self._list(self._store), self._archive",
        "early, listed = self._list(self._archive), self._list(self._store)\n"
        "self._archived = {names.manifest_of(copy.name): self._archive for copy in early}\n"
        "self.packs = PackIndex(early)\n"
        "return early + listed",
    ),
    _explored(
        "an archived pack",
        "the archive is used before its marker",
        "COPY-29",
        "Packer.store",
        "objects.send_to_archive(epoch, name)\nobjects.put(name, data)",
        "objects._archived[name] = objects._archive\n"
        "objects.put(name, data)\n"
        "objects.send_to_archive(epoch, name)",
    ),
    _explored(
        "a marker is pruned",
        "a marker is deleted while the history needs its epoch",
        "COPY-29",
        "garbage",
        "return epoch in spans or any(each.position.epoch == epoch for each in snapshots)",
        "return False",
    ),
    _explored(
        "a new life with an archive",
        "a marker is deleted before its epoch's objects",
        "COPY-29",
        "in_stages",
        "return copy.kind, copy.is_chunk",
        "return copy.kind % Kind.MARKER, copy.is_chunk",
    ),
    Guard(
        "models: a commit needs the archive",
        "COPY-29",
        "SealedObjects.seal_segment",
        "return SealedSegment(seal_part, count)",
        "self.objects.send_to_archive(position.epoch, '')\nreturn SealedSegment(seal_part, count)",
        _STEPS + "commits_go_on_while_the_archive_is_down",
    ),
    Guard(
        "models: a difference is from an earlier commit of its own segment",
        "COPY-26",
        "Log.append",
        "previous |= untouched",
        "previous |= changes.previous",
        _STEPS + "commits_that_share_a_segment_give_differences_from_its_parent",
    ),
    Guard(
        "models: a commit leaves its new pages out of the checksum",
        "COPY-27",
        "ChangeTracker.follow",
        "checksum ^= page_checksum(page, number)",
        "checksum ^= page_checksum(page, number) if number <= old_count else 0",
        _STEPS + "commits_that_share_a_segment_give_differences_from_its_parent",
    ),
]
