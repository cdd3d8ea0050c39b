"""Titled tables as plain text and as HTML. Whatever they hold stays text."""

from base64 import b64encode
from collections.abc import Iterable, Mapping
from html import escape
from textwrap import fill
from typing import Any, NamedTuple

from leverage.data import tables

STYLE = """
.lv-report h2 { font-size: 1.1em; margin: 1.6em 0 .3em }
.lv-report p { margin: .3em 0 .6em; max-width: 50em; overflow-wrap: anywhere }
.lv-report .scroll { overflow-x: auto }
.lv-report table { border-collapse: collapse; font-variant-numeric: tabular-nums; margin: 0 }
.lv-report th, .lv-report td { padding: .2em .7em; text-align: left; white-space: nowrap }
.lv-report th:first-child, .lv-report td:first-child { font-weight: 600; padding-left: 0;
  white-space: normal; overflow-wrap: break-word; min-width: 6em; max-width: 16em }
.lv-report .number { text-align: right }
.lv-report .first td { border-top: 1px solid #8885 }
.lv-report .bad { color: #c62828; font-weight: 600 }
.lv-report .plots { display: grid; gap: 1em;
  grid-template-columns: repeat(auto-fit, minmax(min(26em, 100%), 1fr)) }
.lv-report img { width: 100%; max-width: 36em }
"""
PAGE = """<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Unlearning audit</title>
<style>
body { font: 15px/1.4 system-ui, sans-serif; color: #1b1b1b; background: #fff;
  max-width: 74em; margin: 0 auto; padding: 1em 1.2em 3em }
h1 { font-size: 1.4em }
</style>
</head>
<body>
%s
</body>
</html>
"""
ALARMS = {
    ("rows", "unstable"),
    ("stability", "unstable"),
    ("verdict", "unstable"),
    ("verdict", "fail"),
}


class Section(NamedTuple):
    heading: str
    about: str
    columns: dict[str, list[Any]]


def printable(name: str) -> str:
    """Text on one line, with escapes for control characters and lone surrogates."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in name)


def _cells(columns: Mapping[str, list[Any]]) -> dict[str, list[str]]:
    """Each cell as text. The first column is blank where it repeats the row above."""
    cells = {name: [printable(tables.cell(v)) for v in values] for name, values in columns.items()}
    name, first = next(iter(columns.items()))
    cells[name] = ["" if i and first[i] == first[i - 1] else c for i, c in enumerate(cells[name])]
    return cells


def _numeric(values: list[Any]) -> bool:
    return not any(isinstance(value, str) for value in values)


def text(title: str, sections: Iterable[Section], notes: Iterable[str]) -> str:
    blocks = [title]
    for heading, about, columns in sections:
        aligned = {}
        for name, cells in _cells(columns).items():
            width = 0 if _numeric(columns[name]) else max(map(len, [name, *cells]))
            aligned[name.ljust(width)] = [item.ljust(width) for item in cells]
        lines = [line.rstrip() for line in tables.text(aligned, None).split("\n")]
        blocks.append("\n".join([fill(printable(f"{heading}. {about}"), 100), *lines]))
    return "\n\n".join([*blocks, *(fill(printable(note), 100) for note in notes)])


def _table(columns: Mapping[str, list[Any]]) -> str:
    numeric = {name for name, values in columns.items() if _numeric(values)}

    def tag(kind: str, name: str, item: str) -> str:
        style = "number" if name in numeric else "bad" if (name, item) in ALARMS else ""
        return f"<{kind}{f' class={style}' if style else ''}>{escape(item)}</{kind}>"

    lines = ["<thead><tr>", *(tag("th", name, name) for name in columns), "</tr></thead><tbody>"]
    for row in zip(*_cells(columns).values(), strict=True):
        cells = "".join(tag("td", *pair) for pair in zip(columns, row, strict=True))
        lines.append(f"\n<tr{' class=first' if row[0] else ''}>{cells}</tr>")
    return f"<div class=scroll><table>{''.join(lines)}</tbody></table></div>"


def fragment(
    title: str,
    sections: Iterable[Section],
    notes: Iterable[str],
    pictures: Mapping[str, bytes] | None = None,
) -> str:
    """HTML whose style touches nothing around it. `pictures` are SVGs by their descriptions."""

    def paragraph(words: str) -> str:
        return f"<p>{escape(printable(words))}</p>" if words else ""

    images = "".join(
        f'<img alt="{escape(about)}" src="data:image/svg+xml;base64,{b64encode(svg).decode()}">'
        for about, svg in (pictures or {}).items()
    )
    parts = [f"<h1>{escape(title)}</h1>", f"<div class=plots>{images}</div>" if images else ""]
    for heading, about, columns in sections:
        parts += [f"<h2>{escape(heading)}</h2>", paragraph(about), _table(columns)]
    parts += ["<h2>Notes</h2>", *map(paragraph, notes)]
    # Without these two classes, Jupyter would typeset a name between dollar signs.
    opening = f'<style>{STYLE}</style><div class="lv-report tex2jax_ignore mathjax_ignore">'
    return "\n".join([opening, *filter(None, parts), "</div>"])


def document(body: str) -> str:
    return PAGE.replace("%s", body)
