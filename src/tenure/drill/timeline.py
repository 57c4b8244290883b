"""DRILL-11: a history as an SVG picture. Time runs to the right, and wraps like a score."""

import math
from collections.abc import Iterator, Sequence
from html import escape

from tenure.drill.checker import Violation
from tenure.drill.history import History, Kind, Outcome

TERMS_PER_STAFF = 20

_WIDTH, _LEFT, _RIGHT = 1200, 76, 24
_HEADER, _FAULT_LABELS, _ROW, _BAR, _AXIS = 68, 48, 30, 20, 34
_LABEL_LINES, _LINE_HEIGHT, _LETTER_WIDTH = 3, 14, 6.5
_INK, _FAINT, _BAND, _RESTORE, _RED = "#1f2933", "#616e7c", "#eceff3", "#9aa5b1", "#d00000"
_REPLICAS = "#1f6fb2", "#2a7f62", "#a85d00", "#7b52ab", "#0b7c8c", "#a8437f", "#66701c"


def draw(history: History, violations: Sequence[Violation], ttl: float, title: str) -> str:
    began_at = min((grant.heard_at for grant in history.grants), default=0)
    times = [each.ended_at for each in history.operations] + [v.at or 0 for v in violations]
    length_s = max(max(times, default=0) - began_at, ttl)
    count = math.ceil(length_s / (TERMS_PER_STAFF * ttl))
    tenants = sorted({*history.ledgers, *(each.tenant for each in history.operations)})
    staff_height = _FAULT_LABELS + _ROW * len(tenants) + _AXIS
    height = _HEADER + count * staff_height
    span_s = length_s / count
    staves = [
        _Staff(began_at + n * span_s, span_s, _HEADER + n * staff_height, tenants)
        for n in range(count)
    ]
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}"'
        f' viewBox="0 0 {_WIDTH} {height}" font-family="sans-serif" font-size="11">',
        f"<title>{escape(title)}</title>",
        _box(0, 0, _WIDTH, height, "#ffffff"),
        _text(_LEFT, 24, title, _INK, 'font-size="15" font-weight="bold"'),
        *_legend(46),
    ]
    for layer in _faults, _restores, _terms, _unknown_writes:
        lines += layer(history, staves)
    for staff in staves:
        lines += staff.frame(began_at, max(1, round(ttl)))
        lines += _violations(violations, staff)
    return "\n".join([*lines, "</svg>\n"])


class _Staff:
    """One stretch of time, with a row for each tenant."""

    def __init__(self, start: float, span_s: float, top: int, tenants: Sequence[int]) -> None:
        self.top = top
        self.bottom = top + _FAULT_LABELS + _ROW * len(tenants)
        self.rows = {tenant: top + _FAULT_LABELS + _ROW * n for n, tenant in enumerate(tenants)}
        self._start = start
        self._end = start + span_s
        self._scale = (_WIDTH - _LEFT - _RIGHT) / span_s

    def place(self, start: float, end: float) -> tuple[float, float] | None:
        """The left edge and the width of as much of this stretch as lies here."""
        start, end = max(start, self._start), min(end, self._end + 1e-9)
        if start > end:
            return None
        return _LEFT + (start - self._start) * self._scale, max((end - start) * self._scale, 1)

    def frame(self, zero: float, step_s: int) -> Iterator[str]:
        for tenant, y in self.rows.items():
            yield _text(_LEFT - 8, y + 14, f"tenant {tenant}", _INK, 'text-anchor="end"')
        yield _box(_LEFT, self.bottom, _WIDTH - _LEFT - _RIGHT, 1, _FAINT)
        first = math.ceil((self._start - zero) / step_s) * step_s
        for second in range(first, math.floor(self._end - zero) + 1, step_s):
            x = _LEFT + (zero + second - self._start) * self._scale
            yield _box(x, self.bottom, 1, 4, _FAINT)
            yield _text(x, self.bottom + 16, f"{second} s", _FAINT, 'text-anchor="middle"')


def _placed(
    staves: Sequence[_Staff], start: float, end: float
) -> Iterator[tuple[_Staff, float, float]]:
    return ((staff, *place) for staff in staves if (place := staff.place(start, end)))


def _faults(history: History, staves: Sequence[_Staff]) -> Iterator[str]:
    labels = []
    for n, fault in enumerate(history.faults):
        label = f"r{fault.replica} {fault.kind}{' (stall)' if fault.stalled else ''}"
        for staff, x, width in _placed(staves, fault.began_at, fault.ended_at):
            y = staff.top + n % _LABEL_LINES * _LINE_HEIGHT
            yield _box(x, y, width, staff.bottom - y, _BAND)
            yield _box(x, y, 1, staff.bottom - y, _RESTORE)
            left = min(x + 4, _WIDTH - _LETTER_WIDTH * len(label))
            labels.append(_text(left, y + 11, label, _INK))
    yield from labels  # last, or the next band would cover them


def _restores(history: History, staves: Sequence[_Staff]) -> Iterator[str]:
    for (tenant, _), span in history.restores().items():
        for staff, x, width in _placed(staves, *span):
            yield _box(x, staff.rows[tenant], width, _BAR, _RESTORE)


def _terms(history: History, staves: Sequence[_Staff]) -> Iterator[str]:
    for (tenant, epoch), writes in history.terms().items():
        replica = writes[0].replica
        tip = f"replica {replica}, epoch {epoch}: {len(writes)} writes acknowledged"
        for staff, x, width in _placed(staves, writes[0].sent_at, writes[-1].ended_at):
            y = staff.rows[tenant]
            yield _box(x, y, width, _BAR, _REPLICAS[(replica - 1) % len(_REPLICAS)], tip)
            labels = f"r{replica} e{epoch}", f"e{epoch}"
            if fitting := [each for each in labels if _LETTER_WIDTH * len(each) + 5 <= width]:
                yield _text(x + 3, y + 14, fitting[0], "#ffffff")


def _unknown_writes(history: History, staves: Sequence[_Staff]) -> Iterator[str]:
    for write in history.select(Outcome.UNKNOWN, Kind.WRITE):
        for staff, x, _ in _placed(staves, write.ended_at, write.ended_at):
            yield _box(x - 1, staff.rows[write.tenant] + _BAR + 1, 3, 5, _INK)


def _violations(violations: Sequence[Violation], staff: _Staff) -> Iterator[str]:
    for each in violations:
        if each.at is not None and (place := staff.place(each.at, each.at)):
            for tenant, y in staff.rows.items():
                if each.tenant in (tenant, None):
                    yield _box(place[0] - 1, y - 4, 3, _BAR + 8, _RED, each.text)


def _legend(y: int) -> Iterator[str]:
    x: float = _LEFT
    for colour, width, meaning in (
        (_REPLICAS[0], 22, "replica (r) acknowledging writes in an epoch (e)"),
        (_RESTORE, 22, "restore"),
        (_BAND, 22, "fault"),
        (_INK, 3, "unknown outcome"),
        (_RED, 3, "violation"),
    ):
        yield _box(x, y - 10, width, 12, colour)
        yield _text(x + width + 6, y, meaning, _FAINT)
        x += width + 24 + _LETTER_WIDTH * len(meaning)


def _box(x: float, y: float, width: float, height: float, colour: str, tip: str = "") -> str:
    shape = f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{height}" fill="{colour}"'
    return f"{shape}><title>{escape(tip)}</title></rect>" if tip else f"{shape}/>"


def _text(x: float, y: float, text: str, colour: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" fill="{colour}" {style}>{escape(text)}</text>'
