"""Lays a report out for a terminal or a notebook."""

import html
import textwrap

from jaxest._report.report import Report

_WIDTH = 88


def as_text(report: Report) -> str:
    labels = ["", *report.labels]
    margin = max(map(len, labels))
    rows = [label.ljust(margin) for label in labels]
    for heading, cells in report.columns.items():
        width = max(map(len, [heading, *cells])) + 2
        rows = [row + cell.rjust(width) for row, cell in zip(rows, [heading, *cells])]
    rule = "-" * len(rows[0])

    indent = max((len(name) for name, _ in report.facts), default=0) + 2
    facts = [
        textwrap.fill(name.ljust(indent) + text, _WIDTH, subsequent_indent=" " * indent)
        for name, text in report.facts
    ]
    notes = [textwrap.fill(note, _WIDTH) for note in report.notes]
    lines = [report.title, *facts, "", rows[0], rule, *rows[1:], rule, *notes]
    return "\n".join(line.rstrip() for line in lines)


def as_html(report: Report) -> str:
    def cell(tag: str, text: str, align: str) -> str:
        return f'<{tag} style="text-align:{align}">{html.escape(text)}</{tag}>'

    def row(label: str, cells: list[str], tag: str = "td", align: str = "right") -> str:
        return f"<tr>{cell('th', label, 'left')}{''.join(cell(tag, text, align) for text in cells)}</tr>"

    facts = "".join(row(name, [text], align="left") for name, text in report.facts)
    body = "".join(row(label, cells) for label, *cells in zip(report.labels, *report.columns.values()))
    notes = "".join(f"<p><small>{html.escape(note)}</small></p>" for note in report.notes)
    # These classes stop a notebook from typesetting a label that holds dollar signs.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{html.escape(report.title)}</b></p>'
        f'<table>{facts}</table><table style="font-variant-numeric:tabular-nums">'
        f"<thead>{row('', list(report.columns), 'th')}</thead><tbody>{body}</tbody></table>{notes}</div>"
    )
