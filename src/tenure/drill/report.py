"""A drill's results: its figures (DRILL-10), and a picture of it in SVG (DRILL-11)."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape
from itertools import pairwise
from statistics import median
from typing import NamedTuple

from tenure.drill.checker import DrillViolation, ViolationKind
from tenure.drill.history import CallKind, CallOutcome, DrillHistory, FaultKind

ON_TIME_TERMS = 1.1
"""A failover is on time if it takes at most this many lease terms, not counting its restore."""

_KILLS = FaultKind.KILL, FaultKind.KILL_OPENER

TERMS_PER_PANEL = 20

# The picture's sizes in pixels, and its colours.
_WIDTH, _LEFT, _RIGHT = 1200, 76, 24
_HEADER, _FAULT_LABELS, _ROW, _BAR, _AXIS = 68, 48, 30, 20, 34
_LABEL_LINES, _LINE_HEIGHT, _LETTER_WIDTH = 3, 14, 6.5
_INK, _FAINT, _BAND, _RESTORE, _RED = "#1f2933", "#616e7c", "#eceff3", "#9aa5b1", "#d00000"
_REPLICAS = "#1f6fb2", "#2a7f62", "#a85d00", "#7b52ab", "#0b7c8c", "#a8437f", "#66701c"


class Failover(NamedTuple):
    """How long one tenant took to accept writes again after its owner was killed."""

    total_s: float
    """From a kill to the next owner's first acknowledged write."""
    restore_s: float
    """The part of it from that owner's grant to the end of its open."""


@dataclass(frozen=True, slots=True)
class FailoverTimes:
    """Statistics over all the failovers of a drill."""

    count: int
    on_time: int
    median_s: float
    max_s: float
    median_restore_s: float
    max_without_restore_s: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Figures:
    """A drill's totals. The names of the fields are keys in the output of `--json`."""

    acknowledged: int
    remote: int
    lost: int
    unknown: int
    unknown_kept: int
    refused: int
    reads: int
    takeovers: int
    handoffs: int
    stalls: int
    packs: int
    packs_read: int
    faults: dict[str, int]
    failover: FailoverTimes | None


def summarize(history: DrillHistory, violations: Sequence[DrillViolation], ttl: float) -> Figures:
    unknown = history.select(CallOutcome.UNKNOWN, CallKind.WRITE)
    kept = {number for ledger in history.ledgers.values() for number in ledger.entries}
    takeovers, handoffs = count_changes_of_owner(history)
    acknowledged = history.select(CallOutcome.ACKNOWLEDGED, CallKind.WRITE)
    return Figures(
        acknowledged=len(acknowledged),
        remote=sum(write.is_remote for write in acknowledged),
        lost=sum(violation.breach is ViolationKind.LOST for violation in violations),
        unknown=len(unknown),
        unknown_kept=sum(write.number in kept for write in unknown),
        refused=len(history.select(CallOutcome.REFUSED, CallKind.WRITE)),
        reads=len(history.select(CallOutcome.ACKNOWLEDGED, CallKind.READ, CallKind.STRICT_READ)),
        takeovers=takeovers,
        handoffs=handoffs,
        stalls=sum(fault.stalled for fault in history.faults),
        packs=len(history.packs_stored),
        packs_read=len(history.packs_stored & history.packs_read),
        faults=dict(Counter(sorted(fault.kind.value for fault in history.faults))),
        failover=_times(_failovers(history), ttl),
    )


def count_changes_of_owner(history: DrillHistory) -> tuple[int, int]:
    """Return the numbers of takeovers and of handoffs.

    A change of owner counts only if both replicas acknowledged a write. It is a handoff if the old
    owner asked to release the lease, and a takeover otherwise.
    """
    was_released = [
        (old.tenant, old.epoch) in history.released
        for old, new in pairwise(writes[0] for writes in history.writes_by_epoch().values())
        if old.tenant == new.tenant and old.replica != new.replica
    ]
    return was_released.count(False), was_released.count(True)


def _failovers(history: DrillHistory) -> list[Failover]:
    writes_by_epoch, restores = history.writes_by_epoch(), history.restores()
    found = []
    for kill in (fault for fault in history.faults if fault.kind in _KILLS):
        for lease in kill.held:
            later = ((t, e) for t, e in writes_by_epoch if t == lease.tenant and e > lease.epoch)
            if successor := next(later, None):
                granted_at, opened_at = restores[successor]
                total_s = writes_by_epoch[successor][0].ended_at - kill.began_at
                found.append(Failover(total_s, opened_at - granted_at))
    return found


def _times(failovers: Sequence[Failover], ttl: float) -> FailoverTimes | None:
    if not failovers:
        return None
    without_restore = [each.total_s - each.restore_s for each in failovers]
    return FailoverTimes(
        count=len(failovers),
        on_time=sum(seconds <= ON_TIME_TERMS * ttl for seconds in without_restore),
        median_s=round(median(each.total_s for each in failovers), 3),
        max_s=round(max(each.total_s for each in failovers), 3),
        median_restore_s=round(median(each.restore_s for each in failovers), 3),
        max_without_restore_s=round(max(without_restore), 3),
    )


