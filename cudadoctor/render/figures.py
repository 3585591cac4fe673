"""What is drawn: the histogram of a finding's values, and the picture of a sample."""

from __future__ import annotations

import html
import itertools
import math
from typing import Any

from ..report import Finding, Picture
from ..words import number_text
from ..words.findings import picture_text
from . import markup
from .markup import BAD, GOOD, NOTHING, Markup

_BARS_HEIGHT = 36
_BELOW, _WITHIN, _ABOVE, _NO_NUMBER = range(4)
_BLOCK = "display:inline-block;vertical-align:bottom;margin:4px 10px 2px 0"
_CAPTION = "font-size:.85em;opacity:.8"

Bar = dict[str, Any]


def picture(shown: Picture | None) -> Markup:
    if not shown:
        return NOTHING
    caption = html.escape(shown["caption"])
    if "png" in shown:
        source = f"data:image/png;base64,{html.escape(shown['png'])}"
        body = f'<img src="{source}" alt="{caption or "The image"}" style="max-width:100%;margin:0">'
    else:
        mark = f'<b style="background:rgba({BAD},.3);padding:0 3px">{html.escape(shown["marked"])}</b>'
        body = f"{html.escape(shown['before'])} {mark} {html.escape(shown['after'])}"
    parts = f'<div>{body}</div><div style="{_CAPTION}">{caption}</div>'
    return Markup(f'<div class="cudadoctor-picture" style="margin:4px 0">{parts}</div>', picture_text(shown))


def histogram(finding: Finding) -> Markup:
    """A bar chart with a line at each limit that was passed. Each run has a caption, as colour is not enough."""
    bars = finding.histogram
    if not (finding.has_table and finding.valid) or sum(bar["count"] for bar in bars) < 2:
        return NOTHING
    low, high = finding.valid
    tallest = max(bar["count"] for bar in bars)
    blocks = []
    for (side, is_valid), run in itertools.groupby(bars, lambda bar: (_side(bar, low, high), bar["valid"])):
        block = _run(list(run), is_valid, tallest)
        if side == _BELOW and not is_valid:
            block += _limit(low)
        if side == _ABOVE and not is_valid:
            block = _limit(high) + block
        blocks.append(block)
    return Markup(f'<div class="cudadoctor-histogram">{"".join(blocks)}</div>')


def _side(bar: Bar, low: Any, high: Any) -> int:
    start = float(bar["label"].replace(",", " ").split()[0])
    if math.isnan(start):
        return _NO_NUMBER
    return _BELOW if start < float(low) else _ABOVE if start > float(high) else _WITHIN


def _run(run: list[Bar], is_valid: bool, tallest: int) -> str:
    tone = GOOD if is_valid else BAD
    columns = "".join(
        f'<span title="{html.escape(bar["label"])}: {bar["count"]:,}" style="display:inline-block;width:9px;'
        f"margin-right:1px;vertical-align:bottom;background:rgb({tone});"
        f'height:{math.ceil(_BARS_HEIGHT * math.sqrt(bar["count"] / tallest))}px"></span>'
        for bar in run
    )
    ends = dict.fromkeys((run[0]["label"].split(" to ")[0], run[-1]["label"].split(" to ")[-1]))
    caption = f"{sum(bar['count'] for bar in run):,} {'valid' if is_valid else 'bad'}: {' to '.join(ends)}"
    base = f'<div style="line-height:0;border-bottom:1px solid rgb({tone});white-space:nowrap">{columns}</div>'
    return f'<div style="{_BLOCK}">{base}<div style="{_CAPTION}">{html.escape(caption)}</div></div>'


def _limit(value: Any) -> str:
    line = f"height:{_BARS_HEIGHT}px;width:50%;border-right:2px dashed rgb({markup.PLAIN})"
    caption = f'<div style="{_CAPTION}">limit: {html.escape(number_text(value))}</div>'
    return f'<div style="{_BLOCK}"><div style="{line}"></div>{caption}</div>'
