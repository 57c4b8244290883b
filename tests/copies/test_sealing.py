"""Keys, and what the store gets to see."""

import json
import zlib

import pytest

from models.defaults import ACME, ALICE, BOB, KEY
from models.format_reader import read_base, zstd
from tenure import CopyDamagedError, WrongKeyError
from tenure.copies import encoding
from tenure.copies.encoding import Base, decode_base, encode_base, seal, unseal
from tenure.copies.plan import Branch, HistoryTree, Snapshot, Span, Timeline
from tenure.lease.rules import Position
from tests.copies.support import (
    SNAPSHOT,
    base_of,
    exported,
    flipped,
    ledger_file,
    refusal,
    serve,
    whole,
    write,
)

pytestmark = pytest.mark.spec("COPY-16")

NEW_KEY = bytes(range(100, 132))
ZSTD_MAGIC = zstd.compress(b"")[:4]


def test_nothing_stored_holds_a_row_or_a_key_in_clear_or_merely_compressed(
    fleet, replica, tmp_path
):
    replica.import_ledger(ACME, ALICE, ledger_file(tmp_path, "marker-imported"))
    write(replica.open(), "marker-written", SNAPSHOT)
    keys = KEY, base_of(fleet, 2).data_key

    for data in fleet.copies.objects.values():
        for secret in b"marker", b"booking", b"retain", ZSTD_MAGIC, *keys:
            assert secret not in data
            assert secret.hex().encode() not in data


def test_every_bit_of_a_sealed_object_counts():
    sealed = seal(KEY, "name", b"content")
    assert unseal(KEY, "name", sealed) == b"content"

    for index in range(len(sealed)):
        for harmed in flipped(sealed, index), sealed[:index]:
            with pytest.raises(CopyDamagedError):
                unseal(KEY, "name", harmed)


def test_the_same_content_is_never_sealed_under_the_same_key_twice():
    assert seal(KEY, "name", b"content")[4:36] != seal(KEY, "name", b"content")[4:36]


def test_copies_are_compressed():
    assert len(seal(KEY, "name", bytes(100_000))) < 200


def test_each_tenant_has_a_data_key_of_its_own(fleet, replica):
    serve(fleet)
    serve(fleet)
    replica.open(BOB)
    [bobs] = fleet.copies.list(f"{ACME}/{BOB}/")

    assert base_of(fleet, 1).data_key == base_of(fleet, 2).data_key
    assert len(base_of(fleet, 1).data_key) == 32
    assert read_base(fleet.copies.objects, bobs, KEY).data_key != base_of(fleet, 1).data_key


def test_a_base_comes_back_as_it_went_in():
    line = Timeline((Snapshot(Position(1, 2), 3),), (Span(1, 3, 4),))
    base = Base(NEW_KEY, HistoryTree(line, (Branch(line, 5),)), time_ms=6, retain_ms=7)

    assert decode_base(encode_base(base, "name", "store", KEY), "name", "store", [KEY]) == base


def test_a_base_does_not_show_its_key_in_a_traceback():
    assert repr(Base(KEY, None, 0, 0)) == "<Base>"


def test_the_wrong_key_is_refused_with_the_id_of_the_right_one(fleet, tmp_path):
    serve(fleet, "1A")

    told = refusal(fleet, WrongKeyError, key=NEW_KEY)

    assert base_of(fleet, 1).header["key"] in told
    with pytest.raises(WrongKeyError):
        exported(fleet.replica(key=NEW_KEY), tmp_path)


def test_any_listed_key_opens_and_the_first_wraps_from_then_on(fleet):
    serve(fleet, "1A")

    assert serve(fleet, "2A", key=[NEW_KEY, bytes(32), KEY]) == ["1A", "2A"]

    refusal(fleet, WrongKeyError, key=KEY)
    assert serve(fleet, key=NEW_KEY) == ["1A", "2A"]


@pytest.mark.parametrize(
    "forge",
    [
        lambda header: json.dumps(header | {"more": 1}),
        lambda header: json.dumps(header | {"data_key": "00"}),
        lambda header: json.dumps(header | {"data_key": "not hex"}),
        lambda header: json.dumps(header | {"data_key": 1}),
        lambda header: json.dumps({"store": header["store"]}),
        lambda header: "[]",
        lambda header: "{",
    ],
)
def test_a_changed_header_does_not_verify_though_its_crc_is_right(fleet, forge):
    serve(fleet)
    name = whole(fleet, "1/base")
    data = fleet.copies.objects[name]
    header = forge(base_of(fleet, 1).header).encode()
    forged = data[:4] + len(header).to_bytes(4) + header + data[8 + int.from_bytes(data[4:8]) : -4]
    fleet.copies.objects[name] = forged + zlib.crc32(forged).to_bytes(4)

    assert f"{name} does not verify;" in refusal(fleet, CopyDamagedError)


def test_a_compressor_is_used_again_and_carries_nothing_over():
    encoding._compressors.clear()

    sealed = [encoding.seal(bytes(32), "name", b"a page" * 100) for _ in range(2)]

    assert len(encoding._compressors) == 1
    assert len(sealed[0]) == len(sealed[1])
    assert encoding.unseal(bytes(32), "name", sealed[1]) == b"a page" * 100
