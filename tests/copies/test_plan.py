"""The pure planning: its boundaries one by one, and the rest against plain sets."""

import itertools
import os

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tenure.copies import names, plan
from tenure.copies.plan import Branch, HistoryTree, Snapshot, Span, Timeline
from tenure.lease.rules import ORIGIN, LeaseRecord, Position

_MUTATING = os.environ.get("MUTANT_UNDER_TEST") or os.environ.get("TENURE_MUTATION")
thoroughly = settings(
    max_examples=60,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.differing_executors, HealthCheck.too_slow],
    phases=[Phase.generate] if _MUTATING else [Phase.generate, Phase.shrink],
)

EPOCHS = range(1, 5)
SEQUENCES = range(1, 4)
EMPTY = Snapshot(ORIGIN, 0)


def base(epoch):
    return names.parse(names.base_name(epoch))


def segment(epoch, sequence):
    return names.parse(names.segment_name(Position(epoch, sequence)))


def snapshot(epoch, sequence, time_ms=0):
    return Snapshot(Position(epoch, sequence), time_ms)


def listed(snapshot):
    return names.parse(names.snapshot_name(*snapshot))


def chunk(copy):
    return names.parse(names.chunk_name(copy.name, 0))


def segments_of(line):
    return [(e, n) for e, first, last in line.spans for n in range(first, last + 1)]


def objects_of(line):
    whole = {listed(s) for s in line.snapshots if s != EMPTY}
    return whole | {segment(*position) for position in segments_of(line)}


SNAPSHOTS = [snapshot(e, n, time_ms) for e in EPOCHS for n in range(4) for time_ms in (10, 20)]
WHOLE = [*map(listed, SNAPSHOTS), *itertools.starmap(segment, itertools.product(EPOCHS, SEQUENCES))]
EVERYTHING = [*map(base, EPOCHS), *WHOLE, *map(chunk, WHOLE)]


@st.composite
def lines(draw, below):
    """A line of the epochs below this one."""
    lengths = {epoch: draw(st.integers(0, 3)) for epoch in range(1, below)}
    possible = [s for s in SNAPSHOTS if s.position.sequence <= lengths.get(s.position.epoch, -1)]
    chosen = sorted(draw(st.sets(st.sampled_from([EMPTY, *possible]), min_size=1, max_size=5)))
    after = [
        (e, n) for e in lengths for n in range(1, lengths[e] + 1) if (e, n) > chosen[0].position
    ]
    runs = (list(run) for _, run in itertools.groupby(after, key=lambda position: position[0]))
    return Timeline(tuple(chosen), tuple(Span(*run[0], run[-1][1]) for run in runs))


@pytest.mark.spec("COPY-13", "COPY-14")
@thoroughly
@given(lines(below=3), st.lists(lines(below=3), max_size=2), st.data(), st.sampled_from([None, 2]))
def test_garbage_is_all_that_the_history_does_not_need(line, left, data, previous):
    own = data.draw(st.sets(st.sampled_from([s for s in SNAPSHOTS if s.position.epoch == 3])))
    kept = [*line.snapshots, *sorted(own)]
    kept = kept[data.draw(st.integers(0, len(kept) - 1)) :]
    line = plan.timeline_from(kept, line.spans)
    history = HistoryTree(line, tuple(Branch(branch, 0) for branch in left))

    needed = set().union(*map(objects_of, [line, *left]))
    needed |= {listed(s) for s in SNAPSHOTS if s.position.epoch == 3 and s >= kept[0]}
    needed |= {segment(3, n) for n in SEQUENCES if (3, n) > kept[0].position}
    needed |= {*map(chunk, needed), base(3), base(previous or 3)}
    needed |= {copy for copy in EVERYTHING if copy.position.epoch == 4}

    assert plan.garbage(EVERYTHING, history, 3, previous) == sorted(set(EVERYTHING) - needed)


@pytest.mark.spec("COPY-13")
@thoroughly
@given(lines(below=4), st.sampled_from([0, 15, 20, 30]), st.sampled_from([0, 5, 10, 20, 21]))
def test_trimming_keeps_two_snapshots_and_every_retained_moment(line, now_ms, retain_ms):
    def is_old(snapshot):
        return retain_ms == 0 or snapshot.time_ms <= now_ms - retain_ms

    expected = list(line.snapshots)
    while dated := [s for s in expected[1:-1] if is_old(s) or s.time_ms <= now_ms]:
        if not is_old(dated[0]):
            break
        del expected[: expected.index(dated[0])]

    kept = plan.trimmed(HistoryTree(line), now_ms, retain_ms).timeline

    assert list(kept.snapshots) == expected
    assert segments_of(kept) == [p for p in segments_of(line) if p > expected[0].position]


