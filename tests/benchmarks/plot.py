"""One picture of the figures that have a peer: how many times better or worse tenure did."""

import math
from html import escape

WIDTH, LABELS, ROW = 980, 330, 34
DOUBLING = 62
MIDDLE = LABELS + 4 * DOUBLING


def advantage(figure, value):
    return value if figure.more_is_better else 1 / value


def x_of(times):
    return MIDDLE + DOUBLING * math.log2(times)


def svg(figures):
    rows = [figure for figure in figures if figure.aim and " against " in figure.work]
    bottom = ROW * (len(rows) + 1)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{bottom + 30}"'
        ' font-family="sans-serif" font-size="13"><rect width="100%" height="100%" fill="white"/>',
        f'<text x="{MIDDLE}" y="20" text-anchor="middle" font-weight="bold">'
        "Speed against the peer (a black tick is the target)</text>",
    ]
    for power in range(-3, 6):
        x, label = x_of(2**power), f"{2**power}x" if power >= 0 else f"1/{2**-power}"
        shade = "#ddd" if power else "#555"
        parts.append(f'<path d="M{x} {ROW}V{bottom}" stroke="{shade}"/>')
        parts.append(f'<text x="{x}" y="{bottom + 18}" text-anchor="middle">{label}</text>')
    for number, figure in enumerate(rows, 1):
        y, times = ROW * number + 7, advantage(figure, figure.value)
        left, right = sorted((MIDDLE, x_of(times)))
        colour = "#2a7f62" if times >= 1 else "#c8553d"
        label = escape(figure.work.rpartition(",")[0].replace("`", ""))
        parts += [
            f'<text x="8" y="{y + 15}">{label}</text>',
            f'<rect x="{left:.0f}" y="{y}" width="{right - left:.0f}" height="20"'
            f' fill="{colour}"/>',
            f'<path d="M{x_of(advantage(figure, figure.must)):.0f} {y - 3}v26" stroke="black"'
            ' stroke-width="2"/>',
            f'<text x="{right + 6:.0f}" y="{y + 15}">{times:.2g}x</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])
