"""Lays a report out for a terminal or a notebook."""

import html
import textwrap
from collections.abc import Sequence

from jaxest._report.report import Report

_WIDTH = 88


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Lines of one length, with the first cell on the left and the others on the right."""
    margin, *widths = (max(map(len, column)) for column in zip(*rows))
    return [
        label.ljust(margin) + "".join(c.rjust(w + 2) for c, w in zip(cells, widths)) for label, *cells in rows
    ]


def as_text(report: Report) -> str:
    rows = aligned([["", *report.columns], *zip(report.labels, *report.columns.values())])
    rule = "-" * len(rows[0])

    indent = max((len(name) for name, _ in report.facts), default=0) + 2
    facts = [
        textwrap.fill(name.ljust(indent) + text, _WIDTH, subsequent_indent=" " * indent)
        for name, text in report.facts
    ]
    notes = [textwrap.fill(note, _WIDTH) for note in report.notes]
    lines = [report.title, *facts, "", rows[0], rule, *rows[1:], rule, *notes]
    return "\n".join(line.rstrip() for line in lines)


def html_row(label: str, cells: Sequence[str], tag: str = "td", align: str = "right") -> str:
    def cell(tag: str, text: str, align: str) -> str:
        return f'<{tag} style="text-align:{align}">{html.escape(text)}</{tag}>'

    return f"<tr>{cell('th', label, 'left')}{''.join(cell(tag, text, align) for text in cells)}</tr>"


def html_block(tables: str, notes: Sequence[str]) -> str:
    """Tables and their notes, in a block whose classes stop a notebook from typesetting dollar signs."""
    small = "".join(f"<p><small>{html.escape(note)}</small></p>" for note in notes)
    style = "font-variant-numeric:tabular-nums"
    return f'<div class="tex2jax_ignore mathjax_ignore" style="{style}">{tables}{small}</div>'


def as_html(report: Report) -> str:
    facts = "".join(html_row(name, [text], align="left") for name, text in report.facts)
    body = "".join(html_row(label, cells) for label, *cells in zip(report.labels, *report.columns.values()))
    return html_block(
        f"<p><b>{html.escape(report.title)}</b></p><table>{facts}</table>"
        f"<table><thead>{html_row('', list(report.columns), 'th')}</thead><tbody>{body}</tbody></table>",
        report.notes,
    )
