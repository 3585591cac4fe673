"""Pieces of output, each as HTML and as plain text. All escaping happens here.

Styles are inline, with inherited text on translucent tints, so they suit any theme and an untrusted notebook.
"""

from __future__ import annotations

import html
import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

BAD, GOOD, UNSURE, PLAIN = "229,72,77", "48,164,108", "230,150,20", "128,128,128"
_LINE = "1px solid rgba(128,128,128,.3)"
_MONO = "font-family:Menlo,Consolas,'DejaVu Sans Mono',monospace;color:inherit;background:rgba(128,128,128,.16)"
_LONGEST_UNBROKEN = 14
_LONGEST_COMMAND = 48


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
    def as_code(found: re.Match[str]) -> str:
        # As a block, a command moves to the next line whole, and is not broken at a hyphen.
        display = "inline-block" if len(found[1]) <= _LONGEST_COMMAND else "inline"
        style = f"{_MONO};font-size:.92em;padding:0 4px;border-radius:3px;white-space:pre-wrap;display:{display}"
        return f'<code style="{style}">{found[1]}</code>'

    return re.sub(r"`([^`]+)`", as_code, html.escape(text))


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
    return Markup(
        f'<details style="margin:4px 0">{summary}{inner.html}</details>',
        f"{title}:\n{inner.text}" if inner.text else "",
    )


def verbatim(text: str) -> Markup:
    """A user's own text, in which a backtick means nothing."""
    return Markup(html.escape(text), text)


def copyable(text: str) -> Markup:
    """A text with a button that copies it. A notebook that is not trusted loses the script, and so hides the button."""
    script = (
        "getSelection().selectAllChildren(this.nextElementSibling);"
        "this.textContent=document.execCommand('copy')?'Copied':'Now press Ctrl+C'"
    )
    style = f"display:none;color:inherit;background:none;border:{_LINE};border-radius:3px;padding:2px 16px;margin:2px 0"
    shown = "<style>.cudadoctor-copy{display:inline-block!important;cursor:pointer}</style>"
    button = f'<button type="button" class="cudadoctor-copy" style="{style}" onclick="{script}">Copy</button>'
    return Markup(f"<div>{shown}{button}{code(text).html}</div>")


def grid(
    columns: Sequence[str], rows: Iterable[Sequence[str | Markup]], prose: bool = False, wraps: bool = False
) -> Markup:
    """A table. With `prose`, the last column holds sentences. One that `wraps` fits a narrow window."""
    lines = [[verbatim(one) if isinstance(one, str) else one for one in row] for row in (columns, *rows)]
    cell = f"text-align:left;padding:3px 12px 3px 0;border-bottom:{_LINE};max-width:none;vertical-align:top"

    def line(values: Sequence[Markup], tag: str) -> str:
        cells = [f'<{tag} style="{cell};{wrapping(one, tag)}">{one.html}</{tag}>' for one in values]
        if prose:
            cells[-1] = f'<{tag} style="{cell};min-width:12em">{_inline(values[-1].text)}</{tag}>'
        return f'<tr style="background:none">{"".join(cells)}</tr>'

    def wrapping(value: Markup, tag: str) -> str:
        if not wraps:
            return "white-space:nowrap"
        is_short = tag == "th" or len(value.html) <= _LONGEST_UNBROKEN
        return "white-space:normal;" + ("overflow-wrap:normal" if is_short else "min-width:6em")

    style = "border-collapse:collapse;table-layout:auto;margin:4px 0;color:inherit;font-size:inherit;line-height:1.5"
    body = line(lines[0], "th") + "".join(line(row, "td") for row in lines[1:])
    texts = [[one.text for one in row] for row in lines]
    widths = [max(map(len, column)) for column in zip(*texts)]
    text = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in texts]
    return Markup(f'<div style="overflow-x:auto"><table style="{style}">{body}</table></div>', "\n".join(text))