def draw(
    history: DrillHistory, violations: Sequence[DrillViolation], ttl: float, title: str
) -> str:
    """Return an SVG picture of the owners, epochs, faults and violations.

    Time runs to the right. A long drill wraps into several panels, one below the other.
    """
    began_at = min((grant.observed_at for grant in history.grants), default=0)
    times = [each.ended_at for each in history.calls] + [v.at or 0 for v in violations]
    length_s = max(max(times, default=0) - began_at, ttl)
    count = math.ceil(length_s / (TERMS_PER_PANEL * ttl))
    tenants = sorted({*history.ledgers, *(each.tenant for each in history.calls)})
    panel_height = _FAULT_LABELS + _ROW * len(tenants) + _AXIS
    height = _HEADER + count * panel_height
    span_s = length_s / count
    panels = [
        _Panel(began_at + n * span_s, span_s, _HEADER + n * panel_height, tenants)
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
    for layer in _faults, _restores, _epochs, _unknown_writes:
        lines += layer(history, panels)
    for panel in panels:
        lines += panel.frame(began_at, max(1, round(ttl)))
        lines += _violations(violations, panel)
    return "\n".join([*lines, "</svg>\n"])


class _Panel:
    """One stretch of time, with a row for each tenant."""

    def __init__(self, start: float, span_s: float, top: int, tenants: Sequence[int]) -> None:
        self.top = top
        self.bottom = top + _FAULT_LABELS + _ROW * len(tenants)
        self.rows = {tenant: top + _FAULT_LABELS + _ROW * n for n, tenant in enumerate(tenants)}
        self._start = start
        self._end = start + span_s
        self._scale = (_WIDTH - _LEFT - _RIGHT) / span_s

    def place(self, start: float, end: float) -> tuple[float, float] | None:
        """Return the left edge and width of the part of a time span that is in this panel."""
        start, end = max(start, self._start), min(end, self._end + 1e-9)
        if start > end:
            return None
        return _LEFT + (start - self._start) * self._scale, max((end - start) * self._scale, 1)

    def frame(self, zero: float, step_s: int) -> Iterator[str]:
        """Draw the tenants' labels and the time axis."""
        for tenant, y in self.rows.items():
            yield _text(_LEFT - 8, y + 14, f"tenant {tenant}", _INK, 'text-anchor="end"')
        yield _box(_LEFT, self.bottom, _WIDTH - _LEFT - _RIGHT, 1, _FAINT)
        first = math.ceil((self._start - zero) / step_s) * step_s
        for second in range(first, math.floor(self._end - zero) + 1, step_s):
            x = _LEFT + (zero + second - self._start) * self._scale
            yield _box(x, self.bottom, 1, 4, _FAINT)
            yield _text(x, self.bottom + 16, f"{second} s", _FAINT, 'text-anchor="middle"')


def _placed(
    panels: Sequence[_Panel], start: float, end: float
) -> Iterator[tuple[_Panel, float, float]]:
    """Yield each panel that a time span touches, with the span's left edge and width in it."""
    return ((panel, *place) for panel in panels if (place := panel.place(start, end)))


def _faults(history: DrillHistory, panels: Sequence[_Panel]) -> Iterator[str]:
    labels = []
    for n, fault in enumerate(history.faults):
        label = f"r{fault.replica} {fault.kind}{' (stall)' if fault.stalled else ''}"
        for panel, x, width in _placed(panels, fault.began_at, fault.ended_at):
            y = panel.top + n % _LABEL_LINES * _LINE_HEIGHT
            yield _box(x, y, width, panel.bottom - y, _BAND)
            yield _box(x, y, 1, panel.bottom - y, _RESTORE)
            left = min(x + 4, _WIDTH - _LETTER_WIDTH * len(label))
            labels.append(_text(left, y + 11, label, _INK))
    # The labels are drawn last, or the next fault's band would cover them.
    yield from labels


def _restores(history: DrillHistory, panels: Sequence[_Panel]) -> Iterator[str]:
    for (tenant, _), span in history.restores().items():
        for panel, x, width in _placed(panels, *span):
            yield _box(x, panel.rows[tenant], width, _BAR, _RESTORE)


def _epochs(history: DrillHistory, panels: Sequence[_Panel]) -> Iterator[str]:
    for (tenant, epoch), writes in history.writes_by_epoch().items():
        replica = writes[0].replica
        tip = f"replica {replica}, epoch {epoch}: {len(writes)} writes acknowledged"
        for panel, x, width in _placed(panels, writes[0].sent_at, writes[-1].ended_at):
            y = panel.rows[tenant]
            yield _box(x, y, width, _BAR, _REPLICAS[(replica - 1) % len(_REPLICAS)], tip)
            labels = f"r{replica} e{epoch}", f"e{epoch}"
            if fitting := [each for each in labels if _LETTER_WIDTH * len(each) + 5 <= width]:
                yield _text(x + 3, y + 14, fitting[0], "#ffffff")


def _unknown_writes(history: DrillHistory, panels: Sequence[_Panel]) -> Iterator[str]:
    for write in history.select(CallOutcome.UNKNOWN, CallKind.WRITE):
        for panel, x, _ in _placed(panels, write.ended_at, write.ended_at):
            yield _box(x - 1, panel.rows[write.tenant] + _BAR + 1, 3, 5, _INK)


def _violations(violations: Sequence[DrillViolation], panel: _Panel) -> Iterator[str]:
    for each in violations:
        if each.at is not None and (place := panel.place(each.at, each.at)):
            for tenant, y in panel.rows.items():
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
