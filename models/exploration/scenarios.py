"""The scenarios: `SMALL` is explored by `pytest`, and `LARGE` by `python -m models.exploration`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from itertools import combinations_with_replacement

from models.exploration.client import DAY_S, TICK_S, NotRekeyedError
from models.exploration.replica import ExploredSetup
from tenure import TenantExistsError, UnknownTenantError, UsageError
from tenure.copies.names import Kind, ObjectName

KEY, OLD_KEY = bytes(range(32)), bytes(32)

_BEYOND_THE_MODEL = "import", "replace", "rollback", "recover", "rekey"


@dataclass(frozen=True)
class Scenario:
    """The bounds of one exploration: a script for each replica, and the faults that may happen."""

    name: str
    scripts: Mapping[str, str]
    """By replica, in the language of client.py. "old" has only the old key, and no archive."""
    faults: int = 0
    """How many calls may get no answer. A call's immediate retry may then fail too."""
    damage: bool = False
    """Whether any one stored object may be damaged, at any moment."""
    last_runs_alone: bool = False
    """The last replica starts at any moment, and the others then wait until its script ends."""
    archive: bool = False
    paged: bool = False
    """The last replica, which must take no lease, lists in two calls: packs, and then segments."""
    slow_listings: bool = False
    """Whether anything may happen between the two listings of a reader with no lease."""
    slow_deletes: bool = False
    """Whether a replica's other calls may overtake its deletes. With `&` they always may."""
    rpo: float = 0
    retain: float = 0
    refusals: tuple[type[Exception], ...] = ()
    """Errors that the scripts give cause for, beyond those of a lost lease or a failed call."""
    constants: Mapping[str, int] = field(default_factory=dict)
    """Shipped thresholds that are lowered, so that a short script reaches them."""
    must_store: Callable[[ObjectName], bool] | None = None
    """Tells the kind of copy that the thresholds are lowered for. Some state must have one."""
    checks: tuple[str, ...] = ()
    """The requirements in spec/ that it bears on."""

    def is_within_model(self) -> bool:
        """Whether every step of this scenario must be a step of the proved model."""
        scripts = " ".join(self.scripts.values())
        return not self.damage and not any(verb in scripts for verb in _BEYOND_THE_MODEL)

    def setup_of(self, replica: str) -> ExploredSetup:
        keys = [OLD_KEY] if replica == "old" else [KEY, OLD_KEY]
        return ExploredSetup(
            {"key": keys, "rpo": self.rpo, "retain": self.retain},
            has_archive=self.archive and replica != "old",
            lists_in_pages=self.paged and replica == list(self.scripts)[-1],
            repeats_listings=not self.slow_listings,
            deletes_first=not self.slow_deletes and "&" not in self.scripts.get(replica, ""),
        )


def _is_pack(copy: ObjectName) -> bool:
    return copy.kind is Kind.PACK


def _is_marker(copy: ObjectName) -> bool:
    return copy.kind is Kind.MARKER


def _is_chunk(copy: ObjectName) -> bool:
    return copy.is_chunk


_EARLY_PACKS = {
    "tenure.copies.packs.PACK_SEGMENTS": 2,
    "tenure.copies.packs.MIN_SEGMENTS": 2,
    "tenure.replica.registry.MAINTENANCE_S": TICK_S / 4,
}
_PACKS = {"constants": _EARLY_PACKS, "must_store": _is_pack}
_ARCHIVE = {"archive": True, "must_store": _is_marker}
_TWO_WRITES = "open write write"
_CHUNKS = {"constants": {"tenure.copies.encoding.PART_BYTES": 4096}, "must_store": _is_chunk}
_NEW_LIFE = "forget open write release"
_TWO_SNAPSHOTS = "open write snapshot write snapshot"


def _scenario(name: str, *scripts: str, old: str = "", **bounds) -> Scenario:
    first = {"old": old} if old else {}
    return Scenario(name, first | dict(zip("abc", scripts, strict=False)), **bounds)


def _checking(requirements: str, *scenarios: Scenario, **bounds) -> list[Scenario]:
    return [replace(each, checks=tuple(requirements.split()), **bounds) for each in scenarios]


