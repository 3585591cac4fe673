"""Pieces of output, each as HTML and as plain text. All escaping happens here.

Styles are inline, with inherited text on translucent tints, so they suit any theme and an untrusted notebook.
"""

from __future__ import annotations

import html
import itertools
import math
import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

BAD, GOOD, UNSURE, PLAIN = "229,72,77", "48,164,108", "230,150,20", "128,128,128"
_LINE = "1px solid rgba(128,128,128,.3)"
_MONO = "font-family:Menlo,Consolas,'DejaVu Sans Mono',monospace;color:inherit;background:rgba(128,128,128,.16)"
_BARS_HEIGHT = 36


class Markup(NamedTuple):
    """One piece of output."""

    html: str = ""
    text: str = ""

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return {"text/html": self.html, "text/plain": printable(self.text)}


NOTHING = Markup()


def printable(text: str) -> str:
    """The text without the control characters by which it could steer a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", text)


def _inline(text: str) -> str:
    # As a block, a command moves to the next line whole, and is not broken at a hyphen.
    style = f"{_MONO};font-size:.92em;padding:0 4px;border-radius:3px;white-space:pre-wrap;display:inline-block"
    return re.sub(r"`([^`]+)`", rf'<code style="{style}">\1</code>', html.escape(text))


def join(*parts: Markup) -> Markup:
    return Markup("".join(one.html for one in parts), "\n".join(one.text for one in parts if one.text))


def box(tone: str, *parts: Markup, slim: bool = False) -> Markup:
    inner = join(*parts)
    style = (
        f"border-left:4px solid rgb({tone});background:rgba({tone},.07);padding:{'0' if slim else '8px'} 14px;"
        "max-width:740px;box-sizing:border-box;border-radius:4px;line-height:1.5;overflow:hidden;"
        "overflow-wrap:anywhere;text-align:left"
    )
    # The last two classes stop MathJax from typesetting what lies between dollar signs.
    return Markup(
        f'<div class="cudadoctor tex2jax_ignore mathjax_ignore" style="{style}">{inner.html}</div>', inner.text
    )


def notice(text: str, tone: str = PLAIN) -> Markup:
    return box(tone, sentence(text, lead="cudadoctor:"), slim=True)


def heading(text: str) -> Markup:
    return Markup(f'<div style="font-size:1.15em;font-weight:600;margin:4px 0">{_inline(text)}</div>', text)


def sentence(text: str, lead: str = "") -> Markup:
    bold = f"<b>{_inline(lead)}</b> " if lead else ""
    return Markup(f'<div style="margin:4px 0">{bold}{_inline(text)}</div>', f"{lead} {text}".strip())


def aside(text: str) -> Markup:
    return Markup(f'<div style="margin:4px 0 2px;font-size:.9em;opacity:.8">{_inline(text)}</div>', text)


def code(source: str) -> Markup:
    style = f"{_MONO};font-size:.92em;margin:2px 0 6px;padding:6px 10px;border-radius:4px;white-space:pre-wrap"
    style += ";word-break:normal"
    return Markup(f'<pre style="{style}">{html.escape(source)}</pre>', textwrap.indent(source, "    "))


def quotation(text: str, place: str | None, source: str | None) -> Markup:
    """A sentence, and below it the line of code that it is about."""
    if not source:
        return sentence(text)
    where = f' <span style="font-size:.9em;opacity:.8">({html.escape(place)})</span>' if place else ""
    said = Markup(f'<div style="margin:4px 0 0">{_inline(text)}{where}</div>', f"{text} ({place})" if place else text)
    return join(said, code(source))


def indented(*parts: Markup) -> Markup:
    inner = join(*parts)
    style = f"margin:0 0 6px 2px;padding-left:12px;border-left:{_LINE}"
    return Markup(f'<div style="{style}">{inner.html}</div>', textwrap.indent(inner.text, "  "))


def bullets(items: Sequence[str]) -> Markup:
    entries = "".join(f"<li>{_inline(item)}</li>" for item in items)
    listed = f'<ul style="margin:2px 0;padding-left:20px;font-size:.9em">{entries}</ul>' if items else ""
    return Markup(listed, "\n".join(f"  - {item}" for item in items))


def numbered(items: Sequence[Markup], first: int = 1) -> Markup:
    entries = "".join(f"<li>{item.html}</li>" for item in items)
    texts = (f"  {number}. {textwrap.indent(item.text, '   ').lstrip()}" for number, item in enumerate(items, first))
    style = "margin:2px 0;padding-left:24px;list-style:decimal"
    return Markup(f'<ol start="{first}" style="{style}">{entries}</ol>', "\n".join(texts))


def divider() -> Markup:
    return Markup(f'<div style="border-top:{_LINE};margin:10px 0 8px"></div>', " ")


def folded(title: str, *parts: Markup) -> Markup:
    inner = join(*parts)
    summary = f'<summary style="cursor:pointer;font-size:.9em;opacity:.8">{_inline(title)}</summary>'
    return Markup(f'<details style="margin:4px 0">{summary}{inner.html}</details>', f"{title}:\n{inner.text}")


def grid(columns: Sequence[str], rows: Iterable[Sequence[str]], prose: bool = False) -> Markup:
    """A table. With `prose`, the last column holds sentences."""
    rows = [list(row) for row in rows]
    cell = f"text-align:left;padding:3px 18px 3px 0;border-bottom:{_LINE};max-width:none;vertical-align:top"

    def line(values: Sequence[str], tag: str) -> str:
        cells = [f'<{tag} style="{cell};white-space:nowrap">{html.escape(value)}</{tag}>' for value in values]
        if prose:
            cells[-1] = f'<{tag} style="{cell};min-width:12em">{_inline(values[-1])}</{tag}>'
        return f'<tr style="background:none">{"".join(cells)}</tr>'

    style = "border-collapse:collapse;table-layout:auto;margin:4px 0;color:inherit;font-size:inherit;line-height:1.5"
    body = line(columns, "th") + "".join(line(row, "td") for row in rows)
    widths = [max(map(len, column)) for column in zip(columns, *rows)]
    text = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in (columns, *rows)]
    return Markup(f'<div style="overflow-x:auto"><table style="{style}">{body}</table></div>', "\n".join(text))


def histogram(bars: Sequence[dict[str, Any]]) -> Markup:
    """A bar chart. Each run of legal or illegal bars has its own caption, so colour alone carries nothing."""
    tallest = max((bar["count"] for bar in bars), default=0)
    runs = []
    for valid, group in itertools.groupby(bars, lambda bar: bar["valid"]):
        run, tone = list(group), GOOD if valid else BAD
        columns = "".join(
            f'<span title="{html.escape(bar["label"])}: {bar["count"]:,}" style="display:inline-block;width:9px;'
            f"margin-right:1px;vertical-align:bottom;background:rgb({tone});"
            f'height:{math.ceil(_BARS_HEIGHT * math.sqrt(bar["count"] / tallest))}px"></span>'
            for bar in run
        )
        ends = dict.fromkeys((run[0]["label"].split(" to ")[0], run[-1]["label"].split(" to ")[-1]))
        caption = f"{sum(bar['count'] for bar in run):,} {'valid' if valid else 'bad'}: {' to '.join(ends)}"
        runs.append(
            '<div style="display:inline-block;vertical-align:bottom;margin:4px 14px 2px 0">'
            f'<div style="line-height:0;border-bottom:1px solid rgb({tone});white-space:nowrap">{columns}</div>'
            f'<div style="font-size:.85em;opacity:.8">{html.escape(caption)}</div></div>'
        )
    return Markup(f'<div class="cudadoctor-histogram">{"".join(runs)}</div>' if runs else "")