@pytest.mark.spec("COPY-13")
@pytest.mark.parametrize(("second_ms", "dropped"), [(101, 2), (100, 0), (91, 0), (90, 2)])
def test_trimming_looks_past_a_snapshot_dated_in_the_future(second_ms, dropped):
    times = 0, second_ms, 50, 95
    line = plan.Timeline(tuple(snapshot(1, number, time) for number, time in enumerate(times)))

    assert plan.trimmed(HistoryTree(line), 100, 10).timeline.snapshots == line.snapshots[dropped:]


@pytest.mark.spec("COPY-8", "COPY-13")
@thoroughly
@given(lines(below=3), st.integers(0, 3), st.data())
def test_a_continued_line_names_just_what_its_owner_left(line, last, data):
    possible = [s for s in SNAPSHOTS if (3, 0) <= s.position <= (3, last)]
    taken = [*line.snapshots, *sorted(data.draw(st.sets(st.sampled_from(possible), max_size=4)))]
    spans = (*line.spans, Span(3, 1, last))
    left = plan.timeline_from(taken[data.draw(st.integers(0, max(len(taken) - 2, 0))) :], spans)
    late = [listed(snapshot(2, 3, 99)), chunk(listed(snapshot(3, 3, 99))), chunk(segment(3, 4))]
    listing = [base(3), *objects_of(left), *late]

    found = plan.continued(line, listing, plan.head_of(listing, 3))

    # The origin has no object, so it shows as pruned only once a segment is.
    assert objects_of(found) == objects_of(left)
    assert found.snapshots[-2:] == left.snapshots[-2:]


@pytest.mark.spec("COPY-8")
@pytest.mark.parametrize(
    ("listing", "has_origin"),
    [([segment(1, 1)], True), ([segment(1, 2)], False), ([chunk(segment(1, 1))], False)],
)
def test_the_origin_stays_in_a_line_as_long_as_the_first_segment_does(listing, has_origin):
    taken = snapshot(1, 1), snapshot(1, 2)

    found = plan.continued(Timeline((EMPTY,)), [*listing, *map(listed, taken)], Position(1, 2))

    assert found.snapshots == (EMPTY,) * has_origin + taken


@pytest.mark.spec("COPY-8")
def test_an_origin_with_no_segment_after_it_gives_way_to_two_snapshots():
    taken = snapshot(1, 0, 1), snapshot(1, 0, 2)

    assert plan.continued(Timeline((EMPTY,)), [*map(listed, taken)], Position(1, 0)) == Timeline(
        taken
    )


@pytest.mark.spec("COPY-8", "COPY-15")
@pytest.mark.parametrize(("floor", "expected"), [(0, 3), (2, 3), (3, None)])
def test_the_base_to_continue_is_the_highest_above_the_floor(floor, expected):
    listing = [base(1), base(3), base(2), listed(snapshot(4, 0))]

    assert plan.base_to_continue(listing, floor) == expected


@pytest.mark.spec("COPY-11")
@pytest.mark.parametrize(
    ("copy", "floor", "is_stray"),
    [
        (segment(2, 9), 0, False),
        (segment(3, 1), 0, True),
        (segment(3, 1), 2, True),
        (segment(3, 1), 3, False),
        (chunk(segment(3, 1)), 0, True),
        (base(4), 0, False),
        (listed(snapshot(4, 0)), 0, False),
        (base(5), 0, True),
        (listed(snapshot(6, 0)), 0, True),
    ],
)
def test_what_is_out_of_place(copy, floor, is_stray):
    row = LeaseRecord(epoch=5, floor=floor, watermark=Position(2, 3))

    assert plan.unexpected_object([base(1), copy], row, 5) == (copy if is_stray else None)


@pytest.mark.spec("COPY-10")
@pytest.mark.parametrize(
    ("head", "floor", "is_short"),
    [
        ((2, 2), 1, True),
        ((1, 9), 1, True),
        ((2, 3), 1, False),
        ((3, 0), 1, False),
        ((0, 0), 2, False),
    ],
)
def test_what_falls_short_of_the_watermark(head, floor, is_short):
    row = LeaseRecord(epoch=5, floor=floor, watermark=Position(2, 3))

    assert plan.ends_before_watermark(Position(*head), row) == is_short


@pytest.mark.spec("COPY-13")
@pytest.mark.parametrize(
    ("time_ms", "retain_ms", "is_past"),
    [(90, 10, True), (91, 10, False), (100, 0, True), (200, 0, True), (200, 1, False)],
)
def test_what_is_past_retention(time_ms, retain_ms, is_past):
    assert plan.is_past_retention(time_ms, 100, retain_ms) == is_past


@pytest.mark.spec("COPY-8")
def test_spans_hold_both_of_their_ends():
    assert list(plan.positions([Span(1, 2, 3), Span(4, 1, 1)])) == [(1, 2), (1, 3), (4, 1)]


@pytest.mark.spec("OPS-17")
def test_an_epoch_with_no_object_left_got_nowhere():
    assert plan.head_of([base(2)], 3) == (0, 0)
