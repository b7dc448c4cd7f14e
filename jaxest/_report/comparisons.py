"""Results side by side, as text, LaTeX or HTML."""

import dataclasses
import re
import textwrap
from collections.abc import Sequence

from jaxest._report.layouts import aligned, html_block, html_row

Rows = Sequence[Sequence[str]]

_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # after \\ these would start an argument
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Each row starts with its label."""

    heading: Sequence[str]
    body: Rows
    footer: Rows
    notes: Sequence[str]

    def text(self) -> str:
        heading, *rows = aligned([self.heading, *self.body, *self.footer])
        rule, body, footer = "-" * len(heading), rows[: len(self.body)], rows[len(self.body) :]
        lines = [heading, rule, *body, rule, *footer, *[rule] * bool(footer), *self.notes]
        return "\n".join(line.rstrip() for line in lines)

    def latex(self) -> str:
        def rows(rows: Rows) -> list[str]:
            return [" & ".join([_escaped(label), *map(_figure, cells)]) + r" \\" for label, *cells in rows]

        width, rule = len(self.heading), [r"\hline"]
        heading = [" & ".join(map(_escaped, self.heading)) + r" \\"]
        # A cell does not wrap, so a long note would stretch the table.
        room = max(60, len(aligned([self.heading, *self.body])[0]))
        wrapped = [line for note in self.notes for line in textwrap.wrap(note, room)]
        notes = [rf"\multicolumn{{{width}}}{{l}}{{\footnotesize {_escaped(line)}}} \\" for line in wrapped]
        lines = [
            *rule,
            *heading,
            *rule,
            *rows(self.body),
            *rule,
            *rows(self.footer),
            *rule * bool(self.footer),
            *notes,
        ]
        return "\n".join([rf"\begin{{tabular}}{{l{'r' * (width - 1)}}}", *lines, r"\end{tabular}"])

    def html(self) -> str:
        body, footer = (
            "".join(html_row(label, cells) for label, *cells in rows) for rows in (self.body, self.footer)
        )
        heading = html_row(self.heading[0], self.heading[1:], "th")
        return html_block(
            f"<table><thead>{heading}</thead><tbody>{body}</tbody><tfoot>{footer}</tfoot></table>", self.notes
        )


def _escaped(text: str) -> str:
    return "".join(_LATEX.get(character, character) for character in " ".join(text.split()))


def _figure(text: str) -> str:
    return re.sub(r"(?<!e)-", "$-$", _escaped(text))
