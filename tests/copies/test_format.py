"""The stored format, held to spec/format.md from both sides.

format_1.json was stored by version 0.1.0 and is never made again. Its ledger was written to,
replaced by an import with 512-byte pages, and written to in two more epochs. The second of those
fell back past a damaged snapshot. Parts held two pages, so most copies are in chunks.
"""

import base64
import json
import zlib
from pathlib import Path

import pytest

from models import format_reader
from models.defaults import ACME, ALICE, KEY
from tenure import StoreMismatchError
from tenure.copies import names
from tenure.copies.names import Kind
from tenure.lease.rules import LeaseRecord, Position
from tests.copies.support import (
    PREFIX,
    SNAPSHOT,
    UnorderedCopies,
    base_of,
    deaths,
    exported,
    flip,
    ledger_file,
    refusal,
    seats_in,
    serve,
    short,
    whole,
    write,
)
from tests.fleet import pack_early

pytestmark = pytest.mark.spec("COPY-20")

STORED_SEATS = ["imported", "3A", "long" * 400, "4A"]
E = f"e{12:016}/"


@pytest.fixture
def format_1(fleet):
    stored = json.loads(Path(__file__).with_name("format_1.json").read_text())
    fleet.leases.identity = lambda: stored["store"]
    watermark = Position(*stored["watermark"])
    fleet.leases.set_row(LeaseRecord(epoch=watermark.epoch, watermark=watermark))
    for name, text in stored["objects"].items():
        fleet.copies.objects[PREFIX + name] = base64.b64decode(text)


def read_independently(fleet, folder, line=None, start=-1):
    base, newest = format_reader.newest_line(fleet.copies.objects, PREFIX, KEY)
    path = folder / "read.db"
    path.write_bytes(
        format_reader.read_ledger(
            fleet.copies.objects, PREFIX, base.data_key, line or newest, start
        )
    )
    return seats_in(path)


@pytest.mark.usefixtures("format_1")
def test_format_1_exports_opens_and_takes_more_writes(fleet, replica, tmp_path):
    assert exported(replica, tmp_path) == STORED_SEATS
    assert serve(fleet, "5A") == serve(fleet) == [*STORED_SEATS, "5A"]


@pytest.mark.usefixtures("format_1")
def test_the_first_open_converts_it_and_rewrites_nothing(fleet, replica):
    before = dict(fleet.copies.objects)
    for _ in range(2):
        replica.open().release()

    fleet.world.settle()
    converted = [event.epoch for event in replica.events if event.kind == "converted"]
    assert converted == [fleet.row().epoch - 1]
    old, new = (
        {name: data for name, data in fleet.copies.objects.items() if data[3] == version}
        for version in (1, 2)
    )
    assert (old.items() <= before.items(), [*map(short, new)]) == (True, ["5/base", "6/base"])


@pytest.mark.usefixtures("format_1")
def test_a_first_open_cut_off_at_any_store_call_loses_nothing(fleet, tmp_path):
    for _ in deaths(fleet, lambda replica: replica.open().release(), retain=None):
        assert serve(fleet, "5A", retain=None) == [*STORED_SEATS, "5A"]
        assert read_independently(fleet, tmp_path, start=0) == [*STORED_SEATS, "5A"]


@pytest.mark.usefixtures("format_1")
def test_format_1_falls_back(fleet):
    flip(fleet, "4/snapshot-0.0")

    assert serve(fleet) == STORED_SEATS


@pytest.mark.usefixtures("format_1")
def test_format_1_keeps_its_branch_through_an_open(fleet, tmp_path):
    serve(fleet, retain=None)

    [(branch, _)] = base_of(fleet, 5).body["branches"]
    assert read_independently(fleet, tmp_path, branch) == ["replaced"]


@pytest.mark.usefixtures("format_1")
def test_the_specification_describes_format_1(fleet, tmp_path):
    for start in 0, 1:
        assert read_independently(fleet, tmp_path, start=start) == STORED_SEATS


