"""The frame parser, on frames however they are cut up, and on anything else."""

from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from models.hypothesis_settings import quick
from tenure import LimitError
from tenure.link import frames
from tenure.link.frames import MAX_FRAME_BYTES, FrameReader, encode, pack
from tenure.link.network import LinkLostError

pytestmark = pytest.mark.spec("LINK-4")

SCALARS = st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.text() | st.binary()
VALUES = st.recursive(
    SCALARS | st.floats(allow_nan=False),
    lambda inner: st.lists(inner).map(tuple) | st.dictionaries(st.text(), inner),
    max_leaves=6,
)
FRAMES = st.builds(
    lambda kind, fields: (kind, *fields), st.integers(0, 40), st.lists(VALUES, max_size=3)
)


def framed(payload):
    return len(payload).to_bytes(4) + payload


def read(data, piece_bytes):
    reader = FrameReader()
    pieces = (data[at : at + piece_bytes] for at in range(0, len(data), piece_bytes))
    return [frame for piece in pieces for frame in reader.feed(piece)]


@quick(max_examples=60)
@given(st.lists(FRAMES, max_size=4), st.integers(1, 100))
def test_frames_arrive_as_sent_however_their_bytes_are_cut_up(sent, piece_bytes):
    assert read(b"".join(encode(*frame) for frame in sent), piece_bytes) == sent


@st.composite
def damaged_frames(draw):
    data = bytearray(encode(*draw(FRAMES)) * 2)
    for _ in range(draw(st.integers(1, 4))):
        data[draw(st.integers(0, len(data) - 1))] = draw(st.integers(0, 255))
    return bytes(data)


@quick(max_examples=400)
@given(st.binary() | st.binary().map(framed) | damaged_frames(), st.integers(1, 100))
def test_any_bytes_give_frames_or_end_the_link(data, piece_bytes):
    with suppress(LinkLostError):
        for frame in read(data, piece_bytes):
            assert (type(frame), type(frame[0])) == (tuple, int)


@pytest.mark.parametrize(
    "payload",
    [
        *map(pack, [None, 7, "a", (), ("a",), (True,), {"a": 1}]),
        *(b"", b"\xc1", b"\x92\x01", b"\x91\x01\x00", b"\x92\x01\xa1\xff", b"\x92\x01\x81\x01\x01"),
        b"\x91" * 5000,
        b"\xdd\xff\xff\xff\xff",
        b"\x92\x01\xd6\xfe\x00\x00\x00\x00",
        b"\x92\x01\xd4\xff\x00",
    ],
    ids=lambda payload: payload[:8].hex(),
)
def test_what_is_no_frame_ends_the_link(payload):
    with pytest.raises(LinkLostError, match="unexpected"):
        FrameReader().feed(framed(payload))


def test_an_oversized_frame_is_refused_at_its_header():
    assert FrameReader().feed(MAX_FRAME_BYTES.to_bytes(4)) == []
    with pytest.raises(LinkLostError, match="too large"):
        FrameReader().feed((MAX_FRAME_BYTES + 1).to_bytes(4))


def test_an_oversized_frame_is_never_sent(monkeypatch):
    monkeypatch.setattr(frames, "MAX_FRAME_BYTES", 10)

    assert len(encode(1, bytes(6))) == 14
    with pytest.raises(LimitError, match="over 10 bytes"):
        encode(1, bytes(7))