SMALL = [
    *_checking(
        "COPY-2 COPY-3 COPY-4 COPY-6 COPY-8 COPY-12",
        _scenario("two first opens", "open write", "open write"),
        _scenario("a commit with a failed call", "open / write write", "open", faults=1),
        _scenario("an open with a failed call", "open write /", "open write", faults=1),
        _scenario("two openers and an owner", "open write / write", "open", "open"),
        _scenario("a handoff and back", "open write / write release open", "open write release"),
        _scenario("a renewal during an open", "open write /", "&tick open write"),
        _scenario("commits after an outage", "open write! / &tick write", "open"),
        _scenario("a renewal during a commit", "open / &tick write", "open"),
        _scenario("a renewal during a handoff", "open write / &tick release", "open"),
    ),
    *_checking(
        "COPY-6 COPY-24",
        _scenario("an abandon beside a commit", "open / &abandon write write", "open"),
        _scenario("a handoff beside a commit", "open / &release write", "open"),
    ),
    *_checking(
        "COPY-5 READ-2 READ-3",
        _scenario("a strict read", "open write / strict_read", "open write"),
        _scenario("two strict reads", "open write / &strict_select strict_read", "open write"),
        _scenario("a strict read beside a commit", "open / &strict_read write", "open write"),
        _scenario("a read beside a commit", "open / &read write", "open"),
        _scenario("a read after an outage", "open write! / read", "open"),
    ),
    *_checking(
        "COPY-13 COPY-14",
        _scenario("a prune", f"{_TWO_SNAPSHOTS} / write prune", "open write"),
        _scenario("two prunes", "open write snapshot / prune", "open prune"),
        _scenario("a prune with a failed call", "open write snapshot / write prune", faults=1),
        _scenario("a prune after retain", f"{_TWO_SNAPSHOTS} / prune", "open", retain=DAY_S),
        _scenario("a snapshot beside a commit", "open write snapshot / &snapshot write", "open"),
        _scenario("a chunked snapshot", "open write / snapshot", "open", **_CHUNKS),
        _scenario("chunks with a failed call", "open / write snapshot", **_CHUNKS, faults=1),
    ),
    *_checking(
        "COPY-21",
        _scenario("a pack", f"{_TWO_WRITES} / pack write", "open", **_PACKS),
        _scenario("a renewal during a pack", f"{_TWO_WRITES} / tick", **_PACKS),
        _scenario("a pack with a failed call", f"{_TWO_WRITES} / release", **_PACKS, faults=1),
        _scenario("a pack at a handoff", f"{_TWO_WRITES} / release", "open", **_PACKS),
        _scenario("a pack and a prune", f"{_TWO_WRITES} pack / prune", "open", **_PACKS),
        _scenario(
            "packs between snapshots",
            f"{_TWO_WRITES} snapshot / write snapshot strict_write strict_write release",
            **_PACKS,
            retain=DAY_S,
            rpo=TICK_S,
        ),
        _scenario(
            "a pack after an outage",
            "open write write! snapshot! write snapshot! write tick! / write write release",
            constants=_EARLY_PACKS | {"tenure.replica.snapshots.RETRY_S": 0},
            must_store=_is_pack,
        ),
        _scenario("a compact beside a pack", f"{_TWO_WRITES} / pack compact", **_PACKS),
        _scenario(
            "a compact before a pack",
            f"{_TWO_WRITES} / compact write write release",
            **_PACKS,
        ),
        _scenario("a forget beside a pack", f"{_TWO_WRITES} / pack forget", **_PACKS),
    ),
    *_checking(
        "COPY-17 COPY-30",
        _scenario("an export beside a pack", f"{_TWO_WRITES} / release", "export", **_PACKS),
        _scenario("a listing in pages", f"{_TWO_WRITES} / pack", "export", **_PACKS, paged=True),
        _scenario(
            "an export beside an archive", f"{_TWO_WRITES} / pack", "export", **_PACKS, archive=True
        ),
        _scenario("an export lists beside a prune", "open write snapshot / prune", "export"),
        slow_listings=True,
    ),
    *_checking(
        "COPY-28",
        _scenario("deletes beside a handoff", f"{_TWO_SNAPSHOTS} / snapshot release", "open"),
        _scenario(
            "parallel deletes",
            "open write write write / prune",
            "open",
            constants={"tenure.copies.garbage.DELETES_PER_THREAD": 1},
            last_runs_alone=True,
        ),
        slow_deletes=True,
    ),
    *_checking(
        "COPY-29",
        _scenario("an archived pack", f"{_TWO_WRITES} / release", "open", **_PACKS, archive=True),
        _scenario("an archive with a failed call", "open write / snapshot", **_ARCHIVE, faults=1),
        _scenario("a marker after an outage", "open write snapshot! / snapshot", **_ARCHIVE),
        _scenario("a marker is pruned", "open write snapshot /", "open prune", **_ARCHIVE),
        _scenario(
            "a new life with an archive",
            "open write / snapshot",
            "forget open write snapshot",
            **_ARCHIVE,
            last_runs_alone=True,
        ),
        _scenario(
            "an archive is added", "open prune", old="open write snapshot / write", **_ARCHIVE
        ),
    ),
    *_checking(
        "COPY-7",
        _scenario("a handoff with rpo", "open / write write release", "open"),
        _scenario("a close with rpo", "open / write write close"),
        _scenario("rpo runs out", "open / write tick write", "open"),
        _scenario("an outage with rpo", "open write! / &tick write strict_select"),
        _scenario("strict calls with rpo", "open / write strict_read strict_write", "open"),
        _scenario("a snapshot with rpo", "open / write snapshot write snapshot", "open"),
        rpo=TICK_S,
    ),
    *_checking(
        "COPY-15",
        _scenario("a forget", "open write / write", "forget open write"),
        _scenario("a forget and an opener", "open write snapshot /", "forget", "open write"),
        _scenario("a renewal during a forget", "open write / &tick forget"),
        _scenario("a forget with a failed call", "open write / forget open", faults=1),
    ),
    *_checking(
        "COPY-17",
        _scenario("an export", "open write snapshot / write prune", "export"),
        _scenario(
            "an export and a forget",
            "open write / forget",
            "export",
            refusals=(UnknownTenantError,),
        ),
    ),
    *_checking(
        "COPY-18",
        _scenario("a first import", "open write", "import", refusals=(TenantExistsError,)),
        _scenario("a replacing import", "open write / write", "replace open", retain=DAY_S),
        _scenario("a renewal during an import", "open write /", "&tick replace"),
        _scenario("an import with a failed call", "open write /", "replace open", faults=1),
    ),
    *_checking(
        "OPS-5 OPS-6",
        _scenario(
            "a rollback and its undo", "open write write / write", "rollback:1.1 undo_rollback"
        ),
        _scenario(
            "a rollback within retain", f"{_TWO_SNAPSHOTS} / snapshot snapshot", "rollback:1.1"
        ),
        retain=DAY_S,
    ),
    *_checking(
        "OPS-5",
        _scenario(
            "a rollback and a prune",
            "open write write / prune",
            "rollback:1.1",
            refusals=(UsageError,),
        ),
        _scenario(
            "a rollback and a forget",
            "open write / forget",
            "rollback:1.1",
            refusals=(UnknownTenantError,),
        ),
    ),
    *_checking(
        "OPS-11",
        _scenario("a rekey", "rekey", "open", old="open write release /"),
        refusals=(NotRekeyedError,),
    ),
    *_checking(
        "OPS-12",
        _scenario("a compact", "open write / compact", "open write"),
        _scenario("a compact beside a snapshot", "open write / &snapshot compact"),
        retain=DAY_S,
    ),
    *_checking(
        "COPY-15 OPS-5",
        *(
            _scenario(f"a new life overtakes {verb}", "open write /", verb, _NEW_LIFE)
            for verb in ("open write", "export", "replace", "rollback:1.1")
        ),
        last_runs_alone=True,
        refusals=(UnknownTenantError, UsageError),
    ),
    *_checking(
        "COPY-9 COPY-10 OPS-8 OPS-9",
        _scenario("damage and a takeover", f"{_TWO_SNAPSHOTS} write /", "open write"),
        _scenario("damage and a prune", f"{_TWO_SNAPSHOTS} / write prune", "open"),
        _scenario(
            "damage and a pack", f"{_TWO_WRITES} / release", "open", **_PACKS, last_runs_alone=True
        ),
        _scenario("damage and two owners", "open write / write", "open write"),
        _scenario("a recovery beside an owner", "open write / write", "diagnose recover"),
        damage=True,
    ),
    *_checking(
        "COPY-25",
        _scenario("an owner heals", "open write / export release", "open"),
        _scenario(
            "a forgotten owner heals",
            "open write / export release",
            "forget",
            refusals=(UnknownTenantError,),
        ),
        damage=True,
    ),
]

# With one more failed call, each of these alone would add too much to CI's time.
_TOO_LARGE = {
    *("a handoff and back", "a pack", "a forget and an opener", "a rekey"),
    *("a recovery beside an owner", "an owner heals", "a forgotten owner heals"),
    *("a listing in pages", "an export beside an archive", "deletes beside a handoff"),
}
_VERBS = "open write", "open prune", "open compact", "forget", "replace", "rollback:1.1"

LARGE = [
    *(replace(each, faults=1) for each in SMALL if not each.faults and each.name not in _TOO_LARGE),
    _scenario("a commit with two failed calls", "open / write write", "open", faults=2),
    *(
        _scenario(
            f"{one} and {other}",
            "open write snapshot write /",
            one,
            other,
            retain=DAY_S,
            refusals=(UnknownTenantError, UsageError),
        )
        for one, other in combinations_with_replacement(_VERBS, 2)
    ),
]