@pytest.mark.usefixtures("small_parts")
@pytest.mark.parametrize("imported", [[], ["0A"]], ids=["from the origin", "from an import"])
def test_the_specification_describes_what_is_written_today(fleet, replica, tmp_path, imported):
    if imported:
        replica.import_ledger(ACME, ALICE, ledger_file(tmp_path, *imported))
    serve(fleet, "1A", SNAPSHOT, "long" * 3000)
    write(replica.open(), SNAPSHOT, "2A", SNAPSHOT, "2B")

    for start in range(4):
        found = read_independently(fleet, tmp_path, start=start)
        assert found == [*imported, "1A", "long" * 3000, "2A", "2B"]
    header = base_of(fleet, 2).header
    assert (list(header), header["store"]) == (
        ["store", "key", "data_key"],
        fleet.leases.identity(),
    )


@pytest.mark.parametrize("hidden_by", ["a pack", "an archive"])
def test_an_older_reader_finds_no_segment_missing_and_so_reaches_the_base(
    fleet, monkeypatch, hidden_by
):
    def notices():
        return [name.removeprefix(PREFIX) for name in fleet.copies.list(PREFIX) if "merge" in name]

    pack_early(monkeypatch, 2)
    archive = UnorderedCopies() if hidden_by == "an archive" else None
    serve(fleet, "A", archive=archive)
    assert notices() == []

    serve(fleet, *(("B", SNAPSHOT) if archive else ("B", "C")), archive=archive)

    assert notices() == [f"e{2:016}/merge-{'9' * 16}-{0:016}-{0:016}-{0:016}"]
    assert names.parse(*notices())[:2] == (Kind.NOTICE, (2, 0))
    for _ in range(2):
        serve(fleet, archive=archive)
    assert notices() == []


def test_a_newer_version_is_refused_by_name(fleet):
    serve(fleet)
    name = whole(fleet, "1/base")
    newer = b"TNR\x03 laid out in some other way"
    fleet.copies.objects[name] = newer + zlib.crc32(newer).to_bytes(4)

    assert f"{name} is in format 3; upgrade" in refusal(fleet, StoreMismatchError)


@pytest.mark.parametrize(
    ("name", "kind", "sequence", "time_ms", "is_chunk"),
    [
        (f"{E}base", Kind.BASE, 0, 0, False),
        (f"{E}segment-{34:016}", Kind.SEGMENT, 34, 0, False),
        (f"{E}segment-{34:016}.000000", Kind.SEGMENT, 34, 0, True),
        (f"{E}snapshot-{0:016}-{56:016}", Kind.SNAPSHOT, 0, 56, False),
        (f"{E}snapshot-{34:016}-{56:016}.000007", Kind.SNAPSHOT, 34, 56, True),
        (f"{E}archive-{'0f' * 16}", Kind.MARKER, 0, 0, False),
        (f"{E}archive-0f", Kind.UNKNOWN, 0, 0, False),
        (f"{E}pack-{34:016}-{1:016}.000000", Kind.UNKNOWN, 0, 0, False),
        (f"{E}base.000000", Kind.UNKNOWN, 0, 0, False),
        (f"{E}base\n", Kind.UNKNOWN, 0, 0, False),
        (f"{E}segment-34", Kind.UNKNOWN, 0, 0, False),
        (f"{E}segment-{34:016}.000000.tmp", Kind.UNKNOWN, 0, 0, False),
        (f"{E}snapshot-{34:016}", Kind.UNKNOWN, 0, 0, False),
    ],
)
def test_what_a_name_says(name, kind, sequence, time_ms, is_chunk):
    assert names.parse(name) == (kind, (12, sequence), name, time_ms, is_chunk, (0, 0))


def test_the_name_of_a_pack_or_a_merge_gives_both_of_its_ends():
    pack, merge = f"{E}pack-{9:016}-{7:016}", f"{E}merge-{9:016}-{5:016}-{2:016}-{7:016}.000001"

    assert names.parse(pack) == (Kind.PACK, (12, 9), pack, 0, False, (12, 6))
    assert names.parse(merge) == (Kind.MERGE, (12, 9), merge, 0, True, (2, 7))


@pytest.mark.parametrize("name", ["", "base", "e12/base", f"x/{E}base", f"e{'٣' * 16}/base"])
def test_a_name_in_no_epoch_says_nothing(name):
    assert names.parse(name) is None
